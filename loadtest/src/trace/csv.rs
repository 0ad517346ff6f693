//! Azure's form: `TIMESTAMP,ContextTokens,GeneratedTokens`.

use std::cmp::Reverse;

use anyhow::{Context, Result, ensure};

use super::field::Fields;
use super::{Record, number};

const SEPARATORS: [char; 4] = [',', ';', '\t', '|'];
/// Exports put titles and other details above the header.
const HEADER_LINES_MAX: usize = 100;

pub fn read(text: &str) -> Result<Vec<Record>> {
    let (lines_above, separator) = find_header(text)?;
    let table = &text[text.split_inclusive('\n').take(lines_above).map(str::len).sum()..];
    let mut reader = csv::ReaderBuilder::new()
        .delimiter(separator as u8)
        .has_headers(false)
        .flexible(true)
        .from_reader(table.as_bytes());
    let mut rows = reader.records();
    let header = rows.next().context("it has no header")??;
    let names = cells(&header);
    let fields = Fields::among(&names).with_context(|| format!("line {}", lines_above + 1))?;

    let mut records = Vec::new();
    for row in rows {
        let row = row?;
        let start = row.position().expect("a row that was read has a position");
        // The position is that of the empty lines before the row.
        let empty_lines = table.bytes().skip(start.byte() as usize).take_while(|&byte| byte == b'\n').count();
        let line = lines_above + start.line() as usize + empty_lines;
        let cells = cells(&row);
        // A second header is where two files were joined.
        if !cells.is_empty() && cells != names {
            records.push(record(line, &cells, &names, &fields, separator).with_context(|| format!("line {line}"))?);
        }
    }
    Ok(records)
}

/// The first of the lines, and the separator, that give the most names we know.
fn find_header(text: &str) -> Result<(usize, char)> {
    let lines = text.lines().enumerate().filter(|(_, line)| !line.trim().is_empty()).take(HEADER_LINES_MAX);
    let readings = lines.flat_map(|(index, line)| {
        SEPARATORS.map(|separator| (Fields::known(&line.split(separator).collect::<Vec<_>>()), index, separator))
    });
    let (known, index, separator) = readings.min_by_key(|&(known, ..)| Reverse(known)).unwrap_or_default();
    ensure!(
        known > 0,
        "line {}: expected the header TIMESTAMP,ContextTokens,GeneratedTokens, or a JSON object with timestamp, \
         input_length and output_length",
        index + 1
    );
    Ok((index, separator))
}

/// Without the empty ones at the end. Quotes are left over where a space came before them.
fn cells(row: &csv::StringRecord) -> Vec<&str> {
    let mut cells: Vec<_> = row.iter().map(|cell| cell.trim().trim_matches('"')).collect();
    while cells.pop_if(|cell| cell.is_empty()).is_some() {}
    cells
}

fn record(line: usize, cells: &[&str], names: &[&str], fields: &Fields, separator: char) -> Result<Record> {
    // An unquoted 1,234 would otherwise shift the columns unnoticed.
    ensure!(cells.len() <= names.len(), "it has {} cells, but the header has {}", cells.len(), names.len());
    let cell = |place: usize| cells.get(place).copied().unwrap_or_default();
    let tokens = |place: usize| number::tokens(cell(place), separator).with_context(|| super::quoted(names[place]));
    let ids = fields.blocks.map_or("", cell).split([' ', ',', ';', '[', ']']).filter(|id| !id.is_empty());
    Ok(Record {
        line,
        time: cell(fields.time).into(),
        time_unit: fields.time_unit,
        prompt_tokens: tokens(fields.prompt)?,
        output_tokens: tokens(fields.output)?,
        blocks: ids.map(number::block_id).collect::<Result<_>>()?,
    })
}
