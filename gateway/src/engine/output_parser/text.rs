//! Small readers of text that the parsers of calls share.

use standfast_grammar::literal;

/// Holds back what may be the start of a marker.
#[derive(Default)]
pub struct Until(String);

/// Follows JSON's braces and strings.
#[derive(Default)]
pub struct Nesting {
    pub depth: usize,
    pub is_in_string: bool,
    is_escaped: bool,
}

impl Until {
    /// Returns the text that is now known to be no marker, and the marker that follows it.
    pub fn take(&mut self, character: char, markers: &[&'static str]) -> (String, Option<&'static str>) {
        self.0.push(character);
        let mut starts = self.0.char_indices().map(|(start, _)| start);
        let start = starts.find(|&start| markers.iter().any(|marker| marker.starts_with(&self.0[start..])));
        let text = self.0.drain(..start.unwrap_or(self.0.len())).collect();
        let marker = markers.iter().copied().find(|&marker| marker == self.0);
        if marker.is_some() {
            self.0.clear();
        }
        (text, marker)
    }
}

impl Nesting {
    /// Returns the depth in braces after it.
    pub fn take(&mut self, character: char) -> usize {
        match character {
            _ if self.is_escaped => self.is_escaped = false,
            '\\' => self.is_escaped = self.is_in_string,
            '"' => self.is_in_string = !self.is_in_string,
            '{' if !self.is_in_string => self.depth += 1,
            '}' if !self.is_in_string => self.depth = self.depth.saturating_sub(1),
            _ => {}
        }
        self.depth
    }
}

/// Adds text to a JSON string that is open.
pub fn push_escaped(json: &mut String, text: &str) {
    let quoted = literal(text);
    *json += &quoted[1..quoted.len() - 1];
}
