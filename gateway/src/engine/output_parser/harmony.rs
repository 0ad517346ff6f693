//! The header of a message in Harmony, such as `<|start|>assistant<|channel|>commentary to=functions.f<|message|>`.

pub const END: &str = "<|end|>";
const MESSAGE: &str = "<|message|>";
const RECIPIENT: &str = "to=";
const BYTES_MAX: usize = 512;

#[derive(Default)]
pub struct Header(String);

/// What the text after a header is.
pub enum Body {
    Reasoning,
    Content,
    Arguments {
        name: String,
    },
    /// There was no header, and this is content.
    Plain(String),
}

impl Header {
    /// `names` are those of the functions that may be called.
    pub fn take(&mut self, character: char, names: &[String]) -> Option<Body> {
        self.0.push(character);
        let text = self.0.trim_ascii_start();
        let may_be_header = ["<|", RECIPIENT].iter().any(|start| text.starts_with(start) || start.starts_with(text));
        if !may_be_header || self.0.len() > BYTES_MAX {
            return Some(Body::Plain(std::mem::take(&mut self.0)));
        }
        text.strip_suffix(MESSAGE)?;
        let recipient = text.split_once(RECIPIENT).and_then(|(_, rest)| rest.split([' ', '<']).next());
        let name = recipient.map(|recipient| recipient.strip_prefix("functions.").unwrap_or(recipient));
        Some(match names.iter().find(|known| Some(known.as_str()) == name) {
            Some(name) => Body::Arguments { name: name.clone() },
            None if text.contains("<|channel|>analysis") => Body::Reasoning,
            None => Body::Content,
        })
    }
}
