//! Turns the parameters of Qwen's XML calls into a JSON object, which is valid whatever the model writes.

use std::mem;

use standfast_grammar::{ParameterTypes, Types, literal};

use super::text::{Nesting, Until, push_escaped};

const PARAMETER: &str = "<parameter=";
const END_FUNCTION: &str = "\n</function>";
/// A model sometimes leaves out the last closing tag. The first two cannot stand inside a JSON string.
const VALUE_ENDS: [&str; 3] = ["\n</parameter>", END_FUNCTION, "</parameter>"];

pub struct XmlArguments {
    types: ParameterTypes,
    place: Place,
    until: Until,
    /// A key, or a value that cannot be passed on before it ends.
    text: String,
    has_members: bool,
}

enum Place {
    Between,
    Key,
    Value { types: Types, has_begun: bool, nesting: Nesting },
}

impl XmlArguments {
    pub fn new(types: ParameterTypes) -> Self {
        Self { types, place: Place::Between, until: Until::default(), text: String::new(), has_members: false }
    }

    /// Adds to the `json`, whose first brace has been written. Returns whether that is complete.
    pub fn take(&mut self, character: char, json: &mut String) -> bool {
        let is_complete = match &mut self.place {
            Place::Between => {
                let (_, tag) = self.until.take(character, &[PARAMETER, "</function>", "</tool_call>"]);
                if tag == Some(PARAMETER) {
                    self.place = Place::Key;
                }
                tag.is_some_and(|tag| tag != PARAMETER)
            }
            Place::Key if character == '>' => {
                let key = mem::take(&mut self.text);
                let types = self.types.get(&key);
                let comma = if mem::replace(&mut self.has_members, true) { ", " } else { "" };
                json.extend([comma, &literal(&key), ": ", if types.is_text() { "\"" } else { "" }]);
                self.place = Place::Value { types, has_begun: false, nesting: Nesting::default() };
                false
            }
            Place::Key => {
                self.text.push(character);
                false
            }
            Place::Value { types, has_begun, nesting } => {
                if !mem::replace(has_begun, true) && character == '\n' {
                    return false;
                }
                let is_quoted = types.is_quoted() && nesting.is_in_string && self.text.starts_with(['{', '[', '"']);
                let (text, end) = self.until.take(character, if is_quoted { &VALUE_ENDS[..2] } else { &VALUE_ENDS });
                if types.is_text() {
                    push_escaped(json, &text);
                } else {
                    text.chars().for_each(|character| _ = nesting.take(character));
                    self.text += &text;
                }
                if end.is_some() {
                    *json += &if types.is_text() { "\"".into() } else { types.to_json(&mem::take(&mut self.text)) };
                    self.place = Place::Between;
                }
                end == Some(END_FUNCTION)
            }
        };
        json.extend(is_complete.then_some('}'));
        is_complete
    }
}
