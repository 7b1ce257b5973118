//! What the simulator itself saw: at the operator's side, on the wire, and around each executor and tool.

use std::time::Duration;

use rhizo_actors::ports::{CallRefused, CallSeen, ExtensionSeen, HandlerCall, SessionSeen, TokenCount, WaitSeen};
use rhizo_schemas::{Approval, Decision, Digest, Error, Kind, TaskId, TaskReport};
use serde_json::Value;

use crate::{FaultKind, Violation, dice::FaultId};

#[derive(Clone, Debug)]
pub(crate) struct Seen {
    pub(crate) at: Duration,
    /// `None` for what belongs to no node.
    pub(crate) node: Option<usize>,
    pub(crate) what: What,
}

#[derive(Clone, Debug)]
pub(crate) enum What {
    Fault(FaultId, String),
    Down,
    Up,
    /// The node's disk was replaced by a backup. Until then it knew these nodes to be revoked.
    Restored {
        revoked: Vec<String>,
    },
    /// The operator is about to send a task.
    Asked {
        number: usize,
        to: String,
        input: Value,
    },
    /// The node said that the task is on disk.
    Acknowledged {
        number: usize,
        task: TaskId,
    },
    /// The operator learnt how it ended, or why it was refused.
    Answered {
        number: usize,
        answer: Result<TaskReport, Error>,
    },
    /// The operator is about to send a signal. It is seen again once it is on disk.
    Signalled(SignalSeen, bool),
    /// A node put mail on the wire for the first time.
    Posted {
        to: usize,
        kind: Kind,
        task: TaskId,
    },
    /// A frame was sent. Only the trace's hash needs it.
    Frame(#[expect(dead_code, reason = "the hash reads it through `Debug`")] Digest),
    Started(SessionSeen),
    Parked(TaskId),
    Wait(WaitSeen),
    Returned {
        task: TaskId,
        agent: String,
        from: String,
        note: bool,
        result: Result<Value, Error>,
    },
    /// A model was sent a request, for which its provider will bill these tokens. It may generate `most`.
    ModelAsked {
        task: TaskId,
        agent: String,
        provider: usize,
        tokens: TokenCount,
        dollars: f64,
        most: u32,
        /// How many messages the request has, unless the model's window could have had them summarised.
        messages: Option<usize>,
    },
    /// The provider refused the task's latest request, and bills nothing. It may ask for a `wait`.
    ModelRefused {
        task: TaskId,
        provider: usize,
        wait: Option<Duration>,
    },
    /// The person answered.
    Decided(Approval, Decision),
    ProcessStarted {
        task: TaskId,
        handle: String,
    },
    ProcessKilled(String),
    /// Nothing holds it any more.
    ProcessGone(String),
    /// Where there are processes: a model was sent these results of its calls, and these notes.
    Prompted {
        results: String,
        notes: Vec<String>,
    },
    /// The workspace that was made for this task is wanted by a session.
    Acquiring(TaskId),
    Released(TaskId),
    /// A `mesh.merge` has begun to make this workspace.
    Merging(TaskId),
    /// An extension has run. It is seen again once its commit is acknowledged.
    Extension(ExtensionSeen, bool),
    /// The hook with this id has taken an event.
    Notified {
        hook: String,
        event: Value,
    },
    /// All work has ended, and its sessions have had time to.
    Settled,
    /// A handler has made a call, which may be answered from its record.
    HandlerAsked(HandlerCall),
    HandlerTold(HandlerCall, Result<Value, Error>),
    /// A tool was executed.
    Called(CallSeen),
    CallEnded(CallSeen, Result<Value, Error>),
    /// A call has ended with an error, and its tool has had no effect in this run of its task.
    Refused(CallRefused),
    /// A fault has led the run beyond its recording.
    NotCovered(String),
    /// Something was wrong on sight.
    Broken(Violation),
}

impl What {
    /// Whether this may have cut sessions off.
    pub(crate) fn is_upset(&self) -> bool {
        matches!(self, Self::Down) || matches!(self, Self::Fault(id, _) if id.kind == FaultKind::Panic)
    }
}

#[derive(Clone, Debug)]
pub(crate) struct SignalSeen {
    pub(crate) task: TaskId,
    pub(crate) name: String,
    pub(crate) value: Value,
    /// Its idempotency key.
    pub(crate) key: String,
}

/// `name`, from `name` or `name@node`.
pub(crate) fn bare(label: &str) -> &str {
    label.split('@').next().unwrap_or(label)
}
