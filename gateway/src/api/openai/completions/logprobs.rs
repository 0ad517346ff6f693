//! Log-probabilities, in the two forms that OpenAI's APIs have for them. Both are lists with an entry for each token.

use serde::ser::SerializeMap;
use serde::{Serialize, Serializer};
use serde_json::{Map, Value, json};
use standfast_tokenizer::Tokenizer;

use crate::api::openai::Endpoint;
use crate::engine::TokenLogprobs;

#[derive(Clone, Copy)]
pub enum Column {
    Content,
    Tokens,
    TokenLogprobs,
    TopLogprobs,
    TextOffset,
}

/// One token's entry in one list.
pub struct Entry<'a> {
    pub column: Column,
    pub tokenizer: &'a Tokenizer,
    pub logprobs: &'a TokenLogprobs,
}

/// One token's log-probabilities, in the form that a stream's event has.
pub struct Logprobs<'a> {
    pub endpoint: Endpoint,
    pub tokenizer: &'a Tokenizer,
    pub logprobs: TokenLogprobs,
}

#[derive(Serialize)]
struct ChatToken {
    token: String,
    logprob: f64,
    bytes: Vec<u8>,
    #[serde(skip_serializing_if = "Option::is_none")]
    top_logprobs: Option<Vec<ChatToken>>,
}

/// An endpoint's lists, each with the JSON that comes before its first entry, and the JSON after the last list.
pub fn columns(endpoint: Endpoint) -> (&'static [(&'static str, Column)], &'static str) {
    const TEXT: [(&str, Column); 4] = [
        (r#"{"tokens":["#, Column::Tokens),
        (r#"],"token_logprobs":["#, Column::TokenLogprobs),
        (r#"],"top_logprobs":["#, Column::TopLogprobs),
        (r#"],"text_offset":["#, Column::TextOffset),
    ];
    match endpoint {
        Endpoint::Text => (&TEXT, "]}"),
        _ => (&[(r#"{"content":["#, Column::Content)], r#"],"refusal":null}"#),
    }
}

impl Serialize for Logprobs<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let list = |column| [Entry { column, tokenizer: self.tokenizer, logprobs: &self.logprobs }];
        let mut lists = serializer.serialize_map(None)?;
        if self.endpoint == Endpoint::Text {
            lists.serialize_entry("tokens", &list(Column::Tokens))?;
            lists.serialize_entry("token_logprobs", &list(Column::TokenLogprobs))?;
            lists.serialize_entry("top_logprobs", &list(Column::TopLogprobs))?;
            lists.serialize_entry("text_offset", &list(Column::TextOffset))?;
        } else {
            lists.serialize_entry("content", &list(Column::Content))?;
            lists.serialize_entry("refusal", &())?;
        }
        lists.end()
    }
}

impl Serialize for Entry<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self { column, tokenizer, logprobs } = *self;
        let chosen = logprobs.logprob.map(|logprob| (logprobs.token, logprob));
        match column {
            Column::Content => {
                let describe = |&(token, logprob): &(u32, f32)| {
                    let bytes = tokenizer.token_bytes(token);
                    ChatToken { token: name(&bytes), logprob: logprob.into(), bytes, top_logprobs: None }
                };
                let top_logprobs = Some(logprobs.top.iter().map(describe).collect());
                let chosen = describe(&chosen.expect("a chat's reply follows a prompt"));
                ChatToken { top_logprobs, ..chosen }.serialize(serializer)
            }
            Column::Tokens => name(&tokenizer.token_bytes(logprobs.token)).serialize(serializer),
            Column::TokenLogprobs => logprobs.logprob.map(f64::from).serialize(serializer),
            Column::TopLogprobs => {
                // The likeliest tokens, and then the chosen one if it is not among them.
                let named =
                    |&(token, logprob): &(u32, f32)| (name(&tokenizer.token_bytes(token)), Value::from(logprob));
                let top = logprobs.top.iter().chain(&chosen).map(named);
                chosen.map(|_| top.collect::<Map<_, _>>()).serialize(serializer)
            }
            Column::TextOffset => logprobs.text_offset.serialize(serializer),
        }
    }
}

/// An entry of vLLM's `prompt_logprobs`: the prompt's token, then the `top` likeliest. `recorded` has that token, and
/// then all alternatives that the journal has. The rank of a token beyond those is not known.
pub fn prompt_entry(recorded: &[(u32, f32)], top: usize, tokenizer: &Tokenizer) -> Map<String, Value> {
    let describe = |&(token, logprob): &(u32, f32)| {
        let rank = recorded[1..].iter().position(|&(other, _)| other == token).map(|index| index + 1);
        let text = String::from_utf8_lossy(&tokenizer.token_bytes(token)).into_owned();
        (token.to_string(), json!({"logprob": logprob, "rank": rank, "decoded_token": text}))
    };
    recorded.iter().take(1 + top).map(describe).collect()
}

/// A token that is not valid UTF-8 is written as OpenAI does, such as `bytes:\xe2\x80`.
fn name(bytes: &[u8]) -> String {
    let escaped = |_| bytes.iter().fold("bytes:".to_owned(), |name, byte| format!("{name}\\x{byte:02x}"));
    str::from_utf8(bytes).map_or_else(escaped, String::from)
}
