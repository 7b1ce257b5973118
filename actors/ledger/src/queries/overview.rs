//! A node at a glance: its agents, its peers, and what its open jobs wait for.

use std::collections::BTreeMap;

use rhizo_schemas::{Approval, Identity, NodeId, PublicKey, TaskId, Timestamp};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    job::{JobRow, Rest},
    tables::{Db, Sql, Waiting, select_jobs},
};

/// The most open jobs that are described, and the latest delegations that make up the graph.
const MAX_ACTIVITIES: u32 = 500;
const RECENT_DELEGATIONS: u32 = 2000;

/// A member that can be given tasks.
#[derive(Clone, Debug, Default, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct AgentStatus {
    /// `name`, or `name@node` on another node.
    pub name: String,
    /// What the agent is for.
    pub description: String,
    /// The fleet's agent that this one is a copy of, if it was spawned.
    pub template: Option<String>,
    /// How many open tasks and notes the agent has on this node.
    pub open: u32,
}

/// An open task, and what it is waiting for.
#[derive(Clone, Debug, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct Activity {
    /// The task or note.
    pub task: TaskId,
    /// The root of the task's tree.
    pub root: TaskId,
    /// Who works on the task.
    pub agent: String,
    /// What the task waits for.
    pub waits_for: WaitsFor,
    /// Which approval, call, reply, signal or task; or the model whose provider has failed, and how.
    pub detail: String,
    /// When the wait began.
    pub since: Timestamp,
    /// When a provider is tried again, or a timer or a timeout is due.
    pub until: Option<Timestamp>,
}

/// What an open task waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum WaitsFor {
    /// The operator to accept that the state was restored from a backup.
    Rollback,
    /// The operator to resume its tree.
    Resume,
    /// Its agent to be back in the fleet.
    Agent,
    /// A person to decide on a call.
    Approval,
    /// A tool to answer.
    Call,
    /// Another agent to reply.
    Reply,
    /// Its model to respond.
    Model,
    /// The time to try a failed provider again.
    Provider,
    /// Its agent to have room.
    Slot,
    /// The task before it in its keyed session.
    Session,
    /// A signal.
    Signal,
    /// The end of a durable sleep, or of a step's backoff.
    Timer,
    /// Nothing that the ledger knows of: it computes, or waits for something of its own.
    Nothing,
}

/// The tasks that one member has lately given another.
#[derive(Clone, Debug, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct Edge {
    /// The sender.
    pub from: String,
    /// The recipient.
    pub to: String,
    /// How many tasks were sent.
    pub tasks: u32,
    /// How many of those are open.
    pub open: u32,
}

/// A node of the mesh.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct NodeStatus {
    /// What follows the `@` in `name@node`.
    pub name: String,
    /// The node's public key.
    pub key: String,
    /// Where the node listens.
    pub addresses: Vec<String>,
    /// Whether it is this node.
    pub here: bool,
    /// Whether the node has been removed.
    pub revoked: bool,
    /// Whether mail gets there now.
    pub reachable: bool,
    /// What went wrong at the last try.
    pub problem: Option<String>,
    /// How many mails and records the node has yet to acknowledge.
    pub backlog: u32,
}

/// What an extension has published.
#[derive(Clone, Debug, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct ExtensionStatus {
    /// The extension's name.
    pub extension: String,
    /// The extension's words.
    pub text: String,
    /// When the extension published them.
    pub at: Timestamp,
}

pub(super) fn agents(db: Db<'_>, fleet: Option<&str>) -> Sql<Vec<AgentStatus>> {
    let sql = "SELECT m.name, description, iif(creator IS NULL, NULL, template),
                      (SELECT count(*) FROM jobs WHERE open AND agent = m.key) FROM members m JOIN agents USING (key)
               WHERE NOT removed AND NOT absent AND fleet = coalesce(?, fleet)
               UNION ALL SELECT m.name || '@' || n.name, description, NULL, 0 FROM members m JOIN nodes n ON n.id = m.node
               WHERE n.current AND remote AND NOT removed AND m.node != (SELECT id FROM node) ORDER BY 1";
    let rows = db.all(sql, &[&fleet])?.into_iter();
    Ok(rows.map(|(name, description, template, open)| AgentStatus { name, description, template, open }).collect())
}

