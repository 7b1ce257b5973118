//! The options of a mesh, and starting it.

use std::{
    collections::BTreeMap,
    path::PathBuf,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::FutureExt;
use rhizo_actors::{CallRecord, Fleet, Node, NodeConfig, OnCall, ports::Approver};
use rhizo_schemas::{Approval, Decision, Error, ErrorCode, fleet::Access};

use super::{
    Mesh, Running,
    machine::{Machine, MachineOptions},
};
use crate::{
    disk::real_path,
    state::State,
    system::{SystemClock, SystemEntropy},
};

/// Options for a [`Mesh`]. One of [`state_dir`](Self::state_dir) and [`in_memory`](Self::in_memory) is needed.
#[must_use]
pub struct MeshBuilder {
    pub(super) fleet: Fleet,
    pub(super) state_dir: Option<PathBuf>,
    in_memory: bool,
    grace: Duration,
    pub(crate) machine: MachineOptions,
    pub(crate) approver: Option<Arc<Approver>>,
    on_call: Option<Arc<OnCall>>,
    pub(crate) project: ProjectOptions,
    #[cfg(feature = "quic")]
    pub(super) network: super::nodes::NetworkOptions,
}

/// What the command line sets, and an embedder has no need of.
#[derive(Debug, Default)]
pub(crate) struct ProjectOptions {
    pub(crate) fleet_name: String,
    pub(crate) operator_grants: BTreeMap<String, Access>,
    /// Work only on the tasks that are asked for.
    pub(crate) on_request: bool,
    /// The state folder's, if it is taken already.
    pub(crate) lock: Option<std::fs::File>,
}

impl MeshBuilder {
    pub(super) fn new(fleet: Fleet) -> Self {
        Self {
            fleet,
            state_dir: None,
            in_memory: false,
            grace: Duration::from_secs(2),
            machine: MachineOptions::default(),
            approver: None,
            on_call: None,
            project: ProjectOptions::default(),
            #[cfg(feature = "quic")]
            network: Default::default(),
        }
    }

    /// Keeps the ledger and keys in this folder. Starting on it again resumes whatever was open.
    pub fn state_dir(self, folder: impl Into<PathBuf>) -> Self {
        Self { state_dir: Some(folder.into()), ..self }
    }

    /// Keeps nothing: all is lost when the mesh stops.
    pub fn in_memory(self) -> Self {
        Self { in_memory: true, ..self }
    }

    /// Gives agents the `files`, `images` and `shell` modules on this folder. Without it they have none.
    pub fn workspace(mut self, folder: impl Into<PathBuf>) -> Self {
        self.machine.workspace = Some(folder.into());
        self
    }

    /// Says how the commands of the agents that are granted `shell` are confined.
    #[cfg(feature = "shell")]
    pub fn sandbox(mut self, sandbox: crate::Sandbox) -> Self {
        self.machine.sandbox = sandbox;
        self
    }

    /// Says what `http.request` may reach, for the agents that are granted `http`.
    #[cfg(feature = "http")]
    pub fn http(mut self, http: crate::HttpAccess) -> Self {
        self.machine.http = http;
        self
    }

    /// Puts each [confirmation](crate::Tool::confirm), escape from the sandbox and question to a person. Without this, all are denied.
    ///
    /// It may take as long as the task's deadline allows. After a restart it is asked again for whatever was still open,
    /// under the same id. Its future is dropped if the call is cancelled, or answered through [`Mesh::decide`]. A panic in it denies.
    pub fn on_approval<F>(self, ask: impl Fn(Approval) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Decision> + Send + 'static,
    {
        Self { approver: Some(Arc::new(move |approval| Box::pin(ask(approval).map(Some)))), ..self }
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
    pub async fn start(mut self) -> Result<Mesh, Error> {
        self.check()?;
        let machine = Arc::new(Machine::new(&self.machine, self.state_dir.as_deref())?);
        #[cfg(feature = "quic")]
        self.join_on_disk().await?;
        let folder = self.state_dir.clone();
        let (cleared, held) = (machine.clone(), self.project.lock.take());
        let open = move || {
            folder
                .as_deref()
                .map_or_else(State::in_memory, |folder| State::open(folder, held))
                .inspect(|_| cleared.clear_temp())
        };
        let opening = tokio::task::spawn_blocking(open);
        let state = opening.await.map_err(|error| Error::new(ErrorCode::StorageFailed, error))??;
        #[cfg(feature = "quic")]
        let (state, plan) = self.plan(state).await?;
        let State { mesh, owner, roster, node, store, lock } = state;

        let mut config = NodeConfig::new(
            mesh,
            node,
            store.clone(),
            machine.secrets.iter().fold(self.fleet, Fleet::secret),
            Arc::new(SystemClock),
            Arc::new(SystemEntropy),
        );
        (config.owner, config.roster) = (owner, roster);
        #[cfg(feature = "quic")]
        {
            config.transport = plan.as_ref().map(crate::network::Plan::transport);
        }
        config.built_ins.clone_from(&machine.modules);
        config.approver = self.approver;
        let saving = machine.clone();
        config.save_rule = Some(Arc::new(move |approval| saving.save_rule(approval)));
        #[cfg(feature = "shell")]
        if let Some((project, state)) = self.machine.workspace.as_ref().zip(self.state_dir.as_ref()) {
            let places = crate::workspaces::Places::new(project, state);
            config.workspaces = Some(Arc::new(places.clone()));
            if let Ok(Err(error)) = tokio::task::spawn_blocking(move || places.relink()).await {
                tracing::warn!(%error, "a worktree has not followed its repository");
            }
        }
        config.on_call = self.on_call;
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
            let running = Running {
                node,
                store,
                machine,
                lock: Mutex::new(Some(lock)),
                grace: self.grace,
                #[cfg(feature = "quic")]
                links: Mutex::default(),
            };
            #[cfg(feature = "quic")]
            running.connect(plan).await?;
            Ok(Mesh(Arc::new(running)))
        });
        starting.await.map_err(|error| Error::new(ErrorCode::Stopped, error))?
    }

    /// Puts its fleet and its tools in force on a mesh that is running.
    #[cfg(feature = "cli")]
    pub(crate) async fn apply_to(self, mesh: &Mesh) -> Result<(), Error> {
        self.check()?;
        let Machine { modules, secrets, .. } = Machine::new(&self.machine, self.state_dir.as_deref())?;
        mesh.0.node.reconfigure(secrets.iter().fold(self.fleet, Fleet::secret), modules).await
    }

    fn check(&self) -> Result<(), Error> {
        let invalid = |message: String| Err(Error::new(ErrorCode::InvalidConfig, message));
        self.fleet.check(cfg!(feature = "js"))?;
        #[cfg(feature = "quic")]
        self.network.check()?;
        let has_places = cfg!(feature = "shell") && self.state_dir.is_some() && self.machine.workspace.is_some();
        if let Some(agent) = self.fleet.first_with_place().filter(|_| !has_places && !self.project.on_request) {
            return invalid(format!(
                "`{agent}` has a workspace of its own, which takes a `workspace`, a `state_dir` and the `shell` feature"
            ));
        }
        match (&self.state_dir, self.in_memory, &self.machine.workspace) {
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
                Some(agent) => invalid(format!(
                    "`{agent}` has a folder, or a `files` or `shell` grant, so the mesh needs a `workspace`"
                )),
                None => Ok(()),
            },
            _ => Ok(()),
        }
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
