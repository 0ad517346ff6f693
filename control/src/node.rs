//! What a front and its worker nodes know of each other.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Named for one front, and found by it.
pub const NODES_MAX: usize = 256;

/// Raise the version in both with any change that an older node would misread, also of a journal's `Request`.
pub const OFFERS_PATH: &str = "/node/v2/models";
pub const ASSIGNMENTS_PATH: &str = "/node/v2/assignments";

/// What fronts and workers share, as `standfast-node-tls` has stretched it into the seed of their key.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeToken(pub [u8; 32]);

/// It must not put the token into a log.
impl fmt::Debug for NodeToken {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("NodeToken").finish_non_exhaustive()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum NodeRole {
    Alone,
    Worker,
    Front,
}

/// One of a worker's models, as it describes that to a front.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Offer {
    pub model: String,
    pub ready: bool,
    /// See [`crate::Fingerprint`].
    pub vocabulary: u64,
    /// Nodes with the same one give the same bits.
    pub numerics: String,
    pub context: usize,
    pub kv_pages: usize,
    pub running_max: usize,
    pub requests_max: usize,
    /// Running or queued, from anyone.
    pub requests: usize,
}

/// A worker, as a front's relay sees it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NodeStatus {
    pub address: String,
    pub numerics: Option<String>,
    /// From this relay.
    pub requests: usize,
    /// Why it gets no more.
    pub error: Option<String>,
}
