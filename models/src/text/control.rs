//! Keeps a control token that a user wrote, such as `<|im_end|>`, from opening or closing a turn.
//!
//! Before the template runs, a break goes inside each one, so that the tokenizer does not recognise it. The breaks
//! come out again before the text is encoded, which leaves exactly the tokens of the plain text.

use std::collections::{BTreeSet, HashSet};
use std::mem;

use aho_corasick::AhoCorasick;
use anyhow::Result;
use serde_json::Value;
use tokenizers::{NormalizedString, Tokenizer};

/// A noncharacter: Unicode keeps these for a program's own use.
const MARK: &str = "\u{FDD0}";
const BREAK: &str = "\u{FDD0}0";
/// Stands for a [`MARK`] that the user wrote.
const QUOTED_MARK: &str = "\u{FDD0}1";

pub struct ControlTokens {
    ids: HashSet<u32>,
    finder: AhoCorasick,
}

impl ControlTokens {
    pub fn of(tokenizer: &Tokenizer) -> Result<Self> {
        let added = tokenizer.get_added_vocabulary().get_added_tokens_decoder();
        let (ids, texts): (_, Vec<_>) =
            added.iter().filter(|(_, token)| token.special).map(|(&id, token)| (id, &token.content)).unzip();
        Ok(Self { ids, finder: AhoCorasick::new(texts)? })
    }

    pub fn contains(&self, token: u32) -> bool {
        self.ids.contains(&token)
    }

    pub fn disarm_all(&self, value: &mut Value) {
        match value {
            Value::String(text) => *text = self.disarm(text),
            Value::Array(values) => values.iter_mut().for_each(|value| self.disarm_all(value)),
            Value::Object(fields) => {
                *fields = mem::take(fields).into_iter().map(|(name, value)| (self.disarm(&name), value)).collect();
                fields.values_mut().for_each(|value| self.disarm_all(value));
            }
            Value::Null | Value::Bool(_) | Value::Number(_) => {}
        }
    }

    fn disarm(&self, text: &str) -> String {
        let text = text.replace(MARK, QUOTED_MARK);
        let found = self.finder.find_overlapping_iter(&text);
        let breaks: BTreeSet<_> = found.map(|found| text.ceil_char_boundary(found.start() + 1)).collect();
        let (mut disarmed, mut copied) = (String::with_capacity(text.len()), 0);
        for position in breaks {
            disarmed.extend([&text[copied..position], BREAK]);
            copied = position;
        }
        disarmed + &text[copied..]
    }
}

pub fn restore(piece: &mut NormalizedString) -> tokenizers::Result<()> {
    if piece.get().contains(MARK) {
        piece.replace(BREAK, "")?;
        piece.replace(QUOTED_MARK, MARK)?;
    }
    Ok(())
}
