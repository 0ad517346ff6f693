//! From a GGUF file's lists of tokens to the `tokenizer.json` that they were made from.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashSet};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value, json};
use standfast_tokenizer::{SamplingDefaults, TokenizerSources, added_token};

use super::header::{self, Header};
use super::pre_tokenizer;
use crate::config::Family;

pub const TOKENS: &str = "tokenizer.ggml.tokens";

// Kinds of token.
const NORMAL: usize = 1;
const UNKNOWN: usize = 2;
const CONTROL: usize = 3;
const USER_DEFINED: usize = 4;
const UNUSED: usize = 5;

/// A file names one end token, often not the one that ends a turn.
#[rustfmt::skip]
const USUAL_END_TOKENS: [&str; 12] = [
    "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|end|>", "<|endoftext|>", "<|return|>", "<|call|>",
    "<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>",
];

/// Special in Gemma 4's tokenizer, though its files do not say so: llama.cpp's parsers want to see them.
#[rustfmt::skip]
const GEMMA_4_SPECIAL_TOKENS: [&str; 8] = [
    "<eos>", "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>", "<|\"|>",
];

/// Real pieces have up to about 50. Finding the merges takes the square of this for each.
const PIECE_BYTES_MAX: usize = 256;

pub struct Vocabulary<'a> {
    header: &'a Header,
    family: Family,
    tokens: Vec<Cow<'a, str>>,
    kinds: Vec<usize>,
}

impl<'a> Vocabulary<'a> {
    pub fn read(header: &'a Header, family: Family) -> Result<Self> {
        let mut tokens: Vec<_> = header.list::<&str>(TOKENS)?.into_iter().map(Cow::from).collect();
        let mut kinds = header.list("tokenizer.ggml.token_type")?;
        ensure!(tokens.len() == kinds.len(), "it has {} tokens, but types for {}", tokens.len(), kinds.len());
        for (token, kind) in tokens.iter_mut().zip(&mut kinds) {
            match family {
                Family::Gemma4 if GEMMA_4_SPECIAL_TOKENS.contains(&&**token) => *kind = CONTROL,
                // The converter spells these pieces with spaces, which the normalizer has replaced by then.
                Family::Gemma3 if *kind == USER_DEFINED && is_run_of(token, ' ') => {
                    (*token, *kind) = (token.replace(' ', "▁").into(), NORMAL);
                }
                _ => {}
            }
        }
        Ok(Self { header, family, tokens, kinds })
    }

    pub fn end_tokens(&self) -> Result<Vec<usize>> {
        let is_usual = |&id: &usize| self.kinds[id] == CONTROL && USUAL_END_TOKENS.contains(&&*self.tokens[id]);
        let named = ["eos", "eot", "eom"].map(|name| self.header.find(&format!("tokenizer.ggml.{name}_token_id")));
        let usual = (0..self.tokens.len()).filter(is_usual).map(Ok);
        let mut ids = named.into_iter().filter_map(Result::transpose).chain(usual).collect::<Result<Vec<_>>>()?;
        // In Harmony it ends one message of a reply, such as the reasoning.
        let is = |id: usize, text: &str| self.tokens.get(id).is_some_and(|token| token == text);
        if ids.iter().any(|&id| is(id, "<|return|>")) {
            ids.retain(|&id| !is(id, "<|end|>"));
        }
        Ok(ids)
    }

