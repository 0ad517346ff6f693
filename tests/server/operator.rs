//! What an operator does to a server.

use std::path::Path;
use std::process::Command;

use serde_json::Value;
use standfast_control::Role;
use standfast_loadtest::process::{self, Signal};
use standfast_loadtest::{Client, Server};

use crate::support::BINARY;

/// The command's output, or else its error.
pub fn run(state_dir: &Path, arguments: &[&str]) -> Result<String, String> {
    let output = Command::new(BINARY).args(arguments).arg("--state-dir").arg(state_dir).output().unwrap();
    let [printed, error] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    if output.status.success() { Ok(printed) } else { Err(error) }
}

#[track_caller]
pub fn command(server: &Server, arguments: &[&str]) -> String {
    run(&server.state_dir(), arguments).unwrap()
}

#[track_caller]
pub fn command_json(server: &Server, arguments: &[&str]) -> Value {
    serde_json::from_str(&command(server, &[arguments, &["--json"]].concat())).unwrap()
}

#[track_caller]
pub fn fails(server: &Server, arguments: &[&str]) -> String {
    run(&server.state_dir(), arguments).unwrap_err()
}

/// Changes the limits of a server that has a configuration file. A short timeout that comes only now cannot strike the
/// requests that set the scene.
#[track_caller]
pub fn set_limits(server: &Server, limits: &str) {
    std::fs::write(server.config_path(), format!("[limits]\n{limits}")).unwrap();
    command(server, &["reload"]);
}

pub fn admin_token(server: &Server) -> String {
    std::fs::read_to_string(server.state_dir().join("admin.token")).unwrap()
}

pub fn operator(server: &Server) -> Client {
    server.admin.with_key(&admin_token(server))
}

/// For a new tenant.
#[track_caller]
pub fn issue_key(server: &Server, name: &str, terms: Value) -> String {
    server.add_tenant(name, &terms).unwrap()
}

#[track_caller]
pub fn add_tenant(server: &Server, name: &str, terms: Value) -> Client {
    server.client.with_key(&issue_key(server, name, terms))
}

/// Kills it once it has a standby.
pub fn replace(server: &Server, role: Role) {
    server.kill(&[server.with_standby(role).unwrap().0]).unwrap();
}

pub fn restart_keeper(server: &mut Server) {
    server.kill_command().unwrap();
    server.run_again().unwrap();
}

pub fn stop(server: &mut Server) {
    process::signal(server.keeper_pid(), Signal::TERM).unwrap();
    assert!(server.wait_for_exit().unwrap().success());
}

pub fn restart(server: &mut Server) {
    stop(server);
    server.run_again().unwrap();
}
