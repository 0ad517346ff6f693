//! Several tenants and several models on one server.

use std::thread;

use serde_json::json;
use standfast_loadtest::Launch;

use crate::support::*;

fn two_of_each() -> Launch {
    let config = format!(
        "[[models]]\nsource = '{TINY}'\nname = 'first'\n[[models]]\nsource = '{}'\nname = 'second'\n\
         [[tenants]]\nname = 'a'\nkeys = ['key-a', 'spare-a']\n\
         [[tenants]]\nname = 'b \"2\"'\nkeys = ['key-b']\nmodels = ['first']",
        fixture("tiny-llama").display()
    );
    launch().config(config).unwrap()
}

#[test]
fn a_key_opens_its_tenants_models_and_no_others() {
    let server = two_of_each().start().unwrap();
    let body = |model: &str| json!({"model": model, "prompt": "a", "max_tokens": 1});
    for key in ["", "wrong", "key-"] {
        assert_error(&server.client.with_key(key).post(TEXT, &body("first")).unwrap(), 401, "invalid_api_key");
        assert_error(&server.client.with_key(key).get("/v1/models").unwrap(), 401, "invalid_api_key");
    }
    assert_eq!(server.client.get("/ready").unwrap().status, 200);

    let (a, b) = (server.client.with_key("spare-a"), server.client.with_key("key-b"));
    assert_eq!((model_ids(&a), model_ids(&b)), (vec![json!("first"), json!("second")], vec![json!("first")]));
    post(&a, &body("second"));
    assert_error(&b.post(TEXT, &body("second")).unwrap(), 404, "model_not_found");
    assert_eq!(a.post(TEXT, &json!({"prompt": "a"})).unwrap().json["error"]["param"], "model");
    assert_eq!(post(&b, &json!({"prompt": "a", "max_tokens": 1}))["model"], "first");

    assert_eq!(server.metric(r#"standfast_requests_total{model="first",tenant="b \"2\""}"#).unwrap(), 1.0);
    let published = [server.log().unwrap(), server.admin.get("/admin/status").unwrap().text, server.banner.clone()];
    assert!(!published.concat().contains("key-a"));
}

#[test]
fn two_tenants_share_a_batch() {
    let server = two_of_each().args(["--cpu-kernels", "portable", "--no-speculation"]).start().unwrap();
    let long = stream(&server.client.with_key("key-a"), &with(&endless(), json!({"model": "first", "prompt": "a"})));
    post(&server.client.with_key("key-b"), &with(&endless(), json!({"prompt": "b", "max_tokens": 100})));
    drop(long);
    wait_for_metric(&server, "standfast_requests_running", 0.0);
    // Every step had a row of the long request, so the other hundred rows took no step of their own.
    let [rows, steps] =
        ["standfast_step_tokens_total", "standfast_steps_total"].map(|name| server.metric(name).unwrap());
    assert_eq!(rows - steps, 100.0);
}

#[test]
fn two_busy_models_each_answer_as_they_do_alone() {
    let server = two_of_each().args(["--threads", "4"]).start().unwrap();
    let client = server.client.with_key("key-a");
    let answer =
        |model| ask(&client, &json!({"model": model, "prompt": "a", "max_tokens": 500, "ignore_eos": true, "seed": 1}));
    let alone = ["first", "second"].map(|model| (model, answer(model)));
    assert_ne!(alone[0].1, alone[1].1);
    thread::scope(|scope| {
        for (model, expected) in &alone {
            scope.spawn(|| (0..5).for_each(|_| assert_eq!(answer(model), *expected)));
        }
    });
}

#[test]
fn a_server_is_open_only_on_loopback_or_when_told_to_be() {
    refuses_to_start(model(TINY).args(["--listen", "0.0.0.0:0"]), &["other machines", "--no-auth"]);

    let state = tempfile::tempdir().unwrap();
    let in_state = |launch: Launch| launch.args(["--state-dir"]).args([state.path()]);
    drop(in_state(two_of_each()).start().unwrap());
    refuses_to_start(in_state(model(TINY)), &["used with tenants", "--no-auth"]);
    assert_eq!(model_ids(&in_state(model(TINY)).args(["--no-auth"]).start().unwrap().client), [TINY]);
}
