//! The gateway's end of the link over which it and the keeper hand connections to each other.

use std::collections::{BTreeSet, HashMap};
use std::io;
use std::sync::{Arc, Mutex, PoisonError};

use standfast_control::{Blame, ConnectionHandoff, Port, handle};
use standfast_ipc::{Connection, Handles, Link};
use standfast_journal::Heartbeat;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::Notify;

use crate::async_fd::{BOTH_WAYS, watch};

/// The gateway's connections, by id.
pub type OpenConnections = HashMap<u64, (Port, Arc<Connection>)>;

/// Passes the latest keeper's heartbeat and link from the control loop to the server.
#[derive(Default)]
pub struct NewKeeper {
    latest: Mutex<Option<(Heartbeat, Link)>>,
    arrived: Notify,
}

impl NewKeeper {
    pub fn announce(&self, handles: &mut Handles) -> io::Result<()> {
        let keeper = (Heartbeat::open(handles.take(handle::KEEPER_HEARTBEAT)?)?, handles.take(handle::HANDOFF_LINK)?);
        *self.latest.lock().unwrap_or_else(PoisonError::into_inner) = Some(keeper);
        self.arrived.notify_one();
        Ok(())
    }

    pub async fn next(&self) -> Option<(Heartbeat, Link)> {
        self.arrived.notified().await;
        self.latest.lock().unwrap_or_else(PoisonError::into_inner).take()
    }
}

pub struct HandoffLink {
    link: AsyncFd<Arc<Link>>,
    outbox: Outbox,
}

/// What a stalled keeper has yet to be told. A connection that comes and goes meanwhile leaves nothing here.
struct Outbox {
    to_offer: BTreeSet<u64>,
    to_release: Vec<u64>,
    is_complete: bool,
}

impl HandoffLink {
    /// A new keeper is offered all that the gateway holds.
    pub fn new(link: Link, connections: &OpenConnections) -> io::Result<Self> {
        let outbox =
            Outbox { to_offer: connections.keys().copied().collect(), to_release: Vec::new(), is_complete: false };
        Ok(Self { link: watch(Arc::new(link), BOTH_WAYS)?, outbox })
    }

    /// A connection that has been sent directly over this link need not be offered.
    pub fn link(&self) -> Arc<Link> {
        Arc::clone(self.link.get_ref())
    }

    pub fn offer(&mut self, id: u64) {
        self.outbox.to_offer.insert(id);
    }

    /// The keeper may hold a connection that was never offered, if it came through the inbox.
    pub fn release(&mut self, id: u64) {
        self.outbox.to_offer.remove(&id);
        self.outbox.to_release.push(id);
    }

    /// Sends what is due until a message arrives. `None` means that the keeper has died. It is safe to cancel.
    pub async fn next(&mut self, connections: &OpenConnections) -> io::Result<Option<(ConnectionHandoff, Handles)>> {
        let Self { link, outbox } = self;
        let sending = async {
            // Any error means that the keeper has died, which the receiving half finds after the last message.
            let _ = link.async_io(Interest::WRITABLE, |link| outbox.send(link, connections)).await;
            std::future::pending().await
        };
        tokio::select! {
            biased;
            never = sending => never,
            received = link.async_io(Interest::READABLE, |link| link.try_receive()) => received,
        }
    }

    pub fn try_receive(&self) -> io::Result<Option<(ConnectionHandoff, Handles)>> {
        self.link.get_ref().try_receive()
    }
}

impl Outbox {
    fn send(&mut self, link: &Link, connections: &OpenConnections) -> io::Result<()> {
        while let Some(&id) = self.to_offer.first() {
            let (port, connection) = &connections[&id];
            link.send(
                &ConnectionHandoff::Connection { id, port: *port, blame: Blame::default() },
                &connection.handles(),
            )?;
            self.to_offer.pop_first();
        }
        if !self.is_complete {
            link.send(&ConnectionHandoff::Complete, &[])?;
            self.is_complete = true;
        }
        while let Some(&id) = self.to_release.last() {
            link.send(&ConnectionHandoff::Release { id }, &[])?;
            self.to_release.pop();
        }
        Ok(())
    }
}
