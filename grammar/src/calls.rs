//! Holds a tool call to JSON's syntax once the model has begun it, and leaves the rest of the reply free.
//!
//! Most requests with tools need no more. A grammar would have to be compiled for each, and would search the whole
//! vocabulary for each token of free text. This has nothing to compile or to refuse, and looks only at the few tokens that
//! can matter. Wherever the gateway's parser reads a call, this must have seen one begin.

use std::sync::Arc;

use crate::json_syntax::Json;

const PREFIX: &str = "%calls ";
const THINK: &[u8] = b"<think>";
const END_THINK: &[u8] = b"</think>";
const RECIPIENT: &[u8] = b"to=";
const MESSAGE: &[u8] = b"<|message|>";

/// Where a reply's calls begin.
#[derive(Clone, PartialEq)]
pub struct CallSyntax {
    pub opener: String,
    pub layout: Layout,
    pub reasoning: ReasoningMode,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Layout {
    /// An object follows each opener.
    Single,
    /// A list of objects follows the opener.
    List,
    /// A name comes between the opener and the object.
    Named,
    /// Objects, only at the start of the reply, with or without the opener.
    Bare,
    /// As a list, but the opener may have bars in it: `<|tool_call|>` counts as `<tool_call>`.
    LooseList,
    /// A header begins the reply and follows each opener. An object follows a header that has a recipient.
    Addressed,
}

#[derive(Clone, Copy, PartialEq)]
pub enum ReasoningMode {
    Never,
    Possible,
    Begun,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    /// So many bytes of `<think>` have come, after nothing but blanks.
    Opening(usize),
    /// So many bytes of `</think>`.
    Thinking(usize),
    /// So many bytes of the opener.
    FreeText(usize),
    /// An object may begin here. Also counts the bytes of a further opener.
    Lead(usize),
    /// So many bytes of a name and an id.
    Name(usize),
    /// So many bytes of [`RECIPIENT`], which stay counted once it is whole, and of [`MESSAGE`].
    Header(usize, usize),
    /// A bare object before its first inner one. It may still be text that only looks like JSON.
    MaybeCall(Json),
    Call(Json),
    /// No call can follow.
    Free,
}

/// A model's tokens, sorted by where they can be at fault.
pub struct CallVocabulary {
    bytes: Vec<u8>,
    /// Where each token's bytes begin, and the last one's end.
    starts: Vec<u32>,
    /// One bit for each token.
    all: Vec<u32>,
    /// Those that have text and end no reply.
    writing: Vec<u32>,
    with_brace: Vec<u32>,
    /// With a quote, a backslash or a control character.
    ending_text: Vec<u32>,
    /// Those that may stand somewhere outside a string.
    structural: Vec<u32>,
}

#[derive(Clone)]
pub struct CallMatcher {
    syntax: CallSyntax,
    vocabulary: Arc<CallVocabulary>,
    /// `None` after a token that was not allowed.
    state: Option<State>,
    /// In free text and in a long string, one token after another finds the same state.
    last_mask: Option<(State, Option<Vec<u32>>)>,
}

/// Follows a reply's text as a [`CallMatcher`] follows its tokens.
pub struct CallTracker {
    syntax: CallSyntax,
    state: State,
}

impl CallSyntax {
    const LAYOUTS: [Layout; 6] =
        [Layout::Single, Layout::List, Layout::Named, Layout::Bare, Layout::LooseList, Layout::Addressed];
    const REASONING_MODES: [ReasoningMode; 3] = [ReasoningMode::Never, ReasoningMode::Possible, ReasoningMode::Begun];
    /// As the gateway's parser allows.
    const NAME_BYTES_MAX: usize = 260;

    /// As a request carries it, in the place of a grammar.
    pub fn to_grammar(&self) -> String {
        format!("{PREFIX}{} {} {}", self.layout as u8, self.reasoning as u8, self.opener)
    }

