//! What the keeper prints once it serves.

use std::fmt::Write as _;
use std::io::{self, Write};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::thread;

use bytesize::ByteSize;
use serde_json::json;
use standfast_control::{DeviceName, ModelFacts, NodeRole, Protection};

use crate::instances::{Identity, InstanceState, ModelInstance};
use crate::settings::Settings;
use crate::supervisor::server::Server;

pub fn print(server: &Server<'_>, public: SocketAddr, admin: SocketAddr, needs_key: bool) {
    let settings @ Settings { threads, kernels, tls, .. } = &server.settings;
    let (public, admin) = (url(public, tls.is_some()), admin_url(admin, settings));
    let mut text = format!("\nServing {public}/v1\n");
    let is_front = settings.node_role() == NodeRole::Front;
    if is_front {
        let _ = writeln!(text, "  as a front for {}", settings.nodes.join(", "));
    } else if server.instances.iter().any(|instance| instance.device == DeviceName::Cpu) {
        let _ = writeln!(text, "  cpu: {kernels} kernels, {threads} threads");
    }
    if let Some(error) = server.gpu_error() {
        let _ = writeln!(text, "  NO GPU IS IN USE: {error}");
    }
    if settings.node_role() == NodeRole::Worker {
        text += "  as a worker, for fronts that have its node token\n";
    }
    for gpu in &server.gpus {
        let status = gpu.status(&server.instances);
        let sharing = match (&gpu.mps.without_mps, status.mps) {
            (Some(reason), false) => format!("time-sliced, without MPS: {reason}"),
            (Some(reason), true) => format!("shared through MPS, with standbys outside it: {reason}"),
            (None, true) => "shared through MPS".into(),
            (None, false) => "without MPS, which it needs only when it is shared".into(),
        };
        let isolation =
            if status.protection == Protection::Isolation { "; faults are isolated (experimental)" } else { "" };
        let _ = writeln!(text, "  {}: {}, {sharing}{isolation}", gpu.name, gpu.info.name);
    }
    let mut example = None;
    for ModelInstance { identity: Identity { settings, tenant, .. }, memory, device, state, .. } in &server.instances {
        let Some(memory) = memory.as_ref().filter(|_| *state == InstanceState::Serving) else { continue };
        let owner = tenant.as_ref().map(|tenant| format!(" for {tenant:?}")).unwrap_or_default();
        let (facts, dims) = (memory.loaded.facts, memory.journal.dims());
        let sizes = format!(
            ", KV memory up to {} ({} tokens), weights {}",
            ByteSize(memory.kv_bytes_max()),
            dims.pages / dims.paging.full_groups.max(1) * dims.page_tokens,
            ByteSize(facts.weight_bytes),
        );
        let (place, sizes) = if is_front { ("its nodes".into(), "") } else { (device.to_string(), &*sizes) };
        let _ = writeln!(text, "  {}{owner} on {place}: context {} tokens{sizes}", settings.id(), dims.context);
        let max_tokens = (dims.context / 4).clamp(1, 64);
        example.get_or_insert_with(|| curl(&public, settings.id(), &facts, max_tokens, needs_key));
    }
    let example = example.unwrap_or_else(|| format!("curl '{public}/v1/models'"));
    let _ = write!(text, "Status at {admin}/admin/status\nConsole at {admin}/\n\nTry it:\n{example}\n\n");
    standfast_ipc::flush_log();
    // A standard output that is closed, or that nobody reads, is no reason to stop serving.
    let _ = thread::Builder::new().spawn(move || io::stdout().write_all(text.as_bytes()));
}

pub fn admin_url(address: SocketAddr, settings: &Settings) -> String {
    url(address, settings.tls.is_some() && !address.ip().to_canonical().is_loopback())
}

fn url(mut address: SocketAddr, has_tls: bool) -> String {
    if address.ip().is_unspecified() {
        address.set_ip(if address.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() });
    }
    format!("{}://{address}", if has_tls { "https" } else { "http" })
}

fn curl(url: &str, instance: &str, facts: &ModelFacts, max_tokens: usize, needs_key: bool) -> String {
    let (route, body) = match facts.has_chat_template {
        _ if facts.vector_len > 0 => ("embeddings", json!({"model": instance, "input": "Hello!"})),
        true => {
            let messages = json!([{"role": "user", "content": "Hello!"}]);
            ("chat/completions", json!({"model": instance, "messages": messages, "max_tokens": max_tokens}))
        }
        false => ("completions", json!({"model": instance, "prompt": "Once upon a time", "max_tokens": max_tokens})),
    };
    let key = if needs_key { r#" -H "Authorization: Bearer $API_KEY""# } else { "" };
    let body = body.to_string().replace('\'', r"'\''");
    format!("curl '{url}/v1/{route}' -H 'Content-Type: application/json'{key} -d '{body}'")
}
