//! Servers that share tenants, keys, limits and usage.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use std::{fs, thread};

use serde_json::{Value, json};
use standfast_control::Role;
use standfast_loadtest::process::{self, Signal};
use standfast_loadtest::{Server, wait_for};

use crate::billing::{Told, assert_ledger, counted, ledger, sent, told, told_by_stream};
use crate::cluster_support::freeze;
use crate::operator::*;
use crate::quotas::reserves_290_and_uses_102;
use crate::store_support::Postgres;
use crate::support::*;

/// They start together, and so race to make the schema.
fn two_servers(postgres: &Postgres, config: &str) -> [Server; 2] {
    let start = || postgres.launch().config(config).unwrap().start().unwrap();
    thread::scope(|scope| [0, 1].map(|_| scope.spawn(start)).map(|server| server.join().unwrap()))
}

/// On a route that counts against no limit.
#[track_caller]
pub fn wait_for_key(server: &Server, key: &str, status: u16) {
    let client = server.client.with_key(key);
    wait_for("news of a key", || (client.get("/v1/models").unwrap().status == status).then_some(())).unwrap();
}

/// Until the store has all of its bills.
#[track_caller]
pub fn flush(server: &Server) {
    let is_done = || operator(server).get("/admin/usage").unwrap().json["pending"] == 0;
    wait_for("a delivery", || is_done().then_some(())).unwrap();
}

/// Until `to` has heard all that `from` knows now. Each marker shows a new round, so two have a whole one between.
fn pass_on(from: &Server, to: &Server) {
    for (server, other) in [(from, to), (from, to), (to, from), (to, from)] {
        wait_for_key(server, &issue_key(other, "marker", json!({})), 200);
    }
}

#[test]
fn a_change_through_either_server_is_in_force_on_both() {
    let postgres = Postgres::start();
    let [a, b] = two_servers(&postgres, "[[tenants]]\nname = 'filed'");
    command(&a, &["tenant", "add", "acme"]);
    // It need not have heard of the tenant.
    let issued = command_json(&b, &["key", "issue", "acme"]);
    let (key, id) = (issued["key"].as_str().unwrap(), issued["id"].as_str().unwrap());
    post(&b.client.with_key(key), &short());
    wait_for_key(&a, key, 200);
    command(&a, &["tenant", "suspend", "acme"]);
    wait_for_key(&b, key, 403);
    command(&b, &["tenant", "resume", "acme"]);
    command(&a, &["key", "revoke", id]);
    assert_error(&a.client.with_key(key).post(TEXT, &short()).unwrap(), 401, "invalid_api_key");
    wait_for_key(&b, key, 401);

    // Neither overwrites what the other has just set.
    thread::scope(|scope| {
        for (server, field) in [(&a, "requests_per_minute"), (&b, "max_concurrent")] {
            let (operator, body) = (operator(server), move |value| json!({field: value}).to_string());
            let set =
                move |value| operator.call("PATCH", "/admin/tenants/acme", &body(value)).unwrap().json[field].take();
            scope.spawn(move || (1..=10).for_each(|value| assert_eq!(set(value), value)));
        }
    });
    let own = issue_key(&a, "own", json!({"dedicated": true}));
    wait_for("its executor", || (b.client.with_key(&own).post(TEXT, &short()).unwrap().status == 200).then_some(()))
        .unwrap();
    let shown = [&a, &b].map(|server| command_json(server, &["tenant", "show", "acme"]));
    assert!(shown.iter().all(|terms| terms["requests_per_minute"] == 10 && terms["max_concurrent"] == 10), "{shown:?}");
    let [log_a, log_b] = [&a, &b].map(|server| {
        let entries = command_json(server, &["audit"])["entries"].take();
        let shared = entries.as_array().unwrap().iter().filter(|entry| entry["action"] != "join");
        shared.map(|entry| with(entry, json!({"number": 0}))).collect::<Vec<_>>()
    });
    assert_eq!((log_a.len(), &log_a), (27, &log_b));

    let filed = command(&a, &["key", "issue", "filed"]);
    wait_for_key(&b, filed.trim(), 200);
    fs::write(a.config_path(), "").unwrap();
    command(&a, &["reload"]);
    wait_for_key(&b, filed.trim(), 401);
}

