//! Rules for a call's arguments in the notations that are not JSON.
//!
//! What a notation cannot express is written as JSON in its place, which the gateway's parser reads too. So no keyword
//! goes unenforced.

use std::collections::HashMap;
use std::ptr;

use serde_json::{Map, Value, json};

use crate::branches::{ANY, Branch, Members, STEPS_MAX, Shape, Text, branches, is_raw, members};
use crate::normalize::normalize;
use crate::regex::{lexeme, repeats};
use crate::schema::{self, literal};

/// Equal rules are kept once, so this is more than a grammar may have.
const WRITTEN_BYTES_MAX: usize = 4 << 20;
const TOO_COMPLEX: &str = "it is too complex";
const NO_MATCH: &str = "no text can match it";
const XML_END: &str = "\n</parameter>";
const GEMMA_QUOTE: &str = r#"<|"|>"#;

#[derive(Clone, Copy, PartialEq)]
pub enum Notation {
    /// `<parameter=city>\nParis\n</parameter>\n` for each parameter.
    Xml,
    /// `{city:<|"|>Paris<|"|>}`
    Gemma,
}

/// Defines `arguments_0` for the first schema, and so on.
pub fn argument_rules(notation: Notation, schemas: Vec<Map<String, Value>>) -> Result<Vec<String>, &'static str> {
    let cleaned = |mut schema| {
        normalize(&mut schema);
        Value::Object(schema)
    };
    let roots: Vec<_> = schemas.into_iter().map(cleaned).collect();
    let mut writer = Writer {
        root: &ANY,
        rules: Vec::new(),
        names: HashMap::new(),
        values: HashMap::new(),
        pending: Vec::new(),
        steps_left: STEPS_MAX,
        bytes_left: WRITTEN_BYTES_MAX,
    };
    for (index, root) in roots.iter().enumerate() {
        writer.root = root;
        let body = if notation == Notation::Xml { writer.xml_parameters()? } else { writer.gemma_value(root) };
        writer.rules.push(format!("arguments_{index}: {body}"));
        while let Some((name, schema)) = writer.pending.pop() {
            let body = writer.gemma_choices(schema)?;
            writer.rules.push(format!("{name}: {body}"));
        }
    }
    Ok(writer.rules)
}

type Written = Result<String, &'static str>;

struct Writer<'a> {
    root: &'a Value,
    rules: Vec<String>,
    /// Each rule's name, by its definition.
    names: HashMap<String, String>,
    /// A schema may refer to itself, so its rule is named first and defined later.
    values: HashMap<*const Value, String>,
    pending: Vec<(String, &'a Value)>,
    steps_left: usize,
    bytes_left: usize,
}

