//! The active gateway's main loop. It gets connections from the keeper, or accepts them itself while the keeper does
//! not, and runs a task for each.

use std::collections::HashMap;
use std::future::pending;
use std::io;
use std::net::{Shutdown, TcpListener};
use std::os::fd::AsFd;
use std::panic::AssertUnwindSafe;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::FutureExt;
use standfast_control::{BEAT_INTERVAL, Blame, ConnectionHandoff, Port};
use standfast_ipc::{Connection, Handles, Link, is_readable_within};
use standfast_journal::Heartbeat;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use tokio::task::JoinSet;
use tokio::time::{Instant, MissedTickBehavior, interval, sleep, sleep_until};

use super::connection::HttpConnection;
use super::duplicates::Duplicates;
use super::handoff::{HandoffLink, OpenConnections};
use super::{Handler, Transport};
use crate::async_fd::watch;
use crate::control::Control;

/// A keeper whose heartbeat has not changed for this many of ours counts as stalled.
const KEEPER_STALL_BEATS: u32 = 2;
/// A client that the keeper has left waiting for this long is accepted here.
const ACCEPT_TIMEOUT: Duration = Duration::from_millis(15);
/// After a takeover, how long to wait for a silent keeper to hand over the connections. The keeper's are preferred to
/// the standby's duplicates, since only the keeper knows which connection to blame for a crash.
const HANDOFF_TIMEOUT: Duration = Duration::from_millis(100);
/// How long replies that the end of a drain cuts off have to send their errors.
const ABORT_GRACE: Duration = Duration::from_secs(1);

pub struct Server<H> {
    transport: Arc<Transport>,
    handler: H,
    connections: OpenConnections,
    tasks: JoinSet<u64>,
    keeper: Option<KeeperLink>,
    /// Whether all the connections of an earlier gateway have arrived.
    has_inherited: bool,
    /// The connections that this gateway has held as a standby.
    duplicates: Option<Duplicates>,
    /// When to resume the duplicates, unless the keeper has handed over the connections by then.
    handoff_deadline: Option<Instant>,
}

struct KeeperLink {
    handoff: HandoffLink,
    heartbeat: Heartbeat,
    seen_beats: u64,
    /// The number of our own heartbeats since the keeper's last changed.
    missed_beats: u32,
    /// By when it must have accepted a client that is waiting.
    accept_deadline: Option<Instant>,
    /// It has missed that deadline, and has shown no sign of life since.
    is_late: bool,
}

impl<H: Handler> Server<H> {
    pub fn new(transport: Arc<Transport>, handler: H) -> Self {
        Self {
            transport,
            handler,
            connections: HashMap::new(),
            tasks: JoinSet::new(),
            keeper: None,
            has_inherited: false,
            duplicates: None,
            handoff_deadline: None,
        }
    }

    /// Calls `on_inherited` once it has resumed all connections of the last gateway. Returns after the drain.
    pub async fn run(
        mut self,
        listeners: [TcpListener; 2],
        duplicates: Duplicates,
        on_inherited: impl FnOnce(),
    ) -> io::Result<()> {
        let inbox = watch(duplicates.inbox_reader(), Interest::READABLE)?;
        self.duplicates = Some(duplicates);
        let (transport, mut beats) = (Arc::clone(&self.transport), interval(BEAT_INTERVAL));
        beats.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let ([public, admin], mut watched) = (listeners.map(Arc::new), None);
        let (mut drain_end, mut is_draining) = (pin!(end_of_drain(&transport.control)), false);
        let mut on_inherited = Some(on_inherited);
        self.connect_keeper(transport.new_keeper.next().await)?;
        while !(is_draining && self.has_inherited && self.connections.is_empty()) {
            if is_draining || self.connections.len() >= transport.permits.limits.total {
                watched = None;
            } else if watched.is_none() {
                let watch = |listener| watch(Arc::clone(listener), Interest::READABLE);
                watched = Some([watch(&public)?, watch(&admin)?]);
            }
            let accept_deadline = self.keeper.as_ref().and_then(|keeper| keeper.accept_deadline);
            let is_accepting = self.keeper.as_ref().is_none_or(|keeper| keeper.is_late);
            let to_keeper = self.keeper.as_ref().filter(|_| is_accepting).map(|keeper| keeper.handoff.link());
            tokio::select! {
                keeper = transport.new_keeper.next() => self.connect_keeper(keeper)?,
                next = or_never(self.keeper.as_mut().map(|keeper| keeper.handoff.next(&self.connections))) => match next? {
                    Some((message, handles)) => self.receive(message, handles),
                    None => {
                        self.keeper = None;
                        self.finish_inheriting();
                    }
                },
                accepted = accept(watched.as_ref(), self.duplicates.as_ref(), to_keeper), if is_accepting => {
                    let (port, connection, has_keeper_got_it) = accepted;
                    if let Some(keeper) = self.keeper.as_mut().filter(|_| !has_keeper_got_it) {
                        keeper.handoff.offer(connection.id);
                    }
                    self.serve(connection, port, Blame::default());
                }
                received = inbox.async_io(Interest::READABLE, |inbox| inbox.try_receive()) => {
                    received?.into_iter().for_each(|(message, handles)| self.receive_from_inbox(message, handles));
                }
                () = client_waits(watched.as_ref()), if !is_accepting && accept_deadline.is_none() => {
                    self.keeper.iter_mut().for_each(|keeper| keeper.accept_deadline = Some(Instant::now() + ACCEPT_TIMEOUT));
                }
                () = or_never(accept_deadline.map(sleep_until)) => {
                    let is_late = has_client(&public) || has_client(&admin);
                    self.keeper.iter_mut().for_each(|keeper| (keeper.accept_deadline, keeper.is_late) = (None, is_late));
                }
                () = or_never(self.handoff_deadline.map(sleep_until)) => self.adopt_duplicates(),
                Some(id) = self.tasks.join_next() => self.release(id?),
                _ = beats.tick() => self.beat(),
                () = transport.control.draining.cancelled(), if !is_draining => is_draining = true,
                () = &mut drain_end => break,
            }
            if let Some(notify) = on_inherited.take_if(|_| self.has_inherited) {
                notify();
            }
        }
        Ok(())
    }