#[test]
fn each_limit_counts_what_both_servers_admit() {
    let mut postgres = Postgres::start();
    let [a, mut b] = two_servers(&postgres, &format!("[limits]\n{PATIENT}"));
    let terms = [
        json!({"requests_per_minute": 1}),
        json!({"tokens_per_minute": 20}),
        json!({"tokens_per_month": 30}),
        json!({"max_concurrent": 1}),
        json!({"tokens_per_month": 1010}),
        json!({"tokens_per_minute": 1000}),
    ];
    let keys: Vec<_> =
        terms.iter().zip(0..).map(|(terms, name)| issue_key(&a, &name.to_string(), terms.clone())).collect();
    let twenty = json!({"prompt": [1, 2, 3, 4, 5], "max_tokens": 15, "ignore_eos": true});
    let ask =
        |server: &Server, tenant: usize, body: &Value| server.client.with_key(&keys[tenant]).post(TEXT, body).unwrap();
    (0..3).for_each(|tenant| assert_eq!(ask(&a, tenant, &twenty).status, 200));
    // These stay in flight, however quick the machine is.
    let executor = a.pid(Role::Executor).unwrap();
    process::signal(executor, Signal::STOP).unwrap();
    let large = json!({"prompt": [1], "max_tokens": 999, "ignore_eos": true});
    let waiting = [3, 4, 5].map(|tenant| send_unread(&a.client.with_key(&keys[tenant]), &large));
    wait_for_metric(&a, "standfast_requests_open", 3.0);
    pass_on(&a, &b);
    let (rate, budget) = ("rate_limit_exceeded", "insufficient_quota");
    let bodies = [&twenty, &twenty, &twenty, &twenty, &twenty, &large];
    for (tenant, code) in [rate, rate, budget, rate, budget, rate].into_iter().enumerate() {
        assert_error(&ask(&b, tenant, bodies[tenant]), 429, code);
    }

    // What was counted and not used is given back, and a higher rate pays off a debt.
    drop(waiting);
    wait_for_metric(&a, "standfast_requests_open", 0.0);
    process::signal(executor, Signal::CONT).unwrap();
    command(&a, &["tenant", "set", "0", "--requests-per-minute", "1000"]);
    pass_on(&a, &b);
    [0, 3, 4].into_iter().for_each(|tenant| assert_eq!(ask(&b, tenant, &twenty).status, 200));
    drop(stream(&b.client.with_key(&keys[5]), &large));

    postgres.stop();
    restart(&mut b);
    assert_error(&ask(&b, 2, &twenty), 429, budget);
    // The other server may be spending the last ten tokens.
    assert_error(&ask(&b, 2, &with(&twenty, json!({"max_tokens": 5}))), 503, "store_unavailable");
    assert_eq!(ask(&b, 4, &twenty).status, 200);
}

#[test]
fn a_reply_without_max_tokens_waits_for_what_another_server_has_only_reserved() {
    let postgres = Postgres::start();
    let [a, b] = two_servers(&postgres, &format!("[limits]\n{PATIENT}"));
    let key = issue_key(&a, "a", json!({"tokens_per_month": 300}));
    let executor = freeze(&a);
    let mut neighbour = send_unread(&a.client.with_key(&key), &reserves_290_and_uses_102());
    wait_for_metric(&a, "standfast_requests_open", 1.0);
    pass_on(&a, &b);
    let events = stream(&b.client.with_key(&key), &counted());
    // Meanwhile it comes to the end of its lease, and asks for more.
    pass_on(&a, &b);
    process::signal(executor, Signal::CONT).unwrap();
    assert_eq!(status_line(&mut neighbour), "HTTP/1.1 200");
    let events = drain(events);
    assert_eq!((sent(&events).1, &*Answer::of(&events).finish), ((2, 196), "length"));
}

#[test]
fn two_servers_spend_a_budget_once_and_only_their_leases_while_they_are_cut_off() {
    let mut postgres = Postgres::start();
    let servers = two_servers(&postgres, "");
    let keys = [("grows", 2000), ("fixed", 100), ("cut-off", 400), ("stream", 400)]
        .map(|(name, budget)| issue_key(&servers[0], name, json!({"tokens_per_month": budget})));
    wait_for_key(&servers[1], &keys[3], 200);
    // On both at once, until each refuses.
    let spend = |key: &str, body: &Value, status: u16| -> u64 {
        let on = |server: &Server| {
            let mut spent = 0;
            loop {
                let reply = server.client.with_key(key).post(TEXT, body).unwrap();
                let Some(tokens) = reply.json["usage"]["total_tokens"].as_u64() else {
                    assert_eq!(reply.status, status, "{}", reply.text);
                    return spent;
                };
                spent += tokens;
            }
        };
        thread::scope(|scope| servers.each_ref().map(|server| scope.spawn(|| on(server))).map(|on| on.join().unwrap()))
            .iter()
            .sum()
    };
    // Two tokens are too few for a further request.
    assert!((1998..=2000).contains(&spend(&keys[0], &counted(), 429)));
    let all = json!({"prompt": [1], "max_tokens": 89, "ignore_eos": true});
    servers.iter().for_each(|server| _ = post(&server.client.with_key(&keys[1]), &short()));
    // It needs what the other server has in hand.
    pass_on(&servers[1], &servers[0]);
    assert_eq!(spend(&keys[1], &all, 429), 90);

    servers.iter().for_each(|server| _ = post(&server.client.with_key(&keys[2]), &short()));
    post(&servers[0].client.with_key(&keys[3]), &short());
    postgres.stop();
    servers.iter().for_each(|server| wait_for_metric(server, "standfast_store_up", 0.0));
    let events = drain(stream(&servers[0].client.with_key(&keys[3]), &counted()));
    assert_ends_in_error(&events, "generation_failed");
    // Its lease is about half of the budget.
    assert!((150..250).contains(&sent(&events).1.1), "{:?}", sent(&events));
    let cut_off = spend(&keys[2], &short(), 503);
    assert!((50..390).contains(&cut_off), "{cut_off}");
    postgres.start_again();
    servers.iter().for_each(|server| wait_for_metric(server, "standfast_store_up", 1.0));
    assert_eq!(10 + cut_off + spend(&keys[2], &short(), 429), 400);
}

