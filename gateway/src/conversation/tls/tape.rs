//! All that is random in a handshake: the server's random number, its key share and its signature.
//!
//! The first run of a handshake puts them on a tape, and later runs take them from there. Rustls tells its
//! providers nothing of the connection, so they find the tape in the thread.

use std::cell::RefCell;
use std::mem;
use std::sync::{Arc, LazyLock};

use aws_lc_rs::agreement::{self, PrivateKey, PublicKey, UnparsedPublicKey};
use rustls::crypto::aws_lc_rs::{DEFAULT_KX_GROUPS, default_provider};
use rustls::crypto::{
    ActiveKeyExchange, CompletedKeyExchange, CryptoProvider, GetRandomFailed, SecureRandom, SharedSecret,
    SupportedKxGroup,
};
use rustls::pki_types::SubjectPublicKeyInfoDer;
use rustls::sign::{Signer, SigningKey};
use rustls::{Error, KeyLog, NamedGroup, PeerMisbehaved, ProtocolVersion, SignatureAlgorithm, SignatureScheme};
use serde::{Deserialize, Serialize};

/// In SEC 1's encoding of a point. TLS allows no other form.
const UNCOMPRESSED: u8 = 4;

thread_local!(static PLAYING: RefCell<Option<Playing>> = const { RefCell::new(None) });

#[derive(Default, Serialize, Deserialize)]
pub struct Tape(Vec<Vec<u8>>);

#[derive(Default)]
struct Playing {
    tape: Tape,
    position: usize,
    secrets: [Option<Vec<u8>>; 2],
}

impl Tape {
    /// Runs a handshake from its beginning. Also gives TLS 1.3's traffic secrets, the client's first.
    pub fn play<T>(&mut self, handshake: impl FnOnce() -> T) -> (T, [Option<Vec<u8>>; 2]) {
        PLAYING.set(Some(Playing { tape: mem::take(self), ..Playing::default() }));
        let outcome = handshake();
        let played = PLAYING.take().expect("it was set above");
        *self = played.tape;
        (outcome, played.secrets)
    }
}

/// The next values on the tape. At its end, `draw` makes them.
fn recall<const N: usize>(draw: impl FnOnce() -> Result<[Vec<u8>; N], Error>) -> Result<[Vec<u8>; N], Error> {
    PLAYING.with_borrow_mut(|playing| {
        let Playing { tape: Tape(values), position, .. } = playing.as_mut().ok_or_else(misfit)?;
        if *position == values.len() {
            values.extend(draw()?);
        }
        let recalled = values[*position..].first_chunk().ok_or_else(misfit)?.clone();
        *position += N;
        Ok(recalled)
    })
}

fn misfit() -> Error {
    Error::General("the handshake does not fit its tape".into())
}

pub fn provider() -> CryptoProvider {
    static GROUPS: LazyLock<Vec<Taped<&dyn SupportedKxGroup>>> =
        LazyLock::new(|| DEFAULT_KX_GROUPS.iter().copied().map(Taped).collect());
    let kx_groups = GROUPS.iter().map(|group| group as _).collect();
    CryptoProvider { kx_groups, secure_random: &TapedRandom, ..default_provider() }
}

#[derive(Debug)]
struct TapedRandom;

impl SecureRandom for TapedRandom {
    fn fill(&self, bytes: &mut [u8]) -> Result<(), GetRandomFailed> {
        let draw = || aws_lc_rs::rand::fill(bytes).map(|()| [bytes.to_vec()]).or(Err(Error::FailedToGetRandomBytes));
        match recall(draw) {
            Ok([recalled]) if recalled.len() == bytes.len() => bytes.copy_from_slice(&recalled),
            _ => return Err(GetRandomFailed),
        }
        Ok(())
    }
}

#[derive(Debug)]
pub struct Taped<T>(pub T);

impl SigningKey for Taped<Arc<dyn SigningKey>> {
    fn choose_scheme(&self, offered: &[SignatureScheme]) -> Option<Box<dyn Signer>> {
        Some(Box::new(Taped(self.0.choose_scheme(offered)?)))
    }

