//! The envelope. Field and variant order is the wire format: append, never reorder.

use serde::{Deserialize, Serialize};

use crate::{
    Compensation, Identity, MailId, MeshId, Name, Outcome, PublicKey, SessionId, Signable, Spend, TaskId, Timestamp,
};

/// The most bytes in one encoded envelope. Larger data belongs in files.
pub const MAX_MAIL_BYTES: usize = 1 << 20;

/// The most ancestors of one mail. It ends an exchange of notes, which the depth limit does not count.
pub const MAX_CHAIN: usize = 64;

/// One mail.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Envelope {
    /// The mesh that it is valid in.
    pub mesh: MeshId,
    /// Unique for its sender.
    pub id: MailId,
    /// Who signed it. The runtime fills this in.
    pub sender: Identity,
    /// Who it is for.
    pub recipient: Address,
    /// Where a task's reply goes. Other kinds have none.
    pub reply_to: Option<Address>,
    /// What it asks or tells.
    pub kind: Kind,
    /// The task that it opens, answers, signals or cancels. A note has an id of its own here.
    pub task: TaskId,
    /// The ancestors of a task or note, root first.
    pub chain: Vec<Link>,
    /// When it stops being deliverable. For a task this is the deadline.
    pub expires: Timestamp,
    /// What may be spent, or what was.
    pub budget: Budget,
    /// [`Options`], a reply's [`Remarks`] or [`SignalOptions`], as JSON text.
    pub options: String,
    /// JSON text: an input, a note's text, a signal's value, a result or an error.
    pub body: String,
}

impl Envelope {
    /// The root of the tree that a task or note belongs to.
    pub fn root(&self) -> TaskId {
        self.chain.first().map_or(self.task, |link| link.task)
    }

    /// The task or note whose session sent this one.
    pub fn parent(&self) -> Option<TaskId> {
        self.chain.last().map(|link| link.task)
    }
}

impl Signable for Envelope {
    const DOMAIN: &'static [u8] = b"rhizo mail\0";

    fn mesh(&self) -> MeshId {
        self.mesh
    }

    fn signer(&self) -> PublicKey {
        self.sender.key
    }
}

/// A member, and optionally one of its sessions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Address {
    /// The member.
    pub member: Identity,
    /// Its session.
    pub session: Option<SessionId>,
}

impl From<Identity> for Address {
    fn from(member: Identity) -> Self {
        Self { member, session: None }
    }
}

/// What a mail asks or tells.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    /// Asks for work and a reply.
    Task,
    /// Ends a task.
    Reply(Outcome),
    /// Tells something, and gets no reply.
    Note,
    /// Withdraws a task.
    Cancel,
    /// Gives an open task a named value.
    Signal,
}

/// One ancestor of a task or note.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Link {
    /// The ancestor.
    pub task: TaskId,
    /// Who worked on it. For display only.
    pub agent: Name,
    /// Whether it was a note.
    pub note: bool,
}

/// The accounting that a mail carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Budget {
    /// A cancel or a signal carries none.
    None,
    /// What a task or note may spend.
    Share(Share),
    /// What a task and its descendants spent.
    Settled(Spend),
}

/// The limits of a tree of tasks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Share {
    /// Levels of delegation below the root.
    pub depth: u32,
    /// Tasks below the root.
    pub tasks: u32,
    /// Notes.
    pub notes: u32,
    /// Agents spawned.
    pub agents: u32,
    /// Model requests.
    pub requests: u64,
    /// Model tokens.
    pub tokens: u64,
    /// Billionths of a US dollar, if limited.
    pub nano_usd: Option<u64>,
}

impl Share {
    /// The stricter of each pair of limits.
    pub fn clamp_to(self, other: Self) -> Self {
        Self {
            depth: self.depth.min(other.depth),
            tasks: self.tasks.min(other.tasks),
            notes: self.notes.min(other.notes),
            agents: self.agents.min(other.agents),
            requests: self.requests.min(other.requests),
            tokens: self.tokens.min(other.tokens),
            nano_usd: self.nano_usd.into_iter().chain(other.nano_usd).min(),
        }
    }
}

/// How a task is to be run. JSON, so that it can grow without a new wire format.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Options {
    /// The body is JavaScript to run with the recipient's tools. Only the node's own operator may ask.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub exec: bool,
    /// The earlier task, of the same sender and recipient, whose session this one goes on with.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub continues: Option<TaskId>,
    /// Cancels that task if it is still open.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub interrupt: bool,
    /// A JSON Schema that the result must fit.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub schema: Option<serde_json::Value>,
    /// The billionths of a US dollar that it and its descendants may spend.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub nano_usd: Option<u64>,
    /// The task whose workspace it is to work in. Only a sender on the same node may ask.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub workspace: Option<TaskId>,
    /// The method that the operator has chosen for it, in place of its agent's.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub method: Option<String>,
    /// The key of the session that it takes its turn in.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub session: Option<String>,
    /// The task of that session that was still on its way to the other node.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub after: Option<After>,
    /// The task whose compensations this note runs. Only the ledger writes such a note.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub compensates: Option<TaskId>,
}

/// An earlier mail of the same sender. A mail that names one waits until that has arrived, or has expired.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct After {
    /// The earlier mail.
    pub mail: MailId,
    /// When the earlier mail expires.
    pub expires: Timestamp,
}

/// What a signal says beside its value, in the place of [`Options`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SignalOptions {
    /// The signal's name.
    pub name: String,
    /// For another node: the signal before it, or else its task.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub after: Option<After>,
}

/// What a reply says beside its result, in the place of [`Options`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Remarks {
    /// The git branch that holds the work.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub branch: Option<String>,
    /// The part of the task's share that does not come back, since work that outlives the task may still spend it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kept: Option<Spend>,
    /// How the task's compensations ended.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub compensations: Vec<Compensation>,
}
