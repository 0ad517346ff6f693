use std::collections::HashMap;
use std::fmt::Display;
use std::ops::RangeInclusive;

use bytesize::ByteSize;
use serde::Deserialize;
use serde_json::value::RawValue;

use crate::error::ApiError;

/// A JSON object whose fields are parsed one by one, so that an error names its field. `null` counts as absent.
pub struct Fields<'a> {
    /// The path from the body to this object, such as `messages[2].`
    path: String,
    values: HashMap<String, &'a RawValue>,
}

impl<'a> Fields<'a> {
    pub fn of_body(body: &'a [u8]) -> Result<Self, ApiError> {
        // Windows tools write a byte-order mark into files that are then sent as they are.
        let body = body.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(body);
        let values = serde_json::from_slice(body).map_err(|error| match error.is_data() {
            true => ApiError::Malformed("the request body must be a JSON object".into()),
            false => ApiError::Malformed(format!("the request body is not valid JSON in UTF-8: {error}")),
        });
        Ok(Self { path: String::new(), values: values? })
    }

    pub fn nested(param: &str, value: &'a RawValue) -> Result<Self, ApiError> {
        let values = serde_json::from_str(value.get()).map_err(|_| ApiError::invalid(param, "must be an object"))?;
        Ok(Self { path: format!("{param}."), values })
    }

    pub fn object(&self, name: &str) -> Result<Option<Self>, ApiError> {
        self.raw(name).map(|value| Self::nested(&self.param(name), value)).transpose()
    }

    pub fn require_object(&self, name: &str) -> Result<Self, ApiError> {
        self.object(name)?.ok_or_else(|| ApiError::missing(self.param(name)))
    }

    /// The objects of a list, each parsed only when its turn comes.
    pub fn objects(
        &self,
        name: &str,
        count_max: usize,
    ) -> Result<impl Iterator<Item = Result<Self, ApiError>> + use<'a>, ApiError> {
        let (param, values) = (self.param(name), self.get::<Vec<&RawValue>>(name)?.unwrap_or_default());
        if values.len() > count_max {
            return Err(self.invalid(name, format!("may have at most {count_max} entries")));
        }
        Ok(values.into_iter().enumerate().map(move |(index, value)| Self::nested(&format!("{param}[{index}]"), value)))
    }

    /// A string, or a list of parts whose texts are joined with newlines.
    pub fn text(
        &self,
        name: &str,
        mut of_part: impl FnMut(&Self) -> Result<String, ApiError>,
    ) -> Result<String, ApiError> {
        if !self.starts_with(name, '[') {
            return self.require(name);
        }
        Ok(self.objects(name, usize::MAX)?.map(|part| of_part(&part?)).collect::<Result<Vec<_>, _>>()?.join("\n"))
    }

    /// Refuses a field that is too large to parse whole, which can take seventy times its size.
    pub fn limit_size(&self, name: &str, size_max: ByteSize) -> Result<(), ApiError> {
        match self.raw(name) {
            Some(value) if value.get().len() as u64 > size_max.0 => {
                Err(self.invalid(name, format!("is larger than {size_max}")))
            }
            _ => Ok(()),
        }
    }

    pub fn starts_with(&self, name: &str, character: char) -> bool {
        self.raw(name).is_some_and(|value| value.get().starts_with(character))
    }

    pub fn param(&self, name: &str) -> String {
        format!("{}{name}", self.path)
    }

    pub fn invalid(&self, name: &str, problem: impl ToString) -> ApiError {
        ApiError::invalid(self.param(name), problem)
    }

    pub fn raw(&self, name: &str) -> Option<&'a RawValue> {
        self.values.get(name).copied().filter(|value| value.get() != "null")
    }

    pub fn get<T: Deserialize<'a>>(&self, name: &str) -> Result<Option<T>, ApiError> {
        self.raw(name).map(|value| serde_json::from_str(value.get())).transpose().map_err(|error| {
            // The error's line and column are left out. They count from the start of the field, which would mislead.
            let error = error.to_string();
            self.invalid(name, error.rsplit_once(" at line ").map_or(&*error, |(problem, _)| problem))
        })
    }

    pub fn require<T: Deserialize<'a>>(&self, name: &str) -> Result<T, ApiError> {
        self.get(name)?.ok_or_else(|| ApiError::missing(self.param(name)))
    }

    pub fn flag(&self, name: &str) -> Result<bool, ApiError> {
        self.get(name).map(Option::unwrap_or_default)
    }

    pub fn within<T>(&self, name: &str, range: RangeInclusive<T>) -> Result<Option<T>, ApiError>
    where
        T: Deserialize<'a> + PartialOrd + Display,
    {
        match self.get(name)? {
            Some(value) if !range.contains(&value) => {
                Err(self.invalid(name, format!("must be from {} to {}, but is {value}", range.start(), range.end())))
            }
            value => Ok(value),
        }
    }

    /// Refuses a field that we know but do not support, unless its JSON is one of the `harmless` values.
    pub fn unsupported(&self, name: &str, harmless: &[&str]) -> Result<(), ApiError> {
        let Some(value) = self.raw(name) else { return Ok(()) };
        let value: String = value.get().split_whitespace().collect();
        match harmless {
            _ if harmless.contains(&value.as_str()) => Ok(()),
            [] => Err(self.invalid(name, "is not supported")),
            _ => Err(self.invalid(name, format!("is not supported, except as {}", harmless.join(" or ")))),
        }
    }
}
