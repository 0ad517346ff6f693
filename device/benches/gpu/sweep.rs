//! Tries the variants of each kernel. Whole layers are timed, because a kernel's start overlaps its neighbour's end.

use serde_json::json;
use standfast_device::Format;
use standfast_device::cuda::CudaError;
use standfast_device::cuda::timing::{Kind, Part, TileConfig, Tuning};

use crate::Bench;

const LAYERS: usize = 4;
/// Room for four, three, two and one of Hopper's blocks on a multiprocessor.
const SHARED_KIB: [u32; 4] = [55, 74, 112, 226];

impl Bench {
    /// Each matrix in turn, with the best that was found for those before it.
    pub fn sweep_matmuls(&self, format_name: &str, format: Format) -> Result<(), CudaError> {
        let kind = Kind::of(format);
        let (mut model, parts) = (self.open(LAYERS, format, false, 64 << 10)?, &self.shape.parts()[..4]);
        let decodes = [1, 8, 16, 32, 64, 128, 256].map(|rows| [rows, 1, 250]).into_iter();
        for case @ [sequences, tokens, _] in self.cases(decodes.chain([2, 4, 8].map(|prompts| [prompts, 256, 256]))) {
            let (rows, mut tiles) = ((sequences * tokens) as u32, model.gpu.tiles());
            tiles.retain(|tile| {
                Some(tile.kind) == kind && tile.rows <= 4 * rows.max(4) && 8 * tile.rows >= rows.min(1024)
            });
            parts.iter().for_each(|&(_, part)| model.gpu.force(part, None));
            for &(name, part) in parts.iter().rev() {
                let mut time = |pick: TileConfig| {
                    model.gpu.force(part, Some(pick));
                    let us = model.time(Part::All, case, 4)? / LAYERS as f64;
                    let line = json!({"format": format_name, "rows": rows, "name": name, "tile": pick.tile.to_string(),
                        "shared_kib": pick.shared_bytes >> 10, "ahead_kib": pick.ahead_bytes >> 10, "layer_us": us});
                    println!("{line}");
                    Ok((us, pick))
                };
                let sizes = |&tile| SHARED_KIB.map(|kib| TileConfig { tile, shared_bytes: kib << 10, ahead_bytes: 0 });
                let picks =
                    tiles.iter().flat_map(sizes).filter(|pick| pick.tile.shared_bytes_min() <= pick.shared_bytes);
                let timed = picks.map(&mut time).collect::<Result<Vec<_>, CudaError>>()?;
                let Some((_, best)) = timed.into_iter().min_by(|a, b| a.0.total_cmp(&b.0)) else { continue };
                for kib in [32, 96, 192] {
                    time(TileConfig { ahead_bytes: kib << 10, ..best })?;
                }
                model.gpu.force(part, Some(best));
            }
        }
        Ok(())
    }

    pub fn sweep_attention(&self) -> Result<(), CudaError> {
        let mut model = self.open(LAYERS, Format::Bf16, false, 256 << 10)?;
        let usual = *model.gpu.tuning();
        let variant =
            |(blocks, stages)| Tuning { attention_blocks: [blocks; 2], attention_stages: [stages; 2], ..usual };
        let shapes = [2, 3, 4, 6].into_iter().flat_map(|blocks| [3, 4, 5, 7].map(|stages| (blocks, stages)));
        let tunings: Vec<_> =
            [usual, Tuning { overlaps: false, ..usual }].into_iter().chain(shapes.map(variant)).collect();
        for case in self.cases([[1, 1, 1000], [1, 1, 32768], [64, 1, 1000], [256, 1, 1000], [1, 2048, 8192]]) {
            for &tuning in &tunings {
                *model.gpu.tuning() = tuning;
                let us = model.time(Part::All, case, 6)? / LAYERS as f64;
                println!("{}", json!({"case": case, "tuning": format!("{tuning:?}"), "layer_us": us}));
            }
        }
        Ok(())
    }
}
