//! Connections that outlive the gateway.
//!
//! Every byte is written to the connection's log in shared memory before it is consumed or sent. The next gateway gets
//! the socket and the log from the keeper, and goes on from the last checkpoint.
//!
//! This layer knows nothing of models, tenants or APIs. It calls the layers above through [`Handler`], and stores their
//! [`ResumeState`] without looking into it.

mod connection;
mod duplicates;
mod eviction;
mod exchange;
mod handoff;
mod log;
mod permits;
mod server;
mod socket;
mod spill;
mod tls;

use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::combinators::UnsyncBoxBody;
use hyper::StatusCode;
use hyper::body::Incoming;
use serde::Serialize;
use serde::de::DeserializeOwned;
use standfast_control::Port;
use tower::util::BoxCloneSyncService;

pub use self::duplicates::DuplicateCollector;
pub use self::exchange::Exchange;
pub use self::handoff::NewKeeper;
pub use self::permits::ConnectionPermits;
pub use self::server::Server;
use self::tls::Certificate;

use crate::control::Control;
use crate::counter::SharedCounter;

pub type Request = hyper::Request<Incoming>;
pub type Response = hyper::Response<ResponseBody>;
pub type ResponseBody = UnsyncBoxBody<Bytes, Infallible>;
pub type Service = BoxCloneSyncService<Request, Response, Infallible>;

/// What all connections share.
pub struct Transport {
    control: Arc<Control>,
    pub certificate: Certificate,
    pub permits: Arc<ConnectionPermits>,
    pub new_keeper: NewKeeper,
    /// The admin port then does without TLS.
    admin_is_loopback: bool,
}

/// The application that the transport serves.
pub trait Handler {
    type Reply: ResumeState;

    /// Each request that it gets has an [`Exchange`] among its extensions.
    fn service(&self, port: Port) -> Service;
    /// A service that answers with an error, and closes the connection.
    fn rejection(&self, reason: Rejection) -> Service;
    /// Rebuilds a reply that an earlier gateway has saved, and has sent up to `cursor` if at all.
    fn restore(
        &self,
        saved: <Self::Reply as ResumeState>::Saved,
        cursor: Option<<Self::Reply as ResumeState>::Cursor>,
    ) -> io::Result<Self::Reply>;
    /// For the id that [`Exchange::note_caller`] was given, in this gateway or an earlier one.
    fn tenant_counters(&self, tenant_id: u64) -> TenantCounters;
    /// All connections of the earlier gateway have arrived.
    fn on_takeover_complete(&self);
    /// Called at each heartbeat.
    fn on_tick(&self);
}

/// What a connection counts against while it sends a tenant's reply.
pub struct TenantCounters {
    pub connections: SharedCounter,
    pub unsent_bytes: SharedCounter,
}

/// What the application needs to answer a request that it has admitted, without reading the request again.
///
/// The transport keeps a clone until the whole reply is recorded.
pub trait ResumeState: Clone + Send + Sync + 'static {
    /// What [`Self::save`] is read back as.
    type Saved: DeserializeOwned;
    type Cursor: ResumeCursor;

    /// It is written to the log once, when the request is admitted.
    fn save(&self) -> impl Serialize;
    /// On the monotonic clock.
    fn admitted_at(&self) -> Duration;
    /// The request keeps crashing gateways, so its reply must be an error.
    fn fail(&mut self);
    /// The response's head is ready.
    fn on_status(&self, status: StatusCode);
    /// The reply's end is recorded and sent only after this.
    fn before_end(&self) -> impl Future<Output = ()> + Send;
}

/// How far a reply has come. It is written with each checkpoint, so it should be small.
pub trait ResumeCursor: Copy + Default + PartialEq + Serialize + DeserializeOwned + Send + Sync + 'static {}

impl<C: Copy + Default + PartialEq + Serialize + DeserializeOwned + Send + Sync + 'static> ResumeCursor for C {}

#[derive(Clone, Copy)]
pub enum Rejection {
    TooManyConnections,
    CrashesGateways,
}

impl Transport {
    pub fn new(control: Arc<Control>, new_keeper: NewKeeper, admin_is_loopback: bool) -> anyhow::Result<Self> {
        let settings = control.settings.load_full();
        let certificate = Certificate::new(settings.tls.as_ref(), settings.node_token.as_ref())?;
        let permits = Arc::new(ConnectionPermits::new(settings.connections));
        Ok(Self { control, certificate, permits, new_keeper, admin_is_loopback })
    }
}
