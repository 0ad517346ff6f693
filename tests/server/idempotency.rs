//! Retries with an `Idempotency-Key`.

use std::thread;

use serde_json::{Value, json};
use standfast_control::Role;
use standfast_journal::Journal;
use standfast_loadtest::process::{self, Signal};
use standfast_loadtest::wait_for;

use crate::billing::{counted, ledger};
use crate::cluster_support::{RUNNING, SECRET, Token, freeze, nodes};
use crate::operator::*;
use crate::retry_support::*;
use crate::store_support::Postgres;
use crate::support::*;

/// It fills several pages, so a second run finds it in the prefix cache.
const PROMPT: &str = "A private question, which is long enough to fill more than two pages of the prefix cache.";
const TOKENS: u64 = 150;

/// Its seed is the server's choice.
fn long(key: &str) -> Keyed<'_> {
    let body = json!({"prompt": PROMPT, "max_tokens": TOKENS, "ignore_eos": true, "return_token_ids": true});
    Keyed { key, path: TEXT, body: with(&body, json!({"stream": true, "stream_options": {"include_usage": true}})) }
}

fn keyed<'a>(key: &'a str, body: &Value) -> Keyed<'a> {
    Keyed { key, path: TEXT, body: body.clone() }
}

#[test]
fn on_every_route_a_retry_has_the_same_bytes_and_the_same_bill_and_no_text_is_kept() {
    let server = serve(TINY);
    let [a, b] = ["a", "b"].map(|name| add_tenant(&server, name, json!({})));
    let routes = [
        (CHAT, with(&chat(PROMPT), json!({"n": 2, "stream_options": {"include_usage": true}}))),
        (TEXT, json!({"prompt": PROMPT})),
        (RESPONSES, json!({"input": PROMPT, "store": false})),
        ("/v1/messages", chat(PROMPT)),
    ];
    let mut billed = Vec::new();
    for ((path, body), stream) in routes.iter().flat_map(|route| [(route, true), (route, false)]) {
        let key = format!("key for {path} {stream}");
        let request = Keyed { key: &key, path, body: with(body, json!({"max_tokens": 12, "stream": stream})) };
        let first = request.post(&a);
        assert_eq!(first.status, 200, "{}", first.text);
        billed.push(ledger(&server).into_iter().rfind(|row| row["tenant"] == "a").unwrap());
        assert_eq!(request.post(&a).text, first.text);
        if stream {
            let events = Vec::from_iter(first.text.split_inclusive("\n\n").map(String::from));
            assert!(events.iter().enumerate().all(|(id, event)| event.starts_with(&format!("id: {id}\n"))));
            for seen in [1, events.len() - 1, events.len()] {
                assert_eq!(request.resume(&a, &events[..seen]), first.text);
            }
        }
        assert_ne!(request.post(&b).headers["x-request-id"], first.headers["x-request-id"]);
        let other = Keyed { body: with(&request.body, json!({"max_tokens": 11})), ..request }.post(&a);
        assert_eq!((other.status, other.headers["x-should-retry"].as_bytes()), (409, &b"false"[..]));
    }
    assert_billed_once(&server, &Vec::from_iter(billed.iter().map(|row| row["completion_tokens"].as_u64().unwrap())));
    assert!(billed.iter().all(|row| ledger(&server).contains(row)));
    assert!(!is_on_disk(&server, "private question") && !is_on_disk(&server, "key for"));
}

