//! Hangs, crashes and damage, and who is made to pay for them.

use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use serde_json::json;
use standfast_control::{Role, Status};
use standfast_journal::Journal;
use standfast_loadtest::process::{self, Signal};
use standfast_loadtest::wait_for;

use crate::support::*;

const ROWS: &str = "standfast_step_tokens_total";

#[test]
fn stopped_processes_are_replaced_and_nobody_is_blamed() {
    let server = serve_slowly("");
    let story = with(&endless(), json!({"max_tokens": 4000, "seed": 1}));
    let expected = anonymous(drain(stream(&server.client, &story)));
    let events = stream(&server.client, &story);
    // Twice in a row at the same token would convict a request, had they been hangs.
    for (count, role) in [(1, Role::Executor), (2, Role::Gateway)] {
        let victims = <[u32; 2]>::from(server.with_standby(role).unwrap());
        victims.iter().for_each(|&pid| process::signal(pid, Signal::STOP).unwrap());
        wait_for("their end", || (!victims.into_iter().any(process::is_alive)).then_some(())).unwrap();
        // A fresh executor may take longer to start than the gateways take to be replaced.
        recoveries(&server, count);
    }
    assert!(anonymous(drain(events)) == expected);
    assert_eq!(recoveries(&server, 2), ["executor stopped from outside", "gateway stopped from outside"]);

    let (executor, standby) = server.with_standby(Role::Executor).unwrap();
    process::signal(standby, Signal::STOP).unwrap();
    wait_for("its end", || (!process::is_alive(standby)).then_some(())).unwrap();
    assert_eq!(server.with_standby(Role::Executor).unwrap().0, executor);
}

#[test]
fn neither_one_long_step_nor_a_busy_machine_is_a_hang() {
    let server = serve_slowly("prompt_chunk = 30000");
    let (executor, is_over) = (server.pid(Role::Executor).unwrap(), AtomicBool::new(false));
    let _reply = send_unread(&server.client, &json!({"prompt": "a".repeat(30_000)}));
    wait_for_metric(&server, ROWS, 30_000.0);
    thread::sleep(Duration::from_millis(1200));
    // Now it gets a core about once in every three hundred turns.
    assert!(
        Command::new("chrt")
            .args(["--idle", "--all-tasks", "-p", "0", &executor.to_string()])
            .status()
            .unwrap()
            .success()
    );
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().unwrap().get() {
            scope.spawn(|| {
                while !is_over.load(Ordering::Relaxed) {
                    std::hint::spin_loop()
                }
            });
        }
        thread::sleep(Duration::from_secs(2));
        is_over.store(true, Ordering::Relaxed);
    });
    assert_eq!(server.metric("standfast_steps_total").unwrap(), 1.0, "the step was too short to show anything");
    assert_eq!(server.pid(Role::Executor).unwrap(), executor);
}

#[test]
fn a_request_that_crashes_executors_fails_alone() {
    const POISON_TOKENS: usize = 20_000;
    let server = serve_slowly("prompt_chunk = 65000");
    let story = with(&endless(), json!({"max_tokens": 5000, "seed": 1}));
    let expected = anonymous(drain(stream(&server.client, &story)));
    let (neighbour, mut rows) = (stream(&server.client, &story), server.metric(ROWS).unwrap());
    let mut crashes = 0;
    thread::scope(|scope| {
        let poison = scope.spawn(|| server.client.post(TEXT, &json!({"prompt": "a".repeat(POISON_TOKENS)})).unwrap());
        // Each step that has it lasts for seconds, and begins with a leap in the count of rows.
        while !poison.is_finished() {
            let rows_now = server.metric(ROWS).unwrap();
            if rows_now - std::mem::replace(&mut rows, rows_now) > POISON_TOKENS as f64 / 2.0 {
                recoveries(&server, crashes);
                process::signal(server.pid(Role::Executor).unwrap(), Signal::ABORT).unwrap();
                crashes += 1;
            }
            thread::sleep(Duration::from_millis(5));
        }
        assert_error(&poison.join().unwrap(), 500, "generation_failed");
    });
    assert!(anonymous(drain(neighbour)) == expected);
    assert!((2..=4).contains(&crashes), "{crashes} crashes");
}

