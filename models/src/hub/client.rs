//! The requests that a download takes. The hub serves every file over plain HTTPS, also those that it keeps in Xet.

use std::error::Error;
use std::io::Read;
use std::time::Duration;
use std::{fmt, io};

use anyhow::{Context, Result, ensure};
use reqwest::blocking::{RequestBuilder, Response};
use reqwest::header::{ACCEPT_ENCODING, AUTHORIZATION, HeaderMap, HeaderValue, RANGE};
use reqwest::redirect::Policy;
use reqwest::{Method, StatusCode, Url};
use serde::Deserialize;

use super::cache::is_commit;
use super::{environment, is_name, is_path};

const REDIRECTS_MAX: usize = 10;
/// The hub's content network refuses to send over 50 GB in one response.
const RANGE_BYTES_MAX: u64 = 8 << 30;
/// The most files that a repository may have take about 10 MB.
const LISTING_BYTES_MAX: u64 = 32 << 20;

pub struct Client {
    http: reqwest::blocking::Client,
    endpoint: Url,
    id: String,
    authorization: Option<HeaderValue>,
}

/// A file on the hub.
pub struct Remote {
    pub commit: String,
    pub etag: String,
    /// As it is for large files.
    pub etag_is_sha256: bool,
    pub bytes: Option<u64>,
}

/// A part of a file, from `start`.
pub struct Part {
    pub start: u64,
    pub file_bytes: Option<u64>,
    pub body: Response,
}

#[derive(Deserialize)]
struct Listing {
    sha: String,
    siblings: Vec<ListedFile>,
}

#[derive(Deserialize)]
struct ListedFile {
    rfilename: String,
}

pub enum Failure {
    NoFile {
        commit: Option<String>,
    },
    NoRevision,
    /// The hub does not say whether the model is private or does not exist.
    Denied,
    /// The hub is overloaded or broken, and may have said for how long.
    Busy(StatusCode, Option<Duration>),
    Network(String),
    /// Asking again would not help.
    Invalid(String),
}

impl Client {
    pub fn new(id: &str) -> Result<Self> {
        let endpoint = Url::parse(&environment::endpoint()).context("HF_ENDPOINT is not a URL")?;
        ensure!(["http", "https"].contains(&endpoint.scheme()), "HF_ENDPOINT must begin with https:// or http://");
        let authorization = environment::token()?.map(|token| HeaderValue::try_from(format!("Bearer {token}")));
        let mut authorization = authorization.transpose().context("HF_TOKEN has a character that no token has")?;
        authorization.iter_mut().for_each(|value| value.set_sensitive(true));
        let http = reqwest::blocking::Client::builder()
            .user_agent(concat!("standfast/", env!("CARGO_PKG_VERSION")))
            .redirect(Policy::none())
            // On a blocking client this bounds each read, and not the whole body.
            .timeout(environment::download_timeout());
        Ok(Self { http: http.build().context("cannot use the network")?, endpoint, id: id.into(), authorization })
    }

    /// For messages, and so without any password.
    pub fn endpoint(&self) -> String {
        self.endpoint.origin().ascii_serialization()
    }

    /// The revision's commit, and the names of its files.
    pub fn list(&self, revision: &str) -> Result<(String, Vec<String>), Failure> {
        let url = self.url(["api", "models"].into_iter().chain(self.id.split('/')).chain(["revision", revision]));
        let timeout = environment::metadata_timeout();
        let invalid = || Failure::Invalid("it gives no list of files; name the file, as in OWNER/NAME/FILE.gguf".into());
        let response = match self.send(Method::GET, url, |request| request.timeout(timeout), |_| false) {
            Err(Failure::NoFile { .. }) => return Err(invalid()),
            response => response?,
        };
        let mut body = Vec::new();
        response.take(LISTING_BYTES_MAX).read_to_end(&mut body).map_err(|error| Failure::of_network(&error))?;
        let listing = serde_json::from_slice::<Listing>(&body).ok().filter(|listing| is_commit(&listing.sha));
        let Listing { sha, siblings } = listing.ok_or_else(invalid)?;
        Ok((sha, siblings.into_iter().map(|file| file.rfilename).filter(|name| is_path(name)).collect()))
    }

