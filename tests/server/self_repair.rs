//! The server looks after itself: its keeper, its connections, its log and its state directory.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::thread;
use std::time::Duration;

use rustix::fs::{CWD, Mode, OFlags, mkfifoat};
use serde_json::{Value, json};
use standfast_control::{Role, Status};
use standfast_loadtest::process::{self, Signal};
use standfast_loadtest::{Server, wait_for};

use crate::operator::{admin_token, command, run};
use crate::support::*;

/// Waits until all five processes are there, and none of them is one of `victims`.
#[track_caller]
fn whole(server: &Server, victims: &[u32]) -> Vec<u32> {
    let is_whole = |status: &Status| {
        let is_sound = |pid| process::is_alive(pid) && !victims.contains(&pid);
        status.processes.len() == 5 && !status.upgrading && status.processes.iter().all(|process| is_sound(process.pid))
    };
    let status = wait_for("a whole server", || server.status().ok().filter(is_whole)).unwrap();
    status.processes.iter().map(|process| process.pid).collect()
}

/// Stopped first, so that none of them outlives another.
fn kill_together(pids: &[u32]) {
    for signal in [Signal::STOP, Signal::KILL] {
        pids.iter().for_each(|&pid| _ = process::signal(pid, signal));
    }
}

fn story() -> Value {
    json!({"prompt": "once", "max_tokens": 400, "ignore_eos": true, "seed": 1})
}

/// A stream is under way during each fault, and must end as an undisturbed one does.
struct Witness(Vec<String>);

impl Witness {
    fn new(server: &Server) -> Self {
        Self(anonymous(drain(stream(&server.client, &story()))))
    }

    #[track_caller]
    fn sees<T>(&self, server: &Server, fault: impl FnOnce() -> T) -> T {
        let (mut idle, events) = (idle_connection(server), stream(&server.client, &story()));
        let outcome = fault();
        assert!(anonymous(drain(events)) == self.0);
        // This one is open however short the stream is.
        assert_still_served(&mut idle);
        outcome
    }
}

fn idle_connection(server: &Server) -> TcpStream {
    let socket = connect(&server.client, "HEAD /health HTTP/1.1\r\n\r\n");
    socket.peek(&mut [0]).unwrap();
    socket
}

#[track_caller]
fn assert_still_served(socket: &mut TcpStream) {
    socket.write_all(b"HEAD /health HTTP/1.0\r\n\r\n").unwrap();
    assert_eq!(std::io::read_to_string(socket).unwrap().matches("200 OK").count(), 2);
}

fn wait_until_draining(server: &Server) {
    wait_for("the port to close", || TcpStream::connect(server.client.url.replace("http://", "")).err()).unwrap();
}

#[test]
fn each_listed_process_can_be_killed_in_turn_twice_over_and_ctrl_c_still_stops_the_server() {
    let mut server = serve_slowly("");
    let (witness, mut pids) = (Witness::new(&server), whole(&server, &[]));
    for index in (0..5).cycle().take(10) {
        witness.sees(&server, || process::signal(pids[index], Signal::KILL).unwrap());
        pids = whole(&server, &[pids[index]]);
    }
    assert_eq!(server.status().unwrap().models[0].loads, 1);
    let terminal = rustix::process::Pid::from_raw(server.command_pid() as i32).unwrap();
    rustix::process::kill_process_group(terminal, Signal::INT).unwrap();
    assert!(server.wait_for_exit().unwrap().success() && !pids.into_iter().any(process::is_alive));
}

#[test]
fn any_two_processes_can_be_killed_at_once() {
    let server = serve_slowly("");
    let (witness, mut pids) = (Witness::new(&server), whole(&server, &[]));
    for (first, second) in (0..5).flat_map(|second| (0..second).map(move |first| (first, second))) {
        let victims = [pids[first], pids[second]];
        witness.sees(&server, || kill_together(&victims));
        pids = whole(&server, &victims);
    }
}

