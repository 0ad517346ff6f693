#[cfg(test)]
mod comparison;

use std::collections::BTreeMap;
use std::sync::OnceLock;
use std::time::Duration;

use minijinja::{Error, ErrorKind, Value, context};

use crate::chat::{Chat, Ending, Reasoning, ReasoningFormat};
use crate::escape::END_MARK;
use crate::history;
use crate::jinja::{Limits, Program};
use crate::tools::{self, CallFormat};
use crate::turns::{self, Quirks};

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
    quirks: OnceLock<Quirks>,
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
        Ok(Self { source, program, calls, reasons, switches, quirks: OnceLock::new() })
    }

    pub fn render(&self, mut chat: Chat) -> Result<(String, Reasoning), Error> {
        let switch = chat.variables.get(THINKING_SWITCHES[0]).and_then(serde_json::Value::as_bool);
        if let Some(switch) = switch {
            self.switches.iter().for_each(|&name| _ = chat.variables.entry(name).or_insert(switch.into()));
        }
        let begins_reply = chat.ending == Ending::NewTurn;
        let skips_thinking = switch == Some(false) && begins_reply;
        let format = self.calls.map(ReasoningFormat::of).unwrap_or_default();
        let effort = if skips_thinking { Some("none") } else { chat.effort.as_deref() };
        if let Some(level) = effort.and_then(harmony_level).filter(|_| format == ReasoningFormat::Harmony) {
            chat.variables.entry("reasoning_effort").or_insert(level.into());
        }
        if chat.ending == Ending::Open {
            return self.render_open(chat, format);
        }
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

    /// Renders a chat up to the end of its last message's text.
    fn render_open(&self, chat: Chat, format: ReasoningFormat) -> Result<(String, Reasoning), Error> {
        let mut chat = self.adapt(chat);
        let hidden = || Error::new(ErrorKind::InvalidOperation, "it does not show the message that is to be continued");
        let Some(serde_json::Value::String(content)) = chat.messages.last_mut().map(|last| &mut last["content"]) else {
            return Err(hidden());
        };
        let [opened, closed] = format.markers().map(|marker| content.rfind(marker));
        *content += END_MARK;
        let mut text = self.run(&chat)?;
        text.truncate(text.find(END_MARK).ok_or_else(hidden)?);
        Ok((text, if self.reasons && opened > closed { Reasoning::Begun } else { Reasoning::Never }))
    }

    fn adapt(&self, mut chat: Chat) -> Chat {
        let is_plain = chat.tools.is_empty() && turns::are_plain(&chat.messages);
        let quirks = if is_plain { Quirks::default() } else { *self.quirks.get_or_init(|| self.try_quirks()) };
        let messages = turns::place_system_messages(chat.messages, quirks, !chat.tools.is_empty());
        let messages = match self.calls {
            Some(format) => history::adapt(format, &self.source, messages, &chat.tools),
            None => {
                let (mut messages, tools) = (tools::calls_to_text(messages), std::mem::take(&mut chat.tools));
                // In the first message that is shown, whatever its role, because some templates refuse a system message.
                let first = messages.iter_mut().find(|message| message["role"] != "system" || !quirks.drops_system);
                first.into_iter().filter(|_| !tools.is_empty()).for_each(|message| tools::describe_in(message, &tools));
                messages
            }
        };
        Chat { messages: turns::join_user_messages(messages, quirks), ..chat }
    }

    fn try_quirks(&self) -> Quirks {
        Quirks::by_trial(|messages| {
            let (tools, variables) = Default::default();
            self.run(&Chat { messages, tools, variables, ending: Ending::NewTurn, effort: None }).ok()
        })
    }

    fn run(&self, Chat { messages, tools, variables, ending, .. }: &Chat) -> Result<String, Error> {
        let (values, bytes) = measure(messages.iter().chain(tools).chain(variables.values()));
        let (tools, variables) = (Some(tools).filter(|tools| !tools.is_empty()), Value::from_serialize(variables));
        let time_for_size = Duration::from_nanos(TIME_NS_PER_VALUE * values as u64 + TIME_NS_PER_BYTE * bytes as u64);
        let limits = Limits {
            steps: STEPS_MAX.min(STEPS + STEPS_PER_VALUE * values as u64),
            bytes: OUTPUT_BYTES + OUTPUT_GROWTH * bytes + OUTPUT_BYTES_PER_VALUE * values,
            processor_time: TIME_MAX.min(TIME + time_for_size),
        };
        let add_generation_prompt = *ending == Ending::NewTurn;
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
