//! An upgrade, as the loop sees it: the keeper becomes the new binary, and then replaces its children one at a time.

use std::sync::Arc;

use super::Supervisor;
use crate::gpu::monitor::Monitor;
use crate::handover::upgrade;
use crate::process::failover::member::{Member, Stage};

/// Becomes the binary that has been asked for, or replaces one more process from before that. Each waits until the
/// keeper and both gateways all hold every connection.
pub(super) fn advance_upgrade(Supervisor { server, control_socket, memory_jobs, monitor, .. }: &mut Supervisor<'_>) {
    let (acceptor, gateways) = (Arc::clone(&server.gateways.acceptor), &server.gateways.pair);
    let is_starting = |member: &Member| member.stage == Stage::Starting;
    // While this process starts afresh, the standby is the second holder of the connections.
    let has_standby = gateways.is_complete() || gateways.crash_loop().is_some();
    let settled = acceptor.lock_if_settled().filter(|_| has_standby && !gateways.members.iter().any(is_starting));
    let mut request = control_socket.state();
    let is_decided = settled.is_some() || server.gateways.is_down();
    if let Some(binary) = request.upgrade.take_if(|_| is_decided && memory_jobs.are_done()) {
        let refusal = if settled.is_some() {
            tracing::info!("upgrading to {}", binary.display());
            *monitor = Monitor::default();
            // The next keeper might not find them, and then could not reap them.
            server.pairs_mut().for_each(|pair| pair.members.retain(|member| !is_starting(member)));
            format!("cannot run {}: {}", binary.display(), upgrade::exec_binary(&binary))
        } else {
            "no gateway is there to hold the connections meanwhile; restart the server instead".into()
        };
        tracing::error!("the upgrade is refused: {refusal}");
        request.refusal = Some(refusal);
    } else if let Some(pair) = server.pairs_mut().find(|pair| pair.is_outdated()).filter(|_| settled.is_some()) {
        pair.replace_outdated();
    }
}
