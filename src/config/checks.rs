//! The rules for settings that their types cannot express.

use std::collections::HashSet;
use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use bytesize::ByteSize;
use standfast_control::{Limits, ModelSettings, TENANTS_MAX, Tenant};
use standfast_journal::WRITER_THREADS_MAX;
use standfast_store::KeyDigest;

use super::file::ConfigFile;

/// It leaves some model instances for dedicated tenants, and for models that are being replaced.
const MODELS_MAX: usize = 100;

pub fn check_threads(threads: usize) -> Result<()> {
    ensure!(threads <= WRITER_THREADS_MAX, "threads must be at most {WRITER_THREADS_MAX}");
    Ok(())
}

/// The file's models come first.
pub fn model_ids<'a>(models: &'a [ModelSettings], config: &ConfigFile) -> Result<HashSet<&'a str>> {
    ensure!(!models.is_empty(), "there is no model to serve; pass --model, or add [[models]] to a --config file");
    ensure!(models.len() <= MODELS_MAX, "at most {MODELS_MAX} models can be served");
    let mut ids = HashSet::new();
    for (index, model) in models.iter().enumerate() {
        let refuse = |cause: String| config.check(&format!("models.{index}"), Err(anyhow!(cause)));
        if let Some(validation_error) = model.validation_error() {
            return refuse(validation_error.into());
        } else if !ids.insert(model.id()) {
            return refuse(format!("two models are called `{}`; give one a `name` in the config file", model.id()));
        }
    }
    Ok(ids)
}

pub fn check_limits(limits: &Limits, config: &ConfigFile) -> Result<()> {
    let week = Duration::from_hours(7 * 24);
    let is_timeout = |timeout, least_ms| (Duration::from_millis(least_ms)..=week).contains(&timeout);
    let body_sizes = ByteSize::kib(1)..=ByteSize::mib(256);
    let rules = [
        ("queue_timeout", is_timeout(limits.queue_timeout, 1), "from 1 ms to 7 days"),
        ("request_timeout", is_timeout(limits.request_timeout, 1), "from 1 ms to 7 days"),
        ("client_timeout", is_timeout(limits.client_timeout, 1), "from 1 ms to 7 days"),
        ("reissue_timeout", is_timeout(limits.reissue_timeout, 1), "from 1 ms to 7 days"),
        ("self_test_timeout", is_timeout(limits.self_test_timeout, 1), "from 1 ms to 7 days"),
        ("node_timeout", is_timeout(limits.node_timeout, 300), "at least 300 ms, and at most 7 days"),
        ("hang_timeout", limits.hang_timeout >= Duration::from_millis(500), "at least 500 ms"),
        ("store_grace", limits.store_grace >= Duration::from_secs(2), "at least 2 s"),
        ("keeper_grace", is_timeout(limits.keeper_grace, 0), "at most 7 days"),
        ("retention", (Duration::from_secs(1)..=4 * week).contains(&limits.retention), "from 1 s to 28 days"),
        ("max_body_size", body_sizes.contains(&limits.max_body_size), "from 1 KiB to 256 MiB"),
    ];
    rules.into_iter().find(|(_, holds, _)| !holds).map_or(Ok(()), |(name, _, rule)| {
        config.check(&format!("limits.{name}"), Err(anyhow!("limits.{name} must be {rule}")))
    })
}

/// A browser's spelling is compared with it byte for byte.
pub fn check_origin(origin: &str) -> Result<()> {
    let spelled = |url: reqwest::Url| url.origin().is_tuple().then(|| url.origin().ascii_serialization());
    match origin.parse().map(spelled) {
        _ if origin == "*" => Ok(()),
        Ok(Some(spelled)) if spelled != origin => bail!("the CORS origin {origin:?} must be written as {spelled}"),
        Ok(None) if !origin.contains("://") => bail!("the CORS origin {origin:?} needs a scheme, such as http://"),
        Ok(_) => Ok(()),
        Err(_) => bail!("the CORS origin {origin:?} must be * or look like https://app.example"),
    }
}

/// It also replaces the keys with their digests.
pub fn check_tenants(tenants: &mut [Tenant], model_ids: &HashSet<&str>, config: &ConfigFile) -> Result<()> {
    ensure!(tenants.len() <= TENANTS_MAX, "there can be at most {TENANTS_MAX} tenants");
    let (mut names, mut digests) = (HashSet::new(), HashSet::new());
    for (index, tenant) in tenants.iter_mut().enumerate() {
        let refuse =
            |field: &str, cause: String| config.check(&format!("tenants.{index}.{field}"), Err(anyhow!(cause)));
        if tenant.name.is_empty() {
            return refuse("name", "this tenant has no `name`".into());
        } else if let Some((field, rule)) = tenant.validation_error() {
            return refuse(field, format!("a tenant's {field} {rule}, in the tenant {:?}", tenant.name));
        }
        let Tenant { name, keys, models, .. } = tenant;
        if !names.insert(name.clone()) {
            return refuse("name", format!("two tenants are called `{name}`"));
        }
        for (position, key) in keys.iter_mut().enumerate() {
            let fits_a_header = !key.is_empty() && key.bytes().all(|byte| byte.is_ascii_graphic());
            let cause = match KeyDigest::of_entry(key) {
                _ if !fits_a_header => {
                    format!("a key of tenant `{name}` is empty, or has a space or a character outside ASCII")
                }
                None => format!("a digest of tenant `{name}` lacks its 64 hexadecimal digits"),
                Some(digest) if !digests.insert(digest) => format!("a key of tenant `{name}` is listed twice"),
                Some(digest) => {
                    *key = digest.to_string();
                    continue;
                }
            };
            return refuse(&format!("keys.{position}"), cause);
        }
        if let Some(model) = models.iter().flatten().find(|model| !model_ids.contains(model.as_str())) {
            return refuse("models", format!("tenant `{name}` lists the model `{model}`, which is not served"));
        }
    }
    Ok(())
}
