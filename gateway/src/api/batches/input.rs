//! Finds the lines of a batch's input, which it is given piece by piece.

use std::collections::HashSet;
use std::ops::Range;

use sha2::{Digest, Sha256};

use crate::api::fields::Fields;
use crate::error::ApiError;
use crate::files::Ending;

pub const LINES_MAX: usize = 50_000;
const CUSTOM_ID_BYTES_MAX: usize = 512;
const BYTE_ORDER_MARK: &[u8] = "\u{FEFF}".as_bytes();

/// A line that is not blank.
#[derive(Clone, Debug, PartialEq)]
pub struct Line {
    /// As an editor counts, from 1.
    pub number: u64,
    pub bytes: Range<u64>,
    /// An earlier line has the same `custom_id`.
    pub is_duplicate: bool,
}

pub struct Scanner {
    line_bytes_max: u64,
    lines: Vec<Line>,
    custom_ids: HashSet<[u8; 32]>,
    /// The line so far, unless it is too long to be run.
    held: Vec<u8>,
    bytes: Range<u64>,
    number: u64,
    is_after_return: bool,
}

impl Scanner {
    pub fn new(line_bytes_max: u64) -> Self {
        let (lines, custom_ids, held) = Default::default();
        Self { line_bytes_max, lines, custom_ids, held, bytes: 0..0, number: 1, is_after_return: false }
    }

    /// A line ends with a line feed, a carriage return, or both. JSON has neither inside a string.
    pub fn push(&mut self, piece: &[u8]) -> Result<(), Ending> {
        if self.bytes.end == 0 && matches!(piece, [0xff, 0xfe, ..] | [0xfe, 0xff, ..] | [b'{', 0, ..] | [0, b'{', ..]) {
            return Err(Ending::failed("invalid_file", "the input file is in UTF-16; save it as UTF-8"));
        }
        for part in piece.split_inclusive(|&byte| byte == b'\n' || byte == b'\r') {
            let text = part.strip_suffix(b"\n").or(part.strip_suffix(b"\r")).unwrap_or(part);
            self.bytes.end += text.len() as u64;
            if self.bytes.end - self.bytes.start <= self.line_bytes_max {
                self.held.extend_from_slice(text);
            }
            if text.len() < part.len() {
                self.end_line()?;
                self.number += u64::from(!(self.is_after_return && part == b"\n"));
            }
            self.is_after_return = part.ends_with(b"\r");
        }
        Ok(())
    }

    pub fn finish(mut self) -> Result<Vec<Line>, Ending> {
        self.end_line()?;
        if self.lines.is_empty() {
            Err(Ending::failed("empty_file", "the input file has no lines"))
        } else {
            Ok(self.lines)
        }
    }

    fn end_line(&mut self) -> Result<(), Ending> {
        let (bytes, text) = (self.bytes.clone(), std::mem::take(&mut self.held));
        self.bytes = bytes.end + 1..bytes.end + 1;
        let is_whole = text.len() as u64 == bytes.end - bytes.start;
        if is_whole && text.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&text).trim_ascii().is_empty() {
            return Ok(());
        } else if self.lines.len() == LINES_MAX {
            return Err(Ending::failed("too_many_lines", format!("the input file has more than {LINES_MAX} lines")));
        }
        let custom_id = Fields::of_body(&text).ok().and_then(|fields| custom_id(&fields).ok());
        let is_duplicate = custom_id.is_some_and(|id| !self.custom_ids.insert(Sha256::digest(id).into()));
        self.lines.push(Line { number: self.number, bytes, is_duplicate });
        Ok(())
    }
}

pub fn custom_id(fields: &Fields<'_>) -> Result<String, ApiError> {
    let id: String = fields.require("custom_id")?;
    match id.len() {
        ..=CUSTOM_ID_BYTES_MAX => Ok(id),
        _ => Err(fields.invalid("custom_id", format!("may have at most {CUSTOM_ID_BYTES_MAX} bytes"))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_are_found_however_they_end_and_wherever_the_file_is_cut() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..300 {
            let (mut file, mut expected, mut seen) = (String::new(), Vec::new(), HashSet::new());
            let ending = ["\n", "\r\n", "\r"][random.usize(..3)];
            for number in 1..=random.u64(1..12) {
                file += if number > 1 { ending } else { "" };
                let (start, id, kind) = (file.len() as u64, random.u8(..5), random.u8(..6));
                file += ["", "\u{FEFF}", " \t"][random.usize(..3)];
                match kind {
                    0 => continue,
                    1 => file += "{é",
                    2 => file += &"x".repeat(50),
                    _ => file += &format!(r#"{{"custom_id": "{id}"}}"#),
                }
                let is_duplicate = kind > 2 && !seen.insert(id);
                expected.push(Line { number, bytes: start..file.len() as u64, is_duplicate });
            }
            file += if random.bool() { ending } else { "" };
            let mut scanner = Scanner::new(40);
            assert!(file.as_bytes().chunks(random.usize(1..30)).all(|piece| scanner.push(piece).is_ok()));
            assert_eq!(scanner.finish().unwrap_or_default(), expected, "{file:?}");
        }
    }

    #[test]
    fn a_file_in_utf_16_or_with_too_many_lines_is_refused() {
        assert!(Scanner::new(40).push(b"\xff\xfe{\0").is_err());
        let mut scanner = Scanner::new(40);
        assert!(scanner.push(&b"1\n".repeat(LINES_MAX)).is_ok() && scanner.push(b"\n\n1\n").is_err());
    }
}
