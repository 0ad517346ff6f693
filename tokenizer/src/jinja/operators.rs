//! The steps that can make a value larger than those that they were given.

use std::sync::Arc;

use minijinja::value::{Enumerator, Object, ObjectRepr, Rest, ValueKind};
use minijinja::{Environment, Error, FormatStyle, State, Value, format_filter};

use super::limits::{self, VALUE_BYTES};
use super::{python, template_error};

/// They give a part of what they were given, and loops use them on the whole chat.
pub const SELECTING_FILTERS: [&str; 7] = ["attr", "count", "d", "default", "first", "last", "length"];

/// It knows its size, so that adding to it does not measure it again.
#[derive(Debug)]
pub struct List {
    items: Vec<Value>,
    pub bytes: usize,
}

impl Object for List {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Seq
    }

    fn get_value(self: &Arc<Self>, index: &Value) -> Option<Value> {
        self.items.get(index.as_usize()?).cloned()
    }

    fn enumerate(self: &Arc<Self>) -> Enumerator {
        Enumerator::Seq(self.items.len())
    }
}

pub fn add_to(environment: &mut Environment<'_>) {
    environment.add_filter("+", add);
    environment.add_filter("*", multiply);
    environment.add_filter("%", remainder);
    environment.add_filter("~", |left: &Value, right: &Value| add(&python::text(left)?, &python::text(right)?));
    environment.add_filter("?", limits::checked);
    environment.add_filter("{%", |item: &Value| limits::check_time().map(|()| item.clone()));
    environment.add_filter("{{", |value: &Value| {
        let text = python::text(value)?;
        limits::count_written(text.as_str().map_or(0, str::len)).map(|()| text)
    });
    environment.add_filter("|", |state: &State<'_, '_>, arguments: Rest<Value>| {
        let (name, arguments) = arguments.split_last().expect("the name was added");
        filter(state, name.as_str().unwrap_or_default(), arguments)
    });
    // In Python, a key such as a schema's `items` does not hide the method of that name.
    environment.add_filter(".", |state: &State<'_, '_>, arguments: Rest<Value>| {
        let [value, arguments @ .., name] = &arguments[..] else { unreachable!("the name was added to a value") };
        python::method(state, value, name.as_str().unwrap_or_default(), arguments)
    });
    environment.set_unknown_method_callback(|state, value, name, arguments| {
        if value.kind() != ValueKind::String {
            return python::method(state, value, name, arguments);
        }
        let mut operands = [std::slice::from_ref(value), arguments].concat();
        if name == "join" {
            operands.reverse();
        }
        check_growth(name, &operands)?;
        limits::checked(python::method(state, value, name, arguments)?)
    });
}

fn is_list(value: &Value) -> bool {
    matches!(value.kind(), ValueKind::Seq | ValueKind::Iterable)
}

fn add(left: &Value, right: &Value) -> Result<Value, Error> {
    if let Some((left, right)) = left.as_str().zip(right.as_str()) {
        limits::allow(left.len() + right.len())?;
        Ok([left, right].concat().into())
    } else if is_list(left) && is_list(right) {
        let bytes = limits::allow(limits::size(left)? + limits::size(right)?)?;
        Ok(Value::from_object(List { items: left.try_iter()?.chain(right.try_iter()?).collect(), bytes }))
    } else {
        arithmetic('+', left, right, i128::checked_add, |left, right| left + right)
    }
}

fn multiply(left: &Value, right: &Value) -> Result<Value, Error> {
    let repeatable = |(value, _): &(&Value, &Value)| value.as_str().is_some() || is_list(value);
    let Some((value, count)) = [(left, right), (right, left)].into_iter().find(repeatable) else {
        return arithmetic('*', left, right, i128::checked_mul, |left, right| left * right);
    };
    let count = whole(count).ok_or_else(|| unsupported('*', left, right))?;
    let count = usize::try_from(count.max(0)).unwrap_or(usize::MAX);
    if let Some(text) = value.as_str() {
        return limits::allow(text.len().saturating_mul(count)).map(|_| text.repeat(count).into());
    }
    limits::allow(limits::size(value)?.saturating_mul(count))?;
    let items: Vec<_> = value.try_iter()?.collect();
    Ok(items.iter().cycle().take(items.len() * count).cloned().collect())
}

