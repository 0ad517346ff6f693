use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU16, Ordering};
use std::{env, fs};

use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use serde_json::{Value, json};
use standfast_control::Role;
use standfast_loadtest::{Client, Events, Launch, Reply, Server, TIMEOUT, wait_for};
use standfast_sandbox::DRIVER_PATHS;

pub const BINARY: &str = env!("CARGO_BIN_EXE_standfast");
pub const TINY: &str = "synthetic:tiny";
pub const SMOLLM: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
pub const CHAT: &str = "/v1/chat/completions";
pub const TEXT: &str = "/v1/completions";
pub const RESPONSES: &str = "/v1/responses";
pub const MESSAGES: &str = "/v1/messages";
pub const EMBEDDINGS: &str = "/v1/embeddings";

/// A limit for tests that freeze a process themselves.
pub const PATIENT: &str = "hang_timeout = '1h'";

/// Where servers keep their state: in memory, if there is room. A server refuses work once a sync has taken a second,
/// as it can on a disk that other tests are writing to.
pub fn quick_disk() -> PathBuf {
    const MEMORY: &str = "/dev/shm";
    let has_room = rustix::fs::statvfs(MEMORY).is_ok_and(|disk| disk.f_bavail * disk.f_frsize > 4 << 30);
    // A GPU's sandbox must leave all of that folder to the driver.
    if has_room && env::var_os(DRIVER_PATHS).is_none() { MEMORY.into() } else { env::temp_dir() }
}

/// No other test has it. It is below the ports that the kernel hands out, so that it stays free between two uses.
pub fn free_port() -> u16 {
    static NEXT: LazyLock<AtomicU16> = LazyLock::new(|| fastrand::u16(10_000..30_000).into());
    let mut ports = std::iter::repeat_with(|| NEXT.fetch_add(1, Ordering::Relaxed));
    // It does not listen: another test's child could inherit it for a moment, and would then keep the port busy.
    let can_bind = |&port: &u16| {
        let socket = net::socket_with(AddressFamily::INET, SocketType::STREAM, SocketFlags::CLOEXEC, None).unwrap();
        net::sockopt::set_socket_reuseaddr(&socket, true).unwrap();
        net::bind(&socket, &SocketAddr::from(([127, 0, 0, 1], port))).is_ok()
    };
    ports.find(can_bind).unwrap()
}

pub fn launch_of(program: impl AsRef<Path>) -> Launch {
    Launch::with_folders_in(program.as_ref(), &quick_disk()).unwrap()
}

pub fn launch() -> Launch {
    launch_of(BINARY)
}

/// The command, after `prefix` in a script in `folder`.
pub fn in_shell(folder: &Path, prefix: &str) -> Launch {
    // The launch's first argument names it.
    fs::write(folder.join("serve"), format!("{prefix} exec {BINARY} serve \"$@\"")).unwrap();
    launch_of("sh").in_folder(folder)
}

pub fn model(source: &(impl AsRef<Path> + ?Sized)) -> Launch {
    launch().args(["--model"]).args([source.as_ref()])
}

pub fn serve(source: impl AsRef<Path>) -> Server {
    model(&source).start().unwrap()
}

/// The tiny model on the slowest kernels, where an [`endless`] request takes minutes.
pub fn serve_slowly(limits: &str) -> Server {
    let launch = model(TINY).args(["--cpu-kernels", "portable", "--threads", "1"]);
    launch.config(format!("[limits]\n{limits}")).unwrap().start().unwrap()
}

pub fn endless() -> Value {
    json!({"prompt": "on and on", "ignore_eos": true})
}

/// Two tokens of prompt, and three of reply.
pub fn short() -> Value {
    json!({"prompt": [1, 2], "max_tokens": 3, "ignore_eos": true})
}

pub fn model_ids(client: &Client) -> Vec<Value> {
    client.get("/v1/models").unwrap().json["data"].as_array().unwrap().iter().map(|model| model["id"].clone()).collect()
}

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

