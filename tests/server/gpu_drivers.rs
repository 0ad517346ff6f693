//! Drivers as users have them: old, mounted by GKE, cut up by MIG, absent, or giving wrong results.

use std::fs;
use std::process::Command;

use serde_json::json;
use standfast_control::DeviceName::{Cpu, Cuda};
use standfast_loadtest::{Launch, wait_for};

use crate::gpu_support::{Machine, model_status};
use crate::operator::operator;
use crate::support::*;

/// The server, in a mount namespace that `script` has arranged.
fn after_mounts(machine: &Machine, script: &str) -> Launch {
    fs::write(machine.0.path().join("mounts"), format!("set -e\n{script}\nexec {BINARY} serve \"$@\"")).unwrap();
    fs::write(machine.0.path().join("serve"), "exec unshare -Urm sh mounts \"$@\"").unwrap();
    Launch::new("sh").unwrap().in_folder(machine.0.path()).args(["--model", TINY, "--max-model-len", "64"])
}

#[test]
#[ignore = "needs scripts/soft-gpu"]
fn driver_535_serves_on_each_generation_of_gpu() {
    for capability in ["80", "89", "90"] {
        let machine = Machine::new();
        let launch = machine.launch(model(TINY)).args(["--max-model-len", "64"]);
        let server =
            launch.env("SOFT_GPU_CUDA_VERSION", "12020").env("SOFT_GPU_CAPABILITY", capability).start().unwrap();
        assert_eq!(model_status(&server, TINY).device, Cuda(0));
        assert_eq!(post(&server.client, &short())["usage"]["completion_tokens"], 3);
    }
}

#[test]
#[ignore = "needs scripts/soft-gpu"]
fn driver_535_times_copies_without_the_function_that_it_lacks() {
    let has_function = |version| {
        let script = "import ctypes; ctypes.CDLL('libcuda.so.1').cuEventElapsedTime_v2";
        Command::new("python3")
            .args(["-c", script])
            .env("SOFT_GPU_CUDA_VERSION", version)
            .output()
            .unwrap()
            .status
            .success()
    };
    assert_eq!(["12020", "12080"].map(has_function), [false, true]);
    let machine = Machine::new();
    let mut copies = Command::new(BINARY);
    copies.args(["copies", "--sizes", "40MiB"]).env("SOFT_GPU_DIR", machine.0.path());
    let output = copies.env("SOFT_GPU_COUNT", "2").env("SOFT_GPU_CUDA_VERSION", "12020").output().unwrap();
    assert!(output.status.success(), "{output:?}");
}

#[test]
#[ignore = "needs scripts/soft-gpu"]
fn a_mig_instance_serves() {
    let machine = Machine::new();
    let server = machine.launch(model(TINY)).args(["--max-model-len", "64"]).env("SOFT_GPU_MIG", "1").start().unwrap();
    post(&server.client, &short());
    let gpu = || server.status().unwrap().gpus.pop().filter(|gpu| gpu.load.memory_used_bytes.is_some());
    assert!(wait_for("NVML's figures", gpu).unwrap().name.contains(" MIG "));
}

#[test]
#[ignore = "needs scripts/soft-gpu and user namespaces"]
fn with_mounts_as_on_gke_the_driver_and_mps_are_found() {
    let machine = Machine::new();
    // The rest of /usr/local stays, since Python may be there.
    let mounts = r#"driver=$(dirname "$(command -v nvidia-cuda-mps-control)")
        mkdir local; mount --rbind /usr/local local; mount -t tmpfs none /usr/local
        for name in bin lib; do mkdir /usr/local/$name; mount --rbind local/$name /usr/local/$name; done
        for name in bin lib64; do mkdir -p /usr/local/nvidia/$name; mount --bind "$driver" /usr/local/nvidia/$name; done
        unset LD_LIBRARY_PATH; PATH=/usr/bin:/bin"#;
    let launch = machine.launch(after_mounts(&machine, mounts));
    // In this mode, executors need MPS.
    let server = launch.env("SOFT_GPU_COMPUTE_MODE", "3").start().unwrap();
    post(&server.client, &short());
    let gpu = || server.status().unwrap().gpus.pop().filter(|gpu| gpu.load.memory_used_bytes.is_some());
    assert!(wait_for("NVML's figures", gpu).unwrap().mps);
}

#[test]
#[ignore = "needs scripts/soft-gpu and user namespaces"]
fn with_mounts_that_show_a_gpu_without_a_driver_the_cpu_serves_and_says_why() {
    for (class, is_gpu) in [("0x030200", true), ("0x040300", false)] {
        let machine = Machine::new();
        let mounts = format!(
            "mount -t tmpfs none /sys/bus; card=/sys/bus/pci/devices/0000:01:00.0; mkdir -p $card
            echo 0x10de >$card/vendor; echo {class} >$card/class; unset LD_LIBRARY_PATH"
        );
        let server = after_mounts(&machine, &mounts).args(["--device", "auto"]).start().unwrap();
        let status = server.status().unwrap();
        assert_eq!(status.models[0].device, Cpu);
        let says_why = |text: &str| text.contains("has an NVIDIA GPU") && text.contains("install driver 535");
        assert_eq!(status.gpu_error.is_some_and(|error| says_why(&error)), is_gpu);
        assert_eq!(says_why(&server.log().unwrap()), is_gpu);
    }
}

