//! What nodes send each other. Every item is signed, so a transport is trusted only to carry it.

use serde::{Deserialize, Serialize};

use crate::{
    CatchUp, Digest, Envelope, MAX_MAIL_BYTES, MemberRecord, MeshId, NodeId, PublicKey, Refusal, Roster, Signable,
    Signed, codec,
};

/// The most bytes in one encoded frame: room for a full mail behind a batch of small ones.
pub const MAX_FRAME_BYTES: usize = 2 * MAX_MAIL_BYTES;

/// One transmission.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Frame {
    /// Entries of an outbox.
    Items {
        /// Where to send the acknowledgement. It grants nothing, so it needs no proof.
        from: NodeId,
        /// The entries, oldest first.
        items: Vec<Item>,
    },
    /// The answer, sent once the items are committed.
    Ack(Signed<Ack>),
    /// From or for a node whose state was restored from a backup.
    CatchUp(Signed<CatchUp>),
}

impl Frame {
    /// The bytes to transmit.
    pub fn encode(&self) -> Vec<u8> {
        codec::encode(self)
    }

    /// Reads bytes from anyone, in bounded memory.
    pub fn decode(bytes: &[u8]) -> Result<Self, Refusal> {
        codec::decode(bytes, MAX_FRAME_BYTES)
    }
}

/// One entry of an outbox.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Item {
    /// A mail.
    Mail(Signed<Envelope>),
    /// A change to the mesh's nodes.
    Roster(Signed<Roster>),
    /// A change to a node's agents.
    Member(Signed<MemberRecord>),
}

impl Item {
    /// What an [`Ack`] calls it.
    pub fn digest(&self) -> Digest {
        match self {
            Self::Mail(signed) => signed.digest(),
            Self::Roster(signed) => signed.digest(),
            Self::Member(signed) => signed.digest(),
        }
    }

    /// The bytes to store.
    pub fn encode(&self) -> Vec<u8> {
        codec::encode(self)
    }

    /// Reads stored bytes.
    pub fn decode(bytes: &[u8]) -> Result<Self, Refusal> {
        codec::decode(bytes, MAX_FRAME_BYTES)
    }
}

/// A node's word on what it did with some items.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ack {
    /// The mesh.
    pub mesh: MeshId,
    /// The node that received them.
    pub node: NodeId,
    /// Each item's digest and fate.
    pub verdicts: Vec<(Digest, Verdict)>,
}

impl Signable for Ack {
    const DOMAIN: &'static [u8] = b"rhizo ack\0";

    fn mesh(&self) -> MeshId {
        self.mesh
    }

    fn signer(&self) -> PublicKey {
        self.node
    }
}

/// What became of an item.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Verdict {
    /// It is committed, now or by an earlier copy.
    Accepted,
    /// It had no effect.
    Refused(Refusal),
}
