use anyhow::{Context, Result, ensure};

use super::{TOKENS_MAX, quoted};

/// A count of tokens. The file's separator says which mark groups thousands: with semicolons it is the point.
pub fn tokens(text: &str, separator: char) -> Result<u32> {
    ensure!(!text.is_empty(), "it is empty");
    let (thousands_mark, decimal_mark) = if separator == ';' { ('.', ',') } else { (',', '.') };
    let (whole, fraction) = text.split_once(decimal_mark).unwrap_or((text, "0"));
    let groups: Vec<_> = whole.split([thousands_mark, ' ', '\u{A0}', '\u{202F}', '\'', '’']).collect();
    let is_grouped = groups[0].len() <= 3 && groups[1..].iter().all(|group| group.len() == 3);
    // Other groups of three would be no whole number if the mark were a decimal one.
    let is_ambiguous = separator != ',' && is_grouped && text == format!("{}{thousands_mark}000", groups[0]);
    ensure!(!is_ambiguous, "{} may be {1} or {1}000; write it without marks", quoted(text), groups[0]);

    let ungrouped = if is_grouped && !text.starts_with('0') { groups.concat() } else { whole.into() };
    let plain = if text.contains(decimal_mark) { format!("{ungrouped}.{fraction}") } else { ungrouped };
    let count = whole_number(&plain).and_then(|count| u32::try_from(count).ok()).filter(|&count| count <= TOKENS_MAX);
    count.with_context(|| format!("{} is not a whole number from 0 to {TOKENS_MAX}", quoted(text)))
}

/// Only equality matters, so signed hashes keep their bits.
pub fn block_id(text: &str) -> Result<u64> {
    let id = whole_number(text).or_else(|| text.parse().ok().map(i64::cast_unsigned));
    id.with_context(|| format!("hash_ids has {}, which is not a whole number", quoted(text)))
}

/// Spreadsheets and data frames write 12 as 12.0 or 1.2E+01.
fn whole_number(text: &str) -> Option<u64> {
    let exact = 0.0..2f64.powi(f64::MANTISSA_DIGITS as i32);
    let from_float = || text.parse::<f64>().ok().filter(|number| exact.contains(number) && number.fract() == 0.0);
    text.parse().ok().or_else(|| from_float().map(|number| number as u64))
}
