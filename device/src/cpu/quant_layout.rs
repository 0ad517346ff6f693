//! How a quantized matrix lies inside a group of outputs (see `layout`).
//!
//! The outputs' factors come first, if the format has them. Then comes a *slab* for each 256 input features, of which
//! the last may be short. A slab begins with a header: its scales, its minimums or zero points, and its sub-scales.
//! Each of these numbers is there for all outputs before the next one is. Then come the codes of each 32 features, the
//! first panel's and the second's (see `quant_codes`). FP8's go by input feature instead, with a byte for each output.

use bytemuck::{cast_slice, cast_slice_mut};
use half::f16;

use super::quant_codes::{self, pack_lane, unpack_lane};
use super::simd::{LANES, Lanes, Line, Simd};
use crate::quant::{E4M3_OVER_F16, e4m3_as_f16};
use crate::{BLOCK, Encoding, Levels, Matrix, Offset, QuantRow, ScaleType, e4m3, e4m3_code};

pub const SLAB: usize = 256;
pub const SLAB_BLOCKS: usize = SLAB / BLOCK;
const OUTPUTS: usize = 2 * LANES;
/// Sub-scales that come with sub-minimums are packed with them, as codes of this many bits.
const PAIRED_BITS: usize = 6;

#[derive(Clone, Copy)]
pub struct QuantLayout {
    pub encoding: Encoding,
    pub slab_count: usize,
    factor_lines: usize,
    whole: SlabShape,
    last: SlabShape,
}

#[derive(Clone, Copy)]
pub struct SlabShape {
    /// Of [`BLOCK`] features.
    pub blocks: usize,
    /// For each output.
    scales: usize,
    /// In bytes.
    offsets_at: usize,
    /// In lines, like the next two.
    sub_scales_at: usize,
    header_lines: usize,
    lines: usize,
}

pub struct Slab<'a> {
    pub shape: &'a SlabShape,
    pub header: &'a [Line],
    pub codes: &'a [Line],
    factors: &'a [Lanes],
}

/// A slab's header, multiplied out: a weight is `scale * level - minimum`.
#[repr(align(64))]
pub struct SlabScales {
    /// For each block, or for each half of one if the format has so many.
    pub scales: [[Lanes; 2]; 2 * SLAB_BLOCKS],
    pub minimums: [[Lanes; 2]; SLAB_BLOCKS],
}

impl SlabShape {
    fn new(encoding: Encoding, blocks: usize) -> Self {
        let scales = (blocks * BLOCK).div_ceil(encoding.block);
        let scale_bytes = match encoding.scale {
            ScaleType::E4m3 => 1,
            ScaleType::F16 => 2,
            ScaleType::F32 => 4,
        };
        let offset_bytes = match encoding.offset {
            Offset::None => 0,
            Offset::ZeroPoint => 1,
            Offset::Minimum => 2,
        };
        let sub_scale_lines = match encoding.sub_scales {
            None => 0,
            Some(_) if encoding.offset == Offset::Minimum => PAIRED_BITS,
            Some(sub_scales) => SLAB / sub_scales.block * OUTPUTS / size_of::<Line>(),
        };
        let sub_scales_at = (scales * OUTPUTS * (scale_bytes + offset_bytes)).div_ceil(size_of::<Line>());
        let (offsets_at, header_lines) = (scales * OUTPUTS * scale_bytes, sub_scales_at + sub_scale_lines);
        Self {
            blocks,
            scales,
            offsets_at,
            sub_scales_at,
            header_lines,
            lines: header_lines + blocks * 2 * encoding.bits,
        }
    }
}

