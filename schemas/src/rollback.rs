//! What nodes tell each other so that one whose state was restored from a backup learns of it, and catches up.

use serde::{Deserialize, Serialize};

use crate::{Ack, Digest, MailId, MeshId, NodeId, PublicKey, Signable, TaskId, Timestamp, Verdict};

/// How far a node's ledger had come when it signed an [`Ack`]. A ledger that is shown a mark it never made is an earlier state.
///
/// An `Ack` can gain no field, so the mark is its last verdict, under a digest that no item has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mark {
    /// New at each start of the node.
    pub run: MailId,
    /// Counts the marks of that run.
    pub number: i64,
}

const MARK_TAG: &[u8; 8] = b"ack mark";

impl Mark {
    /// The mark as an entry of [`Ack::verdicts`].
    pub fn verdict(self) -> (Digest, Verdict) {
        let mut bytes = [0; 32];
        bytes[..8].copy_from_slice(MARK_TAG);
        bytes[8..24].copy_from_slice(self.run.as_bytes());
        bytes[24..].copy_from_slice(&self.number.to_be_bytes());
        (Digest::from_bytes(bytes), Verdict::Accepted)
    }

    /// The mark of an acknowledgement, if it has one.
    pub fn of(ack: &Ack) -> Option<Self> {
        let (digest, _) = ack.verdicts.last()?;
        let (run, number) = digest.as_bytes().strip_prefix(MARK_TAG)?.split_first_chunk()?;
        Some(Self { run: MailId::from_bytes(*run), number: i64::from_be_bytes(number.try_into().ok()?) })
    }
}

/// A restored node's request that a peer repeat what it has said, or that peer's answer.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CatchUp {
    /// The mesh.
    pub mesh: MeshId,
    /// The node that signs it.
    pub from: NodeId,
    /// The node that it is for.
    pub to: NodeId,
    /// Names the rollback.
    pub rollback: MailId,
    /// Which of the two it is.
    pub step: CatchUpStep,
}

/// The two halves of a [`CatchUp`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum CatchUpStep {
    /// Sent until it is answered.
    Request {
        /// The tasks that the peer has accepted and, as far as the restored ledger knows, not answered.
        awaited: Vec<TaskId>,
    },
    /// Sent once all that the peer has repeated is acknowledged.
    Answer {
        /// When the peer heard of the rollback. Mail that it made later is new.
        heard: Timestamp,
        /// The awaited tasks of which it has no record any more.
        forgotten: Vec<TaskId>,
    },
}

impl Signable for CatchUp {
    const DOMAIN: &'static [u8] = b"rhizo catch-up\0";

    fn mesh(&self) -> MeshId {
        self.mesh
    }

    fn signer(&self) -> PublicKey {
        self.from
    }
}
