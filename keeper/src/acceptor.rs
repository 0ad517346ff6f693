//! Accepts connections, passes them to the active gateway, and keeps a duplicate of each for the next one. The
//! standby gets a duplicate too.
//!
//! It has a thread of its own, so that nothing else that the keeper does delays a client.

use std::collections::{BTreeMap, VecDeque};
use std::net::TcpListener;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{io, thread};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::net::Shutdown;
use standfast_control::{Blame, ConnectionHandoff, Port, Task};
use standfast_ipc::{Connection, Handles, Link, Notifier};

/// After a lack of descriptors, trying again at once would only spin.
const RETRY_PAUSE: Duration = Duration::from_millis(100);

pub struct Acceptor {
    /// Public and admin.
    pub listeners: [TcpListener; 2],
    /// The queue that the standby reads.
    duplicates: Link,
    /// The queue that the active gateway reads, whichever that is. Unlike a gateway's own link, it outlives this keeper.
    inbox: Link,
    /// Tells the thread that the links have changed.
    notifier: Notifier,
    state: Mutex<State>,
}

#[derive(Default)]
pub struct State {
    held: BTreeMap<u64, HeldConnection>,
    held_max: usize,
    /// The links to gateways that have not taken over.
    standbys: Vec<Arc<Link>>,
    /// The connections that the standby has yet to be sent.
    to_duplicate: VecDeque<u64>,
    active: Option<ActiveGateway>,
    is_closed: bool,
}

struct HeldConnection {
    connection: Connection,
    port: Port,
    blame: Blame,
    since: Instant,
}

struct ActiveGateway {
    link: Arc<Link>,
    /// `None` stands for [`ConnectionHandoff::Complete`].
    outbox: VecDeque<Option<u64>>,
    has_passed_all: bool,
}

impl Acceptor {
    pub fn start(listeners: [TcpListener; 2], duplicates: Link, inbox: Link, held_max: usize) -> io::Result<Arc<Self>> {
        let acceptor = Arc::new(Self {
            listeners,
            duplicates,
            inbox,
            notifier: Notifier::new()?,
            state: Mutex::new(State { held_max, ..State::default() }),
        });
        let shared = Arc::clone(&acceptor);
        thread::Builder::new().name("acceptor".into()).spawn(move || {
            loop {
                if let Err(error) = shared.poll_once() {
                    tracing::warn!("cannot take or pass on a connection: {error}");
                    thread::sleep(RETRY_PAUSE);
                }
            }
        })?;
        Ok(acceptor)
    }

    /// Returns the end of a new link for a gateway. The gateway is sent all connections once it writes to that link.
    pub fn link_for_gateway(&self) -> io::Result<OwnedFd> {
        let (link, their_end) = Link::pair()?;
        let mut state = self.state();
        state.standbys.push(Arc::new(link));
        state.to_duplicate = state.held.keys().copied().collect();
        self.notifier.notify();
        Ok(their_end)
    }

    pub fn blame(&self, tasks: &[Task]) {
        for &task in tasks {
            self.state().held.entry(task.subject).and_modify(|held| held.blame = held.blame.after_crash(task, true));
        }
    }

