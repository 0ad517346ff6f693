//! How commands reach a server's admin port, or its store while it is not running.

use std::fs::{self, DirBuilder};
use std::net::{IpAddr, TcpStream};
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use reqwest::blocking::Client;
use reqwest::{Method, StatusCode, Url};
use serde_json::{Map, Value, json};
use standfast_control::Requester;
use standfast_keeper::{ADMIN_URL_FILE, TOKEN_FILE};
use standfast_store::{Call, Caller, DATABASE_FILE, Error, Store};

use super::table;
use crate::config::ADMIN_LISTEN;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const READ_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub struct Admin {
    /// The server's admin address [default: the one in its state directory, or 127.0.0.1:8001]
    #[arg(long, value_name = "ADDRESS", global = true)]
    admin_listen: Option<String>,
    /// The server's state directory, if it has chosen one; STANDFAST_ADMIN_TOKEN does instead on another machine
    #[arg(long, value_name = "DIR", global = true)]
    state_dir: Option<PathBuf>,
    /// Print JSON instead of tables
    #[arg(long, global = true)]
    pub json: bool,
}

impl Admin {
    pub fn request(&self, method: Method, path: &str, body: Map<String, Value>) -> Result<Value> {
        let url = self.url()?;
        // A certificate names the machine as others know it, and nobody is in between here.
        let is_local = matches!(url.host_str(), Some("127.0.0.1" | "[::1]"));
        let client = Client::builder().no_proxy().connect_timeout(CONNECT_TIMEOUT);
        let client = client.danger_accept_invalid_certs(is_local || url.scheme() == "http");
        // A change may have to download a model.
        let client = client.timeout((method == Method::GET).then_some(READ_TIMEOUT)).build()?;
        let mut request = client.request(method, url.join(path)?);
        if let Ok(token) = self.token() {
            request = request.bearer_auth(token);
        }
        let request = if body.is_empty() { request } else { request.body(Value::Object(body).to_string()) };
        let hint = if url.scheme() == "https" { "; if it has no TLS, put http:// before the address" } else { "" };
        let absent = || format!("no standfast admin port answers at {} (--admin-listen){hint}", url.authority());
        let response =
            request.send().map_err(|error| anyhow!(error).root_cause().to_string()).map_err(anyhow::Error::msg);
        let response = response.with_context(absent)?;
        let (status, answer): (_, Value) = (response.status(), serde_json::from_reader(response).with_context(absent)?);
        ensure!(
            status != StatusCode::UNAUTHORIZED,
            "{} wants its admin token; pass the server's --state-dir",
            url.authority()
        );
        match answer["error"]["message"].as_str() {
            _ if status.is_success() => Ok(answer),
            Some(message) if answer["error"]["code"] != "unknown_url" => bail!(table::printable(message)),
            _ => bail!(absent()),
        }
    }

    /// A first tenant is needed before a server can listen off loopback, and a bill after it has stopped.
    pub fn call(&self, call: Call) -> Result<Value> {
        let (folder, (method, path, body)) = (self.state_dir()?, route(call.clone()));
        if standfast_keeper::is_in_use(&folder) || self.is_elsewhere()? {
            return self.request(method, &path, body);
        }
        if matches!(call, Call::PutTenant(..)) {
            DirBuilder::new()
                .recursive(true)
                .mode(0o700)
                .create(&folder)
                .with_context(|| folder.display().to_string())?;
            Store::prepare(&folder).with_context(|| folder.display().to_string())?;
        }
        let requester = Requester { actor: "command line".into(), call: format!("command-{:x}", fastrand::u128(..)) };
        let mut store = self.store()?;
        if call.needs_shared_store() && store.is_member()? {
            ensure!(
                method == Method::GET,
                "{} has joined a shared store; change that through a running server",
                folder.display()
            );
            eprintln!("No server is running, so this is only its own part of the shared store's usage.");
        }
        let answer = store.answer(call, &Caller { requester: &requester, configured: &[] });
        let answer = answer.map_err(|error| match error {
            Error::Missing(_) => anyhow!("{error}; those of a configuration file are known only while the server runs"),
            _ => error.into(),
        })?;
        if method != Method::GET {
            eprintln!("No server is running, so this is for the next one in {}.", folder.display());
        }
        Ok(answer)
    }

    pub fn store(&self) -> Result<Store> {
        let folder = self.state_dir()?;
        ensure!(
            !self.is_elsewhere()?,
            "this reads the store itself; run it on the server's machine, with its --state-dir"
        );
        ensure!(
            folder.join(DATABASE_FILE).exists(),
            "no server has used the state directory {} (--state-dir)",
            folder.display()
        );
        Store::prepare(&folder).with_context(|| format!("cannot use {}", folder.join(DATABASE_FILE).display()))
    }

