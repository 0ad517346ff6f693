//! The blocks of GGML's tensor types, taken apart into their codes and scales.
//!
//! Candle can widen most of them too, but only quickly if all of candle is optimized, which takes a tenth of the whole
//! build. The test holds these functions to candle's results, bit for bit.

use std::array::from_fn;

use half::{bf16, f16};
use standfast_device::{BLOCK, Format, QuantBlock, QuantRow};

use super::tensor_type::TensorType;

/// `bytes` are whole blocks, and `out` has room for their values.
pub fn dequantize(kind: TensorType, bytes: &[u8], out: &mut [f32]) {
    match kind {
        TensorType::F32 => widen(bytes, out, |bytes, [out]| *out = f32::from_le_bytes(*bytes)),
        TensorType::F16 => widen(bytes, out, |bytes, [out]| *out = f16::from_le_bytes(*bytes).to_f32()),
        TensorType::Bf16 => widen(bytes, out, |bytes, [out]| *out = bf16::from_le_bytes(*bytes).to_f32()),
        TensorType::Q2K => widen(bytes, out, q2_k),
        _ => {
            let mut row = QuantRow::new(kind.exact_format().expect("it has codes"), out.len());
            unpack(kind, bytes, &mut row);
            row.dequantize(out);
        }
    }
}

/// `out` has the type's [`TensorType::exact_format`], and room for these blocks.
pub fn unpack(kind: TensorType, bytes: &[u8], out: &mut QuantRow) {
    for (index, block) in bytes.chunks_exact(kind.block().1).enumerate() {
        match kind {
            TensorType::Q8_0 => small_block(out, index, block, from_fn(|at| block[2 + at] ^ 0x80)),
            TensorType::Q4_0 | TensorType::Iq4Nl => small_block(out, index, block, halves(&block[2..])),
            TensorType::Q4_1 => small_block(out, index, block, halves(&block[4..])),
            TensorType::Q5_0 => small_block(out, index, block, five_bits(&block[2..])),
            TensorType::Q5_1 => small_block(out, index, block, five_bits(&block[4..])),
            TensorType::Mxfp4 => out.set_block(index, &QuantBlock::from_mxfp4(block[0], halves(&block[1..]))),
            TensorType::Q3K => q3_k(out, index, block),
            TensorType::Q4K => q4_or_q5_k(out, index, block, &[0; 32], &block[16..]),
            TensorType::Q5K => q4_or_q5_k(out, index, block, &block[16..48], &block[48..]),
            TensorType::Q6K => q6_k(out, index, block),
            TensorType::Iq4Xs => iq4_xs(out, index, block),
            TensorType::F32 | TensorType::F16 | TensorType::Bf16 | TensorType::Q2K => {
                unreachable!("no format has the codes of {kind:?}")
            }
        }
    }
}

/// Whether [`copy_blocks`] can go from the one to the other.
pub fn can_copy_blocks(from: Format, to: Format) -> bool {
    let is_centred = [Format::Q4_0, Format::Q5_0, Format::Iq4Nl, Format::Iq4Xs, Format::Mxfp4].contains(&from);
    with_small_blocks(from) == Some(to) || is_centred && to == Format::Q8_0
}

/// The format with the same codes, and a scale of its own for each 32.
pub fn with_small_blocks(format: Format) -> Option<Format> {
    match format {
        Format::Q4K => Some(Format::Q4_1),
        Format::Q5K => Some(Format::Q5_1),
        Format::Iq4Xs => Some(Format::Iq4Nl),
        _ => format.encoding().filter(|encoding| encoding.block == BLOCK && !encoding.has_factor).map(|_| format),
    }
}

/// Gives each 32 weights of `out` the levels of those that `source` names. A scale that is a product is rounded to F16.
pub fn copy_blocks(stored: &QuantRow, out: &mut QuantRow, source: impl Fn(usize) -> usize) {
    let (encoding, is_widened) = (stored.encoding(), out.format == Format::Q8_0 && stored.format != Format::Q8_0);
    for index in 0..out.scales.len() {
        let part = source(index);
        let block = part * BLOCK / encoding.block;
        let sub_scale = stored.sub_scales.get(part).map_or(1.0, |&scale| f32::from(scale));
        out.scales[index] = f16::from_f32(stored.scales[block] * sub_scale).into();
        if let Some(out) = out.minimums.get_mut(index) {
            let sub_minimum = stored.sub_minimums.get(part).map_or(1.0, |&minimum| f32::from(minimum));
            *out = f16::from_f32(stored.minimums[block].to_f32() * sub_minimum);
        }
        let codes: [u8; BLOCK] = stored.codes.as_chunks().0[part];
        out.codes.as_chunks_mut().0[index] =
            if is_widened { codes.map(|code| (encoding.levels.of(code) + 128.0) as u8) } else { codes };
    }
}

