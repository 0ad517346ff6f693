//! An architecture's settings. Any that nothing has asked for may change the answers, and is refused.

use std::cell::RefCell;
use std::collections::HashSet;

use anyhow::{Context, Result, bail, ensure};

use super::header::{Header, Setting, Value};

pub struct Settings<'a> {
    pub header: &'a Header,
    architecture: &'a str,
    known: RefCell<HashSet<String>>,
}

impl<'a> Settings<'a> {
    pub fn new(header: &'a Header, architecture: &'a str) -> Self {
        Self { header, architecture, known: RefCell::default() }
    }

    fn key(&self, name: &str) -> String {
        let key = format!("{}.{name}", self.architecture);
        self.known.borrow_mut().insert(key.clone());
        key
    }

    pub fn find<T: Setting<'a>>(&self, name: &str) -> Result<Option<T>> {
        self.header.find(&self.key(name))
    }

    pub fn get<T: Setting<'a>>(&self, name: &str) -> Result<T> {
        self.header.get(&self.key(name))
    }

    /// For a size that is 0 or absent if the model lacks that part.
    pub fn find_positive(&self, name: &str) -> Result<Option<usize>> {
        Ok(self.find(name)?.filter(|&size| size > 0))
    }

    /// A file has one value for all layers, or an array.
    pub fn find_by_layer<T: Setting<'a>>(&self, name: &str, layers: usize) -> Result<Option<Vec<T>>> {
        let key = self.key(name);
        let Some(value) = self.header.settings.get(&key) else { return Ok(None) };
        let of_layer = |layer: usize| match value {
            Value::Array(values) => values.get(layer).with_context(|| format!("{key} lacks layer {layer}"))?.to(&key),
            value => value.to(&key),
        };
        (0..layers).map(of_layer).collect::<Result<_>>().map(Some)
    }

    /// The size that all of these layers have. `None` if there is no such setting or layer.
    pub fn find_common(&self, name: &str, layers: impl Iterator<Item = usize> + Clone) -> Result<Option<usize>> {
        let count = layers.clone().max().map_or(0, |last| last + 1);
        let Some(sizes) = self.find_by_layer::<usize>(name, count)? else { return Ok(None) };
        let mut sizes = layers.map(|layer| sizes[layer]);
        let first = sizes.next();
        ensure!(sizes.all(|size| Some(size) == first), "its value of {} differs between layers", self.key(name));
        Ok(first)
    }

    /// If the file has the setting, it must have one of these values.
    pub fn expect<T: Setting<'a> + PartialEq>(&self, name: &str, values: &[T]) -> Result<()> {
        let is_usual = self.find(name)?.is_none_or(|value| values.contains(&value));
        ensure!(is_usual, "its value of {} is not supported", self.key(name));
        Ok(())
    }

    pub fn ignore(&self, names: &[&str]) {
        names.iter().for_each(|name| drop(self.key(name)));
    }

    pub fn refuse_the_rest(self) -> Result<()> {
        let (known, prefix) = (self.known.into_inner(), format!("{}.", self.architecture));
        match self.header.settings.keys().find(|&key| key.starts_with(&prefix) && !known.contains(key)) {
            Some(key) => bail!("it has the setting {key}, which is not supported"),
            None => Ok(()),
        }
    }
}
