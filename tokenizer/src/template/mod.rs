#[cfg(test)]
mod comparison;

use std::collections::BTreeMap;
use std::sync::OnceLock;
use std::time::Duration;

use minijinja::{Error, Value, context};
use serde_json::json;

use crate::chat::{Chat, Reasoning, ReasoningFormat};
use crate::history;
use crate::jinja::{Limits, Program};
use crate::tools::{self, CallFormat};

/// A template's steps, for any chat and for each value in it. Real ones need a small fraction of this.
const STEPS: u64 = 100_000;
const STEPS_PER_VALUE: u64 = 1000;
const STEPS_MAX: u64 = 20_000_000;
/// What it may write or keep in one value, beyond some times the chat's own text.
const OUTPUT_BYTES: usize = 1 << 20;
const OUTPUT_GROWTH: usize = 4;
const OUTPUT_BYTES_PER_VALUE: usize = 256;
/// Its processor time. For a chat small enough to be rendered on the serving thread, that is less than a hang.
const TIME: Duration = Duration::from_millis(250);
const TIME_NS_PER_VALUE: u64 = 50_000;
const TIME_NS_PER_BYTE: u64 = 100;
const TIME_MAX: Duration = Duration::from_secs(5);
/// The variables by which templates turn thinking on and off.
const THINKING_SWITCHES: [&str; 2] = ["enable_thinking", "thinking"];

/// A chat template, and what a chat needs so that the template loses nothing of it.
pub struct ChatTemplate {
    source: String,
    program: Program,
    pub calls: Option<CallFormat>,
    reasons: bool,
    /// Those of [`THINKING_SWITCHES`] that it reads.
    switches: Vec<&'static str>,
    /// Found by trying, when it first matters.
    systems: OnceLock<SystemMessages>,
}

/// How many of them a template shows.
#[derive(Clone, Copy, PartialEq)]
enum SystemMessages {
    None,
    One,
    All,
}

impl ChatTemplate {
    pub fn new(source: &str, named_tokens: &BTreeMap<String, String>) -> Result<Self, Error> {
        // Jinja reads any line ending as a newline. Its `generation` blocks only mark text for training.
        let mut source = source.replace("\r\n", "\n").replace('\r', "\n");
        for (tag, plain) in [("generation", "if true"), ("endgeneration", "endif")] {
            for (open, close) in [("{%", "%}"), ("{%-", "%}"), ("{%", "-%}"), ("{%-", "-%}")] {
                source = source.replace(&format!("{open} {tag} {close}"), &format!("{open} {plain} {close}"));
            }
        }
        let calls = CallFormat::of_template(&source);
        let reasoning = calls.map(ReasoningFormat::of).unwrap_or_default();
        let reasons = reasoning != ReasoningFormat::Think || source.contains("</think>") || source.contains("<think>");
        let program = Program::compile(&source, named_tokens)?;
        let switches = THINKING_SWITCHES.into_iter().filter(|name| program.reads(name)).collect();
        Ok(Self { source, program, calls, reasons, switches, systems: OnceLock::new() })
    }

    pub fn render(&self, mut chat: Chat) -> Result<(String, Reasoning), Error> {
        let switch = chat.variables.get(THINKING_SWITCHES[0]).and_then(serde_json::Value::as_bool);
        if let Some(switch) = switch {
            self.switches.iter().for_each(|&name| _ = chat.variables.entry(name).or_insert(switch.into()));
        }
        let skips_thinking = switch == Some(false) && chat.add_generation_prompt;
        let format = self.calls.map(ReasoningFormat::of).unwrap_or_default();
        let effort = if skips_thinking { Some("none") } else { chat.effort.as_deref() };
        if let Some(level) = effort.and_then(harmony_level).filter(|_| format == ReasoningFormat::Harmony) {
            chat.variables.entry("reasoning_effort").or_insert(level.into());
        }
        let begins_reply = chat.add_generation_prompt;
        let mut text = self.run(&self.adapt(chat))?;
        // After a message with both text and calls, Gemma 4's template closes the model's turn and opens no other.
        if format == ReasoningFormat::Gemma && begins_reply && text.ends_with("<turn|>\n") {
            text += "<|turn>model\n";
        }
        let [open, close] = *format.markers();
        let reasoning = match text.trim_end() {
            _ if format == ReasoningFormat::Harmony => Reasoning::Possible,
            text if !self.reasons || text.ends_with(close) => Reasoning::Never,
            text if text.ends_with(open) => Reasoning::Begun,
            _ => Reasoning::Possible,
        };
        // Where the template cannot turn thinking off, the reply is begun with empty reasoning.
        let ending = match format {
            ReasoningFormat::Think => "\n\n</think>\n\n",
            ReasoningFormat::Gemma => "\n<channel|>",
            ReasoningFormat::Harmony => "<|end|><|start|>assistant",
        };
        Ok(match reasoning {
            Reasoning::Begun if skips_thinking => (text.trim_end().to_owned() + ending, Reasoning::Never),
            Reasoning::Possible if skips_thinking && self.switches.is_empty() => {
                (text + open + ending, Reasoning::Never)
            }
            _ => (text, reasoning),
        })
    }

