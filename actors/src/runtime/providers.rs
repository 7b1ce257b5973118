//! What the sessions of one node know together of their models' providers.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex},
};

use rhizo_schemas::{Spend, TaskId, Timestamp};
use serde_json::Value;
use tokio::sync::Notify;

use crate::{rules::retry::Outage, sync::lock};

/// A model request that is under way.
pub(crate) trait Meter: Send + Sync {
    /// What the request has cost so far, unless its model reports nothing.
    fn cost_so_far(&self) -> Option<Spend>;
}

#[derive(Default)]
pub(crate) struct Providers {
    /// By provider.
    pub(crate) outages: Mutex<BTreeMap<String, Outage>>,
    /// The providers that have answered since the node started, if only with a refusal.
    pub(crate) reached: Mutex<BTreeSet<String>>,
    /// Signalled when a provider in an outage answers.
    pub(crate) recovered: Notify,
    /// The requests under way.
    pub(crate) responding: Mutex<BTreeMap<TaskId, Arc<dyn Meter>>>,
}

impl Providers {
    /// Takes back the outages that sessions were waiting out when the node stopped.
    pub(crate) fn restore(&self, stored: Vec<(String, Value)>, now: Timestamp) {
        let mut outages = lock(&self.outages);
        for (provider, outage) in stored {
            if let Ok(outage) = serde_json::from_value::<Outage>(outage)
                && outages.get(&provider).is_none_or(|known| known.left(now) < outage.left(now))
            {
                outages.insert(provider, outage);
            }
        }
    }

    /// What a task's request has cost so far, if one is under way and its model reports its progress.
    pub(crate) fn cost_so_far(&self, task: TaskId) -> Option<Spend> {
        let meter = lock(&self.responding).get(&task).cloned();
        meter?.cost_so_far()
    }
}
