//! Builds the grammar that a reply must match from its schemas and tools. The engine's output parser must be able to
//! read everything that the grammar allows.

use bytesize::ByteSize;
use serde_json::{Map, Value, json};
use standfast_grammar::{Notation, argument_rules, json, literal, normalize, rewrite_sets};
use standfast_tokenizer::{CallFormat, Reasoning, ReasoningFormat};

use super::tools::{Tool, Tools};
use crate::engine::OutputSyntax;
use crate::error::ApiError;

/// The size limit of a response format, and of all tools together.
pub const SCHEMAS_MAX: ByteSize = ByteSize::kib(512);
pub const GRAMMAR_BYTES_MAX: usize = 600 << 10;

const TEXT: &str = "/(?s:.*)/";
/// The end of a header in Harmony, which may name the type of what follows.
const HARMONY_MESSAGE: &str = r"/( ?<\|constrain\|>json| json)?<\|message\|>/";
const MISTRAL_ID: &str = "/[a-zA-Z0-9]{9}/";

/// What a reply must match if it is not a tool call.
pub struct Answer {
    /// The field that it comes from.
    pub param: &'static str,
    pub form: AnswerForm,
}

pub enum AnswerForm {
    Json(Map<String, Value>),
    /// The right side of a rule.
    Rule(String),
}

#[derive(Default)]
pub struct Constraints {
    pub answer: Option<Answer>,
    pub tools: Tools,
}

