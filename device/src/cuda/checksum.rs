//! Checksums of parts of KV pages and of recurrent state, by the kernel in `checksum.cuh`.

use bytemuck::{Pod, Zeroable};

use super::driver::{Address, Context, Function, Grid, Result};
use super::page_layout::{self, LINE_BYTES};
use crate::{PAGE_TOKENS, PagePart, Program};

// As in `checksum.cuh`.
const THREADS: u32 = 256;
const BLOCK_VECTORS: u32 = 8192;

/// In one launch. It bounds the memory for them, and is 64 GiB of an 8B model's pages.
const PARTS_MAX: usize = 1 << 14;

pub struct Checksums {
    kernel: Function,
    args: Args,
    state_lines: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Args {
    parts: Address,
    kv: Address,
    page_lines: u32,
    padding: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Part {
    page: u32,
    first: u8,
    count: u8,
    width_log2: u16,
    lines: u32,
    lines_before: u32,
    sum: u64,
}

impl Checksums {
    pub fn new(context: &Context, kernel: Function, program: &Program, kv: Address) -> Result<Self> {
        let parts = context.allocate_zeroed(PARTS_MAX * size_of::<Part>())?;
        let args = Args { parts, kv, page_lines: (page_layout::page_bytes(program) / LINE_BYTES) as u32, padding: 0 };
        let checksums = Self { kernel, args, state_lines: page_layout::state_lines(program) as u32 };
        // A kernel's first launch is its slowest. An empty part touches no page.
        checksums.of(context, &[PagePart { page: 0, positions: 0..0 }]).map(|_| checksums)
    }

    /// After the work that is queued.
    pub fn of(&self, context: &Context, parts: &[PagePart]) -> Result<Vec<u64>> {
        let encode = |PagePart { page, positions }: &PagePart| Part {
            page: *page,
            first: positions.start as u8,
            count: positions.len() as u8,
            width_log2: positions.len().next_power_of_two().ilog2() as u16,
            lines: self.args.page_lines,
            lines_before: 0,
            sum: 0,
        };
        self.sums(context, parts.iter().map(encode).collect())
    }

    /// The end of a slot's last page is no part of it.
    pub fn of_slots(&self, context: &Context, slots: &[&[u32]]) -> Result<Vec<u64>> {
        let page_lines = self.args.page_lines;
        let encode = |(lines_before, &page): (u32, &u32)| Part {
            page,
            first: 0,
            count: PAGE_TOKENS as u8,
            width_log2: PAGE_TOKENS.ilog2() as u16,
            lines: page_lines.min(self.state_lines.saturating_sub(lines_before)),
            lines_before,
            sum: 0,
        };
        let parts = slots.iter().flat_map(|slot| (0..).step_by(page_lines as usize).zip(*slot)).map(encode);
        let mut sums = self.sums(context, parts.collect())?.into_iter();
        Ok(slots.iter().map(|slot| sums.by_ref().take(slot.len()).fold(0, u64::wrapping_add)).collect())
    }

    fn sums(&self, context: &Context, mut parts: Vec<Part>) -> Result<Vec<u64>> {
        for parts in parts.chunks_mut(PARTS_MAX) {
            context.upload(self.args.parts, parts)?;
            let widest = parts.iter().map(|part| part.width_log2).max().unwrap_or(0);
            let blocks = [(self.args.page_lines << widest).div_ceil(BLOCK_VECTORS), parts.len() as u32];
            // SAFETY: `Args` mirrors the kernel's parameter.
            unsafe {
                context.launch(self.kernel, Grid { blocks, threads: THREADS, shared_bytes: 0 }, false, self.args)
            }?;
            context.download(self.args.parts, parts)?;
        }
        Ok(parts.iter().map(|part| part.sum).collect())
    }
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use super::*;
    use crate::cuda::Cuda;
    use crate::tests::cuda::open_concrete;
    use crate::tests::families::{hybrid, like_gemma};
    use crate::tests::model::{VOCABULARY, model};
    use crate::{Batch, Device, Format, InFlightWork, KvFormat, PageGroups, Span, StateSave, StateSlots, Target};

    const PAGE: u32 = 3;

    /// The last one's pages take several blocks.
    fn gpus() -> impl Iterator<Item = Cuda> {
        let shapes = [[45, 3, 3, 18], [40, 2, 1, 64], [70, 2, 1, 80], [40, 1, 1, 256], [40, 9, 9, 128]];
        let quantized = [[45, 3, 3, 18], [70, 2, 1, 80], [16, 1, 1, 512]].map(|shape| (shape, KvFormat::Q8_0));
        quantized.into_iter().chain(shapes.map(|shape| (shape, KvFormat::Bits16))).map(|(shape, format)| {
            open_concrete(&model(Target::Cuda, Format::Bf16, VOCABULARY, shape).with_kv_format(format), 8)
        })
    }

    fn write(gpu: &mut Cuda, positions: Range<usize>, token: u32) {
        let span =
            Span { tokens: &vec![token; positions.len()], start: positions.start, pages: &[PAGE], ..Span::default() };
        gpu.run(&Batch { spans: vec![span], outputs: Vec::new() }).unwrap();
    }

    fn of_each_position(gpu: &mut Cuda) -> Vec<u64> {
        gpu.checksums(&Vec::from_iter((0..PAGE_TOKENS).map(|at| PagePart { page: PAGE, positions: at..at + 1 })))
            .unwrap()
    }

    /// It fails if the other kernels lay out a page otherwise than `checksum.cuh` takes it.
    #[test]
    #[ignore = "needs a GPU"]
    fn writing_a_position_changes_its_checksum_alone() {
        for mut gpu in gpus() {
            write(&mut gpu, 0..PAGE_TOKENS, 1);
            let mut before = of_each_position(&mut gpu);
            assert_eq!(gpu.written_checksums(), before);
            for position in 0..PAGE_TOKENS {
                write(&mut gpu, position..position + 1, 2);
                let after = of_each_position(&mut gpu);
                assert_eq!(Vec::from_iter((0..PAGE_TOKENS).filter(|&at| before[at] != after[at])), [position]);
                assert_eq!(gpu.written_checksums(), [after[position]]);
                before = after;
            }
        }
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn checksums_add_up_follow_a_copy_and_show_any_flipped_bit_or_swap() {
        let mut rng = fastrand::Rng::with_seed(1);
        for mut gpu in gpus() {
            let bytes = page_layout::page_bytes(&gpu.program);
            let (address, mut page) = (gpu.kv + u64::from(PAGE) * bytes as u64, vec![0u8; bytes]);
            rng.fill(&mut page);
            let sum_of = |gpu: &mut Cuda, contents: &[u8]| {
                gpu.context.upload(address, contents).unwrap();
                gpu.checksums(&[PagePart { page: PAGE, positions: 0..PAGE_TOKENS }]).unwrap()[0]
            };
            let whole = sum_of(&mut gpu, &page);
            assert_eq!(of_each_position(&mut gpu).into_iter().fold(0, u64::wrapping_add), whole);
            gpu.copy_pages(&[(PAGE, 7)]).unwrap();
            let halves = gpu.checksums(&[0..13, 13..PAGE_TOKENS].map(|positions| PagePart { page: 7, positions }));
            assert_eq!(halves.unwrap().into_iter().fold(0, u64::wrapping_add), whole);

            for byte in [0, bytes - 1].into_iter().chain((0..30).map(|_| rng.usize(..bytes))) {
                let (mut flipped, mut swapped) = (page.clone(), page.clone());
                flipped[byte] ^= 1 << (byte % 8);
                swapped.as_chunks_mut::<16>().0.swap(byte / 16, (byte + bytes / 2) % bytes / 16);
                assert!(sum_of(&mut gpu, &flipped) != whole && sum_of(&mut gpu, &swapped) != whole, "byte {byte}");
            }
        }
    }

    /// Not all groups fill their pages, and a slot ends within one.
    #[test]
    #[ignore = "needs a GPU"]
    fn the_checksums_of_each_page_group_and_each_save_are_those_of_their_pages() {
        let models = || [like_gemma(Target::Cuda, Format::Bf16), hybrid(Target::Cuda, Format::Bf16)];
        for model in models().into_iter().chain(models().map(|model| model.with_kv_format(KvFormat::Q8_0))) {
            let (mut gpu, program) = (open_concrete(&model, 8), &model.program);
            let (groups, slot_len) =
                (PageGroups::new(&program.kv_layers).windows.len(), Target::Cuda.state_pages(program));
            let (pages, bytes) =
                (Vec::from_iter((0..(groups + 3 * slot_len) as u32).rev()), Target::Cuda.page_bytes(program));
            let mut leftovers = vec![0u8; pages.len() * bytes];
            fastrand::Rng::with_seed(2).fill(&mut leftovers);
            gpu.context.upload(gpu.kv, &leftovers).unwrap();
            let (table, slots) = (&pages[..groups], Vec::from_iter(pages[groups..].chunks(slot_len.max(1))));
            let run = |gpu: &mut Cuda, positions: Range<usize>, state| {
                let span =
                    Span { tokens: &[1, 2, 3, 4, 5][positions.clone()], start: positions.start, pages: table, state };
                gpu.run(&Batch { spans: vec![span], outputs: Vec::new() }).unwrap();
                gpu.written_checksums().to_vec()
            };
            let saves = [2, 5].into_iter().zip(&slots).map(|(after, to)| StateSave { after, to }).collect();
            let written = run(&mut gpu, 0..5, StateSlots { from: &[], saves });
            let parts = (0..5).flat_map(|at| table.iter().map(move |&page| PagePart { page, positions: at..at + 1 }));
            assert_eq!(gpu.checksums(&Vec::from_iter(parts)).unwrap(), written[..5 * groups]);
            if slot_len == 0 {
                continue;
            }
            run(&mut gpu, 2..5, StateSlots { from: slots[0], saves: vec![StateSave { after: 3, to: slots[2] }] });
            let [early, late] = written[5 * groups..] else { panic!("each save has a checksum") };
            assert_eq!(gpu.state_checksums(&slots).unwrap(), [early, late, late]);
            gpu.context.upload(gpu.kv + u64::from(slots[2][slot_len - 1]) * bytes as u64, &[7u32]).unwrap();
            assert!(early != late && gpu.state_checksums(&slots[2..]).unwrap() != [late]);
        }
    }

    #[test]
    #[ignore = "needs a GPU"]
    fn more_parts_than_fit_a_launch_are_all_answered() {
        let mut gpu = open_concrete(&model(Target::Cuda, Format::Bf16, VOCABULARY, [16, 1, 1, 8]), 8);
        write(&mut gpu, 0..3, 1);
        let expected = of_each_position(&mut gpu);
        let parts = Vec::from_iter((0..PARTS_MAX + 2).map(|at| PagePart { page: PAGE, positions: at % 3..at % 3 + 1 }));
        assert!(gpu.checksums(&parts).unwrap().into_iter().enumerate().all(|(at, sum)| sum == expected[at % 3]));
    }
}
