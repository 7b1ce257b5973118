//! The event log's entries.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    ApprovalEnd, ApprovalId, CallSummary, Compensation, Error, MailId, Name, Outcome, PassReport, Refusal, SessionId,
    TaskId, Timestamp, Usage,
};

/// Something that happened on a node. It is committed together with the change that it describes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Event {
    /// Its place in the node's log.
    pub seq: u64,
    /// When it happened.
    pub at: Timestamp,
    /// The root of the tree of tasks that it belongs to.
    pub root: Option<TaskId>,
    /// The task or note that it concerns.
    pub task: Option<TaskId>,
    /// What happened.
    #[serde(flatten)]
    pub kind: EventKind,
}

impl Event {
    /// Puts a stored event back together.
    pub fn new(seq: u64, at: Timestamp, root: Option<TaskId>, task: Option<TaskId>, kind: EventKind) -> Self {
        Self { seq, at, root, task, kind }
    }
}

/// What happened. Later releases add kinds, and fields to these.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "event", rename_all = "snake_case")]
#[non_exhaustive]
pub enum EventKind {
    /// A task was sent from this node, or arrived from another.
    TaskOpened {
        /// Its sender.
        from: String,
        /// Its recipient.
        to: String,
        /// The task or note whose session sent it.
        parent: Option<TaskId>,
        /// The start of its input.
        preview: String,
    },
    /// A note was sent from this node, or arrived from another.
    NoteOpened {
        /// Its sender.
        from: String,
        /// Its recipient.
        to: String,
        /// The task or note whose session sent it.
        parent: Option<TaskId>,
        /// The start of its text.
        preview: String,
    },
    /// Another node reported that the task arrived.
    TaskAccepted {},
    /// An agent began to work on it.
    SessionStarted {
        /// The agent.
        agent: Name,
        /// Its session.
        session: SessionId,
        /// Whether it had begun before, and was cut off or parked.
        resumed: bool,
    },
    /// It waits for its turn in a keyed session.
    TaskInLine {
        /// The task whose turn it is.
        behind: TaskId,
    },
    /// It has begun a durable wait: a sleep, the backoff of a step, or a wait for a signal.
    WaitBegan {
        /// The name of the signal.
        signal: Option<String>,
        /// When the wait ends at the latest.
        until: Option<Timestamp>,
    },
    /// It was sent a signal.
    SignalArrived {
        /// The signal's name.
        name: String,
        /// The signal's sender.
        from: String,
    },
    /// A step failed, and will be tried again.
    StepRetried {
        /// The step's name.
        step: String,
        /// How the try failed.
        error: Error,
    },
    /// One of its compensations has ended.
    CompensationEnded(Compensation),
    /// Its session crashed.
    SessionCrashed {
        /// What the crash said.
        reason: String,
    },
    /// The sender's ledger settled the task's one outcome.
    TaskEnded {
        /// How it ended.
        outcome: Outcome,
        /// Why it did not complete.
        error: Option<Error>,
    },
    /// Work ended that no sender on this node waits for: a note, or another node's task.
    WorkEnded {
        /// How it ended.
        outcome: Outcome,
        /// Why it did not complete.
        error: Option<Error>,
    },
    /// A reply came after the task had ended.
    LateReply {
        /// What it reported.
        outcome: Outcome,
    },
    /// The operator paused a root task.
    Paused {},
    /// The operator resumed a root task.
    Resumed {},
    /// Mail, or a membership record, had no effect.
    MailRefused {
        /// The id that it claimed.
        mail: Option<MailId>,
        /// The rule that it broke.
        reason: Refusal,
    },
    /// A call with effects was recorded and about to run.
    CallStarted {
        /// The operation.
        operation: String,
    },
    /// A call with effects ended, or any call was refused.
    CallEnded(CallSummary),
    /// A run of JavaScript ended.
    PassEnded(PassReport),
    /// A call waits for a person.
    ApprovalAsked {
        /// The approval.
        approval: ApprovalId,
        /// The operation.
        operation: String,
    },
    /// It waits no longer, or did not have to.
    ApprovalEnded {
        /// The approval.
        approval: ApprovalId,
        /// The operation.
        operation: String,
        /// How it ended.
        end: ApprovalEnd,
        /// The id of the saved rule that allowed it.
        rule: Option<String>,
    },
    /// A session started a background process.
    ProcessStarted {
        /// What the session calls it.
        handle: String,
    },
    /// It ended by itself, was killed, or died with its node.
    ProcessEnded {
        /// What the session calls it.
        handle: String,
        /// Null unless it ended by itself.
        exit_code: Option<i32>,
    },
    /// A command has ended, and this is what it wrote.
    ProcessOutput {
        /// The start of the command, or the handle of a background process.
        command: String,
        /// Its code.
        exit_code: i32,
        /// The last 2 KiB of its standard output.
        stdout: String,
        /// The last 2 KiB of its standard error.
        stderr: String,
        /// Both streams as they were printed, without colour codes. Of more than 8 KiB, the middle is cut and marked.
        #[serde(default)]
        output: String,
        /// Whether Rhizo stopped it, since its task or its call was cancelled.
        #[serde(default)]
        stopped: bool,
        /// The `id` of the transcript's call that ran it.
        #[serde(default)]
        model_call: Option<String>,
    },
    /// The operator gave a running model a note.
    Steered {
        /// The start of it.
        preview: String,
    },
    /// An extension threw, was stopped or could not be loaded. Nothing of that run took effect but its calls of `files`.
    ExtensionFailed {
        /// Its name.
        extension: String,
        /// What it was called for.
        hook: String,
        /// What went wrong.
        error: Error,
    },
    /// An extension wrote to `console`, or put a notice in the inbox.
    ExtensionSaid {
        /// Its name.
        extension: String,
        /// Its words.
        text: String,
    },
    /// An extension sent a session a note.
    ExtensionNoted {
        /// Its name.
        extension: String,
        /// The start of it.
        preview: String,
    },
    /// A schedule sent this task.
    ScheduleRan {
        /// The schedule's name.
        schedule: String,
        /// When the run was due. For runs that were missed, it is the first of them.
        due: Timestamp,
    },
    /// A schedule was due, and sent no task.
    ScheduleSkipped {
        /// The schedule's name.
        schedule: String,
        /// When the run was due.
        due: Timestamp,
        /// Why it did not start.
        reason: String,
    },
    /// Changed settings took effect.
    FleetChanged {},
    /// The JavaScript engine failed. The script's author is told only that it did.
    EngineFault {
        /// The build of the engine.
        engine: String,
        /// What went wrong.
        detail: String,
    },
    /// A module, such as an MCP server, could not be loaded, or not all of it.
    ModuleWarning {
        /// Its id.
        module: String,
        /// What went wrong.
        message: String,
    },
    /// A model answered.
    ModelResponded {
        /// What the request used.
        usage: Usage,
        /// Which of its agent's models it was.
        #[serde(default)]
        model: Option<String>,
        /// The tools that it called.
        calls: Vec<String>,
        /// The response's place in its conversation. A summary has none.
        #[serde(default)]
        turn: Option<u32>,
    },
    /// An outside agent's run was charged, or a model request that gave no response.
    ModelCharged {
        /// What it used, or may have.
        usage: Usage,
    },
    /// A session's conversation was replaced by a summary.
    Compacted {},
    /// A model request failed and will be sent again.
    ModelRetried {
        /// Why it failed.
        reason: String,
        /// The earliest that it is sent again.
        #[serde(default)]
        until: Option<Timestamp>,
    },
    /// A session goes on with another of its agent's models.
    ModelChanged {
        /// The model that it now asks.
        model: String,
        /// How the one before failed.
        reason: String,
    },
    /// A model was told what was wrong with its response, or that it is repeating itself.
    ModelCorrected {
        /// What it was told.
        note: String,
    },
    /// An outside agent said or did something.
    OutsideOutput {
        /// Its words, or the title of its tool call.
        text: String,
    },
    /// A session was given a folder of its own to work in.
    WorkspaceLeased {
        /// Where that is.
        folder: String,
        /// The branch of a worktree.
        branch: Option<String>,
        /// What its user should know.
        warning: Option<String>,
    },
    /// Its folder could not be made or set up, so its agent did not start.
    WorkspaceFailed {
        /// Why not.
        error: Error,
    },
    /// It has given the folder back, and a worktree's changes are on its branch.
    WorkspaceReleased {
        /// Why they could not be committed. They are still in the folder.
        problem: Option<String>,
    },
    /// It has merged the work of several worktrees in a new one.
    WorktreesMerged {
        /// The id by which the new worktree is given to a task.
        workspace: TaskId,
        /// Its branch.
        branch: String,
        /// How many of its files have conflicts to settle.
        conflicts: u32,
    },
    /// An agent joined.
    AgentAdded {
        /// Its name.
        agent: Name,
        /// Who spawned it, if it is not of the fleet.
        creator: Option<Name>,
        /// The session that spawned it.
        session: Option<SessionId>,
    },
    /// An agent left.
    AgentRemoved {
        /// Its name.
        agent: Name,
    },
    /// A node's connection, its request to join or one of its frames was refused. With refused mail, at most 600 are logged in a minute.
    NodeRefused {
        /// Its key, if that is known.
        node: Option<crate::NodeId>,
        /// Why.
        reason: Refusal,
    },
    /// A newer roster took effect.
    RosterChanged {
        /// Its epoch.
        epoch: u32,
        /// Its nodes.
        nodes: Vec<Name>,
    },
    /// The node's state was found to be restored from a backup. Open work is held until the operator accepts that.
    RollbackNoticed {
        /// What showed it.
        evidence: String,
    },
    /// The operator has accepted that, and nothing is held for it any more.
    RollbackAccepted {},
}
