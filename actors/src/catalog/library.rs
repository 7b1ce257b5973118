//! A node's current revision, the sources that renew it, and the snapshots that keep an old one in use.

use std::{
    collections::BTreeMap,
    ops::Deref,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::future::join_all;
use rhizo_schemas::{Error, ErrorCode};
use tokio::time::Instant;
use tokio_util::{
    sync::CancellationToken,
    task::{TaskTracker, task_tracker::TaskTrackerToken},
};

use super::revision::Revision;
use crate::{
    fleet::{Listing, Module, ToolSource, naming},
    sync::lock,
};

/// A source that failed is left alone for this long, and twice as long after each further failure.
const FIRST_RETRY: Duration = Duration::from_secs(1);
const MAX_DOUBLINGS: u32 = 8;

/// How long a pass waits for such a retry. It goes on without the pass.
const RETRY_PATIENCE: Duration = Duration::from_secs(1);

/// Tells the operator about the module with this id, unless that is `None`. Returns the text with secrets masked.
pub(crate) type Warn = Arc<dyn Fn(Option<&str>, String) -> String + Send + Sync>;

pub(crate) struct Library {
    state: Arc<Mutex<State>>,
    snapshots: TaskTracker,
    closing: CancellationToken,
}

#[derive(Default)]
struct State {
    revision: Arc<Revision>,
    feeds: BTreeMap<String, Arc<Feed>>,
}

/// An open source. One that was replaced is dropped with the last revision that has its tools.
struct Feed {
    module: Arc<Module>,
    source: Arc<dyn ToolSource>,
    /// Held while listing, so that passes which start together list once.
    progress: tokio::sync::Mutex<Progress>,
}

#[derive(Default)]
struct Progress {
    listed: Option<u64>,
    failures: u32,
    retry_at: Option<Instant>,
    warned: Vec<String>,
}

/// A revision, and a hold on the sources behind it.
#[derive(Clone)]
pub(crate) struct Snapshot {
    revision: Arc<Revision>,
    _hold: TaskTrackerToken,
}

impl Deref for Snapshot {
    type Target = Revision;

    fn deref(&self) -> &Revision {
        &self.revision
    }
}

impl State {
    fn put(&mut self, module: Module) {
        let module = Arc::new(module);
        self.feeds.remove(&module.id);
        if let Some(open) = &module.source {
            let feed = Feed { module: module.clone(), source: open(), progress: Default::default() };
            self.feeds.insert(module.id.clone(), Arc::new(feed));
        }
        Arc::make_mut(&mut self.revision).put(module, Vec::new());
    }
}

impl Progress {
    fn is_due(&self, version: u64) -> bool {
        self.listed != Some(version) && self.retry_at.is_none_or(|at| at <= Instant::now())
    }
}

impl Feed {
    async fn list(self: Arc<Self>, state: &Mutex<State>, warn: Warn) {
        let mut progress = self.progress.lock().await;
        let id = &self.module.id;
        let version = self.source.version();
        if !progress.is_due(version) {
            return;
        }
        let listing = self.source.list().await.map_err(|reason| warn(None, reason));
        let mut state = lock(state);
        if !state.feeds.get(id).is_some_and(|current| Arc::ptr_eq(current, &self)) {
            return;
        }
        let revision = Arc::make_mut(&mut state.revision);
        let warnings = match listing {
            Ok(Listing { tools, warnings, instructions }) => {
                progress.listed = Some(version);
                progress.failures = 0;
                revision.put(Arc::new(Module { instructions, ..Module::clone(&self.module) }), tools);
                warnings
            }
            // The tools that it had stay: a call of one tries the source again.
            Err(reason) => {
                progress.retry_at = Some(Instant::now() + FIRST_RETRY * (1 << progress.failures.min(MAX_DOUBLINGS)));
                progress.failures += 1;
                revision.unavailable.insert(id.clone(), reason.clone());
                vec![format!("it is unavailable: {reason}")]
            }
        };
        drop(state);
        warnings
            .iter()
            .filter(|warning| !progress.warned.contains(warning))
            .for_each(|new| drop(warn(Some(id), new.clone())));
        progress.warned = warnings;
    }
}

impl Library {
    pub(crate) fn new(modules: impl IntoIterator<Item = Module>) -> Self {
        let library = Self { state: Arc::default(), snapshots: TaskTracker::new(), closing: CancellationToken::new() };
        library.replace(modules);
        library
    }

    /// Replaces every module, for the passes that start from now on.
    pub(crate) fn replace(&self, modules: impl IntoIterator<Item = Module>) {
        let mut state = State::default();
        modules.into_iter().for_each(|module| state.put(module));
        *lock(&self.state) = state;
    }

    /// Adds a module, or replaces the one with its id, for the passes that start from now on.
    pub(crate) fn install(&self, module: Module) -> Result<(), Error> {
        let mut state = lock(&self.state);
        let is_kept = |other: &&Module| other.id != module.id && !other.is_built_in();
        let kept = state.revision.modules.values().map(Arc::as_ref).filter(is_kept);
        naming::check(&kept.chain([&module]).collect::<Vec<_>>())?;
        if module.shared_grant.is_none() && !state.revision.modules.contains_key(&module.id) {
            let message = format!(
                "no agent can have a grant for `{}`; put a module with that id in the fleet, or share another's grant",
                module.id
            );
            return Err(Error::new(ErrorCode::InvalidConfig, message));
        }
        state.put(module);
        Ok(())
    }

    /// Brings the sources of the `wanted` modules up to date, and takes a snapshot of the result.
    pub(crate) async fn snapshot(&self, wanted: impl Fn(&Module) -> bool, warn: impl Fn() -> Warn) -> Snapshot {
        let hold = self.snapshots.token();
        let mut feeds: Vec<_> = lock(&self.state).feeds.values().cloned().collect();
        feeds.retain(|feed| wanted(&feed.module));
        join_all(feeds.into_iter().map(|feed| self.renew(feed, warn()))).await;
        Snapshot { revision: lock(&self.state).revision.clone(), _hold: hold }
    }

    async fn renew(&self, feed: Arc<Feed>, warn: Warn) {
        let has_failed = lock(&self.state).revision.unavailable.contains_key(&feed.module.id);
        match feed.progress.try_lock() {
            Ok(progress) if !progress.is_due(feed.source.version()) => return,
            Err(_) if has_failed => return,
            _ => {}
        }
        let state = self.state.clone();
        let closing = self.closing.clone();
        let listing = tokio::spawn(closing.run_until_cancelled_owned(async move { feed.list(&state, warn).await }));
        let _ = tokio::time::timeout(if has_failed { RETRY_PATIENCE } else { Duration::MAX }, listing).await;
    }

    /// Waits for the snapshots, though no longer than `patience`, and then closes the sources.
    pub(crate) async fn close(&self, patience: Duration) {
        self.snapshots.close();
        self.closing.cancel();
        let feeds = std::mem::take(&mut lock(&self.state).feeds);
        if !feeds.is_empty() {
            let _ = tokio::time::timeout(patience, self.snapshots.wait()).await;
            join_all(feeds.values().map(|feed| feed.source.close())).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

    use async_trait::async_trait;
    use futures_util::FutureExt;

    use super::*;
    use crate::Tool;

    /// Has one tool, named for its version. An odd version cannot be listed, and version 4 takes an hour.
    #[derive(Default)]
    struct Counting {
        version: AtomicU64,
        lists: AtomicU64,
        closed: AtomicBool,
    }

    #[async_trait]
    impl ToolSource for Counting {
        fn version(&self) -> u64 {
            self.version.load(Relaxed)
        }

        async fn list(&self) -> Result<Listing, String> {
            self.lists.fetch_add(1, Relaxed);
            tokio::time::sleep(Duration::from_secs(if self.version() == 4 { 3600 } else { 0 })).await;
            let tools = vec![Tool::new(format!("v{}", self.version()), "", async |_, (): ()| Ok(()))];
            if self.version() % 2 == 1 { Err("down".into()) } else { Ok(Listing { tools, ..Listing::default() }) }
        }

        async fn close(&self) {
            self.closed.store(true, Relaxed);
        }
    }

    fn library() -> (Arc<Counting>, Library) {
        let source = Arc::<Counting>::default();
        (source.clone(), Library::new([Module::new("m").sourced(Vec::new(), move || source.clone())]))
    }

    async fn snapshot(library: &Library) -> Snapshot {
        library.snapshot(|_| true, || Arc::new(|_, text| text)).await
    }

    #[tokio::test(start_paused = true)]
    async fn a_lease_keeps_its_revision_and_holds_off_closing() {
        let (source, library) = library();
        let old = snapshot(&library).await;
        source.version.store(2, Relaxed);
        let paths = |snapshot: &Snapshot| snapshot.operations.keys().cloned().collect::<Vec<_>>();
        assert_eq!([paths(&snapshot(&library).await), paths(&old)], [["m.v2"], ["m.v0"]]);

        let mut closing = library.close(Duration::from_secs(60)).boxed();
        assert!(tokio::time::timeout(Duration::from_secs(30), &mut closing).await.is_err());
        assert!(!source.closed.load(Relaxed));
        drop(old);
        assert!(closing.now_or_never().is_some() && source.closed.load(Relaxed));
    }

    #[tokio::test(start_paused = true)]
    async fn a_source_that_failed_is_asked_again_only_after_a_pause() {
        let (source, library) = library();
        source.version.store(1, Relaxed);
        assert_eq!(snapshot(&library).await.unavailable["m"], "down");
        source.version.store(2, Relaxed);
        assert!(snapshot(&library).await.operations.is_empty());
        tokio::time::sleep(FIRST_RETRY).await;
        assert!(snapshot(&library).await.unavailable.is_empty() && snapshot(&library).await.get("m.v2").is_some());
        assert_eq!(source.lists.load(Relaxed), 2);
    }

    #[tokio::test(start_paused = true)]
    async fn a_slow_retry_holds_up_one_pass_briefly_and_the_others_not_at_all() {
        let (source, library) = library();
        source.version.store(1, Relaxed);
        snapshot(&library).await;
        source.version.store(4, Relaxed);
        tokio::time::sleep(FIRST_RETRY).await;
        let began = Instant::now();
        assert!(snapshot(&library).await.operations.is_empty() && snapshot(&library).await.operations.is_empty());
        assert_eq!(began.elapsed(), RETRY_PATIENCE);
        tokio::time::sleep(Duration::from_secs(3600)).await;
        assert!(snapshot(&library).await.get("m.v4").is_some());
    }
}