pub fn read_json(path: impl AsRef<Path>) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

/// `base`, with the fields of `changes` put over it.
pub fn with(base: &Value, changes: Value) -> Value {
    let mut merged = base.clone();
    merged.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    merged
}

pub fn chat(content: &str) -> Value {
    json!({"messages": [{"role": "user", "content": content}]})
}

#[track_caller]
pub fn wait_for_metric(server: &Server, series: &str, value: f64) {
    wait_for(series, || (server.metric(series).ok()? == value).then_some(())).unwrap();
}

/// A gateway's lines are written by another thread, and a keeper's may follow what they tell of.
#[track_caller]
pub fn wait_for_log(server: &Server, text: &str) {
    wait_for(text, || server.log().unwrap().contains(text).then_some(())).unwrap();
}

/// The gateway's child that is compiling a schema, if there is one.
pub fn schema_checker(server: &Server) -> Option<u32> {
    let threads = fs::read_dir(format!("/proc/{}/task", server.pid(Role::Gateway).unwrap())).unwrap().flatten();
    let children: String = threads.flat_map(|thread| fs::read_to_string(thread.path().join("children"))).collect();
    let is_checker = |pid: &&str| {
        fs::read_to_string(format!("/proc/{pid}/cmdline")).is_ok_and(|line| line.contains("schema-checker"))
    };
    children.split_whitespace().find(is_checker).map(|pid| pid.parse().unwrap())
}

/// Waits until there are at least `count`, and gives the role and the cause of each.
#[track_caller]
pub fn recoveries(server: &Server, count: usize) -> Vec<String> {
    let enough = || Some(server.status().ok()?.recoveries).filter(|recoveries| recoveries.len() >= count);
    let recoveries = wait_for("a recovery", enough).unwrap();
    recoveries.iter().map(|recovery| format!("{} {}", recovery.role, recovery.cause)).collect()
}

/// Checks that the start fails with one message, which has all the `causes` in it.
#[track_caller]
pub fn refuses_to_start(launch: Launch, causes: &[&str]) -> String {
    let log = launch.start().err().expect("it started").to_string();
    assert!(log.contains("exit status: 1") && !log.contains("panicked"), "{log}");
    let errors: Vec<_> = log.lines().filter(|line| line.starts_with("error: ") || line.contains(" ERROR ")).collect();
    assert!(errors.len() == 1 && causes.iter().all(|cause| errors[0].contains(cause)), "{causes:?} in {log}");
    log
}

/// What matters in a reply, whichever API and form it came in.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Answer {
    pub text: String,
    pub finish: String,
    pub prompt_tokens: u64,
    pub completion_tokens: u64,
}

impl Answer {
    fn take_in(&mut self, reply: &Value) {
        let choice = &reply["choices"][0];
        let texts = [&choice["text"], &choice["message"]["content"], &choice["delta"]["content"]];
        self.text.extend(texts.iter().filter_map(|text| text.as_str()));
        self.finish.extend(choice["finish_reason"].as_str());
        self.prompt_tokens += reply["usage"]["prompt_tokens"].as_u64().unwrap_or(0);
        self.completion_tokens += reply["usage"]["completion_tokens"].as_u64().unwrap_or(0);
    }

    #[track_caller]
    pub fn of(events: &[String]) -> Self {
        let (last, events) = events.split_last().unwrap();
        assert_eq!(last, "[DONE]");
        let mut answer = Self::default();
        events.iter().for_each(|event| answer.take_in(&serde_json::from_str(event).unwrap()));
        answer
    }
}

pub fn route(body: &Value) -> &'static str {
    match ["messages", "instructions", "input"].map(|field| body.get(field).is_some()) {
        [true, ..] => CHAT,
        [_, true, _] => RESPONSES,
        [.., true] => EMBEDDINGS,
        _ => TEXT,
    }
}

