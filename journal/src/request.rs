//! A request as a slot holds it, and how far it has come.

use serde::{Deserialize, Serialize};
use standfast_sampling::SamplingParams;

use crate::HeldStates;

/// What the executor needs besides the prompt. Together they determine every token of the reply.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Request {
    /// A request with several choices has a slot for each, all with its id.
    pub id: String,
    /// An earlier one of those has the same prompt, and pays for it.
    pub repeats_prompt: bool,
    pub tenant: String,
    pub weight: f64,
    /// Only requests with the same tenant and salt share KV pages.
    pub cache_salt: String,
    /// For the bill: the id of the key, which is no secret.
    pub key_id: String,
    /// The reply's tokens that the limits have counted in advance.
    pub reserved_tokens: u64,
    pub max_tokens: usize,
    pub ignore_eos: bool,
    /// They end the reply as the model's end tokens do.
    pub stop_tokens: Vec<u32>,
    /// Neither kind of token is drawn before the reply has this many.
    pub min_tokens: usize,
    /// One bit for each token that may be drawn. Empty if all may.
    pub allowed_mask: Vec<u32>,
    pub seed: u64,
    #[serde(flatten)]
    pub sampling: SamplingParams,
    pub logit_bias: Vec<(u32, f32)>,
    /// Asks for each token's log-probability, and for this many alternatives.
    pub logprobs: Option<usize>,
    /// Asks for those of the prompt's tokens too.
    pub scores_prompt: bool,
    /// The reply's text must match it.
    pub grammar: Option<String>,
    /// For an encoder: the lengths of the texts that make up the prompt.
    pub inputs: Vec<usize>,
    /// Another node limits it and bills for it.
    pub is_from_front: bool,
    /// So many of the prompt's last tokens are the start of its reply, made on another node.
    pub replied_tokens: usize,
    /// It gets only what requests of normal priority leave, as a batch's lines do.
    pub is_low_priority: bool,
    /// The digest of the only numerics with which a front may have it computed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub numerics: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub earlier_runs: Option<EarlierRuns>,
}

/// What a repeatable request has been billed already.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct EarlierRuns {
    /// The tokens that this server's own bill has added to the month's.
    pub counted_tokens: u64,
    /// The tokens that need no room in the budget, since some server has billed them or they will not be used.
    pub paid_tokens: u64,
}

/// One token, drawn from the model's own distribution.
impl Default for Request {
    fn default() -> Self {
        Self {
            id: String::new(),
            repeats_prompt: false,
            tenant: String::new(),
            weight: 1.0,
            cache_salt: String::new(),
            key_id: String::new(),
            reserved_tokens: 0,
            max_tokens: 1,
            ignore_eos: false,
            stop_tokens: Vec::new(),
            min_tokens: 0,
            allowed_mask: Vec::new(),
            seed: 0,
            sampling: SamplingParams::NEUTRAL,
            logit_bias: Vec::new(),
            logprobs: None,
            scores_prompt: false,
            grammar: None,
            inputs: Vec::new(),
            is_from_front: false,
            replied_tokens: 0,
            is_low_priority: false,
            numerics: None,
            earlier_runs: None,
        }
    }
}

/// Numbers requests in order of arrival, and tells apart those that have used the same slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct RequestNumber(pub(crate) u64);

impl RequestNumber {
    /// In a slot that has never been used.
    pub(crate) const NONE: Self = Self(0);

    pub fn get(self) -> u64 {
        self.0
    }
}

/// One request in its slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SlotRef {
    pub slot: usize,
    pub request_number: RequestNumber,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    /// Tokens, or an encoder's vectors.
    pub generated: usize,
    /// Positions whose keys and values are in the KV pages.
    pub cached: usize,
    /// Those of the prompt that the prefix cache had when the request began.
    pub reused: usize,
    /// The length of the page table.
    pub pages: usize,
    pub states: HeldStates,
    /// Once this is set, the executor is done with the slot.
    pub end: Option<EndReason>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum EndReason {
    /// The last token is one of the model's end tokens.
    Stop = 1,
    Length,
    /// The gateway closed or halted the slot first.
    Closed,
    Failed,
    /// Its grammar allows no further token, or needs too much work to say which.
    Stuck,
}

/// The gateway's counts of tokens. All but the last two are for a whole request, and lie in its first slot.
#[derive(Clone, Copy)]
pub enum UsageCounter {
    /// The reply's tokens that the gateway has read. Absent while the request is queued.
    Read,
    /// Those of them that have gone out to the client. Absent until something has.
    Sent,
    /// What its bill came to, once there has been one.
    Billed,
    /// What a choice without `max_tokens` has of its tenant's budget so far.
    Reserved,
    /// Where the budget has ended that choice.
    Cut,
}

impl UsageCounter {
    pub(crate) const COUNT: usize = Self::Cut as usize + 1;

    /// No token has this position, so no token's word can pass for a count.
    pub(crate) fn position(self) -> usize {
        usize::MAX - self as usize
    }
}
