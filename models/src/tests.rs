//! How much memory the quantized fixtures take. A server rounds that up to huge pages, which hide it.

use std::path::Path;
use std::thread;

use standfast_control::FetchCommand;
use standfast_device::Target;
use standfast_ipc::Link;

use crate::checkpoint::Checkpoint;
use crate::config::Config;
use crate::files::Files;
use crate::packed_weights::{PackedWeights, TensorSource};
use crate::{families, fetch, gguf};

fn open(source: &Path) -> (Config, Box<dyn TensorSource>) {
    let (ours, theirs) = Link::pair().unwrap();
    let command = FetchCommand { source: source.display().to_string(), cache: None };
    thread::spawn(move || fetch(&theirs.into(), command, &[]));
    let files = Files(ours);
    if let parts @ 1.. = files.count_gguf_parts().unwrap() {
        let (config, _, tensors) = gguf::open(&files, parts).unwrap();
        return (config, Box::new(tensors));
    }
    let config = Config::read(&files).unwrap();
    let checkpoint = Checkpoint::open(&files, &config).unwrap();
    (config, Box::new(checkpoint))
}

#[test]
fn quantized_weights_take_at_most_a_tenth_more_than_their_file() {
    let mut sizes = Vec::new();
    for folder in Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/fixtures/quantized").read_dir().unwrap() {
        let folder = folder.unwrap().path();
        let gguf = Some(folder.join("model.gguf")).filter(|file| file.exists());
        let (config, tensors) = open(gguf.as_ref().unwrap_or(&folder));
        let file_bytes = gguf.unwrap_or(folder.join("model.safetensors")).metadata().unwrap().len();
        for target in [Target::Cpu, Target::Cuda] {
            let mut packed = PackedWeights::new(target, None, &*tensors);
            families::plan(&config, &mut packed).unwrap();
            packed.check().unwrap();
            sizes.push((folder.file_name().unwrap().to_owned(), target, packed.bytes() as f64 / file_bytes as f64));
        }
    }
    println!("{sizes:.3?}");
    assert!(sizes.len() > 20 && sizes.iter().all(|&(.., ratio)| ratio <= 1.1), "{sizes:.3?}");
}
