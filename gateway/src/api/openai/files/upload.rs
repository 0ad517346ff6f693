//! Receives a file from a form, and writes it to the disk as it comes.

use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};
use hyper::header::CONTENT_TYPE;
use jiff::Timestamp;
use multer::Multipart;
use standfast_control::Limits;
use standfast_store::Owner;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::{lifetime_s, request_name, require_storing};
use crate::api::Exchange;
use crate::api::call::Call;
use crate::api::content_encoding::ContentEncoding;
use crate::error::ApiError;
use crate::files::{Appender, FILE_PREFIX, Files, StoredFile, make_id};
use crate::tenants::{TenantResources, TenantSemaphore};

/// Each takes a megabyte or two of memory, and until its end twice its size on the disk.
const UPLOADS_MAX: usize = 64;
const TENANT_UPLOADS_MAX: usize = 8;
/// What a form may have besides its file. The parser holds that in memory.
const FORM_BYTES_MAX: u64 = 256 << 10;
const FILENAME_BYTES_MAX: usize = 1024;

pub struct Uploads {
    all: Semaphore,
    tenants: TenantSemaphore,
}

#[derive(Default)]
struct Form {
    filename: Option<String>,
    purpose: Option<String>,
    anchor: Option<String>,
    seconds: Option<String>,
}

/// A file that is removed with this.
struct Partial(PathBuf);

impl Uploads {
    pub fn new() -> Self {
        Self { all: Semaphore::new(UPLOADS_MAX), tenants: TenantSemaphore::new(TENANT_UPLOADS_MAX) }
    }
}

pub async fn receive(call: Call) -> Result<StoredFile, ApiError> {
    let Call { state, caller, credentials, resources, exchange, request, arriving: _arriving } = call;
    let (files, limits, owner) = (&state.files, state.control.limits(), caller.owner());
    require_storing(&state, &caller)?;
    let content_type = request.headers().get(CONTENT_TYPE).and_then(|value| value.to_str().ok());
    let boundary = content_type.and_then(|value| multer::parse_boundary(value).ok());
    let boundary = boundary.ok_or(ApiError::UnsupportedMedia("a file must be sent as multipart/form-data"))?;
    let least_bytes = request.body().size_hint().lower().saturating_sub(FORM_BYTES_MAX);
    if ContentEncoding::of(request.headers())?.is_some() {
        return Err(ApiError::UnsupportedMedia("a file must be sent without `Content-Encoding`"));
    } else if least_bytes > limits.max_file_size.0 {
        return Err(ApiError::BodyTooLarge(limits.max_file_size));
    }
    let permits =
        state.uploads.tenants.of(&owner.tenant).try_acquire_owned().ok().zip(state.uploads.all.try_acquire().ok());
    let _permits = permits.ok_or(ApiError::Overloaded("too many files are arriving"))?;
    let most_bytes = request.body().size_hint().upper().unwrap_or(u64::MAX).min(limits.max_file_size.0);
    let other_bytes = resources.uploading_bytes.get() as u64;
    let _uploading = resources.uploading_bytes.hold(most_bytes as usize);

    let name = request_name(&state, &exchange);
    let (id, partial) = (make_id(FILE_PREFIX, &name), Partial(files.partial(&format!("{name}.content"))));
    let (known_id, path) = (id.clone(), partial.0.clone());
    let opened = files.in_folder(&owner, move |folder| {
        // An earlier gateway may have stored it, and then its partial file is another name of that content.
        if folder.find::<StoredFile>(&known_id)?.is_none() {
            folder.check_room(least_bytes, &limits)?;
            if other_bytes > 0 && other_bytes.saturating_add(most_bytes) > folder.room(&limits)? {
                anyhow::bail!(ApiError::Overloaded("this tenant's other uploads may fill its storage"));
            }
        }
        let _ = fs::remove_file(&path);
        Ok(File::options().write(true).create_new(true).mode(0o600).open(path)?)
    });
    let mut content = Appender::new(opened.await?, 0);
    exchange.spill_body(files.partial(&format!("{name}.request")));
    let stored_bytes = AtomicU64::new(0);
    let pieces = pieces(request.into_body(), &exchange, &resources, &stored_bytes, limits);
    let read = read_form(pieces, boundary, files, &mut content, &stored_bytes, limits);
    let form =
        timeout(limits.request_timeout, read).await.map_err(|_| ApiError::BodyTimeout(limits.request_timeout))??;

    let file = form.into_file(id, owner.clone(), content.end())?;
    content.sync(files).await?;
    // The key may have been revoked, or storing turned off, while the file arrived.
    require_storing(&state, &state.tenants.auth.authenticate(credentials)?)?;
    let added = files.in_folder(&owner, move |folder| {
        if let Some(stored) = folder.find(&file.id)? {
            return Ok(stored);
        }
        folder.check_room(file.bytes, &limits)?;
        folder.add_file(&file, partial.path()).map(|()| file)
    });
    added.await
}

