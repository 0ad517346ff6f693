use anyhow::{Context, Result, anyhow};
use tokenizers::{Encoding, Model, OffsetType, PreTokenizer, Token};

use crate::chat::{Chat, RenderedChat};
use crate::escape;
use crate::infill::InfillTokens;
use crate::sampling::SamplingDefaults;
use crate::sources::TokenizerSources;
use crate::special_tokens::SpecialTokens;
use crate::template::ChatTemplate;
use crate::token_bytes::TokenBytes;
use crate::tools::CallFormat;

const ALWAYS_ENCODED_BYTES: usize = 128 << 10;
const PIECE_BYTES: usize = 32 << 10;
/// Cutting a text into pieces may add tokens, but never this many.
const TOKENS_ADDED_BY_A_CUT: usize = 64;

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    template: Option<ChatTemplate>,
    tool_template: Option<ChatTemplate>,
    special: SpecialTokens,
    /// The ids of [`TokenizerSources::markers`].
    markers: Vec<u32>,
    token_bytes: TokenBytes,
    end_token: Option<u32>,
    /// What the tokenizer puts before a text, and after it.
    frame: [Vec<u32>; 2],
    pub sampling: SamplingDefaults,
    /// The prefix of every input to an embedding model.
    pub default_prompt: String,
}

