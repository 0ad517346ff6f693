//! Log-probabilities, in the two forms that OpenAI's APIs have for them.
//!
//! Each token's are turned into JSON text as it comes. A long reply would otherwise stall every other stream at its
//! end, and take twenty times its size in memory.

use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Map, Value, json};
use standfast_models::text::Text;

use crate::request::Api;

#[derive(Serialize)]
#[serde(untagged)]
pub enum Logprobs {
    Chat { content: Vec<Box<RawValue>>, refusal: () },
    Text { tokens: Vec<String>, token_logprobs: Vec<f64>, top_logprobs: Vec<Box<RawValue>>, text_offset: Vec<usize> },
}

impl Logprobs {
    pub fn new(api: Api) -> Self {
        match api {
            Api::Chat => Self::Chat { content: vec![], refusal: () },
            Api::Text => {
                Self::Text { tokens: vec![], token_logprobs: vec![], top_logprobs: vec![], text_offset: vec![] }
            }
        }
    }

    /// `offset` counts the characters of the reply's tokens, and is moved past this one.
    pub fn push(&mut self, text: &Text, chosen: (u32, f32), likeliest: &[(u32, f32)], offset: &mut usize) {
        let raw = |value: Value| to_raw_value(&value).expect("a value is valid JSON");
        match self {
            Self::Chat { content, .. } => {
                let entry = |&(token, logprob): &(u32, f32)| json!({"token": name(text, token), "logprob": logprob, "bytes": text.token_bytes(token)});
                let mut chosen = entry(&chosen);
                chosen["top_logprobs"] = likeliest.iter().map(entry).collect();
                content.push(raw(chosen));
            }
            Self::Text { tokens, token_logprobs, top_logprobs, text_offset } => {
                tokens.push(name(text, chosen.0));
                token_logprobs.push(chosen.1.into());
                // The likeliest tokens, and then the chosen one if it is not among them.
                let top =
                    likeliest.iter().chain([&chosen]).map(|&(token, logprob)| (name(text, token), logprob.into()));
                top_logprobs.push(raw(top.collect::<Map<_, _>>().into()));
                text_offset.push(*offset);
                let bytes = if text.is_control(chosen.0) { Vec::new() } else { text.token_bytes(chosen.0) };
                *offset += bytes.iter().filter(|byte| !(0x80..0xC0).contains(*byte)).count();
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
