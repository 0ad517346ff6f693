//! Keeps clients and proxies from giving up on a stream during a long prefill.

use std::time::Duration;

use futures_util::stream;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;

use crate::transport::ResponseBody;

const SILENCE_MAX: Duration = Duration::from_secs(5);
const PING: &str = "event: ping\ndata: {\"type\":\"ping\"}\n\n";

/// Each frame of `events` is whole events. A ping leaves the reply's cursor as it is, so a successor need not know of it.
pub fn while_silent(events: ResponseBody) -> ResponseBody {
    let frames = stream::unfold(events, |mut events| async {
        let frame = tokio::time::timeout(SILENCE_MAX, events.frame()).await;
        Some((frame.unwrap_or_else(|_| Some(Ok(Frame::data(PING.into()))))?, events))
    });
    StreamBody::new(frames).boxed_unsync()
}
