//! A running mesh, as a program embeds it.

mod builder;
pub(crate) mod machine;
#[cfg(feature = "quic")]
mod nodes;

use std::{
    fs::File,
    sync::{Arc, Mutex},
    time::Duration,
};

use rhizo_actors::{Delegation, Deltas, Events, Fleet, InDoubt, Member, Module, Node, Records, Rollback, Store, Task};
use rhizo_schemas::{Approval, ApprovalId, Decision, Error, ErrorCode, TaskId};
use serde::Serialize;

pub use self::builder::MeshBuilder;
#[cfg(feature = "cli")]
pub(crate) use self::builder::ProjectOptions;
use self::machine::Machine;
use crate::system::lock;

/// A running mesh, with the program as its operator.
///
/// Clones share it. Dropping the last one stops it as a crash would; [`shutdown`](Self::shutdown) is gentler.
#[derive(Clone)]
pub struct Mesh(Arc<Running>);

struct Running {
    node: Node,
    store: Store,
    machine: Arc<Machine>,
    /// Taken at the release. A mesh that keeps nothing has no file.
    lock: Mutex<Option<Option<File>>>,
    grace: Duration,
    #[cfg(feature = "quic")]
    links: Mutex<Option<Arc<crate::network::Links>>>,
}

impl Running {
    /// Every step runs, whichever fails. The lock goes last, when nothing can write any more.
    fn release(&self) -> Result<(), Error> {
        self.node.kill();
        #[cfg(feature = "quic")]
        lock(&self.links).take();
        let closed = self.store.close();
        let held = lock(&self.lock).take();
        if let Some(file) = held.inspect(|_| self.machine.clear_temp()).flatten() {
            // A child process that is just being started holds a copy, so closing would not be enough.
            let _ = file.unlock();
        }
        closed
    }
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

    /// Prepares a task for the agent named `to`.
    pub fn delegate(&self, to: impl Into<String>, input: impl Serialize) -> Delegation {
        self.0.node.delegate(to, input)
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

    /// What waits for a person, oldest first. Nothing waits without [`MeshBuilder::on_approval`].
    pub async fn approvals(&self) -> Result<Vec<Approval>, Error> {
        self.0.node.approvals().await
    }

    /// Answers an approval, in place of the callback.
    pub async fn decide(&self, id: ApprovalId, decision: Decision) -> Result<(), Error> {
        self.0.node.decide(id, decision).await
    }

    /// What is held because the state folder was restored from a backup, if anything is.
    pub fn rollback(&self) -> Result<Option<Rollback>, Error> {
        Records::of(&self.0.store).rollback()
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
        self.0.node.events(None)
    }

    /// Follows the text and reasoning of this node's models from now on, as they are written.
    pub fn deltas(&self) -> Deltas {
        self.0.node.deltas(None)
    }

    /// Stops the mesh and frees its state folder. Open tasks stay in the ledger.
    ///
    /// Every step is taken even if one fails or this future is dropped. The first error is returned.
    pub async fn shutdown(&self) -> Result<(), Error> {
        let (running, grace) = (self.0.clone(), self.0.grace);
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
    pub(crate) fn parts(&self) -> (&Node, Records) {
        (&self.0.node, Records::of(&self.0.store))
    }
}

impl std::fmt::Debug for Mesh {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Mesh").field("node", &self.0.node.id()).finish_non_exhaustive()
    }
}
