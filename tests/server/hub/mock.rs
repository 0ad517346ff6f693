//! A stand-in for Hugging Face on loopback.
//!
//! Like the real one, it redirects weights to storage on another origin and small files within its own, and names the
//! cause of a 404 in a header.

use std::collections::{HashMap, VecDeque};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};
use std::{fs, thread};

use serde_json::json;
use sha2::{Digest, Sha256};
use standfast_loadtest::Launch;
use tempfile::TempDir;

use crate::support::model;

pub const TOKEN: &str = "hf_test";

/// Serves the private model `owner/tiny`.
pub struct Hub {
    pub url: String,
    pub home: TempDir,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
pub struct State {
    /// Each branch's, tag's and commit's commit and files.
    revisions: HashMap<String, (String, PathBuf)>,
    /// The first line of each request.
    pub requests: Vec<String>,
    /// The first byte of each download from storage.
    pub starts: Vec<usize>,
    /// For the next downloads from storage.
    pub faults: VecDeque<Fault>,
    /// The first request with the method opens a time in which all get a 429 with the header.
    pub rate_limit: Option<(&'static str, &'static str, Duration)>,
    limited_until: Option<Instant>,
    pub rate_limited: usize,
}

pub enum Fault {
    /// After this many bytes, until the client hangs up.
    Stall(usize),
    Cut(usize),
    IgnoreRange,
    Damage,
}

impl Hub {
    pub fn start() -> Self {
        let [hub, storage] = [0, 1].map(|_| TcpListener::bind("127.0.0.1:0").unwrap());
        let [url, storage_url] = [&hub, &storage].map(|listener| format!("http://{}", listener.local_addr().unwrap()));
        let state = Arc::<Mutex<State>>::default();
        for listener in [hub, storage] {
            let (state, storage_url) = (Arc::clone(&state), storage_url.clone());
            thread::spawn(move || {
                for socket in listener.incoming() {
                    let (state, storage_url) = (Arc::clone(&state), storage_url.clone());
                    thread::spawn(move || answer(socket.unwrap(), &state, &storage_url));
                }
            });
        }
        Self { url, home: tempfile::tempdir().unwrap(), state }
    }

    pub fn push(&self, branch: &str, commit: &str, files: impl AsRef<Path>) {
        let revision = (commit.to_owned(), files.as_ref().to_owned());
        self.state().revisions.extend([branch, commit].map(|name| (name.replace('/', "%2F"), revision.clone())));
    }

    pub fn launch(&self, source: &str) -> Launch {
        let launch =
            model(source).env("HF_ENDPOINT", &self.url).env("HF_HOME", self.home.path()).env("HF_TOKEN", TOKEN);
        launch.env("HF_HUB_OFFLINE", "0").env("no_proxy", "*").unset("HF_HUB_CACHE")
    }

