//! The keeper: it holds every handle and socket, and starts, watches and replaces the other processes.
//!
//! It never parses a request or a checkpoint, and never loads the CUDA driver.

mod banner;
mod child;
mod confinement;
mod crashes;
mod devices;
mod doctor;
mod estate;
mod gpu;
mod memory;
mod model;
mod porter;
mod post;
mod reception;
mod service;
mod settings;
mod signals;
mod sizing;
mod state_dir;
mod supervisor;
mod survivors;
mod upgrade;
mod watchdog;
mod worker;

use std::net::{TcpListener, ToSocketAddrs};
use std::sync::{Arc, mpsc};

use anyhow::{Context, Result, ensure};
pub use doctor::{Verdict, examine};
pub use gpu::warden::run_warden;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
pub use settings::{Lineage, ModelSettings, Settings};
use standfast_control::GatewaySettings;
pub use upgrade::request_upgrade;

use self::confinement::Confinement;
use self::estate::LISTENER;
use self::reception::Reception;
use self::state_dir::StateDir;
use self::supervisor::Supervisor;
use self::worker::Family;

/// Serves until SIGINT or SIGTERM, then drains. No child and no shared memory outlives this call.
///
/// Start-up and recovery are the same: what an earlier keeper's children hand over is used, and the rest is made.
pub fn run(settings: Settings) -> Result<()> {
    let signals = signals::catch()?;
    // The usual soft limit of 1,024 descriptors is below the limit on connections. Children inherit this.
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
    standfast_ipc::make_room_for_connections();

    let state_dir =
        StateDir::open(settings.state_dir.as_deref(), admin_port(&settings)?, settings.limits.hang_timeout)?;
    let reception = Reception::open(&state_dir.hall, settings.lineage.check_passed())?;
    service::answer_watchdog(Arc::clone(&reception));
    let (sender, events) = mpsc::channel();
    signals::forward(signals, sender.clone(), Arc::clone(&reception));

    let gateway = GatewaySettings {
        limits: settings.limits,
        tenants: settings.tenants.clone(),
        open: is_open(&settings, &state_dir)?,
        admin_token: state_dir.admin_token()?,
        connections: sizing::connections(maximum.unwrap_or(u64::MAX), settings.models.len(), &settings.limits)?,
    };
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
    let (public_address, admin_address, needs_key) = (public.local_addr()?, admin.local_addr()?, !gateway.open);

    let devices = devices::assign(&settings, &state_dir.mps_logs()?, &mut estate)?;
    let confinement = Confinement::new(&settings, &state_dir.path, !devices.1.is_empty());
    let family =
        Family { estate, events: sender, hall: Arc::clone(&state_dir.hall), limits: settings.limits, confinement };
    let mut supervisor = Supervisor::new(&settings, gateway, [public, admin], devices, family, events, reception)?;
    supervisor.adopt(survivors, state_dir.has_fenced_a_keeper)?;
    if supervisor.start()? {
        banner::print(&settings, &supervisor, public_address, admin_address, needs_key);
        service::announce_ready();
    }
    // Also after a signal in start-up, since adopted processes have replies to finish.
    supervisor.serve();
    Ok(())
}

fn admin_port(settings: &Settings) -> Result<u16> {
    let context = || format!("cannot listen on {} (--admin-listen)", settings.admin_listen);
    Ok(settings.admin_listen.to_socket_addrs().with_context(context)?.next().with_context(context)?.port())
}

/// It also opens a listener again that an interrupted drain has closed.
fn open_port(listener: TcpListener) -> Result<TcpListener> {
    // Connections wait here while a process is replaced. The kernel lowers this to its own limit.
    rustix::net::listen(&listener, i32::MAX)?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

/// Whether requests need no key. Losing a config file must not open a server that had tenants.
fn is_open(settings: &Settings, state_dir: &StateDir) -> Result<bool> {
    if !settings.tenants.is_empty() {
        state_dir.remember_tenants()?;
        return Ok(settings.no_auth);
    }
    const REMEDY: &str = "define tenants with keys in a --config file, or pass --no-auth to serve anyone";
    let addresses = settings.listen.to_socket_addrs();
    let mut addresses = addresses.with_context(|| format!("cannot listen on {} (--listen)", settings.listen))?;
    let is_loopback = addresses.all(|address| address.ip().to_canonical().is_loopback());
    ensure!(settings.no_auth || is_loopback, "{} can be reached from other machines; {REMEDY}", settings.listen);
    ensure!(settings.no_auth || !state_dir.has_had_tenants(), "{state_dir} has been used with tenants; {REMEDY}");
    Ok(true)
}
