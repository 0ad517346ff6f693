//! A server on loopback that answers `standfast bench` as a test tells it to.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use serde_json::{Value, json};

pub struct Mock {
    pub url: String,
    calls: Arc<Mutex<Vec<Call>>>,
}

#[derive(Clone)]
pub struct Call {
    /// Counts the connections from 0.
    pub connection: usize,
    pub path: String,
    pub key: String,
    pub body: Value,
}

pub enum Response {
    Whole(u16, String),
    /// Promises more than this, and hangs up.
    Cut(String),
    /// Promises more than this, and waits for the client to give up.
    Stalled(String),
}

impl Mock {
    /// Lists `model`, and leaves the rest to `answer`.
    pub fn with_model(model: Value, answer: impl Fn(&Call) -> Response + Send + Sync + 'static) -> Self {
        Self::start(move |call| match call.path.as_str() {
            "/v1/models" => Response::Whole(200, json!({"data": [model, {"id": "second"}]}).to_string()),
            _ => answer(call),
        })
    }

    pub fn start(answer: impl Fn(&Call) -> Response + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mock = Self { url: listener.local_addr().unwrap().to_string(), calls: Arc::default() };
        let (calls, answer) = (Arc::clone(&mock.calls), Arc::new(answer));
        thread::spawn(move || {
            for (connection, socket) in listener.incoming().flatten().enumerate() {
                let (calls, answer, mut socket) = (Arc::clone(&calls), Arc::clone(&answer), BufReader::new(socket));
                thread::spawn(move || {
                    while let Some(call) = Call::read(&mut socket, connection) {
                        calls.lock().unwrap().push(call.clone());
                        if !answer(&call).send(socket.get_mut()) {
                            break;
                        }
                    }
                });
            }
        });
        mock
    }

    /// All but the list of models and the probes of the tokenizer.
    pub fn load(&self) -> Vec<Call> {
        self.calls.lock().unwrap().iter().filter(|call| call.is_load()).cloned().collect()
    }
}

impl Call {
    fn read(socket: &mut BufReader<TcpStream>, connection: usize) -> Option<Self> {
        let head: Vec<_> = socket.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
        let header = |start: &str| head.iter().find_map(|line| line.strip_prefix(start));
        let mut body = vec![0; header("content-length: ").map_or(0, |bytes| bytes.parse().unwrap())];
        socket.read_exact(&mut body).ok()?;
        Some(Self {
            connection,
            path: head.first()?.split(' ').nth(1)?.into(),
            key: header("authorization: Bearer ").unwrap_or_default().into(),
            body: serde_json::from_slice(&body).unwrap_or_default(),
        })
    }

    pub fn is_load(&self) -> bool {
        self.tokens() > 1
    }

    pub fn tokens(&self) -> usize {
        self.body["max_tokens"].as_u64().unwrap_or(0) as usize
    }

    pub fn words(&self) -> Vec<&str> {
        self.body["prompt"].as_str().or(self.body["messages"][0]["content"].as_str()).unwrap().split(' ').collect()
    }

    /// What a sound server sends, whose tokens are words and whose template takes 10.
    pub fn answer(&self) -> Response {
        let usage = json!({"prompt_tokens": self.words().len() + 10, "completion_tokens": self.tokens()});
        let end = event(json!({"choices": [{"finish_reason": "length"}], "usage": usage}));
        Response::Whole(200, piece().repeat(self.tokens()) + &end + "data: [DONE]\n\n")
    }
}

impl Response {
    /// Whether the connection stays open.
    fn send(&self, socket: &mut TcpStream) -> bool {
        let (status, body, promised_bytes) = match self {
            Self::Whole(status, body) => (*status, body, body.len()),
            Self::Cut(body) | Self::Stalled(body) => (200, body, body.len() + 1),
        };
        let text = format!("HTTP/1.1 {status} Mock\r\nContent-Length: {promised_bytes}\r\n\r\n{body}");
        socket.write_all(text.as_bytes()).is_ok() && !matches!(self, Self::Cut(_))
    }
}

pub fn event(data: Value) -> String {
    format!("data: {data}\n\n")
}

pub fn piece() -> String {
    event(json!({"choices": [{"delta": {"content": "a"}, "finish_reason": null}]}))
}