    pub fn head(&self, revision: &str, name: &str) -> Result<Remote, Failure> {
        // A redirect to the file's storage says all that is needed.
        let is_answer = |headers: &HeaderMap| headers.contains_key("x-linked-etag");
        let timeout = environment::metadata_timeout();
        let response = self.send(Method::HEAD, self.file_url(revision, name), |request| request.timeout(timeout), is_answer)?;
        let headers = response.headers();
        let missing_message =
            |what| Failure::Invalid(format!("its answer has no valid {what}, so it is no Hugging Face hub"));
        let linked = text(headers, "x-linked-etag");
        let etag = linked.or(text(headers, "etag")).map(|etag| etag.trim_start_matches("W/").trim_matches('"'));
        let etag = etag.filter(|etag| is_name(etag)).ok_or_else(|| missing_message("ETag"))?;
        let length = text(headers, "content-length").filter(|_| response.status().is_success());
        Ok(Remote {
            commit: commit(headers).ok_or_else(|| missing_message("X-Repo-Commit"))?,
            etag: etag.into(),
            etag_is_sha256: linked.is_some() && etag.len() == 64,
            bytes: text(headers, "x-linked-size").or(length).and_then(|bytes| bytes.parse().ok()),
        })
    }

    /// Always by way of the hub, since the address of a file's storage expires. A server may start from 0 instead.
    pub fn get(&self, commit: &str, name: &str, start: u64, file_bytes: Option<u64>) -> Result<Part, Failure> {
        let range = match file_bytes {
            Some(bytes) if bytes - start > RANGE_BYTES_MAX => Some(format!("{start}-{}", start + RANGE_BYTES_MAX - 1)),
            _ => (start > 0).then(|| format!("{start}-")),
        };
        let ask = |request: RequestBuilder| match &range {
            Some(range) => request.header(RANGE, format!("bytes={range}")),
            None => request,
        };
        let body = self.send(Method::GET, self.file_url(commit, name), ask, |_| false)?;
        if body.status() != StatusCode::PARTIAL_CONTENT {
            return Ok(Part { start: 0, file_bytes: body.content_length(), body });
        }
        match text(body.headers(), "content-range").and_then(parse_content_range) {
            Some((sent, file_bytes)) if sent == start => Ok(Part { start, file_bytes: Some(file_bytes), body }),
            _ => Err(Failure::Invalid("it sent another part of the file than was asked for".into())),
        }
    }

    fn file_url(&self, revision: &str, name: &str) -> Url {
        self.url(self.id.split('/').chain(["resolve", revision]).chain(name.split('/')))
    }

    /// The slashes within a step, such as a revision, are escaped.
    fn url<'a>(&self, steps: impl Iterator<Item = &'a str>) -> Url {
        let mut url = self.endpoint.clone();
        url.path_segments_mut().expect("an HTTP address has a path").pop_if_empty().extend(steps);
        url
    }

    /// Follows redirects, up to one that `is_answer`. Only the endpoint gets the token.
    fn send(
        &self,
        method: Method,
        mut url: Url,
        complete: impl Fn(RequestBuilder) -> RequestBuilder,
        is_answer: impl Fn(&HeaderMap) -> bool,
    ) -> Result<Response, Failure> {
        for _ in 0..REDIRECTS_MAX {
            let mut request = self.http.request(method.clone(), url.clone()).header(ACCEPT_ENCODING, "identity");
            if let Some(authorization) = self.authorization.as_ref().filter(|_| url.origin() == self.endpoint.origin())
            {
                request = request.header(AUTHORIZATION, authorization);
            }
            let response = complete(request).send().map_err(|error| Failure::of_network(&error.without_url()))?;
            let (status, headers) = (response.status(), response.headers());
            if status.is_success() || status.is_redirection() && is_answer(headers) {
                return Ok(response);
            }
            let next = text(headers, "location").filter(|_| status.is_redirection());
            url = next.and_then(|next| url.join(next).ok()).ok_or_else(|| Failure::of_response(status, headers))?;
        }
        Err(Failure::Invalid("it redirects without end".into()))
    }
}

