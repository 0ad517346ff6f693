//! A standby's duplicates of the connections, which so outlive the keeper and the active gateway together.
//!
//! The keeper and the active gateway put each connection in one queue, which the standby of the moment reads. Nobody
//! has to say when a connection has ended: it is shut down then, which every holder sees.

use std::collections::HashMap;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Instant;

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::Errno;
use standfast_control::{Blame, Passing, Port};
use standfast_ipc::{Bell, Connection, Link};

/// No connection has these ids.
const QUEUE: u64 = 0;
const STOP: u64 = u64::MAX;

pub struct Duplicates {
    sender: Link,
    receiver: Link,
    /// With the time at which each came.
    held: HashMap<u64, (Port, Connection, Instant)>,
}

/// The thread that keeps them while this gateway is a standby.
pub struct Collector {
    stop: Arc<Bell>,
    thread: JoinHandle<Duplicates>,
}

impl Collector {
    pub fn start(sender: Link, receiver: Link) -> io::Result<Self> {
        let (stop, watched) = (Arc::new(Bell::new()?), epoll::create(CreateFlags::CLOEXEC)?);
        epoll::add(&watched, &receiver, EventData::new_u64(QUEUE), EventFlags::IN)?;
        epoll::add(&watched, &*stop, EventData::new_u64(STOP), EventFlags::IN)?;
        let duplicates = Duplicates { sender, receiver, held: HashMap::new() };
        let thread = thread::Builder::new().name("duplicates".into()).spawn(move || duplicates.collect(&watched))?;
        Ok(Self { stop, thread })
    }

    pub fn finish(self) -> io::Result<Duplicates> {
        self.stop.ring();
        self.thread.join().map_err(|_| io::Error::other("the thread that holds the connections has panicked"))
    }
}

impl Duplicates {
    /// The next standby reads it.
    pub fn queue(&self) -> &Link {
        &self.sender
    }

    /// For the next standby. If the queue is full, that gets it from the next keeper.
    pub fn send(&self, port: Port, connection: &Connection) {
        let passing = Passing::Connection { id: connection.id, port, blame: Blame::default() };
        let _ = self.sender.send(&passing, &connection.handles());
    }

    /// It has come from the keeper too.
    pub fn forget(&mut self, id: u64) {
        self.held.remove(&id);
    }

    /// Those that are still open, in the order in which to take them up. Call it before there is another standby.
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
                            // With no flags, only its end is reported.
                            let id = EventData::new_u64(connection.id);
                            let _ = epoll::add(watched, &connection.socket, id, EventFlags::empty());
                        }
                    }
                    // Closing it would leave it watched, since others hold it too.
                    id => _ = self.held.remove(&id).map(|(_, ended, _)| epoll::delete(watched, &ended.socket)),
                }
            }
        }
    }

    /// The id of the next in the queue.
    fn receive(&mut self) -> Option<u64> {
        let Ok(Some((Passing::Connection { id, port, .. }, handles))) = self.receiver.try_receive() else {
            return None;
        };
        if let Ok(connection) = Connection::from_handles(id, handles) {
            self.held.entry(id).or_insert((port, connection, Instant::now()));
        }
        Some(id)
    }
}
