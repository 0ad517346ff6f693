use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use bytesize::ByteSize;
use standfast_control::Status;

use crate::table::{self, table};

const RECOVERIES_SHOWN: usize = 10;

#[derive(clap::Args)]
pub struct Flags {
    /// The server's admin address
    #[arg(long, value_name = "ADDRESS", default_value = crate::config::ADMIN_LISTEN)]
    admin_listen: String,
    /// Where to find admin.token, which an address off loopback needs
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// Print the server's JSON instead of tables
    #[arg(long)]
    json: bool,
}

pub fn print(flags: &Flags) -> Result<()> {
    let status = fetch(flags)?;
    let text = if flags.json { serde_json::to_string_pretty(&status)? + "\n" } else { tables(&status) };
    table::print(&text)
}

fn fetch(flags: &Flags) -> Result<Status> {
    let address = flags.admin_listen.trim_start_matches("http://").trim_end_matches('/');
    let request = ureq::get(format!("http://{address}/admin/status"));
    let mut request = request.config().proxy(None).timeout_global(Some(Duration::from_secs(10))).build();
    if let Some(state_dir) = &flags.state_dir {
        let token = standfast_models::read_text(&state_dir.join("admin.token"))?;
        request = request.header("Authorization", format!("Bearer {}", token.trim()));
    }
    match request.call().and_then(|mut response| response.body_mut().read_json()) {
        Err(ureq::Error::StatusCode(401)) => bail!("{address} wants its admin token; pass the server's --state-dir"),
        outcome => outcome.with_context(|| format!("no standfast admin port answers at {address} (--admin-listen)")),
    }
}

fn tables(status: &Status) -> String {
    let or_dash = |text: &Option<String>| text.clone().unwrap_or("-".into());
    let processes = status.processes.iter().map(|process| {
        [
            process.role.to_string(),
            process.pid.to_string(),
            or_dash(&process.device.map(String::from)),
            or_dash(&process.model),
        ]
    });
    let models = status.models.iter().map(|model| {
        let state = model.error.clone().unwrap_or(if model.ready { "ready" } else { "starting" }.into());
        let [weights, kv] = [model.weight_bytes, model.kv_bytes].map(|bytes| ByteSize(bytes).to_string());
        [model.id.clone(), model.max_model_len.to_string(), weights, kv, model.loads.to_string(), state]
    });
    let mut tables = vec![
        table(["ROLE", "PID", "DEVICE", "MODEL"], processes),
        table(["MODEL", "CONTEXT", "WEIGHTS", "KV MEMORY", "LOADS", "STATE"], models),
    ];
    if let Some(latest) = status.recoveries.rchunks(RECOVERIES_SHOWN).next() {
        let recoveries = latest.iter().map(|recovery| {
            let pause = format!("{:.1} ms", recovery.pause_ms);
            [recovery.role.to_string(), pause, recovery.cause.clone(), or_dash(&recovery.model)]
        });
        tables.push(table(["RECOVERED", "PAUSE", "CAUSE", "MODEL"], recoveries));
    }
    if !status.backoffs.is_empty() {
        let backoffs = status.backoffs.iter().map(|backoff| {
            let (crashes, delay) = (backoff.crashes.to_string(), format!("{} ms", backoff.delay_ms));
            [backoff.role.to_string(), crashes, delay, backoff.cause.clone(), or_dash(&backoff.model)]
        });
        tables.push(table(["BACKING OFF", "CRASHES", "DELAY", "CAUSE", "MODEL"], backoffs));
    }
    let faults = status
        .gpus
        .iter()
        .flat_map(|gpu| gpu.faults.iter().rev().take(RECOVERIES_SHOWN).rev().map(move |fault| (gpu.id, fault)));
    let faults = faults.map(|(gpu, fault)| {
        let culprit = fault.culprit_model.clone().or(fault.culprit_pid.map(|pid| format!("pid {pid}")));
        [gpu.to_string(), or_dash(&culprit), fault.error.clone()]
    });
    if status.gpus.iter().any(|gpu| !gpu.faults.is_empty()) {
        tables.push(table(["FAULT ON", "CULPRIT", "ERROR"], faults));
    }
    tables.join("\n")
}
