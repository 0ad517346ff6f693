//! Bills through the loss of every process, a power cut, a disk that stalls, and files that are deleted or damaged.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

use serde_json::json;
use standfast_control::Role;
use standfast_loadtest::{Client, Launch, Server, process, wait_for};
use tempfile::TempDir;

use crate::billing::*;
use crate::cluster_support::freeze;
use crate::operator::*;
use crate::support::*;

const DATABASE: &str = "standfast.db";
const SPOOL: &str = "usage.spool";

/// The folder that steers `disk_faults.c`, and the tiny model with that preloaded.
pub fn with_faults() -> (TempDir, Launch) {
    let folder = tempfile::tempdir().unwrap();
    let (source, library) =
        (concat!(env!("CARGO_MANIFEST_DIR"), "/tests/server/disk_faults.c"), folder.path().join("so"));
    assert!(Command::new("cc").args(["-shared", "-fPIC", source, "-o"]).arg(&library).status().unwrap().success());
    let launch = model(TINY).args(["--cpu-kernels", "portable", "--threads", "1"]);
    let launch = launch.env("LD_PRELOAD", library).env("FAULTS", folder.path());
    (folder, launch)
}

#[track_caller]
fn wait_for_ready(server: &Server, status: u16) {
    wait_for("/ready", || (server.client.get("/ready").unwrap().status == status).then_some(())).unwrap();
}

#[track_caller]
fn assert_refuses(server: &Server, client: &Client, path: &Path) {
    let path = path.to_str().unwrap();
    let refusal = || Some(server.client.get("/ready").unwrap()).filter(|reply| reply.text.contains(path));
    assert_eq!(wait_for("/ready to name the path", refusal).unwrap().status, 503);
    assert_eq!(client.post(TEXT, &short()).unwrap().status, 503);
    let names_it = || server.log().unwrap().lines().any(|line| line.contains(" ERROR ") && line.contains(path));
    wait_for("the path in the log", || names_it().then_some(())).unwrap();
}

#[test]
fn killing_every_process_keeps_the_tokens_that_a_stream_had_sent() {
    let mut server = serve_slowly(PATIENT);
    let key = issue_key(&server, "a", json!({"tokens_per_month": 1_000_000}));
    let mut events = stream(&server.client.with_key(&key), &counted());
    let mut seen: Vec<_> = events.by_ref().take(50).map(Result::unwrap).collect();
    let _unstreamed = send_unread(&server.client.with_key(&key), &endless());
    wait_for_metric(&server, "standfast_requests_running", 2.0);
    // What it has made by then is sent, and nothing after it.
    freeze(&server);
    let journal = standfast_journal::Journal::open(server.shared_memory("journal").unwrap()).unwrap();
    let made = journal.progress(0).unwrap().generated as u64;
    let is_noted = || ledger(&server).iter().any(|row| row["outcome"] == "running" && row["completion_tokens"] == made);
    wait_for("a checkpoint", || is_noted().then_some(())).unwrap();
    server.kill_all();
    seen.extend(events.map_while(Result::ok));
    server.run_again().unwrap();

    let all = Told::from([sent(&seen)]);
    assert_ledger(&operator(&server), &all);
    assert_eq!(ledger(&server)[0]["outcome"], "failed");
    let (prompt, completion) = sent(&seen).1;
    command(&server, &["tenant", "set", "a", "--tokens-per-month", &(prompt + completion + 4).to_string()]);
    assert_error(&server.client.with_key(&key).post(TEXT, &short()).unwrap(), 429, "insufficient_quota");
}