#[test]
fn a_keeper_and_a_gateway_can_be_stopped_or_killed_together() {
    let server = serve_slowly("");
    let (witness, mut pids) = (Witness::new(&server), whole(&server, &[]));
    for signals in [[Signal::STOP, Signal::KILL], [Signal::KILL, Signal::STOP], [Signal::STOP, Signal::STOP]] {
        let victims = [pids[0], pids[1]];
        witness.sees(&server, || victims.iter().zip(signals).for_each(|(&pid, s)| process::signal(pid, s).unwrap()));
        pids = whole(&server, &victims);
    }
    let keepers = recoveries(&server, 3).into_iter().filter(|recovery| recovery.starts_with("keeper"));
    assert_eq!(keepers.collect::<Vec<_>>(), ["keeper stalled", "keeper died", "keeper stalled"]);
}

#[test]
fn clients_do_not_wait_for_a_stopped_keeper_even_when_the_gateway_dies() {
    let server = serve_slowly(PATIENT);
    let ((gateway, _), keeper) = (server.with_standby(Role::Gateway).unwrap(), server.keeper_pid());
    let (witness, mut before) = (Witness::new(&server), idle_connection(&server));
    process::signal(keeper, Signal::STOP).unwrap();
    wait_for("the keeper to stop", || process::is_stopped(keeper).then_some(())).unwrap();
    witness.sees(&server, || process::signal(gateway, Signal::KILL).unwrap());
    assert_still_served(&mut before);
    assert!(process::is_stopped(keeper));
}

#[test]
fn a_standby_lets_go_of_connections_that_have_ended() {
    let server = serve(TINY);
    let (_, standby) = server.with_standby(Role::Gateway).unwrap();
    let held = || process::handles(standby).unwrap().iter().filter(|(name, _)| name.contains("connection-log")).count();
    let sockets: Vec<_> = (0..20).map(|_| idle_connection(&server)).collect();
    wait_for("its duplicates", || (held() >= 20).then_some(())).unwrap();
    drop(sockets);
    // The harness may keep one of its own open.
    wait_for("their end", || (held() <= 1).then_some(())).unwrap();
}

#[test]
fn a_gateway_or_a_keeper_can_die_at_any_moment_of_an_upgrade() {
    let server = serve_slowly("");
    let (witness, mut pids) = (Witness::new(&server), whole(&server, &[]));
    for (round, (victim, delay_ms)) in [(1, 0), (1, 10), (1, 60), (0, 0), (0, 30)].into_iter().enumerate() {
        let upgrades = || server.log().unwrap().matches("upgrading to").count();
        let before = upgrades();
        witness.sees(&server, || {
            thread::scope(|scope| {
                scope.spawn(|| server.upgrade(None).unwrap_or_else(|error| panic!("round {round}: {error}")));
                wait_for("the upgrade", || (upgrades() > before).then_some(())).unwrap();
                thread::sleep(Duration::from_millis(delay_ms));
                let _ = process::signal(pids[victim], Signal::KILL);
            });
        });
        pids = whole(&server, &pids[1..]);
    }
}

#[test]
fn a_drain_outlives_both_gateways_and_the_keeper() {
    for (victims, tells_keeper) in [([1, 4], false), ([0, 1], false), ([0, 4], true)] {
        let mut server = serve_slowly(&format!("drain_timeout = '10m'\n{PATIENT}"));
        let (witness, pids) = (Witness::new(&server), whole(&server, &[]));
        let events = stream(&server.client, &story());
        process::signal(pids[2], Signal::STOP).unwrap();
        let endless = send_unread(&server.client, &endless());
        wait_for_metric(&server, "standfast_requests_open", 2.0);
        process::signal(if tells_keeper { pids[0] } else { server.command_pid() }, Signal::TERM).unwrap();
        wait_until_draining(&server);
        kill_together(&victims.map(|index| pids[index]));
        process::signal(pids[2], Signal::CONT).unwrap();
        assert!(anonymous(drain(events)) == witness.0);
        drop(endless);
        assert!(server.wait_for_exit().unwrap().success() && !pids.into_iter().any(process::is_alive));
    }
}

