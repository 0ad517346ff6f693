/// Cuts a reply before its first stop string, and holds back any ending that might still become one.
pub struct StopFilter {
    stops: Vec<String>,
    held: String,
}

impl StopFilter {
    /// None of the `stops` may be empty.
    pub fn new(stops: Vec<String>) -> Self {
        Self { stops, held: String::new() }
    }

    pub fn is_clear(&self) -> bool {
        self.held.is_empty()
    }

    /// Returns the text that is now safe to send, and whether a stop string has ended the reply.
    pub fn push(&mut self, text: &str, last: bool) -> (String, bool) {
        self.held.push_str(text);
        let found = self.stops.iter().filter_map(|stop| self.held.find(stop)).min();
        let could_begin_a_stop = |start: &usize| self.stops.iter().any(|stop| stop.starts_with(&self.held[*start..]));
        let doubtful = || self.held.char_indices().map(|(start, _)| start).find(could_begin_a_stop).filter(|_| !last);
        let safe = found.or_else(doubtful).unwrap_or(self.held.len());
        (self.held.drain(..safe).collect(), found.is_some())
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn filter(stops: &[impl ToString], pieces: &[impl AsRef<str>]) -> (Vec<String>, bool) {
        let mut filter = StopFilter::new(stops.iter().map(ToString::to_string).collect());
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
