//! The node link's TLS 1.3, in which both ends prove that they hold the node token, and neither sends it.
//!
//! The token is stretched into an Ed25519 key. Each end presents that as a raw public key (RFC 7250), and accepts no
//! other from its peer. It does no I/O.

use std::num::NonZeroU32;
use std::sync::Arc;

use aws_lc_rs::pbkdf2;
use aws_lc_rs::signature::Ed25519KeyPair;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{AlwaysResolvesClientRawPublicKeys, Resumption};
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::crypto::aws_lc_rs::sign::any_eddsa_type;
use rustls::crypto::{CryptoProvider, WebPkiSupportedAlgorithms, verify_tls13_signature_with_raw_key};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::AlwaysResolvesServerRawPublicKeys;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::sign::CertifiedKey;
use rustls::version::TLS13;
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, DistinguishedName, Error, PeerIncompatible, ServerConfig,
    SignatureScheme,
};
use standfast_control::NodeToken;

/// By this name in ALPN a worker tells a front from its other clients.
pub const PROTOCOL: &[u8] = b"standfast-node/1";
/// How a handshake ends with a peer that has another token.
pub const OTHER_TOKEN: Error = Error::InvalidCertificate(CertificateError::ApplicationVerificationFailure);

/// Any peer can learn the public key and try tokens against it, at this many rounds each.
const ROUNDS: NonZeroU32 = NonZeroU32::new(600_000).unwrap();

/// Slow on purpose.
pub fn stretch(token: &str) -> NodeToken {
    let mut seed = [0; 32];
    pbkdf2::derive(pbkdf2::PBKDF2_HMAC_SHA256, ROUNDS, PROTOCOL, token.as_bytes(), &mut seed);
    NodeToken(seed)
}

pub fn front_config(token: &NodeToken) -> Result<ClientConfig, Error> {
    let (key, peer) = identity(token)?;
    let mut config = ClientConfig::builder_with_provider(Arc::new(default_provider()))
        .with_protocol_versions(&[&TLS13])?
        .dangerous()
        .with_custom_certificate_verifier(peer)
        .with_client_cert_resolver(Arc::new(AlwaysResolvesClientRawPublicKeys::new(key)));
    (config.alpn_protocols, config.resumption) = (vec![PROTOCOL.into()], Resumption::disabled());
    Ok(config)
}

/// Ed25519's signatures have nothing random in them, so `provider` alone decides whether a handshake can be repeated.
pub fn worker_config(token: &NodeToken, provider: CryptoProvider) -> Result<ServerConfig, Error> {
    let (key, peer) = identity(token)?;
    let mut config = ServerConfig::builder_with_provider(Arc::new(provider))
        .with_protocol_versions(&[&TLS13])?
        .with_client_cert_verifier(peer)
        .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(key)));
    config.alpn_protocols = vec![PROTOCOL.into()];
    Ok(config)
}

fn identity(NodeToken(seed): &NodeToken) -> Result<(Arc<CertifiedKey>, Arc<SameKey>), Error> {
    let failure = || Error::General("cannot make a key of the node token".into());
    let pair = Ed25519KeyPair::from_seed_unchecked(seed).map_err(|_| failure())?;
    let key = any_eddsa_type(&pair.to_pkcs8v1().map_err(|_| failure())?.as_ref().into())?;
    let public = CertificateDer::from(key.public_key().ok_or_else(failure)?.to_vec());
    let peer = SameKey { public: public.clone(), algorithms: default_provider().signature_verification_algorithms };
    Ok((Arc::new(CertifiedKey::new(vec![public], key)), Arc::new(peer)))
}

/// Accepts a peer that signs with our own key.
#[derive(Debug)]
struct SameKey {
    public: CertificateDer<'static>,
    algorithms: WebPkiSupportedAlgorithms,
}

type Signed = Result<HandshakeSignatureValid, Error>;

impl SameKey {
    fn check_key(&self, presented: &CertificateDer<'_>) -> Result<(), Error> {
        if *presented == self.public { Ok(()) } else { Err(OTHER_TOKEN) }
    }

