//! Several choices, several prompts, and echoes.

use serde_json::{Value, json};
use standfast_control::Role;
use standfast_loadtest::wait_for;

use crate::operator::{add_tenant, operator, replace};
use crate::support::*;

const ROWS: &str = "standfast_step_tokens_total";

fn texts(reply: &Value) -> Vec<&str> {
    reply["choices"].as_array().unwrap().iter().map(|choice| choice["text"].as_str().unwrap()).collect()
}

#[test]
fn choices_share_their_prompt_and_are_one_request_in_the_ledger() {
    let server = model(TINY).args(["--no-speculation"]).start().unwrap();
    let client = add_tenant(&server, "a", json!({"max_concurrent": 1}));
    let body = json!({"prompt": "x".repeat(321), "max_tokens": 10, "ignore_eos": true, "seed": 1});
    let reply = post(&client, &with(&body, json!({"n": 8})));
    assert_eq!(server.metric(ROWS).unwrap(), 320.0 + 8.0 * 10.0);
    assert_eq!(
        reply["usage"],
        json!({"prompt_tokens": 321, "completion_tokens": 80, "total_tokens": 401, "prompt_tokens_details": {"cached_tokens": 0}})
    );
    let usage = &operator(&server).get("/admin/usage").unwrap().json["tenants"]["a"];
    assert_eq!(
        ["requests", "prompt_tokens", "cached_tokens", "completion_tokens"].map(|sum| &usage[sum]),
        [1, 321, 0, 80]
    );

    let choices = texts(&reply);
    assert!((1..8).all(|index| !choices[..index].contains(&choices[index])));
    assert_eq!(texts(&post(&client, &body)), choices[..1]);
    let other = post(&client, &with(&body, json!({"prompt": [1, 2], "n": 2})));
    let both = post(&client, &with(&body, json!({"prompt": [[1, 2], body["prompt"]], "n": 2})));
    assert_eq!(texts(&both), [&texts(&other), &choices[..2]].concat());
    assert_eq!([&both["usage"]["prompt_tokens"], &both["usage"]["prompt_tokens_details"]["cached_tokens"]], [323, 320]);
}

#[test]
fn a_request_gets_all_its_places_or_none() {
    let server = serve_slowly("max_running = 2\nmax_queued = 2");
    assert!(assert_refused(&server.client, &with(&short(), json!({"n": 5})), "n").contains("may have 4"));
    assert_eq!(texts(&post(&server.client, &with(&short(), json!({"n": 4})))).len(), 4);
    let holder = stream(&server.client, &with(&endless(), json!({"n": 2})));
    assert_error(&server.client.post(TEXT, &with(&short(), json!({"n": 3}))).unwrap(), 503, "overloaded");
    drop(holder);
    wait_for_metric(&server, "standfast_kv_pages_used", 0.0);
}

#[test]
fn choices_that_wait_neither_hold_up_a_stop_nor_are_billed_to_a_hang_up() {
    let server = serve_slowly("max_running = 2");
    let body = with(&endless(), json!({"n": 3, "logit_bias": {"97": 100}, "stop": "aaa"}));
    assert_eq!(Answer::of(&drain(stream(&server.client, &body))).completion_tokens, 9);
    assert!(server.metric(ROWS).unwrap() < 20_000.0);
    let by_token = with(&body, json!({"stop": null, "stop_token_ids": [97]}));
    assert_eq!(texts(&post(&server.client, &by_token)), [""; 3]);

    let client = add_tenant(&server, "a", json!({}));
    // Only two turns come before that of the waiting choice, so each must be a whole character.
    let three = with(&endless(), json!({"prompt": ["a", "bb", "cccc"], "logit_bias": {"97": 100}}));
    stream(&client, &three).take(2).for_each(drop);
    let billed = || operator(&server).get("/admin/usage").ok()?.json["tenants"]["a"]["prompt_tokens"].as_u64();
    assert_eq!(wait_for("a bill", billed).unwrap(), 3);
}

