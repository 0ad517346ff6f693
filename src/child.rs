use std::process::{self, ExitCode};
use std::sync::Arc;
use std::{panic, thread};

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;
use signal_hook::consts::{SIGINT, SIGTERM};
use standfast_control::Report;
use standfast_ipc::{Handles, Link};

const EXIT_PANICKED: i32 = 101;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Role {
    Loader,
    Gateway,
    Executor,
}

/// A child's error goes to the keeper, which tells the user once.
pub fn run(role: Role) -> ExitCode {
    // It would otherwise be listed as `exe`, after the path that started it.
    let _ = rustix::thread::set_name(c"standfast");
    let link = Arc::new(Link::from_stdin().expect("standard input is open"));
    let outcome = match role {
        Role::Loader => only_order(&link).and_then(|(order, _)| standfast_models::load(&link, &order)),
        Role::Gateway => leave_stopping_to_keeper().and_then(|()| standfast_gateway::run(&link)),
        Role::Executor => {
            exit_on_panic();
            only_order(&link).and_then(|(order, handles)| standfast_executor::run(&link, order, handles))
        }
    };
    let Err(error) = outcome else { return ExitCode::SUCCESS };
    if link.send(&Report::Failed(format!("{error:#}")), &[]).is_err() {
        eprintln!("error: {error:#}");
    }
    ExitCode::FAILURE
}

/// For a child that gets one order. The next thing that it can hear is the keeper's end, and then it exits too.
fn only_order<T: DeserializeOwned>(link: &Arc<Link>) -> Result<(T, Handles)> {
    let order = link.receive()?.context("the keeper sent no order")?;
    let link = Arc::clone(link);
    thread::spawn(move || {
        let _ = link.receive::<()>();
        process::exit(0);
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
        process::exit(EXIT_PANICKED);
    }));
}
