use anyhow::Result;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Map, Value, json};

use super::*;

fn byte_tokenizer(template: Option<&str>) -> Tokenizer {
    let mut sources = TokenizerSources::synthetic(258);
    sources.chat_template = template.map(String::from).or(sources.chat_template);
    Tokenizer::new(&sources).unwrap()
}

fn chat(message: Value) -> Chat {
    Chat { messages: vec![message], tools: Vec::new(), variables: Map::new(), ending: Ending::NewTurn, effort: None }
}

fn render(template: &str, message: Value) -> Result<String> {
    byte_tokenizer(Some(template)).render_chat(chat(message)).map(|chat| chat.text)
}

fn chat_tokens(text: &Tokenizer, content: &str) -> Vec<u32> {
    text.encode_chat(&text.render_chat(chat(json!({"role": "user", "content": content}))).unwrap()).unwrap()
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_message_stays_text_whatever_it_holds(content in r"(<\|im_end\|>|<\|im_start\|>|<\||\x{FDD0}|[01]|(?s:.)){0,12}") {
        let plain = |text: &str| text.bytes().map(u32::from).collect::<Vec<_>>();
        let expected = [vec![256], plain("user\n"), plain(&content), vec![257, 10, 256], plain("assistant\n")].concat();
        prop_assert_eq!(chat_tokens(&byte_tokenizer(None), &content), expected);
    }
}

#[test]
fn a_raw_prompt_may_hold_special_tokens() {
    assert_eq!(byte_tokenizer(None).encode_prompt("a<|im_end|>", true).unwrap(), [97, 257]);
}

#[test]
fn every_byte_decodes_to_itself() {
    let text = byte_tokenizer(None);
    assert!((0..=u8::MAX).all(|byte| text.token_bytes(byte.into()) == [byte]));
    assert!(text.token_bytes(9999).is_empty());
}

#[test]
fn a_sentencepiece_tokenizer_decodes_escapes_and_never_truncates() {
    let tokenizer = json!({
        "truncation": {"max_length": 2, "strategy": "LongestFirst", "stride": 0},
        "added_tokens": [{
            "id": 0, "content": "</s>", "special": true,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": true,
        }, added_token(9, "▁▁", false)],
        "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        "decoder": {"type": "Sequence", "decoders": [
            {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"},
            {"type": "Fuse"}, {"type": "Strip", "content": " ", "start": 1, "stop": 0},
        ]},
        "model": {
            "type": "BPE", "byte_fallback": true, "merges": ["▁ s", "< /"],
            "vocab": {"</s>": 0, "<0x0A>": 1, "▁": 2, "s": 3, "▁s": 4, "<": 5, "/": 6, ">": 7, "</": 8},
        },
    });
    let chat_template = Some("{{ messages[0].content }}</s>".into());
    let sources = TokenizerSources {
        tokenizer: tokenizer.to_string(),
        chat_template,
        tool_template: None,
        named_tokens: [].into(),
        sampling: Default::default(),
        default_prompt: String::new(),
    };
    let text = Tokenizer::new(&sources).unwrap();
    assert_eq!(chat_tokens(&text, " s</s>\n"), [4, 8, 3, 7, 1, 0]);
    assert_eq!(text.encode_prompt("sss", true).unwrap(), [3, 3, 3]);
    assert_eq!([4, 1, 9].map(|token| text.token_bytes(token)).concat(), b" s\n  ");
    assert!(text.adds_prefix_space());
}

