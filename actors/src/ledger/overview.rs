//! What a person wants to know of a ledger. No answer takes longer for the finished work that it holds.

use std::collections::BTreeMap;

use rhizo_schemas::{Error, Event, EventKind, Identity, NodeId, Outcome, PublicKey, Spend, TaskId, Timestamp, Usage};
use serde::Serialize;
use serde_json::Value;

use super::{Db, JobRow, Records, Sql, mail::damaged, sql::Json};
use crate::ports::Message;

/// The most open jobs that are described, and the latest delegations that make up the graph.
const MAX_ACTIVITIES: u32 = 500;
const RECENT_DELEGATIONS: u32 = 2000;

/// A root task or note, or the first of a tree that came from another node.
#[derive(Debug, Serialize)]
pub struct TaskSummary {
    /// Its id.
    pub task: TaskId,
    /// Its sender.
    pub from: String,
    /// Its recipient.
    pub to: String,
    /// The start of its input.
    pub preview: String,
    /// `queued`, `running`, `paused`, or the outcome.
    pub state: &'static str,
    /// Why it did not complete.
    pub error: Option<Error>,
    /// When it was sent.
    pub opened: Timestamp,
    /// When it ended.
    pub ended: Option<Timestamp>,
    /// Of its whole tree.
    pub usage: Usage,
}

/// A member that can be given tasks.
#[derive(Debug, Default, Serialize)]
pub struct AgentStatus {
    /// `name`, or `name@node` on another node.
    pub name: String,
    /// What it is for.
    pub description: String,
    /// The fleet's agent that it is a copy of, if it was spawned.
    pub template: Option<String>,
    /// Its open tasks and notes on this node.
    pub open: u32,
}

/// An open job, and what it is waiting for.
#[derive(Debug, Serialize)]
pub struct Activity {
    /// The task or note.
    pub task: TaskId,
    /// The root of its tree.
    pub root: TaskId,
    /// Who works on it.
    pub agent: String,
    /// `rollback`, `resume`, `agent`, `approval`, `call`, `reply`, `model`, `provider`, `slot`, or `nothing` while it computes or sleeps.
    pub waits_for: &'static str,
    /// Which approval, call or reply; or the model whose provider has failed, and how.
    pub detail: String,
    /// Since when.
    pub since: Timestamp,
    /// When a provider is tried again.
    pub until: Option<Timestamp>,
}

/// The tasks that one member has lately given another.
#[derive(Debug, Serialize)]
pub struct Edge {
    from: String,
    to: String,
    tasks: u32,
    open: u32,
}

/// A node of the mesh.
#[derive(Clone, Debug, Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct NodeStatus {
    /// What follows the `@` in `name@node`.
    pub name: String,
    /// Its public key.
    pub key: String,
    /// Where it listens.
    pub addresses: Vec<String>,
    /// Whether it is this one.
    pub here: bool,
    /// Whether it has been removed.
    pub revoked: bool,
    /// Whether mail gets there now.
    pub reachable: bool,
    /// What went wrong at the last try.
    pub problem: Option<String>,
    /// How many mails and records it has yet to acknowledge.
    pub backlog: u32,
}

/// All that this node knows of one task.
#[derive(Debug, Serialize)]
pub struct SessionView {
    input: Value,
    result: Value,
    transcript: Vec<Message>,
    events: Vec<Event>,
}

impl Records {
    /// The latest roots before this one, or of those only the unfinished.
    pub fn tasks(&self, only_open: bool, before: Option<TaskId>, most: u32) -> Result<Vec<TaskSummary>, Error> {
        let sql = match only_open {
            true => "SELECT root FROM jobs INDEXED BY open_jobs_by_root WHERE open AND root < ?1
                     UNION SELECT root FROM delegations INDEXED BY open_delegations_by_deadline WHERE outcome IS NULL AND root < ?1
                     ORDER BY root DESC LIMIT ?2",
            false => "SELECT task FROM roots WHERE task < ?1 ORDER BY task DESC LIMIT ?2",
        };
        let before = before.unwrap_or(TaskId::from_bytes([0xff; 16]));
        self.0.with(|db| {
            db.all(sql, &[&before, &most])?.into_iter().filter_map(|root| db.summary(root).transpose()).collect()
        })
    }

