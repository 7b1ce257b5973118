//! A running mesh, as a program embeds it.

mod answers;
mod builder;
mod built_ins;
#[cfg(feature = "quic")]
mod nodes;
mod upkeep;

use std::{
    fs::File,
    sync::{Arc, Mutex},
    time::Duration,
};

use rhizo_actors::{Delegation, Deltas, Events, Fleet, Module, Node, Recipient, Task, TaskText};
use rhizo_ledger::{
    Rollback, Store,
    commands::{Decide, InDoubt, Member},
    queries::KeyedSession,
};
use rhizo_schemas::{Approval, ApprovalId, Decision, Error, ErrorCode, TaskId};
use serde::Serialize;
use tokio_util::task::AbortOnDropHandle;

pub use self::builder::MeshBuilder;
#[cfg(feature = "cli")]
pub(crate) use self::built_ins::BuiltInOptions;
use self::upkeep::Pruner;
pub(crate) use self::{answers::Answerer, built_ins::BuiltIns};
use crate::{Records, socket::Listening, system::lock};

/// A running mesh, with the program as its operator.
///
/// Clones share it. Dropping the last one stops it as a crash would; [`shutdown`](Self::shutdown) is gentler.
///
/// ```
/// use rhizo::{Agent, Context, Fleet, Mesh};
///
/// # #[tokio::main]
/// # async fn main() -> Result<(), rhizo::Error> {
/// let greeter = Agent::handler("greeter", async |_: Context, name: String| Ok(format!("Hello, {name}")));
/// let mesh = Mesh::builder(Fleet::new().agent(greeter)).in_memory().start().await?;
/// assert_eq!(mesh.delegate("greeter", "world").await?, "Hello, world");
/// mesh.shutdown().await
/// # }
/// ```
#[derive(Clone)]
pub struct Mesh(Arc<Running>);

struct Running {
    node: Node,
    store: Store,
    records: Records,
    built_ins: Arc<BuiltIns>,
    pruner: Pruner,
    grace: Duration,
    /// Taken at the release.
    held: Mutex<Option<Held>>,
    #[cfg(feature = "quic")]
    links: Mutex<Option<Arc<crate::network::Links>>>,
}

/// What a mesh gives up when it stops.
struct Held {
    /// The state folder's lock. A mesh in memory has none.
    lock: Option<File>,
    socket: Option<Listening>,
    pruning: Option<AbortOnDropHandle<()>>,
}

impl Running {
    /// Every step runs, whichever fails. The lock goes last, when nothing can write any more.
    fn release(&self) -> Result<(), Error> {
        self.node.kill();
        #[cfg(feature = "quic")]
        lock(&self.links).take();
        // The last connection to close folds the write-ahead log into the file, and only the writer's can.
        let reader_closed = self.node.reader().close();
        let closed = self.store.close().and(reader_closed);
        let Some(Held { lock: file, socket, .. }) = lock(&self.held).take() else { return closed };
        drop(socket);
        self.built_ins.clear_temp();
        if let Some(file) = file {
            // A child process that is just being started holds a copy, so closing would not be enough.
            let _ = file.unlock();
        }
        closed
    }

    /// Has the mesh forget trees by itself once they have been finished for `age`, or no longer.
    fn prune_after(&self, age: Option<Duration>) {
        if let Some(held) = lock(&self.held).as_mut() {
            held.pruning = age.map(|age| self.pruner.clone().repeat(age));
        }
    }
}

/// Runs work that may wait for the disk or for git, off the runtime's threads.
async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T, Error> + Send + 'static) -> Result<T, Error> {
    tokio::task::spawn_blocking(work).await.map_err(|error| Error::new(ErrorCode::Stopped, error))?
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.release();
    }
}

impl Mesh {
    /// Begins the options for a mesh that runs this fleet.
    pub fn builder(fleet: Fleet) -> MeshBuilder {
        MeshBuilder::new(fleet)
    }

    /// Prepares a task for an agent, given by its name or by a [typed handle](crate::AgentRef).
    pub fn delegate<I: Serialize, R: Recipient<I>>(&self, to: R, input: I) -> Delegation<R::Output> {
        self.0.node.delegate(to, input)
    }

    /// Sends an agent a note, which gets no reply. The id is that of the tree which the note sets off.
    pub async fn note(&self, to: &str, text: &str) -> Result<TaskId, Error> {
        self.0.node.note(to, text).await
    }

    /// Gives the model of an open task a note to read before its next step. Returns false if the task has ended.
    pub async fn steer(&self, task: TaskId, text: &str) -> Result<bool, Error> {
        self.0.node.steer(task, text).await
    }

    /// Keeps the whole tree of a task from starting anything until it is resumed, also after a restart.
    pub async fn pause(&self, task: TaskId) -> Result<(), Error> {
        self.0.node.pause(self.0.records.reader.locate(task)?.root).await
    }

