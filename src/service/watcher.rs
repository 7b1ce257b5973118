//! Following what a project's node is doing, in whichever process it runs. A watcher keeps no process from leaving.

use std::{path::PathBuf, sync::Arc, time::Duration};

use rhizo_schemas::{ErrorCode, Live, TaskId};
use tokio::{sync::watch, time::sleep};
use tokio_util::task::AbortOnDropHandle;

use super::client::exchange;
use crate::{Project, control::Request};

/// A busy node is looked at no more often than this.
const PACE: Duration = Duration::from_millis(40);

/// How often a node is looked for while none runs.
const LOOK_FOR_NODE: Duration = Duration::from_millis(400);

/// The latest that is known of a node. Clones share one connection.
#[derive(Clone)]
pub(crate) struct Watcher {
    latest: watch::Receiver<Option<Arc<Live>>>,
    _asking: Arc<AbortOnDropHandle<()>>,
}

impl Watcher {
    /// Begins to follow one tree, or the whole node.
    pub(crate) fn start(project: &Project, root: Option<TaskId>) -> Self {
        let (sender, latest) = watch::channel(None);
        let asking = tokio::spawn(keep_asking(project.state_dir().into(), root, sender));
        Self { latest, _asking: Arc::new(AbortOnDropHandle::new(asking)) }
    }

    /// What is under way, or `None` if no node answers.
    pub(crate) fn latest(&self) -> Option<Arc<Live>> {
        self.latest.borrow().clone()
    }

    /// Resolves once something may have changed since it last resolved, so whoever reads the ledger between two calls
    /// misses nothing. Without a node that is every moment, since a command may have written the ledger.
    pub(crate) async fn changed(&mut self) {
        let _ = self.latest.changed().await;
    }
}

async fn keep_asking(state: PathBuf, root: Option<TaskId>, latest: watch::Sender<Option<Arc<Live>>>) {
    let mut seen = None;
    loop {
        let answer = exchange::<Live>(&state, &Request::Watch { root, seen }).await.map(|(answer, _)| answer);
        match answer {
            Ok(Ok(live)) => {
                seen = Some(live.version);
                latest.send_replace(Some(Arc::new(live)));
                sleep(PACE).await;
            }
            // The node has no room for another wait, and nothing has changed.
            Ok(Err(error)) if error.code == ErrorCode::LedgerBusy => sleep(LOOK_FOR_NODE).await,
            _ => {
                seen = None;
                latest.send_replace(None);
                sleep(LOOK_FOR_NODE).await;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    /// Or else a command that read the ledger just before the change would wait for ever.
    #[tokio::test]
    async fn a_change_that_was_looked_at_still_ends_one_wait() {
        let (sender, latest) = watch::channel(None);
        let mut watcher = Watcher { latest, _asking: Arc::new(AbortOnDropHandle::new(tokio::spawn(async {}))) };
        sender.send_replace(None);
        watcher.latest();
        assert!(watcher.changed().now_or_never().is_some());
        assert!(watcher.changed().now_or_never().is_none());
    }
}
