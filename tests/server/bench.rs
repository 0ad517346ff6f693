//! `standfast bench`, against our own server and against ones that misbehave.

use std::collections::HashSet;
use std::fs;
use std::process::Command;
use std::sync::Barrier;
use std::time::Instant;

use serde_json::{Value, json};
use standfast_loadtest::driver::{self, Endpoint};
use tempfile::NamedTempFile;

use crate::bench_mock::{Call, Mock, Response, event, piece};
use crate::support::*;

struct Outcome {
    is_success: bool,
    output: String,
    errors: String,
}

fn bench(arguments: &str) -> Outcome {
    // A proxy where nothing listens, which requests to loopback must not use.
    let mut command = Command::new(BINARY);
    command.env("http_proxy", "http://127.0.0.1:0").env_remove("no_proxy").env_remove("NO_PROXY");
    let output = command.arg("bench").args(arguments.split_whitespace()).output().unwrap();
    let [stdout, errors] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(!errors.contains("panicked"), "{errors}");
    Outcome { is_success: output.status.success(), output: stdout, errors }
}

#[track_caller]
fn report(arguments: &str) -> Value {
    let Outcome { is_success, output, errors } = bench(&format!("--json {arguments}"));
    let report: Value = serde_json::from_str(&output).expect(&errors);
    assert_eq!(is_success, report["completed"] != 0, "{errors}");
    report
}

fn counts(figures: &Value) -> [u64; 2] {
    ["completed", "failed"].map(|name| figures[name].as_u64().unwrap())
}

fn causes(figures: &Value) -> Vec<(&str, u64)> {
    let groups = figures["failures"].as_array().unwrap().iter();
    groups.map(|group| (group["cause"].as_str().unwrap(), group["count"].as_u64().unwrap())).collect()
}

fn file(text: &str) -> (NamedTempFile, String) {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, text).unwrap();
    let path = file.path().display().to_string();
    (file, path)
}

/// All at time 0.
fn mooncake(rows: &[(u32, u32, &[u32])]) -> (NamedTempFile, String) {
    let line = |(prompt, output, ids): &(u32, u32, &[u32])| {
        format!("{}\n", json!({"timestamp": 0, "input_length": prompt, "output_length": output, "hash_ids": ids}))
    };
    file(&rows.iter().map(line).collect::<String>())
}

fn sound() -> Mock {
    Mock::with_model(json!({"id": "first"}), Call::answer)
}

#[test]
fn tenants_take_turns_and_a_wrong_key_fails_alone() {
    let server = model(TINY).config("[[tenants]]\nname = 'a'\nkeys = ['secret-a']").unwrap().start().unwrap();
    let url = &server.client.url;
    let report =
        report(&format!("--url {url}/v1/ --tenant lost=secret-b --key secret-a --requests 7 --output-tokens 9"));
    assert_eq!((&report["model"], &report["max_model_len"]), (&json!(TINY), &json!(32_768)));
    let [lost, known] = [&report["tenants"][0], &report["tenants"][1]];
    assert_eq!([&report, lost, known].map(counts), [[3, 4], [0, 4], [3, 0]]);
    assert_eq!((&lost["name"], causes(lost)), (&json!("lost"), vec![("HTTP 401", 4)]));
    assert_eq!(known["output_tokens"], 3 * 9);
    // A word is five tokens here.
    assert!(known["prompt_tokens"].as_u64().unwrap().abs_diff(3 * 128) <= 3 * 2, "{known}");
    assert!(known["ttft_ms"]["p50"].as_f64() <= known["latency_ms"]["p50"].as_f64());
    assert!(!report.to_string().contains("secret"));
}

