//! A running mesh, as a program embeds it.

use std::{
    collections::BTreeMap,
    fs::File,
    path::PathBuf,
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use rhizo_actors::{
    CallRecord, Delegation, Events, Fleet, Member, Module, Node, NodeConfig, OnCall, Store, Task, ports::Approver,
};
use rhizo_schemas::{Approval, Decision, Error, ErrorCode, TaskId, fleet::Access};
use serde::Serialize;

use crate::{
    state::{State, real_path},
    system::{SystemClock, SystemEntropy},
    tools::files::{self, Workspace},
};

/// Options for a [`Mesh`]. One of [`state_dir`](Self::state_dir) and [`in_memory`](Self::in_memory) is needed.
#[must_use]
pub struct MeshBuilder {
    fleet: Fleet,
    state_dir: Option<PathBuf>,
    in_memory: bool,
    workspace: Option<PathBuf>,
    grace: Duration,
    #[cfg(feature = "http")]
    http: crate::HttpAccess,
    approver: Option<Arc<Approver>>,
    on_call: Option<Arc<OnCall>>,
    pub(crate) project: ProjectOptions,
}

/// What the command line sets, and an embedder has no need of.
#[derive(Debug, Default)]
pub(crate) struct ProjectOptions {
    pub(crate) fleet_name: String,
    /// What agents must not write: the fleet file, and the files that its commands name.
    pub(crate) protected: Vec<PathBuf>,
    pub(crate) readable: Vec<PathBuf>,
    pub(crate) operator_grants: BTreeMap<String, Access>,
    /// Work only on the tasks that are asked for.
    pub(crate) on_request: bool,
}

impl MeshBuilder {
    /// Keeps the ledger and keys in this folder. Starting on it again resumes whatever was open.
    pub fn state_dir(self, folder: impl Into<PathBuf>) -> Self {
        Self { state_dir: Some(folder.into()), ..self }
    }

    /// Keeps nothing: all is lost when the mesh stops.
    pub fn in_memory(self) -> Self {
        Self { in_memory: true, ..self }
    }

    /// Gives agents the `files` module on this folder. Without it they have none.
    pub fn workspace(self, folder: impl Into<PathBuf>) -> Self {
        Self { workspace: Some(folder.into()), ..self }
    }

    /// Says what `http.request` may reach, for the agents that are granted `http`.
    #[cfg(feature = "http")]
    pub fn http(self, http: crate::HttpAccess) -> Self {
        Self { http, ..self }
    }

    /// Puts each call that needs [confirming](crate::Tool::confirm) to a person. Without this, such calls are denied.
    ///
    /// It may take as long as the task's deadline allows. After a restart it is asked again for whatever was still open,
    /// under the same id. Its future is dropped if the call is cancelled, and a panic in it denies.
    pub fn on_approval<F>(self, ask: impl Fn(Approval) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Decision> + Send + 'static,
    {
        Self { approver: Some(Arc::new(move |approval| Box::pin(ask(approval)))), ..self }
    }

    /// Is told of each call as it ends, refused ones too, with nothing masked. It must not block.
    pub fn on_call(self, hook: impl Fn(CallRecord) + Send + Sync + 'static) -> Self {
        Self { on_call: Some(Arc::new(hook)), ..self }
    }

    /// How long [`Mesh::shutdown`] waits for running handlers and calls. Default 2 seconds.
    pub fn shutdown_grace(self, grace: Duration) -> Self {
        Self { grace, ..self }
    }

    /// Starts the mesh on the current tokio runtime, which must have its timers enabled.
    ///
    /// Bad options are refused with `InvalidConfig` before anything is created.
    pub async fn start(self) -> Result<Mesh, Error> {
        self.check()?;
        let built_ins = self.built_ins()?;
        let folder = self.state_dir.clone();
        let opening = tokio::task::spawn_blocking(move || folder.as_deref().map_or_else(State::in_memory, State::open));
        let State { owner, node, store, lock } =
            opening.await.map_err(|error| Error::new(ErrorCode::StorageFailed, error))??;

        let mut config = NodeConfig::new(
            owner.public(),
            node,
            store.clone(),
            self.fleet,
            Arc::new(SystemClock),
            Arc::new(SystemEntropy),
        );
        config.owner = Some(owner);
        config.built_ins = built_ins;
        (config.approver, config.on_call) = (self.approver, self.on_call);
        config.fleet_name = self.project.fleet_name;
        config.operator_grants = self.project.operator_grants;
        config.resume_all = !self.project.on_request;
        #[cfg(feature = "js")]
        {
            config.engine = Some(Arc::new(crate::js::QuickJs::threaded(crate::state::cache())));
        }
        // On a task of its own, so that a caller who stops waiting leaves no node running without its lock.
        let starting = tokio::spawn(async move {
            let node = Node::start(config).await?;
            Ok(Mesh(Arc::new(Running { node, store, lock: Mutex::new(lock), grace: self.grace })))
        });
        starting.await.map_err(|error| Error::new(ErrorCode::Stopped, error))?
    }

    fn check(&self) -> Result<(), Error> {
        let invalid = |message: String| Err(Error::new(ErrorCode::InvalidConfig, message));
        self.fleet.check(cfg!(feature = "js"))?;
        match (&self.state_dir, self.in_memory, &self.workspace) {
            (Some(_), true, _) => invalid("`state_dir` and `in_memory` conflict; choose one".into()),
            (None, false, _) => {
                invalid("say where the ledger lives: `state_dir`, or `in_memory` to keep nothing".into())
            }
            (Some(state), ..) if state.as_os_str().is_empty() || state.is_file() => {
                invalid(format!("the state folder `{}` is not a folder", state.display()))
            }
            (.., Some(workspace)) if !workspace.is_dir() => {
                invalid(format!("the workspace {} is not a folder", workspace.display()))
            }
            (Some(state), _, Some(workspace)) if real_path(workspace).starts_with(real_path(state)) => {
                invalid("the workspace is inside the state folder, which agents must not see; keep them apart".into())
            }
            (.., None) => match self.fleet.first_with_files() {
                Some(agent) => {
                    invalid(format!("`{agent}` has a folder or a `files` grant, so the mesh needs a `workspace`"))
                }
                None => Ok(()),
            },
            _ => Ok(()),
        }
    }

    fn built_ins(&self) -> Result<Vec<Module>, Error> {
        let modules = self.files().into_iter().flat_map(files::modules);
        #[cfg(feature = "http")]
        let modules = modules.chain([self
            .http
            .module()
            .map_err(|(key, problem)| Error::new(ErrorCode::InvalidConfig, format!("`http.{key}`: {problem}")))?]);
        Ok(modules.collect())
    }

    fn files(&self) -> Option<Workspace> {
        let mut workspace = Workspace::new(self.workspace.as_ref()?, self.state_dir.as_deref());
        workspace.settings.extend(self.project.protected.iter().map(|path| real_path(path)));
        workspace.readable.extend(self.project.readable.iter().map(|path| workspace.root.join(path)));
        Some(workspace)
    }
}

/// A running mesh, with the program as its operator.
///
/// Clones share it. Dropping the last one stops it as a crash would; [`shutdown`](Self::shutdown) is gentler.
#[derive(Clone)]
pub struct Mesh(Arc<Running>);

struct Running {
    node: Node,
    store: Store,
    lock: Mutex<Option<File>>,
    grace: Duration,
}

impl Running {
    /// Every step runs, whichever fails. The lock goes last, when nothing can write any more.
    fn release(&self) -> Result<(), Error> {
        self.node.kill();
        let closed = self.store.close();
        if let Some(lock) = self.lock.lock().unwrap_or_else(PoisonError::into_inner).take() {
            // A child process that is just being started holds a copy, so closing would not be enough.
            let _ = lock.unlock();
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
        let grace = Duration::from_secs(2);
        MeshBuilder {
            fleet,
            state_dir: None,
            in_memory: false,
            workspace: None,
            grace,
            #[cfg(feature = "http")]
            http: crate::HttpAccess::default(),
            approver: None,
            on_call: None,
            project: ProjectOptions::default(),
        }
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

    /// Follows the event log from its start.
    pub fn events(&self) -> Events {
        self.0.node.events(None)
    }

    /// Stops the mesh and frees its state folder. Open tasks stay in the ledger.
    ///
    /// Every step is taken even if one fails or this future is dropped. The first error is returned.
    pub async fn shutdown(&self) -> Result<(), Error> {
        let running = self.0.clone();
        let stopping = tokio::spawn(async move {
            let stopped = running.node.stop(running.grace).await;
            tokio::task::spawn_blocking(move || stopped.and(running.release())).await
        });
        stopping.await.flatten().map_err(|error| Error::new(ErrorCode::Stopped, error))?
    }

    #[cfg(feature = "cli")]
    pub(crate) fn parts(&self) -> (&Node, rhizo_actors::Records) {
        (&self.0.node, rhizo_actors::Records::of(&self.0.store))
    }
}

impl std::fmt::Debug for MeshBuilder {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("MeshBuilder")
            .field("fleet", &self.fleet)
            .field("state_dir", &self.state_dir)
            .finish_non_exhaustive()
    }
}

impl std::fmt::Debug for Mesh {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Mesh").field("node", &self.0.node.id()).finish_non_exhaustive()
    }
}