#[test]
fn a_power_cut_loses_no_bill_of_a_finished_reply() {
    let ((faults, launch), state) = (with_faults(), tempfile::tempdir().unwrap());
    let (synced, spool) = (faults.path().join("synced"), state.path().join(SPOOL));
    [&synced, &spool].into_iter().for_each(|file| fs::write(file, vec![0; 256 << 10]).unwrap());
    let mut server = launch.args(["--state-dir"]).args([state.path()]).start().unwrap();
    let client = add_tenant(&server, "a", json!({}));
    let saved = faults.path().join(DATABASE);
    command(&server, &["backup", saved.to_str().unwrap()]);
    let mut all = Told::new();
    for round in 0..4 {
        all.extend([if round % 2 == 0 {
            told(&post(&client, &short()))
        } else {
            told_by_stream(&drain(stream(&client, &short())))
        }]);
        // What the disk has as the reply ends, had the ledger not been written since the start.
        let left = tempfile::tempdir().unwrap();
        fs::copy(&synced, left.path().join(SPOOL)).and_then(|_| fs::copy(&saved, left.path().join(DATABASE))).unwrap();
        let usage = run(left.path(), &["usage", "--csv"]).unwrap();
        assert_eq!(
            usage.lines().nth(1),
            Some(&*format!(r#""a",{},0,{},0,{}"#, all.len(), 2 * all.len(), 3 * all.len()))
        );
    }
    stop(&mut server);
}

#[test]
fn a_disk_that_stalls_or_fails_refuses_new_requests_and_holds_up_no_reply() {
    let (faults, launch) = with_faults();
    let server = launch.start().unwrap();
    let (client, mut all) = (add_tenant(&server, "a", json!({})), Told::new());
    for fault in ["stall-write", "stall-sync", "fail-sync"].map(|name| faults.path().join(name)) {
        let gateway = server.with_standby(Role::Gateway).unwrap().0;
        let running = stream(&client, &with(&endless(), json!({"max_tokens": 1500})));
        File::create(&fault).unwrap();
        all.extend([told_by_stream(&drain(running))]);
        // In case that reply was over before the fault.
        let reply = client.post(TEXT, &short()).unwrap();
        all.extend((reply.status == 200).then(|| told(&reply.json)));
        assert_refuses(&server, &client, &server.state_dir().join(SPOOL));
        // The bills are not on the disk, and still outlive the gateway.
        assert_eq!(server.pid(Role::Gateway).unwrap(), gateway);
        replace(&server, Role::Gateway);
        fs::remove_file(fault).unwrap();
        wait_for_ready(&server, 200);
        all.extend([told(&post_once_mended(&client, &short()))]);
        assert_ledger(&operator(&server), &all);
    }
}

#[test]
fn a_store_or_spool_that_is_deleted_replaced_or_cut_short_is_written_again_whole() {
    // On a real disk, which uses a deleted file's inode again.
    let mut server = Launch::new(BINARY).unwrap().args(["--model", TINY]).start().unwrap();
    let (key, state) = (issue_key(&server, "a", json!({})), server.state_dir());
    let (client, admin, mut all) = (server.client.with_key(&key), operator(&server), Told::new());
    let old = tempfile::tempdir_in(state.parent().unwrap()).unwrap();
    command(&server, &["backup", old.path().join(DATABASE).to_str().unwrap()]);
    let remove = |names: &[&str]| names.iter().for_each(|name| fs::remove_file(state.join(name)).unwrap());
    let cut = |length| File::options().write(true).open(state.join(SPOOL)).unwrap().set_len(length).unwrap();
    let mishaps: [&dyn Fn(); 8] = [
        &|| cut(0),
        &|| cut(300 << 10),
        &|| remove(&[SPOOL]),
        &|| remove(&[DATABASE]),
        &|| remove(&["standfast.db-wal"]),
        &|| fs::rename(old.path().join(DATABASE), state.join(DATABASE)).unwrap(),
        // The server may have begun to clear the others away by the time that their turn comes.
        &|| {
            remove(&["standfast.db-shm"]);
            ["standfast.db-wal", DATABASE, SPOOL].iter().for_each(|name| _ = fs::remove_file(state.join(name)));
        },
        // In one step, since the server would be making files while they were being deleted.
        &|| {
            fs::rename(&state, old.path().join("gone"))
                .and_then(|()| fs::remove_dir_all(old.path().join("gone")))
                .unwrap()
        },
    ];
    for (round, mishap) in mishaps.iter().enumerate() {
        let (gateway, standby) = server.with_standby(Role::Gateway).unwrap();
        let is_lost = |(name, _): &(String, _)| name.ends_with("standfast.db (deleted)");
        let has_followed = || !process::handles(standby).unwrap().iter().any(is_lost);
        wait_for("the standby to open the new file", || has_followed().then_some(())).unwrap();
        let repairs = || server.log().unwrap().matches("is written again").count();
        let before = repairs();
        all.extend([told(&post_once_mended(&client, &short()))]);
        mishap();
        let reply = client.post(TEXT, &short()).unwrap();
        assert!([200, 503].contains(&reply.status), "{}", reply.text);
        all.extend((reply.status == 200).then(|| told(&reply.json)));
        // Every other repair is a standby's, unless the gateway is quicker.
        if round % 2 == 0 {
            server.kill(&[gateway]).unwrap();
        } else {
            wait_for("a repair", || (repairs() > before).then_some(())).unwrap();
        }
        let is_back = || admin.call("PUT", &format!("/admin/tenants/{round}"), "").unwrap().status == 200;
        let is_whole = || state.join("standfast.db-wal").exists() && is_back();
        wait_for("the store", || is_whole().then_some(())).unwrap();
        wait_for_ready(&server, 200);
        let names = fs::read_dir(&state).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
        let set_aside = names.filter(|name| name.starts_with("standfast.db.replaced-")).count();
        assert_eq!(set_aside, usize::from((5..7).contains(&round)));
    }
    server.with_standby(Role::Gateway).unwrap();
    all.extend([told(&post_once_mended(&client, &short()))]);
    server.kill_all();
    server.run_again().unwrap();
    all.extend([told(&post_once_mended(&server.client.with_key(&key), &short()))]);
    assert_ledger(&operator(&server), &all);
    assert_eq!(command_json(&server, &["tenant", "list"])["tenants"].as_array().unwrap().len(), 1 + mishaps.len());
}

#[test]
fn a_state_directory_that_is_read_only_or_a_store_that_is_overwritten_stops_new_work() {
    let folder = tempfile::tempdir().unwrap();
    // Root may write anywhere, unless it gives that up.
    let wrapper = if rustix::process::geteuid().is_root() { "setpriv --bounding-set -dac_override" } else { "" };
    fs::write(folder.path().join("serve"), format!("exec {wrapper} {BINARY} serve \"$@\"")).unwrap();
    let mut server = launch_of("sh").in_folder(folder.path()).args(["--model", TINY]).start().unwrap();
    let (key, state) = (issue_key(&server, "a", json!({})), server.state_dir());
    for path in [state.clone(), state.join(DATABASE), state.join(SPOOL)] {
        let permissions = fs::metadata(&path).unwrap().permissions();
        fs::set_permissions(&path, PermissionsExt::from_mode(permissions.mode() & 0o555)).unwrap();
        assert_refuses(&server, &server.client.with_key(&key), &path);
        fs::set_permissions(&path, permissions).unwrap();
        wait_for_ready(&server, 200);
        post_once_mended(&server.client.with_key(&key), &short());
    }

    // Then the log is empty, and has no copy of the pages.
    restart(&mut server);
    fs::write(state.join(DATABASE), "not a database".repeat(10_000)).unwrap();
    assert_refuses(&server, &server.client.with_key(&key), &state.join(DATABASE));
}

#[test]
fn an_older_copy_that_is_written_over_the_store_stops_new_work() {
    let mut server = serve(TINY);
    let (key, database) = (issue_key(&server, "a", json!({})), server.state_dir().join(DATABASE));
    let folder = tempfile::tempdir().unwrap();
    let old = folder.path().join(DATABASE);
    command(&server, &["backup", old.to_str().unwrap()]);
    // It is sound and lacks no bill, but only this.
    command(&server, &["tenant", "set", "a", "--max-concurrent", "5"]);
    restart(&mut server);
    server.with_standby(Role::Gateway).unwrap();
    File::options().write(true).open(&database).unwrap().write_all(&fs::read(old).unwrap()).unwrap();
    assert_refuses(&server, &server.client.with_key(&key), &database);
}
