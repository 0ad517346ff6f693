//! The stack of services on each port, which the transport calls.

mod health;
mod load_metrics;
mod response_log;
mod routes;

use std::io;
use std::net::SocketAddr;
use std::panic::AssertUnwindSafe;
use std::sync::{Arc, Once};
use std::time::Duration;

use futures_util::FutureExt;
use hyper::Method;
use hyper::header::{CONNECTION, HeaderValue, ORIGIN};
use standfast_control::Port;
use tower::{ServiceBuilder, service_fn};
use tower_http::cors::{AllowHeaders, AllowOrigin, Any, CorsLayer};

use crate::admin::{self, Admin};
use crate::api::{self, Cursor, DEFAULT_DIALECT, PendingReply};
use crate::control::Control;
use crate::engine::Engine;
use crate::error::ApiError;
use crate::transport::{Handler, Rejection, Request, Response, ResumeState, Service, TenantCounters};

/// How long a browser may rely on the answer to its preflight request.
const PREFLIGHT_MAX_AGE: Duration = Duration::from_mins(10);

pub struct HttpHandler {
    admin: Arc<Admin>,
    engine: Arc<Engine>,
    /// By port.
    services: [Service; 2],
    detached_work: Once,
}

impl HttpHandler {
    pub fn new(admin: Admin, public_address: SocketAddr) -> Self {
        let (api, engine, admin) = (Arc::clone(&admin.api), Arc::clone(&admin.api.engine), Arc::new(admin));
        // These two lie outside the conversion of errors, so that errors are counted too, and a page can read them.
        let layers = ServiceBuilder::new().map_response(response_log::record).layer(cors(Arc::clone(&api.control)));
        let public =
            layers.service(catch_errors(move |request| routes::route(Arc::clone(&api), public_address, request)));
        let shared = Arc::clone(&admin);
        let admin_service = catch_errors(move |request| admin::route(Arc::clone(&shared), request));
        Self { admin, engine, services: [Service::new(public), admin_service], detached_work: Once::new() }
    }
}

impl Handler for HttpHandler {
    type Reply = PendingReply;

    fn service(&self, port: Port) -> Service {
        self.services[port as usize].clone()
    }

    fn rejection(&self, reason: Rejection) -> Service {
        Service::new(service_fn(move |_| async move {
            let mut response = DEFAULT_DIALECT.error_response(match reason {
                Rejection::TooManyConnections => ApiError::Overloaded("there are too many connections"),
                Rejection::CrashesGateways => ApiError::Failed,
            });
            response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
            Ok(response_log::record(response))
        }))
    }

    fn restore(&self, saved: <PendingReply as ResumeState>::Saved, cursor: Option<Cursor>) -> io::Result<PendingReply> {
        PendingReply::restore(&self.engine, saved, cursor)
    }

    fn tenant_counters(&self, tenant_id: u64) -> TenantCounters {
        let tenant = self.admin.api.tenants.resources.of_id(tenant_id);
        TenantCounters { connections: tenant.connections.clone(), unsent_bytes: tenant.unsent_bytes.clone() }
    }

    fn on_takeover_complete(&self) {
        self.engine.close_orphans();
        self.detached_work.call_once(|| api::start_detached_work(&self.admin.api));
    }

    fn on_tick(&self) {
        self.engine.shut_leaving_instances();
        self.admin.exporter.run_upkeep();
    }
}

/// The origins are looked up for each request, since a reload may change them.
fn cors(control: Arc<Control>) -> CorsLayer {
    let origins = AllowOrigin::predicate(move |origin, _| {
        control.settings.load().cors_origins.iter().any(|allowed| allowed == "*" || allowed == origin)
    });
    let layer = CorsLayer::new().allow_origin(origins).allow_methods([Method::GET, Method::POST, Method::DELETE]);
    layer.allow_headers(AllowHeaders::mirror_request()).expose_headers(Any).max_age(PREFLIGHT_MAX_AGE).vary([ORIGIN])
}

/// Turns errors into responses. A panic fails only its own request, which costs the others less than a new gateway.
fn catch_errors<F>(route: impl Fn(Request) -> F + Clone + Send + Sync + 'static) -> Service
where
    F: Future<Output = Result<Response, ApiError>> + Send + 'static,
{
    Service::new(service_fn(move |request| {
        AssertUnwindSafe(route(request)).catch_unwind().map(|outcome| {
            Ok(outcome.unwrap_or(Err(ApiError::Failed)).unwrap_or_else(|error| DEFAULT_DIALECT.error_response(error)))
        })
    }))
}
