//! Tenants and keys through the commands and the admin API, and who may use that.

use std::fs;
use std::io::{Read, Write};

use serde_json::{Value, json};
use standfast_control::Role;
use standfast_loadtest::{Client, wait_for};

use crate::operator::*;
use crate::support::*;

fn status_of(client: &Client) -> u16 {
    client.post(TEXT, &short()).unwrap().status
}

#[test]
fn two_commands_give_a_tenant_a_key_and_close_the_server_to_all_others() {
    let server = serve(TINY);
    assert_eq!(status_of(&server.client), 200);
    command(&server, &["tenant", "add", "acme", "--weight", "2.5", "--requests-per-minute", "600"]);
    let key = command(&server, &["key", "issue", "acme", "--label", "web shop"]);
    let (key, acme) = (key.trim(), server.client.with_key(key.trim()));
    assert_eq!((status_of(&acme), status_of(&server.client)), (200, 401));
    assert!(fails(&server, &["tenant", "add", "acme"]).contains("exists"));
    assert!(fails(&server, &["key", "issue", "nobody"]).contains("there is no tenant \"nobody\""));

    command(&server, &["tenant", "set", "acme", "--requests-per-minute", "none", "--model", TINY]);
    assert_eq!(model_ids(&acme), [TINY]);
    let terms = command_json(&server, &["tenant", "show", "acme"]);
    assert_eq!((&terms["weight"], &terms["requests_per_minute"]), (&json!(2.5), &Value::Null));
    command(&server, &["tenant", "set", "acme", "--all-models"]);
    command(&server, &["tenant", "suspend", "acme"]);
    assert_error(&acme.post(TEXT, &short()).unwrap(), 403, "tenant_suspended");
    command(&server, &["tenant", "resume", "acme"]);
    assert_eq!(status_of(&acme), 200);

    let shown = [&["key", "list"][..], &["audit"], &["usage", "--by", "request"]].map(|args| command(&server, args));
    assert!(shown[0].contains("web shop") && !shown.concat().contains(key) && !server.log().unwrap().contains(key));
    for file in fs::read_dir(server.state_dir()).unwrap().filter_map(|entry| fs::read(entry.unwrap().path()).ok()) {
        assert!(!String::from_utf8_lossy(&file).contains(key));
    }

    command(&server, &["tenant", "remove", "acme"]);
    assert_eq!((status_of(&acme), status_of(&server.client)), (401, 401));
    command(&server, &["tenant", "add", "acme"]);
    assert_eq!(status_of(&acme), 401);
    let audit = command_json(&server, &["audit"]);
    let actions = audit["entries"].as_array().unwrap().iter().map(|entry| entry["action"].as_str().unwrap());
    let set = "set tenant";
    assert_eq!(actions.collect::<Vec<_>>(), [set, "issue key", set, set, set, set, "delete tenant", set]);
}

#[test]
fn a_key_ends_when_it_expires_or_is_revoked_also_for_a_standby_that_has_slept_through_that() {
    let server = serve(TINY);
    let (kept, operator) = (add_tenant(&server, "a", json!({})), operator(&server));
    let issue = |order| operator.post("/admin/tenants/a/keys", &order).unwrap().json;
    let [doomed, brief] = [json!({}), json!({"expires_in": "300ms"})].map(issue);
    let [doomed_client, brief] = [&doomed, &brief].map(|key| server.client.with_key(key["key"].as_str().unwrap()));
    replace(&server, Role::Gateway);
    server.with_standby(Role::Gateway).unwrap();
    assert_eq!(status_of(&doomed_client), 200);
    command(&server, &["key", "revoke", doomed["id"].as_str().unwrap()]);
    assert_eq!(status_of(&doomed_client), 401);
    replace(&server, Role::Gateway);
    assert_eq!((status_of(&doomed_client), status_of(&kept)), (401, 200));
    wait_for("the key to expire", || (status_of(&brief) == 401).then_some(())).unwrap();
}

