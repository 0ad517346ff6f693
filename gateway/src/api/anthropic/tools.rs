//! A request's tools, and the changes to them in the course of its conversation.
//!
//! A deferred tool is described where the conversation first refers to it, and not among the other tools. So loading
//! one leaves the earlier prompt as it was.

use std::collections::HashSet;

use serde::Deserialize;

use crate::api::fields::Fields;
use crate::api::grammar::SCHEMAS_MAX;
use crate::api::tools::{Mode, TOOLS_MAX, Tool, Tools};
use crate::error::ApiError;

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Choice {
    Auto,
    Any,
    Tool,
    None,
}

pub struct ToolSet {
    tools: Tools,
    /// The deferred tools that have been described.
    loaded: HashSet<String>,
    /// Of all definitions, in `tools` and in messages.
    bytes: usize,
}

impl ToolSet {
    pub fn parse(fields: &Fields<'_>) -> Result<Self, ApiError> {
        fields.limit_size("tools", SCHEMAS_MAX)?;
        let (mut tools, mut has_hosted_search) = (Tools::default(), false);
        for entry in fields.objects("tools", TOOLS_MAX)? {
            let entry = entry?;
            has_hosted_search |= entry.get::<String>("type")?.is_some_and(|kind| kind.starts_with("tool_search"));
            if let Some(tool) = function(&entry)? {
                tools.add(Tool { is_deferred: entry.flag("defer_loading")?, ..tool }, &entry)?;
            }
        }
        // That search is left out, so nothing would load them.
        tools.all.iter_mut().for_each(|tool| tool.is_deferred &= !has_hosted_search);
        Ok(Self { tools, loaded: HashSet::new(), bytes: fields.raw("tools").map_or(0, |raw| raw.get().len()) })
    }

    /// What the model reads in place of a reference to this tool.
    pub fn load(&mut self, name: &str) -> String {
        let deferred = self.tools.all.iter().find(|tool| tool.name == name && tool.is_deferred);
        match deferred.filter(|_| self.loaded.insert(name.into())) {
            Some(tool) => format!("You can now call this function: {}", tool.describe()),
            None => format!("You can call the function {name}."),
        }
    }

    /// What the model reads in place of a `tool_addition`, whose `tool` is given.
    pub fn add(&mut self, tool: &Fields<'_>) -> Result<String, ApiError> {
        let Some(definition) = tool.object("definition")? else {
            return Ok(self.load(&tool.require::<String>("name")?));
        };
        self.bytes += tool.raw("definition").map_or(0, |raw| raw.get().len());
        if self.bytes as u64 > SCHEMAS_MAX.0 {
            return Err(tool.invalid("definition", format!("all tools together may take {SCHEMAS_MAX}")));
        }
        let Some(added) = function(&definition)? else { return Ok(String::new()) };
        let name = added.name.clone();
        self.tools.all.retain(|earlier| earlier.name != name);
        self.loaded.remove(&name);
        self.tools.add(Tool { is_deferred: true, ..added }, &definition)?;
        Ok(self.load(&name))
    }

    pub fn choose(self, fields: &Fields<'_>) -> Result<Tools, ApiError> {
        let mut tools = Tools { is_parallel: true, ..self.tools };
        let Some(choice) = fields.object("tool_choice")? else { return Ok(tools) };
        tools.is_parallel = !choice.flag("disable_parallel_tool_use")?;
        let mode = match choice.require("type")? {
            Choice::Auto => Mode::Auto,
            Choice::Any => Mode::Required,
            Choice::None => Mode::None,
            Choice::Tool => {
                tools.is_parallel = false;
                tools.restrict(&[(choice.require("name")?, choice)])?;
                Mode::Required
            }
        };
        tools.set_mode(mode).map(|()| tools)
    }
}

/// `None` for a tool that is hosted, or whose schema only Anthropic's models know.
fn function(entry: &Fields<'_>) -> Result<Option<Tool>, ApiError> {
    let is_function = entry.get::<String>("type")?.is_none_or(|kind| kind == "custom");
    is_function.then(|| Tool::parse(entry, "input_schema")).transpose()
}
