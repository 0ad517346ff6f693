//! The active gateway and its standby, with what the keeper holds for them.

use std::io;
use std::net::TcpListener;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use standfast_control::{GatewayCommand, GatewaySettings, Role, handle};
use standfast_ipc::{Handles, Lease, Link, SharedMemory};
use standfast_journal::Heartbeat;

use crate::acceptor::Acceptor;
use crate::process::failover::FailoverPair;
use crate::process::fd_store::{FdStore, USAGE};
use crate::process::supervised::SupervisedProcess;

/// Both ends of the queue in which the standby gateway gets the connections. In the other direction it is the active
/// gateway's inbox.
const DUPLICATES: &str = "gateway/duplicates";

pub struct Gateways {
    pub pair: FailoverPair,
    pub settings: GatewaySettings,
    pub acceptor: Arc<Acceptor>,
    /// When the drain ends, on the monotonic clock. `None` until it begins.
    pub drain_end: Option<Duration>,
    pub has_drained: bool,
    lease: SharedMemory,
    keeper_heartbeat: &'static Heartbeat,
}

impl Gateways {
    /// Starts the acceptor. The processes come later, from adoption or from the loop.
    pub fn new(
        settings: GatewaySettings,
        listeners: [TcpListener; 2],
        keeper_heartbeat: &'static Heartbeat,
        fd_store: &mut FdStore,
    ) -> Result<Self> {
        let mut duplicates = fd_store.handles(DUPLICATES, || {
            let (sender, receiver) = Link::pair()?;
            Ok(Handles::duplicate(&[
                (handle::DUPLICATES_SENDER, sender.as_fd()),
                (handle::DUPLICATES_RECEIVER, receiver.as_fd()),
            ])?)
        })?;
        Ok(Self {
            pair: FailoverPair::new(Role::Gateway, None),
            acceptor: Acceptor::start(
                listeners,
                duplicates.take(handle::DUPLICATES_SENDER)?,
                duplicates.take(handle::DUPLICATES_RECEIVER)?,
                settings.connections.total,
            )?,
            settings,
            drain_end: None,
            has_drained: false,
            lease: fd_store.handle("gateway/lease", || Ok(Lease::create()?))?,
            keeper_heartbeat,
        })
    }

    pub fn contains(&self, pid: u32) -> bool {
        self.pair.members.iter().any(|member| member.pid == pid)
    }

    /// No gateway is active, and new ones keep crashing.
    pub fn is_down(&self) -> bool {
        self.pair.active().is_none() && self.pair.crash_loop().is_some()
    }

    pub fn broadcast(&self, command: &GatewayCommand) {
        self.pair.processes().for_each(|gateway| gateway.send(command, &[]));
    }

    pub fn send_start(&self, gateway: &SupervisedProcess, fd_store: &FdStore) -> io::Result<()> {
        let (handoff, [public, admin]) = (self.acceptor.link_for_gateway()?, &self.acceptor.listeners);
        let mut handles = vec![
            (handle::KEEPER_HEARTBEAT, self.keeper_heartbeat.memory().as_fd()),
            (handle::HANDOFF_LINK, handoff.as_fd()),
            (handle::GATEWAY_LEASE, self.lease.as_fd()),
            (handle::PUBLIC_LISTENER, public.as_fd()),
            (handle::ADMIN_LISTENER, admin.as_fd()),
        ];
        handles.extend(fd_store.0[USAGE].borrow().into_iter().map(|(_, usage)| (handle::USAGE, usage)));
        handles.extend(fd_store.0[DUPLICATES].borrow());
        gateway.send(&GatewayCommand::Start(self.settings.clone()), &handles);
        Ok(())
    }
}
