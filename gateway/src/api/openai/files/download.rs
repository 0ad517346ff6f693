//! Sends a file as fast as the client reads. The next gateway runs the request again, and goes on at the same byte.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream;
use hyper::header::{CONTENT_LENGTH, CONTENT_TYPE, HeaderValue, X_CONTENT_TYPE_OPTIONS};

use crate::api::call::Call;
use crate::api::reply::Cursor;
use crate::api::{body, chunked_json};
use crate::metrics::ResumedMarker;
use crate::transport::Response;

const PIECE_BYTES: usize = 128 << 10;

pub fn respond(Call { state, resources, exchange, .. }: Call, content: File, length: usize) -> Response {
    let (content, resumed_at) = (Arc::new(content), exchange.resumed_at());
    let start = resumed_at.map_or(0, |cursor| cursor.sent.min(length));
    let pieces = stream::unfold(start, move |start| {
        let (state, pacer, exchange, content) =
            (Arc::clone(&state), Arc::clone(&resources.pacer), exchange.clone(), Arc::clone(&content));
        async move {
            let end = Some(length.min(start + PIECE_BYTES)).filter(|&end| end > start)?;
            pacer.end_slice(Duration::ZERO, end - start).await;
            let read = move || {
                let mut piece = vec![0; end - start];
                Ok(content.read_exact_at(&mut piece, start as u64).map(|()| piece)?)
            };
            let Ok(piece) = state.files.run(read).await else { return chunked_json::abort(&exchange).await };
            exchange.note_streamed((end < length).then(|| Cursor { sent: end, ..Cursor::default() }));
            Some((Bytes::from(piece), end))
        }
    });
    let mut response = body::json_parts(pieces);
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/octet-stream"));
    response.headers_mut().insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    // A successor's head is not sent, but tells hyper where the body ends.
    response.headers_mut().insert(CONTENT_LENGTH, (length - start).into());
    if resumed_at.is_some() {
        response.extensions_mut().insert(ResumedMarker);
    }
    response
}
