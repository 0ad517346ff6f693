//! Downloads, from a stand-in for Hugging Face on loopback.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use candle_core::quantized::GgmlDType::BF16;
use serde_json::json;
use standfast_loadtest::Launch;
use tempfile::TempDir;

use crate::gguf_support::Gguf;
use crate::support::*;

const MAIN: &str = "1111111111111111111111111111111111111111";
const TAGGED: &str = "2222222222222222222222222222222222222222";
const TOKEN: &str = "hf_test";

/// Serves the private model `owner/tiny`, whose tag `odd` has other weights than its main branch.
struct Hub {
    url: String,
    home: TempDir,
    /// The first line of each request.
    requests: Arc<Mutex<Vec<String>>>,
}

impl Hub {
    fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let hub = Self { url, home: tempfile::tempdir().unwrap(), requests: Arc::default() };
        let requests = Arc::clone(&hub.requests);
        thread::spawn(move || listener.incoming().for_each(|socket| answer(&socket.unwrap(), &requests)));
        hub
    }

    fn launch(&self, source: &str) -> Launch {
        let launch =
            model(source).env("HF_ENDPOINT", &self.url).env("HF_HOME", self.home.path()).env("HF_TOKEN", TOKEN);
        launch.env("HF_HUB_OFFLINE", "0").env("no_proxy", "*").unset("HF_HUB_CACHE")
    }

    fn take_requests(&self) -> Vec<String> {
        std::mem::take(&mut self.requests.lock().unwrap())
    }
}

fn answer(mut socket: &TcpStream, requests: &Mutex<Vec<String>>) {
    let head: Vec<_> =
        BufReader::new(socket).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let Some(request) = head.first() else { return };
    requests.lock().unwrap().push(request.clone());
    if let Some((_, rest)) = request.split_once(" /fail") {
        return write!(socket, "HTTP/1.1 {} \r\nConnection: close\r\nContent-Length: 0\r\n\r\n", &rest[..3]).unwrap();
    }
    let path = request.split(' ').nth(1).unwrap().strip_prefix("/owner/tiny/resolve/");
    let is_allowed = head.iter().any(|line| line.ends_with(&format!("Bearer {TOKEN}")));
    let (commit, folder, name) = match path.and_then(|path| path.split_once('/')).filter(|_| is_allowed) {
        Some(("main" | MAIN, name)) => (MAIN, "tiny-llama", name),
        Some(("odd" | TAGGED, name)) => (TAGGED, "tiny-llama-odd", name),
        Some(_) => ("", "absent", ""),
        None => return write!(socket, "HTTP/1.1 401 \r\nConnection: close\r\nContent-Length: 0\r\n\r\n").unwrap(),
    };
    let body = if name == "tiny.gguf" {
        fs::read(Gguf::tiny_llama().write(|_| BF16))
    } else {
        fs::read(fixture(folder).join(name))
    };
    let (status, body) = body.map_or((404, Vec::new()), |body| (200, body));
    let headers = format!("X-Repo-Commit: {commit}\r\nETag: \"{folder}-{name}\"\r\nContent-Length: {}", body.len());
    write!(socket, "HTTP/1.1 {status} \r\nConnection: close\r\n{headers}\r\n\r\n").unwrap();
    if request.starts_with("GET") {
        socket.write_all(&body).unwrap();
    }
}

fn answer_of(launch: Launch) -> Answer {
    ask(&launch.start().unwrap().client, &with(&chat("hi"), json!({"temperature": 0, "max_tokens": 20})))
}

#[test]
fn a_model_is_downloaded_once_into_the_usual_cache() {
    let hub = Hub::start();
    let expected = answer_of(model(&fixture("tiny-llama")));
    assert_eq!(answer_of(hub.launch("owner/tiny")), expected);
    let cached = hub.home.path().join("hub/models--owner--tiny");
    assert_eq!(fs::read_to_string(cached.join("refs/main")).unwrap(), MAIN);
    assert!(cached.join("snapshots").join(MAIN).join("model-00004-of-00004.safetensors").exists());

    hub.take_requests();
    assert_eq!(answer_of(hub.launch("owner/tiny")), expected);
    assert!(hub.take_requests().iter().all(|request| request.starts_with("HEAD")));
    assert_eq!(answer_of(hub.launch("owner/tiny").env("HF_HUB_OFFLINE", "1")), expected);
    assert_eq!(hub.take_requests(), [""; 0]);

    // Bound but not listening, so that connections are refused.
    let closed = rustix::net::socket(rustix::net::AddressFamily::INET, rustix::net::SocketType::STREAM, None).unwrap();
    rustix::net::bind(&closed, &"127.0.0.1:0".parse::<std::net::SocketAddr>().unwrap()).unwrap();
    let down = format!("http://{:?}", rustix::net::getsockname(&closed).unwrap());
    assert_eq!(answer_of(hub.launch("owner/tiny").env("HF_ENDPOINT", &down)), expected);
    refuses_to_start(hub.launch("owner/other").env("HF_ENDPOINT", &down), &["cannot download config.json", "refused"]);

    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let silent = |source| {
        let launch = hub.launch(source).env("HF_HUB_ETAG_TIMEOUT", "1");
        launch.env("HF_ENDPOINT", format!("http://{}", silent.local_addr().unwrap()))
    };
    assert_eq!(answer_of(silent("owner/tiny")), expected);
    refuses_to_start(silent("owner/other"), &["does not answer"]);
    for status in [429, 503] {
        assert_eq!(
            answer_of(hub.launch("owner/tiny").env("HF_ENDPOINT", format!("{}/fail{status}", hub.url))),
            expected
        );
    }
}

#[test]
fn a_revision_is_a_tag_or_a_commit() {
    let (hub, expected) = (Hub::start(), answer_of(model(&fixture("tiny-llama-odd"))));
    for revision in ["odd", TAGGED] {
        assert_eq!(answer_of(hub.launch(&format!("owner/tiny@{revision}"))), expected);
    }
}

#[test]
fn a_gguf_file_is_named_after_its_repository() {
    let hub = Hub::start();
    let expected = answer_of(hub.launch("owner/tiny/tiny.gguf"));
    assert!(hub.take_requests().iter().all(|request| request.contains("/tiny.gguf ")));
    assert_eq!(
        answer_of(hub.launch("owner/tiny/tiny.gguf").env("HF_ENDPOINT", format!("{}/fail503", hub.url))),
        expected
    );
    refuses_to_start(hub.launch("owner/tiny/huge.gguf"), &["has no huge.gguf"]);
}

#[test]
fn a_wrong_id_revision_or_token_is_named() {
    let hub = Hub::start();
    refuses_to_start(hub.launch("owner/tyni"), &["owner/tyni", "no such model"]);
    refuses_to_start(hub.launch("owner/tiny@v9"), &["revision `v9`"]);
    refuses_to_start(hub.launch("owner/tiny").env("HF_TOKEN", "hf_other"), &["HF_TOKEN"]);
    refuses_to_start(hub.launch("owner/tiny").env("HF_HUB_OFFLINE", "true"), &["HF_HUB_OFFLINE"]);
}
