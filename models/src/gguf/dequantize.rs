//! GGML's tensor types to `f32`.
//!
//! Candle can do this too, but only quickly if all of candle is optimized, which takes a tenth of the whole build.
//! The test holds these functions to candle's results, bit for bit.

use half::{bf16, f16};
use standfast_device::QuantBlock;

use super::tensor_type::TensorType;

/// `bytes` are whole blocks, and `out` has room for their values. A weight is `scale * level - minimum`.
pub fn dequantize(kind: TensorType, bytes: &[u8], out: &mut [f32]) {
    match kind {
        TensorType::F32 => blocks(bytes, out, |bytes, [out]| *out = f32::from_le_bytes(*bytes)),
        TensorType::F16 => blocks(bytes, out, |bytes, [out]| *out = f16::from_le_bytes(*bytes).to_f32()),
        TensorType::Bf16 => blocks(bytes, out, |bytes, [out]| *out = bf16::from_le_bytes(*bytes).to_f32()),
        TensorType::Q4_0 => blocks(bytes, out, |block: &[u8; 18], out| {
            small_block(out, float(block, 0), 0.0, -8, &[0; 4], &block[2..]);
        }),
        TensorType::Q4_1 => blocks(bytes, out, |block: &[u8; 20], out| {
            small_block(out, float(block, 0), -float(block, 2), 0, &[0; 4], &block[4..]);
        }),
        TensorType::Q5_0 => blocks(bytes, out, |block: &[u8; 22], out| {
            small_block(out, float(block, 0), 0.0, -16, &block[2..6], &block[6..]);
        }),
        TensorType::Q5_1 => blocks(bytes, out, |block: &[u8; 24], out| {
            small_block(out, float(block, 0), -float(block, 2), 0, &block[4..8], &block[8..]);
        }),
        TensorType::Q8_0 => blocks(bytes, out, |block: &[u8; 34], out: &mut [f32; 32]| {
            fill(out, float(block, 0), 0.0, |index| block[2 + index] as i8);
        }),
        TensorType::Q2K => blocks(bytes, out, q2_k),
        TensorType::Q3K => blocks(bytes, out, q3_k),
        TensorType::Q4K => blocks(bytes, out, |block: &[u8; 144], out| q4_or_q5_k(out, block, &[0; 32], &block[16..])),
        TensorType::Q5K => {
            blocks(bytes, out, |block: &[u8; 176], out| q4_or_q5_k(out, block, &block[16..48], &block[48..]))
        }
        TensorType::Q6K => blocks(bytes, out, q6_k),
        TensorType::Mxfp4 => blocks(bytes, out, |block: &[u8; 17], out| *out = quant_block(kind, block).weights()),
    }
}

/// A block of Q8_0, Q4_0 or MXFP4, with nothing rounded.
pub fn quant_block(kind: TensorType, block: &[u8]) -> QuantBlock {
    // The low halves of the bytes come first.
    let halves = |bytes: &[u8]| std::array::from_fn(|index| field::<4>(bytes[index % 16], index / 16));
    let scale = f16::from_le_bytes([block[0], block[1]]);
    match kind {
        TensorType::Q8_0 => QuantBlock { scale, levels: bytemuck::pod_read_unaligned(&block[2..]) },
        TensorType::Q4_0 => QuantBlock { scale, levels: halves(&block[2..]).map(|level| level - 8) },
        TensorType::Mxfp4 => QuantBlock::from_mxfp4(block[0], halves(&block[1..]).map(i8::cast_unsigned)),
        _ => unreachable!("{kind:?} has other blocks"),
    }
}

fn blocks<const BYTES: usize, const VALUES: usize>(
    bytes: &[u8],
    out: &mut [f32],
    decode: impl Fn(&[u8; BYTES], &mut [f32; VALUES]),
) {
    assert_eq!(bytes.len() * VALUES, out.len() * BYTES);
    bytes.as_chunks().0.iter().zip(out.as_chunks_mut().0).for_each(|(block, out)| decode(block, out));
}

fn float(block: &[u8], offset: usize) -> f32 {
    f16::from_le_bytes([block[offset], block[offset + 1]]).to_f32()
}

/// The `index`th field of `WIDTH` bits in a byte, from its low end.
fn field<const WIDTH: usize>(byte: u8, index: usize) -> i8 {
    (byte >> (WIDTH * index) & ((1 << WIDTH) - 1)) as i8
}

/// For weights that share a scale and a minimum.
fn fill<const VALUES: usize>(out: &mut [f32; VALUES], scale: f32, minimum: f32, level: impl Fn(usize) -> i8) {
    for (index, out) in out.iter_mut().enumerate() {
        *out = scale * f32::from(level(index)) - minimum;
    }
}

