//! A server from its first line to its last process.

use std::fs;
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use serde_json::{Value, json};
use standfast_control::Role;
use standfast_loadtest::process::{self, Signal};
use standfast_loadtest::{Client, Server, wait_for};

use crate::checkpoints::Folder;
use crate::support::*;

/// Shared memory has no name anywhere, so it ends with the processes.
#[track_caller]
fn assert_clean_exit(server: &mut Server, pids: &[u32]) {
    assert!(server.wait_for_exit().unwrap().success());
    assert!(!pids.iter().any(|&pid| process::is_alive(pid)));
}

fn wait_until_draining(server: &Server) {
    let address = server.client.url.trim_start_matches("http://");
    wait_for("the port to close", || TcpStream::connect(address).err()).unwrap();
}

#[test]
fn the_banner_gives_the_sizes_and_a_curl_line_that_works() {
    let no_template = Folder::tiny_llama();
    no_template.take("chat_template.jinja");
    for source in [TINY, no_template.as_ref().to_str().unwrap()] {
        let config =
            format!("[[models]]\nsource = '{source}'\nname = \"it's $(me)\"\nmax_model_len = 96\nkv_memory = '1MiB'");
        let server = launch().config(config).unwrap().start().unwrap();
        // Only whole pages count.
        assert!(server.banner.contains("context 96 tokens, KV memory up to 1023.0 KiB"), "{}", server.banner);
        let output =
            Command::new("sh").args(["-c", server.banner.lines().last().unwrap()]).env("no_proxy", "*").output();
        let reply: Value = serde_json::from_slice(&output.unwrap().stdout).unwrap();
        assert_eq!(reply["model"], "it's $(me)", "{reply}");
    }
}

#[test]
fn status_shows_real_processes_over_one_sealed_copy_of_the_weights() {
    let server = serve(TINY);
    for path in ["/health", "/ready", "/ready?model=synthetic%3Atiny"] {
        assert_eq!(server.client.get(path).unwrap().status, 200);
    }
    let roles: Vec<_> =
        [Role::Keeper, Role::Gateway, Role::Executor, Role::Standby].map(|role| server.pid(role).unwrap()).into();
    let weights = |pid: &u32| {
        let maps = fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
        let fields: Vec<_> = maps.lines().find(|line| line.contains("standfast-weights"))?.split_whitespace().collect();
        Some((fields[1].to_owned(), fields[4].to_owned()))
    };
    let [keeper, gateway, executor, standby] = roles.iter().map(weights).collect::<Vec<_>>().try_into().unwrap();
    assert_eq!((keeper, gateway, &executor), (None, None, &standby));
    assert!(executor.unwrap().0.starts_with("r--"));

    server.kill(&roles[2..3]).unwrap();
    wait_for("the record", || server.status().unwrap().recoveries.pop()).unwrap();
    let output = Command::new(BINARY).args(["status", "--admin-listen", &server.admin.url]).output().unwrap();
    let words = String::from_utf8(output.stdout).unwrap().split_whitespace().collect::<Vec<_>>().join(" ");
    assert!(
        words.contains(&format!("executor {} cpu {TINY}", roles[3])) && words.contains("killed by SIGKILL"),
        "{words}"
    );
}

#[test]
fn a_signal_drains_and_then_leaves_nothing() {
    for signal in [Signal::TERM, Signal::INT] {
        let mut server = serve_slowly(&format!("drain_timeout = '10m'\n{PATIENT}"));
        let (pids, executor) = (server.pids().unwrap(), server.pid(Role::Executor).unwrap());
        let body = with(&endless(), json!({"max_tokens": 2000, "seed": 1}));
        let expected = Answer::of(&drain(stream(&server.client, &body)));
        let _idle = connect(&server.client, "GET /health HTTP/1.1\r\nHost: test\r\n\r\n");
        let events = stream(&server.client, &body);
        process::signal(executor, Signal::STOP).unwrap();
        // To the whole group, as a terminal sends it.
        let group = rustix::process::Pid::from_raw(server.command_pid() as i32).unwrap();
        rustix::process::kill_process_group(group, signal).unwrap();
        wait_until_draining(&server);
        // Recovery works during a drain too.
        let _ = process::signal(executor, Signal::KILL);
        assert_eq!(Answer::of(&drain(events)), expected);
        assert_clean_exit(&mut server, &pids);
    }
}

#[test]
fn a_signal_to_every_process_drains_too() {
    let mut server = serve_slowly("drain_timeout = '10m'");
    let (pids, events) =
        (server.pids().unwrap(), stream(&server.client, &with(&endless(), json!({"max_tokens": 3000}))));
    pids.iter().rev().chain([&server.command_pid()]).for_each(|&pid| process::signal(pid, Signal::TERM).unwrap());
    assert_eq!(Answer::of(&drain(events)).completion_tokens, 3000);
    assert_clean_exit(&mut server, &pids);
}

#[test]
fn a_reply_that_outlasts_the_drain_ends_in_an_error() {
    let mut server = serve_slowly("drain_timeout = '100ms'");
    let (pids, events) = (server.pids().unwrap(), stream(&server.client, &endless()));
    process::signal(server.keeper_pid(), Signal::TERM).unwrap();
    assert_ends_in_error(&drain(events), "shutting_down");
    assert_clean_exit(&mut server, &pids);
}

#[test]
fn a_second_signal_stops_at_once() {
    let mut server = serve_slowly("drain_timeout = '1h'");
    let (pids, mut events) = (server.pids().unwrap(), stream(&server.client, &endless()));
    process::signal(server.command_pid(), Signal::INT).unwrap();
    wait_until_draining(&server);
    process::signal(server.command_pid(), Signal::INT).unwrap();
    assert_clean_exit(&mut server, &pids);
    assert!(events.any(|event| event.is_err()));
}

#[test]
fn an_admin_port_off_loopback_needs_the_token() {
    let server = model(TINY).args(["--admin-listen", "0.0.0.0:0"]).start().unwrap();
    let path = server.state_dir().join("admin.token");
    assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);
    let admin: Client = server.admin.with_key(&fs::read_to_string(path).unwrap());
    for route in ["/metrics", "/admin/status"] {
        assert_error(&server.admin.get(route).unwrap(), 401, "invalid_api_key");
        assert_eq!(admin.get(route).unwrap().status, 200);
    }
    let mut status = Command::new(BINARY);
    status.args(["status", "--json", "--admin-listen", &admin.url]);
    assert!(String::from_utf8(status.output().unwrap().stderr).unwrap().contains("--state-dir"));
    assert!(status.arg("--state-dir").arg(server.state_dir()).output().unwrap().stdout.starts_with(b"{"));
}
