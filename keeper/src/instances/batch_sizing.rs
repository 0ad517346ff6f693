//! Chooses the batch limits of the models on a GPU.
//!
//! Larger steps need a larger workspace in each executor. They get it only where every model still starts, and keeps
//! the context and the `kv_memory` that it would have with the smallest steps.

use standfast_control::{DEFAULT_BATCHES, GpuInfo, Limits, ModelFacts, ModelSettings};
use standfast_journal::JournalDims;

use super::sizing::{self, Budget};

/// Keeps a step on a small GPU, or on a slice of one, about as short as on a large one.
const PROMPT_TOKENS_PER_MULTIPROCESSOR: usize = 32;
/// The larger workspaces may take this fraction of what is left for KV pages.
const BUDGET_DIVISOR: u64 = 8;

/// A model that is about to get its KV pages.
#[derive(Clone)]
pub struct Candidate {
    pub settings: ModelSettings,
    pub facts: ModelFacts,
}

/// Raises the levels of `models`, which begin at 0, and takes the cost out of `budget`. The models are in the order
/// in which they get their pages. Any further shares of the budget are dedicated tenants'.
pub fn choose(models: &mut [Candidate], gpu: &GpuInfo, limits: &Limits, budget: &mut Budget) {
    let (smallest, _) = divide(models, limits, *budget);
    let reserved = budget.share_bytes() * (budget.models - models.len()) as u64;
    for level in (1..DEFAULT_BATCHES.len()).rev() {
        let raise = |(model, dims): (&Candidate, &Option<JournalDims>)| {
            let (mut model, highest) = (model.clone(), highest_level(&model.settings, gpu));
            if let Some(dims) = dims {
                model.facts.batch.level = level.min(highest);
                model.settings.max_model_len = dims.context.try_into().ok();
                // Sliding windows need pages for a larger chunk, and a configured pool may have none to spare.
                if model.settings.kv_memory.is_some()
                    && sizing::pages_for(dims.context, &model.facts, limits) > dims.pages
                {
                    model.facts.batch.level = 0;
                }
            }
            model
        };
        let raised: Vec<_> = models.iter().zip(&smallest).map(raise).collect();
        let cost = executors_bytes(&raised).saturating_sub(executors_bytes(models));
        if cost > budget.bytes / BUDGET_DIVISOR {
            continue;
        }
        let rest = budget.without(cost);
        let (geometries, left) = divide(&raised, limits, rest);
        let all_fit = geometries.iter().zip(&smallest).all(|(new, old)| new.is_some() == old.is_some());
        // As much again stays free, for a successor that starts before a dead executor's memory is back.
        if all_fit && left >= cost + reserved {
            models.clone_from_slice(&raised);
            *budget = rest;
            return;
        }
    }
}

fn highest_level(settings: &ModelSettings, gpu: &GpuInfo) -> usize {
    // What else counts against that limit is for the driver to say.
    if settings.gpu_memory_limit.is_some() {
        return 0;
    }
    let multiprocessors = gpu.multiprocessors * usize::from(settings.gpu_share.unwrap_or(100)) / 100;
    let tokens = multiprocessors * PROMPT_TOKENS_PER_MULTIPROCESSOR;
    DEFAULT_BATCHES.iter().rposition(|batch| batch.shape().1 <= tokens).unwrap_or(0)
}

fn executors_bytes(models: &[Candidate]) -> u64 {
    models.iter().map(|model| sizing::executors_bytes(&model.facts)).sum()
}

/// What each model would get, if it fits, and the bytes that would be left.
fn divide(models: &[Candidate], limits: &Limits, mut budget: Budget) -> (Vec<Option<JournalDims>>, u64) {
    let take = |Candidate { settings, facts }: &Candidate| {
        let dims = sizing::dims(settings, facts, limits, budget).ok();
        budget = budget.without(dims.map_or(0, |dims| dims.pages as u64 * facts.page_bytes));
        budget.models -= 1;
        dims
    };
    (models.iter().map(take).collect(), budget.bytes)
}