#[test]
fn a_trace_is_fitted_to_the_context() {
    let rows = "\u{FEFF}timestamp;contexttokens;generatedtokens\r\n16.11.2023 18:00:00;5000;10\r\n\r\n\
        16.11.2023 18:00:01;30;5000\r\n16.11.2023 18:00:02;9000;9000\r\n16.11.2023 18:00:03;25;0\r\n16.11.2023 19:00:00;1;1";
    let (_file, trace) = file(rows);
    for (context, api) in [("64", ""), ("600", ""), ("600", "--completions")] {
        let server = model(TINY).args(["--max-model-len", context]).start().unwrap();
        let report =
            report(&format!("--url {} --trace {trace} --requests 4 --time-scale 0.01 {api}", server.client.url));
        assert_eq!(counts(&report), [4, 0], "{report}");
        let note = format!("Lengths were fitted to a context of {context} tokens: 3 of 4 requests were shortened.");
        assert_eq!((&report["shortened"], &report["notes"]), (&json!(3), &json!([note])));
    }
}

#[test]
fn the_driver_hands_out_each_event() {
    let server = serve(TINY);
    let body = with(&chat("a"), json!({"max_tokens": 20, "temperature": 0, "ignore_eos": true}));
    let (endpoint, mut events) = (Endpoint::new(&server.client.url).unwrap(), Vec::new());
    let request = endpoint.stream(&body, Instant::now(), |event| events.push(event.data.to_owned()));
    let timeline = driver::runtime().unwrap().block_on(request).completed().unwrap();
    assert_eq!((timeline.output_tokens(), timeline.finish_reason.as_deref()), (20, Some("length")));
    assert_eq!(anonymous(events), anonymous(drain(stream(&server.client, &body))));
}

#[test]
fn a_closed_loop_keeps_its_connections_and_leaves_warm_up_out() {
    let mock = sound();
    let flags = "--requests 6 --concurrency 1 --warmup 3 --completions --omit ignore_eos --set top_p=0.5 --set user=me";
    let report = report(&format!("--url {} {flags}", mock.url));
    assert_eq!((counts(&report), &report["prompt_tokens"]), ([6, 0], &json!(6 * 128)));
    assert!(report["notes"][0].as_str().unwrap().contains("--max-model-len"));

    let load = mock.load();
    assert_eq!(load.iter().map(Call::words).collect::<HashSet<_>>().len(), 3 + 6);
    assert!(load.iter().map(|call| call.connection).collect::<HashSet<_>>().len() < load.len());
    let expected = json!({
        "model": "first", "prompt": "", "max_tokens": 32, "temperature": 0, "top_p": 0.5, "user": "me",
        "stream": true, "stream_options": {"include_usage": true},
    });
    assert_eq!((&*load[8].path, with(&load[8].body, json!({"prompt": ""}))), (TEXT, expected));
}

#[test]
fn poisson_arrivals_do_not_wait_for_answers() {
    let all_have_come = Barrier::new(200);
    let mock = Mock::with_model(json!({"id": "first"}), move |call| {
        if call.is_load() {
            all_have_come.wait();
        }
        call.answer()
    });
    assert_eq!(counts(&report(&format!("--url {} --rate 2000 --requests 200 --warmup 0", mock.url))), [200, 0]);
}

#[test]
fn latency_counts_from_the_scheduled_time() {
    // All are due at once but go one by one, so each has waited through the whole of those before it.
    let (mock, (_file, trace)) = (sound(), mooncake(&[(20, 2, &[][..]); 3]));
    let report = report(&format!("--url {} --trace {trace} --concurrency 1 --key k1 --key k2 --key k3", mock.url));
    let figure = |tenant: usize, name: &str| report["tenants"][tenant][name]["max"].as_f64().unwrap();
    assert!(figure(1, "ttft_ms") > figure(0, "latency_ms") && figure(2, "ttft_ms") > figure(1, "latency_ms"));
    assert!(figure(2, "send_delay_ms") >= figure(1, "latency_ms"));
}

