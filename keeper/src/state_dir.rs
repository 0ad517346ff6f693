use std::fs::{self, DirBuilder, File};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::{env, fmt};

use anyhow::{Context, Result, anyhow, bail};

const TOKEN_FILE: &str = "admin.token";
const TENANTS_MARKER: &str = "had-tenants";

/// What a server keeps on disk. One keeper at a time may use it.
pub struct StateDir {
    path: PathBuf,
    _lock: File,
}

impl StateDir {
    /// The default has the admin port in its name, so that servers on one machine keep apart by themselves.
    pub fn open(chosen: Option<&Path>, admin_port: u16) -> Result<Self> {
        let path = match chosen {
            Some(path) => path.into(),
            None => state_home()?.join("standfast").join(admin_port.to_string()),
        };
        let lock =
            DirBuilder::new().recursive(true).mode(0o700).create(&path).and_then(|()| File::create(path.join("lock")));
        let lock = lock.with_context(|| format!("cannot use {} (--state-dir)", path.display()))?;
        match lock.try_lock() {
            Err(fs::TryLockError::WouldBlock) => bail!("another standfast is using {} (--state-dir)", path.display()),
            other => other.with_context(|| format!("cannot lock {} (--state-dir)", path.display()))?,
        }
        Ok(Self { path, _lock: lock })
    }

    /// Made on first use.
    pub fn admin_token(&self) -> Result<String> {
        let path = self.path.join(TOKEN_FILE);
        let context = || format!("cannot use {}", path.display());
        match fs::read_to_string(&path) {
            Ok(token) if !token.trim().is_empty() => return Ok(token.trim().into()),
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(error).with_context(context),
            _ => {}
        }
        let mut secret = [0; 32];
        getrandom::fill(&mut secret).map_err(|error| anyhow!("cannot make an admin token: {error}"))?;
        let token: String = secret.iter().map(|byte| format!("{byte:02x}")).collect();
        let file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&path);
        file.and_then(|mut file| file.write_all(token.as_bytes())).with_context(context)?;
        Ok(token)
    }

    pub fn mps_logs(&self) -> Result<PathBuf> {
        Ok(std::path::absolute(self.path.join("mps"))?)
    }

    pub fn remember_tenants(&self) -> Result<()> {
        fs::write(self.path.join(TENANTS_MARKER), "").with_context(|| format!("cannot write to {self}"))
    }

    pub fn has_had_tenants(&self) -> bool {
        self.path.join(TENANTS_MARKER).exists()
    }
}

impl fmt::Display for StateDir {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "the state directory {}", self.path.display())
    }
}

fn state_home() -> Result<PathBuf> {
    let chosen = env::var_os("XDG_STATE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    chosen
        .or_else(|| Some(env::home_dir()?.join(".local/state")))
        .context("there is no home directory; pass --state-dir")
}
