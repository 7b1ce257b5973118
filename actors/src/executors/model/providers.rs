//! What the sessions of one node know together of their models' providers.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex},
};

use rhizo_schemas::{Spend, TaskId, Timestamp};
use tokio::sync::Notify;

use super::relay::Relay;
use crate::{env::lock, rules::retry::Outage};

#[derive(Default)]
pub(crate) struct Providers {
    /// By provider.
    pub(super) outages: Mutex<BTreeMap<String, Outage>>,
    /// The providers that have answered since the node started, if only with a refusal.
    pub(super) reached: Mutex<BTreeSet<String>>,
    /// Signalled when a provider in an outage answers.
    pub(super) recovered: Notify,
    /// The requests under way.
    pub(super) responding: Mutex<BTreeMap<TaskId, Arc<Relay>>>,
}

impl Providers {
    /// Takes back an outage that a session was waiting out when the node stopped.
    pub(crate) fn restore(&self, provider: String, outage: Outage, now: Timestamp) {
        let mut outages = lock(&self.outages);
        if outages.get(&provider).is_none_or(|known| known.left(now) < outage.left(now)) {
            outages.insert(provider, outage);
        }
    }

    /// What a task's request has cost so far, if one is under way and its model reports its progress.
    pub(crate) fn estimate(&self, task: TaskId) -> Option<Spend> {
        let relay = lock(&self.responding).get(&task).cloned();
        relay?.estimate()
    }
}
