//! Fresh folders and git worktrees, under the state folder. Each has a note beside it of how far it was made.

mod changes;
mod checkout;
mod git;
mod landing;
mod manifests;
mod mending;
mod merging;
mod message;
mod preparation;
mod relinking;
mod removal;
mod reports;
mod review;
mod sandbox_git;
mod worktree;

use std::{
    fs,
    path::{Path, PathBuf},
};

use async_trait::async_trait;
use rhizo_actors::ports::{Changes, Checkout, Combined, Leased, WorkspaceSpec, Workspaces};
use rhizo_schemas::{Error, ErrorCode, TaskId, fleet::Workspace};
use serde::{Deserialize, Serialize};

#[cfg(feature = "cli")]
pub use self::removal::{Cleanup, KeptWorkspace};
pub use self::reports::{Branch, Diff, Merge, MergeOptions, MergeOutcome, WorktreeDiff};
use self::{
    git::Git,
    message::Occasion,
    sandbox_git::SandboxGit,
    worktree::{Saved, Worktree},
};
pub(crate) use self::{manifests::is_manifest, review::Worktrees};
use crate::{
    disk::{FileLock, create_private, read_json, real_path, unusable, write_json},
    tools::walk::{Walk, blocks_git},
};

/// What stands for an agent in the name of a branch that `mesh.merge` has made.
const MERGE: &str = "merge";

const REBASING: &str = "a rebase is unfinished there; have a follow-up continue or abort it";
const STASHED: &str = "it has left changes in a stash; have a follow-up pop or drop it";

#[derive(Clone)]
pub(crate) struct WorkspaceStore {
    project: PathBuf,
    folder: PathBuf,
}

/// Written once a place is ready. Until then no agent has been there, so it can be made anew.
#[derive(Serialize, Deserialize)]
struct Note {
    worktree: Option<Worktree>,
}

/// A place that has been made and set up, and has no note yet.
struct Prepared {
    note: Note,
    warning: Option<String>,
}

impl WorkspaceStore {
    pub(crate) fn new(project: &Path, state: &Path) -> Self {
        Self { project: real_path(project), folder: crate::state::workspaces_in(state) }
    }

    pub(crate) fn top(&self, spec: &WorkspaceSpec) -> PathBuf {
        self.folder.join(spec.id.to_string())
    }

    /// The paths that a new worktree would have of the project. It fails, saying why, if none can be made.
    #[cfg(feature = "cli")]
    pub(crate) fn committed_files(&self) -> Result<std::collections::BTreeSet<String>, Error> {
        let git = Git::of(&self.project)?;
        let listed = git.run(["ls-tree", "-r", "-z", "--name-only", "HEAD"])?;
        let inside = |name: &str| Some(git.tree.join(name).strip_prefix(&self.project).ok()?.to_str()?.to_owned());
        Ok(git::names(&listed).filter_map(inside).collect())
    }

    fn branch(agent: &str, spec: &WorkspaceSpec) -> String {
        format!("rhizo/{agent}-{}", hex::encode(&spec.id.as_bytes()[11..]))
    }

    fn lock(&self, name: &str) -> Result<FileLock, Error> {
        FileLock::take(&self.folder.join(format!("{name}.lock")))
    }

    fn note(&self, spec: &WorkspaceSpec) -> Result<Option<Note>, Error> {
        read_json(&self.top(spec).with_extension("json"), "restore it from a backup")
    }

    fn write_note(&self, spec: &WorkspaceSpec, note: &Note) -> Result<(), Error> {
        write_json(&self.top(spec).with_extension("json"), note)
    }

    fn worktree(&self, spec: &WorkspaceSpec) -> Result<Worktree, Error> {
        let why = match self.note(spec)? {
            Some(Note { worktree: Some(worktree) }) => return self.mended(spec, worktree),
            Some(_) => format!("it worked in the fresh folder {}", self.top(spec).display()),
            None => "none was made, or `rhizo gc` has removed it".into(),
        };
        Err(Error::new(ErrorCode::InvalidInput, format!("task {} has no worktree: {why}", spec.id)))
    }