impl Constraints {
    /// Returns the grammar, and the field to name in errors about it. `None` if the reply is unconstrained.
    pub fn grammar(self, syntax: &OutputSyntax) -> Result<Option<(&'static str, String)>, ApiError> {
        let Self { answer, tools } = self;
        let answer = answer.filter(|_| !tools.is_required);
        if answer.is_none() && !tools.is_required && !tools.allowed().any(|tool| tool.is_strict) {
            return Ok(None);
        }
        let param = answer.as_ref().map_or("tools", |answer| answer.param);
        let format = syntax.calls.as_ref().map(|calls| calls.format);
        let is_harmony = syntax.reasoning_format == ReasoningFormat::Harmony;
        let [open, close] = syntax.reasoning_format.markers().map(literal);
        let after_thoughts = if is_harmony { r#""<|start|>assistant""# } else { r"/\n{1,2}/?" };
        let reasoning_rule = match syntax.reasoning {
            Reasoning::Never => String::new(),
            Reasoning::Possible => format!("({open} thoughts {after_thoughts})?"),
            Reasoning::Begun => format!("thoughts {after_thoughts}"),
        };
        let space = if syntax.drops_first_space { r#"" "?"# } else { "" };
        let body = match (&answer, format) {
            (_, None) if is_harmony => "final answer",
            (Some(_), _) if is_harmony => "final answer | calls",
            _ if is_harmony && tools.is_required => "calls",
            _ if is_harmony => "final TEXT | calls",
            (_, None) => "answer",
            (Some(_), Some(CallFormat::Bare)) => r#"answer | "<|python_tag|>" calls"#,
            (Some(_), _) => "answer | opener calls",
            _ if tools.is_required => "opener calls",
            (_, Some(CallFormat::Bare)) => "NO_CALL | opener calls",
            _ => "TEXT | text_and_opener calls",
        };
        let mut rules = vec![format!("start: {space} {reasoning_rule} ({body})"), format!("TEXT: {TEXT}")];
        rules.push(format!("thoughts[lazy]: TEXT {close}"));
        rules.extend(is_harmony.then(|| format!(r#"final: "<|channel|>final" {HARMONY_MESSAGE}"#)));
        let answer = answer.map(|answer| match answer.form {
            AnswerForm::Json(schema) if format == Some(CallFormat::Bare) => json(or_bare_call(schema, &tools)),
            AnswerForm::Json(schema) => json(schema),
            AnswerForm::Rule(rule) => rule,
        });
        rules.extend(answer.map(|answer| format!("answer: {answer}")));
        if let Some(format) = format {
            let refused = |cause| ApiError::invalid("tools", format!("cannot be enforced: {cause}"));
            rules.extend(call_rules(format, &tools).map_err(refused)?);
        }
        match rules.join("\n") {
            grammar if grammar.len() <= GRAMMAR_BYTES_MAX => Ok(Some((param, grammar))),
            _ => Err(ApiError::invalid(param, format!("all schemas together may take {SCHEMAS_MAX}"))),
        }
    }
}

fn call_rules(format: CallFormat, tools: &Tools) -> Result<Vec<String>, &'static str> {
    let opener = Vec::from_iter(format.openers().iter().copied().map(literal)).join(" | ");
    let (before, between, after) = match format {
        CallFormat::Tagged | CallFormat::Xml => ("", r#""\n<tool_call>""#, ""),
        CallFormat::Bare => ("", r#""; ""#, ""),
        CallFormat::Listed | CallFormat::Granite => (r#"" "? "[""#, r#"", ""#, r#""]""#),
        CallFormat::Phi => (r#""[""#, r#"", ""#, r#""]<|/tool_call|>""#),
        CallFormat::Named | CallFormat::Gemma | CallFormat::Harmony => ("", &*opener, ""),
    };
    let more =
        if tools.is_parallel && format != CallFormat::Harmony { format!("({between} call)*") } else { String::new() };
    let call = |(index, Tool { name, .. }): (usize, &Tool)| {
        let head = |start, key| literal(&format!(r#"{start}{{"name": "{name}", "{key}": "#));
        match format {
            CallFormat::Tagged => format!(r#"{} arguments_{index} "}}\n</tool_call>""#, head("\n", "arguments")),
            CallFormat::Bare => format!(r#"{} arguments_{index} "}}""#, head("", "parameters")),
            CallFormat::Listed => {
                format!(r#"{} arguments_{index} (", \"id\": \"" {MISTRAL_ID} "\"")? "}}""#, head("", "arguments"))
            }
            CallFormat::Named => format!(r#"{} ("[CALL_ID]" {MISTRAL_ID})? "[ARGS]" arguments_{index}"#, literal(name)),
            CallFormat::Granite | CallFormat::Phi => format!(r#"{} arguments_{index} "}}""#, head("", "arguments")),
            CallFormat::Xml => format!(r#""\n<function={name}>\n" arguments_{index} "\n</tool_call>""#),
            CallFormat::Gemma => format!(r#""call:{name}" arguments_{index} "<tool_call|>""#),
            CallFormat::Harmony => format!(
                r#"(opener "{name}" | " to=functions.{name}<|channel|>commentary") {HARMONY_MESSAGE} arguments_{index}"#
            ),
        }
    };
    let schemas = tools.allowed().map(|tool| arguments_schema(tool, tools));
    let arguments = match format {
        CallFormat::Xml => argument_rules(Notation::Xml, schemas.collect())?,
        CallFormat::Gemma => argument_rules(Notation::Gemma, schemas.collect())?,
        _ => schemas.enumerate().map(|(index, schema)| format!("arguments_{index}: {}", json(schema))).collect(),
    };
    let rules = [
        format!("opener: {opener}{}", if format == CallFormat::Bare { "?" } else { "" }),
        format!("text_and_opener[lazy]: TEXT ({opener})"),
        r"NO_CALL: TEXT & ~/\s*(<\|python_tag\|>|\{)(?s:.*)/".into(),
        format!("calls: {before} call {more} {after}"),
        format!("call: {}", tools.allowed().enumerate().map(call).collect::<Vec<_>>().join(" | ")),
    ];
    Ok(rules.into_iter().chain(arguments).collect())
}

/// Joins the answer and the bare calls in one schema. Both begin with `{`, and as two rules, the one with the longer
/// first lexeme would shut out the other.
fn or_bare_call(answer: Map<String, Value>, tools: &Tools) -> Map<String, Value> {
    // With an id of its own, a schema's references keep their meaning inside another.
    let embedded = |index: usize, mut schema: Map<String, Value>| {
        normalize(&mut schema);
        schema.insert("$id".into(), format!("part-{index}.json").into());
        Value::Object(schema)
    };
    let call = |(index, tool): (usize, &Tool)| {
        let properties =
            json!({"name": {"const": tool.name}, "parameters": embedded(index, arguments_schema(tool, tools))});
        json!({"type": "object", "properties": properties, "required": ["name", "parameters"], "additionalProperties": false})
    };
    let choices = [embedded(0, answer)].into_iter().chain((1..).zip(tools.allowed()).map(call));
    Map::from_iter([("anyOf".into(), choices.collect())])
}

fn arguments_schema(tool: &Tool, tools: &Tools) -> Map<String, Value> {
    let mut schema = match &tool.parameters {
        None => Map::from_iter([("properties".into(), json!({}))]),
        Some(parameters) if tools.is_required || tool.is_strict => rewrite_sets(parameters.clone(), tool.is_strict),
        // The tool is neither strict nor required, so any object will do as its arguments.
        Some(_) => Map::new(),
    };
    // A plain list of parameters is taken to be complete, since a function cannot use others.
    let plain_keys = ["type", "properties", "required", "title", "description", "$defs", "definitions", "$schema"];
    let mut required = schema.get("required").and_then(Value::as_array).into_iter().flatten().filter_map(Value::as_str);
    let is_plain = schema.keys().all(|key| plain_keys.contains(&key.as_str()))
        && schema.get("properties").is_some_and(|properties| required.all(|name| properties.get(name).is_some()));
    schema.extend(is_plain.then(|| ("additionalProperties".into(), false.into())));
    schema.insert("type".into(), "object".into());
    schema
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use standfast_grammar::TokenTrie;

    use super::*;
    use crate::engine::{Delta, OutputParser};

    const FORMATS: [CallFormat; 5] =
        [CallFormat::Xml, CallFormat::Gemma, CallFormat::Harmony, CallFormat::Granite, CallFormat::Phi];
    /// Drawn more often than single bytes, so that texts end and markers turn up inside values.
    #[rustfmt::skip]
    const FAVOURITES: [&str; 16] = [
        "", "\"", "}", "]", "7", "null", "\n", "\n</parameter>", "</parameter>", "\n</function>", "<|\"|>", "<|end|>",
        "<channel|>", "</think>", "<tool_call|>", "<tool_call><function=f>",
    ];

    fn tokens() -> Vec<Vec<u8>> {
        FAVOURITES.into_iter().map(Vec::from).chain((b' '..=b'~').map(|byte| vec![byte])).collect()
    }

    fn constrain(
        format: CallFormat,
        parameters: &Value,
        answer: Option<&Value>,
    ) -> Result<(OutputSyntax, String), ApiError> {
        let parameters = parameters.as_object().cloned();
        let tool = |name: &str| Tool {
            name: name.into(),
            description: None,
            parameters: parameters.clone(),
            is_strict: true,
            is_allowed: true,
            is_deferred: false,
        };
        let tools = Tools { all: vec![tool("f"), tool("f_2")], is_required: answer.is_none(), is_parallel: true };
        let syntax = OutputSyntax {
            reasoning: Reasoning::Possible,
            reasoning_format: ReasoningFormat::of(format),
            calls: tools.calls(format, answer.is_some()),
            grammar_param: Some("tools".into()),
            drops_first_space: false,
        };
        let answer =
            answer.map(|schema| Answer { param: "text", form: AnswerForm::Json(schema.as_object().unwrap().clone()) });
        let (_, grammar) = Constraints { answer, tools }.grammar(&syntax)?.unwrap();
        Ok((syntax, grammar))
    }

    fn allows(mask: &[u32], token: usize) -> bool {
        mask.get(token / 32).is_some_and(|bits| bits >> (token % 32) & 1 == 1)
    }

    fn matches(trie: &TokenTrie, grammar: &str, text: &str) -> bool {
        let (mut matcher, tokens) = (trie.matcher(grammar), tokens());
        text.bytes().for_each(|byte| matcher.follow(tokens.iter().position(|token| *token == [byte]).unwrap() as u32));
        allows(&matcher.masks(&[])[0], 0)
    }

    /// Its properties are in alphabetical order, which is the only one that all formats share.
    fn parameters() -> Value {
        let node = json!({"type": "object", "properties": {"next": {"$ref": "#/$defs/node"}, "v": {"type": "boolean"}}, "required": ["v"]});
        let properties = json!({
            "a": {"type": "string", "minLength": 1, "maxLength": 5},
            "ab": {"type": ["string", "null"]},
            "b": {"type": "integer", "minimum": 3, "maximum": 900},
            "c": {"enum": ["7", "x y", 8, null]},
            "cc": {"enum": ["7", "x y", null]},
            "d": {"type": "array", "items": {"type": "string"}, "minItems": 1, "maxItems": 3},
            "e e": {"$ref": "#/$defs/node"},
            "f": {"type": "string", "pattern": "^[0-9]{2}$"},
            "ff": {"type": "string", standfast_grammar::WHOLE_PATTERN: "(?:[<a\"]+\n){1,2}"},
            "g": {"anyOf": [{"type": "string", "maxLength": 2}, {"type": "integer", "minimum": 50, "maximum": 60}]},
            "h": {"type": "object", "additionalProperties": {"type": "boolean"}},
        });
        json!({"type": "object", "properties": properties, "required": ["b", "d"], "$defs": {"node": node}})
    }

    #[test]
    fn whatever_a_grammar_allows_is_read_as_calls_or_an_answer_that_match_their_schemas() {
        let (tokens, mut random) = (tokens(), fastrand::Rng::with_seed(1));
        let (trie, parameters, text) = (TokenTrie::new(tokens.clone(), &[0]), parameters(), json!({"type": "string"}));
        let is_valid = |schema: &Value, text: &str| {
            let compact = serde_json::from_str::<Value>(text).map(|value| value.to_string().replace('\x7f', "x"));
            compact.is_ok_and(|text| {
                matches(&trie, &format!("start: {}", json(schema.as_object().unwrap().clone())), &text)
            })
        };
        for (format, answer) in FORMATS.into_iter().flat_map(|format| [(format, None), (format, Some(&text))]) {
            let (syntax, grammar) = constrain(format, &parameters, answer).unwrap();
            assert_eq!(standfast_grammar::check(&grammar), Ok(()), "{grammar}");
            let fresh = trie.matcher(&grammar);
            for _ in 0..12 {
                let (mut matcher, mut reply) = (fresh.duplicate(), String::new());
                loop {
                    let mask = matcher.masks(&[]).remove(0);
                    let among = |count| Vec::from_iter((0..count).filter(|&token| allows(&mask, token)));
                    let favourite = random.choice(among(FAVOURITES.len())).filter(|_| random.bool());
                    match favourite.or_else(|| random.choice(among(tokens.len()))) {
                        None => panic!("a dead end after {reply:?}"),
                        Some(0) => break,
                        Some(token) => {
                            matcher.follow(token as u32);
                            reply += str::from_utf8(&tokens[token]).unwrap();
                        }
                    }
                }
                let mut parser = OutputParser::new(Arc::new(syntax.clone()));
                let mut deltas = parser.push(&reply);
                parser.flush().into_iter().for_each(|delta| delta.add_to(&mut deltas));
                let is_right = |delta: &Delta| match delta {
                    Delta::Arguments(text) => is_valid(&parameters, text),
                    Delta::Content(text) => answer.is_some_and(|schema| is_valid(schema, text)),
                    Delta::Reasoning(_) | Delta::Call(_) => true,
                };
                let is_whole = matches!(deltas.last(), Some(Delta::Arguments(_) | Delta::Content(_)));
                let wrong = deltas.iter().find(|delta| !is_right(delta));
                assert!(is_whole && wrong.is_none(), "{wrong:?} in {reply:?}");
            }
        }
    }

    #[test]
    fn a_grammar_allows_calls_as_models_write_them() {
        let trie = TokenTrie::new(tokens(), &[0]);
        let properties =
            json!({"z": {"type": "string"}, "n": {"type": "number"}, "is": {"type": "boolean"}, "Any": {}});
        for (format, text) in [
            (
                CallFormat::Xml,
                "<think>a</think>\n\n<tool_call>\n<function=f>\n<parameter=z>\na <b>\n\n</parameter>\n<parameter=n>\n1.5\n</parameter>\n<parameter=is>\nTrue\n</parameter>\n<parameter=Any>\n[1]\n</parameter>\n</function>\n</tool_call>\n<tool_call>\n<function=f_2>\n</function>\n</tool_call>",
            ),
            (
                CallFormat::Gemma,
                "<|channel>thought\na<channel|><|tool_call>call:f{Any:[1,{k:<|\"|>v<|\"|>}],is:true,n:1.5,z:<|\"|>\"a\"\n<|\"|>}<tool_call|><|tool_call>call:f_2{}<tool_call|>",
            ),
            (
                CallFormat::Harmony,
                "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>commentary to=functions.f <|constrain|>json<|message|>{\"n\":1}",
            ),
            (CallFormat::Harmony, " to=functions.f_2<|channel|>commentary json<|message|>{}"),
            (CallFormat::Granite, r#"<tool_call>[{"name": "f", "arguments": {}}]"#),
            (CallFormat::Phi, r#"<|tool_call|>[{"name": "f", "arguments": {}}]<|/tool_call|>"#),
        ] {
            let (_, grammar) = constrain(format, &json!({"properties": properties}), None).unwrap();
            assert!(matches(&trie, &grammar, text), "{text}");
        }
    }

    #[test]
    fn what_cannot_be_enforced_is_refused_in_every_notation() {
        let unknown = json!({"properties": {"a": {"type": "array", "uniqueItems": true}}});
        for format in FORMATS {
            let (_, grammar) = constrain(format, &unknown, None).unwrap();
            assert!(standfast_grammar::check(&grammar).unwrap_err().contains("uniqueItems"));
        }
        assert!(constrain(CallFormat::Xml, &json!({"minProperties": 1}), None).is_err());
    }
}
