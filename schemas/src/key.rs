//! Ed25519 keys, and the identities that they stand for.

use std::fmt;

use ed25519_dalek::{Signature, Signer, SigningKey, VerifyingKey};
use serde::{Deserialize, Serialize};

use crate::{Digest, id::hex_id, stand_in_keys};

hex_id!(
    /// An Ed25519 public key.
    PublicKey,
    32
);

/// All that TLS 1.3 signs starts so, and no record's domain tag does.
const HANDSHAKE: [u8; 64] = [b' '; 64];

/// A mesh is named by its owner's key.
pub type MeshId = PublicKey;

/// A node is named by its key.
pub type NodeId = PublicKey;

impl PublicKey {
    /// Whether this is a curve point that only the holder of a secret can sign for.
    pub fn is_sound(&self) -> bool {
        stand_in_keys::are_in_use() || VerifyingKey::from_bytes(&self.0).is_ok_and(|key| !key.is_weak())
    }

    /// The X25519 form of this key, to encrypt for its holder. `None` unless it is [sound](Self::is_sound).
    pub fn for_encryption(&self) -> Option<[u8; 32]> {
        let key = VerifyingKey::from_bytes(&self.0).ok().filter(|key| !key.is_weak())?;
        Some(key.to_montgomery().to_bytes())
    }

    /// Whether this key has signed a TLS handshake.
    pub fn signed_handshake(&self, message: &[u8], signature: &[u8]) -> bool {
        message.starts_with(&HANDSHAKE) && signature.try_into().is_ok_and(|signature| self.signed(message, signature))
    }

    pub(crate) fn signed(&self, message: &[u8], signature: &[u8; 64]) -> bool {
        if stand_in_keys::are_in_use() {
            return *signature == stand_in_keys::signature(&self.0, message);
        }
        let signature = Signature::from_bytes(signature);
        VerifyingKey::from_bytes(&self.0).is_ok_and(|key| key.verify_strict(message, &signature).is_ok())
    }
}

/// An Ed25519 signing key. `Debug` shows only its public half.
#[derive(Clone)]
pub struct SecretKey(Secret);

#[derive(Clone)]
enum Secret {
    Real(SigningKey),
    StandIn { seed: [u8; 32], public: PublicKey },
}

impl SecretKey {
    /// The key with this seed.
    pub fn from_seed(seed: [u8; 32]) -> Self {
        if stand_in_keys::are_in_use() {
            return Self(Secret::StandIn { seed, public: PublicKey(stand_in_keys::public_half(&seed)) });
        }
        Self(Secret::Real(SigningKey::from_bytes(&seed)))
    }

    /// The public half.
    pub fn public(&self) -> PublicKey {
        match &self.0 {
            Secret::Real(key) => PublicKey(key.verifying_key().to_bytes()),
            Secret::StandIn { public, .. } => *public,
        }
    }

    fn seed(&self) -> &[u8; 32] {
        match &self.0 {
            Secret::Real(key) => key.as_bytes(),
            Secret::StandIn { seed, .. } => seed,
        }
    }

    /// An agent's own key. Deriving it lets one transaction create the agent, with no key file to lose.
    pub fn derive(&self, salt: &[u8]) -> Self {
        Self::from_seed(*Digest::of(&[b"rhizo agent key", self.seed(), salt]).as_bytes())
    }

    /// The X25519 secret that goes with [`PublicKey::for_encryption`].
    pub fn for_decryption(&self) -> [u8; 32] {
        match &self.0 {
            Secret::Real(key) => key.to_scalar_bytes(),
            Secret::StandIn { seed, .. } => *seed,
        }
    }

    /// Signs a TLS handshake, and nothing else.
    pub fn sign_handshake(&self, message: &[u8]) -> Option<[u8; 64]> {
        message.starts_with(&HANDSHAKE).then(|| self.sign(message))
    }

    pub(crate) fn sign(&self, message: &[u8]) -> [u8; 64] {
        match &self.0 {
            Secret::Real(key) => key.sign(message).to_bytes(),
            Secret::StandIn { public, .. } => stand_in_keys::signature(&public.0, message),
        }
    }
}

impl fmt::Debug for SecretKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SecretKey(for {})", self.public())
    }
}

/// Who sends or receives mail. Names are only for look-up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Identity {
    /// The home node.
    pub node: NodeId,
    /// The key that signs its mail.
    pub key: PublicKey,
}

impl Identity {
    /// A node, speaking for itself.
    pub fn of_node(node: NodeId) -> Self {
        Self { node, key: node }
    }

    /// Whether this is a node and not one of its agents.
    pub fn is_node(&self) -> bool {
        self.node == self.key
    }
}
