//! The data that Rhizo stores, signs and shows: ids, mail, events, error codes and the fleet file.
//!
//! Nothing here does I/O or knows of a runtime. Programs should depend on `rhizo`, which re-exports
//! the stable part; the rest of this crate may change in any release.

mod approval;
mod codec;
mod error;
mod event;
pub mod fleet;
mod frame;
mod greeting;
mod id;
mod key;
mod live;
mod mail;
mod manifest;
mod membership;
mod name;
pub mod recording;
mod refusal;
mod report;
mod retry;
mod rollback;
pub mod scenario;
mod signed;
mod stand_in_keys;
mod task;
pub mod text;
mod time;
mod transcript;

pub use approval::{Approval, ApprovalEnd, ApprovalId, ApprovalKind, Decision, Review};
pub use error::{Error, ErrorCode};
pub use event::{Event, EventKind};
pub use frame::{Ack, Frame, Item, MAX_FRAME_BYTES, Verdict};
pub use greeting::{Enrolment, Greeting, MAX_GREETING_BYTES, Ticket};
pub use id::{Digest, MailId, SessionId, TaskId};
pub use key::{Identity, MeshId, NodeId, PublicKey, SecretKey};
pub use live::{Doing, Live, LiveVersion, OpenCall, OpenResponse, summary_of_input};
pub use mail::{
    Address, After, Budget, Envelope, Kind, Link, MAX_CHAIN, MAX_MAIL_BYTES, Options, Remarks, Share, SignalOptions,
};
pub use manifest::{Capability, Manifest, ManifestTool};
pub use membership::{MemberRecord, Roster, RosterNode};
pub use name::Name;
pub use refusal::Refusal;
pub use report::{CallSummary, CallVerdict, PassReport, PassStatus};
pub use retry::Retry;
pub use rollback::{CatchUp, CatchUpStep, Mark};
pub use signed::{Signable, Signed, Verified, Verifier};
pub use stand_in_keys::StandInKeys;
pub use task::{Compensation, CompensationOutcome, Outcome, Spend, TaskOptions, TaskReport, Usage};
pub use time::Timestamp;
pub use transcript::{Image, Message, ModelResponse, TokenCount, ToolCall};

/// The ledger's migrations, oldest first. A released one is never edited.
pub const MIGRATIONS: &[&str] = &[
    include_str!("../sql/0001_ledger.sql"),
    include_str!("../sql/0002_safety.sql"),
    include_str!("../sql/0003_durable.sql"),
    include_str!("../sql/0004_recording.sql"),
    include_str!("../sql/0005_unattended.sql"),
    include_str!("../sql/0006_counts.sql"),
];
