//! vLLM's further fields, and compressed bodies. In the tiny model a token is a byte, and 256 and 257 are special.

use std::io::Read;

use flate2::Compression;
use flate2::bufread::{GzEncoder, ZlibEncoder};
use ruzstd::encoding::{CompressionLevel, compress_to_vec};
use serde_json::{Value, json};
use standfast_control::Role;

use crate::cluster_support::{SECRET, Token, freeze, kill_whole, nodes};
use crate::operator::replace;
use crate::support::*;

#[test]
fn a_reply_keeps_to_its_allowed_tokens_its_least_length_and_its_stops() {
    let server = serve(TINY);
    let answer = |fields: Value| {
        let Answer { text, completion_tokens, .. } =
            ask(&server.client, &with(&json!({"prompt": "abab", "max_tokens": 60, "seed": 1}), fields));
        (text, completion_tokens)
    };
    let (text, _) = answer(json!({"allowed_token_ids": [97, 98]}));
    assert!(text.len() == 60 && text.contains('a') && text.contains('b') && text.replace(['a', 'b'], "").is_empty());

    // Such a reply is nearly all draft tokens.
    let wants_to_stop = json!({"logit_bias": {"97": 50, "98": 100}, "stop_token_ids": [98], "min_tokens": 37});
    assert_eq!(answer(wants_to_stop.clone()), ("a".repeat(37), 38));
    assert!(server.metric("standfast_accepted_tokens_total").unwrap() > 0.0);
    assert_eq!(answer(with(&wants_to_stop, json!({"include_stop_str_in_output": true}))).0, "a".repeat(37) + "b");

    let stops = json!({"allowed_token_ids": [97], "stop": "aaa"});
    assert_eq!(answer(with(&stops, json!({"min_tokens": 5}))), ("aaa".into(), 6));
    assert_eq!(answer(with(&stops, json!({"include_stop_str_in_output": true}))), ("aaa".into(), 3));

    let special = json!({"allowed_token_ids": [257], "ignore_eos": true, "max_tokens": 2});
    let name = server.client.post("/detokenize", &json!({"tokens": [257]})).unwrap().json["prompt"].take();
    assert_eq!(answer(special.clone()).0, "");
    assert_eq!(answer(with(&special, json!({"skip_special_tokens": false}))).0, name.as_str().unwrap().repeat(2));

    let schema = json!({"type": "json_schema", "json_schema": {"name": "n", "schema": {"enum": [1, 1234]}}});
    let number = json!({"response_format": schema, "logit_bias": {"256": 100, "257": 100}});
    assert_eq!(answer(number.clone()).0, "1");
    assert_eq!(answer(with(&number, json!({"min_tokens": 30}))).0, "1234");
    assert_refused(&server.client, &with(&short(), json!({"min_tokens": 4})), "min_tokens");
}

#[test]
fn the_least_length_counts_through_kills_and_on_another_worker() {
    let token = Token::new(SECRET);
    let workers = [0, 1].map(|_| token.worker(TINY).args(["--no-speculation"]).start().unwrap());
    let front = token.front(TINY, &[&workers[0], &workers[1]]).start().unwrap();
    nodes(&front, 2, 0);
    let limits = json!({"allowed_token_ids": [97, 98], "min_tokens": 600, "stop_token_ids": [98]});
    let mut events = stream(&front.client, &with(&limits, json!({"prompt": "a", "logit_bias": {"98": 100}})));
    let mut seen: Vec<_> = events.by_ref().take(20).map(Result::unwrap).collect();
    let busy = workers.iter().find(|worker| worker.metric("standfast_steps_total").unwrap() > 0.0).unwrap();
    freeze(busy);
    replace(&front, Role::Gateway);
    kill_whole(busy);
    seen.extend(drain(events));
    let answer = Answer::of(&seen);
    assert_eq!((answer.text, &*answer.finish, answer.completion_tokens), ("a".repeat(600), "stop", 601));
}

#[test]
fn prompt_logprobs_are_those_of_an_echo_with_their_ranks() {
    let server = serve(TINY);
    let body = json!({"prompt": ["x".repeat(400), "hi"], "max_tokens": 1, "temperature": 0, "logprobs": 1});
    let echoed = post(&server.client, &with(&body, json!({"echo": true})));
    let scored = post(&server.client, &with(&body, json!({"prompt_logprobs": 2})));
    assert_eq!(scored["choices"][0]["logprobs"], post(&server.client, &body)["choices"][0]["logprobs"]);
    for (choice, length, token) in [(0, 400, "120"), (1, 2, "105")] {
        let entries = scored["choices"][choice]["prompt_logprobs"].as_array().unwrap();
        assert!(entries.len() == length && entries[0].is_null());
        for (position, entry) in entries.iter().enumerate().skip(1) {
            assert_eq!(entry[token]["logprob"], echoed["choices"][choice]["logprobs"]["token_logprobs"][position]);
            let ranked = |rank: u8| entry.as_object().unwrap().values().find(|each| each["rank"] == rank).unwrap();
            assert!(ranked(1)["logprob"].as_f64() >= ranked(2)["logprob"].as_f64());
        }
    }
    let asked = with(&chat("hi"), json!({"max_tokens": 1, "n": 2, "prompt_logprobs": 0}));
    let reply = post(&server.client, &asked);
    assert_eq!(reply["prompt_logprobs"].as_array().unwrap().len(), reply["usage"]["prompt_tokens"]);
    assert!(reply["prompt_logprobs"][1].as_object().unwrap().len() == 1 && reply["choices"][1]["logprobs"].is_null());
    assert_refused(&server.client, &with(&asked, json!({"prompt_logprobs": 1, "stream": true})), "prompt_logprobs");
}

#[test]
fn a_compressed_body_is_read_like_a_plain_one_and_has_the_same_limit() {
    let server = model(TINY).config("limits.max_body_size = '8KiB'").unwrap().start().unwrap();
    let send = |encoding, body: &[u8]| server.client.post_with(TEXT, ("content-encoding", encoding), body).unwrap();
    let compress = |encoding, text: &[u8]| {
        let mut bytes = Vec::new();
        match encoding {
            "gzip" => GzEncoder::new(text, Compression::fast()).read_to_end(&mut bytes).map(|_| bytes).unwrap(),
            "deflate" => ZlibEncoder::new(text, Compression::fast()).read_to_end(&mut bytes).map(|_| bytes).unwrap(),
            _ => compress_to_vec(text, CompressionLevel::Fastest),
        }
    };
    let body = with(&short(), json!({"seed": 1}));
    let expected = post(&server.client, &body);
    for encoding in ["gzip", "deflate", "zstd"] {
        let sent = compress(encoding, body.to_string().as_bytes());
        assert_eq!(send(encoding, &sent).json["choices"], expected["choices"]);
        assert_error(&send(encoding, &sent[..sent.len() / 2]), 400, "invalid_json");
        assert_error(&send(encoding, &compress(encoding, &[b' '; 100_000])), 413, "request_too_large");
    }
    assert_error(&send("br", b"{}"), 415, "unsupported_media_type");
}
