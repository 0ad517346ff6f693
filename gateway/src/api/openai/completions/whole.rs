//! Writes the unstreamed replies of `/v1/chat/completions` and `/v1/completions`. Each choice is a section.
//!
//! A choice's tokens are read once for its text, and once more for each list of log-probabilities. So only one choice's
//! text is ever in memory, and none of those lists.

use std::ops::Range;
use std::sync::Arc;

use standfast_journal::{Progress, TOP_LOGPROBS_MAX};

use super::CompletionFormat;
use super::logprobs::{self, Column};
use super::stream::Part;
use super::types::{self, Content};
use crate::api::chunked_json::{JsonBuffer, JsonSections};
use crate::api::openai::Endpoint;
use crate::engine::{Detokenizer, ModelInstance, OutputSyntax, Progresses, RequestInfo, TokenOutput, Usage};
use crate::error::ApiError;

pub struct WholeCompletion {
    format: CompletionFormat,
    info: Arc<RequestInfo>,
    model: Arc<ModelInstance>,
    syntax: Arc<OutputSyntax>,
    /// The choices' progress at a time when all had finished.
    progresses: Progresses,
    usage: Usage,
    // The fields from here on describe the choice that is being written.
    reader: Option<Detokenizer>,
    part: Part,
    has_logprobs: bool,
    /// The list that this pass over the tokens writes, and its number of entries so far. `None` in the pass for the
    /// text.
    column: Option<(usize, usize)>,
    /// While `prompt_logprobs` is being written, the positions that are still to come.
    unscored: Option<Range<usize>>,
}

impl WholeCompletion {
    pub fn new(
        format: CompletionFormat,
        info: Arc<RequestInfo>,
        model: Arc<ModelInstance>,
        progresses: Progresses,
        usage: Usage,
    ) -> Self {
        let (syntax, part) = (Arc::new(info.options.syntax.clone()), Part::default());
        Self {
            format,
            info,
            model,
            syntax,
            progresses,
            usage,
            reader: None,
            part,
            has_logprobs: false,
            column: None,
            unscored: None,
        }
    }

    /// Reads a choice's next token. After the last one, it starts again from the first.
    fn read(&mut self, index: usize) -> Result<TokenOutput, ApiError> {
        let progress: Progress = self.progresses[index].ok_or(ApiError::Failed)?;
        let new = || Detokenizer::new(index, Arc::clone(&self.info), Arc::clone(&self.model), Arc::clone(&self.syntax));
        let output = self.reader.get_or_insert_with(new).next_output(progress)?;
        self.reader.take_if(|_| output.finish.is_some());
        Ok(output)
    }

