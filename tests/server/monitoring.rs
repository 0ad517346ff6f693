//! Metrics, as Prometheus reads them, and the log.

use std::fs::{self, File};
use std::io::Write;
use std::process::{Child, Command, Stdio};

use serde_json::{Value, json};
use standfast_loadtest::{Client, wait_for};

use crate::operator::*;
use crate::support::*;

struct Prometheus(Child);

impl Drop for Prometheus {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

#[test]
fn prometheus_scrapes_clean_metrics_with_names_intact_and_labels_bounded() {
    let (server, folder) = (serve(TINY), tempfile::tempdir().unwrap());
    let names = [r"a\", r#"a\""#, r#"a""#, r"a\\n", r#"x"} 1 # ü"#];
    for name in names {
        command(&server, &["tenant", "add", name]);
        post(&server.client.with_key(command(&server, &["key", "issue", name]).trim()), &short());
    }
    for tenant in 0..110 {
        let client = add_tenant(&server, &tenant.to_string(), json!({"requests_per_minute": 1}));
        (0..2).for_each(|_| _ = client.post(TEXT, &short()).unwrap());
    }
    let mut check = Command::new("promtool");
    let check = check.args(["check", "metrics"]).stdin(Stdio::piped()).stderr(Stdio::piped()).spawn();
    let mut check = check.expect("scripts/set-up installs Prometheus");
    check.stdin.take().unwrap().write_all(operator(&server).get("/metrics").unwrap().text.as_bytes()).unwrap();
    let verdict = check.wait_with_output().unwrap();
    assert!(verdict.status.success() && verdict.stderr.is_empty(), "{verdict:?}");

    let target = server.admin.url.trim_start_matches("http://");
    let mut job = json!({"job_name": "standfast", "scrape_interval": "1s", "static_configs": [{"targets": [target]}]});
    job["authorization"] = json!({"credentials": operator(&server).key});
    let [config, log] = ["prometheus.yml", "log"].map(|name| folder.path().join(name));
    fs::write(&config, json!({"scrape_configs": [job]}).to_string()).unwrap();
    let mut prometheus = Command::new("prometheus");
    prometheus.args(["--web.listen-address=127.0.0.1:0", "--storage.tsdb.path=data", "--config.file"]).arg(config);
    let _running = Prometheus(prometheus.current_dir(&folder).stderr(File::create(&log).unwrap()).spawn().unwrap());
    let address = wait_for("Prometheus's address", || {
        let log = fs::read_to_string(&log).ok()?;
        let line = log.lines().find(|line| line.contains("Listening on"))?;
        line.split_whitespace().find_map(|word| word.strip_prefix("address=")).map(String::from)
    });
    let prometheus = Client::new(&format!("http://{}", address.unwrap()));
    let series = wait_for("a scrape", || {
        let reply = prometheus.get("/api/v1/query?query=standfast_completion_tokens_total").ok()?;
        reply.json["data"]["result"].as_array().filter(|series| !series.is_empty()).cloned()
    });
    let series = series.unwrap();
    let tokens_of =
        |name| series.iter().find(|series| series["metric"]["tenant"] == name).map(|series| &series["value"][1]);
    assert!(names.iter().all(|&name| tokens_of(name) == Some(&json!("3"))), "{series:?}");
    assert_eq!((series.len(), tokens_of("(other)")), (101, Some(&json!("45"))));
}

#[test]
fn the_log_has_a_line_with_each_requests_id_and_neither_prompts_nor_keys() {
    let server =
        model(TINY).env("STANDFAST_LOG_FORMAT", "json").env("STANDFAST_LOG", "standfast=trace").start().unwrap();
    let name = r#"a","level":"ERROR"#;
    command(&server, &["tenant", "add", name]);
    let key = command(&server, &["key", "issue", name]);
    let (client, body) = (server.client.with_key(key.trim()), with(&short(), json!({"prompt": "private words"})));
    let replies = [
        client.post(TEXT, &body),
        client.post(TEXT, &with(&body, json!({"temperature": "private words"}))),
        client.with_key("private-key").post(TEXT, &body),
    ];
    let lines = replies.map(|reply| {
        let id = reply.unwrap().headers["x-request-id"].to_str().unwrap().to_owned();
        let parse = |line: &str| serde_json::from_str::<Value>(line).ok().filter(|line| line["id"] == id);
        wait_for("the request's line", || server.log().unwrap().lines().find_map(parse)).unwrap()
    });
    assert_eq!(lines.each_ref().map(|line| line["tenant"].as_str()), [Some(name), Some(name), None]);
    assert_eq!([&lines[0]["completion_tokens"], &lines[1]["status"], &lines[2]["status"]], [3, 400, 401]);
    let log = server.log().unwrap();
    assert!(!log.contains("private") && !log.contains(key.trim()) && !log.contains(&admin_token(&server)));
}