fn widen<const BYTES: usize, const VALUES: usize>(
    bytes: &[u8],
    out: &mut [f32],
    decode: impl Fn(&[u8; BYTES], &mut [f32; VALUES]),
) {
    assert_eq!(bytes.len() * VALUES, out.len() * BYTES);
    bytes.as_chunks().0.iter().zip(out.as_chunks_mut().0).for_each(|(block, out)| decode(block, out));
}

fn float(block: &[u8], offset: usize) -> f16 {
    f16::from_le_bytes([block[offset], block[offset + 1]])
}

/// The `index`th field of `WIDTH` bits in a byte, from its low end.
fn field<const WIDTH: usize>(byte: u8, index: usize) -> u8 {
    byte >> (WIDTH * index) & ((1 << WIDTH) - 1)
}

/// The same field of each of the first bytes, 16 at a time.
fn fields<const WIDTH: usize>(bytes: &[u8], index: usize) -> u128 {
    let bytes = u128::from_le_bytes(*bytes.first_chunk().expect("the block is whole"));
    bytes >> (WIDTH * index) & u128::from_le_bytes([(1 << WIDTH) - 1; 16])
}

/// Of one block of 256, in groups of 16.
fn set_codes(out: &mut QuantRow, index: usize, group: impl Fn(usize) -> u128) {
    let groups = &mut out.codes.as_chunks_mut::<16>().0[16 * index..][..16];
    groups.iter_mut().enumerate().for_each(|(index, codes)| *codes = group(index).to_le_bytes());
}

/// The low halves of the bytes come first.
fn halves(bytes: &[u8]) -> [u8; BLOCK] {
    bytemuck::cast([fields::<4>(bytes, 0).to_le_bytes(), fields::<4>(bytes, 1).to_le_bytes()])
}

/// The codes' fifth bits, and then the rest.
fn five_bits(bytes: &[u8]) -> [u8; BLOCK] {
    let low = halves(&bytes[4..]);
    from_fn(|at| low[at] | field::<1>(bytes[at / 8], at % 8) << 4)
}

/// It begins with its scale, and in some types with what is added to each weight.
fn small_block(out: &mut QuantRow, index: usize, block: &[u8], codes: [u8; BLOCK]) {
    out.scales[index] = float(block, 0).into();
    if let Some(minimum) = out.minimums.get_mut(index) {
        *minimum = -float(block, 2);
    }
    out.codes.as_chunks_mut().0[index] = codes;
}

/// Two bits of the codes in one of 16 groups. Each 32 bytes serve 128 codes, with one field after the other.
fn two_bits(bytes: &[u8], group: usize) -> u128 {
    fields::<2>(&bytes[group / 8 * 32 + group % 2 * 16..], group / 2 % 4)
}

/// A byte with each group's sub-scale and sub-minimum, the codes, the scale and the minimum.
fn q2_k(block: &[u8; 84], out: &mut [f32; 256]) {
    let factors = [80, 82].map(|offset| float(block, offset).to_f32());
    for (group, out) in out.as_chunks_mut::<16>().0.iter_mut().enumerate() {
        let [scale, minimum] = [0, 1].map(|half| factors[half] * f32::from(field::<4>(block[group], half)));
        *out = two_bits(&block[16..], group).to_le_bytes().map(|code| scale * f32::from(code) - minimum);
    }
}

/// The codes' third bits, their low bits, the sub-scales' low four bits, their high two, and the scale.
fn q3_k(out: &mut QuantRow, index: usize, block: &[u8]) {
    out.scales[index] = float(block, 108).into();
    out.sub_scales.as_chunks_mut::<16>().0[index] = from_fn(|group| {
        (field::<4>(block[96 + group % 8], group / 8) | field::<2>(block[104 + group % 4], group / 4) << 4) as i8 - 32
    });
    // Its zero is 4, and that of Q6_K is 32.
    let shift = u128::from_le_bytes([28; 16]);
    set_codes(out, index, |group| {
        (two_bits(&block[32..], group) | fields::<1>(&block[group % 2 * 16..], group / 2) << 2) + shift
    });
}

