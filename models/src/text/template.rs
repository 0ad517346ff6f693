use std::collections::BTreeMap;
use std::io::{self, Write};

use minijinja::{Environment, Error, ErrorKind, Value, context};

use super::Chat;
use super::tools::{self, CallFormat};

const NAME: &str = "chat_template";

/// A template's instructions, for any chat and for each value in it. Real ones need a small fraction of this.
const FUEL: u64 = 100_000;
const FUEL_PER_VALUE: u64 = 1000;
const FUEL_MAX: u64 = 20_000_000;
/// What it may write, beyond some times the chat's own text.
const OUTPUT_BYTES: usize = 1 << 20;
const OUTPUT_GROWTH: usize = 4;
const OUTPUT_BYTES_PER_VALUE: usize = 256;

/// A chat template, with the settings and helpers that transformers gives it.
pub struct Template {
    environment: Environment<'static>,
    pub calls: Option<CallFormat>,
    pub reasons: bool,
}

impl Template {
    pub fn new(source: &str, named_tokens: &BTreeMap<String, String>) -> Result<Self, Error> {
        let mut environment = Environment::new();
        environment.set_trim_blocks(true);
        environment.set_lstrip_blocks(true);
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_function("raise_exception", |message: String| Err::<(), _>(refusal(message)));
        environment.add_function("strftime_now", |format: &str| {
            jiff::fmt::strtime::format(format, &jiff::Zoned::now()).map_err(|error| refusal(error.to_string()))
        });
        environment.add_filter("tojson", super::python_json::to_json);
        environment.add_global("documents", ());
        for (name, token) in named_tokens {
            environment.add_global(name.clone(), token.clone());
        }
        // Jinja reads any line ending as a newline. Its `generation` blocks only mark text for training.
        let mut source = source.replace("\r\n", "\n").replace('\r', "\n");
        for (tag, plain) in [("generation", "if true"), ("endgeneration", "endif")] {
            for (open, close) in [("{%", "%}"), ("{%-", "%}"), ("{%", "-%}"), ("{%-", "-%}")] {
                source = source.replace(&format!("{open} {tag} {close}"), &format!("{open} {plain} {close}"));
            }
        }
        let (calls, reasons) =
            (CallFormat::of_template(&source), source.contains("</think>") || source.contains("<think>"));
        environment.add_template_owned(NAME, source)?;
        Ok(Self { environment, calls, reasons })
    }

    pub fn render(&self, Chat { messages, tools, variables, add_generation_prompt }: Chat) -> Result<String, Error> {
        let (messages, tools) = match self.calls {
            Some(format) => (format.suit(messages), tools),
            None => (tools::spell_out(messages, &tools), Vec::new()),
        };
        let (values, bytes) = measure(messages.iter().chain(&tools).chain(variables.values()));
        let mut environment = self.environment.clone();
        environment.set_fuel(Some(FUEL_MAX.min(FUEL + FUEL_PER_VALUE * values as u64)));
        let room = OUTPUT_BYTES + OUTPUT_GROWTH * bytes + OUTPUT_BYTES_PER_VALUE * values;
        let mut output = Output { text: Vec::new(), room };
        let (tools, variables) = (Some(tools).filter(|tools| !tools.is_empty()), Value::from_serialize(variables));
        let context = context! { messages, add_generation_prompt, tools, ..variables };
        match environment.get_template(NAME)?.render_captured_to(context, &mut output).map(drop) {
            Ok(()) => Ok(String::from_utf8(output.text).expect("a template writes text")),
            Err(error) if error.kind() == ErrorKind::OutOfFuel => Err(refusal("it takes too many steps".into())),
            Err(error) if error.kind() == ErrorKind::WriteFailure => Err(refusal("it writes too much".into())),
            Err(error) => Err(error),
        }
    }
}

struct Output {
    text: Vec<u8>,
    room: usize,
}

impl Write for Output {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.room = self.room.checked_sub(bytes.len()).ok_or(io::ErrorKind::StorageFull)?;
        self.text.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// How many values there are at any depth, and the bytes of their text.
fn measure<'a>(roots: impl Iterator<Item = &'a serde_json::Value>) -> (usize, usize) {
    let (mut pending, mut values, mut bytes) = (Vec::from_iter(roots), 0, 0);
    while let Some(value) = pending.pop() {
        values += 1;
        bytes += value.as_str().map_or(0, str::len);
        pending.extend(value.as_array().into_iter().flatten());
        for (name, value) in value.as_object().into_iter().flatten() {
            bytes += name.len();
            pending.push(value);
        }
    }
    (values, bytes)
}

fn refusal(message: String) -> Error {
    Error::new(ErrorKind::InvalidOperation, message)
}