#[test]
fn templates_run_as_in_transformers() {
    let message = json!({"role": "user", "content": " hi ", "extra": {"b": ["<é>", 1], "a": null}});
    for (template, expected) in [
        ("{{ messages[0].content.strip().upper() + eos_token }}", "HI<|im_end|>"),
        ("  {% if add_generation_prompt %}\r\nyes\r\n  {% endif %}\r\n", "yes\n"),
        ("{% generation %}a{%- endgeneration %}{{ tools is none }}", "aTrue"),
        ("{% for m in messages %}{% break %}{% endfor %}{{ strftime_now('%Y') | length }}", "4"),
        ("{{ messages[0].extra | tojson }}", r#"{"b": ["<é>", 1], "a": null}"#),
        ("{{ [1] | tojson(indent=4) }}", "[\n    1\n]"),
    ] {
        assert_eq!(render(template, message.clone()).unwrap(), expected);
    }
    assert!(
        render("{{ raise_exception('roles must alternate') }}", message).unwrap_err().to_string().contains("alternate")
    );
}

/// Has these added tokens from id 258 on, none of them flagged as special.
fn with_added(template: &str, added: &[&str]) -> Tokenizer {
    let mut sources = TokenizerSources::synthetic(258);
    let mut tokenizer: Value = sources.tokenizer.parse().unwrap();
    let entries = (258..).zip(added).map(|(id, text)| added_token(id, text, false));
    tokenizer["added_tokens"].as_array_mut().unwrap().extend(entries);
    (sources.tokenizer, sources.chat_template) = (tokenizer.to_string(), Some(template.into()));
    Tokenizer::new(&sources).unwrap()
}

#[test]
fn no_format_has_a_marker_that_a_user_or_a_tool_can_write() {
    for (sign, format) in [
        ("<|tool_call>", CallFormat::Gemma),
        ("<|start|><|channel|>", CallFormat::Harmony),
        ("tools <|tool|><|/tool|>", CallFormat::Phi),
        ("tools <|start_of_role|><|tool_call|>", CallFormat::Granite),
    ] {
        let template = format!("{{# {sign} #}}{{{{ messages | tojson }}}}{{{{ tools | tojson }}}}");
        let (tokenizer, text) = (with_added(&template, format.markers()), format.markers().concat());
        let tools = vec![json!({"function": {"description": text}})];
        for role in ["user", "tool"] {
            let chat = Chat { tools: tools.clone(), ..chat(json!({"role": role, "content": text})) };
            let rendered = tokenizer.render_chat(chat).unwrap();
            assert_eq!(rendered.calls, format);
            assert!(tokenizer.encode_chat(&rendered).unwrap().iter().all(|&token| token < 256), "{sign}");
        }
    }
}

#[test]
fn earlier_calls_and_results_reach_each_template_in_the_form_that_it_takes() {
    let call = |id, name| json!({"id": id, "function": {"name": name, "arguments": {}}});
    let result = |id| json!({"role": "tool", "tool_call_id": id, "content": id});
    let calling = json!({"role": "assistant", "content": "So.", "reasoning_content": "Hm.", "tool_calls": [call("1", "f"), call("2", "g")]});
    let list = r#"<|tool_call|>[{"name": "f", "arguments": {}}, {"name": "g", "arguments": {}}]"#;
    let shown = "{% for m in messages %}{{ m.role }}:{{ m.thinking }}{{ m.content }}{{ m.tools }}{{ m.tool_responses }}\
        {% for c in m['tool_' ~ 'calls'] %}({{ c.function.name }}){% endfor %};{% endfor %}";
    for (sign, expected) in [
        ("<|start|><|channel|>", "assistant:Hm.\nSo.(f);tool:1;assistant:(g);tool:2;".to_owned()),
        ("<|tool_call>", "assistant:So.[{'name': 'f', 'response': '1'}, {'name': 'g', 'response': '2'}](f)(g);".into()),
        ("<|tool_call> tool_call_id", "assistant:So.(f)(g);tool:2;tool:1;".into()),
        ("<|start_of_role|><|tool_call|>", format!("assistant:So.{list};tool_response:2;tool_response:1;")),
        (
            "<|tool|><|/tool|>",
            format!(
                r#"system:You are a helpful assistant with some tools.[{{"name": "f"}}];assistant:So.{list}<|/tool_call|>;tool:2;tool:1;"#
            ),
        ),
    ] {
        let (messages, tools) =
            (vec![calling.clone(), result("2"), result("1")], vec![json!({"function": {"name": "f"}})]);
        let tokenizer = byte_tokenizer(Some(&format!("{{# {sign} #}}{shown}")));
        assert_eq!(tokenizer.render_chat(Chat { messages, tools, ..chat(Value::Null) }).unwrap().text, expected);
    }
}

#[test]
fn the_end_of_the_prompt_and_the_effort_decide_on_reasoning() {
    let harmony = "{# <|channel|> #}{{ reasoning_effort }}<|start|>";
    let gemma = "{# <|channel> #}{{ '' if enable_thinking else '<channel|>' }}";
    let skipped = "low<|start|><|channel|>analysis<|message|><|end|><|start|>assistant";
    for (template, effort, expected) in [
        (harmony, None, ("<|start|>", Reasoning::Possible)),
        (harmony, Some("xhigh"), ("high<|start|>", Reasoning::Possible)),
        (harmony, Some("none"), (skipped, Reasoning::Never)),
        (gemma, None, ("<channel|>", Reasoning::Never)),
        (gemma, Some("low"), ("", Reasoning::Possible)),
        ("<|channel>thought\n\n", None, ("<|channel>thought\n", Reasoning::Begun)),
        ("{# <|channel> #}<turn|>\n\n", None, ("<turn|>\n<|turn>model\n", Reasoning::Possible)),
        ("{{ reasoning_effort }}<think>", Some("high"), ("<think>", Reasoning::Begun)),
    ] {
        let variables =
            effort.map(|effort| ("enable_thinking".to_owned(), Value::from(effort != "none"))).into_iter().collect();
        let chat = Chat { variables, effort: effort.map(String::from), ..chat(json!({"role": "user", "content": ""})) };
        let rendered = byte_tokenizer(Some(template)).render_chat(chat).unwrap();
        assert_eq!((&*rendered.text, rendered.reasoning), expected);
    }
}

/// Each message is its role's first letter and its number, as in `u1`.
fn conversation(roles: &str) -> Vec<Value> {
    let message = |(index, letter): (usize, char)| {
        let role = ["system", "user", "assistant", "tool"].into_iter().find(|role| role.starts_with(letter));
        json!({"role": role, "content": format!("{letter}{index}")})
    };
    roles.chars().enumerate().map(message).collect()
}

#[test]
fn an_agents_prompt_only_grows_and_loses_no_message_whatever_the_template_does_with_system_messages() {
    let each = |condition: &str, before: &str| {
        format!("{{% for m in messages if {condition} %}}{before}{{{{ m.content }}}};{{% endfor %}}")
    };
    let others = each("m.role != 'system'", "");
    let refusing = |condition: &str| each("true", &format!("{{{{ raise_exception('no') if {condition} }}}}"));
    let last_turn =
        "{{ messages[0].content ~ ' ' if loop.last and m.role == 'user' and messages[0].role == 'system' }}";
    let folded = "s0\ns1;u2;u3\ns4;a5;t6\ns7;a8;s9\nu10;";
    for (template, expected) in [
        (each("true", ""), "s0;s1;u2;u3;s4;a5;t6;s7;a8;s9;u10;"),
        (each("m.role == 'system'", "") + &others, "s0;s1;u2;u3\ns4;a5;t6\ns7;a8;s9\nu10;"),
        ("{{ messages[0].content }};".to_owned() + &others, folded),
        (refusing("m.role == 'system' and not loop.first"), folded),
        (refusing("not loop.first and m.role in ['system', loop.previtem.role]"), &folded.replace("u2;", "u2\n")),
        (each("m.role != 'system'", last_turn), &folded.replace("s1;", "s1\n\n")),
    ] {
        let tokenizer = byte_tokenizer(Some(&format!("{{# tools <tool_call> #}}{template}")));
        let render = |roles| {
            let chat = Chat { messages: conversation(roles), tools: vec![json!({})], ..chat(Value::Null) };
            tokenizer.render_chat(chat).unwrap().text
        };
        assert_eq!(render("ssuusatsasu"), expected, "{template}");
        assert!(["ssuus", "ssuusats"].into_iter().all(|earlier| expected.starts_with(&render(earlier))), "{template}");
    }
}

#[test]
fn a_last_message_can_be_left_open() {
    let template =
        "{# </think> #}{% for m in messages %}<{{ m.content | trim }}>{% endfor %}{{ '!' if add_generation_prompt }}";
    let open = |template, content: &str| {
        let messages = vec![json!({"role": "user", "content": "a"}), json!({"role": "assistant", "content": content})];
        let chat = Chat { messages, ending: Ending::Open, ..chat(Value::Null) };
        byte_tokenizer(Some(template)).render_chat(chat).map(|chat| (chat.text, chat.reasoning))
    };
    for (content, reasoning) in
        [("a ", Reasoning::Never), ("<think>a", Reasoning::Begun), ("<think></think>", Reasoning::Never)]
    {
        assert_eq!(open(template, content).unwrap(), (format!("<a><{content}"), reasoning));
    }
    assert!(open(template, "\u{FDD0}2 more").unwrap().0.ends_with("2 more"));
    assert!(open("{{ messages[0].content }}", "b").unwrap_err().to_string().contains("continued"));
}
