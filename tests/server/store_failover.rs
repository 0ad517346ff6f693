//! Access that has been withdrawn stays so, whatever becomes of the shared store.

use serde_json::json;
use standfast_control::Role;
use standfast_loadtest::{Server, wait_for};

use crate::operator::*;
use crate::shared_store::wait_for_key;
use crate::store_joining::{SQLITE_SCHEMA_2, sqlite};
use crate::store_support::Postgres;
use crate::support::*;

/// Takes a store back to that version.
const POSTGRES_SCHEMA_1: &str =
    "DROP TABLE IF EXISTS standfast.servers, standfast.configured_tenants, standfast.leases;
     DROP FUNCTION IF EXISTS standfast.announce, standfast.lease, standfast.leased_elsewhere;
     DROP TABLE IF EXISTS standfast.idempotency_keys, standfast.responses, standfast.runs;
     DROP FUNCTION IF EXISTS standfast.add_to_day, standfast.deliver_all;
     DELETE FROM standfast.versions WHERE version > 1";

fn status_of(server: &Server, key: &str) -> u16 {
    server.client.with_key(key).get("/v1/models").unwrap().status
}

fn last_change(postgres: &Postgres) -> String {
    postgres.sql("SELECT max(number) FROM standfast.changes")
}

fn lose_changes_after(postgres: &Postgres, number: &str) {
    postgres.sql(&format!("DELETE FROM standfast.changes WHERE number > {number}"));
}

#[test]
fn a_server_that_is_cut_off_refuses_issued_keys_after_its_grace_and_no_restart_renews_that() {
    let mut postgres = Postgres::start();
    let config = "limits.store_grace = '2s'\n[[tenants]]\nname = 'filed'\nkeys = ['in-the-file']";
    let mut server = postgres.launch().config(config).unwrap().start().unwrap();
    let key = issue_key(&server, "a", json!({}));
    wait_for_key(&server, &key, 200);
    postgres.stop();
    wait_for_key(&server, &key, 503);
    let assert_refusing = |server: &Server| {
        assert_error(&server.client.with_key(&key).post(TEXT, &short()).unwrap(), 503, "store_unavailable");
        assert_error(&server.client.get("/ready").unwrap(), 503, "store_unavailable");
        post(&server.client.with_key("in-the-file"), &short());
    };
    assert_refusing(&server);
    replace(&server, Role::Gateway);
    assert_refusing(&server);
    restart(&mut server);
    assert_refusing(&server);
    postgres.start_again();
    wait_for_key(&server, &key, 200);
}

