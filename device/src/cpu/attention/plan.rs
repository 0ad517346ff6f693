//! How a layer's work is divided among threads. No division changes a result.

use std::ops::Range;

use super::Layer;
use super::softmax::STRETCH_TOKENS;

/// The positions whose partial result is computed by itself, so that threads can share one query's work.
pub const SEGMENT_TOKENS: usize = 4 * STRETCH_TOKENS;

/// The partial results that may wait for their join. They take 10 MiB with heads of 128.
const PARTIALS_MAX: usize = 1 << 14;

/// The same for each KV head.
#[derive(Default)]
pub struct Plan {
    pub tasks: Vec<Task>,
    /// The strips whose segments are tasks of their own, each with its first partial result.
    pub joins: Vec<(Strip, usize)>,
    pub partials: usize,
}

/// Queries of one span that share a KV head, and read it together. They are numbered by token, then by head.
#[derive(Clone)]
pub struct Strip {
    pub span: usize,
    pub queries: Range<usize>,
    /// The positions that any of them sees.
    pub visible: Range<usize>,
}

pub enum Task {
    Whole(Strip),
    /// It leaves a partial result for each query.
    Segment {
        strip: Strip,
        segment: usize,
        first_partial: usize,
    },
}

impl Strip {
    pub fn segments(&self) -> Range<usize> {
        self.visible.start / SEGMENT_TOKENS..self.visible.end.div_ceil(SEGMENT_TOKENS)
    }
}

impl Plan {
    /// A span with few queries is divided by its positions, and any other by its queries.
    pub fn make(&mut self, layer: &Layer<'_>, queries_max: usize, threads: usize) {
        let (heads, kv_heads) = (layer.attention.heads, layer.shape.kv_heads);
        // Strips are smaller than they could be only where some threads would have none.
        let size = (layer.qkv.count() * heads).div_ceil(threads).min(queries_max);
        self.tasks.clear();
        self.joins.clear();
        self.partials = 0;
        for span in (0..layer.spans.len()).filter(|&span| !layer.spans[span].tokens.is_empty()) {
            let strip = |queries: Range<usize>| {
                let [first, last] = [queries.start, queries.end - 1].map(|number| layer.visible(span, number));
                Strip { span, queries, visible: first.start..last.end }
            };
            let count = layer.spans[span].tokens.len() * heads / kv_heads;
            let whole = strip(0..count);
            let has_room = (self.partials + count * whole.segments().len()) * kv_heads <= PARTIALS_MAX;
            if threads > 1 && count <= queries_max && whole.visible.len() > SEGMENT_TOKENS && has_room {
                self.joins.push((whole.clone(), self.partials));
                for segment in whole.segments() {
                    self.tasks.push(Task::Segment { strip: whole.clone(), segment, first_partial: self.partials });
                    self.partials += count;
                }
            } else {
                let task = |first| Task::Whole(strip(first..count.min(first + size)));
                self.tasks.extend((0..count).step_by(size).map(task));
            }
        }
    }
}
