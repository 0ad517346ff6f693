//! Bounds, timeouts, and clients that leave or stall.

use std::io::Read;

use serde_json::json;
use standfast_control::Role;
use standfast_loadtest::wait_for;

use crate::operator::set_limits;
use crate::support::*;

const RUNNING: &str = "standfast_requests_running";
const WAITING: &str = "standfast_requests_waiting";

#[test]
fn a_hang_up_stops_the_work_and_frees_the_pages() {
    let server = serve_slowly("max_running = 1");
    for (round, streamed) in [(1.0, true), (2.0, false)] {
        let body = with(&endless(), json!({"stream": streamed}));
        let running = send_unread(&server.client, &body);
        wait_for_metric(&server, "standfast_requests_total", round);
        let queued = send_unread(&server.client, &body);
        wait_for_metric(&server, WAITING, 1.0);
        drop(queued);
        wait_for_metric(&server, WAITING, 0.0);
        assert_eq!(server.metric(RUNNING).unwrap(), 1.0);
        drop(running);
        wait_for_metric(&server, RUNNING, 0.0);
        wait_for_metric(&server, "standfast_kv_pages_used", 0.0);
    }
    assert!(server.metric("standfast_step_tokens_total").unwrap() < 32_000.0, "a request ran to its end");
    // Nine for each request that ran, and none for those that only waited.
    assert_eq!(server.metric("standfast_prompt_tokens_total").unwrap(), 18.0);
}

#[test]
fn a_full_queue_is_a_503_and_empties_again() {
    let server = serve_slowly("max_running = 1\nmax_queued = 2");
    let holders: Vec<_> = (0..3).map(|_| send_unread(&server.client, &endless())).collect();
    wait_for_metric(&server, WAITING, 2.0);
    for streamed in [false, true] {
        assert_error(
            &server.client.post(TEXT, &with(&endless(), json!({"stream": streamed}))).unwrap(),
            503,
            "overloaded",
        );
    }
    drop(holders);
    let short = json!({"prompt": "a", "max_tokens": 1});
    wait_for("a free place", || (server.client.post(TEXT, &short).unwrap().status == 200).then_some(())).unwrap();
}

#[test]
fn a_request_that_waits_too_long_is_a_503() {
    let server = serve_slowly("max_running = 1");
    let _running = stream(&server.client, &endless());
    set_limits(&server, "max_running = 1\nqueue_timeout = '200ms'");
    let reply = server.client.post(TEXT, &with(&endless(), json!({"stream": true}))).unwrap();
    assert_error(&reply, 503, "queue_timeout");
    wait_for_metric(&server, WAITING, 0.0);
}

#[test]
fn a_request_that_runs_too_long_ends_in_an_error() {
    let server = serve_slowly("");
    let events = stream(&server.client, &endless());
    set_limits(&server, "request_timeout = '200ms'");
    assert_ends_in_error(&drain(events), "request_timeout");
    assert_error(&server.client.post(TEXT, &endless()).unwrap(), 504, "request_timeout");
    wait_for_metric(&server, RUNNING, 0.0);
}

#[test]
fn a_client_that_stops_reading_holds_up_nobody_and_is_dropped() {
    let server = serve_slowly("client_timeout = '2s'");
    let mut stalled = send_unread(&server.client, &with(&endless(), json!({"stream": true, "logprobs": 20})));
    wait_for_metric(&server, "standfast_requests_total", 1.0);
    assert_eq!(
        ask(&server.client, &json!({"prompt": "a", "max_tokens": 50, "ignore_eos": true, "seed": 1})).finish,
        "length"
    );
    wait_for_metric(&server, RUNNING, 0.0);
    assert!(server.metric("standfast_step_tokens_total").unwrap() < 32_000.0, "the request ran to its end");
    assert_eq!(stalled.read_to_end(&mut Vec::new()).unwrap_err().kind(), std::io::ErrorKind::ConnectionReset);
}

#[test]
fn a_client_that_stops_sending_is_dropped() {
    let server = serve_slowly("client_timeout = '1s'");
    let mut half_head = connect(&server.client, "POST /v1/compl");
    let mut half_body =
        connect(&server.client, &format!("POST {TEXT} HTTP/1.1\r\nHost: test\r\nContent-Length: 9\r\n\r\n{{"));
    assert_eq!(status_line(&mut half_body), "HTTP/1.1 408");
    assert_eq!(half_head.read(&mut [0]).unwrap(), 0);
}

#[test]
fn too_many_connections_are_a_503() {
    let server = serve_slowly("max_connections = 2");
    let holders = [0, 1].map(|_| stream(&server.client, &endless()));
    assert_error(&server.client.get("/v1/models").unwrap(), 503, "overloaded");
    drop(holders);
    wait_for("a free connection", || (server.client.get("/v1/models").unwrap().status == 200).then_some(())).unwrap();
}

#[test]
fn a_request_that_a_stop_string_has_ended_takes_no_place() {
    let server = serve_slowly("max_running = 1\nmax_queued = 0");
    let body = json!({"prompt": "a".repeat(500), "logit_bias": {"120": 100}, "stop": "xx"});
    (0..20).for_each(|_| assert_eq!(post(&server.client, &body)["usage"]["completion_tokens"], 2));
}

#[test]
fn stalled_uploads_shut_out_large_requests_only() {
    let server = serve(TINY);
    let upload = format!(
        "POST {TEXT} HTTP/1.1\r\nHost: test\r\nContent-Length: {}\r\n\r\n{}",
        8 << 20,
        " ".repeat((8 << 20) - 1)
    );
    let mut stalled: Vec<_> = (0..8).map(|_| connect(&server.client, &upload)).collect();
    let large = json!({"prompt": "a", "max_tokens": 1, "user": "x".repeat(1 << 20)});
    // The request may instead push out an upload that is still arriving, which another one then replaces.
    while server.client.post(TEXT, &large).unwrap().status != 503 {
        assert!(stalled.len() < 100, "large requests are never refused");
        stalled.push(connect(&server.client, &upload));
    }
    post(&server.client, &json!({"prompt": "a", "max_tokens": 1}));
}

#[test]
fn huge_prompts_and_long_replies_take_little_memory() {
    let server = serve(TINY);
    let digits = json!({"prompt": "0123456789".repeat(39_000)});
    assert_error(&server.client.post(TEXT, &digits).unwrap(), 400, "context_length_exceeded");
    post(
        &server.client,
        &with(&chat("a"), json!({"max_tokens": 5000, "ignore_eos": true, "logprobs": true, "top_logprobs": 20})),
    );
    let status = std::fs::read_to_string(format!("/proc/{}/status", server.pid(Role::Gateway).unwrap())).unwrap();
    let peak_kb = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.split_whitespace().next()).unwrap();
    assert!(peak_kb.parse::<u32>().unwrap() < 80_000, "{peak_kb} kB");
}
