//! The fields of `/v1/completions`.

use standfast_journal::TOP_LOGPROBS_MAX;

use super::choices::{self, CHOICES_MAX, Wish};
use super::grammar::{self, Shape};
use super::prompts::{self, Prompt};
use super::{Api, Fields, Form};
use crate::error::ApiError;
use crate::state::Model;

pub fn parse(fields: &Fields<'_>, model: &Model) -> Result<Wish, ApiError> {
    fields.unsupported("suffix", &[r#""""#])?;
    let top_logprobs = fields.within("logprobs", 0..=TOP_LOGPROBS_MAX as i64)?.map(|top| top as usize);
    let mut form = Form { api: Api::Text, n: choices::n(fields)?, top_logprobs, ..Form::default() };
    let grammar = Shape { answer: grammar::response_format(fields)?, ..Shape::default() }.grammar(&form.syntax)?;
    let (mut prompts, echoes) = (Vec::new(), fields.flag("echo")?);
    for prompt in prompts::parse(fields, "prompt", model, CHOICES_MAX)? {
        prompts.push(prompt.encode_within(fields, "prompt", model, 1)?);
        match prompt {
            _ if !echoes => {}
            Prompt::Text(text) => form.echoes.push(text),
            Prompt::Tokens(tokens) => {
                form.echoes.push(model.text.decode(&tokens).map_err(|error| fields.invalid("prompt", error))?)
            }
        }
    }
    Ok(Wish { param: "prompt", prompts, grammar, form })
}
