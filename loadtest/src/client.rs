use std::io::{BufRead, BufReader, Lines};

use anyhow::{Result, bail};
use reqwest::blocking::{self, RequestBuilder, Response};
use reqwest::header::HeaderMap;
use serde_json::Value;

use crate::TIMEOUT;

/// A client of any OpenAI-compatible server.
#[derive(Clone)]
pub struct Client {
    pub url: String,
    pub key: String,
    http: blocking::Client,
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
pub struct Events(Lines<BufReader<Response>>);

impl Client {
    pub fn new(url: &str) -> Self {
        // A retry would hide a failure. Loading the system's roots fails where there are none.
        let http = blocking::Client::builder().retry(reqwest::retry::never()).no_proxy().tls_certs_only([]);
        // A connection for each request, so that none is found closed by a fault that came between two of them.
        let http = http.pool_max_idle_per_host(0).timeout(TIMEOUT).build().expect("the client's thread starts");
        Self { url: url.trim_end_matches('/').trim_end_matches("/v1").into(), key: "none".into(), http }
    }

    pub fn with_key(&self, key: &str) -> Self {
        Self { key: key.into(), ..self.clone() }
    }

    pub fn get(&self, path: &str) -> Result<Reply> {
        Reply::read(self.request("GET", path)?.send()?)
    }

    pub fn post(&self, path: &str, body: &Value) -> Result<Reply> {
        self.post_bytes(path, body.to_string().as_bytes())
    }

    pub fn post_bytes(&self, path: &str, body: &[u8]) -> Result<Reply> {
        Reply::read(self.send("POST", path, body)?)
    }

    pub fn post_with(&self, path: &str, (header, value): (&str, &str), body: &[u8]) -> Result<Reply> {
        Reply::read(self.request("POST", path)?.header(header, value).body(body.to_vec()).send()?)
    }

    /// Uploads a file for a batch.
    pub fn upload(&self, content: &[u8]) -> Result<Reply> {
        let boundary = format!("{:x}", fastrand::u128(..));
        let part = |name: &str| format!("--{boundary}\r\nContent-Disposition: form-data; name=\"{name}\"");
        let start = format!("{}\r\n\r\nbatch\r\n{}; filename=\"a.jsonl\"\r\n\r\n", part("purpose"), part("file"));
        let form = [start.as_bytes(), content, format!("\r\n--{boundary}--\r\n").as_bytes()].concat();
        self.post_with("/v1/files", ("content-type", &format!("multipart/form-data; boundary={boundary}")), &form)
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
        Ok(Events(BufReader::new(response).lines()))
    }

    fn send(&self, method: &str, path: &str, body: &[u8]) -> Result<Response> {
        Ok(self.request(method, path)?.header("Content-Type", "application/json").body(body.to_vec()).send()?)
    }

    fn request(&self, method: &str, path: &str) -> Result<RequestBuilder> {
        let request = self.http.request(method.parse()?, format!("{}{path}", self.url));
        Ok(request.bearer_auth(&self.key).timeout(TIMEOUT))
    }
}

impl Reply {
    fn read(response: Response) -> Result<Self> {
        let (status, headers) = (response.status().as_u16(), response.headers().clone());
        let text = std::io::read_to_string(response)?;
        let json = serde_json::from_str(&text).unwrap_or_default();
        Ok(Self { status, headers, text, json })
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
