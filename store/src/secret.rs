use std::hash::{Hash, Hasher};
use std::{fmt, io};

use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

const DIGEST_PREFIX: &str = "sha256:";

/// All that is kept of a secret. Keys that the server makes are random, so a quick hash is enough.
#[derive(Clone, Copy, Eq)]
pub struct KeyDigest(pub(crate) [u8; 32]);

impl KeyDigest {
    pub fn of(secret: &str) -> Self {
        Self(Sha256::digest(secret).into())
    }

    /// The configuration file has either a key, or its digest as this type displays it. `None` for a malformed digest.
    pub fn of_entry(entry: &str) -> Option<Self> {
        match entry.strip_prefix(DIGEST_PREFIX) {
            Some(digest) => hex::FromHex::from_hex(digest).ok().map(Self),
            None => Some(Self::of(entry)),
        }
    }

    /// A name for a key of the configuration file. Without `salt`, it could confirm a guess at a weak key.
    pub fn config_id(&self, salt: &str) -> String {
        format!("config-{}", hex::encode(&Sha256::new_with_prefix(salt).chain_update(self.0).finalize()[..4]))
    }
}

impl PartialEq for KeyDigest {
    fn eq(&self, other: &Self) -> bool {
        self.0.ct_eq(&other.0).into()
    }
}

impl Hash for KeyDigest {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.hash(state);
    }
}

impl fmt::Display for KeyDigest {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{DIGEST_PREFIX}{}", hex::encode(self.0))
    }
}

pub fn new_secret() -> io::Result<String> {
    let mut bytes = [0; 24];
    getrandom::fill(&mut bytes).map_err(|error| io::Error::other(error.to_string()))?;
    Ok(format!("sk-{}", hex::encode(bytes)))
}
