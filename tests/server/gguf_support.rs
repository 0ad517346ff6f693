//! GGUF files that tests write.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};

use candle_core::quantized::gguf_file::{self, Value};
use candle_core::quantized::{GgmlDType, QTensor};
use candle_core::{DType, Device, Tensor};

use crate::checkpoints::Folder;
use crate::support::{fixture, read_json};

pub struct Gguf {
    pub settings: BTreeMap<&'static str, Value>,
    pub tensors: BTreeMap<String, Tensor>,
    /// The blocks that take the place of some of the tensors. Candle does not know this type.
    pub mxfp4: BTreeMap<String, Vec<u8>>,
    folder: Folder,
}

pub fn text(text: &str) -> Value {
    Value::String(text.into())
}

impl Gguf {
    /// The fixture as llama.cpp's converter would write it.
    pub fn tiny_llama() -> Self {
        let source = fixture("tiny-llama");
        let mut tensors = BTreeMap::new();
        for shard in 1..=4 {
            let path = source.join(format!("model-0000{shard}-of-00004.safetensors"));
            for (name, tensor) in candle_core::safetensors::load(path, &Device::Cpu).unwrap() {
                let (name, mut tensor) = (rename(&name), tensor.to_dtype(DType::F32).unwrap());
                if name.contains("attn_q") || name.contains("attn_k") {
                    let halves = tensor.reshape(((), 2, 16, 128)).unwrap();
                    tensor = halves.transpose(1, 2).unwrap().reshape(((), 128)).unwrap();
                }
                tensors.insert(name, tensor);
            }
        }
        let divisors = (0..16).map(|pair| {
            let turns = 64.0 * 500_000f32.powf(-pair as f32 / 16.0) / std::f32::consts::TAU;
            let kept = ((turns - 1.0) / 3.0).clamp(0.0, 1.0);
            (kept + (1.0 - kept) / 8.0).recip()
        });
        tensors.insert("rope_freqs.weight".into(), Tensor::from_iter(divisors, &Device::Cpu).unwrap());

        let mut tokens = vec![text("<eos>"); 257];
        for (token, id) in read_json(source.join("tokenizer.json"))["model"]["vocab"].as_object().unwrap() {
            tokens[id.as_u64().unwrap() as usize] = text(token);
        }
        let kinds = (0..257).map(|id| Value::I32(if id == 256 { 3 } else { 1 }));
        let settings = [
            ("general.architecture", text("llama")),
            ("llama.block_count", Value::U32(2)),
            ("llama.context_length", Value::U32(512)),
            ("llama.embedding_length", Value::U32(128)),
            ("llama.feed_forward_length", Value::U32(160)),
            ("llama.attention.head_count", Value::U32(4)),
            ("llama.attention.head_count_kv", Value::U32(2)),
            ("llama.attention.layer_norm_rms_epsilon", Value::F32(1e-6)),
            ("llama.rope.freq_base", Value::F32(500_000.0)),
            ("tokenizer.ggml.model", text("gpt2")),
            ("tokenizer.ggml.pre", text("gpt-2")),
            ("tokenizer.ggml.tokens", Value::Array(tokens)),
            ("tokenizer.ggml.token_type", Value::Array(kinds.collect())),
            ("tokenizer.ggml.merges", Value::Array(Vec::new())),
            ("tokenizer.ggml.eos_token_id", Value::U32(256)),
            ("tokenizer.chat_template", text(&fs::read_to_string(source.join("chat_template.jinja")).unwrap())),
        ];
        Self { settings: settings.into(), tensors, mxfp4: BTreeMap::new(), folder: Folder::empty() }
    }

    /// Their heads are not reordered.
    pub fn tiny_qwen(architecture: &str) -> Self {
        let (mut gguf, source) = (Self::tiny_llama(), fixture(&format!("tiny-{architecture}")));
        let files = fs::read_dir(&source).unwrap().map(|entry| entry.unwrap().path());
        let shards = files.filter(|path| path.extension().is_some_and(|extension| extension == "safetensors"));
        let tensors = shards.flat_map(|path| candle_core::safetensors::load(path, &Device::Cpu).unwrap());
        gguf.tensors = tensors.map(|(name, tensor)| (rename(&name), tensor.to_dtype(DType::F32).unwrap())).collect();
        let head_dim = read_json(source.join("config.json"))["head_dim"].as_u64().unwrap_or(32);
        gguf.settings.extend([
            ("general.architecture", text(architecture)),
            ("llama.attention.key_length", Value::U32(head_dim as u32)),
            ("llama.rope.freq_base", Value::F32(10_000.0)),
        ]);
        let renamed = |(key, value): (&str, _)| (&*key.replace("llama", architecture).leak(), value);
        Self { settings: gguf.settings.into_iter().map(renamed).collect(), ..gguf }
    }

