//! The digests by which nodes compare their models.

use std::env::consts::ARCH;

use anyhow::Result;
use sha2::{Digest, Sha256};
use standfast_device::{NUMERICS_VERSION, WeightsWriter};
use standfast_tokenizer::TokenizerSources;

use crate::packed_weights::PackedWeights;

/// The template is left out, since only a front runs it.
pub fn of_vocabulary(text: &TokenizerSources, vocabulary: usize, vector_len: usize) -> u64 {
    shorten(Sha256::new_with_prefix(format!("{vocabulary} {vector_len} ")).chain_update(&text.tokenizer))
}

/// It reads a row of each tensor, and all of the `draft`, because a fine-tune may differ in a few rows. `model` is what
/// the executors are given.
pub fn of_weights(
    packed: &PackedWeights<'_>,
    draft: Option<&mut WeightsWriter>,
    model: &impl serde::Serialize,
) -> Result<u64> {
    let mut sum = crc32fast::Hasher::new();
    if let Some(draft) = draft {
        draft.read_pieces(packed.bytes(), |piece| {
            sum.update(piece);
            Ok(())
        })?;
    }
    let facts = format!("{ARCH} {NUMERICS_VERSION} {} {} ", packed.cache_key()?, sum.finalize());
    Ok(shorten(Sha256::new_with_prefix(facts).chain_update(serde_json::to_vec(model)?)))
}

fn shorten(hasher: Sha256) -> u64 {
    u64::from_le_bytes(*hasher.finalize().first_chunk().expect("it has 32 bytes"))
}
