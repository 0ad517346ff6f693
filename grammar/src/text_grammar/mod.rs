//! A grammar that a client has written, in Lark or in GBNF.
//!
//! It is parsed and written anew rather than passed on. So it cannot reach the rules around it, nor llguidance's
//! extensions, which would get past the limits on a schema.

mod lexer;
mod parser;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use crate::regex;
use crate::schema::literal;

/// Through references, a short grammar can stand for a very long or deep regular expression.
const REGEX_BYTES_MAX: usize = 32 << 10;
const REGEX_DEPTH_MAX: usize = 64;

pub struct TextGrammar {
    rules: BTreeMap<String, Rule>,
    start: &'static str,
    /// What may stand between any two terminals.
    ignored: Vec<Node>,
}

struct Rule {
    /// In the grammar that is written. Capitals make it a terminal.
    new_name: String,
    body: Node,
}

enum Node {
    Text(String),
    Regex(String),
    /// Of a rule that exists.
    Name(String),
    Sequence(Vec<Node>),
    Choice(Vec<Node>),
    Repeat(Box<Node>, u32, Option<u32>),
}

impl TextGrammar {
    /// It is GBNF if it defines `root ::=`.
    pub fn parse(source: &str) -> Result<Self, String> {
        let is_gbnf = source.lines().any(|line| line.split_once("::=").is_some_and(|(name, _)| name.trim() == "root"));
        parser::parse(lexer::tokens(source, is_gbnf)?, is_gbnf)
    }

    /// A rule's right side that matches the same texts.
    pub fn to_rule(&self) -> String {
        // One lexeme is exact. With several, the lexer always takes the longest, which excludes some texts.
        if let Some(pattern) = self.to_regex() {
            return regex::lexeme(&pattern);
        }
        let rules = self.rules.values().map(|rule| format!("{}: {}\n", rule.new_name, self.lark(&rule.body)));
        let ignored = self.ignored.iter().map(|node| format!("%ignore {}\n", self.lark(node)));
        format!("%lark {{\nstart: {}\n{}}}", self.rules[self.start].new_name, String::from_iter(rules.chain(ignored)))
    }

    /// `None` if a rule refers to itself, something is ignored, or the expression would be too large.
    pub fn to_regex(&self) -> Option<String> {
        let mut pattern = String::new();
        self.write_regex(&self.rules[self.start].body, 0, &mut pattern)?;
        self.ignored.is_empty().then_some(pattern)
    }

    fn write_regex(&self, node: &Node, depth: usize, pattern: &mut String) -> Option<()> {
        if depth > REGEX_DEPTH_MAX || pattern.len() > REGEX_BYTES_MAX {
            return None;
        }
        let mut group = |nodes: &[Node], separator: &str| {
            *pattern += "(?:";
            for (index, node) in nodes.iter().enumerate() {
                pattern.extend((index > 0).then_some(separator));
                self.write_regex(node, depth + 1, pattern)?;
            }
            pattern.push(')');
            Some(())
        };
        match node {
            Node::Name(name) => self.write_regex(&self.rules[name].body, depth + 1, pattern)?,
            Node::Sequence(nodes) => group(nodes, "")?,
            Node::Choice(nodes) => group(nodes, "|")?,
            Node::Repeat(node, min, max) => {
                group(std::slice::from_ref(&**node), "")?;
                *pattern += &regex::repeats((*min).into(), max.map(u64::from));
            }
            Node::Text(text) => pattern.extend(["(?:", &regex::escape(text), ")"]),
            Node::Regex(inner) => pattern.extend(["(?:", inner, ")"]),
        }
        Some(())
    }

    fn lark(&self, node: &Node) -> String {
        let all = |nodes: &[Node], separator| Vec::from_iter(nodes.iter().map(|node| self.lark(node))).join(separator);
        match node {
            Node::Text(text) => literal(text),
            Node::Regex(pattern) => regex::lexeme(pattern),
            Node::Name(name) => self.rules[name].new_name.clone(),
            Node::Sequence(nodes) if nodes.is_empty() => literal(""),
            Node::Sequence(nodes) => all(nodes, " "),
            Node::Choice(nodes) => format!("({})", all(nodes, " | ")),
            Node::Repeat(node, min, max) => {
                format!("({}){}", self.lark(node), regex::repeats((*min).into(), max.map(u64::from)))
            }
        }
    }
}
