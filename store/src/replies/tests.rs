use std::fs;

use super::*;

fn owner(tenant: &str, since_ms: i64) -> Owner {
    Owner { tenant: tenant.into(), since_ms }
}

fn at(now_ms: i64) -> Expiry {
    Expiry { now_ms, expires_ms: now_ms + 100 }
}

fn is_on_disk(folder: &Path, text: &str) -> bool {
    let has = |bytes: Vec<u8>| String::from_utf8_lossy(&bytes).contains(text);
    fs::read_dir(folder).unwrap().any(|file| has(fs::read(file.unwrap().path()).unwrap()))
}

#[test]
fn a_key_keeps_its_first_claim_and_start_until_it_expires_and_an_owner_has_only_so_many() {
    let folder = tempfile::tempdir().unwrap();
    let store = ReplyStore::open(folder.path()).unwrap();
    let key = |tenant, name| IdempotencyKey { owner: owner(tenant, 0), digest: format!("{tenant} {name}") };
    let claim = |key, claim, now_ms| store.claim_key(&key, claim, 2, at(now_ms)).unwrap().map(|state| state.claim);
    assert_eq!([claim(key("a", 1), "x", 0), claim(key("a", 1), "y", 99)], [Some("x".into()), Some("x".into())]);
    let start = |claim, start| store.start_key(&key("a", 1), claim, start).unwrap().and_then(|state| state.start);
    assert_eq!([start("y", "0"), start("x", "1"), start("x", "2")], [None, Some("1".into()), Some("1".into())]);
    store.release_key(&key("a", 1), "x").unwrap();
    assert!(store.key(&key("a", 1), 99).unwrap().is_some());
    assert_eq!(claim(key("a", 1), "y", 100).unwrap(), "y");
    assert_eq!(store.key(&key("a", 1), 100).unwrap().unwrap().start, None);

    assert!(claim(key("a", 2), "x", 150).is_some() && claim(key("a", 3), "x", 150).is_none());
    assert!(claim(key("a", 2), "x", 150).is_some() && claim(key("b", 3), "x", 150).is_some());
    store.sweep(200, &[]).unwrap();
    assert!(claim(key("a", 3), "x", 200).is_some());
}

#[test]
fn text_leaves_the_disk_when_it_is_deleted_evicted_expired_or_disowned() {
    let (folder, mut random) = (tempfile::tempdir().unwrap(), 7_usize);
    let store = ReplyStore::open(folder.path()).unwrap();
    let mut add = |owner: &Owner, id: &str, now_ms| {
        random = (random * 31 + 11) % 997;
        let input = format!("<secret {id}>").repeat(1 + random);
        let new = NewResponse { id, model: "m", response: "{}", input: &input, job: None };
        assert!(store.add_response(owner, &new, 100_000, at(now_ms)).unwrap());
    };
    let has = |owner: &Owner, id: &str| {
        let is_found = store.response(owner, id, Part::Input, 0).unwrap().is_some();
        assert_eq!(is_on_disk(folder.path(), &format!("<secret {id}>")), is_found, "{id}");
        is_found
    };
    let (a, b, c) = (owner("a", 0), owner("b", 0), owner("c", 0));
    add(&b, "b", 0);
    add(&c, "c", 50);
    (0..60).for_each(|id| add(&a, &id.to_string(), 50));
    let kept = Vec::from_iter((0..60).filter(|id| has(&a, &id.to_string())));
    assert!((5..40).contains(&kept.len()) && kept[0] + kept.len() == 60, "{kept:?}");

    assert_eq!(store.response(&b, "59", Part::None, 0).unwrap(), None);
    let delete = |owner, call| store.delete_response(owner, "59", call, 0).unwrap();
    assert_eq!([delete(&b, "1"), delete(&a, "1"), delete(&a, "1"), delete(&a, "2")], [false, true, true, false]);
    add(&a, "59", 50);
    assert!(!has(&a, "59") && has(&a, "58") && has(&b, "b") && has(&c, "c"));
    store.sweep(100, &[owner("c", 1), owner("a", 0)]).unwrap();
    assert!(has(&a, "58") && !has(&b, "b") && !has(&c, "c"));
}

#[test]
fn a_running_response_is_never_evicted_and_its_first_end_counts() {
    let (folder, a) = (tempfile::tempdir().unwrap(), owner("a", 0));
    let store = ReplyStore::open(folder.path()).unwrap();
    let add = |id, job| {
        let new = NewResponse { id, model: "m", response: "queued", input: "[]", job };
        store.add_response(&a, &new, 2000, at(0)).unwrap()
    };
    assert!(add("1", Some("job")) && !add("2", Some("job")) && add("3", None) && add("4", None));
    assert_eq!(store.own_jobs().unwrap(), [(a.clone(), "1".into())]);
    ["cancelled", "completed"].into_iter().for_each(|end| store.end_response(&a, "1", [end, "events"], 2000).unwrap());
    let ended = StoredResponse { response: "cancelled".into(), runner: None, part: Some("events".into()) };
    assert_eq!(store.response(&a, "1", Part::Events, 0).unwrap(), Some(ended));
    assert!(store.own_jobs().unwrap().is_empty());
}
