use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

/// What a model's makers recommend, for the requests that do not say. The names are those of `generation_config.json`.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct SamplingDefaults {
    pub temperature: Option<f64>,
    /// Zero and less keep all tokens.
    pub top_k: Option<i64>,
    pub top_p: Option<f64>,
    pub min_p: Option<f64>,
    pub repetition_penalty: Option<f64>,
}

impl SamplingDefaults {
    pub(crate) fn checked(self) -> Result<Self> {
        for (name, value, least, most) in [
            ("temperature", self.temperature, 0.0, 100.0),
            ("top_p", self.top_p, 0.0, 1.0),
            ("min_p", self.min_p, 0.0, 1.0),
            ("repetition_penalty", self.repetition_penalty, 0.01, 100.0),
        ] {
            let value = value.unwrap_or(least);
            ensure!((least..=most).contains(&value), "its {name} must be from {least} to {most}, but is {value}");
        }
        Ok(self)
    }
}