    fn sandbox_git<'a>(&self, spec: &WorkspaceSpec, worktree: &'a Worktree, own: &'a Git) -> SandboxGit<'a> {
        SandboxGit { path: checkout::sandbox_git_of(&self.top(spec)), worktree, git: own }
    }

    /// Runs blocking work about one place.
    async fn blocking<T: Send + 'static>(
        &self,
        spec: &WorkspaceSpec,
        work: impl FnOnce(&Self, &WorkspaceSpec) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let places = self.clone();
        let spec = spec.clone();
        tokio::task::spawn_blocking(move || work(&places, &spec)).await.map_err(Error::failed)?
    }

    /// Takes a place's lock. The second value says whether the place is ready.
    async fn hold(&self, spec: &WorkspaceSpec) -> Result<(FileLock, bool), Error> {
        self.blocking(spec, |places, spec| Ok((places.lock(&spec.id.to_string())?, places.note(spec)?.is_some()))).await
    }

    /// A project that is a part of its repository is that same part of a worktree.
    fn leased(&self, top: PathBuf, project: Option<&Git>) -> Result<Leased, Error> {
        let part = project.and_then(|git| self.project.strip_prefix(&git.tree).ok()).unwrap_or(Path::new(""));
        let folder: PathBuf = top.join(part).components().collect();
        if real_path(&folder) != folder {
            return Err(unusable(&folder, "a symlink stands in its place"));
        }
        create_private(&folder).map_err(|error| unusable(&folder, error))?;
        Ok(Leased { top, folder, ..Leased::default() })
    }

    /// Makes a place from the user's `HEAD`, and runs its setup. The lock goes along, so that no cancel can release it early.
    async fn prepare(
        &self,
        spec: &WorkspaceSpec,
        lock: FileLock,
        branch: String,
        setup: &[String],
    ) -> Result<(FileLock, Prepared), Error> {
        let making = self.blocking(spec, move |places, spec| Ok((lock, places.make(spec, branch)?)));
        let (lock, (folder, mut prepared)) = making.await?;
        let git_dir = prepared.note.worktree.as_ref().map(|worktree| worktree.git_dir.as_path());
        preparation::run(setup, &self.project, &folder, git_dir).await?;
        let noting = self.blocking(spec, move |places, spec| {
            if let Some(worktree) = &mut prepared.note.worktree {
                worktree.note_setup(&Git::of(&places.project)?.at(worktree.git_dir.clone(), places.top(spec))?)?;
            }
            Ok((lock, prepared))
        });
        noting.await
    }

    /// Returns the folder that stands for the project's.
    fn make(&self, spec: &WorkspaceSpec, branch: String) -> Result<(PathBuf, Prepared), Error> {
        let top = self.top(spec);
        if spec.kind != Workspace::Worktree {
            return Ok((self.leased(top, None)?.folder, Prepared { note: Note { worktree: None }, warning: None }));
        }
        let git = Git::of(&self.project)?;
        if let Some((pipe, _)) = Walk::new(&git.tree, &[]).find(|(path, kind)| blocks_git(path, *kind)) {
            return Err(Error::failed(format!(
                "git would wait for good on {}, which is no file; remove it",
                pipe.display()
            )));
        }
        let _adding = self.lock("git")?;
        let base = git.resolve("HEAD")?;
        checkout::destroy(&git, &top);
        let added = checkout::add(&git, &top, &["-B", &branch], &base)?;

        let mut warnings = Vec::new();
        let status =
            git.run(["status", "--porcelain", "-z", "--no-renames", "--ignore-submodules"]).unwrap_or_default();
        // Rhizo reads the project's own fleet file, so a worktree does not need the latest.
        if git::names(&status).any(|change| !change.ends_with("rhizo.toml")) {
            warnings
                .push("the project has uncommitted changes, and a worktree starts from HEAD without them".to_owned());
        }
        if !added.missing.is_empty() {
            let missing = added.missing.join(", ");
            warnings.push(format!(
                "a worktree gets no files for the submodule {missing}; run `git submodule update --init --recursive` in the project"
            ));
        }
        let note = Note { worktree: Some(Worktree::new(branch, base, added.git_dir)) };
        let warning = (!warnings.is_empty()).then(|| warnings.join("; "));
        Ok((self.leased(top, Some(&git))?.folder, Prepared { note, warning }))
    }

    /// Readies a place that has been made for one more session. The caller holds its lock.
    fn lend(&self, spec: &WorkspaceSpec) -> Result<Leased, Error> {
        let top = self.top(spec);
        let Some(worktree) = self.note(spec)?.and_then(|note| note.worktree) else {
            return self.leased(top, None);
        };
        let mut worktree = self.mended(spec, worktree)?;
        let git = Git::of(&self.project)?;
        if !top.exists() {
            // Someone has deleted the folder. What is on the branch may be an agent's, so it gets no setup.
            let _adding = self.lock("git")?;
            worktree.git_dir = checkout::add(&git, &top, &[], &worktree.branch)?.git_dir;
            worktree.note_setup(&git.at(worktree.git_dir.clone(), top.clone())?)?;
            self.write_note(spec, &Note { worktree: Some(worktree.clone()) })?;
        }
        let own = git.at(worktree.git_dir.clone(), top.clone())?;
        let sandbox_git = self.sandbox_git(spec, &worktree, &own);
        let warning = sandbox_git.take_back().err().map(|error| error.message);
        if !sandbox_git.is_rebasing() && worktree.move_to_squash(&git, &own)? || worktree.is_set_aside {
            worktree.is_set_aside = false;
            self.write_note(spec, &Note { worktree: Some(worktree.clone()) })?;
        }
        let sandbox_git = self.sandbox_git(spec, &worktree, &own);
        sandbox_git.lend(&spec.agent)?;

        let submodules = own.submodules()?.into_iter().map(|(path, _)| top.join(path));
        let is_merging = !worktree.position(&own)?.merging.is_empty();
        let checkout = Checkout {
            branch: worktree.branch.clone(),
            base: worktree.base.clone(),
            empty_submodules: submodules.filter(|folder| !folder.join(".git").exists()).collect(),
            conflicts: worktree.conflicts.iter().filter(|_| is_merging).flat_map(|it| it.files.clone()).collect(),
            sandbox_git: sandbox_git.path,
        };
        Ok(Leased { checkout: Some(checkout), warning, ..self.leased(top, Some(&git))? })
    }

    /// Puts all of a worktree's work on its branch. The caller holds the place's lock.
    fn save(&self, spec: &WorkspaceSpec, occasion: &Occasion<'_>) -> Result<Saved, Error> {
        let top = self.top(spec);
        let mut worktree = match self.note(spec)? {
            Some(Note { worktree: Some(worktree) }) if top.exists() => self.mended(spec, worktree)?,
            Some(_) => return Ok(Saved::default()),
            None => return self.discard(spec).map(|()| Saved::default()),
        };
        let git = Git::of(&self.project)?;
        let own = git.at(worktree.git_dir.clone(), top)?.as_agent(&spec.agent);
        let users_head = git.resolve("HEAD")?;
        self.count_save(spec, &mut worktree)?;
        let sandbox_git = self.sandbox_git(spec, &worktree, &own);
        // Without the agent's own commits, its files are still saved.
        let lost = sandbox_git.take_back().err().map(|error| error.message);
        if lost.is_none() && sandbox_git.is_rebasing() {
            return Err(Error::failed(REBASING));
        }
        let mut saved = worktree.commit(&own, &users_head, occasion)?;
        saved.problem = saved.problem.or(lost).or(sandbox_git.has_stash().then(|| STASHED.into()));
        sandbox_git.lend(&spec.agent)?;

        // What it has merged of the user's is no change of its own.
        let shared = git.run(["merge-base", &users_head, &worktree.reference()]).unwrap_or_default();
        if !matches!(occasion, Occasion::Merge) && shared != worktree.base && git.contains(&shared, &worktree.base) {
            worktree.base = shared;
            self.write_note(spec, &Note { worktree: Some(worktree) })?;
        }
        Ok(saved)
    }

    /// Removes a place that was never ready, so that nothing in it is work.
    fn discard(&self, spec: &WorkspaceSpec) -> Result<(), Error> {
        let top = self.top(spec);
        if spec.kind == Workspace::Worktree
            && let Ok(git) = Git::of(&self.project)
        {
            let _removing = self.lock("git")?;
            checkout::destroy(&git, &top);
            for agent in [&spec.agent, MERGE] {
                git.run(["update-ref", "-d", &format!("refs/heads/{}", Self::branch(agent, spec))])?;
            }
        }
        let _ = (fs::remove_dir_all(&top), fs::remove_file(top.with_extension("lock")));
        Ok(())
    }

    /// A setup is not confined, so it runs before the agents' work is checked out.
    async fn make_combined(
        &self,
        spec: &WorkspaceSpec,
        lock: FileLock,
        sources: &[WorkspaceSpec],
        setup: &[String],
    ) -> Result<(), Error> {
        let (lock, Prepared { mut note, .. }) = self.prepare(spec, lock, Self::branch(MERGE, spec), setup).await?;
        let sources = sources.to_vec();
        let merging = self.blocking(spec, move |places, spec| {
            let _held = lock;
            if let Some(worktree) = &mut note.worktree {
                let git = Git::of(&places.project)?.as_agent(MERGE);
                let own = git.at(worktree.git_dir.clone(), places.top(spec))?.as_agent(MERGE);
                places.gather(&git, &worktree.base, &sources)?.merge(&git)?.check_out(&own, worktree)?;
            }
            places.write_note(spec, &note)
        });
        merging.await
    }
}

