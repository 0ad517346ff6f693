//! A start that cannot work gets one message that names the cause.

use std::net::TcpListener;

use serde_json::json;

use crate::checkpoints::Folder;
use crate::support::*;

const SHARD: &str = "model-00002-of-00004.safetensors";

#[test]
fn a_source_that_is_no_model() {
    refuses_to_start(launch(), &["--model"]);
    refuses_to_start(model("synthetic:huge"), &["huge", "llama-3.2-1b"]);
    refuses_to_start(model("./no/such/folder"), &["./no/such/folder", "neither a folder"]);
    refuses_to_start(model(&fixture("tiny-llama/config.json")), &["it is a file"]);
    refuses_to_start(model(&Folder::empty()), &["has no config.json"]);
}

#[test]
fn a_damaged_or_missing_file() {
    for name in [SHARD, "config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors.index.json"] {
        let folder = Folder::tiny_llama();
        let whole = folder.take(name);
        for kept in [0, 5, 100, whole.len() - 3] {
            folder.write(name, &whole[..kept]);
            refuses_to_start(model(&folder), &[name, if name == SHARD { "truncated" } else { "not valid" }]);
        }
    }
    let folder = Folder::tiny_llama();
    folder.take(SHARD);
    refuses_to_start(model(&folder), &["has no", SHARD]);
    folder.write(SHARD, "version https://git-lfs.github.com/spec/v1\n");
    refuses_to_start(model(&folder), &[SHARD, "git lfs pull"]);
    folder.write(SHARD, "<html>Not found</html>");
    refuses_to_start(model(&folder), &[SHARD, "not a safetensors file"]);
    folder.edit("model.safetensors.index.json", json!({"weight_map": {"a": "../elsewhere"}}));
    refuses_to_start(model(&folder), &["outside its folder"]);
    let folder = Folder::tiny_llama();
    folder.write("chat_template.jinja", "{% if %}");
    refuses_to_start(model(&folder), &["chat template", "syntax error"]);
}

#[test]
fn a_config_that_is_unsupported_too_large_or_unlike_its_weights() {
    for (changes, causes) in [
        (
            json!({"architectures": ["GPT2LMHeadModel"], "model_type": "gpt2", "hidden_size": null}),
            &["unsupported architecture GPT2"][..],
        ),
        (json!({"rope_parameters": {"rope_type": "yarn"}}), &["config.json", "yarn"]),
        (json!({"rope_parameters": {"rope_type": "llama3"}}), &["original_max_position_embeddings"]),
        (json!({"attention_bias": true}), &["attention_bias"]),
        (json!({"hidden_act": "gelu"}), &["gelu"]),
        (json!({"quantization_config": {"bits": 4}}), &["quantized"]),
        (json!({"num_attention_heads": 0}), &["num_attention_heads is 0"]),
        (json!({"num_key_value_heads": 3}), &["multiple of num_key_value_heads"]),
        (json!({"hidden_size": "128"}), &["config.json", "hidden_size"]),
        (json!({"vocab_size": u64::MAX}), &["vocab_size"]),
        (
            json!({"hidden_size": 65536, "intermediate_size": 500_000, "num_hidden_layers": 1000}),
            &["weights need", "TiB of memory"],
        ),
        (json!({"vocab_size": 200}), &["tokenizer.json has 256", "config.json"]),
        (json!({"intermediate_size": 161}), &["gate_proj", "of-00004.safetensors", "[161, 128]"]),
        (json!({"num_hidden_layers": 3}), &["model.safetensors.index.json", "model.layers.2"]),
        (json!({"num_hidden_layers": 1}), &["model.layers.1", "of-00004.safetensors"]),
    ] {
        let folder = Folder::tiny_llama();
        folder.edit("config.json", changes);
        refuses_to_start(model(&folder), causes);
    }
}

#[test]
fn sizes_that_cannot_be_had() {
    refuses_to_start(model(TINY).args(["--kv-memory", "900TiB"]), &["KV pages need 900.0 TiB"]);
    refuses_to_start(model(TINY).args(["--max-model-len", "40000"]), &["max_model_len is 40000", "32768"]);
    refuses_to_start(model(TINY).args(["--max-model-len", "4000", "--kv-memory", "64KiB"]), &["kv_memory is 64.0 KiB"]);
    refuses_to_start(model(TINY).args(["--cpu-kernels", "mmx"]), &["mmx", "portable"]);
}

