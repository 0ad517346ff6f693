//! Log-probabilities, in the two forms that OpenAI's APIs have for them.

use serde_json::{Map, Value, json};
use standfast_models::text::Text;

use crate::generation::Piece;

pub fn for_chat(text: &Text, pieces: &[Piece]) -> Value {
    let entry = |&(token, logprob): &(u32, f32)| json!({"token": name(text, token), "logprob": logprob, "bytes": text.token_bytes(token)});
    let content = pieces.iter().map(|piece| {
        let mut chosen = entry(&piece.logprobs[0]);
        chosen["top_logprobs"] = piece.logprobs[1..].iter().map(entry).collect();
        chosen
    });
    json!({"content": content.collect::<Value>(), "refusal": null})
}

/// `offset` counts the characters of the reply's tokens, and is moved past these.
pub fn for_text(text: &Text, pieces: &[Piece], offset: &mut usize) -> Value {
    let column = |cell: &mut dyn FnMut(&Piece) -> Value| pieces.iter().map(cell).collect::<Value>();
    let mut advance = |piece: &Piece| {
        let bytes = if text.is_control(piece.token) { Vec::new() } else { text.token_bytes(piece.token) };
        let characters_begun = bytes.iter().filter(|byte| !(0x80..0xC0).contains(*byte)).count();
        std::mem::replace(offset, *offset + characters_begun).into()
    };
    // The likeliest tokens, and then the chosen one if it is not among them.
    let mut top = |piece: &Piece| {
        let entries = piece.logprobs[1..].iter().chain(&piece.logprobs[..1]);
        entries.map(|&(token, logprob)| (name(text, token), logprob.into())).collect::<Map<_, _>>().into()
    };
    json!({
        "tokens": column(&mut |piece| name(text, piece.token).into()),
        "token_logprobs": column(&mut |piece| piece.logprobs[0].1.into()),
        "top_logprobs": column(&mut top),
        "text_offset": column(&mut advance),
    })
}

/// A token that is no whole text is written as OpenAI does, such as `bytes:\xe2\x80`.
fn name(text: &Text, token: u32) -> String {
    String::from_utf8(text.token_bytes(token)).unwrap_or_else(|error| {
        error.as_bytes().iter().fold("bytes:".to_owned(), |name, byte| format!("{name}\\x{byte:02x}"))
    })
}
