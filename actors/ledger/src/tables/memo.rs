//! What has been read of the nodes, members, agents and recent tasks. Every mail looks those up several times.

use std::{cell::RefCell, collections::BTreeMap};

use rhizo_schemas::{Identity, Name, NodeId, PublicKey, TaskId};

use super::{AgentRow, DelegationRow, MemberRow, Sql};
use crate::{job::JobRow, rules::budget::Account};

/// A table that is full starts afresh.
const MAX_ENTRIES: usize = 1024;

/// It lasts as long as its node. A transaction that is undone stops the node, so nothing undone is remembered.
#[derive(Default)]
pub(super) struct Memo {
    pub(super) nodes: Table<NodeId, Option<(Name, bool)>>,
    pub(super) members: Table<Identity, Option<MemberRow>>,
    pub(super) agents: Table<PublicKey, Option<AgentRow>>,
    pub(super) agents_by_name: Table<Name, Option<AgentRow>>,
    pub(super) remote_by_name: Table<Name, Vec<MemberRow>>,
    /// Each write to one of these rows sets, changes or forgets its entry.
    pub(super) jobs: Table<TaskId, Option<JobRow>>,
    pub(super) delegations: Table<TaskId, Option<DelegationRow>>,
    pub(super) accounts: Table<TaskId, Option<Account>>,
    /// How many open jobs each agent has.
    pub(super) open_jobs: Table<PublicKey, Option<u32>>,
}

impl Memo {
    /// Must go with each write to nodes, members or agents. The count of a node's backlog is no part of that.
    pub(super) fn forget_members(&self) {
        let Self { nodes, members, agents, agents_by_name, remote_by_name, .. } = self;
        nodes.clear();
        members.clear();
        agents.clear();
        agents_by_name.clear();
        remote_by_name.clear();
    }
}

pub(super) struct Table<K, V>(RefCell<BTreeMap<K, V>>);

impl<K, V> Default for Table<K, V> {
    fn default() -> Self {
        Self(RefCell::default())
    }
}

impl<K: Ord, V: Clone> Table<K, V> {
    pub(super) fn get_or_read(&self, key: K, read: impl FnOnce() -> Sql<V>) -> Sql<V> {
        if let Some(known) = self.0.borrow().get(&key) {
            return Ok(known.clone());
        }
        let value = read()?;
        self.set(key, value.clone());
        Ok(value)
    }

    pub(super) fn set(&self, key: K, value: V) {
        let mut entries = self.0.borrow_mut();
        if entries.len() == MAX_ENTRIES {
            entries.clear();
        }
        entries.insert(key, value);
    }

    pub(super) fn forget(&self, key: &K) {
        self.0.borrow_mut().remove(key);
    }

    pub(super) fn clear(&self) {
        self.0.borrow_mut().clear();
    }
}

impl<K: Ord, Row> Table<K, Option<Row>> {
    /// Makes the change that a statement has made to a row, if that row is here.
    pub(super) fn change(&self, key: &K, change: impl FnOnce(&mut Row)) {
        if let Some(Some(row)) = self.0.borrow_mut().get_mut(key) {
            change(row);
        }
    }
}