#[test]
fn a_cut_stream_resumes_through_a_hang_up_a_gateways_death_and_a_full_restart() {
    let mut server = serve_slowly(PATIENT);
    let key = issue_key(&server, "a", json!({"max_concurrent": 1}));
    let (client, mut billed) = (server.client.with_key(&key), Vec::new());
    let seeded = |key| Keyed { body: with(&long(key).body, json!({"seed": 7})), ..long(key) };
    let tokens = |text: &str| {
        let events = text.split_inclusive("\n\n").filter(|event| !event.contains("[DONE]"));
        Vec::from_iter(events.map(|event| data(event)["choices"].take()))
    };
    let undisturbed = seeded("undisturbed").post(&client).text;
    let seen = Vec::from_iter(seeded("hang-up").stream(&client).take(10));
    assert_eq!(tokens(&seeded("hang-up").resume(&client, &seen)), tokens(&undisturbed));
    billed.extend([TOKENS; 2]);

    // The gateway dies under two attempts at once: first at a new reply, and then at one that is billed already.
    let mut replies = Vec::new();
    for _ in 0..2 {
        let executor = freeze(&server);
        thread::scope(|scope| {
            let attempts = [(); 2].map(|()| scope.spawn(|| long("both").post(&client).text));
            wait_for_metric(&server, "standfast_requests_open", 2.0);
            replace(&server, Role::Gateway);
            process::signal(executor, Signal::CONT).unwrap();
            replies.extend(attempts.map(|attempt| attempt.join().unwrap()));
        });
    }
    assert!(replies.iter().all(|reply| *reply == replies[0] && reply.ends_with("[DONE]\n\n")));
    billed.push(TOKENS);
    assert_billed_once(&server, &billed);

    let mut cut = long("restart").stream(&client);
    let seen = Vec::from_iter(cut.by_ref().take(10));
    freeze(&server);
    wait_for("a partial bill", || (ledger(&server).len() > billed.len()).then_some(())).unwrap();
    server.kill_all();
    server.run_again().unwrap();
    let client = server.client.with_key(&key);
    assert_eq!(long("restart").resume(&client, &seen), long("restart").post(&client).text);
    assert_eq!(seeded("undisturbed").post(&client).text, undisturbed);
    billed.push(TOKENS);
    assert_billed_once(&server, &billed);
}

#[test]
fn retries_read_along_with_a_running_attempt_until_the_last_has_left() {
    let server = serve_slowly("");
    let client = add_tenant(&server, "a", json!({"max_concurrent": 1}));
    let request = keyed("1", &with(&counted(), json!({"stream": true})));
    let mut readers = Vec::from_iter((0..8).map(|_| request.stream(&client)));
    assert_error(&request.post(&client), 503, "overloaded");
    replace(&server, Role::Gateway);
    let journal = Journal::open(server.shared_memory("journal").unwrap()).unwrap();
    let mut seen = Vec::new();
    while let Some(reader) = readers.pop() {
        // Each reads further than the reply had come when the one before it left.
        let events = Vec::from_iter(reader.take(journal.progress(0).unwrap().generated + 3));
        assert!(events.starts_with(&seen) && events.len() > seen.len() && events.last().unwrap().starts_with("id: "));
        seen = events;
    }
    wait_for_metric(&server, RUNNING, 0.0);
    assert_eq!((journal.last_request_number().get(), ledger(&server).len()), (1, 1));
}

#[test]
fn a_retry_counts_against_the_rate_but_needs_no_budget_and_keys_are_bounded_and_expire() {
    let server = serve_slowly("max_idempotency_keys = 2");
    let a = add_tenant(&server, "a", json!({"tokens_per_month": 20}));
    let spending = Keyed { key: "1", path: TEXT, body: with(&endless(), json!({"prompt": [1, 2]})) };
    let first = spending.post(&a);
    assert_eq!(first.json["usage"]["total_tokens"], 20);
    assert_eq!(spending.post(&a).text, first.text);
    assert_billed_once(&server, &[18]);
    assert_error(&Keyed { key: "2", ..spending }.post(&a), 429, "insufficient_quota");

    let b = add_tenant(&server, "b", json!({"tokens_per_minute": 1000}));
    let large = with(&short(), json!({"prompt": vec![1; 700]}));
    assert_eq!(keyed("1", &large).post(&b).status, 200);
    let limited = wait_for("the limit", || Some(keyed("1", &large).post(&b)).filter(|reply| reply.status != 200));
    assert_error(&limited.unwrap(), 429, "rate_limit_exceeded");

    let c = add_tenant(&server, "c", json!({}));
    assert_error(&keyed("1", &json!({"prompt": 1})).post(&c), 400, "invalid_value");
    assert_error(&keyed(&"k".repeat(256), &short()).post(&c), 400, "invalid_value");
    assert_error(&keyed("1", &short()).post_after(&c, 3), 409, "reply_not_repeatable");
    assert_eq!(["1", "2", "3", "1"].map(|key| keyed(key, &short()).post(&c).status), [200, 200, 503, 200]);
    assert_error(&keyed("1", &large).post(&c), 409, "idempotency_key_reused");

    set_limits(&server, "retention = '1s'");
    let first = keyed("2", &short()).post(&b).json["id"].take();
    let is_new = |id: &Value| id.is_string() && *id != first;
    wait_for("the key to expire", || is_new(&keyed("2", &short()).post(&b).json["id"]).then_some(())).unwrap();
}

