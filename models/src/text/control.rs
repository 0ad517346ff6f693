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

use super::tools::{MARKERS, RESULT_MARKERS};
use super::{Chat, TextSources};

/// A noncharacter: Unicode keeps these for a program's own use.
pub const MARK: &str = "\u{FDD0}";
const BREAK: &str = "\u{FDD0}0";
/// Stands for a [`MARK`] that the user wrote.
const QUOTED_MARK: &str = "\u{FDD0}1";
/// A marker with one of these in it belongs inside a reply, and opens no turn.
const REPLY_WORDS: [&str; 8] = ["think", "thought", "reason", "answer", "call", "arg", "tool▁sep", "python_tag"];

pub struct ControlTokens {
    /// Those that the tokenizer flags as special.
    ids: HashSet<u32>,
    /// Finds those, and the markers that the tokenizer does not flag.
    all: AhoCorasick,
    /// Passes over the unflagged markers of thoughts and calls. Templates look for them in earlier replies, and system
    /// prompts show them to the model.
    outside_replies: AhoCorasick,
}

impl ControlTokens {
    pub fn of(tokenizer: &Tokenizer, sources: &TextSources) -> Result<Self> {
        let added = tokenizer.get_added_vocabulary().get_added_tokens_decoder();
        let ids = added.iter().filter(|(_, token)| token.special).map(|(&id, _)| id).collect();
        let all: Vec<_> = added.values().filter(|token| token.special || is_marker(&token.content, sources)).collect();
        let is_of_replies = |text: &str| REPLY_WORDS.iter().any(|word| text.to_lowercase().contains(word));
        let outside_replies = all.iter().filter(|token| token.special || !is_of_replies(&token.content));
        Ok(Self {
            ids,
            outside_replies: AhoCorasick::new(outside_replies.map(|token| &token.content))?,
            all: AhoCorasick::new(all.iter().map(|token| &token.content))?,
        })
    }

    pub fn contains(&self, token: u32) -> bool {
        self.ids.contains(&token)
    }

    pub fn disarm(&self, chat: &mut Chat) {
        for message in &mut chat.messages {
            let may_show_replies = message["role"] == "assistant" || message["role"] == "system";
            for (name, value) in message.as_object_mut().into_iter().flatten() {
                disarm_all(
                    if may_show_replies && name == "content" { &self.outside_replies } else { &self.all },
                    value,
                );
            }
        }
        chat.tools.iter_mut().chain(chat.variables.values_mut()).for_each(|value| disarm_all(&self.all, value));
    }
}

/// Whether a template or the server writes this added token. Others are words or runs of blanks, and stay tokens.
fn is_marker(token: &str, sources: &TextSources) -> bool {
    let is_written = |template: &String| {
        // As in `'<|' + message.role + '|>'`.
        let around_role = |role: &str| {
            let start = token.to_ascii_lowercase().find(role);
            start.is_some_and(|start| {
                template.contains(&token[..start]) && template.contains(&token[start + role.len()..])
            })
        };
        template.contains(token) || ["system", "user", "assistant", "tool"].into_iter().any(around_role)
    };
    let has_signs = token.chars().any(|character| !character.is_alphanumeric() && !character.is_whitespace());
    has_signs
        && token.chars().count() > 1
        && (MARKERS.contains(&token)
            || RESULT_MARKERS.contains(&token)
            || sources.named_tokens.values().any(|named| named == token)
            || sources.chat_template.iter().chain(&sources.tool_template).any(is_written))
}

fn disarm_all(finder: &AhoCorasick, value: &mut Value) {
    match value {
        Value::String(text) => *text = disarm(finder, text),
        Value::Array(values) => values.iter_mut().for_each(|value| disarm_all(finder, value)),
        Value::Object(fields) => {
            *fields = mem::take(fields).into_iter().map(|(name, value)| (disarm(finder, &name), value)).collect();
            fields.values_mut().for_each(|value| disarm_all(finder, value));
        }
        Value::Null | Value::Bool(_) | Value::Number(_) => {}
    }
}

fn disarm(finder: &AhoCorasick, text: &str) -> String {
    let text = text.replace(MARK, QUOTED_MARK);
    let found = finder.find_overlapping_iter(&text);
    let breaks: BTreeSet<_> = found.map(|found| text.ceil_char_boundary(found.start() + 1)).collect();
    let (mut disarmed, mut copied) = (String::with_capacity(text.len()), 0);
    for position in breaks {
        disarmed.extend([&text[copied..position], BREAK]);
        copied = position;
    }
    disarmed + &text[copied..]
}

pub fn restore(piece: &mut NormalizedString) -> tokenizers::Result<()> {
    if piece.get().contains(MARK) {
        piece.replace(BREAK, "")?;
        piece.replace(QUOTED_MARK, MARK)?;
    }
    Ok(())
}