#[test]
fn equal_hash_ids_give_equal_prefixes() {
    let (mock, (_file, trace)) = (sound(), mooncake(&[(1500, 8, &[0, 1, 2]), (1400, 8, &[0, 1, 3]), (500, 8, &[4])]));
    report(&format!("--url {} --trace {trace} --length-scale 0.5 --concurrency 1 --warmup 0", mock.url));
    let load = mock.load();
    let shared = |other: &Call| load[0].words().iter().zip(other.words()).take_while(|(a, b)| *a == b).count();
    assert_eq!(load.iter().map(shared).collect::<Vec<_>>(), [750 - 10, 512, 0]);
}

#[test]
fn two_servers_get_the_same_work() {
    let [large, small] =
        [900, 100].map(|tokens| Mock::with_model(json!({"id": "m", "max_model_len": tokens}), Call::answer));
    let flags = format!("--url {} --url {} --requests 3 --concurrency 1", large.url, small.url);
    let report = report(&flags);
    for (figures, mock) in [(&report, &large), (&report["comparison"], &small)] {
        assert_eq!(figures["url"], format!("http://{}/v1", mock.url));
        assert_eq!((counts(figures), &figures["shortened"]), ([3, 0], &json!(3)));
    }
    let bodies = |mock: &Mock| mock.load().into_iter().map(|call| call.body).collect::<Vec<_>>();
    assert_eq!(bodies(&large), bodies(&small));
    let tables = bench(&flags).output;
    assert!(tables.lines().any(|line| line.split_whitespace().eq(["completed", "3", "3", "1.00"])), "{tables}");
}

#[test]
fn a_server_that_is_down_or_mute_is_reported_without_playing_out_the_trace() {
    let (_file, trace) = file("timestamp_s,input_length,output_length\n0,5,5\n86400,5,5");
    let mute = Mock::start(|_| Response::Stalled(String::new()));
    // Nothing can listen on port 0.
    for (url, timeout, cause) in [("127.0.0.1:0", "5m", "cannot connect"), (&mute.url, "200ms", "timeout")] {
        let flags = format!("--url {url} --trace {trace} --timeout {timeout}");
        let report = report(&flags);
        assert_eq!((counts(&report), causes(&report)), ([0, 2], vec![(cause, 2)]));
        let Outcome { output, errors, .. } = bench(&flags);
        assert!(output.contains(cause) && errors.contains(cause) && errors.contains(url), "{output}{errors}");
    }
}

#[test]
fn a_server_that_lists_its_model_and_then_stalls_gets_no_load() {
    let mock = Mock::with_model(json!({"id": "first"}), |_| Response::Stalled(String::new()));
    let report = report(&format!("--url {} --requests 100000 --timeout 1s", mock.url));
    assert_eq!(causes(&report), [("timeout", 100_000)]);
}

#[test]
fn a_server_that_only_fails_has_its_words_reported_and_is_given_up() {
    let mock = Mock::start(|_| Response::Whole(500, json!({"error": {"message": "out of order"}}).to_string()));
    let rows: String = [0; 10].into_iter().chain(5..3600).map(|second| format!("{second},5,5\n")).collect();
    let (_file, trace) = file(&format!("timestamp_s,input_length,output_length\n{rows}"));
    let report = report(&format!("--url {} --trace {trace} --warmup 0", mock.url));
    let sent = mock.load().len() as u64;
    assert_eq!(causes(&report), [("not sent", 3605 - sent), ("HTTP 500", sent)]);
    assert_eq!((&report["failures"][1]["message"], &report["ttft_ms"]), (&json!("out of order"), &Value::Null));
}