impl QuantLayout {
    /// `None` for a 16-bit matrix.
    pub fn of(matrix: &Matrix) -> Option<Self> {
        let (encoding, blocks) = (matrix.format.encoding()?, matrix.in_features.div_ceil(BLOCK));
        assert!(encoding.sub_scales.is_none() || encoding.block == SLAB);
        Some(Self {
            encoding,
            slab_count: blocks.div_ceil(SLAB_BLOCKS),
            factor_lines: if encoding.has_factor { 2 } else { 0 },
            whole: SlabShape::new(encoding, SLAB_BLOCKS),
            last: SlabShape::new(encoding, (blocks - 1) % SLAB_BLOCKS + 1),
        })
    }

    pub fn group_lines(&self) -> usize {
        self.factor_lines + (self.slab_count - 1) * self.whole.lines + self.last.lines
    }

    #[inline(always)]
    pub fn slab<'a>(&'a self, group: &'a [Line], index: usize) -> Slab<'a> {
        let (shape, (factors, slabs)) = (self.shape(index), group.split_at(self.factor_lines));
        let (header, codes) = slabs[index * self.whole.lines..][..shape.lines].split_at(shape.header_lines);
        Slab { shape, header, codes, factors: cast_slice(factors) }
    }

    #[inline(always)]
    fn shape(&self, index: usize) -> &SlabShape {
        if index + 1 < self.slab_count { &self.whole } else { &self.last }
    }

    /// One output's weights in a group that is still zero there. `output` counts from the group's first.
    pub fn pack_row(&self, group: &mut [Line], output: usize, row: &QuantRow) {
        let (factors, slabs) = group.split_at_mut(self.factor_lines);
        if let Some(factor) = cast_slice_mut::<_, f32>(factors).get_mut(output) {
            *factor = row.factor;
        }
        for (index, slab) in slabs.chunks_mut(self.whole.lines).enumerate() {
            let (header, lines) = slab.split_at_mut(self.shape(index).header_lines);
            self.pack_header(header, index, output, row);
            let codes = &row.codes[index * SLAB..];
            match self.encoding.bits {
                _ if self.encoding.levels == Levels::E4m3 => put(cast_slice_mut(lines), output, codes, |code| code),
                4 => pack_codes::<4>(lines, output, codes),
                5 => pack_codes::<5>(lines, output, codes),
                6 => pack_codes::<6>(lines, output, codes),
                _ => pack_codes::<8>(lines, output, codes),
            }
        }
    }

    fn pack_header(&self, header: &mut [Line], index: usize, output: usize, row: &QuantRow) {
        let (shape, first) = (self.shape(index), index * self.whole.scales);
        let (header, sub_scales) = header.split_at_mut(shape.sub_scales_at);
        let ((scales, offsets), blocks) =
            (cast_slice_mut(header).split_at_mut(shape.offsets_at), first..first + shape.scales);
        match self.encoding.scale {
            ScaleType::E4m3 => put(scales, output, &row.scales[first..], e4m3_code),
            ScaleType::F16 => put(scales, output, &row.scales[first..], |scale| f16::from_f32(scale).to_bits()),
            ScaleType::F32 => put(scales, output, &row.scales[first..], |scale| scale),
        }
        match self.encoding.offset {
            Offset::None => (),
            Offset::Minimum => put(offsets, output, &row.minimums[blocks], f16::to_bits),
            // Signed, as the sub-scales are.
            Offset::ZeroPoint => put(offsets, output, &row.zero_points[blocks], |zero_point| zero_point ^ 0x80),
        }
        if row.sub_minimums.is_empty() {
            let count = row.sub_scales.len() / self.slab_count;
            return put(cast_slice_mut(sub_scales), output, &row.sub_scales[index * count..], |scale| scale);
        }
        let lines: &mut [Line; PAIRED_BITS] = sub_scales.try_into().expect("the shape has room for them");
        let [mut scales, mut minimums] = [[0; BLOCK]; 2];
        for block in 0..SLAB_BLOCKS {
            scales[4 * block + output % 4] = row.sub_scales[index * SLAB_BLOCKS + block].cast_unsigned();
            minimums[4 * block + output % 4] = row.sub_minimums[index * SLAB_BLOCKS + block];
        }
        pack_lane(lines, output / 4, &scales);
        pack_lane(lines, (OUTPUTS + output) / 4, &minimums);
    }

