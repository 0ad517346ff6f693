//! The API that tenants call.
//!
//! `routes` is the table of paths, and `handler` takes a request from its key to its admission. Each dialect, such as
//! `openai`, has its own parsers, writers, errors and key header. The files beside them are what dialects share.

mod anthropic;
mod batches;
pub mod body;
mod call;
mod chat;
mod chunked_json;
mod content_encoding;
mod dialect;
mod fields;
mod generate;
mod grammar;
mod handler;
mod idempotency;
mod ids;
pub mod node;
mod openai;
pub mod origin;
mod prepare;
mod prompts;
mod reply;
mod routes;
mod sampling;
mod sse;
mod tools;

use std::sync::Arc;

use hyper::Method;

use self::batches::Batches;
use self::body::{BodyReader, RequestBody};
pub use self::handler::{handle, handle_console};
use self::openai::files::Uploads;
use self::openai::responses::Background;
pub use self::reply::{Cursor, PendingReply};
pub use self::routes::{DEFAULT_DIALECT, api_key};
use crate::control::Control;
use crate::engine::Engine;
use crate::error::ApiError;
use crate::files::Files;
use crate::tenants::{TenantResources, Tenants};
use crate::transport::{ConnectionPermits, Request};

/// A larger body takes long enough to tokenize that it would delay the streams on the main thread.
const LARGE_BODY_BYTES: usize = 2 << 10;
/// A larger one leaves tens of megabytes of freed memory behind.
const HUGE_BODY_BYTES: usize = 64 << 10;

pub type Exchange = crate::transport::Exchange<PendingReply>;

/// What the routes work with.
pub struct ApiState {
    pub control: Arc<Control>,
    pub tenants: Arc<Tenants>,
    pub engine: Arc<Engine>,
    pub bodies: BodyReader,
    background: Background,
    /// For the bodies that fronts send, which have a limit of their own.
    assignments: BodyReader,
    connections: Arc<ConnectionPermits>,
    files: Files,
    uploads: Uploads,
    batches: Batches,
}

impl ApiState {
    pub fn new(tenants: Arc<Tenants>, engine: Arc<Engine>, connections: Arc<ConnectionPermits>) -> Self {
        let control = Arc::clone(&engine.control);
        let (bodies, assignments) =
            (BodyReader::new(control.limits().max_body_size), BodyReader::new(node::ASSIGNMENT_SIZE_MAX));
        let (files, uploads, batches) =
            (Files::new(&control.settings.load().state_dir), Uploads::new(), Batches::new());
        Self {
            control,
            tenants,
            engine,
            bodies,
            background: Background::default(),
            assignments,
            connections,
            files,
            uploads,
            batches,
        }
    }

    /// Like [`Self::process_body`], for quick work after which the body is still needed.
    async fn inspect_body<T: Send + 'static>(
        &self,
        tenant: &Arc<TenantResources>,
        exchange: &Exchange,
        body: RequestBody,
        work: impl FnOnce(&[u8]) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<(T, RequestBody), ApiError> {
        let is_small = body.bytes.len() <= HUGE_BODY_BYTES;
        let work = move || work(&body.bytes).map(|outcome| (outcome, body));
        if is_small {
            tenant.pacer.run(work)
        } else {
            self.tenants.blocking_pool.run(tenant, exchange.task(), work).await
        }
    }

    /// Does `work` on a body: on this thread if the body is small, and otherwise in the blocking pool.
    async fn process_body<T: Send + 'static>(
        &self,
        tenant: &Arc<TenantResources>,
        exchange: &Exchange,
        body: RequestBody,
        work: impl FnOnce(&[u8]) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let body_bytes = body.bytes.len();
        if body_bytes <= LARGE_BODY_BYTES {
            tenant.pacer.ready().await;
            return tenant.pacer.run(|| work(&body.bytes));
        }
        let work_and_trim = move || {
            let outcome = work(&body.bytes);
            drop(body);
            if body_bytes > HUGE_BODY_BYTES {
                standfast_ipc::trim_heap();
            }
            outcome
        };
        self.tenants.blocking_pool.run(tenant, exchange.task(), work_and_trim).await
    }
}

/// Goes on with the work that outlives connections. The active gateway calls it once, on its main thread.
pub fn start_detached_work(state: &Arc<ApiState>) {
    tokio::spawn(openai::responses::supervise(Arc::clone(state)));
    tokio::spawn(batches::sweep(Arc::clone(state)));
}

/// `HEAD` counts as `GET`.
pub fn require_method(request: &Request, method: &'static str) -> Result<(), ApiError> {
    let asked = if request.method() == Method::HEAD { &Method::GET } else { request.method() };
    if asked == method { Ok(()) } else { Err(ApiError::WrongMethod(method)) }
}