    /// The same of one root.
    pub fn summary(&self, root: TaskId) -> Result<Option<TaskSummary>, Error> {
        self.0.with(|db| db.summary(root))
    }

    /// This node's agents under one fleet file, or under any, and those of other nodes that it may address.
    pub fn agents(&self, fleet: Option<&str>) -> Result<Vec<AgentStatus>, Error> {
        let sql = "SELECT m.name, description, iif(creator IS NULL, NULL, template), open FROM members m JOIN agents USING (key)
                   WHERE NOT removed AND NOT absent AND fleet = coalesce(?, fleet)
                   UNION ALL SELECT m.name || '@' || n.name, description, NULL, 0 FROM members m JOIN nodes n ON n.id = m.node
                   WHERE n.current AND remote AND NOT removed AND m.node != (SELECT id FROM node) ORDER BY 1";
        let rows = self.0.with(|db| db.all(sql, &[&fleet]))?.into_iter();
        Ok(rows.map(|(name, description, template, open)| AgentStatus { name, description, template, open }).collect())
    }

    /// Every node that a roster has listed. The ledger does not know which are reachable.
    pub fn nodes(&self) -> Result<Vec<NodeStatus>, Error> {
        self.0.with(|db| {
            let listed =
                db.roster()?.and_then(|roster| roster.claim().ok()).map(|roster| roster.nodes).unwrap_or_default();
            let status = |(id, name, here, backlog): (NodeId, _, _, _)| {
                let entry = listed.iter().find(|node| node.id == id);
                let addresses = entry.map(|node| node.addresses.clone()).unwrap_or_default();
                NodeStatus {
                    name,
                    key: id.to_string(),
                    addresses,
                    here,
                    revoked: entry.is_none(),
                    reachable: false,
                    problem: None,
                    backlog,
                }
            };
            Ok(db
                .all("SELECT id, name, id = (SELECT id FROM node), backlog FROM nodes ORDER BY name, current", &[])?
                .into_iter()
                .map(status)
                .collect())
        })
    }

    /// The open jobs, those that have started first. Of very many, the rest are left out.
    pub fn activities(&self) -> Result<Vec<Activity>, Error> {
        let sql = "SELECT * FROM jobs INDEXED BY open_jobs_by_deadline WHERE open ORDER BY NOT started, mail LIMIT ?";
        self.0.with(|db| {
            let (mut heard, approvals) = (BTreeMap::new(), db.waiting_approvals()?);
            let mut model_waits = BTreeMap::from_iter(db.model_waits()?);
            let describe = |job: JobRow| {
                let (task, root) = (job.id.task, job.root);
                if !heard.contains_key(&task) {
                    let sql = "SELECT task, max(at) FROM events WHERE root = ? GROUP BY task";
                    heard.extend(db.all::<(TaskId, Timestamp)>(sql, &[&root])?);
                }
                let last = heard.get(&task).copied().unwrap_or(task.made_at());
                let mut until = None;
                let (waits_for, detail, since) = match approvals.iter().find(|approval| approval.task == task) {
                    _ if db.is_held_by_rollback(root)? => ("rollback", String::new(), last),
                    _ if db.is_paused(root)? => ("resume", String::new(), heard.get(&root).copied().unwrap_or(last)),
                    _ if db.is_absent(job.id.agent)? => ("agent", String::new(), last),
                    Some(approval) => {
                        ("approval", format!("{:.8} {}", approval.id, approval.operation), approval.asked_at)
                    }
                    None => match model_waits.remove(&task) {
                        Some(waiting) => {
                            until = Some(waiting.until);
                            ("provider", format!("{}: {}", waiting.model, waiting.reason), waiting.since)
                        }
                        None => db.wait_of(&job, last)?,
                    },
                };
                Ok(Activity { task, root, agent: db.name_of(job.id.agent, None)?, waits_for, detail, since, until })
            };
            let jobs: Vec<_> = db.all(sql, &[&MAX_ACTIVITIES])?.into_iter().map(describe).collect::<Sql<_>>()?;
            Ok(jobs.into_iter().chain(db.waits_for_other_nodes()?).take(MAX_ACTIVITIES as usize).collect())
        })
    }

