//! Listing keyed sessions, and reading their state.

use rhizo_schemas::{Identity, NodeId, PublicKey, TaskId, Timestamp};
use serde::Serialize;
use serde_json::{Map, Value};

use crate::tables::{Db, Sql};

/// What one sender keeps with one agent under one key.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct KeyedSession {
    /// The id of the session's first task, which stays the session's id once that task is pruned.
    pub id: TaskId,
    /// The agent that works on the session's tasks.
    pub agent: String,
    /// The sender, to whom the key belongs.
    pub from: String,
    /// The key that the sender has chosen.
    pub key: String,
    /// How many of the session's tasks are open.
    pub open: u32,
    /// The task that the session was sent last.
    pub latest_task: TaskId,
    /// When that task arrived.
    pub used_at: Timestamp,
}

/// Which keyed sessions to list. The default is the 50 that were begun last.
#[derive(Clone, Debug)]
#[must_use]
pub struct SessionFilter {
    agent: Option<String>,
    before: Option<TaskId>,
    limit: u32,
}

impl Default for SessionFilter {
    fn default() -> Self {
        Self { agent: None, before: None, limit: 50 }
    }
}

impl SessionFilter {
    /// Lists only the sessions of this agent.
    pub fn agent(self, agent: impl Into<String>) -> Self {
        Self { agent: Some(agent.into()), ..self }
    }

    /// Lists only the sessions that were begun before the one with this id. Give the last of a page to get the next.
    pub fn before(self, id: TaskId) -> Self {
        Self { before: Some(id), ..self }
    }

    /// Lists at most so many sessions.
    pub fn limit(self, limit: u32) -> Self {
        Self { limit, ..self }
    }
}

pub(super) fn list(db: Db<'_>, filter: &SessionFilter) -> Sql<Vec<KeyedSession>> {
    let sql = "SELECT id FROM keyed_sessions WHERE id < ?1
               AND (?2 IS NULL OR +agent IN (SELECT key FROM members WHERE name = ?2 AND NOT removed))
               ORDER BY id DESC LIMIT ?3";
    let before = filter.before.unwrap_or(TaskId::from_bytes([0xff; 16]));
    describe_all(db, db.all(sql, &[&before, &filter.agent, &filter.limit])?)
}

/// The sessions that an agent has under this key: one for each sender.
pub(super) fn with_key(db: Db<'_>, agent: &str, key: &str) -> Sql<Vec<KeyedSession>> {
    let sql = "SELECT id FROM keyed_sessions
               WHERE agent IN (SELECT key FROM members WHERE name = ? AND NOT removed) AND key = ?";
    describe_all(db, db.all(sql, &[&agent, &key])?)
}

fn describe_all(db: Db<'_>, ids: Vec<TaskId>) -> Sql<Vec<KeyedSession>> {
    let Some(here) = db.first::<NodeId>("SELECT id FROM node", &[])? else { return Ok(Vec::new()) };
    let parties = "SELECT agent, sender_node, sender FROM keyed_sessions WHERE id = ?";
    let rest = "SELECT key, latest_task, used_at, (SELECT count(*) FROM jobs WHERE open AND keyed_session = id)
                FROM keyed_sessions WHERE id = ?";
    let mut sessions = Vec::new();
    for id in ids {
        let Some((agent, node, sender)) = db.first::<(PublicKey, NodeId, PublicKey)>(parties, &[&id])? else {
            continue;
        };
        let Some((key, latest_task, used_at, open)) = db.first(rest, &[&id])? else { continue };
        let agent = db.label_at(here, Identity { node: here, key: agent })?;
        let from = db.label_at(here, Identity { node, key: sender })?;
        sessions.push(KeyedSession { id, agent, from, key, open, latest_task, used_at });
    }
    Ok(sessions)
}

pub(super) fn state(db: Db<'_>, session: TaskId) -> Sql<Map<String, Value>> {
    let mut state = Map::new();
    for key in db.session_keys(session)? {
        let text = db.session_value(session, &key)?.unwrap_or_default();
        state.insert(key, serde_json::from_str(&text).unwrap_or_default());
    }
    Ok(state)
}
