//! Log-probabilities, in the two forms that OpenAI's APIs have for them.
//!
//! Each token's are turned into JSON text as it comes. A long reply would otherwise stall every other stream at its
//! end, and take twenty times its size in memory.

use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Map, Value, json};
use standfast_models::text::Text;

use crate::choice::Score;
use crate::request::Api;

#[derive(Serialize)]
#[serde(untagged)]
pub enum Logprobs {
    Chat {
        content: Vec<Box<RawValue>>,
        refusal: (),
    },
    Text {
        tokens: Vec<String>,
        token_logprobs: Vec<Option<f64>>,
        top_logprobs: Vec<Box<RawValue>>,
        text_offset: Vec<usize>,
    },
}

impl Logprobs {
    pub fn new(api: Api) -> Self {
        match api {
            Api::Text => {
                Self::Text { tokens: vec![], token_logprobs: vec![], top_logprobs: vec![], text_offset: vec![] }
            }
            _ => Self::Chat { content: vec![], refusal: () },
        }
    }

    pub fn push(&mut self, text: &Text, score: &Score) {
        let raw = |value: Value| to_raw_value(&value).expect("a value is valid JSON");
        let chosen = score.logprob.map(|logprob| (score.token, logprob));
        match self {
            Self::Chat { content, .. } => {
                let entry = |&(token, logprob): &(u32, f32)| json!({"token": name(text, token), "logprob": logprob, "bytes": text.token_bytes(token)});
                let mut chosen = entry(&chosen.expect("a chat's reply follows a prompt"));
                chosen["top_logprobs"] = score.likeliest.iter().map(entry).collect();
                content.push(raw(chosen));
            }
            Self::Text { tokens, token_logprobs, top_logprobs, text_offset } => {
                tokens.push(name(text, score.token));
                token_logprobs.push(score.logprob.map(f64::from));
                // The likeliest tokens, and then the chosen one if it is not among them.
                let top =
                    score.likeliest.iter().chain(&chosen).map(|&(token, logprob)| (name(text, token), logprob.into()));
                top_logprobs.push(raw(chosen.map(|_| top.collect::<Map<_, _>>()).into()));
                text_offset.push(score.text_offset);
            }
        }
    }
}

/// A token that is no whole text is written as OpenAI does, such as `bytes:\xe2\x80`.
fn name(text: &Text, token: u32) -> String {
    String::from_utf8(text.token_bytes(token)).unwrap_or_else(|error| {
        error.as_bytes().iter().fold("bytes:".to_owned(), |name, byte| format!("{name}\\x{byte:02x}"))
    })
}
