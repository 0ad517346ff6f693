//! One connection's requests and replies, in a way that the next gateway can go on from at any moment.
//!
//! Hyper works on memory, and each request gets a fresh instance of it. Between two polls its output is recorded,
//! with a bookmark, and only then sent. A successor gives hyper the recorded request again, or a stand-in for one that
//! is in the journal already, and leaves out of the output what its predecessor has recorded.

mod eviction;
mod exchange;
mod tls;
mod transcript;
mod wire;

use std::convert::Infallible;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Poll, ready};
use std::time::Duration;
use std::{io, mem};

pub use eviction::ConnectionTable;
pub use exchange::Exchange;
use futures_util::{FutureExt, TryFutureExt};
use hyper::body::Incoming;
use hyper::header::{CONNECTION, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::{HttpService, service_fn};
use hyper_util::rt::TokioTimer;
use standfast_control::{Blame, Port, Task, Verdict};
use standfast_ipc::{Connection, monotonic_now};
pub use tls::Certificate;
use tokio::sync::oneshot;
use tower::ServiceExt;

use self::eviction::{Owner, Registration};
use self::exchange::State;
use self::transcript::Stage;
use self::wire::Wire;
use crate::admission::{Admission, Admitted};
use crate::body::{Request, Response, ResponseBody};
use crate::ports::{Ports, Seat, Service};
use crate::resources::{Held, TenantResources};
use crate::state::{Gateway, MAIN_LANE};

const HEAD_BYTES_MAX: usize = 64 << 10;
/// How long a connection that is being refused or closed may still send.
pub const LINGER: Duration = Duration::from_secs(2);
const CONTINUE: &[u8] = b"HTTP/1.1 100 Continue\r\n\r\n";
const HEAD_END: &[u8] = b"\r\n\r\n";
/// A connection that crashes gateways even as they tell it of its failure is closed unanswered.
const CRASHES_MAX: u16 = 3;

pub struct Conversation {
    gateway: Arc<Gateway>,
    id: u64,
    wire: Wire,
    service: Service,
    patience: Duration,
    peer: Owner,
    registration: Registration<Seat>,
    evicted: Option<oneshot::Receiver<()>>,
    /// Of the reply that is being sent.
    sending: Sending,
    /// An earlier gateway's admission, with its stand-in request.
    inherited: Option<(String, Admitted)>,
    /// The stage that an earlier gateway had recorded, until hyper's output has caught up with it.
    repeating: Option<Stage>,
}

enum Step {
    Flush,
    /// Hyper has written the rest of the reply, which is still to be recorded.
    End(Stage),
    Closed,
}

#[derive(Default)]
struct Sending {
    tenant: Option<Arc<TenantResources>>,
    /// When its request was admitted, on the monotonic clock.
    arrival: Option<Duration>,
    held: Vec<Held>,
}

impl Conversation {
    /// Takes up a connection where it stands, and with it its journal slot.
    pub fn open(ports: &Ports, connection: Arc<Connection>, port: Port, blame: Blame) -> io::Result<Self> {
        let (gateway, id) = (Arc::clone(&ports.gateway), connection.id);
        let tls_config = gateway.certificate.config().filter(|_| port == Port::Public || !ports.admin_is_loopback);
        let wire = Wire::resume(Arc::clone(&connection), tls_config)?;
        let (number, stage) = (wire.bookmark().number, wire.bookmark().stage);
        let blame = blame.standing(0, number);
        if blame.crashes > CRASHES_MAX {
            return Err(io::Error::other("it keeps crashing gateways"));
        }
        let _at_work = gateway.at_work(MAIN_LANE, task(id, number));
        let peer = connection.socket.peer_addr().ok().map(|peer| peer.ip().to_canonical());
        let is_local = peer.is_some_and(|peer| peer.is_loopback());
        let mut seat = find_seat(ports, port, is_local, number > 0).ok_or(io::ErrorKind::ConnectionRefused)?;
        connection.socket.set_nodelay(true)?;
        // The kernel drops a client that has accepted no byte for this long while we had some to send.
        rustix::net::sockopt::set_tcp_user_timeout(&connection.socket, seat.patience.as_millis() as u32)?;
        let mut inherited = None;
        if let Stage::Admitted | Stage::Streaming(_) = stage {
            let (stand_in, admission) = wire.transcript().admission::<(String, Admission)>()?;
            let cursor = if let Stage::Streaming(cursor) = stage { Some(cursor) } else { None };
            inherited = Some((stand_in, Admitted::inherit(&gateway, admission, cursor)?));
        }
        if blame.verdict() == Verdict::Culprit {
            tracing::error!("a request keeps crashing gateways, and is given up");
            match &mut inherited {
                Some((_, admitted)) => admitted.condemn(),
                None => seat.condemn(),
            }
        }
        let (service, patience, peer) = (seat.service.clone(), seat.patience, Owner::peer(peer));
        let (registration, evicted) = gateway.connections.register(port, id, seat);
        let (evicted, sending, repeating) = (Some(evicted), Sending::default(), Some(stage));
        let mut conversation =
            Self { gateway, id, wire, service, patience, peer, registration, evicted, sending, inherited, repeating };
        // Any other may be in the middle of a request or a reply, which its first poll will show.
        if conversation.inherited.is_none() && (number == 0 || conversation.wire.bookmark().tenant.is_none()) {
            conversation.set_idle();
        }
        Ok(conversation)
    }

    pub async fn run(mut self) -> io::Result<()> {
        let evicted = self.evicted.take().expect("it runs once");
        tokio::select! {
            biased;
            _ = evicted => Ok(()),
            outcome = self.converse() => outcome,
        }
    }

    async fn converse(&mut self) -> io::Result<()> {
        self.wire.flush().await?;
        while self.wire.bookmark().stage != Stage::Closing {
            self.exchange().await?;
            // Without a key, a reply that is not read keeps no place.
            if self.sending.tenant.is_none() && self.sending.arrival.is_none() {
                self.set_idle();
            }
            self.flush().await?;
            self.sending = Sending::default();
            self.set_idle();
            self.gateway.pulse.achieve();
        }
        self.set_idle();
        self.gateway.draining.run_until_cancelled(tokio::time::timeout(LINGER, self.wire.linger())).await;
        Ok(())
    }

    /// Returns once the whole reply is recorded.
    async fn exchange(&mut self) -> io::Result<()> {
        let (stand_in, admitted) = self.inherited.take().unzip();
        let input = [stand_in.unwrap_or_default().into_bytes(), self.wire.recorded_input()?].concat();
        let exchange = Exchange::new(input, admitted);
        exchange.state().is_with_front = self.wire.is_with_front();
        let mut http = pin!(self.serve(&exchange));
        let mut draining = pin!(self.gateway.draining.clone().cancelled_owned().fuse());
        let mut is_announced = false;
        loop {
            let step = poll_fn(|context| {
                loop {
                    let task = task(self.id, self.wire.bookmark().number);
                    let _at_work = self.gateway.at_work(MAIN_LANE, task);
                    exchange.state().task = task;
                    let is_closed = http.as_mut().poll(context).is_ready();
                    let mut state = exchange.state();
                    self.follow(&mut state);
                    if state.is_aborted {
                        return Poll::Ready(Err(io::ErrorKind::ConnectionAborted.into()));
                    } else if is_closed || state.wants_input && state.has_whole_request() {
                        let stage = if is_closed { Stage::Closing } else { Stage::Asking };
                        return Poll::Ready(Ok(Step::End(stage)));
                    } else if self.record_progress(&mut state)? {
                        return Poll::Ready(Ok(Step::Flush));
                    } else if self.wire.has_ended() {
                        return Poll::Ready(
                            self.wire.record(Stage::Closing, Vec::new(), Some(0)).map(|()| Step::Closed),
                        );
                    }
                    // A request that came before the drain is still answered, and so is one whose handshake did.
                    let is_late = state.wants_input && self.gateway.draining.is_cancelled();
                    is_announced |= is_late && self.wire.is_in_handshake();
                    let is_due = is_late && (is_announced || self.wire.has_input()?);
                    if !is_due && draining.as_mut().poll(context).is_ready() {
                        http.as_mut().graceful_shutdown();
                    } else if state.wants_input || state.input.is_empty() && self.wire.hides_hang_ups() {
                        (state.input, state.wants_input) = (ready!(self.wire.poll_read(context))?.into(), false);
                        state.is_with_front = self.wire.is_with_front();
                        if self.wire.output_bytes() > 0 {
                            return Poll::Ready(Ok(Step::Flush));
                        }
                    } else {
                        return self.wire.poll_hang_up(context);
                    }
                }
            });
            match step.await? {
                Step::Flush => self.flush().await?,
                Step::Closed => return Ok(()),
                Step::End(stage) => {
                    if let Some(admitted) = exchange.admitted() {
                        admitted.bill().await;
                    }
                    let _at_work = self.gateway.at_work(MAIN_LANE, exchange.task());
                    return self.record_output(stage, &mut exchange.state());
                }
            }
        }
    }

    /// Takes note of whose request it is, and of whether there is one at all.
    fn follow(&mut self, state: &mut State) {
        if let Some(id) = state.caller {
            self.wire.note_tenant(id);
        }
        self.sending.tenant.clone_from(&state.tenant);
        self.sending.arrival = state.admitted.as_ref().map(|admitted| admitted.admission.arrival);
        self.sending.held.append(&mut state.held);
        if state.head_bytes.is_some() { self.registration.set_busy() } else { self.set_idle() }
    }

    fn set_idle(&mut self) {
        let owner = self.wire.bookmark().tenant.map_or(self.peer, Owner::Tenant);
        self.registration.set_idle(owner, self.wire.input_bytes());
    }

    /// A reply keeps its slots until it is out, so a client that reads ever so slowly is dropped in the end.
    async fn flush(&mut self) -> io::Result<()> {
        let _unsent = self.sending.tenant.as_ref().map(|tenant| tenant.unsent_bytes.hold(self.wire.output_bytes()));
        let Some(arrival) = self.sending.arrival else { return self.wire.flush().await };
        let limits = self.gateway.limits();
        let allowed = limits.request_timeout.saturating_add(limits.client_timeout);
        let left = allowed.saturating_sub(monotonic_now().saturating_sub(arrival));
        tokio::time::timeout(left, self.wire.flush()).await?
    }

    fn serve(
        &self,
        exchange: &Exchange,
    ) -> http1::Connection<
        Exchange,
        impl HttpService<Incoming, ResBody = ResponseBody, Error = Infallible, Future: Send> + use<>,
    > {
        let (service, shared, is_last) = (self.service.clone(), exchange.clone(), self.wire.is_worn());
        let answer = move |mut request: Request| {
            let exchange = shared.clone();
            exchange.note_head(&request);
            request.extensions_mut().insert(exchange.clone());
            let close_if_due = move |mut response: Response| {
                exchange.admitted().inspect(|admitted| admitted.note_status(response.status()));
                if is_last || !exchange.state().has_whole_request() {
                    response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
                }
                response
            };
            service.clone().oneshot(request).map_ok(close_if_due)
        };
        let mut builder = http1::Builder::new();
        // With `half_close`, hyper does not look for the client's end while it answers. The wire does.
        builder.timer(TokioTimer::new()).header_read_timeout(self.patience).half_close(true);
        builder.max_buf_size(HEAD_BYTES_MAX).serve_connection(exchange.clone(), service_fn(answer))
    }

    /// Records an exchange that is under way, if it has come to a place from which a successor can go on.
    fn record_progress(&mut self, state: &mut State) -> io::Result<bool> {
        let is_asking = matches!(self.wire.bookmark().stage, Stage::Asking | Stage::Continued);
        if is_asking && state.output == CONTINUE {
            self.record_output(Stage::Continued, state)?;
        } else if is_asking && let Some(admitted) = &state.admitted {
            self.wire.transcript().write_admission(&(&state.stand_in, &*admitted.admission))?;
            self.wire.record(Stage::Admitted, Vec::new(), Some(state.input.len()))?;
        } else if let Some(cursor) = state.cursor.filter(|_| !state.output.is_empty()) {
            self.record_output(Stage::Streaming(cursor), state)?;
        } else {
            return Ok(false);
        }
        Ok(true)
    }

    fn record_output(&mut self, stage: Stage, state: &mut State) -> io::Result<()> {
        let mut output = mem::take(&mut state.output);
        let repeated_bytes = match self.repeating.take() {
            Some(Stage::Continued) if output.starts_with(CONTINUE) => CONTINUE.len(),
            Some(Stage::Streaming(_)) => {
                let head_end = output.windows(HEAD_END.len()).position(|window| window == HEAD_END);
                head_end.map_or(0, |position| position + HEAD_END.len())
            }
            _ => 0,
        };
        output.drain(..repeated_bytes);
        let is_over = matches!(stage, Stage::Asking | Stage::Closing);
        // A mere repetition must not pass for progress.
        if !is_over && output.is_empty() {
            return Ok(());
        }
        self.wire.record(stage, output, is_over.then_some(state.input.len()))
    }
}

/// On a full port, an idle connection makes room. One that an earlier gateway has begun is never turned away.
fn find_seat(ports: &Ports, port: Port, is_local: bool, has_begun: bool) -> Option<Seat> {
    let limits = ports.gateway.connection_limits;
    let places = if port == Port::Public { limits.public } else { limits.admin };
    loop {
        let seat = ports.seat(port, is_local, has_begun);
        if seat.as_ref().is_some_and(|seat| !seat.is_refusal) || !ports.gateway.connections.evict(port, places) {
            return seat;
        }
    }
}

/// Any bookmark is progress.
fn task(id: u64, bookmark: u64) -> Task {
    Task { subject: id, reached: bookmark, until: bookmark + 1, ..Task::default() }
}
