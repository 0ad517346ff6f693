//! One tenant's large replies, connections and floods are bounded, and leave room for the others.

use std::io::{Read, Write};
use std::net::TcpStream;

use serde_json::{Map, Value, json};
use standfast_control::Role;
use standfast_loadtest::process::{self, Signal};
use standfast_loadtest::{Client, Server, wait_for};

use crate::checkpoints::Folder;
use crate::cluster_support::freeze;
use crate::connections::{kill_gateway, raw_replies, request};
use crate::operator::{add_tenant, operator, set_limits};
use crate::support::*;

const HASTY: &str = "request_timeout = '100ms'\nclient_timeout = '1s'";

fn scored(choices: usize, tokens: usize) -> Value {
    let fields = json!({"n": choices, "max_tokens": tokens, "ignore_eos": true, "seed": 1});
    with(&with(&chat("a"), fields), json!({"logprobs": true, "top_logprobs": 20}))
}

/// The gateway's own memory at its peak, and its connection logs' now.
fn gateway_bytes(server: &Server) -> u64 {
    let gateway = server.pid(Role::Gateway).unwrap();
    let status = std::fs::read_to_string(format!("/proc/{gateway}/status")).unwrap();
    let peak_kb = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.split_whitespace().next()).unwrap();
    let shared = process::shared_memory(gateway).unwrap();
    let connection_logs = shared.iter().filter(|(name, _)| name.contains("connection-log")).map(|(_, bytes)| bytes);
    (peak_kb.parse::<u64>().unwrap() << 10) + connection_logs.sum::<u64>()
}

fn is_closed(socket: &TcpStream) -> bool {
    socket.set_nonblocking(true).unwrap();
    socket.peek(&mut [0]).map_or_else(|error| error.kind() != std::io::ErrorKind::WouldBlock, |bytes| bytes == 0)
}

/// A request whose body never comes, and its first status.
fn stalled_upload(client: &Client, path: &str, padding: usize, length: usize) -> (String, TcpStream) {
    let head = format!("POST {path} HTTP/1.1\r\nAuthorization: Bearer {}\r\nExpect: 100-continue", client.key);
    let mut socket =
        connect(client, &format!("{head}\r\nX: {}\r\nContent-Length: {length}\r\n\r\n", "x".repeat(padding)));
    (status_line(&mut socket), socket)
}

#[test]
fn an_unread_large_reply_takes_little_memory_and_counts_as_concurrent_until_it_is_out() {
    let server = serve(TINY);
    let client = add_tenant(&server, "a", json!({"max_concurrent": 1}));
    post(&client, &scored(1, 1));
    let before = gateway_bytes(&server);
    // Its reply has 24 MB.
    let mut unread = send_unread(&client, &scored(64, 300));
    assert_eq!(status_line(&mut unread), "HTTP/1.1 200");
    assert_error(&client.post(TEXT, &short()).unwrap(), 429, "rate_limit_exceeded");
    let grown = gateway_bytes(&server) - before;
    assert!(grown < 12 << 20, "{grown} bytes");

    kill_gateway(&server);
    assert_error(&client.post(TEXT, &short()).unwrap(), 429, "rate_limit_exceeded");
    drop(unread);
    wait_for("its place", || (client.post(TEXT, &short()).unwrap().status == 200).then_some(())).unwrap();
    let usage = &operator(&server).get("/admin/usage").unwrap().json["tenants"]["a"];
    assert_eq!([&usage["requests"], &usage["completion_tokens"]], [3, 1 + 64 * 300 + 3]);
}