impl Tokenizer {
    pub fn new(sources: &TokenizerSources) -> Result<Self> {
        let invalid = |error| anyhow!("tokenizer.json is not valid: {error}");
        let mut tokenizer: tokenizers::Tokenizer = sources.tokenizer.parse().map_err(invalid)?;
        // Some files come with these set, which would cut or pad prompts silently.
        tokenizer.with_padding(None).with_truncation(None).map_err(invalid)?;
        let parse = |source: &String| ChatTemplate::new(source, &sources.named_tokens);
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
            markers: sources.markers().iter().filter_map(|marker| tokenizer.token_to_id(marker)).collect(),
            special: SpecialTokens::of(&tokenizer, sources)?,
            frame: frame(&tokenizer),
            sampling: sources.sampling,
            token_bytes: TokenBytes::of(&tokenizer)?,
            end_token: sources.named_tokens.get("eos_token").and_then(|token| tokenizer.token_to_id(token)),
            default_prompt: sources.default_prompt.clone(),
            inner: tokenizer,
        })
    }

    /// The vocabulary's size without added tokens, of which some models list more than they have embeddings for.
    pub fn base_vocab_size(&self) -> usize {
        self.inner.get_vocab_size(false)
    }

    pub fn end_token(&self) -> Option<u32> {
        self.end_token
    }

    /// How many tokens `text` has at least, if it is large and that is more than `limit`.
    ///
    /// Encoding takes hundreds of times a text's size in memory, so a very long one is counted in pieces, and only
    /// until the limit is passed.
    pub fn count_if_over_limit(&self, mut text: &str, limit: usize) -> Option<usize> {
        let mut tokens = 0;
        if text.len() <= ALWAYS_ENCODED_BYTES {
            return None;
        }
        while tokens <= limit && !text.is_empty() {
            let piece;
            (piece, text) = text.split_at(text.floor_char_boundary(PIECE_BYTES));
            tokens += self.encode_escaped(piece).ok()?.len().saturating_sub(TOKENS_ADDED_BY_A_CUT);
        }
        (tokens > limit).then_some(tokens)
    }

    /// Encodes a raw prompt. Its author may write special tokens, and the tokenizer can add its usual ones.
    pub fn encode_prompt(&self, prompt: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
        let encoding = self.inner.encode_fast(prompt, add_special_tokens).map_err(anyhow::Error::from_boxed)?;
        let ([before, after], tokens) = (&self.frame, encoding.get_ids());
        // A prompt that brings its own start token needs no second one. An encoder's text has both ends added, always.
        let is_doubled = add_special_tokens
            && after.is_empty()
            && tokens.strip_prefix(&before[..]).is_some_and(|own| own.starts_with(before));
        Ok(tokens[if is_doubled { before.len() } else { 0 }..].to_vec())
    }

    /// `None` if the model was not made to fill in the middle of a text.
    pub fn infill_tokens(&self) -> Option<InfillTokens> {
        InfillTokens::find(&self.frame[0], |text| self.inner.token_to_id(text))
    }

    /// Whether these begin and end as all texts from [`Self::encode_prompt`] do.
    pub fn has_start_and_end_tokens(&self, tokens: &[i64]) -> bool {
        let [before, after] =
            self.frame.each_ref().map(|part| part.iter().map(|&id| i64::from(id)).collect::<Vec<_>>());
        tokens.starts_with(&before) && tokens.ends_with(&after)
    }

    pub fn render_chat(&self, mut chat: Chat) -> Result<RenderedChat> {
        let template = self.tool_template.as_ref().filter(|_| !chat.tools.is_empty()).or(self.template.as_ref());
        let template = template.context("this model has no chat template; use /v1/completions")?;
        self.special.escape_special(&mut chat);
        let ending = chat.ending;
        let (text, reasoning) =
            template.render(chat).map_err(|error| anyhow!("the model's chat template refused: {error}"))?;
        Ok(RenderedChat { text, calls: template.calls.unwrap_or(CallFormat::Tagged), reasoning, ending })
    }

    pub fn encode_chat(&self, chat: &RenderedChat) -> Result<Vec<u32>> {
        self.encode_escaped(&chat.text)
    }

    /// Runs the tokenizer's stages one by one, to restore the messages' text once special tokens have been found.
    fn encode_escaped(&self, text: &str) -> Result<Vec<u32>> {
        let encode = || {
            let tokenizer = &self.inner;
            let mut pieces = tokenizer.get_added_vocabulary().extract_and_normalize(tokenizer.get_normalizer(), text);
            pieces.normalize(escape::unescape)?;
            if let Some(pre_tokenizer) = tokenizer.get_pre_tokenizer() {
                pre_tokenizer.pre_tokenize(&mut pieces)?;
            }
            pieces.tokenize(|piece| tokenizer.get_model().tokenize(piece.get()))?;
            pieces.into_encoding(None, 0, OffsetType::None)
        };
        Ok(encode().map_err(anyhow::Error::from_boxed)?.get_ids().to_vec())
    }

    /// What a token adds to a reply's text. Special tokens add nothing, except for markers if those are wanted.
    pub fn reply_bytes(&self, token: u32, with_markers: bool) -> Vec<u8> {
        let is_silent = self.special.contains(token) && !(with_markers && self.markers.contains(&token));
        if is_silent { Vec::new() } else { self.token_bytes(token) }
    }

    pub fn is_special(&self, token: u32) -> bool {
        self.special.contains(token)
    }

    /// Special tokens appear in the text.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.inner.decode(tokens, false).map_err(anyhow::Error::from_boxed)
    }

    /// The token's entry in the vocabulary, such as `Ġthe`.
    pub fn id_to_token(&self, token: u32) -> Option<String> {
        self.inner.id_to_token(token)
    }

    /// What a token stands for, which may be a part of a character. Empty for an id that the tokenizer lacks.
    pub fn token_bytes(&self, token: u32) -> Vec<u8> {
        match self.inner.get_added_vocabulary().get_added_tokens_decoder().get(&token) {
            // Gemma's runs of spaces are added tokens.
            Some(added) if !added.special && matches!(self.token_bytes, TokenBytes::SentencePiece { .. }) => {
                self.token_bytes.bytes(&added.content)
            }
            Some(added) => added.content.clone().into_bytes(),
            None => self.inner.id_to_token(token).map(|symbols| self.token_bytes.bytes(&symbols)).unwrap_or_default(),
        }
    }

    /// Whether a text's first token carries a space that is not part of the text.
    pub fn adds_prefix_space(&self) -> bool {
        self.token_bytes == TokenBytes::SentencePiece { adds_prefix_space: true }
    }
}

fn frame(tokenizer: &tokenizers::Tokenizer) -> [Vec<u32>; 2] {
    let text = Encoding::from_tokens(vec![Token::new(u32::MAX, String::new(), (0, 0))], 0);
    let framed = tokenizer.post_process(text, None, true).unwrap_or_default();
    let mut sides = framed.get_ids().split(|&id| id == u32::MAX).map(<[_]>::to_vec);
    [sides.next().unwrap_or_default(), sides.next().unwrap_or_default()]
}
