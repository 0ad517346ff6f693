//! A model's text: chats and prompts to tokens, and tokens to bytes.

mod control;
mod jinja;
mod sampling;
mod sources;
mod spelling;
mod template;
#[cfg(test)]
mod tests;
mod tools;

use anyhow::{Context, Result, anyhow};
pub use sampling::SamplingDefaults;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
pub use sources::TextSources;
pub(crate) use sources::added_token;
pub(crate) use spelling::byte_symbol;
use tokenizers::{Encoding, Model, OffsetType, PreTokenizer, Token, Tokenizer};
pub use tools::CallFormat;

use self::control::ControlTokens;
use self::spelling::Spelling;
use self::template::Template;

const ALWAYS_ENCODED_BYTES: usize = 128 << 10;
const PIECE_BYTES: usize = 32 << 10;
/// Far more than any real cut adds.
const TOKENS_ADDED_BY_A_CUT: usize = 64;

pub struct Text {
    tokenizer: Tokenizer,
    template: Option<Template>,
    tool_template: Option<Template>,
    control: ControlTokens,
    /// The tokens of [`tools::MARKERS`].
    markers: Vec<u32>,
    spelling: Spelling,
    end_token: Option<u32>,
    /// What the tokenizer puts before a text, and after it.
    frame: [Vec<u32>; 2],
    pub sampling: SamplingDefaults,
    /// An encoder's texts begin with it.
    pub default_prompt: String,
}

/// What a chat template is given.
pub struct Chat {
    pub messages: Vec<Value>,
    pub tools: Vec<Value>,
    pub variables: Map<String, Value>,
    pub add_generation_prompt: bool,
}

/// A chat as its template writes it, with the messages' own control tokens disarmed.
pub struct RenderedChat {
    pub text: String,
    pub calls: CallFormat,
    pub reasoning: Reasoning,
}

/// Whether a reply begins with thoughts, which `</think>` ends.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reasoning {
    #[default]
    Never,
    /// If it begins with `<think>`.
    Possible,
    /// The prompt ends with that.
    Begun,
}

impl Text {
    pub fn new(sources: &TextSources) -> Result<Self> {
        let invalid = |error| anyhow!("tokenizer.json is not valid: {error}");
        let mut tokenizer: Tokenizer = sources.tokenizer.parse().map_err(invalid)?;
        // Some files come with these set, which would cut or pad prompts silently.
        tokenizer.with_padding(None).with_truncation(None).map_err(invalid)?;
        let parse = |source: &String| Template::new(source, &sources.named_tokens);
        Ok(Self {
            template: sources
                .chat_template
                .as_ref()
                .map(parse)
                .transpose()
                .context("the chat template is not valid")?,
            tool_template: sources
                .tool_template
                .as_ref()
                .map(parse)
                .transpose()
                .context("the tool_use template is not valid")?,
            markers: tools::MARKERS.iter().filter_map(|marker| tokenizer.token_to_id(marker)).collect(),
            control: ControlTokens::of(&tokenizer, sources)?,
            frame: frame(&tokenizer),
            sampling: sources.sampling,
            spelling: Spelling::of(&tokenizer)?,
            end_token: sources.named_tokens.get("eos_token").and_then(|token| tokenizer.token_to_id(token)),
            default_prompt: sources.default_prompt.clone(),
            tokenizer,
        })
    }

    /// Without added tokens, of which some models list more than they have embeddings for.
    pub fn base_vocabulary(&self) -> usize {
        self.tokenizer.get_vocab_size(false)
    }

    pub fn end_token(&self) -> Option<u32> {
        self.end_token
    }

    /// How many tokens `text` has at least, if it is large and that is more than `limit`.
    ///
    /// Encoding takes hundreds of times a text's size in memory, so a hopeless one is counted in pieces, and only
    /// until the limit is passed.
    pub fn exceeds(&self, mut text: &str, limit: usize) -> Option<usize> {
        let mut tokens = 0;
        if text.len() <= ALWAYS_ENCODED_BYTES {
            return None;
        }
        while tokens <= limit && !text.is_empty() {
            let piece;
            (piece, text) = text.split_at(text.floor_char_boundary(PIECE_BYTES));
            tokens += self.encode_disarmed(piece).ok()?.len().saturating_sub(TOKENS_ADDED_BY_A_CUT);
        }
        (tokens > limit).then_some(tokens)
    }

