//! A standby holds a duplicate of each connection's descriptors, so that connections survive even if the keeper and the
//! active gateway die together.
//!
//! The keeper and the active gateway put each connection in one queue, which the current standby reads. No message is
//! needed when a connection ends: it is shut down then, which every holder sees.
//!
//! In the other direction the same pair of sockets is the *inbox*, which the active gateway reads. A connection goes
//! there if the process that has accepted it might die with no gateway knowing of it.

use std::collections::HashMap;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Instant;

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::Errno;
use standfast_control::{Blame, ConnectionHandoff, Port};
use standfast_ipc::{Connection, Link, Notifier};

/// Ids for epoll that no connection has.
const QUEUE: u64 = 0;
const STOP: u64 = u64::MAX;

pub struct Duplicates {
    sender: Arc<Link>,
    receiver: Link,
    /// By connection id, with the time at which each arrived.
    held: HashMap<u64, (Port, Connection, Instant)>,
}

/// The thread that collects the duplicates while this gateway is a standby.
pub struct DuplicateCollector {
    stop: Arc<Notifier>,
    thread: JoinHandle<Duplicates>,
}

impl DuplicateCollector {
    pub fn start(sender: Link, receiver: Link) -> io::Result<Self> {
        let (stop, watched) = (Arc::new(Notifier::new()?), epoll::create(CreateFlags::CLOEXEC)?);
        epoll::add(&watched, &receiver, EventData::new_u64(QUEUE), EventFlags::IN)?;
        epoll::add(&watched, &*stop, EventData::new_u64(STOP), EventFlags::IN)?;
        let duplicates = Duplicates { sender: Arc::new(sender), receiver, held: HashMap::new() };
        let thread = thread::Builder::new().name("duplicates".into()).spawn(move || duplicates.collect(&watched))?;
        Ok(Self { stop, thread })
    }

    pub fn finish(self) -> io::Result<Duplicates> {
        self.stop.notify();
        self.thread.join().map_err(|_| io::Error::other("the thread that holds the connections has panicked"))
    }
}

impl Duplicates {
    /// The queue that the next standby reads.
    pub fn queue(&self) -> &Link {
        &self.sender
    }

    /// The end at which the inbox is written.
    pub fn inbox(&self) -> &Link {
        &self.receiver
    }

    /// The end at which the inbox is read.
    pub fn inbox_reader(&self) -> Arc<Link> {
        Arc::clone(&self.sender)
    }

    /// Queues a connection for the next standby. If the queue is full, the standby gets it from the next keeper.
    pub fn send(&self, port: Port, connection: &Connection) {
        let passing = ConnectionHandoff::Connection { id: connection.id, port, blame: Blame::default() };
        let _ = self.sender.send(&passing, &connection.handles());
    }

    /// Drops the duplicate of a connection that is being served.
    pub fn forget(&mut self, id: u64) {
        self.held.remove(&id);
    }

    /// Takes the connections that are still open, in the order in which to resume them. Call it before there is another
    /// standby.
    pub fn take(&mut self) -> Vec<(Port, Connection)> {
        while self.receive().is_some() {}
        let mut open: Vec<_> = self.held.drain().map(|(_, held)| held).filter(|held| !held.1.has_ended()).collect();
        open.sort_by_cached_key(|(_, connection, since)| (connection.precedence(), *since));
        open.into_iter().map(|(port, connection, _)| (port, connection)).collect()
    }

    fn collect(mut self, watched: &OwnedFd) -> Self {
        let mut space = [MaybeUninit::uninit(); 64];
        loop {
            let events = match epoll::wait(watched, &mut space, None) {
                Ok((events, _)) => events,
                Err(Errno::INTR) => continue,
                Err(_) => return self,
            };
            for event in events {
                match event.data.u64() {
                    STOP => return self,
                    QUEUE => {
                        if let Some((_, connection, _)) = self.receive().and_then(|id| self.held.get(&id)) {
                            // With no flags, epoll reports only the connection's end.
                            let id = EventData::new_u64(connection.id);
                            let _ = epoll::add(watched, &connection.socket, id, EventFlags::empty());
                        }
                    }
                    // Closing it would not remove it from epoll, since other processes hold it too.
                    id => _ = self.held.remove(&id).map(|(_, ended, _)| epoll::delete(watched, &ended.socket)),
                }
            }
        }
    }

    /// Receives the next connection from the queue, and returns its id.
    fn receive(&mut self) -> Option<u64> {
        let Ok(Some((ConnectionHandoff::Connection { id, port, .. }, handles))) = self.receiver.try_receive() else {
            return None;
        };
        if let Ok(connection) = Connection::from_handles(id, handles) {
            self.held.entry(id).or_insert((port, connection, Instant::now()));
        }
        Some(id)
    }
}