#[test]
fn a_process_that_keeps_crashing_backs_off_and_shows_it_until_it_is_well() {
    let server = serve(TINY);
    let backoff = |role| server.metric(&format!("standfast_backoff_seconds{{role=\"{role}\"")).unwrap();
    (0..6).for_each(|_| server.kill(&[server.pid(Role::Executor).unwrap()]).unwrap());
    assert!(server.status().unwrap().backoffs.is_empty(), "kills from outside were counted");
    let crash = |role| {
        let pid = server.pid(role).unwrap();
        process::signal(pid, Signal::ABORT).unwrap();
        wait_for("a death to be noticed", || (!server.pids().ok()?.contains(&pid)).then_some(())).unwrap();
    };
    (0..6).for_each(|_| crash(Role::Executor));

    // A back-off may be over before it has been seen everywhere. The next one is twice as long.
    let mut crashes = 6_u32;
    let look = || {
        crash(Role::Executor);
        crashes += 1;
        let is_on = |status: &Status| {
            !status.models[0].ready && status.backoffs.iter().any(|backoff| backoff.crashes == crashes)
        };
        Some(server.status().unwrap()).filter(is_on)?;
        let (seconds, ready) = (["executor", "gateway"].map(backoff), server.client.get("/ready").unwrap());
        let output = Command::new(BINARY).args(["status", "--admin-listen", &server.admin.url]).output().unwrap();
        Some(server.status().unwrap()).filter(is_on).map(|status| (status, seconds, ready, output.stdout))
    };
    let (status, seconds, ready, printed) = wait_for("a back-off", look).unwrap();
    let delay_ms = (800_u64 << (crashes - 7)).min(10_000);
    assert_eq!((status.backoffs[0].delay_ms, seconds), (delay_ms, [delay_ms as f64 / 1000.0, 0.0]));
    assert!(status.models[0].error.as_ref().unwrap().contains("SIGABRT"));
    assert_error(&ready, 503, "model_unavailable");
    assert!(String::from_utf8(printed).unwrap().contains("BACKING OFF"));

    wait_for_metric(&server, "standfast_backoff_seconds", 0.0);
    assert_eq!(server.client.get("/ready").unwrap().status, 200);
    // After progress, the count starts again.
    post(&server.client, &json!({"prompt": "a", "max_tokens": 2, "ignore_eos": true}));
    crash(Role::Executor);
    recoveries(&server, 6 + crashes as usize + 1);
    assert!(server.status().unwrap().backoffs.is_empty());
}

#[test]
fn a_damaged_slot_fails_its_own_request_and_is_then_used_again() {
    let server = serve_slowly("");
    let journal = Journal::open(server.shared_memory("journal").unwrap()).unwrap();
    let story = with(&endless(), json!({"max_tokens": 1500, "seed": 1}));
    let expected = anonymous(drain(stream(&server.client, &story)));
    // Its record, its request, and its tokens.
    for extent in &journal.slot_extents(0)[..3] {
        wait_for("the slots to be free", || (0..2).all(|slot| journal.is_free(slot)).then_some(())).unwrap();
        let (victim, neighbour) = (stream(&server.client, &endless()), stream(&server.client, &story));
        let slot_is_the_victims = journal.request(0).is_ok_and(|request| request.max_tokens > 1500);
        assert!(slot_is_the_victims);
        journal.memory().write(extent.start, &[0x5a; 40]).unwrap();
        server.kill(&[server.with_standby(Role::Executor).unwrap().0]).unwrap();
        assert_ends_in_error(&drain(victim), "generation_failed");
        assert!(anonymous(drain(neighbour)) == expected);
    }
    wait_for_metric(&server, "standfast_kv_pages_used", 0.0);
}
