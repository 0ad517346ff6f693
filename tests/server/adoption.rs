//! Keepers die, stall and are upgraded, and their children go on.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::thread;
use std::time::Duration;

use serde_json::{Value, json};
use standfast_control::{FORMAT, Role};
use standfast_loadtest::process::{self, Signal};
use standfast_loadtest::{Events, Server, wait_for};

use crate::checkpoints::Folder;
use crate::support::*;

fn story() -> Value {
    json!({"prompt": "once", "max_tokens": 3000, "ignore_eos": true, "seed": 1})
}

/// A stream that is under way, and the check that it ends as an undisturbed one does.
fn witness(server: &Server) -> impl FnOnce() + use<> {
    let expected = anonymous(drain(stream(&server.client, &story())));
    let events: Events = stream(&server.client, &story());
    move || assert!(anonymous(drain(events)) == expected)
}

/// Its launcher is stopped first, so that there is none until the command is run again.
fn kill_keeper(server: &Server) {
    let keeper = server.keeper_pid();
    process::signal(server.command_pid(), Signal::STOP).unwrap();
    wait_for("the launcher to stop", || process::is_stopped(server.command_pid()).then_some(())).unwrap();
    process::signal(keeper, Signal::KILL).unwrap();
    wait_for("the keeper's end", || (!process::is_alive(keeper)).then_some(())).unwrap();
}

/// The stream keeps the old processes in their drain until the new keeper has found them at it.
fn run_again_during_drain(server: &mut Server, endless: Events) {
    let log = server.log_path();
    thread::scope(|scope| {
        scope.spawn(|| {
            let is_found = || fs::read_to_string(&log).unwrap().contains("they were shutting down");
            wait_for("the drain to be found", || is_found().then_some(())).unwrap();
            drop(endless);
        });
        server.run_again().unwrap();
    });
}

/// Its checkpoint has been deleted.
fn serve_from(binary: &Path, limits: &str) -> Server {
    let folder = Folder::tiny_llama();
    folder.edit("config.json", json!({"max_position_embeddings": 4096}));
    let launch =
        launch_of(binary).args(["--cpu-kernels", "portable", "--threads", "1", "--model"]).args([folder.as_ref()]);
    launch.config(format!("[limits]\n{limits}")).unwrap().start().unwrap()
}

/// Puts a new file there, as an installer does. A child process writes it, since a descriptor that this one held
/// could pass to another test's child, and make the file busy.
fn install(binary: &Path, folder: &Path) -> PathBuf {
    let (draft, path) = (folder.join("draft"), folder.join("standfast"));
    assert!(Command::new("install").arg(binary).arg(&draft).status().unwrap().success());
    fs::rename(draft, &path).unwrap();
    path
}

fn runs(pid: u32, binary: &Path) -> bool {
    fs::metadata(format!("/proc/{pid}/exe")).is_ok_and(|file| file.ino() == fs::metadata(binary).unwrap().ino())
}

#[test]
fn the_same_command_adopts_the_processes_and_their_connections_and_loads_nothing() {
    let mut server = serve_from(BINARY.as_ref(), "keeper_grace = '1h'");
    let (pids, url, check) = (server.pids().unwrap(), server.client.url.clone(), witness(&server));
    kill_keeper(&server);
    assert_eq!(server.client.get("/ready").unwrap().status, 200);
    let mut accepted_by_the_gateway = connect(&server.client, "GET /health HTTP/1.1\r\n\r\n");
    accepted_by_the_gateway.peek(&mut [0]).unwrap();

    server.run_again().unwrap();
    assert_eq!((&server.pids().unwrap()[1..], &server.client.url), (&pids[1..], &url));
    assert_eq!(server.pid(Role::Keeper).unwrap(), server.keeper_pid());
    // The adopted are replaced like any others, and it is known which of them crashed.
    server.kill(&[server.pid(Role::Gateway).unwrap()]).unwrap();
    recoveries(&server, 2);
    process::signal(server.pid(Role::Executor).unwrap(), Signal::SEGV).unwrap();
    assert_eq!(recoveries(&server, 3), ["keeper died", "gateway ended from outside", "executor killed by SIGSEGV"]);
    check();
    accepted_by_the_gateway.write_all(b"GET /health HTTP/1.0\r\n\r\n").unwrap();
    assert_eq!(std::io::read_to_string(accepted_by_the_gateway).unwrap().matches("200 OK").count(), 2);
    assert_eq!(server.status().unwrap().models[0].loads, 1);

    let pids = server.pids().unwrap();
    process::signal(server.keeper_pid(), Signal::TERM).unwrap();
    assert!(server.wait_for_exit().unwrap().success() && !pids.into_iter().any(process::is_alive));
}

