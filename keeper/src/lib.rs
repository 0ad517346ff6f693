//! The keeper: it holds every handle and socket, and starts, watches and replaces the other processes.
//!
//! It never parses a request or a checkpoint, and never loads the CUDA driver.

mod banner;
mod child;
mod confinement;
mod continuity;
mod crashes;
mod default_dir;
mod devices;
mod doctor;
mod elasticity;
mod estate;
mod front;
mod gpu;
mod habits;
mod host_memory;
mod memory;
mod model;
mod porter;
mod post;
mod reception;
mod residence;
mod retry;
mod service;
mod settings;
mod sharing;
mod signals;
mod sizing;
mod state_dir;
mod supervisor;
mod survivors;
mod upgrade;
mod watchdog;
mod worker;

use std::net::{TcpListener, ToSocketAddrs};
use std::os::fd::AsFd;
use std::sync::{Arc, mpsc};

use anyhow::{Context, Result, ensure};
pub use default_dir::locate;
pub use doctor::{Verdict, examine};
pub use gpu::private::PrivateMps;
pub use gpu::probe::{check_health, find_gpu};
pub use gpu::warden::run_warden;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
pub use settings::{Lineage, Settings};
use standfast_control::{Access, GatewaySettings, NodeRole};
use standfast_ipc::SharedMemory;
use standfast_journal::Meters;
use standfast_store::Month;
pub use state_dir::{ADMIN_URL_FILE, TOKEN_FILE, is_in_use};
pub use upgrade::request_upgrade;

use self::confinement::Confinement;
use self::estate::{LISTENER, METERS};
use self::reception::Reception;
use self::state_dir::StateDir;
use self::supervisor::Supervisor;
use self::worker::Family;

/// Serves until SIGINT or SIGTERM, then drains. No child and no shared memory outlives this call.
///
/// Start-up and recovery are the same: what an earlier keeper's children hand over is used, and the rest is made.
/// `read_settings` is called again for each reload.
pub fn run(read_settings: &dyn Fn() -> Result<Settings>) -> Result<()> {
    let settings = read_settings()?;
    let signals = signals::catch()?;
    // The usual soft limit of 1,024 descriptors is below the limit on connections. Children inherit this.
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
    standfast_ipc::make_room_for_connections();

    let state_dir = StateDir::open(continuity::state_dir(&settings)?, settings.limits.hang_timeout)?;
    let reception = Reception::open(&state_dir.hall, settings.lineage.check_passed())?;
    service::answer_watchdog(Arc::clone(&reception));
    let (sender, events) = mpsc::channel();
    signals::forward(signals, sender.clone(), Arc::clone(&reception));

    let mut gateway = GatewaySettings {
        limits: settings.limits,
        tenants: settings.tenants.clone(),
        access: access(&settings, &state_dir)?,
        state_dir: std::path::absolute(&state_dir.path)?,
        store: settings.store.clone(),
        instance: 0,
        admin_token: state_dir.admin_token()?,
        node_token: settings.node_token.clone().filter(|_| settings.node_role() == NodeRole::Worker),
        metrics_token: settings.metrics_token.clone(),
        public_metrics: settings.public_metrics,
        connections: sizing::connections(maximum.unwrap_or(u64::MAX), settings.models.len(), &settings.limits)?,
        tls: settings.tls.clone(),
        cors_origins: settings.cors_origins.clone(),
    };
    state_dir.remember(&settings.tenants)?;
    if gateway.connections.public < settings.limits.max_connections.get().into() {
        let most = gateway.connections.public;
        tracing::warn!("the limit on open files allows only {most} connections; raise it with `ulimit -n`");
    }
    let addresses = [("--listen", &settings.listen), ("--admin-listen", &settings.admin_listen)];
    let names = addresses.map(|(flag, address)| format!("{LISTENER}{flag} {address}"));
    let (survivors, mut estate) = survivors::gather(&state_dir.hall, &settings.lineage, &names, &settings.limits)?;
    // Before anything slow, so that a port in use is reported at once.
    let [public, admin] = [0, 1].map(|port| {
        let (flag, address) = addresses[port];
        let listener = estate.handle(&names[port], || Ok(TcpListener::bind(address)?)).and_then(open_port);
        listener.with_context(|| format!("cannot listen on {address} ({flag})"))
    });
    let (public, admin) = (public?, admin?);
    let (public_address, admin_address) = (public.local_addr()?, admin.local_addr()?);
    let needs_key = gateway.access == Access::KeysOnly;
    state_dir.announce(&banner::admin_url(admin_address, &settings));

    continuity::note_start(&settings, &state_dir);
    gateway.instance = estate.value("gateway/instance", || Ok(fastrand::u64(..)))?;
    // A keeper that adopts a running server has the meters, and so does not depend on the store.
    estate.handle(METERS, || {
        sharing::arrive(settings.store.as_ref(), &state_dir).and_then(|()| new_meters(&state_dir))
    })?;
    let confinement = Confinement::new(&settings, &state_dir.path);
    let family =
        Family { estate, events: sender, hall: Arc::clone(&state_dir.hall), limits: settings.limits, confinement };
    let mut supervisor =
        Supervisor::new((settings, read_settings), &state_dir, gateway, [public, admin], family, events, reception)?;
    supervisor.adopt(survivors, state_dir.has_fenced_a_keeper)?;
    if supervisor.start()? {
        banner::print(&supervisor, public_address, admin_address, needs_key);
        service::announce_ready();
    }
    // Also after a signal in start-up, since adopted processes have replies to finish.
    supervisor.serve();
    let store = supervisor.settings.store.take();
    drop(supervisor);
    sharing::leave(store.as_ref(), &state_dir);
    Ok(())
}

