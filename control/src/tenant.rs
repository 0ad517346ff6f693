use std::num::{NonZeroU32, NonZeroU64};
use std::ops::RangeInclusive;

use bytesize::ByteSize;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize};

pub const TENANTS_MAX: usize = 100_000;
pub const WEIGHTS: RangeInclusive<f64> = 0.001..=1_000_000.0;
/// Who a request without a valid key is, on an open server.
pub const DEFAULT_TENANT: &str = "default";
/// Who is billed for requests to the admin port.
pub const CONSOLE_TENANT: &str = "(console)";
/// The label in metrics for all the tenants that have none of their own.
pub const OTHER_TENANTS: &str = "(other)";

/// A `[[tenants]]` entry of the configuration file, and the body of `PUT /admin/tenants/NAME`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Tenant {
    pub name: String,
    /// Only in the configuration file. Once that is read, they are digests.
    #[serde(deserialize_with = "secrets", skip_serializing_if = "Vec::is_empty")]
    pub keys: Vec<String>,
    pub weight: f64,
    pub requests_per_minute: Option<NonZeroU64>,
    pub tokens_per_minute: Option<NonZeroU64>,
    pub max_concurrent: Option<NonZeroU32>,
    pub tokens_per_month: Option<NonZeroU64>,
    /// All of them, if absent.
    pub models: Option<Vec<String>>,
    pub suspended: bool,
    /// Whether its text may be written to the disk.
    pub store: bool,
    pub dedicated: bool,
    /// For each of its own executors.
    #[serde(serialize_with = "crate::settings::exact_size")]
    pub kv_memory: Option<ByteSize>,
    pub gpu_share: Option<u8>,
}

impl Tenant {
    pub fn named(name: &str) -> Self {
        Self { name: name.into(), ..Self::default() }
    }

    pub fn may_use(&self, model: &str) -> bool {
        self.models.as_ref().is_none_or(|models| models.iter().any(|allowed| allowed == model))
    }

    /// The first field that is wrong, and what it must be.
    pub fn validation_error(&self) -> Option<(&'static str, &'static str)> {
        let name = self.name.as_str();
        let rules = [
            ((1..=256).contains(&name.len()), "name", "must have from 1 to 256 bytes"),
            (!name.contains(char::is_control), "name", "must have no control character"),
            // Clients resolve the first two before they send a path.
            (![".", "..", CONSOLE_TENANT, OTHER_TENANTS].contains(&name), "name", "is reserved"),
            (WEIGHTS.contains(&self.weight), "weight", "must be from 0.001 to 1000000"),
            (self.models.as_ref().is_none_or(|models| models.len() <= 1000), "models", "must list at most 1000"),
            (self.gpu_share.is_none_or(|share| (1..=100).contains(&share)), "gpu_share", "must be from 1 to 100"),
        ];
        rules.into_iter().find(|(holds, ..)| !holds).map(|(_, field, rule)| (field, rule))
    }
}

impl Default for Tenant {
    fn default() -> Self {
        Self {
            name: String::new(),
            keys: Vec::new(),
            weight: 1.0,
            requests_per_minute: None,
            tokens_per_minute: None,
            max_concurrent: None,
            tokens_per_month: None,
            models: None,
            suspended: false,
            store: true,
            dedicated: false,
            kv_memory: None,
            gpu_share: None,
        }
    }
}

/// The usual error would quote the value, and so put a key into a log.
fn secrets<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<String>, D::Error> {
    Vec::deserialize(input).map_err(|_| D::Error::custom("`keys` must be a list of strings"))
}
