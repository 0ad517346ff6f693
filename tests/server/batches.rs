//! Batches.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use standfast_control::Role;
use standfast_loadtest::{Client, wait_for};

use crate::billing::{Told, assert_ledger, ledger, told};
use crate::cluster_support::{SECRET, Token, nodes};
use crate::files::{FILES, edit_record, upload};
use crate::operator::*;
use crate::support::*;

const BATCHES: &str = "/v1/batches";

fn line(id: impl ToString, body: &Value) -> String {
    json!({"custom_id": id.to_string(), "method": "POST", "url": route(body), "body": body}).to_string()
}

#[track_caller]
fn create_from(client: &Client, endpoint: &str, text: &str) -> String {
    let body = json!({"input_file_id": upload(client, text), "endpoint": endpoint, "completion_window": "24h"});
    let reply = client.post(BATCHES, &body).unwrap();
    assert_eq!(reply.status, 200, "{}", reply.text);
    reply.json["id"].as_str().unwrap().into()
}

/// Each line's `custom_id` is its index.
#[track_caller]
fn create(client: &Client, bodies: &[Value]) -> String {
    let lines = bodies.iter().enumerate().map(|(index, body)| line(index, body) + "\n");
    create_from(client, route(&bodies[0]), &String::from_iter(lines))
}

#[track_caller]
fn batch_once(client: &Client, id: &str, mut is_ready: impl FnMut(&Value) -> bool) -> Value {
    wait_for("the batch", || Some(client.get(&format!("{BATCHES}/{id}")).unwrap().json).filter(&mut is_ready)).unwrap()
}

#[track_caller]
fn ended(client: &Client, id: &str, status: &str) -> Value {
    let is_over =
        |batch: &Value| !["validating", "in_progress", "cancelling"].contains(&batch["status"].as_str().unwrap());
    let batch = batch_once(client, id, is_over);
    assert_eq!(batch["status"], status, "{batch}");
    batch
}

fn completed(batch: &Value) -> u64 {
    batch["request_counts"]["completed"].as_u64().unwrap()
}

