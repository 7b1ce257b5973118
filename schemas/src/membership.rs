//! Who belongs to a mesh: the owner vouches for nodes, and each node for its agents.

use serde::{Deserialize, Serialize};

use crate::{Identity, MeshId, Name, NodeId, PublicKey, Signable};

/// The nodes of a mesh, signed by its owner.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Roster {
    /// The owner's key.
    pub mesh: MeshId,
    /// Rises with each change. An older roster never replaces a newer one.
    pub epoch: u32,
    /// The current nodes.
    pub nodes: Vec<RosterNode>,
}

/// One node of a [`Roster`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RosterNode {
    /// Its key.
    pub id: NodeId,
    /// What follows the `@` in `name@node`.
    pub name: Name,
    /// Where it listens, each as `host:port`. One that only dials out has none.
    pub addresses: Vec<String>,
}

impl RosterNode {
    /// One that does not listen.
    pub fn new(id: NodeId, name: Name) -> Self {
        Self { id, name, addresses: Vec::new() }
    }
}

impl Signable for Roster {
    const DOMAIN: &'static [u8] = b"rhizo roster\0";

    fn mesh(&self) -> MeshId {
        self.mesh
    }

    fn signer(&self) -> PublicKey {
        self.mesh
    }
}

/// One version of an agent's membership, signed by its home node.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MemberRecord {
    /// The mesh.
    pub mesh: MeshId,
    /// The agent.
    pub member: Identity,
    /// Rises with each change.
    pub version: u32,
    /// Its name on its node.
    pub name: Name,
    /// What other agents are told of it.
    pub description: String,
    /// Whether other nodes may address it.
    pub remote: bool,
    /// Whether it has left.
    pub removed: bool,
}

impl Signable for MemberRecord {
    const DOMAIN: &'static [u8] = b"rhizo member\0";

    fn mesh(&self) -> MeshId {
        self.mesh
    }

    fn signer(&self) -> PublicKey {
        self.member.node
    }
}
