//! The settings and the list of tensors at the start of the file.

use std::fs::File;
use std::io::{Cursor, Read};

use anyhow::{Context, Result, anyhow, ensure};
use bytesize::ByteSize;
use candle_core::quantized::gguf_file::{Content, Value};

/// The largest vocabularies in use take about 16 MB. Parsing a hostile header takes 32 times its size.
const HEADER_MAX: ByteSize = ByteSize::mib(32);
pub const SUPPORTED_TYPES: &str = "F32, F16, BF16, Q8_0, Q5_0, Q5_1, Q4_0, Q4_1 and Q2_K to Q6_K are";

/// The tensor types that candle does not know, by their numbers.
#[rustfmt::skip]
const OTHER_TYPES: [(&str, &str); 18] = [
    ("16", "IQ2_XXS"), ("17", "IQ2_XS"), ("18", "IQ3_XXS"), ("19", "IQ1_S"), ("20", "IQ4_NL"), ("21", "IQ3_S"),
    ("22", "IQ2_S"), ("23", "IQ4_XS"), ("24", "I8"), ("25", "I16"), ("26", "I32"), ("27", "I64"), ("28", "F64"),
    ("29", "IQ1_M"), ("34", "TQ1_0"), ("35", "TQ2_0"), ("39", "MXFP4"), ("133", "Q6_0"),
];

pub struct Header(pub Content);

impl Header {
    pub fn read(file: &File) -> Result<Self> {
        let mut start = Vec::new();
        file.take(HEADER_MAX.0).read_to_end(&mut start)?;
        ensure!(!start.starts_with(b"version "), "it is a Git LFS pointer; run `git lfs pull` to get the weights");
        ensure!(start.starts_with(b"GGUF"), "it is not a GGUF file");
        // Candle divides by the alignment that the file states.
        let content = std::panic::catch_unwind(|| Content::read(&mut Cursor::new(start)));
        content.ok().context("its header is damaged; general.alignment may be 0")?.map(Self).map_err(|error| {
            // A backtrace may follow the first line.
            let error = error.to_string().lines().take(1).collect::<String>();
            let Some(number) = error.strip_prefix("unknown dtype for tensor ") else {
                return anyhow!("its header is damaged, truncated or larger than {HEADER_MAX}: {error}");
            };
            let name = OTHER_TYPES.iter().find(|&&(known, _)| known == number).map_or(number, |&(_, name)| name);
            anyhow!("the tensor type {name} is not supported; {SUPPORTED_TYPES}")
        })
    }

    pub fn find<'a, T: Setting<'a>>(&'a self, key: &str) -> Result<Option<T>> {
        self.0.metadata.get(key).map(|value| convert(key, value)).transpose()
    }

    pub fn get<'a, T: Setting<'a>>(&'a self, key: &str) -> Result<T> {
        self.find(key)?.with_context(|| format!("it lacks the setting {key}"))
    }

    pub fn list<'a, T: Setting<'a>>(&'a self, key: &str) -> Result<Vec<T>> {
        self.get::<&[Value]>(key)?.iter().map(|value| convert(key, value)).collect()
    }
}

fn convert<'a, T: Setting<'a>>(key: &str, value: &'a Value) -> Result<T> {
    T::of(value).with_context(|| format!("the setting {key} has an unexpected {:?}", value.value_type()))
}

pub trait Setting<'a>: Sized {
    fn of(value: &'a Value) -> Option<Self>;
}

impl Setting<'_> for usize {
    fn of(value: &Value) -> Option<Self> {
        match *value {
            Value::I32(number) => number.try_into().ok(),
            _ => value.to_u64().ok()?.try_into().ok(),
        }
    }
}

impl Setting<'_> for f32 {
    fn of(value: &Value) -> Option<Self> {
        value.to_f32().ok()
    }
}

impl Setting<'_> for bool {
    fn of(value: &Value) -> Option<Self> {
        value.to_bool().ok()
    }
}

impl<'a> Setting<'a> for &'a str {
    fn of(value: &'a Value) -> Option<Self> {
        value.to_string().ok().map(String::as_str)
    }
}

impl<'a> Setting<'a> for &'a [Value] {
    fn of(value: &'a Value) -> Option<Self> {
        value.to_vec().ok().map(Vec::as_slice)
    }
}
