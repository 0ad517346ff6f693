//! Checkpoints that tests make or alter.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use half::{bf16, f16};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::{Map, Value, json};
use tempfile::TempDir;

use crate::support::{fixture, read_json, with};

pub type Tensors = BTreeMap<String, (Vec<usize>, Vec<f32>)>;

pub struct Folder(TempDir);

impl AsRef<Path> for Folder {
    fn as_ref(&self) -> &Path {
        self.0.path()
    }
}

impl Folder {
    pub fn empty() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn tiny_llama() -> Self {
        Self::copy_of("tiny-llama")
    }

    pub fn copy_of(name: &str) -> Self {
        let folder = Self::empty();
        assert!(Command::new("cp").arg("-rT").args([&fixture(name), folder.as_ref()]).status().unwrap().success());
        folder
    }

    /// A model that answers any prompt with these SentencePiece tokens, then its end token. They have ids from 2.
    pub fn reciting(script: &[&str]) -> Self {
        Self::reciting_with(script, |_| ())
    }

    /// Recites "red green", and then has logits that are not numbers.
    pub fn failing_after_green() -> Self {
        // The embedding of the token with id 3, among 6.
        let poison = |tensors: &mut Tensors| tensors.get_mut("model.embed_tokens.weight").unwrap().1[18] = f32::NAN;
        Self::reciting_with(&["red", "▁green", "▁blue"], poison)
    }

    pub fn reciting_with(script: &[&str], alter: impl Fn(&mut Tensors)) -> Self {
        let tokens = [&["<unk>", "</s>"], script].concat();
        let size = tokens.len().next_multiple_of(2);
        let successor = |token: usize| if token + 1 >= tokens.len() { 1 } else { (token + 1).max(2) };
        let matrix = |one: &dyn Fn(usize, usize) -> bool, value: f32| {
            (vec![size, size], (0..size * size).map(|at| if one(at / size, at % size) { value } else { 0.0 }).collect())
        };
        // The layer adds nothing, so the head sees the last token's own embedding.
        let mut tensors = Tensors::new();
        tensors.insert("model.embed_tokens.weight".into(), matrix(&|row, column| row == column, 1.0));
        tensors.insert("lm_head.weight".into(), matrix(&|row, column| row == successor(column), 10.0));
        for name in ["norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"] {
            tensors.insert(format!("model.{name}.weight"), (vec![size], vec![1.0; size]));
        }
        for name in ["self_attn.q", "self_attn.k", "self_attn.v", "self_attn.o", "mlp.gate", "mlp.up", "mlp.down"] {
            tensors.insert(format!("model.layers.0.{name}_proj.weight"), matrix(&|_, _| false, 0.0));
        }
        alter(&mut tensors);

        let folder = Self::empty();
        folder.save_tensors(&tensors, Dtype::F32);
        let config = json!({
            "model_type": "llama", "vocab_size": size, "hidden_size": size, "intermediate_size": size,
            "num_hidden_layers": 1, "num_attention_heads": 1, "eos_token_id": 1,
        });
        folder.write("config.json", config.to_string());
        let vocab: Map<_, _> = tokens.iter().enumerate().map(|(id, token)| (token.to_string(), id.into())).collect();
        let tokenizer = json!({
            "added_tokens": [], "model": {"type": "WordLevel", "vocab": vocab, "unk_token": "<unk>"},
            "decoder": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false},
        });
        folder.write("tokenizer.json", tokenizer.to_string());
        folder.write("chat_template.jinja", "chat");
        folder
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.as_ref().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.path(name), contents).unwrap();
    }

    /// Removes a file, and returns what was in it.
    pub fn take(&self, name: &str) -> Vec<u8> {
        let contents = fs::read(self.path(name)).unwrap();
        fs::remove_file(self.path(name)).unwrap();
        contents
    }

    pub fn edit(&self, name: &str, changes: Value) {
        self.write(name, with(&read_json(self.path(name)), changes).to_string());
    }

    /// Turns BF16 shards into one file.
    pub fn merge_shards(&self, dtype: Dtype) {
        let mut tensors = Tensors::new();
        self.take("model.safetensors.index.json");
        for shard in 1..=4 {
            let bytes = self.take(&format!("model-0000{shard}-of-00004.safetensors"));
            for (name, view) in SafeTensors::deserialize(&bytes).unwrap().tensors() {
                let values = view.data().as_chunks().0.iter().map(|&bytes| bf16::from_le_bytes(bytes).to_f32());
                tensors.insert(name, (view.shape().into(), values.collect()));
            }
        }
        self.save_tensors(&tensors, dtype);
    }

    pub fn save_tensors(&self, tensors: &Tensors, dtype: Dtype) {
        let encode = |&value: &f32| match dtype {
            Dtype::BF16 => bf16::from_f32(value).to_le_bytes().to_vec(),
            Dtype::F16 => f16::from_f32(value).to_le_bytes().to_vec(),
            _ => value.to_le_bytes().to_vec(),
        };
        let data: Vec<Vec<u8>> = tensors.values().map(|(_, values)| values.iter().flat_map(encode).collect()).collect();
        let views = tensors.iter().zip(&data);
        let views =
            views.map(|((name, (shape, _)), data)| (name, TensorView::new(dtype, shape.clone(), data).unwrap()));
        self.write("model.safetensors", safetensors::serialize(views, None).unwrap());
    }
}
