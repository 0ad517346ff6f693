//! Stored and background responses.

use serde_json::{Value, json};
use standfast_control::Role;
use standfast_journal::Journal;
use standfast_loadtest::process::{self, Signal};
use standfast_loadtest::{Client, Reply, wait_for};

use crate::billing::ledger;
use crate::cluster_support::freeze;
use crate::operator::*;
use crate::retry_support::*;
use crate::support::*;

const TOKENS: u64 = 150;

/// Each token of its reply is a letter.
fn asking(input: impl Into<Value>) -> Value {
    let letters = serde_json::Map::from_iter((b'a'..=b'z').map(|letter| (letter.to_string(), 100.into())));
    json!({"input": input.into(), "max_output_tokens": 8, "ignore_eos": true, "seed": 1, "logit_bias": letters})
}

#[track_caller]
fn create(client: &Client, body: &Value) -> Value {
    let reply = client.post(RESPONSES, body).unwrap();
    assert_eq!(reply.status, 200, "{}", reply.text);
    reply.json
}

fn path(response: &Value) -> String {
    format!("{RESPONSES}/{}", response["id"].as_str().unwrap())
}

fn get(client: &Client, response: &Value, rest: &str) -> Reply {
    client.get(&(path(response) + rest)).unwrap()
}

fn text(response: &Value) -> &str {
    response["output"][0]["content"][0]["text"].as_str().unwrap()
}

fn user(text: &str) -> Value {
    json!({"role": "user", "content": text})
}

#[test]
fn a_conversation_goes_on_from_stored_responses_and_items_of_its_own_tenant_alone() {
    let server = serve(TINY);
    let [a, b] = ["a", "b"].map(|name| add_tenant(&server, name, json!({})));
    let first = create(&a, &asking("the first secret"));
    assert!(first["store"] == true && get(&a, &first, "").json == first);
    let (item, own) = (&first["output"][0], &get(&a, &first, "/input_items").json["first_id"]);
    let spelled = create(&a, &asking([user("the first secret"), item.clone(), user("more")]));
    let chained = with(&asking("more"), json!({"previous_response_id": first["id"]}));
    let referring = asking([json!({"id": own}), json!({"type": "item_reference", "id": item["id"]}), user("more")]);
    let [second, third] = [&chained, &referring].map(|body| create(&a, body));
    for response in [&second, &third] {
        assert_eq!(
            (text(response), &response["usage"]["input_tokens"]),
            (text(&spelled), &spelled["usage"]["input_tokens"])
        );
    }
    assert_eq!(second["previous_response_id"], first["id"]);
    let page = get(&a, &second, "/input_items?limit=2").json;
    assert!(page["data"][0]["content"][0]["text"] == "more" && page["data"][1] == *item && page["has_more"] == true);
    let rest = get(&a, &second, &format!("/input_items?after={}", page["last_id"].as_str().unwrap())).json;
    assert!(rest["data"][0]["content"][0]["text"] == "the first secret" && rest["has_more"] == false);
    for rest in ["/input_items?limit=0", "/input_items?after=x", "?stream=true", "?starting_after=x"] {
        assert_error(&get(&a, &second, rest), 400, "invalid_value");
    }

    let assert_hidden = |client: &Client| {
        for (method, rest) in [("GET", ""), ("GET", "/input_items"), ("POST", "/cancel"), ("DELETE", "")] {
            assert_error(&client.call(method, &(path(&first) + rest), "").unwrap(), 404, "not_found");
        }
        for body in [&chained, &referring] {
            assert_error(&client.post(RESPONSES, body).unwrap(), 404, "not_found");
        }
    };
    assert_hidden(&b);
    command(&server, &["tenant", "set", "a", "--weight", "2"]);
    assert!(get(&a, &first, "").json == first && is_on_disk(&server, "the first secret"));
    command(&server, &["tenant", "remove", "a"]);
    assert_hidden(&add_tenant(&server, "a", json!({})));
    wait_for("the text to go", || (!is_on_disk(&server, "the first secret")).then_some(())).unwrap();
}

#[test]
fn text_is_on_the_disk_only_while_it_is_wanted_allowed_and_within_its_bounds() {
    let server = serve_slowly("max_stored_size = '16KiB'");
    let (a, b) = (add_tenant(&server, "a", json!({})), add_tenant(&server, "b", json!({"store": false})));
    let assert_unstored = |client: &Client, changes: Value| {
        let response = create(client, &with(&asking("never kept"), changes));
        assert!(response["store"] == false && get(client, &response, "").status == 404);
        assert!(!is_on_disk(&server, "never kept"));
    };
    assert_unstored(&a, json!({"store": false}));
    assert_unstored(&b, json!({"store": true}));
    assert_error(&b.post(RESPONSES, &with(&asking("a"), json!({"background": true}))).unwrap(), 400, "invalid_value");
    let large = json!({"metadata": {"a": "a".repeat(20_000)}});
    assert_unstored(&a, large.clone());
    let required = with(&asking("a"), with(&large, json!({"store": true})));
    assert_error(&a.post(RESPONSES, &required).unwrap(), 400, "invalid_value");

    let deleted = create(&a, &asking("to be deleted"));
    assert!(is_on_disk(&server, "to be deleted") && is_on_disk(&server, text(&deleted)));
    assert_eq!(a.call("DELETE", &path(&deleted), "").unwrap().json["deleted"], true);
    assert!(!is_on_disk(&server, "to be deleted") && !is_on_disk(&server, text(&deleted)));
    let oldest = create(&a, &asking("to be evicted"));
    let newer = Vec::from_iter((0..12).map(|_| create(&a, &asking("a"))));
    assert_eq!([&oldest, &newer[6], &newer[11]].map(|response| get(&a, response, "").status), [404, 200, 200]);
    assert!(!is_on_disk(&server, "to be evicted"));

    set_limits(&server, "retention = '1s'");
    let expiring = create(&a, &asking("to expire"));
    wait_for("the text to go", || (!is_on_disk(&server, "to expire")).then_some(())).unwrap();
    assert!(expiring["store"] == true && get(&a, &expiring, "").status == 404);
    set_limits(&server, "max_stored_size = 0");
    assert_unstored(&a, json!({}));
}

