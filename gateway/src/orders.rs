//! The thread that hears the keepers, from a gateway's start as a standby to its end.

use std::sync::Arc;
use std::sync::mpsc::Sender;
use std::thread;

use anyhow::Result;
use standfast_control::{GatewayOrder, Report, Role, Status};
use standfast_ipc::{Heard, Tether, monotonic_now};

use crate::state::{Gateway, Model};

/// Tells `briefed` of the first status. That follows the models, which a successor must know before it answers anyone.
/// Returns when no keeper wants this process any longer.
pub fn obey(tether: &Tether, gateway: &Gateway, briefed: Sender<()>) -> Result<()> {
    let (mut briefed, mut has_reported) = (Some(briefed), false);
    loop {
        match tether.hear()? {
            Heard::Order(GatewayOrder::Start(settings), mut handles) => {
                gateway.configure(settings)?;
                has_reported = false;
                gateway.new_keeper.announce(&mut handles)?;
                gateway.petitions.repeat_reloads();
            }
            Heard::Order(GatewayOrder::Configure(settings), _) => {
                // The reload has revoked the keys of the tenants that it has removed.
                let caught_up = gateway.books.open_store().and_then(|store| gateway.directory.catch_up(&store));
                let _ = caught_up.inspect_err(|error| tracing::error!("cannot read the store: {error}"));
                gateway.configure(settings)?;
            }
            Heard::Order(GatewayOrder::Answer { call, refusal }, _) => gateway.petitions.answer(&call, refusal),
            Heard::Order(GatewayOrder::Serve(lane), handles) => {
                if gateway.model(lane.number).is_none() {
                    gateway.add_model(Model::open(gateway, lane, handles)?);
                    gateway.pulse.beat();
                }
            }
            Heard::Order(GatewayOrder::Status(status), _) => {
                let started = status.started;
                // A new keeper's start-up is no news to the clients of a server that is serving.
                if started || !gateway.status.load().started {
                    gateway.set_status(status);
                }
                if started && !std::mem::replace(&mut has_reported, true) {
                    tether.report(&Report::Serving);
                }
                briefed.take().map(|briefed| briefed.send(()));
            }
            Heard::Order(GatewayOrder::Drain { until }, _) => {
                gateway.draining.cancel();
                // A gateway that takes over in a drain has only what is left of its time.
                let aborting = gateway.aborting.clone();
                thread::Builder::new().spawn(move || {
                    thread::sleep(until.saturating_sub(monotonic_now()));
                    aborting.cancel();
                })?;
            }
            Heard::Dismissed => gateway.draining.cancel(),
            Heard::KeeperGone => {
                gateway.petitions.give_up_all_but_reloads();
                let mut status = Status::clone(&gateway.status.load());
                status.processes.retain(|process| process.role != Role::Keeper);
                gateway.status.store(Arc::new(status));
                // Half briefed, it could only do harm.
                if briefed.is_some() {
                    return Ok(());
                }
            }
            Heard::Abandoned => {
                tracing::error!("no keeper has come within the grace period");
                gateway.petitions.give_up();
                // The executors end now too, so no reply can be finished.
                gateway.aborting.cancel();
                gateway.draining.cancel();
                return Ok(());
            }
        }
    }
}
