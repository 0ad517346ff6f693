//! The rules by which byte-level tokenizers cut a text into words. A file has only its rule's name.

use anyhow::{Result, bail};
use serde_json::{Value, json};

const CONTRACTION: &str = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
const LEAD: &str = r"[^\r\n\p{L}\p{N}]?";
const SPACES: &str = r"\s*[\r\n]+|\s+(?!\S)|\s+";

#[derive(Default)]
pub struct Rule {
    /// Without one, it is GPT-2's.
    pattern: Option<String>,
    splits_digits: bool,
    /// Whether the text is put in Unicode's form NFC first.
    composes: bool,
    /// As tiktoken does, if the vocabulary has the word.
    takes_whole_words: bool,
    /// Unless the file says otherwise.
    pub adds_bos: bool,
}

pub fn named(name: &str) -> Result<Rule> {
    let cut = |pattern: String| Rule { pattern: Some(pattern), ..Rule::default() };
    Ok(match name {
        // Granite's files say `refact`.
        "gpt-2" | "refact" => Rule::default(),
        "smollm" | "starcoder" => Rule { splits_digits: true, ..Rule::default() },
        "dbrx" => cut(words(r"\p{L}", 3)),
        "llama-bpe" | "llama3" | "llama-v3" => {
            Rule { takes_whole_words: true, adds_bos: true, ..cut(words(r"\p{L}", 3)) }
        }
        "qwen2" | "deepseek-r1-qwen" => Rule { composes: true, ..cut(words(r"\p{L}", 1)) },
        "qwen35" => Rule { composes: true, ..cut(words(r"\p{L}\p{M}", 1)) },
        "tekken" => Rule { takes_whole_words: true, adds_bos: true, ..cut(cased_words("", 1)) },
        "gpt-4o" => Rule { takes_whole_words: true, ..cut(cased_words(&format!("{CONTRACTION}?"), 3)) },
        _ => bail!(
            "the pre-tokenizer `{name}` is not supported; dbrx, deepseek-r1-qwen, gpt-2, gpt-4o, llama-bpe, qwen2, qwen35, \
             refact, smollm, starcoder and tekken are"
        ),
    })
}

fn words(letters: &str, digits_max: usize) -> String {
    format!(r"{CONTRACTION}|{LEAD}[{letters}]+|\p{{N}}{{1,{digits_max}}}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{SPACES}")
}

/// A capital letter begins a word.
fn cased_words(ending: &str, digits_max: usize) -> String {
    let (upper, lower) = (r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]");
    let words = format!("{LEAD}{upper}*{lower}+{ending}|{LEAD}{upper}+{lower}*{ending}");
    format!(r"{words}|\p{{N}}{{1,{digits_max}}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{SPACES}")
}

impl Rule {
    /// A `tokenizer.json` without its tokens.
    pub fn tokenizer(&self, merges: &[&str]) -> Value {
        let bytes = |like_gpt_2: bool| json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": like_gpt_2});
        let digits = self.splits_digits.then(|| json!({"type": "Digits", "individual_digits": true}));
        let split =
            |pattern| json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false});
        let steps = digits.into_iter().chain(self.pattern.as_ref().map(split)).chain([bytes(self.pattern.is_none())]);
        json!({
            "normalizer": self.composes.then(|| json!({"type": "NFC"})),
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps.collect::<Value>()},
            "decoder": bytes(false),
            "model": {"type": "BPE", "merges": merges, "ignore_merges": self.takes_whole_words},
        })
    }
}
