//! The settings and the list of tensors at the start of the file.

use std::collections::BTreeMap;
use std::io::Read;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use bytesize::ByteSize;

use super::tensor_type::TensorType;
use crate::files::OpenFile;

/// The largest vocabularies in use take about 16 MB. Parsing a hostile header takes 32 times its size.
pub const HEADER_MAX: ByteSize = ByteSize::mib(32);
const RANK_MAX: u32 = 4;
/// In all parts together. The largest models have about 2,000.
const TENSORS_MAX: usize = 1 << 16;

pub struct Header {
    pub settings: BTreeMap<String, Value>,
    pub tensors: BTreeMap<String, StoredTensor>,
}

pub enum Value {
    Integer(i64),
    Float(f64),
    Bool(bool),
    String(String),
    Array(Vec<Value>),
}

/// It has at least one value.
#[derive(Clone)]
pub struct StoredTensor {
    pub kind: TensorType,
    /// The slowest dimension first.
    pub shape: Vec<usize>,
    pub file: Arc<OpenFile>,
    pub offset: u64,
    pub row_bytes: usize,
}

/// A tensor's name, shape, type and offset, as the file states them.
type Entry = (String, Vec<usize>, u32, u64);

impl Header {
    /// Of one of a model's parts, counted from 0. The file may end after it.
    pub fn read(file: &Arc<OpenFile>, part: usize, parts: usize) -> Result<Self> {
        let mut start = Vec::new();
        (&file.file).take(HEADER_MAX.0).read_to_end(&mut start)?;
        ensure!(!start.starts_with(b"version "), "it is a Git LFS pointer; run `git lfs pull` to get the weights");
        let mut parser = Parser { rest: start.strip_prefix(b"GGUF").context("it is not a GGUF file")?, version: 0 };
        let (settings, entries) =
            parser.header().with_context(|| format!("its header is damaged, truncated or larger than {HEADER_MAX}"))?;
        let mut header = Self { settings, tensors: BTreeMap::new() };
        header.check_place(part, parts)?;
        let alignment = header.find::<usize>("general.alignment")?.unwrap_or(32);
        ensure!(alignment.is_power_of_two(), "its general.alignment is {alignment}, which is no power of two");
        let data_start = (start.len() - parser.rest.len()).next_multiple_of(alignment) as u64;
        for (name, shape, kind, offset) in entries {
            let kind = TensorType::of_number(kind)?;
            let &width = shape.last().with_context(|| format!("{name} has no shape"))?;
            ensure!(!shape.contains(&0), "{name} is empty");
            let (block_values, block_bytes) = kind.block();
            ensure!(width.is_multiple_of(block_values), "the rows of {name} are not whole blocks of {kind:?}");
            let row_bytes = (width / block_values).saturating_mul(block_bytes);
            let (file, offset) = (Arc::clone(file), offset.saturating_add(data_start));
            header.tensors.insert(name, StoredTensor { kind, shape, file, offset, row_bytes });
        }
        Ok(header)
    }

    fn check_place(&self, part: usize, parts: usize) -> Result<()> {
        let count = self.find::<usize>("split.count")?.unwrap_or(1).max(1);
        let number = self.find::<usize>("split.no")?.filter(|_| count > 1).unwrap_or(0) + 1;
        ensure!(
            count == 1 || (number, count) == (part + 1, parts),
            "it is one of {count} parts, so its name must end in -{number:05}-of-{count:05}.gguf"
        );
        ensure!(count == parts, "its name says that it is one of {parts} parts, but it is a whole model");
        Ok(())
    }

    /// Checks that the file holds all of its tensors.
    pub fn within_file(self) -> Result<Self> {
        let Some(any) = self.tensors.values().next() else { return Ok(self) };
        let file_bytes = any.file.file.metadata()?.len();
        for (name, StoredTensor { shape, offset, row_bytes, .. }) in &self.tensors {
            let bytes = shape.iter().rev().skip(1).fold(*row_bytes, |bytes, &rows| bytes.saturating_mul(rows));
            let is_there = offset.saturating_add(bytes as u64) <= file_bytes;
            ensure!(is_there, "the file is truncated: it has {file_bytes} bytes, and {name} lies beyond them");
        }
        Ok(self)
    }

    /// Only the first part has the model's settings.
    pub fn add_part(&mut self, part: Self) -> Result<()> {
        for (name, tensor) in part.tensors {
            ensure!(!self.tensors.contains_key(&name), "it has the tensor {name}, which an earlier part has too");
            self.tensors.insert(name, tensor);
        }
        ensure!(self.tensors.len() <= TENSORS_MAX, "the parts have over {TENSORS_MAX} tensors");
        Ok(())
    }

    pub fn find<'a, T: Setting<'a>>(&'a self, key: &str) -> Result<Option<T>> {
        self.settings.get(key).map(|value| value.to(key)).transpose()
    }

    pub fn get<'a, T: Setting<'a>>(&'a self, key: &str) -> Result<T> {
        self.find(key)?.with_context(|| format!("it lacks the setting {key}"))
    }