/// `low` has four bits of the first 16 levels in its bytes' low halves. `high` has a fifth bit of each level.
fn small_block(out: &mut [f32; 32], scale: f32, minimum: f32, bias: i8, high: &[u8], low: &[u8]) {
    fill(out, scale, minimum, |index| {
        field::<4>(low[index % 16], index / 16) + 16 * field::<1>(high[index / 8], index % 8) + bias
    });
}

/// Two bits of a level in one of 16 groups of 16. Each 32 bytes serve 128 levels, with one field after the other.
fn two_bits(bytes: &[u8], group: usize, index: usize) -> i8 {
    field::<2>(bytes[group / 8 * 32 + group % 2 * 16 + index], group / 2 % 4)
}

/// A byte with each group's scale and minimum, the levels, and the factors for scales and minimums.
fn q2_k(block: &[u8; 84], out: &mut [f32; 256]) {
    let factors = [float(block, 80), float(block, 82)];
    for (group, out) in out.as_chunks_mut::<16>().0.iter_mut().enumerate() {
        let [scale, minimum] = [0, 1].map(|half| factors[half] * f32::from(field::<4>(block[group], half)));
        fill(out, scale, minimum, |index| two_bits(&block[16..80], group, index));
    }
}

/// The levels' third bits, their low bits, the scales' low four bits, their high two, and the factor for scales.
fn q3_k(block: &[u8; 110], out: &mut [f32; 256]) {
    let factor = float(block, 108);
    for (group, out) in out.as_chunks_mut::<16>().0.iter_mut().enumerate() {
        let scale = field::<4>(block[96 + group % 8], group / 8) + 16 * field::<2>(block[104 + group % 4], group / 4);
        fill(out, factor * f32::from(scale - 32), 0.0, |index| {
            two_bits(&block[32..96], group, index) + 4 * field::<1>(block[group % 2 * 16 + index], group / 2) - 4
        });
    }
}

/// `head` has the factors for scales and minimums, and then six bits of each for eight groups of 32.
fn q4_or_q5_k(out: &mut [f32; 256], head: &[u8], high: &[u8], low: &[u8]) {
    let (factors, packed) = ([float(head, 0), float(head, 2)], &head[4..16]);
    for (group, out) in out.as_chunks_mut::<32>().0.iter_mut().enumerate() {
        let [scale, minimum] = [0, 1].map(|half| {
            let byte = packed[4 * half + group % 4];
            let bits = match group {
                0..4 => field::<6>(byte, 0),
                _ => field::<4>(packed[4 + group], half) + 16 * field::<2>(byte, 3),
            };
            factors[half] * f32::from(bits)
        });
        let (low, high) = (&low[group / 2 * 32..][..32], &high[..32]);
        fill(out, scale, minimum, |index| field::<4>(low[index], group % 2) + 16 * field::<1>(high[index], group));
    }
}

/// The levels' low four bits, their high two, a signed scale for each group, and the factor for scales.
fn q6_k(block: &[u8; 210], out: &mut [f32; 256]) {
    let factor = float(block, 208);
    for (group, out) in out.as_chunks_mut::<16>().0.iter_mut().enumerate() {
        fill(out, factor * f32::from(block[192 + group] as i8), 0.0, |index| {
            let low = field::<4>(block[group / 8 * 64 + group % 4 * 16 + index], group / 4 % 2);
            low + 16 * two_bits(&block[128..192], group, index) - 32
        });
    }
}

#[cfg(test)]
mod tests {
    use candle_core::quantized::GgmlDType::*;

    use super::*;

    #[test]
    fn random_blocks_of_every_type_give_the_bits_that_candle_gives() {
        const VALUES: usize = 64 * 256;
        let bits =
            |values: &[f32]| Vec::from_iter(values.iter().map(|value| (!value.is_nan()).then(|| value.to_bits())));
        let kinds = [F32, F16, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2K, Q3K, Q4K, Q5K, Q6K, BF16];
        for (kind, number) in kinds.into_iter().zip([0, 1, 2, 3, 6, 7, 8, 10, 11, 12, 13, 14, 30]) {
            let ours = TensorType::of_number(number).unwrap();
            assert_eq!(ours.block(), (kind.block_size(), kind.type_size()));
            // In words, because candle wants its blocks aligned.
            let mut words = vec![0u32; VALUES / kind.block_size() * kind.type_size() / 4];
            let bytes: &mut [u8] = bytemuck::cast_slice_mut(&mut words);
            fastrand::Rng::with_seed(1).fill(bytes);
            let expected = kind.from_data((&*bytes).into()).dequantize(VALUES).unwrap();
            let mut values = vec![0.0; VALUES];
            dequantize(ours, bytes, &mut values);
            assert!(bits(&values) == bits(expected.as_slice().unwrap()), "{kind:?}");
        }
    }
}
