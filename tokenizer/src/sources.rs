use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::sampling::SamplingDefaults;
use crate::token_bytes::byte_symbol;
use crate::tools::{CallFormat, MARKERS};

const START: &str = "<|im_start|>";
const END: &str = "<|im_end|>";
const CHAT_TEMPLATE: &str = "{% for message in messages %}<|im_start|>{{ message.role }}\n\
    {{ message.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n{{ '' }}";

/// All that [`crate::Tokenizer`] is built from. The loader seals it, so that no gateway needs the checkpoint.
#[derive(Serialize, Deserialize)]
pub struct TokenizerSources {
    /// The contents of `tokenizer.json`.
    pub tokenizer: String,
    pub chat_template: Option<String>,
    /// If there is another one for chats with tools.
    pub tool_template: Option<String>,
    /// `bos_token`, `eos_token` and their like, which templates use by name.
    pub named_tokens: BTreeMap<String, String>,
    pub sampling: SamplingDefaults,
    /// The prefix of every input to an embedding model.
    pub default_prompt: String,
}

impl TokenizerSources {
    /// All that may mark reasoning and calls in this model's replies.
    pub(crate) fn markers(&self) -> Vec<&'static str> {
        let formats =
            self.chat_template.iter().chain(&self.tool_template).filter_map(|source| CallFormat::of_template(source));
        MARKERS.into_iter().chain(formats.flat_map(CallFormat::markers).copied()).collect()
    }

    /// The tokenizer of the synthetic models, which has one token for each byte.
    ///
    /// Ids beyond the bytes and the two special tokens are never encoded. They decode as words, so that a client sees
    /// something for every token.
    pub fn synthetic(vocabulary: usize) -> Self {
        let bytes = (0..=u8::MAX).map(|byte| byte_symbol(byte).to_string());
        let words = (258..).map(|id| format!("{}w{id}", byte_symbol(b' ')));
        let symbols = bytes.chain([START.into(), END.into()]).chain(words);
        let ids: Map<_, _> = symbols.zip(0..vocabulary).map(|(symbol, id)| (symbol, id.into())).collect();
        let special = [added_token(256, START, true), added_token(257, END, true)];
        let byte_level =
            json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
        let tokenizer = json!({
            "added_tokens": special, "pre_tokenizer": byte_level, "decoder": byte_level,
            "model": {"type": "BPE", "vocab": ids, "merges": []},
        });
        Self {
            default_prompt: String::new(),
            tokenizer: tokenizer.to_string(),
            chat_template: Some(CHAT_TEMPLATE.into()),
            tool_template: None,
            named_tokens: [("eos_token".into(), END.into())].into(),
            sampling: Default::default(),
        }
    }
}

/// An entry of a `tokenizer.json`'s `added_tokens`, which matches exactly its own text.
pub fn added_token(id: usize, content: &str, is_special: bool) -> Value {
    json!({
        "id": id, "content": content, "special": is_special,
        "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
    })
}
