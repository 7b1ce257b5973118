//! Values that exist only while somebody holds them, so that a task at rest takes no memory.

use std::{
    collections::BTreeMap,
    ops::Deref,
    sync::{Arc, Mutex},
};

use tokio::sync::OwnedMutexGuard;

use crate::sync::lock;

/// Each value, with how many entries hold it.
type Values<K, V> = Arc<Mutex<BTreeMap<K, (Arc<V>, usize)>>>;

/// Gives all who hold one key at the same time the same value.
pub(crate) struct Registry<K, V>(Values<K, V>);

/// A hold on one value of a [`Registry`].
pub(crate) struct Entry<K: Ord, V> {
    values: Values<K, V>,
    key: K,
    value: Arc<V>,
}

impl<K, V> Default for Registry<K, V> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<K: Ord + Clone, V: Default> Registry<K, V> {
    pub(crate) fn hold(&self, key: K) -> Entry<K, V> {
        let mut values = lock(&self.0);
        let (value, holders) = values.entry(key.clone()).or_default();
        *holders += 1;
        Entry { values: self.0.clone(), key, value: value.clone() }
    }

    /// The value of a key, if anybody holds it.
    pub(crate) fn find(&self, key: &K) -> Option<Arc<V>> {
        lock(&self.0).get(key).map(|(value, _)| value.clone())
    }
}

impl<K: Ord, V> Deref for Entry<K, V> {
    type Target = V;

    fn deref(&self) -> &V {
        &self.value
    }
}

impl<K: Ord, V> Drop for Entry<K, V> {
    fn drop(&mut self) {
        let mut values = lock(&self.values);
        let Some((_, holders)) = values.get_mut(&self.key) else { return };
        *holders -= 1;
        if *holders == 0 {
            values.remove(&self.key);
        }
    }
}

/// A lock for each key.
pub(crate) type Turns<K> = Registry<K, tokio::sync::Mutex<()>>;

/// The lock of one key. The next in line gets it once this is dropped.
pub(crate) struct Turn<K: Ord> {
    _guard: OwnedMutexGuard<()>,
    _entry: Entry<K, tokio::sync::Mutex<()>>,
}

impl<K: Ord + Clone> Turns<K> {
    pub(crate) async fn take(&self, key: K) -> Turn<K> {
        let entry = self.hold(key);
        Turn { _guard: entry.value.clone().lock_owned().await, _entry: entry }
    }
}
