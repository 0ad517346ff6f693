//! A model's tokenizer and chat template: prompts and chats to tokens, and tokens to bytes.
//!
//! This crate reads no file. The loader collects a model's [`TokenizerSources`], and the gateway builds a
//! [`Tokenizer`] from them.

mod chat;
mod escape;
mod history;
mod infill;
mod jinja;
mod sampling;
mod sources;
mod special_tokens;
mod template;
#[cfg(test)]
mod tests;
mod token_bytes;
mod tokenizer;
mod tools;
mod turns;

pub use chat::{Chat, Ending, Reasoning, ReasoningFormat, RenderedChat};
pub use infill::InfillTokens;
pub use sampling::SamplingDefaults;
pub use sources::{TokenizerSources, added_token};
pub use tokenizer::Tokenizer;
pub use tools::CallFormat;
