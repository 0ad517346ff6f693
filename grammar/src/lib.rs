//! Grammars in llguidance's Lark syntax, and the tokens that they allow.
//!
//! A grammar speaks only of text. So the gateway can [`check`] one without a model, and an executor needs nothing
//! of a tokenizer but each token's bytes.

mod arguments;
mod branches;
mod calls;
mod json_syntax;
mod normalize;
mod parameter_types;
mod regex;
mod schema;
mod sets;
mod text_grammar;

use std::sync::{Arc, LazyLock};

pub use arguments::{Notation, argument_rules};
pub use calls::{CallSyntax, CallTracker, CallVocabulary, Layout, ReasoningMode};
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
pub use normalize::{WHOLE_PATTERN, normalize};
pub use parameter_types::{ParameterTypes, Types};
pub use regex::lexeme;
pub use schema::{json, literal};
pub use sets::rewrite_sets;
pub use text_grammar::TextGrammar;

use self::calls::CallMatcher;

/// For a thread that compiles: llguidance recurses once for each property or reference in a row.
pub const STACK_BYTES: usize = 256 << 20;
/// How far [`check`] follows a grammar.
const CHECKED_BYTES: usize = 256;

/// A model's tokens, indexed for masks. Building it takes a noticeable time.
pub struct TokenTrie {
    factory: ParserFactory,
    vocabulary: u32,
    end_tokens: Arc<[u32]>,
}

/// Follows one reply through its grammar. After an error it allows nothing.
pub struct GrammarMatcher(Kind);

enum Kind {
    Grammar(Box<LarkMatcher>),
    Calls(Box<CallMatcher>),
}

#[derive(Clone)]
struct LarkMatcher {
    matcher: Matcher,
    /// The matcher's own end token, which lies just beyond the model's tokens.
    end: u32,
    end_tokens: Arc<[u32]>,
}

impl TokenTrie {
    /// A token without bytes is never allowed, unless it is one of the `end_tokens`.
    pub fn new(mut token_bytes: Vec<Vec<u8>>, end_tokens: &[u32]) -> Self {
        let vocabulary = token_bytes.len() as u32;
        for (token, bytes) in (0..).zip(&mut token_bytes) {
            // That byte is in no text, and llguidance has another use for it.
            if end_tokens.contains(&token) || bytes.contains(&TokTrie::SPECIAL_TOKEN_MARKER) {
                bytes.clear();
            }
        }
        token_bytes.push([&[TokTrie::SPECIAL_TOKEN_MARKER][..], b"<end>"].concat());
        let trie = TokTrie::from(&TokRxInfo::new(vocabulary + 1, vocabulary), &token_bytes);
        let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let mut factory = ParserFactory::new_simple(&tokens).expect("llguidance's own patterns are valid");
        // They would quote the grammar and the reply.
        factory.quiet().limits_mut().verbose_errors = false;
        Self {
            factory,
            vocabulary,
            end_tokens: end_tokens.iter().copied().filter(|&token| token < vocabulary).collect(),
        }
    }

    pub fn matcher(&self, grammar: &str) -> GrammarMatcher {
        let (matcher, end_tokens) = (self.compile(grammar), Arc::clone(&self.end_tokens));
        GrammarMatcher(Kind::Grammar(Box::new(LarkMatcher { matcher, end: self.vocabulary, end_tokens })))
    }

    fn compile(&self, grammar: &str) -> Matcher {
        Matcher::new(self.factory.create_parser(TopLevelGrammar::from_lark(grammar.into())))
    }
}

impl GrammarMatcher {
    pub fn of_calls(syntax: CallSyntax, vocabulary: Arc<CallVocabulary>) -> Self {
        Self(Kind::Calls(Box::new(CallMatcher::new(syntax, vocabulary))))
    }

    /// One that shares nothing with this one, so that neither's work counts against the other's limits.
    pub fn duplicate(&self) -> Self {
        Self(match &self.0 {
            Kind::Grammar(inner) => {
                let (matcher, end_tokens) = (inner.matcher.deep_clone(), Arc::clone(&inner.end_tokens));
                Kind::Grammar(Box::new(LarkMatcher { matcher, end: inner.end, end_tokens }))
            }
            Kind::Calls(inner) => Kind::Calls(inner.clone()),
        })
    }

    pub fn follow(&mut self, token: u32) {
        match &mut self.0 {
            Kind::Grammar(inner) => inner.follow(token),
            Kind::Calls(inner) => inner.follow(token),
        }
    }

    /// What may come next, and after each token of the `draft`, as one bit for each token. Empty if anything may.
    pub fn masks(&mut self, draft: &[u32]) -> Vec<Vec<u32>> {
        match &mut self.0 {
            Kind::Grammar(inner) => inner.masks(draft),
            Kind::Calls(inner) => inner.masks(draft),
        }
    }
}

impl LarkMatcher {
    fn follow(&mut self, token: u32) {
        // The error stays in the matcher.
        let _ = self.matcher.consume_token(token);
    }

