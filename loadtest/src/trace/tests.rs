use std::path::Path;

use jiff::civil::date;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use super::*;

const HEADER: &str = "TIMESTAMP,ContextTokens,GeneratedTokens";
const OBJECT: &str = r#"{"timestamp": 0, "input_length": 1200, "output_length": 7}"#;

fn row(at_ms: u64, prompt_tokens: u32, output_tokens: u32, blocks: &[u64]) -> Row {
    Row { at: Duration::from_millis(at_ms), prompt_tokens, output_tokens, blocks: blocks.into() }
}

#[track_caller]
fn check(text: &str, expected: &[Row]) {
    assert_eq!(parse(text).unwrap_or_else(|error| panic!("{error:#} in {text}")), expected, "{text}");
}

#[track_caller]
fn check_refused(text: &str, line: usize, cause: &str) {
    let error = format!("{:#}", parse(text).unwrap_err());
    assert!(error.starts_with(&format!("line {line}: ")) && error.contains(cause), "{error}");
}

#[test]
fn tables_read_alike_however_they_were_saved() {
    let [first, second] = ["2024-01-31 10:00:00", "2024-01-31 10:00:01.5"];
    for text in [
        format!("{HEADER}\n{first},1200,7\n{second},30,0"),
        format!("\u{FEFF}{HEADER}\r\n\r\n{first},1200,7\r  \n,,\n{second},30,0\r\n"),
        format!(
            "sep=;\nMy trace\n\ntimestamp; Context Tokens; generated_tokens;\n{first};1.200;7,0;\n{second};30.0;0;"
        ),
        format!(
            "GENERATEDTOKENS\tnote\tCONTEXTTOKENS\tTime Stamp\n7\t\"a\nb\"\t1\u{A0}200\t{first}\n0\t\t3E+01\t{second}"
        ),
        format!("{HEADER}\n\"{first}\",\"1,200\", \"7\"\n\u{FEFF}{HEADER}\n{second},30.000,0"),
        format!("```csv\n{HEADER}\n{first},1200,7\n{second},30,0\n```"),
        format!("{HEADER}\n1706695200,1200,7\n1706695201.5,30,0"),
        "timestamp_ms|input_length|output_length\n20|1200|7\n1520|30|0".into(),
        "Timestamp (s),input_length,output_length\n0,1200,7\n1.5,30,0".into(),
    ] {
        check(&text, &[row(0, 1200, 7, &[]), row(1500, 30, 0, &[])]);
    }
}

#[test]
fn dates_read_alike_however_they_are_spelled() {
    for [before, after] in [
        ["2024-01-31T23:59:00Z", "2024-02-01t01:00:00.0000000+01:00"],
        ["2024/1/31 23:59", "20240201 0:00"],
        ["31/01/2024 23:59:00", "01/02/2024 00:00:00"],
        ["1/31/24 11:59:00 PM", "2/1/24 12:00 am"],
        ["\"31.01.2024 23:59:00,000\"", "1.2.2024 00:00:00"],
        ["31-Jan-2024 23:59:00", "\"February 1, 2024 00:00:00\""],
        ["\"Wed, 31 Jan 2024 23:59:00 GMT\"", "2024-01-31 19:00:00 -0500"],
        ["2024-01-31 23:59:00 UTC", "2024-02-01 00:00:00+00"],
        // Either order gives the same distance.
        ["01/02/2024 10:00", "01/02/2024 10:01"],
    ] {
        check(&format!("{HEADER}\n{before},1,2\n{after},3,4"), &[row(0, 1, 2, &[]), row(60_000, 3, 4, &[])]);
    }
}

#[test]
fn objects_read_alike_however_they_were_saved() {
    let second = r#"{"Hash_IDs": [4.0, "5"], "OutputLength": "2", "INPUT_LENGTH": 600.0, "Timestamp": 25, "x": {}}"#;
    for text in [
        format!("{OBJECT}\n{second}\n"),
        format!("\u{FEFF}\r\n{OBJECT},\r\n \r{second}"),
        format!("```json\n// Monday\n{OBJECT}\n{second}\n```"),
        format!("[\n{OBJECT},\n{second}\n]"),
    ] {
        check(&text, &[row(0, 1200, 7, &[]), row(25, 600, 2, &[4, 5])]);
    }
}