/// The body, which fails once too much of it has not become `stored_bytes`.
fn pieces<'a>(
    body: Incoming,
    exchange: &'a Exchange,
    tenant: &'a TenantResources,
    stored_bytes: &'a AtomicU64,
    limits: Limits,
) -> impl Stream<Item = Result<Bytes, ApiError>> + Send + 'a {
    stream::try_unfold((body, 0), move |(mut body, received): (Incoming, usize)| async move {
        let frame = timeout(limits.client_timeout, body.frame()).await;
        let Some(frame) = frame.map_err(|_| ApiError::BodyTimeout(limits.client_timeout))? else {
            exchange.note_body_end();
            return Ok(None);
        };
        let frame = frame.map_err(|error| ApiError::Malformed(format!("cannot read the request body: {error}")))?;
        let piece = frame.into_data().unwrap_or_default();
        if received as u64 > stored_bytes.load(Relaxed) + FORM_BYTES_MAX {
            return Err(ApiError::Malformed("the form has too much besides its file".into()));
        }
        let received = received + piece.len();
        exchange.note_body(received);
        tenant.pacer.end_slice(Duration::ZERO, piece.len()).await;
        Ok(Some((piece, (body, received))))
    })
}

async fn read_form(
    pieces: impl Stream<Item = Result<Bytes, ApiError>> + Send,
    boundary: String,
    files: &Files,
    content: &mut Appender,
    stored_bytes: &AtomicU64,
    limits: Limits,
) -> Result<Form, ApiError> {
    let mut pieces = pin!(pieces.fuse());
    let (mut parts, mut form) = (Multipart::new(pieces.as_mut(), boundary), Form::default());
    while let Some(mut part) = parts.next_field().await.map_err(form_error)? {
        match part.name().unwrap_or_default() {
            "file" if form.filename.is_some() => return Err(ApiError::invalid("file", "may be given only once")),
            "file" => {
                form.filename = Some(part.file_name().unwrap_or("file").into());
                while let Some(piece) = part.chunk().await.map_err(form_error)? {
                    if content.end() + piece.len() as u64 > limits.max_file_size.0 {
                        return Err(ApiError::BodyTooLarge(limits.max_file_size));
                    }
                    content.push(files, &piece).await?;
                    stored_bytes.store(content.end(), Relaxed);
                }
            }
            "purpose" => form.purpose = Some(part.text().await.map_err(form_error)?),
            "expires_after[anchor]" => form.anchor = Some(part.text().await.map_err(form_error)?),
            "expires_after[seconds]" => form.seconds = Some(part.text().await.map_err(form_error)?),
            _ => {}
        }
    }
    drop(parts);
    // The connection can be used again only once the whole body has been read.
    while pieces.try_next().await?.is_some() {}
    Ok(form)
}

fn form_error(error: multer::Error) -> ApiError {
    match error {
        multer::Error::StreamReadFailed(cause) => cause.downcast().map_or(ApiError::Failed, |error| *error),
        // It would quote the form.
        _ => ApiError::Malformed("the request body is not valid multipart/form-data".into()),
    }
}

impl Form {
    fn into_file(self, id: String, owner: Owner, bytes: u64) -> Result<StoredFile, ApiError> {
        let filename = self.filename.ok_or_else(|| ApiError::missing("file"))?;
        let purpose = self.purpose.ok_or_else(|| ApiError::missing("purpose"))?;
        if filename.len() > FILENAME_BYTES_MAX {
            return Err(ApiError::invalid("file", format!("may have a name of at most {FILENAME_BYTES_MAX} bytes")));
        } else if purpose != "batch" {
            return Err(ApiError::invalid("purpose", "must be `batch`"));
        }
        let seconds = self.seconds.map(|seconds| seconds.parse().unwrap_or(0));
        let lifetime_s = lifetime_s("expires_after", self.anchor.as_deref(), seconds)?;
        Ok(StoredFile { id, owner, filename, purpose, bytes, created: Timestamp::now(), lifetime_s })
    }
}

impl Partial {
    fn path(&self) -> &Path {
        &self.0
    }
}

impl Drop for Partial {
    fn drop(&mut self) {
        let path = std::mem::take(&mut self.0);
        drop(tokio::task::spawn_blocking(move || fs::remove_file(path)));
    }
}