    /// `None` for any other grammar.
    pub fn of_grammar(grammar: &str) -> Option<Self> {
        let mut parts = grammar.strip_prefix(PREFIX)?.split(' ');
        let layout = *Self::LAYOUTS.get(parts.next()?.parse::<usize>().ok()?)?;
        let reasoning = *Self::REASONING_MODES.get(parts.next()?.parse::<usize>().ok()?)?;
        Some(Self { opener: parts.next().filter(|opener| !opener.is_empty())?.into(), layout, reasoning })
    }

    /// Whether a reply may begin with this text.
    pub fn allows(&self, text: &str) -> bool {
        self.after(self.start(), text.as_bytes()).is_some()
    }

    fn start(&self) -> State {
        match self.reasoning {
            _ if self.layout == Layout::Addressed => State::Header(0, 0),
            ReasoningMode::Never => self.answer(),
            ReasoningMode::Possible => State::Opening(0),
            ReasoningMode::Begun => State::Thinking(0),
        }
    }

    fn answer(&self) -> State {
        if self.layout == Layout::Bare { State::Lead(0) } else { State::FreeText(0) }
    }

    fn after(&self, state: State, bytes: &[u8]) -> Option<State> {
        bytes.iter().try_fold(state, |state, &byte| self.then(state, byte))
    }

    fn then(&self, state: State, byte: u8) -> Option<State> {
        let (opener, is_bare) = (self.opener.as_bytes(), self.layout == Layout::Bare);
        // No marker has its first byte twice.
        let matched = |marker: &[u8], count: usize| {
            if marker[count] == byte { count + 1 } else { usize::from(marker[0] == byte) }
        };
        Some(match state {
            State::Opening(0) if byte.is_ascii_whitespace() => state,
            State::Opening(count) if THINK[count] != byte => {
                return self.then(self.after(self.answer(), &THINK[..count])?, byte);
            }
            State::Opening(count) if count + 1 == THINK.len() => State::Thinking(0),
            State::Opening(count) => State::Opening(count + 1),
            State::Thinking(count) => match matched(END_THINK, count) {
                count if count == END_THINK.len() => self.answer(),
                count => State::Thinking(count),
            },
            State::Header(recipient, message) => match (matched(MESSAGE, message), recipient == RECIPIENT.len()) {
                (message, true) if message == MESSAGE.len() => State::Lead(0),
                (message, false) if message == MESSAGE.len() => State::FreeText(0),
                (message, true) => State::Header(recipient, message),
                (message, false) => State::Header(matched(RECIPIENT, recipient), message),
            },
            State::FreeText(1..) | State::Lead(1..) if byte == b'|' && self.layout == Layout::LooseList => state,
            State::Lead(_) if self.layout == Layout::Addressed && byte != b'{' && !byte.is_ascii_whitespace() => {
                return self.then(State::FreeText(0), byte);
            }
            State::FreeText(count) => match matched(opener, count) {
                count if count < opener.len() => State::FreeText(count),
                _ if self.layout == Layout::Named => State::Name(0),
                _ if self.layout == Layout::Addressed => State::Header(0, 0),
                _ => State::Lead(0),
            },
            State::Lead(_) if byte == b'{' && is_bare => State::MaybeCall(Json::BEGUN),
            State::Lead(_) | State::Name(_) if byte == b'{' => State::Call(Json::BEGUN),
            State::Lead(count) if opener[count] == byte => State::Lead((count + 1) % opener.len()),
            State::Lead(_) if byte.is_ascii_whitespace() || self.separators().contains(&byte) => {
                State::Lead(usize::from(opener[0] == byte))
            }
            State::Lead(_) if is_bare => State::Free,
            State::Lead(_) => return self.then(State::FreeText(0), byte),
            // A further opener in the name starts the count again.
            State::Name(_) if opener[0] == byte => State::Name(0),
            State::Name(count) if count < Self::NAME_BYTES_MAX => State::Name(count + 1),
            State::Name(_) => State::FreeText(0),
            State::MaybeCall(json) => match json.then(byte) {
                // The parser takes any number of blanks.
                None if byte.is_ascii_whitespace() => state,
                None => State::Free,
                Some(json) if json.depth() == 0 => State::Lead(0),
                Some(json) if byte == b'{' && !json.is_in_text() => State::Call(json),
                Some(json) => State::MaybeCall(json),
            },
            State::Call(json) => match json.then(byte)? {
                json if json.depth() > 0 => State::Call(json),
                _ if matches!(self.layout, Layout::List | Layout::LooseList | Layout::Bare) => State::Lead(0),
                _ => State::FreeText(0),
            },
            State::Free => state,
        })
    }