/// `head` has the scale, the minimum, and then six bits of a sub-scale and a sub-minimum for eight groups of 32.
fn q4_or_q5_k(out: &mut QuantRow, index: usize, head: &[u8], high: &[u8], low: &[u8]) {
    (out.scales[index], out.minimums[index]) = (float(head, 0).into(), float(head, 2));
    let six_bits = |half: usize, group: usize| match (head[4 + 4 * half + group % 4], group) {
        (byte, 0..4) => field::<6>(byte, 0),
        (byte, _) => field::<4>(head[8 + group], half) | field::<2>(byte, 3) << 4,
    };
    out.sub_scales.as_chunks_mut::<8>().0[index] = from_fn(|group| six_bits(0, group) as i8);
    out.sub_minimums.as_chunks_mut::<8>().0[index] = from_fn(|group| six_bits(1, group));
    set_codes(out, index, |group| {
        let half = group % 2 * 16;
        fields::<4>(&low[group / 4 * 32 + half..], group / 2 % 2) | fields::<1>(&high[half..], group / 2) << 4
    });
}

/// The codes' low four bits, their high two, a signed sub-scale for each group, and the scale.
fn q6_k(out: &mut QuantRow, index: usize, block: &[u8]) {
    out.scales[index] = float(block, 208).into();
    out.sub_scales[16 * index..][..16].copy_from_slice(bytemuck::cast_slice(&block[192..208]));
    set_codes(out, index, |group| {
        fields::<4>(&block[group / 8 * 64 + group % 4 * 16..], group / 4 % 2) | two_bits(&block[128..], group) << 4
    });
}

/// The scale, the high two bits of eight sub-scales, their low four, and the codes of each 32.
fn iq4_xs(out: &mut QuantRow, index: usize, block: &[u8]) {
    out.scales[index] = float(block, 0).into();
    out.sub_scales.as_chunks_mut::<8>().0[index] = from_fn(|group| {
        (field::<4>(block[4 + group / 2], group % 2) | field::<2>(block[2 + group / 4], group % 4) << 4) as i8 - 32
    });
    set_codes(out, index, |group| fields::<4>(&block[8 + group / 2 * 16..], group % 2));
}

#[cfg(test)]
mod tests {
    use candle_core::quantized::GgmlDType::*;
    use candle_core::quantized::QTensor;
    use candle_core::{Device, Tensor};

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

    #[test]
    fn copied_blocks_keep_their_weights_but_for_the_rounding_of_a_scale() {
        let mut rng = fastrand::Rng::with_seed(1);
        let pairs = Format::QUANTIZED.into_iter().flat_map(|from| Format::QUANTIZED.map(|to| (from, to)));
        for (from, to) in pairs.filter(|&(from, to)| can_copy_blocks(from, to)) {
            let (mut stored, mut copy) = (QuantRow::new(from, 512), QuantRow::new(to, 512));
            stored.fill_random(1.0, || rng.u32(..));
            copy_blocks(&stored, &mut copy, |block| (block + 5) % 16);
            let (mut expected, tolerance) = (stored.weights(), if stored.sub_scales.is_empty() { 0.0 } else { 0.01 });
            expected.rotate_left(5 * BLOCK);
            let is_near = expected.iter().zip(copy.weights()).all(|(left, right)| (left - right).abs() <= tolerance);
            assert!(is_near, "{from:?} to {to:?}");
        }
    }

    #[test]
    fn our_rounding_loses_no_more_than_ggmls_as_candle_has_it() {
        let mut rng = fastrand::Rng::with_seed(1);
        // A bell with long tails.
        let mut draw = || ((0..4).map(|_| rng.f32() - 0.5).sum::<f32>()) * 0.05 / (0.3 + rng.f32());
        let weights: Vec<_> = (0..64 * 256).map(|_| draw()).collect();
        let error = |read: Vec<f32>| weights.iter().zip(read).map(|(weight, read)| (weight - read).powi(2)).sum::<f32>();
        let tensor = Tensor::new(&weights[..], &Device::Cpu).unwrap();
        let formats = [Format::Q4K, Format::Q5K, Format::Q6K, Format::Q5_0, Format::Q5_1];
        for (format, kind) in formats.into_iter().zip([Q4K, Q5K, Q6K, Q5_0, Q5_1]) {
            let mut row = QuantRow::new(format, weights.len());
            row.round(&weights);
            let theirs = QTensor::quantize(&tensor, kind).unwrap().dequantize(&Device::Cpu).unwrap();
            let ratio = error(row.weights()) / error(theirs.to_vec1().unwrap());
            assert!(ratio < 1.0, "{format:?}: {ratio}");
        }
    }
}
