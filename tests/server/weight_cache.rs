//! Converted weights on disk.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use standfast_loadtest::Launch;

use crate::checkpoints::Folder;
use crate::gguf_support::alter;
use crate::support::*;

/// An answer, and the log of a server that uses the `cache`.
fn start(launch: Launch, cache: impl AsRef<Path>) -> (Value, String) {
    let server = launch.args([Path::new("--weight-cache"), cache.as_ref()]).start().unwrap();
    let body = json!({"prompt": "a", "max_tokens": 5, "temperature": 0, "logprobs": 2});
    (post(&server.client, &body)["choices"].take(), server.log().unwrap())
}

fn is_hit(log: &str) -> bool {
    log.contains("come from the cache")
}

fn files(cache: &Folder) -> Vec<PathBuf> {
    fs::read_dir(cache).unwrap().map(|entry| entry.unwrap().path()).collect()
}

/// Also on a GPU.
pub fn check_second_start(launch: impl Fn() -> Launch) {
    let cache = Folder::empty();
    let [first, second] = [0, 1].map(|_| start(launch(), &cache));
    assert!(!is_hit(&first.1) && is_hit(&second.1));
    assert_eq!(first.0, second.0);

    let damages: [fn(&mut Vec<u8>); 2] = [|bytes| bytes[70_000] ^= 0x11, |bytes| bytes.truncate(70_000)];
    for damage in damages {
        alter(&files(&cache)[0], damage);
        let [damaged, mended] = [0, 1].map(|_| start(launch(), &cache));
        assert!(damaged.1.contains("cached weights are damaged") && is_hit(&mended.1));
        assert!(damaged.0 == first.0 && mended.0 == first.0);
    }
}

#[test]
fn a_second_start_converts_nothing_unless_the_cache_is_damaged() {
    check_second_start(|| model(&fixture("tiny-llama")).args(["--quantize", "q4_0"]));
}

#[test]
fn other_weights_or_another_format_are_never_mistaken_for_the_cached_ones() {
    let (folder, cache) = (Folder::tiny_llama(), Folder::empty());
    let (expected, _) = start(model(&folder), &cache);
    let shard = folder.path("model-00002-of-00004.safetensors");
    let modified = shard.metadata().unwrap().modified().unwrap();
    alter(&shard, |bytes| bytes.iter_mut().rev().take(5000).for_each(|byte| *byte = 0));
    fs::File::open(&shard).unwrap().set_modified(modified).unwrap();
    for flags in [&[][..], &["--quantize", "q8_0"], &["--quantize", "q4_0"]] {
        let (answer, log) = start(model(&folder).args(flags), &cache);
        assert!(answer != expected && !is_hit(&log));
    }
}

#[test]
fn the_cache_keeps_to_its_size_and_is_no_cause_for_failure() {
    let (cache, folders) = (Folder::empty(), [0, 1, 2].map(|_| Folder::tiny_llama()));
    let within = |index: usize, bytes: u64| {
        let launch = model(&folders[index]).config(format!("limits.weight_cache = {bytes}")).unwrap();
        is_hit(&start(launch, &cache).1)
    };
    assert!(!within(0, 0) && !within(0, 1000) && files(&cache).is_empty());
    within(0, 1 << 30);
    let two = 2 * files(&cache)[0].metadata().unwrap().len();
    cache.write("mine.weights", vec![0; two as usize]);
    // The third takes the place of the one that was used longest ago.
    assert_eq!([1, 0, 2, 0, 1].map(|index| within(index, two)), [false, true, false, true, false]);
    assert_eq!(files(&cache).len(), 3);

    assert!(start(model(&folders[0]), cache.path("mine.weights")).1.contains("are not cached"));
}