#[async_trait]
impl Workspaces for WorkspaceStore {
    async fn acquire(&self, spec: &WorkspaceSpec, setup: &[String]) -> Result<Leased, Error> {
        let (lock, is_ready) = self.hold(spec).await?;
        if is_ready {
            return self.blocking(spec, move |places, spec| places.lend(spec).inspect(|_| drop(lock))).await;
        }
        let (lock, Prepared { note, warning }) =
            self.prepare(spec, lock, Self::branch(&spec.agent, spec), setup).await?;
        let lending = self.blocking(spec, move |places, spec| {
            let _held = lock;
            places.write_note(spec, &note)?;
            Ok(Leased { warning, ..places.lend(spec)? })
        });
        lending.await
    }

    async fn release(&self, spec: &WorkspaceSpec, task: TaskId, asked: &str) -> Result<(), Error> {
        let asked = asked.to_owned();
        let saving = self.blocking(spec, move |places, spec| {
            let _held = places.lock(&spec.id.to_string())?;
            let occasion = if task == spec.id { Occasion::FirstTask(task, &asked) } else { Occasion::LaterTask(task) };
            places.save(spec, &occasion)
        });
        saving.await?.problem.map_or(Ok(()), |problem| Err(Error::failed(problem)))
    }

    async fn changes(&self, spec: &WorkspaceSpec, under: &Path) -> Result<Changes, Error> {
        let under = under.to_owned();
        self.blocking(spec, move |places, spec| places.changes_under(spec, &under)).await
    }

    async fn combine(
        &self,
        spec: &WorkspaceSpec,
        sources: &[WorkspaceSpec],
        setup: &[String],
    ) -> Result<Combined, Error> {
        let (lock, is_ready) = self.hold(spec).await?;
        if !is_ready && let Err(error) = self.make_combined(spec, lock, sources, setup).await {
            self.blocking(spec, |places, spec| places.discard(spec)).await?;
            return Err(error.ran(false));
        }
        let worktree = self.blocking(spec, |places, spec| places.worktree(spec)).await?;
        Ok(Combined { branch: worktree.branch, conflicts: worktree.conflicts.map(|it| it.files).unwrap_or_default() })
    }

    async fn set_aside(&self, spec: &WorkspaceSpec) -> Result<(), Error> {
        let marking = self.blocking(spec, |places, spec| {
            let _held = places.lock(&spec.id.to_string())?;
            let worktree = Worktree { is_set_aside: true, ..places.worktree(spec)? };
            places.write_note(spec, &Note { worktree: Some(worktree) })
        });
        marking.await
    }
}
