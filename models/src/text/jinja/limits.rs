//! The sizes that the template on this thread may reach.

use std::cell::Cell;

use minijinja::value::ValueKind;
use minijinja::{Error, Value};

use super::operators::List;
use super::refusal;

pub const WRITES_TOO_MUCH: &str = "it writes too much";
/// What a value counts besides its text.
pub const VALUE_BYTES: usize = 8;
/// Above what a request's JSON may have. A namespace that holds itself would go on for ever.
const DEPTH_MAX: usize = 160;
/// Text counts again each time that a macro or a `set` block passes it on.
const WRITES_PER_BYTE: usize = 4;
const SMALL_BYTES: usize = 4096;

thread_local! {
    static BYTES_MAX: Cell<usize> = const { Cell::new(0) };
    static WRITABLE_BYTES: Cell<usize> = const { Cell::new(0) };
}

pub fn begin(bytes_max: usize) {
    BYTES_MAX.set(bytes_max);
    WRITABLE_BYTES.set(bytes_max * WRITES_PER_BYTE);
}

pub fn count_written(bytes: usize) -> Result<(), Error> {
    WRITABLE_BYTES.set(WRITABLE_BYTES.get().checked_sub(bytes).ok_or_else(|| refusal(WRITES_TOO_MUCH))?);
    Ok(())
}

pub fn allow(bytes: usize) -> Result<usize, Error> {
    if bytes <= BYTES_MAX.get() { Ok(bytes) } else { Err(too_large()) }
}

pub fn allow_depth(depth: usize) -> Result<(), Error> {
    if depth <= DEPTH_MAX { Ok(()) } else { Err(too_large()) }
}

/// Its size, in which a shared part counts each time that it occurs. Fails as soon as that is too large.
pub fn size(value: &Value) -> Result<usize, Error> {
    let mut left = BYTES_MAX.get();
    subtract(value, &mut left, 0).ok_or_else(too_large)?;
    Ok(BYTES_MAX.get() - left)
}

pub fn checked(value: Value) -> Result<Value, Error> {
    size(&value).map(|_| value)
}

pub fn is_small(value: &Value) -> bool {
    subtract(value, &mut { SMALL_BYTES }, 0).is_some()
}

fn subtract(value: &Value, left: &mut usize, depth: usize) -> Option<()> {
    if let Some(list) = value.downcast_object_ref::<List>() {
        *left = left.checked_sub(list.bytes)?;
        return Some(());
    }
    *left = left.checked_sub(VALUE_BYTES + value.as_str().map_or(0, str::len))?;
    let mut inner = |value: Value| subtract(&value, left, depth + 1);
    match value.kind() {
        _ if depth > DEPTH_MAX => None,
        ValueKind::Seq | ValueKind::Iterable => value.try_iter().into_iter().flatten().try_for_each(inner),
        ValueKind::Map => {
            let mut pairs = value.as_object().and_then(|map| map.try_iter_pairs()).into_iter().flatten();
            pairs.try_for_each(|(key, value)| inner(key).and_then(|()| inner(value)))
        }
        _ => Some(()),
    }
}

fn too_large() -> Error {
    refusal("it builds a value that is too large")
}