    /// What may stand before and between calls, besides blanks.
    fn separators(&self) -> &'static [u8] {
        match self.layout {
            Layout::List | Layout::LooseList => b"[,]",
            Layout::Bare => b",;",
            Layout::Single | Layout::Named | Layout::Addressed => b"",
        }
    }
}

impl CallTracker {
    pub fn new(syntax: CallSyntax) -> Self {
        Self { state: syntax.start(), syntax }
    }

    pub fn follow(&mut self, character: char) {
        // A reply under another grammar may break this one.
        let next = self.syntax.after(self.state, character.encode_utf8(&mut [0; 4]).as_bytes());
        self.state = next.unwrap_or(State::FreeText(0));
    }

    pub fn is_in_call(&self) -> bool {
        matches!(self.state, State::Call(_))
    }

    /// Whether it would go on as one that has been told to [`Self::skip`].
    pub fn is_clear(&self) -> bool {
        self.state == State::FreeText(0)
    }

    pub fn skip(&mut self) {
        self.state = State::FreeText(0);
    }
}

impl CallVocabulary {
    pub fn new(token_bytes: impl IntoIterator<Item = Vec<u8>>, end_tokens: &[u32]) -> Self {
        let [all, writing, with_brace, ending_text, structural] = Default::default();
        let mut this = Self { bytes: Vec::new(), starts: vec![0], all, writing, with_brace, ending_text, structural };
        for (token, bytes) in (0..).zip(token_bytes) {
            let writes = !bytes.is_empty() && !end_tokens.contains(&token);
            for (mask, is_set) in [(&mut this.all, true), (&mut this.writing, writes)] {
                mask.resize(token as usize / 32 + 1, 0);
                mask[token as usize / 32] |= u32::from(is_set) << (token % 32);
            }
            // Anything can follow the start of a string or the end of a call.
            let mut outside = bytes.iter().take_while(|byte| !b"\"}".contains(byte));
            let is_structural = outside.all(|byte| b" \n\t\r{[],:0123456789+-.Etruefalsn".contains(byte));
            let ends_text = bytes.iter().any(|byte| matches!(byte, b'"' | b'\\' | ..b' '));
            this.with_brace.extend(bytes.contains(&b'{').then_some(token));
            this.ending_text.extend((writes && ends_text).then_some(token));
            this.structural.extend((writes && is_structural).then_some(token));
            this.bytes.extend(bytes);
            this.starts.push(this.bytes.len() as u32);
        }
        this
    }

    fn spelling(&self, token: u32) -> &[u8] {
        let bounds = self.starts.get(token as usize..token as usize + 2);
        bounds.map_or(&[], |bounds| &self.bytes[bounds[0] as usize..bounds[1] as usize])
    }

