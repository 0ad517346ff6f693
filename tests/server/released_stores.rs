//! What release 0.1.0 has stored opens whole. See `store/fixtures/README.md`.

use std::fs;
use std::path::{Path, PathBuf};

use standfast_loadtest::Launch;

use crate::operator::*;
use crate::store_support::Postgres;
use crate::support::*;

fn stored(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("store/fixtures").join(name)
}

fn check(name: &str, launch: Launch) {
    let state = tempfile::tempdir_in(quick_disk()).unwrap();
    for file in ["standfast.db", "usage.spool"] {
        fs::copy(stored(name).join(file), state.path().join(file)).unwrap();
    }
    let server = launch.args(["--state-dir"]).args([state.path()]).start().unwrap();
    let usage = || Vec::from_iter(command(&server, &["usage", "--csv"]).lines().skip(1).map(String::from));
    assert_eq!(usage(), [r#""acme",4,0,8,0,37"#, r#""gone",1,0,2,0,5"#]);
    assert_eq!(command(&server, &["usage", "--by", "request"]).lines().count(), 1 + 5);
    let terms = command_json(&server, &["tenant", "show", "acme"]);
    assert!(terms["weight"] == 3.0 && terms["tokens_per_minute"] == 5000, "{terms}");
    assert!(command(&server, &["audit"]).contains("delete tenant"));

    let keys = fs::read_to_string(stored(name).join("keys.txt")).unwrap();
    let (key, revoked) = keys.trim().split_once('\n').unwrap();
    assert_error(&server.client.with_key(revoked).post(TEXT, &short()).unwrap(), 401, "invalid_api_key");
    command(&server, &["tenant", "set", "acme", "--tokens-per-month", "1000"]);
    post(&server.client.with_key(key), &short());
    assert_eq!(usage()[0], r#""acme",5,0,10,0,40"#);
}

#[test]
fn a_released_store_and_its_spool_open_whole() {
    check("alone", model(TINY));
}

#[test]
fn a_released_shared_store_and_a_member_open_whole() {
    let postgres = Postgres::start();
    postgres.sql(&fs::read_to_string(stored("member/postgres.sql")).unwrap());
    check("member", postgres.launch());
}