    /// Lets the paused tree of a task go on.
    pub async fn resume(&self, task: TaskId) -> Result<(), Error> {
        self.0.node.resume(self.0.records.reader.locate(task)?.root).await
    }

    /// A view of the ledger: tasks, transcripts, traces, costs and the audit. It can be read until the mesh is shut down.
    pub fn records(&self) -> &Records {
        &self.0.records
    }

    /// A handle on a task that was sent earlier, perhaps before a restart.
    pub fn task(&self, id: TaskId) -> Task {
        self.0.node.task(id)
    }

    /// The agents that can be given tasks.
    pub async fn members(&self) -> Result<Vec<Member>, Error> {
        self.0.node.members().await
    }

    /// Creates an agent like `template`. The same request id again changes nothing.
    pub async fn spawn(&self, name: &str, template: &str, request_id: &str) -> Result<(), Error> {
        self.0.node.spawn(name, template, request_id).await
    }

    /// Removes an agent and those that it spawned. Their open tasks end as undeliverable.
    ///
    /// One that is still in the fleet joins again, under a new key, at the next start.
    pub async fn remove(&self, name: &str) -> Result<(), Error> {
        self.0.node.remove(name).await
    }

    /// Replaces the module with this one's id. Passes that are running keep the tools that they began with.
    ///
    /// A module with a new id must [share a grant](Module::shares_grant). The ledger does not keep it.
    pub fn install(&self, module: impl Into<Module>) -> Result<(), Error> {
        self.0.node.install(module.into())
    }

    /// What waits for a person, oldest first. Nothing waits without [`MeshBuilder::on_approval`] or the
    /// [control socket](MeshBuilder::control_socket).
    pub async fn approvals(&self) -> Result<Vec<Approval>, Error> {
        self.0.node.approvals().await
    }

    /// Answers an approval, in place of the callback.
    pub async fn decide(&self, id: ApprovalId, decision: Decision) -> Result<(), Error> {
        self.0.node.decide(Decide { id, decision, shown: None }).await
    }

    /// What is held because the state folder was restored from a backup, if anything is.
    pub fn rollback(&self) -> Result<Option<Rollback>, Error> {
        self.0.records.rollback()
    }

    /// Ends that hold. It is refused while any of [`Rollback::awaited_nodes`] has yet to answer.
    pub async fn accept_rollback(&self, in_doubt: InDoubt) -> Result<(), Error> {
        self.0.node.accept_rollback(Some(in_doubt), false).await
    }

    /// Ends that hold without the nodes that have yet to answer. What only they know, such as a revocation, comes later.
    pub async fn force_rollback(&self, in_doubt: InDoubt) -> Result<(), Error> {
        self.0.node.accept_rollback(Some(in_doubt), true).await
    }

    /// Follows the event log from its start.
    pub fn events(&self) -> Events {
        self.0.node.events()
    }

    /// Follows the text and reasoning of this node's models from now on, as they are written.
    pub fn deltas(&self) -> Deltas {
        self.0.node.deltas()
    }

    /// Follows one task's text as its model writes it, from its beginning until the task ends.
    pub fn text(&self, task: TaskId) -> TaskText {
        self.0.node.text(task)
    }

    /// Deletes a [keyed session](Records::session), with its state, so that its key starts afresh.
    ///
    /// It is refused while the session has an open task. The session's finished tasks stay until they are pruned.
    pub async fn delete_session(&self, session: &KeyedSession) -> Result<(), Error> {
        self.0.node.delete_session(session.id).await
    }

    /// Resolves once the mesh has stopped, with the reason: `Stopped` after a shutdown, or else the fault, such as a
    /// full disk.
    pub async fn stopped(&self) -> Error {
        self.0.node.stopped().await
    }

    /// Stops the mesh and frees its state folder. Open tasks stay in the ledger.
    ///
    /// Every step is taken even if one fails or this future is dropped. The first error is returned.
    pub async fn shutdown(&self) -> Result<(), Error> {
        let running = self.0.clone();
        let grace = self.0.grace;
        let stopping = tokio::spawn(async move {
            #[cfg(feature = "quic")]
            let stopped = running.stop_and_disconnect(grace).await;
            #[cfg(not(feature = "quic"))]
            let stopped = running.node.stop(grace).await;
            tokio::task::spawn_blocking(move || stopped.and(running.release())).await
        });
        stopping.await.flatten().map_err(|error| Error::new(ErrorCode::Stopped, error))?
    }

    #[cfg(feature = "cli")]
    pub(crate) fn node(&self) -> &Node {
        &self.0.node
    }
}

impl std::fmt::Debug for Mesh {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Mesh").field("node", &self.0.node.id()).finish_non_exhaustive()
    }
}