    /// Encodes a raw prompt. Its author may write control tokens, and the tokenizer can add its usual ones.
    pub fn encode_prompt(&self, prompt: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
        let encoding = self.tokenizer.encode_fast(prompt, add_special_tokens).map_err(anyhow::Error::from_boxed)?;
        let ([before, after], tokens) = (&self.frame, encoding.get_ids());
        // A prompt that brings its own start token needs no second one. An encoder's text has both ends added, always.
        let is_doubled = add_special_tokens
            && after.is_empty()
            && tokens.strip_prefix(&before[..]).is_some_and(|own| own.starts_with(before));
        Ok(tokens[if is_doubled { before.len() } else { 0 }..].to_vec())
    }

    /// Whether these begin and end as all texts from [`Self::encode_prompt`] do.
    pub fn is_framed(&self, tokens: &[i64]) -> bool {
        let [before, after] =
            self.frame.each_ref().map(|part| part.iter().map(|&id| i64::from(id)).collect::<Vec<_>>());
        tokens.starts_with(&before) && tokens.ends_with(&after)
    }

    pub fn render_chat(&self, mut chat: Chat) -> Result<RenderedChat> {
        let template = self.tool_template.as_ref().filter(|_| !chat.tools.is_empty()).or(self.template.as_ref());
        let template = template.context("this model has no chat template; use /v1/completions")?;
        self.control.disarm(&mut chat);
        let (text, reasoning) =
            template.render(chat).map_err(|error| anyhow!("the model's chat template refused: {error}"))?;
        Ok(RenderedChat { text, calls: template.calls.unwrap_or(CallFormat::Tagged), reasoning })
    }

    pub fn encode_chat(&self, chat: &RenderedChat) -> Result<Vec<u32>> {
        self.encode_disarmed(&chat.text)
    }

    /// Runs the tokenizer's stages one by one, to restore the messages' text once control tokens have been found.
    fn encode_disarmed(&self, text: &str) -> Result<Vec<u32>> {
        let encode = || {
            let tokenizer = &self.tokenizer;
            let mut pieces = tokenizer.get_added_vocabulary().extract_and_normalize(tokenizer.get_normalizer(), text);
            pieces.normalize(control::restore)?;
            if let Some(pre_tokenizer) = tokenizer.get_pre_tokenizer() {
                pre_tokenizer.pre_tokenize(&mut pieces)?;
            }
            pieces.tokenize(|piece| tokenizer.get_model().tokenize(piece.get()))?;
            pieces.into_encoding(None, 0, OffsetType::None)
        };
        Ok(encode().map_err(anyhow::Error::from_boxed)?.get_ids().to_vec())
    }

    /// What a token adds to a reply's text. Control tokens add nothing, except for markers if those are wanted.
    pub fn reply_bytes(&self, token: u32, with_markers: bool) -> Vec<u8> {
        let is_silent = self.control.contains(token) && !(with_markers && self.markers.contains(&token));
        if is_silent { Vec::new() } else { self.token_bytes(token) }
    }

    pub fn is_control(&self, token: u32) -> bool {
        self.control.contains(token)
    }

    /// Control tokens are spelled out.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.tokenizer.decode(tokens, false).map_err(anyhow::Error::from_boxed)
    }

    /// As the vocabulary has it.
    pub fn token_symbols(&self, token: u32) -> Option<String> {
        self.tokenizer.id_to_token(token)
    }

    /// What a token stands for, which may be a part of a character. Empty for an id that the tokenizer lacks.
    pub fn token_bytes(&self, token: u32) -> Vec<u8> {
        match self.tokenizer.get_added_vocabulary().get_added_tokens_decoder().get(&token) {
            Some(added) => added.content.clone().into_bytes(),
            None => self.tokenizer.id_to_token(token).map(|symbols| self.spelling.bytes(&symbols)).unwrap_or_default(),
        }
    }

    /// Whether a text's first token carries a space that is not part of the text.
    pub fn pads_first_word(&self) -> bool {
        self.spelling == Spelling::SentencePiece { pads_first_word: true }
    }
}

fn frame(tokenizer: &Tokenizer) -> [Vec<u32>; 2] {
    let text = Encoding::from_tokens(vec![Token::new(u32::MAX, String::new(), (0, 0))], 0);
    let framed = tokenizer.post_process(text, None, true).unwrap_or_default();
    let mut sides = framed.get_ids().split(|&id| id == u32::MAX).map(<[_]>::to_vec);
    [sides.next().unwrap_or_default(), sides.next().unwrap_or_default()]
}