/// It also opens a listener again that an interrupted drain has closed.
fn open_port(listener: TcpListener) -> Result<TcpListener> {
    // Connections wait here while a process is replaced. The kernel lowers this to its own limit.
    rustix::net::listen(&listener, i32::MAX)?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

/// The month's budgets go on from the ledger.
fn new_meters(state_dir: &StateDir) -> Result<SharedMemory> {
    let (meters, month) = (Meters::open(Meters::create()?)?, Month::of(jiff::Timestamp::now()));
    for (tenant, tokens) in state_dir.store()?.month_tokens(month)? {
        meters.of(&tenant).add_month_tokens(month.number(), tokens);
    }
    for (tenant, tokens) in state_dir.store()?.month_elsewhere(month)? {
        meters.of(&tenant).set_month_elsewhere(month.number(), tokens);
    }
    Ok(meters.memory().as_fd().try_clone_to_owned()?.into())
}

/// Losing a config file must not open a server that had tenants.
fn access(settings: &Settings, state_dir: &StateDir) -> Result<Access> {
    let has_tenants = state_dir.store()?.has_had_tenants()? || !settings.tenants.is_empty();
    // A shared store may have tenants of which this server has not heard yet.
    if settings.no_auth || has_tenants || settings.store.is_some() {
        return Ok(if settings.no_auth { Access::Open } else { Access::KeysOnly });
    }
    const REMEDY: &str =
        "define tenants with `standfast tenant add` or in a --config file, or pass --no-auth to serve anyone";
    let addresses = settings.listen.to_socket_addrs();
    let mut addresses = addresses.with_context(|| format!("cannot listen on {} (--listen)", settings.listen))?;
    let is_loopback = addresses.all(|address| address.ip().to_canonical().is_loopback());
    if settings.node_role() == NodeRole::Worker && (!is_loopback || state_dir.has_had_tenants()) {
        return Ok(Access::KeysOnly);
    }
    ensure!(is_loopback, "{} can be reached from other machines; {REMEDY}", settings.listen);
    ensure!(!state_dir.has_had_tenants(), "{state_dir} has been used with tenants; {REMEDY}");
    Ok(Access::OpenUntilFirstTenant)
}