#[test]
fn deaths_and_stalls_while_there_is_no_keeper_are_made_good() {
    let mut server = serve_from(BINARY.as_ref(), "keeper_grace = '1h'");
    let ((executor, standby), check) = (server.with_standby(Role::Executor).unwrap(), witness(&server));
    kill_keeper(&server);
    process::signal(executor, Signal::KILL).unwrap();
    check();
    let check = witness(&server);
    process::signal(server.with_standby(Role::Gateway).unwrap().1, Signal::STOP).unwrap();
    process::signal(standby, Signal::KILL).unwrap();
    wait_for("it to show", || (server.client.get("/ready").unwrap().status == 503).then_some(())).unwrap();
    // Now only the gateways hold the model's memory.
    server.run_again().unwrap();
    check();
    assert_eq!(recoveries(&server, 2), ["keeper died", "executor ended while there was no keeper"]);

    let gateways = server.with_standby(Role::Gateway).unwrap();
    kill_keeper(&server);
    for gateway in <[u32; 2]>::from(gateways) {
        process::signal(gateway, Signal::KILL).unwrap();
        wait_for("its end", || (!process::is_alive(gateway)).then_some(())).unwrap();
    }
    // And now only the executors.
    server.run_again().unwrap();
    post(&server.client, &json!({"prompt": "a", "max_tokens": 1}));
}

#[test]
fn without_a_keeper_they_serve_for_the_grace_period_and_then_end() {
    let mut server = serve_slowly("keeper_grace = '1s'");
    let (pids, events) = (server.pids().unwrap(), stream(&server.client, &endless()));
    kill_keeper(&server);
    assert_ends_in_error(&drain(events), "shutting_down");
    wait_for("the children to exit", || pids.iter().all(|&pid| !process::is_alive(pid)).then_some(())).unwrap();
    server.run_again().unwrap();
    assert!(server.status().unwrap().recoveries.is_empty());
}

#[test]
fn a_second_keeper_is_refused_while_the_first_is_healthy_and_fences_one_that_has_stalled() {
    let mut server = serve_from(BINARY.as_ref(), "");
    let (pids, check) = (server.pids().unwrap(), witness(&server));
    assert!(server.run_again().unwrap_err().to_string().contains("another standfast is using"));
    assert_eq!(server.pids().unwrap(), pids);

    process::signal(server.command_pid(), Signal::STOP).unwrap();
    process::signal(pids[0], Signal::STOP).unwrap();
    wait_for("the keeper to stop", || process::is_stopped(pids[0]).then_some(())).unwrap();
    post(&server.client, &json!({"prompt": "a", "max_tokens": 1}));
    server.run_again().unwrap();
    assert!(!process::is_alive(pids[0]) && server.pids().unwrap()[1..] == pids[1..]);
    assert_eq!(recoveries(&server, 1), ["keeper stalled"]);
    check();
}

#[test]
fn a_changed_configuration_drains_the_survivors_and_starts_afresh_on_their_ports() {
    let mut server = serve_slowly("drain_timeout = '10m'");
    let (pids, url, check) = (server.pids().unwrap(), server.client.url.clone(), witness(&server));
    kill_keeper(&server);
    fs::write(
        server.config_path(),
        "limits.drain_timeout = '10m'\nlimits.max_running = 3\n[[tenants]]\nname = 'a'\nkeys = ['key']",
    )
    .unwrap();
    server.run_again().unwrap();
    check();
    assert!(!pids.into_iter().any(process::is_alive) && server.client.url == url);
    assert_error(&server.client.get("/v1/models").unwrap(), 401, "invalid_api_key");
}

