//! The tokens with which a model fills in the middle of a text.

/// What comes before the prefix, before the suffix and before the middle.
const MARKERS: [[&str; 3]; 3] = [
    // Qwen and CodeGemma.
    ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"],
    // StarCoder and Granite.
    ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"],
    // DeepSeek.
    ["<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"],
];
/// They end a middle, though a chat model's configuration may not list them as end tokens.
const ENDS: [&str; 5] = ["<|endoftext|>", "<|fim_pad|>", "<|file_sep|>", "<|file_separator|>", "<file_sep>"];

pub struct InfillTokens {
    /// What the tokenizer puts before any text.
    start: Vec<u32>,
    markers: [u32; 3],
    pub ends: Vec<u32>,
}

impl InfillTokens {
    pub(crate) fn find(start: &[u32], id: impl Fn(&str) -> Option<u32>) -> Option<Self> {
        let markers =
            MARKERS.into_iter().find_map(|[prefix, suffix, middle]| Some([id(prefix)?, id(suffix)?, id(middle)?]))?;
        Some(Self { start: start.into(), markers, ends: ENDS.into_iter().filter_map(id).collect() })
    }

    /// `prefix` is a whole prompt, with the start token if it has one.
    pub fn prompt(&self, prefix: &[u32], suffix: &[u32]) -> Vec<u32> {
        let (start, prefix) = prefix.split_at(if prefix.starts_with(&self.start) { self.start.len() } else { 0 });
        let [before_prefix, before_suffix, before_middle] = self.markers;
        [start, &[before_prefix], prefix, &[before_suffix], suffix, &[before_middle]].concat()
    }
}
