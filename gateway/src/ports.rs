//! The stack of services on each port, and the limits on connections.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use hyper::Method;
use hyper::header::{CONNECTION, HeaderValue, ORIGIN};
use standfast_control::Port;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tower::util::BoxCloneSyncService;
use tower::{ServiceBuilder, service_fn};
use tower_http::cors::{AllowHeaders, AllowOrigin, Any, CorsLayer};

use crate::body::{Request, Response};
use crate::conversation::LINGER;
use crate::error::ApiError;
use crate::state::Gateway;
use crate::{admin, observe, origin, public};

pub type Service = BoxCloneSyncService<Request, Response, Infallible>;

/// How long a browser may rely on the answer to its preflight request.
const PREFLIGHT_LIFE: Duration = Duration::from_mins(10);

pub struct Ports {
    pub gateway: Arc<Gateway>,
    pub admin_is_loopback: bool,
    /// Each port's service, and its places.
    ports: [(Service, Arc<Semaphore>); 2],
    /// Some of the admin port's places, which only this machine can take, so that commands and probes get through.
    local_admin: Arc<Semaphore>,
    refusals: Arc<Semaphore>,
}

/// What one connection gets.
pub struct Seat {
    pub service: Service,
    pub patience: Duration,
    pub is_refusal: bool,
    _place: Option<OwnedSemaphorePermit>,
}

impl Ports {
    pub fn new(gateway: Arc<Gateway>, [public_address, admin_address]: [SocketAddr; 2]) -> Self {
        let admin_is_loopback = admin_address.ip().to_canonical().is_loopback();
        let shared = Arc::clone(&gateway);
        let routes = move |request| guard_public(Arc::clone(&shared), public_address, request);
        // Outside the conversion of errors, so that refusals are counted too.
        let public = ServiceBuilder::new().map_response(observe::note_response).layer(cors(&gateway));
        let public = public.service(answer_errors(routes));
        let shared = Arc::clone(&gateway);
        let admin = answer_errors(move |request| admin::route(Arc::clone(&shared), admin_is_loopback, request));
        let limits = gateway.connection_limits;
        let places = |count| Arc::new(Semaphore::new(count));
        let public = (Service::new(public), places(limits.public));
        let local_admin = limits.admin / 4;
        Self {
            gateway,
            admin_is_loopback,
            ports: [public, (admin, places(limits.admin - local_admin))],
            local_admin: places(local_admin),
            refusals: places(limits.refused),
        }
    }

    /// A conversation that an earlier gateway has begun is never turned away.
    pub fn seat(&self, port: Port, is_local: bool, has_begun: bool) -> Option<Seat> {
        let (service, places) = &self.ports[port as usize];
        let reserved = (is_local && port == Port::Admin).then_some(&self.local_admin);
        let place = reserved.into_iter().chain([places]).find_map(|pool| Arc::clone(pool).try_acquire_owned().ok());
        if place.is_some() || has_begun {
            return Some(Seat {
                service: service.clone(),
                patience: self.gateway.limits().client_timeout,
                is_refusal: false,
                _place: place,
            });
        }
        let service = refuse(|| ApiError::Overloaded("there are too many connections"));
        let place = Arc::clone(&self.refusals).try_acquire_owned().ok()?;
        Some(Seat { service, patience: LINGER, is_refusal: true, _place: Some(place) })
    }
}

impl Seat {
    /// Its request fails unread.
    pub fn condemn(&mut self) {
        self.service = refuse(|| ApiError::Failed);
    }
}

pub fn require_method(request: &Request, method: &'static str) -> Result<(), ApiError> {
    let asked = if request.method() == Method::HEAD { &Method::GET } else { request.method() };
    if asked == method { Ok(()) } else { Err(ApiError::WrongMethod(method)) }
}

/// A page that has a key is no stranger, and a request that an earlier gateway has admitted has been checked.
async fn guard_public(gateway: Arc<Gateway>, address: SocketAddr, request: Request) -> Result<Response, ApiError> {
    if let Err(refusal) = origin::check(request.headers(), address, &gateway.settings.load().cors_origins)
        && gateway.directory.is_anonymous(request.headers())
        && !public::exchange_of(&request).is_with_front()
        && public::exchange_of(&request).admitted().is_none()
    {
        return Err(refusal);
    }
    public::route(gateway, request).await
}

/// Errors pass through it too, so that a page can read them. The origins are looked up afresh, for reloads.
fn cors(gateway: &Arc<Gateway>) -> CorsLayer {
    let gateway = Arc::clone(gateway);
    let origins = AllowOrigin::predicate(move |origin, _| {
        gateway.settings.load().cors_origins.iter().any(|allowed| allowed == "*" || allowed == origin)
    });
    let layer = CorsLayer::new().allow_origin(origins).allow_methods([Method::GET, Method::POST]);
    layer.allow_headers(AllowHeaders::mirror_request()).expose_headers(Any).max_age(PREFLIGHT_LIFE).vary([ORIGIN])
}

/// A panic fails its own request, at less cost to the others than a new gateway.
fn answer_errors<F>(route: impl Fn(Request) -> F + Clone + Send + Sync + 'static) -> Service
where
    F: Future<Output = Result<Response, ApiError>> + Send + 'static,
{
    Service::new(service_fn(move |request| {
        let outcome = AssertUnwindSafe(route(request)).catch_unwind();
        outcome.map(|outcome| Ok(outcome.unwrap_or(Err(ApiError::Failed)).unwrap_or_else(ApiError::into_response)))
    }))
}

fn refuse(error: fn() -> ApiError) -> Service {
    Service::new(service_fn(move |_| async move {
        let mut response = error().into_response();
        response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        Ok(observe::note_response(response))
    }))
}
