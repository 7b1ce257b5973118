//! What goes over the control socket: a line of JSON each way.

use std::{collections::BTreeSet, io, time::Duration};

use rhizo_actors::{InDoubt, Presence};
use rhizo_schemas::{ApprovalId, Decision, Error, TaskId, Timestamp};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::Value;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::UnixStream,
};

use super::launch::Terms;

pub(super) const SOCKET: &str = "control.sock";

/// Room for the largest file that a command reads, with every byte escaped.
const MAX_LINE_BYTES: u64 = 100 << 20;

/// Why a process owns the ledger.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(in crate::cli) enum Role {
    /// `rhizo up`, which works on all that is open.
    Service,
    /// A command that works only on what it was asked for, such as `run`.
    Run,
    /// The same, in the background.
    Detached,
}

#[derive(Clone, Serialize, Deserialize)]
pub(in crate::cli) struct Hello {
    pub(in crate::cli) pid: u32,
    pub(in crate::cli) version: String,
    pub(in crate::cli) role: Role,
    pub(in crate::cli) since: Timestamp,
    pub(in crate::cli) terms: Terms,
    /// Why the settings on disk are not those in force.
    pub(in crate::cli) problem: Option<Error>,
    pub(in crate::cli) advice: Vec<String>,
    /// The project's folder has moved, and the service is about to start again there.
    #[serde(default)]
    pub(in crate::cli) is_moving: bool,
}

/// A task to send.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(in crate::cli) struct Order {
    /// Default: the fleet's entry or, for `exec`, the operator.
    pub(in crate::cli) to: Option<String>,
    pub(in crate::cli) input: Value,
    /// The input is JavaScript to run.
    pub(in crate::cli) exec: bool,
    pub(in crate::cli) key: Option<String>,
    pub(in crate::cli) continues: Option<TaskId>,
    pub(in crate::cli) interrupts: Option<TaskId>,
    pub(in crate::cli) schema: Option<Value>,
    pub(in crate::cli) workspace: Option<TaskId>,
    pub(in crate::cli) budget_usd: Option<f64>,
    pub(in crate::cli) timeout: Option<Duration>,
    pub(in crate::cli) method: Option<String>,
    /// Whether to deny all that it would put to a person, for as long as it lasts.
    pub(in crate::cli) never_asks: bool,
}

/// What needs the fleet's agents.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(in crate::cli) enum Work {
    Task(Box<Order>),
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

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(in crate::cli) enum Started {
    Task(TaskId),
    Note(TaskId),
    Steered(TaskId),
}

impl Started {
    pub(in crate::cli) fn task(self) -> TaskId {
        let (Self::Task(task) | Self::Note(task) | Self::Steered(task)) = self;
        task
    }
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(in crate::cli) enum Request {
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
    Decide(ApprovalId, Decision),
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
    pub(super) fn is_wait(&self) -> bool {
        matches!(self, Self::Outcome(_) | Self::Quiet(_))
    }
}

/// How soon a client for whose wait there was no room asks again.
pub(super) const ASK_AGAIN: Duration = Duration::from_millis(500);

pub(super) async fn send(stream: &mut UnixStream, message: &impl Serialize) -> io::Result<()> {
    stream.write_all(&[serde_json::to_vec(message)?, b"\n".into()].concat()).await
}

pub(super) async fn receive<T: DeserializeOwned>(stream: &mut UnixStream) -> io::Result<T> {
    let mut line = String::new();
    BufReader::new(stream).take(MAX_LINE_BYTES).read_line(&mut line).await?;
    if line.is_empty() {
        Err(io::Error::other("it has closed the connection"))
    } else {
        Ok(serde_json::from_str(&line)?)
    }
}
