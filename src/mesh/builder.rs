//! The options of a mesh, and starting it.

use std::{
    collections::BTreeMap,
    path::PathBuf,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::FutureExt;
use rhizo_actors::{CallRecord, Fleet, Node, NodeConfig, OnCall, assembly, ports::Approver};
use rhizo_schemas::{Approval, Decision, Error, ErrorCode, fleet::Access};
use tokio_util::task::TaskTracker;

use super::{
    Answerer, Held, Mesh, Pruner, Running, blocking,
    built_ins::{BuiltInOptions, BuiltIns},
};
use crate::{
    Records,
    control::{self, Hello, Role},
    disk::real_path,
    state::State,
    system::{SystemClock, SystemEntropy, lock},
};

/// Options for a [`Mesh`]. One of [`state_dir`](Self::state_dir) and [`in_memory`](Self::in_memory) is needed.
#[must_use]
pub struct MeshBuilder {
    pub(super) fleet: Fleet,
    pub(super) state_dir: Option<PathBuf>,
    in_memory: bool,
    grace: Duration,
    pub(crate) built_ins: BuiltInOptions,
    approver: Option<Arc<Approver>>,
    on_call: Option<Arc<OnCall>>,
    has_control_socket: bool,
    prune_after: Option<Duration>,
    pub(crate) node: NodeOptions,
    #[cfg(feature = "quic")]
    pub(super) network: super::nodes::NetworkOptions,
}

/// What a project and the service set, and a fleet in Rust has no need of.
#[derive(Debug, Default)]
pub(crate) struct NodeOptions {
    pub(crate) fleet_name: String,
    pub(crate) operator_grants: BTreeMap<String, Access>,
    /// Work only on the tasks that are asked for.
    pub(crate) on_request: bool,
    /// The state folder's lock, if it is taken already.
    pub(crate) lock: Option<std::fs::File>,
}

impl MeshBuilder {
    pub(super) fn new(fleet: Fleet) -> Self {
        Self {
            fleet,
            state_dir: None,
            in_memory: false,
            grace: Duration::from_secs(2),
            built_ins: BuiltInOptions::default(),
            approver: None,
            on_call: None,
            has_control_socket: false,
            prune_after: None,
            node: NodeOptions::default(),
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
        self.built_ins.workspace = Some(folder.into());
        self
    }

    /// Says how the commands of the agents that are granted `shell` are confined.
    #[cfg(feature = "shell")]
    pub fn sandbox(mut self, sandbox: crate::Sandbox) -> Self {
        self.built_ins.sandbox = sandbox;
        self
    }

    /// Says what `http.request` may reach, for the agents that are granted `http`.
    #[cfg(feature = "http")]
    pub fn http(mut self, http: crate::HttpAccess) -> Self {
        self.built_ins.http = http;
        self
    }

    /// Puts each [confirmation](crate::Tool::confirm), escape from the sandbox and question to a person. Without this or the
    /// [control socket](Self::control_socket), all are denied.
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

    /// Lets the `rhizo` command work on this mesh: `rhizo --state DIR ps`, `approve`, `cancel`, `ui` and the others.
    ///
    /// The socket is in the [state folder](Self::state_dir), and only this user can open it. The runtime must have its
    /// I/O enabled. Without [`on_approval`](Self::on_approval), what needs a person now waits, and is not denied.
    pub fn control_socket(self) -> Self {
        Self { has_control_socket: true, ..self }.with_inbox()
    }

    /// Has what needs a person wait in the inbox, unless a callback asks for it.
    pub(crate) fn with_inbox(mut self) -> Self {
        self.approver.get_or_insert_with(|| Arc::new(|_| Box::pin(std::future::pending())));
        self
    }

    /// Has the mesh [prune](Mesh::prune) by itself each tree that has been finished for this long. Default: never.
    pub fn prune_after(self, age: Duration) -> Self {
        Self { prune_after: Some(age), ..self }
    }

    /// Starts the mesh on the current tokio runtime, which must have its timers enabled.
    ///
    /// Bad options are refused with `InvalidConfig` before anything is created.
    pub async fn start(mut self) -> Result<Mesh, Error> {
        self.check()?;
        let built_ins = Arc::new(BuiltIns::new(&self.built_ins, self.state_dir.as_deref())?);
        #[cfg(feature = "quic")]
        self.join_on_disk().await?;
        let state = self.open_state(built_ins.clone()).await?;
        #[cfg(feature = "quic")]
        let (state, plan) = self.plan(state).await?;
        #[cfg(feature = "shell")]
        let workspaces = self.open_workspaces().await;

        let State { mesh: mesh_id, owner, roster, node: key, store, lock } = state;
        let fleet = built_ins.equip(std::mem::take(&mut self.fleet));
        let mut config =
            NodeConfig::new(mesh_id, key, store.clone(), fleet, Arc::new(SystemClock), Arc::new(SystemEntropy));
        config.owner = owner;
        config.roster = roster;
        self.configure(&mut config, built_ins.clone());
        #[cfg(feature = "quic")]
        if let Some(plan) = &plan {
            config.transport = Some(plan.transport());
        }
        #[cfg(feature = "shell")]
        if let Some(workspaces) = &workspaces {
            config.workspaces = Some(Arc::new(workspaces.clone()));
        }
        // On a task of its own, so that a caller who stops waiting leaves no node running without its lock.
        let starting = tokio::spawn(async move {
            let node = Node::start(config).await?;
            let mesh = Mesh(Arc::new(Running {
                records: Records::of_mesh(node.reader().clone(), mesh_id),
                pruner: Pruner {
                    node: node.clone(),
                    #[cfg(feature = "shell")]
                    workspaces,
                },
                node,
                store,
                built_ins,
                grace: self.grace,
                held: Mutex::new(Some(Held { lock, socket: None, pruning: None })),
                #[cfg(feature = "quic")]
                links: Mutex::default(),
            }));
            #[cfg(feature = "quic")]
            mesh.0.connect(plan).await?;
            self.listen(&mesh)?;
            if !self.node.on_request {
                mesh.0.prune_after(self.prune_after);
            }
            Ok(mesh)
        });
        starting.await.map_err(|error| Error::new(ErrorCode::Stopped, error))?
    }

    async fn open_state(&mut self, built_ins: Arc<BuiltIns>) -> Result<State, Error> {
        let folder = self.state_dir.clone();
        let held = self.node.lock.take();
        blocking(move || {
            let state = match folder {
                Some(folder) => State::open(&folder, held)?,
                None => State::in_memory()?,
            };
            built_ins.clear_temp();
            Ok(state)
        })
        .await
    }

    #[cfg(feature = "shell")]
    async fn open_workspaces(&self) -> Option<crate::workspaces::WorkspaceStore> {
        let store =
            crate::workspaces::WorkspaceStore::new(self.built_ins.workspace.as_ref()?, self.state_dir.as_ref()?);
        let relinked = store.clone();
        if let Err(error) = blocking(move || relinked.relink()).await {
            tracing::warn!(%error, "a worktree has not followed its repository");
        }
        Some(store)
    }

    fn configure(&self, config: &mut NodeConfig, built_ins: Arc<BuiltIns>) {
        config.built_ins.clone_from(&built_ins.modules);
        config.save_rule = Some(Arc::new(move |approval| built_ins.save_rule(approval)));
        config.approver.clone_from(&self.approver);
        config.on_call.clone_from(&self.on_call);
        config.fleet_name.clone_from(&self.node.fleet_name);
        config.operator_grants.clone_from(&self.node.operator_grants);
        config.resume_all = !self.node.on_request;
        #[cfg(feature = "js")]
        {
            config.engine = Some(Arc::new(crate::js::QuickJs::threaded(crate::state::cache())));
        }
    }

    /// Opens the control socket, if that is asked for.
    fn listen(&self, mesh: &Mesh) -> Result<(), Error> {
        let (true, Some(state)) = (self.has_control_socket, &self.state_dir) else { return Ok(()) };
        let answerer = Answerer::of(mesh);
        let hello = Hello::new(Role::Embedded, &self.node.fleet_name);
        let answer = move |request| answerer.clone().answer(request, hello.clone());
        let socket = control::listen(state, Role::Embedded, TaskTracker::new(), answer)?;
        if let Some(held) = lock(&mesh.0.held).as_mut() {
            held.socket = Some(socket);
        }
        Ok(())
    }

    /// Puts the builder's fleet, tools and pruning in force on a mesh that is running.
    #[cfg(feature = "cli")]
    pub(crate) async fn apply_to(self, mesh: &Mesh) -> Result<(), Error> {
        self.check()?;
        let built_ins = BuiltIns::new(&self.built_ins, self.state_dir.as_deref())?;
        mesh.0.node.reconfigure(built_ins.equip(self.fleet), built_ins.modules).await?;
        mesh.0.prune_after(self.prune_after);
        Ok(())
    }

    fn check(&self) -> Result<(), Error> {
        let invalid = |message: String| Err(Error::new(ErrorCode::InvalidConfig, message));
        assembly::check(&self.fleet, cfg!(feature = "js"))?;
        #[cfg(feature = "quic")]
        self.network.check()?;
        if self.has_control_socket && self.in_memory {
            return invalid("`control_socket` needs a `state_dir`, in which the socket lies".into());
        }
        let has_workspaces = cfg!(feature = "shell") && self.state_dir.is_some() && self.built_ins.workspace.is_some();
        if let Some(agent) = assembly::first_with_own_workspace(&self.fleet)
            && !has_workspaces
            && !self.node.on_request
        {
            return invalid(format!(
                "`{agent}` has a workspace of its own, which takes a `workspace`, a `state_dir` and the `shell` feature"
            ));
        }
        match (&self.state_dir, self.in_memory, &self.built_ins.workspace) {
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
            (.., None) => match assembly::first_with_files(&self.fleet) {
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
