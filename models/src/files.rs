use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytesize::ByteSize;
use serde::de::DeserializeOwned;
use standfast_control::handle;
use standfast_ipc::{Handles, Link};

use crate::fetch_protocol::{FetchRequest, FetchResponse};

/// The largest tokenizers in use take about 35 MB.
const TEXT_FILE_MAX: ByteSize = ByteSize::mib(128);
const WRONG_RESPONSE: &str = "the process that fetches its files has answered another question";

/// A model's files. A loader can open none itself, so they come over a link from its fetcher.
pub struct Files(pub Link);

pub struct OpenFile {
    pub file: File,
    /// For messages.
    pub path: PathBuf,
}

impl Files {
    /// The file is downloaded if need be. The inner error says that the model has no such file.
    pub fn open(&self, name: &str) -> Result<Result<OpenFile, String>> {
        self.request_file(&FetchRequest::File(name.into()))
    }

    /// None if the model is a checkpoint.
    pub fn count_gguf_parts(&self) -> Result<usize> {
        let (FetchResponse::Count(parts), _) = self.exchange(&FetchRequest::CountGgufParts)? else {
            bail!(WRONG_RESPONSE)
        };
        Ok(parts)
    }

    /// `None` if the part need not be downloaded. A missing part is an error.
    pub fn gguf_start(&self, part: usize) -> Result<Option<OpenFile>> {
        Ok(self.request_file(&FetchRequest::GgufStart(part))?.ok())
    }

    pub fn gguf(&self, part: usize) -> Result<OpenFile> {
        self.request_file(&FetchRequest::Gguf(part))?.map_err(|message| anyhow!(message))
    }

    pub fn cache_request(&self, request: &FetchRequest) -> Result<Option<File>> {
        Ok(self.request_file(request)?.ok().map(|found| found.file))
    }

    /// Call it once the model has loaded. Returns the version of its files.
    pub fn finish(&self) -> Result<String> {
        let (FetchResponse::Version(version), _) = self.exchange(&FetchRequest::Finish)? else { bail!(WRONG_RESPONSE) };
        Ok(version)
    }

    pub fn have_changed(&self, version: &str) -> Result<bool> {
        let request = FetchRequest::HasChanged(version.into());
        let (FetchResponse::Changed(have_changed), _) = self.exchange(&request)? else { bail!(WRONG_RESPONSE) };
        Ok(have_changed)
    }

    fn request_file(&self, request: &FetchRequest) -> Result<Result<OpenFile, String>> {
        match self.exchange(request)? {
            (FetchResponse::Found(path), mut handles) => {
                Ok(Ok(OpenFile { file: handles.take(handle::FILE)?, path: path.into() }))
            }
            (FetchResponse::Absent(message), _) => Ok(Err(message)),
            _ => bail!(WRONG_RESPONSE),
        }
    }

    fn exchange(&self, request: &FetchRequest) -> Result<(FetchResponse, Handles)> {
        const GONE: &str = "the process that fetches its files has died";
        self.0.send(request, &[]).context(GONE)?;
        match self.0.receive()?.context(GONE)? {
            (FetchResponse::Failed(message), _) => bail!(message),
            response => Ok(response),
        }
    }

    pub fn find(&self, name: &str) -> Result<Option<OpenFile>> {
        Ok(self.open(name)?.ok())
    }

    pub fn require(&self, name: &str) -> Result<OpenFile> {
        self.open(name)?.map_err(|message| anyhow!(message))
    }

    pub fn find_json<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        self.find(name)?.map(|file| file.read_json()).transpose()
    }
}

impl OpenFile {
    pub fn read_json<T: DeserializeOwned>(&self) -> Result<T> {
        parse_json(&self.read_text()?, &self.path)
    }

    /// Reads UTF-8, or the encoding that a byte-order mark names.
    pub fn read_text(&self) -> Result<String> {
        let (mut bytes, path) = (Vec::new(), self.path.display());
        (&self.file)
            .take(TEXT_FILE_MAX.0 + 1)
            .read_to_end(&mut bytes)
            .with_context(|| format!("cannot read {path}"))?;
        ensure!(bytes.len() as u64 <= TEXT_FILE_MAX.0, "{path} is larger than {TEXT_FILE_MAX}");
        let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
        ensure!(!malformed && !text.contains('\0'), "{path} is not UTF-8 text");
        Ok(text.into_owned())
    }
}

pub fn parse_json<T: DeserializeOwned>(text: &str, path: &Path) -> Result<T> {
    let context = || format!("{} is not valid", path.display());
    let mut parser = serde_json::Deserializer::from_str(text);
    let value = serde_path_to_error::deserialize(&mut parser).with_context(context)?;
    parser.end().with_context(context)?;
    Ok(value)
}

/// Reads UTF-8, or the encoding that a byte-order mark names.
pub fn read_text(path: &Path) -> Result<String> {
    let file = File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
    OpenFile { file, path: path.into() }.read_text()
}
