//! How a state directory comes to a shared store, and what keeps it out.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use standfast_control::Role;
use standfast_loadtest::{Launch, Server};

use crate::operator::*;
use crate::shared_store::{flush, wait_for_key};
use crate::store_support::{PASSWORD, Postgres};
use crate::support::*;
use crate::tls_support::{Certificates, P256};

/// Takes a database back to that version.
pub const SQLITE_SCHEMA_2: &str = "DROP TABLE IF EXISTS configuration; DROP TABLE IF EXISTS configured_tenants;
    DROP TABLE IF EXISTS leases; DROP TABLE IF EXISTS owners; DROP INDEX IF EXISTS running_requests; PRAGMA user_version = 2";

fn with_store(url: &str) -> Launch {
    model(TINY).env("STANDFAST_STORE", url)
}

fn in_dir(launch: Launch, state_dir: &Path) -> Launch {
    launch.args(["--state-dir"]).args([state_dir])
}

#[track_caller]
fn refuses(launch: Launch, cause: &str) {
    assert!(!refuses_to_start(launch, &[cause]).contains("sesame"));
}

pub fn sqlite(state_dir: &Path, sql: &str) {
    let script = "import sqlite3, sys; sqlite3.connect(sys.argv[1]).executescript(sys.argv[2])";
    let mut python = std::process::Command::new("python3");
    assert!(python.args(["-c", script]).arg(state_dir.join("standfast.db")).arg(sql).status().unwrap().success());
}

fn usage(server: &Server) -> Vec<String> {
    command(server, &["usage", "--csv"]).lines().skip(1).map(String::from).collect()
}

