//! What a ledger is told of its node and its fleet. It is data: no agent's code comes here.

use std::{collections::BTreeMap, path::PathBuf, sync::Arc};

use rhizo_schemas::{
    Address, Budget, Envelope, Identity, Kind, MailId, MeshId, NodeId, SecretKey, TaskId, TaskOptions, Timestamp,
    Verifier,
    fleet::{Access, AgentLimits, HookEvent, Limits, Workspace},
};

use crate::rules::{authority::Authority, timing::Timing};

/// The operator's key is derived from this salt. An agent's salt is random.
pub(crate) const OPERATOR_SALT: &[u8] = b"operator";

/// The source of ids, salts and seeds.
pub trait Entropy: Send + Sync {
    /// Fills `bytes`.
    fn fill(&self, bytes: &mut [u8]);
}

/// What stays the same for as long as a node runs.
pub struct Settings {
    pub mesh: MeshId,
    pub node: NodeId,
    pub key: SecretKey,
    /// The owner's key, on the one node that signs rosters.
    pub owner: Option<SecretKey>,
    pub operator: Identity,
    pub verifier: Verifier,
    /// Which of the project's fleet files is in force.
    pub fleet_name: String,
    /// What the operator has granted every agent for this run. Each tree keeps it as its most.
    pub ceiling: BTreeMap<String, Access>,
    /// Whether the node works on all that is open, or only on the trees that it is asked for.
    pub works_on_all: bool,
    entropy: Arc<dyn Entropy>,
}

impl Settings {
    /// The settings of a node that does not own its mesh, and works on all that is open.
    pub fn new(mesh: MeshId, key: SecretKey, entropy: Arc<dyn Entropy>) -> Self {
        let node = key.public();
        Self {
            mesh,
            node,
            operator: Identity { node, key: key.derive(OPERATOR_SALT).public() },
            key,
            owner: None,
            verifier: Verifier::new(mesh),
            fleet_name: String::new(),
            ceiling: BTreeMap::new(),
            works_on_all: true,
            entropy,
        }
    }

    pub fn random<const N: usize>(&self) -> [u8; N] {
        let mut bytes = [0; N];
        self.entropy.fill(&mut bytes);
        bytes
    }

    /// An envelope with no reply address, ancestors, budget, options or body.
    pub(crate) fn envelope(&self, now: Timestamp, heading: Heading) -> Envelope {
        let Heading { kind, task, sender, recipient, expires } = heading;
        Envelope {
            mesh: self.mesh,
            id: MailId::new(now, self.random()),
            sender,
            recipient,
            reply_to: None,
            kind,
            task,
            chain: Vec::new(),
            expires,
            budget: Budget::None,
            options: "{}".into(),
            body: "null".into(),
        }
    }
}

/// What every envelope has.
pub(crate) struct Heading {
    pub(crate) kind: Kind,
    pub(crate) task: TaskId,
    pub(crate) sender: Identity,
    pub(crate) recipient: Address,
    pub(crate) expires: Timestamp,
}

/// The fleet in force. [`Reconfigure`](crate::commands::Reconfigure) replaces it whole.
#[derive(Debug, Default)]
pub struct FleetSettings {
    /// The agents that live on this node, the operator too, by name. Building a map copies its values, so they are boxed.
    pub templates: BTreeMap<String, Box<Template>>,
    pub limits: Limits,
    /// Whether any agent works elsewhere than in the project's folder.
    pub has_workspaces: bool,
    /// Whether any extension is a method, and so waits for its sessions to end.
    pub has_methods: bool,
    /// The names of the extensions that may publish a status.
    pub publishers: Vec<String>,
    pub schedules: BTreeMap<String, ScheduledTask>,
    /// What each hook that notifies is told of, by the hook's id.
    pub hooks: BTreeMap<String, HookEvent>,
}

/// A task that the operator sends whenever it is due.
#[derive(Clone, Debug)]
pub struct ScheduledTask {
    pub timing: Timing,
    pub to: String,
    pub input: serde_json::Value,
    pub options: TaskOptions,
    pub overlaps: bool,
    pub catches_up: bool,
    /// When a simulation has seen enough of it.
    pub until: Option<Timestamp>,
}

impl FleetSettings {
    /// The limits of the agents that run this template.
    pub fn limits_of(&self, template: &str) -> Limits {
        self.templates.get(template).map_or(self.limits, |template| template.limits.table().over(self.limits))
    }
}

/// One agent of a fleet. Spawned agents are copies of one.
#[derive(Clone, Debug)]
pub struct Template {
    pub kind: TemplateKind,
    pub description: String,
    /// The JSON Schema of the agent's input, if that is typed.
    pub input: Option<serde_json::Value>,
    /// Whether other nodes may address the agent.
    pub remote: bool,
    /// Without the defaults.
    pub grants: BTreeMap<String, Access>,
    pub folder: Option<PathBuf>,
    pub workspace: Workspace,
    /// `None` means every member.
    pub delegates_to: Option<Vec<String>>,
    pub limits: AgentLimits,
}

impl Template {
    /// Made on demand, since keeping it would cost each idle agent a kilobyte.
    pub fn authority(&self, name: &str) -> Authority {
        let mut authority = Authority::new(name, &self.grants, self.folder.as_deref());
        authority.workspace = self.workspace;
        authority.addressees = self.delegates_to.as_ref().map(|names| names.iter().cloned().collect());
        authority
    }
}

/// What drives an agent's sessions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TemplateKind {
    /// A script or a Rust handler.
    Code,
    Model,
    /// Another program.
    Outside,
}

impl TemplateKind {
    /// Whether such an agent has conversations that a task can continue.
    pub fn converses(self) -> bool {
        self != Self::Code
    }
}