    fn connect_keeper(&mut self, keeper: Option<(Heartbeat, Link)>) -> io::Result<()> {
        let Some((heartbeat, link)) = keeper else { return Ok(()) };
        // The last keeper has gone, but what it had sent may still be unread.
        while let Some(Ok(Some((message, handles)))) = self.keeper.as_ref().map(|last| last.handoff.try_receive()) {
            self.receive(message, handles);
        }
        let handoff = HandoffLink::new(link, &self.connections)?;
        self.keeper = Some(KeeperLink {
            handoff,
            heartbeat,
            seen_beats: 0,
            missed_beats: 0,
            accept_deadline: None,
            is_late: false,
        });
        self.handoff_deadline = (!self.has_inherited).then(|| Instant::now() + HANDOFF_TIMEOUT);
        Ok(())
    }

    fn receive(&mut self, message: ConnectionHandoff, handles: Handles) {
        self.keeper.iter_mut().for_each(|keeper| (keeper.accept_deadline, keeper.is_late) = (None, false));
        self.handoff_deadline = self.handoff_deadline.map(|_| Instant::now() + HANDOFF_TIMEOUT);
        match message {
            ConnectionHandoff::Connection { id, .. } if self.connections.contains_key(&id) => {}
            ConnectionHandoff::Connection { id, port, blame } => match Connection::from_handles(id, handles) {
                // It may have come as a duplicate or through the inbox, and have been finished meanwhile.
                Ok(connection) if connection.has_ended() => self.release(id),
                Ok(connection) => {
                    // The keeper also sends it to the standby, but may be slower than the first reply.
                    let duplicates = self.duplicates.as_ref().filter(|_| self.has_inherited);
                    duplicates.inspect(|duplicates| duplicates.send(port, &connection));
                    self.serve(connection, port, blame);
                }
                Err(_) => {
                    tracing::warn!("a connection is lost for lack of descriptors");
                    self.release(id);
                }
            },
            ConnectionHandoff::Complete => self.finish_inheriting(),
            ConnectionHandoff::Release { .. } => {}
        }
    }

    /// Most are known already, since their accepter is alive.
    fn receive_from_inbox(&mut self, message: ConnectionHandoff, handles: Handles) {
        if let ConnectionHandoff::Connection { id, port, blame } = message
            && !self.connections.contains_key(&id)
            && let Ok(connection) = Connection::from_handles(id, handles)
            && !connection.has_ended()
        {
            self.duplicates.iter().for_each(|duplicates| duplicates.send(port, &connection));
            self.keeper.iter_mut().for_each(|keeper| keeper.handoff.offer(id));
            self.serve(connection, port, blame);
        }
    }

    fn serve(&mut self, connection: Connection, port: Port, blame: Blame) {
        let (id, connection) = (connection.id, Arc::new(connection));
        self.duplicates.iter_mut().for_each(|duplicates| duplicates.forget(id));
        self.connections.insert(id, (port, Arc::clone(&connection)));
        match HttpConnection::open(&self.transport, &self.handler, connection, port, blame) {
            Ok(connection) => {
                self.tasks.spawn(AssertUnwindSafe(connection.run()).catch_unwind().map(move |_| id));
            }
            Err(error) => {
                tracing::debug!("a connection is closed: {error}");
                self.release(id);
            }
        }
    }