#[test]
fn a_tenant_can_be_added_before_the_first_start_and_lets_the_server_listen_anywhere() {
    let folder = tempfile::tempdir_in(quick_disk()).unwrap();
    let state = folder.path().join("new");
    run(&state, &["tenant", "add", "early"]).unwrap();
    let key = run(&state, &["key", "issue", "early"]).unwrap();
    let launch = model(TINY).args(["--listen", "0.0.0.0:0", "--admin-listen", "0.0.0.0:0", "--state-dir"]);
    let server = launch.args([&state]).start().unwrap();
    assert_eq!((status_of(&server.client.with_key(key.trim())), status_of(&server.client)), (200, 401));
    assert!(["/", "/metrics", "/admin/status"].iter().all(|path| server.admin.get(path).unwrap().status == 401));
    assert!(command(&server, &["usage"]).contains("early"));
}

#[test]
fn the_configurations_tenants_are_listed_and_can_get_keys_but_are_not_changed() {
    let digest = "sha256:2c70e12b7a0646f92279f427c7b38e7334d8e5389cff167a1dc30e73f826b683";
    let server = model(TINY).config(format!("[[tenants]]\nname = 'a'\nkeys = ['{digest}']")).unwrap().start().unwrap();
    assert_eq!([digest, "key"].map(|key| status_of(&server.client.with_key(key))), [401, 200]);
    assert_eq!(status_of(&server.client.with_key(command(&server, &["key", "issue", "a"]).trim())), 200);
    let listed = command(&server, &["tenant", "list", "--json"]);
    assert!(listed.contains(r#""configured": true"#) && !listed.contains("sha256"));
    assert!(fails(&server, &["tenant", "suspend", "a"]).contains("configuration file"));
    assert!(fails(&server, &["tenant", "remove", "a"]).contains("configuration file"));
}

#[test]
fn bad_admin_input_names_its_cause_and_changes_nothing() {
    let server = serve(TINY);
    let operator = operator(&server);
    let deep = "[".repeat(50_000);
    for (request, body, status, cause) in [
        ("PUT /admin/tenants/a", r#"{"weight": 0}"#, 400, "`weight`"),
        ("PUT /admin/tenants/a", r#"{"weight": "3"}"#, 400, "`weight`"),
        ("PUT /admin/tenants/a", r#"{"max_concurrent": -1}"#, 400, "`max_concurrent`"),
        ("PUT /admin/tenants/a", r#"{"tokens_per_minute": 0}"#, 400, "`tokens_per_minute`"),
        ("PUT /admin/tenants/a", r#"{"wieght": 1}"#, 400, "wieght"),
        ("PUT /admin/tenants/a", r#"{"keys": ["chosen"]}"#, 400, "`keys`"),
        ("PUT /admin/tenants/a", "[1]", 400, "JSON object"),
        ("PUT /admin/tenants/a", &format!(r#"{{"models": {deep}"#), 400, "recursion"),
        ("PUT /admin/tenants/a", &deep.repeat(2), 413, "larger"),
        ("PUT /admin/tenants/a%0Ab", "", 400, "control character"),
        ("PUT /admin/tenants/%FF", "", 400, "UTF-8"),
        ("PUT /admin/tenants/(other)", "", 400, "reserved"),
        (&format!("PUT /admin/tenants/{}", "n".repeat(257)), "", 400, "256"),
        ("PATCH /admin/tenants/a", "", 404, "no tenant"),
        ("POST /admin/tenants/a", "", 405, "PUT"),
        ("POST /admin/tenants/a/keys", r#"{"expires_at": "2001-01-01T00:00:00Z"}"#, 400, "`expires_at`"),
        ("POST /admin/tenants/a/keys", r#"{"expires_in": 1e300}"#, 400, "`expires_in`"),
        ("DELETE /admin/keys/none", "", 404, "no issued key"),
        ("GET /admin/usage?by=week", "", 400, "`by`"),
        ("GET /admin/usage?since=2030-02-30", "", 400, "`since`"),
        ("POST /admin/models", "", 400, "source"),
        ("GET /admin/other", "", 404, "route"),
    ] {
        let (method, path) = request.split_once(' ').unwrap();
        let reply = operator.call(method, path, body).unwrap();
        assert!(reply.status == status && reply.text.contains(cause), "{request}: {reply:?}");
    }
    assert_eq!(operator.get("/admin/audit").unwrap().json["entries"], json!([]));
    assert_eq!(status_of(&server.client), 200);
}

#[test]
fn the_admin_port_wants_its_token_and_refuses_other_sites_and_hosts() {
    let server = serve(TINY);
    let tenant = server.admin.with_key(&issue_key(&server, "a", json!({})));
    for request in
        ["GET /admin/tenants", "GET /admin/usage", "PUT /admin/tenants/b", "POST /admin/reload", "GET /v1/models"]
    {
        let (method, path) = request.split_once(' ').unwrap();
        assert_error(&tenant.call(method, path, "").unwrap(), 401, "invalid_api_key");
    }
    assert_eq!(status_of(&server.client.with_key(&admin_token(&server))), 401);
    assert_eq!(server.client.with_key(&admin_token(&server)).get("/admin/tenants").unwrap().status, 404);

    for (headers, status) in [
        ("Host: localhost:9\r\nOrigin: http://localhost:9\r\nSec-Fetch-Site: same-origin", 200),
        ("Host: [::1]:9", 200),
        ("Host: rebound.example", 403),
        ("Host: 127.0.0.1.example", 403),
        ("Host: localhost:9\r\nOrigin: http://localhost:10", 403),
        ("Host: localhost:9\r\nOrigin: null", 403),
        ("Host: localhost:9\r\nSec-Fetch-Site: cross-site\r\nSec-Fetch-Dest: document", 403),
    ] {
        for path in ["/admin/status", "/admin/tenants"] {
            let mut socket = connect(&server.admin, &format!("GET {path} HTTP/1.1\r\n{headers}\r\n"));
            write!(socket, "Authorization: Bearer {}\r\n\r\n", admin_token(&server)).unwrap();
            assert_eq!(status_line(&mut socket), format!("HTTP/1.1 {status}"), "{headers}");
        }
    }
}

#[test]
fn a_key_that_is_revoked_during_an_upload_or_by_a_reload_stays_so() {
    let config = |name: &str| format!("[[tenants]]\nname = '{name}'");
    let server = model(TINY).config(config("a")).unwrap().start().unwrap();
    let (key, body) = (command(&server, &["key", "issue", "a"]), short().to_string());
    let head = format!("POST {TEXT} HTTP/1.1\r\nAuthorization: Bearer {}\r\nExpect: 100-continue", key.trim());
    let mut upload = connect(&server.client, &format!("{head}\r\nContent-Length: {}\r\n\r\n", body.len()));
    upload.read_exact(&mut [0; "HTTP/1.1 100 Continue\r\n\r\n".len()]).unwrap();
    for name in ["b", "a"] {
        fs::write(server.config_path(), config(name)).unwrap();
        command(&server, &["reload"]);
    }
    upload.write_all(body.as_bytes()).unwrap();
    assert_eq!(status_line(&mut upload), "HTTP/1.1 401");
}

#[test]
fn a_lost_spool_loses_no_bill_and_a_lost_store_does_not_open_the_server() {
    let mut server = serve(TINY);
    let client = add_tenant(&server, "a", json!({}));
    fs::remove_file(server.state_dir().join("usage.spool")).unwrap();
    post_once_mended(&client, &short());
    stop(&mut server);
    assert_eq!(command_json(&server, &["usage"])["tenants"]["a"]["requests"], 1);
    fs::remove_file(server.state_dir().join("standfast.db")).unwrap();
    assert!(server.run_again().unwrap_err().to_string().contains("used with tenants"));
}
