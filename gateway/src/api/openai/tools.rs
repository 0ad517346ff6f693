//! Parses a chat's `tools`, and the `tool_choice` and `parallel_tool_calls` of both a chat and a response.

use super::Endpoint;
use crate::api::fields::Fields;
use crate::api::grammar::SCHEMAS_MAX;
use crate::api::tools::{Mode, TOOLS_MAX, Tool, Tools};
use crate::error::ApiError;

pub fn parse(fields: &Fields<'_>) -> Result<Tools, ApiError> {
    fields.limit_size("tools", SCHEMAS_MAX)?;
    let mut tools = Tools::default();
    for entry in fields.objects("tools", TOOLS_MAX)? {
        let function = function(&entry?)?;
        tools.add(Tool::parse(&function, "parameters")?, &function)?;
    }
    choose(tools, fields, Endpoint::Chat)
}

pub fn choose(mut tools: Tools, fields: &Fields<'_>, endpoint: Endpoint) -> Result<Tools, ApiError> {
    fields.limit_size("tool_choice", SCHEMAS_MAX)?;
    tools.is_parallel = fields.get("parallel_tool_calls")?.unwrap_or(true);
    if !fields.starts_with("tool_choice", '{') {
        return tools.set_mode(fields.get("tool_choice")?.unwrap_or(Mode::Auto)).map(|()| tools);
    }
    let choice = fields.require_object("tool_choice")?;
    let (names, mode) = if choice.require::<String>("type")? == "allowed_tools" {
        let list = if endpoint == Endpoint::Chat { choice.require_object("allowed_tools")? } else { choice };
        let names = list
            .objects("tools", TOOLS_MAX)?
            .filter_map(|entry| entry.and_then(|entry| named(entry, endpoint)).transpose());
        (names.collect::<Result<_, _>>()?, list.require("mode")?)
    } else {
        tools.is_parallel = false;
        let hosted = choice.invalid("type", "is a hosted tool, which this server does not have");
        (vec![named(choice, endpoint)?.ok_or(hosted)?], Mode::Required)
    };
    tools.restrict(&names)?;
    tools.set_mode(mode).map(|()| tools)
}

/// The name by which the model knows the tool that has this `name` and `namespace`.
pub fn full_name(fields: &Fields<'_>) -> Result<String, ApiError> {
    Ok(join_name(fields.get::<String>("namespace")?.as_deref(), &fields.require::<String>("name")?))
}

pub fn join_name(namespace: Option<&str>, name: &str) -> String {
    namespace.map_or_else(|| name.into(), |namespace| format!("{namespace}.{name}"))
}

/// The tool that a choice names, and the fields that name it. `None` for a hosted tool.
fn named(entry: Fields<'_>, endpoint: Endpoint) -> Result<Option<(String, Fields<'_>)>, ApiError> {
    let fields = match entry.get::<String>("type")?.as_deref() {
        _ if endpoint == Endpoint::Chat => function(&entry)?,
        None | Some("function" | "custom") => entry,
        Some(_) => return Ok(None),
    };
    Ok(Some((full_name(&fields)?, fields)))
}

/// The chat API keeps a function's fields in an object of their own.
fn function<'a>(entry: &Fields<'a>) -> Result<Fields<'a>, ApiError> {
    if entry.get::<String>("type")?.is_some_and(|kind| kind != "function") {
        return Err(entry.invalid("type", "only functions are supported"));
    }
    entry.require_object("function")
}
