//! The changes that have been asked for, and the answers to the latest ones.

use std::collections::VecDeque;

use standfast_control::{Change, Requester};

const ANSWERS_KEPT: usize = 64;

#[derive(Default)]
pub struct ChangeQueue {
    pending: VecDeque<(Change, Requester)>,
    /// Each call's id, and why it was refused, if it was.
    answers: VecDeque<(String, Option<String>)>,
}

pub enum NextChange {
    Requested(Change, Requester),
    /// The instance with this index has failed to load, and is due for another attempt.
    RetryLoad(usize),
}

impl ChangeQueue {
    pub fn push(&mut self, change: Change, requester: Requester) {
        self.pending.push_back((change, requester));
    }

    pub fn pop(&mut self) -> Option<NextChange> {
        self.pending.pop_front().map(|(change, requester)| NextChange::Requested(change, requester))
    }

    pub fn is_empty(&self) -> bool {
        self.pending.is_empty()
    }

    pub fn has_removal(&self, model: &str) -> bool {
        self.find_removal(model).is_some()
    }

    pub fn take_removal(&mut self, model: &str) -> Option<Requester> {
        self.pending.remove(self.find_removal(model)?).map(|(_, requester)| requester)
    }

    pub fn record_answer(&mut self, call: String, refusal: Option<String>) {
        self.answers.push_front((call, refusal));
        self.answers.truncate(ANSWERS_KEPT);
    }

    /// `None` for a call that has not been answered.
    pub fn earlier_answer(&self, call: &str) -> Option<Option<String>> {
        self.answers.iter().find(|(answered, _)| answered == call).map(|(_, refusal)| refusal.clone())
    }

    fn find_removal(&self, model: &str) -> Option<usize> {
        self.pending.iter().position(|(change, _)| matches!(change, Change::RemoveModel(id) if id == model))
    }
}
