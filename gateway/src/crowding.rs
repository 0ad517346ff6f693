//! Who gets a place in a queue that is full.

use std::collections::HashMap;

/// A place that a request has. The later requests have higher `order`.
#[derive(Clone, Copy)]
pub struct Occupant<'a> {
    pub tenant: &'a str,
    pub weight: f64,
    pub order: u64,
    pub has_started: bool,
}

#[derive(Debug, PartialEq)]
enum Room {
    None,
    /// In one of the slots that a journal has beyond its limit.
    Spare,
    /// The occupant at this index is turned away.
    InsteadOf(usize),
}

/// Finds all the `wanted` places or none, and returns the `order` of each request that is turned away for them.
pub fn make_room<'a>(
    mut occupants: Vec<Occupant<'a>>,
    tenant: &'a str,
    weight: f64,
    wanted: usize,
    places: usize,
) -> Option<Vec<u64>> {
    let mut displaced = Vec::new();
    for _ in 0..wanted {
        match (occupants.len() >= places).then(|| find_room(&occupants, tenant, weight)) {
            None | Some(Room::Spare) => {}
            Some(Room::None) => return None,
            Some(Room::InsteadOf(index)) => {
                let order = occupants[index].order;
                occupants.retain(|occupant| occupant.order != order);
                displaced.push(order);
            }
        }
        occupants.push(Occupant { tenant, weight, order: u64::MAX, has_started: true });
    }
    Some(displaced)
}

/// A tenant may fill the queue, but gives places up to any that has fewer for its weight.
fn find_room(occupants: &[Occupant<'_>], tenant: &str, weight: f64) -> Room {
    let mut counts = HashMap::<_, f64>::new();
    occupants.iter().for_each(|occupant| *counts.entry(occupant.tenant).or_default() += 1.0);
    let own = counts.get(tenant).copied().unwrap_or(0.0);
    let keeps = |occupant: &Occupant<'_>| (counts[occupant.tenant] - 1.0) / occupant.weight;
    let is_richer = |occupant: &Occupant<'_>| {
        occupant.tenant != tenant
            && if own == 0.0 { keeps(occupant) > 0.0 } else { keeps(occupant) >= (own + 1.0) / weight }
    };
    let waiting = occupants.iter().enumerate().filter(|(_, occupant)| !occupant.has_started && is_richer(occupant));
    match waiting.max_by_key(|(_, occupant)| (keeps(occupant).to_bits(), occupant.order)) {
        Some((index, _)) => Room::InsteadOf(index),
        None if own == 0.0 || occupants.iter().any(is_richer) => Room::Spare,
        None => Room::None,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn a_request_with_several_choices_gets_in_whole_and_is_turned_away_whole() {
        let queue = [1, 2, 2, 2, 3, 3].map(|order| Occupant { tenant: "a", weight: 1.0, order, has_started: false });
        let displaced = |tenant, wanted| make_room(queue.to_vec(), tenant, 1.0, wanted, 6);
        assert_eq!([displaced("b", 2), displaced("b", 3)], [Some(vec![3]), Some(vec![3, 2])]);
        assert_eq!([displaced("a", 1), displaced("b", 6)], [None, None]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn floods_end_up_with_places_by_weight_and_then_stop_displacing_each_other(weights in [1..6u8, 1..6u8, 1..6u8]) {
            let (names, weights) = (["a", "b", "c"], weights.map(f64::from));
            let occupant = |tenant: usize, order| Occupant { tenant: names[tenant], weight: weights[tenant], order, has_started: false };
            let mut queue: Vec<_> = (0..120).map(|order| occupant(0, order)).collect();
            for order in 120..900 {
                let tenant = order as usize % 3;
                if let Room::InsteadOf(index) = find_room(&queue, names[tenant], weights[tenant]) {
                    prop_assert!(order < 800);
                    queue[index] = occupant(tenant, order);
                }
            }
            for (name, weight) in names.into_iter().zip(weights) {
                let places = queue.iter().filter(|occupant| occupant.tenant == name).count() as f64;
                prop_assert!((places - 120.0 * weight / weights.iter().sum::<f64>()).abs() <= 5.0);
            }
        }
    }
}
