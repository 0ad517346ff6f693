//! The ledger.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::{fs, thread};

use serde_json::{Value, json};
use standfast_control::Role;
use standfast_journal::{Journal, UsageCounter, UsageState};
use standfast_loadtest::process::{self, Signal};
use standfast_loadtest::{Client, Launch, Server, wait_for};
use standfast_store::Month;

use crate::cluster_support::{SECRET, Token, freeze, kill_whole, nodes};
use crate::durability::with_faults;
use crate::operator::*;
use crate::support::*;

/// Prompt and completion tokens, by request id.
pub type Told = BTreeMap<String, (u64, u64)>;

fn tokens(id: &Value, usage: &Value) -> (String, (u64, u64)) {
    let [prompt, completion] = ["prompt_tokens", "completion_tokens"].map(|field| usage[field].as_u64().unwrap());
    (id.as_str().unwrap().into(), (prompt, completion))
}

pub fn told(reply: &Value) -> (String, (u64, u64)) {
    tokens(&reply["id"], &reply["usage"])
}

pub fn told_by_stream(events: &[String]) -> (String, (u64, u64)) {
    told(&serde_json::from_str(&events[events.len() - 2]).unwrap())
}

#[track_caller]
pub fn assert_ledger(operator: &Client, told: &Told) {
    let (mut ledger, mut after) = (Vec::new(), json!(0));
    while !after.is_null() {
        let mut page = operator.get(&format!("/admin/usage?by=request&after={after}")).unwrap().json;
        ledger.extend(page["requests"].as_array().unwrap().iter().map(|row| tokens(&row["id"], row)));
        after = page["next"].take();
    }
    ledger.sort();
    assert_eq!(ledger, Vec::from_iter(told.clone()));
    let sums = &operator.get("/admin/usage").unwrap().json["tenants"]["a"];
    let (prompts, completions): (Vec<_>, Vec<_>) = told.values().copied().unzip();
    assert_eq!(
        [&sums["requests"], &sums["prompt_tokens"], &sums["completion_tokens"]],
        [told.len() as u64, prompts.iter().sum(), completions.iter().sum()]
    );
}

/// A stream whose events name their tokens.
pub fn counted() -> Value {
    with(&endless(), json!({"prompt": [1, 2], "return_token_ids": true}))
}

/// What the events of a [`counted`] stream have had.
pub fn sent(events: &[String]) -> (String, (u64, u64)) {
    let events: Vec<Value> = events.iter().filter_map(|event| serde_json::from_str(event).ok()).collect();
    let ids = events.iter().filter_map(|event| event["choices"][0]["token_ids"].as_array());
    (events[0]["id"].as_str().unwrap().into(), (2, ids.map(Vec::len).sum::<usize>() as u64))
}

pub fn ledger(server: &Server) -> Vec<Value> {
    serde_json::from_value(operator(server).get("/admin/usage?by=request").unwrap().json["requests"].take()).unwrap()
}

#[test]
fn with_a_kill_in_every_request_and_a_full_restart_the_ledger_is_what_clients_were_told() {
    let mut server = serve_slowly("");
    let (key, mut all) = (issue_key(&server, "a", json!({})), Told::new());
    for round in 0..12 {
        let role = [Role::Gateway, Role::Executor, Role::Gateway, Role::Keeper][round % 4];
        let body = json!({"prompt": "x".repeat(round + 1), "max_tokens": 400 + round, "ignore_eos": true});
        let victim = if role == Role::Keeper { server.keeper_pid() } else { server.with_standby(role).unwrap().0 };
        let mut events = stream(&server.client.with_key(&key), &body);
        events.nth(round).unwrap().unwrap();
        process::signal(victim, Signal::KILL).unwrap();
        all.extend([told_by_stream(&drain(events))]);
        if role == Role::Keeper {
            server.pid(Role::Keeper).unwrap();
        }
    }
    all.extend([told(&post(&server.client.with_key(&key), &short()))]);
    server.kill_all();
    server.run_again().unwrap();
    assert_eq!(server.status().unwrap().recoveries_total, 0);
    assert_ledger(&operator(&server), &all);
}