#[test]
fn each_way_to_fail_is_told_apart() {
    let finish = || event(json!({"choices": [{"finish_reason": "stop"}]}));
    let mock = Mock::with_model(json!({"id": "first"}), move |call| match call.key.as_str() {
        "k-cut" => Response::Cut(piece()),
        "k-stall" if call.is_load() => Response::Stalled(piece()),
        "k-early" => Response::Whole(200, piece() + "data: [DONE]\n\n"),
        "k-error" => Response::Whole(200, piece() + &event(json!({"error": {"message": "lost"}}))),
        // These two are untidy, but complete.
        "k-linger" => Response::Stalled(piece() + &finish() + "data: [DONE]\n\n"),
        _ => Response::Whole(200, piece() + finish().trim_end()),
    });
    let keys = ["terse", "linger", "cut", "early", "error"].map(|name| format!("--tenant {name}=k-{name}"));
    // By itself, so that the others have no short timeout.
    let stalled = report(&format!("--url {} --requests 1 --warmup 0 --timeout 1s --key k-stall", mock.url));
    assert_eq!((counts(&stalled), causes(&stalled)), ([0, 1], vec![("timeout", 1)]));
    let report = report(&format!("--url {} --requests 5 --warmup 0 {}", mock.url, keys.join(" ")));
    let causes: Vec<_> = report["tenants"].as_array().unwrap().iter().map(|tenant| causes(tenant).pop()).collect();
    let failures = ["transport error", "unfinished stream", "error event"].map(|cause| Some((cause, 1)));
    assert_eq!(causes, [&[None, None][..], &failures].concat());
    assert_eq!((counts(&report), &report["output_tokens"]), ([2, 3], &json!(2)));
}

#[test]
fn strings_from_outside_stay_text_and_keys_stay_out() {
    const MARKUP: &str = "</svg><script>alert(1)</script>\u{1b}[2J{{7*7}}";
    let mock = Mock::with_model(json!({"id": MARKUP}), |call| match call.key.as_str() {
        "secret-a" => call.answer(),
        key => Response::Whole(403, format!("{MARKUP} {key}")),
    });
    let (_file, path) = file("");
    let Outcome { is_success, output, errors } =
        bench(&format!("--url {} --tenant {MARKUP}=secret-a --key secret-b --html {path}", mock.url));
    assert!(is_success && errors.is_empty(), "{errors}");
    let page = fs::read_to_string(path).unwrap();
    assert_eq!(output.matches(&MARKUP.replace('\u{1b}', "")).count(), 3, "{output}");
    assert!(!output.contains('\u{1b}') && !output.contains("secret") && !page.contains("secret"));
    assert!(page.contains("&lt;script&gt;") && page.contains("{{7*7}}") && page.contains("<polyline"));
    assert!(["<script", "src=", "href="].iter().all(|markup| !page.contains(markup)));
    assert_eq!(page.matches("<svg").count(), page.matches("</svg>").count());
}

#[test]
fn bad_input_is_named_before_anything_is_sent() {
    let (mock, (_file, trace)) = (sound(), file("TIMESTAMP,ContextTokens,GeneratedTokens\n\n2024-01-31 10:00,many,1"));
    for (flags, cause) in [
        (&*format!("--trace {trace}"), "line 3: `ContextTokens`: `many`"),
        (&format!("--trace {trace}.lost"), "cannot read"),
        (&format!("--html {trace}/page.html"), "cannot write"),
        ("--tenant secret==", "NAME=KEY"),
        ("--rate 0", "above 0"),
        ("--requests 0", "--requests"),
        ("--time-scale 2", "--trace"),
        ("--url ftp://localhost", "http or https"),
    ] {
        let Outcome { is_success, output, errors } = bench(&format!("--json --url {} {flags}", mock.url));
        assert!(!is_success && output.is_empty() && errors.contains(cause) && !errors.contains("secret"), "{errors}");
    }
    assert!(mock.load().is_empty());
}

#[test]
fn a_dry_run_needs_no_server() {
    let (_file, trace) = mooncake(&[(4000, 20, &[7])]);
    let plan = report(&format!("--dry-run --trace {trace} --length-scale 0.5 --max-model-len 100"));
    assert_eq!(plan["requests"], json!([{"at_s": 0.0, "prompt_tokens": 90, "output_tokens": 10, "hash_ids": [7]}]));
}
