use std::io::{BufRead, BufReader, Lines};

use anyhow::{Result, bail};
use serde_json::Value;
use ureq::http::{HeaderMap, Request, Response};
use ureq::{Agent, Body, BodyReader};

use crate::PATIENCE;

/// A client of any OpenAI-compatible server.
#[derive(Clone)]
pub struct Client {
    pub url: String,
    pub key: String,
    agent: Agent,
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub text: String,
    /// `null` if the text is not JSON.
    pub json: Value,
}

/// The data of each server-sent event. Dropping it hangs up.
pub struct Events(Lines<BufReader<BodyReader<'static>>>);

impl Client {
    pub fn new(url: &str) -> Self {
        let config = Agent::config_builder().http_status_as_error(false).proxy(None).timeout_global(Some(PATIENCE));
        // A connection for each request, so that none is found closed by a fault that came between two of them.
        let agent = config.max_idle_connections(0).build().into();
        Self { url: url.trim_end_matches('/').trim_end_matches("/v1").into(), key: "none".into(), agent }
    }

    pub fn with_key(&self, key: &str) -> Self {
        Self { key: key.into(), ..self.clone() }
    }

    pub fn get(&self, path: &str) -> Result<Reply> {
        let request = self.agent.get(format!("{}{path}", self.url));
        Reply::read(request.header("Authorization", format!("Bearer {}", self.key)).call()?)
    }

    pub fn post(&self, path: &str, body: &Value) -> Result<Reply> {
        self.post_bytes(path, body.to_string().as_bytes())
    }

    pub fn post_bytes(&self, path: &str, body: &[u8]) -> Result<Reply> {
        Reply::read(self.send("POST", path, body)?)
    }

    pub fn call(&self, method: &str, path: &str, body: &str) -> Result<Reply> {
        Reply::read(self.send(method, path, body.as_bytes())?)
    }

    /// Sends `body` with `stream` set, asking for the usage too.
    pub fn stream(&self, path: &str, body: &Value) -> Result<Events> {
        let mut body = body.clone();
        body["stream"] = true.into();
        body["stream_options"]["include_usage"] = true.into();
        let response = self.send("POST", path, body.to_string().as_bytes())?;
        if response.status() != 200 {
            bail!("the stream was refused: {:?}", Reply::read(response)?);
        }
        Ok(Events(BufReader::new(response.into_body().into_reader()).lines()))
    }

    fn send(&self, method: &str, path: &str, body: &[u8]) -> Result<Response<Body>> {
        let request = Request::builder().method(method).uri(format!("{}{path}", self.url));
        let request = request.header("Content-Type", "application/json");
        Ok(self.agent.run(request.header("Authorization", format!("Bearer {}", self.key)).body(body)?)?)
    }
}

impl Reply {
    fn read(response: Response<Body>) -> Result<Self> {
        let (head, body) = response.into_parts();
        let text = std::io::read_to_string(body.into_reader())?;
        let json = serde_json::from_str(&text).unwrap_or_default();
        Ok(Self { status: head.status.as_u16(), headers: head.headers, text, json })
    }
}

impl Iterator for Events {
    type Item = Result<String>;

    fn next(&mut self) -> Option<Result<String>> {
        self.0.find_map(|line| match line {
            Ok(line) => line.strip_prefix("data: ").map(|data| Ok(data.into())),
            Err(error) => Some(Err(error.into())),
        })
    }
}
