//! The gateway process: HTTP, tenants, and text to tokens and back.
//!
//! It never touches weights, KV pages or a device. Requests reach an executor only through its journal.
//!
//! Each layer imports only those below it:
//!
//! | Module | Job |
//! |---|---|
//! | `commands` | Applies the keeper's commands to the other layers |
//! | `http` | The service on each port: CORS, probes, the log of responses |
//! | `admin` | The admin API, the status, the metrics page and the console |
//! | `api` | The tenants' API. Each dialect is a module that parses requests and writes replies |
//! | `engine` | Admits requests to a model's journal, and turns their tokens into text and tool calls |
//! | `files` | Tenants' files and the records of their batches, on the disk |
//! | `tenants` | Authentication, quotas, billing, and each tenant's share of this process |
//! | `transport` | Connections and TLS that another gateway can take over |
//! | `control` | The settings, the drain, and calls to the keeper |
//!
//! To add a route, begin at `api/routes.rs` (or `admin/command.rs`). To add a sampling parameter, begin at
//! `api/sampling.rs`.

mod admin;
mod api;
#[allow(unsafe_code)]
mod async_fd;
mod commands;
mod control;
mod counter;
mod engine;
mod error;
mod files;
mod http;
mod metrics;
mod tenants;
mod transport;

use std::net::TcpListener;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, mpsc};
use std::thread;

use anyhow::{Context, Result, anyhow, bail};
use standfast_control::{Change, GatewayCommand, Report, Requester, handle};
use standfast_ipc::{KeeperChannel, Lease, exit_failing, monotonic_now};
use standfast_journal::{Heartbeat, UsageState};
use tokio::runtime;

use crate::admin::Admin;
use crate::api::ApiState;
use crate::commands::CommandLoop;
use crate::control::Control;
use crate::engine::Engine;
pub use crate::engine::run_schema_checker;
use crate::http::HttpHandler;
use crate::tenants::{StoreSync, Tenants};
use crate::transport::{DuplicateCollector, NewKeeper, Server, Transport};

/// What a main thread usually has. Templates recurse, and one that renders there must render in the blocking pool too.
const THREAD_STACK_BYTES: usize = 8 << 20;

/// Waits as a standby, then serves until the end of a drain.
///
/// One thread holds the lease and does all writing to sockets, connection logs and journals. So when the lease passes
/// to the next gateway, that writing has ended.
pub fn run(channel: &Arc<KeeperChannel>, heartbeat: &'static Heartbeat) -> Result<()> {
    let Some((GatewayCommand::Start(settings), mut handles)) = channel.next_command()? else {
        bail!("the keeper sent no settings")
    };
    standfast_ipc::make_room_for_connections();
    let new_keeper = NewKeeper::default();
    new_keeper.announce(&mut handles)?;
    let lease = Lease::open(handles.take(handle::GATEWAY_LEASE)?)?;
    let listeners: [TcpListener; 2] = [handles.take(handle::PUBLIC_LISTENER)?, handles.take(handle::ADMIN_LISTENER)?];
    let usage_state = UsageState::open(handles.take(handle::USAGE)?)?;
    let collector = DuplicateCollector::start(
        handles.take(handle::DUPLICATES_SENDER)?,
        handles.take(handle::DUPLICATES_RECEIVER)?,
    )?;

    let admin_is_loopback = listeners[1].local_addr()?.ip().to_canonical().is_loopback();
    let control = Arc::new(Control::new(settings, Arc::clone(channel), heartbeat));
    let tenants = Arc::new(Tenants::open(&control, usage_state).context("cannot open the store")?);
    let transport = Arc::new(Transport::new(Arc::clone(&control), new_keeper, admin_is_loopback)?);
    let engine = Arc::new(Engine::new(Arc::clone(&control), &tenants));
    let api = ApiState::new(Arc::clone(&tenants), Arc::clone(&engine), Arc::clone(&transport.permits));
    let admin = Admin::new(Arc::new(api), metrics::install_recorder()?, admin_is_loopback);
    let server = Server::new(Arc::clone(&transport), HttpHandler::new(admin, listeners[0].local_addr()?));
    let runtime = runtime::Builder::new_current_thread().thread_stack_size(THREAD_STACK_BYTES).enable_all().build()?;

    let commands = CommandLoop {
        control: Arc::clone(&control),
        transport,
        tenants: Arc::clone(&tenants),
        engine: Arc::clone(&engine),
    };
    if !start_command_loop(commands, Arc::clone(channel))? {
        return Ok(());
    }
    channel.declare(&Report::Standby);
    lease.hold()?;
    let since = monotonic_now();
    let declare_active = || channel.declare(&Report::Active { since, ready: monotonic_now(), takeover: 0 });
    // The last gateway may have died between changing a tenant and telling the keeper.
    if tenants.billing.take_over().context("cannot read the store")? {
        let requester = Requester { actor: "gateway".into(), call: format!("takeover-{since:?}") };
        drop(control.keeper.ask(Change::DedicatedTenantsChanged, &requester));
    }
    // The last gateway's requests must count before a new one comes, and before the store sync returns their budget.
    runtime.block_on(async { engine.models.instances().iter().for_each(|model| model.client.open()) });
    StoreSync::start(&control, &tenants.billing)?;
    let served = runtime.block_on(server.run(listeners, collector.finish()?, declare_active));
    runtime.shutdown_background();
    tenants.billing.close();
    served?;
    channel.report(&Report::Drained);
    Ok(())
}

/// Waits until the keeper has sent the models and the status. Returns false if the keeper died before that.
fn start_command_loop(commands: CommandLoop, channel: Arc<KeeperChannel>) -> Result<bool> {
    let (initialized, is_initialized) = mpsc::channel();
    thread::Builder::new().name("commands".into()).spawn(move || {
        let outcome = catch_unwind(AssertUnwindSafe(|| commands.run(&channel, initialized)));
        if let Err(error) = outcome.unwrap_or_else(|_| Err(anyhow!("it panicked on a command"))) {
            channel.report(&Report::Failed(format!("{error:#}")));
            exit_failing(1);
        }
    })?;
    Ok(is_initialized.recv().is_ok())
}
