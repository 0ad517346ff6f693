use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Map, Value, json};
use standfast_control::Requester;

use super::*;

fn store() -> (tempfile::TempDir, Store) {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("usage.spool"), vec![0; 256 << 10]).unwrap();
    let store = Store::prepare(folder.path()).unwrap();
    (folder, store)
}

fn bill(id: usize, tenant: &str, time: &str) -> Bill {
    let (id, time, tenant, key, model) = (id.to_string(), time.parse().unwrap(), tenant.into(), "k".into(), "m".into());
    Bill {
        id,
        time,
        tenant,
        key,
        model,
        outcome: Outcome::Complete,
        prompt_tokens: 3,
        cached_tokens: 0,
        completion_tokens: 4,
    }
}

fn answer(store: &mut Store, id: &str, call: Call) -> Result<Value> {
    store.answer(call, &Caller { requester: &Requester { actor: "test".into(), call: id.into() }, configured: &[] })
}

const NOON: &str = "2030-01-31T12:00:00Z";

proptest! {
    #![proptest_config(ProptestConfig { cases: 12, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    /// Each step is a bill's size, and what happens to its writer.
    #[test]
    fn every_bill_is_counted_once_over_laps_deaths_and_repeats(steps in prop::collection::vec((0..9000usize, 0..12), 200..400)) {
        let (folder, mut store) = store();
        let file = File::options().read(true).write(true).open(folder.path().join(SPOOL_FILE)).unwrap();
        let (spool, mut end) = (Spool::in_memory((file.try_clone().unwrap(), 0), 256 << 10), 0);
        for (id, &(size, fate)) in steps.iter().enumerate() {
            let (bill, start) = (Bill { model: "m".repeat(size), ..bill(id, "a", NOON) }, end);
            while spool.append(&bill, store.imported().unwrap(), &mut end).is_err() {
                store.import().unwrap();
            }
            if fate == 0 {
                // It died before the last byte.
                file.write_all_at(b"?", (end - 1) % spool.size()).unwrap();
                prop_assert_eq!(store.import().unwrap(), start);
            }
            if fate <= 1 {
                end = store.import().unwrap();
                spool.append(&bill, store.imported().unwrap(), &mut end).unwrap();
            }
        }
        prop_assert!(end > 2 * spool.size());
        let usage = store.usage(&UsageQuery::default()).unwrap();
        prop_assert_eq!(&usage["tenants"]["a"]["requests"], steps.len());
        prop_assert_eq!(&usage["tenants"]["a"]["completion_tokens"], 4 * steps.len());
    }
}

#[test]
fn a_later_bill_takes_the_place_of_a_checkpoint_also_on_another_day() {
    let (_folder, mut store) = store();
    let (eve, morning, later) = ("2030-01-01T23:59:59Z", "2030-01-02T00:00:01Z", "2030-01-02T00:00:02Z");
    // Each bill, and then the day's sums of failures and completion tokens.
    for (outcome, time, completion_tokens, day, sums) in [
        (Outcome::Running, eve, 5, "2030-01-01", [0, 5]),
        (Outcome::Running, eve, 9, "2030-01-01", [0, 9]),
        (Outcome::Running, morning, 7, "2030-01-01", [0, 9]),
        (Outcome::Complete, morning, 12, "2030-01-02", [0, 12]),
        (Outcome::Running, later, 20, "2030-01-02", [0, 12]),
        (Outcome::Failed, later, 0, "2030-01-02", [1, 0]),
        (Outcome::Complete, morning, 12, "2030-01-02", [1, 0]),
    ] {
        store.record(&[Bill { outcome, completion_tokens, ..bill(0, "a", time) }]).unwrap();
        let days = store.usage(&UsageQuery { by: Grouping::Day, ..UsageQuery::default() }).unwrap();
        let found = json!({"requests": 1, "failed": sums[0], "prompt_tokens": 3, "cached_tokens": 0, "completion_tokens": sums[1]});
        assert_eq!(days["days"], json!({day: found}));
    }
}

