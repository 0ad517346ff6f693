//! What a source holds, whether it is a checkpoint, a GGUF file or synthetic.

use anyhow::Result;
use standfast_tokenizer::TokenizerSources;

use crate::checkpoint::{Checkpoint, ExpectedTensors};
use crate::config::Config;
use crate::files::Files;
use crate::packed_weights::TensorSource;
use crate::synthetic::{self, RandomTensors};
use crate::{gguf, tokenizer_files};

pub struct Source<'a> {
    pub config: Config,
    pub text: TokenizerSources,
    pub tensors: Box<dyn TensorSource>,
    /// `None` if it is synthetic.
    pub files: Option<&'a Files>,
}

/// Chances to refuse a checkpoint before its weights are downloaded.
pub struct EarlyChecks<'a> {
    /// With the tensors that the config leads one to expect.
    pub config: &'a dyn Fn(&Config, &dyn TensorSource) -> Result<()>,
    pub text: &'a dyn Fn(&Config, &TokenizerSources) -> Result<()>,
}

impl<'a> Source<'a> {
    /// Unless it `needs_weights`, a checkpoint's tensors are only the expected ones.
    pub fn open(
        name: &str,
        files: &'a Files,
        max_model_len: Option<usize>,
        needs_weights: bool,
        checks: &EarlyChecks<'_>,
    ) -> Result<Self> {
        if let Some(name) = name.strip_prefix("synthetic:") {
            let (config, text) = synthetic::describe(name)?;
            return Ok(Self { config, text, tensors: Box::new(RandomTensors), files: None });
        }
        if let parts @ 1.. = files.count_gguf_parts()? {
            let (mut config, text, tensors) = gguf::open(files, parts)?;
            config.max_model_len = max_model_len;
            return Ok(Self { config, text, tensors: Box::new(tensors), files: Some(files) });
        }
        let mut config = Config::read(files)?;
        config.max_model_len = max_model_len;
        let mut tensors: Box<dyn TensorSource> = Box::new(ExpectedTensors(config.quantized.clone()));
        (checks.config)(&config, &*tensors)?;
        let mut text = tokenizer_files::read(files, config.family.is_encoder())?;
        config.pooling_config.iter().try_for_each(|pooling_config| pooling_config.apply_to(&mut text))?;
        (checks.text)(&config, &text)?;
        if needs_weights {
            let mut checkpoint = Checkpoint::open(files, &config)?;
            config.tie_word_embeddings = config.tie_word_embeddings && checkpoint.tie_embeddings()?;
            tensors = Box::new(checkpoint);
        }
        Ok(Self { config, text, tensors, files: Some(files) })
    }

    /// Call it once it has loaded. The version of its files, which is empty if it has none.
    pub fn finish(&self) -> Result<String> {
        self.files.map_or(Ok(String::new()), Files::finish)
    }
}