    fn check_signature(&self, message: &[u8], signature: &DigitallySignedStruct) -> Signed {
        verify_tls13_signature_with_raw_key(message, &self.public.as_ref().into(), signature, &self.algorithms)
    }
}

impl ServerCertVerifier for SameKey {
    fn verify_server_cert(
        &self,
        presented: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.check_key(presented).map(|()| ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(&self, _: &[u8], _: &CertificateDer<'_>, _: &DigitallySignedStruct) -> Signed {
        Err(PeerIncompatible::Tls12NotOffered.into())
    }

    fn verify_tls13_signature(&self, message: &[u8], _: &CertificateDer<'_>, by: &DigitallySignedStruct) -> Signed {
        self.check_signature(message, by)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        vec![SignatureScheme::ED25519]
    }

    fn requires_raw_public_keys(&self) -> bool {
        true
    }
}

impl ClientCertVerifier for SameKey {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        presented: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.check_key(presented).map(|()| ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(&self, _: &[u8], _: &CertificateDer<'_>, _: &DigitallySignedStruct) -> Signed {
        Err(PeerIncompatible::Tls12NotOffered.into())
    }

    fn verify_tls13_signature(&self, message: &[u8], _: &CertificateDer<'_>, by: &DigitallySignedStruct) -> Signed {
        self.check_signature(message, by)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        vec![SignatureScheme::ED25519]
    }

    fn requires_raw_public_keys(&self) -> bool {
        true
    }
}

#[cfg(test)]
mod tests {
    use rustls::{ClientConnection, Connection, ServerConnection};

    use super::*;

    const OURS: NodeToken = NodeToken([1; 32]);
    const OTHER: NodeToken = NodeToken([2; 32]);

    fn shake_hands(front: ClientConfig, worker: ServerConfig) -> Result<(), Error> {
        let front = ClientConnection::new(Arc::new(front), "worker".try_into().unwrap())?;
        let mut ends = [Connection::from(front), ServerConnection::new(Arc::new(worker))?.into()];
        while ends.iter().any(|end| end.is_handshaking()) {
            let mut said = Vec::new();
            while ends[0].wants_write() {
                ends[0].write_tls(&mut said).unwrap();
            }
            assert!(!said.is_empty());
            let mut unheard = &said[..];
            while !unheard.is_empty() {
                ends[1].read_tls(&mut unheard).unwrap();
                ends[1].process_new_packets()?;
            }
            ends.reverse();
        }
        Ok(())
    }

    #[test]
    fn each_end_takes_only_a_peer_that_signs_with_the_tokens_key() {
        let (front, worker) = (|| front_config(&OURS).unwrap(), || worker_config(&OURS, default_provider()).unwrap());
        assert_eq!(shake_hands(front(), worker()), Ok(()));
        let [ours, other] = [&OURS, &OTHER].map(|token| identity(token).unwrap().0);
        let mismatched = Arc::new(CertifiedKey::new(ours.cert.clone(), Arc::clone(&other.key)));
        for (key, error) in [(other, OTHER_TOKEN), (mismatched, CertificateError::BadSignature.into())] {
            let (mut wrong_front, mut wrong_worker) = (front(), worker());
            wrong_front.client_auth_cert_resolver = Arc::new(AlwaysResolvesClientRawPublicKeys::new(Arc::clone(&key)));
            wrong_worker.cert_resolver = Arc::new(AlwaysResolvesServerRawPublicKeys::new(key));
            assert_eq!(shake_hands(wrong_front, worker()), Err(error.clone()));
            assert_eq!(shake_hands(front(), wrong_worker), Err(error));
        }
    }

    /// From Python's `hashlib.pbkdf2_hmac`. Nodes of different releases must agree on it.
    #[test]
    fn a_token_is_stretched_as_pbkdf2_says() {
        assert_eq!(stretch("a-secret-of-the-nodes").0[..8], [252, 193, 191, 90, 6, 78, 152, 59]);
    }
}