#[test]
fn a_server_whose_command_is_killed_heals_itself_and_can_be_taken_back_or_stopped() {
    let mut server = serve_slowly("");
    let (witness, pids) = (Witness::new(&server), whole(&server, &[]));
    witness.sees(&server, || process::signal(server.command_pid(), Signal::KILL).unwrap());
    let pids = whole(&server, &pids[..1]);
    witness.sees(&server, || kill_together(&pids[..2]));
    let pids = whole(&server, &pids[..2]);

    let detached = process::parent(pids[0]).unwrap();
    server.run_again().unwrap();
    assert_eq!(whole(&server, &pids[..1])[1..], pids[1..]);
    assert!(!process::is_alive(detached) && process::parent(server.keeper_pid()) == Some(server.command_pid()));

    server.kill_command().unwrap();
    let pids = whole(&server, &[]);
    let detached = process::parent(pids[0]).unwrap();
    process::signal(pids[0], Signal::TERM).unwrap();
    wait_for("its end", || (!pids.iter().chain([&detached]).any(|&pid| process::is_alive(pid))).then_some(())).unwrap();
}

#[test]
fn a_recovery_goes_on_with_the_last_good_configuration_and_says_so() {
    let tenant = |key: &str| format!("[[tenants]]\nname = 'a'\nkeys = ['{key}']");
    let mut server = model(TINY).config(tenant("first")).unwrap().start().unwrap();
    fs::write(server.config_path(), tenant("second")).unwrap();
    command(&server, &["reload"]);
    let assert_unchanged = |server: &Server, cause: &str| {
        let error = wait_for("the notice", || server.status().ok()?.config_error.filter(|error| error.contains(cause)));
        let error = error.unwrap();
        wait_for_log(server, &error);
        assert!(command(server, &["status"]).contains(&error));
        post(&server.client.with_key("second"), &short());
        assert_error(&server.client.with_key("first").get("/v1/models").unwrap(), 401, "invalid_api_key");
    };
    fs::write(server.config_path(), "[limits]\nmax_runing = 1").unwrap();
    server.replace_keeper().unwrap();
    assert_unchanged(&server, "max_runing");

    fs::remove_file(server.config_path()).unwrap();
    server.kill_command().unwrap();
    server.run_again().unwrap();
    assert_unchanged(&server, "No such file");

    // An editor has emptied the file, and has yet to write it.
    fs::write(server.config_path(), "").unwrap();
    server.replace_keeper().unwrap();
    post(&server.client.with_key("second"), &short());
    fs::write(server.config_path(), tenant("third")).unwrap();
    process::signal(server.command_pid(), Signal::HUP).unwrap();
    wait_for("the reload", || (server.client.with_key("third").get("/v1/models").ok()?.status == 200).then_some(()))
        .unwrap();
    assert_eq!(server.status().unwrap().config_error, None);
}

#[test]
fn a_keeper_that_keeps_crashing_is_replaced_ever_more_slowly() {
    let server = serve_slowly("");
    let mut idle = idle_connection(&server);
    while !server.log().unwrap().contains("delay_ms=200") {
        let keeper = server.keeper_pid();
        let _ = process::signal(keeper, Signal::ABORT);
        wait_for("its end", || (!process::is_alive(keeper)).then_some(())).unwrap();
    }
    whole(&server, &[]);
    assert!(server.log().unwrap().contains("the keeper ended: killed by SIGABRT"));
    assert_still_served(&mut idle);
}

#[test]
fn a_rerun_waits_for_a_port_that_a_dead_keepers_child_still_holds() {
    let state = tempfile::tempdir_in(quick_disk()).unwrap();
    let launch = || model(TINY).args(["--state-dir"]).args([state.path()]);
    launch().start().unwrap().kill_all();
    // In place of a gateway that is still starting, and so has no adoption socket.
    let holder = TcpListener::bind(("127.0.0.1", free_port())).unwrap();
    let address = holder.local_addr().unwrap().to_string();
    thread::scope(|scope| {
        let starting = scope.spawn(|| launch().args(["--listen", &address]).start().unwrap());
        let adoption_sockets = || fs::read_dir(state.path().join("sockets")).unwrap().count();
        wait_for("the dead to be cleared away", || (adoption_sockets() <= 1).then_some(())).unwrap();
        thread::sleep(Duration::from_millis(200));
        drop(holder);
        post(&starting.join().unwrap().client, &short());
    });
}

