//! A front and its workers on loopback.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use serde_json::{Value, json};
use standfast_control::{ASSIGNMENTS_PATH, OFFERS_PATH, Role};
use standfast_journal::Request;
use standfast_loadtest::process::{self, Signal};
use standfast_loadtest::{Events, Server, wait_for};

use crate::checkpoints::Folder;
use crate::cluster_support::*;
use crate::operator::{add_tenant, command, replace, restart_keeper, stop};
use crate::support::*;
use crate::tls_support::{Certificates, P256};

fn long() -> Value {
    json!({"prompt": "on", "max_tokens": 2000, "ignore_eos": true, "seed": 1, "repetition_penalty": 1.1})
}

/// The first events of a stream, the rest, and the pid of the executor that is frozen between them.
fn hold(front: &Server, worker: &Server, body: &Value) -> (Vec<String>, Events, u32) {
    let attempt = || {
        let mut events = stream(&front.client, body);
        let first = events.by_ref().take(5).map(Result::unwrap).collect();
        let executor = freeze(worker);
        if worker.metric(RUNNING).unwrap() > 0.0 {
            return Some((first, events, executor));
        }
        process::signal(executor, Signal::CONT).unwrap();
        drain(events);
        None
    };
    wait_for("a stream that is caught before its end", attempt).unwrap()
}

/// Without what names one request.
fn nameless(mut reply: Value) -> Value {
    match &mut reply {
        Value::Object(fields) => {
            fields.retain(|name, _| {
                !["id", "call_id", "created", "created_at", "completed_at", "cached_tokens"].contains(&&**name)
            });
            fields.values_mut().for_each(|value| *value = nameless(value.take()));
        }
        Value::Array(items) => items.iter_mut().for_each(|value| *value = nameless(value.take())),
        _ => {}
    }
    reply
}