#[test]
fn gateways_that_die_at_any_moment_of_short_requests_bill_each_once() {
    let server = serve(TINY);
    let (client, is_over) = (add_tenant(&server, "a", json!({})), AtomicBool::new(false));
    let send = |sender: usize| {
        let body = json!({"prompt": "abc", "max_tokens": 9, "logit_bias": {"97": 100, "98": 100}, "stop": "aa"});
        let one =
            || if sender < 2 { told(&post(&client, &body)) } else { told_by_stream(&drain(stream(&client, &body))) };
        std::iter::from_fn(|| (!is_over.load(Relaxed)).then(one)).collect::<Told>()
    };
    let all: Told = thread::scope(|scope| {
        let senders = [0, 1, 2, 3].map(|sender| scope.spawn(move || send(sender)));
        (0..40).for_each(|_| replace(&server, Role::Gateway));
        is_over.store(true, Relaxed);
        senders.into_iter().flat_map(|sender| sender.join().unwrap()).collect()
    });
    assert_ledger(&operator(&server), &all);
}

#[test]
fn a_gateway_that_dies_at_any_write_of_a_bill_leaves_the_budget_exact() {
    let server = serve_slowly(PATIENT);
    let client = add_tenant(&server, "a", json!({}));
    let journal = Journal::open(server.shared_memory("journal").unwrap()).unwrap();
    let usage_state = UsageState::open(server.shared_memory("usage-state").unwrap()).unwrap();
    let (month, mut all) = (Month::of(jiff::Timestamp::now()).number(), Told::from([told(&post(&client, &short()))]));
    // With 4 to 6, it dies in a bill that supersedes one.
    for writes in 1..=6 {
        let (executor, (gateway, _)) = (freeze(&server), server.with_standby(Role::Gateway).unwrap());
        let socket = send_unread(&client, &short());
        wait_for_metric(&server, "standfast_requests_open", 1.0);
        process::signal(gateway, Signal::STOP).unwrap();
        wait_for("the gateway to stop", || process::is_stopped(gateway).then_some(())).unwrap();
        // No signal can be aimed between two stores, so they are made here, as the gateway would make them.
        let slot_ref = journal.slot_ref((0..).find(|&slot| !journal.is_closed(slot)).unwrap());
        let id = journal.request(slot_ref.slot).unwrap().id;
        for (old, new, write) in
            [(0, 3), (3, 4)].into_iter().flat_map(|(old, new)| (0..3).map(move |write| (old, new, write))).take(writes)
        {
            match write {
                0 => usage_state.begin_bill("a", &id, month, old),
                1 => journal.set_usage_counter(slot_ref, UsageCounter::Billed, Some(new as u32)),
                _ => usage_state.finish_bill("a", &id, new),
            }
        }
        server.kill(&[gateway]).unwrap();
        process::signal(executor, Signal::CONT).unwrap();
        assert_eq!(status_line(&mut { socket }), "HTTP/1.1 200");
        all.insert(id, (2, 3));
        assert_eq!(usage_state.of("a").month_tokens(month), 5 * all.len() as u64, "after {writes} writes");
    }
    assert_ledger(&operator(&server), &all);
}

#[test]
fn a_hang_up_pays_for_what_was_made_a_timeout_for_what_was_sent_and_a_refusal_for_nothing() {
    let server = serve_slowly("max_running = 1");
    let client = add_tenant(&server, "a", json!({}));
    let mut leaver = stream(&client, &with(&endless(), json!({"return_token_ids": true})));
    leaver.nth(10).unwrap().unwrap();
    set_limits(&server, "max_running = 1\nqueue_timeout = '200ms'");
    assert_error(&client.post(TEXT, &short()).unwrap(), 503, "queue_timeout");
    assert_error(&client.post(TEXT, &json!({})).unwrap(), 400, "invalid_value");
    drop(leaver);
    wait_for_metric(&server, "standfast_requests_open", 0.0);

    set_limits(&server, "max_running = 1");
    let mut timed_out = stream(&client, &counted());
    let start: Vec<_> = timed_out.by_ref().take(5).map(Result::unwrap).collect();
    set_limits(&server, "max_running = 1\nrequest_timeout = '200ms'");
    let events = [start, drain(timed_out)].concat();
    assert_ends_in_error(&events, "request_timeout");

    let rows = ledger(&server);
    let [hung_up, failed] = &rows[..] else { panic!("{rows:?}") };
    assert_eq!((&failed["outcome"], tokens(&failed["id"], failed)), (&json!("failed"), sent(&events)));
    let (prompt, completion) = tokens(&hung_up["id"], hung_up).1;
    assert!(hung_up["outcome"] == "hung_up" && prompt >= 9 && completion >= 10, "{hung_up}");
}