    /// A path in the model's part of the cache.
    pub fn cached(&self, path: &str) -> PathBuf {
        self.home.path().join("hub/models--owner--tiny").join(path)
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn take_requests(&self) -> Vec<String> {
        std::mem::take(&mut self.state().requests)
    }
}

pub fn sha256(contents: &[u8]) -> String {
    hex::encode(Sha256::digest(contents))
}

fn names_in(folder: &Path) -> Vec<String> {
    let names = |entry: fs::DirEntry| {
        let name = entry.file_name().into_string().unwrap();
        match entry.path().is_dir() {
            true => names_in(&entry.path()).iter().map(|inner| format!("{name}/{inner}")).collect(),
            false => vec![name],
        }
    };
    fs::read_dir(folder).unwrap().map(Result::unwrap).flat_map(names).collect()
}

struct Reply {
    status: u16,
    /// Each ends its line.
    headers: String,
    body: Vec<u8>,
    fault: Option<Fault>,
}

fn answer(mut socket: TcpStream, state: &Mutex<State>, storage_url: &str) {
    let head: Vec<_> =
        BufReader::new(&socket).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let Some(request) = head.first() else { return };
    let Reply { status, headers, body, fault } = state.lock().unwrap().reply(&head, storage_url);
    let sent = match fault {
        _ if request.starts_with("HEAD") => 0,
        Some(Fault::Stall(bytes) | Fault::Cut(bytes)) => bytes,
        _ => body.len(),
    };
    let head = format!("HTTP/1.1 {status} \r\nConnection: close\r\n{headers}Content-Length: {}\r\n\r\n", body.len());
    let _ = socket.write_all(&[head.as_bytes(), &body[..sent]].concat());
    if let Some(Fault::Stall(_)) = fault {
        let _ = socket.read_to_end(&mut Vec::new());
    }
}

impl State {
    fn reply(&mut self, head: &[String], storage_url: &str) -> Reply {
        self.requests.push(head[0].clone());
        let header = |name: &str| {
            let mut fields = head.iter().filter_map(|line| line.split_once(": "));
            fields.find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value)
        };
        let bare = |status, headers: String| Reply { status, headers, body: Vec::new(), fault: None };
        let error = |status, code: &str| bare(status, format!("X-Error-Code: {code}\r\n"));
        let path = head[0].split(' ').nth(1).unwrap();
        if let Some(rest) = path.strip_prefix("/fail") {
            return bare(rest[..3].parse().unwrap(), String::new());
        }
        let places = ["/owner/tiny/resolve/", "/api/resolve-cache/models/owner/tiny/", "/storage/", "/api/models/owner/tiny/revision/"];
        let Some((place, rest)) = places.into_iter().find_map(|place| Some((place, path.strip_prefix(place)?))) else {
            return error(404, "RepoNotFound");
        };
        let is_storage = place == places[2];
        match header("authorization") {
            Some(_) if is_storage => return bare(400, String::new()),
            token if !is_storage && token != Some(&format!("Bearer {TOKEN}")) => return bare(401, String::new()),
            _ => {}
        }
        if let Some((method, header, time)) = self.rate_limit.filter(|_| !is_storage) {
            self.limited_until = self.limited_until.or(head[0].starts_with(method).then(|| Instant::now() + time));
            if self.limited_until.is_some_and(|until| Instant::now() < until) {
                self.rate_limited += 1;
                return bare(429, format!("{header}\r\n"));
            }
        }
        let (revision, name) = rest.split_once('/').unwrap_or((rest, ""));
        let Some((commit, folder)) = self.revisions.get(revision) else { return error(404, "RevisionNotFound") };
        if place == places[3] {
            let siblings: Vec<_> = names_in(folder).iter().map(|name| json!({"rfilename": name})).collect();
            let body = json!({"id": "owner/tiny", "sha": commit, "siblings": siblings}).to_string().into();
            return Reply { body, ..bare(200, String::new()) };
        }
        let about = format!("X-Repo-Commit: {commit}\r\n");
        let Ok(body) = fs::read(folder.join(name)) else {
            return bare(404, about + "X-Error-Code: EntryNotFound\r\n");
        };
        let (etag, is_large) = (sha256(&body), name.ends_with(".safetensors") || name.ends_with(".gguf"));
        if is_storage {
            let start = header("range").map(|range| range["bytes=".len()..].trim_end_matches('-').parse().unwrap());
            self.send_from_storage(body, start)
        } else if is_large {
            let linked = format!("X-Linked-Etag: \"{etag}\"\r\nX-Linked-Size: {}\r\n", body.len());
            bare(302, format!("{about}{linked}Location: {storage_url}/storage/{commit}/{name}\r\n"))
        } else if place == places[0] {
            bare(307, format!("{about}X-Linked-Etag: \"{:.40}\"\r\nLocation: {}{commit}/{name}\r\n", etag, places[1]))
        } else {
            Reply { body, ..bare(200, format!("{about}ETag: \"{etag:.40}\"\r\n")) }
        }
    }

    fn send_from_storage(&mut self, mut body: Vec<u8>, start: Option<usize>) -> Reply {
        let (fault, bytes) = (self.faults.pop_front(), body.len());
        self.starts.push(start.unwrap_or(0));
        if let Some(Fault::Damage) = fault {
            body[bytes - 1] ^= 1;
        }
        let Some(start) = start.filter(|_| !matches!(fault, Some(Fault::IgnoreRange))) else {
            return Reply { status: 200, headers: String::new(), body, fault };
        };
        let headers = format!("Content-Range: bytes {start}-{}/{bytes}\r\n", bytes - 1);
        Reply { status: 206, headers, body: body.split_off(start), fault }
    }
}
