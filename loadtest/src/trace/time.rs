//! The times of a trace's rows, however they are spelled.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use jiff::civil::{Date, Time};
use jiff::fmt::strtime::BrokenDownTime;
use jiff::tz::Offset;
use jiff::{SignedDuration, Timestamp};

use super::{Record, quoted};

/// A row this far from the others is a slip, and would make a run wait for ever.
const SPAN_DAYS_MAX: u64 = 300;

/// Where the year, the month and the day are in a date.
type Order = [usize; 3];
const YEAR_FIRST: Order = [0, 1, 2];
const DAY_FIRST: Order = [2, 1, 0];
const MONTH_FIRST: Order = [2, 0, 1];

struct Moment {
    since_epoch: SignedDuration,
    zone: Option<Offset>,
}

/// Reads the whole file with each order of day, month and year. Those that fit it must agree on the rows' distances.
pub fn from_earliest(records: &[Record]) -> Result<Vec<Duration>> {
    let mut readings = Vec::new();
    let mut furthest: Option<(usize, anyhow::Error)> = None;
    for order in [YEAR_FIRST, DAY_FIRST, MONTH_FIRST] {
        let moments = records.iter().map(|record| moment(record, order).map_err(|error| (record.line, error)));
        match moments.collect::<Result<Vec<_>, _>>() {
            Ok(moments) => readings.push(moments),
            // The order that got furthest is the file's, and the row that stopped it is the bad one.
            Err(stop) => furthest = furthest.into_iter().chain([stop]).max_by_key(|&(line, _)| line),
        }
    }
    let Some((moments, others)) = readings.split_first() else {
        let (line, error) = furthest.expect("each order gave a reading or an error");
        return Err(error.context(format!("line {line}")));
    };

    let from_first = |moments: &[Moment], row: usize| moments[row].since_epoch - moments[0].since_epoch;
    let is_shifted = |moment: &Moment| moment.zone.is_some_and(|zone| zone != Offset::UTC);
    let has_shifts = moments.iter().any(is_shifted);
    for (row, Record { line, time, .. }) in records.iter().enumerate() {
        let distance = from_first(moments, row);
        let problem = if others.iter().any(|other| from_first(other, row) != distance) {
            "could have its day, month and year in more than one order; write dates as YYYY-MM-DD".into()
        } else if has_shifts && moments[row].zone.is_none() {
            "has no time zone, though other rows have one".into()
        } else if distance.unsigned_abs().as_secs() > SPAN_DAYS_MAX * 86_400 {
            format!("is more than {SPAN_DAYS_MAX} days from line {}", records[0].line)
        } else {
            continue;
        };
        bail!("line {line}: the timestamp {} {problem}", quoted(time));
    }
    let earliest = moments.iter().map(|moment| moment.since_epoch).min().unwrap_or_default();
    Ok(moments.iter().map(|moment| (moment.since_epoch - earliest).unsigned_abs()).collect())
}

fn moment(record: &Record, order: Order) -> Result<Moment> {
    let text = &record.time;
    if let Ok(number) = text.parse() {
        return counted(number, record.time_unit).map_err(|error| anyhow!("the timestamp {} {error}", quoted(text)));
    }
    let example = if record.time_unit.is_some() { "a number, nor a date and time" } else { "a date and time" };
    dated(text, order)
        .with_context(|| format!("the timestamp {} is not {example} like 2024-01-31 18:15:46.68", quoted(text)))
}

fn counted(number: f64, unit: Option<Duration>) -> Result<Moment> {
    ensure!((0.0..1e14).contains(&number), "is out of range");
    let unit = match unit {
        Some(unit) => unit,
        // Unix times from 2001 to 2096 show their unit by their size.
        None if (1e9..4e9).contains(&number) => Duration::from_secs(1),
        None if (1e12..4e12).contains(&number) => Duration::from_millis(1),
        None => bail!("has no unit; write a date and time, or name the column timestamp_s or timestamp_ms"),
    };
    // The whole part is kept apart, because a float has too few digits for the nanoseconds since 1970.
    let nanoseconds = number as i128 * unit.as_nanos() as i128 + unit.mul_f64(number.fract()).as_nanos() as i128;
    Ok(Moment { since_epoch: SignedDuration::from_nanos_i128(nanoseconds), zone: None })
}

/// A time without a zone is read as UTC, so that the reader's own zone cannot change a trace.
fn dated(text: &str, order: Order) -> Option<Moment> {
    let text = text.to_uppercase();
    let date_bytes = text[..text.find(':')?].trim_end_matches(|c: char| c.is_ascii_digit()).len();
    let (date, (time, zone)) = (date(text[..date_bytes].trim_end_matches('T'), order)?, time(&text[date_bytes..])?);
    let timestamp = zone.unwrap_or(Offset::UTC).to_timestamp(date.to_datetime(time)).ok()?;
    Some(Moment { since_epoch: timestamp.duration_since(Timestamp::UNIX_EPOCH), zone })
}

fn date(text: &str, order: Order) -> Option<Date> {
    let is_name = |part: &str| part.starts_with(|c: char| c.is_ascii_alphabetic());
    let parts: Vec<_> = text.split(|c: char| !c.is_ascii_alphanumeric()).filter(|part| !part.is_empty()).collect();
    let parts = match parts[..] {
        [digits] if digits.len() == 8 => [&digits[..4], &digits[4..6], &digits[6..]],
        [weekday, first, second, third] if is_name(weekday) => [first, second, third],
        _ => parts.try_into().ok()?,
    };
    let order = match parts {
        [year, ..] if year.len() == 4 && !is_name(year) => YEAR_FIRST,
        [month, ..] if is_name(month) => MONTH_FIRST,
        [_, month, year] if is_name(month) && year.len() == 4 => DAY_FIRST,
        _ => order,
    };
    let [year, month, day] = order.map(|place| parts[place]);
    let year_form = [(2, "%y"), (4, "%Y")].into_iter().find(|&(digits, _)| digits == year.len())?.1;
    let (month_form, month) = if is_name(month) { ("%b", month.get(..3)?) } else { ("%m", month) };
    Date::strptime(format!("{year_form} {month_form} %d"), format!("{year} {month} {day}")).ok()
}

fn time(text: &str) -> Option<(Time, Option<Offset>)> {
    let text = text.split_whitespace().collect::<String>().replace(',', ".");
    let in_utc = ["Z", "UTC", "GMT"].into_iter().find_map(|name| text.strip_suffix(name));
    let clocks: &[_] = if text.contains("AM") || text.contains("PM") {
        &["%I:%M:%S%.f%p", "%I:%M%p"]
    } else {
        &["%H:%M:%S%.f", "%H:%M"]
    };
    let mut forms = clocks.iter().flat_map(|clock| ["", "%:z", "%z", "%:::z"].map(|zone| format!("{clock}{zone}")));
    let parsed = forms.find_map(|form| BrokenDownTime::parse(form, in_utc.unwrap_or(&text)).ok())?;
    Some((parsed.to_time().ok()?, parsed.offset().or(in_utc.map(|_| Offset::UTC))))
}
