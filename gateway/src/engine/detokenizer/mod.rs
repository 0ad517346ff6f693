//! Turns one choice's tokens into output: it decodes them, separates reasoning and tool calls, and applies stop
//! strings.

mod echo;
mod stop;
mod utf8;

use std::mem;
use std::sync::Arc;

use standfast_journal::{EndReason, Progress};

use self::echo::EchoCursor;
use self::stop::StopFilter;
pub use self::stop::Stops;
use self::utf8::Utf8Decoder;
use super::admission::RequestInfo;
use super::models::ModelInstance;
use super::output_parser::{Delta, OutputParser, OutputSyntax};
use crate::error::ApiError;

pub struct Detokenizer {
    pub index: usize,
    info: Arc<RequestInfo>,
    model: Arc<ModelInstance>,
    /// How many of the prompt's tokens have been echoed.
    echoed: usize,
    echo_cursor: EchoCursor,
    pub tokens: usize,
    /// The number of characters in the tokens so far.
    pub text_offset: usize,
    drops_first_space: bool,
    utf8: Utf8Decoder,
    stops: StopFilter,
    parser: OutputParser,
    has_called: bool,
    /// In a reply that is not streamed, the tool call whose arguments have not ended yet.
    open_call: Vec<Delta>,
}

/// What one token adds to a choice.
#[derive(Default)]
pub struct TokenOutput {
    pub choice: usize,
    /// `None` in an echo of the prompt.
    pub token: Option<u32>,
    pub is_reasoning: bool,
    pub deltas: Vec<Delta>,
    pub logprobs: Option<TokenLogprobs>,
    pub finish: Option<FinishReason>,
    /// The one that has ended the choice.
    pub stop_string: Option<String>,
    /// The length of the token's text, and of the text that is held back because it may be the start of a stop string.
    pub text_bytes: usize,
    pub held_bytes: usize,
}

pub struct TokenLogprobs {
    pub token: u32,
    /// `None` for a prompt's first token.
    pub logprob: Option<f32>,
    pub top: Vec<(u32, f32)>,
    pub text_offset: usize,
}

#[derive(Clone, Copy, PartialEq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum FinishReason {
    Stop,
    Length,
    ToolCalls,
}

impl Detokenizer {
    pub fn new(index: usize, info: Arc<RequestInfo>, model: Arc<ModelInstance>, syntax: Arc<OutputSyntax>) -> Self {
        Self {
            index,
            echoed: if info.options.echoes.is_empty() { info.prompt_len(index) } else { 0 },
            echo_cursor: EchoCursor::default(),
            tokens: 0,
            text_offset: 0,
            drops_first_space: syntax.drops_first_space,
            utf8: Utf8Decoder::new(),
            stops: StopFilter::new(info.options.stops.clone()),
            parser: OutputParser::new(syntax),
            has_called: false,
            open_call: Vec::new(),
            info,
            model,
        }
    }

    /// Whether it holds no state, so that the rest of the output does not depend on the tokens so far. Do not call it
    /// after the choice has finished.
    pub fn is_clear(&self) -> bool {
        !self.drops_first_space && self.utf8.is_clear() && self.stops.is_clear() && self.parser.is_clear()
    }

    pub fn skip(&mut self, tokens: usize, text_offset: usize) {
        (self.tokens, self.text_offset, self.drops_first_space) = (tokens, text_offset, false);
        self.parser.skip();
    }

    /// The progress of this choice's slot, if that has another token or has ended.
    pub fn new_progress(&self, slots: &[Option<Progress>]) -> Option<Progress> {
        slots[self.index].filter(|progress| progress.generated > self.tokens || progress.end.is_some())
    }

    /// Takes the next token. `progress` comes from [`Self::new_progress`].
    pub fn next_output(&mut self, progress: Progress) -> Result<TokenOutput, ApiError> {
        let prompt_len = self.info.prompt_len(self.index);
        if progress.generated <= self.tokens {
            let param =
                self.info.options.syntax.grammar_param.as_ref().filter(|_| progress.end == Some(EndReason::Stuck));
            let problem = "cannot be enforced beyond this point of the reply: it is too intricate, or has a dead end";
            return Err(param.map_or(ApiError::Failed, |param| ApiError::invalid(param, problem)));
        } else if self.echoed < prompt_len {
            return self.echo(prompt_len);
        }
        let (token, logprobs) = self.read(prompt_len + self.tokens)?;
        self.tokens += 1;
        let end = progress
            .end
            .filter(|&end| progress.generated == self.tokens && matches!(end, EndReason::Stop | EndReason::Length));
        let was_thinking = self.parser.is_thinking();
        let text = self.decode(token, end);
        let mut parsed = self.parser.push(&text);
        let is_last = end.is_some() || self.parser.is_done();
        parsed.extend(is_last.then(|| self.parser.flush()).flatten());
        let (mut deltas, stopped) = self.cut_at_stop(parsed, is_last);
        let is_in_call = !stopped && self.parser.is_in_arguments();
        if !self.info.options.stream {
            self.withhold_open_call(&mut deltas, is_in_call);
        }
        let finish = match end {
            _ if !stopped && !is_last => None,
            // A call that one of `stop_token_ids` has cut short also ends with `length`, or it would look complete.
            _ if is_in_call => Some(FinishReason::Length),
            Some(EndReason::Length) if !stopped && !self.parser.is_done() => Some(FinishReason::Length),
            _ if self.has_called => Some(FinishReason::ToolCalls),
            _ => Some(FinishReason::Stop),
        };
        let is_reasoning = was_thinking || self.parser.is_thinking();
        let (text_bytes, held_bytes) = (text.len(), self.stops.held_bytes());
        Ok(TokenOutput {
            choice: self.index,
            token: Some(token),
            is_reasoning,
            deltas,
            logprobs,
            finish,
            stop_string: self.stops.ended_by().map(String::from),
            text_bytes,
            held_bytes,
        })
    }