#[test]
fn a_state_directory_brings_its_tenants_keys_and_usage_and_again_if_the_store_loses_them() {
    let (postgres, folder) = (Postgres::start(), tempfile::tempdir_in(quick_disk()).unwrap());
    // PostgreSQL takes such a name neither as text nor into an index.
    let name: String = std::iter::repeat_with(fastrand::alphanumeric).take(4000).collect();
    let config = format!("[[models]]\nsource = '{TINY}'\nname = \"\\u0000{name}\"");
    let mut alone = in_dir(launch().config(config).unwrap(), folder.path()).start().unwrap();
    let keys = ["both", "old", "revoked"].map(|name| issue_key(&alone, name, json!({"weight": 3})));
    [0, 0, 1].into_iter().for_each(|tenant| _ = post(&alone.client.with_key(&keys[tenant]), &short()));
    command(&alone, &["tenant", "remove", "revoked"]);
    flush(&alone);
    stop(&mut alone);
    drop(alone);
    // As the first version of the schema, and with a request that only the day's sum remembers.
    let older = "DROP TABLE membership; DROP TABLE outbox; DROP TABLE elsewhere; PRAGMA user_version = 1";
    sqlite(folder.path(), &format!("{SQLITE_SCHEMA_2}; {older}; DELETE FROM requests WHERE number = 1"));

    let first = postgres.launch().start().unwrap();
    let newer = issue_key(&first, "both", json!({"weight": 7}));
    post(&first.client.with_key(&newer), &short());
    postgres.sql("CREATE TABLE public.kept AS SELECT max(number) FROM standfast.changes");
    refuses(in_dir(postgres.launch(), folder.path()), r#"other tenants with the names {"both"}"#);
    let own: Value = serde_json::from_str(&run(folder.path(), &["key", "list", "both", "--json"]).unwrap()).unwrap();
    run(folder.path(), &["key", "revoke", own["keys"][0]["id"].as_str().unwrap()]).unwrap();
    let mut joined = in_dir(postgres.launch(), folder.path()).start().unwrap();
    post(&joined.client.with_key(&newer), &short());
    let assert_whole = |revoked: &str| {
        for server in [&first, &joined] {
            wait_for_key(server, &keys[1], 200);
            [&keys[0], &keys[2], revoked].into_iter().for_each(|key| wait_for_key(server, key, 401));
            assert_eq!(command_json(server, &["tenant", "show", "both"])["weight"], 7.0);
            flush(server);
        }
        assert_eq!(usage(&first), [r#""both",4,0,8,0,12"#, r#""old",1,0,2,0,3"#]);
    };
    assert_whole("no such key");
    assert!(command(&first, &["audit"]).contains(r#"{"replaced_terms":[{"name":"both","weight":3.0"#));
    for (by, lines) in [("request", 3), ("key", 2), ("model", 2), ("day", 1)] {
        let listed = command(&joined, &["usage", "--by", by, "--tenant", "both", "--since", "2001-01-01"]);
        assert_eq!(listed.lines().count(), 1 + lines, "{listed}");
    }

    // As after a restore from a backup that is older than the joining, the revocation and every bill.
    let issued = command_json(&first, &["key", "list", "both"])["keys"].take();
    command(&first, &["key", "revoke", issued[1]["id"].as_str().unwrap()]);
    postgres.sql(
        "UPDATE standfast.store SET deliveries = deliveries;
         DELETE FROM standfast.changes WHERE number > (TABLE public.kept);
         DELETE FROM standfast.members; DELETE FROM standfast.requests; DELETE FROM standfast.days",
    );
    assert_whole(&newer);
    let third = postgres.launch().start().unwrap();
    wait_for_key(&third, &keys[1], 200);
    wait_for_key(&third, &newer, 401);

    stop(&mut joined);
    assert!(fails(&joined, &["tenant", "remove", "old"]).contains("through a running server"));
    refuses(in_dir(model(TINY), folder.path()), "has joined a shared store");
    postgres.sql_in("postgres", "CREATE DATABASE other OWNER standfast");
    refuses(in_dir(with_store(&postgres.url().replace("books", "other")), folder.path()), "has joined another");
    sqlite(folder.path(), "DELETE FROM membership");
    post(&in_dir(model(TINY), folder.path()).start().unwrap().client.with_key(&keys[1]), &short());
}

#[test]
fn of_two_that_join_at_once_with_one_name_the_later_loses_its_keys_and_a_copy_keeps_them() {
    let (postgres, [folder, copy]) = (Postgres::start(), [(); 2].map(|()| tempfile::tempdir_in(quick_disk()).unwrap()));
    let issue = |folder: &Path, name| run(folder, &["key", "issue", name]).unwrap().trim().to_owned();
    let [of_namesake, of_own] = ["both", "own"].map(|name| {
        run(folder.path(), &["tenant", "add", name]).unwrap();
        issue(folder.path(), name)
    });
    run(folder.path(), &["backup", copy.path().join("standfast.db").to_str().unwrap()]).unwrap();
    let of_copy = issue(copy.path(), "own");

    // The joining finds the name free, and is held up until it is taken.
    let first = postgres.launch().start().unwrap();
    postgres.sql("ALTER TABLE standfast.changes ADD CONSTRAINT held_up CHECK (false)");
    refuses(in_dir(postgres.launch(), folder.path()), "held_up");
    postgres.sql("ALTER TABLE standfast.changes DROP CONSTRAINT held_up");
    let of_first = issue_key(&first, "both", json!({}));
    let joined = [&folder, &copy].map(|folder| in_dir(postgres.launch(), folder.path()).start().unwrap());
    for server in [&first, &joined[0], &joined[1]] {
        [&of_copy, &of_own, &of_first].into_iter().for_each(|key| wait_for_key(server, key, 200));
        assert_eq!(server.client.with_key(&of_namesake).get("/v1/models").unwrap().status, 401);
    }
}

#[test]
fn a_bad_store_is_refused_with_its_cause_and_without_its_password() {
    let mut postgres = Postgres::start();
    let url = postgres.url();
    for (from, to, cause) in [
        ("postgres:", "mysql:", "must look like postgres://"),
        ("open-", "open@", "write them as %40"),
        ("books", "books?sesame=1", "unknown or malformed option"),
        ("books", "books?sslmode=sesame", "invalid value for option `sslmode`"),
        ("books", "books?sslmode=require", "does not support TLS"),
        ("books", "absent", "does not exist"),
        ("books", "postgres", "permission denied"),
        ("open-", "shut-", "password authentication failed"),
    ] {
        refuses(model(TINY).args(["--store", &url.replace(from, to)]), cause);
    }

    let mut server = model(TINY).config(format!("store = '{url}'")).unwrap().start().unwrap();
    assert_error(&server.client.post(TEXT, &short()).unwrap(), 401, "invalid_api_key");
    let key = issue_key(&server, "a", json!({}));
    postgres.sql("ALTER USER standfast PASSWORD 'new-sesame'");
    assert!(fails(&server, &["tenant", "remove", "a"]).contains("password authentication failed"));
    let url = url.replace("open-", "new-");
    fs::write(server.config_path(), format!("store = '{url}'")).unwrap();
    command(&server, &["reload"]);
    command(&server, &["tenant", "add", "b"]);

    postgres.sql("INSERT INTO standfast.versions VALUES (99)");
    refuses(with_store(&url), "version 99 of the schema");
    wait_for_log(&server, "version 99 of the schema");
    restart_keeper(&mut server);
    post(&server.client.with_key(&key), &short());
    assert!(!server.log().unwrap().contains("sesame"));
    postgres.stop();
    refuses(with_store(&url), "PostgreSQL is unavailable");
}

#[test]
fn over_tls_the_certificate_is_verified_and_no_child_inherits_the_password() {
    let (mut postgres, certificates) = (Postgres::start(), Certificates::new(P256));
    postgres.stop();
    postgres.write("data/server.crt", &certificates.read("chain.pem"));
    postgres.write("data/server.key", &certificates.read("own.key"));
    postgres.write("data/postgresql.auto.conf", "ssl = on");
    postgres.write("data/pg_hba.conf", "hostssl all all all scram-sha-256");
    postgres.start_again();
    let url = format!("{}?sslmode=verify-full&sslrootcert={}", postgres.url(), certificates.path("root.pem").display());
    refuses(with_store(&postgres.url()), "UnknownIssuer");
    refuses(with_store(&url.replace("127.0.0.1", "localhost")), "not valid for name");
    refuses(with_store(&url.replace("root.pem", "absent.pem")), "sslrootcert");
    drop(with_store(&format!("{url}&channel_binding=require")).start().unwrap());

    // Without the sandbox, children get the rest of the environment.
    let server = with_store(&url).args(["--no-sandbox"]).env("STANDFAST_LOG", "trace").start().unwrap();
    post(&add_tenant(&server, "a", json!({})), &short());
    assert_eq!(usage(&server), [r#""a",1,0,2,0,3"#]);
    let (executor, standby) = server.with_standby(Role::Executor).unwrap();
    let inherited = [executor, standby].map(|pid| ["environ", "cmdline"].map(|name| format!("/proc/{pid}/{name}")));
    let mut shown: Vec<_> = inherited.as_flattened().iter().map(|path| fs::read_to_string(path).unwrap()).collect();
    shown.extend(["/admin/status", "/metrics"].map(|path| server.admin.get(path).unwrap().text));
    shown.extend([server.log().unwrap(), server.banner.clone()]);
    assert!(shown.iter().all(|text| !text.is_empty() && !text.contains(PASSWORD)));
}
