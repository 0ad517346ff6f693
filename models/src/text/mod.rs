//! A model's text: chats and prompts to tokens, and tokens to bytes.

mod control;
mod python_json;
mod sources;
mod spelling;
mod template;
#[cfg(test)]
mod tests;

use anyhow::{Context, Result, anyhow};
use serde_json::Value;
pub use sources::TextSources;
pub(crate) use spelling::byte_symbol;
use tokenizers::{Model, OffsetType, PreTokenizer, Tokenizer};

use self::control::ControlTokens;
use self::spelling::Spelling;
use self::template::Template;

pub struct Text {
    tokenizer: Tokenizer,
    template: Option<Template>,
    control: ControlTokens,
    spelling: Spelling,
    end_token: Option<u32>,
    token_bytes_max: usize,
}

/// A chat as its template writes it, with the messages' own control tokens disarmed.
pub struct RenderedChat(String);

impl RenderedChat {
    pub fn bytes(&self) -> usize {
        self.0.len()
    }
}

impl Text {
    pub fn new(sources: &TextSources) -> Result<Self> {
        let invalid = |error| anyhow!("tokenizer.json is not valid: {error}");
        let mut tokenizer: Tokenizer = sources.tokenizer.parse().map_err(invalid)?;
        // Some files come with these set, which would cut or pad prompts silently.
        tokenizer.with_padding(None).with_truncation(None).map_err(invalid)?;
        let template = sources.chat_template.as_ref().map(|source| Template::new(source, &sources.named_tokens));
        Ok(Self {
            template: template.transpose().context("the chat template is not valid")?,
            control: ControlTokens::of(&tokenizer)?,
            spelling: Spelling::of(&tokenizer)?,
            end_token: sources.named_tokens.get("eos_token").and_then(|token| tokenizer.token_to_id(token)),
            token_bytes_max: tokenizer.get_vocab(true).keys().map(String::len).max().unwrap_or(1).max(1),
            tokenizer,
        })
    }

    pub fn end_token(&self) -> Option<u32> {
        self.end_token
    }

    /// A lower bound, which lets a hopeless prompt be refused without the work of encoding it.
    pub fn tokens_at_least(&self, text_bytes: usize) -> usize {
        text_bytes / self.token_bytes_max
    }

    /// Encodes a raw prompt. Its author may write control tokens, and the tokenizer adds its usual ones.
    pub fn encode_prompt(&self, prompt: &str) -> Result<Vec<u32>> {
        Ok(self.tokenizer.encode_fast(prompt, true).map_err(anyhow::Error::from_boxed)?.get_ids().to_vec())
    }

    pub fn render_chat(&self, mut messages: Vec<Value>) -> Result<RenderedChat> {
        let template = self.template.as_ref().context("this model has no chat template; use /v1/completions")?;
        messages.iter_mut().for_each(|message| self.control.disarm_all(message));
        let text = template.render(&messages).map_err(|error| anyhow!("the model's chat template refused: {error}"))?;
        Ok(RenderedChat(text))
    }

    /// Runs the tokenizer's stages one by one, to restore the messages' text once control tokens have been found.
    pub fn encode_chat(&self, chat: &RenderedChat) -> Result<Vec<u32>> {
        let encode = || {
            let tokenizer = &self.tokenizer;
            let mut pieces =
                tokenizer.get_added_vocabulary().extract_and_normalize(tokenizer.get_normalizer(), &chat.0);
            pieces.normalize(control::restore)?;
            if let Some(pre_tokenizer) = tokenizer.get_pre_tokenizer() {
                pre_tokenizer.pre_tokenize(&mut pieces)?;
            }
            pieces.tokenize(|piece| tokenizer.get_model().tokenize(piece.get()))?;
            pieces.into_encoding(None, 0, OffsetType::None)
        };
        Ok(encode().map_err(anyhow::Error::from_boxed)?.get_ids().to_vec())
    }

    /// Control tokens are no part of a reply's text.
    pub fn is_control(&self, token: u32) -> bool {
        self.control.contains(token)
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
