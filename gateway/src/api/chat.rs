//! From a rendered chat and its tools to a request, whichever dialect they came in.

use standfast_tokenizer::{ReasoningFormat, RenderedChat};

use super::grammar::{AnswerSchema, Constraints};
use super::prompts;
use super::tools::Tools;
use crate::engine::{ModelInstance, OutputOptions, OutputSyntax, ParsedRequest};
use crate::error::ApiError;

/// `param` is the field that the messages came from.
pub fn to_request(
    chat: &RenderedChat,
    param: &'static str,
    tools: Tools,
    answer: Option<AnswerSchema>,
    model: &ModelInstance,
) -> Result<ParsedRequest, ApiError> {
    prompts::check_text_size(&chat.text, param, model)?;
    let tokens = model.tokenizer.encode_chat(chat).map_err(|error| ApiError::invalid(param, error))?;
    let prompt = prompts::check_fit(prompts::check_tokens(tokens, param, model)?, param, model, 1)?;
    let syntax = OutputSyntax {
        reasoning: chat.reasoning,
        reasoning_format: ReasoningFormat::of(chat.calls),
        calls: tools.calls(chat.calls, answer.is_some()),
        // A chat's reply is a text of its own, rather than the prompt's continuation.
        drops_first_space: model.tokenizer.adds_prefix_space(),
        grammar_param: None,
    };
    let grammar = Constraints { answer, tools }.grammar(&syntax)?;
    let options = OutputOptions { syntax, ..OutputOptions::default() };
    Ok(ParsedRequest { prompt_param: param, prompts: vec![prompt], grammar, options, ..ParsedRequest::default() })
}
