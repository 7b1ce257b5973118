//! Where a simulation watches a node, and injects faults into it.

use futures_util::future::BoxFuture;
use rhizo_schemas::{Error, TaskId, fleet::Access};
use serde_json::Value;

/// The message of a panic that [`Probe::panics`] asked for.
pub const INJECTED: &str = "an injected fault";

/// An executor or a tool. It does nothing until it is polled.
pub type Running = BoxFuture<'static, Result<Value, Error>>;

/// A simulation's hold on one node.
pub trait Probe: Send + Sync {
    /// Runs before a batch begins whose commit need not wait for the disk.
    fn before_unsynced_batch(&self) {}

    /// Runs before a commit that changes something. An error fails that commit.
    fn before_commit(&self, is_synced: bool) -> Result<(), String>;

    /// Runs after that commit and before its effects. An error stops the node there.
    fn after_commit(&self) -> Result<(), String>;

    /// Whether this actor should panic instead of handling its next message.
    fn panics(&self, actor: ActorKind) -> bool;

    /// An actor has crashed.
    fn crashed(&self, reason: &str);

    /// Wraps each start of an executor.
    fn session(&self, session: SessionSeen, running: Running) -> Running;

    /// Wraps each execution of a tool, `mesh` included.
    fn call(&self, call: CallSeen, running: Running) -> Running;

    /// Wraps each call that a handler makes, whether it is executed or answered from the record.
    fn handler_call(&self, _call: HandlerCall, running: Running) -> Running {
        running
    }

    /// Is told of each call that ends without its tool: refused, unknown, or cut off by an earlier crash.
    fn refused(&self, _call: CallRefused) {}

    /// A task has begun to wait for a timer that is due after this long.
    fn timer(&self, _delay: std::time::Duration) {}

    /// Is told of each stage of a durable wait.
    fn wait(&self, _wait: WaitSeen) {}

    /// Whether a session that only waits should be parked at once, as it is on a crowded node.
    fn evicts(&self) -> bool {
        false
    }

    /// A task's session has been parked. The task starts again once one of its waits has ended.
    fn parked(&self, _task: TaskId) {}

    /// Is told of an extension's run before its commit, and again once that is acknowledged.
    fn extension(&self, run: &ExtensionSeen, is_committed: bool);
}

/// A sleep, a backoff or a wait for a signal.
#[derive(Clone, Debug)]
pub struct WaitSeen {
    /// The task that waits.
    pub task: TaskId,
    /// Names the wait within its task.
    pub key: String,
    /// How long the wait may take.
    pub delay: Option<std::time::Duration>,
    /// How far the wait has come.
    pub stage: WaitStage,
}

/// How far a durable wait has come. A restart takes it through the stages again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WaitStage {
    /// It is on its way to the ledger.
    Asked,
    /// The ledger has it as open.
    Committed,
    /// Its time has passed.
    Elapsed,
}

/// What one run of an extension was given, and what it asked for.
#[derive(Clone, Debug)]
pub struct ExtensionSeen {
    /// Its name.
    pub extension: String,
    /// The hash of the state that it was given.
    pub found: rhizo_schemas::Digest,
    /// The hash of the state that it leaves.
    pub left: rhizo_schemas::Digest,
    /// The timer that it was called for.
    pub fired: Option<String>,
    /// The timers that it sets, with their delays, and those that it clears.
    pub timers: Vec<(String, Option<std::time::Duration>)>,
}

/// The kinds of actor in a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ActorKind {
    /// The root of the tree.
    Node,
    /// The one SQLite writer.
    Ledger,
    /// The exchange with other nodes.
    Router,
    /// One member, while it has work.
    Agent,
    /// One member's outgoing mail and awaited replies.
    Mailbox,
    /// The work on one task.
    Session,
    /// One run of JavaScript.
    Pass,
    /// One session's background processes.
    Processes,
}

/// What an executor is given.
#[derive(Clone, Debug)]
pub struct SessionSeen {
    /// The task or note.
    pub task: TaskId,
    /// The one whose session sent it.
    pub parent: Option<TaskId>,
    /// Whether it is a note.
    pub note: bool,
    /// Who works on it.
    pub agent: String,
    /// Who it is told sent it.
    pub from: String,
    /// The key of its keyed session.
    pub session: Option<String>,
    /// The task in whose workspace it is to work.
    pub workspace: Option<TaskId>,
    /// The task that it goes on from.
    pub continues: Option<TaskId>,
    /// Its input.
    pub input: Value,
}

/// What a handler asks for.
#[derive(Clone, Debug)]
pub struct HandlerCall {
    /// The handler's task.
    pub task: TaskId,
    /// What it calls.
    pub operation: String,
    /// With what.
    pub input: Value,
    /// Whether the call is a named step.
    pub is_step: bool,
    /// Whether a resumed handler may have other effects before it repeats this call.
    pub is_movable: bool,
}

/// What a tool is given.
#[derive(Clone, Debug)]
pub struct CallSeen {
    /// The task that it is called for.
    pub task: TaskId,
    /// Its caller.
    pub agent: String,
    /// The call's idempotency key.
    pub key: String,
    /// The tool.
    pub operation: String,
    /// Its input.
    pub input: Value,
    /// The id of its module.
    pub module: String,
    /// The module whose grant that one shares.
    pub shared_grant: Option<String>,
    /// The grant that the tool needs.
    pub access: Access,
    /// Whether the tool is labelled replay-safe.
    pub replay_safe: bool,
    /// Whether it is the tool that waits for the disk before it acts, and not the call's start.
    pub announces_effects: bool,
    /// Whether it needs a person.
    pub confirm: bool,
    /// The name of the step that the call is a try of.
    pub step: Option<String>,
    /// The task whose work the call undoes.
    pub compensates: Option<TaskId>,
}

/// A call that has ended without its tool.
#[derive(Clone, Debug)]
pub struct CallRefused {
    /// The task that it was made for, or whose work it was to undo.
    pub task: TaskId,
    /// Its caller.
    pub agent: String,
    /// What was called.
    pub operation: String,
    /// Its input, or null if that could not be read.
    pub input: Value,
    /// What the caller is told.
    pub error: Error,
}
