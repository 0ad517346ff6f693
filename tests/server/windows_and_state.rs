//! Sliding windows and recurrent state, when memory is short or damaged.

use serde_json::{Value, json};
use standfast_control::Role;
use standfast_loadtest::wait_for;

use crate::gpu_support::*;
use crate::operator::replace;
use crate::support::*;

pub const SOURCES: [&str; 2] = ["synthetic:tiny-gemma-4", "synthetic:tiny-qwen3.5"];

#[test]
fn choices_that_each_fill_the_context_take_turns_in_the_pool_and_change_no_byte() {
    for source in SOURCES {
        let [tight, roomy] = ["160KiB", "16MiB"].map(|size| model(source).args(["--kv-memory", size]).start().unwrap());
        let context = tight.status().unwrap().models[0].max_model_len;
        let pages = tight.metric("standfast_kv_pages").unwrap() as usize;
        assert!(context > pages * 32 / 2 && context < pages * 32, "{context} tokens in {pages} pages of {source}");

        let prompt: Vec<_> = (0..context / 3).map(|at| at % 251).collect();
        let max_tokens = context - prompt.len();
        let body = json!({"prompt": prompt, "max_tokens": max_tokens, "n": 3, "ignore_eos": true, "seed": 1});
        let expected: Value = post(&roomy.client, &body)["choices"].take();
        let has_preempted = || {
            assert!(post(&tight.client, &body)["choices"] == expected, "{source}");
            (tight.metric("standfast_preemptions_total").unwrap() > 0.0).then_some(())
        };
        wait_for("a preemption", has_preempted).unwrap();
        replace(&tight, Role::Executor);
        assert!(post(&tight.client, &body)["choices"] == expected, "{source} after a kill");
        wait_for_metric(&tight, "standfast_kv_pages_used", 0.0);
    }
}

#[test]
#[ignore = "needs scripts/soft-gpu"]
fn a_kill_on_a_gpu_repeats_one_step_unless_the_pages_are_damaged() {
    for source in SOURCES {
        let machine = Machine::new();
        let server = machine.several_gpus_with(source, 1, &[("a", "")], "prefix_cache = 0").start().unwrap();
        let expected = undisturbed(&server);
        for is_damaged in [false, true] {
            server.with_standby(Role::Executor).unwrap();
            let processes = server.status().unwrap().processes;
            let executor = processes.iter().find(|process| process.role == Role::Executor).unwrap();
            let (before, story) = (server.metric(ROWS).unwrap(), FrozenStory::start(&server, "a", executor.pid));
            let rows = before + story.rows;
            if is_damaged {
                scramble_memory(executor);
            }
            kill(executor.pid);
            assert!(story.finish() == expected, "{source}");
            let repeated = server.metric(ROWS).unwrap() - rows;
            assert_eq!(repeated > 1.0, is_damaged, "{repeated} rows of {source} were computed again");
            recoveries(&server, 1 + usize::from(is_damaged));
        }
    }
}
