//! One request and its reply, as hyper and the routes see them. It does no I/O.
//!
//! Hyper is never given a byte beyond the request's end. So what is left belongs to the next request, and when hyper
//! asks for that, this reply is complete.

use std::io::{self, IoSlice};
use std::path::PathBuf;
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll};

use bytes::Bytes;
use hyper::body::Body;
use hyper::header::{CONNECTION, ORIGIN};
use hyper::rt::{Read, ReadBufCursor, Write};
use standfast_control::Task;

use super::{Request, ResumeState};
use crate::counter::{CounterGuard, SharedCounter};

pub const HEAD_BYTES_MAX: usize = 64 << 10;
/// A chunked body may take this many times its content's size, which bounds its log.
const FRAMING_FACTOR_MAX: usize = 8;
const FRAMING_ALLOWANCE_BYTES: usize = 4 * HEAD_BYTES_MAX;

#[derive(Clone)]
pub struct Exchange<R: ResumeState>(Arc<Mutex<State<R>>>);

pub(super) struct State<R: ResumeState> {
    /// Recorded, but not given to hyper yet.
    pub input: Bytes,
    pub wants_input: bool,
    /// From hyper, but not recorded yet.
    pub output: Vec<u8>,
    /// A request without a body that gets a reply with the same framing and CORS headers as the real one.
    pub placeholder: String,
    /// The application's resume state, which is kept until the whole reply is recorded.
    pub admitted: Option<R>,
    /// The reply's cursor, if the output ends at a point where the reply can be resumed.
    pub cursor: Option<R::Cursor>,
    /// How far an earlier gateway has recorded the reply to a request that needs no admission.
    pub resumed_at: Option<R::Cursor>,
    pub task: Task,
    pub is_with_front: bool,
    /// Known once the head has come.
    pub head_bytes: Option<usize>,
    /// The id of the tenant whose key it has.
    pub caller: Option<u64>,
    /// Where output that waits for the client is counted, once the request counts against a tenant.
    pub unsent_bytes: Option<SharedCounter>,
    /// What the request counts for until its reply is sent.
    pub held: Vec<CounterGuard>,
    /// The reply has begun, and cannot be finished.
    pub is_aborted: bool,
    /// The file to which a large body may move from the log.
    pub spill_path: Option<PathBuf>,
    /// The connection's id, and the number of requests before this one.
    pub serial: [u64; 2],
    given_bytes: usize,
    /// The request's length. It is known at once for a body with a length, and at its end for a chunked one.
    request_bytes: Option<usize>,
    body_bytes: usize,
    /// Line ends since the last byte of text. `None` before the first.
    line_ends: Option<u8>,
}

impl<R: ResumeState> Exchange<R> {
    pub fn of(request: &Request) -> Self {
        request.extensions().get::<Self>().expect("the connection adds it to each request").clone()
    }

    /// For a request that has no connection.
    pub fn detached() -> Self {
        Self::new(Vec::new(), None)
    }

    pub(super) fn new(input: Vec<u8>, admitted: Option<R>) -> Self {
        Self(Arc::new(Mutex::new(State {
            input: input.into(),
            wants_input: false,
            output: Vec::new(),
            placeholder: String::new(),
            admitted,
            cursor: None,
            resumed_at: None,
            task: Task::default(),
            is_with_front: false,
            head_bytes: None,
            caller: None,
            unsent_bytes: None,
            held: Vec::new(),
            is_aborted: false,
            spill_path: None,
            serial: [0; 2],
            given_bytes: 0,
            request_bytes: None,
            body_bytes: 0,
            line_ends: None,
        })))
    }