pub(super) fn nodes(db: Db<'_>) -> Sql<Vec<NodeStatus>> {
    let listed = db.roster()?.and_then(|roster| roster.claim().ok()).map(|roster| roster.nodes).unwrap_or_default();
    let sql = "SELECT id, name, id = (SELECT id FROM node), backlog FROM nodes ORDER BY name, current";
    let mut nodes = Vec::new();
    for (id, name, here, backlog) in db.all::<(NodeId, _, _, _)>(sql, &[])? {
        let entry = listed.iter().find(|node| node.id == id);
        nodes.push(NodeStatus {
            name,
            key: id.to_string(),
            addresses: entry.map(|node| node.addresses.clone()).unwrap_or_default(),
            here,
            revoked: entry.is_none(),
            reachable: false,
            problem: None,
            backlog,
        });
    }
    Ok(nodes)
}

pub(super) fn extension_statuses(db: Db<'_>) -> Sql<Vec<ExtensionStatus>> {
    let rows = db.all("SELECT extension, text, at FROM extension_status ORDER BY extension", &[])?;
    Ok(rows.into_iter().map(|(extension, text, at)| ExtensionStatus { extension, text, at }).collect())
}

pub(super) fn edges(db: Db<'_>) -> Sql<Vec<Edge>> {
    let sql = "SELECT sender, recipient_node, recipient, count(*), sum(outcome IS NULL) FROM (
                   SELECT * FROM (SELECT task, sender, recipient_node, recipient, outcome FROM delegations ORDER BY task DESC LIMIT ?)
                   UNION SELECT task, sender, recipient_node, recipient, outcome
                   FROM delegations INDEXED BY open_delegations_by_deadline WHERE outcome IS NULL) GROUP BY 1, 2, 3";
    let mut edges = Vec::new();
    for (from, node, to, tasks, open) in db.all(sql, &[&RECENT_DELEGATIONS])? {
        edges.push(Edge { from: name_of(db, from, None)?, to: name_of(db, to, Some(node))?, tasks, open });
    }
    Ok(edges)
}

pub(super) fn activities(db: Db<'_>) -> Sql<Vec<Activity>> {
    let approvals = db.waiting_approvals()?;
    let retries = BTreeMap::from_iter(db.model_waits()?);
    let mut last_events = BTreeMap::new();
    let mut activities = Vec::new();
    let sql = select_jobs!("INDEXED BY open_jobs_by_deadline WHERE open ORDER BY NOT started, mail LIMIT ?");
    for job in db.all::<JobRow>(sql, &[&MAX_ACTIVITIES])? {
        let task = job.id.task;
        if !last_events.contains_key(&task) {
            let sql = "SELECT task, max(at) FROM events WHERE root = ? GROUP BY task";
            last_events.extend(db.all::<(TaskId, Timestamp)>(sql, &[&job.root])?);
        }
        let mut activity = Activity {
            task,
            root: job.root,
            agent: name_of(db, job.id.agent, None)?,
            waits_for: WaitsFor::Nothing,
            detail: String::new(),
            since: last_events.get(&task).copied().unwrap_or(task.made_at()),
            until: None,
        };
        if db.is_held_by_rollback(job.root)? {
            activity.waits_for = WaitsFor::Rollback;
        } else if db.is_paused(job.root)? {
            activity.waits_for = WaitsFor::Resume;
            activity.since = last_events.get(&job.root).copied().unwrap_or(activity.since);
        } else if db.first("SELECT absent FROM agents WHERE key = ?", &[&job.id.agent])? == Some(true) {
            activity.waits_for = WaitsFor::Agent;
        } else if let Some(approval) = approvals.iter().find(|approval| approval.task == task) {
            activity.wait_for_person(approval);
        } else if let Some(waiting) = retries.get(&task) {
            activity.wait_for_provider(waiting);
        } else if let (Rest::InLine, Some(session)) = (job.rest, job.keyed_session) {
            activity.waits_for = WaitsFor::Session;
            activity.detail = db.front_of_session(session)?.map(|it| it.id.task.to_string()).unwrap_or_default();
        } else if job.started {
            activity.find_own_wait(db)?;
        } else {
            activity.waits_for = WaitsFor::Slot;
        }
        activities.push(activity);
    }
    activities.extend(waits_for_other_nodes(db)?);
    activities.truncate(MAX_ACTIVITIES as usize);
    Ok(activities)
}

