//! Reads request bodies within limits of size, memory and time, and builds responses.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use bytesize::ByteSize;
use futures_util::{Stream, StreamExt};

use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::{Body, Frame, Incoming};
use hyper::header::{CACHE_CONTROL, CONTENT_TYPE, HeaderName, HeaderValue};
use serde::Serialize;
use standfast_control::Limits;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::Exchange;
use crate::error::ApiError;
use crate::tenants::{Pacer, TenantSemaphore};
use crate::transport::{Response, ResponseBody};

pub const REQUEST_ID: &str = "x-request-id";
/// One tenant's request bodies may take the memory of this many of the largest size, and at least the floor.
const LARGEST_BODIES_AT_ONCE: u64 = 8;
const BODY_MEMORY_FLOOR: ByteSize = ByteSize::mib(64);
/// All tenants together may take this many times one tenant's share.
const TENANTS_AT_ONCE: usize = 4;
/// The start of a body is not counted here, so that large uploads cannot shut out ordinary requests. It counts among
/// the tenant's arriving bytes instead.
pub const UNCOUNTED_BYTES: usize = 32 << 10;

pub struct BodyReader {
    pub size_max: ByteSize,
    /// One permit for each byte.
    memory: Arc<Semaphore>,
    tenants: TenantSemaphore,
}

pub struct RequestBody {
    pub bytes: Vec<u8>,
    memory: Vec<OwnedSemaphorePermit>,
}

impl RequestBody {
    /// For a body that has not come from a connection.
    pub fn of(bytes: Vec<u8>) -> Self {
        Self { bytes, memory: Vec::new() }
    }
}

impl BodyReader {
    pub fn new(size_max: ByteSize) -> Self {
        let memory = BODY_MEMORY_FLOOR.max(size_max * LARGEST_BODIES_AT_ONCE);
        let (memory, tenants) =
            (Semaphore::new(TENANTS_AT_ONCE * memory.0 as usize), TenantSemaphore::new(memory.0 as usize));
        Self { size_max, memory: Arc::new(memory), tenants }
    }

    /// With a `pacer`, a long upload takes turns with its tenant's other work.
    pub async fn read(
        &self,
        body: Incoming,
        exchange: &Exchange,
        tenant: &str,
        pacer: Option<&Arc<Pacer>>,
        limits: Limits,
    ) -> Result<RequestBody, ApiError> {
        let collected = tokio::time::timeout(limits.client_timeout, self.collect(body, exchange, tenant, pacer)).await;
        collected.unwrap_or(Err(ApiError::BodyTimeout(limits.client_timeout)))
    }

    /// Counts a body that has been decompressed.
    pub fn hold(&self, bytes: Vec<u8>, tenant: &str) -> Result<RequestBody, ApiError> {
        Ok(RequestBody { memory: self.reserve(tenant, bytes.len())?.into(), bytes })
    }

    fn reserve(&self, tenant: &str, bytes: usize) -> Result<[OwnedSemaphorePermit; 2], ApiError> {
        let reserve = |pool: Arc<Semaphore>| {
            let permit = pool.try_acquire_many_owned(bytes as u32);
            permit.map_err(|_| ApiError::Overloaded("too many large requests are arriving"))
        };
        Ok([reserve(self.tenants.of(tenant))?, reserve(Arc::clone(&self.memory))?])
    }

    async fn collect(
        &self,
        mut body: Incoming,
        exchange: &Exchange,
        tenant: &str,
        pacer: Option<&Arc<Pacer>>,
    ) -> Result<RequestBody, ApiError> {
        let check =
            |size: u64| if size <= self.size_max.0 { Ok(()) } else { Err(ApiError::BodyTooLarge(self.size_max)) };
        check(body.size_hint().lower())?;
        let (mut collected, mut reserved) = (RequestBody { bytes: Vec::new(), memory: Vec::new() }, 0);
        while let Some(frame) = body.frame().await {
            let frame = frame.map_err(|error| ApiError::Malformed(format!("cannot read the request body: {error}")))?;
            let data = frame.into_data().unwrap_or_default();
            check((collected.bytes.len() + data.len()) as u64)?;
            collected.bytes.extend_from_slice(&data);
            exchange.note_body(collected.bytes.len());
            let more =
                collected.bytes.len().saturating_sub(UNCOUNTED_BYTES + reserved).next_multiple_of(UNCOUNTED_BYTES);
            if more > 0 {
                collected.memory.extend(self.reserve(tenant, more)?);
                reserved += more;
                if let Some(pacer) = pacer {
                    pacer.end_slice(Duration::ZERO, more).await;
                }
            }
        }
        exchange.note_body_end();
        Ok(collected)
    }
}

pub fn json(value: &impl Serialize) -> Response {
    text("application/json", serde_json::to_string(value).expect("replies are plain data"))
}

pub fn json_bytes(json: Bytes) -> Response {
    typed("application/json", Full::new(json).boxed_unsync())
}

pub fn json_parts(parts: impl Stream<Item = Bytes> + Send + 'static) -> Response {
    typed("application/json", StreamBody::new(parts.map(|part| Ok(Frame::data(part)))).boxed_unsync())
}

pub fn text(content_type: &'static str, text: String) -> Response {
    typed(content_type, Full::from(text).boxed_unsync())
}

fn typed(content_type: &'static str, body: ResponseBody) -> Response {
    let mut response = Response::new(body);
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

/// Only for names and values that the server has made. An invalid one is dropped.
pub fn add_headers(response: &mut Response, headers: &[(impl AsRef<str>, impl AsRef<str>)]) {
    for (name, value) in headers {
        let header = HeaderName::try_from(name.as_ref()).ok().zip(HeaderValue::from_str(value.as_ref()).ok());
        response.headers_mut().extend(header);
    }
}

/// Each item is one or more whole server-sent events.
pub fn events(events: impl Stream<Item = String> + Send + 'static) -> Response {
    let mut response = Response::new(StreamBody::new(events.map(|text| Ok(Frame::data(text.into())))).boxed_unsync());
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("text/event-stream"));
    response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-cache"));
    // Otherwise nginx holds the events back until its buffer is full.
    response.headers_mut().insert("x-accel-buffering", HeaderValue::from_static("no"));
    response
}
