//! Checkpoints that come quantized, each written by its own library. See `fixtures/make_quantized.py`.

use safetensors::SafeTensors;
use serde_json::{Value, json};
use standfast_loadtest::Server;

use crate::checkpoints::Folder;
use crate::families::{check_on_a_gpu, check_promises, errors_of_fixture, expected, folder, mean};
use crate::gguf_support::alter;
use crate::support::*;

const FIXTURES: [&str; 11] = [
    "gguf-mixed",
    "awq",
    "gptq",
    "gptq-v2",
    "compressed-int4",
    "compressed-int8",
    "compressed-fp8",
    "compressed-nvfp4",
    "fp8-blocks",
    "modelopt-fp8",
    "modelopt-nvfp4",
];

/// The fixture says how far transformers' own answers move if it rounds activations to 8 bits.
fn check_errors(server: &Server, names: &[&str]) {
    let error = |name: &str| mean(errors_of_fixture(&server.client, name));
    let ratio = |name: &&str| (name.to_string(), error(name) / expected(name)["error_of_8_bits"].as_f64().unwrap());
    let ratios: Vec<_> = names.iter().map(ratio).collect();
    println!("{ratios:.2?}");
    assert!(ratios.iter().all(|&(_, ratio)| ratio < 1.5), "{ratios:.2?}");
}

#[test]
fn each_matches_its_library_and_keeps_its_bytes_in_a_batch_from_the_cache_with_drafts_and_after_a_kill() {
    check_promises(launch, &FIXTURES, 200, check_errors);
}

#[test]
#[ignore = "needs scripts/soft-gpu"]
fn soak_each_matches_its_library_and_keeps_its_bytes_on_a_gpu() {
    FIXTURES.chunks(6).for_each(check_on_a_gpu);
}

#[test]
fn a_format_or_group_size_that_is_lacking_is_named_before_any_weights_are_read() {
    let weights = "/config_groups/group_0/weights";
    let rotation = json!({"config_groups": {"R4": {"apply": [{"location": "input"}]}}});
    for (name, object, changes, cause) in [
        ("awq", "", json!({"version": "gemv"}), r#"version "gemv" is not supported"#),
        ("awq", "", json!({"group_size": 16}), "group size 16"),
        ("awq", "", json!({"group_size": 0}), "group_size is 0"),
        ("gptq", "", json!({"bits": 3}), "3 bits"),
        ("gptq", "", json!({"desc_act": true}), "act-order"),
        ("gptq", "", json!({"checkpoint_format": "marlin"}), "marlin"),
        ("gptq", "", json!({"dynamic": {"+:.*mlp.*": {"bits": 2}}}), "2 bits"),
        ("compressed-int4", weights, json!({"actorder": "group"}), "act-order"),
        ("compressed-int4", "", json!({"sparsity_config": {"format": "sparse-24-bitmask"}}), "sparse-24-bitmask"),
        ("compressed-int4", "", json!({"transform_config": rotation}), "transform_config"),
        ("compressed-fp8", weights, json!({"group_size": 32}), "FP8 with the group size 32"),
        ("fp8-blocks", "", json!({"weight_block_size": [64, 64]}), "group size 64"),
        ("modelopt-nvfp4", "", json!({"quant_algo": "W4A8_AWQ"}), "W4A8_AWQ"),
    ] {
        let folder = folder(name);
        folder.take("model.safetensors");
        let mut config = read_json(folder.path("config.json"));
        let settings: &mut Value = config["quantization_config"].pointer_mut(object).unwrap();
        *settings = with(settings, changes);
        folder.write("config.json", config.to_string());
        refuses_to_start(model(&folder), &["config.json", cause]);
    }
}

type Change = fn(&mut [u8]);

/// Changes the bytes of one tensor.
fn alter_tensor(folder: &Folder, name: &str, change: Change) {
    alter(&folder.path("model.safetensors"), |bytes| {
        let (header_bytes, header) = SafeTensors::read_metadata(bytes).unwrap();
        let (start, end) = header.info(name).unwrap().data_offsets;
        change(&mut bytes[8 + header_bytes..][start..end]);
    });
}

#[test]
fn tensors_that_would_be_misread_are_named() {
    let module = "model.layers.0.mlp.down_proj";
    let cases: [(_, _, Change, _); 4] = [
        ("gptq", "g_idx", |ids| ids[0] = 1, "act-order"),
        ("gptq", "bias", |values| values[1] = 0x3c, "no place for"),
        ("gptq", "scales", |scales| scales[1] = 0x7c, "scale that is no number"),
        ("compressed-fp8", "weight", |codes| codes[5] = 0xff, "weight that is no number"),
    ];
    for (name, tensor, change, cause) in cases {
        let (folder, tensor) = (folder(name), format!("{module}.{tensor}"));
        alter_tensor(&folder, &tensor, change);
        refuses_to_start(model(&folder), &[&tensor, cause]);
    }
    let folder = folder("gptq");
    folder.edit("config.json", json!({"quantization_config": {"quant_method": "awq"}}));
    refuses_to_start(model(&folder), &["qweight", "cannot use"]);
}