#[test]
fn other_weights_give_a_clear_error_instead_of_another_reply() {
    let state = tempfile::tempdir_in(quick_disk()).unwrap();
    let launch = || model(TINY).args(["--state-dir"]).args([state.path()]);
    let (request, mut server) = (Keyed { key: "1", path: TEXT, body: short() }, launch().start().unwrap());
    assert_eq!(request.post(&server.client).status, 200);
    stop(&mut server);
    drop(server);
    let server = launch().args(["--quantize", "q8_0"]).start().unwrap();
    let refusal = request.post(&server.client);
    assert_error(&refusal, 409, "reply_not_repeatable");
    assert!(refusal.text.contains("numerics id"));
}

#[test]
fn a_second_front_finishes_the_work_of_one_that_is_lost_and_both_count_one_bill() {
    let (postgres, token) = (Postgres::start(), Token::new(SECRET));
    let worker = token.worker(TINY).start().unwrap();
    let front = || token.front(TINY, &[&worker]).env("STANDFAST_STORE", postgres.url()).start().unwrap();
    let (mut first, second) = (front(), front());
    let key = issue_key(&first, "a", json!({"tokens_per_month": 100_000}));
    [&first, &second].into_iter().for_each(|front| _ = nodes(front, 1, 0));
    let (here, there) = (first.client.with_key(&key), second.client.with_key(&key));
    wait_for("the key", || (there.get("/v1/models").unwrap().status == 200).then_some(())).unwrap();

    let whole = long("whole").post(&here).text;
    assert_eq!(long("whole").post(&there).text, whole);
    let asking = json!({"input": PROMPT, "max_output_tokens": 3, "ignore_eos": true});
    let stored = here.post(RESPONSES, &asking).unwrap();
    let path = format!("{RESPONSES}/{}", stored.json["id"].as_str().unwrap());
    assert_eq!(there.get(&path).unwrap().text, stored.text);
    assert_eq!(there.call("DELETE", &path, "").unwrap().status, 200);
    assert_eq!(here.get(&path).unwrap().status, 404);

    let mut cut = long("cut").stream(&here);
    let seen = Vec::from_iter(cut.by_ref().take(10));
    let executor = freeze(&worker);
    wait_for("a partial bill", || (ledger(&first).len() == 3).then_some(())).unwrap();
    let job = here.post(RESPONSES, &with(&asking, json!({"background": true}))).unwrap().json["id"].take();
    first.kill_all();
    process::signal(executor, Signal::CONT).unwrap();
    assert_eq!(long("cut").resume(&there, &seen), long("cut").post(&there).text);

    // As if it had been silent for long enough.
    postgres.sql("UPDATE standfast.servers SET touched = touched - interval '1 minute' WHERE node IN (SELECT runner FROM standfast.responses)");
    let events = there.get(&format!("{RESPONSES}/{}?stream=true", job.as_str().unwrap())).unwrap().text;
    assert_eq!(data(events.trim_end().rsplit("\n\n").next().unwrap())["response"]["usage"]["output_tokens"], 3);
    assert_billed_once(&second, &[TOKENS, 3, TOKENS, 3]);
    first.run_again().unwrap();
    [&first, &second].into_iter().for_each(|front| assert_billed_once(front, &[TOKENS, 3, TOKENS, 3]));
}
