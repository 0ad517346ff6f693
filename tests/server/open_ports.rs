//! What a server shows to those who have no key and no token, and how the token travels.

use std::fs;
use std::process::Command;

use serde_json::json;
use standfast_control::Role;
use standfast_loadtest::{Client, wait_for};

use crate::cluster_support::{Namespace, ip};
use crate::operator::*;
use crate::support::*;

/// With a type that a page may send without asking first.
fn post_with(client: &Client, headers: &str) -> String {
    let body = short().to_string();
    let head =
        format!("POST {TEXT} HTTP/1.1\r\n{headers}\r\nContent-Type: text/plain\r\nContent-Length: {}", body.len());
    status_line(&mut connect(client, &format!("{head}\r\n\r\n{body}")))
}

#[test]
fn an_open_server_refuses_foreign_pages_and_serves_local_and_listed_ones() {
    let server = model(TINY).args(["--no-auth", "--cors-origin", "https://app.example"]).start().unwrap();
    let key = issue_key(&server, "a", json!({}));
    let cases = [
        ("Host: 127.0.0.1:9", 200),
        ("Host: upstream", 200),
        ("Host: app.example", 200),
        ("Host: localhost:9\r\nOrigin: https://app.example\r\nSec-Fetch-Site: cross-site", 200),
        ("Host: [::1]:9\r\nOrigin: http://localhost:3000\r\nSec-Fetch-Site: cross-site", 200),
        (&format!("Host: proxy.example\r\nOrigin: https://other.example\r\nAuthorization: Bearer {key}"), 200),
        ("Host: localhost:9\r\nOrigin: https://other.example", 403),
        ("Host: localhost:9\r\nOrigin: https://other.example\r\nAuthorization: Bearer wrong", 403),
        ("Host: localhost:9\r\nOrigin: http://localhost.example", 403),
        ("Host: localhost:9\r\nOrigin: null", 403),
        ("Host: localhost:9\r\nSec-Fetch-Site: cross-site\r\nSec-Fetch-Dest: image", 403),
        ("Host: rebound.example:9", 403),
        ("Host: rebound:9", 403),
        ("Host: rebound.example:9\r\nOrigin: http://rebound.example:9", 403),
        ("Host: rebound:9\r\nOrigin: http://rebound:9", 403),
    ];
    for (headers, status) in cases {
        assert_eq!(post_with(&server.client, headers), format!("HTTP/1.1 {status}"), "{headers}");
    }
    wait_for_metric(&server, "standfast_requests_total", 6.0);

    let plain = serve(TINY);
    assert_eq!(post_with(&plain.client, "Host: localhost\r\nOrigin: https://app.example"), "HTTP/1.1 403");
    let mut socket = connect(&plain.client, "GET /v1/models HTTP/1.1\r\nHost: rebound.example\r\n\r\n");
    assert_eq!(status_line(&mut socket), "HTTP/1.1 403");
}

#[test]
fn on_a_port_that_browsers_leave_out_a_bare_name_is_foreign() {
    Namespace::new().run(|| {
        let server = model(TINY).args(["--listen", "127.0.0.1:80"]).start().unwrap();
        for (host, status) in [("localhost", 200), ("rebound", 403)] {
            let mut socket = connect(&server.client, &format!("GET /v1/models HTTP/1.1\r\nHost: {host}\r\n\r\n"));
            assert_eq!(status_line(&mut socket), format!("HTTP/1.1 {status}"));
        }
    });
}

#[test]
fn the_status_and_the_metrics_show_tenants_only_with_a_token() {
    let (token, file) = ("a-token-for-metrics", tempfile::NamedTempFile::new().unwrap());
    fs::write(&file, token).unwrap();
    let server = model(TINY).args(["--metrics-token-file"]).args([file.path()]).start().unwrap();
    post(&server.client, &short());
    for (name, terms) in [("secret-a", json!({"dedicated": true})), ("secret-b", json!({"requests_per_minute": 1}))] {
        let client = add_tenant(&server, name, terms);
        post(&client, &short());
        client.post(TEXT, &json!({"prompt": []})).unwrap();
    }
    let status = || operator(&server).get("/admin/status").unwrap().json;
    let dedicated = || {
        let mut processes = server.status().ok()?.processes.into_iter();
        processes.find(|process| process.role == Role::Executor && process.tenant.is_some())
    };
    server.kill(&[wait_for("a dedicated executor", dedicated).unwrap().pid]).unwrap();
    recoveries(&server, 1);
    assert!(status()["dedicated"][0]["tenant"] == "secret-a" && status()["recoveries"][0]["tenant"] == "secret-a");
    assert!(command(&server, &["status"]).contains("for secret-a"));

    let monitor = server.admin.with_key(token);
    let [status, metrics] = ["/admin/status", "/metrics"].map(|path| server.admin.get(path).unwrap());
    for text in [&status.text, &metrics.text, &monitor.get("/admin/status").unwrap().text] {
        assert!(!text.contains("secret"), "{text}");
    }
    assert!(status.json["models"][0]["ready"] == true && status.json["dedicated"] == json!([]));
    assert_eq!(status.json["recoveries"][0]["tenant"], "(other)");
    let tokens =
        |name, count| format!("standfast_completion_tokens_total{{model=\"{TINY}\",tenant=\"{name}\"}} {count}\n");
    assert!(metrics.text.contains(&tokens("(other)", 6)) && metrics.text.contains(&tokens("default", 3)));
    for client in [monitor, operator(&server)] {
        assert!(client.get("/metrics").unwrap().text.contains(&tokens("secret-b", 3)));
    }
}

#[test]
fn an_error_in_the_configuration_names_its_tenant_only_with_the_token() {
    let server = model(TINY).config("[[tenants]]\nname = 'secret'").unwrap().start().unwrap();
    fs::write(server.config_path(), "[[tenants]]\nname = 'secret'\nmodels = ['typo']").unwrap();
    server.kill(&[server.pid(Role::Keeper).unwrap()]).unwrap();
    let error = wait_for("the notice", || server.status().ok()?.config_error).unwrap();
    assert!(error.contains("secret") && error.contains("typo"), "{error}");
    let status = server.admin.get("/admin/status").unwrap();
    assert!(status.json["config_error"].is_string() && !status.text.contains("secret"), "{}", status.text);
}

#[test]
fn a_command_sends_the_token_off_loopback_in_the_clear_only_if_told_to() {
    Namespace::new().run(|| {
        ip("address add 10.0.0.1/32 dev lo");
        let server = model(TINY).args(["--admin-listen", "10.0.0.1:8001"]).start().unwrap();
        let home = tempfile::tempdir().unwrap();
        let status = |address| {
            let mut command = Command::new(BINARY);
            command.env("XDG_STATE_HOME", home.path()).env("STANDFAST_ADMIN_TOKEN", admin_token(&server));
            command.args(["status", "--admin-listen", address]).output().unwrap()
        };
        assert!(String::from_utf8(status("10.0.0.1:8001").stderr).unwrap().contains("put http:// before"));
        assert!(status("http://10.0.0.1:8001").status.success());
    });
}
