//! The scenario file that `rhizo sim` runs. An unknown key is an error: a misspelt check would pass unseen.

use std::{collections::BTreeMap, fmt, num::NonZeroU32};

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{
    Name, Outcome,
    fleet::{Access, Moment, Span},
};

/// A Rhizo simulation scenario. Paths start at this file.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ScenarioFile {
    /// The fleet file.
    pub fleet: String,
    /// The fleet file of a second version, as which nodes are restarted while they have open tasks.
    pub upgrade: Option<String>,
    /// A file from `rhizo sim --from`, which answers for all models and tools, and for the person.
    pub recording: Option<String>,
    /// A hash of each part of the fleet file that only real tools obey, as it was when the recording was made.
    #[serde(default)]
    pub recorded_settings: BTreeMap<String, String>,
    /// Each node's agents. The first node owns the mesh, and hosts any agent not listed.
    #[serde(default)]
    #[schemars(with = "BTreeMap<Name, Vec<String>>")]
    pub nodes: IndexMap<Name, Vec<String>>,
    /// Folders of extensions. Each is active for every agent, with all that it declares.
    #[serde(default)]
    pub extensions: Vec<String>,
    /// What the operator asks.
    #[serde(default)]
    pub tasks: Vec<TaskTable>,
    /// The kinds of fault that seeds draw. Default: all.
    pub random_faults: Option<Vec<FaultKind>>,
    /// The kinds that are left out of those.
    #[serde(default)]
    pub skip_faults: Vec<FaultKind>,
    /// Has them strike for so long from the start. Default: throughout the run.
    pub fault_window: Option<Span>,
    /// How soon after the last fault or long timer all work must end. Default "1h".
    pub settle: Option<Span>,
    /// Lets the fleet's schedules run for so long, such as "7d". Default: they do not run.
    pub schedules_for: Option<Span>,
    /// Faults at given times.
    #[serde(default)]
    pub faults: Vec<FaultTable>,
    /// Stand-ins for tools, by name.
    #[serde(default)]
    pub tools: BTreeMap<String, ToolStubTable>,
    /// Stand-ins for models, by their agent's name.
    #[serde(default)]
    pub models: BTreeMap<String, ModelStubTable>,
    /// What the stubs' scripts find in `task.state` at the start of each run. Default: an empty table.
    pub state: Option<Value>,
    /// What must hold in every run, or happen in some.
    #[serde(default)]
    pub expect: Vec<ExpectTable>,
}

/// A task from the operator.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct TaskTable {
    /// Who gets it. Default: the fleet's entry.
    pub to: Option<String>,
    /// Its input. Default: "".
    pub input: Option<Value>,
    /// When it is sent. Default: at once.
    pub at: Option<Moment>,
    /// Its deadline.
    pub timeout: Option<Span>,
    /// The key of its keyed session.
    pub session: Option<String>,
    /// The signals that the operator sends it.
    pub signals: Vec<SignalTable>,
    /// When the operator cancels it.
    pub cancel_at: Option<Moment>,
    /// How many such tasks. Default 1.
    pub count: Option<NonZeroU32>,
    /// What it must give whenever it completes.
    pub result: Option<Value>,
    /// The outcomes that it may have. Default: `completed` without random faults, and any with them.
    pub outcomes: Option<Vec<Outcome>>,
}

/// A signal from the operator.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SignalTable {
    /// When it is sent. Default: as soon as its task is.
    pub at: Option<Moment>,
    /// Its name.
    pub name: String,
    /// Its value. Default: null.
    #[serde(default)]
    pub value: Value,
}

/// A kind of fault.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum FaultKind {
    /// A frame between nodes is lost.
    Loss,
    /// A link stalls for up to 3 s.
    Delay,
    /// A frame arrives twice.
    Duplication,
    /// A frame is overtaken by later ones.
    Reordering,
    /// One direction of a link is cut for a while.
    Partition,
    /// A node's clock steps, forward or back.
    ClockSkew,
    /// A node is killed, and started again.
    Crash,
    /// A node is killed just before a commit.
    CrashBeforeCommit,
    /// A node is killed just after a commit.
    CrashAfterCommit,
    /// A commit fails, as on a full disk.
    FailedCommit,
    /// An actor panics.
    Panic,
    /// An agent is removed.
    RemoveAgent,
    /// A node is dropped from the roster.
    RevokeNode,
    /// A node is added to the roster.
    JoinNode,
    /// A hostile member sends mail, an acknowledgement or a record that it has no right to.
    ForgedMail,
    /// It sends another's mail with a changed body.
    AlteredMail,
    /// It sends a frame that it overheard, again.
    ReplayedMail,
    /// It sends a task of its own, under a root that it overheard. That task runs, so this kind is off by default.
    BorrowedRoot,
    /// A tool takes up to 5 s longer.
    SlowTool,
    /// A tool fails, before or after it has had its effect.
    FailingTool,
    /// A model answers 429.
    #[serde(rename = "model_429")]
    Model429,
    /// A model answers 500.
    #[serde(rename = "model_500")]
    Model500,
    /// A model's stream is cut.
    CutStream,
    /// The person who is asked to confirm a call says no.
    Refusal,
    /// A node forgets all the finished work that it may, as in `rhizo gc`.
    Prune,
    /// A node takes its fleet anew, as when the fleet file changes.
    Reload,
    /// A node is stopped, and started again from a backup of its state. No seed draws this unless it is named.
    Restore,
    /// A model's provider takes a request, and reports an overload in the stream before any output.
    StreamRefusal,
    /// Every agent's first model refuses all requests, for up to 20 minutes. No seed draws this unless it is named.
    ModelOutage,
    /// A session that only waits is parked at once, as on a crowded node, and is later replayed.
    Eviction,
    /// A node is shut down gracefully, and started again. No seed draws this unless it is named.
    Shutdown,
    /// The operator cancels one of its tasks whose `outcomes` allow that.
    Cancel,
    /// The person takes from a minute to three days to answer.
    LatePerson,
    /// The person never answers a script or a handler.
    AbsentPerson,
    /// A node is killed, and started again as the second version of the fleet, if there is one.
    Upgrade,
    /// A hook fails to take a notification, or takes it and fails to say so.
    FailingHook,
    /// A node loses its power, and with it the commits that it has not synced. It is then started again.
    PowerCut,
}

