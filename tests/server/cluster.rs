//! A front, three workers and PostgreSQL, each in a network namespace of its own.

use std::path::Path;
use std::time::{Duration, Instant};
use std::{fs, thread};

use serde_json::{Value, json};
use standfast_loadtest::process::{self, Signal};
use standfast_loadtest::{Client, Launch, Server, wait_for};

use crate::billing::{Told, assert_ledger, told_by_stream};
use crate::cluster_support::*;
use crate::operator::{add_tenant, operator};
use crate::store_support::Postgres;
use crate::support::*;

const TOKENS: &str = "standfast_completion_tokens_total";

struct Worker {
    server: Server,
    namespace: Namespace,
    address: String,
    /// Of the bridge.
    port: String,
}

impl Worker {
    fn start(number: usize, token: &Token) -> Self {
        let (namespace, address, port) = (Namespace::new(), format!("10.0.0.1{number}"), format!("port{number}"));
        namespace.plug_in("hub", &port, &address);
        let server =
            namespace.run(|| token.worker(TINY).args(["--listen", &format!("{address}:8000")]).start().unwrap());
        Self { server, namespace, address, port }
    }

    /// Its admin port is on its own loopback.
    fn inside<T: Send>(&self, work: impl FnOnce(&Server) -> T + Send) -> T {
        self.namespace.run(|| work(&self.server))
    }
}

/// It finds its nodes by name, in an `/etc/hosts` of its own.
fn front(folder: &Path, token: &Token) -> Launch {
    let prefix = r#"[ -n "$INSIDE" ] || INSIDE=1 exec unshare --mount sh serve "$@"; mount --bind hosts /etc/hosts &&"#;
    token.given_to(in_shell(folder, prefix)).env("RESOLV_MULTI", "on").args(["--model", TINY, "--node", "workers:8000"])
}

fn name(folder: &Path, workers: &[Worker]) {
    let lines: String = workers.iter().map(|worker| format!("{} workers\n", worker.address)).collect();
    fs::write(folder.join("hosts"), format!("127.0.0.1 localhost\n{lines}")).unwrap();
}

/// A stream's events, and the longest wait between two.
fn follow(client: &Client, body: &Value) -> (Vec<String>, Duration) {
    let (events, times): (_, Vec<_>) = stream(client, body).map(|event| (event.unwrap(), Instant::now())).unzip();
    (events, times.windows(2).map(|pair| pair[1] - pair[0]).max().unwrap())
}

#[test]
fn a_worker_is_killed_and_another_cut_off_and_no_stream_or_bill_changes() {
    Namespace::new().run(|| {
        ip("link add name hub up type bridge");
        ip("address add 10.0.0.1/24 dev hub");
        let (token, folder) = (Token::new(SECRET), tempfile::tempdir().unwrap());
        let workers = [0, 1, 2].map(|number| Worker::start(number, &token));
        name(folder.path(), &workers[..2]);
        let vault = Namespace::new();
        vault.plug_in("hub", "vault", "10.0.0.2");
        let postgres = Postgres::start_at("10.0.0.2", 5432, &["nsenter", &format!("--net={}", vault.path())]);
        refuses_to_start(model(TINY).env("STANDFAST_STORE", postgres.url()), &["TLS", "sslmode=disable"]);
        let url = format!("{}?sslmode=disable", postgres.url());
        let front = front(folder.path(), &token).env("STANDFAST_STORE", url).start().unwrap();
        nodes(&front, 2, 0);
        name(folder.path(), &workers);
        let client = add_tenant(&front, "a", json!({}));

        let fields = json!({"max_tokens": 1200, "ignore_eos": true, "frequency_penalty": 0.01, "logprobs": true});
        let bodies =
            [0, 1, 2, 3, 4, 5].map(|seed| with(&with(&chat("a story"), fields.clone()), json!({"seed": seed})));
        let alone = serve_slowly("");
        let expected = bodies.each_ref().map(|body| anonymous(drain(stream(&alone.client, body))));
        let mut told = Told::new();
        // The strike is given the pid of the victim's executor, which is frozen in the middle of its streams.
        let mut round = |event: &str, victim: &Worker, strike: &dyn Fn(u32)| {
            let (reissues, tokens) =
                (front.metric(REISSUES).unwrap(), victim.inside(|own| own.metric(TOKENS).unwrap()));
            let streams = thread::scope(|scope| {
                let streams = bodies.each_ref().map(|body| scope.spawn(|| follow(&client, body)));
                strike(victim.inside(|own| {
                    wait_for("some tokens", || (own.metric(TOKENS).unwrap() > tokens + 10.0).then_some(())).unwrap();
                    freeze(own)
                }));
                streams.map(|stream| stream.join().unwrap())
            });
            let (moved, pause) = (front.metric(REISSUES).unwrap() - reissues, streams.iter().map(|(_, gap)| gap).max());
            println!("{event}: {moved} streams moved, and the longest pause was {:.0?}", pause.unwrap());
            for ((events, _), expected) in streams.into_iter().zip(&expected) {
                told.extend([told_by_stream(&events)]);
                assert!(anonymous(events) == *expected, "a stream has changed when {event}");
            }
            moved
        };

        nodes(&front, 3, 0);
        assert!(round("a worker was killed", &workers[0], &|_| workers[0].inside(kill_whole)) > 0.0);
        nodes(&front, 2, 1);
        let cut_off = |executor| {
            let reissues = front.metric(REISSUES).unwrap();
            ip(&format!("link set dev {} down", workers[1].port));
            // It goes on making the same tokens, and delivers them once the link is back.
            process::signal(executor, Signal::CONT).unwrap();
            wait_for("a reissue", || (front.metric(REISSUES).unwrap() > reissues).then_some(())).unwrap();
            ip(&format!("link set dev {} up", workers[1].port));
        };
        assert!(round("a worker was cut off", &workers[1], &cut_off) > 0.0);

        assert_eq!(told.len(), 2 * bodies.len());
        assert_ledger(&operator(&front), &told);
        let billed = postgres.sql("SELECT count(*), sum(completion_tokens) FROM standfast.requests");
        assert_eq!(billed, format!("{}|{}", told.len(), told.len() * 1200));
        for worker in &workers[1..] {
            let usage = worker.inside(|own| {
                wait_for_metric(own, "standfast_requests_open", 0.0);
                operator(own).get("/admin/usage").unwrap().json
            });
            assert_eq!(usage["tenants"], json!({}));
            assert_eq!(worker.server.client.get("/ready").unwrap().status, 200);
            assert_error(&worker.server.client.with_key(SECRET).post(TEXT, &short()).unwrap(), 401, "invalid_api_key");
        }
        // The one that was cut off is of use again.
        workers[2].inside(kill_whole);
        nodes(&front, 1, 2);
        assert!(anonymous(drain(stream(&client, &bodies[0]))) == expected[0]);
    });
}
