//! Why mail was not admitted. Variant order is the wire format.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::ErrorCode;

/// The mail rule or limit that a mail broke.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema, thiserror::Error)]
#[non_exhaustive]
pub enum Refusal {
    /// It cannot be decoded, or its parts do not fit its kind.
    #[error("it is malformed")]
    Malformed,
    /// It is of a format version that this release does not read.
    #[error("its format version is unknown")]
    UnknownFormat,
    /// It is over the size limit.
    #[error("it is larger than 1 MiB")]
    TooLarge,
    /// Rule 1.
    #[error("its signature does not verify")]
    BadSignature,
    /// Rule 1.
    #[error("it belongs to another mesh")]
    WrongMesh,
    /// Rule 2.
    #[error("its recipient is not an agent of this node")]
    WrongRecipient,
    /// Rule 3.
    #[error("its id was already used for other mail")]
    IdReused,
    /// Rule 3.
    #[error("it has expired by the receiving node's clock")]
    Expired,
    /// Rule 4. The sender's membership may still be on its way.
    #[error("its sender is not a known member")]
    UnknownSender,
    /// Rule 4.
    #[error("its sender is no longer a member")]
    FormerSender,
    /// Rule 4.
    #[error("its sender may not address this agent")]
    NotAddressable,
    /// Rule 5.
    #[error("its reply address is not its sender's own")]
    BadReplyAddress,
    /// Rule 6.
    #[error("it answers no task that its recipient sent")]
    UnknownTask,
    /// Rule 6.
    #[error("the task was not sent to this replier")]
    WrongReplier,
    /// Rule 7.
    #[error("a node may only report its own end of a task as undeliverable")]
    BadSystemMail,
    /// Rule 8.
    #[error("only a task's sender or this node's operator may cancel it")]
    WrongCanceller,
    /// The recipient has as many open tasks and notes as it may.
    #[error("its recipient's mailbox is full")]
    MailboxFull,
    /// The chain of ancestors is too long.
    #[error("it is nested too deeply")]
    TooDeep,
    /// Its root has used up its tasks or notes.
    #[error("its root task has sent too many")]
    TooMany,
    /// A node connected that the roster does not list.
    #[error("the mesh does not know this node")]
    UnknownNode,
    /// A node connected that the roster lists no longer.
    #[error("this node was revoked")]
    RevokedNode,
    /// Another node has joined with that ticket.
    #[error("the ticket has been used")]
    TicketUsed,
    /// A ticket is past its time, or was never issued.
    #[error("the ticket has expired")]
    TicketExpired,
    /// A node wanted to join under another's name.
    #[error("another node has that name")]
    NameTaken,
    /// A frame came through a broker unencrypted.
    #[error("it sent mail through NATS unencrypted, as the first release does; upgrade Rhizo on that node")]
    ClearText,
    /// It has overtaken the mail that it must follow.
    #[error("an earlier mail of its sender has yet to arrive")]
    Overtook,
    /// Rule 9.
    #[error("only a task's sender or this node's operator may signal it")]
    WrongSignaller,
    /// A task has been sent all the signals that it may have.
    #[error("its task has had too many signals")]
    TooManySignals,
    /// A task would wait for its turn in a keyed session, whose own task waits for it.
    #[error("it would wait for its turn in a session that is waiting for it")]
    OwnSession,
}

impl Refusal {
    /// Whether the same bytes may be admitted later, so that another node should send them again.
    pub fn is_temporary(self) -> bool {
        matches!(self, Self::UnknownSender | Self::MailboxFull | Self::Overtook)
    }

    /// The code that the sender sees.
    pub fn code(self) -> ErrorCode {
        match self {
            Self::MailboxFull | Self::TooManySignals => ErrorCode::MailboxFull,
            Self::TooDeep => ErrorCode::DepthExceeded,
            Self::TooMany => ErrorCode::BudgetExceeded,
            Self::Expired => ErrorCode::DeadlineExceeded,
            Self::WrongRecipient => ErrorCode::Undeliverable,
            _ => ErrorCode::MailRejected,
        }
    }
}
