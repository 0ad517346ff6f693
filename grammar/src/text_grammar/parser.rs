use std::collections::BTreeMap;

use super::lexer::Token;
use super::{Node, Rule, TextGrammar};
use crate::regex;

/// Each level may be written as two, and llguidance takes thirty.
const NESTING_MAX: usize = 12;

struct Parser<'a> {
    /// The next one is last.
    tokens: Vec<(Token<'a>, usize)>,
    /// The line of the token that was taken last.
    line: usize,
    /// The names that the rules refer to.
    used: Vec<&'a str>,
}

pub fn parse(mut tokens: Vec<(Token<'_>, usize)>, is_gbnf: bool) -> Result<TextGrammar, String> {
    tokens.reverse();
    let start = if is_gbnf { "root" } else { "start" };
    let mut parser = Parser { tokens, line: 1, used: vec![start] };
    let (mut definitions, mut ignored) = (Vec::new(), Vec::new());
    while !parser.tokens.is_empty() {
        if parser.take("%ignore") {
            ignored.push(parser.choice(0)?);
        } else if parser.take("%import") {
            definitions.extend(parser.imports()?);
        } else {
            let name = parser.name()?;
            // A priority only decides between parse trees.
            if parser.take(".") {
                parser.number();
            }
            parser.expect(":")?;
            definitions.push((name, parser.choice(0)?));
        }
    }
    let mut rules = BTreeMap::new();
    for (index, (name, body)) in definitions.into_iter().enumerate() {
        let is_terminal = !is_gbnf && name.trim_start_matches('_').starts_with(char::is_uppercase);
        let new_name = format!("{}_{index}", if is_terminal { "TERMINAL" } else { "rule" });
        if rules.insert(name.to_owned(), Rule { new_name, body }).is_some() {
            return Err(format!("`{name}` is defined twice"));
        }
    }
    match parser.used.into_iter().find(|&name| !rules.contains_key(name)) {
        Some(name) => Err(format!("`{name}` is not defined")),
        None => Ok(TextGrammar { rules, start, ignored }),
    }
}

impl<'a> Parser<'a> {
    /// Reads `common.A`, `common.A -> B` or `common (A, B)`.
    fn imports(&mut self) -> Result<Vec<(&'a str, Node)>, String> {
        let (library, mut names) = (self.name()?, Vec::new());
        if self.take("(") {
            while names.is_empty() || self.take(",") {
                names.push([self.name()?; 2]);
            }
            self.expect(")")?;
        } else {
            self.expect(".")?;
            let name = self.name()?;
            names.push([name, if self.take("->") { self.name()? } else { name }]);
        }
        let define = |[name, alias]: [&'a str; 2]| match common(name).filter(|_| library == "common") {
            Some(pattern) => Ok((alias, Node::Regex(pattern))),
            None => Err(format!("line {}: `{library}.{name}` cannot be imported", self.line)),
        };
        names.into_iter().map(define).collect()
    }

    fn choice(&mut self, depth: usize) -> Result<Node, String> {
        if depth > NESTING_MAX {
            return Err(format!("line {}: brackets may nest {NESTING_MAX} deep", self.line));
        }
        let mut choices = Vec::new();
        while choices.is_empty() || self.take("|") {
            let mut sequence = Vec::new();
            while let Some(atom) = self.atom(depth)? {
                sequence.push(self.repeated(atom)?);
            }
            // An alias only names a node of the parse tree.
            if self.take("->") {
                self.name()?;
            }
            choices.push(only_or(sequence, Node::Sequence));
        }
        Ok(only_or(choices, Node::Choice))
    }

    /// `None` at the end of a sequence.
    fn atom(&mut self, depth: usize) -> Result<Option<Node>, String> {
        if self.take("(") {
            let inner = self.choice(depth + 1)?;
            return self.expect(")").map(|()| Some(inner));
        } else if self.take("[") {
            let inner = self.choice(depth + 1)?;
            return self.expect("]").map(|()| Some(Node::Repeat(inner.into(), 0, Some(1))));
        }
        let begins_rule = matches!(self.tokens.iter().nth_back(1), Some((Token::Sign(":" | "."), _)));
        Ok(match self.take_if(|token| !begins_rule && !matches!(token, Token::Sign(_) | Token::Number(_))) {
            Some(Token::Name(name)) => {
                self.used.push(name);
                Some(Node::Name(name.into()))
            }
            Some(Token::Text(first)) if self.take("..") => match self.take_if(|_| true) {
                Some(Token::Text(last)) => {
                    Some(Node::Regex(format!("[{}-{}]", regex::escape(&first), regex::escape(&last))))
                }
                _ => return Err(self.expected("a string")),
            },
            Some(Token::Text(text)) => Some(Node::Text(text)),
            Some(Token::Regex(pattern)) => Some(Node::Regex(pattern)),
            _ => None,
        })
    }

    fn repeated(&mut self, atom: Node) -> Result<Node, String> {
        let (min, max) = match self.take_if(|token| matches!(token, Token::Sign("?" | "*" | "+" | "~" | "{"))) {
            None => return Ok(atom),
            Some(Token::Sign("?")) => (0, Some(1)),
            Some(Token::Sign("*")) => (0, None),
            Some(Token::Sign("+")) => (1, None),
            Some(Token::Sign("~")) => {
                let min = self.number().ok_or_else(|| self.expected("a number"))?;
                (min, if self.take("..") { self.number() } else { Some(min) })
            }
            Some(_) => {
                let min = self.number().unwrap_or(0);
                let max = if self.take(",") { self.number() } else { Some(min) };
                self.expect("}").map(|()| (min, max))?
            }
        };
        Ok(Node::Repeat(atom.into(), min, max))
    }

    fn name(&mut self) -> Result<&'a str, String> {
        match self.take_if(|token| matches!(token, Token::Name(_))) {
            Some(Token::Name(name)) => Ok(name),
            _ => Err(self.expected("a name")),
        }
    }

    fn number(&mut self) -> Option<u32> {
        let Token::Number(number) = self.take_if(|token| matches!(token, Token::Number(_)))? else { return None };
        Some(number)
    }

    fn expect(&mut self, sign: &'static str) -> Result<(), String> {
        if self.take(sign) { Ok(()) } else { Err(self.expected(&format!("`{sign}`"))) }
    }

    fn take(&mut self, sign: &'static str) -> bool {
        self.take_if(|token| *token == Token::Sign(sign)).is_some()
    }

    fn take_if(&mut self, is_wanted: impl FnOnce(&Token<'a>) -> bool) -> Option<Token<'a>> {
        let (token, line) = self.tokens.pop_if(|(token, _)| is_wanted(token))?;
        self.line = line;
        Some(token)
    }

    fn expected(&self, what: &str) -> String {
        format!("line {}: expected {what}", self.tokens.last().map_or(self.line, |&(_, line)| line))
    }
}

fn only_or(mut nodes: Vec<Node>, several: fn(Vec<Node>) -> Node) -> Node {
    if nodes.len() == 1 { nodes.remove(0) } else { several(nodes) }
}

/// The terminals of Lark's standard library.
fn common(name: &str) -> Option<String> {
    const DECIMAL: &str = r"(?:[0-9]+\.[0-9]*|\.[0-9]+)";
    const EXPONENT: &str = "(?:[eE][+-]?[0-9]+)";
    let pattern = match name {
        "SIGNED_INT" | "SIGNED_FLOAT" | "SIGNED_NUMBER" => &format!("[+-]?(?:{})", common(&name["SIGNED_".len()..])?),
        "NUMBER" => &format!("(?:[0-9]+|{DECIMAL}){EXPONENT}?"),
        "FLOAT" => &format!("[0-9]+{EXPONENT}|{DECIMAL}{EXPONENT}?"),
        "DECIMAL" => DECIMAL,
        "INT" => "[0-9]+",
        "DIGIT" => "[0-9]",
        "HEXDIGIT" => "[0-9a-fA-F]",
        "ESCAPED_STRING" => r#""(?:[^"\\\n]|\\.)*""#,
        "LCASE_LETTER" => "[a-z]",
        "UCASE_LETTER" => "[A-Z]",
        "LETTER" => "[a-zA-Z]",
        "WORD" => "[a-zA-Z]+",
        "CNAME" => "[a-zA-Z_][a-zA-Z0-9_]*",
        "WS_INLINE" => r"[ \t]+",
        "WS" => r"[ \t\n\r\f]+",
        "CR" => r"\r",
        "LF" => r"\n",
        "NEWLINE" => r"(?:\r?\n)+",
        _ => return None,
    };
    Some(pattern.into())
}