    fn masks(&mut self, draft: &[u32]) -> Vec<Vec<u32>> {
        let mut masks = vec![self.mask()];
        if !draft.is_empty() {
            let mut ahead = self.clone();
            for &token in draft {
                // A token that is not allowed is never drawn, so nothing after it counts.
                let goes_on = masks.last().is_some_and(|mask| has(mask, token)) && !self.end_tokens.contains(&token);
                masks.push(if goes_on {
                    ahead.follow(token);
                    ahead.mask()
                } else {
                    Vec::new()
                });
            }
        }
        masks
    }

    fn mask(&mut self) -> Vec<u32> {
        let Ok(mask) = self.matcher.compute_mask_or_eos() else { return Vec::new() };
        let mut words = mask.as_slice().to_vec();
        if has(&words, self.end) {
            words[self.end as usize / 32] ^= 1 << (self.end % 32);
            self.end_tokens.iter().for_each(|&token| words[token as usize / 32] |= 1 << (token % 32));
        }
        words
    }
}

fn has(mask: &[u32], token: u32) -> bool {
    mask.get(token as usize / 32).is_some_and(|bits| bits >> (token % 32) & 1 == 1)
}

/// Says why a grammar cannot be used, without quoting it: its user has seen only the schemas in it.
pub fn check(grammar: &str) -> Result<(), String> {
    static BYTES: LazyLock<TokenTrie> =
        LazyLock::new(|| TokenTrie::new((0..=u8::MAX).map(|byte| vec![byte]).collect(), &[]));
    schema::check_multiples(grammar)?;
    let mut matcher = BYTES.compile(grammar);
    // Some faults show only on the way. This one closes each string as soon as it may.
    for _ in 0..CHECKED_BYTES {
        let mask = matcher.compute_mask_or_eos().map_err(|error| cause(&error.to_string()))?;
        let Some(byte) = [b'"'].into_iter().chain(b'!'..=b'~').find(|&byte| mask.is_allowed(byte.into())) else {
            break;
        };
        matcher.consume_token(byte.into()).map_err(|error| cause(&error.to_string()))?;
    }
    Ok(())
}

fn cause(error: &str) -> String {
    let cause = error.split_once("failed to compile JSON schema: ").map_or(error, |(_, cause)| cause);
    let is_ours = |line: &&str| {
        line.starts_with('<') || line.split_once(" | ").is_some_and(|(number, _)| number.trim().parse::<u32>().is_ok())
    };
    if cause.contains("coerce_one_of") {
        return "the branches of a oneOf must plainly exclude each other; use anyOf".into();
    }
    let lines: Vec<_> = cause.lines().take_while(|line| !is_ours(line)).map(str::trim).collect();
    lines.join(" ").replace("NoExtensionBias", "no text can match it")
}

#[cfg(test)]
fn matches(grammar: &str, text: &str) -> bool {
    // The end token stands in the place of the zero byte.
    let mut matcher = TokenTrie::new((0..=u8::MAX).map(|byte| vec![byte]).collect(), &[0]).matcher(grammar);
    text.bytes().for_each(|byte| matcher.follow(byte.into()));
    has(&matcher.masks(&[])[0], 0)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn of_schema(schema: Value) -> String {
        format!("start: {}", json(schema.as_object().unwrap().clone()))
    }

    #[test]
    fn masks_follow_the_reply_and_its_draft_and_allow_an_end_only_at_the_end() {
        let token_bytes = ["[", "1", "]", "1]", "", "]", "x"].map(|text| text.as_bytes().to_vec());
        let grammar = of_schema(json!({"type": "array", "items": {"const": 1}, "maxItems": 1}));
        let mut matcher = TokenTrie::new(token_bytes.into(), &[5]).matcher(&grammar);
        let mut masks = |draft: &[u32]| -> Vec<Vec<u32>> {
            matcher.masks(draft).iter().map(|mask| (0..32).filter(|&token| has(mask, token)).collect()).collect()
        };
        assert_eq!(masks(&[0, 3, 5]), [vec![0], vec![1, 2, 3], vec![5], vec![]]);
        assert_eq!(masks(&[6, 0]), [vec![0], vec![], vec![]]);
        matcher.follow(6);
        assert!(matcher.masks(&[])[0].is_empty());
    }

    #[test]
    fn keywords_that_exclude_nothing_are_dropped_but_not_properties_of_their_names() {
        let record =
            json!({"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": {"format": "path"}});
        let grammar = of_schema(json!({"anyOf": [{"properties": {"uniqueItems": false, "a": record}}]}));
        assert!(check(&grammar).is_ok() && grammar.contains("uniqueItems"));
    }

    #[test]
    fn multiples_are_limited_alone_and_together() {
        let passes = |steps: &[f64]| {
            check(&of_schema(json!({"allOf": Vec::from_iter(steps.iter().map(|step| json!({"multipleOf": step})))})))
                .is_ok()
        };
        assert!([&[0.01, 0.25, 5.0, 60.0][..], &[86_400.0], &[1e6], &[1e-7]].into_iter().all(passes));
        assert!(
            ![&[999_983.0][..], &[9973.0, 9967.0], &[0.999_983], &[1e300], &[1e-300], &[0.0]].into_iter().any(passes)
        );
    }

    #[test]
    fn a_schema_cannot_ask_to_be_read_leniently() {
        let schema = json!({"type": "array", "uniqueItems": true, "x-guidance": {"lenient": true}});
        assert!(check(&of_schema(schema)).unwrap_err().contains("uniqueItems"));
    }
}