#[test]
fn no_process_waits_for_the_logs_reader_and_dropped_lines_are_counted() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("pipe");
    mkfifoat(CWD, &path, Mode::RWXU).unwrap();
    let open =
        |flags| fs::File::from(rustix::fs::open(&path, flags | OFlags::RDWR | OFlags::CLOEXEC, Mode::empty()).unwrap());
    let (mut filler, reader) = (open(OFlags::NONBLOCK), open(OFlags::empty()));
    let mut fill = || while filler.write(b"\n").is_ok() {};
    fill();
    // Each request's line has this name in it.
    let config = format!("[[models]]\nsource = '{TINY}'\nname = '{}'", "x".repeat(4000));
    let mut server = in_shell(folder.path(), "exec 2>pipe;").config(config).unwrap().start().unwrap();
    let mut pids = whole(&server, &[]);
    for index in 0..3 {
        process::signal(pids[index], Signal::KILL).unwrap();
        pids = whole(&server, &[pids[index]]);
    }
    let one_token = with(&short(), json!({"max_tokens": 1}));
    (0..600).for_each(|_| _ = post(&server.client, &one_token));

    assert!(server.metric("standfast_log_lines_dropped_total").unwrap() > 0.0);

    let mut lines = BufReader::new(&reader).lines().map(Result::unwrap);
    let mut written = 0;
    let report = lines.find(|line| {
        written += usize::from(line.contains("outcome="));
        line.contains("log lines were dropped")
    });
    let dropped: usize = report.unwrap().rsplit_once("lines=").unwrap().1.parse().unwrap();
    assert!(dropped > 0 && (written + dropped).abs_diff(600) <= 1, "{written} written and {dropped} dropped");

    fill();
    process::signal(server.command_pid(), Signal::TERM).unwrap();
    assert!(server.wait_for_exit().unwrap().success());
}

#[test]
fn a_standard_output_that_nobody_reads_stops_nothing() {
    let (state, (_reader, mut writer)) = (tempfile::tempdir().unwrap(), std::io::pipe().unwrap());
    rustix::io::ioctl_fionbio(&writer, true).unwrap();
    while writer.write(b"\n").is_ok() {}
    rustix::io::ioctl_fionbio(&writer, false).unwrap();
    let mut serve = Command::new(BINARY);
    serve.args([
        "serve",
        "--model",
        TINY,
        "--device",
        "cpu",
        "--listen",
        "127.0.0.1:0",
        "--admin-listen",
        "127.0.0.1:0",
    ]);
    let mut serve = serve.arg("--state-dir").arg(state.path()).stdout(writer).stderr(Stdio::null()).spawn().unwrap();
    let is_started = || {
        serde_json::from_str::<Status>(&run(state.path(), &["status", "--json"]).ok()?)
            .ok()
            .filter(|status| status.started)
    };
    let announced = wait_for("its address", || state.path().join("admin.url").exists().then_some(()));
    let stopped = announced.and_then(|()| wait_for("its start", is_started)).and_then(|_| {
        process::signal(serve.id(), Signal::TERM)?;
        wait_for("its end", || (!process::is_alive(serve.id())).then_some(()))
    });
    process::kill_trees(&[serve.id()]);
    assert!(serve.wait().unwrap().success() && stopped.is_ok());
}