impl Failure {
    pub fn of_network(error: &(dyn Error + 'static)) -> Self {
        let wrapped = error.downcast_ref::<io::Error>().and_then(|error| error.get_ref()?.downcast_ref());
        if wrapped.or(error.downcast_ref()).is_some_and(reqwest::Error::is_timeout) {
            return Self::Network("it does not answer".into());
        }
        let root = std::iter::successors(Some(error), |&error| error.source()).last();
        Self::Network(root.unwrap_or(error).to_string())
    }

    fn of_response(status: StatusCode, headers: &HeaderMap) -> Self {
        match (status.as_u16(), text(headers, "x-error-code")) {
            (_, Some("RevisionNotFound")) => Self::NoRevision,
            // Mirrors send no code.
            (404, Some("EntryNotFound") | None) => Self::NoFile { commit: commit(headers) },
            (401 | 403 | 404, _) => Self::Denied,
            (408 | 429 | 500.., _) => Self::Busy(status, requested_wait(headers)),
            _ => Self::Invalid(format!("it answers {status}")),
        }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoFile { .. } | Self::NoRevision => formatter.write_str("it no longer has the file"),
            Self::Denied => formatter.write_str(
                "it has no such model or refuses access to it, and there is no such folder; check the id, and that \
                 HF_TOKEN is set and has not expired if the model is private or gated",
            ),
            Self::Busy(status, None) => write!(formatter, "it answers {status}"),
            Self::Busy(status, Some(wait)) => write!(formatter, "it answers {status}, and asks to wait {wait:?}"),
            Self::Network(cause) | Self::Invalid(cause) => formatter.write_str(cause),
        }
    }
}

fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

fn commit(headers: &HeaderMap) -> Option<String> {
    text(headers, "x-repo-commit").filter(|commit| is_commit(commit)).map(String::from)
}

/// The hub sends `RateLimit: "resolvers";r=0;t=55` when no request remains for 55 s. Proxies send `Retry-After`.
fn requested_wait(headers: &HeaderMap) -> Option<Duration> {
    let spent = |limit: &str| {
        let value = |key| limit.split(';').find_map(|part| part.trim().strip_prefix(key)?.parse::<u64>().ok());
        value("t=").filter(|_| value("r=") == Some(0))
    };
    let reset = text(headers, "ratelimit").and_then(|limits| limits.split(',').filter_map(spent).max());
    reset.or_else(|| text(headers, "retry-after")?.trim().parse().ok()).map(Duration::from_secs)
}

/// The first byte, and the size of the whole.
fn parse_content_range(range: &str) -> Option<(u64, u64)> {
    let (span, whole) = range.strip_prefix("bytes ")?.split_once('/')?;
    Some((span.split_once('-')?.0.parse().ok()?, whole.parse().ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_wait_is_that_of_a_spent_limit_or_else_retry_after() {
        for (limit, retry_after, expected) in [
            (r#""resolvers";r=0;t=55"#, "7", Some(55)),
            (r#""api"; r=3; t=200, "resolvers"; r=0; t=9"#, "", Some(9)),
            (r#""resolvers";r=12;t=55"#, "7", Some(7)),
            ("r=0;t=-1", "soon", None),
        ] {
            let mut headers = HeaderMap::new();
            headers.insert("ratelimit", HeaderValue::from_static(limit));
            headers.insert("retry-after", HeaderValue::from_static(retry_after));
            assert_eq!(requested_wait(&headers), expected.map(Duration::from_secs), "{limit}");
        }
    }
}