fn results(client: &Client, file_id: &Value) -> Vec<Value> {
    let text = client.get(&format!("{FILES}/{}/content", file_id.as_str().unwrap())).unwrap().text;
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// The replies, by `custom_id`.
#[track_caller]
fn replies(client: &Client, batch: &Value) -> BTreeMap<String, Value> {
    let results = results(client, &batch["output_file_id"]);
    let reply = |result: &Value| (result["custom_id"].as_str().unwrap().into(), result["response"]["body"].clone());
    let replies: BTreeMap<_, _> = results.iter().map(reply).collect();
    assert_eq!([replies.len() as u64, results.len() as u64], [completed(batch); 2]);
    replies
}

/// The number and the code of each line that has failed.
fn failures(client: &Client, batch: &Value) -> Value {
    let mut results = results(client, &batch["error_file_id"]);
    results.sort_by_key(|result| result["error"]["line"].as_u64());
    results.iter().map(|result| json!([result["error"]["line"], result["error"]["code"]])).collect()
}

#[test]
fn a_thousand_lines_are_each_answered_and_billed_once_through_kills_and_three_full_restarts() {
    let mut server = serve_slowly("");
    let key = issue_key(&server, "a", json!({"max_concurrent": 24}));
    let body = |seed: usize| json!({"prompt": "x".repeat(1 + seed % 40), "max_tokens": 1 + seed % 7, "seed": seed});
    let (id, mut all) = (create(&server.client.with_key(&key), &Vec::from_iter((0..1000).map(body))), Told::new());
    let mut asked = BTreeMap::new();
    for round in 1..=6 {
        let client = server.client.with_key(&key);
        // These make the executor abandon steps.
        batch_once(&client, &id, |batch| {
            let seed = fastrand::usize(..1000);
            let reply = post(&client, &body(seed));
            all.extend([told(&reply)]);
            asked.insert(seed.to_string(), reply);
            completed(batch) >= round * 120
        });
        match round {
            1 | 5 => replace(&server, Role::Gateway),
            3 => replace(&server, Role::Executor),
            _ => {
                server.kill_all();
                server.run_again().unwrap();
            }
        }
    }
    let client = server.client.with_key(&key);
    let batch = ended(&client, &id, "completed");
    assert_eq!(batch["request_counts"], json!({"total": 1000, "completed": 1000, "failed": 0}));
    let replies = replies(&client, &batch);
    assert!(asked.iter().all(|(seed, reply)| replies[seed]["choices"] == reply["choices"]));
    all.extend(replies.values().map(told));
    assert_ledger(&operator(&server), &all);
}

#[test]
fn a_bad_line_fails_alone_with_its_number_and_every_endpoint_is_served() {
    let launch = model(TINY).config("limits.max_body_size = '4KiB'").unwrap();
    let server = launch.args(["--model"]).args([fixture("tiny-bert")]).start().unwrap();
    let (client, other) = (add_tenant(&server, "a", json!({})), add_tenant(&server, "b", json!({})));
    let good = with(&short(), json!({"model": TINY, "seed": 1}));
    // Its reply is written in many parts.
    let long = with(&good, json!({"max_tokens": 200, "logprobs": 20}));
    let lines = [
        format!("\u{FEFF}{}", line("first", &good)),
        String::new(),
        "{\"custom_id\": ".into(),
        line("first", &good),
        line("chat", &chat("hi")),
        line("model", &with(&good, json!({"model": "gpt-4"}))),
        line("stream", &with(&good, json!({"stream": true}))),
        line("large", &with(&good, json!({"prompt": "x".repeat(5000)}))),
        " ".into(),
        line("last", &long),
    ];
    let id = create_from(&client, TEXT, &lines.join("\r\n"));
    let batch = ended(&client, &id, "completed");
    let invalid = "invalid_value";
    assert_eq!(
        failures(&client, &batch),
        json!([
            [3, "invalid_json"],
            [4, invalid],
            [5, invalid],
            [6, "model_not_found"],
            [7, invalid],
            [8, "request_too_large"]
        ])
    );
    let answered = replies(&client, &batch);
    assert_ledger(&operator(&server), &answered.values().map(told).collect());
    assert!(answered.len() == 2 && answered["last"]["choices"] == post(&client, &long)["choices"]);

    let input = json!({"input_file_id": batch["input_file_id"], "endpoint": TEXT, "completion_window": "24h"});
    assert_error(&other.post(BATCHES, &input).unwrap(), 404, "not_found");
    assert_error(&other.get(&format!("{BATCHES}/{id}")).unwrap(), 404, "not_found");
    assert_error(&other.post(&format!("{BATCHES}/{id}/cancel"), &json!({})).unwrap(), 404, "not_found");
    assert_eq!(other.get(BATCHES).unwrap().json["data"], json!([]));
    assert_error(&client.post(BATCHES, &with(&input, json!({"endpoint": "/tokenize"}))).unwrap(), 400, invalid);
    assert_eq!(ended(&client, &create_from(&client, TEXT, "\n"), "failed")["errors"]["data"][0]["code"], "empty_file");

    let limited = json!({"model": TINY, "max_output_tokens": 3, "seed": 1});
    for (body, pointer) in [
        (with(&chat("hi"), limited.clone()), "/choices"),
        (with(&limited, json!({"instructions": "", "input": "hi"})), "/output/0/content"),
        (json!({"model": model_ids(&client)[1], "input": ["a", "b"]}), "/data"),
    ] {
        let batch = ended(&client, &create(&client, std::slice::from_ref(&body)), "completed");
        assert_eq!(
            replies(&client, &batch)["0"].pointer(pointer).unwrap(),
            post(&client, &body).pointer(pointer).unwrap()
        );
    }
}

#[test]
fn a_batch_gives_way_to_its_tenants_requests_and_once_cancelled_bills_what_it_has_answered() {
    let server = serve_slowly("max_running = 2\nmax_queued = 2");
    let client = add_tenant(&server, "a", json!({"max_concurrent": 2}));
    let id = create(&client, &[short(), endless(), endless(), short()]);
    let waiting = create(&client, &[short()]);
    batch_once(&client, &id, |batch| completed(batch) == 1);
    wait_for_metric(&server, "standfast_requests_running", 2.0);
    // It needs the tenant's concurrency, the model's whole queue and its `max_running`.
    let beside = post(&client, &with(&short(), json!({"n": 4})));

    let cancel = |id: &str| client.post(&format!("{BATCHES}/{id}/cancel"), &json!({})).unwrap().json;
    assert_eq!(cancel(&waiting)["status"], "cancelling");
    assert_eq!(ended(&client, &waiting, "cancelled")["request_counts"]["total"], 0);
    cancel(&id);
    let batch = ended(&client, &id, "cancelled");
    assert_eq!(failures(&client, &batch), json!([2, 3, 4].map(|line| json!([line, "batch_cancelled"]))));
    assert_ledger(&operator(&server), &[told(&replies(&client, &batch)["0"]), told(&beside)].into());
    wait_for_metric(&server, "standfast_requests_running", 0.0);
}

#[test]
fn a_bill_that_a_crash_has_kept_back_is_written_once_and_an_expired_batch_keeps_its_results() {
    let mut server = serve_slowly("");
    let key = issue_key(&server, "a", json!({}));
    let id = create(&server.client.with_key(&key), &[short(), endless()]);
    batch_once(&server.client.with_key(&key), &id, |batch| completed(batch) == 1);
    wait_for("the bill", || ledger(&server).pop()).unwrap();
    server.kill_all();
    edit_record(&server, &id, |batch| {
        let lost = json!({"id": "lost", "time": jiff::Timestamp::now(), "tenant": "a", "key": "k", "model": TINY,
            "outcome": "complete", "prompt_tokens": 90, "cached_tokens": 0, "completion_tokens": 1});
        batch["progress"]["bills"].as_array_mut().unwrap().push(lost);
        batch["created"] = "2020-01-01T00:00:00Z".into();
    });
    server.run_again().unwrap();
    let client = server.client.with_key(&key);
    let batch = ended(&client, &id, "expired");
    assert_eq!(failures(&client, &batch), json!([[2, "batch_expired"]]));
    assert_ledger(&operator(&server), &[told(&replies(&client, &batch)["0"]), ("lost".into(), (90, 1))].into());
    // The month's counter has each of them once, too.
    command(&server, &["tenant", "set", "a", "--tokens-per-month", "101"]);
    post(&client, &short());
    assert_error(&client.post(TEXT, &short()).unwrap(), 429, "insufficient_quota");
}

#[test]
fn a_line_under_which_gateways_keep_ending_fails_alone() {
    let mut server = serve_slowly("max_running = 1");
    let id = create(&server.client, &[endless(), short()]);
    wait_for_metric(&server, "standfast_requests_running", 1.0);
    server.kill_all();
    edit_record(&server, &id, |batch| batch["progress"]["short_runs"] = 8.into());
    server.run_again().unwrap();
    let batch = ended(&server.client, &id, "completed");
    assert_eq!((failures(&server.client, &batch), completed(&batch)), (json!([[1, "generation_failed"]]), 1));
}

#[test]
fn a_batch_keeps_to_its_tenants_budget_suspension_key_and_storage() {
    let server = serve_slowly("max_file_storage = '20KiB'");
    let poor = add_tenant(&server, "a", json!({"tokens_per_month": 12}));
    let batch = ended(&poor, &create(&poor, &[short(), short(), short()]), "completed");
    assert_eq!(failures(&poor, &batch), json!([[3, "insufficient_quota"]]));

    // A batch whose line waits for the tenant's only place.
    let held_up = |name: &str| {
        let client = add_tenant(&server, name, json!({"max_concurrent": 1}));
        let holder = stream(&client, &endless());
        let id = create(&client, &[short()]);
        batch_once(&client, &id, |batch| batch["status"] == "in_progress");
        (client, holder, id)
    };
    let set = |name: &str, terms: Value| {
        assert_eq!(
            operator(&server).call("PUT", &format!("/admin/tenants/{name}"), &terms.to_string()).unwrap().status,
            200
        );
    };
    let (client, holder, id) = held_up("suspended");
    set("suspended", json!({"suspended": true}));
    drop(holder);
    // Meanwhile, another batch is answered until its tenant's storage is full.
    let hoarder = add_tenant(&server, "hoarder", json!({"max_concurrent": 1}));
    let batch = ended(&hoarder, &create(&hoarder, &vec![with(&short(), json!({"logprobs": 20})); 40]), "failed");
    assert_eq!(batch["errors"]["data"][0]["code"], "storage_full");
    assert!((1..40).contains(&replies(&hoarder, &batch).len()));
    assert!(!ledger(&server).iter().any(|row| row["tenant"] == "suspended" && row["outcome"] == "complete"));
    set("suspended", json!({}));
    assert_eq!(completed(&ended(&client, &id, "completed")), 1);

    let (client, _holder, id) = held_up("private");
    set("private", json!({"store": false}));
    assert_eq!(ended(&client, &id, "failed")["errors"]["data"][0]["code"], "storing_off");

    let (_, _holder, id) = held_up("revoked");
    let keys = operator(&server).get("/admin/tenants/revoked/keys").unwrap().json;
    command(&server, &["key", "revoke", keys["keys"][0]["id"].as_str().unwrap()]);
    let fresh = operator(&server).post("/admin/tenants/revoked/keys", &json!({})).unwrap().json;
    let batch = ended(&server.client.with_key(fresh["key"].as_str().unwrap()), &id, "failed");
    assert_eq!((&batch["errors"]["data"][0]["code"], completed(&batch)), (&json!("invalid_api_key"), 0));
}

#[test]
fn behind_a_front_a_batch_gives_way_on_the_worker_and_goes_on() {
    let token = Token::new(SECRET);
    let worker = token.given_to(model(TINY)).args(["--cpu-kernels", "portable", "--threads", "1"]);
    let worker = worker.config("[limits]\nmax_running = 1\nmax_queued = 1").unwrap().start().unwrap();
    let front = token.front(TINY, &[&worker]).start().unwrap();
    nodes(&front, 1, 0);
    let body = json!({"prompt": "a", "max_tokens": 400, "ignore_eos": true, "seed": 1});
    let id = create(&front.client, &[body.clone(), body.clone()]);
    wait_for("the worker to begin", || (worker.metric("standfast_steps_total").ok()? > 0.0).then_some(())).unwrap();
    // It needs the worker's whole queue.
    let expected = post(&worker.client, &with(&body, json!({"n": 2})))["choices"][0].take();
    let replies = replies(&front.client, &ended(&front.client, &id, "completed"));
    assert!(replies.len() == 2 && replies.values().all(|reply| reply["choices"][0] == expected));
}