#[test]
fn what_is_deleted_from_the_state_directory_is_made_again() {
    let server = model(TINY).config("[[tenants]]\nname = 'a'\nkeys = ['key']").unwrap().start().unwrap();
    let (state, mut pids) = (server.state_dir(), whole(&server, &[]));
    let files = || {
        ["admin.token", "admin.url", "addresses.json", "had-tenants", "lock"]
            .map(|name| fs::read(state.join(name)).ok())
    };
    let (before, mut idle) = (files(), idle_connection(&server));
    for round in 0..2 {
        if round == 0 {
            fs::rename(state.join("sockets"), state.with_file_name("gone")).unwrap();
            for name in ["admin.token", "admin.url", "addresses.json", "had-tenants", "lock"] {
                fs::remove_file(state.join(name)).unwrap();
            }
        } else {
            pids[1..].iter().for_each(|pid| fs::remove_file(state.join(format!("sockets/{pid}"))).unwrap());
        }
        let has_sockets = || pids[1..].iter().all(|pid| state.join(format!("sockets/{pid}")).exists());
        wait_for("the repair", || (files() == before && has_sockets()).then_some(())).unwrap();
        assert!(command(&server, &["status"]).contains("keeper"));
        // The next keeper finds every process, and can start others.
        server.replace_keeper().unwrap();
        assert_eq!(whole(&server, &[])[1..], pids[1..]);
        kill_together(&pids[1..3]);
        pids = whole(&server, &pids[1..3]);
    }
    assert_eq!(fs::metadata(state.join("admin.token")).unwrap().permissions().mode() & 0o777, 0o600);
    refuses_to_start(model(TINY).args(["--state-dir"]).args([&state]), &["another standfast"]);
    post_once_mended(&server.client.with_key("key"), &short());
    assert_still_served(&mut idle);
}

#[test]
fn a_keeper_can_die_before_it_has_repaired_a_deleted_state_directory() {
    let server = serve_slowly(PATIENT);
    let (witness, pids, token) = (Witness::new(&server), whole(&server, &[]), admin_token(&server));
    witness.sees(&server, || {
        process::signal(pids[0], Signal::STOP).unwrap();
        wait_for("the keeper to stop", || process::is_stopped(pids[0]).then_some(())).unwrap();
        fs::rename(server.state_dir(), server.state_dir().with_file_name("gone")).unwrap();
        fs::remove_dir_all(server.state_dir().with_file_name("gone")).unwrap();
        process::signal(pids[0], Signal::KILL).unwrap();
    });
    assert_eq!(whole(&server, &pids[..1])[1..], pids[1..]);
    post_once_mended(&server.client, &short());
    witness.sees(&server, || kill_together(&pids[1..3]));
    whole(&server, &pids[1..3]);
    assert_eq!(admin_token(&server), token);
}

#[test]
fn a_keeper_that_hangs_in_a_reload_is_replaced_and_the_next_one_finishes_that() {
    let server = serve_slowly("");
    let (witness, keeper) = (Witness::new(&server), server.keeper_pid());
    let (config, pipe) = (server.config_path(), server.config_path().with_extension("pipe"));
    mkfifoat(CWD, &pipe, Mode::RWXU).unwrap();
    fs::remove_file(&config).unwrap();
    std::os::unix::fs::symlink(&pipe, &config).unwrap();
    thread::scope(|scope| {
        let reload = scope.spawn(|| command(&server, &["reload"]));
        // The keeper has opened it, and now waits for what is in it.
        let _writer = fs::File::create(&pipe).unwrap();
        fs::remove_file(&config).unwrap();
        fs::write(&config, "cors_origins = ['*']").unwrap();
        witness.sees(&server, || reload.join().unwrap());
    });
    assert!(!process::is_alive(keeper) && recoveries(&server, 1) == ["keeper stalled"]);
    let log = server.log().unwrap();
    assert!(log.contains("the keeper ended: hung") && log.contains("the configuration is reloaded"), "{log}");
}

/// Root would ignore permissions.
fn serve_without_privileges(folder: &Path) -> Server {
    let prefix = if rustix::process::geteuid().is_root() { "setpriv --bounding-set -dac_override" } else { "" };
    fs::write(folder.join("serve"), format!("exec {prefix} {BINARY} serve \"$@\"")).unwrap();
    launch_of("sh").in_folder(folder).args(["--model", TINY]).start().unwrap()
}

