//! From a request's body to its admission, with or without a connection.

use std::sync::Arc;

use super::body::RequestBody;
use super::fields::Fields;
use super::{ApiState, Exchange, sampling};
use crate::engine::{
    AdmittedRequest, Engine, Identity, ModelInstance, ParsedRequest, PreparedRequest, require_state_dir,
};
use crate::error::ApiError;
use crate::tenants::{Caller, TenantResources};

const CACHE_SALT_BYTES_MAX: usize = 1024;

pub struct Parser<P> {
    pub parse: P,
    pub is_embedding: bool,
    pub identity: Option<Identity>,
}

pub async fn admit<P, F>(
    state: &ApiState,
    caller: &Caller,
    resources: &Arc<TenantResources>,
    exchange: &Exchange,
    body: RequestBody,
    parser: Parser<P>,
) -> Result<(AdmittedRequest, F), ApiError>
where
    P: FnOnce(&Fields<'_>, &ModelInstance) -> Result<(ParsedRequest, F), ApiError> + Send + 'static,
    F: Send + 'static,
{
    let _preparing = state.engine.preparing.begin();
    let (prepared, format) = prepare(state, caller, resources, exchange, body, parser).await?;
    Ok((state.engine.submit(&caller.tenant, &resources.pacer, prepared).await?, format))
}

/// The request must count among those that are being prepared, from before this call until its admission.
pub async fn prepare<P, F>(
    state: &ApiState,
    caller: &Caller,
    resources: &Arc<TenantResources>,
    exchange: &Exchange,
    body: RequestBody,
    parser: Parser<P>,
) -> Result<(PreparedRequest, F), ApiError>
where
    P: FnOnce(&Fields<'_>, &ModelInstance) -> Result<(ParsedRequest, F), ApiError> + Send + 'static,
    F: Send + 'static,
{
    let (engine, owned_caller, body_bytes) = (Arc::clone(&state.engine), caller.clone(), body.bytes.len());
    require_state_dir(&engine.models.status())?;
    let work = move |body: &[u8]| parse_body(&engine, &owned_caller, body, parser);
    let (mut prepared, format) = state.process_body(resources, exchange, body, work).await?;
    if prepared.has_unchecked_grammar() {
        let _unchecked = resources.hold_unchecked(body_bytes + prepared.copied_bytes())?;
        prepared = state.tenants.blocking_pool.run(resources, exchange.task(), || prepared.check_grammar()).await?;
    }
    Ok((prepared, format))
}

fn parse_body<P, F>(
    engine: &Engine,
    caller: &Caller,
    body: &[u8],
    Parser { parse, is_embedding, identity }: Parser<P>,
) -> Result<(PreparedRequest, F), ApiError>
where
    P: FnOnce(&Fields<'_>, &ModelInstance) -> Result<(ParsedRequest, F), ApiError>,
{
    let fields = Fields::of_body(body)?;
    let model = find_model(engine, caller, &fields)?;
    match (model.dimensions().is_some(), is_embedding) {
        (true, false) => return Err(fields.invalid("model", "gives only embeddings; use /v1/embeddings")),
        (false, true) => return Err(fields.invalid("model", "generates text, and gives no embeddings")),
        _ => {}
    }
    let cache_salt = fields.get::<String>("cache_salt")?.unwrap_or_default();
    if cache_salt.len() > CACHE_SALT_BYTES_MAX {
        return Err(fields.invalid("cache_salt", format!("may have at most {CACHE_SALT_BYTES_MAX} bytes")));
    }
    let (mut parsed, format) = parse(&fields, &model)?;
    if let Some(identity) = identity {
        parsed.base.seed = sampling::seed(&fields)?.unwrap_or(identity.seed);
    }
    let choices_max = engine.control.limits().requests_max(model.batch);
    let parsed = ParsedRequest { cache_salt, identity, ..parsed };
    Ok((PreparedRequest::new(parsed, model, caller, choices_max)?, format))
}

pub fn find_model(engine: &Engine, caller: &Caller, fields: &Fields<'_>) -> Result<Arc<ModelInstance>, ApiError> {
    engine.models.resolve(&caller.tenant, fields.get::<String>("model")?.as_deref())
}
