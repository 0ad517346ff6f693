//! Tenants' limits, and their shares of a server that is full.

use std::io::Read;
use std::thread;

use serde_json::{Value, json};
use standfast_control::Role;
use standfast_loadtest::process::{self, Signal};
use standfast_loadtest::{Reply, wait_for};

use crate::billing::{counted, sent, told_by_stream};
use crate::cluster_support::freeze;
use crate::operator::*;
use crate::support::*;

fn header(reply: &Reply, name: &str) -> u64 {
    reply.headers[name].to_str().unwrap().parse().unwrap()
}

#[test]
fn each_limit_gives_a_429_that_says_when_to_return_and_no_death_resets_one() {
    let mut server = serve_slowly("");
    let terms = [json!({"requests_per_minute": 1}), json!({"tokens_per_minute": 20}), json!({"tokens_per_month": 50})];
    let keys = [0, 1, 2].map(|tenant| issue_key(&server, &tenant.to_string(), terms[tenant].clone()));
    let (single, free) =
        (issue_key(&server, "single", json!({"max_concurrent": 1})), issue_key(&server, "free", json!({})));
    let twenty = json!({"prompt": [1, 2, 3, 4, 5], "max_tokens": 15, "ignore_eos": true});
    let first = [0, 1, 2, 2].map(|tenant| server.client.with_key(&keys[tenant]).post(TEXT, &twenty).unwrap());
    assert!(first.iter().all(|reply| reply.status == 200));
    assert_eq!(["limit", "remaining"].map(|name| header(&first[0], &format!("x-ratelimit-{name}-requests"))), [1, 0]);
    assert_eq!(["limit", "remaining"].map(|name| header(&first[1], &format!("x-ratelimit-{name}-tokens"))), [20, 0]);
    let running = stream(&server.client.with_key(&single), &endless());

    for death in [None, Some(Role::Gateway), Some(Role::Executor), Some(Role::Keeper), Some(Role::Gateway)] {
        match death {
            Some(Role::Keeper) => restart_keeper(&mut server),
            role => role.into_iter().for_each(|role| replace(&server, role)),
        }
        let rate = "rate_limit_exceeded";
        for (key, code) in keys.iter().chain([&single]).zip([rate, rate, "insufficient_quota", rate]) {
            let reply = server.client.with_key(key).post(TEXT, &twenty).unwrap();
            assert_error(&reply, 429, code);
            assert!(header(&reply, "retry-after") >= 1 && reply.headers.contains_key("x-request-id"));
        }
        post(&server.client.with_key(&free), &twenty);
    }
    drop(running);
    let single = server.client.with_key(&single);
    wait_for("the hang-up", || (single.post(TEXT, &twenty).unwrap().status == 200).then_some(())).unwrap();
    (0..20).for_each(|_| _ = post(&single, &short()));

    restart(&mut server);
    let budgeted = server.client.with_key(&keys[2]);
    assert_error(&budgeted.post(TEXT, &twenty).unwrap(), 429, "insufficient_quota");
    post(&budgeted, &with(&twenty, json!({"max_tokens": 5})));
}

#[test]
fn tokens_are_counted_in_advance_and_what_is_not_used_is_given_back() {
    let server = serve_slowly(PATIENT);
    let client = add_tenant(&server, "a", json!({"tokens_per_minute": 1000}));
    let asking = |tokens: u32| with(&endless(), json!({"prompt": [1], "max_tokens": tokens}));
    let reply = client.post(TEXT, &asking(1000)).unwrap();
    assert!(reply.status == 429 && reply.text.contains("1001 tokens") && reply.headers["x-should-retry"] == "false");
    let stops_at_once = with(&asking(900), json!({"logit_bias": {"97": 100}, "stop": "a"}));
    (0..5).for_each(|_| assert_eq!(post(&client, &stops_at_once)["usage"]["total_tokens"], 2));

    process::signal(server.pid(Role::Executor).unwrap(), Signal::STOP).unwrap();
    let _first = send_unread(&client, &asking(900));
    wait_for_metric(&server, "standfast_requests_open", 1.0);
    assert_error(&client.post(TEXT, &asking(900)).unwrap(), 429, "rate_limit_exceeded");
}

#[test]
fn a_flood_that_fills_the_queue_and_every_place_gives_way_to_a_quiet_tenant() {
    let server = serve_slowly("max_running = 2\nmax_queued = 6");
    let [flood, quiet] = ["flood", "quiet"].map(|name| add_tenant(&server, name, json!({})));
    let mut sockets = Vec::new();
    for open in 1..=8 {
        sockets.push(send_unread(&flood, &endless()));
        wait_for_metric(&server, "standfast_requests_open", open.into());
    }
    assert_error(&flood.post(TEXT, &endless()).unwrap(), 503, "overloaded");

    post(&quiet, &short());
    let mut youngest = sockets.pop().unwrap();
    assert_eq!(status_line(&mut youngest), "HTTP/1.1 503");
    for socket in &mut sockets {
        socket.set_nonblocking(true).unwrap();
        assert!(socket.read(&mut [0]).is_err(), "only one is turned away");
    }
    assert_eq!(server.metric("standfast_preemptions_total").unwrap(), 0.0);
}

