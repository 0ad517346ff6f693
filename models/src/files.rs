use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use bytesize::ByteSize;
use serde::de::DeserializeOwned;

use crate::hub::Repository;

/// The largest tokenizers in use take about 35 MB.
const TEXT_FILE_MAX: ByteSize = ByteSize::mib(128);

/// Where a model's files are.
pub enum Files {
    Folder(PathBuf),
    Hub(Repository),
}

impl Files {
    pub fn locate(source: &str) -> Result<Self> {
        let path = Path::new(source);
        if path.is_dir() {
            return Ok(Self::Folder(path.into()));
        }
        ensure!(!path.is_file(), "it is a file; name a folder that holds config.json and safetensors weights");
        match Repository::named(source)? {
            Some(repository) => Ok(Self::Hub(repository)),
            None => bail!("it is neither a folder, a Hugging Face id such as OWNER/NAME, nor synthetic:NAME"),
        }
    }

    /// A local path for the file, which is downloaded if need be. `None` if the model has no such file.
    pub fn find(&self, name: &str) -> Result<Option<PathBuf>> {
        match self {
            // A broken link counts as present, so that reading it reports the damage.
            Self::Folder(folder) => Ok(Some(folder.join(name)).filter(|path| path.symlink_metadata().is_ok())),
            Self::Hub(repository) => repository.fetch(name),
        }
    }

    pub fn require(&self, name: &str) -> Result<PathBuf> {
        self.find(name)?.with_context(|| self.lacks(name))
    }

    pub fn lacks(&self, name: &str) -> String {
        match self {
            Self::Folder(folder) => format!("{} has no {name}", folder.display()),
            Self::Hub(repository) => repository.lacks(name),
        }
    }

    pub fn find_json<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        self.find(name)?.map(|path| parse_json(&read_text(&path)?, &path)).transpose()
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
    let mut bytes = Vec::new();
    fs::File::open(path)
        .and_then(|file| file.take(TEXT_FILE_MAX.0 + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(bytes.len() as u64 <= TEXT_FILE_MAX.0, "{} is larger than {TEXT_FILE_MAX}", path.display());
    let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(!malformed && !text.contains('\0'), "{} is not UTF-8 text", path.display());
    Ok(text.into_owned())
}
