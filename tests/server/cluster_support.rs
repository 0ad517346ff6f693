//! Fronts, workers, and networks of their own.

use std::fs::{self, File};
use std::os::fd::{AsFd, AsRawFd};
use std::path::Path;
use std::process::Command;
use std::thread;

use reqwest::blocking::{Client, RequestBuilder};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use serde_json::Value;
use standfast_control::{NodeStatus, Role};
use standfast_loadtest::process::{self, Signal};
use standfast_loadtest::{Launch, Reply, Server, wait_for};
use tempfile::NamedTempFile;

use crate::support::*;

pub const SECRET: &str = "a-secret-of-the-nodes";
pub const PATIENT_FRONT: &str = "limits.node_timeout = '5m'";
pub const REISSUES: &str = "standfast_reissues_total";
pub const RUNNING: &str = "standfast_requests_running";

pub struct Token(NamedTempFile);

impl Token {
    pub fn new(text: &str) -> Self {
        let file = NamedTempFile::new().unwrap();
        fs::write(&file, format!("{text}\n")).unwrap();
        Self(file)
    }

    pub fn given_to(&self, launch: Launch) -> Launch {
        launch.args(["--node-token-file"]).args([self.0.path()])
    }

    /// On the slowest kernels, and with a keeper that leaves a frozen executor alone.
    pub fn worker(&self, source: impl AsRef<Path>) -> Launch {
        let launch = model(&source).args(["--cpu-kernels", "portable", "--threads", "1"]);
        self.given_to(launch).config(format!("limits.{PATIENT}")).unwrap()
    }

    pub fn front(&self, source: impl AsRef<Path>, workers: &[&Server]) -> Launch {
        self.front_with(source, workers, "")
    }

    /// It does not take a worker that the machine holds up for one that has gone.
    pub fn front_with(&self, source: impl AsRef<Path>, workers: &[&Server], config: &str) -> Launch {
        self.impatient_front(source, workers).config(format!("{PATIENT_FRONT}\n{config}")).unwrap()
    }

    pub fn impatient_front(&self, source: impl AsRef<Path>, workers: &[&Server]) -> Launch {
        self.given_to(model(&source)).args(workers.iter().flat_map(|worker| ["--node", &worker.client.url]))
    }
}

/// A front's end of the link, for what no front would send.
pub struct NodeLink {
    client: Client,
    url: String,
}

impl NodeLink {
    pub fn to(worker: &Server) -> Self {
        let tls = standfast_node_tls::front_config(&standfast_node_tls::stretch(SECRET)).unwrap();
        let client = Client::builder().no_proxy().tls_backend_preconfigured(tls).build().unwrap();
        Self { client, url: worker.client.url.replace("http:", "https:") }
    }

    pub fn get(&self, path: &str) -> Reply {
        send(self.client.get(format!("{}{path}", self.url)))
    }

    pub fn post(&self, path: &str, body: &Value) -> Reply {
        send(self.client.post(format!("{}{path}", self.url)).body(body.to_string()))
    }
}

fn send(request: RequestBuilder) -> Reply {
    let response = request.send().unwrap();
    let (status, headers, text) = (response.status().as_u16(), response.headers().clone(), response.text().unwrap());
    Reply { status, headers, json: serde_json::from_str(&text).unwrap_or_default(), text }
}

/// Waits until the first model has so many nodes that are ready, and so many that are not.
#[track_caller]
pub fn nodes(front: &Server, ready: usize, unready: usize) -> Vec<NodeStatus> {
    let look = || {
        let nodes = front.status().ok()?.models.swap_remove(0).nodes;
        let errors = nodes.iter().filter(|node| node.error.is_some()).count();
        ((nodes.len() - errors, errors) == (ready, unready)).then_some(nodes)
    };
    wait_for("the front to know its nodes", look).unwrap()
}

/// Stops a worker's executor, so that its streams cannot end before they are struck. Returns the pid.
pub fn freeze(worker: &Server) -> u32 {
    let (executor, _) = worker.with_standby(Role::Executor).unwrap();
    process::signal(executor, Signal::STOP).unwrap();
    wait_for("the executor to stop", || process::is_stopped(executor).then_some(())).unwrap();
    executor
}

/// All are stopped first, so that none takes over from another.
pub fn kill_whole(worker: &Server) {
    process::kill_trees(&[worker.command_pid()]);
}

/// A network namespace. It keeps no name, so it ends with its processes and this handle, however the test ends.
pub struct Namespace(File);

impl Namespace {
    pub fn new() -> Self {
        let name = format!("standfast-test-{:016x}", fastrand::u64(..));
        ip(&format!("netns add {name}"));
        let file = File::open(format!("/run/netns/{name}"));
        ip(&format!("netns delete {name}"));
        let namespace = Self(file.unwrap());
        namespace.run(|| ip("link set dev lo up"));
        namespace
    }

    /// On a thread inside it. The threads and processes which that starts are inside too.
    pub fn run<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let inside = || {
            move_into_link_name_space(self.0.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
            work()
        };
        thread::scope(|scope| scope.spawn(inside).join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    pub fn path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.0.as_raw_fd())
    }

    /// From inside another: gives it an address, and a cable to the `port` of the bridge there.
    pub fn plug_in(&self, bridge: &str, port: &str, address: &str) {
        ip(&format!("link add name {port} master {bridge} up type veth peer name eth0 netns {}", self.path()));
        self.run(|| {
            [format!("address add {address}/24 dev eth0"), "link set dev eth0 up".into()].map(|step| ip(&step))
        });
    }
}

#[track_caller]
pub fn ip(arguments: &str) {
    let output = Command::new("ip").args(arguments.split(' ')).output().expect("this test needs iproute2");
    let error = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "ip {arguments}, which needs root: {error}");
}