#[test]
fn responses_outlive_a_gateway_and_background_ones_a_full_restart_with_one_bill() {
    let mut server = serve_slowly(PATIENT);
    let key = issue_key(&server, "a", json!({}));
    let client = server.client.with_key(&key);
    let long = with(&asking("a story"), json!({"max_output_tokens": TOKENS, "stream": true}));
    let open = |body: &Value| RawEvents::of(request(&client, "POST", RESPONSES).body(body.to_string()));
    let in_background = with(&long, json!({"background": true}));
    let undisturbed = data(&open(&long).last().unwrap())["response"].take();
    let assert_whole = |client: &Client, events: &[String]| {
        assert!(events.iter().enumerate().all(|(number, event)| data(event)["sequence_number"] == number));
        let response = data(events.last().unwrap())["response"].take();
        let deltas =
            String::from_iter(events.iter().filter_map(|event| data(event)["delta"].as_str().map(String::from)));
        assert_eq!([text(&response), &deltas], [text(&undisturbed); 2]);
        assert_eq!(get(client, &response, "").json, response);
        response
    };
    for body in [&long, &in_background] {
        let mut events = open(body);
        let mut seen = Vec::from_iter(events.by_ref().take(10));
        let executor = freeze(&server);
        replace(&server, Role::Gateway);
        process::signal(executor, Signal::CONT).unwrap();
        seen.extend(events);
        assert_whole(&client, &seen);
    }

    let mut seen = Vec::from_iter(open(&in_background).take(10));
    freeze(&server);
    let waiting = create(&client, &with(&in_background, json!({"stream": false})));
    assert_eq!(waiting["status"], "queued");
    server.kill_all();
    server.run_again().unwrap();
    let (client, created) = (server.client.with_key(&key), data(&seen[0])["response"].take());
    seen.extend(RawEvents::of(request(&client, "GET", &(path(&created) + "?stream=true&starting_after=9"))));
    assert_whole(&client, &seen);
    assert_eq!(get(&client, &created, "?stream=true").text, seen.concat());
    assert_eq!(get(&client, &created, &format!("?stream=true&starting_after={}", seen.len() - 1)).text, "");
    wait_for("its end", || (get(&client, &waiting, "").json["status"] == "incomplete").then_some(())).unwrap();
    assert_billed_once(&server, &[TOKENS; 5]);
}

#[test]
fn a_background_response_is_made_once_for_its_key_and_stops_when_it_is_cancelled_or_deleted() {
    let server = serve_slowly("");
    let client = add_tenant(&server, "a", json!({}));
    let body = with(&asking("on and on"), json!({"max_output_tokens": null, "background": true}));
    let keyed = Keyed { key: "1", path: RESPONSES, body: body.clone() };
    let (cancelled, deleted) = (keyed.post(&client).json, create(&client, &body));
    assert_eq!(keyed.post(&client).json["id"], cancelled["id"]);
    let [mut events, mut others] = [&cancelled, &deleted]
        .map(|response| RawEvents::of(request(&client, "GET", &(path(response) + "?stream=true"))));
    assert!(events.nth(10).is_some() && others.nth(10).is_some());
    // The next gateway goes on with the same slots.
    replace(&server, Role::Gateway);
    let journal = Journal::open(server.shared_memory("journal").unwrap()).unwrap();
    for (slot, events) in [&mut events, &mut others].into_iter().enumerate() {
        assert!(events.nth(journal.progress(slot).unwrap().generated).unwrap().contains("output_text.delta"));
    }
    assert_eq!(journal.last_request_number().get(), 2);
    let chained = with(&asking("a"), json!({"previous_response_id": cancelled["id"]}));
    assert_error(&client.post(RESPONSES, &chained).unwrap(), 400, "invalid_value");

    for _ in 0..2 {
        assert_eq!(client.call("POST", &(path(&cancelled) + "/cancel"), "").unwrap().json["status"], "cancelled");
    }
    assert_eq!(data(&events.last().unwrap())["response"]["status"], "cancelled");
    assert_eq!(client.call("DELETE", &path(&deleted), "").unwrap().status, 200);
    assert_eq!(data(&others.last().unwrap())["code"], "not_found");
    wait_for_metric(&server, "standfast_requests_running", 0.0);
    let bills = ledger(&server);
    assert!(bills.len() == 2 && bills.iter().all(|row| row["outcome"] == "hung_up" && row["completion_tokens"] != 0));
}