    /// `None` if all tokens are allowed.
    fn mask(&self, syntax: &CallSyntax, state: State) -> Option<Vec<u32>> {
        let fits = |token: &u32| syntax.after(state, self.spelling(*token)).is_some();
        let flipped = |mut mask: Vec<u32>, tokens: &mut dyn Iterator<Item = u32>| {
            tokens.for_each(|token| mask[token as usize / 32] ^= 1 << (token % 32));
            Some(mask)
        };
        match state {
            State::Call(json) if json.is_in_text() => {
                flipped(self.writing.clone(), &mut self.ending_text.iter().copied().filter(|token| !fits(token)))
            }
            State::Call(json) if json.is_in_escape() => {
                let tokens = (0..self.starts.len() as u32 - 1).filter(|&token| crate::has(&self.writing, token));
                flipped(vec![0; self.all.len()], &mut tokens.filter(fits))
            }
            State::Call(_) => flipped(vec![0; self.all.len()], &mut self.structural.iter().copied().filter(fits)),
            // Only a token that opens an object can go wrong inside it.
            _ if self.with_brace.iter().all(fits) => None,
            _ => flipped(self.all.clone(), &mut self.with_brace.iter().copied().filter(|token| !fits(token))),
        }
    }
}

impl CallMatcher {
    pub fn new(syntax: CallSyntax, vocabulary: Arc<CallVocabulary>) -> Self {
        Self { state: Some(syntax.start()), syntax, vocabulary, last_mask: None }
    }

    pub fn follow(&mut self, token: u32) {
        self.state = self.after(self.state, token);
    }

    /// Empty if none of them would exclude anything.
    pub fn masks(&mut self, draft: &[u32]) -> Vec<Vec<u32>> {
        let (mut state, mut masks) = (self.state, vec![self.mask(self.state)]);
        for &token in draft {
            state = self.after(state, token);
            masks.push(self.mask(state));
        }
        if masks.iter().all(Option::is_none) {
            return Vec::new();
        }
        masks.into_iter().map(|mask| mask.unwrap_or_else(|| self.vocabulary.all.clone())).collect()
    }

    fn after(&self, state: Option<State>, token: u32) -> Option<State> {
        self.syntax.after(state?, self.vocabulary.spelling(token))
    }

    fn mask(&mut self, state: Option<State>) -> Option<Vec<u32>> {
        let Some(state) = state else { return Some(Vec::new()) };
        self.last_mask.take_if(|(last, _)| *last != state);
        self.last_mask.get_or_insert_with(|| (state, self.vocabulary.mask(&self.syntax, state))).1.clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::has;

    #[test]
    fn masks_allow_exactly_the_tokens_that_fit_and_thoughts_have_none() {
        let reply = r#"<think><c>{'</think><c> {"a": {"b\u00e9\n": [1.5, true]}} x to=<|message|>{"c": 1}"#.as_bytes();
        let pieces = (1..5).flat_map(|len| reply.windows(len)).chain([&b"'"[..], b"\n", b"\":{'", b"", b"1"]);
        let token_bytes: Vec<_> = pieces.map(<[_]>::to_vec).collect();
        let end = token_bytes.len() as u32 - 1;
        let vocabulary = Arc::new(CallVocabulary::new(token_bytes.clone(), &[end]));
        for layout in CallSyntax::LAYOUTS {
            let syntax = CallSyntax { opener: "<c>".into(), layout, reasoning: ReasoningMode::Possible };
            assert!(CallSyntax::of_grammar(&syntax.to_grammar()) == Some(syntax.clone()));
            let mut matcher = CallMatcher::new(syntax.clone(), Arc::clone(&vocabulary));
            let ahead = matcher.masks(&Vec::from_iter(0..reply.len() as u32));
            for (position, ahead) in (0..reply.len() as u32).zip(ahead) {
                let (state, mask) =
                    (matcher.state.unwrap(), matcher.masks(&[]).pop().unwrap_or(vocabulary.all.clone()));
                for (token, bytes) in (0..).zip(&token_bytes) {
                    let writes_nothing = matches!(state, State::Call(_)) && (bytes.is_empty() || token == end);
                    assert_eq!(has(&mask, token), syntax.after(state, bytes).is_some() && !writes_nothing);
                }
                assert_eq!(mask, ahead);
                assert!(!matches!(state, State::Thinking(0) | State::Free) || matcher.masks(&[]).is_empty());
                matcher.follow(position);
            }
        }
    }
}
