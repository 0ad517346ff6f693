//! The tools that a request offers the model, whichever dialect it came in.

use serde_json::{Map, Value, json};
use standfast_grammar::ParameterTypes;
use standfast_tokenizer::CallFormat;

use crate::engine::ToolCallOptions;

#[derive(Default)]
pub struct Tools {
    pub all: Vec<Tool>,
    pub is_required: bool,
    pub is_parallel: bool,
}

pub struct Tool {
    pub name: String,
    pub description: Option<String>,
    pub parameters: Option<Map<String, Value>>,
    pub is_strict: bool,
    pub is_allowed: bool,
}

impl Tools {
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
        let describe = |Tool { name, description, parameters, .. }: &Tool| {
            let parameters = parameters.clone().map_or(json!({"type": "object", "properties": {}}), Value::Object);
            let description = description.as_deref().unwrap_or_default();
            json!({"type": "function", "function": {"name": name, "description": description, "parameters": parameters}})
        };
        self.allowed().map(describe).collect()
    }
}
