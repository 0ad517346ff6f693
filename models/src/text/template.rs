use std::collections::BTreeMap;

use minijinja::{Environment, Error, ErrorKind, context};

const NAME: &str = "chat_template";

/// A chat template, with the settings and helpers that transformers gives it.
pub struct Template(Environment<'static>);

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
        environment.add_template_owned(NAME, source)?;
        Ok(Self(environment))
    }

    pub fn render(&self, messages: &[serde_json::Value]) -> Result<String, Error> {
        self.0
            .get_template(NAME)?
            .render(context! { messages, add_generation_prompt => true, tools => (), documents => () })
    }
}

fn refusal(message: String) -> Error {
    Error::new(ErrorKind::InvalidOperation, message)
}
