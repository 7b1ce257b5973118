//! TLS 1.3 with raw Ed25519 keys (RFC 7250). It proves who holds a key; the roster says whether that is a node.

use std::sync::Arc;

use quinn::{
    Connection,
    crypto::rustls::{QuicClientConfig, QuicServerConfig},
};
use rhizo_schemas::{NodeId, SecretKey};
use rustls::{
    CertificateError, DigitallySignedStruct, DistinguishedName, Error, SignatureAlgorithm, SignatureScheme,
    client::{
        AlwaysResolvesClientRawPublicKeys, Resumption,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    },
    crypto::CryptoProvider,
    pki_types::{CertificateDer, ServerName, UnixTime},
    server::{
        AlwaysResolvesServerRawPublicKeys,
        danger::{ClientCertVerified, ClientCertVerifier},
    },
    sign::{CertifiedKey, Signer, SigningKey},
    version::TLS13,
};

/// Names the version of all that is said over a connection.
const PROTOCOL: &[u8] = b"rhizo/1";

/// What precedes an Ed25519 key in a SubjectPublicKeyInfo (RFC 8410).
const KEY_PREFIX: [u8; 12] = [0x30, 0x2a, 0x30, 0x05, 0x06, 0x03, 0x2b, 0x65, 0x70, 0x03, 0x21, 0x00];

fn provider() -> Arc<CryptoProvider> {
    #[expect(deprecated, reason = "ring lacks post-quantum key exchange, and builds without cmake")]
    Arc::new(rustls::crypto::ring::default_provider())
}

pub(super) fn server(key: &SecretKey) -> Result<Arc<QuicServerConfig>, Error> {
    let mut config = rustls::ServerConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&TLS13])?
        .with_client_cert_verifier(Arc::new(Expect(None)))
        .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(certified(key))));
    config.alpn_protocols = vec![PROTOCOL.into()];
    config.send_tls13_tickets = 0;
    config.try_into().map(Arc::new).map_err(|_| Error::NoCertificatesPresented)
}

/// For a connection to this node, and to no other.
pub(super) fn client(key: &SecretKey, peer: NodeId) -> Result<Arc<QuicClientConfig>, Error> {
    let mut config = rustls::ClientConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&TLS13])?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(Expect(Some(peer))))
        .with_client_cert_resolver(Arc::new(AlwaysResolvesClientRawPublicKeys::new(certified(key))));
    config.alpn_protocols = vec![PROTOCOL.into()];
    config.resumption = Resumption::disabled();
    config.try_into().map(Arc::new).map_err(|_| Error::NoCertificatesPresented)
}

/// The key that the other end has proved to hold.
pub(super) fn peer_of(connection: &Connection) -> Option<NodeId> {
    key_in(connection.peer_identity()?.downcast::<Vec<CertificateDer<'static>>>().ok()?.first()?).ok()
}

fn certified(key: &SecretKey) -> Arc<CertifiedKey> {
    let info = [&KEY_PREFIX[..], key.public().as_bytes()].concat();
    Arc::new(CertifiedKey::new(vec![info.into()], Arc::new(Own(key.clone()))))
}

fn key_in(info: &CertificateDer<'_>) -> Result<NodeId, Error> {
    let bytes = info.strip_prefix(&KEY_PREFIX).and_then(|bytes| bytes.try_into().ok());
    bytes.map(NodeId::from_bytes).ok_or(CertificateError::BadEncoding.into())
}

#[derive(Clone, Debug)]
struct Own(SecretKey);

impl SigningKey for Own {
    fn choose_scheme(&self, offered: &[SignatureScheme]) -> Option<Box<dyn Signer>> {
        offered.contains(&SignatureScheme::ED25519).then(|| Box::new(self.clone()) as _)
    }

    fn algorithm(&self) -> SignatureAlgorithm {
        SignatureAlgorithm::ED25519
    }
}

impl Signer for Own {
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, Error> {
        self.0.sign_handshake(message).map(Vec::from).ok_or_else(|| Error::General("that is no handshake".into()))
    }

    fn scheme(&self) -> SignatureScheme {
        SignatureScheme::ED25519
    }
}

/// Takes this key or, with `None`, any.
#[derive(Debug)]
struct Expect(Option<NodeId>);

/// What both kinds of verifier need, each under its own trait.
macro_rules! verifies_raw_keys {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer<'_>,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            Err(CertificateError::BadSignature.into())
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            info: &CertificateDer<'_>,
            signed: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            let is_good = signed.scheme == SignatureScheme::ED25519
                && key_in(info)?.signed_handshake(message, signed.signature());
            is_good.then(HandshakeSignatureValid::assertion).ok_or(CertificateError::BadSignature.into())
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }

        fn requires_raw_public_keys(&self) -> bool {
            true
        }
    };
}

impl ServerCertVerifier for Expect {
    fn verify_server_cert(
        &self,
        info: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let other = || Error::General("another node answers at that address".into());
        (self.0 == Some(key_in(info)?)).then(ServerCertVerified::assertion).ok_or_else(other)
    }

    verifies_raw_keys!();
}

impl ClientCertVerifier for Expect {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        info: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        key_in(info).map(|_| ClientCertVerified::assertion())
    }

    verifies_raw_keys!();
}