#[test]
#[ignore = "needs scripts/soft-gpu"]
fn a_wrong_kernel_fails_the_self_test() {
    let machine = Machine::new();
    let broken = |launch: Launch, kernel| machine.launch(launch).env("SOFT_GPU_WRONG_KERNEL", kernel);
    let causes = ["on cuda:0", "failed its self-test", "position", "--device cpu"];
    for kernel in ["matmul_MMA_16_128x128", "attend_tall", "attend_short"] {
        refuses_to_start(broken(model(TINY), kernel), &causes);
    }
    // Only the kernels that this model needs count.
    refuses_to_start(broken(model(TINY), "matmul_MMA_4").args(["--quantize", "q4_0"]), &causes);
    broken(model(TINY), "matmul_MMA_4").args(["--max-model-len", "64"]).start().unwrap();
    refuses_to_start(broken(model(&fixture("tiny-bert")), "layer_norm"), &causes);
    for (name, kernel) in [("tiny-qwen3.5", "recur"), ("tiny-moe", "add_experts"), ("tiny-gemma-4", "map_rows")] {
        refuses_to_start(broken(model(&format!("synthetic:{name}")), kernel), &causes);
    }
    let automatic = model(TINY).args(["--device", "auto"]).env("SOFT_GPU_DIR", machine.0.path());
    refuses_to_start(automatic.env("SOFT_GPU_WRONG_KERNEL", "attend"), &causes);
}

#[test]
#[ignore = "needs scripts/soft-gpu"]
fn a_gpu_takes_the_self_test_once_before_a_model_moves_there() {
    let machine = Machine::new();
    let launch = machine.several_gpus(3, &[("a", "")], "");
    let server = launch.env("SOFT_GPU_WRONG_KERNEL", "attend").env("SOFT_GPU_WRONG_ON", "2").start().unwrap();
    let migrate = |to: &str| operator(&server).post("/admin/migrations", &json!({"model": "a", "to": to})).unwrap();
    let refusal = migrate("cuda:2");
    assert!(refusal.status >= 400 && refusal.text.contains("failed its self-test"), "{}", refusal.text);
    assert_eq!(model_status(&server, "a").device, Cuda(0));
    for to in ["cuda:1", "cuda:0"] {
        assert_eq!(migrate(to).status, 200);
    }
    post(&server.client, &with(&short(), json!({"model": "a"})));
    // Neither executors nor a return to the first GPU have repeated it.
    assert_eq!(server.log().unwrap().matches("passed its self-test").count(), 2);
}

#[test]
#[ignore = "needs scripts/soft-gpu"]
fn a_self_test_that_hangs_fails_the_load_or_the_wake_up() {
    let (machine, limit) = (Machine::new(), "self_test_timeout = '200ms'");
    fs::write(machine.0.path().join("hold-modules-0"), "").unwrap();
    let causes = ["failed its self-test", "limits.self_test_timeout"];
    refuses_to_start(machine.several_gpus(1, &[("a", "")], limit), &causes);

    let server = machine.several_gpus(1, &[("a", "park_after = '1h'")], limit).start().unwrap();
    assert_error(&server.client.post(TEXT, &short()).unwrap(), 503, "model_unavailable");
    let error = model_status(&server, "a").error.unwrap();
    assert!(causes.iter().all(|cause| error.contains(cause)), "{error}");
}

#[test]
#[ignore = "needs scripts/soft-gpu"]
fn a_parked_model_that_fails_the_self_test_refuses_requests_until_it_has_another_gpu() {
    let machine = Machine::new();
    let launch = machine.several_gpus(2, &[("a", "park_after = '1h'\ndevice = 'cuda:0'")], "");
    let server = launch.env("SOFT_GPU_WRONG_KERNEL", "attend").env("SOFT_GPU_WRONG_ON", "0").start().unwrap();
    // The first one waits for the wake-up.
    for _ in 0..2 {
        assert_error(&server.client.post(TEXT, &short()).unwrap(), 503, "model_unavailable");
    }
    let status = model_status(&server, "a");
    assert!(!status.ready && status.error.unwrap().contains("failed its self-test"));
    assert_eq!(server.client.get("/ready").unwrap().status, 503);

    let moved = operator(&server).post("/admin/migrations", &json!({"model": "a", "to": "cuda:1"})).unwrap();
    assert_eq!(moved.status, 200, "{}", moved.text);
    post(&server.client, &short());
    assert_eq!(model_status(&server, "a").error, None);
}
