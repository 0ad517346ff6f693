//! A response's tools: functions, custom tools, and namespaces of both. Hosted tools are left out.
//!
//! A model knows only functions. To it, a namespace is a part of a name, and a custom tool has one parameter, `input`.

use std::collections::HashMap;

use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Map, Value, json};
use standfast_grammar::{TextGrammar, WHOLE_PATTERN};

use crate::api::fields::Fields;
use crate::api::grammar::SCHEMAS_MAX;
use crate::api::openai::Endpoint;
use crate::api::openai::tools::{choose, join_name};
use crate::api::tools::{TOOLS_MAX, Tool, Tools};
use crate::error::ApiError;

/// A tool as its client knows it.
#[derive(Clone, PartialEq)]
pub struct Callee {
    pub namespace: Option<String>,
    pub name: String,
    pub is_custom: bool,
}

/// Also returns them in the form in which a response repeats them.
pub fn parse(fields: &Fields<'_>) -> Result<(Tools, Value), ApiError> {
    fields.limit_size("tools", SCHEMAS_MAX)?;
    let (mut tools, mut echoed) = (Tools::default(), Vec::new());
    for entry in fields.objects("tools", TOOLS_MAX)? {
        let entry = entry?;
        if entry.get::<String>("type")?.as_deref() != Some("namespace") {
            echoed.extend(add(&mut tools, &entry, None)?);
            continue;
        }
        let (name, description) = (entry.require::<String>("name")?, entry.get::<String>("description")?);
        let (start, mut members) = (tools.all.len(), Vec::new());
        for member in entry.objects("tools", TOOLS_MAX)? {
            members.extend(add(&mut tools, &member?, Some(&name))?);
        }
        // It may be long, so the model reads it once.
        if let Some((first, about)) = tools.all.get_mut(start).zip(description.as_ref()) {
            let own = first.description.as_deref().unwrap_or_default();
            first.description = Some(format!("{own}\n\nAbout all of {name}: {about}"));
        }
        let description = description.unwrap_or_default();
        echoed.push(json!({"type": "namespace", "name": name, "description": description, "tools": members}));
    }
    Ok((choose(tools, fields, Endpoint::Responses)?, echoed.into()))
}

/// Returns it as a response repeats it, unless it is left out.
fn add(tools: &mut Tools, fields: &Fields<'_>, namespace: Option<&str>) -> Result<Option<Value>, ApiError> {
    let (tool, echoed) = match fields.get::<String>("type")?.as_deref() {
        None | Some("function") => {
            let tool = Tool::parse(fields, "parameters")?;
            let Tool { name, description, parameters, is_strict, .. } = &tool;
            let echoed = json!({"type": "function", "name": name, "description": description, "parameters": parameters, "strict": is_strict});
            (tool, echoed)
        }
        Some("custom") => custom(fields)?,
        Some(_) => return Ok(None),
    };
    tools.add(Tool { name: join_name(namespace, &tool.name), ..tool }, fields).map(|()| Some(echoed))
}

fn custom(fields: &Fields<'_>) -> Result<(Tool, Value), ApiError> {
    let (name, description) = (fields.require::<String>("name")?, fields.get::<String>("description")?);
    let mut description = description.unwrap_or_default();
    let mut echoed = json!({"type": "custom", "name": name, "description": description, "format": {"type": "text"}});
    let mut input = json!({"type": "string"});
    description += "\n\nPut the tool's whole text into `input`.";
    if let Some(format) = fields.object("format")?
        && format.require::<String>("type")? != "text"
    {
        let (syntax, definition): (String, String) = (format.require("syntax")?, format.require("definition")?);
        let pattern = match syntax.as_str() {
            "regex" => Some(definition.clone()),
            // Inside a JSON string only one lexeme can be enforced: with several, the lexer would take the backslash
            // of an escape for a part of the one before.
            "lark" => TextGrammar::parse(&definition).map_err(|error| format.invalid("definition", error))?.to_regex(),
            _ => return Err(format.invalid("syntax", "must be lark or regex")),
        };
        if let Some(pattern) = pattern {
            input[WHOLE_PATTERN] = pattern.into();
        }
        description += &format!(" It must match this {syntax} grammar:\n{definition}");
        echoed["format"] = json!({"type": "grammar", "syntax": syntax, "definition": definition});
    }
    let parameters =
        [("type", json!("object")), ("properties", json!({"input": input})), ("required", json!(["input"]))];
    let parameters = Some(Map::from_iter(parameters.map(|(keyword, value)| (keyword.to_owned(), value))));
    let description = Some(description.trim_start().into());
    Ok((Tool { name, description, parameters, is_strict: true, is_allowed: true, is_deferred: false }, echoed))
}

/// Each tool by the name that the model calls. `echoed` comes from [`parse`].
pub fn callees(echoed: &RawValue) -> HashMap<String, Callee> {
    #[derive(Deserialize)]
    struct Entry {
        r#type: String,
        name: String,
        tools: Option<Vec<Entry>>,
    }
    let callee = |namespace: Option<&str>, Entry { r#type, name, .. }: Entry| {
        (
            join_name(namespace, &name),
            Callee { namespace: namespace.map(String::from), name, is_custom: r#type == "custom" },
        )
    };
    let mut callees = HashMap::new();
    for mut entry in serde_json::from_str::<Vec<Entry>>(echoed.get()).expect("the parser has written them") {
        match entry.tools.take() {
            Some(members) => callees.extend(members.into_iter().map(|member| callee(Some(&entry.name), member))),
            None => callees.extend([callee(None, entry)]),
        }
    }
    callees
}
