//! The keeper: it holds every handle and socket, and starts and replaces the other processes.
//!
//! It never parses a request or a checkpoint, and never loads the CUDA driver.

mod banner;
mod child;
mod devices;
mod doctor;
mod gpu;
mod memory;
mod model;
mod post;
mod settings;
mod sizing;
mod state_dir;
mod supervisor;

use std::net::TcpListener;

use anyhow::{Context, Result, ensure};
pub use doctor::{Verdict, examine};
pub use gpu::warden::run_warden;
pub use settings::{ModelSettings, Settings};
use standfast_control::GatewaySettings;

use self::state_dir::StateDir;
use self::supervisor::Supervisor;

/// Serves until SIGINT or SIGTERM, then drains. No child and no shared memory outlives this call.
pub fn run(settings: Settings) -> Result<()> {
    // Before anything slow, so that a port in use is reported at once.
    let public = listen(&settings.listen, "--listen")?;
    let admin = listen(&settings.admin_listen, "--admin-listen")?;
    let (public_address, admin_address) = (public.local_addr()?, admin.local_addr()?);
    let state_dir = StateDir::open(settings.state_dir.as_deref(), admin_address.port())?;
    let gateway = GatewaySettings {
        limits: settings.limits,
        tenants: settings.tenants.clone(),
        open: is_open(&settings, &state_dir, public_address.ip().to_canonical().is_loopback())?,
        admin_token: state_dir.admin_token()?,
    };
    let needs_key = !gateway.open;

    let devices = devices::assign(&settings, &state_dir.mps_logs()?)?;
    let mut supervisor = Supervisor::new(&settings, gateway, [public, admin], devices)?;
    if supervisor.start()? {
        banner::print(&settings, &supervisor, public_address, admin_address, needs_key);
        supervisor.serve();
    }
    Ok(())
}

fn listen(address: &str, flag: &str) -> Result<TcpListener> {
    let listener = TcpListener::bind(address).with_context(|| format!("cannot listen on {address} ({flag})"))?;
    // Connections wait here while a gateway is replaced. The kernel lowers this to its own limit.
    rustix::net::listen(&listener, i32::MAX)?;
    Ok(listener)
}

/// Whether requests need no key. Losing a config file must not open a server that had tenants.
fn is_open(settings: &Settings, state_dir: &StateDir, is_loopback: bool) -> Result<bool> {
    if !settings.tenants.is_empty() {
        state_dir.remember_tenants()?;
        return Ok(settings.no_auth);
    }
    const REMEDY: &str = "define tenants with keys in a --config file, or pass --no-auth to serve anyone";
    ensure!(settings.no_auth || is_loopback, "{} can be reached from other machines; {REMEDY}", settings.listen);
    ensure!(settings.no_auth || !state_dir.has_had_tenants(), "{state_dir} has been used with tenants; {REMEDY}");
    Ok(true)
}