#[test]
fn long_unstreamed_replies_go_on_at_the_exact_byte_and_say_what_their_streams_say() {
    let server = serve(TINY);
    let prompts = json!({"prompt": ["ab", "c".repeat(90)], "n": 2, "echo": true, "logprobs": 20, "stop": "ab"});
    let text = with(&prompts, json!({"max_tokens": 60, "ignore_eos": true, "seed": 1, "return_token_ids": true}));
    for (body, lists) in
        [(text, &["tokens", "token_logprobs", "top_logprobs", "text_offset"][..]), (scored(3, 50), &["content"])]
    {
        let reply = server.client.post(route(&body), &body).unwrap();
        assert_eq!(reply.headers["transfer-encoding"], "chunked");
        let events = drain(stream(&server.client, &body));
        let events: Vec<Value> = events.iter().filter_map(|event| serde_json::from_str(event).ok()).collect();
        for (index, choice) in reply.json["choices"].as_array().unwrap().iter().enumerate() {
            let parts = events.iter().map(|event| &event["choices"][0]).filter(|part| part["index"] == index);
            for list in lists {
                let streamed = parts.clone().filter_map(|part| part["logprobs"][list].as_array()).flatten();
                assert!(streamed.eq(choice["logprobs"][list].as_array().unwrap()), "{list} of choice {index}");
            }
        }
        assert_eq!(reply.json["usage"]["total_tokens"], events.last().unwrap()["usage"]["total_tokens"]);
    }

    let conversation = request("1.1", "Connection: close\r\n", &scored(16, 450));
    let expected = raw_replies(connect(&server.client, &conversation));
    assert!(expected.len() > 8 << 20, "the socket's buffers could take it all");
    let (mut socket, mut start) = (connect(&server.client, &conversation), vec![0; 600_000]);
    for part in start.chunks_mut(200_000) {
        socket.read_exact(part).unwrap();
        kill_gateway(&server);
    }
    assert!(raw_replies(start.chain(socket)) == expected);
}

#[test]
fn many_embeddings_go_on_at_the_exact_byte() {
    let server = serve(fixture("tiny-bert"));
    let body = json!({"input": Vec::from_iter((0..2048).map(|index| [index % 50 + 5])), "add_special_tokens": false});
    let (reply, conversation) = (post(&server.client, &body), request("1.1", "Connection: close\r\n", &body));
    assert!(reply["data"][2047]["index"] == 2047 && reply["data"][2047]["embedding"] == reply["data"][47]["embedding"]);
    let expected = raw_replies(connect(&server.client, &conversation));
    assert!(expected.contains("transfer-encoding: chunked"));
    let socket = connect(&server.client, &conversation);
    socket.peek(&mut [0]).unwrap();
    kill_gateway(&server);
    assert!(raw_replies(socket) == expected);
}

#[test]
fn a_tenants_logprobs_are_bounded_and_anothers_are_not_touched() {
    // For 5,957 tokens.
    let server = serve_slowly("max_output_memory = '1MiB'");
    let [a, b] = ["a", "b"].map(|name| add_tenant(&server, name, json!({})));
    assert!(assert_refused(&a, &scored(128, 50), "logprobs").contains("the limit is 1.0 MiB"));
    let holder = stream(&a, &scored(1, 5900));
    assert_error(&a.post(CHAT, &scored(1, 100)).unwrap(), 503, "overloaded");
    post(&a, &short());
    post(&b, &scored(1, 100));
    drop(holder);

    // Nothing shows beforehand that this one will not end by itself.
    let endless = json!({"prompt": "a", "n": 64, "logprobs": 0, "logit_bias": {"97": 100}});
    assert_error(&b.post(TEXT, &endless).unwrap(), 503, "overloaded");
    assert!(server.metric("standfast_step_tokens_total").unwrap() < 100_000.0);
    post(&b, &scored(1, 100));
}

#[test]
fn many_choices_do_not_lengthen_the_steps_that_a_quiet_tenant_waits_for() {
    let server = serve_slowly(PATIENT);
    let [greedy, quiet] = ["greedy", "quiet"].map(|name| add_tenant(&server, name, json!({})));
    let executor = freeze(&server);
    let sockets = [(greedy, 32), (quiet, 1)]
        .map(|(client, n)| send_unread(&client, &with(&short(), json!({"n": n, "max_tokens": 20, "seed": 1}))));
    wait_for_metric(&server, "standfast_requests_open", 2.0);
    process::signal(executor, Signal::CONT).unwrap();
    assert_eq!(sockets.map(|mut socket| status_line(&mut socket)), ["HTTP/1.1 200"; 2]);
    let [rows, steps] =
        ["standfast_step_tokens_total", "standfast_steps_total"].map(|name| server.metric(name).unwrap());
    assert!(rows >= 33.0 * 20.0 && rows / steps <= 8.0, "{rows} rows in {steps} steps");
}

/// Its token 2 has 9,000 bytes.
fn wordy_server() -> Server {
    let folder = Folder::reciting(&[&"x".repeat(9000)]);
    model(&folder).config("limits.client_timeout = '1h'").unwrap().start().unwrap()
}

/// For a reply of 9 MB, which no socket's buffers take.
fn ask_for_long_text(client: &Client, socket: &mut TcpStream) {
    let body = json!({"tokens": vec![2; 1000]}).to_string();
    let head = format!("POST /detokenize HTTP/1.0\r\nAuthorization: Bearer {}", client.key);
    socket.write_all(format!("{head}\r\nContent-Length: {}\r\n\r\n{body}", body.len()).as_bytes()).unwrap();
}

