//! Parses one tool call. Once its name is known, its arguments are passed on as they come.

use serde::Deserialize;
use serde_json::value::RawValue;
use standfast_tokenizer::CallFormat;

use super::gemma::GemmaArguments;
use super::text::Nesting;
use super::xml::XmlArguments;
use super::{Delta, ToolCallOptions};

/// Room for a name and an id.
const NAMED_HEAD_BYTES_MAX: usize = 256;
const BARE_KEYS: [&str; 4] = [r#""name""#, r#""parameters""#, r#""arguments""#, r#""type""#];

pub struct ToolCallParser {
    format: CallFormat,
    /// All that it has read, kept until this is known to be a call. The opening marker lies before `start`.
    text: String,
    start: usize,
    phase: Phase,
    nesting: Nesting,
    converter: Option<Converter>,
    /// In Harmony, the function that the header has named.
    recipient: Option<String>,
}

/// For arguments that are not written as JSON.
enum Converter {
    Xml(XmlArguments),
    Gemma(GemmaArguments),
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    /// Before its first brace.
    Lead,
    /// In its object, before any inner one.
    Head,
    /// The name did not come first, so the object is read whole.
    Whole,
    /// Until the nesting is back at this depth.
    Arguments(usize),
    Tail,
}

pub enum Step {
    GoesOn,
    Ended,
    /// It is not a call after all. This is the text that came before the current character.
    IsNoCall(String),
}

#[derive(Deserialize)]
struct Object<'a> {
    name: String,
    #[serde(borrow, alias = "parameters")]
    arguments: Option<&'a RawValue>,
}

impl ToolCallParser {
    pub fn new(opening: String, format: CallFormat) -> Self {
        Self {
            format,
            start: opening.len(),
            text: opening,
            phase: Phase::Lead,
            nesting: Nesting::default(),
            converter: None,
            recipient: None,
        }
    }

    pub fn addressed_to(name: String) -> Self {
        Self { recipient: Some(name), ..Self::new(String::new(), CallFormat::Harmony) }
    }

    pub fn is_in_arguments(&self) -> bool {
        matches!(self.phase, Phase::Arguments(_))
    }

    /// The text that would become content if this is not a call. It is empty once this is known to be one.
    pub fn pending_text(&self) -> &str {
        &self.text
    }

    pub fn take(&mut self, character: char, calls: &ToolCallOptions, deltas: &mut Vec<Delta>) -> Step {
        if matches!(self.format, CallFormat::Xml | CallFormat::Gemma) {
            return self.convert(character, calls, deltas);
        }
        let names = &calls.names;
        if self.phase == Phase::Lead && character != '{' {
            return self.take_lead(character);
        }
        let depth_before = self.nesting.depth;
        let depth = self.nesting.take(character);
        match self.phase {
            Phase::Lead if self.format == CallFormat::Named => {
                let head = self.text[self.start..].trim().strip_suffix("[ARGS]");
                let name = head.and_then(|head| head.split("[CALL_ID]").next()).unwrap_or_default().to_owned();
                if !names.contains(&name) {
                    return self.give_up();
                }
                self.begin(name, "{", Phase::Arguments(0), deltas);
            }
            Phase::Lead if self.format == CallFormat::Harmony => {
                let name = self.recipient.take().expect("a header has named it");
                self.begin(name, "{", Phase::Arguments(0), deltas);
            }
            Phase::Lead => {
                (self.start, self.phase) = (self.text.len(), Phase::Head);
                self.text.push(character);
            }
            Phase::Head | Phase::Whole if depth == 0 => {
                // Any JSON answer may have a name, so a bare call needs its arguments too.
                let call = self
                    .read_with("}", names)
                    .filter(|(_, arguments)| arguments.is_some() || self.format != CallFormat::Bare);
                let Some((name, arguments)) = call else { return self.give_up() };
                self.begin(name, arguments.as_deref().unwrap_or("{}"), Phase::Tail, deltas);
            }
            Phase::Head if character == '{' && (depth_before, depth) == (1, 2) => match self.read_with("{ }}", names) {
                Some((name, Some(arguments))) if arguments == "{ }" => {
                    self.begin(name, "{", Phase::Arguments(1), deltas)
                }
                _ => {
                    self.phase = Phase::Whole;
                    self.text.push(character);
                }
            },
            Phase::Head if character == ':' && self.format == CallFormat::Bare && self.has_foreign_key() => {
                return self.give_up();
            }
            Phase::Head | Phase::Whole => self.text.push(character),
            Phase::Arguments(outside) => {
                Delta::Arguments(character.into()).add_to(deltas);
                self.phase = if depth == outside { Phase::Tail } else { self.phase };
            }
            Phase::Tail => {}
        }
        if self.phase == Phase::Tail && depth == 0 { Step::Ended } else { Step::GoesOn }
    }