#[test]
fn a_read_only_state_directory_refuses_new_work_by_name_until_it_is_writable() {
    let folder = tempfile::tempdir().unwrap();
    let server = serve_without_privileges(folder.path());
    let state = server.state_dir();
    let set_mode = |mode, status| {
        fs::set_permissions(state.join("sockets"), fs::Permissions::from_mode(mode)).unwrap();
        wait_for("the change", || server.client.get("/ready").ok().filter(|reply| reply.status == status)).unwrap()
    };
    let path = state.to_str().unwrap();
    for reply in [set_mode(0o500, 503), server.client.post(TEXT, &short()).unwrap()] {
        assert_error(&reply, 503, "store_unavailable");
        assert!(reply.text.contains(path), "{}", reply.text);
    }
    wait_for_log(&server, path);
    assert!(server.status().unwrap().state_dir_error.unwrap().contains(path));
    set_mode(0o700, 200);
    post_once_mended(&server.client, &short());
}

#[test]
fn a_keeper_is_replaced_and_the_server_can_be_stopped_while_the_state_directory_is_read_only() {
    let folder = tempfile::tempdir().unwrap();
    let mut server = serve_without_privileges(folder.path());
    let (state, mut idle) = (server.state_dir(), idle_connection(&server));
    let set_writable = |is_writable| {
        for (name, mode) in [("", 0o500), ("sockets", 0o500), ("lock", 0o400)] {
            let mode = if is_writable { mode | 0o200 } else { mode };
            fs::set_permissions(state.join(name), fs::Permissions::from_mode(mode)).unwrap();
        }
    };
    let pids = whole(&server, &[]);
    set_writable(false);
    process::signal(pids[0], Signal::KILL).unwrap();
    assert_eq!(whole(&server, &pids[..1])[1..], pids[1..]);
    assert_error(&server.client.get("/ready").unwrap(), 503, "store_unavailable");
    assert_still_served(&mut idle);

    set_writable(true);
    wait_for("the repair", || server.client.get("/ready").ok().filter(|reply| reply.status == 200)).unwrap();
    // This needs the new keeper's adoption socket.
    command(&server, &["upgrade"]);
    let pids = whole(&server, &pids[1..]);

    set_writable(false);
    process::signal(pids[0], Signal::KILL).unwrap();
    process::signal(server.command_pid(), Signal::TERM).unwrap();
    let status = server.wait_for_exit();
    set_writable(true);
    assert!(status.unwrap().success() && !pids.into_iter().any(process::is_alive));
}

#[test]
fn a_keeper_that_hangs_in_its_start_up_is_replaced() {
    let server = serve_slowly("hang_timeout = '500ms'");
    let (pids, mut idle) = (whole(&server, &[]), idle_connection(&server));
    let (lock, pipe) = (server.state_dir().join("lock"), server.state_dir().join("pipe"));
    let command = server.command_pid();
    // So that no keeper starts before the trap is set.
    process::signal(command, Signal::STOP).unwrap();
    wait_for("the launcher to stop", || process::is_stopped(command).then_some(())).unwrap();
    process::signal(pids[0], Signal::KILL).unwrap();
    mkfifoat(CWD, &pipe, Mode::RWXU).unwrap();
    fs::rename(&pipe, &lock).unwrap();
    process::signal(command, Signal::CONT).unwrap();
    // Opening a pipe waits for its other end, even after the pipe has been deleted.
    let is_trapped = || {
        let children = fs::read_to_string(format!("/proc/{command}/task/{command}/children")).unwrap_or_default();
        let waits = |pid| fs::read_to_string(format!("/proc/{pid}/wchan")).is_ok_and(|at| at == "wait_for_partner");
        (children.split_whitespace().any(waits) || server.log().ok()?.contains("ended: hung")).then_some(())
    };
    wait_for("the next keeper to hang", is_trapped).unwrap();
    fs::remove_file(&lock).unwrap();
    assert_eq!(whole(&server, &pids[..1])[1..], pids[1..]);
    assert!(server.log().unwrap().contains("the keeper ended: hung"));
    assert_still_served(&mut idle);
}