#[track_caller]
pub fn post(client: &Client, body: &Value) -> Value {
    let reply = client.post(route(body), body).unwrap();
    assert_eq!(reply.status, 200, "{}", reply.text);
    reply.json
}

/// For a server whose files have been harmed. It rightly refuses work until it has mended them, and its processes
/// notice the harm at different times, so `/ready` may still say 200 before a refusal.
#[track_caller]
pub fn post_once_mended(client: &Client, body: &Value) -> Value {
    let attempt = || {
        let reply = client.post(route(body), body).unwrap();
        let is_refused =
            reply.json["error"]["code"] == "store_unavailable" || reply.text.contains("cannot record usage");
        (!is_refused).then_some(reply)
    };
    let reply = wait_for("the server to take work", attempt).unwrap();
    assert_eq!(reply.status, 200, "{}", reply.text);
    reply.json
}

#[track_caller]
pub fn stream(client: &Client, body: &Value) -> Events {
    client.stream(route(body), body).unwrap()
}

pub fn drain(events: Events) -> Vec<String> {
    events.map(Result::unwrap).collect()
}

/// A stream's events, without the fields that say whose they are and which request came first.
pub fn anonymous(events: Vec<String>) -> Vec<String> {
    let anonymous = |event: String| match serde_json::from_str::<Value>(&event) {
        Ok(mut event) => {
            event.pointer_mut("/usage/prompt_tokens_details/cached_tokens").map(Value::take);
            with(&event, json!({"id": "", "created": 0, "model": ""})).to_string()
        }
        Err(_) => event,
    };
    events.into_iter().map(anonymous).collect()
}

/// Asks twice, streamed and not, and checks that both give the same.
#[track_caller]
pub fn ask(client: &Client, body: &Value) -> Answer {
    let mut whole = Answer::default();
    whole.take_in(&post(client, body));
    assert_eq!(Answer::of(&drain(stream(client, body))), whole);
    whole
}

#[track_caller]
pub fn assert_error(reply: &Reply, status: u16, code: &str) {
    assert_eq!((reply.status, reply.json["error"]["code"].as_str()), (status, Some(code)), "{}", reply.text);
    assert!(reply.json["error"]["message"].is_string() && reply.json["error"]["type"].is_string());
    assert_eq!(reply.headers.contains_key("retry-after"), [429, 503].contains(&status));
}

/// Returns the message.
#[track_caller]
pub fn assert_refused(client: &Client, body: &Value, param: &str) -> String {
    let reply = client.post(route(body), body).unwrap();
    assert_error(&reply, 400, "invalid_value");
    assert_eq!(reply.json["error"]["param"], param, "{}", reply.text);
    assert!(reply.text.len() < 1000);
    reply.json["error"]["message"].as_str().unwrap().into()
}

#[track_caller]
pub fn assert_ends_in_error(events: &[String], code: &str) {
    let last: Value = serde_json::from_str(events.last().unwrap()).unwrap();
    assert_eq!(last["error"]["code"], code);
    assert!(events.iter().all(|event| !event.contains(r#""finish_reason":""#)));
}

/// A connection on which a test sends whatever it likes, and reads or not.
pub fn connect(client: &Client, bytes: &str) -> TcpStream {
    let mut socket = TcpStream::connect(client.url.trim_start_matches("http://")).unwrap();
    socket.set_read_timeout(Some(TIMEOUT)).unwrap();
    socket.write_all(bytes.as_bytes()).unwrap();
    socket
}

pub fn send_unread(client: &Client, body: &Value) -> TcpStream {
    let (path, body) = (route(body), body.to_string());
    let head = format!("POST {path} HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer {}", client.key);
    connect(client, &format!("{head}\r\nContent-Length: {}\r\n\r\n{body}", body.len()))
}

pub fn status_line(socket: &mut TcpStream) -> String {
    let mut start = [0; 12];
    socket.read_exact(&mut start).unwrap();
    String::from_utf8_lossy(&start).into()
}