    /// Random weights, in rows that are whole blocks of any type.
    pub fn wide() -> Self {
        let mut gguf = Self::tiny_llama();
        gguf.tensors.remove("rope_freqs.weight");
        gguf.resize(&[(64, 128), (128, 256), (160, 256)]);
        gguf.settings.extend(["llama.embedding_length", "llama.feed_forward_length"].map(|key| (key, Value::U32(256))));
        gguf
    }

    /// Changes each of these sizes wherever it occurs, and gives the matrices random weights.
    pub fn resize(&mut self, changes: &[(usize, usize)]) {
        let mut rng = fastrand::Rng::with_seed(1);
        let change = |size: &usize| changes.iter().find(|(from, _)| from == size).map_or(*size, |&(_, to)| to);
        for tensor in self.tensors.values_mut() {
            let shape: Vec<_> = tensor.dims().iter().map(change).collect();
            if shape != tensor.dims() {
                let values =
                    (0..shape.iter().product()).map(|_| if shape.len() == 1 { 1.0 } else { (rng.f32() - 0.5) / 5.0 });
                *tensor = Tensor::from_iter(values, &Device::Cpu).unwrap().reshape(shape).unwrap();
            }
        }
    }

    /// `kind` gives each matrix's type, by its name. The tensors here become what the file holds.
    pub fn write(&mut self, kind: impl Fn(&str) -> GgmlDType) -> PathBuf {
        let (path, rounded) = (self.folder.path("model.gguf"), self.round(kind));
        write_file(&path, &self.settings, &rounded);
        if !self.mxfp4.is_empty() {
            let header = gguf_file::Content::read(&mut File::open(&path).unwrap()).unwrap();
            alter(&path, |bytes| {
                for (name, blocks) in &self.mxfp4 {
                    let offset = (header.tensor_data_offset + header.tensor_infos[name].offset) as usize;
                    bytes[offset..][..blocks.len()].copy_from_slice(blocks);
                    set_type(bytes, name, 39);
                }
            });
        }
        path
    }

    /// In BF16, as llama.cpp splits a file: only the first part has the model's settings.
    pub fn write_parts<const PARTS: usize>(&mut self, stem: &Path) -> [PathBuf; PARTS] {
        let rounded = self.round(|_| GgmlDType::BF16);
        fs::create_dir_all(stem.parent().unwrap()).unwrap();
        std::array::from_fn(|part| {
            let path = PathBuf::from(format!("{}-{:05}-of-{PARTS:05}.gguf", stem.display(), part + 1));
            let mut settings = if part == 0 { self.settings.clone() } else { BTreeMap::new() };
            settings.extend([("split.no", Value::U16(part as u16)), ("split.count", Value::U16(PARTS as u16))]);
            write_file(&path, &settings, rounded.chunks(rounded.len().div_ceil(PARTS)).nth(part).unwrap());
            path
        })
    }

    fn round(&mut self, kind: impl Fn(&str) -> GgmlDType) -> Vec<(String, QTensor)> {
        let round = |(name, tensor): (&String, &mut Tensor)| {
            let is_exact = tensor.rank() == 1 || ["gate_inp", "conv1d", ".bias"].iter().any(|part| name.contains(part));
            let stored = QTensor::quantize(tensor, if is_exact { GgmlDType::F32 } else { kind(name) }).unwrap();
            *tensor = stored.dequantize(&Device::Cpu).unwrap();
            (name.clone(), stored)
        };
        self.tensors.iter_mut().map(round).collect()
    }
}

fn write_file(path: &Path, settings: &BTreeMap<&str, Value>, tensors: &[(String, QTensor)]) {
    let settings: Vec<_> = settings.iter().map(|(&key, value)| (key, value)).collect();
    let tensors: Vec<_> = tensors.iter().map(|(name, tensor)| (name.as_str(), tensor)).collect();
    let mut file = BufWriter::new(File::create(path).unwrap());
    gguf_file::write(&mut file, &settings, &tensors).unwrap();
    file.flush().unwrap();
}

pub fn alter(path: &Path, change: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = fs::read(path).unwrap();
    change(&mut bytes);
    fs::write(path, bytes).unwrap();
}

pub fn set_type(file: &mut [u8], tensor: &str, number: u8) {
    // After a tensor's name come its rank and its sizes.
    let rank_at = file.windows(tensor.len()).position(|window| window == tensor.as_bytes()).unwrap() + tensor.len();
    file[rank_at + 4 + 8 * usize::from(file[rank_at])] = number;
}

fn rename(name: &str) -> String {
    let changes = [
        ("model.embed_tokens", "token_embd"),
        ("model.norm", "output_norm"),
        ("lm_head", "output"),
        ("model.layers", "blk"),
        ("input_layernorm", "attn_norm"),
        ("post_attention_layernorm", "ffn_norm"),
        ("o_proj", "output"),
        ("_proj", ""),
        ("self_attn.", "attn_"),
        ("mlp.", "ffn_"),
    ];
    changes.iter().fold(name.into(), |name: String, (from, to)| name.replace(from, to))
}
