//! The `standfast` command: arguments, configuration, and the wiring of each process to its crate.

mod bench;
mod chaos;
mod child;
mod config;
mod doctor;
mod gpu;
mod status;
mod table;
mod upgrade;

use std::io::{self, IsTerminal};
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use tracing_subscriber::EnvFilter;

/// An OpenAI-compatible inference server whose streams outlive its processes
#[derive(Parser)]
#[command(version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Serve models over HTTP
    Serve(config::Flags),
    /// Show a running server's processes, models and recoveries
    Status(status::Flags),
    /// Measure any OpenAI-compatible server under load
    Bench(Box<bench::Flags>),
    /// Start a server, kill and freeze its processes under load, and check every byte
    Chaos(chaos::Flags),
    /// Have a running server take over a new binary, with no dropped stream
    Upgrade(upgrade::Flags),
    /// Check the sandbox, the driver, the GPUs, their memory and MPS
    Doctor,
    /// Started by the keeper, with a link to it as standard input
    #[command(hide = true)]
    Child(child::Flags),
}

fn main() -> ExitCode {
    let command = Arguments::parse().command;
    let filter = EnvFilter::try_from_env("STANDFAST_LOG").unwrap_or_else(|_| "standfast=info".into());
    let logs = tracing_subscriber::fmt().with_env_filter(filter).with_target(false).log_internal_errors(false);
    logs.with_writer(io::stderr).with_ansi(io::stderr().is_terminal()).init();

    let outcome = match command {
        Command::Serve(flags) if flags.check => {
            config::settings(flags).and_then(|settings| table::print(&settings.lineage.check_passed()))
        }
        Command::Serve(flags) => {
            child::exit_on_panic();
            config::settings(flags).and_then(standfast_keeper::run)
        }
        Command::Upgrade(flags) => upgrade::run(&flags),
        Command::Status(flags) => status::print(&flags),
        Command::Bench(flags) => bench::run(&flags),
        Command::Chaos(flags) => chaos::run(&flags),
        Command::Doctor => doctor::print(),
        Command::Child(flags) => return child::run(&flags),
    };
    if let Err(error) = outcome {
        eprintln!("error: {error:#}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}