    /// Returns a lock if the keeper and both gateways all hold every connection. Nothing is accepted while it is held.
    pub fn lock_if_settled(&self) -> Option<MutexGuard<'_, State>> {
        let is_settled = |active: &ActiveGateway| active.has_passed_all && active.outbox.is_empty();
        Some(self.state())
            .filter(|state| state.to_duplicate.is_empty() && state.active.as_ref().is_some_and(is_settled))
    }

    /// Closes both ports, in every process that holds them.
    pub fn close(&self) {
        let mut state = self.state();
        state.is_closed = true;
        self.listeners.iter().for_each(|listener| _ = rustix::net::shutdown(listener, Shutdown::Read));
    }

    fn poll_once(&self) -> io::Result<()> {
        let (links, is_congested, has_duplicates, is_accepting) = {
            let state = self.state();
            let links: Vec<_> =
                state.active.iter().map(|active| &active.link).chain(&state.standbys).cloned().collect();
            (links, state.is_congested(), !state.to_duplicate.is_empty(), state.is_accepting())
        };
        let listeners = &self.listeners[..if is_accepting { 2 } else { 0 }];
        let handles =
            listeners.iter().map(AsFd::as_fd).chain([self.notifier.as_fd()]).chain(links.iter().map(AsFd::as_fd));
        let mut watched: Vec<_> = handles.map(|handle| PollFd::from_borrowed_fd(handle, PollFlags::IN)).collect();
        watched.extend(links.first().filter(|_| is_congested).map(|link| PollFd::new(link, PollFlags::OUT)));
        watched.extend((has_duplicates && !is_congested).then(|| PollFd::new(&self.duplicates, PollFlags::OUT)));
        retry_on_intr(|| poll(&mut watched, None))?;
        self.notifier.clear();

        let mut state = self.state();
        state.read_gateways();
        for ((listener, port), watched) in listeners.iter().zip(Port::BOTH).zip(&watched) {
            if !watched.revents().is_empty() && state.is_accepting() {
                state.accept(listener, port, &self.duplicates, &self.inbox)?;
            }
        }
        state.send()?;
        state.send_duplicates(&self.duplicates)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl HeldConnection {
    fn new(connection: Connection, port: Port) -> Self {
        Self { connection, port, blame: Blame::default(), since: Instant::now() }
    }
}

impl State {
    /// While no gateway can take them, clients wait in the listener's queue, which no death can harm.
    fn is_accepting(&self) -> bool {
        !self.is_closed
            && self.held.len() < self.held_max
            && self.active.as_ref().is_some_and(|active| active.outbox.is_empty())
    }

    fn is_congested(&self) -> bool {
        self.active.as_ref().is_some_and(|active| !active.outbox.is_empty())
    }

    fn accept(&mut self, listener: &TcpListener, port: Port, duplicates: &Link, inbox: &Link) -> io::Result<()> {
        let Some(active) = &mut self.active else { return Ok(()) };
        let links = [Some(&*active.link), Some(duplicates).filter(|_| !self.standbys.is_empty())];
        match Connection::accept_and_send(listener, links, Some(inbox), |id| ConnectionHandoff::Connection {
            id,
            port,
            blame: Blame::default(),
        }) {
            Err(error) if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::ConnectionAborted) => {
                Ok(())
            }
            accepted => {
                let (connection, [has_active_got_it, has_standby_got_it]) = accepted?;
                active.outbox.extend((!has_active_got_it).then_some(Some(connection.id)));
                self.to_duplicate.extend((!has_standby_got_it).then_some(connection.id));
                self.held.insert(connection.id, HeldConnection::new(connection, port));
                Ok(())
            }
        }
    }

    fn read_gateways(&mut self) {
        let has_message = |link: &mut Arc<Link>| link.wait(Duration::ZERO).unwrap_or(false);
        let successors: Vec<_> = self.standbys.extract_if(.., has_message).collect();
        // Read the old gateway's last messages before its successor's first.
        self.read_active();
        for link in successors.into_iter().filter(|link| !link.is_broken().unwrap_or(true)) {
            // Connections that have sent nothing yet go in order of arrival, so that the same ones are admitted as
            // before.
            let mut ids: Vec<_> = self.held.keys().copied().collect();
            ids.sort_by_cached_key(|id| (self.held[id].connection.precedence(), self.held[id].since));
            let outbox = ids.into_iter().map(Some).chain([None]).collect();
            self.active = Some(ActiveGateway { link, outbox, has_passed_all: false });
            self.read_active();
        }
    }

    fn read_active(&mut self) {
        while let Some(active) = &mut self.active {
            match active.link.try_receive() {
                Ok(Some((ConnectionHandoff::Connection { id, port, .. }, handles))) => self.hold(id, port, handles),
                Ok(Some((ConnectionHandoff::Release { id }, _))) => {
                    // The shutdown makes the standby drop its duplicate. The gateway does it too, unless it never got
                    // the socket.
                    let _ = self.held.remove(&id).map(|held| held.connection.socket.shutdown(std::net::Shutdown::Both));
                }
                Ok(Some((ConnectionHandoff::Complete, _))) => active.has_passed_all = true,
                Ok(None) => self.active = None,
                Err(_) => break,
            }
        }
    }

    fn hold(&mut self, id: u64, port: Port, handles: Handles) {
        match Connection::from_handles(id, handles) {
            Ok(connection) => {
                self.held.entry(id).or_insert(HeldConnection::new(connection, port));
                self.to_duplicate.push_back(id);
            }
            Err(_) => tracing::warn!("for lack of descriptors, a connection would not outlive the gateway"),
        }
    }

    /// The standby gets a connection only after the active gateway. Otherwise this keeper's death could leave one that
    /// nobody serves or closes.
    fn send_duplicates(&mut self, queue: &Link) -> io::Result<()> {
        if self.standbys.is_empty() {
            self.to_duplicate.clear();
        }
        while let Some(&id) = self.to_duplicate.front().filter(|_| !self.is_congested()) {
            if let Some(&HeldConnection { ref connection, port, blame, .. }) = self.held.get(&id) {
                match queue.send(&ConnectionHandoff::Connection { id, port, blame }, &connection.handles()) {
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                    sent => sent?,
                }
            }
            self.to_duplicate.pop_front();
        }
        Ok(())
    }

    fn send(&mut self) -> io::Result<()> {
        let Some(ActiveGateway { link, outbox, .. }) = &mut self.active else { return Ok(()) };
        while let Some(next) = outbox.front() {
            let sent = match next.map(|id| self.held.get(&id)) {
                None => link.send(&ConnectionHandoff::Complete, &[]),
                Some(None) => Ok(()),
                Some(Some(&HeldConnection { ref connection, port, blame, .. })) => {
                    link.send(&ConnectionHandoff::Connection { id: connection.id, port, blame }, &connection.handles())
                }
            };
            match sent.as_ref().map_err(io::Error::kind) {
                Ok(()) => _ = outbox.pop_front(),
                // The next poll finds room, or the gateway's end.
                Err(io::ErrorKind::WouldBlock | io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset) => break,
                Err(_) => return sent,
            }
        }
        Ok(())
    }
}
