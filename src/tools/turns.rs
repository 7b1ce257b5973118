//! Work on one path is serial.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, Weak},
};

use crate::system::lock;

/// A lock for each real path that a call is at.
#[derive(Debug, Default)]
pub(crate) struct Turns(Mutex<BTreeMap<PathBuf, Weak<tokio::sync::Mutex<()>>>>);

impl Turns {
    pub(super) fn of(&self, path: &Path) -> Arc<tokio::sync::Mutex<()>> {
        let mut locks = lock(&self.0);
        if let Some(found) = locks.get(path).and_then(Weak::upgrade) {
            return found;
        }
        locks.retain(|_, other| other.strong_count() > 0);
        let made = Arc::default();
        locks.insert(path.into(), Arc::downgrade(&made));
        made
    }
}
