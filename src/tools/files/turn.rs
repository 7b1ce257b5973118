//! One call's turn at a file, and whether that file is still as its task has last seen it.

use std::{
    collections::BTreeMap,
    io,
    ops::Range,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use rhizo_actors::CallContext;
use rhizo_schemas::{Digest, Error};
use tokio::sync::OwnedMutexGuard;

use super::{content, in_scope};
use crate::{
    system::lock,
    tools::{
        policy::Intent,
        scope::{Scope, failed},
        workspace::Workspace,
    },
};

/// What a file holds, in short.
#[derive(Clone, PartialEq)]
pub(super) struct Version(String);

impl Version {
    pub(super) fn of(bytes: &[u8]) -> Self {
        Self(format!("{:.32}", Digest::of(&[bytes])))
    }

    pub(super) fn absent() -> Self {
        Self("none".into())
    }

    fn now(scope: &Scope<'_>, inner: &Path) -> io::Result<Self> {
        match content::open(scope, inner) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Self::absent()),
            Err(error) => Err(error),
            Ok((_, size)) if size > content::MAX_WHOLE_BYTES => {
                let modified = scope.dir.metadata(inner)?.modified()?.into_std();
                Ok(Self::of(format!("{size} {modified:?}").as_bytes()))
            }
            Ok(_) => content::read_whole(scope, inner, content::MAX_WHOLE_BYTES).map(|bytes| Self::of(&bytes)),
        }
    }
}

/// For each file that has changed under a session, the version that it is reading anew, and how far it has come.
#[derive(Default)]
struct Rereading(Mutex<BTreeMap<PathBuf, (Version, u64)>>);

/// While any copy lasts, no other call works on the file.
#[derive(Clone)]
pub(super) struct Turn {
    workspace: Arc<Workspace>,
    call: CallContext,
    /// As the caller has typed it.
    pub(super) path: String,
    pub(super) inner: PathBuf,
    real: PathBuf,
    _held: Arc<OwnedMutexGuard<()>>,
}

impl Turn {
    pub(super) async fn take(
        workspace: Arc<Workspace>,
        call: CallContext,
        path: String,
        intents: &'static [Intent],
    ) -> Result<Self, Error> {
        let typed = path.clone();
        let locating = in_scope(workspace.clone(), call.clone(), move |scope| {
            let mut inner = PathBuf::new();
            for intent in intents {
                inner = scope.locate(Some(&typed), *intent)?;
            }
            Ok((scope.real.join(&inner), inner))
        });
        let (real, inner) = locating.await?;
        let held = workspace.turns.of(&real).lock_owned().await;
        Ok(Self { workspace, call, path, inner, real, _held: Arc::new(held) })
    }

    /// Runs blocking work, which keeps the turn even if its call is dropped.
    pub(super) async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Scope<'_>, &Self) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let turn = self.clone();
        in_scope(self.workspace.clone(), self.call.clone(), move |scope| work(scope, &turn)).await
    }

    pub(super) fn version(&self, scope: &Scope<'_>) -> Result<Version, Error> {
        Version::now(scope, &self.inner).map_err(|error| failed(&self.path, &error).ran(false))
    }

    /// Notes that the task knows this version of the file.
    pub(super) fn note(&self, seen: &Version) {
        self.call.remember(&self.key(), seen.0.clone());
    }

    /// Notes a read of these bytes. A change may be anywhere, so a changed file is known only once all of it is read.
    pub(super) async fn note_read(&self, version: &Version, span: &Range<u64>, size: u64) -> Result<(), Error> {
        if *span != (0..size) && self.is_news(version).await? {
            let rereading = self.call.session_state::<Rereading>();
            let mut files = lock(&rereading.0);
            let (of, reached) = files.entry(self.real.clone()).or_insert((version.clone(), 0));
            if of != version {
                (*of, *reached) = (version.clone(), 0);
            }
            if span.start <= *reached {
                *reached = span.end.max(*reached);
            }
            if *reached < size {
                return Ok(());
            }
        }
        self.note(version);
        Ok(())
    }

    /// Whether something else has put this version there since the task has read or written the file.
    pub(super) async fn is_news(&self, now: &Version) -> Result<bool, Error> {
        let seen = self.call.recall(&self.key()).await?;
        Ok(*now != Version::absent() && seen.is_some_and(|seen| seen.split(' ').all(|known| known != now.0)))
    }

    /// Commits that the file is about to be one of these two, so that a write which a crash cuts off can be judged.
    pub(super) async fn announce(&self, before: &Version, after: &Version) -> Result<(), Error> {
        self.call.remember_now(&self.key(), format!("{} {}", before.0, after.0)).await
    }

    pub(super) fn changed(&self) -> Error {
        let problem = "something else has changed it since this task last saw it, so nothing was written; read it again, all of it, or use `edit`";
        failed(&self.path, &io::Error::other(problem)).ran(false)
    }

    /// From the project's folder where it is inside, so that it holds after that is renamed.
    fn key(&self) -> String {
        self.real.strip_prefix(&self.workspace.root).unwrap_or(&self.real).to_string_lossy().into_owned()
    }
}

/// Has what `change` does to a file count as its task's own doing, as a formatter's work after a write does.
#[cfg(feature = "cli")]
pub(crate) async fn change_for_task<T>(
    workspace: Arc<Workspace>,
    call: CallContext,
    path: String,
    change: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    let turn = Turn::take(workspace, call, path, &[Intent::Find]).await?;
    let version = || turn.run(|scope, turn| turn.version(scope));
    let was_known = !turn.is_news(&version().await?).await?;
    let changed = change.await;
    if was_known {
        turn.note(&version().await?);
    }
    changed
}