impl Activity {
    fn wait(&mut self, waits_for: WaitsFor, detail: String, since: Timestamp) {
        self.waits_for = waits_for;
        self.detail = detail;
        self.since = since;
    }

    fn wait_for_person(&mut self, approval: &Approval) {
        self.wait(WaitsFor::Approval, format!("{:.8} {}", approval.id, approval.operation), approval.asked_at);
    }

    fn wait_for_provider(&mut self, waiting: &Waiting) {
        self.wait(WaitsFor::Provider, format!("{}: {}", waiting.model, waiting.reason), waiting.since);
        self.until = Some(waiting.until);
    }

    /// Finds what a running session has itself asked for: a call, a reply, a response, a signal or a timer.
    fn find_own_wait(&mut self, db: Db<'_>) -> Sql<()> {
        let task = self.task;
        let call = "SELECT operation, since FROM calls WHERE task = ? AND result IS NULL ORDER BY since LIMIT 1";
        let reply = "SELECT min(task), recipient_node, recipient, count(*) FROM delegations
                     WHERE parent = ? AND outcome IS NULL HAVING count(*)";
        if let Some((operation, since)) = db.first(call, &[&task])? {
            self.wait(WaitsFor::Call, operation, since);
        } else if let Some((child, node, to, count)) = db.first::<(TaskId, _, _, u32)>(reply, &[&task])? {
            let more = if count > 1 { format!(" and {} more", count - 1) } else { String::new() };
            self.wait(WaitsFor::Reply, name_of(db, to, Some(node))? + &more, child.made_at());
        } else if let Some(since) =
            db.first("SELECT reservation ->> 'at' FROM reservations WHERE task = ?", &[&task])?
        {
            self.wait(WaitsFor::Model, String::new(), since);
        } else if let Some(wait) = db.open_waits_of(task)?.into_iter().next() {
            let waits_for = if wait.signal.is_some() { WaitsFor::Signal } else { WaitsFor::Timer };
            self.wait(waits_for, wait.signal.unwrap_or_default(), wait.since);
            self.until = wait.due;
        }
        Ok(())
    }
}

/// The operator's open tasks for agents of other nodes, which have no job here.
fn waits_for_other_nodes(db: Db<'_>) -> Sql<Vec<Activity>> {
    let sql = "SELECT task, recipient_node, recipient FROM delegations INDEXED BY open_delegations_by_parent
               WHERE outcome IS NULL AND parent IS NULL AND recipient_node != (SELECT id FROM node) LIMIT ?";
    let mut activities = Vec::new();
    for (task, node, to) in db.all::<(TaskId, _, _)>(sql, &[&MAX_ACTIVITIES])? {
        activities.push(Activity {
            task,
            root: task,
            agent: "operator".into(),
            waits_for: WaitsFor::Reply,
            detail: name_of(db, to, Some(node))?,
            since: task.made_at(),
            until: None,
        });
    }
    Ok(activities)
}

/// A member's name, as events have it. Without a node, the member is this node's.
fn name_of(db: Db<'_>, key: PublicKey, node: Option<NodeId>) -> Sql<String> {
    let here = db.first("SELECT id FROM node", &[])?.unwrap_or(key);
    db.label_at(here, Identity { node: node.unwrap_or(here), key })
}