#[test]
fn choices_stream_the_same_events_through_kills_and_a_stopped_one_costs_no_more_work() {
    let server = serve_slowly("");
    let body = json!({"prompt": ["a", "b"], "n": 2, "max_tokens": 1500, "ignore_eos": true, "seed": 1, "echo": true, "logprobs": 1});
    let whole = post(&server.client, &body);
    let body = with(&body, json!({"stop": texts(&whole)[2].chars().skip(20).take(10).collect::<String>()}));
    // A gateway that the machine holds up finds the stop string too late to save work.
    let with_less_work = || {
        let (rows, events) = (server.metric(ROWS).unwrap(), drain(stream(&server.client, &body)));
        (server.metric(ROWS).unwrap() - rows < 5900.0).then_some(events)
    };
    let expected = anonymous(wait_for("a stop that saves work", with_less_work).unwrap());
    let mut streamed = vec![String::new(); 4];
    for choice in
        expected.iter().filter_map(|event| serde_json::from_str::<Value>(event).ok()?["choices"].get(0).cloned())
    {
        streamed[choice["index"].as_u64().unwrap() as usize] += choice["text"].as_str().unwrap();
    }
    assert_eq!(streamed, texts(&post(&server.client, &body)));
    assert!(streamed[2].chars().count() == 20 && streamed[3] == texts(&whole)[3]);

    let mut events = stream(&server.client, &body);
    let mut seen: Vec<_> = events.by_ref().take(200).map(Result::unwrap).collect();
    [Role::Gateway, Role::Executor, Role::Gateway].into_iter().for_each(|role| replace(&server, role));
    seen.extend(drain(events));
    assert!(anonymous(seen) == expected);
}

#[test]
fn an_echo_has_the_prompts_logprobs_however_it_is_cut_or_cached() {
    let case = read_json(fixture("tiny-llama").join("expected.json"));
    let steps = case["steps"].as_array().unwrap();
    let prompt: Vec<_> =
        case["prompt_ids"].as_array().unwrap().iter().chain(steps.iter().map(|step| &step["id"])).collect();
    let body = json!({"prompt": [prompt], "echo": true, "logprobs": 1, "max_tokens": 0, "temperature": 0});
    let server = serve(fixture("tiny-llama"));
    let reply = post(&server.client, &body);
    let logprobs = &reply["choices"][0]["logprobs"];
    let scores = logprobs["token_logprobs"].as_array().unwrap();
    assert!(scores.len() == prompt.len() && scores[0].is_null() && logprobs["top_logprobs"][0].is_null());
    for (ours, step) in scores[100..].iter().zip(steps) {
        assert!((ours.as_f64().unwrap() - step["logprob"].as_f64().unwrap()).abs() < 0.05);
    }
    assert_eq!(
        (&reply["choices"][0]["finish_reason"], &reply["usage"]["completion_tokens"]),
        (&json!("length"), &json!(0))
    );
    let longer = post(&server.client, &with(&body, json!({"max_tokens": 1})));
    assert_eq!(longer["choices"][0]["logprobs"]["token_logprobs"].as_array().unwrap().split_last().unwrap().1, scores);
    let narrow = model(&fixture("tiny-llama")).config("limits.max_running = 3").unwrap().start().unwrap();
    assert_eq!(post(&narrow.client, &body)["choices"], reply["choices"]);

    let body = json!({"prompt": "héllo", "max_tokens": 2, "logit_bias": {"0": 100}, "echo": true});
    assert_eq!(ask(&server.client, &body).text, "héllo!!");
    let offsets = &post(&server.client, &with(&body, json!({"logprobs": 0})))["choices"][0]["logprobs"]["text_offset"];
    assert_eq!(*offsets, json!([0, 1, 2, 2, 3, 4, 5, 6]));
}
