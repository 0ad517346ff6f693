//! A process dies at the instant at which a connection has been accepted, and the client is still served.

use std::fs;
use std::io::{BufRead, BufReader};
use std::net::TcpStream;
use std::process::{Command, Stdio};

use standfast_control::Role;
use standfast_loadtest::process::{self, Signal};
use standfast_loadtest::{Server, wait_for};

use crate::support::*;

/// Connects, and kills the `victims` as `thread` or its child returns from `accept`. With no victims it kills the one
/// that has accepted. That one otherwise stands still until `meanwhile` is over.
fn connect_and_kill(server: &Server, thread: u32, victims: &[u32], meanwhile: impl FnOnce()) -> TcpStream {
    let folder = tempfile::tempdir().unwrap();
    let (source, program) =
        (concat!(env!("CARGO_MANIFEST_DIR"), "/tests/server/accept_tracer.c"), folder.path().join("tracer"));
    assert!(Command::new("cc").args([source, "-o"]).arg(&program).status().unwrap().success());
    let mut tracer = Command::new(program);
    tracer.args([&thread].into_iter().chain(victims).map(u32::to_string));
    let mut tracer = tracer.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let mut said = BufReader::new(tracer.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert_eq!(said.next().unwrap(), "watching");
    let socket = send_unread(&server.client, &short());
    assert_eq!(said.next().unwrap(), "killed");
    meanwhile();
    assert!(tracer.wait().unwrap().success());
    socket
}

fn acceptor_thread(keeper: u32) -> u32 {
    let mut threads = fs::read_dir(format!("/proc/{keeper}/task")).unwrap().flatten();
    let acceptor = threads.find(|thread| fs::read(thread.path().join("comm")).is_ok_and(|name| name == b"acceptor\n"));
    acceptor.unwrap().file_name().to_str().unwrap().parse().unwrap()
}

fn stop(pid: u32) {
    process::signal(pid, Signal::STOP).unwrap();
    wait_for("it to stop", || process::is_stopped(pid).then_some(())).unwrap();
}

/// Also its descriptors, which a tracer that has yet to reap a thread does not hold up.
fn wait_for_end(pid: u32) {
    wait_for("its end", || process::handles(pid).ok().is_none_or(|handles| handles.is_empty()).then_some(())).unwrap();
}

#[test]
#[ignore = "needs permission to trace other processes"]
fn the_keeper_its_helper_or_the_keeper_and_the_gateway_can_die_as_the_keeper_accepts() {
    for victims in [&[Role::Keeper][..], &[], &[Role::Keeper, Role::Gateway]] {
        let server = serve_slowly(PATIENT);
        let (gateway, _) = server.with_standby(Role::Gateway).unwrap();
        let victims = Vec::from_iter(victims.iter().map(|&role| server.pid(role).unwrap()));
        // So that it does not accept in the keeper's place.
        stop(gateway);
        let thread = acceptor_thread(server.keeper_pid());
        let mut socket = connect_and_kill(&server, thread, &victims, || victims.iter().copied().for_each(wait_for_end));
        if !victims.contains(&gateway) {
            process::signal(gateway, Signal::CONT).unwrap();
        }
        assert_eq!(status_line(&mut socket), "HTTP/1.1 200");
    }
}

#[test]
#[ignore = "needs permission to trace other processes"]
fn a_gateway_can_die_as_it_accepts_in_the_keepers_place() {
    let server = serve_slowly(PATIENT);
    let (gateway, _) = server.with_standby(Role::Gateway).unwrap();
    stop(server.keeper_pid());
    // The connection is passed on only after the takeover is complete.
    let is_served = || assert_eq!(server.client.get("/health").unwrap().status, 200);
    let mut socket = connect_and_kill(&server, gateway, &[gateway], is_served);
    assert_eq!(status_line(&mut socket), "HTTP/1.1 200");
}