    fn adapt(&self, mut chat: Chat) -> Chat {
        let systems = || *self.systems.get_or_init(|| self.try_system_messages());
        let is_system = |message: &serde_json::Value| message["role"] == "system";
        if chat.messages.iter().skip(1).any(is_system) && systems() == SystemMessages::One {
            chat.messages = tools::join_system_messages(chat.messages);
        }
        if let Some(format) = self.calls {
            return Chat { messages: history::adapt(format, &self.source, chat.messages, &chat.tools), ..chat };
        }
        let mut messages = tools::calls_to_text(chat.messages);
        if !chat.tools.is_empty() {
            // In the first message that is shown, whatever its role, because some templates refuse a system message.
            let first = messages.iter_mut().find(|message| !is_system(message) || systems() != SystemMessages::None);
            first.into_iter().for_each(|message| tools::describe_in(message, &chat.tools));
        }
        Chat { messages, tools: Vec::new(), ..chat }
    }

    /// A template that raises an error over any system message loses none in silence, and so counts as showing all.
    fn try_system_messages(&self) -> SystemMessages {
        let shown = |roles: &[&str]| {
            let content = |index: usize| format!("Trial message {index}.");
            let messages =
                roles.iter().enumerate().map(|(index, role)| json!({"role": role, "content": content(index)}));
            let (messages, variables) = (messages.collect(), Default::default());
            let text = self
                .run(&Chat { messages, tools: Vec::new(), variables, add_generation_prompt: true, effort: None })
                .ok()?;
            Some((0..roles.len()).all(|index| roles[index] != "system" || text.contains(&content(index))))
        };
        let several: [&[_]; 2] = [&["system", "system", "user"], &["system", "user", "assistant", "system", "user"]];
        match shown(&["system", "user"]) {
            Some(false) => SystemMessages::None,
            Some(true) if several.into_iter().any(|roles| shown(roles) != Some(true)) => SystemMessages::One,
            _ => SystemMessages::All,
        }
    }

    fn run(&self, Chat { messages, tools, variables, add_generation_prompt, .. }: &Chat) -> Result<String, Error> {
        let (values, bytes) = measure(messages.iter().chain(tools).chain(variables.values()));
        let (tools, variables) = (Some(tools).filter(|tools| !tools.is_empty()), Value::from_serialize(variables));
        let time_for_size = Duration::from_nanos(TIME_NS_PER_VALUE * values as u64 + TIME_NS_PER_BYTE * bytes as u64);
        let limits = Limits {
            steps: STEPS_MAX.min(STEPS + STEPS_PER_VALUE * values as u64),
            bytes: OUTPUT_BYTES + OUTPUT_GROWTH * bytes + OUTPUT_BYTES_PER_VALUE * values,
            processor_time: TIME_MAX.min(TIME + time_for_size),
        };
        self.program.run(context! { messages, add_generation_prompt, tools, ..variables }, limits)
    }
}

/// The nearest of the three levels that gpt-oss knows.
fn harmony_level(effort: &str) -> Option<&'static str> {
    match effort {
        "none" | "minimal" | "low" => Some("low"),
        "medium" => Some("medium"),
        "high" | "xhigh" | "max" => Some("high"),
        _ => None,
    }
}

/// How many values there are at any depth, and the bytes of their text.
fn measure<'a>(roots: impl Iterator<Item = &'a serde_json::Value>) -> (usize, usize) {
    let (mut pending, mut values, mut bytes) = (Vec::from_iter(roots), 0, 0);
    while let Some(value) = pending.pop() {
        values += 1;
        bytes += value.as_str().map_or(0, str::len);
        pending.extend(value.as_array().into_iter().flatten());
        for (name, value) in value.as_object().into_iter().flatten() {
            bytes += name.len();
            pending.push(value);
        }
    }
    (values, bytes)
}