#[test]
fn two_saturating_tenants_get_tokens_by_weight() {
    let server = serve_slowly("");
    let tenants =
        [("heavy", 3), ("light", 1)].map(|(name, weight)| add_tenant(&server, name, json!({"weight": weight})));
    let _streams: Vec<_> = (0..24).map(|stream| send_unread(&tenants[stream % 2], &endless())).collect();
    wait_for_metric(&server, "standfast_requests_open", 24.0);
    // The gateway counts a token as it sends it, so only a look at which it has caught up shows the shares.
    let tokens = || {
        let text = operator(&server).get("/metrics").unwrap().text;
        let value = |name: &str, labels: &str| {
            let series = format!(r#"standfast_{name}_tokens_total{{model="{TINY}"{labels}}}"#);
            text.lines().find_map(|line| line.strip_prefix(&series)?.trim().parse().ok()).unwrap_or(0.0)
        };
        let sent: [f64; 2] = ["heavy", "light"].map(|name| value("completion", &format!(r#",tenant="{name}""#)));
        let made = value("step", "") - value("guessed", "") - 24.0 * "on and on".len() as f64;
        (made > 0.0 && made - sent[0] - sent[1] <= 24.0).then_some(sent)
    };
    let after = |least: f64| wait_for("tokens", || tokens().filter(|tokens| tokens[1] >= least)).unwrap();
    let start = after(after(0.0)[1] + 200.0);
    let end = after(start[1] + 1000.0);
    assert!((2.7..3.3).contains(&((end[0] - start[0]) / (end[1] - start[1]))), "{start:?} {end:?}");
}

#[test]
fn a_reply_without_max_tokens_ends_with_the_budget_and_a_higher_limit_counts_at_once() {
    let server = serve(TINY);
    let client = add_tenant(&server, "a", json!({"tokens_per_month": 1000, "tokens_per_minute": 20}));
    let reply = post(&client, &endless());
    assert_eq!(
        (&reply["usage"]["total_tokens"], &reply["choices"][0]["finish_reason"]),
        (&json!(1000), &json!("length"))
    );
    assert_error(&client.post(TEXT, &short()).unwrap(), 429, "insufficient_quota");
    command(&server, &["tenant", "set", "a", "--tokens-per-month", "none"]);
    assert_error(&client.post(TEXT, &short()).unwrap(), 429, "rate_limit_exceeded");
    command(&server, &["tenant", "set", "a", "--tokens-per-minute", "2000"]);
    post(&client, &short());
}

#[test]
fn replies_without_max_tokens_share_a_budget_to_its_last_token_through_kills() {
    let server = serve_slowly(PATIENT);
    let [tiny, greedy] = [("tiny", 10_000), ("greedy", 3000)]
        .map(|(name, budget)| add_tenant(&server, name, json!({"tokens_per_month": budget})));
    let executor = freeze(&server);
    let brief = with(&chat("hi"), json!({"logit_bias": {"97": 100}, "stop": "aaa"}));
    let mut chats = [0; 4].map(|_| send_unread(&tiny, &brief));
    let spent: u64 = thread::scope(|scope| {
        let greedy = &greedy;
        let replies = [0, 1, 2, 3].map(|index| {
            scope.spawn(move || {
                let body = with(&counted(), json!({"n": 1 + index / 2}));
                if index % 2 == 1 {
                    return post(greedy, &body);
                }
                let events = drain(stream(greedy, &body));
                assert_eq!(told_by_stream(&events), sent(&events));
                assert_eq!(Answer::of(&events).finish, "length".repeat(1 + index / 2));
                serde_json::from_str(&events[events.len() - 2]).unwrap()
            })
        });
        wait_for_metric(&server, "standfast_requests_open", 8.0);
        process::signal(executor, Signal::CONT).unwrap();
        (0..3).for_each(|_| replace(&server, Role::Gateway));
        replies.map(|reply| reply.join().unwrap()["usage"]["total_tokens"].as_u64().unwrap()).iter().sum()
    });
    assert_eq!(chats.each_mut().map(status_line), ["HTTP/1.1 200"; 4]);
    assert_eq!(spent, 3000);
    assert_eq!(command_json(&server, &["usage"])["tenants"]["greedy"]["completion_tokens"], 3000 - 4 * 2);
    assert_error(&greedy.post(TEXT, &endless()).unwrap(), 429, "insufficient_quota");
}

#[test]
fn a_reply_without_max_tokens_waits_for_what_a_neighbour_has_only_reserved() {
    let server = serve_slowly(PATIENT);
    let client = add_tenant(&server, "a", json!({"tokens_per_month": 300}));
    let executor = freeze(&server);
    let mut neighbour = send_unread(&client, &reserves_290_and_uses_102());
    let reply = thread::scope(|scope| {
        let reply = scope.spawn(|| post(&client, &counted()));
        wait_for_metric(&server, "standfast_requests_open", 2.0);
        replace(&server, Role::Gateway);
        process::signal(executor, Signal::CONT).unwrap();
        reply.join().unwrap()
    });
    assert_eq!(status_line(&mut neighbour), "HTTP/1.1 200");
    assert_eq!(
        (&reply["usage"]["total_tokens"], &reply["choices"][0]["finish_reason"]),
        (&json!(198), &json!("length"))
    );
}

pub fn reserves_290_and_uses_102() -> Value {
    json!({"prompt": [1, 2], "max_tokens": 288, "logit_bias": {"97": 100}, "stop": "a".repeat(100)})
}

#[test]
fn a_running_reply_gets_the_room_of_a_budget_that_is_raised() {
    let server = serve_slowly(PATIENT);
    let client = add_tenant(&server, "a", json!({"tokens_per_month": 100}));
    let executor = freeze(&server);
    let reply = thread::scope(|scope| {
        let reply = scope.spawn(|| post(&client, &with(&counted(), json!({"n": 2}))));
        wait_for_metric(&server, "standfast_requests_open", 1.0);
        command(&server, &["tenant", "set", "a", "--tokens-per-month", "201"]);
        process::signal(executor, Signal::CONT).unwrap();
        reply.join().unwrap()
    });
    assert_eq!(reply["usage"]["total_tokens"], 201);
}