    fn open_choice(&mut self, index: usize, json: &mut JsonBuffer) {
        let RequestInfo { id, created_unix_s, options, .. } = &*self.info;
        if index == 0 {
            json.value(r#"{"id":"#, id);
            json.value(
                r#","object":"#,
                &if self.format.endpoint == Endpoint::Text { "text_completion" } else { "chat.completion" },
            );
            json.value(r#","created":"#, created_unix_s);
            json.value(r#","model":"#, &self.model.id);
        }
        json.value(if index == 0 { r#","choices":[{"index":"# } else { r#",{"index":"# }, &index);
        match self.part.take_content(self.format.endpoint, options.stream, true) {
            Content::Text(text) => json.value(r#","text":"#, &text),
            Content::Message(message) | Content::Delta(message) => json.value(r#","message":"#, &message),
        }
        json.raw(r#","logprobs":"#);
    }

    /// Returns whether that ends the section, as [`Self::end_section`] and [`Self::score`] do.
    fn close_choice(&mut self, index: usize, json: &mut JsonBuffer) -> Result<bool, ApiError> {
        let Part { tokens, finish, .. } = std::mem::take(&mut self.part);
        json.value(r#","finish_reason":"#, &finish);
        if self.info.options.return_token_ids {
            json.value(r#","token_ids":"#, &tokens);
        }
        if self.write_prompt(index, Endpoint::Text, json)? { self.end_section(index, json) } else { Ok(false) }
    }

    fn end_section(&mut self, index: usize, json: &mut JsonBuffer) -> Result<bool, ApiError> {
        json.raw("}");
        if index + 1 == self.sections() {
            json.value(r#"],"usage":"#, &types::Usage::from(self.usage));
            if !self.write_prompt(0, Endpoint::Chat, json)? {
                return Ok(false);
            }
            json.raw("}");
        }
        Ok(true)
    }

    /// Each endpoint has the prompt's token ids and scores where vLLM puts them. Returns false if scores are to follow.
    fn write_prompt(&mut self, choice: usize, endpoint: Endpoint, json: &mut JsonBuffer) -> Result<bool, ApiError> {
        let (options, is_here) = (&self.info.options, self.format.endpoint == endpoint);
        if is_here && options.return_token_ids {
            let (slot, len) = (self.info.slot_refs[choice].slot, self.info.prompt_len(choice));
            json.value(r#","prompt_token_ids":"#, &self.model.journal().tokens(slot, 0..len)?);
        }
        if is_here && options.prompt_logprobs.is_some() {
            json.raw(r#","prompt_logprobs":[null"#);
            self.unscored = Some(1..self.info.prompt_len(choice));
        }
        Ok(self.unscored.is_none())
    }

    /// Writes the score of the prompt's token at `position`, or ends their list.
    fn score(&mut self, index: usize, position: Option<usize>, json: &mut JsonBuffer) -> Result<bool, ApiError> {
        let Some(position) = position else {
            self.unscored = None;
            json.raw(if self.format.endpoint == Endpoint::Text { "]" } else { "]}" });
            return if self.format.endpoint == Endpoint::Text { self.end_section(index, json) } else { Ok(true) };
        };
        let (slot, top) = (self.info.slot_refs[index].slot, self.info.options.prompt_logprobs.unwrap_or(0));
        let recorded = self.model.journal().logprobs(slot, position, TOP_LOGPROBS_MAX.min(self.model.vocabulary))?;
        json.value(",", &logprobs::prompt_entry(&recorded, top, &self.model.tokenizer));
        Ok(false)
    }
}

impl JsonSections for WholeCompletion {
    fn sections(&self) -> usize {
        self.progresses.len()
    }

    fn step(&mut self, index: usize, _: usize, json: &mut JsonBuffer) -> Result<bool, ApiError> {
        if let Some(position) = self.unscored.as_mut().map(Range::next) {
            return self.score(index, position, json);
        }
        let TokenOutput { token, deltas, logprobs, finish, .. } = self.read(index)?;
        let (columns, end) = logprobs::columns(self.format.endpoint);
        match (&mut self.column, logprobs) {
            (None, logprobs) => {
                deltas.into_iter().for_each(|delta| self.part.add(delta, &self.info, index));
                self.part.tokens.extend(token);
                self.part.finish = finish;
                self.has_logprobs |= logprobs.is_some();
            }
            (Some((column, entries)), Some(logprobs)) => {
                let entry = logprobs::Entry {
                    column: columns[*column].1,
                    tokenizer: &self.model.tokenizer,
                    logprobs: &logprobs,
                };
                json.value(if *entries == 0 { "" } else { "," }, &entry);
                *entries += 1;
            }
            (Some(_), None) => {}
        }
        if finish.is_none() {
            return Ok(false);
        } else if self.column.is_none() {
            self.open_choice(index, json);
        }
        let next = self.column.map_or(0, |(column, _)| column + 1);
        let opening: Option<&(&str, Column)> = columns.get(next).filter(|_| self.has_logprobs);
        self.column = opening.map(|_| (next, 0));
        if let Some((opening, _)) = opening {
            json.raw(opening);
            return Ok(false);
        }
        json.raw(if std::mem::take(&mut self.has_logprobs) { end } else { "null" });
        self.close_choice(index, json)
    }
}
