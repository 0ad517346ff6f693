//! The sizes that the kernels take.

use super::page_layout::KEY_DIMS;
use crate::{Op, Program};

const HEAD_DIM_MAX: usize = 512;
/// Each has a lane of a warp.
const CHOSEN_EXPERTS_MAX: usize = 32;

/// Says what the kernels cannot run of this program, if anything.
pub fn unsupported(program: &Program) -> Option<String> {
    let heads = program.kv_layers.iter().map(|layer| ("head_dim", layer.head_dim, HEAD_DIM_MAX));
    let others = program.ops.iter().filter_map(|op| match op {
        Op::Experts { experts, .. } => Some(("num_experts_per_tok", experts.chosen, CHOSEN_EXPERTS_MAX)),
        Op::DeltaNet { net, .. } => Some(("linear_key_head_dim", net.key_dim, KEY_DIMS[KEY_DIMS.len() - 1])),
        _ => None,
    });
    let too_large = heads.chain(others).find(|&(_, size, most)| size > most);
    let odd = program.kv_layers.iter().find(|layer| layer.head_dim % 2 == 1);
    too_large
        .map(|(name, size, most)| format!("{name} is {size}, but the GPU kernels take at most {most}"))
        .or_else(|| odd.map(|layer| format!("head_dim is {}, but the GPU kernels take only even ones", layer.head_dim)))
        .or_else(|| program.kv_layers.is_empty().then(|| "the GPU kernels need a layer of attention".into()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tests::families::hybrid;
    use crate::{Format, Target};

    #[test]
    fn a_size_that_no_kernel_takes_is_named() {
        let mut program = hybrid(Target::Cpu, Format::Bf16).program;
        assert_eq!(unsupported(&program), None);
        let mut check = |name: &str, change: fn(&mut Program)| {
            change(&mut program);
            assert!(unsupported(&program).unwrap().starts_with(name));
        };
        check("head_dim is 47", |program| program.kv_layers[0].head_dim = 47);
        check("num_experts_per_tok is 33", |program| {
            program.ops.iter_mut().for_each(|op| {
                if let Op::Experts { experts, .. } = op {
                    experts.chosen = 33
                }
            });
        });
        check("head_dim is 514", |program| program.kv_layers[0].head_dim = 514);
    }
}