    /// Stop strings apply only to content. In reasoning they would end the reply before its answer, and in a tool call
    /// they would leave arguments that do not parse.
    fn cut_at_stop(&mut self, parsed: Vec<Delta>, is_last: bool) -> (Vec<Delta>, bool) {
        let (options, mut deltas) = (&self.info.options, Vec::new());
        (self.stops.ignores_matches, self.stops.keeps_match) =
            (self.tokens <= options.min_tokens, options.includes_stop);
        for delta in parsed {
            match delta {
                Delta::Content(text) => {
                    let (safe, stopped) = self.stops.push(&text, false);
                    Delta::Content(safe).add_to(&mut deltas);
                    if stopped {
                        return (deltas, true);
                    }
                }
                Delta::Call(_) => {
                    Delta::Content(self.stops.push("", true).0).add_to(&mut deltas);
                    deltas.push(delta);
                    self.has_called = true;
                }
                Delta::Reasoning(_) | Delta::Arguments(_) => delta.add_to(&mut deltas),
            }
        }
        if is_last {
            Delta::Content(self.stops.push("", true).0).add_to(&mut deltas);
        }
        (deltas, false)
    }

    /// Holds back a tool call until its arguments end, so that one that is cut short is never returned.
    fn withhold_open_call(&mut self, deltas: &mut Vec<Delta>, is_in_call: bool) {
        if is_in_call || !self.open_call.is_empty() {
            deltas.drain(..).for_each(|delta| delta.add_to(&mut self.open_call));
            let start = self.open_call.iter().rposition(|delta| matches!(delta, Delta::Call(_))).filter(|_| is_in_call);
            deltas.extend(self.open_call.drain(..start.unwrap_or(self.open_call.len())));
        }
    }

    /// Echoes the prompt. The first output has its whole text. With log-probabilities, each of its tokens has an
    /// output.
    fn echo(&mut self, prompt_len: usize) -> Result<TokenOutput, ApiError> {
        let (token, logprobs) = self.read(self.echoed)?;
        let (options, mut output) =
            (&self.info.options, TokenOutput { choice: self.index, logprobs, ..TokenOutput::default() });
        let text = &options.echoes[self.index / options.n];
        if let Some(logprobs) = &mut output.logprobs {
            let (bytes, is_control) = (self.model.tokenizer.token_bytes(token), self.model.tokenizer.is_special(token));
            logprobs.text_offset = self.echo_cursor.take(text, &bytes, is_control);
        }
        output.deltas.extend((self.echoed == 0).then(|| Delta::Content(text.clone())));
        self.echoed = if output.logprobs.is_some() { self.echoed + 1 } else { prompt_len };
        if self.echoed == prompt_len {
            (self.text_offset, output.finish) =
                (text.chars().count(), options.only_echoes.then_some(FinishReason::Length));
        }
        Ok(output)
    }

    fn read(&mut self, position: usize) -> Result<(u32, Option<TokenLogprobs>), ApiError> {
        let (journal, slot) = (self.model.journal(), self.info.slot_refs[self.index].slot);
        let token = journal.tokens(slot, position..position + 1)?[0];
        let Some(top) = self.info.options.top_logprobs else { return Ok((token, None)) };
        let mut logprobs = TokenLogprobs { token, logprob: None, top: Vec::new(), text_offset: self.text_offset };
        if position > 0 {
            let recorded = self.info.options.recorded_logprobs().unwrap_or(top);
            logprobs.top = journal.logprobs(slot, position, recorded.min(self.model.vocabulary))?;
            logprobs.logprob = Some(logprobs.top.remove(0).1);
            logprobs.top.truncate(top);
        }
        self.text_offset += echo::characters(&self.bytes(token));
        Ok((token, Some(logprobs)))
    }

    fn bytes(&self, token: u32) -> Vec<u8> {
        match self.info.options.shows_special_tokens {
            true => self.model.tokenizer.token_bytes(token),
            false => self.model.tokenizer.reply_bytes(token, self.info.options.syntax.has_markers()),
        }
    }

    fn decode(&mut self, token: u32, end: Option<EndReason>) -> String {
        let is_hidden = end == Some(EndReason::Stop) && !self.info.options.includes_stop;
        let bytes = if is_hidden { Vec::new() } else { self.bytes(token) };
        let drops_space = !bytes.is_empty() && mem::take(&mut self.drops_first_space);
        let bytes = bytes.strip_prefix(b" ").filter(|_| drops_space).unwrap_or(&bytes);
        self.utf8.push(bytes, end.is_some())
    }
}
