//! What goes over the control socket: a line of JSON each way.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    net::SocketAddr,
    time::{Duration, SystemTime},
};

use rhizo_ledger::commands::{Decide, InDoubt, Presence};
use rhizo_schemas::{
    Digest, Error, LiveVersion, TaskId, TaskOptions, Timestamp,
    fleet::{Access, Allowance},
};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::Value;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::UnixStream,
};

pub(crate) const SOCKET: &str = "control.sock";

/// Room for the largest file that a command reads, with every byte escaped.
const MAX_LINE_BYTES: u64 = 100 << 20;

/// Why a process owns the ledger.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Role {
    /// `rhizo up`, which works on all that is open.
    Service,
    /// A command that works only on what it was asked for, such as `run`.
    Run,
    /// A process in the background that works only on a detached task.
    Detached,
    /// A program that embeds a mesh, and works on all that is open.
    Embedded,
}

impl Role {
    /// Whether the process runs until it is told to stop, whoever uses it.
    pub(crate) fn works_on_all(self) -> bool {
        matches!(self, Self::Service | Self::Embedded)
    }
}

/// What a node was launched with. Two commands must have this in common to share a node.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct LaunchTerms {
    pub(crate) fleet: String,
    pub(crate) ignores_project: bool,
    pub(crate) model: Option<String>,
    pub(crate) grants: BTreeMap<String, Access>,
    /// The variables that set limits.
    pub(crate) variables: BTreeMap<String, String>,
    /// The timeout and the budget in force.
    pub(crate) bounds: (Duration, Option<f64>),
    /// The stamp of the files that the settings were read from.
    pub(crate) files: Option<Digest>,
}

/// What the process that runs a node says of itself.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Hello {
    pub(crate) pid: u32,
    pub(crate) version: String,
    pub(crate) role: Role,
    pub(crate) since: Timestamp,
    pub(crate) terms: LaunchTerms,
    /// Why the settings on disk are not those in force.
    pub(crate) problem: Option<Error>,
    pub(crate) advice: Vec<String>,
    /// The project's folder has moved, and the service is about to start again there.
    #[serde(default)]
    pub(crate) is_moving: bool,
    /// The agent that gets a task which names none.
    pub(crate) entry: Option<String>,
    /// The allowances in force: the mesh's, and each agent's under its name.
    #[serde(default)]
    pub(crate) allowances: Vec<(Option<String>, Allowance)>,
    /// Where the HTTP API listens.
    pub(crate) api: Option<SocketAddr>,
}

impl Hello {
    /// Describes this process, whose node has just started.
    pub(crate) fn new(role: Role, fleet: &str) -> Self {
        Self {
            pid: std::process::id(),
            version: env!("CARGO_PKG_VERSION").into(),
            role,
            since: SystemTime::now().into(),
            terms: LaunchTerms { fleet: fleet.into(), ..LaunchTerms::default() },
            problem: None,
            advice: Vec::new(),
            is_moving: false,
            entry: None,
            allowances: Vec::new(),
            api: None,
        }
    }
}

/// A task to send.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct NewTask {
    /// Default: the fleet's entry or, for JavaScript to run, the operator.
    pub(crate) to: Option<String>,
    pub(crate) input: Value,
    pub(crate) options: TaskOptions,
}

impl NewTask {
    pub(crate) fn new(to: Option<String>, input: impl Into<Value>) -> Self {
        Self { to, input: input.into(), options: TaskOptions::default() }
    }

    /// One pass with an agent's tools, or with the operator's.
    #[cfg(feature = "cli")]
    pub(crate) fn exec(agent: Option<String>, source: String) -> Self {
        let mut request = Self::new(agent, source);
        request.options.mail.exec = true;
        request
    }

    /// Has the task go on with an earlier one's conversation, and cancel that one if it is open.
    #[cfg(feature = "cli")]
    pub(crate) fn interrupt(&mut self, earlier: TaskId) {
        self.options.mail.continues = Some(earlier);
        self.options.mail.interrupt = true;
    }
}

/// What needs the fleet's agents.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Work {
    Task(Box<NewTask>),
    Note {
        to: String,
        text: String,
    },
    /// A note for an open task of this agent's, or a follow-up to one that has ended.
    Steer {
        task: TaskId,
        agent: String,
        text: String,
    },
    Resume(TaskId),
}

impl From<NewTask> for Work {
    fn from(request: NewTask) -> Self {
        Self::Task(Box::new(request))
    }
}

/// What has come of [`Work`].
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Started {
    Task(TaskId),
    Note(TaskId),
    Steered(TaskId),
}

#[cfg(feature = "cli")]
impl Started {
    pub(crate) fn task(self) -> TaskId {
        let (Self::Task(task) | Self::Note(task) | Self::Steered(task)) = self;
        task
    }
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Request {
    /// An owner does not leave while the connection that said this is open.
    Hello,
    Start(Work),
    /// Says whether a person can be asked about a tree's calls.
    Attend(TaskId, Presence),
    /// Takes the list of what a tree was denied because nobody could be asked.
    Denied(TaskId),
    Outcome(TaskId),
    Quiet(TaskId),
    Pause(TaskId),
    Cancel(TaskId),
    Signal {
        task: TaskId,
        name: String,
        value: Value,
        key: Option<String>,
    },
    DeleteSession(TaskId),
    Decide(Decide),
    /// A note for a task's model. The answer is false if the task has ended.
    Steer(TaskId, String),
    /// What a tree, or the whole node, is doing, once that is not what was `seen`. It keeps no process from leaving.
    Watch {
        root: Option<TaskId>,
        seen: Option<LiveVersion>,
    },
    Members,
    Spawn {
        name: String,
        template: String,
        request: String,
    },
    Remove(String),
    Prune {
        age: Duration,
        keep: BTreeSet<TaskId>,
    },
    Command {
        extension: String,
        command: String,
        args: Vec<String>,
    },
    Invite(Duration),
    Nodes,
    Revoke(String),
    AcceptRollback {
        in_doubt: Option<InDoubt>,
        force: bool,
    },
    Down {
        grace: Duration,
    },
}

impl Request {
    /// Whether it only waits, for as long as a task may take. Asked again, it does no harm.
    pub(crate) fn is_wait(&self) -> bool {
        matches!(self, Self::Outcome(_) | Self::Quiet(_) | Self::Watch { .. })
    }
}

/// How soon a client for whose wait there was no room asks again.
pub(crate) const ASK_AGAIN: Duration = Duration::from_millis(500);

pub(crate) async fn send(stream: &mut UnixStream, message: &impl Serialize) -> io::Result<()> {
    stream.write_all(&[serde_json::to_vec(message)?, b"\n".into()].concat()).await
}

pub(crate) async fn receive<T: DeserializeOwned>(stream: &mut UnixStream) -> io::Result<T> {
    let mut line = String::new();
    BufReader::new(stream).take(MAX_LINE_BYTES).read_line(&mut line).await?;
    if line.is_empty() {
        Err(io::Error::other("it has closed the connection"))
    } else {
        Ok(serde_json::from_str(&line)?)
    }
}