#[test]
fn what_the_store_has_lost_comes_back_and_where_both_have_changed_a_withdrawal_wins() {
    let postgres = Postgres::start();
    let mut witness = postgres.launch().start().unwrap();
    let names = ["suspended", "removed", "both", "raised", "renewed", "reused", "untouched"];
    let [suspended, removed, both, raised, renewed, _, untouched] =
        names.map(|name| issue_key(&witness, name, json!({"max_concurrent": 5})));
    let kept = last_change(&postgres);
    for line in [
        "tenant suspend suspended",
        "tenant remove removed",
        "tenant suspend both",
        "tenant set raised --max-concurrent 9",
        "tenant remove renewed",
        "tenant add renewed",
    ] {
        command(&witness, &line.split(' ').collect::<Vec<_>>());
    }
    let issue = |server: &Server, name| command(server, &["key", "issue", name]).trim().to_owned();
    let [of_old_owner, of_new_owner] = ["reused", "renewed"].map(|name| issue(&witness, name));
    // It knows the same, and returns only after the operator has mended all.
    let mut late = postgres.launch().start().unwrap();
    [&mut witness, &mut late].into_iter().for_each(stop);
    lose_changes_after(&postgres, &kept);
    // And both are as an earlier version has left them.
    postgres.sql(POSTGRES_SCHEMA_1);
    sqlite(&witness.state_dir(), SQLITE_SCHEMA_2);

    let unaware = postgres.launch().start().unwrap();
    command(&unaware, &["tenant", "set", "both", "--weight", "4"]);
    command(&unaware, &["tenant", "remove", "reused"]);
    let of_reused = issue_key(&unaware, "reused", json!({}));
    let [of_removed, of_former_owner] = ["removed", "renewed"].map(|name| issue(&unaware, name));
    witness.run_again().unwrap();
    assert_eq!(status_of(&witness, &suspended), 403);
    wait_for_key(&unaware, &suspended, 403);
    for server in [&witness, &unaware] {
        assert_eq!([&suspended, &both].map(|key| status_of(server, key)), [403; 2]);
        let withdrawn = [&removed, &of_removed, &renewed, &of_former_owner, &of_old_owner];
        assert_eq!(withdrawn.map(|key| status_of(server, key)), [401; 5]);
        assert_eq!([&raised, &untouched, &of_new_owner, &of_reused].map(|key| status_of(server, key)), [200; 4]);
        assert_eq!(command_json(server, &["tenant", "show", "both"])["weight"], 4.0);
        assert_eq!(command_json(server, &["tenant", "show", "raised"])["max_concurrent"], 9);
        assert!(fails(server, &["tenant", "show", "removed"]).contains("no tenant"));
    }

    command(&unaware, &["tenant", "resume", "suspended"]);
    let newest = issue(&unaware, "renewed");
    late.run_again().unwrap();
    assert_eq!([&suspended, &newest, &both, &removed].map(|key| status_of(&late, key)), [200, 200, 403, 401]);
    assert_eq!(command_json(&late, &["tenant", "list"]), command_json(&unaware, &["tenant", "list"]));
}

#[test]
fn a_running_server_gives_a_suspension_back_and_one_that_joins_brings_its_own() {
    let (postgres, folder) = (Postgres::start(), tempfile::tempdir().unwrap());
    let server = postgres.launch().start().unwrap();
    let [a, b] = ["a", "b"].map(|name| issue_key(&server, name, json!({})));
    let kept = last_change(&postgres);
    command(&server, &["tenant", "suspend", "a"]);
    lose_changes_after(&postgres, &kept);
    let is_back = || {
        assert_eq!(status_of(&server, &a), 403);
        (last_change(&postgres) != kept).then_some(())
    };
    wait_for("the store to have it again", is_back).unwrap();

    for arguments in [["tenant", "add", "b"], ["tenant", "suspend", "b"]] {
        run(folder.path(), &arguments).unwrap();
    }
    let joined = postgres.launch().args(["--state-dir"]).args([folder.path()]).start().unwrap();
    assert_eq!([&a, &b].map(|key| status_of(&joined, key)), [403; 2]);
    wait_for_key(&server, &b, 403);
}

#[test]
fn a_lost_key_does_not_come_back_to_a_name_that_has_left_a_file_meanwhile() {
    let postgres = Postgres::start();
    let (staying, leaving) = ("[[tenants]]\nname = 'stays'\n", "[[tenants]]\nname = 'leaves'\n");
    let start = || postgres.launch().config(format!("{staying}{leaving}")).unwrap().start().unwrap();
    let mut witness = start();
    let keys = ["stays", "leaves"].map(|name| command(&witness, &["key", "issue", name]).trim().to_owned());
    stop(&mut witness);
    lose_changes_after(&postgres, "0");

    let unaware = start();
    for config in [staying.to_owned(), format!("{staying}{leaving}")] {
        std::fs::write(unaware.config_path(), config).unwrap();
        command(&unaware, &["reload"]);
    }
    // Its answer shows that the store has all of this server's earlier changes.
    command(&unaware, &["tenant", "add", "later"]);
    witness.run_again().unwrap();
    wait_for_key(&unaware, &keys[0], 200);
    for server in [&witness, &unaware] {
        assert_eq!(keys.each_ref().map(|key| status_of(server, key)), [200, 401]);
    }
}
