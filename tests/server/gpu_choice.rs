//! Choosing a device, and being told why one cannot be had.

use std::process::Command;

use serde_json::json;
use standfast_control::DeviceName::{Cpu, Cuda};
use standfast_loadtest::Server;

use crate::gpu_support::{Machine, model_status};
use crate::support::*;

#[test]
#[ignore = "needs scripts/soft-gpu"]
fn a_gpu_is_the_default_where_one_is_usable() {
    let machine = Machine::new();
    let launch =
        || model(TINY).args(["--device", "auto", "--max-model-len", "64"]).env("SOFT_GPU_DIR", machine.0.path());
    assert_eq!(launch().start().unwrap().status().unwrap().models[0].device, Cuda(0));
    for (name, value, warning) in [("SOFT_GPU_CUDA_VERSION", "12010", "12.1"), ("SOFT_GPU_CAPABILITY", "75", "7.5")] {
        let server = launch().env(name, value).start().unwrap();
        let status = server.status().unwrap();
        assert!(status.models[0].device == Cpu && status.gpu_error.unwrap().contains(warning));
        assert!(server.banner.lines().any(|line| line.contains("NO GPU") && line.contains(warning)));
    }
}

#[test]
#[ignore = "needs scripts/soft-gpu"]
fn models_are_dealt_out_over_the_devices_unless_they_name_one() {
    let machine = Machine::new();
    let launch =
        machine.two_models("device = 'cpu'").args(["--device", "cuda:1", "--model", TINY, "--max-model-len", "64"]);
    let server = launch.env("SOFT_GPU_COUNT", "2").start().unwrap();
    for (model, device) in server.status().unwrap().models.iter().zip([Cpu, Cuda(0), Cuda(1)]) {
        assert_eq!(model.device, device);
        post(&server.client, &json!({"model": model.id, "prompt": "a", "max_tokens": 2}));
    }
}

#[test]
#[ignore = "needs scripts/soft-gpu"]
fn each_model_gets_the_batch_limits_of_its_device_unless_they_are_set() {
    let machine = Machine::new();
    let start = |limits: &str| {
        let launch = machine.two_models_within("device = 'cpu'", limits);
        launch.env("SOFT_GPU_MULTIPROCESSORS", "132").start().unwrap()
    };
    let limits = |server: &Server| {
        ["a", "b"].map(|id| model_status(server, id)).map(|model| (model.max_running, model.prompt_chunk))
    };
    let server = start("max_queued = 0");
    assert_eq!(limits(&server), [(64, 256), (256, 2048)]);
    for (id, steps) in [("a", 2.0), ("b", 1.0)] {
        post(&server.client, &json!({"model": id, "prompt": vec![1; 300], "max_tokens": 1}));
        assert_eq!(server.metric(&format!(r#"standfast_steps_total{{model="{id}"}}"#)).unwrap(), steps);
    }
    let many = |id| json!({"model": id, "prompt": vec![[1]; 65], "max_tokens": 1});
    assert_eq!(server.client.post(TEXT, &many("a")).unwrap().status, 400);
    assert_eq!(post(&server.client, &many("b"))["choices"].as_array().unwrap().len(), 65);
    drop(server);
    assert_eq!(limits(&start("max_running = 3")), [(3, 256), (3, 2048)]);
}

#[test]
#[ignore = "needs scripts/soft-gpu"]
fn a_gpu_without_room_for_larger_steps_serves_with_small_ones() {
    let machine = Machine::new();
    let launch = machine.launch(model(TINY)).env("SOFT_GPU_MULTIPROCESSORS", "132").env("SOFT_GPU_MEMORY_MIB", "1700");
    let server = launch.start().unwrap();
    let status = model_status(&server, TINY);
    assert_eq!((status.max_running, status.max_model_len), (64, 32_768));
    post(&server.client, &short());
}

#[test]
#[ignore = "needs scripts/soft-gpu"]
fn a_gpu_that_cannot_be_used_is_refused_with_a_remedy() {
    let machine = Machine::new();
    let tiny = || machine.launch(model(TINY));
    for (name, value, causes) in [
        ("SOFT_GPU_COUNT", "0", ["NO_DEVICE", "CUDA_VISIBLE_DEVICES"]),
        ("SOFT_GPU_CUDA_VERSION", "12010", ["CUDA 12.1", "driver 535"]),
        ("SOFT_GPU_CAPABILITY", "75", ["capability 7.5", "--device cpu"]),
        ("SOFT_GPU_VMM", "0", ["cannot export memory", "--device cpu"]),
        ("SOFT_GPU_MEMORY_MIB", "1000", ["KV pages need", "lower kv_memory"]),
    ] {
        refuses_to_start(tiny().env(name, value), &causes);
    }
    refuses_to_start(model(TINY).args(["--device", "cuda:3"]), &["cuda:3", "no such GPU", "cuda:0 (Software GPU)"]);
    let large = machine.launch(model("synthetic:llama-3.1-8b")).env("SOFT_GPU_MEMORY_MIB", "8000");
    refuses_to_start(large, &["on cuda:0", "15.0 GiB of GPU memory", "smaller model"]);
    let capped = machine.launch(launch()).config(format!("[[models]]\nsource = '{TINY}'\ngpu_memory_limit = '1MiB'"));
    refuses_to_start(capped.unwrap(), &["OUT_OF_MEMORY", "gpu_memory_limit"]);
}

#[test]
#[ignore = "needs scripts/soft-gpu"]
fn the_doctor_gives_a_verdict_and_a_remedy() {
    for (name, value, is_fine, verdict, words) in [
        ("SOFT_GPU_COUNT", "2", true, "ok", ["cuda:1 MPS", "two private servers"]),
        ("PATH", "/nonexistent", true, "limited", ["cuda:0 MPS", "install NVIDIA's MPS"]),
        ("SOFT_GPU_COMPUTE_MODE", "3", true, "limited", ["cuda:0 MPS", "DEFAULT"]),
        (
            "SOFT_GPU_ISOLATION",
            "0",
            true,
            "limited",
            ["cuda:0 protection", "recovery: the driver has no fault isolation"],
        ),
        ("SOFT_GPU_ISOLATION", "1", true, "ok", ["cuda:0 protection", "isolation (experimental)"]),
        ("SOFT_GPU_CUDA_VERSION", "12010", false, "BROKEN", ["driver", "535"]),
        ("SOFT_GPU_WRONG_KERNEL", "attend", false, "BROKEN", ["cuda:0 kernels", "failed its self-test"]),
        ("SOFT_GPU_VMM", "0", false, "BROKEN", ["cuda:0", "cannot export"]),
        ("SOFT_GPU_MEMORY_MIB", "100", false, "BROKEN", ["cuda:0 memory", "end other programs"]),
    ] {
        let machine = Machine::new();
        let output =
            Command::new(BINARY).arg("doctor").env("SOFT_GPU_DIR", machine.0.path()).env(name, value).output().unwrap();
        let text = String::from_utf8(output.stdout).unwrap();
        let has_line =
            text.lines().any(|line| line.starts_with(verdict) && words.iter().all(|word| line.contains(word)));
        assert!(has_line && output.status.success() == is_fine, "{text}");
    }
}