impl<'a> Writer<'a> {
    fn xml_parameters(&mut self) -> Written {
        let mut choices = Vec::new();
        for branch in self.branches(self.root)? {
            let Members { listed, others } = members(branch.schema, &mut self.steps_left);
            if !matches!(branch.shape, Shape::Object) || listed.iter().any(|(key, ..)| key.contains(['>', '\n'])) {
                return Err("this model's calls can hold only plain `properties` at the top of `parameters`");
            }
            let mut parts = Vec::new();
            for (key, schema, is_required) in listed {
                let (head, value) = (literal(&format!("<parameter={key}>\n")), self.xml_value(schema)?);
                parts.push(format!(r#"({head} {value} "\n"){}"#, if is_required { "" } else { "?" }));
            }
            if let Some(schema) = others {
                parts.push(format!(r#"(/<parameter=[^<>\n]{{1,64}}>\n/ {} "\n")*"#, self.xml_value(schema)?));
            }
            choices.push(self.rule("", format!(r#"{} "</function>""#, parts.join(" ")))?);
        }
        self.any_of(choices)
    }

    /// With its closing tag, without which the lexer could not tell where a text ends.
    fn xml_value(&mut self, schema: &'a Value) -> Written {
        let branches = self.branches(schema)?;
        if !is_raw(&branches) {
            return Ok(format!("{} {}", self.json(schema, None)?, literal(XML_END)));
        }
        let mut choices = Vec::new();
        for branch in branches {
            let text = match branch.shape {
                Shape::Text(text) => text,
                Shape::Values(_) => {
                    let texts = branch.values().flat_map(xml_spellings);
                    let texts = texts.filter(|text| !text.contains("</parameter>") && !text.contains("\n</function>"));
                    choices.extend(texts.map(|text| literal(&(text + XML_END))));
                    continue;
                }
                _ => Text::default(),
            };
            // The line break is no part of the text, so it must not count towards the least length or a pattern.
            let may_be_cut = text.min == 0 && text.pattern.is_none();
            let end = if may_be_cut { r"/\n?<\/parameter>/".into() } else { literal(XML_END) };
            let text = text_without(r"<\/parameter>|\n<\/function>", text);
            choices.push(self.rule("[lazy]", format!("{text} {end}"))?);
        }
        self.any_of(choices)
    }

    fn gemma_value(&mut self, schema: &'a Value) -> String {
        let name = format!("value_{}", self.values.len());
        let known = self.values.entry(ptr::from_ref(schema)).or_insert_with(|| {
            self.pending.push((name.clone(), schema));
            name
        });
        known.clone()
    }

    fn gemma_choices(&mut self, schema: &'a Value) -> Written {
        let mut choices = Vec::new();
        for branch in self.branches(schema)? {
            match branch.shape {
                Shape::Any => choices.extend([
                    self.gemma_text(Text::default())?,
                    self.gemma_array(&ANY)?,
                    self.gemma_object(&ANY)?,
                    self.json(&json!({"type": ["number", "boolean", "null"]}), None)?,
                ]),
                Shape::Text(text) => choices.push(self.gemma_text(text)?),
                Shape::Values(_) => choices.extend(branch.values().map(|value| match value.as_str() {
                    Some(text) if !text.contains(GEMMA_QUOTE) => literal(&[GEMMA_QUOTE, text, GEMMA_QUOTE].concat()),
                    _ => literal(&value.to_string()),
                })),
                Shape::Array => choices.push(self.gemma_array(branch.schema)?),
                Shape::Object => choices.push(self.gemma_object(branch.schema)?),
                Shape::Other => choices.push(self.json(branch.schema, branch.kind)?),
            }
        }
        self.any_of(choices)
    }

    fn gemma_text(&mut self, text: Text<'_>) -> Written {
        let quote = literal(GEMMA_QUOTE);
        self.rule("[lazy]", format!("{quote} {} {quote}", text_without(r"<\|\x22\|>", text)))
    }

    fn gemma_array(&mut self, schema: &'a Value) -> Written {
        let (min, max) = (schema["minItems"].as_u64().unwrap_or(0), schema["maxItems"].as_u64());
        let item = self.gemma_value(schema.get("items").unwrap_or(&ANY));
        let items = match max {
            Some(max) if max < min => return Err(NO_MATCH),
            Some(0) => return self.rule("", r#""[" "]""#.into()),
            Some(1) => item,
            _ => format!(r#"{item} ("," {item}){}"#, repeats(min.saturating_sub(1), max.map(|max| max - 1))),
        };
        self.rule("", format!(r#""[" ({items}){} "]""#, if min == 0 { "?" } else { "" }))
    }

    fn gemma_object(&mut self, schema: &'a Value) -> Written {
        let Members { mut listed, others } = members(schema, &mut self.steps_left);
        if let Some(schema) = others {
            let member = format!(r"/[^\s:,{{}}\[\]<\x22]{{1,64}}:/ {}", self.gemma_value(schema));
            return self.rule("", format!(r#""{{" ({member} ("," {member})*)? "}}""#));
        }
        // As the model has seen them, or it would pass over the optional ones that it expects later.
        listed.sort_by_cached_key(|(key, ..)| key.to_lowercase());
        // The members from here on, if none has come before and if one has.
        let (mut first, mut further) = (String::new(), String::new());
        for &(key, schema, is_required) in listed.iter().rev() {
            let is_bare = !key.is_empty() && key.chars().all(|sign| sign.is_alphanumeric() || "_-.$@".contains(sign));
            let key = if is_bare { key.to_owned() } else { literal(key) };
            let member = format!("{} {}", literal(&(key + ":")), self.gemma_value(schema));
            let without = if is_required || first.is_empty() { String::new() } else { format!("| {first}") };
            first = self.rule("", format!("{member} {further} {without}"))?;
            further = self.rule("", format!(r#"("," {member}){} {further}"#, if is_required { "" } else { "?" }))?;
        }
        let may_be_empty = !listed.is_empty() && listed.iter().all(|(.., is_required)| !is_required);
        self.rule("", format!(r#""{{" {first}{} "}}""#, if may_be_empty { "?" } else { "" }))
    }

    /// The JSON of a part of the schema, narrowed to one of its types.
    fn json(&mut self, part: &Value, kind: Option<&str>) -> Written {
        let mut part = part.as_object().cloned().unwrap_or_default();
        part.extend(kind.map(|kind| ("type".to_owned(), kind.into())));
        part.retain(|keyword, _| !["title", "description", "default", "$id"].contains(&keyword.as_str()));
        if Value::Object(part.clone()).to_string().contains(r#""$ref":"#) {
            let mut root = self.root.as_object().cloned().unwrap_or_default();
            root.shift_remove("$id");
            part.insert("$defs".into(), json!({"root": root}));
        }
        self.rule("", schema::json(part).replace(r##""$ref":"#"##, r##""$ref":"#/$defs/root"##))
    }

    fn branches(&mut self, schema: &'a Value) -> Result<Vec<Branch<'a>>, &'static str> {
        let branches = branches(self.root, schema, &mut self.steps_left);
        if self.steps_left == 0 { Err(TOO_COMPLEX) } else { Ok(branches) }
    }

    fn any_of(&mut self, choices: Vec<String>) -> Written {
        if choices.is_empty() { Err(NO_MATCH) } else { self.rule("", choices.join(" | ")) }
    }

    /// Returns its name.
    fn rule(&mut self, options: &str, body: String) -> Written {
        self.bytes_left = self.bytes_left.checked_sub(body.len()).ok_or(TOO_COMPLEX)?;
        let name = format!("part_{}", self.names.len());
        let known = self.names.entry(format!("{options}: {body}")).or_insert_with_key(|definition| {
            self.rules.push(format!("{name}{definition}"));
            name
        });
        Ok(known.clone())
    }
}

/// Qwen's templates write earlier calls with Python's words.
fn xml_spellings(value: &Value) -> Vec<String> {
    match value {
        Value::String(text) => vec![text.clone()],
        Value::Null => vec!["null".into(), "None".into()],
        Value::Bool(is) => vec![is.to_string(), if *is { "True" } else { "False" }.into()],
        _ => vec![value.to_string()],
    }
}

fn text_without(ends: &str, Text { min, max, pattern }: Text<'_>) -> String {
    let matching = pattern.map(|pattern| format!(" & {}", lexeme(pattern))).unwrap_or_default();
    format!("(/(?s:.{})/ & ~/(?s:.*)({ends})(?s:.*)/{matching})", repeats(min, max))
}
