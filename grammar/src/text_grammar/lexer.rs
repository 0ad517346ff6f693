//! The tokens of Lark and GBNF. Line breaks are not among them: a rule ends where the next one begins.

use crate::regex;

#[derive(Debug, PartialEq)]
pub enum Token<'a> {
    Name(&'a str),
    Number(u32),
    Text(String),
    Regex(String),
    /// `::=` counts as `:`.
    Sign(&'static str),
}

#[rustfmt::skip]
const SIGNS: [&str; 18] =
    ["%import", "%ignore", "->", "..", ":", "|", "(", ")", "[", "]", "{", "}", "?", "*", "+", "~", ",", "."];

/// Each with the number of its line.
pub fn tokens(source: &str, is_gbnf: bool) -> Result<Vec<(Token<'_>, usize)>, String> {
    let mut tokens = Vec::new();
    for (line, text) in (1..).zip(source.lines()) {
        // Before a rule's name, these only shape Lark's parse tree.
        let mut rest = text.trim_start().trim_start_matches(['?', '!']);
        while !(rest.is_empty() || rest.starts_with('#') || rest.starts_with("//")) {
            let Some((token, after)) = next(rest, is_gbnf) else {
                return Err(format!("line {line}: cannot read `{}`", &rest[..rest.floor_char_boundary(20)]));
            };
            tokens.push((token, line));
            rest = after.trim_start();
        }
    }
    Ok(tokens)
}

fn next(text: &str, is_gbnf: bool) -> Option<(Token<'_>, &str)> {
    let split_while = |belongs: fn(char) -> bool| text.split_at(text.find(|sign| !belongs(sign)).unwrap_or(text.len()));
    Some(match text.chars().next()? {
        '"' => {
            let (inner, rest) = enclosed(text, '"')?;
            match rest.strip_prefix('i').filter(|_| !is_gbnf) {
                Some(rest) => (Token::Regex(format!("(?i){}", regex::escape(&unescape(inner)?))), rest),
                None => (Token::Text(unescape(inner)?), rest),
            }
        }
        '/' if !is_gbnf => {
            let (inner, rest) = enclosed(text, '/')?;
            let after = rest.trim_start_matches(['i', 'm', 's', 'u']);
            let flags = &rest[..rest.len() - after.len()];
            (Token::Regex(if flags.is_empty() { inner.into() } else { format!("(?{flags}){inner}") }), after)
        }
        '[' if is_gbnf => {
            let (inner, rest) = enclosed(text, ']')?;
            (Token::Regex(class(inner)), rest)
        }
        '.' if is_gbnf => (Token::Regex("(?s).".into()), &text[1..]),
        ':' if is_gbnf => (Token::Sign(":"), text.strip_prefix("::=")?),
        '0'..='9' => {
            let (digits, rest) = split_while(|sign| sign.is_ascii_digit());
            (Token::Number(digits.parse().ok()?), rest)
        }
        'a'..='z' | 'A'..='Z' | '_' => {
            let name = split_while(|sign| sign.is_ascii_alphanumeric() || "_-".contains(sign)).0.trim_end_matches('-');
            (Token::Name(name), &text[name.len()..])
        }
        _ => SIGNS.into_iter().find_map(|sign| Some((Token::Sign(sign), text.strip_prefix(sign)?)))?,
    })
}

/// What lies between the first character and `end`, and what follows.
fn enclosed(text: &str, end: char) -> Option<(&str, &str)> {
    let (text, mut is_escaped) = (&text[1..], false);
    text.split_once(|sign| {
        let is_end = sign == end && !is_escaped;
        is_escaped = sign == '\\' && !is_escaped;
        is_end
    })
}

fn unescape(mut rest: &str) -> Option<String> {
    let mut text = String::new();
    while let Some((plain, escape)) = rest.split_once('\\') {
        let sign = escape.chars().next()?;
        let digits = match sign {
            'x' => 2,
            'u' => 4,
            'U' => 8,
            _ => 0,
        };
        let (code, after) = escape[sign.len_utf8()..].split_at_checked(digits)?;
        text += plain;
        text.push(match sign {
            'x' | 'u' | 'U' => char::from_u32(u32::from_str_radix(code, 16).ok()?)?,
            'n' => '\n',
            'r' => '\r',
            't' => '\t',
            'f' => '\x0c',
            _ if sign.is_ascii_punctuation() => sign,
            _ => return None,
        });
        rest = after;
    }
    Some(text + rest)
}

/// Inside a class of a regular expression, some signs have a meaning that they lack in GBNF.
fn class(inner: &str) -> String {
    let (mut class, mut is_escaped) = (String::from("["), false);
    for sign in inner.chars() {
        class.extend((!is_escaped && "[&~".contains(sign)).then_some('\\'));
        class.push(sign);
        is_escaped = sign == '\\' && !is_escaped;
    }
    class + "]"
}