    /// The answer as JSON, or else as `text`.
    pub fn print(&self, answer: &Value, text: impl FnOnce() -> String) -> Result<()> {
        table::print(&if self.json { serde_json::to_string_pretty(answer)? + "\n" } else { text() })
    }

    pub fn url(&self) -> Result<Url> {
        let announced = fs::read_to_string(self.state_dir()?.join(ADMIN_URL_FILE)).ok().filter(|url| !url.is_empty());
        let announced = announced.and_then(|url| parse_address(&url).ok());
        let Some(chosen) = &self.admin_listen else { return announced.map_or_else(|| parse_address(ADMIN_LISTEN), Ok) };
        // The server knows whether it has TLS.
        let chosen = parse_address(chosen)?;
        Ok(announced.filter(|announced| announced.authority() == chosen.authority()).unwrap_or(chosen))
    }

    pub fn token(&self) -> Result<String> {
        let stored = || standfast_models::read_text(&self.state_dir()?.join(TOKEN_FILE));
        Ok(std::env::var("STANDFAST_ADMIN_TOKEN").or_else(|_| stored())?.trim().into())
    }

    /// Whether the server is on another machine, or has chosen another state directory than the default.
    fn is_elsewhere(&self) -> Result<bool> {
        if self.state_dir.is_some() || standfast_keeper::is_in_use(&self.state_dir()?) {
            return Ok(false);
        }
        let url = parse_address(self.admin_listen.as_deref().unwrap_or(ADMIN_LISTEN))?;
        let addresses =
            url.socket_addrs(|| None).with_context(|| format!("cannot find {} (--admin-listen)", url.authority()))?;
        Ok(addresses.iter().any(|address| !address.ip().is_loopback() || TcpStream::connect(address).is_ok()))
    }

    pub fn state_dir(&self) -> Result<PathBuf> {
        let url = parse_address(self.admin_listen.as_deref().unwrap_or(ADMIN_LISTEN))?;
        standfast_keeper::locate(self.state_dir.as_deref(), url.port_or_known_default().unwrap_or_default())
    }
}

/// The token goes to another machine over TLS, unless the address says `http://`.
fn parse_address(address: &str) -> Result<Url> {
    let host = address.rsplit_once(':').map_or(address, |(host, _)| host).trim_matches(['[', ']']);
    let is_local = |ip: IpAddr| ip.to_canonical().is_loopback() || ip.is_unspecified();
    let scheme =
        if host.eq_ignore_ascii_case("localhost") || host.parse().is_ok_and(is_local) { "http" } else { "https" };
    let url = if address.contains("://") { address.into() } else { format!("{scheme}://{address}") };
    let url = url.replace("//0.0.0.0:", "//127.0.0.1:").replace("//[::]:", "//[::1]:");
    url.parse().with_context(|| format!("{address} is no address (--admin-listen)"))
}

pub fn segment(name: &str) -> String {
    utf8_percent_encode(name, NON_ALPHANUMERIC).to_string()
}

fn route(call: Call) -> (Method, String, Map<String, Value>) {
    let (tenant, none) = (|name: &str| format!("/admin/tenants/{}", segment(name)), Map::new());
    match call {
        Call::Tenants => (Method::GET, "/admin/tenants".into(), none),
        Call::Tenant(name) => (Method::GET, tenant(&name), none),
        Call::PutTenant(name, fields) => (Method::PUT, tenant(&name), fields),
        Call::PatchTenant(name, fields) => (Method::PATCH, tenant(&name), fields),
        Call::DeleteTenant(name) => (Method::DELETE, tenant(&name), none),
        Call::Keys(None) => (Method::GET, "/admin/keys".into(), none),
        Call::Keys(Some(name)) => (Method::GET, tenant(&name) + "/keys", none),
        Call::IssueKey(name, fields) => (Method::POST, tenant(&name) + "/keys", fields),
        Call::RevokeKey(owner, id) => (
            Method::DELETE,
            format!("{}/keys/{}", owner.map_or("/admin".into(), |name| tenant(&name)), segment(&id)),
            none,
        ),
        Call::Audit { after } => (Method::GET, format!("/admin/audit?after={after}"), none),
        Call::Usage(query) => {
            let given = fields(&query).into_iter().filter(|(_, value)| !value.is_null());
            let pairs = given.map(|(name, value)| (name, table::cell(&value)));
            let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(pairs).finish();
            (Method::GET, format!("/admin/usage?{query}"), none)
        }
    }
}

/// Of a struct.
pub fn fields(value: &impl serde::Serialize) -> Map<String, Value> {
    serde_json::from_value(json!(value)).expect("a struct is an object")
}
