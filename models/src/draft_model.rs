//! A second, smaller model that is loaded with a model, as its draft program.

use std::cell::Cell;

use anyhow::{Context, Result, bail, ensure};
use standfast_control::Quantization;
use standfast_device::{Program, Target, cuda};
use standfast_tokenizer::{Tokenizer, TokenizerSources};

use crate::config::Config;
use crate::families;
use crate::files::Files;
use crate::format_choice::Recipe;
use crate::packed_weights::PackedWeights;
use crate::source::{EarlyChecks, Source};

/// Models with one tokenizer may still differ in their added tokens, and in how they pad their embeddings.
const SPARE_TOKENS_MAX: usize = 1024;

pub struct DraftModel<'a> {
    name: &'a str,
    pub source: Source<'a>,
    /// Parsing two tokenizers takes long, so they are compared once.
    has_suited: Cell<bool>,
}

impl<'a> DraftModel<'a> {
    pub fn open(name: &'a str, files: &'a Files, max_model_len: Option<usize>) -> Result<Self> {
        let checks = EarlyChecks { config: &|_, _| Ok(()), text: &|_, _| Ok(()) };
        let source = Source::open(name, files, max_model_len, true, &checks).with_context(|| context(name))?;
        ensure!(!source.config.family.is_encoder(), "{}: it is an embedding model", context(name));
        Ok(Self { name, source, has_suited: Cell::new(false) })
    }

    /// Checks that it can draft for its model, which has this config and tokenizer.
    pub fn check_suits(&self, config: &Config, text: &TokenizerSources) -> Result<()> {
        if self.has_suited.get() {
            return Ok(());
        }
        let (name, own_size, size) = (self.name, self.source.config.vocab_size, config.vocab_size);
        ensure!(!config.family.is_encoder(), "an embedding model has no use for the draft model {name}");
        let other = format!("its draft model {name} has another vocabulary");
        ensure!(own_size.abs_diff(size) <= SPARE_TOKENS_MAX, "{other}: {own_size} tokens, not {size}");
        let tokenizers = [Tokenizer::new(&self.source.text).with_context(|| context(name))?, Tokenizer::new(text)?];
        for token in 0..tokenizers[0].base_vocab_size().min(tokenizers[1].base_vocab_size()) as u32 {
            // A special token has no bytes.
            let [own, wanted] = tokenizers.each_ref().map(|tokenizer| tokenizer.reply_bytes(token, false));
            if own != wanted && !own.is_empty() && !wanted.is_empty() {
                let [own, wanted] = [&own, &wanted].map(|bytes| String::from_utf8_lossy(bytes));
                bail!("{other}: token {token} is {own:?}, not {wanted:?}");
            }
        }
        self.has_suited.set(true);
        Ok(())
    }

    /// Returns the `model` with this as its draft program, whose weights follow the model's `bytes`.
    ///
    /// They get at most eight bits. That halves a draft's time, and changes hardly any of its guesses.
    pub fn plan(&self, model: &Program, target: Target, bytes: usize) -> Result<(Program, PackedWeights<'_>)> {
        let Source { config, tensors, .. } = &self.source;
        let recipe = Some(Recipe::new(Quantization::Q8_0, config));
        let mut packed = PackedWeights::new(target, recipe, &**tensors).after(bytes);
        let draft = families::plan(config, &mut packed).and_then(|draft| packed.check().map(|()| draft));
        let draft = draft.with_context(|| context(self.name))?;
        if let Some(problem) = cuda::unsupported(&draft).filter(|_| target == Target::Cuda) {
            bail!("{}: {problem}", context(self.name));
        }
        Ok((Program { draft: Some(draft.into()), ..model.clone() }, packed))
    }
}

fn context(name: &str) -> String {
    format!("cannot load its draft model {name}")
}
