//! The formats in which weights are stored, each described once.
//!
//! To add a format, add a variant to [`Format`] and its row to [`Format::encoding`]. The devices pack and multiply
//! weights by their [`Encoding`], so a format that only combines known properties needs no new kernel.

mod block;
mod encoding;
mod random;
mod round;
mod row;

pub use block::{BLOCK, QuantBlock};
pub use encoding::{E2M1_LEVELS, Encoding, IQ4_LEVELS, Levels, Offset, ScaleType, SubScales, e4m3, e4m3_code};
pub(crate) use encoding::{E4M3_OVER_F16, e4m3_as_f16};
use half::{bf16, f16};
pub use row::QuantRow;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Format {
    Bf16,
    F16,
    Q8_0,
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    Q4K,
    Q5K,
    Q6K,
    Iq4Nl,
    Iq4Xs,
    Mxfp4,
    Nvfp4,
    /// E4M3. A scale for a whole row or tensor is repeated for each block.
    Fp8,
    /// AWQ, GPTQ and compressed-tensors. `block` is 32, 64 or 128, and the scale of a longer group is repeated.
    Int4 {
        block: usize,
    },
    /// The same with eight bits.
    Int8 {
        block: usize,
    },
}

impl Format {
    pub const QUANTIZED: [Self; 19] = [
        Self::Q8_0,
        Self::Q4_0,
        Self::Q4_1,
        Self::Q5_0,
        Self::Q5_1,
        Self::Q4K,
        Self::Q5K,
        Self::Q6K,
        Self::Iq4Nl,
        Self::Iq4Xs,
        Self::Mxfp4,
        Self::Nvfp4,
        Self::Fp8,
        Self::Int4 { block: 32 },
        Self::Int4 { block: 64 },
        Self::Int4 { block: 128 },
        Self::Int8 { block: 32 },
        Self::Int8 { block: 64 },
        Self::Int8 { block: 128 },
    ];

    /// `None` for the 16-bit formats.
    pub const fn encoding(self) -> Option<Encoding> {
        const fn small(bits: usize, levels: Levels, offset: Offset) -> Encoding {
            Encoding { bits, levels, block: BLOCK, scale: ScaleType::F16, sub_scales: None, offset, has_factor: false }
        }
        const fn large(small: Encoding, block: usize, lowest: i8, highest: i8) -> Encoding {
            Encoding { block: 256, sub_scales: Some(SubScales { block, lowest, highest }), ..small }
        }
        const fn centred(bits: usize) -> Encoding {
            small(bits, Levels::Linear { zero: 1 << (bits - 1) }, Offset::None)
        }
        const fn unsigned(bits: usize, offset: Offset) -> Encoding {
            small(bits, Levels::Linear { zero: 0 }, offset)
        }
        const fn table(levels: &'static [i8; 16]) -> Encoding {
            small(4, Levels::Table(levels), Offset::None)
        }
        Some(match self {
            Self::Bf16 | Self::F16 => return None,
            Self::Q8_0 => centred(8),
            Self::Q4_0 => centred(4),
            Self::Q4_1 => unsigned(4, Offset::Minimum),
            Self::Q5_0 => centred(5),
            Self::Q5_1 => unsigned(5, Offset::Minimum),
            Self::Q4K => large(unsigned(4, Offset::Minimum), 32, 0, 63),
            Self::Q5K => large(unsigned(5, Offset::Minimum), 32, 0, 63),
            Self::Q6K => large(centred(6), 16, i8::MIN, i8::MAX),
            Self::Iq4Nl => table(&IQ4_LEVELS),
            Self::Iq4Xs => large(table(&IQ4_LEVELS), 32, -32, 31),
            Self::Mxfp4 => table(&E2M1_LEVELS),
            Self::Nvfp4 => Encoding { block: 16, scale: ScaleType::E4m3, has_factor: true, ..table(&E2M1_LEVELS) },
            Self::Fp8 => Encoding { block: 128, scale: ScaleType::F32, ..small(8, Levels::E4m3, Offset::None) },
            Self::Int4 { block } => Encoding { block, has_factor: true, ..unsigned(4, Offset::ZeroPoint) },
            Self::Int8 { block } => Encoding { block, has_factor: true, ..unsigned(8, Offset::ZeroPoint) },
        })
    }

    /// The bits of one weight's code, if weights come in [`QuantRow`]s.
    pub fn quantized_bits(self) -> Option<usize> {
        self.encoding().map(|encoding| encoding.bits)
    }

    /// Converts one weight of a 16-bit format.
    pub fn widen(self, bits: u16) -> f32 {
        match self {
            Self::Bf16 => bf16::from_bits(bits).to_f32(),
            Self::F16 => f16::from_bits(bits).to_f32(),
            _ => unreachable!("a weight in {self:?} needs its block's scale"),
        }
    }
}
