//! The next owner of a tenant's name gets neither its keys nor its cached prompts.

use std::fs;

use serde_json::json;
use standfast_loadtest::{Client, Server};

use crate::cluster_support::{PATIENT_FRONT, SECRET, Token};
use crate::operator::*;
use crate::shared_store::wait_for_key;
use crate::store_joining::{SQLITE_SCHEMA_2, sqlite};
use crate::store_support::Postgres;
use crate::support::*;

fn config(name: &str) -> String {
    format!("[[tenants]]\nname = '{name}'")
}

fn new_key(server: &Server, name: &str) -> String {
    command(server, &["key", "issue", name]).trim().into()
}

fn status_of(server: &Server, key: &str) -> u16 {
    server.client.with_key(key).get("/v1/models").unwrap().status
}

/// Whether a long prompt is found in the cache, the first time and the second.
fn hits(client: &Client) -> [bool; 2] {
    let body = json!({"prompt": vec![7; 100], "max_tokens": 1});
    [(); 2].map(|()| post(client, &body)["usage"]["prompt_tokens_details"]["cached_tokens"] != 0)
}

#[test]
fn a_name_that_returns_to_the_file_or_comes_from_another_front_finds_an_empty_cache_on_the_worker() {
    let token = Token::new(SECRET);
    let worker = token.worker(TINY).start().unwrap();
    let [front, other] = [(); 2].map(|()| token.front_with(TINY, &[&worker], &config("a")).start().unwrap());
    let new_hits = |server: &Server, name| hits(&server.client.with_key(&new_key(server, name)));
    assert_eq!(new_hits(&front, "a"), [false, true]);
    assert_eq!(new_hits(&front, "a"), [true, true]);
    assert_eq!(new_hits(&other, "a"), [false, true]);
    for name in ["b", "a"] {
        fs::write(front.config_path(), format!("{PATIENT_FRONT}\n{}", config(name))).unwrap();
        command(&front, &["reload"]);
    }
    assert_eq!(new_hits(&front, "a"), [false, true]);
    for _ in 0..2 {
        assert_eq!(hits(&add_tenant(&front, "stored", json!({}))), [false, true]);
        command(&front, &["tenant", "remove", "stored"]);
    }
}

#[test]
fn a_tenant_that_leaves_the_file_between_two_starts_loses_its_keys_but_not_if_the_file_is_forgotten() {
    let mut server = model(TINY).config(config("a")).unwrap().start().unwrap();
    let (mut key, stored) = (new_key(&server, "a"), issue_key(&server, "stored", json!({})));
    stop(&mut server);
    stop(&mut model(TINY).args(["--state-dir"]).args([server.state_dir()]).start().unwrap());
    server.run_again().unwrap();
    assert_eq!(status_of(&server, &key), 200);

    for is_from_schema_2 in [false, true] {
        stop(&mut server);
        if is_from_schema_2 {
            sqlite(&server.state_dir(), SQLITE_SCHEMA_2);
        }
        fs::write(server.config_path(), config("b")).unwrap();
        server.run_again().unwrap();
        fs::write(server.config_path(), config("a")).unwrap();
        restart(&mut server);
        assert_eq!([status_of(&server, &key), status_of(&server, &stored)], [401, 200]);
        key = new_key(&server, "a");
        assert_eq!(status_of(&server, &key), 200);
    }
}

#[test]
fn a_name_that_returns_to_servers_with_new_state_directories_gets_no_key_from_the_shared_store() {
    let postgres = Postgres::start();
    let start = |name| postgres.launch().config(config(name)).unwrap().start().unwrap();
    let mut first = start("a");
    let key = new_key(&first, "a");
    stop(&mut first);
    let mut successor = start("a");
    assert_eq!(status_of(&successor, &key), 200);
    stop(&mut successor);

    let _without = start("b");
    let with = start("a");
    assert_eq!(status_of(&with, &key), 401);
    let key = new_key(&with, "a");
    wait_for_key(&with, &key, 200);
}
