//! How codes of 4, 5, 6 or 8 bits are packed: eight lines of bytes become as many lines as a code has bits.

use super::simd::{LANES, Line, Simd};
use crate::BLOCK;

/// The runs of four steps in a block. Unpacked, a panel has a line for each, with four bytes for each lane.
pub const QUADS: usize = BLOCK / 4;

/// Some of a code's bits: `byte >> shift & mask`, of the byte at the same place in a packed line.
#[derive(Clone, Copy)]
struct Field {
    line: usize,
    shift: u32,
    mask: u8,
}

/// Most codes lie in one piece, which takes fewest instructions. Unused fields have no mask.
#[inline(always)]
const fn fields(bits: usize, quad: usize) -> [Field; 3] {
    const fn field(line: usize, shift: u32, mask: u8) -> Field {
        Field { line, shift, mask }
    }
    const UNUSED: Field = field(0, 0, 0);
    match (bits, quad) {
        _ if quad < bits => [field(quad, 0, u8::MAX >> (8 - bits)), UNUSED, UNUSED],
        (4, _) => [field(quad - 4, 4, 0xf), UNUSED, UNUSED],
        (5, 5 | 6) => [field(quad - 5, 3, 0x1c), field(quad - 2, 5, 0x3), UNUSED],
        (5, _) => [field(2, 3, 0x1c), field(3, 6, 0x2), field(4, 7, 0x1)],
        (6, _) => [field(3 * quad - 18, 2, 0x30), field(3 * quad - 17, 4, 0xc), field(3 * quad - 16, 6, 0x3)],
        _ => panic!("codes have 4, 5, 6 or 8 bits"),
    }
}

/// Adds one lane's codes to lines that are still zero there.
#[inline(always)]
pub fn pack_lane<const BITS: usize>(lines: &mut [Line; BITS], lane: usize, codes: &[u8; BLOCK]) {
    for (quad, &codes) in codes.as_chunks().0.iter().enumerate() {
        for Field { line, shift, mask } in fields(BITS, quad) {
            let words: &mut [u32; LANES] = bytemuck::cast_mut(&mut lines[line]);
            words[lane] |= (u32::from_ne_bytes(codes) & in_each_byte(mask)) << shift;
        }
    }
}

pub fn unpack_lane(lines: &[Line], lane: usize) -> [u8; BLOCK] {
    let read = |Field { line, shift, mask }| {
        bytemuck::cast_ref::<_, [u32; LANES]>(&lines[line])[lane] >> shift & in_each_byte(mask)
    };
    bytemuck::cast::<[u32; QUADS], _>(std::array::from_fn(|quad| fields(lines.len(), quad).map(read).iter().sum()))
}

#[inline(always)]
pub fn unpack<S: Simd, const BITS: usize>(simd: S, packed: &[Line; BITS]) -> [S::Bytes; QUADS] {
    let mut lines = [simd.splat_byte(0); BITS];
    for (line, packed) in lines.iter_mut().zip(packed) {
        *line = simd.load_bytes(packed);
    }
    macro_rules! quads {
        ($($quad:literal)*) => {[$({
            let [first, second, third] = const { fields(BITS, $quad) };
            let mut codes = simd.field(lines[first.line], first.shift, first.mask);
            if const { fields(BITS, $quad)[1].mask != 0 } {
                codes = simd.xor(codes, simd.field(lines[second.line], second.shift, second.mask));
                codes = simd.xor(codes, simd.field(lines[third.line], third.shift, third.mask));
            }
            codes
        }),*]};
    }
    quads!(0 1 2 3 4 5 6 7)
}

pub const fn in_each_byte(byte: u8) -> u32 {
    u32::from_ne_bytes([byte; 4])
}
