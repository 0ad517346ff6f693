//! The admin port's routes.

use std::sync::Arc;

use crate::body::{self, Request, Response};
use crate::error::ApiError;
use crate::observe;
use crate::ports::require_method;
use crate::state::Gateway;

pub async fn route(gateway: Arc<Gateway>, is_loopback: bool, request: Request) -> Result<Response, ApiError> {
    if !is_loopback && !gateway.keys.is_admin(request.headers()) {
        return Err(ApiError::Unauthorized);
    }
    let response = match request.uri().path() {
        "/admin/status" => body::json(&**gateway.status.load()),
        "/metrics" => body::text("text/plain; version=0.0.4; charset=utf-8", observe::render(&gateway)),
        _ => return Err(ApiError::UnknownRoute),
    };
    require_method(&request, "GET").map(|()| response)
}