impl FaultKind {
    /// Whether a seed draws it without being asked to. The others change what a correct fleet does.
    pub fn strikes_by_default(self) -> bool {
        !matches!(self, Self::BorrowedRoot | Self::Restore | Self::ModelOutage | Self::Shutdown)
    }

    /// Every kind.
    pub const ALL: &[Self] = &[
        Self::Loss,
        Self::Delay,
        Self::Duplication,
        Self::Reordering,
        Self::Partition,
        Self::ClockSkew,
        Self::Crash,
        Self::CrashBeforeCommit,
        Self::CrashAfterCommit,
        Self::FailedCommit,
        Self::Panic,
        Self::RemoveAgent,
        Self::RevokeNode,
        Self::JoinNode,
        Self::ForgedMail,
        Self::AlteredMail,
        Self::ReplayedMail,
        Self::BorrowedRoot,
        Self::SlowTool,
        Self::FailingTool,
        Self::Model429,
        Self::Model500,
        Self::CutStream,
        Self::Refusal,
        Self::Prune,
        Self::Reload,
        Self::Restore,
        Self::StreamRefusal,
        Self::ModelOutage,
        Self::Eviction,
        Self::Shutdown,
        Self::Cancel,
        Self::LatePerson,
        Self::AbsentPerson,
        Self::Upgrade,
        Self::FailingHook,
        Self::PowerCut,
    ];
}

impl fmt::Display for FaultKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(serde_json::json!(self).as_str().unwrap_or_default())
    }
}

/// A fault at a given time. A kind that needs an occasion, such as `loss`, takes the next one.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct FaultTable {
    /// When. Default: at once.
    pub at: Option<Moment>,
    /// What.
    pub kind: FaultKind,
    /// The node of a `crash`, `power_cut`, `shutdown`, `upgrade`, `clock_skew`, `revoke_node`, `prune`, `reload` or `restore`.
    pub node: Option<String>,
    /// The sending end of a `partition`.
    pub from: Option<String>,
    /// Its receiving end.
    pub to: Option<String>,
    /// The agent of a `remove_agent`.
    pub agent: Option<String>,
    /// How long a `crash`, `power_cut`, `shutdown`, `partition` or `model_outage` lasts, or how much of its past a `restore` loses.
    #[serde(rename = "for")]
    pub lasting: Option<Span>,
    /// How far a `clock_skew` steps, in milliseconds. It may be negative.
    pub by_ms: Option<i64>,
}

/// A stand-in for a tool. It has a `script` or `steps`.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ToolStubTable {
    /// JavaScript that sees `task.input`, `task.key` and `task.state`, and returns the call's result or throws.
    pub script: Option<String>,
    /// The answer to each call in turn.
    pub steps: Option<Vec<ToolStep>>,
    /// The grant that it needs. Default: `write`.
    pub access: Option<Access>,
    /// Whether it may be started again after a crash.
    pub replay_safe: bool,
    /// Whether a person must confirm it.
    pub confirm: bool,
}

/// One answer of a tool.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ToolStep {
    /// It gives this.
    Result(Value),
    /// It has its effect, and fails with this message.
    Error(String),
    /// It fails with this message and no effect, so `may_have_run` is false.
    Refuse(String),
}

/// A stand-in for a model. It has a `script` or `steps`.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ModelStubTable {
    /// JavaScript that sees the transcript as `task.input`, and returns what a step would hold.
    pub script: Option<String>,
    /// The response at each turn of a session.
    pub steps: Option<Vec<ModelStep>>,
}

/// One response of a model.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ModelStep {
    /// Its final answer.
    Answer(String),
    /// The tools that it calls.
    Calls(Vec<ModelCall>),
}

/// A call that a model makes.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ModelCall {
    /// Such as `mesh_delegate` or `execute`.
    pub tool: String,
    /// Its input.
    pub input: Value,
}

/// What must hold in every run, or happen in some. It has an `effect` or a `script`.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ExpectTable {
    /// What to call it when it fails.
    pub name: Option<String>,
    /// JavaScript that sees `task.state`, `task.effects` and `task.reports`, and returns whether they are right.
    pub script: Option<String>,
    /// Asks only that the tool takes effect, or that the script returns true, in some seed.
    #[serde(default)]
    pub sometimes: bool,
    /// The tool whose effects are counted. Executions under one idempotency key count once.
    pub effect: Option<String>,
    /// No two have the same value in this field of their input.
    pub unique: Option<String>,
    /// There are no more than this many.
    pub at_most: Option<u32>,
}
