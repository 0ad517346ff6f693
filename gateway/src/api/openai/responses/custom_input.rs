//! Reads a custom tool's input out of its call's arguments, as they arrive.

/// The longest escape is a surrogate pair.
const ESCAPE_BYTES_MAX: usize = 12;

/// A grammar has the arguments be `{"input": "..."}`, so the input lies between their third and fourth quote.
#[derive(Default)]
pub struct InputReader {
    quotes: u8,
    /// An escape that is not complete yet.
    escape: String,
}

impl InputReader {
    pub fn read(&mut self, arguments: &str) -> String {
        let mut input = String::new();
        for character in arguments.chars() {
            match character {
                _ if !self.escape.is_empty() || character == '\\' => input.extend(self.add_to_escape(character)),
                '"' => self.quotes = self.quotes.saturating_add(1),
                _ if self.quotes == 3 => input.push(character),
                _ => {}
            }
        }
        input
    }

    fn add_to_escape(&mut self, character: char) -> Option<char> {
        self.escape.push(character);
        let decoded = serde_json::from_str(&format!("\"{}\"", self.escape)).ok();
        let decoded = decoded.or((self.escape.len() >= ESCAPE_BYTES_MAX).then_some(char::REPLACEMENT_CHARACTER));
        decoded.inspect(|_| self.escape.clear())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_input_is_the_same_wherever_the_arguments_are_split() {
        let arguments = r#"{ "input" : "a \"b\"\\\n\u0001é\ud83d\ude00\\" }"#;
        for (position, _) in arguments.char_indices() {
            let mut reader = InputReader::default();
            let input = reader.read(&arguments[..position]) + &reader.read(&arguments[position..]);
            assert_eq!(input, "a \"b\"\\\n\u{1}é😀\\");
        }
    }
}
