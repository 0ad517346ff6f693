//! How many requests the whole server carries, and how long each takes at half of 5,000 a second.
//!
//! Each has one token of prompt and one of reply, so its time is nearly all HTTP, the journal and the ledger.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::json;
use standfast_loadtest::{Server, median};

const BODY: &str = r#"{"prompt": "a", "max_tokens": 1}"#;
const CONNECTIONS: u32 = 64;
const TENANTS: usize = 8;
const PACED_PER_SECOND: u32 = 2500;
const ROUND: Duration = Duration::from_secs(1);
const ROUNDS: usize = 15;

pub fn run(server: &Server) -> Result<()> {
    let address = server.client.url.trim_start_matches("http://");
    let ample = 1_000_000_000;
    let terms = json!({
        "requests_per_minute": ample, "tokens_per_minute": ample, "max_concurrent": ample, "tokens_per_month": ample,
    });
    let keys = (0..TENANTS).map(|number| server.add_tenant(&format!("t{number}"), &terms));
    let keys = keys.collect::<Result<Vec<_>>>()?;
    let rates = (0..ROUNDS).map(|_| Ok(round(address, &keys, None)?.len() as f64 / ROUND.as_secs_f64()));
    let mut rates = rates.collect::<Result<Vec<_>>>()?;
    rates.sort_by(f64::total_cmp);
    println!("{:.0} requests/s, from {:.0} to {:.0}", median(&rates), rates[0], rates[ROUNDS - 1]);
    let (bare, gap) = (bare_server()?, Some(ROUND / PACED_PER_SECOND));
    let mut times_ms = [Vec::new(), Vec::new()];
    for _ in 0..ROUNDS {
        for (address, times_ms) in [address, &bare].into_iter().zip(&mut times_ms) {
            times_ms.extend(round(address, &keys, gap)?);
        }
    }
    for (name, mut times_ms) in ["standfast", "a bare socket"].into_iter().zip(times_ms) {
        times_ms.sort_by(f64::total_cmp);
        let [p50, p99] = [50, 99].map(|percent| times_ms[times_ms.len() * percent / 100]);
        println!("{name} at {PACED_PER_SECOND}/s: p50 {p50:.3} ms, p99 {p99:.3} ms");
    }
    Ok(())
}

/// It answers whatever comes, at once. What the client and the machine add shows in its times.
fn bare_server() -> Result<String> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let address = listener.local_addr()?.to_string();
    let answer = |mut socket: TcpStream| {
        while socket.read(&mut [0; 1024])? > 0 {
            socket.write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n")?;
        }
        std::io::Result::Ok(())
    };
    thread::spawn(move || listener.incoming().flatten().for_each(|socket| _ = thread::spawn(move || answer(socket))));
    Ok(address)
}

/// Each request's milliseconds. With a `gap`, they count from the time that it was due.
///
/// The driver of `standfast bench` would not do: its timer ticks once a millisecond.
fn round(address: &str, keys: &[String], gap: Option<Duration>) -> Result<Vec<f64>> {
    let sockets = (0..CONNECTIONS).map(|_| TcpStream::connect(address)).collect::<Result<Vec<_>, _>>()?;
    let start = Instant::now() + Duration::from_millis(20);
    let client = |index: u32, socket: TcpStream| {
        let key = &keys[index as usize % keys.len()];
        let head = format!("POST /v1/completions HTTP/1.1\r\nHost: {address}\r\nAuthorization: Bearer {key}");
        let request = format!("{head}\r\nContent-Length: {}\r\n\r\n{BODY}", BODY.len());
        let (mut socket, mut times_ms) = (BufReader::new(socket), Vec::new());
        for number in (index..).step_by(CONNECTIONS as usize) {
            let due = gap.map_or_else(|| Instant::now().max(start), |gap| start + gap * number);
            if due >= start + ROUND {
                break;
            }
            thread::sleep(due.saturating_duration_since(Instant::now()));
            socket.get_mut().write_all(request.as_bytes())?;
            read_reply(&mut socket)?;
            times_ms.push(due.elapsed().as_secs_f64() * 1000.0);
        }
        Ok(times_ms)
    };
    let times_ms = thread::scope(|scope| {
        let clients: Vec<_> =
            (0..).zip(sockets).map(|(index, socket)| scope.spawn(move || client(index, socket))).collect();
        clients.into_iter().map(|client| client.join().expect("a client does not panic")).collect::<Result<Vec<_>>>()
    });
    Ok(times_ms?.concat())
}

fn read_reply(socket: &mut BufReader<TcpStream>) -> Result<()> {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        ensure!(socket.read_line(&mut head)? > 0, "the server has hung up");
    }
    let length =
        head.lines().find_map(|line| line.strip_prefix("content-length: ")).context("a reply has no length")?;
    let body = std::io::read_to_string(socket.take(length.parse()?))?;
    ensure!(head.starts_with("HTTP/1.1 200"), body);
    Ok(())
}
