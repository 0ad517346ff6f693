//! The end of a server. The replies in flight are finished first, with every process still replaced as usual.

use std::time::Duration;

use standfast_control::GatewayCommand;
use standfast_ipc::{Handles, monotonic_now};

use super::Supervisor;
use super::change_queue::NextChange;
use super::gateways::Gateways;
use super::memory_jobs::MemoryJobs;
use super::server::Server;
use crate::gpu::Gpu;
use crate::handover::orphans::{DRAIN_GRACE, MPS_SHUTDOWN_TIMEOUT};
use crate::process::awake_clock::AwakeClock;
use crate::process::failover::FailoverPair;
use crate::process::failover::member::Stage;
use crate::process::fd_store::{COMPATIBILITY, DRAIN_COMPATIBILITY, DRAIN_END};

/// Runs the loop until the gateway has drained, or a second signal cuts that short. It returns early with any change
/// that is asked for, because the caller holds a connection until it has an answer.
pub(super) fn drain_connections(supervisor: &mut Supervisor<'_>) -> Option<NextChange> {
    let server = &mut supervisor.server;
    let deadline = server.gateways.drain_end.unwrap_or_else(|| begin_drain(server)).saturating_add(DRAIN_GRACE);
    let is_drained = |gateways: &Gateways| gateways.has_drained || gateways.is_down();
    while supervisor.stop_signals == 1 && !is_drained(&supervisor.server.gateways) && monotonic_now() < deadline {
        supervisor.control_socket.state().refusal = Some("the server is shutting down".into());
        if let Some(change) = supervisor.changes.pop() {
            return Some(change);
        }
        supervisor.turn();
    }
    None
}

/// Children are killed as they are dropped. The clients of MPS must be ended through it before that.
pub(super) fn stop_processes(supervisor: &mut Supervisor<'_>) {
    let server = &mut supervisor.server;
    server.pairs_mut().for_each(FailoverPair::stop_spawning);
    // The standby goes first, or it would take over.
    server.gateways.pair.members.retain(|member| member.stage == Stage::Active);
    server.gateways.pair.members.clear();
    supervisor.memory_jobs = MemoryJobs::default();
    server.gpus.iter_mut().for_each(|gpu| gpu.close(&mut server.instances, &server.spawner, monotonic_now()));
    let mut clock = AwakeClock::default();
    while !supervisor.server.gpus.iter().all(Gpu::is_closed) && clock.read(monotonic_now()) < MPS_SHUTDOWN_TIMEOUT {
        supervisor.turn();
    }
}

/// Returns when the drain ends.
fn begin_drain(server: &mut Server<'_>) -> Duration {
    tracing::info!("finishing the replies in flight; interrupt again to stop at once");
    let until = record_drain(server);
    server.gateways.drain_end = Some(until);
    server.gateways.acceptor.close();
    server.gateways.broadcast(&GatewayCommand::Drain { until });
    until
}

/// Only a keeper that goes on with this drain adopts the processes afterwards. Returns when the drain ends.
fn record_drain(server: &mut Server<'_>) -> Duration {
    let (fd_store, end) =
        (&mut server.spawner.fd_store, monotonic_now().saturating_add(server.settings.limits.drain_timeout));
    let end = fd_store.value(DRAIN_END, || Ok(end)).unwrap_or(end);
    let compatibility = fd_store.0.insert(COMPATIBILITY.into(), Handles::default()).unwrap_or_default();
    fd_store.0.insert(DRAIN_COMPATIBILITY.into(), compatibility);
    for name in [DRAIN_END, DRAIN_COMPATIBILITY, COMPATIBILITY] {
        server.gateways.pair.processes().for_each(|gateway| server.spawner.send_fds(gateway, name));
    }
    end
}
