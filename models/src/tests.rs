//! How much memory quantized weights take. A server rounds that up to huge pages, which hide it.

use std::path::Path;
use std::thread;

use standfast_control::FetchCommand;
use standfast_device::{Activation, Format, Matrix, Op, Target};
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

/// A router is padded to a whole tile. Those few kilobytes are nothing in a real model, but a twelfth of a fixture.
fn padding_of_few_rows(op: &Op, target: Target) -> usize {
    match op {
        Op::Project { matrix, .. } if matrix.out_features < 32 => {
            target.packed_bytes(matrix) - matrix.out_features * matrix.in_features * size_of::<u16>()
        }
        _ => 0,
    }
}

#[test]
fn a_matrix_of_a_real_size_takes_at_most_a_tenth_more_bits_than_in_any_file() {
    let stored_bits = |format| match format {
        Format::Q4_0 | Format::Q4K | Format::Iq4Nl | Format::Nvfp4 => 4.5,
        Format::Iq4Xs | Format::Mxfp4 => 4.25,
        Format::Q4_1 => 5.0,
        Format::Q5_0 | Format::Q5K => 5.5,
        Format::Q5_1 => 6.0,
        Format::Q6K => 6.5625,
        Format::Q8_0 => 8.5,
        // Without zero points, and for the longest blocks with one scale in a row.
        Format::Int4 { block: 128 } => 4.0,
        Format::Int4 { block } => 4.0 + 16.0 / block as f64,
        Format::Fp8 | Format::Int8 { block: 128 } => 8.0,
        Format::Int8 { block } => 8.0 + 16.0 / block as f64,
        Format::Bf16 | Format::F16 => 16.0,
    };
    let (out_features, in_features, activation) = (2048, 2048, Activation::None);
    let ratios = Format::QUANTIZED.map(|format| {
        let matrix = Matrix { offset: 0, out_features, in_features, format, bias: None, activation, factor: 1.0 };
        let stored_bytes = stored_bits(format) * (out_features * in_features / 8) as f64;
        (format, [Target::Cpu, Target::Cuda].map(|target| target.packed_bytes(&matrix) as f64 / stored_bytes))
    });
    println!("{ratios:.3?}");
    assert!(ratios.iter().all(|(_, ratios)| ratios.iter().all(|&ratio| ratio <= 1.1)), "{ratios:.3?}");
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
            let program = families::plan(&config, &mut packed).unwrap();
            packed.check().unwrap();
            let bytes = packed.bytes() - program.ops.iter().map(|op| padding_of_few_rows(op, target)).sum::<usize>();
            sizes.push((folder.file_name().unwrap().to_owned(), target, bytes as f64 / file_bytes as f64));
        }
    }
    println!("{sizes:.3?}");
    assert!(sizes.len() > 20 && sizes.iter().all(|&(.., ratio)| ratio <= 1.1), "{sizes:.3?}");
}
