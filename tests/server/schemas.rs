//! `response_format`, on a model whose weights are random: whatever is right in its replies is the grammar's doing.

use serde_json::{Map, Value, json};
use standfast_control::Role;
use standfast_loadtest::process::{self, Signal};
use standfast_loadtest::wait_for;

use crate::operator::{operator, replace};
use crate::support::*;

fn asking(schema: Value) -> Value {
    with(
        &chat("a"),
        json!({"seed": 1, "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}}),
    )
}

#[test]
fn answers_match_their_schema_with_and_without_speculation() {
    let servers = [serve(TINY), model(TINY).args(["--no-speculation"]).start().unwrap()];
    let entry = json!({"type": "object", "properties": {"a long key, é": {"$ref": "#/$defs/digit"}}, "required": ["a long key, é"], "additionalProperties": false});
    let body = asking(
        json!({"type": "array", "items": entry, "minItems": 9, "maxItems": 9, "$defs": {"digit": {"type": "integer", "minimum": 0, "maximum": 9}}}),
    );
    for seed in 0..5 {
        let body =
            with(&body, json!({"seed": seed, "ignore_eos": true, "logit_bias": {"32": -100, "10": -100, "9": -100}}));
        let [answer, plain] = servers.each_ref().map(|server| ask(&server.client, &body));
        assert!(answer == plain && answer.finish == "stop");
        let entries: [Map<_, _>; 9] = serde_json::from_str(&answer.text).unwrap();
        assert!(entries.iter().all(|entry| entry.len() == 1 && entry["a long key, é"].as_u64().unwrap() < 10));
    }
    assert!(servers[0].metric("standfast_accepted_tokens_total").unwrap() > 100.0);

    let object = with(
        &chat("a"),
        json!({"seed": 1, "response_format": {"type": "json_object"}, "logit_bias": {"125": 5, "34": 3}}),
    );
    serde_json::from_str::<Map<_, _>>(&ask(&servers[0].client, &object).text).unwrap();
    assert_eq!(ask(&servers[0].client, &with(&body, json!({"max_tokens": 5}))).finish, "length");
}

#[test]
fn vllms_constraints_hold_under_their_new_and_old_names() {
    let server = serve(TINY);
    let schema = json!({"enum": [[1], [2]]});
    let cases: [(_, _, &[_]); 7] = [
        ("json", schema.clone(), &["[1]", "[2]"]),
        ("json", schema.to_string().into(), &["[1]", "[2]"]),
        ("regex", json!(r"a/[12]\n"), &["a/1\n", "a/2\n"]),
        ("choice", json!(["yes \"é\"", "no\nstart: x"]), &["yes \"é\"", "no\nstart: x"]),
        ("grammar", json!("start: \"a\" END\nEND: \"b\" | \"bc\""), &["ab", "abc"]),
        ("grammar", json!("root ::= \"a\" [1-2]"), &["a1", "a2"]),
        ("grammar", json!("root ::= \"(\" (root | \"x\") \")\""), &["(x)"]),
    ];
    // Against blanks, and against a second bracket.
    let biases = json!({"seed": 1, "logit_bias": {"32": -100, "10": -100, "9": -100, "40": -100}});
    for (name, value, texts) in cases {
        for body in [
            with(&chat("a"), json!({"structured_outputs": {name: value}})),
            json!({"prompt": "a", format!("guided_{name}"): value}),
        ] {
            let answer = ask(&server.client, &with(&body, biases.clone()));
            assert!(texts.contains(&&*answer.text) && answer.finish == "stop", "{body}: {answer:?}");
        }
    }
    let body = json!({"instructions": "a", "input": "b", "structured_outputs": {"choice": ["only"]}});
    assert_eq!(post(&server.client, &body)["output"][0]["content"][0]["text"], "only");
    for (changes, param) in [
        (json!({"guided_regex": "("}), "guided_regex"),
        (json!({"guided_choice": []}), "guided_choice"),
        (json!({"guided_json": "{"}), "guided_json"),
        (json!({"guided_regex": "a", "response_format": {"type": "json_object"}}), "guided_regex"),
        (json!({"structured_outputs": {"grammar": "start: %json {}"}}), "structured_outputs.grammar"),
        (json!({"structured_outputs": {"structural_tag": "{}"}}), "structured_outputs.structural_tag"),
    ] {
        assert_refused(&server.client, &with(&chat("a"), changes), param);
    }
}

#[test]
fn an_answer_goes_on_inside_its_schema_after_any_kill() {
    let server = serve_slowly("");
    let body = asking(
        json!({"type": "array", "items": {"type": "string", "minLength": 50, "maxLength": 50}, "minItems": 30, "maxItems": 30}),
    );
    let expected = drain(stream(&server.client, &body));
    assert!(
        serde_json::from_str::<[String; 30]>(&Answer::of(&expected).text)
            .unwrap()
            .iter()
            .all(|text| text.chars().count() == 50)
    );
    let mut events = stream(&server.client, &body);
    let mut seen: Vec<_> = events.by_ref().take(20).map(Result::unwrap).collect();
    [Role::Executor, Role::Gateway, Role::Executor].into_iter().for_each(|role| replace(&server, role));
    seen.extend(drain(events));
    assert!(anonymous(seen) == anonymous(expected));
}

#[test]
fn a_chain_of_references_as_long_as_fits_crashes_nothing() {
    let server = serve(TINY);
    let link = |index: u32| (index.to_string(), json!({"$ref": format!("#/$defs/{}", index + 1)}));
    let links = Map::from_iter((0..16_000).map(link).chain([("16000".into(), json!({"type": "null"}))]));
    assert_eq!(ask(&server.client, &asking(json!({"$ref": "#/$defs/0", "$defs": links}))).text, "null");
    assert!(server.status().unwrap().recoveries.is_empty());
}

#[test]
fn a_dead_end_that_shows_late_is_named_and_paid_for() {
    let server = serve(TINY);
    let items = json!([{"type": "string", "minLength": 300, "maxLength": 300}, {"$ref": "#/$defs/x"}]);
    let body =
        asking(json!({"type": "array", "prefixItems": items, "minItems": 2, "$defs": {"x": {"$ref": "#/$defs/x"}}}));
    assert!(assert_refused(&server.client, &body, "response_format").contains("dead end"));
    assert_ends_in_error(&drain(stream(&server.client, &body)), "invalid_value");
    assert!(
        operator(&server).get("/admin/usage").unwrap().json["tenants"]["default"]["completion_tokens"]
            .as_u64()
            .unwrap()
            > 600
    );
}

#[test]
fn a_schema_that_cannot_be_enforced_is_refused_with_the_cause() {
    let server = serve(TINY);
    let levels = (0..40).map(|level| {
        let next = json!({"$ref": format!("#/$defs/{}", level + 1)});
        (level.to_string(), json!({"allOf": [{"anyOf": [next, {"type": "object", "properties": {"a": next}}]}, {"anyOf": [next, {"type": "object", "properties": {"b": next}}]}]}))
    });
    let doubling =
        json!({"$ref": "#/$defs/0", "$defs": Map::from_iter(levels.chain([("40".into(), json!({"type": "object"}))]))});
    for (schema, cause) in [
        (json!({"type": "strnig"}), "strnig"),
        (json!({"type": "array", "contains": {}}), "contains"),
        (json!({"type": "string", "pattern": "("}), "regex"),
        (json!({"type": "string", "format": "colour"}), "colour"),
        (json!({"type": "integer", "minimum": 2, "maximum": 1}), "minimum"),
        (json!({"$ref": "#/$defs/missing"}), "missing"),
        (json!({"$ref": "file:///absent.json"}), "absent.json"),
        (json!({"$ref": "#"}), "no text can match"),
        (json!({"type": "string", "description": "x".repeat(600_000)}), "larger than 512"),
        (doubling, "too large"),
        (
            json!({"type": "object", "properties": Map::from_iter((0..900).map(|key| (key.to_string(), json!({}))))}),
            "items",
        ),
    ] {
        let message = assert_refused(&server.client, &asking(schema), "response_format");
        assert!(message.contains(cause) && !message.contains("%json"), "{message}");
    }
    let set = json!({"name": "a", "strict": true, "schema": {"type": "array", "uniqueItems": true}});
    let strict = with(&chat("a"), json!({"response_format": {"type": "json_schema", "json_schema": set}}));
    assert!(assert_refused(&server.client, &strict, "response_format").contains("uniqueItems"));
    let deep = (0..200).fold(json!({}), |items, _| json!({"items": items}));
    for schema in [deep, json!([]), Value::Null] {
        assert_refused(&server.client, &asking(schema), "response_format.json_schema.schema");
    }
    assert_refused(
        &server.client,
        &with(&chat("a"), json!({"response_format": {"type": "xml"}})),
        "response_format.type",
    );
    assert_eq!(server.metric("standfast_steps_total").unwrap(), 0.0);
    assert!(server.status().unwrap().recoveries.is_empty());
}

#[test]
fn a_schema_that_takes_too_long_to_compile_is_refused_and_leaves_nothing_running() {
    let server = serve(TINY);
    // Each pair of them is checked for an overlap.
    let patterns = Map::from_iter((0..1000).map(|index| (format!("^a{index}$"), json!({}))));
    let body = asking(json!({"type": "object", "patternProperties": patterns}));
    let checker = || schema_checker(&server);
    let ask_known = || assert_eq!(ask(&server.client, &asking(json!({"const": 7}))).text.trim(), "7");
    ask_known();
    std::thread::scope(|scope| {
        let refusal = scope.spawn(|| assert_refused(&server.client, &body, "response_format"));
        let pid = wait_for("a checker", checker).unwrap();
        process::signal(pid, Signal::STOP).unwrap();
        // A schema that has passed does not wait for it, and its death decides nothing.
        ask_known();
        assert_eq!(checker(), Some(pid));
        process::signal(pid, Signal::KILL).unwrap();
        assert!(refusal.join().unwrap().contains("1 s of processor time"));
    });
    assert_eq!(checker(), None);
    assert_eq!(ask(&server.client, &asking(json!({"const": 8}))).text.trim(), "8");
    assert!(server.status().unwrap().recoveries.is_empty());
}
