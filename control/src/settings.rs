//! The parts of the configuration file that the children need.

use std::num::{NonZeroU16, NonZeroUsize};
use std::str::FromStr;
use std::time::Duration;

use bytesize::ByteSize;
use serde::de::{IntoDeserializer, value};
use serde::{Deserialize, Serialize, Serializer};

use crate::DeviceName;

/// Entries in a request's `logit_bias`.
pub const BIASES_MAX: usize = 16_384;

/// Each model has one instance, and one more for each dedicated tenant. A new gateway is sent three messages for each,
/// and all of them must fit in its link.
pub const INSTANCES_MAX: usize = 128;
pub const NO_FREE_INSTANCE: &str =
    "there are as many models and dedicated executors as there can be, or as the limit on open files allows";

/// The `[limits]` table of the configuration file.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    /// Requests that one model works on at once. The default depends on its device, as does that of `prompt_chunk`.
    pub max_running: Option<NonZeroU16>,
    /// Requests that wait behind those.
    pub max_queued: u16,
    /// Prompt tokens in one step. A step that also continues streams takes a quarter of this.
    pub prompt_chunk: Option<NonZeroU16>,
    /// How much of a model's KV memory may grow to keep pages that no request holds. Zero turns the cache off.
    #[serde(serialize_with = "exact_size")]
    pub prefix_cache: Option<ByteSize>,
    /// Converted weights on disk. Zero turns that cache off.
    #[serde(serialize_with = "exact_size")]
    pub weight_cache: ByteSize,
    pub max_connections: NonZeroU16,
    #[serde(serialize_with = "exact_size")]
    pub max_body_size: ByteSize,
    /// The log-probabilities and vectors that one tenant's open requests may hold.
    #[serde(serialize_with = "exact_size")]
    pub max_output_memory: ByteSize,
    /// One uploaded file.
    #[serde(serialize_with = "exact_size")]
    pub max_file_size: ByteSize,
    /// One tenant's uploaded files and the results of its batches.
    #[serde(serialize_with = "exact_size")]
    pub max_file_storage: ByteSize,
    /// One tenant's stored responses. Zero turns all storing of text off.
    #[serde(serialize_with = "exact_size")]
    pub max_stored_size: ByteSize,
    /// One tenant's idempotency keys that have not expired.
    pub max_idempotency_keys: u32,
    /// How long stored responses and idempotency keys are kept.
    #[serde(with = "humantime_serde")]
    pub retention: Duration,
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
    /// How long a GPU may take over its self-test.
    #[serde(with = "humantime_serde")]
    pub self_test_timeout: Duration,
    /// How long a front waits for a word from a node that has one of its requests.
    #[serde(with = "humantime_serde")]
    pub node_timeout: Duration,
    /// How long a reply that has lost its node waits for another with the same numerics.
    #[serde(with = "humantime_serde")]
    pub reissue_timeout: Duration,
    /// How long the other processes serve without a keeper.
    #[serde(with = "humantime_serde")]
    pub keeper_grace: Duration,
    /// How long a server that is cut off from its shared store takes the keys that it last read there.
    #[serde(with = "humantime_serde")]
    pub store_grace: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            max_running: None,
            max_queued: 256,
            prompt_chunk: None,
            prefix_cache: None,
            weight_cache: ByteSize::gib(64),
            max_connections: NonZeroU16::new(4096).expect("it is not zero"),
            max_body_size: ByteSize::mib(8),
            max_output_memory: ByteSize::mib(192),
            max_file_size: ByteSize::mib(200),
            max_file_storage: ByteSize::gib(2),
            max_stored_size: ByteSize::mib(256),
            max_idempotency_keys: 1_000_000,
            retention: Duration::from_hours(24),
            queue_timeout: Duration::from_mins(5),
            request_timeout: Duration::from_hours(1),
            client_timeout: Duration::from_mins(2),
            drain_timeout: Duration::from_secs(30),
            hang_timeout: Duration::from_millis(600),
            self_test_timeout: Duration::from_mins(3),
            node_timeout: Duration::from_millis(600),
            reissue_timeout: Duration::from_secs(30),
            keeper_grace: Duration::from_secs(30),
            store_grace: Duration::from_mins(15),
        }
    }
}

/// A `[[models]]` entry of the configuration file, and the body of `POST /admin/models`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ModelSettings {
    pub source: String,
    pub name: Option<String>,
    /// The source of a smaller model with the same vocabulary, which guesses its next tokens.
    pub draft_model: Option<String>,
    pub quantize: Option<Quantization>,
    pub max_model_len: Option<NonZeroUsize>,
    #[serde(serialize_with = "exact_size")]
    pub kv_memory: Option<ByteSize>,
    pub kv_format: Option<KvPrecision>,
    pub device: Option<DeviceName>,
    /// The percentage of a GPU's multiprocessors that it may use, under MPS.
    pub gpu_share: Option<u8>,
    /// What each of its executors may allocate, under MPS.
    #[serde(serialize_with = "exact_size")]
    pub gpu_memory_limit: Option<ByteSize>,
    /// On a GPU, it waits in host memory until its first request, and again after this long without one.
    #[serde(default, with = "humantime_serde")]
    pub park_after: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Quantization {
    #[serde(alias = "Q8_0")]
    Q8_0,
    #[serde(alias = "Q4_0")]
    Q4_0,
    #[serde(rename = "q4_k_m", alias = "Q4_K_M")]
    Q4KM,
}

impl FromStr for Quantization {
    type Err = value::Error;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        Self::deserialize(name.into_deserializer())
    }
}

/// A model's `kv_format`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum KvPrecision {
    #[default]
    #[serde(rename = "16bit")]
    Bits16,
    #[serde(rename = "q8_0", alias = "Q8_0")]
    Q8_0,
}

impl FromStr for KvPrecision {
    type Err = value::Error;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        Self::deserialize(name.into_deserializer())
    }
}

impl ModelSettings {
    /// What clients call it.
    pub fn id(&self) -> &str {
        self.name.as_ref().unwrap_or(&self.source)
    }

    pub fn validation_error(&self) -> Option<&'static str> {
        let rules = [
            (!self.source.is_empty() && !self.id().is_empty(), "a model's source or name is empty"),
            (self.source.len().max(self.id().len()) <= 4096, "a model's source or name has over 4096 bytes"),
            (
                self.draft_model.as_ref().is_none_or(|source| (1..=4096).contains(&source.len())),
                "draft_model must have from 1 to 4096 bytes",
            ),
            (self.gpu_share.is_none_or(|share| (1..=100).contains(&share)), "gpu_share must be from 1 to 100"),
        ];
        rules.into_iter().find(|(holds, _)| !holds).map(|(_, rule)| rule)
    }
}

/// Where a shared store is. It may have a password in it, so it is never shown.
#[derive(Clone, Serialize, Deserialize)]
#[serde(transparent)]
pub struct StoreUrl(pub String);

impl std::fmt::Debug for StoreUrl {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("StoreUrl(..)")
    }
}

/// A size's own form is rounded for people to read.
pub(crate) fn exact_size<S: Serializer>(
    size: &(impl Into<Option<ByteSize>> + Copy),
    output: S,
) -> Result<S::Ok, S::Error> {
    (*size).into().map(|size| size.0).serialize(output)
}
