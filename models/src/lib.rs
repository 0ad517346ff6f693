//! From a checkpoint to what the other processes need: packed weights, a program, and the tokenizer's sources.
//!
//! Only the loader calls [`load`], and only its fetcher [`fetch`].

mod cached_weights;
mod checkpoint;
mod config;
mod families;
mod fetch_protocol;
mod fetcher;
mod files;
mod fingerprint;
mod format_choice;
mod gguf;
mod hub;
mod loader;
mod packed_weights;
mod self_test;
mod synthetic;
#[cfg(test)]
mod tests;
mod tokenizer_files;
mod version;
mod weight_cache;

pub use fetcher::fetch;
pub use files::read_text;
pub use loader::{load, self_test_usual_kernels};
pub use self_test::self_test;
