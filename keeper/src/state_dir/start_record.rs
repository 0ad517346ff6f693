//! What ties a start to the server's earlier ones: its state directory, and what it was configured with.

use std::net::ToSocketAddrs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use standfast_control::Requester;

use super::StateDir;
use super::default_path::{self, Addresses};
use crate::settings::Settings;

pub fn state_dir(settings: &Settings) -> Result<PathBuf> {
    settings.state_dir.clone().map_or_else(|| default_path::for_server(&addresses(settings)?), Ok)
}

/// Once the ports are bound. A full disk must not stop a keeper, and the next start notes what this one could not.
pub fn note_start(settings: &Settings, state_dir: &StateDir) {
    let requester = Requester { actor: "server".into(), call: format!("start-{:x}", fastrand::u128(..)) };
    let notes = [
        addresses(settings).and_then(|addresses| default_path::record(&state_dir.path, &addresses)),
        state_dir.store().and_then(|mut store| Ok(store.note_start(&requester, &settings.configuration())?)),
    ];
    for error in notes.into_iter().filter_map(Result::err) {
        tracing::error!("cannot record the configuration in {state_dir}: {error:#}");
    }
    // They were stored before any model was known, or the model has gone. A shared store's may be for other servers.
    if settings.store.is_none() {
        for (tenant, model) in state_dir.store().and_then(|store| Ok(store.unknown_models()?)).unwrap_or_default() {
            tracing::warn!("the tenant {tenant:?} lists the model {model:?}, which is not served");
        }
    }
}

fn addresses(settings: &Settings) -> Result<Addresses> {
    let resolve = |address: &str, flag| {
        let context = || format!("cannot listen on {address} ({flag})");
        address.to_socket_addrs().with_context(context)?.next().with_context(context)
    };
    let admin_port = resolve(&settings.admin_listen, "--admin-listen")?.port();
    Ok(Addresses { listen: resolve(&settings.listen, "--listen")?, admin_port })
}