    /// Undoes [`Self::pack_row`].
    pub fn unpack_row(&self, group: &[Line], output: usize, row: &mut QuantRow) {
        for index in 0..self.slab_count {
            let slab = self.slab(group, index);
            row.factor = *slab.factors.as_flattened().get(output).unwrap_or(&1.0);
            self.unpack_header(&slab, index, output, row);
            let codes = &mut row.codes[index * SLAB..];
            if self.encoding.levels == Levels::E4m3 {
                take(cast_slice(slab.codes), output, codes, |code| code);
                continue;
            }
            let panels = slab.codes.chunks(self.encoding.bits).skip(output / LANES).step_by(2);
            for (codes, panel) in codes.as_chunks_mut().0.iter_mut().zip(panels) {
                *codes = unpack_lane(panel, output % LANES);
            }
        }
    }

    fn unpack_header(&self, &Slab { shape, header, .. }: &Slab<'_>, index: usize, output: usize, row: &mut QuantRow) {
        let ((header, sub_scales), first) = (header.split_at(shape.sub_scales_at), index * self.whole.scales);
        let ((scales, offsets), blocks) = (cast_slice(header).split_at(shape.offsets_at), first..first + shape.scales);
        match self.encoding.scale {
            ScaleType::E4m3 => take(scales, output, &mut row.scales[first..], e4m3),
            ScaleType::F16 => take(scales, output, &mut row.scales[first..], |bits| f16::from_bits(bits).into()),
            ScaleType::F32 => take(scales, output, &mut row.scales[first..], |scale| scale),
        }
        match self.encoding.offset {
            Offset::None => (),
            Offset::Minimum => take(offsets, output, &mut row.minimums[blocks], f16::from_bits),
            Offset::ZeroPoint => take(offsets, output, &mut row.zero_points[blocks], |signed: u8| signed ^ 0x80),
        }
        if row.sub_minimums.is_empty() {
            let count = row.sub_scales.len() / self.slab_count;
            return take(cast_slice(sub_scales), output, &mut row.sub_scales[index * count..], |scale| scale);
        }
        let [scales, minimums] = [output, OUTPUTS + output].map(|byte| unpack_lane(sub_scales, byte / 4));
        for block in 0..SLAB_BLOCKS {
            row.sub_scales[index * SLAB_BLOCKS + block] = scales[4 * block + output % 4].cast_signed();
            row.sub_minimums[index * SLAB_BLOCKS + block] = minimums[4 * block + output % 4];
        }
    }
}

impl SlabScales {
    pub const ZERO: Self =
        Self { scales: [[[0.0; LANES]; 2]; 2 * SLAB_BLOCKS], minimums: [[[0.0; LANES]; 2]; SLAB_BLOCKS] };

    /// This is the only part of a matmul that knows how a format stores its scales.
    #[inline(always)]
    pub fn read<S: Simd>(&mut self, simd: S, encoding: &Encoding, slab: &Slab<'_>) {
        self.read_blocks(simd, encoding, slab);
        let sub_scales = &slab.header[slab.shape.sub_scales_at..];
        if sub_scales.is_empty() {
            // Longer blocks are repeated, from the last down.
            let shift = encoding.block.div_ceil(BLOCK).trailing_zeros();
            for block in (1..if shift > 0 { SLAB_BLOCKS } else { 0 }).rev() {
                (self.scales[block], self.minimums[block]) =
                    (self.scales[block >> shift], self.minimums[block >> shift]);
            }
        } else if let (Offset::Minimum, Some(packed)) = (encoding.offset, sub_scales.first_chunk::<PAIRED_BITS>()) {
            let (scale, minimum) = (self.scales[0], self.minimums[0]);
            for (block, &bytes) in quant_codes::unpack(simd, packed).iter().enumerate() {
                let [sub_scales, sub_minimums] = bytemuck::cast(simd.store_bytes(bytes));
                self.scales[block] = times(simd, &scale, &sub_scales);
                self.minimums[block] = times(simd, &minimum, &sub_minimums);
            }
        } else {
            let scale = self.scales[0];
            for (out, sub_scales) in self.scales.iter_mut().zip(cast_slice(sub_scales)) {
                *out = times(simd, &scale, sub_scales);
            }
        }
    }