    /// The open jobs that wait to try a model's provider again, each with when it will.
    pub fn provider_waits(&self) -> Result<BTreeMap<TaskId, Timestamp>, Error> {
        Ok(self.0.with(|db| db.model_waits())?.into_iter().map(|(task, waiting)| (task, waiting.until)).collect())
    }

    /// Who has given whom the open tasks, and the latest ones.
    pub fn edges(&self) -> Result<Vec<Edge>, Error> {
        let sql = "SELECT sender, recipient_node, recipient, count(*), sum(outcome IS NULL) FROM (
                       SELECT * FROM (SELECT task, sender, recipient_node, recipient, outcome FROM delegations ORDER BY task DESC LIMIT ?)
                       UNION SELECT task, sender, recipient_node, recipient, outcome
                       FROM delegations INDEXED BY open_delegations_by_deadline WHERE outcome IS NULL) GROUP BY 1, 2, 3";
        self.0.with(|db| {
            let edge = |(from, node, to, tasks, open)| {
                Ok(Edge { from: db.name_of(from, None)?, to: db.name_of(to, Some(node))?, tasks, open })
            };
            db.all(sql, &[&RECENT_DELEGATIONS])?.into_iter().map(edge).collect()
        })
    }

    /// One task's input, result, whole transcript and events.
    pub fn session(&self, task: TaskId, root: TaskId) -> Result<SessionView, Error> {
        let (input, result) = self.0.with(|db| db.input_and_result(task))??;
        self.0.with(|db| {
            let session = db.job(task)?.map(|job| job.session);
            let messages =
                db.all("SELECT message FROM transcript WHERE session = ? AND place > 0 ORDER BY place", &[&session])?;
            Ok(SessionView {
                input,
                result,
                transcript: messages.into_iter().map(|Json(message)| message).collect(),
                events: db
                    .read_events("SELECT * FROM events WHERE root = ? AND task = ? ORDER BY seq", &[&root, &task])?,
            })
        })
    }
}