#[test]
fn a_drain_bills_the_tokens_that_went_out_against_the_budget_and_nothing_for_an_unsent_reply() {
    let mut server = serve_slowly("drain_timeout = '100ms'");
    let key = issue_key(&server, "a", json!({}));
    let client = server.client.with_key(&key);
    let mut unstreamed = send_unread(&client, &endless());
    wait_for_metric(&server, "standfast_requests_open", 1.0);
    // Once it has said five letters, it always holds the last five back, in case the stop string follows.
    let held = with(&endless(), json!({"prompt": [1, 2], "logit_bias": {"97": 100}, "stop": "aaaaab"}));
    let [(mut choices, mut counted), (mut letters, mut held)] =
        [with(&counted(), json!({"n": 3})), held].map(|body| (Vec::new(), stream(&client, &body)));
    choices.extend(counted.by_ref().take(20).map(Result::unwrap));
    letters.extend(held.by_ref().take(20).map(Result::unwrap));
    let [choices, letters] = thread::scope(|scope| {
        let rest =
            [(choices, counted), (letters, held)].map(|(start, rest)| scope.spawn(|| [start, drain(rest)].concat()));
        stop(&mut server);
        rest.map(|events| events.join().unwrap())
    });
    [&choices, &letters].into_iter().for_each(|events| assert_ends_in_error(events, "shutting_down"));
    assert_eq!(status_line(&mut unstreamed), "HTTP/1.1 503");
    server.run_again().unwrap();

    let mut billed: Told = ledger(&server).iter().map(|row| tokens(&row["id"], row)).collect();
    let total: u64 = billed.values().map(|(prompt, completion)| prompt + completion).sum();
    assert_eq!(billed.remove(&sent(&choices).0), Some(sent(&choices).1));
    assert_eq!(billed.remove(&sent(&letters).0), Some((2, letters.len() as u64 - 1)));
    assert_eq!(Vec::from_iter(billed.into_values()), [(0, 0)]);
    command(&server, &["tenant", "set", "a", "--tokens-per-month", &(total + 5).to_string()]);
    post(&server.client.with_key(&key), &short());
    assert_error(&server.client.with_key(&key).post(TEXT, &short()).unwrap(), 429, "insufficient_quota");
}

#[test]
fn a_long_unstreamed_reply_is_made_no_further_than_its_stop_string_and_is_paid_for_if_a_drain_cuts_it() {
    let mut server = model(TINY).config("limits.drain_timeout = '100ms'").unwrap().start().unwrap();
    let client = add_tenant(&server, "a", json!({}));
    // The echoes make it too long for the socket's buffers.
    let body = json!({"prompt": vec![1; 300], "n": 64, "echo": true, "logprobs": 20});
    let mut unread = send_unread(&client, &with(&body, json!({"logit_bias": {"97": 100}, "stop": "a"})));
    assert_eq!(status_line(&mut unread), "HTTP/1.1 200");
    let journal = Journal::open(server.shared_memory("journal").unwrap()).unwrap();
    assert!((0..64).all(|slot| journal.is_halted(slot) && !journal.is_closed(slot)));
    replace(&server, Role::Gateway);
    stop(&mut server);
    server.run_again().unwrap();
    assert_eq!(Vec::from_iter(ledger(&server).iter().map(|row| tokens(&row["id"], row).1)), [(300, 64)]);
}

#[test]
fn a_stream_whose_node_is_lost_is_billed_as_far_as_it_came() {
    let token = Token::new(SECRET);
    let worker = token.worker(TINY).start().unwrap();
    let front = token.front_with(TINY, &[&worker], "limits.reissue_timeout = '200ms'").start().unwrap();
    nodes(&front, 1, 0);
    let mut events = stream(&add_tenant(&front, "a", json!({})), &counted());
    let start: Vec<_> = events.by_ref().take(20).map(Result::unwrap).collect();
    kill_whole(&worker);
    let events = [start, drain(events)].concat();
    assert_ends_in_error(&events, "generation_failed");
    assert_ledger(&operator(&front), &Told::from([sent(&events)]));
}

