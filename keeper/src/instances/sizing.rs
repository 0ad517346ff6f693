//! Chooses a model's context length and KV memory, and the number of connections.

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use standfast_control::{ConnectionLimits, INSTANCES_MAX, Limits, ModelFacts, ModelSettings};
use standfast_journal::JournalDims;

use super::kv_resizing::{CHUNKS_MAX, Chunking};
use super::relay;

/// The memory that is still to be given out, and how many models will share it.
#[derive(Clone, Copy)]
pub struct Budget {
    pub bytes: u64,
    pub models: usize,
    /// How much to leave over by default, as a part of one model's share.
    spare_shares: f64,
}

/// An allowance for a CUDA context and its kernels.
pub const CONTEXT_BYTES: u64 = 768 << 20;

const ADMIN_CONNECTIONS_MAX: usize = 256;
const REFUSALS_MAX: usize = 1024;
/// For the keeper's own, the gateways', MPS managers' and loaders', and those on their way in messages.
const DESCRIPTORS_RESERVED: usize = 128;
/// Its eight handles and its chunks twice, and four for each of up to three executors.
const DESCRIPTORS_PER_MODEL: usize = 2 * (8 + CHUNKS_MAX) + 16;
const PAGES_MAX: u64 = 1 << 20;
const GPU_SPARE_SHARES: f64 = 0.25;
/// This fraction of all is kept for models that are added later, and for dedicated tenants.
const LATER_INSTANCES_DIVISOR: usize = 8;

impl Budget {
    /// The rest of the machine needs memory too.
    pub fn on_cpu(bytes: u64, models: usize) -> Self {
        Self { bytes, models, spare_shares: 1.0 }
    }

    /// Each model's executor and standby come out of the free memory first.
    pub fn on_gpu<'a>(free_bytes: u64, models: impl ExactSizeIterator<Item = &'a ModelFacts>) -> Self {
        let count = models.len();
        let executors: u64 = models.map(executors_bytes).sum();
        Self { bytes: free_bytes.saturating_sub(executors), models: count, spare_shares: GPU_SPARE_SHARES }
    }

    /// One model's, by default.
    pub fn share_bytes(self) -> u64 {
        (self.bytes as f64 / (self.models as f64 + self.spare_shares)) as u64
    }

    pub fn without(self, bytes: u64) -> Self {
        Self { bytes: self.bytes.saturating_sub(bytes), ..self }
    }
}

/// What an instance's executor and standby take of a GPU.
pub fn executors_bytes(facts: &ModelFacts) -> u64 {
    2 * (CONTEXT_BYTES + facts.batch.workspace_bytes[facts.batch.level])
}

/// What prefix caches leave free, for models that are added later.
pub fn gpu_spare_bytes(total_bytes: u64) -> u64 {
    (total_bytes as f64 * GPU_SPARE_SHARES / (1.0 + GPU_SPARE_SHARES)) as u64
}

pub fn fixed(dims: JournalDims, facts: &ModelFacts) -> (JournalDims, Chunking) {
    (dims, Chunking::fixed(dims.pages as u64 * facts.page_bytes))
}

/// A pool that starts as large as `share`, and may grow until it has the GPU to itself.
pub fn elastic(share: JournalDims, facts: &ModelFacts, limits: &Limits, gpu_bytes: u64) -> (JournalDims, Chunking) {
    let context_pages = pages_for(share.context, facts, limits) as u64;
    let room = gpu_bytes.saturating_sub(facts.weight_bytes + executors_bytes(facts)) / facts.page_bytes;
    let running = limits.batch(facts.batch.level).running() as u64;
    let pages = room.min(context_pages * running).clamp(share.pages as u64, PAGES_MAX);
    let [floor, start, ceiling] = [context_pages, share.pages as u64, pages].map(|pages| pages * facts.page_bytes);
    (JournalDims { pages: pages as usize, ..share }, Chunking::elastic(floor, start, ceiling))
}

/// The most pages that a request of so many `tokens` needs at once.
pub fn pages_for(tokens: usize, facts: &ModelFacts, limits: &Limits) -> usize {
    let (_, prompt_chunk) = limits.batch(facts.batch.level).shape();
    facts.paging.pages_max(tokens.div_ceil(facts.page_tokens), prompt_chunk.div_ceil(facts.page_tokens))
}

