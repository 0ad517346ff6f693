//! Pieces of regular expressions.

use llguidance::regex_to_lark;

/// A part of a rule that matches the whole of a client's expression.
pub fn lexeme(pattern: &str) -> String {
    format!("/{}/", regex_to_lark(&format!("(?:{pattern})"), "dw"))
}

/// Matches exactly this text.
pub fn escape(text: &str) -> String {
    let is_plain = |sign: char| sign.is_ascii_alphanumeric() || !sign.is_ascii();
    text.chars().map(|sign| if is_plain(sign) { sign.into() } else { format!(r"\x{:02X}", sign as u8) }).collect()
}

pub fn repeats(min: u64, max: Option<u64>) -> String {
    match max {
        Some(max) => format!("{{{min},{max}}}"),
        None if min == 0 => "*".into(),
        None => format!("{{{min},}}"),
    }
}