#[test]
fn a_front_without_weights_answers_as_its_worker_does() {
    let token = Token::new(SECRET);
    let folders = || {
        let folders = [Folder::tiny_llama(), Folder::copy_of("tiny-bert")];
        let template = "{{ tools | tojson if tools }}{% for m in messages %}{{ m.content }}\
            {% for c in m.tool_calls %}<tool_call>{{ c.function | tojson }}{% endfor %}{% endfor %}";
        folders[0].write("chat_template.jinja", template);
        folders[0].edit("config.json", json!({"max_position_embeddings": 4096}));
        folders
    };
    let config = |[text, encoder]: &[Folder; 2]| {
        format!(
            "models = [{{name = 'text', source = {:?}}}, {{name = 'encoder', source = {:?}}}]",
            text.as_ref(),
            encoder.as_ref()
        )
    };
    let (whole, bare) = (folders(), folders());
    for file in bare.iter().flat_map(|folder| std::fs::read_dir(folder).unwrap()).map(|entry| entry.unwrap().path()) {
        if file.to_string_lossy().contains(".safetensors") {
            std::fs::remove_file(file).unwrap();
        }
    }
    let worker = token.given_to(launch()).config(config(&whole)).unwrap().start().unwrap();
    let front = token.given_to(launch()).args(["--node", &worker.client.url]);
    let front = front.config(format!("{PATIENT_FRONT}\n{}", config(&bare))).unwrap().start().unwrap();

    let schema = json!({"type": "object", "properties": {"days": {"enum": [1, 2]}}, "required": ["days"], "additionalProperties": false});
    let tools = json!([{"type": "function", "function": {"name": "f", "parameters": schema}}]);
    let base = json!({"model": "text", "seed": 1, "max_tokens": 200});
    let bodies = [
        with(&chat("a"), json!({"tools": tools, "tool_choice": "required", "parallel_tool_calls": false})),
        with(
            &chat("a"),
            json!({"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}}),
        ),
        with(&chat("a"), json!({"n": 3, "logprobs": true, "top_logprobs": 3, "stop": "e"})),
        json!({"prompt": "story".repeat(300), "echo": true, "logprobs": 20}),
        json!({"instructions": "a", "input": "b"}),
    ];
    for body in bodies.map(|body| with(&base, body)) {
        assert!(nameless(post(&front.client, &body)) == nameless(post(&worker.client, &body)), "{body}");
    }
    let inputs = json!({"model": "encoder", "input": Vec::from_iter((0..1500).map(|number| format!("text {number}")))});
    assert!(post(&front.client, &inputs) == post(&worker.client, &inputs));

    // The further choices have waited for the first, and found its prompt in the cache.
    let rows = || worker.metric(r#"standfast_step_tokens_total{model="text"}"#).unwrap();
    let (before, choices) = (rows(), json!({"prompt": vec![7; 1000], "n": 4, "max_tokens": 1}));
    post(&front.client, &with(&base, choices));
    assert!((1000.0..1100.0).contains(&(rows() - before)));
    assert!(front.status().unwrap().models.iter().all(|model| (model.weight_bytes, model.kv_bytes) == (0, 0)));
    assert!(command(&front, &["status"]).contains(worker.client.url.trim_start_matches("http://")));
}

#[test]
fn a_stream_outlives_any_process_of_its_front_or_its_worker_and_a_hang_up_frees_the_worker() {
    let token = Token::new(SECRET);
    let worker = token.worker(TINY).start().unwrap();
    let mut front = token.front(TINY, &[&worker]).start().unwrap();
    let strings = json!({"type": "array", "items": {"type": "string", "minLength": 50, "maxLength": 50}, "minItems": 30, "maxItems": 30});
    let format = json!({"type": "json_schema", "json_schema": {"name": "a", "schema": strings}});
    let body = with(&chat("a"), json!({"seed": 1, "presence_penalty": 1, "response_format": format}));
    let expected = anonymous(drain(stream(&worker.client, &body)));

    let (first, rest, executor) = hold(&front, &worker, &body);
    replace(&worker, Role::Gateway);
    replace(&front, Role::Gateway);
    restart_keeper(&mut front);
    worker.kill(&[executor]).unwrap();
    assert!(anonymous([first, drain(rest)].concat()) == expected);
    assert_eq!(front.metric(REISSUES).unwrap(), 0.0);

    let (first, rest, executor) = hold(&front, &worker, &body);
    replace(&front, Role::Executor);
    process::signal(executor, Signal::CONT).unwrap();
    assert!(anonymous([first, drain(rest)].concat()) == expected);

    let mut events = stream(&front.client, &endless());
    events.next().unwrap().unwrap();
    let tokens = worker.metric("standfast_completion_tokens_total").unwrap();
    drop(events);
    wait_for_metric(&worker, RUNNING, 0.0);
    assert!(worker.metric("standfast_completion_tokens_total").unwrap() - tokens < 30_000.0);
}

#[test]
fn a_stream_leaves_a_worker_that_hangs_without_a_keeper_or_whose_drain_is_over() {
    let token = Token::new(SECRET);
    let launch = || model(TINY).args(["--cpu-kernels", "portable", "--threads", "1"]);
    let config = format!("[limits]\n{PATIENT}\ndrain_timeout = '1ms'");
    let mut workers = [(); 3].map(|()| token.given_to(launch()).config(&config).unwrap().start().unwrap());
    let front = token.impatient_front(TINY, &workers.each_ref()).start().unwrap();
    let expected = anonymous(drain(stream(&workers[0].client, &long())));
    nodes(&front, 3, 0);

    let mut events = stream(&front.client, &long());
    let mut all: Vec<_> = events.by_ref().take(5).map(Result::unwrap).collect();
    let find = |workers: &[Server], other| {
        let is_busy = |&index: &usize| index != other && workers[index].metric(RUNNING).unwrap() > 0.0;
        wait_for("a busy worker", || (0..3).find(is_busy)).unwrap()
    };
    let first = find(&workers, 3);
    freeze(&workers[first]);
    for pid in [workers[first].command_pid(), workers[first].keeper_pid()] {
        process::signal(pid, Signal::STOP).unwrap();
    }
    let second = find(&workers, first);
    freeze(&workers[second]);
    stop(&mut workers[second]);
    all.extend(drain(events));
    assert!(anonymous(all) == expected && front.metric(REISSUES).unwrap() >= 2.0);
}

#[test]
fn half_a_stream_fails_rather_than_go_on_with_other_numerics() {
    let token = Token::new(SECRET);
    let (mut worker, mut other) =
        (token.worker(TINY).start().unwrap(), token.worker(TINY).args(["--quantize", "q8_0"]).start().unwrap());
    let front = token.front_with(TINY, &[&worker, &other], "limits.reissue_timeout = '500ms'").start().unwrap();
    let numerics = nodes(&front, 2, 0).into_iter().map(|node| node.numerics).collect::<Vec<_>>();
    assert_ne!(numerics[0], numerics[1]);

    let mut events = stream(&front.client, &endless());
    events.nth(5).unwrap().unwrap();
    if other.metric(RUNNING).unwrap() > 0.0 {
        std::mem::swap(&mut worker, &mut other);
    }
    kill_whole(&worker);
    // The successor knows the stream's numerics from the journal.
    replace(&front, Role::Executor);
    assert_ends_in_error(&drain(events), "generation_failed");
    wait_for_log(&front, "no node with its numerics");
    nodes(&front, 1, 1);
    assert_eq!(other.metric("standfast_steps_total").unwrap(), 0.0);
    assert_eq!(
        ask(&front.client, &with(&short(), json!({"seed": 1}))),
        ask(&other.client, &with(&short(), json!({"seed": 1})))
    );

    // The worker checks too, since it may have been started anew.
    let assignment = json!({"model": TINY, "numerics": "other", "request": Request::default(), "tokens": [1]});
    assert_error(&NodeLink::to(&other).post(ASSIGNMENTS_PATH, &assignment), 409, "refused");
}

#[test]
fn a_front_says_why_each_node_is_of_no_use_and_answers_503() {
    let (token, folder) = (Token::new(SECRET), Folder::tiny_llama());
    let named = |source: &str| format!("models = [{{name = '{TINY}', source = {source:?}}}]");
    let cases = [
        (Token::new("another-node-token").worker(TINY).start().unwrap(), "another node token"),
        (serve(TINY), "no --node-token-file"),
        (token.worker(&folder).start().unwrap(), "a model of this name"),
        (token.worker(TINY).args(["--max-model-len", "64"]).start().unwrap(), "--max-model-len 64"),
        (
            token.given_to(launch()).config(named(folder.as_ref().to_str().unwrap())).unwrap().start().unwrap(),
            "tokenizer",
        ),
    ];
    let front = token.front(TINY, &cases.each_ref().map(|(worker, _)| worker)).start().unwrap();
    let found = nodes(&front, 0, cases.len());
    for (worker, cause) in &cases {
        let node = found.iter().find(|node| worker.client.url.ends_with(&node.address)).unwrap();
        assert!(node.error.as_ref().unwrap().contains(cause), "{node:?}");
    }
    for reply in [front.client.post(TEXT, &short()), front.client.get("/ready")] {
        assert_error(&reply.unwrap(), 503, "model_unavailable");
    }
    // A front is no worker.
    assert_error(&front.client.with_key(SECRET).get(OFFERS_PATH).unwrap(), 404, "unknown_url");
    assert!(!front.log().unwrap().contains(SECRET));
}

#[test]
fn a_worker_takes_only_sound_assignments_with_its_token() {
    let token = Token::new(SECRET);
    let worker = token.worker(TINY).start().unwrap();
    let front = NodeLink::to(&worker);
    let numerics = front.get(OFFERS_PATH).json[0]["numerics"].take();
    let good = json!({"model": TINY, "numerics": numerics, "request": Request::default(), "tokens": [1]});
    assert_error(&worker.client.with_key(SECRET).post(ASSIGNMENTS_PATH, &good).unwrap(), 403, "forbidden");
    let send = |changes| front.post(ASSIGNMENTS_PATH, &with(&good, changes));
    assert_error(&send(json!({"request": {}})), 400, "invalid_json");
    assert_error(&send(json!({"model": "other"})), 404, "model_not_found");
    assert_error(&send(json!({"tokens": vec![1; 40_000]})), 400, "invalid_value");
    assert_error(
        &send(json!({"request": Request { cache_salt: "a".repeat(3 << 20), ..Request::default() }})),
        400,
        "invalid_value",
    );
    let unsound = [
        json!({"tokens": []}),
        json!({"tokens": [258]}),
        json!({"request": Request { replied_tokens: 1, ..Request::default() }}),
        json!({"request": Request { max_tokens: usize::MAX, logprobs: Some(usize::MAX), ..Request::default() }}),
    ];
    assert!(unsound.into_iter().all(|changes| send(changes).text.ends_with("\"end\":\"Failed\"}\n")));
    assert!(send(json!({})).text.ends_with("\"end\":\"Length\"}\n"));
    assert_eq!(worker.status().unwrap().recoveries_total, 0);

    refuses_to_start(model(TINY).args(["--node", "127.0.0.1:1"]), &["--node-token-file"]);
    refuses_to_start(token.given_to(model(TINY)).args(["--node", "127.0.0.1"]), &["HOST:PORT"]);
    refuses_to_start(Token::new("short").given_to(model(TINY)), &["node token"]);
}

#[test]
fn the_link_needs_no_trust_in_a_workers_own_certificate() {
    let (token, certificates) = (Token::new(SECRET), Certificates::new(P256));
    let launch = || certificates.launch("--tls-cert chain.pem --tls-key own.key");
    let (worker, no_worker) = (token.given_to(launch()).start().unwrap(), launch().start().unwrap());
    let front = token.front(TINY, &[&worker, &no_worker]).start().unwrap();
    let error = nodes(&front, 1, 1).into_iter().find_map(|node| node.error).unwrap();
    assert!(error.contains("no --node-token-file"), "{error}");
    assert_eq!(ask(&front.client, &with(&short(), json!({"seed": 1}))).completion_tokens, 3);

    // Its other clients still get that certificate, which does not open the link's routes.
    let mut curl = std::process::Command::new("curl");
    curl.args(["-sS", "--noproxy", "*", "--cacert"]).arg(certificates.path("root.pem"));
    let output =
        curl.args(["/health", OFFERS_PATH].map(|path| format!("{}{path}", worker.client.url))).output().unwrap();
    let said = String::from_utf8(output.stdout).unwrap();
    assert!(said.starts_with(r#"{"status":"ok"}"#) && said.contains("forbidden"), "{said}");
}

/// Passes connections on to `worker`. Gives its own address, and all that has gone either way.
fn recording_proxy(worker: &Server) -> (String, Arc<Mutex<Vec<u8>>>) {
    let (listener, record) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(Mutex::new(Vec::new())));
    let (address, target) = (listener.local_addr().unwrap(), worker.client.url.replace("http://", ""));
    let shared = Arc::clone(&record);
    let copy = move |mut from: TcpStream, mut to: TcpStream| {
        let record = Arc::clone(&shared);
        thread::spawn(move || {
            let mut bytes = [0; 16 << 10];
            while let Ok(count @ 1..) = from.read(&mut bytes) {
                record.lock().unwrap().extend(&bytes[..count]);
                let _ = to.write_all(&bytes[..count]);
            }
            to.shutdown(Shutdown::Both)
        });
    };
    thread::spawn(move || {
        for near in listener.incoming().flatten() {
            let Ok(far) = TcpStream::connect(&target) else { return };
            copy(near.try_clone().unwrap(), far.try_clone().unwrap());
            copy(far, near);
        }
    });
    (address.to_string(), record)
}

#[test]
fn neither_the_token_nor_a_request_crosses_the_link_in_the_clear() {
    let token = Token::new(SECRET);
    let worker = token.worker(TINY).start().unwrap();
    let (address, record) = recording_proxy(&worker);
    let front = token.front(TINY, &[]).args(["--node", &address]).start().unwrap();
    let client = add_tenant(&front, "a-private-name", json!({}));
    assert_eq!(post(&client, &short())["usage"]["completion_tokens"], 3);
    let seen = String::from_utf8_lossy(&record.lock().unwrap()).into_owned();
    assert!(seen.len() > 1000 && [SECRET, "a-private-name", "tokens", "HTTP"].iter().all(|text| !seen.contains(text)));
}
