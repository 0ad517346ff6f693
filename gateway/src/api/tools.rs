//! The tools that a request offers the model, whichever dialect it came in.

use serde_json::{Map, Value, json};
use standfast_grammar::{ParameterTypes, WHOLE_PATTERN};
use standfast_tokenizer::CallFormat;

use super::fields::Fields;
use crate::engine::ToolCallOptions;
use crate::error::ApiError;

pub const TOOLS_MAX: usize = 512;
const NAME_BYTES_MAX: usize = 128;

#[derive(Default)]
pub struct Tools {
    pub all: Vec<Tool>,
    pub is_required: bool,
    pub is_parallel: bool,
}

pub struct Tool {
    /// As the model writes it.
    pub name: String,
    pub description: Option<String>,
    pub parameters: Option<Map<String, Value>>,
    pub is_strict: bool,
    pub is_allowed: bool,
    /// The conversation describes it when it is needed, so the template does not list it.
    pub is_deferred: bool,
}

#[derive(Clone, Copy, PartialEq, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    None,
    Auto,
    Required,
}

impl Tool {
    /// `schema` is the dialect's name for the field with the parameters.
    pub fn parse(fields: &Fields<'_>, schema: &str) -> Result<Self, ApiError> {
        let (name, parameters): (_, Option<Map<_, _>>) = (fields.require("name")?, fields.get(schema)?);
        if parameters.as_ref().and_then(|schema| schema.get("type")).is_some_and(|kind| kind != "object") {
            return Err(fields.invalid(schema, "must be the schema of an object"));
        }
        let (description, is_strict) = (fields.get("description")?, fields.flag("strict")?);
        Ok(Self { name, description, parameters, is_strict, is_allowed: true, is_deferred: false })
    }

    /// As the model reads it.
    pub fn describe(&self) -> Value {
        let mut parameters = self.parameters.clone().map_or(json!({"type": "object", "properties": {}}), Value::Object);
        // It is made from a grammar that the description shows.
        if let Some(Value::Object(input)) = parameters.pointer_mut("/properties/input") {
            input.shift_remove(WHOLE_PATTERN);
        }
        json!({"name": self.name, "description": self.description.as_deref().unwrap_or_default(), "parameters": parameters})
    }
}

impl Tools {
    /// `fields` are those that it came from.
    pub fn add(&mut self, tool: Tool, fields: &Fields<'_>) -> Result<(), ApiError> {
        let is_plain = tool.name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-.:/".contains(&byte));
        if !is_plain || !(1..=NAME_BYTES_MAX).contains(&tool.name.len()) {
            let problem = format!("must be 1 to {NAME_BYTES_MAX} ASCII letters, digits or any of _-.:/");
            return Err(fields.invalid("name", problem));
        } else if self.all.iter().any(|other| other.name == tool.name) {
            return Err(fields.invalid("name", "is that of an earlier tool"));
        } else if self.all.len() == TOOLS_MAX {
            return Err(ApiError::invalid("tools", format!("may have at most {TOOLS_MAX} tools in all")));
        }
        self.all.push(tool);
        Ok(())
    }

    /// Allows only the tools with these names, each of which comes with the fields that it is from.
    pub fn restrict(&mut self, names: &[(String, Fields<'_>)]) -> Result<(), ApiError> {
        self.all.iter_mut().for_each(|tool| tool.is_allowed = false);
        for (name, fields) in names {
            let tool = self.all.iter_mut().find(|tool| tool.name == *name);
            let unknown = || fields.invalid("name", "is not that of any of the `tools` that this server can offer");
            tool.ok_or_else(unknown)?.is_allowed = true;
        }
        Ok(())
    }

    pub fn set_mode(&mut self, mode: Mode) -> Result<(), ApiError> {
        self.all.iter_mut().for_each(|tool| tool.is_allowed &= mode != Mode::None);
        self.is_required = mode == Mode::Required;
        if self.is_required && self.allowed().next().is_none() {
            return Err(ApiError::invalid(
                "tool_choice",
                "requires a call, but there is no tool that this server can offer",
            ));
        }
        Ok(())
    }

    pub fn allowed(&self) -> impl Iterator<Item = &Tool> {
        self.all.iter().filter(|tool| tool.is_allowed)
    }

    /// `has_answer` is whether a reply without calls must match a schema.
    pub fn calls(&self, format: CallFormat, has_answer: bool) -> Option<ToolCallOptions> {
        let names: Vec<_> = self.allowed().map(|tool| tool.name.clone()).collect();
        let typed = self.allowed().filter(|_| format == CallFormat::Xml);
        let types = ParameterTypes::of_each(typed.map(|tool| tool.parameters.clone().unwrap_or_default()));
        (!names.is_empty()).then_some(ToolCallOptions {
            format,
            names,
            types,
            // A call ends a reply in Harmony.
            is_parallel: self.is_parallel && format != CallFormat::Harmony,
            is_only_at_start: has_answer,
            is_required: self.is_required,
        })
    }

    /// The tools for the chat template. Those that may not be called are left out, or the model would try to call them.
    pub fn for_template(&self) -> Vec<Value> {
        // A template explains how to call only if it has a tool.
        let lists_all = self.allowed().all(|tool| tool.is_deferred);
        let listed = self.allowed().filter(|tool| lists_all || !tool.is_deferred);
        listed.map(|tool| json!({"type": "function", "function": tool.describe()})).collect()
    }
}
