//! Stop strings, found by Knuth, Morris and Pratt's method. Each byte of a reply takes a few steps for each string,
//! however long and alike they are. One automaton for all would take milliseconds to build, and these tables take about
//! as long as reading the strings.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// A request's stop strings, which its choices share.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(from = "Vec<String>", into = "Vec<String>")]
pub struct Stops(Arc<[Stop]>);

struct Stop {
    text: String,
    /// For each length of a partial match, the next shorter one that it ends in.
    fallbacks: Vec<u16>,
}

/// Cuts a text before its first stop string, and holds back any ending that might still become one.
pub struct StopFilter {
    stops: Stops,
    /// For each stop string, how many of its first bytes the text ends in.
    matched: Vec<u16>,
    held: String,
    /// The index of the stop string that has ended the text.
    ended_by: Option<usize>,
    /// A stop string that ends in the next text does not count.
    pub ignores_matches: bool,
    /// It cuts after the stop string instead.
    pub keeps_match: bool,
}

impl Stops {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

/// An empty string stops nothing. None may be longer than 65,535 bytes.
impl From<Vec<String>> for Stops {
    fn from(texts: Vec<String>) -> Self {
        Self(texts.into_iter().filter(|text| !text.is_empty()).map(Stop::new).collect())
    }
}

impl From<Stops> for Vec<String> {
    fn from(stops: Stops) -> Self {
        stops.0.iter().map(|stop| stop.text.clone()).collect()
    }
}

impl Stop {
    fn new(text: String) -> Self {
        let mut stop = Self { fallbacks: vec![0; text.len() + 1], text };
        for len in 1..stop.text.len() {
            stop.fallbacks[len + 1] = stop.advance(stop.fallbacks[len], stop.text.as_bytes()[len]);
        }
        stop
    }

    fn advance(&self, mut matched: u16, byte: u8) -> u16 {
        loop {
            match matched {
                _ if self.text.as_bytes().get(usize::from(matched)) == Some(&byte) => return matched + 1,
                0 => return 0,
                _ => matched = self.fallbacks[usize::from(matched)],
            }
        }
    }
}

impl StopFilter {
    pub fn new(stops: Stops) -> Self {
        let (matched, held) = (vec![0; stops.0.len()], String::new());
        Self { matched, stops, held, ended_by: None, ignores_matches: false, keeps_match: false }
    }

    pub fn is_clear(&self) -> bool {
        self.held.is_empty()
    }

    pub fn held_bytes(&self) -> usize {
        self.held.len()
    }

    pub fn ended_by(&self) -> Option<&str> {
        self.ended_by.map(|index| self.stops.0[index].text.as_str())
    }

    /// Returns the text that is now safe to send, and whether a stop string has ended the reply. With `last`, it
    /// releases all that it holds, and no match spans this text and the next.
    pub fn push(&mut self, text: &str, last: bool) -> (String, bool) {
        let (before, mut found) = (self.held.len(), None::<usize>);
        self.held.push_str(text);
        for (index, (stop, matched)) in self.stops.0.iter().zip(&mut self.matched).enumerate() {
            for (end, byte) in (before + 1..).zip(text.bytes()) {
                *matched = stop.advance(*matched, byte);
                if usize::from(*matched) == stop.text.len() && !self.ignores_matches {
                    let cut = if self.keeps_match { end } else { end - stop.text.len() };
                    if found.is_none_or(|earlier| cut < earlier) {
                        (found, self.ended_by) = (Some(cut), Some(index));
                    }
                }
            }
        }
        if last || found.is_some() {
            self.matched.fill(0);
        }
        let partial_match = self.matched.iter().max().map_or(0, |&matched| usize::from(matched));
        let safe = self.held.drain(..found.unwrap_or(self.held.len() - partial_match)).collect();
        if found.is_some() {
            self.held.clear();
        }
        (safe, found.is_some())
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn filter(stops: &[impl ToString], pieces: &[impl AsRef<str>]) -> (Vec<String>, bool) {
        let mut filter = StopFilter::new(stops.iter().map(ToString::to_string).collect::<Vec<_>>().into());
        let mut sent = Vec::new();
        for (index, piece) in pieces.iter().enumerate() {
            let (text, stopped) = filter.push(piece.as_ref(), index + 1 == pieces.len());
            sent.push(text);
            if stopped {
                return (sent, true);
            }
        }
        (sent, false)
    }

    #[test]
    fn no_part_of_a_stop_string_is_sent() {
        assert_eq!(
            filter(&["een bl"], &["red", " green", " blue"]),
            (["red", " gr", ""].map(String::from).into(), true)
        );
    }

    #[test]
    fn held_text_is_sent_when_the_reply_ends() {
        assert_eq!(filter(&["blue!"], &["a bl", "ue"]), (["a ", "blue"].map(String::from).into(), false));
    }

    /// Searching what is held back for each token would take minutes here.
    #[test]
    fn long_stop_strings_that_nearly_match_hold_back_no_more_than_they_must() {
        let stops: Vec<_> = (0..64).map(|index| format!("{}b{index:02}", "a".repeat(1021))).collect();
        let (sent, was_stopped) = filter(&stops, &[vec!["a"; 100_000], vec!["b6", "3", "c"]].concat());
        assert!(was_stopped && sent[..1021].concat().is_empty() && sent[1021] == "a");
        assert_eq!(sent.concat().len(), 100_000 - 1021);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn it_agrees_with_searching_the_whole_text_after_each_token(
            stops in vec("[abé]{1,5}", 0..3),
            pieces in vec("[abé]{0,3}", 1..12),
        ) {
            let stopped = (1..=pieces.len()).map(|count| pieces[..count].concat()).find_map(|text| {
                stops.iter().filter_map(|stop| text.find(stop)).min().map(|end| text[..end].to_owned())
            });
            let (sent, was_stopped) = filter(&stops, &pieces);
            prop_assert_eq!((was_stopped, sent.concat()), (stopped.is_some(), stopped.unwrap_or(pieces.concat())));
        }

        #[test]
        fn a_stop_string_is_found_wherever_the_text_is_split(stop in "[abé]{1,4}", text in "[abé]{1,12}") {
            let expected = text.split_once(&stop).map_or((&*text, false), |(before, _)| (before, true));
            for (position, _) in text.char_indices() {
                let (sent, was_stopped) = filter(&[&stop], &[&text[..position], &text[position..]]);
                prop_assert_eq!((&*sent.concat(), was_stopped), expected);
            }
        }
    }
}
