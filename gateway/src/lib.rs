//! The gateway process: HTTP, tenants, and text to tokens and back.
//!
//! It never touches weights, KV pages or a device. Requests reach an executor only through its journal.

mod admin;
mod auth;
mod body;
mod desk;
mod error;
mod generation;
mod observe;
mod public;
mod reply;
mod request;
mod server;
mod state;
mod stop;
mod utf8;

use std::net::TcpListener;
use std::sync::Arc;
use std::thread;

use anyhow::{Result, bail};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use standfast_control::{GatewayOrder, Report};
use standfast_ipc::{Link, monotonic_now};
use tokio::runtime;

use self::state::{Gateway, Model};

/// Serves until the keeper orders a drain or has gone, then finishes the replies in flight.
pub fn run(link: &Link) -> Result<()> {
    let since = monotonic_now();
    let Some((GatewayOrder::Start(settings), mut handles)) = link.receive()? else {
        bail!("the keeper sent no settings")
    };
    let mut listeners: Option<[TcpListener; 2]> = Some([handles.take()?, handles.take()?]);
    // The usual soft limit of 1,024 descriptors is below the limit on connections.
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;

    // The cores belong to the executors.
    let workers = thread::available_parallelism().map_or(1, |cores| cores.get().div_ceil(8).min(4));
    let runtime = runtime::Builder::new_multi_thread().worker_threads(workers).enable_all().build()?;
    let inside = runtime.enter();
    let gateway = Arc::new(Gateway::new(settings)?);

    loop {
        match link.receive()? {
            Some((GatewayOrder::Serve { model, vocabulary, created_unix_s }, handles)) => {
                gateway.add_model(Model::open(model, vocabulary, created_unix_s, handles)?);
            }
            Some((GatewayOrder::Status(status), _)) => {
                let started = status.started;
                let had_started = gateway.status.swap(Arc::new(status)).started;
                // The first status follows the models, which a successor must know before it answers anyone.
                if let Some(listeners) = listeners.take() {
                    server::start(&gateway, listeners)?;
                    link.send(&Report::Active { since, ready: monotonic_now(), takeover: 0 }, &[])?;
                }
                if started && !had_started {
                    link.send(&Report::Serving, &[])?;
                }
            }
            Some((GatewayOrder::Start(_), _)) => bail!("the keeper sent settings twice"),
            Some((GatewayOrder::Drain, _)) => break,
            // Executors end with their keeper, so no reply can be finished.
            None => break gateway.aborting.cancel(),
        }
    }
    runtime.block_on(server::drain(&gateway));
    drop(inside);
    runtime.shutdown_background();
    Ok(())
}
