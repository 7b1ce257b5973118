//! What has been read of the nodes, members and agents. Every mail looks them up, and they seldom change.

use std::{cell::RefCell, collections::BTreeMap};

use rhizo_schemas::{Identity, Name, NodeId, PublicKey};

use super::{AgentRow, MemberRow, Sql};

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
}

impl Memo {
    /// Must go with each write to what it holds. The counts of open jobs and of the backlog are no part of that.
    pub(super) fn clear(&self) {
        let Self { nodes, members, agents, agents_by_name, remote_by_name } = self;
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
        let mut entries = self.0.borrow_mut();
        if entries.len() == MAX_ENTRIES {
            entries.clear();
        }
        entries.insert(key, value.clone());
        Ok(value)
    }

    fn clear(&self) {
        self.0.borrow_mut().clear();
    }
}
