use std::fmt;

use serde::{Deserialize, Serialize};

/// A certificate chain and its private key, in DER. The server's own certificate comes first.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct TlsSettings {
    pub chain: Vec<Vec<u8>>,
    pub key: Vec<u8>,
}

/// It must not put the key into a log.
impl fmt::Debug for TlsSettings {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("TlsSettings").finish_non_exhaustive()
    }
}