#[test]
fn a_tenant_that_leaves_much_output_unread_is_refused_until_it_reads_also_by_the_next_gateway() {
    let server = wordy_server();
    let [greedy, other] = ["greedy", "other"].map(|name| add_tenant(&server, name, json!({})));
    // The bound is 16 MiB.
    let [first, _second] = [(); 2].map(|()| {
        let mut socket = connect(&greedy, "");
        ask_for_long_text(&greedy, &mut socket);
        assert_eq!(status_line(&mut socket), "HTTP/1.0 200");
        socket
    });
    let assert_refused = || {
        let refusal = greedy.post(TEXT, &short()).unwrap();
        assert_error(&refusal, 503, "overloaded");
        assert!(refusal.text.contains("unread"), "{}", refusal.text);
        post(&other, &short());
    };
    assert_refused();
    kill_gateway(&server);
    recoveries(&server, 1);
    assert_refused();
    assert!(std::io::read_to_string(first).unwrap().len() > 9_000_000);
    post(&greedy, &short());
}

#[test]
fn a_reply_from_the_tokenizer_that_is_not_read_in_time_is_dropped() {
    let server = wordy_server();
    let client = add_tenant(&server, "a", json!({"max_concurrent": 1}));
    // It keeps the timeout for a standstill with which it was opened.
    let mut unread = connect(&client, "HEAD /health HTTP/1.1\r\n\r\n");
    unread.peek(&mut [0]).unwrap();
    set_limits(&server, HASTY);
    ask_for_long_text(&client, &mut unread);
    let mut start = [0; 4096];
    unread.read_exact(&mut start).unwrap();
    assert!(String::from_utf8_lossy(&start).contains("HTTP/1.0 200"));
    let is_free = || client.post("/detokenize", &json!({"tokens": [2]})).ok().filter(|reply| reply.status == 200);
    wait_for("its place", is_free).unwrap();
    assert!(std::io::read_to_string(unread).unwrap().len() < 8_000_000, "it was sent the whole reply");
}

#[test]
fn a_client_that_reads_too_slowly_is_dropped_although_it_keeps_reading() {
    let server = model(TINY).config("").unwrap().start().unwrap();
    // Its reply has 9 MB.
    let mut slow = connect(&server.client, &request("1.1", "Connection: close\r\n", &scored(16, 450)));
    assert_eq!(status_line(&mut slow), "HTTP/1.1 200");
    // Only now, so that a busy machine has had time to make it. The connection keeps its timeout for a standstill.
    set_limits(&server, HASTY);
    let read_a_little = || {
        slow.read_exact(&mut [0; 4096]).expect("it was sent the whole reply");
        (server.metric("standfast_requests_open").ok()? == 0.0).then_some(())
    };
    wait_for("its slots to be freed", read_a_little).unwrap();
    let rest = std::io::read_to_string(slow).unwrap();
    assert!(rest.contains("top_logprobs") && !rest.contains("total_tokens"), "it was sent the whole reply");
}

#[test]
fn connections_without_a_request_give_way_to_new_ones() {
    let server = serve_slowly("max_connections = 16");
    let client = add_tenant(&server, "a", json!({}));
    let models = format!("HEAD /v1/models HTTP/1.1\r\nAuthorization: Bearer {}\r\n\r\n", client.key);
    let (mut running, mut kept_alive) = (stream(&client, &endless()), connect(&client, &models));
    kept_alive.peek(&mut [0]).unwrap();
    for (port, start) in [
        (&server.client, ""),
        (&server.client, "POST /v1/compl"),
        (&server.client, "GET /health HTTP/1.1\r\n\r\n"),
        (&server.admin, "GET /adm"),
    ] {
        let count = if port.url == server.admin.url { 300 } else { 40 };
        let _idle: Vec<_> = (0..count).map(|_| connect(port, start)).collect();
        post(&client, &short());
        server.status().unwrap();
    }
    running.nth(100).unwrap().unwrap();
    kept_alive.write_all(b"GET /health HTTP/1.1\r\nConnection: close\r\n\r\n").unwrap();
    assert_eq!(raw_replies(kept_alive).matches(" 200 OK").count(), 2);
}

