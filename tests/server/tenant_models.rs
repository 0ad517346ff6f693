//! A tenant's list of models names only models that there are.

use serde_json::json;
use standfast_loadtest::{Server, wait_for};

use crate::operator::*;
use crate::store_support::Postgres;
use crate::support::*;

#[track_caller]
fn assert_unknown(server: &Server, verb: &str, tenant: &str, id: &str) {
    let refusal = fails(server, &["tenant", verb, tenant, "--model", id]);
    assert!(refusal.contains(&format!("no model is called {id:?}")) && refusal.contains(TINY), "{refusal}");
}

#[test]
fn an_unknown_model_is_refused_whether_or_not_the_server_runs_and_a_removed_one_stays_listed() {
    let mut server = serve(TINY);
    assert_unknown(&server, "add", "a", "later");
    let reply = operator(&server).call("PUT", "/admin/tenants/a", r#"{"models": ["synthetic:tinny"]}"#).unwrap();
    assert_error(&reply, 400, "invalid_value");
    assert_eq!(reply.json["error"]["param"], "models");
    assert_eq!(command_json(&server, &["tenant", "list"])["tenants"], json!([]));

    command(&server, &["model", "add", TINY, "--name", "later"]);
    let client = add_tenant(&server, "a", json!({"models": ["later"]}));
    assert_eq!(model_ids(&client), ["later"]);
    command(&server, &["model", "remove", "later"]);
    assert_unknown(&server, "add", "b", "later");
    command(&server, &["tenant", "set", "a", "--weight", "2"]);
    command(&server, &["tenant", "set", "a", "--model", "later", "--model", TINY]);

    stop(&mut server);
    assert_unknown(&server, "set", "a", "typo");
    command(&server, &["tenant", "add", "b", "--model", TINY]);
    server.run_again().unwrap();
    assert_eq!(model_ids(&server.client.with_key(&client.key)), [TINY]);
    let is_said = || server.log().unwrap().contains(r#"the tenant "a" lists the model "later""#);
    wait_for("a warning", || is_said().then_some(())).unwrap();
}

#[test]
fn a_model_of_any_server_of_the_store_is_known() {
    let postgres = Postgres::start();
    let [a, b] = [(); 2].map(|()| postgres.launch().start().unwrap());
    assert_unknown(&a, "add", "t", "elsewhere");
    command(&b, &["model", "add", TINY, "--name", "elsewhere"]);
    let add = |name| run(&a.state_dir(), &["tenant", "add", name, "--model", "elsewhere"]);
    wait_for("news of the model", || add("t").ok()).unwrap();
    assert_unknown(&a, "set", "t", "nowhere");
}