    pub(super) fn state(&self) -> MutexGuard<'_, State<R>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn note_head(&self, request: &Request) {
        let mut state = self.state();
        state.head_bytes = Some(state.given_bytes);
        state.request_bytes =
            request.body().size_hint().exact().map(|body| state.given_bytes.saturating_add(body as usize));
        let kept = request.headers().iter().filter(|(name, _)| [CONNECTION, ORIGIN].contains(name));
        let headers: String =
            kept.filter_map(|(name, value)| Some(format!("{name}: {}\r\n", value.to_str().ok()?))).collect();
        state.placeholder = format!("GET / {:?}\r\n{headers}\r\n", request.version());
    }

    /// Whether the client has proved that it holds the node token.
    pub fn is_with_front(&self) -> bool {
        self.state().is_with_front
    }

    /// The body's content has this many bytes so far.
    pub fn note_body(&self, bytes: usize) {
        self.state().body_bytes = bytes;
    }

    /// For a route that does not hold its body in memory: the connection's log then keeps it in this file.
    pub fn spill_body(&self, path: PathBuf) {
        self.state().spill_path = Some(path);
    }

    /// Tells this request from all others since the machine started. The next gateway has the same if it runs it again.
    pub fn serial(&self) -> [u64; 2] {
        self.state().serial
    }

    pub fn note_body_end(&self) {
        let mut state = self.state();
        state.request_bytes = Some(state.given_bytes);
    }

    /// If this is set before [`Self::admit`], an earlier gateway has admitted the request.
    pub fn admitted(&self) -> Option<R> {
        self.state().admitted.clone()
    }

    pub fn admit(&self, admitted: R) {
        self.state().admitted = Some(admitted);
    }

    /// Call it with each part of a stream, and give the cursor after that part, or `None` for the last part.
    pub fn note_streamed(&self, cursor: Option<R::Cursor>) {
        self.state().cursor = cursor;
    }

    /// Where the reply must go on, if an earlier gateway has begun it without [`Self::admit`]. It must be chunked. Its
    /// head is not sent again, and an error closes the connection.
    pub fn resumed_at(&self) -> Option<R::Cursor> {
        self.state().resumed_at
    }

    /// Closes the connection in the middle of the reply.
    pub fn abort(&self) {
        self.state().is_aborted = true;
    }

    /// It registers no waker, so poll it right after the reply.
    pub async fn aborted(&self) {
        std::future::poll_fn(|_| if self.state().is_aborted { Poll::Ready(()) } else { Poll::Pending }).await;
    }

    pub fn head_bytes(&self) -> usize {
        self.state().head_bytes.unwrap_or(0)
    }

    pub fn note_caller(&self, tenant_id: u64) {
        self.state().caller = Some(tenant_id);
    }

    pub fn has_tenant(&self) -> bool {
        self.state().unsent_bytes.is_some()
    }

    /// Counts the connection, and its unsent output, in a tenant's counters until the reply is sent.
    pub fn set_tenant(&self, connections: &SharedCounter, unsent_bytes: &SharedCounter) {
        self.hold_until_sent(connections.hold(1));
        self.state().unsent_bytes = Some(unsent_bytes.clone());
    }

    pub fn hold_until_sent(&self, held: CounterGuard) {
        self.state().held.push(held);
    }

    pub fn task(&self) -> Task {
        self.state().task
    }
}

impl<R: ResumeState> State<R> {
    pub fn has_whole_request(&self) -> bool {
        self.request_bytes == Some(self.given_bytes)
    }

    /// Takes the next input for hyper. A head and a chunked body both end with an empty line, so while the request's
    /// length is unknown, it stops at the next one.
    fn take_chunk(&mut self, room: usize) -> Bytes {
        let offered = &self.input[..self.input.len().min(room)];
        let length = match self.request_bytes {
            Some(request_bytes) => offered.len().min(request_bytes - self.given_bytes),
            None => {
                let ends_an_empty_line = |&byte: &u8| {
                    match byte {
                        b'\r' => {}
                        b'\n' => self.line_ends = self.line_ends.map(|count| count.saturating_add(1)),
                        _ => self.line_ends = Some(0),
                    }
                    byte == b'\n' && self.line_ends == Some(2)
                };
                offered.iter().position(ends_an_empty_line).map_or(offered.len(), |last| last + 1)
            }
        };
        self.given_bytes += length;
        self.input.split_to(length)
    }
}

/// It registers no waker: the connection polls hyper again when it has more input.
impl<R: ResumeState> Read for Exchange<R> {
    fn poll_read(self: Pin<&mut Self>, _: &mut Context<'_>, mut buffer: ReadBufCursor<'_>) -> Poll<io::Result<()>> {
        let mut state = self.state();
        let bytes_max = FRAMING_ALLOWANCE_BYTES + FRAMING_FACTOR_MAX * state.body_bytes;
        if state.request_bytes.is_none() && state.given_bytes > bytes_max {
            return Poll::Ready(Err(io::Error::other("its chunks are nearly all framing")));
        }
        let chunk = state.take_chunk(buffer.remaining());
        state.wants_input = chunk.is_empty();
        buffer.put_slice(&chunk);
        if chunk.is_empty() { Poll::Pending } else { Poll::Ready(Ok(())) }
    }
}

/// It takes everything, so that hyper holds nothing back between polls.
impl<R: ResumeState> Write for Exchange<R> {
    fn poll_write(self: Pin<&mut Self>, _: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.state().output.extend_from_slice(bytes);
        Poll::Ready(Ok(bytes.len()))
    }

    /// Otherwise hyper first copies a large reply into a buffer of its own.
    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        _: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Poll::Ready(io::Write::write_vectored(&mut self.state().output, parts))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
