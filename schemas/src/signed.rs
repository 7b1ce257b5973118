//! Signed bytes, and the proof that they were checked.

use std::{
    collections::BTreeSet,
    marker::PhantomData,
    ops::Deref,
    sync::{Mutex, PoisonError},
};

use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{Digest, MAX_MAIL_BYTES, MeshId, PublicKey, Refusal, SecretKey, codec};

/// A record that names its mesh and the key that must have signed it.
pub trait Signable: Serialize + DeserializeOwned {
    /// Precedes the bytes under the signature, so that one kind of record never passes for another.
    const DOMAIN: &'static [u8];

    /// The mesh that it belongs to.
    fn mesh(&self) -> MeshId;

    /// The key that must have signed it.
    fn signer(&self) -> PublicKey;
}

/// Encoded bytes with a signature that nobody has checked yet. This is what is stored and resent.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(bound = "")]
pub struct Signed<T> {
    /// The exact bytes that were signed.
    #[serde(with = "serde_bytes")]
    pub bytes: Vec<u8>,
    /// Covers the domain tag and the bytes.
    #[serde(with = "serde_bytes")]
    pub signature: [u8; 64],
    #[serde(skip)]
    record: PhantomData<fn() -> T>,
}

impl<T: Signable> Signed<T> {
    /// Encodes and signs a record.
    pub fn new(record: &T, key: &SecretKey) -> Self {
        let bytes = codec::encode(record);
        let signature = key.sign(&[T::DOMAIN, &bytes].concat());
        Self::from_parts(bytes, signature)
    }

    /// Puts stored parts back together.
    pub fn from_parts(bytes: Vec<u8>, signature: [u8; 64]) -> Self {
        Self { bytes, signature, record: PhantomData }
    }

    /// What the bytes claim, unchecked.
    pub fn claim(&self) -> Result<T, Refusal> {
        codec::decode(&self.bytes, MAX_MAIL_BYTES)
    }

    /// Mail rule 1: the signature verifies, and the record is of this mesh.
    pub fn verify(self, mesh: MeshId) -> Result<Verified<T>, Refusal> {
        self.verify_unless(false, mesh)
    }

    fn verify_unless(self, known_good: bool, mesh: MeshId) -> Result<Verified<T>, Refusal> {
        let record = self.claim()?;
        if !known_good && !record.signer().signed(&[T::DOMAIN, &self.bytes].concat(), &self.signature) {
            return Err(Refusal::BadSignature);
        }
        if record.mesh() != mesh {
            return Err(Refusal::WrongMesh);
        }
        Ok(Verified { signed: self, record })
    }

    /// Names these very bytes and this very signature.
    pub fn digest(&self) -> Digest {
        Digest::of(&[T::DOMAIN, &self.bytes, &self.signature])
    }
}

/// Verifies the records of one mesh. It remembers the latest good ones, so one that is sent again costs only a hash.
pub struct Verifier {
    mesh: MeshId,
    /// The newer digests, and the older ones that are forgotten when those fill up.
    good: Mutex<[BTreeSet<Digest>; 2]>,
}

impl Verifier {
    const GENERATION: usize = 4096;

    /// One that remembers nothing yet.
    pub fn new(mesh: MeshId) -> Self {
        Self { mesh, good: Mutex::default() }
    }

    /// Gives what [`Signed::verify`] would.
    pub fn verify<T: Signable>(&self, signed: Signed<T>) -> Result<Verified<T>, Refusal> {
        let digest = signed.digest();
        let good = || self.good.lock().unwrap_or_else(PoisonError::into_inner);
        let known_good = good().iter().any(|digests| digests.contains(&digest));
        let verified = signed.verify_unless(known_good, self.mesh)?;
        let [newer, older] = &mut *good();
        if newer.insert(digest) && newer.len() == Self::GENERATION {
            *older = std::mem::take(newer);
        }
        Ok(verified)
    }
}

/// A record whose signature is good: it was checked, or it has just been made with the right key.
#[derive(Clone, Debug)]
pub struct Verified<T> {
    signed: Signed<T>,
    record: T,
}

impl<T: Signable> Verified<T> {
    /// Signs a record. The key is the one that it names, so verifying it could show nothing more.
    pub fn sign(record: T, key: &SecretKey) -> Result<Self, Refusal> {
        let signed = Signed::new(&record, key);
        if signed.bytes.len() > MAX_MAIL_BYTES {
            return Err(Refusal::TooLarge);
        }
        if record.signer() != key.public() {
            return Err(Refusal::BadSignature);
        }
        Ok(Self { signed, record })
    }
}

impl<T> Verified<T> {
    /// The bytes and signature that were checked.
    pub fn signed(&self) -> &Signed<T> {
        &self.signed
    }
}

impl<T> Deref for Verified<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.record
    }
}