#[test]
fn a_gpu_where_there_is_none() {
    // With or without a driver on this machine.
    let hidden = model(TINY).args(["--device", "cuda:0"]).unset("LD_LIBRARY_PATH").env("CUDA_VISIBLE_DEVICES", "");
    let log = refuses_to_start(hidden, &["cannot use cuda:0"]);
    assert!(log.contains("install driver 535") || log.contains("check CUDA_VISIBLE_DEVICES"), "{log}");
}

#[test]
fn a_port_or_a_state_directory_in_use() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = taken.local_addr().unwrap().to_string();
    for flag in ["--listen", "--admin-listen"] {
        refuses_to_start(model(TINY).args([flag, &address]), &[&address, flag, "in use"]);
    }
    let first = serve(TINY);
    refuses_to_start(model(TINY).args(["--state-dir"]).args([first.state_dir()]), &["another standfast"]);
}

#[test]
fn a_mistake_in_the_config_file() {
    for (toml, causes) in [
        ("\nlistne = 'x'", &["standfast.toml", "line 2", "listne", "`listen`"][..]),
        ("[[models]]\nsource = 'a'\nmax_model_length = 5", &["line 3", "max_model_length"]),
        ("[[models]]\nsource = 'a'\nkv_memory = 'lots'", &["line 3", "lots"]),
        ("[[models]]\nsource = 'a'\nkv_format = 'q4_0'", &["line 3", "16bit", "q8_0"]),
        ("devices = ['gpu']", &["devices", "cuda:N"]),
        ("[[models]]\nsource = 'a'\ngpu_share = 0", &["gpu_share"]),
        ("[limits]\nmax_runing = 5", &["max_runing"]),
        ("[limits]\nmax_running = 0", &["line 2", "limits.max_running", "nonzero"]),
        ("[limits]\nqueue_timeout = 5", &["line 2", "duration"]),
        ("[limits]\nrequest_timeout = '0s'", &["request_timeout"]),
        ("[[models]]\nsource = 'synthetic:tiny'", &["two models are called"]),
        ("[[tenants]]\nname = 'a'\nkey = 'sk-secret'", &["line 3", "`key`"]),
        ("[[tenants]]\nname = 'a'\nkeys = 'sk-secret'", &["line 3", "a list"]),
        ("[[tenants]]\nname = 'a'\nkeys = ['sk-secret', 'sk-secret']", &["`a`", "twice"]),
        ("[[tenants]]\nname = 'a'\nkeys = []\nmodels = ['other']", &["`a`", "`other`"]),
    ] {
        assert!(!refuses_to_start(model(TINY).config(toml).unwrap(), causes).contains("sk-secret"));
    }
    refuses_to_start(model(TINY).config(b"# caf\xe9").unwrap(), &["standfast.toml", "UTF-8"]);
    refuses_to_start(model(TINY).args(["--config", "absent.toml"]), &["absent.toml"]);
}

#[test]
fn a_config_file_reads_the_same_from_any_editor_and_flags_override_it() {
    let toml = "\u{FEFF}[[models]]\r\nsource = 'synthetic:tiny'\r\nname = 'café'\r\nmax_model_len = 50\r\n";
    let utf16: Vec<u8> = toml.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [toml.as_bytes(), &utf16] {
        let server = model(TINY).args(["--max-model-len", "70"]).config(bytes).unwrap().start().unwrap();
        let models = server.status().unwrap().models;
        assert_eq!(
            models.iter().map(|model| (&*model.id, model.max_model_len)).collect::<Vec<_>>(),
            [("café", 70), (TINY, 70)]
        );
    }
}

#[test]
fn one_bad_model_does_not_stop_the_others() {
    let folder = Folder::tiny_llama();
    folder.write(SHARD, "short");
    let (server, id) = (model(&folder).args(["--model", TINY]).start().unwrap(), folder.as_ref().to_str().unwrap());
    assert!(server.log().unwrap().contains(SHARD));
    assert!(server.status().unwrap().models[0].error.as_ref().unwrap().contains(SHARD));
    assert_eq!(server.client.get("/ready").unwrap().status, 200);
    assert_error(&server.client.get(&format!("/ready?model={id}")).unwrap(), 503, "model_unavailable");
    assert_error(&server.client.post(TEXT, &json!({"model": id, "prompt": "a"})).unwrap(), 503, "model_unavailable");
    assert_eq!(server.client.get("/v1/models").unwrap().json["data"].as_array().unwrap().len(), 1);
    post(&server.client, &json!({"model": TINY, "prompt": "a", "max_tokens": 1}));
}