impl Db<'_> {
    /// A task's input and result, unless its rows disagree with its signed mail.
    fn input_and_result(&self, task: TaskId) -> Sql<Result<(Value, Value), Error>> {
        let mesh = self.first::<PublicKey>("SELECT mesh FROM node", &[])?;
        let verified = |seq: Option<i64>| {
            let signed = seq.map(|seq| self.signed_mail(seq)).transpose()?.flatten();
            Sql::Ok(signed.zip(mesh).and_then(|((_, signed), mesh)| signed.verify(mesh).ok()))
        };
        let body = |text: &str| serde_json::from_str(text).unwrap_or_default();
        let Some(sent) = self.delegation(task)? else {
            let Some(job) = self.job(task)? else { return Ok(Ok(Default::default())) };
            return Ok(match verified(Some(job.id.mail))? {
                Some(request) if request.task == task => Ok((body(&request.body), Value::Null)),
                _ => Err(damaged(format!("the record of task {task} disagrees with its request"))),
            });
        };
        let Some(request) = verified(Some(sent.mail))?.filter(|mail| sent.is_request(mail)) else {
            return Ok(Err(sent.disagrees_with("request")));
        };
        if sent.outcome != Some(Outcome::Completed) {
            return Ok(Ok((body(&request.body), Value::Null)));
        }
        Ok(match verified(sent.reply)? {
            Some(reply) if sent.is_reply(&reply) => Ok((body(&request.body), body(&reply.body))),
            _ => Err(sent.disagrees_with("reply")),
        })
    }

    /// The operator's open tasks for agents of other nodes, which have no job here.
    fn waits_for_other_nodes(&self) -> Sql<Vec<Activity>> {
        let sql = "SELECT task, recipient_node, recipient FROM delegations INDEXED BY open_delegations_by_parent
                   WHERE outcome IS NULL AND parent IS NULL AND recipient_node != (SELECT id FROM node) LIMIT ?";
        let describe = |(task, node, to): (TaskId, _, _)| {
            let detail = self.name_of(to, Some(node))?;
            Ok(Activity {
                task,
                root: task,
                agent: "operator".into(),
                waits_for: "reply",
                detail,
                since: task.made_at(),
                until: None,
            })
        };
        self.all(sql, &[&MAX_ACTIVITIES])?.into_iter().map(describe).collect()
    }

    fn is_paused(&self, root: TaskId) -> Sql<bool> {
        Ok(self.first("SELECT paused FROM roots WHERE task = ?", &[&root])?.unwrap_or(false))
    }

    fn is_absent(&self, agent: PublicKey) -> Sql<bool> {
        Ok(self.first("SELECT absent FROM agents WHERE key = ?", &[&agent])?.unwrap_or(false))
    }

    /// As in events. Without a node it is this one's.
    fn name_of(&self, key: PublicKey, node: Option<NodeId>) -> Sql<String> {
        let here = self.first("SELECT id FROM node", &[])?.unwrap_or(key);
        self.label_at(here, Identity { node: node.unwrap_or(here), key })
    }

    fn summary(&self, root: TaskId) -> Sql<Option<TaskSummary>> {
        let sql = "SELECT * FROM events WHERE root = ? AND kind ->> 'event' IN ('task_opened', 'note_opened') ORDER BY seq LIMIT 1";
        let Some(Event {
            at: opened,
            task: Some(task),
            kind: EventKind::TaskOpened { from, to, preview, .. } | EventKind::NoteOpened { from, to, preview, .. },
            ..
        }) = self.read_events(sql, &[&root])?.pop()
        else {
            return Ok(None);
        };
        let (job, sent) = (self.open_job(task)?, self.delegation(task)?.filter(|sent| sent.outcome.is_none()));
        let sql =
            "SELECT * FROM events WHERE root = ? AND task = ? AND kind ->> 'event' IN ('task_ended', 'work_ended')
                   ORDER BY seq DESC LIMIT 1";
        let end = if job.is_some() || sent.is_some() { None } else { self.read_events(sql, &[&root, &task])?.pop() };
        let ended = end.as_ref().map(|end| end.at);
        let (state, error) = match end.map(|end| end.kind) {
            Some(EventKind::TaskEnded { outcome, error } | EventKind::WorkEnded { outcome, error }) => {
                (outcome.as_str(), error)
            }
            _ if self.is_paused(root)? || self.is_held_by_rollback(root)? => ("paused", None),
            _ if job.map(|job| job.started).or(sent.map(|sent| sent.accepted)) == Some(true) => ("running", None),
            _ => ("queued", None),
        };
        let usage = self.account(root)?.map_or(Spend::default(), |account| account.spend).into();
        Ok(Some(TaskSummary { task, from, to, preview, state, error, opened, ended, usage }))
    }

    /// `last` is the time of the job's latest event.
    fn wait_of(&self, job: &JobRow, last: Timestamp) -> Sql<(&'static str, String, Timestamp)> {
        let task = job.id.task;
        if !job.started {
            return Ok(("slot", String::new(), last));
        }
        let sql = "SELECT operation, since FROM calls WHERE task = ? AND result IS NULL ORDER BY since LIMIT 1";
        if let Some((operation, since)) = self.first(sql, &[&task])? {
            return Ok(("call", operation, since));
        }
        let sql = "SELECT min(task), recipient_node, recipient, count(*) FROM delegations WHERE parent = ? AND outcome IS NULL HAVING count(*)";
        if let Some((child, node, to, count)) = self.first::<(TaskId, _, _, u32)>(sql, &[&task])? {
            let more = if count > 1 { format!(" and {} more", count - 1) } else { String::new() };
            return Ok(("reply", self.name_of(to, Some(node))? + &more, child.made_at()));
        }
        let asked = self.first("SELECT reservation ->> 'at' FROM reservations WHERE task = ?", &[&task])?;
        Ok(asked.map_or(("nothing", String::new(), last), |since| ("model", String::new(), since)))
    }
}