    /// One scale and one minimum for each of the format's own blocks.
    #[inline(always)]
    fn read_blocks<S: Simd>(&mut self, simd: S, encoding: &Encoding, &Slab { shape, header, factors, .. }: &Slab<'_>) {
        let (stored, offsets) = cast_slice::<_, u8>(&header[..shape.sub_scales_at]).split_at(shape.offsets_at);
        let (scales, minimums) = (self.scales[..shape.scales].as_flattened_mut(), self.minimums.as_flattened_mut());
        match encoding.scale {
            ScaleType::F16 => widen_f16(simd, stored, scales),
            ScaleType::F32 => scales.copy_from_slice(cast_slice(stored)),
            ScaleType::E4m3 => {
                for (scale, codes) in scales.iter_mut().zip(stored.as_chunks::<LANES>().0) {
                    let mut halves = [0; LANES];
                    for (half, &code) in halves.iter_mut().zip(codes) {
                        *half = e4m3_as_f16(code);
                    }
                    *scale = simd.store(simd.mul(simd.widen_f16(&halves), simd.splat(E4M3_OVER_F16)));
                }
            }
        }
        if let Some(factors) = factors.first_chunk::<2>() {
            for (index, scale) in scales.iter_mut().enumerate() {
                *scale = simd.store(simd.mul(simd.load(scale), simd.load(&factors[index % 2])));
            }
        }
        match encoding.offset {
            Offset::None => (),
            Offset::Minimum => widen_f16(simd, offsets, minimums),
            Offset::ZeroPoint => {
                for ((minimum, scale), signed) in minimums.iter_mut().zip(scales).zip(cast_slice(offsets)) {
                    *minimum =
                        simd.store(simd.mul(simd.load(scale), simd.add(simd.widen_i8(signed), simd.splat(128.0))));
                }
            }
        }
    }
}

#[inline(always)]
fn widen_f16<S: Simd>(simd: S, bytes: &[u8], out: &mut [Lanes]) {
    for (out, halves) in out.iter_mut().zip(cast_slice(bytes)) {
        *out = simd.store(simd.widen_f16(halves));
    }
}

#[inline(always)]
fn times<S: Simd>(simd: S, [first, second]: &[Lanes; 2], by: &[[i8; LANES]; 2]) -> [Lanes; 2] {
    [
        simd.store(simd.mul(simd.load(first), simd.widen_i8(&by[0]))),
        simd.store(simd.mul(simd.load(second), simd.widen_i8(&by[1]))),
    ]
}

/// Stores as many of one output's values as there is room for.
fn put<T: Copy, Stored: bytemuck::Pod>(room: &mut [u8], output: usize, values: &[T], store: impl Fn(T) -> Stored) {
    for (outputs, &value) in cast_slice_mut::<_, [Stored; OUTPUTS]>(room).iter_mut().zip(values) {
        outputs[output] = store(value);
    }
}

fn take<T, Stored: bytemuck::Pod>(room: &[u8], output: usize, values: &mut [T], read: impl Fn(Stored) -> T) {
    for (outputs, value) in cast_slice::<_, [Stored; OUTPUTS]>(room).iter().zip(values) {
        *value = read(outputs[output]);
    }
}

fn pack_codes<const BITS: usize>(lines: &mut [Line], output: usize, codes: &[u8]) {
    for (panels, codes) in lines.as_chunks_mut::<BITS>().0.chunks_mut(2).zip(codes.as_chunks().0) {
        pack_lane(&mut panels[output / LANES], output % LANES, codes);
    }
}
