//! The entry point of each process that the keeper starts.

mod gpu;
mod migrator;

use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::{panic, process, thread};

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;
use signal_hook::consts::{SIGINT, SIGTERM};
use standfast_control::{Report, handle};
use standfast_ipc::{Handles, KeeperChannel, Link, exit_failing};
use standfast_journal::Heartbeat;
use standfast_sandbox::Profile;

const EXIT_PANICKED: u8 = 101;

#[derive(clap::Args)]
pub struct Flags {
    role: Role,
    #[arg(long)]
    sandbox: Option<Profile>,
    #[arg(long = "secret")]
    secrets: Vec<PathBuf>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Role {
    Fetcher,
    Loader,
    Gateway,
    Executor,
    Relay,
    Gpu,
    Migrator,
    MpsManager,
    Subject,
    SchemaChecker,
}

impl Flags {
    pub fn is_gateway(&self) -> bool {
        matches!(self.role, Role::Gateway)
    }
}

/// A child's error goes to the keeper, which tells the user once.
pub fn run(flags: &Flags) -> ExitCode {
    // It would otherwise be listed as `exe`, after the path that started it.
    let _ = rustix::thread::set_name(c"standfast");
    let link = Link::from_stdin().expect("standard input is open");
    match flags.role {
        Role::Fetcher => run_one_shot(link, flags, |_, command, mut handles| {
            standfast_models::fetch(&handles.take(handle::FETCH_LINK)?, command, &flags.secrets)
        }),
        Role::Loader => {
            run_one_shot(link, flags, |link, command, handles| standfast_models::load(link, &command, handles));
        }
        // It stays until the keeper lets go, which may first ask MPS about it.
        Role::Gpu => run_one_shot(link, flags, |link, command, _| {
            gpu::handle_command(link, command)?;
            loop {
                thread::park();
            }
        }),
        Role::Migrator => run_one_shot(link, flags, migrator::handle_command),
        Role::Gateway => run_long_lived(link, flags, |keeper_channel, heartbeat| {
            leave_stopping_to_keeper()?;
            standfast_keeper::relaunch_when_orphaned(keeper_channel)?;
            standfast_gateway::run(keeper_channel, heartbeat)
        }),
        Role::MpsManager => run_long_lived(link, flags, |keeper_channel, _| {
            leave_stopping_to_keeper()?;
            standfast_keeper::run_mps_manager(keeper_channel)
        }),
        Role::Relay => {
            exit_on_panic();
            run_long_lived(link, flags, standfast_relay::run);
        }
        Role::SchemaChecker => {
            return standfast_gateway::run_schema_checker().map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS);
        }
        Role::Subject => crate::faults::run_subject(link),
        Role::Executor => {
            exit_on_panic();
            run_long_lived(link, flags, standfast_executor::run);
        }
    }
    ExitCode::SUCCESS
}

/// For a child that ends with its keeper.
fn run_one_shot<T: DeserializeOwned>(link: Link, flags: &Flags, job: impl FnOnce(&Link, T, Handles) -> Result<()>) {
    let link = Arc::new(link);
    let command = confine(flags).and_then(|()| only_command(&link));
    if let Err(error) = command.and_then(|(command, handles)| job(&link, command, handles)) {
        fail(&error, |report| link.send(report, &[]).is_ok());
    }
}

/// For a child that outlives its keeper.
fn run_long_lived(link: Link, flags: &Flags, job: fn(&Arc<KeeperChannel>, &'static Heartbeat) -> Result<()>) {
    let begun = KeeperChannel::begin(link).and_then(|(keeper_channel, mut handles)| {
        Ok((Arc::new(keeper_channel), Heartbeat::open(handles.take(handle::HEARTBEAT)?)?.into_own()?))
    });
    let (keeper_channel, heartbeat) = begun.unwrap_or_else(|error| fail(&error.into(), |_| false));
    // By now its adoption socket is made, and it has let go of the socket directory.
    let job = || confine(flags).and_then(|()| job(&keeper_channel, heartbeat));
    match panic::catch_unwind(panic::AssertUnwindSafe(job)) {
        Ok(Ok(())) => {}
        Ok(Err(error)) => fail(&error, |report| keeper_channel.report(report)),
        Err(_) => exit_failing(EXIT_PANICKED),
    }
}

fn confine(flags: &Flags) -> Result<()> {
    let confined = flags.sandbox.map_or(Ok(()), |profile| standfast_sandbox::confine(profile, &flags.secrets));
    confined.context("cannot enter the sandbox, which --no-sandbox would do without")
}

fn fail(error: &anyhow::Error, report: impl Fn(&Report) -> bool) -> ! {
    if !report(&Report::Failed(format!("{error:#}"))) {
        tracing::error!(pid = process::id(), "{error:#}");
    }
    exit_failing(1)
}

/// The next thing that it can hear is the keeper's end, and then it exits too.
fn only_command<T: DeserializeOwned>(link: &Arc<Link>) -> Result<(T, Handles)> {
    let command = link.receive()?.context("the keeper sent no command")?;
    let link = Arc::clone(link);
    thread::spawn(move || {
        let _ = link.receive::<()>();
        signal_hook::low_level::exit(0);
    });
    Ok(command)
}

/// A service manager signals every process of a service at once.
fn leave_stopping_to_keeper() -> Result<()> {
    for signal in [SIGINT, SIGTERM] {
        signal_hook::flag::register(signal, Arc::default())?;
    }
    Ok(())
}

/// After a panic on any thread of an executor or a keeper, a successor is the only safe way on. A keeper that
/// unwound would also end its children.
pub fn exit_on_panic() {
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        report(panic);
        exit_failing(EXIT_PANICKED);
    }));
}