#[test]
fn a_start_keeps_the_bills_before_a_torn_record_and_clears_those_after_it() {
    let (folder, mut store) = store();
    let memory = || Spool::in_memory((tempfile::tempfile().unwrap(), 4096), Spool::size_in(folder.path()));
    let (before, after, mut end) = (memory(), memory(), 0);
    let ends = [0, 1, 2].map(|id| before.append(&bill(id, "a", NOON), 0, &mut end).map(|()| end).unwrap());
    before.make_copy(folder.path(), 0..end).unwrap();
    File::options().write(true).open(folder.path().join(SPOOL_FILE)).unwrap().write_all_at(b"?", ends[1] - 1).unwrap();

    assert_eq!(store.load_spool(&after).unwrap(), 0..ends[0]);
    let ((copy, _), mut end) = (after.make_copy(folder.path(), 0..ends[0]).unwrap(), ends[0]);
    after.append(&bill(3, "a", NOON), 0, &mut end).unwrap();
    after.sync_to(&copy, ends[0]..end).unwrap();
    assert_eq!((store.import().unwrap(), end), (ends[1], ends[1]));
}

#[test]
fn days_and_months_end_at_midnight_in_utc() {
    let (_folder, mut store) = store();
    let times = ["2029-12-31T23:59:59.9999Z", "2030-01-01T00:00:00Z", "2030-01-01T18:00:00-07:00"];
    store.record(&[0, 1, 2].map(|id| bill(id, "a", times[id]))).unwrap();
    let day = "2030-01-01".parse().ok();
    let requests = store.usage(&UsageQuery { by: Grouping::Request, since: day, until: day, ..UsageQuery::default() });
    assert_eq!(
        requests.unwrap()["requests"].as_array().unwrap().iter().map(|row| &row["id"]).collect::<Vec<_>>(),
        ["1"]
    );
    let days = store.usage(&UsageQuery { by: Grouping::Day, ..UsageQuery::default() }).unwrap();
    assert_eq!(
        days["days"].as_object().unwrap().keys().collect::<Vec<_>>(),
        ["2029-12-31", "2030-01-01", "2030-01-02"]
    );

    let [december, january] = [times[0], NOON].map(|time| Month::of(time.parse().unwrap()));
    assert_eq!((december.end().to_string(), december.number() + 1), (times[1].into(), january.number()));
    assert_eq!(store.month_tokens(january).unwrap()["a"], 14);
}

#[test]
fn a_call_that_is_repeated_has_its_effect_once() {
    let (_folder, mut store) = store();
    answer(&mut store, "1", Call::PutTenant("a".into(), Map::new())).unwrap();
    let issued = [0, 1].map(|_| answer(&mut store, "2", Call::IssueKey("a".into(), Map::new())).unwrap());
    let keys = store.updates_since(0).unwrap().keys;
    assert!(keys.len() == 1 && keys[0].digest == KeyDigest::of(issued[1]["key"].as_str().unwrap()));
    (0..2).for_each(|_| _ = answer(&mut store, "3", Call::DeleteTenant("a".into())).unwrap());
    assert!(matches!(answer(&mut store, "4", Call::DeleteTenant("a".into())), Err(Error::Missing(_))));
    let audit = store.audit(0).unwrap();
    let actions: Vec<_> = audit["entries"].as_array().unwrap().iter().map(|entry| &entry["action"]).collect();
    assert_eq!(actions, [&json!("set tenant"), &json!("issue key"), &json!("delete tenant")]);
}

#[test]
fn of_a_repeatable_requests_runs_the_furthest_counts_in_the_spool_and_in_the_ledger() {
    let outcomes = [Outcome::Running, Outcome::HungUp, Outcome::Failed, Outcome::Complete];
    let (folder, mut store) = store();
    let file = File::options().read(true).write(true).open(folder.path().join(SPOOL_FILE)).unwrap();
    let (spool, mut end, mut furthest) = (Spool::in_memory((file, 0), 256 << 10), 0, [0; 10]);
    for step in 0..200 {
        let (request, completion_tokens) = (step % 10, (step * step * 37 % 101) as u32);
        let id = format!("{request}{REPEATABLE_SUFFIX}");
        let run = Bill { id, outcome: outcomes[step / 10 % 4], completion_tokens, ..bill(0, "a", NOON) };
        spool.append(&run, store.imported().unwrap(), &mut end).unwrap();
        furthest[request] = run.tokens().max(furthest[request]);
        assert_eq!(store.bill_of(&run.id, &spool, end, Vec::new()).unwrap().unwrap().tokens(), furthest[request]);
        if step % 25 == 24 {
            assert_eq!(store.month_tokens(Month::of(run.time)).unwrap()["a"], furthest.iter().sum::<u64>());
        }
    }
    assert_eq!(store.usage(&UsageQuery::default()).unwrap()["tenants"]["a"]["requests"], 10);
}