#[test]
fn a_keeper_that_dies_in_a_drain_is_followed_by_a_fresh_server() {
    let mut server = serve_slowly("drain_timeout = '10m'");
    let (address, check) = (server.client.url.replace("http://", ""), witness(&server));
    let endless = stream(&server.client, &endless());
    process::signal(server.keeper_pid(), Signal::TERM).unwrap();
    wait_for("the port to close", || std::net::TcpStream::connect(&address).err()).unwrap();
    kill_keeper(&server);
    run_again_during_drain(&mut server, endless);
    check();
    post(&server.client, &json!({"prompt": "a", "max_tokens": 1}));
}

#[test]
fn a_stale_link_to_a_living_processs_socket_does_not_get_it_ended() {
    let mut server = serve(TINY);
    let (gateway, _) = server.with_standby(Role::Gateway).unwrap();
    let (pids, sockets) = (server.pids().unwrap(), server.state_dir().join("sockets"));
    server.kill_command().unwrap();
    std::os::unix::fs::symlink(sockets.join(gateway.to_string()), sockets.join("99999999")).unwrap();
    server.run_again().unwrap();
    assert_eq!(server.pids().unwrap()[1..], pids[1..]);
}

#[test]
fn an_upgrade_replaces_every_process_in_turn_with_no_load_and_no_dropped_stream() {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let mut server = serve_from(&install(BINARY.as_ref(), folder.path()), "");
    for (round, way) in ["command", "signal", "restart"].into_iter().enumerate() {
        let (binary, check) = (install(BINARY.as_ref(), folder.path()), witness(&server));
        assert!(!server.pids().unwrap().into_iter().any(|pid| runs(pid, &binary)));
        match way {
            "command" => server.upgrade(None).unwrap(),
            "signal" => process::signal(server.command_pid(), Signal::USR2).unwrap(),
            _ => {
                kill_keeper(&server);
                server.run_again().unwrap();
            }
        }
        let keeper = if way == "restart" { "keeper died" } else { "keeper upgraded" };
        assert_eq!(recoveries(&server, 3 * round + 3)[3 * round..], [keeper, "executor upgraded", "gateway upgraded"]);
        server.with_standby(Role::Gateway).unwrap();
        assert!(server.pids().unwrap().into_iter().all(|pid| runs(pid, &binary)));
        check();
    }
    assert_eq!(server.status().unwrap().models[0].loads, 1);
}

#[test]
fn an_upgrade_that_cannot_work_is_refused_and_changes_nothing() {
    let server = serve_slowly("");
    let pids = server.pids().unwrap();
    let refusal = |binary: Option<&str>| server.upgrade(binary.map(Path::new)).unwrap_err().to_string();
    assert!(refusal(Some("/nonexistent")).contains("cannot run /nonexistent"));
    assert!(refusal(Some("/bin/true")).contains("does not accept"));
    fs::write(server.config_path(), "[limits]\nmax_runing = 1").unwrap();
    assert!(refusal(None).contains("max_runing"));
    fs::write(server.config_path(), "[[models]]\nsource = 'synthetic:tinny'").unwrap();
    assert!(refusal(None).contains("restart the server instead"));
    assert_eq!(server.pids().unwrap(), pids);

    let absent = Command::new(BINARY).args(["upgrade", "--state-dir", "/nonexistent"]).output().unwrap();
    assert!(!absent.status.success() && String::from_utf8_lossy(&absent.stderr).contains("no server is running"));
}

#[test]
fn an_upgrade_to_other_formats_drains_and_restarts() {
    let (folder, mut bytes) = (tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap(), fs::read(BINARY).unwrap());
    let version = bytes.windows(FORMAT.len()).position(|text| text == FORMAT.as_bytes()).unwrap() + FORMAT.len() - 1;
    bytes[version] = b'X';
    fs::write(folder.path().join("patched"), bytes).unwrap();
    let other = install(&folder.path().join("patched"), folder.path());

    let server = serve_slowly("drain_timeout = '10m'");
    let (pids, check) = (server.pids().unwrap(), witness(&server));
    server.upgrade(Some(&other)).unwrap();
    check();
    assert!(server.log().unwrap().contains("their shared formats have another version"));
    assert!(!pids[1..].iter().any(|&pid| process::is_alive(pid)));
    wait_for("the new server", || (server.client.get("/ready").unwrap().status == 200).then_some(())).unwrap();
    assert!(server.pids().unwrap().into_iter().all(|pid| runs(pid, &other)));
}

