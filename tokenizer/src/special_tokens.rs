//! Which of a tokenizer's added tokens a user's text must not become.

use std::collections::HashSet;

use aho_corasick::AhoCorasick;
use anyhow::Result;
use tokenizers::Tokenizer;

use crate::chat::Chat;
use crate::escape::escape_json;
use crate::sources::TokenizerSources;
use crate::tools::RESULT_MARKERS;

/// A marker with one of these in it belongs inside a reply, and opens no turn.
const REPLY_WORDS: [&str; 8] = ["think", "thought", "reason", "answer", "call", "arg", "tool▁sep", "python_tag"];

pub struct SpecialTokens {
    /// Those that the tokenizer flags as special.
    ids: HashSet<u32>,
    /// Finds those, and the markers that the tokenizer does not flag.
    all: AhoCorasick,
    /// Passes over the unflagged markers of reasoning and calls. Templates look for them in earlier replies, and system
    /// prompts show them to the model.
    outside_replies: AhoCorasick,
}

impl SpecialTokens {
    pub fn of(tokenizer: &Tokenizer, sources: &TokenizerSources) -> Result<Self> {
        let added = tokenizer.get_added_vocabulary().get_added_tokens_decoder();
        let ids = added.iter().filter(|(_, token)| token.special).map(|(&id, _)| id).collect();
        let markers = sources.markers();
        let all: Vec<_> =
            added.values().filter(|token| token.special || is_marker(&token.content, &markers, sources)).collect();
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

    pub fn escape_special(&self, chat: &mut Chat) {
        for message in &mut chat.messages {
            let may_show_replies = message["role"] == "assistant" || message["role"] == "system";
            for (name, value) in message.as_object_mut().into_iter().flatten() {
                escape_json(
                    if may_show_replies && name == "content" { &self.outside_replies } else { &self.all },
                    value,
                );
            }
        }
        chat.tools.iter_mut().chain(chat.variables.values_mut()).for_each(|value| escape_json(&self.all, value));
    }
}

/// Whether a template or the server writes this added token. Others are words or runs of blanks, and stay tokens.
fn is_marker(token: &str, markers: &[&str], sources: &TokenizerSources) -> bool {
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
        && (markers.contains(&token)
            || RESULT_MARKERS.contains(&token)
            || sources.named_tokens.values().any(|named| named == token)
            || sources.chat_template.iter().chain(&sources.tool_template).any(is_written))
}
