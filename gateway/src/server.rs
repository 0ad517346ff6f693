//! Sockets and connections, and the stack of services on each port.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;
use std::{io, net};

use futures_util::{FutureExt, TryFutureExt};
use hyper::Method;
use hyper::header::{CONNECTION, HeaderValue};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tower::util::BoxCloneSyncService;
use tower::{ServiceBuilder, service_fn};

use crate::body::{Request, Response};
use crate::error::ApiError;
use crate::state::Gateway;
use crate::{admin, observe, public};

const HEAD_BYTES_MAX: usize = 64 << 10;
const ADMIN_CONNECTIONS_MAX: usize = 256;
/// Connections beyond the limit that are being told so. Further ones are closed unanswered.
const REFUSALS_MAX: usize = 1024;
/// How long a connection that is being refused or closed may still send.
const LINGER: Duration = Duration::from_secs(2);
/// How long replies that are cut off by the end of a drain get to say so.
const FAREWELL: Duration = Duration::from_secs(1);

type Port = BoxCloneSyncService<Request, Response, Infallible>;

pub fn start(gateway: &Arc<Gateway>, [public, admin]: [net::TcpListener; 2]) -> io::Result<()> {
    let shared = Arc::clone(gateway);
    let routes = move |request| public::route(Arc::clone(&shared), request);
    // Outside the conversion of errors, so that refusals are counted too.
    let counted = ServiceBuilder::new().map_response(observe::count_response).service(answer_errors(routes));
    listen(gateway, public, Port::new(counted), gateway.limits.max_connections.get().into())?;

    let (shared, is_loopback) = (Arc::clone(gateway), admin.local_addr()?.ip().to_canonical().is_loopback());
    let routes = move |request| admin::route(Arc::clone(&shared), is_loopback, request);
    listen(gateway, admin, answer_errors(routes), ADMIN_CONNECTIONS_MAX)
}

pub async fn drain(gateway: &Gateway) {
    gateway.draining.cancel();
    gateway.connections.close();
    tokio::select! {
        _ = timeout(gateway.limits.drain_timeout, gateway.connections.wait()) => gateway.aborting.cancel(),
        () = gateway.aborting.cancelled() => {}
    }
    let _ = timeout(FAREWELL, gateway.connections.wait()).await;
}

pub fn require_method(request: &Request, method: &'static str) -> Result<(), ApiError> {
    let asked = if request.method() == Method::HEAD { &Method::GET } else { request.method() };
    if asked == method { Ok(()) } else { Err(ApiError::WrongMethod(method)) }
}

fn answer_errors<F>(route: impl Fn(Request) -> F + Clone + Send + Sync + 'static) -> Port
where
    F: Future<Output = Result<Response, ApiError>> + Send + 'static,
{
    Port::new(service_fn(move |request| route(request).unwrap_or_else(ApiError::into_response).map(Ok)))
}

fn refusal() -> Port {
    Port::new(service_fn(|_| async {
        let mut response = ApiError::Overloaded("there are too many connections").into_response();
        response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
        Ok(observe::count_response(response))
    }))
}

fn listen(gateway: &Arc<Gateway>, listener: net::TcpListener, port: Port, connections_max: usize) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    let (listener, gateway) = (TcpListener::from_std(listener)?, Arc::clone(gateway));
    let [places, refusals] = [connections_max, REFUSALS_MAX].map(|count| Arc::new(Semaphore::new(count)));
    tokio::spawn(async move {
        while let Some(accepted) = gateway.draining.run_until_cancelled(listener.accept()).await {
            let Ok((stream, _)) = accepted.inspect_err(|error| tracing::warn!("cannot accept a connection: {error}"))
            else {
                // Out of descriptors, most likely. Trying again at once would only spin.
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            let (permit, port, patience) = match Arc::clone(&places).try_acquire_owned() {
                Ok(permit) => (permit, port.clone(), gateway.limits.client_timeout),
                Err(_) if let Ok(permit) = Arc::clone(&refusals).try_acquire_owned() => (permit, refusal(), LINGER),
                Err(_) => continue,
            };
            let conversation = converse(Arc::clone(&gateway), stream, port, patience);
            gateway.connections.spawn(async move { (conversation.await, permit).0 });
        }
    });
    Ok(())
}

async fn converse(gateway: Arc<Gateway>, mut stream: TcpStream, port: Port, patience: Duration) -> io::Result<()> {
    stream.set_nodelay(true)?;
    // The kernel drops a client that has accepted no byte for this long while we had some to send.
    rustix::net::sockopt::set_tcp_user_timeout(&stream, patience.as_millis() as u32)?;
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(patience).max_buf_size(HEAD_BYTES_MAX);
    {
        let mut connection = pin!(builder.serve_connection(TokioIo::new(&mut stream), TowerToHyperService::new(port)));
        let outcome = match gateway.draining.run_until_cancelled(connection.as_mut()).await {
            Some(outcome) => outcome,
            None => {
                connection.as_mut().graceful_shutdown();
                connection.await
            }
        };
        outcome.map_err(io::Error::other)?;
    }
    // Closing with unread bytes resets the connection, and a client that is still sending would lose our answer.
    let mut nowhere = tokio::io::sink();
    gateway.draining.run_until_cancelled(timeout(LINGER, tokio::io::copy(&mut stream, &mut nowhere))).await;
    Ok(())
}
