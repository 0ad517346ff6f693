//! The unstreamed replies of `/v1/chat/completions` and `/v1/completions`. Each choice is a section.
//!
//! A choice's tokens are read once for its text, and once more for each list of log-probabilities. So only one
//! choice's text is ever in memory, and none of those lists.

use std::sync::Arc;

use standfast_journal::Progress;

use super::completion::Part;
use super::document::{Document, Json};
use super::logprobs::{self, Column};
use super::wire::{self, Content};
use crate::admission::Admission;
use crate::choice::{Choice, Piece};
use crate::desk::Progresses;
use crate::error::ApiError;
use crate::generation::Usage;
use crate::parser::Syntax;
use crate::request::Api;
use crate::state::Model;

pub struct WholeCompletion {
    admission: Arc<Admission>,
    model: Arc<Model>,
    syntax: Arc<Syntax>,
    /// From when every choice had all its tokens.
    slots: Progresses,
    usage: Usage,
    // The rest is about the choice that is being written.
    reader: Option<Choice>,
    part: Part,
    has_scores: bool,
    /// The list that this reading of its tokens is for, with the entries so far. `None` for the text.
    column: Option<(usize, usize)>,
}

impl WholeCompletion {
    pub fn new(admission: Arc<Admission>, model: Arc<Model>, slots: Progresses, usage: Usage) -> Self {
        let (syntax, part) = (Arc::new(admission.form.syntax.clone()), Part::default());
        Self { admission, model, syntax, slots, usage, reader: None, part, has_scores: false, column: None }
    }

    /// After a choice's last piece, it begins again.
    fn read(&mut self, index: usize) -> Result<Piece, ApiError> {
        let progress: Progress = self.slots[index].ok_or(ApiError::Failed)?;
        let new = || Choice::new(index, Arc::clone(&self.admission), Arc::clone(&self.model), Arc::clone(&self.syntax));
        let piece = self.reader.get_or_insert_with(new).take_piece(progress)?;
        self.reader.take_if(|_| piece.finish.is_some());
        Ok(piece)
    }

    fn open_choice(&mut self, index: usize, json: &mut Json) {
        let Admission { id, created_unix_s, form, .. } = &*self.admission;
        if index == 0 {
            json.value(r#"{"id":"#, id);
            json.value(r#","object":"#, &if form.api == Api::Text { "text_completion" } else { "chat.completion" });
            json.value(r#","created":"#, created_unix_s);
            json.value(r#","model":"#, &self.model.id);
        }
        json.value(if index == 0 { r#","choices":[{"index":"# } else { r#",{"index":"# }, &index);
        match self.part.take_content(form, true) {
            Content::Text(text) => json.value(r#","text":"#, &text),
            Content::Message(message) | Content::Delta(message) => json.value(r#","message":"#, &message),
        }
        json.raw(r#","logprobs":"#);
    }

    fn close_choice(&mut self, index: usize, json: &mut Json) -> Result<(), ApiError> {
        let (Part { tokens, finish, .. }, form) = (std::mem::take(&mut self.part), &self.admission.form);
        // Each API has them where vLLM puts them.
        let write_prompt = |choice: usize, api, json: &mut Json| {
            if form.return_token_ids && form.api == api {
                let (slot, len) = (self.admission.places[choice].slot, self.admission.prompt_len(choice));
                json.value(r#","prompt_token_ids":"#, &self.model.desk.journal().tokens(slot, 0..len)?);
            }
            Ok::<_, ApiError>(())
        };
        json.value(r#","finish_reason":"#, &finish);
        if form.return_token_ids {
            json.value(r#","token_ids":"#, &tokens);
        }
        write_prompt(index, Api::Text, json)?;
        json.raw("}");
        if index + 1 == self.sections() {
            json.value(r#"],"usage":"#, &wire::Usage::from(self.usage));
            write_prompt(0, Api::Chat, json)?;
            json.raw("}");
        }
        Ok(())
    }
}

impl Document for WholeCompletion {
    fn sections(&self) -> usize {
        self.slots.len()
    }

    fn step(&mut self, index: usize, _: usize, json: &mut Json) -> Result<bool, ApiError> {
        let Piece { token, deltas, score, finish, .. } = self.read(index)?;
        let (columns, end) = logprobs::columns(self.admission.form.api);
        match (&mut self.column, score) {
            (None, score) => {
                deltas.into_iter().for_each(|delta| self.part.add(delta, &self.admission, index));
                self.part.tokens.extend(token);
                self.part.finish = finish;
                self.has_scores |= score.is_some();
            }
            (Some((column, entries)), Some(score)) => {
                let entry = logprobs::Entry { column: columns[*column].1, text: &self.model.text, score: &score };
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
        let opening: Option<&(&str, Column)> = columns.get(next).filter(|_| self.has_scores);
        self.column = opening.map(|_| (next, 0));
        if let Some((opening, _)) = opening {
            json.raw(opening);
            return Ok(false);
        }
        json.raw(if std::mem::take(&mut self.has_scores) { end } else { "null" });
        self.close_choice(index, json).map(|()| true)
    }
}