    fn convert(&mut self, character: char, calls: &ToolCallOptions, deltas: &mut Vec<Delta>) -> Step {
        let mut json = String::new();
        let is_complete = match &mut self.converter {
            Some(Converter::Xml(arguments)) => arguments.take(character, &mut json),
            Some(Converter::Gemma(arguments)) => arguments.take(character, &mut json),
            None => return self.take_name(character, calls, deltas),
        };
        Delta::Arguments(json).add_to(deltas);
        if is_complete { Step::Ended } else { Step::GoesOn }
    }

    /// Reads `<function=f>` or `call:f{`.
    fn take_name(&mut self, character: char, calls: &ToolCallOptions, deltas: &mut Vec<Delta>) -> Step {
        let is_xml = self.format == CallFormat::Xml;
        let (before, after) = if is_xml { ("<function=", '>') } else { ("call:", '{') };
        let head = self.text[self.start..].trim_ascii_start();
        let belongs = match head.strip_prefix(before) {
            Some(name) if character == after => {
                let Some(index) = calls.names.iter().position(|known| known == name) else { return self.give_up() };
                self.converter = Some(match calls.types.get(index) {
                    types if is_xml => Converter::Xml(XmlArguments::new(types.cloned().unwrap_or_default())),
                    _ => Converter::Gemma(GemmaArguments::new()),
                });
                self.begin(calls.names[index].clone(), "{", Phase::Arguments(0), deltas);
                return Step::GoesOn;
            }
            Some(name) => name.len() < NAMED_HEAD_BYTES_MAX && character.is_ascii_graphic() && character != '<',
            None => before[head.len()..].starts_with(character) || head.is_empty() && character.is_ascii_whitespace(),
        };
        if !belongs {
            return self.give_up();
        }
        self.text.push(character);
        Step::GoesOn
    }

    fn take_lead(&mut self, character: char) -> Step {
        let belongs = match self.format {
            CallFormat::Named => self.text.len() - self.start < NAMED_HEAD_BYTES_MAX,
            CallFormat::Listed | CallFormat::Granite | CallFormat::Phi => {
                character.is_ascii_whitespace() || character == '['
            }
            _ => character.is_ascii_whitespace(),
        };
        if !belongs {
            return self.give_up();
        }
        self.text.push(character);
        Step::GoesOn
    }

    /// Whether the key that it has just read shows the object to be an answer, which can then be streamed.
    fn has_foreign_key(&self) -> bool {
        let is_key = self.nesting.depth == 1 && !self.nesting.is_in_string;
        is_key && !BARE_KEYS.iter().any(|key| self.text.trim_end().ends_with(key))
    }

    /// The name and the arguments, if the object so far and this `ending` make a call.
    fn read_with(&self, ending: &str, names: &[String]) -> Option<(String, Option<String>)> {
        let json = [&self.text[self.start..], ending].concat();
        let Object { name, arguments } =
            serde_json::from_str(&json).ok().filter(|call: &Object<'_>| names.contains(&call.name))?;
        // Some models write the object as a string.
        let arguments =
            arguments.map(|raw| serde_json::from_str::<String>(raw.get()).unwrap_or_else(|_| raw.get().into()));
        let is_object =
            |text: &str| serde_json::from_str::<&RawValue>(text).is_ok_and(|raw| raw.get().starts_with('{'));
        match arguments {
            Some(blank) if blank.trim().is_empty() => Some((name, Some("{}".into()))),
            arguments => arguments.as_deref().is_none_or(is_object).then_some((name, arguments)),
        }
    }

    fn begin(&mut self, name: String, arguments: &str, phase: Phase, deltas: &mut Vec<Delta>) {
        deltas.push(Delta::Call(name));
        Delta::Arguments(arguments.into()).add_to(deltas);
        (self.text, self.phase) = (String::new(), phase);
    }

    fn give_up(&mut self) -> Step {
        Step::IsNoCall(std::mem::take(&mut self.text))
    }
}