/// The pool always holds one whole context, so that any request that is admitted can be finished.
pub fn dims(settings: &ModelSettings, facts: &ModelFacts, limits: &Limits, budget: Budget) -> Result<JournalDims> {
    let ModelFacts { context_max, page_tokens, page_bytes, paging, vector_len, .. } = *facts;
    let bytes_for = |tokens: usize| ByteSize(pages_for(tokens, facts, limits) as u64 * page_bytes);
    let context = settings.max_model_len.map(usize::from);
    let (context_least, context_most) = (context.unwrap_or(1), context.unwrap_or(context_max));
    ensure!(
        context_most <= context_max,
        "max_model_len is {context_most}, but the model takes at most {context_max} tokens"
    );

    let batch = limits.batch(facts.batch.level);
    // A request that a stop string has ended keeps its slot until the end of the executor's step.
    let slots = limits.requests_max(batch) + batch.running();
    if page_bytes == 0 {
        return Ok(relay::dims(facts, slots, context_most));
    }
    let kv_memory = settings.kv_memory.unwrap_or_else(|| {
        // A GPU's pool grows when more requests need it to, so larger steps are no reason to start it larger.
        let most = bytes_for(context_most) * limits.batch(0).running() as u64;
        ByteSize(budget.share_bytes()).min(most).max(bytes_for(context_least))
    });
    let (available, needed) = (ByteSize(budget.bytes), bytes_for(context_least));
    ensure!(
        kv_memory <= available,
        "its KV pages need {kv_memory} of memory, but only {available} is available; lower kv_memory or max_model_len"
    );
    ensure!(
        needed <= kv_memory,
        "kv_memory is {kv_memory}, but {} tokens need {needed}; raise it, or lower max_model_len",
        context_least.next_multiple_of(page_tokens)
    );
    let pages = (kv_memory.0 / page_bytes).min(PAGES_MAX) as usize;
    let lengths = (1..=context_most.div_ceil(page_tokens)).map(|runs| context_most.min(runs * page_tokens));
    let context = lengths.take_while(|&tokens| pages_for(tokens, facts, limits) <= pages).last();
    let context = context.context("its recurrent state needs more KV pages than a pool can have")?;
    Ok(JournalDims { slots, context, pages, page_tokens, paging, vector_len })
}

/// Connections must never take the descriptors that replacing a process needs. Each takes two.
pub fn connections(descriptors: u64, models: usize, limits: &Limits) -> Result<ConnectionLimits> {
    let descriptors = usize::try_from(descriptors).unwrap_or(usize::MAX);
    let instances = (models + descriptors / LATER_INSTANCES_DIVISOR / DESCRIPTORS_PER_MODEL).min(INSTANCES_MAX);
    let needed = DESCRIPTORS_RESERVED + DESCRIPTORS_PER_MODEL * instances;
    let total = descriptors.saturating_sub(needed) / 2;
    ensure!(
        total >= 16,
        "the limit on open files is {descriptors}, but {} are needed; raise it with `ulimit -n`",
        needed + 32
    );
    let public = usize::from(limits.max_connections.get()).min(total / 4 * 3);
    Ok(ConnectionLimits {
        public,
        admin: ADMIN_CONNECTIONS_MAX.min(total / 16),
        refused: REFUSALS_MAX.min(total / 8),
        total,
        instances,
    })
}

#[cfg(test)]
mod tests {
    use standfast_control::Paging;

    use super::*;

    /// For a model of 320 tokens at most, with 1,000 bytes in a page of 32.
    fn size(context: Option<usize>, kv_memory: Option<u64>, available: u64) -> Result<(usize, usize), String> {
        let facts = ModelFacts { context_max: 320, page_tokens: 32, page_bytes: 1000, ..ModelFacts::default() };
        let max_model_len = context.and_then(|context| context.try_into().ok());
        let settings = ModelSettings { max_model_len, kv_memory: kv_memory.map(ByteSize), ..ModelSettings::default() };
        let dims = dims(&settings, &facts, &Limits::default(), Budget::on_cpu(available, 1));
        dims.map(|dims| (dims.context, dims.pages)).map_err(|error| error.to_string())
    }

    #[test]
    fn defaults_fit_the_memory() {
        assert_eq!(size(None, None, 100_000), Ok((320, 50)));
        assert_eq!(size(None, None, 8_000), Ok((128, 4)));
        assert_eq!(size(None, None, 1 << 40), Ok((320, 640)));
        assert_eq!(size(None, Some(3_500), 8_000), Ok((96, 3)));
        assert_eq!(size(Some(200), None, 8_000), Ok((200, 7)));
    }

    #[test]
    fn windows_take_no_more_as_the_context_grows_and_state_takes_two_slots() {
        let context = |paging, pages: u64| {
            let facts =
                ModelFacts { context_max: 6400, page_tokens: 32, page_bytes: 1, paging, ..ModelFacts::default() };
            let settings = ModelSettings { kv_memory: Some(ByteSize(pages)), ..ModelSettings::default() };
            dims(&settings, &facts, &Limits::default(), Budget::on_cpu(pages, 1)).ok().map(|dims| dims.context / 32)
        };
        // A window's 4 runs, the one that is being filled, and a chunk's 8.
        let windows = Paging { window_groups: 5, window_runs: 4, ..Paging::PLAIN };
        assert_eq!([5, 60, 165, 900].map(|pages| context(windows, pages)), [None, Some(10), Some(100), Some(200)]);
        assert_eq!(context(Paging { full_groups: 0, ..windows }, 65), Some(200));
        let state = Paging { state_pages: 20, ..Paging::PLAIN };
        assert_eq!([40, 43].map(|pages| context(state, pages)), [None, Some(3)]);
    }

    #[test]
    fn an_impossible_choice_names_its_setting() {
        assert!(size(Some(321), None, 100_000).unwrap_err().contains("at most 320 tokens"));
        assert!(size(Some(320), Some(9_000), 100_000).unwrap_err().contains("kv_memory is"));
        assert!(size(None, Some(10), 100_000).unwrap_err().contains("32 tokens need"));
        assert!(size(None, Some(9_000), 8_000).unwrap_err().contains("is available"));
        assert!(size(None, None, 900).unwrap_err().contains("is available"));
    }
}