#[test]
fn signals_in_the_middle_of_upgrades_are_heeded_and_drop_no_stream() {
    let mut server = serve_slowly("drain_timeout = '10m'");
    let (keeper, check) = (server.keeper_pid(), witness(&server));
    let mut rng = fastrand::Rng::with_seed(1);
    let upgrades = || server.log().unwrap().matches("upgrading to").count();
    while upgrades() < 5 {
        process::signal(keeper, Signal::USR2).unwrap();
        thread::sleep(Duration::from_micros(rng.u64(..3000)));
    }
    // One that comes in the very instant before the old program ends is lost with it. A second would stop the server
    // at once, so it is sent only if the keeper has heeded many later signals and is still not draining.
    let count = |text| server.log().unwrap().matches(text).count();
    let mut reloads_at_term = None;
    wait_for("the drain", || {
        let (reloads, is_draining) = (count("is reloaded"), count("finishing the replies") > 0);
        if !is_draining && reloads_at_term.is_none_or(|before| reloads > before + 10) {
            process::signal(keeper, Signal::TERM).unwrap();
            reloads_at_term = Some(reloads);
        } else if !is_draining {
            let _ = process::signal(keeper, Signal::HUP);
            thread::sleep(Duration::from_millis(100));
        }
        is_draining.then_some(())
    })
    .unwrap();
    check();
    assert!(server.wait_for_exit().unwrap().success());
}

#[test]
fn processes_that_were_sent_away_are_not_adopted_afterwards() {
    let mut server = serve_slowly("drain_timeout = '10m'");
    let (pids, endless) = (server.pids().unwrap(), stream(&server.client, &endless()));
    kill_keeper(&server);
    let mut idle = connect(&server.client, "HEAD /health HTTP/1.1\r\n\r\n");
    idle.peek(&mut [0]).unwrap();
    let mut other = Command::new(BINARY);
    other.args(["serve", "--model", TINY, "--state-dir"]).arg(server.state_dir()).stderr(Stdio::null());
    let mut other = other.spawn().unwrap();
    // It is closed once the gateway drains.
    idle.read_to_end(&mut Vec::new()).unwrap();
    other.kill().and_then(|()| other.wait()).unwrap();
    run_again_during_drain(&mut server, endless);
    assert!(!pids.into_iter().any(process::is_alive));
}

#[test]
fn a_keeper_that_dies_in_start_up_does_not_undo_the_loads_so_far() {
    let (first, second, state) = (Folder::tiny_llama(), Folder::tiny_llama(), tempfile::tempdir().unwrap());
    // The second load waits for a writer to this pipe.
    let (config, path) = (second.take("config.json"), second.as_ref().join("config.json"));
    assert!(Command::new("mkfifo").arg(&path).status().unwrap().success());
    let launch = || model(&first).args(["--model"]).args([second.as_ref()]).args(["--state-dir"]).args([state.path()]);
    thread::scope(|scope| {
        let interrupted = scope.spawn(|| launch().start().err().unwrap());
        let _writer = fs::File::create(&path).unwrap();
        let adoption_sockets = || {
            fs::read_dir(state.path().join("sockets"))
                .unwrap()
                .flatten()
                .map(|adoption_socket| adoption_socket.file_name())
        };
        let children = || adoption_sockets().filter_map(|name| name.to_str()?.parse().ok()).collect::<Vec<u32>>();
        let children = wait_for("both gateways", || Some(children()).filter(|pids| pids.len() == 2)).unwrap();
        // One that has not finished starting is not adopted.
        wait_for("a gateway to answer", || crate::operator::run(state.path(), &["status"]).ok()).unwrap();
        let launcher = process::parent(process::parent(children[0]).unwrap()).unwrap();
        process::signal(launcher, Signal::KILL).unwrap();
        interrupted.join().unwrap();
    });
    fs::remove_file(path).unwrap();
    second.write("config.json", config);
    first.take("config.json");
    let server = launch().start().unwrap();
    assert!(server.status().unwrap().models.iter().all(|model| model.ready && model.loads == 1));
}