    fn public_key(&self) -> Option<SubjectPublicKeyInfoDer<'_>> {
        self.0.public_key()
    }

    fn algorithm(&self) -> SignatureAlgorithm {
        self.0.algorithm()
    }
}

impl Signer for Taped<Box<dyn Signer>> {
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, Error> {
        recall(|| Ok([self.0.sign(message)?])).map(|[signature]| signature)
    }

    fn scheme(&self) -> SignatureScheme {
        self.0.scheme()
    }
}

impl SupportedKxGroup for Taped<&dyn SupportedKxGroup> {
    /// In TLS 1.3 the client's share comes first, so the outcome is all that needs keeping.
    fn start_and_complete(&self, clients_share: &[u8]) -> Result<CompletedKeyExchange, Error> {
        let exchange = || self.0.start_and_complete(clients_share);
        let [pub_key, secret] = recall(|| exchange().map(|done| [done.pub_key, done.secret.secret_bytes().into()]))?;
        Ok(CompletedKeyExchange { group: self.name(), pub_key, secret: secret[..].into() })
    }

    /// In TLS 1.2 ours comes first, and rustls's own groups do not give their private keys away.
    fn start(&self) -> Result<Box<dyn ActiveKeyExchange>, Error> {
        let (algorithm, mut private) = match self.name() {
            NamedGroup::X25519 => (&agreement::X25519, vec![0; 32]),
            NamedGroup::secp256r1 => (&agreement::ECDH_P256, vec![0; 32]),
            NamedGroup::secp384r1 => (&agreement::ECDH_P384, vec![0; 48]),
            other => return Err(Error::General(format!("{other:?} is not for TLS 1.2"))),
        };
        // One in 2^32 numbers is beyond the order of P-256.
        let private = loop {
            TapedRandom.fill(&mut private)?;
            if let Ok(key) = PrivateKey::from_private_key(algorithm, &private) {
                break key;
            }
        };
        let public = private.compute_public_key().or(Err(Error::General("there is no public key".into())))?;
        Ok(Box::new(KeyShare { group: self.name(), private, public }))
    }

    fn name(&self) -> NamedGroup {
        self.0.name()
    }

    fn usable_for_version(&self, version: ProtocolVersion) -> bool {
        self.0.usable_for_version(version)
    }
}

struct KeyShare {
    group: NamedGroup,
    private: PrivateKey,
    public: PublicKey,
}

impl ActiveKeyExchange for KeyShare {
    fn complete(self: Box<Self>, clients_share: &[u8]) -> Result<SharedSecret, Error> {
        let invalid = Error::from(PeerMisbehaved::InvalidKeyShare);
        let is_point = self.group == NamedGroup::X25519 || clients_share.first() == Some(&UNCOMPRESSED);
        if !is_point || clients_share.len() != self.pub_key().len() {
            return Err(invalid);
        }
        let share = UnparsedPublicKey::new(self.private.algorithm(), clients_share);
        agreement::agree(&self.private, share, invalid, |secret| Ok(secret.into()))
    }

    fn pub_key(&self) -> &[u8] {
        self.public.as_ref()
    }

    fn group(&self) -> NamedGroup {
        self.group
    }
}

/// Rustls's key log is its only way to the secrets from which later keys follow. This one writes no log.
#[derive(Debug)]
pub struct TrafficSecrets;

impl KeyLog for TrafficSecrets {
    fn log(&self, label: &str, _: &[u8], secret: &[u8]) {
        let side = ["CLIENT_TRAFFIC_SECRET_0", "SERVER_TRAFFIC_SECRET_0"].iter().position(|&wanted| wanted == label);
        PLAYING.with_borrow_mut(|playing| {
            if let Some((playing, side)) = playing.as_mut().zip(side) {
                playing.secrets[side] = Some(secret.into());
            }
        });
    }
}
