//! The certificate that new connections are shown, and the rest of rustls's configuration.

use std::sync::Arc;

use anyhow::{Result, anyhow};
use arc_swap::ArcSwapOption;
use rustls::ServerConfig;
use rustls::pki_types::PrivateKeyDer;
use rustls::server::NoServerSessionStorage;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use standfast_control::TlsSettings;

use super::tape::{self, Taped};

#[derive(Default)]
pub struct Certificate(ArcSwapOption<ServerConfig>);

impl Certificate {
    pub fn new(settings: Option<&TlsSettings>) -> Result<Self> {
        let certificate = Self::default();
        certificate.replace(settings).map(|()| certificate)
    }

    /// Open connections go on as they are. With `None`, new ones are plain. An error changes nothing.
    pub fn replace(&self, settings: Option<&TlsSettings>) -> Result<()> {
        self.0.store(settings.map(configure).transpose()?.map(Arc::new));
        Ok(())
    }

    pub(in crate::conversation) fn config(&self) -> Option<Arc<ServerConfig>> {
        self.0.load_full()
    }
}

fn configure(settings: &TlsSettings) -> Result<ServerConfig> {
    // The first use gathers entropy for about 30 ms. A standby can spare those, and a successor's streams cannot.
    aws_lc_rs::rand::fill(&mut [0]).map_err(|_| anyhow!("there are no random numbers for TLS"))?;
    let provider = tape::provider();
    let key = PrivateKeyDer::try_from(settings.key.clone()).map_err(|error| anyhow!(error))?;
    let mut certified =
        CertifiedKey::from_der(settings.chain.iter().cloned().map(Into::into).collect(), key, &provider)?;
    certified.key = Arc::new(Taped(certified.key));
    let mut config = ServerConfig::builder_with_provider(Arc::new(provider))
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_cert_resolver(Arc::new(SingleCertAndKey::from(certified)));
    config.alpn_protocols = vec![b"http/1.1".into(), b"http/1.0".into()];
    // A successor would not have the session that a handshake had begun to resume.
    (config.session_storage, config.send_tls13_tickets) = (Arc::new(NoServerSessionStorage {}), 0);
    (config.enable_secret_extraction, config.key_log) = (true, Arc::new(tape::TrafficSecrets));
    Ok(config)
}
