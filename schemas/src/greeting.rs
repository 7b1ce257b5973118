//! How a node gets into a mesh, and what two nodes say before any frame.

use std::{fmt, str::FromStr};

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use serde::{Deserialize, Serialize};

use crate::{
    Digest, Error, ErrorCode, MeshId, NodeId, PublicKey, Refusal, Roster, RosterNode, SecretKey, Signable, Signed,
    Timestamp, codec,
};

/// The most bytes in a greeting or its answer: room for a roster of a thousand nodes.
pub const MAX_GREETING_BYTES: usize = 256 * 1024;

const PREFIX: &str = "rhizo-ticket-";
const MAX_TICKET_BYTES: usize = 4096;
const CHECK_BYTES: usize = 4;

/// Lets one node join, once. It is a key of its own, so the ledger and the network see only its public half.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ticket {
    /// The mesh.
    pub mesh: MeshId,
    /// The node that takes it.
    pub node: NodeId,
    /// Where that listens. None means that it is reached through a broker.
    pub addresses: Vec<String>,
    /// For a message. The node goes by its own record.
    pub expires: Timestamp,
    /// The secret.
    pub seed: [u8; 32],
}

impl Ticket {
    /// Asks for this node to be let in.
    pub fn enrol(&self, node: RosterNode) -> Signed<Enrolment> {
        let key = SecretKey::from_seed(self.seed);
        Signed::new(&Enrolment { mesh: self.mesh, ticket: key.public(), node }, &key)
    }
}

impl fmt::Display for Ticket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let bytes = codec::encode(self);
        write!(
            f,
            "{PREFIX}{}",
            BASE64_URL_SAFE_NO_PAD.encode([&bytes, &Digest::of(&[&bytes]).as_bytes()[..CHECK_BYTES]].concat())
        )
    }
}

impl fmt::Debug for Ticket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Ticket(for {})", self.mesh)
    }
}

impl FromStr for Ticket {
    type Err = Error;

    /// Mail and chat programs break long lines, so white space does not count.
    fn from_str(text: &str) -> Result<Self, Error> {
        let read = || {
            let text: String = text.chars().filter(|it| !it.is_whitespace()).take(2 * MAX_TICKET_BYTES).collect();
            let bytes = BASE64_URL_SAFE_NO_PAD.decode(text.strip_prefix(PREFIX)?).ok()?;
            let (bytes, check) = bytes.split_last_chunk::<CHECK_BYTES>()?;
            Digest::of(&[bytes]).as_bytes().starts_with(check).then(|| codec::decode(bytes, MAX_TICKET_BYTES).ok())?
        };
        let message = "that is not a whole ticket of this version; copy all that `rhizo node invite` prints";
        read().ok_or_else(|| Error::new(ErrorCode::InvalidInput, message))
    }
}

/// A node's request to join, signed with a [`Ticket`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Enrolment {
    /// The mesh.
    pub mesh: MeshId,
    /// The ticket's public half.
    pub ticket: PublicKey,
    /// What the roster is to say.
    pub node: RosterNode,
}

impl Signable for Enrolment {
    const DOMAIN: &'static [u8] = b"rhizo enrolment\0";

    fn mesh(&self) -> MeshId {
        self.mesh
    }

    fn signer(&self) -> PublicKey {
        self.ticket
    }
}

/// The first message of a connection, and its answer.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Greeting {
    /// From a node of the mesh.
    Hello {
        /// Its latest, which may be the first that lists it.
        roster: Signed<Roster>,
        /// Where it listens now.
        addresses: Vec<String>,
    },
    /// From one that wants to be.
    Join(Signed<Enrolment>),
    /// The answer to either.
    Welcome(Signed<Roster>),
    /// The other answer. A node that was revoked gets the roster that proves it.
    Refused(Refusal, Option<Signed<Roster>>),
}

impl Greeting {
    /// The bytes to transmit.
    pub fn encode(&self) -> Vec<u8> {
        codec::encode(self)
    }

    /// Reads bytes from anyone, in bounded memory.
    pub fn decode(bytes: &[u8]) -> Result<Self, Refusal> {
        codec::decode(bytes, MAX_GREETING_BYTES)
    }
}
