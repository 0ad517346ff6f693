//! One request and its reply, as hyper and the routes see them. It does no I/O.
//!
//! Hyper is never given a byte beyond the request's end. So what is left belongs to the next request, and when hyper
//! asks for that, this reply is complete.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll};

use bytes::Bytes;
use hyper::body::Body;
use hyper::header::{CONNECTION, ORIGIN};
use hyper::rt::{Read, ReadBufCursor, Write};
use standfast_control::Task;

use super::HEAD_BYTES_MAX;
use crate::admission::Admitted;
use crate::body::Request;
use crate::reply::Cursor;
use crate::resources::{Held, TenantResources};

/// A chunked body may take this many times its content's size, which bounds its transcript.
const FRAMING_FACTOR_MAX: usize = 8;
const FRAMING_ALLOWANCE_BYTES: usize = 4 * HEAD_BYTES_MAX;

#[derive(Clone)]
pub struct Exchange(Arc<Mutex<State>>);

#[derive(Default)]
pub(super) struct State {
    /// Recorded, but not given to hyper yet.
    pub input: Bytes,
    pub wants_input: bool,
    /// From hyper, but not recorded yet.
    pub output: Vec<u8>,
    /// A request without a body that gets a reply with the same framing and CORS headers as the real one.
    pub stand_in: String,
    /// It keeps the journal's slot until the whole reply is recorded.
    pub admitted: Option<Admitted>,
    /// If the output ends where a stream can be resumed: that place.
    pub cursor: Option<Cursor>,
    pub task: Task,
    pub is_with_front: bool,
    /// Known once the head has come.
    pub head_bytes: Option<usize>,
    /// The id of the tenant whose key it has.
    pub caller: Option<u64>,
    pub tenant: Option<Arc<TenantResources>>,
    /// What the request counts for until its reply is sent.
    pub held: Vec<Held>,
    /// The reply has begun, and cannot be finished.
    pub is_aborted: bool,
    given_bytes: usize,
    /// Known at once for a body with a length, and at its end for a chunked one.
    request_bytes: Option<usize>,
    body_bytes: usize,
    /// Line ends since the last byte of text. `None` before the first.
    line_ends: Option<u8>,
}

impl Exchange {
    pub(super) fn new(input: Vec<u8>, admitted: Option<Admitted>) -> Self {
        Self(Arc::new(Mutex::new(State { input: input.into(), admitted, ..State::default() })))
    }

    pub(super) fn state(&self) -> MutexGuard<'_, State> {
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
        state.stand_in = format!("GET / {:?}\r\n{headers}\r\n", request.version());
    }

    /// Whether the client has proved that it holds the node token.
    pub fn is_with_front(&self) -> bool {
        self.state().is_with_front
    }

    /// The body's content has this many bytes so far.
    pub fn note_body(&self, bytes: usize) {
        self.state().body_bytes = bytes;
    }

    pub fn note_body_end(&self) {
        let mut state = self.state();
        state.request_bytes = Some(state.given_bytes);
    }

    /// Before [`Self::admit`], it is an admission by an earlier gateway.
    pub fn admitted(&self) -> Option<Admitted> {
        self.state().admitted.clone()
    }

    pub fn admit(&self, admitted: Admitted) {
        self.state().admitted = Some(admitted);
    }

    /// Call it with each part of a stream: where that leaves it, or `None` for the last part.
    pub fn note_streamed(&self, cursor: Option<Cursor>) {
        self.state().cursor = cursor;
    }

    /// Closes the connection in the middle of the reply.
    pub fn abort(&self) {
        self.state().is_aborted = true;
    }

    pub fn head_bytes(&self) -> usize {
        self.state().head_bytes.unwrap_or(0)
    }

    pub fn note_caller(&self, tenant_id: u64) {
        self.state().caller = Some(tenant_id);
    }

    pub fn tenant(&self) -> Option<Arc<TenantResources>> {
        self.state().tenant.clone()
    }

    /// The connection counts against this tenant until the reply is sent.
    pub fn set_tenant(&self, tenant: Arc<TenantResources>) -> Arc<TenantResources> {
        self.hold_until_sent(tenant.connections.hold(1));
        Arc::clone(self.state().tenant.insert(tenant))
    }

    pub fn hold_until_sent(&self, held: Held) {
        self.state().held.push(held);
    }

    pub fn task(&self) -> Task {
        self.state().task
    }
}

impl State {
    pub fn has_whole_request(&self) -> bool {
        self.request_bytes == Some(self.given_bytes)
    }

    /// A head and a chunked body both end with an empty line, so a piece of unknown extent stops at the next one.
    fn take_piece(&mut self, room: usize) -> Bytes {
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

/// It wakes nobody: the conversation polls hyper again when it has brought more.
impl Read for Exchange {
    fn poll_read(self: Pin<&mut Self>, _: &mut Context<'_>, mut buffer: ReadBufCursor<'_>) -> Poll<io::Result<()>> {
        let mut state = self.state();
        let bytes_max = FRAMING_ALLOWANCE_BYTES + FRAMING_FACTOR_MAX * state.body_bytes;
        if state.request_bytes.is_none() && state.given_bytes > bytes_max {
            return Poll::Ready(Err(io::Error::other("its chunks are nearly all framing")));
        }
        let piece = state.take_piece(buffer.remaining());
        state.wants_input = piece.is_empty();
        buffer.put_slice(&piece);
        if piece.is_empty() { Poll::Pending } else { Poll::Ready(Ok(())) }
    }
}

/// It takes everything, so that hyper holds nothing back between polls.
impl Write for Exchange {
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