    fn release(&mut self, id: u64) {
        // The client must see the end at once, though the keeper still has its duplicate.
        if let Some((_, connection)) = self.connections.remove(&id) {
            let _ = connection.socket.shutdown(Shutdown::Both);
        }
        if let Some(keeper) = &mut self.keeper {
            keeper.handoff.release(id);
        }
    }

    /// Resumes the connections that the keeper has not handed over, because it is dead, stalled or new.
    fn adopt_duplicates(&mut self) {
        self.handoff_deadline = None;
        for (port, connection) in self.duplicates.as_mut().map(Duplicates::take).unwrap_or_default() {
            if !self.connections.contains_key(&connection.id) {
                self.keeper.iter_mut().for_each(|keeper| keeper.handoff.offer(connection.id));
                self.serve(connection, port, Blame::default());
            }
        }
    }

    fn finish_inheriting(&mut self) {
        if !self.has_inherited {
            self.adopt_duplicates();
        }
        self.handler.on_takeover_complete();
        self.has_inherited = true;
    }

    fn beat(&mut self) {
        self.transport.control.heartbeat.beat();
        self.handler.on_tick();
        if let Some(KeeperLink { heartbeat, seen_beats, missed_beats, is_late, .. }) = &mut self.keeper {
            let beats = heartbeat.beats();
            // A keeper beats steadily only once its start-up is over.
            *missed_beats = if std::mem::replace(seen_beats, beats) == beats && heartbeat.has_progressed() {
                *missed_beats + 1
            } else {
                0
            };
            *is_late &= *missed_beats > 0;
        }
        self.transport.control.keeper_is_responsive.store(self.is_keeper_responsive(), Relaxed);
    }

    fn is_keeper_responsive(&self) -> bool {
        self.keeper.as_ref().is_some_and(|keeper| keeper.missed_beats < KEEPER_STALL_BEATS)
    }
}

async fn end_of_drain(control: &Control) {
    control.draining.cancelled().await;
    control.aborting.run_until_cancelled(sleep(control.limits().drain_timeout)).await;
    control.aborting.cancel();
    sleep(ABORT_GRACE).await;
}

/// Accepts a connection, and at once sends duplicates to the standby and the keeper. Also returns whether the keeper
/// has got one. Another goes to the inbox, since a successor may have taken over before they are sent.
async fn accept(
    listeners: Option<&[AsyncFd<Arc<TcpListener>>; 2]>,
    duplicates: Option<&Duplicates>,
    to_keeper: Option<Arc<Link>>,
) -> (Port, Connection, bool) {
    let Some([public, admin]) = listeners else { return pending().await };
    let links = [duplicates.map(Duplicates::inbox), duplicates.map(Duplicates::queue), to_keeper.as_deref()];
    let accept = |listener: &TcpListener, port| {
        let message = |id| ConnectionHandoff::Connection { id, port, blame: Blame::default() };
        Connection::accept_and_send(listener, links, None, message).map(|(new, [.., is_sent])| (port, new, is_sent))
    };
    loop {
        let accepted = tokio::select! {
            accepted = public.async_io(Interest::READABLE, |listener| accept(listener, Port::Public)) => accepted,
            accepted = admin.async_io(Interest::READABLE, |listener| accept(listener, Port::Admin)) => accepted,
        };
        match accepted {
            Ok(accepted) => return accepted,
            // Out of descriptors, most likely. Trying again at once would only spin.
            Err(_) => sleep(BEAT_INTERVAL).await,
        }
    }
}

async fn client_waits(listeners: Option<&[AsyncFd<Arc<TcpListener>>; 2]>) {
    let Some([public, admin]) = listeners else { return pending().await };
    // Most often the keeper has accepted it by now.
    let look = |listener: &Arc<TcpListener>| has_client(listener).then_some(()).ok_or(io::ErrorKind::WouldBlock.into());
    tokio::select! {
        _ = public.async_io(Interest::READABLE, look) => {}
        _ = admin.async_io(Interest::READABLE, look) => {}
    }
}

fn has_client(listener: &TcpListener) -> bool {
    is_readable_within(listener.as_fd(), Duration::ZERO).unwrap_or(false)
}

async fn or_never<T>(future: Option<impl Future<Output = T>>) -> T {
    match future {
        Some(future) => future.await,
        None => pending().await,
    }
}