/// As in Python, it has the sign of the divisor, and formats a string.
fn remainder(left: &Value, right: &Value) -> Result<Value, Error> {
    if let Some(format) = left.as_str() {
        let arguments = if is_list(right) { right.try_iter()?.collect() } else { vec![right.clone()] };
        check_growth("format", &[left.clone(), right.clone()])?;
        return format_filter(FormatStyle::Printf, format, &arguments).map(Value::from);
    }
    let of_whole = |left: i128, right| left.checked_rem(right)?.checked_add(right)?.checked_rem(right);
    arithmetic('%', left, right, of_whole, |left, right| left - right * (left / right).floor())
}

fn arithmetic(
    sign: char,
    left: &Value,
    right: &Value,
    of_whole: fn(i128, i128) -> Option<i128>,
    of_real: fn(f64, f64) -> f64,
) -> Result<Value, Error> {
    let real = |value: &Value| whole(value).map(|whole| whole as f64).or_else(|| f64::try_from(value.clone()).ok());
    let result = match whole(left).zip(whole(right)) {
        Some((left, right)) => of_whole(left, right).map(|wide| i64::try_from(wide).map_or(wide.into(), Value::from)),
        None => real(left).zip(real(right)).map(|(left, right)| of_real(left, right).into()),
    };
    result.ok_or_else(|| unsupported(sign, left, right))
}

fn whole(value: &Value) -> Option<i128> {
    match value.kind() {
        ValueKind::Bool => Some(value.is_true().into()),
        _ if value.is_integer() => value.clone().try_into().ok(),
        _ => None,
    }
}

fn unsupported(sign: char, left: &Value, right: &Value) -> Error {
    template_error(format!("cannot work out {} {sign} {}", left.kind(), right.kind()))
}

fn filter(state: &State<'_, '_>, name: &str, arguments: &[Value]) -> Result<Value, Error> {
    // A namespace may have grown since it was put into one of them.
    arguments.iter().try_for_each(|argument| limits::size(argument).map(drop))?;
    if let ("map", [items, inner, rest @ ..]) = (name, arguments)
        && let Some(inner) = inner.as_str()
    {
        let mut bytes = 0;
        let apply = |item| {
            let result = filter(state, inner, &[&[item], rest].concat())?;
            bytes = limits::allow(bytes + limits::size(&result)?)?;
            Ok(result)
        };
        return items.try_iter()?.map(apply).collect();
    }
    check_growth(name, arguments)?;
    match state.apply_filter(name, arguments) {
        Err(error) if error.kind() == minijinja::ErrorKind::UnknownFilter => {
            Err(template_error(format!("the filter {name} is unknown")))
        }
        result => limits::checked(result?),
    }
}

/// For the filters and methods that multiply one operand by another, where a check of the result would be too late.
fn check_growth(name: &str, operands: &[Value]) -> Result<(), Error> {
    let Some((subject, rest)) = operands.split_first() else { return Ok(()) };
    // By position or by name.
    let options = || {
        let named = rest.iter().filter(|value| value.is_kwargs()).filter_map(|map| map.as_object()?.try_iter_pairs());
        rest.iter().filter(|value| !value.is_kwargs()).cloned().chain(named.flatten().map(|(_, value)| value))
    };
    let largest_number = || options().filter_map(|option| option.as_usize()).max().unwrap_or(0);
    let longest_text = || options().filter_map(|option| option.as_str().map(str::len)).max().unwrap_or(0);
    let (times, bytes) = match (name, rest) {
        ("replace", [from, to, ..]) => (subject.to_string().matches(&from.to_string()).count(), to.to_string().len()),
        ("join", _) => (subject.try_iter().map_or(0, Iterator::count), longest_text()),
        ("indent", _) => (subject.to_string().lines().count().max(1), largest_number()),
        ("batch" | "slice", _) => (largest_number(), VALUE_BYTES),
        ("format", _) => {
            let format = subject.to_string();
            let widths = format.split(|character: char| !character.is_ascii_digit()).filter_map(|n| n.parse().ok());
            let arguments = rest.iter().map(limits::size).sum::<Result<usize, _>>()?;
            (format.matches(['%', '{']).count(), arguments.saturating_add(widths.max().unwrap_or(0)))
        }
        _ => return Ok(()),
    };
    limits::allow(times.saturating_mul(bytes)).map(drop)
}
