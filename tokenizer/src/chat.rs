//! The input and the output of a chat template.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::tools::CallFormat;

/// What a chat template is given.
pub struct Chat {
    pub messages: Vec<Value>,
    pub tools: Vec<Value>,
    pub variables: Map<String, Value>,
    pub ending: Ending,
    /// How much the model is to reason, in OpenAI's words.
    pub effort: Option<String>,
}

/// How the prompt ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// With the start of the assistant's turn.
    NewTurn,
    /// With the end of the last message's turn.
    Closed,
    /// With the last message's text, which the reply continues.
    Open,
}

/// A chat as its template writes it, with the messages' own special tokens escaped.
pub struct RenderedChat {
    pub text: String,
    pub calls: CallFormat,
    pub reasoning: Reasoning,
    pub ending: Ending,
}

/// Whether a reply begins with reasoning.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reasoning {
    #[default]
    Never,
    /// The reply has reasoning if it begins with the opening marker.
    Possible,
    /// The prompt ends with the opening marker.
    Begun,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum ReasoningFormat {
    #[default]
    Think,
    Gemma,
    /// The whole reply is a row of messages, each with a header that names its channel.
    Harmony,
}

impl ReasoningFormat {
    pub fn of(calls: CallFormat) -> Self {
        match calls {
            CallFormat::Gemma => Self::Gemma,
            CallFormat::Harmony => Self::Harmony,
            _ => Self::Think,
        }
    }

    /// What opens reasoning, and what closes it.
    pub fn markers(self) -> &'static [&'static str; 2] {
        match self {
            Self::Think => &["<think>", "</think>"],
            Self::Gemma => &["<|channel>thought", "<channel|>"],
            Self::Harmony => &["<|channel|>analysis<|message|>", "<|end|>"],
        }
    }
}