#[test]
fn a_bad_row_names_its_line() {
    for (bad, cause) in [
        ("2024-01-31 10:00,NaN,1", "`ContextTokens`: `NaN` is not a whole number"),
        ("2024-01-31 10:00,1.234,1", "not a whole number"),
        ("2024-01-31 10:00,-1,1", "not a whole number"),
        ("2024-01-31 10:00,1", "`GeneratedTokens`: it is empty"),
        ("2024-01-31 10:00,1,234,5", "4 cells"),
        ("2024-02-31 10:00,1,1", "not a date"),
        ("Total,1,1", "not a date"),
        ("45322.5,1,1", "no unit"),
        ("2042-01-31 10:00,1,1", "days from line 3"),
    ] {
        check_refused(&format!("Title\r\n{HEADER}\r\n2024-01-31 10:00,1,1\r\n\r\n\r\n{bad}\r\n"), 6, cause);
    }
    for (bad, cause) in [
        (OBJECT.replace('}', ""), "not valid JSON"),
        ("7".into(), "not a JSON object"),
        (OBJECT.replace("input_", ""), "input_length) is missing"),
        (OBJECT.replace(": 0", ": null"), "`null` is not a number"),
        (OBJECT.replace(": 0", ": -5"), "out of range"),
        (OBJECT.replace('}', r#", "hash_ids": [1.5]}"#), "hash_ids has `1.5`"),
    ] {
        check_refused(&format!("{OBJECT}\n\n{bad}"), 3, cause);
    }
    check_refused(&format!("[{OBJECT},\n\n{{}}]"), 3, "is missing");
    check_refused("\nTIMESTAMP,ContextTokens\n", 2, "GeneratedTokens");
    check_refused("2024-01-31 10:00,1,1", 1, "expected the header");
    check_refused(&format!("{HEADER}\n31/01/2024 10:00,1,1\n32/01/2024 10:00,1,1"), 3, "not a date");
    assert!(["", "\n", HEADER, "[]"].iter().all(|text| parse(text).unwrap_err().to_string() == "it has no requests"));
}

#[test]
fn what_has_two_readings_is_refused() {
    check_refused(&format!("{HEADER}\n01/02/2024 23:59,1,1\n02/02/2024 00:00,1,1"), 3, "YYYY-MM-DD");
    check_refused(&format!("{HEADER}\n2024-01-31 10:00+02:00,1,1\n2024-01-31 10:01,1,1"), 3, "no time zone");
    check_refused(&format!("{HEADER}\n2024-01-31 10:00,2.000,1").replace(',', ";"), 2, "may be 2 or 2000");
    check_refused(&format!("{HEADER},input_length\n2024-01-31 10:00,1,1,2"), 1, "twice");
}

#[test]
#[ignore = "needs the public traces in ../shared/data"]
fn the_published_traces_are_read_whole() {
    for (name, rows, minutes) in
        [("AzureLLMInferenceTrace_conv.csv", 19_366, 58), ("mooncake_synthetic_trace.jsonl", 3993, 17)]
    {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../shared/data").join(name);
        let trace = parse(&std::fs::read_to_string(path).unwrap()).unwrap();
        assert_eq!((trace.len(), trace[rows - 1].at.as_secs() / 60), (rows, minutes));
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    /// The rows span a change of month and year.
    #[test]
    fn what_was_written_is_read_back(
        drawn in vec((0..200_000_000u64, 0..=TOKENS_MAX, 0..5000u32), 0..8),
        form in select(&["%FT%T%.fZ", "%d/%m/%Y %T%.f", "%m/%d/%Y %I:%M:%S%.f %p", "%d %B %Y %T%.f"][..]),
        separator in select(&[",", ";", "\t", ", "][..]),
        line_end in select(&["\n", "\r\n", "\r", "\n\n"][..]),
    ) {
        let rows = [(0, 1, 1)].into_iter().chain(drawn).map(|(at_ms, prompt, output)| row(at_ms, prompt, output, &[]));
        let rows: Vec<_> = rows.collect();
        let (mut table, mut objects) = (format!("{HEADER}\n"), String::new());
        for Row { at, prompt_tokens, output_tokens, .. } in &rows {
            let time = (date(2023, 12, 31).at(12, 0, 0, 0) + *at).strftime(form);
            table += &format!("{time},{prompt_tokens},{output_tokens}\n");
            let object = serde_json::json!({
                "timestamp": at.as_millis(), "input_length": prompt_tokens, "output_length": output_tokens,
            });
            objects += &format!("{object}{line_end}");
        }
        check(&table.replace(',', separator).replace('\n', line_end), &rows);
        check(&objects, &rows);
    }

    #[test]
    fn a_damaged_trace_is_read_or_names_a_line(
        is_table: bool,
        place: prop::sample::Index,
        damage in "[-0-9:,;.\"{}\\[\\] TZeé\n\u{1b}]{1,6}",
    ) {
        let table = format!("{HEADER}\n31 Jan 2024 10:00:00.5,1200,7\n2024-01-31T10:00:01+00:00,30,1\n");
        let mut text = if is_table { table } else { format!("{OBJECT}\n{OBJECT}\n") };
        text.insert_str(place.index(text.len()), &damage);
        match parse(&text).map_err(|error| format!("{error:#}")) {
            Ok(rows) => prop_assert!(rows.iter().any(|row| row.at.is_zero())),
            Err(error) => {
                let is_located = error.starts_with("line ") || error == "it has no requests";
                prop_assert!(is_located && !error.contains(char::is_control), "{error}");
            }
        }
    }
}