#[cfg(test)]
mod tests {
    use bytesize::ByteSize;
    use standfast_control::{BatchChoice, Paging};

    use super::*;

    const MIB: u64 = 1 << 20;

    /// Like Llama 3.1 8B.
    fn candidate(settings: ModelSettings) -> Candidate {
        let batch = BatchChoice { level: 0, workspace_bytes: [250 * MIB, 310 * MIB, 620 * MIB, 1230 * MIB] };
        let facts =
            ModelFacts { context_max: 131_072, page_tokens: 32, page_bytes: 4 * MIB, batch, ..ModelFacts::default() };
        Candidate { settings, facts }
    }

    /// Checks that no model loses anything, and that all fits. Returns the levels.
    fn check(mut models: Vec<Candidate>, free_bytes: u64, multiprocessors: usize) -> Vec<usize> {
        let (limits, gpu) = (Limits::default(), GpuInfo { multiprocessors, ..GpuInfo::default() });
        let mut budget = Budget::on_gpu(free_bytes, models.iter().map(|model| &model.facts));
        let (before, _) = divide(&models, &limits, budget);
        choose(&mut models, &gpu, &limits, &mut budget);
        let (after, _) = divide(&models, &limits, budget);
        for ((old, new), model) in before.iter().zip(&after).zip(&models) {
            assert_eq!(old.map(|old| old.context), new.map(|new| new.context));
            assert!(model.settings.kv_memory.is_none() || old.map(|old| old.pages) == new.map(|new| new.pages));
        }
        let kv_bytes: u64 = after.iter().flatten().map(|dims| dims.pages as u64 * 4 * MIB).sum();
        assert!(kv_bytes == 0 || kv_bytes + executors_bytes(&models) <= free_bytes);
        models.iter().map(|model| model.facts.batch.level).collect()
    }

    #[test]
    fn steps_grow_with_the_gpu() {
        let level = |settings, free_gib: u64, multiprocessors| {
            check(vec![candidate(settings)], free_gib << 30, multiprocessors)[0]
        };
        let plain = ModelSettings::default;
        assert_eq!([64, 24, 8, 3].map(|free_gib| level(plain(), free_gib, 132)), [3, 3, 1, 0]);
        assert_eq!([108, 58, 16, 14].map(|multiprocessors| level(plain(), 64, multiprocessors)), [3, 2, 1, 0]);
        assert_eq!(level(ModelSettings { gpu_share: Some(25), ..plain() }, 64, 132), 2);
        assert_eq!(level(ModelSettings { gpu_memory_limit: Some(ByteSize::gib(1)), ..plain() }, 64, 132), 0);
        assert_eq!(level(ModelSettings { kv_memory: Some(ByteSize::gib(62)), ..plain() }, 64, 132), 0);
    }

    #[test]
    fn windows_that_fill_a_configured_pool_keep_only_their_own_models_steps_small() {
        let mut windowed = candidate(ModelSettings { kv_memory: Some(ByteSize::gib(4)), ..ModelSettings::default() });
        windowed.facts.paging = Paging { window_groups: 5, window_runs: 32, ..Paging::PLAIN };
        assert_eq!(check(vec![windowed, candidate(ModelSettings::default())], 64 << 30, 132), [0, 3]);
    }

    #[test]
    fn no_model_loses_its_place_or_its_context() {
        let mut raised = 0;
        for seed in 0..2000 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (count, free_bytes) = (rng.usize(1..6), rng.u64(1 << 30..80 << 30));
            let model = |_| {
                let kv_memory = (rng.u8(..4) == 0).then(|| ByteSize(rng.u64(..free_bytes)));
                let max_model_len = rng.bool().then(|| rng.usize(1..131_072).try_into().unwrap());
                candidate(ModelSettings { kv_memory, max_model_len, ..ModelSettings::default() })
            };
            raised += usize::from(check((0..count).map(model).collect(), free_bytes, 132).contains(&3));
        }
        assert!(raised > 100);
    }
}
