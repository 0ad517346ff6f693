//! Turns the arguments of Gemma 4's calls into a JSON object, which is valid whatever the model writes.
//!
//! They are like JSON, with bare keys, and with strings that stand between two [`QUOTE`]s and have no escapes. JSON
//! itself is read too.

use std::mem;

use standfast_grammar::{Types, literal};

use super::text::{Nesting, Until, push_escaped};

const QUOTE: &str = r#"<|"|>"#;
const END_CALL: &str = "<tool_call|>";
/// Less than the gateway reads when a call is sent back.
const DEPTH_MAX: usize = 100;

pub struct GemmaArguments {
    /// The closing bracket of each open container.
    closers: Vec<char>,
    has_members: bool,
    /// In an object, once a key has been written.
    awaits_value: bool,
    is_in_quotes: bool,
    until: Until,
    /// A key, or a value that is no container and has no [`QUOTE`]s.
    word: String,
    /// Follows the word, if that is a string in JSON's quotes.
    json_string: Nesting,
}

impl GemmaArguments {
    pub fn new() -> Self {
        let (until, word, json_string) = Default::default();
        Self {
            closers: vec!['}'],
            has_members: false,
            awaits_value: false,
            is_in_quotes: false,
            until,
            word,
            json_string,
        }
    }

    /// Adds to the `json`, whose first brace has been written. Returns whether that is complete.
    pub fn take(&mut self, character: char, json: &mut String) -> bool {
        let markers: &[_] = match () {
            () if self.is_in_quotes => &[QUOTE],
            () if self.json_string.is_in_string => &[],
            () => &[QUOTE, END_CALL],
        };
        let (text, marker) = self.until.take(character, markers);
        match (self.is_in_quotes, self.awaits_key()) {
            (true, true) => self.word += &text,
            (true, false) => push_escaped(json, &text),
            (false, _) => text.chars().for_each(|character| self.take_unquoted(character, json)),
        }
        match marker {
            Some(QUOTE) if !self.closers.is_empty() => self.take_quote(json),
            Some(_) => (0..self.closers.len()).for_each(|_| self.close(json)),
            None => {}
        }
        self.closers.is_empty()
    }

    fn take_quote(&mut self, json: &mut String) {
        if !self.is_in_quotes && !self.awaits_key() {
            self.end_word(json);
        }
        self.is_in_quotes = !self.is_in_quotes;
        if !self.awaits_key() {
            if self.is_in_quotes {
                self.separate(json);
            } else {
                self.awaits_value = false;
            }
            json.push('"');
        }
    }

    fn take_unquoted(&mut self, character: char, json: &mut String) {
        let begins_value = self.word.is_empty() && !self.awaits_key() && self.closers.len() < DEPTH_MAX;
        match character {
            _ if self.closers.is_empty() => {}
            _ if self.json_string.is_in_string || character == '"' && self.word.is_empty() => {
                self.json_string.take(character);
                self.word.push(character);
            }
            _ if character.is_ascii_whitespace() && self.word.is_empty() => {}
            ':' if self.awaits_key() => {
                let word = mem::take(&mut self.word);
                self.separate(json);
                json.extend([&literal(&serde_json::from_str::<String>(&word).unwrap_or(word.trim_end().into())), ": "]);
                self.awaits_value = true;
            }
            ',' if self.word.is_empty() && mem::take(&mut self.awaits_value) => *json += "null",
            ',' => self.end_word(json),
            '}' | ']' => self.close(json),
            '{' | '[' if begins_value => {
                self.separate(json);
                json.push(character);
                self.closers.push(if character == '{' { '}' } else { ']' });
                (self.has_members, self.awaits_value) = (false, false);
            }
            _ => self.word.push(character),
        }
    }

    fn awaits_key(&self) -> bool {
        self.closers.last() == Some(&'}') && !self.awaits_value
    }

    /// Before a key or a value.
    fn separate(&mut self, json: &mut String) {
        if mem::replace(&mut self.has_members, true) && !self.awaits_value {
            *json += ", ";
        }
    }

    /// A key without a colon is dropped.
    fn end_word(&mut self, json: &mut String) {
        let word = mem::take(&mut self.word);
        if !word.is_empty() && !self.awaits_key() {
            self.separate(json);
            *json += &Types::ANY.to_json(word.trim_end());
            self.awaits_value = false;
        }
    }

    fn close(&mut self, json: &mut String) {
        self.end_word(json);
        if mem::take(&mut self.awaits_value) {
            *json += "null";
        }
        json.extend(self.closers.pop());
        self.has_members = true;
    }
}