#[test]
fn few_connections_may_hold_a_large_unfinished_head() {
    let server = serve(TINY);
    let head = format!("GET /health HTTP/1.1\r\nX: {}", "x".repeat(8000));
    let sockets: Vec<_> = (0..300).map(|_| connect(&server.client, &head)).collect();
    wait_for("all but 256 to close", || {
        (sockets.iter().filter(|socket| is_closed(socket)).count() == 44).then_some(())
    })
    .unwrap();
    assert!(status_line(&mut connect(&server.client, &format!("{head}\r\n\r\n"))).ends_with("200"));
}

#[test]
fn a_tenant_leaves_a_quarter_of_the_connections_to_the_others() {
    let server = serve_slowly("max_connections = 16");
    let [greedy, other] = ["greedy", "other"].map(|name| add_tenant(&server, name, json!({})));
    let (statuses, _sockets): (Vec<_>, Vec<_>) = (0..20).map(|_| stalled_upload(&greedy, TEXT, 1, 9)).unzip();
    assert_eq!(statuses, [&["HTTP/1.1 100"; 12][..], &["HTTP/1.1 503"; 8]].concat());
    post(&other, &short());
}

#[test]
fn tokenizing_counts_in_the_limits_on_requests() {
    let server = serve(TINY);
    let client = add_tenant(&server, "a", json!({"requests_per_minute": 2, "tokens_per_minute": 1}));
    let reply = client.post("/tokenize", &json!({"prompt": "some text"})).unwrap();
    assert_eq!((reply.status, reply.headers["x-ratelimit-remaining-requests"].to_str().unwrap()), (200, "1"));
    assert_eq!(client.post("/detokenize", &json!({"tokens": [1, 2]})).unwrap().status, 200);
    for path in ["/tokenize", "/detokenize"] {
        assert_error(&client.post(path, &json!({"prompt": "a", "tokens": [1]})).unwrap(), 429, "rate_limit_exceeded");
    }

    let client = add_tenant(&server, "b", json!({"max_concurrent": 1}));
    let _running = stream(&client, &with(&endless(), json!({"logprobs": 20})));
    assert_error(&client.post("/tokenize", &json!({"prompt": "a"})).unwrap(), 429, "rate_limit_exceeded");
}

#[test]
fn a_tenants_unfinished_requests_are_bounded_in_bytes() {
    let server = serve(TINY);
    let [greedy, other] = ["greedy", "other"].map(|name| add_tenant(&server, name, json!({})));
    for (path, padding, length, fitting) in [("/tokenize", 1, 8 << 20, 2), (TEXT, 60_000, 1 << 20, 180)] {
        let uploads = Vec::from_iter((0..=fitting).map(|_| stalled_upload(&greedy, path, padding, length)));
        assert_eq!([&uploads[fitting - 1].0, &uploads[fitting].0], ["HTTP/1.1 100", "HTTP/1.1 503"]);
        assert_eq!(other.post(path, &json!({"prompt": "a", "max_tokens": 1})).unwrap().status, 200);
    }
}

#[test]
fn a_huge_text_of_few_tokens_is_not_encoded() {
    let server = serve(fixture("tiny-bert"));
    let spaces = " ".repeat(1_600_000);
    for (path, param) in [("/tokenize", "prompt"), (EMBEDDINGS, "input")] {
        let reply = server.client.post(path, &json!({param: spaces})).unwrap();
        assert_error(&reply, 400, "invalid_value");
        assert!(reply.text.contains("more than 1572864 bytes"), "{}", reply.text);
    }
}

#[test]
fn a_tenants_slow_work_leaves_an_encoder_to_the_others() {
    let server = serve(TINY);
    let [greedy, other] = ["greedy", "other"].map(|name| add_tenant(&server, name, json!({})));
    // Each pair of these is checked for an overlap.
    let patterns = Map::from_iter((0..1000).map(|index| (format!("^a{index}$"), json!({}))));
    let schema = json!({"name": "slow", "schema": {"type": "object", "patternProperties": patterns}});
    let slow = with(&chat("a"), json!({"response_format": {"type": "json_schema", "json_schema": schema}}));
    let waiting = Vec::from_iter((0..4).map(|_| send_unread(&greedy, &slow)));
    // Stopped, it cannot end before the other's request, however slow that is.
    process::signal(wait_for("a schema's check", || schema_checker(&server)).unwrap(), Signal::STOP).unwrap();
    post(&other, &with(&short(), json!({"user": "x".repeat(9000)})));
    for socket in waiting {
        socket.set_nonblocking(true).unwrap();
        assert!(socket.peek(&mut [0]).is_err(), "the other tenant has waited for a schema");
    }
}
