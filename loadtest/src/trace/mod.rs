//! Reads recorded traffic, in the CSV form of Azure's traces or the JSONL form of Mooncake's.

mod csv;
mod field;
mod jsonl;
mod number;
#[cfg(test)]
mod tests;
mod time;

use std::time::Duration;

use anyhow::{Result, ensure};

/// The prompt tokens that one of Mooncake's `hash_ids` stands for.
pub const BLOCK_TOKENS: u32 = 512;
/// No model's context is longer, and it bounds the memory of one prompt.
pub const TOKENS_MAX: u32 = 10_000_000;

#[derive(Clone, Debug, PartialEq)]
pub struct Row {
    /// From the earliest row.
    pub at: Duration,
    pub prompt_tokens: u32,
    pub output_tokens: u32,
    /// Prompts are equal as far as these are.
    pub blocks: Vec<u64>,
}

/// A row whose time is still text, because it may take the whole file to tell days from months.
struct Record {
    line: usize,
    time: String,
    /// What a plain number counts, if the file says.
    time_unit: Option<Duration>,
    prompt_tokens: u32,
    output_tokens: u32,
    blocks: Vec<u64>,
}

/// The rows in the file's order. The form is told from the text, since names and extensions get lost.
pub fn parse(text: &str) -> Result<Vec<Row>> {
    let text = tidy(text);
    let is_json = text.lines().map(str::trim).find(|line| !line.is_empty()).map(|line| line.starts_with(['{', '[']));
    let records = match is_json {
        Some(true) => jsonl::read(&text)?,
        Some(false) => csv::read(&text)?,
        None => Vec::new(),
    };
    ensure!(!records.is_empty(), "it has no requests");
    let times = time::from_earliest(&records)?;
    let row =
        |(Record { prompt_tokens, output_tokens, blocks, .. }, at)| Row { at, prompt_tokens, output_tokens, blocks };
    Ok(records.into_iter().zip(times).map(row).collect())
}

/// Gives every line the same end, and empties code fences and comments. Lines keep their numbers.
fn tidy(text: &str) -> String {
    // Files that were joined together have byte-order marks in the middle.
    let text = text.replace("\r\n", "\n").replace('\u{FEFF}', "");
    let is_remark = |line: &str| line.starts_with("```") || line.starts_with("//");
    text.split(['\n', '\r']).flat_map(|line| [if is_remark(line) { "" } else { line }, "\n"]).collect()
}

/// For messages: short, and harmless to a terminal.
fn quoted(text: &str) -> String {
    format!("`{}`", text.chars().take(60).map(|c| if c.is_control() { ' ' } else { c }).collect::<String>())
}
