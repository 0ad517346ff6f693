//! The table of the tenants' routes. The probes are in `http/routes.rs`, and the admin API is in `admin/command.rs`.

use hyper::HeaderMap;
use standfast_store::KeyDigest;

use super::dialect::{Dialect, Route};
use super::{anthropic, openai};

/// For paths that belong to no dialect.
pub const DEFAULT_DIALECT: &Dialect = &openai::DIALECT;

pub fn find(path: &str) -> Option<(&'static Dialect, Route)> {
    let openai = |route| Some((&openai::DIALECT, route));
    let anthropic = |route| Some((&anthropic::DIALECT, route));
    match path {
        "/v1/chat/completions" => openai(Route::Generate(openai::completions::chat::parse)),
        "/v1/completions" => openai(Route::Generate(openai::completions::text::parse)),
        "/v1/responses" => openai(Route::Resource(openai::responses::create)),
        _ if path.starts_with("/v1/responses/") => openai(Route::Resource(openai::responses::route)),
        "/v1/embeddings" => openai(Route::Embed(openai::embeddings::parser::parse)),
        "/v1/models" => openai(Route::Get(openai::models::list)),
        _ if path.starts_with(openai::models::PATH_PREFIX) => openai(Route::Get(openai::models::show)),
        _ if path.starts_with(openai::files::PATH) => openai(Route::Resource(openai::files::route)),
        _ if path.starts_with(openai::batches::PATH) => openai(Route::Resource(openai::batches::route)),
        "/tokenize" => openai(Route::Tokenizer(openai::tokenize::tokenize)),
        "/detokenize" => openai(Route::Tokenizer(openai::tokenize::detokenize)),
        "/v1/messages" => anthropic(Route::Generate(anthropic::parser::parse)),
        "/v1/messages/count_tokens" => anthropic(Route::Tokenizer(anthropic::parser::count_tokens)),
        _ => None,
    }
}

/// The key that a request has brought, in the header that its path's dialect uses.
pub fn api_key(path: &str, headers: &HeaderMap) -> Option<KeyDigest> {
    (find(path).map_or(DEFAULT_DIALECT, |(dialect, _)| dialect).api_key)(headers)
}