    pub fn list<'a, T: Setting<'a>>(&'a self, key: &str) -> Result<Vec<T>> {
        self.get::<&[Value]>(key)?.iter().map(|value| value.to(key)).collect()
    }
}

struct Parser<'a> {
    rest: &'a [u8],
    version: u32,
}

impl Parser<'_> {
    fn header(&mut self) -> Result<(BTreeMap<String, Value>, Vec<Entry>)> {
        self.version = self.word()?;
        ensure!((1..=3).contains(&self.version), "its version is {}", self.version);
        let (tensors, settings) = (self.length()?, self.length()?);
        let settings = (0..settings).map(|_| {
            let (key, kind) = (self.string()?, self.word()?);
            Ok((key, self.value(kind)?))
        });
        let settings = settings.collect::<Result<_>>()?;
        Ok((settings, (0..tensors).map(|_| self.entry()).collect::<Result<_>>()?))
    }

    fn entry(&mut self) -> Result<Entry> {
        let (name, rank) = (self.string()?, self.word()?);
        ensure!(rank <= RANK_MAX, "{name} has {rank} dimensions");
        let mut shape = (0..rank).map(|_| self.length()).collect::<Result<Vec<_>>>()?;
        shape.reverse();
        Ok((name, shape, self.word()?, u64::from_le_bytes(self.bytes()?)))
    }

    fn value(&mut self, kind: u32) -> Result<Value> {
        const ARRAY: u32 = 9;
        Ok(match kind {
            0 => Value::Integer(u8::from_le_bytes(self.bytes()?).into()),
            1 => Value::Integer(i8::from_le_bytes(self.bytes()?).into()),
            2 => Value::Integer(u16::from_le_bytes(self.bytes()?).into()),
            3 => Value::Integer(i16::from_le_bytes(self.bytes()?).into()),
            4 => Value::Integer(self.word()?.into()),
            5 => Value::Integer(i32::from_le_bytes(self.bytes()?).into()),
            6 => Value::Float(f32::from_le_bytes(self.bytes()?).into()),
            7 => Value::Bool(self.bytes()? != [0]),
            8 => Value::String(self.string()?),
            ARRAY => {
                let (kind, length) = (self.word()?, self.length()?);
                ensure!(kind != ARRAY, "it has an array of arrays");
                Value::Array((0..length).map(|_| self.value(kind)).collect::<Result<_>>()?)
            }
            10 => Value::Integer(u64::from_le_bytes(self.bytes()?).try_into().unwrap_or(i64::MAX)),
            11 => Value::Integer(i64::from_le_bytes(self.bytes()?)),
            12 => Value::Float(f64::from_le_bytes(self.bytes()?)),
            _ => bail!("it has a setting of the unknown type {kind}"),
        })
    }

    fn string(&mut self) -> Result<String> {
        let length = self.length()?;
        Ok(String::from_utf8_lossy(self.rest.split_off(..length).context("it ends within a string")?).into())
    }

    fn length(&mut self) -> Result<usize> {
        Ok(if self.version == 1 { self.word()? as usize } else { u64::from_le_bytes(self.bytes()?).try_into()? })
    }

    fn word(&mut self) -> Result<u32> {
        self.bytes().map(u32::from_le_bytes)
    }

    fn bytes<const N: usize>(&mut self) -> Result<[u8; N]> {
        Ok(self.rest.split_off(..N).context("it ends within a number")?.try_into()?)
    }
}

impl Value {
    pub fn to<'a, T: Setting<'a>>(&'a self, key: &str) -> Result<T> {
        T::of(self).with_context(|| {
            let kind = match self {
                Self::Integer(_) => "Integer",
                Self::Float(_) => "Float",
                Self::Bool(_) => "Bool",
                Self::String(_) => "String",
                Self::Array(_) => "Array",
            };
            format!("the setting {key} has an unexpected {kind}")
        })
    }
}

pub trait Setting<'a>: Sized {
    fn of(value: &'a Value) -> Option<Self>;
}

impl Setting<'_> for usize {
    /// Sizes fit 32 bits, so that their products cannot overflow.
    fn of(value: &Value) -> Option<Self> {
        if let Value::Integer(number) = *value { u32::try_from(number).ok().map(|size| size as usize) } else { None }
    }
}

impl Setting<'_> for f32 {
    fn of(value: &Value) -> Option<Self> {
        if let Value::Float(number) = *value { Some(number as f32).filter(|number| !number.is_nan()) } else { None }
    }
}

impl Setting<'_> for bool {
    fn of(value: &Value) -> Option<Self> {
        match *value {
            Value::Bool(flag) => Some(flag),
            Value::Integer(number @ (0 | 1)) => Some(number == 1),
            _ => None,
        }
    }
}

impl<'a> Setting<'a> for &'a str {
    fn of(value: &'a Value) -> Option<Self> {
        if let Value::String(text) = value { Some(text) } else { None }
    }
}

impl<'a> Setting<'a> for &'a [Value] {
    fn of(value: &'a Value) -> Option<Self> {
        if let Value::Array(values) = value { Some(values) } else { None }
    }
}

impl<'a> Setting<'a> for &'a Value {
    fn of(value: &'a Value) -> Option<Self> {
        Some(value)
    }
}
