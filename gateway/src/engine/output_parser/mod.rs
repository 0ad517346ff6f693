//! Divides a reply's text into reasoning, content and tool calls.
//!
//! It reads one character at a time, so the result does not depend on where the tokens end. Text that looks like a call
//! at first and turns out not to be one becomes content, exactly as it was written.

mod gemma;
mod harmony;
mod scanner;
#[cfg(test)]
mod tests;
mod text;
mod tool_call;
mod xml;

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use standfast_grammar::{CallSyntax, CallTracker, Layout, ParameterTypes, ReasoningMode};
use standfast_tokenizer::{CallFormat, Reasoning, ReasoningFormat};

use self::harmony::{Body, Header};
use self::scanner::{Found, Scanner};
use self::tool_call::{Step, ToolCallParser};

/// What a reply may have besides content.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct OutputSyntax {
    pub reasoning: Reasoning,
    #[serde(default)]
    pub reasoning_format: ReasoningFormat,
    pub calls: Option<ToolCallOptions>,
    /// If the reply must match a schema, the field that the schema came from.
    pub grammar_param: Option<String>,
    /// The first token carries a space that is no part of the text.
    pub drops_first_space: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct ToolCallOptions {
    pub format: CallFormat,
    pub names: Vec<String>,
    /// For each name, if the format needs them.
    #[serde(default)]
    pub types: Vec<ParameterTypes>,
    pub is_parallel: bool,
    /// No call follows content, so a marker in an answer's strings is text.
    #[serde(default)]
    pub is_only_at_start: bool,
    pub is_required: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Delta {
    Reasoning(String),
    Content(String),
    /// Begins a call to this function.
    Call(String),
    Arguments(String),
}

pub struct OutputParser {
    syntax: Arc<OutputSyntax>,
    state: State,
    scanner: Scanner,
    /// Follows calls as the executor does. An opener inside a string of a rejected call must not begin a new call,
    /// since the executor would not constrain that one to JSON.
    tracker: Option<CallTracker>,
    calls: usize,
    deltas: Vec<Delta>,
}

enum State {
    /// Only blanks have come so far, so reasoning may still begin.
    Opening,
    Thinking {
        has_begun: bool,
    },
    /// Only reasoning and blanks have come so far.
    Beginning {
        follows_reasoning: bool,
    },
    Header(Header),
    Prose,
    Calling(Box<ToolCallParser>),
    BetweenCalls,
    /// The reply has made the only call that it may.
    Done,
}

impl OutputSyntax {
    /// Whether the tokens that mark reasoning and calls are decoded as text, even if they are special tokens.
    pub fn has_markers(&self) -> bool {
        self.grammar_param.is_some() || self.calls.is_some() || self.reasoning != Reasoning::Never || self.is_harmony()
    }

    fn is_harmony(&self) -> bool {
        self.reasoning_format == ReasoningFormat::Harmony
    }

    /// Tells the executor where a call begins, so that it constrains to JSON all that an [`OutputParser`] reads as
    /// arguments. `None` if the parser itself writes the JSON.
    pub fn call_syntax(&self) -> Option<CallSyntax> {
        let format = self.calls.as_ref()?.format;
        let usual = format.openers()[0];
        let (layout, opener) = match format {
            CallFormat::Tagged => (Layout::Single, usual),
            CallFormat::Bare => (Layout::Bare, usual),
            CallFormat::Listed | CallFormat::Phi => (Layout::List, usual),
            CallFormat::Named => (Layout::Named, usual),
            CallFormat::Granite => (Layout::LooseList, "<tool_call>"),
            CallFormat::Harmony => (Layout::Addressed, harmony::END),
            CallFormat::Xml | CallFormat::Gemma => return None,
        };
        let reasoning = match self.reasoning {
            Reasoning::Never => ReasoningMode::Never,
            Reasoning::Possible => ReasoningMode::Possible,
            Reasoning::Begun => ReasoningMode::Begun,
        };
        Some(CallSyntax { opener: opener.into(), layout, reasoning })
    }
}

impl OutputParser {
    pub fn new(syntax: Arc<OutputSyntax>) -> Self {
        let state = match syntax.reasoning {
            _ if syntax.is_harmony() => State::Header(Header::default()),
            Reasoning::Possible => State::Opening,
            Reasoning::Begun => State::Thinking { has_begun: false },
            Reasoning::Never => State::Beginning { follows_reasoning: false },
        };
        // A bare call cannot follow a rejected one.
        let tracker = syntax.call_syntax().filter(|calls| calls.layout != Layout::Bare).map(CallTracker::new);
        Self { syntax, state, scanner: Scanner::default(), tracker, calls: 0, deltas: Vec::new() }
    }

    /// Whether it holds nothing back, and would go on exactly like a new parser after [`Self::skip`].
    pub fn is_clear(&self) -> bool {
        let is_tracker_clear = self.tracker.as_ref().is_none_or(CallTracker::is_clear);
        matches!(self.state, State::Prose) && self.scanner.is_clear() && is_tracker_clear && self.calls == 0
    }

    pub fn skip(&mut self) {
        self.tracker.iter_mut().for_each(CallTracker::skip);
        self.state = State::Prose;
    }

    pub fn is_thinking(&self) -> bool {
        matches!(self.state, State::Thinking { .. })
    }

    pub fn is_done(&self) -> bool {
        matches!(self.state, State::Done)
    }

    pub fn is_in_arguments(&self) -> bool {
        matches!(&self.state, State::Calling(call) if call.is_in_arguments())
    }

    pub fn push(&mut self, text: &str) -> Vec<Delta> {
        for character in text.chars() {
            self.tracker.iter_mut().for_each(|tracker| tracker.follow(character));
            self.take(character);
        }
        std::mem::take(&mut self.deltas)
    }

    /// Releases what it has held back. Call it at the end of the reply.
    pub fn flush(&mut self) -> Option<Delta> {
        let held = self.scanner.flush();
        let is_calling = self.calls > 0 || self.syntax.calls.as_ref().is_some_and(|calls| calls.is_required);
        let delta = match &self.state {
            State::Thinking { has_begun: false } => Delta::Reasoning(held.trim().into()),
            State::Thinking { .. } => Delta::Reasoning(held.trim_end().into()),
            State::Prose => Delta::Content(held),
            State::Header(_) => return None,
            // The start of a call that was cut short.
            _ if is_calling => return None,
            State::Beginning { follows_reasoning: true } | State::BetweenCalls => {
                Delta::Content(held.trim_start().into())
            }
            State::Calling(call) => Delta::Content(call.pending_text().into()),
            State::Opening | State::Beginning { .. } | State::Done => Delta::Content(held),
        };
        Some(delta).filter(|delta| !delta.text().is_empty())
    }

    fn take(&mut self, character: char) {
        if let State::Header(header) = &mut self.state {
            match header.take(character, self.syntax.calls.as_ref().map_or(&[][..], |calls| &calls.names)) {
                None => {}
                Some(Body::Reasoning) => self.state = State::Thinking { has_begun: false },
                Some(Body::Content) => self.state = State::Prose,
                Some(Body::Arguments { name }) => {
                    self.state = State::Calling(ToolCallParser::addressed_to(name).into())
                }
                Some(Body::Plain(text)) => {
                    self.state = State::Prose;
                    Delta::Content(text).add_to(&mut self.deltas);
                }
            }
            return;
        }
        if let State::Calling(call) = &mut self.state {
            let calls = self.syntax.calls.as_ref().expect("only then is there a call");
            match call.take(character, calls, &mut self.deltas) {
                Step::GoesOn => {}
                Step::Ended => {
                    self.calls += 1;
                    self.state = if calls.is_parallel { State::BetweenCalls } else { State::Done };
                }
                Step::IsNoCall(text) => {
                    self.state = State::Prose;
                    Delta::Content(text).add_to(&mut self.deltas);
                    self.take(character);
                }
            }
            return;
        }
        match self.scanner.take(character, self.markers()) {
            Found::Nothing => {}
            Found::Marker { blanks, marker } => self.take_marker(blanks, marker),
            Found::Text { text, rest } => {
                self.take_text(text);
                rest.chars().for_each(|character| self.take(character));
            }
        }
    }

    /// The markers that can end the current state.
    fn markers(&self) -> &'static [&'static str] {
        use CallFormat::{Bare, Gemma, Granite, Listed, Phi, Tagged, Xml};
        let (calls, has_grammar) = (self.syntax.calls.as_ref(), self.syntax.grammar_param.is_some());
        match (&self.state, calls.map(|calls| calls.format)) {
            (State::Opening, _) => &self.syntax.reasoning_format.markers()[..1],
            (State::Done, _) => &[],
            (State::Thinking { .. } | State::Prose, _) if self.syntax.is_harmony() && self.is_in_rejected_call() => &[],
            (State::Thinking { .. }, _) => &self.syntax.reasoning_format.markers()[1..],
            // A grammar has the reply end with its final message.
            _ if self.syntax.is_harmony() && !has_grammar => &[harmony::END],
            _ if self.syntax.is_harmony() => &[],
            (_, None) | (State::Prose, Some(Bare)) => &[],
            (State::Prose, _) if self.is_in_rejected_call() || calls.is_some_and(|calls| calls.is_only_at_start) => &[],
            (State::BetweenCalls, Some(Xml)) if !has_grammar => &["<tool_call>", "</tool_call>", "<function="],
            (State::BetweenCalls, Some(Tagged | Xml)) => &["<tool_call>", "</tool_call>"],
            (State::BetweenCalls, Some(Bare)) => &["<|python_tag|>", "{", ",", ";"],
            (State::BetweenCalls, Some(Listed)) => &["[TOOL_CALLS]", "{", ",", "]"],
            (State::BetweenCalls, Some(Granite)) => &["<|tool_call|>", "<tool_call>", "{", ",", "]"],
            (State::BetweenCalls, Some(Phi)) => &["<|tool_call|>", "<|/tool_call|>", "{", ",", "]"],
            (State::BetweenCalls, Some(Gemma)) => &["<|tool_call>", "<tool_call|>", "<|tool_response>"],
            (_, Some(Bare)) => &["<|python_tag|>", "{"],
            // Qwen3-Coder sometimes leaves the first out. A grammar would not see that call begin.
            (_, Some(Xml)) if !has_grammar => &["<tool_call>", "<function="],
            (_, Some(format)) => format.openers(),
        }
    }

    fn is_in_rejected_call(&self) -> bool {
        self.tracker.as_ref().is_some_and(CallTracker::is_in_call)
    }

    fn take_marker(&mut self, blanks: String, marker: &'static str) {
        let format = self.syntax.calls.as_ref().map(|calls| calls.format);
        let follows_reasoning = matches!(self.state, State::Beginning { follows_reasoning: true });
        let blanks = if follows_reasoning { String::new() } else { blanks };
        match (marker, format) {
            (harmony::END, _) => self.state = State::Header(Header::default()),
            _ if matches!(self.state, State::Opening) => self.state = State::Thinking { has_begun: false },
            // After Phi's list, as after reasoning, blanks are dropped and only an opener begins a call.
            _ if self.is_thinking() || marker == "<|/tool_call|>" => {
                self.state = State::Beginning { follows_reasoning: true }
            }
            // The model waits for the results.
            ("<|tool_response>", _) => self.state = State::Done,
            ("</tool_call>" | "<tool_call|>" | "," | ";" | "]", _) | (_, None) => {}
            ("{" | "<function=", Some(format)) => {
                let format = if marker == "{" { CallFormat::Bare } else { format };
                self.state = State::Calling(ToolCallParser::new(blanks, format).into());
                marker.chars().for_each(|character| self.take(character));
            }
            (_, Some(format)) => self.state = State::Calling(ToolCallParser::new(blanks + marker, format).into()),
        }
    }

    fn take_text(&mut self, text: String) {
        let delta = match self.state {
            State::Opening => {
                self.state = State::Beginning { follows_reasoning: false };
                return text.chars().for_each(|character| self.take(character));
            }
            State::Thinking { has_begun } => Delta::Reasoning(if has_begun { text } else { text.trim_start().into() }),
            State::Beginning { follows_reasoning: true } | State::BetweenCalls
                if text.trim_ascii_start().is_empty() =>
            {
                return;
            }
            State::Beginning { follows_reasoning: true } | State::BetweenCalls => {
                Delta::Content(text.trim_ascii_start().into())
            }
            State::Beginning { .. } | State::Prose => Delta::Content(text),
            State::Header(_) | State::Calling(_) | State::Done => return,
        };
        self.state = if self.is_thinking() { State::Thinking { has_begun: true } } else { State::Prose };
        delta.add_to(&mut self.deltas);
    }
}

impl Delta {
    pub fn text(&self) -> &str {
        let (Self::Reasoning(text) | Self::Content(text) | Self::Call(text) | Self::Arguments(text)) = self;
        text
    }

    /// Appends it to `deltas`, merging it with the last one if that is text of the same kind.
    pub fn add_to(self, deltas: &mut Vec<Self>) {
        match (deltas.last_mut(), self) {
            (_, delta) if delta.text().is_empty() => {}
            (Some(Self::Reasoning(text)), Self::Reasoning(more))
            | (Some(Self::Content(text)), Self::Content(more))
            | (Some(Self::Arguments(text)), Self::Arguments(more)) => *text += &more,
            (_, delta) => deltas.push(delta),
        }
    }
}
