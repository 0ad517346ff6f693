//! Decides which requests are evicted from a full queue to make room for another tenant's.

use std::collections::HashMap;

/// One choice of a request in the queue. Later requests have a higher `order`.
#[derive(Clone, Copy)]
pub struct QueueEntry<'a> {
    pub tenant: &'a str,
    pub weight: f64,
    pub order: u64,
    pub has_started: bool,
}

#[derive(Debug, PartialEq)]
enum Admission {
    None,
    /// The newcomer gets one of the slots that a journal has beyond its limit.
    Spare,
    /// The entry at this index is evicted.
    InsteadOf(usize),
}

/// Finds room for all `wanted` entries or for none, and returns the `order` of each request that is evicted for them.
pub fn make_room<'a>(
    mut entries: Vec<QueueEntry<'a>>,
    tenant: &'a str,
    weight: f64,
    wanted: usize,
    capacity: usize,
) -> Option<Vec<u64>> {
    let mut displaced = Vec::new();
    for _ in 0..wanted {
        match (entries.len() >= capacity).then(|| find_room(&entries, tenant, weight)) {
            None | Some(Admission::Spare) => {}
            Some(Admission::None) => return None,
            Some(Admission::InsteadOf(index)) => {
                let order = entries[index].order;
                entries.retain(|entry| entry.order != order);
                displaced.push(order);
            }
        }
        entries.push(QueueEntry { tenant, weight, order: u64::MAX, has_started: true });
    }
    Some(displaced)
}

/// A tenant may fill the queue, but loses entries to any tenant that has fewer for its weight.
fn find_room(entries: &[QueueEntry<'_>], tenant: &str, weight: f64) -> Admission {
    let mut counts = HashMap::<_, f64>::new();
    entries.iter().for_each(|entry| *counts.entry(entry.tenant).or_default() += 1.0);
    let own = counts.get(tenant).copied().unwrap_or(0.0);
    let keeps = |entry: &QueueEntry<'_>| (counts[entry.tenant] - 1.0) / entry.weight;
    let has_more = |entry: &QueueEntry<'_>| {
        entry.tenant != tenant && if own == 0.0 { keeps(entry) > 0.0 } else { keeps(entry) >= (own + 1.0) / weight }
    };
    let waiting = entries.iter().enumerate().filter(|(_, entry)| !entry.has_started && has_more(entry));
    match waiting.max_by_key(|(_, entry)| (keeps(entry).to_bits(), entry.order)) {
        Some((index, _)) => Admission::InsteadOf(index),
        None if own == 0.0 || entries.iter().any(has_more) => Admission::Spare,
        None => Admission::None,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn a_request_with_several_choices_gets_in_whole_and_is_turned_away_whole() {
        let queue = [1, 2, 2, 2, 3, 3].map(|order| QueueEntry { tenant: "a", weight: 1.0, order, has_started: false });
        let displaced = |tenant, wanted| make_room(queue.to_vec(), tenant, 1.0, wanted, 6);
        assert_eq!([displaced("b", 2), displaced("b", 3)], [Some(vec![3]), Some(vec![3, 2])]);
        assert_eq!([displaced("a", 1), displaced("b", 6)], [None, None]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn floods_end_up_with_places_by_weight_and_then_stop_displacing_each_other(weights in [1..6u8, 1..6u8, 1..6u8]) {
            let (names, weights) = (["a", "b", "c"], weights.map(f64::from));
            let entry = |tenant: usize, order| QueueEntry { tenant: names[tenant], weight: weights[tenant], order, has_started: false };
            let mut queue: Vec<_> = (0..120).map(|order| entry(0, order)).collect();
            for order in 120..900 {
                let tenant = order as usize % 3;
                if let Admission::InsteadOf(index) = find_room(&queue, names[tenant], weights[tenant]) {
                    prop_assert!(order < 800);
                    queue[index] = entry(tenant, order);
                }
            }
            for (name, weight) in names.into_iter().zip(weights) {
                let capacity = queue.iter().filter(|entry| entry.tenant == name).count() as f64;
                prop_assert!((capacity - 120.0 * weight / weights.iter().sum::<f64>()).abs() <= 5.0);
            }
        }
    }
}
