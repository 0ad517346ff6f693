use CallFormat::{Bare, Gemma, Granite, Harmony, Listed, Named, Phi, Tagged, Xml};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::json;

use super::*;

/// Those whose calls are JSON, and may follow each other.
const FORMATS: [CallFormat; 6] = [Tagged, Bare, Listed, Named, Granite, Phi];
#[rustfmt::skip]
const PIECES: &[&str] = &[
    "HEAD", "HEAD", "HEAD", "HEAD", "}", "}", "}}", "{", "[", "]", ",", ";", " ", "\u{a0}", "'a'", r#""a": 1"#, r#""b":"#, "<", "<think>", "</think>",
    "\"", r#"h[ARGS]{"a": ""#, "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "<|python_tag|>", r#"{"name": "g", "arguments": {"#, r#"{"name": "g", "arguments": "{'"}"#,
    "<|tool_call|>", "<|/tool_call|>", "<|end|>", "<|channel|>analysis<|message|>", " to=h<|message|>",
];
#[rustfmt::skip]
const CONVERTED_PIECES: &[&str] = &[
    "<tool_call>\n<function=f>", "<function=h>", "<parameter=s>", "<parameter=n>\n", "<parameter=", "\n</parameter>", "</parameter>", "\n</function>", "</tool_call>", ">",
    "<|tool_call>call:f{", "<|tool_call>", "<tool_call|>", "<|\"|>", "<|\"|>", "<|channel>thought", "<channel|>", "a:", "a:", "{", "}", "[", "]", ",", ":", "\"", "\\", "1", "é", " ", "\n", "<",
];

