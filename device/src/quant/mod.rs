//! The formats in which weights are stored, each described once with the kernels that multiply it.
//!
//! To add a format, add a variant to [`Format`] and its row to [`Format::descriptor`]. The rest of this crate matches
//! on kernels and not on formats, so a format that an existing kernel can read needs nothing else here. A new kernel
//! is a variant of [`CpuKernel`] or [`CudaKernel`], whose comments name the files that pack and read its weights.

mod block;

pub use block::{BLOCK, QuantBlock};
pub(crate) use block::{E2M1_LEVELS, bias, e2m1_code};
use half::{bf16, f16};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Format {
    Bf16,
    F16,
    Q8_0,
    Q4_0,
    /// Only for weights that come in it. Nothing is rounded to it.
    Mxfp4,
}

#[derive(Clone, Copy)]
pub(crate) struct FormatDescriptor {
    encoding: Encoding,
    pub cpu: CpuKernel,
    /// `None` if a GPU has no kernel for it. The loader then converts the weights.
    pub cuda: Option<CudaKernel>,
}

/// What a format's bits mean, whichever way a device lays them out.
#[derive(Clone, Copy)]
enum Encoding {
    Bf16,
    F16,
    /// Signed integers, with one F16 scale for each [`BLOCK`] of them. See [`QuantBlock`].
    ScaledInteger {
        bits: usize,
    },
    /// The same, but each weight is four bits that choose one of [`E2M1_LEVELS`].
    ScaledE2m1,
}

/// `cpu/matmul.rs` dispatches on it. The float kernels are in `cpu/tile.rs` and packed by `cpu/layout.rs`, and the
/// integer ones are in `cpu/quant_matmul.rs` and packed by `cpu/quant_layout.rs`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum CpuKernel {
    Bf16,
    F16,
    Int8,
    Int4,
    E2m1,
}

/// `cuda/layout.rs` packs the weights, `cuda/kernels/weights.cuh` unpacks them, and `cuda/tiles.rs` lists the
/// instances of the kernel template. Each value is that template's `KIND`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CudaKernel {
    Bf16 = 16,
    Int8 = 8,
    Int4 = 4,
    E2m1 = 32 + 4,
}

impl Format {
    pub(crate) fn descriptor(self) -> FormatDescriptor {
        use Encoding::{Bf16, F16, ScaledE2m1, ScaledInteger};
        let (encoding, cpu, cuda) = match self {
            Self::Bf16 => (Bf16, CpuKernel::Bf16, Some(CudaKernel::Bf16)),
            Self::F16 => (F16, CpuKernel::F16, None),
            Self::Q8_0 => (ScaledInteger { bits: 8 }, CpuKernel::Int8, Some(CudaKernel::Int8)),
            Self::Q4_0 => (ScaledInteger { bits: 4 }, CpuKernel::Int4, Some(CudaKernel::Int4)),
            Self::Mxfp4 => (ScaledE2m1, CpuKernel::E2m1, Some(CudaKernel::E2m1)),
        };
        FormatDescriptor { encoding, cpu, cuda }
    }

    /// The bits of one weight, if weights come in [`QuantBlock`]s. Formats of one size may have different levels.
    pub fn quantized_bits(self) -> Option<usize> {
        match self.descriptor().encoding {
            Encoding::Bf16 | Encoding::F16 => None,
            Encoding::ScaledInteger { bits } => Some(bits),
            Encoding::ScaledE2m1 => Some(4),
        }
    }

    /// The bits that store each of a block's levels.
    #[inline]
    pub(crate) fn codes(self, block: &QuantBlock) -> [u8; BLOCK] {
        let mut codes: [u8; BLOCK] = bytemuck::cast(block.levels);
        match self.descriptor().encoding {
            Encoding::ScaledInteger { bits } => {
                codes.iter_mut().for_each(|code| *code = code.wrapping_add(bias(bits) as u8))
            }
            Encoding::ScaledE2m1 => codes.iter_mut().for_each(|code| *code = e2m1_code(*code as i8)),
            Encoding::Bf16 | Encoding::F16 => unreachable!("{self:?} has no levels"),
        }
        codes
    }

    /// The level that one of [`Self::codes`] stands for.
    #[inline]
    pub(crate) fn level(self, code: u8) -> i8 {
        match self.descriptor().encoding {
            Encoding::ScaledInteger { bits } => (i32::from(code) - bias(bits)) as i8,
            Encoding::ScaledE2m1 => E2M1_LEVELS[usize::from(code)],
            Encoding::Bf16 | Encoding::F16 => unreachable!("{self:?} has no levels"),
        }
    }

    /// Converts one weight of a 16-bit format.
    pub fn widen(self, bits: u16) -> f32 {
        match self.descriptor().encoding {
            Encoding::Bf16 => bf16::from_bits(bits).to_f32(),
            Encoding::F16 => f16::from_bits(bits).to_f32(),
            Encoding::ScaledInteger { .. } | Encoding::ScaledE2m1 => {
                unreachable!("a weight in {self:?} needs its block's scale")
            }
        }
    }
}
