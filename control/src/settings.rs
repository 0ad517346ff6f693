use std::num::NonZeroU16;
use std::time::Duration;

use bytesize::ByteSize;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize};

/// Entries in a request's `logit_bias`.
pub const BIASES_MAX: usize = 16_384;

/// The `[limits]` table of the configuration file.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    /// Requests that one model works on at once.
    pub max_running: NonZeroU16,
    /// Requests that wait behind those.
    pub max_queued: u16,
    /// Prompt tokens in one step. A step that also continues streams takes a quarter of this.
    pub prompt_chunk: NonZeroU16,
    pub max_connections: NonZeroU16,
    pub max_body_size: ByteSize,
    #[serde(with = "humantime_serde")]
    pub queue_timeout: Duration,
    #[serde(with = "humantime_serde")]
    pub request_timeout: Duration,
    /// How long a client may take to send its request, stay idle, or leave its reply unread.
    #[serde(with = "humantime_serde")]
    pub client_timeout: Duration,
    #[serde(with = "humantime_serde")]
    pub drain_timeout: Duration,
    /// How long a process may make no progress although it could have run.
    #[serde(with = "humantime_serde")]
    pub hang_timeout: Duration,
    /// How long the other processes serve without a keeper.
    #[serde(with = "humantime_serde")]
    pub keeper_grace: Duration,
}

impl Limits {
    /// The most sequences in a step, and the most prompt tokens beside one token of each.
    pub fn batch_shape(&self) -> (usize, usize) {
        (self.max_running.get().into(), self.prompt_chunk.get().into())
    }

    /// For one model, running and queued.
    pub fn requests_max(&self) -> usize {
        usize::from(self.max_running.get()) + usize::from(self.max_queued)
    }
}

impl Default for Limits {
    fn default() -> Self {
        let count = |count| NonZeroU16::new(count).expect("no default is zero");
        Self {
            max_running: count(64),
            max_queued: 256,
            prompt_chunk: count(256),
            max_connections: count(4096),
            max_body_size: ByteSize::mib(8),
            queue_timeout: Duration::from_mins(5),
            request_timeout: Duration::from_hours(1),
            client_timeout: Duration::from_mins(2),
            drain_timeout: Duration::from_secs(30),
            hang_timeout: Duration::from_millis(600),
            keeper_grace: Duration::from_secs(30),
        }
    }
}

/// A `[[tenants]]` entry of the configuration file.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tenant {
    pub name: String,
    #[serde(deserialize_with = "secrets")]
    pub keys: Vec<String>,
    /// All of them, if absent.
    pub models: Option<Vec<String>>,
}

/// The usual error would quote the value, and so put a key into a log.
fn secrets<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<String>, D::Error> {
    Vec::deserialize(input).map_err(|_| D::Error::custom("`keys` must be a list of strings"))
}
