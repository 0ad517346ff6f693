//! Keeps a special token that a user wrote, such as `<|im_end|>`, from opening or closing a turn.
//!
//! Before the template runs, a break goes inside each one, so that the tokenizer does not recognise it. The breaks
//! come out again before the text is encoded, which leaves exactly the tokens of the plain text.

use std::collections::BTreeSet;
use std::mem;

use aho_corasick::AhoCorasick;
use serde_json::Value;
use tokenizers::NormalizedString;

/// A noncharacter: Unicode keeps these for a program's own use.
pub const MARK: &str = "\u{FDD0}";
const BREAK: &str = "\u{FDD0}0";
/// Stands for a [`MARK`] that the user wrote.
const QUOTED_MARK: &str = "\u{FDD0}1";
/// Shows where a text ends in a template's output. No escaped text has it.
pub const END_MARK: &str = "\u{FDD0}2";

/// Escapes what `finder` matches in every string and key of `value`.
pub fn escape_json(finder: &AhoCorasick, value: &mut Value) {
    match value {
        Value::String(text) => *text = escape(finder, text),
        Value::Array(values) => values.iter_mut().for_each(|value| escape_json(finder, value)),
        Value::Object(fields) => {
            *fields = mem::take(fields).into_iter().map(|(name, value)| (escape(finder, &name), value)).collect();
            fields.values_mut().for_each(|value| escape_json(finder, value));
        }
        Value::Null | Value::Bool(_) | Value::Number(_) => {}
    }
}

fn escape(finder: &AhoCorasick, text: &str) -> String {
    let text = text.replace(MARK, QUOTED_MARK);
    let found = finder.find_overlapping_iter(&text);
    let breaks: BTreeSet<_> = found.map(|found| text.ceil_char_boundary(found.start() + 1)).collect();
    let (mut escaped, mut copied) = (String::with_capacity(text.len()), 0);
    for position in breaks {
        escaped.extend([&text[copied..position], BREAK]);
        copied = position;
    }
    escaped + &text[copied..]
}

pub fn unescape(piece: &mut NormalizedString) -> tokenizers::Result<()> {
    if piece.get().contains(MARK) {
        piece.replace(BREAK, "")?;
        piece.replace(QUOTED_MARK, MARK)?;
    }
    Ok(())
}
