use super::*;
use crate::{check, matches};

const EDITS: &str = r#"
// A list of edits.
?start: "begin" LF edit+ "end" LF?
edit: "put " NAME LF line* -> put
    | "drop"i " " NAME ["!"] LF
line: ("+" | "-") /.*/ LF
NAME.2: ("a".."c")~1..3 /\/X/i?
%import common.LF
"#;
const SUMS: &str = "start: term (\"+\" term)*\nterm: INT | \"(\" start \")\"\n%import common (INT, WS)\n%ignore WS";
const LISTS: &str = r#"
root ::= "[" (item ("," item){0,2})? "]"  # at most three
item ::=
    [a-c&[]+ | "\x41" . | root
"#;

#[test]
fn a_grammar_matches_the_texts_that_its_author_meant() {
    let cases: [(_, _, &[_], &[_]); 3] = [
        (
            EDITS,
            true,
            &["begin\nput ab/x\n+\"a\" \\ é\n-\nDROP c!\nend", "begin\ndrop a\nend\n"],
            &["begin\nend", "begin\nput abca\nend", "begin\nput a\nx\nend", "begin\ndrop a\n"],
        ),
        (SUMS, false, &["12", "1 + (2+(34)) + 5"], &["1 +", "(1", "1 2"]),
        (LISTS, false, &["[]", "[ab&,Aé,[c,[]]]"], &["[a,a,a,a]", "[d]", "[A]"]),
    ];
    for (source, is_regular, matching, others) in cases {
        let grammar = TextGrammar::parse(source).unwrap();
        let rule = format!("start: {}", grammar.to_rule());
        assert_eq!((grammar.to_regex().is_some(), check(&rule)), (is_regular, Ok(())), "{rule}");
        matching.iter().for_each(|text| assert!(matches(&rule, text), "{text}"));
        others.iter().for_each(|text| assert!(!matches(&rule, text), "{text}"));
    }
}

#[test]
fn a_fault_is_named_and_extensions_are_refused() {
    for (source, cause) in [
        ("", "`start` is not defined"),
        ("start: a", "`a` is not defined"),
        ("start: \"a\"\nstart: \"b\"", "twice"),
        ("start: (\"a\"\n", "line 1: expected `)`"),
        ("start: \"a\"\n}\nother: \"b\"", "line 2: expected a name"),
        ("start: \"a", "line 1: cannot read"),
        ("start: %json {}", "%json"),
        ("start: <[1]>", "<[1]>"),
        ("start[max_tokens=1]: \"a\"", "=1"),
        ("start: A\n%import other.INT -> A", "other.INT"),
        (&format!("start: {}", "(".repeat(100_000)), "nest"),
    ] {
        let error = TextGrammar::parse(source).err().unwrap();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn rules_that_double_are_not_written_out() {
    let rules: String = (0..28).map(|level| format!("r{level}: r{0} r{0}\n", level + 1)).collect();
    assert!(TextGrammar::parse(&format!("start: r0\n{rules}r28:")).unwrap().to_regex().is_none());
}

#[test]
fn a_grammar_with_a_piece_cut_out_is_refused_or_is_written_in_valid_syntax() {
    for source in [EDITS, SUMS, LISTS] {
        for (start, length) in (0..source.len()).step_by(3).zip([1, 7].into_iter().cycle()) {
            let cut = [&source[..start], source.get(start + length..).unwrap_or_default()].concat();
            let Ok(grammar) = TextGrammar::parse(&cut) else { continue };
            let error = check(&format!("start: {}", grammar.to_rule())).err().unwrap_or_default();
            assert!(!error.contains("lexer error") && !error.contains("Expect"), "{cut}: {error}");
        }
    }
}
