//! A tenant's request that has passed authentication and the limits on connections, and whose body is unread.

use std::sync::Arc;

use hyper::body::Body;

use super::body::{self, RequestBody};
use super::content_encoding::ContentEncoding;
use super::{ApiState, Exchange};
use crate::counter::CounterGuard;
use crate::error::ApiError;
use crate::tenants::{Caller, Credentials, TenantResources};
use crate::transport::Request;

/// What a body of unknown length counts for, until it is read.
const CHUNKED_BODY_BYTES: u64 = 1 << 20;

pub struct Call {
    pub state: Arc<ApiState>,
    pub caller: Caller,
    pub credentials: Credentials,
    pub resources: Arc<TenantResources>,
    pub exchange: Exchange,
    pub request: Request,
    /// The head and the start of the body count against the tenant until this is dropped.
    pub arriving: CounterGuard,
}

/// A call whose body has been read.
pub struct Post {
    pub state: Arc<ApiState>,
    /// It has been authenticated again, since a body can take minutes to arrive.
    pub caller: Caller,
    pub resources: Arc<TenantResources>,
    pub exchange: Exchange,
    pub body: RequestBody,
    pub arriving: CounterGuard,
}

impl Call {
    pub fn new(
        state: &Arc<ApiState>,
        caller: Caller,
        credentials: Credentials,
        request: Request,
    ) -> Result<Self, ApiError> {
        let (exchange, resources) = (Exchange::of(&request), state.tenants.resources.of(&caller.tenant.name));
        resources.check_connections(state.connections.spare_public())?;
        resources.check_unsent()?;
        let body_bytes = expected_bytes(state, &request).min(body::UNCOUNTED_BYTES);
        let arriving = resources.hold_arriving(exchange.head_bytes() + body_bytes)?;
        exchange.set_tenant(&resources.connections, &resources.unsent_bytes);
        Ok(Self { state: Arc::clone(state), caller, credentials, resources, exchange, request, arriving })
    }

    /// The id in a path such as `/v1/responses/ID/cancel`.
    pub fn id(&self) -> &str {
        self.request.uri().path().split('/').nth(3).unwrap_or_default()
    }

    pub fn query(&self, name: &str) -> Option<String> {
        let mut pairs = form_urlencoded::parse(self.request.uri().query()?.as_bytes());
        pairs.find(|(key, _)| key == name).map(|(_, value)| value.into_owned())
    }

    pub fn expected_bytes(&self) -> usize {
        expected_bytes(&self.state, &self.request)
    }

    pub async fn read_body(self) -> Result<Post, ApiError> {
        let Self { state, caller, credentials, resources, exchange, request, arriving } = self;
        let (tenant, pacer, limits) = (&caller.tenant.name, Some(&resources.pacer), state.control.limits());
        let (encoding, size_max) = (ContentEncoding::of(request.headers())?, state.bodies.size_max);
        let sent = state.bodies.read(request.into_body(), &exchange, tenant, pacer, limits).await?;
        let body = match encoding {
            None => sent,
            Some(encoding) => {
                let decode = move || {
                    let content = encoding.decode(&sent.bytes, size_max);
                    // It counts against the tenant until here.
                    drop(sent);
                    content
                };
                state
                    .bodies
                    .hold(state.tenants.blocking_pool.run(&resources, exchange.task(), decode).await?, tenant)?
            }
        };
        let caller = state.tenants.auth.authenticate(credentials)?;
        Ok(Post { state, caller, resources, exchange, body, arriving })
    }
}

fn expected_bytes(state: &ApiState, request: &Request) -> usize {
    request.body().size_hint().upper().unwrap_or(CHUNKED_BODY_BYTES).min(state.control.limits().max_body_size.0)
        as usize
}
