//! The two forms of a request before it is admitted: as a dialect has parsed it, and prepared for the journal.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use standfast_journal::{Request, TOP_LOGPROBS_MAX};

use super::detokenizer::Stops;
use super::grammar_check;
use super::identity::{Identity, fresh_number};
use super::models::ModelInstance;
use super::output_parser::OutputSyntax;
use crate::error::ApiError;
use crate::tenants::{Caller, TokenEstimate};

pub const CHOICES_MAX: usize = 128;
/// The most that one entry of `logit_bias` takes in a slot.
pub const BIAS_BYTES_MAX: usize = 32;
/// The same for 32 bits of the mask of allowed tokens.
pub const MASK_WORD_BYTES_MAX: usize = 11;
/// Each choice has its own copy of its prompt, grammar and biases, and writing those delays all streams.
const COPIED_BYTES_MAX: usize = 16 << 20;
/// What the limits count in advance for a reply without `max_tokens`.
const ESTIMATED_REPLY_TOKENS: usize = 256;

/// What a client has asked for, whichever dialect it used. A `&'static str` beside a value names the field that it
/// came from, for errors.
#[derive(Default)]
pub struct ParsedRequest {
    pub id_prefix: &'static str,
    pub prompt_param: &'static str,
    /// Each fits the context. For an embedding model, these are the inputs.
    pub prompts: Vec<Vec<u32>>,
    pub max_tokens: Option<(&'static str, usize)>,
    /// In place of `max_tokens`, a bound that may exceed the context, and that the limits do not count in advance.
    pub max_tokens_cap: Option<usize>,
    pub grammar: Option<(&'static str, String)>,
    /// What each choice's journal entry starts from. Only its sampling parameters and stop conditions are set.
    pub base: Request,
    pub cache_salt: String,
    pub identity: Option<Identity>,
    pub options: OutputOptions,
}

/// A request that is ready for its model's journal.
pub struct PreparedRequest {
    pub(super) model: Arc<ModelInstance>,
    /// Each takes a slot, and has its prompt.
    pub(super) choices: Vec<(Request, Arc<[u32]>)>,
    pub(super) estimate: TokenEstimate,
    pub(super) options: OutputOptions,
    pub(super) identity: Option<Identity>,
}

/// How the executor's tokens become the reply's content.
#[derive(Clone, Serialize, Deserialize)]
pub struct OutputOptions {
    pub stream: bool,
    /// If the stream's events have ids, the first that the client lacks.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub first_event: Option<usize>,
    pub return_token_ids: bool,
    /// Choices for each prompt.
    pub n: usize,
    pub top_logprobs: Option<usize>,
    pub prompt_logprobs: Option<usize>,
    pub stops: Stops,
    /// No stop string ends the reply within this many tokens.
    pub min_tokens: usize,
    /// The text keeps the stop string or the token that has ended it.
    pub includes_stop: bool,
    pub shows_special_tokens: bool,
    pub syntax: OutputSyntax,
    /// Each prompt's text, if its replies begin with that.
    pub echoes: Vec<String>,
    /// With `max_tokens: 0`. The executor samples one token all the same.
    pub only_echoes: bool,
}

impl Default for OutputOptions {
    fn default() -> Self {
        Self {
            stream: false,
            first_event: None,
            return_token_ids: false,
            n: 1,
            top_logprobs: None,
            prompt_logprobs: None,
            stops: Stops::default(),
            min_tokens: 0,
            includes_stop: false,
            shows_special_tokens: false,
            syntax: OutputSyntax::default(),
            echoes: Vec::new(),
            only_echoes: false,
        }
    }
}

impl OutputOptions {
    /// The number of alternatives that the journal has for each token. More of them give more tokens a known rank.
    pub fn recorded_logprobs(&self) -> Option<usize> {
        self.prompt_logprobs.map(|_| TOP_LOGPROBS_MAX).or(self.top_logprobs)
    }

    pub fn scores_prompt(&self) -> bool {
        self.prompt_logprobs.is_some() || !self.echoes.is_empty() && self.top_logprobs.is_some()
    }
}

impl PreparedRequest {
    /// `choices_max` is how many slots the model's queue has.
    pub fn new(
        mut parsed: ParsedRequest,
        model: Arc<ModelInstance>,
        caller: &Caller,
        choices_max: usize,
    ) -> Result<Self, ApiError> {
        let id = match parsed.identity {
            Some(identity) => identity.id(parsed.id_prefix),
            None => format!("{}{:032x}", parsed.id_prefix, fresh_number()),
        };
        let base = Request {
            id,
            tenant: caller.tenant.name.clone(),
            weight: caller.tenant.weight,
            cache_salt: format!("{} {}", caller.cache_scope, parsed.cache_salt),
            key_id: caller.key_id.clone(),
            ..std::mem::take(&mut parsed.base)
        };
        match model.dimensions() {
            Some(_) => Ok(Self::for_embedding(parsed, model, base)),
            None => Self::for_generation(parsed, model, base, choices_max),
        }
    }

    /// All inputs share one slot.
    fn for_embedding(
        ParsedRequest { prompts, options, identity, .. }: ParsedRequest,
        model: Arc<ModelInstance>,
        base: Request,
    ) -> Self {
        let (inputs, tokens) = (prompts.iter().map(Vec::len).collect(), prompts.concat());
        let estimate = TokenEstimate { tokens: tokens.len() as u64, certain_tokens: tokens.len() as u64 };
        let choices = vec![(Request { inputs, max_tokens: 0, ..base }, tokens.into())];
        Self { model, choices, estimate, options, identity }
    }

    fn for_generation(
        parsed: ParsedRequest,
        model: Arc<ModelInstance>,
        base: Request,
        choices_max: usize,
    ) -> Result<Self, ApiError> {
        let ParsedRequest {
            prompt_param,
            prompts,
            max_tokens: asked,
            max_tokens_cap,
            grammar,
            mut options,
            identity,
            ..
        } = parsed;
        options.only_echoes = matches!(asked, Some((_, 0)));
        let (grammar_param, grammar) = grammar.unzip();
        options.min_tokens = base.min_tokens;
        options.syntax.grammar_param = grammar_param.map(String::from);
        let base = Request {
            logprobs: options.recorded_logprobs(),
            scores_prompt: options.scores_prompt(),
            // Nothing can follow the end of a grammar.
            ignore_eos: base.ignore_eos && grammar.is_none(),
            grammar: grammar.or_else(|| Some(options.syntax.call_syntax()?.to_grammar())),
            ..base
        };
        check_size(&prompts, options.n, &base, choices_max)
            .map_err(|problem| ApiError::invalid(if options.n > 1 { "n" } else { prompt_param }, problem))?;

        let (mut choices, mut estimate) = (Vec::new(), TokenEstimate { tokens: 0, certain_tokens: 0 });
        for prompt in prompts.into_iter().map(Arc::<[u32]>::from) {
            let (asked, room) = (asked.map(|(_, tokens)| tokens), room(prompt.len(), asked, model.context())?);
            let default =
                max_tokens_cap.or(model.tokenizer.sampling.max_new_tokens).map_or(room, |tokens| tokens.min(room));
            let (reserved, max_tokens) =
                (asked.unwrap_or(default.min(ESTIMATED_REPLY_TOKENS)), asked.unwrap_or(default).max(1));
            estimate.tokens += (prompt.len() + options.n * reserved) as u64;
            estimate.certain_tokens += (prompt.len() + options.n * asked.unwrap_or(1)) as u64;
            choices.extend((0..options.n as u64).map(|index| {
                // The seeds lie far apart, so that no choice equals the first of a request with a nearby seed.
                let (seed, reserved_tokens) = (base.seed.wrapping_add(index << 48), reserved as u64);
                let request = Request { repeats_prompt: index > 0, seed, reserved_tokens, max_tokens, ..base.clone() };
                (request, Arc::clone(&prompt))
            }));
        }
        Ok(Self { model, choices, estimate, options, identity })
    }

    /// A schema that has passed before need not wait behind those that are being checked.
    pub fn has_unchecked_grammar(&self) -> bool {
        self.grammar().is_some_and(|(tenant, grammar, _)| !grammar_check::has_passed(tenant, grammar))
    }

    /// It blocks, and even a short schema can take long.
    pub fn check_grammar(self) -> Result<Self, ApiError> {
        self.grammar().map_or(Ok(()), |(tenant, grammar, param)| grammar_check::check(tenant, grammar, param))?;
        Ok(self)
    }

    /// The memory that the choices' copies of the grammar and the biases take.
    pub fn copied_bytes(&self) -> usize {
        let Request { grammar, logit_bias, allowed_mask, .. } = &self.choices[0].0;
        let lists = size_of_val(&**logit_bias) + size_of_val(&**allowed_mask);
        self.choices.len() * (grammar.as_ref().map_or(0, String::len) + lists)
    }

    /// The tenant, the grammar, and the field that the grammar came from.
    fn grammar(&self) -> Option<(&str, &str, &str)> {
        let Request { tenant, grammar, .. } = &self.choices[0].0;
        Some((tenant, grammar.as_ref()?, self.options.syntax.grammar_param.as_ref()?))
    }
}

/// What the context has left for the reply.
fn room(prompt_len: usize, asked: Option<(&'static str, usize)>, context: usize) -> Result<usize, ApiError> {
    match asked {
        Some((param, tokens)) if tokens > context - prompt_len => {
            let detail = format!("the prompt has {prompt_len} and `{param}` asks for {tokens} more");
            Err(ApiError::ContextExceeded { param, context, detail })
        }
        _ => Ok(context - prompt_len),
    }
}

fn check_size(prompts: &[Vec<u32>], n: usize, base: &Request, choices_max: usize) -> Result<(), String> {
    let (count, most) = (prompts.len() * n, CHOICES_MAX.min(choices_max));
    if count > most {
        return Err(format!("asks for {count} choices, but a request may have {most}"));
    }
    let each = base.grammar.as_ref().map_or(0, String::len)
        + base.logit_bias.len() * BIAS_BYTES_MAX
        + base.allowed_mask.len() * MASK_WORD_BYTES_MAX;
    let bytes: usize = prompts.iter().map(|prompt| n * (each + prompt.len() * size_of::<u64>())).sum();
    if count > 1 && bytes > COPIED_BYTES_MAX {
        return Err(format!("asks for {count} choices, which is too many with such large prompts, schemas or biases"));
    }
    Ok(())
}
