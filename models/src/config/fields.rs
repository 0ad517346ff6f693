//! The fields of a `config.json`. One that nobody has read is refused, since ignoring it might give wrong answers.

use std::cell::RefCell;
use std::collections::HashSet;

use anyhow::{Context, Result, bail, ensure};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

/// Notes on a model's origin, and settings for training or for other programs.
const HARMLESS: &str = "
    architectures auto_map base_model_ep_plan base_model_pp_plan base_model_tp_plan cache_implementation
    chunk_size_feed_forward custom_pipelines directionality dtype finetuning_task gradient_checkpointing id2label
    initializer_range is_llama_config keys_to_ignore_at_inference label2id model_name model_type name num_labels
    num_nextn_predict_layers output_attentions output_hidden_states output_past output_router_logits pretraining_tp
    problem_type return_dict task_specific_params tf_legacy_loss tie_encoder_decoder tokenizer_class torch_dtype
    torchscript transformers.js_config use_bfloat16 use_cache use_flash_attention_2 attn_implementation
    init_method max_sequence_length model_max_length tokenizer_padding_side";
/// transformers 4 wrote its defaults for generation here. They count only in `generation_config.json`.
const GENERATION: &str = "
    bad_words_ids begin_suppress_tokens diversity_penalty do_sample early_stopping encoder_no_repeat_ngram_size
    length_penalty max_length max_new_tokens min_length no_repeat_ngram_size num_beam_groups num_beams
    num_return_sequences output_scores remove_invalid_values repetition_penalty return_dict_in_generate suppress_tokens
    temperature top_k top_p typical_p";
const HARMLESS_STARTS: [&str; 3] = ["_", "mtp_", "unsloth_"];
const HARMLESS_ENDS: [&str; 8] =
    ["_token_id", "_token_ids", "_token_index", "_version", "_dropout", "_dropout_prob", "_pdrop", "_loss_coef"];

#[derive(Debug)]
pub struct Fields {
    values: Map<String, Value>,
    read: RefCell<HashSet<String>>,
}

impl Fields {
    pub fn new(values: Map<String, Value>) -> Self {
        Self { values, read: RefCell::default() }
    }

    /// `None` if it is absent or null.
    pub fn get<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        self.ignore(&[name]);
        let value = self.values.get(name).filter(|value| !value.is_null());
        value.map(serde_path_to_error::deserialize).transpose().with_context(|| format!("{name} is not valid"))
    }

    pub fn flag(&self, name: &str) -> Result<bool> {
        Ok(self.get(name)?.unwrap_or(false))
    }

    /// `max` is far above any real model, and low enough that no size computed from this one overflows.
    pub fn find_size(&self, name: &str, max: usize) -> Result<Option<usize>> {
        self.get(name)?.map(|size| check_size(name, size, max)).transpose()
    }

    pub fn size(&self, name: &str, max: usize) -> Result<usize> {
        self.find_size(name, max)?.with_context(|| format!("{name} is missing"))
    }

    pub fn positive(&self, name: &str) -> Result<Option<f32>> {
        let number = self.get::<f32>(name)?;
        ensure!(number.is_none_or(|number| number.is_normal() && number > 0.0), "{name} must be positive");
        Ok(number)
    }

    /// For an option of which only these values are supported. They all mean the same.
    pub fn only<T: Into<Value>>(&self, name: &str, supported: impl IntoIterator<Item = T>) -> Result<()> {
        let supported: Vec<Value> = supported.into_iter().map(T::into).collect();
        let is_same = |a: &Value, b: &Value| a == b || a.as_f64().is_some_and(|a| Some(a) == b.as_f64());
        match self.get::<Value>(name)?.filter(|value| !supported.iter().any(|known| is_same(known, value))) {
            Some(value) => bail!("{name} is {value}, but only {} is supported", supported[0]),
            None => Ok(()),
        }
    }

    pub fn ignore(&self, names: &[&str]) {
        self.read.borrow_mut().extend(names.iter().map(|&name| name.into()));
    }

    pub fn refuse_unread(&self) -> Result<()> {
        let read = self.read.borrow();
        let unread = self.values.iter().filter(|&(name, value)| !value.is_null() && !read.contains(name));
        let unknown: Vec<_> = unread.map(|(name, _)| name.as_str()).filter(|name| !is_harmless(name)).collect();
        ensure!(
            unknown.is_empty(),
            "unsupported field {}; if the model's answers do not depend on it, serve a copy without it",
            unknown.join(", ")
        );
        Ok(())
    }
}

pub fn check_size(name: &str, size: usize, max: usize) -> Result<usize> {
    ensure!((1..=max).contains(&size), "{name} is {size}, but must be from 1 to {max}");
    Ok(size)
}

pub fn is_harmless(name: &str) -> bool {
    [HARMLESS, GENERATION].iter().any(|names| names.split_whitespace().any(|harmless| harmless == name))
        || HARMLESS_STARTS.iter().any(|start| name.starts_with(start))
        || HARMLESS_ENDS.iter().any(|end| name.ends_with(end))
}
