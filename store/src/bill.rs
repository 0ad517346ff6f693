use std::fmt;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// Ends the id of a request that may be run more than once, on any server.
pub const REPEATABLE_SUFFIX: &str = "_r";

/// One request's line in the ledger. The ledger keeps one for each id: see [`Bill::supersedes`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Bill {
    pub id: String,
    /// When the request ended, or the checkpoint was made.
    pub time: Timestamp,
    pub tenant: String,
    pub key: String,
    pub model: String,
    pub outcome: Outcome,
    pub prompt_tokens: u32,
    /// The prompt tokens that were not computed for this request.
    pub cached_tokens: u32,
    pub completion_tokens: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Complete,
    HungUp,
    Failed,
    /// A checkpoint of a reply that is under way.
    Running,
}

impl Bill {
    /// A checkpoint gives way to a later one and to the final bill. That gives way only to a later one that differs,
    /// from a gateway whose predecessor had died before the reply's end went out. Of a repeatable request's runs, the
    /// one that has come furthest counts.
    pub(crate) fn supersedes(&self, old: &Self) -> bool {
        let rank = |bill: &Self| (bill.tokens(), bill.outcome == Outcome::Complete, bill.outcome != Outcome::Running);
        match (self.outcome, old.outcome) {
            _ if is_repeatable(&self.id) => rank(self) > rank(old),
            (Outcome::Running, Outcome::Running) => self.tokens() > old.tokens(),
            (_, Outcome::Running) => true,
            (Outcome::Running, _) => false,
            _ => self.time > old.time && (self.outcome, self.tokens()) != (old.outcome, old.tokens()),
        }
    }

    pub fn tokens(&self) -> u64 {
        u64::from(self.prompt_tokens) + u64::from(self.completion_tokens)
    }
}

pub fn is_repeatable(request_id: &str) -> bool {
    request_id.ends_with(REPEATABLE_SUFFIX)
}

impl fmt::Display for Outcome {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}
