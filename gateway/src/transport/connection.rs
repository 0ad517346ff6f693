//! Serves one connection's requests in such a way that the next gateway can take over at any moment.
//!
//! Hyper reads and writes memory, not the socket, and each request gets a fresh instance of it. Between two polls its
//! output is recorded with a checkpoint, and only then sent. The next gateway gives hyper the recorded request again,
//! or a placeholder if the request was admitted, and skips the output that is already recorded.

use std::convert::Infallible;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Poll, ready};
use std::time::Duration;
use std::{io, mem};

use futures_util::{FutureExt, TryFutureExt};
use hyper::body::Incoming;
use hyper::header::{CONNECTION, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::{HttpService, service_fn};
use hyper_util::rt::TokioTimer;
use standfast_control::{Blame, Port, Task, Verdict};
use standfast_ipc::{Connection, monotonic_now};

use tokio::sync::oneshot;
use tower::ServiceExt;

use super::eviction::{Owner, Registration};
use super::exchange::{Exchange, HEAD_BYTES_MAX, State};
use super::log::Stage;
use super::permits::ConnectionPermit;
use super::socket::LoggedSocket;
use super::spill::Spill;
use super::{Handler, Rejection, Request, Response, ResponseBody, ResumeState, Service, TenantCounters, Transport};
use crate::control::Control;
use crate::counter::{CounterGuard, SharedCounter};

/// How long a connection that is being refused or closed may still send.
const LINGER: Duration = Duration::from_secs(2);
const CONTINUE: &[u8] = b"HTTP/1.1 100 Continue\r\n\r\n";
const HEAD_END: &[u8] = b"\r\n\r\n";
/// A connection that still crashes gateways when they only try to send it an error is closed unanswered.
const CRASHES_MAX: u16 = 3;

pub struct HttpConnection<R: ResumeState> {
    control: Arc<Control>,
    id: u64,
    socket: LoggedSocket<R::Cursor>,
    service: Service,
    timeout: Duration,
    peer: Owner,
    registration: Registration<ConnectionPermit>,
    evicted: Option<oneshot::Receiver<()>>,
    /// What the reply that is being sent counts against.
    sending: Sending,
    /// The placeholder and the resume state of a request that an earlier gateway has admitted.
    inherited: Option<(String, R)>,
    /// The stage that an earlier gateway had recorded, until hyper's output has caught up with it.
    repeating: Option<Stage<R::Cursor>>,
}

enum Step<C> {
    Flush,
    Spill(Spill),
    ReadSpill,
    /// Hyper has written the rest of the reply, which is still to be recorded.
    End(Stage<C>),
    Closed,
}

#[derive(Default)]
struct Sending {
    /// The counter of its tenant's unsent output.
    unsent_bytes: Option<SharedCounter>,
    /// When its request was admitted, on the monotonic clock.
    arrival: Option<Duration>,
    held: Vec<CounterGuard>,
}

impl<R: ResumeState> HttpConnection<R> {
    /// Opens a new connection, or resumes one at its last checkpoint together with its admitted request.
    pub fn open(
        transport: &Transport,
        handler: &impl Handler<Reply = R>,
        connection: Arc<Connection>,
        port: Port,
        blame: Blame,
    ) -> io::Result<Self> {
        let (control, id) = (Arc::clone(&transport.control), connection.id);
        let tls_config =
            transport.certificate.config().filter(|_| port == Port::Public || !transport.admin_is_loopback);
        let socket = LoggedSocket::resume(Arc::clone(&connection), tls_config)?;
        let (number, stage) = (socket.checkpoint().number, socket.checkpoint().stage);
        let blame = blame.standing(0, number);
        if blame.crashes > CRASHES_MAX {
            return Err(io::Error::other("it keeps crashing gateways"));
        }
        let _working = control.begin_work(task(id, number));
        let peer = connection.socket.peer_addr().ok().map(|peer| peer.ip().to_canonical());
        let is_local = peer.is_some_and(|peer| peer.is_loopback());
        let permit = transport.permits.acquire(port, is_local, number > 0).ok_or(io::ErrorKind::ConnectionRefused)?;
        let (mut service, timeout) = match permit.is_rejected {
            true => (handler.rejection(Rejection::TooManyConnections), LINGER),
            false => (handler.service(port), control.limits().client_timeout),
        };
        connection.socket.set_nodelay(true)?;
        // The kernel drops a client that has accepted no byte for this long while we had some to send.
        rustix::net::sockopt::set_tcp_user_timeout(&connection.socket, timeout.as_millis() as u32)?;
        let mut inherited = None;
        if let Stage::Admitted | Stage::Streaming(_) = stage {
            let (placeholder, saved) = socket.log().resume_state()?;
            let cursor = if let Stage::Streaming(cursor) = stage { Some(cursor) } else { None };
            inherited = Some((placeholder, handler.restore(saved, cursor)?));
        }
        if blame.verdict() == Verdict::Culprit {
            tracing::error!("a request keeps crashing gateways, and is given up");
            match &mut inherited {
                Some((_, admitted)) => admitted.fail(),
                None => service = handler.rejection(Rejection::CrashesGateways),
            }
        }
        let peer = Owner::peer(peer);
        let (registration, evicted) = transport.permits.table.register(port, id, permit);
        let mut sending = Sending::default();
        if let Some(id) = socket.checkpoint().tenant.filter(|_| socket.has_unsent_output()) {
            let TenantCounters { connections, unsent_bytes } = handler.tenant_counters(id);
            let arrival = inherited.as_ref().map(|(_, admitted)| admitted.admitted_at());
            sending = Sending { unsent_bytes: Some(unsent_bytes), arrival, held: vec![connections.hold(1)] };
        }
        let (evicted, repeating) = (Some(evicted), Some(stage));
        let mut this =
            Self { control, id, socket, service, timeout, peer, registration, evicted, sending, inherited, repeating };
        // Any other connection may be in the middle of a request or a reply, which its first poll will show.
        if this.inherited.is_none() && (number == 0 || this.socket.checkpoint().tenant.is_none()) {
            this.set_idle();
        }
        Ok(this)
    }

    pub async fn run(mut self) -> io::Result<()> {
        let evicted = self.evicted.take().expect("it runs once");
        let outcome = tokio::select! {
            biased;
            _ = evicted => Ok(()),
            outcome = self.serve_requests() => outcome,
        };
        self.socket.remove_spill();
        outcome
    }

    async fn serve_requests(&mut self) -> io::Result<()> {
        // What an earlier gateway has recorded and not sent.
        self.flush().await?;
        self.sending = Sending::default();
        while self.socket.checkpoint().stage != Stage::Closing {
            self.exchange().await?;
            // A client without a key that does not read its reply counts as idle, and so can be evicted.
            if self.sending.unsent_bytes.is_none() && self.sending.arrival.is_none() {
                self.set_idle();
            }
            self.flush().await?;
            self.sending = Sending::default();
            self.set_idle();
            self.control.heartbeat.mark_progress();
        }
        self.set_idle();
        self.control.draining.run_until_cancelled(tokio::time::timeout(LINGER, self.socket.linger())).await;
        Ok(())
    }

    /// Serves one request, and returns once its whole reply is recorded.
    async fn exchange(&mut self) -> io::Result<()> {
        let (placeholder, admitted) = self.inherited.take().unzip();
        let input = [placeholder.unwrap_or_default().into_bytes(), self.socket.recorded_input()?].concat();
        let exchange = Exchange::new(input, admitted);
        exchange.state().serial = [self.id, self.socket.checkpoint().answered];
        exchange.state().is_with_front = self.socket.is_with_front();
        if let Stage::Sending(cursor) = self.socket.checkpoint().stage {
            exchange.state().resumed_at = Some(cursor);
        }
        let mut http = pin!(self.start_hyper(&exchange));
        let mut draining = pin!(self.control.draining.clone().cancelled_owned().fuse());
        let mut is_announced = false;
        loop {
            let step = poll_fn(|context| {
                loop {
                    let task = task(self.id, self.socket.checkpoint().number);
                    let _working = self.control.begin_work(task);
                    exchange.state().task = task;
                    let is_closed = http.as_mut().poll(context).is_ready();
                    let mut state = exchange.state();
                    self.observe_exchange(&mut state);
                    if state.is_aborted {
                        return Poll::Ready(Err(io::ErrorKind::ConnectionAborted.into()));
                    } else if is_closed || state.wants_input && state.has_whole_request() {
                        let stage = if is_closed { Stage::Closing } else { Stage::Reading };
                        return Poll::Ready(Ok(Step::End(stage)));
                    } else if self.record_progress(&mut state)? {
                        return Poll::Ready(Ok(Step::Flush));
                    } else if self.socket.has_ended() {
                        return Poll::Ready(
                            self.socket.record(Stage::Closing, Vec::new(), Some(0)).map(|()| Step::Closed),
                        );
                    }
                    if self.socket.has_unread_spill() {
                        return if state.wants_input { Poll::Ready(Ok(Step::ReadSpill)) } else { Poll::Pending };
                    } else if let Some(spill) = self.due_spill(&state) {
                        return Poll::Ready(Ok(Step::Spill(spill)));
                    }
                    // A request that came before the drain is still answered, and so is one whose handshake did.
                    let is_late = state.wants_input && self.control.draining.is_cancelled();
                    is_announced |= is_late && self.socket.is_in_handshake();
                    let is_due = is_late && (is_announced || self.socket.has_input()?);
                    if !is_due && draining.as_mut().poll(context).is_ready() {
                        http.as_mut().graceful_shutdown();
                    } else if state.wants_input || state.input.is_empty() && self.socket.hides_hang_ups() {
                        (state.input, state.wants_input) = (ready!(self.socket.poll_read(context))?.into(), false);
                        state.is_with_front = self.socket.is_with_front();
                        if self.socket.output_bytes() > 0 {
                            return Poll::Ready(Ok(Step::Flush));
                        }
                    } else {
                        return self.socket.poll_hang_up(context);
                    }
                }
            });
            match step.await? {
                Step::Flush => self.flush().await?,
                Step::Spill(spill) => self.socket.spill(spill).await?,
                Step::ReadSpill => {
                    let input = self.socket.read_spill().await?;
                    let mut state = exchange.state();
                    (state.input, state.wants_input) = (input.into(), false);
                }
                Step::Closed => return Ok(()),
                Step::End(stage) => {
                    if let Some(admitted) = exchange.admitted() {
                        admitted.before_end().await;
                    }
                    let _working = self.control.begin_work(exchange.task());
                    return self.record_output(stage, &mut exchange.state());
                }
            }
        }
    }

    /// Input that hyper has not taken may be the next request's, so nothing is spilled while there is some.
    fn due_spill(&self, state: &State<R>) -> Option<Spill> {
        let path = state.spill_path.as_ref().filter(|_| state.input.is_empty())?;
        self.socket.due_spill(|| path.clone(), state.head_bytes?)
    }

    /// Copies from the exchange whose request it is, and marks the connection as busy once the request's head has come.
    fn observe_exchange(&mut self, state: &mut State<R>) {
        if let Some(id) = state.caller {
            self.socket.note_tenant(id);
        }
        self.sending.unsent_bytes.clone_from(&state.unsent_bytes);
        self.sending.arrival = state.admitted.as_ref().map(R::admitted_at);
        self.sending.held.append(&mut state.held);
        if state.head_bytes.is_some() { self.registration.set_busy() } else { self.set_idle() }
    }

    fn set_idle(&mut self) {
        let owner = self.socket.checkpoint().tenant.map_or(self.peer, Owner::Tenant);
        self.registration.set_idle(owner, self.socket.input_bytes());
    }

    /// Sends the recorded output. A reply keeps its slots until it is sent, so a client that reads too slowly is
    /// dropped.
    async fn flush(&mut self) -> io::Result<()> {
        let _unsent = self.sending.unsent_bytes.as_ref().map(|counter| counter.hold(self.socket.output_bytes()));
        // A tenant's reply that needs no admission has this long for each flush.
        let start = self.sending.arrival.or_else(|| self.sending.unsent_bytes.is_some().then(monotonic_now));
        let Some(start) = start else { return self.socket.flush().await };
        let limits = self.control.limits();
        let allowed = limits.request_timeout.saturating_add(limits.client_timeout);
        let left = allowed.saturating_sub(monotonic_now().saturating_sub(start));
        tokio::time::timeout(left, self.socket.flush()).await?
    }

    fn start_hyper(
        &self,
        exchange: &Exchange<R>,
    ) -> http1::Connection<
        Exchange<R>,
        impl HttpService<Incoming, ResBody = ResponseBody, Error = Infallible, Future: Send> + use<R>,
    > {
        let (service, shared, is_last) = (self.service.clone(), exchange.clone(), self.socket.has_old_keys());
        let answer = move |mut request: Request| {
            let exchange = shared.clone();
            exchange.note_head(&request);
            request.extensions_mut().insert(exchange.clone());
            let close_if_due = move |mut response: Response| {
                exchange.admitted().inspect(|admitted| admitted.on_status(response.status()));
                if exchange.resumed_at().is_some() && !response.status().is_success() {
                    exchange.abort();
                }
                if is_last || !exchange.state().has_whole_request() {
                    response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
                }
                response
            };
            service.clone().oneshot(request).map_ok(close_if_due)
        };
        let mut builder = http1::Builder::new();
        // With `half_close`, hyper does not look for the client's hang-up while it answers. The logged socket does
        // that.
        builder.timer(TokioTimer::new()).header_read_timeout(self.timeout).half_close(true);
        builder.max_buf_size(HEAD_BYTES_MAX).serve_connection(exchange.clone(), service_fn(answer))
    }

    /// Records an exchange that is under way, if it has reached a point from which the next gateway can go on.
    fn record_progress(&mut self, state: &mut State<R>) -> io::Result<bool> {
        let is_reading = matches!(self.socket.checkpoint().stage, Stage::Reading | Stage::SentContinue);
        if is_reading && state.output == CONTINUE {
            self.record_output(Stage::SentContinue, state)?;
        } else if is_reading && let Some(admitted) = &state.admitted {
            self.socket.log().write_resume_state(&(&state.placeholder, admitted.save()))?;
            self.socket.record(Stage::Admitted, Vec::new(), Some(state.input.len()))?;
        } else if let Some(cursor) = state.cursor.filter(|_| !state.output.is_empty()) {
            let stage = if state.admitted.is_some() { Stage::Streaming(cursor) } else { Stage::Sending(cursor) };
            self.record_output(stage, state)?;
        } else {
            return Ok(false);
        }
        Ok(true)
    }

    fn record_output(&mut self, stage: Stage<R::Cursor>, state: &mut State<R>) -> io::Result<()> {
        let mut output = mem::take(&mut state.output);
        let repeated_bytes = match self.repeating.take() {
            Some(Stage::SentContinue) if output.starts_with(CONTINUE) => CONTINUE.len(),
            Some(Stage::Streaming(_) | Stage::Sending(_)) => {
                let start = if output.starts_with(CONTINUE) { CONTINUE.len() } else { 0 };
                let head_end = output[start..].windows(HEAD_END.len()).position(|window| window == HEAD_END);
                start + head_end.map_or(0, |position| position + HEAD_END.len())
            }
            _ => 0,
        };
        output.drain(..repeated_bytes);
        let is_over = matches!(stage, Stage::Reading | Stage::Closing);
        // Repeating an earlier gateway's output must not count as progress.
        if !is_over && output.is_empty() {
            return Ok(());
        }
        self.socket.record(stage, output, is_over.then_some(state.input.len()))
    }
}

/// The task that a crash is blamed on. Any new checkpoint counts as progress on it.
fn task(id: u64, checkpoint: u64) -> Task {
    Task { subject: id, reached: checkpoint, until: checkpoint + 1, ..Task::default() }
}
