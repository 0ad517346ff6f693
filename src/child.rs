use std::process::ExitCode;
use std::sync::Arc;
use std::{panic, thread};

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::low_level::exit;
use standfast_control::Report;
use standfast_ipc::Link;

const EXIT_PANICKED: i32 = 101;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Role {
    Loader,
    Gateway,
    Executor,
    Gpu,
    Warden,
}

/// A child's error goes to the keeper, which tells the user once.
pub fn run(role: Role) -> ExitCode {
    // It would otherwise be listed as `exe`, after the path that started it.
    let _ = rustix::thread::set_name(c"standfast");
    let link = Arc::new(Link::from_stdin().expect("standard input is open"));
    let outcome = match role {
        Role::Loader => only_order(&link).and_then(|order| standfast_models::load(&link, &order)),
        Role::Gateway => leave_stopping_to_keeper().and_then(|()| standfast_gateway::run(&link)),
        Role::Warden => leave_stopping_to_keeper().and_then(|()| standfast_keeper::run_warden(&link)),
        Role::Executor => {
            exit_on_panic();
            standfast_executor::run(&link)
        }
        // It stays until the keeper lets go, which may first ask MPS about it.
        Role::Gpu => only_order(&link).and_then(|order| crate::gpu::obey(&link, order)).map(|()| {
            loop {
                thread::park();
            }
        }),
    };
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    if link.send(&Report::Failed(format!("{error:#}")), &[]).is_err() {
        eprintln!("error: {error:#}");
    }
    // Without the exit handlers, since a failed GPU can hang the driver's.
    exit(1)
}

/// For a child that gets one order. The next thing that it can hear is the keeper's end, and then it exits too.
fn only_order<T: DeserializeOwned>(link: &Arc<Link>) -> Result<T> {
    let (order, _) = link.receive()?.context("the keeper sent no order")?;
    let link = Arc::clone(link);
    thread::spawn(move || {
        let _ = link.receive::<()>();
        exit(0);
    });
    Ok(order)
}

/// A service manager signals every process of a service at once.
fn leave_stopping_to_keeper() -> Result<()> {
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register(signal, Arc::default())?;
    }
    Ok(())
}

/// After a panic on any of an executor's threads, its standby is the quickest and the only safe way on.
fn exit_on_panic() {
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        report(panic);
        exit(EXIT_PANICKED);
    }));
}