#[test]
fn a_request_that_is_given_up_for_crashing_gateways_pays_only_for_what_was_sent() {
    let (_faults, launch) = with_faults();
    // The usage comes last, so every token has been made by then.
    let server = launch.env("CRASH_ON", r#""total_tokens":777"#).start().unwrap();
    let (client, body) = (add_tenant(&server, "a", json!({})), with(&counted(), json!({"max_tokens": 775})));
    let reply = client.post(TEXT, &body).unwrap();
    assert_error(&reply, 500, "generation_failed");
    let events = drain(stream(&client, &body));
    assert_ends_in_error(&events, "generation_failed");
    assert!((1..775).contains(&sent(&events).1.1));
    let unsent = (reply.headers["x-request-id"].to_str().unwrap().into(), (0, 0));
    assert_ledger(&operator(&server), &Told::from([unsent, sent(&events)]));
}

#[test]
fn usage_is_given_in_each_form_with_names_as_text_and_a_backup_holds_all() {
    let mut server = serve(TINY);
    let names = ["=1+1;=2", "a/b,\"c\"", "x'); DROP TABLE days;--"];
    for (requests, name) in (1..).zip(names) {
        command(&server, &["tenant", "add", name]);
        let client = server.client.with_key(command(&server, &["key", "issue", name]).trim());
        (0..requests).for_each(|_| _ = post(&client, &short()));
    }
    let csv = command(&server, &["usage", "--csv"]);
    let rows: Vec<_> = csv.lines().skip(1).collect();
    assert_eq!(rows, [r#""'=1+1;=2",1,0,2,0,3"#, r#""a/b,""c""",2,0,4,0,6"#, r#""x'); DROP TABLE days;--",3,0,6,0,9"#]);
    for (by, lines) in [("request", 2), ("tenant", 1), ("key", 1), ("model", 1), ("day", 1)] {
        assert_eq!(command(&server, &["usage", "--by", by, "--tenant", names[1]]).lines().count(), 1 + lines);
    }
    assert_eq!(command_json(&server, &["usage", "--by", "model"])["models"][TINY]["requests"], 6);
    assert_eq!(command_json(&server, &["usage", "--until", "2001-01-01"])["tenants"], json!({}));

    let restored = tempfile::tempdir().unwrap();
    let file = restored.path().join("standfast.db");
    command(&server, &["backup", file.to_str().unwrap()]);
    assert!(fails(&server, &["backup", file.to_str().unwrap()]).contains("exists"));
    assert_eq!(run(restored.path(), &["usage", "--csv"]).unwrap(), csv);
    stop(&mut server);
    assert_eq!(command(&server, &["usage", "--csv"]), csv);
}

#[test]
#[ignore = "needs user namespaces"]
fn a_full_disk_stops_no_stream_and_loses_no_usage_even_through_a_restart() {
    let folder = tempfile::tempdir().unwrap();
    let disk = folder.path().join("disk");
    fs::create_dir(&disk).unwrap();
    let mut holder = Command::new("unshare");
    holder.args(["-Urm", "sh", "-c", "mount -t tmpfs -o size=2m none \"$0\" && echo && cat"]).arg(&disk);
    let mut holder = holder.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let is_mounted = BufReader::new(holder.stdout.take().unwrap()).lines().next().is_some();
    assert!(is_mounted, "this system allows no user namespace in which to mount a small disk");
    let seen_from_here = std::path::PathBuf::from(format!("/proc/{}/root{}", holder.id(), disk.display()));
    fs::write(seen_from_here.join("admin.token"), "token").unwrap();
    let enter = format!("exec nsenter -t {} -U -m --preserve-credentials {BINARY} serve \"$@\"", holder.id());
    fs::write(folder.path().join("serve"), enter).unwrap();
    let launch = Launch::new("sh").unwrap().in_folder(folder.path()).args(["--model", TINY, "--state-dir"]);
    let mut server = launch.args([&disk]).start().unwrap();
    let operator = server.admin.with_key("token");
    operator.call("PUT", "/admin/tenants/a", "").unwrap();
    let key = operator.call("POST", "/admin/tenants/a/keys", "").unwrap().json["key"].take();
    let client = server.client.with_key(key.as_str().unwrap());

    let running = stream(&client, &with(&endless(), json!({"max_tokens": 3000})));
    fs::write(seen_from_here.join("filler"), vec![0; 4 << 20]).unwrap_err();
    assert_error(&operator.call("PUT", "/admin/tenants/b", "").unwrap(), 503, "store_unavailable");
    let mut all = Told::from([told(&post(&client, &short()))]);
    replace(&server, Role::Gateway);
    server.with_standby(Role::Gateway).unwrap();
    // Until half of the spool is taken.
    let replies = std::iter::repeat_with(|| client.post(TEXT, &short()).unwrap());
    all.extend(replies.take_while(|reply| reply.status == 200).take(5000).map(|reply| told(&reply.json)));
    assert!(all.len() > 100 && client.post(TEXT, &short()).unwrap().text.contains("cannot record usage"));
    all.extend([told_by_stream(&drain(running))]);
    assert_eq!(operator.get("/admin/usage").unwrap().json["pending"], all.len());

    stop(&mut server);
    fs::remove_file(seen_from_here.join("filler")).unwrap();
    server.run_again().unwrap();
    all.extend([told(&post(&server.client.with_key(key.as_str().unwrap()), &short()))]);
    assert_ledger(&server.admin.with_key("token"), &all);
    stop(&mut server);
    holder.wait().unwrap();
}
