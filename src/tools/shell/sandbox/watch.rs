//! What is watched while a command runs, since no sandbox can enforce it beforehand.

use std::{
    os::unix::fs::MetadataExt,
    path::PathBuf,
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::{
    task::spawn_blocking,
    time::{Instant, sleep},
};

use super::{lookout::Lookout, meter::Meter};
use crate::system::lock;

const EVERY: Duration = Duration::from_millis(100);

/// A slow look is followed by a pause so many times as long.
const REST: u32 = 5;

#[derive(Default)]
pub(in crate::tools::shell) struct Watch {
    /// What loses its protection if it is replaced from outside, each with its inode.
    pub(in crate::tools::shell) mounted: Vec<(PathBuf, u64)>,
    pub(in crate::tools::shell) lookout: Option<Lookout>,
    pub(in crate::tools::shell) meter: Option<Meter>,
}

#[derive(Clone)]
pub(in crate::tools::shell) struct Watching(Arc<Mutex<Watch>>);

impl Watch {
    pub(in crate::tools::shell) fn start(self) -> Watching {
        Watching(Arc::new(Mutex::new(self)))
    }

    fn look(&mut self, reaper: u32) -> Option<String> {
        // A mount goes with its file, so one that an editor saves anew lies open to a command that is running.
        let is_new = |(path, inode): &&(PathBuf, u64)| path.symlink_metadata().is_ok_and(|it| it.ino() != *inode);
        if let Some((path, _)) = self.mounted.iter().find(is_new) {
            return Some(format!("{path:?} was replaced, so the sandbox no longer protected it. Run it again"));
        }
        let excess = self.meter.as_ref().and_then(|meter| meter.excess(reaper));
        excess.or_else(|| self.lookout.as_mut()?.objection())
    }
}

impl Watching {
    /// Resolves with the reason why the command must be killed.
    pub(in crate::tools::shell) async fn objection(&self, reaper: u32) -> String {
        let mut pause = EVERY;
        loop {
            sleep(pause).await;
            let watch = self.clone();
            let began = Instant::now();
            if let Ok(Some(reason)) = spawn_blocking(move || lock(&watch.0).look(reaper)).await {
                return reason;
            }
            pause = EVERY.max(began.elapsed() * REST);
        }
    }

    /// Once the command has ended: undoes what it should not have left, and says so.
    pub(in crate::tools::shell) async fn finish(self) -> Vec<String> {
        let finishing = spawn_blocking(move || {
            let Watch { lookout, meter, .. } = std::mem::take(&mut *lock(&self.0));
            let held = lookout.map(Lookout::finish).unwrap_or_default();
            held.into_iter().chain(meter.and_then(|meter| meter.clear_excess())).collect()
        });
        finishing.await.unwrap_or_default()
    }
}