fn syntax(format: CallFormat, reasoning: Reasoning) -> OutputSyntax {
    let properties = json!({"s": {"type": "string"}, "n": {"type": "number"}, "is": {"type": "boolean"}, "o": {"type": "object"}, "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]}});
    let types = ParameterTypes::of_each([json!({"properties": properties}).as_object().unwrap().clone()].into_iter());
    let (names, is_parallel) = (vec!["f".into(), "g".into()], format != Harmony);
    let calls = ToolCallOptions { format, names, types, is_parallel, is_only_at_start: false, is_required: false };
    OutputSyntax {
        reasoning,
        reasoning_format: ReasoningFormat::of(format),
        calls: Some(calls),
        ..OutputSyntax::default()
    }
}

/// Parses a text, and asserts that the result is the same wherever it is split, also for a parser that takes over
/// there.
#[track_caller]
fn parse(syntax: &OutputSyntax, text: &str) -> Vec<Delta> {
    let split_at = |position| {
        let (first, second) = text.split_at(position);
        let new = || OutputParser::new(Arc::new(syntax.clone()));
        let mut parser = new();
        let mut deltas = parser.push(first);
        if parser.is_clear() {
            parser = new();
            parser.skip();
        }
        parser.push(second).into_iter().chain(parser.flush()).for_each(|delta| delta.add_to(&mut deltas));
        deltas
    };
    let whole = split_at(0);
    text.char_indices().for_each(|(position, _)| assert_eq!(split_at(position), whole, "{text:?} at {position}"));
    whole
}

fn call(name: &str, arguments: &str) -> Vec<Delta> {
    vec![Delta::Call(name.into()), Delta::Arguments(arguments.into())]
}

fn content(text: &str) -> Vec<Delta> {
    vec![Delta::Content(text.into())]
}

fn write(format: CallFormat, calls: &[(&str, String)]) -> String {
    let each = |write: fn(&str, &str) -> String| {
        calls.iter().map(|(name, arguments)| write(name, arguments)).collect::<Vec<_>>()
    };
    match format {
        Tagged => {
            each(|n, a| format!("<tool_call>\n{{\"name\": \"{n}\", \"arguments\": {a}}}\n</tool_call>")).join("\n")
        }
        Bare => each(|n, a| format!(r#"{{"name": "{n}", "parameters": {a}}}"#)).join("; "),
        Listed => format!(
            "[TOOL_CALLS] [{}]",
            each(|n, a| format!(r#"{{"name": "{n}", "arguments": {a}, "id": "123456789"}}"#)).join(", ")
        ),
        Named => each(|n, a| format!("[TOOL_CALLS]{n}[CALL_ID]123456789[ARGS]{a}")).concat(),
        Granite => {
            format!("<|tool_call|>[{}]", each(|n, a| format!(r#"{{"name": "{n}", "arguments": {a}}}"#)).join(", "))
        }
        Phi => write(Granite, calls) + "<|/tool_call|>",
        Harmony => {
            each(|n, a| format!("<|channel|>commentary to=functions.{n} <|constrain|>json<|message|>{a}")).concat()
        }
        Xml | Gemma => unreachable!("their arguments are not JSON"),
    }
}

#[test]
fn calls_are_read_as_models_really_write_them() {
    for (format, text, expected) in [
        (
            Tagged,
            "Sure.\n<tool_call>{\"arguments\": {\"a\": {}}, \"name\": \"f\"}</tool_call>\nDone.",
            [content("Sure."), call("f", r#"{"a": {}}"#), content("Done.")].concat(),
        ),
        (Tagged, r#"<tool_call>{"name": "f"}"#, call("f", "{}")),
        (Tagged, r#"<tool_call>{"name": "f", "arguments": "{\"a\": 1}"}</tool_call>"#, call("f", r#"{"a": 1}"#)),
        (Tagged, r#"<tool_call>{"name": "f", "arguments": {"a": "cut"#, call("f", r#"{"a": "cut"#)),
        (Bare, r#"<|python_tag|>{"type": "function", "name": "g", "parameters": {}}"#, call("g", "{}")),
        (Named, r#"Well[TOOL_CALLS]f[ARGS]{"a": 1}"#, [content("Well"), call("f", r#"{"a": 1}"#)].concat()),
    ] {
        assert_eq!(parse(&syntax(format, Reasoning::Never), text), expected);
    }
}

#[test]
fn xml_parameters_take_the_types_of_their_schema() {
    let syntax = syntax(Xml, Reasoning::Begun);
    for (key, text, json) in [
        ("s", "7", r#""7""#),
        ("s", " \"a\" </p>\n", r#"" \"a\" </p>\n""#),
        ("s", "", r#""""#),
        ("n", "1.50", "1.50"),
        ("n", "many", r#""many""#),
        ("is", "True", "true"),
        ("o", r#"{"a": "</parameter>"}"#, r#"{"a": "</parameter>"}"#),
        ("maybe", "None", "null"),
        ("maybe", "7", r#""7""#),
        ("unknown", "[7]", "[7]"),
    ] {
        let reply = format!(
            "Hm\n</think>\n\nSo.\n\n<tool_call>\n<function=f>\n<parameter={key}>\n{text}\n</parameter>\n</function>\n</tool_call>"
        );
        let expected =
            [vec![Delta::Reasoning("Hm".into())], content("So."), call("f", &format!(r#"{{"{key}": {json}}}"#))];
        assert_eq!(parse(&syntax, &reply), expected.concat());
    }
}

#[test]
fn channels_and_calls_of_other_notations_are_read_as_models_really_write_them() {
    let thought = || vec![Delta::Reasoning("Hm.".into())];
    let analysis = |rest: &str| format!("<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant{rest}");
    for (format, text, expected) in [
        (Xml, "<function=f><parameter=n>1</parameter><parameter=s>\na\n</function>\n</tool_call>\n<tool_call>\n<function=g>\n</function>".into(), [call("f", r#"{"n": 1, "s": "a"}"#), call("g", "{}")].concat()),
        (Xml, "<tool_call>\n<function=f>\n<parameter=s>\ncut".into(), call("f", r#"{"s": "cut"#)),
        (Xml, "<tool_call>\n<function=h>\n</function>".into(), content("<tool_call>\n<function=h>\n</function>")),
        (Gemma, "<|channel>thought\nHm.\n<channel|>Four.".into(), [thought(), content("Four.")].concat()),
        (Gemma, "<|channel>thought\n<channel|>Four.".into(), content("Four.")),
        (
            Gemma,
            r#"<|tool_call>call:f{a:<|"|>"x",}<|"|>,b:[1,{<|"|>c:<|"|>:None},[]], "d": "\n",e:x y}<tool_call|><|tool_call>call:g{}<tool_call|><|tool_response>more"#.into(),
            [call("f", r#"{"a": "\"x\",}", "b": [1, {"c:": null}, []], "d": "\n", "e": "x y"}"#), call("g", "{}")].concat(),
        ),
        (Gemma, "<|tool_call>call:f{a:[1<tool_call|>".into(), call("f", r#"{"a": [1]}"#)),
        (Harmony, analysis("<|channel|>final<|message|> Four. "), [thought(), content(" Four. ")].concat()),
        (Harmony, analysis(r#" to=functions.g<|channel|>commentary json<|message|>{"a": "<|end|>"}more"#), [thought(), call("g", r#"{"a": "<|end|>"}"#)].concat()),
        (Harmony, analysis("<|channel|>commentary<|message|>So.<|end|><|start|>assistant<|channel|>analysis to=functions.f<|message|>{}"), [thought(), content("So."), call("f", "{}")].concat()),
        (Harmony, analysis("<|channel|>commentary to=functions.h<|message|>{}"), [thought(), content("{}")].concat()),
        (Harmony, analysis("<|channel|>fin"), thought()),
        (Harmony, "No header.".into(), content("No header.")),
        (Granite, r#"<tool_call>[{"arguments": {}, "name": "f"}]"#.into(), call("f", "{}")),
        (Phi, r#"<|tool_call|>{"name": "f", "arguments": {}}<|/tool_call|> {'a'}"#.into(), [call("f", "{}"), content("{'a'}")].concat()),
    ] {
        assert_eq!(parse(&syntax(format, Reasoning::Possible), &text), expected);
    }
}

#[test]
fn arguments_come_before_their_call_ends_and_a_lone_call_ends_the_reply() {
    let mut syntax = syntax(Tagged, Reasoning::Never);
    syntax.calls.as_mut().unwrap().is_parallel = false;
    let mut parser = OutputParser::new(Arc::new(syntax));
    assert_eq!(parser.push(r#"<tool_call>{"name": "f", "arguments": {"a"#), call("f", r#"{"a"#));
    assert!(parser.is_in_arguments());
    assert_eq!(parser.push(r#"": 1}}</tool_call><tool_call>{"name": "g"}"#), [Delta::Arguments(r#"": 1}"#.into())]);
    assert!(parser.is_done() && !parser.is_in_arguments() && parser.flush().is_none());
}

#[test]
fn an_answer_is_no_bare_call_and_a_call_that_is_cut_short_is_no_content() {
    let mut bare = syntax(Bare, Reasoning::Never);
    for answer in [r#"{"name": "f"}"#, r#"{"name": "f", "age": 3}"#] {
        assert_eq!(parse(&bare, answer), content(answer));
    }
    assert_eq!(OutputParser::new(Arc::new(bare.clone())).push(r#"{"city": "Pa"#), content(r#"{"city": "Pa"#));
    assert_eq!(parse(&syntax(Named, Reasoning::Never), "[TOOL_CALLS]f[ARGS]{}[TOOL_CA"), call("f", "{}"));
    bare.calls.as_mut().unwrap().is_required = true;
    assert_eq!(parse(&bare, r#"{"name": "f"#), []);
}

#[test]
fn a_call_in_a_string_of_a_rejected_call_is_content() {
    for (format, rejected) in [
        (Named, r#"[TOOL_CALLS]h[ARGS]{"a": "[TOOL_CALLS]f[ARGS]{'b'}"}"#),
        (Listed, r#"[TOOL_CALLS][{"name": "h"}, {"a": "[TOOL_CALLS]{"}]"#),
        (Tagged, r#"<tool_call><tool{"a": "<tool_call>{"}"#),
    ] {
        let (syntax, text) =
            (syntax(format, Reasoning::Never), rejected.to_owned() + &write(format, &[("f", "{}".into())]));
        assert!(syntax.call_syntax().unwrap().allows(&text));
        assert_eq!(parse(&syntax, &text), [content(rejected), call("f", "{}")].concat());
    }
}

#[test]
fn reasoning_counts_only_at_the_start() {
    let reasoned = |text: &str| vec![Delta::Reasoning(text.into())];
    for (reasoning, text, expected) in [
        (Reasoning::Possible, "<think>\na <b>\n</think>\n\n c ", [reasoned("a <b>"), content("c ")].concat()),
        (Reasoning::Possible, "<think>\n\n</think>\n\nc", content("c")),
        (Reasoning::Possible, " <thin<think>a</think>", content(" <thin<think>a</think>")),
        (Reasoning::Begun, "a <tool_call></thi", reasoned("a <tool_call></thi")),
        (Reasoning::Never, "<think>a</think>", content("<think>a</think>")),
    ] {
        assert_eq!(parse(&syntax(Tagged, reasoning), text), expected);
        assert_eq!(parse(&OutputSyntax { reasoning, ..OutputSyntax::default() }, text), expected);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 64, ..Default::default() })]

    #[test]
    fn any_arguments_come_back_as_written(texts in vec(r#"(["\\{}\]é, ]|</tool_call>|\[TOOL_CALLS\]|</think>){0,6}"#, 1..4), thinks: bool) {
        let calls: Vec<_> = texts.iter().zip(["f", "g", "f"]).map(|(text, name)| (name, json!({text: [{"a": text}]}).to_string())).collect();
        for format in FORMATS {
            let text = format!("{}{}", if thinks { "<think>hm</think>\n" } else { "" }, write(format, &calls));
            let expected = thinks.then(|| Delta::Reasoning("hm".into())).into_iter().chain(calls.iter().flat_map(|(name, arguments)| call(name, arguments)));
            prop_assert_eq!(parse(&syntax(format, Reasoning::Possible), &text), expected.collect::<Vec<_>>());
        }
    }

    #[test]
    fn whatever_the_executor_allows_gives_only_arguments_that_parse(pieces in vec(prop::sample::select(PIECES), 400)) {
        for (format, reasoning) in FORMATS.into_iter().chain([Harmony]).flat_map(|format| [(format, Reasoning::Never), (format, Reasoning::Possible)]) {
            let syntax = syntax(format, reasoning);
            let (calls, call) = (syntax.call_syntax().unwrap(), write(format, &[("f", "@".into())]));
            let head = call.split('@').next().unwrap().to_owned() + "{";
            for pieces in pieces.chunks(40) {
                let mut text = String::new();
                for piece in pieces.iter().map(|&piece| if piece == "HEAD" { &head } else { piece }) {
                    text += if calls.allows(&[&text, piece].concat()) { piece } else { "" };
                }
                let mut parser = OutputParser::new(Arc::new(syntax.clone()));
                let deltas = parser.push(&text);
                for delta in &deltas[..deltas.len() - usize::from(parser.is_in_arguments())] {
                    let parses = serde_json::from_str::<serde_json::Map<_, _>>(delta.text()).is_ok();
                    prop_assert!(parses || !matches!(delta, Delta::Arguments(_)), "{text:?}");
                }
            }
        }
    }

    #[test]
    fn converted_arguments_parse_whatever_the_model_writes(pieces in vec(prop::sample::select(CONVERTED_PIECES), 200)) {
        for (format, head) in [(Xml, "<tool_call><function=f>"), (Gemma, "<|tool_call>call:f{")] {
            let syntax = syntax(format, Reasoning::Possible);
            parse(&syntax, &pieces[..4].concat());
            parse(&syntax, &(head.to_owned() + &pieces[4..10].concat()));
            for text in pieces.chunks(20).map(|pieces| head.to_owned() + &pieces.concat() + "\n</parameter></function><tool_call|>") {
                let mut parser = OutputParser::new(Arc::new(syntax.clone()));
                let deltas = parser.push(&text);
                for delta in &deltas[..deltas.len() - usize::from(parser.is_in_arguments())] {
                    let parses = serde_json::from_str::<serde_json::Map<_, _>>(delta.text()).is_ok();
                    prop_assert!(parses || !matches!(delta, Delta::Arguments(_)), "{text:?}: {delta:?}");
                }
            }
        }
    }

    #[test]
    fn harmony_is_read_alike_wherever_it_is_cut(
        text in r#"(<\|channel\|>(analysis|final)|<\|message\|>|<\|end\|>|<\|start\|>assistant| to=functions\.[fh]|[{}" é<]){1,14}"#,
    ) {
        parse(&syntax(Harmony, Reasoning::Possible), &text);
        parse(&syntax(Harmony, Reasoning::Possible), &format!("<|channel|>final<|message|>{text}"));
    }

    #[test]
    fn what_is_no_call_loses_no_byte(
        text in r#"([\n "\\{}\[\]<é,;:]|</?tool_call>|<tool|\[TOOL_CALLS\]|\[ARGS\]|<\|python_tag\|>|\{"name": "h"|"arguments": ){1,16}"#,
    ) {
        for format in FORMATS.into_iter().chain([Xml, Gemma]) {
            prop_assert_eq!(parse(&syntax(format, Reasoning::Possible), &text), content(&text));
        }
    }
}