#[test]
fn the_store_has_a_running_reply_until_its_final_bill_takes_that_place() {
    let postgres = Postgres::start();
    let [mut a, b] = two_servers(&postgres, &format!("limits = {{ drain_timeout = '1ms', {PATIENT} }}"));
    let events = stream(&add_tenant(&a, "a", json!({})), &counted());
    let events = thread::scope(|scope| {
        let events = scope.spawn(|| drain(events));
        let row = wait_for("a checkpoint", || ledger(&b).pop()).unwrap();
        assert!(row["outcome"] == "running" && row["completion_tokens"].as_u64() > Some(0), "{row}");
        stop(&mut a);
        events.join().unwrap()
    });
    assert_ledger(&operator(&b), &Told::from([sent(&events)]));
    assert_eq!(command_json(&b, &["usage"])["tenants"]["a"]["failed"], 1);
}

#[test]
fn the_ledger_is_exact_through_kills_a_crash_of_the_store_and_a_partition() {
    let mut postgres = Postgres::start();
    let mut servers = two_servers(&postgres, "");
    let (key, is_over) = (issue_key(&servers[0], "a", json!({})), AtomicBool::new(false));
    wait_for_key(&servers[1], &key, 200);
    let send = |server: &Server| {
        let client = server.client.with_key(&key);
        let two = || {
            // It leaves the cores to other tests while the store is waited for.
            thread::sleep(Duration::from_millis(10));
            [told(&post(&client, &short())), told_by_stream(&drain(stream(&client, &short())))]
        };
        std::iter::from_fn(|| (!is_over.load(Relaxed)).then(two)).flatten().collect::<Told>()
    };
    let wait_for_store = |up| servers.iter().for_each(|server| wait_for_metric(server, "standfast_store_up", up));
    let replace_gateways = || (0..4).for_each(|round| replace(&servers[round % 2], Role::Gateway));
    let assert_changes_refused = || {
        let reply = operator(&servers[0]).call("PUT", "/admin/tenants/b", "").unwrap();
        assert_error(&reply, 503, "store_unavailable");
        assert!(reply.text.contains("PostgreSQL is unavailable"), "{}", reply.text);
    };
    let mut all: Told = thread::scope(|scope| {
        let senders = servers.each_ref().map(|server| scope.spawn(|| send(server)));
        let faults = catch_unwind(AssertUnwindSafe(|| {
            replace_gateways();
            wait_for_store(1.0);
            postgres.stop();
            assert_changes_refused();
            replace_gateways();
            let has_backlog = |server: &Server| server.metric("standfast_store_backlog_requests").unwrap() > 0.0;
            wait_for("a backlog", || servers.iter().all(has_backlog).then_some(())).unwrap();
            postgres.start_again();
            replace_gateways();
            wait_for_store(1.0);
            postgres.signal_all(Signal::STOP);
            assert_changes_refused();
            wait_for_store(0.0);
            postgres.signal_all(Signal::CONT);
            replace_gateways();
        }));
        is_over.store(true, Relaxed);
        faults.unwrap();
        senders.into_iter().flat_map(|sender| sender.join().unwrap()).collect()
    });

    postgres.stop();
    all.extend([told(&post(&servers[1].client.with_key(&key), &short()))]);
    restart(&mut servers[1]);
    wait_for_log(&servers[1], "bills wait in the state directory");
    all.extend([told(&post(&servers[1].client.with_key(&key), &short()))]);
    assert_eq!(command_json(&servers[1], &["tenant", "list"])["tenants"].as_array().unwrap().len(), 1);
    assert!(fails(&servers[1], &["usage"]).contains("PostgreSQL is unavailable"));
    postgres.start_again();
    // It hands over its last bills as it stops.
    stop(&mut servers[1]);
    assert_ledger(&operator(&servers[0]), &all);
    servers[1].run_again().unwrap();
    assert_ledger(&operator(&servers[1]), &all);
}