    pub fn sources(&self) -> Result<TokenizerSources> {
        let Self { header, tokens, kinds, .. } = self;
        ensure!(
            header.find("tokenizer.ggml.add_eos_token")? != Some(true),
            "its value of tokenizer.ggml.add_eos_token is not supported"
        );
        let mut named_tokens = BTreeMap::new();
        for (name, key) in [("bos", "bos"), ("eos", "eos"), ("unk", "unknown"), ("pad", "padding")] {
            let token = header.find::<usize>(&format!("tokenizer.ggml.{key}_token_id"))?.and_then(|id| tokens.get(id));
            named_tokens.extend(token.map(|token| (format!("{name}_token"), token.to_string())));
        }
        let merges = || header.list::<&str>("tokenizer.ggml.merges");
        let (unknown, adds_bos) = (named_tokens.get("unk_token"), header.find("tokenizer.ggml.add_bos_token")?);
        let (mut tokenizer, adds_bos) = match header.get("tokenizer.ggml.model")? {
            "gpt2" => {
                let rule = pre_tokenizer::named(header.get("tokenizer.ggml.pre")?)?;
                (rule.tokenizer(&merges()?), adds_bos.unwrap_or(rule.adds_bos))
            }
            "llama" => {
                let adds_space = header.find("tokenizer.ggml.add_space_prefix")?.unwrap_or(true);
                (sentence_piece(json!(self.merges_by_score()?), unknown, adds_space), adds_bos.unwrap_or(true))
            }
            // The first files wrongly say that it takes no start token.
            "gemma4" => (sentence_piece(json!(merges()?), unknown, false), true),
            other => bail!("the tokenizer model `{other}` is not supported; gemma4, gpt2 and llama are"),
        };
        // The converter fills up the vocabulary with names of its own.
        let real = (0..tokens.len()).filter(|&id| kinds[id] != UNUSED || !tokens[id].starts_with("[PAD"));
        let vocab: Map<_, _> = real.map(|id| (tokens[id].to_string(), id.into())).collect();
        let added = (0..tokens.len()).filter(|&id| matches!(kinds[id], UNKNOWN | CONTROL | USER_DEFINED));
        tokenizer["added_tokens"] = added.map(|id| self.added_token(id)).collect();
        if adds_bos {
            let bos = named_tokens.get("bos_token").filter(|&bos| vocab.contains_key(bos));
            let bos = bos.context("it lacks the start token that its prompts begin with")?;
            let parts = json!([{"SpecialToken": {"id": bos, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]);
            tokenizer["post_processor"] = json!({
                "type": "TemplateProcessing", "single": parts, "pair": parts,
                "special_tokens": {bos: {"id": bos, "ids": [vocab[bos]], "tokens": [bos]}},
            });
        }
        tokenizer["model"]["vocab"] = vocab.into();
        let chat_template = header.find::<&str>("tokenizer.chat_template")?.map(String::from);
        let tool_template = header.find::<&str>("tokenizer.chat_template.tool_use")?.map(String::from);
        Ok(TokenizerSources {
            tokenizer: tokenizer.to_string(),
            chat_template,
            tool_template,
            named_tokens,
            sampling: sampling(header),
            default_prompt: String::new(),
        })
    }

    /// Phi's added tokens swallow the white space around them, which no file states. Its templates rely on that.
    fn added_token(&self, id: usize) -> Value {
        let mut token = added_token(id, &self.tokens[id], self.kinds[id] != USER_DEFINED);
        if self.family == Family::Phi3 {
            let is_phi_4 = self.header.find("tokenizer.ggml.pre").is_ok_and(|name| name == Some("dbrx"));
            let is_plain = ["<unk>", "<s>", "<|endoftext|>", "<|endofprompt|>"].contains(&&*self.tokens[id]);
            (token["lstrip"], token["rstrip"]) = (is_phi_4.into(), (is_phi_4 || !is_plain).into());
        }
        token
    }

    /// SentencePiece joins the two neighbours that make the piece with the highest score. As merges, those are all the
    /// ways to cut a piece into two others, in order of score.
    fn merges_by_score(&self) -> Result<Vec<(&str, &str)>> {
        let (tokens, scores) = (&self.tokens, self.header.list::<f32>("tokenizer.ggml.scores")?);
        ensure!(tokens.len() == scores.len(), "it has {} tokens, but scores for {}", tokens.len(), scores.len());
        // Gemma takes the longest run of spaces before any other piece.
        let spaces =
            |id: usize| (self.family == Family::Gemma3 && is_run_of(&tokens[id], '▁')).then(|| tokens[id].len());
        let mut pieces: Vec<_> = (0..tokens.len()).filter(|&id| self.kinds[id] == NORMAL).collect();
        pieces.sort_by(|&left, &right| spaces(right).cmp(&spaces(left)).then(scores[right].total_cmp(&scores[left])));
        let known: HashSet<_> = pieces.iter().map(|&id| &*tokens[id]).collect();
        let mut merges = Vec::new();
        for piece in pieces.into_iter().map(|id| &*tokens[id]) {
            ensure!(piece.len() <= PIECE_BYTES_MAX, "it has a token of more than {PIECE_BYTES_MAX} bytes");
            let cuts = piece.char_indices().skip(1).map(|(at, _)| piece.split_at(at));
            merges.extend(cuts.filter(|(left, right)| known.contains(left) && known.contains(right)));
        }
        Ok(merges)
    }
}

fn is_run_of(token: &str, character: char) -> bool {
    token.chars().all(|other| other == character)
}

/// llama.cpp's converter copies these from `generation_config.json`.
fn sampling(header: &Header) -> SamplingDefaults {
    let setting = |(name, key): (&str, &str)| {
        let key = format!("general.sampling.{key}");
        let value = match header.settings.get(&key)? {
            // By way of its shortest digits, so that 0.6 stays 0.6.
            header::Value::Float(number) => json!((*number as f32).to_string().parse::<f64>().ok()),
            header::Value::Integer(number) => json!(number),
            _ => json!("of this type"),
        };
        Some((name.to_owned(), value))
    };
    let keys = [
        ("temperature", "temp"),
        ("top_k", "top_k"),
        ("top_p", "top_p"),
        ("min_p", "min_p"),
        ("repetition_penalty", "penalty_repeat"),
    ];
    SamplingDefaults::read(&keys.into_iter().filter_map(setting).collect(), "general.sampling")
}

fn sentence_piece(merges: Value, unknown: Option<&String>, adds_space: bool) -> Value {
    let replace = |from: &str, to: &str| json!({"type": "Replace", "pattern": {"String": from}, "content": to});
    let mut normalizers = vec![replace(" ", "▁")];
    // Unless the pieces are fused first, each of them is stripped.
    let mut decoders = vec![replace("▁", " "), json!({"type": "ByteFallback"}), json!({"type": "Fuse"})];
    if adds_space {
        normalizers.push(json!({"type": "Prepend", "prepend": "▁"}));
        decoders.push(json!({"type": "Strip", "content": " ", "start": 1, "stop": 0}));
    }
    json!({
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": {"type": "BPE", "merges": merges, "byte_fallback": true, "unk_token": unknown},
    })
}
