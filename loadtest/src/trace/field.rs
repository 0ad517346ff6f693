use std::time::Duration;

use anyhow::{Context, Result, ensure};

/// Where a row's fields are, among the columns of a table or the keys of an object.
pub struct Fields {
    pub time: usize,
    /// If the time's name gives one.
    pub time_unit: Option<Duration>,
    pub prompt: usize,
    pub output: usize,
    pub blocks: Option<usize>,
}

const TIME: &[&str] = &["timestamp", "timestamps", "timestampms"];
const PROMPT: &[&str] = &["contexttokens", "inputlength"];
const OUTPUT: &[&str] = &["generatedtokens", "outputlength"];
const BLOCKS: &[&str] = &["hashids"];

impl Fields {
    /// Letter case, spaces and punctuation do not count.
    pub fn among(names: &[&str]) -> Result<Self> {
        let bare: Vec<_> = names.iter().map(|name| letters(name)).collect();
        let find = |spellings: &[&str]| {
            let mut places = (0..bare.len()).filter(|&place| spellings.contains(&bare[place].as_str()));
            let (first, second) = (places.next(), places.next());
            ensure!(second.is_none(), "{} is there twice", super::quoted(names[first.unwrap_or_default()]));
            Ok(first)
        };
        let time = find(TIME)?.context("TIMESTAMP is missing")?;
        let time_unit = match bare[time].as_str() {
            "timestampms" => Some(Duration::from_millis(1)),
            // `timestamps` alone is a plural.
            "timestamps" if !names[time].to_lowercase().contains("stamps") => Some(Duration::from_secs(1)),
            _ => None,
        };
        let prompt = find(PROMPT)?.context("ContextTokens (or input_length) is missing")?;
        let output = find(OUTPUT)?.context("GeneratedTokens (or output_length) is missing")?;
        Ok(Self { time, time_unit, prompt, output, blocks: find(BLOCKS)? })
    }

    /// How many of the names are ours, which tells a header from the titles above it.
    pub fn known(names: &[&str]) -> usize {
        let is_known = |name: String| [TIME, PROMPT, OUTPUT].iter().any(|spellings| spellings.contains(&name.as_str()));
        names.iter().filter(|name| is_known(letters(name))).count()
    }
}

fn letters(name: &str) -> String {
    name.chars().filter(|c| c.is_alphanumeric()).flat_map(char::to_lowercase).collect()
}
