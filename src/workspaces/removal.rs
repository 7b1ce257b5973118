//! Removing the workspaces that are no longer needed.

use std::{collections::BTreeSet, ffi::OsStr, fs};

use rhizo_actors::ports::WorkspaceSpec;
use rhizo_ledger::{Reader, WorkspaceLease};
use rhizo_schemas::{Error, TaskId};
use serde::Serialize;

use super::{Git, Note, STASHED, WorkspaceStore, checkout, worktree::Worktree};

/// What became of the workspaces at a clean-up.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
#[cfg_attr(not(feature = "cli"), expect(unreachable_pub))]
pub struct Cleanup {
    /// The tasks whose workspaces were removed.
    pub removed: Vec<TaskId>,
    /// The workspaces that stay.
    pub kept: Vec<KeptWorkspace>,
}

/// A workspace that a clean-up has left, since work would be lost with it.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
#[cfg_attr(not(feature = "cli"), expect(unreachable_pub))]
pub struct KeptWorkspace {
    /// The task that the workspace was made for.
    pub task: TaskId,
    /// The worktree's branch.
    pub branch: Option<String>,
    /// The workspace's folder.
    pub folder: String,
    /// Why the workspace stays.
    pub reason: String,
}

impl WorkspaceStore {
    /// Removes each workspace that `is_due`, if no work would be lost with it.
    pub(crate) fn clean_up(&self, reader: &Reader, is_due: impl Fn(&WorkspaceLease) -> bool) -> Result<Cleanup, Error> {
        let mut cleanup = Cleanup::default();
        for lease in reader.leases()? {
            let spec = &lease.workspace;
            if lease.task != spec.id || !self.exists(spec) || !is_due(&lease) {
                continue;
            }
            let branch = self.branch_of(spec);
            match self.remove(spec, reader) {
                Ok(()) => cleanup.removed.push(spec.id),
                Err(why) => {
                    let folder = self.top(spec).to_string_lossy().into_owned();
                    cleanup.kept.push(KeptWorkspace { task: spec.id, branch, folder, reason: why.message });
                }
            }
        }
        Ok(cleanup)
    }

    /// The trees that must not be pruned, since a diff or a merge finds a workspace by its tasks.
    pub(crate) fn roots_with_workspaces(&self, reader: &Reader) -> Result<BTreeSet<TaskId>, Error> {
        Ok(reader.leases()?.iter().filter(|lease| self.exists(&lease.workspace)).map(|lease| lease.root).collect())
    }

    fn exists(&self, spec: &WorkspaceSpec) -> bool {
        let top = self.top(spec);
        top.exists() || top.with_extension("json").exists()
    }

    /// Removes a workspace if all of its work is merged, or there is none. The error says why it is kept.
    fn remove(&self, spec: &WorkspaceSpec, reader: &Reader) -> Result<(), Error> {
        let check_is_free = || {
            if reader.leases()?.iter().any(|lease| lease.workspace.id == spec.id && lease.open) {
                return Err(Error::failed("a task is using it"));
            }
            Ok(())
        };
        check_is_free()?;
        // A session needs this lock to get the workspace, so the second answer holds.
        let _held = self.lock(&spec.id.to_string())?;
        check_is_free()?;
        let top = self.top(spec);
        match self.note(spec)? {
            Some(Note { worktree: Some(worktree) }) => self.remove_worktree(spec, &worktree)?,
            Some(_) if top.exists() => fs::remove_dir(&top).map_err(|_| Error::failed("it has files in it"))?,
            Some(_) => {}
            None => self.discard(spec)?,
        }
        for ending in ["json", "lock"] {
            let _ = fs::remove_file(top.with_extension(ending));
        }
        Ok(())
    }

    fn remove_worktree(&self, spec: &WorkspaceSpec, worktree: &Worktree) -> Result<(), Error> {
        let git = Git::of(&self.project)?;
        let top = self.top(spec);
        let own = top.exists().then(|| git.at(worktree.git_dir.clone(), top.clone())).transpose()?;
        let kept = |why: &str| Err(Error::failed(why));
        if let Some(sandbox_git) = own.as_ref().map(|own| self.sandbox_git(spec, worktree, own)) {
            // A crash may have kept the commits that commands made from reaching the branch.
            sandbox_git.take_back()?;
            if sandbox_git.has_stash() {
                return kept(STASHED);
            }
        }
        // A checkout of the branch itself, or of its commit, keeps nothing once the branch is gone.
        let is_elsewhere = git.run(["symbolic-ref", "HEAD"]).is_ok_and(|branch| branch != worktree.reference());
        let is_merged = |commit: &str| {
            let is_landed = git.contains("HEAD", commit) || worktree.squashed_into(&git, "HEAD") == Some(commit);
            commit == worktree.base || is_elsewhere && is_landed
        };
        let tip = git.resolve(&worktree.reference()).ok();
        if tip.as_deref().is_some_and(|tip| !is_merged(tip)) {
            return kept("its branch is not merged");
        }

        let _removing = self.lock("git")?;
        if let Some(own) = &own {
            let snapshot = worktree.snapshot(own)?;
            let is_as_merged = worktree.conflicts.as_ref().is_some_and(|conflicts| conflicts.tree == snapshot.tree);
            let is_changed = own.resolve("HEAD^{tree}")? != snapshot.tree
                && worktree.is_unsaved(own, &snapshot.tree, &git.resolve("HEAD")?)?;
            if worktree.left_out(own, &snapshot).is_some() || is_changed && !is_as_merged {
                return kept("it has changes that are not committed");
            }
            if tip.as_ref() == Some(&worktree.base)
                && let Some(name) = worktree.first_ignored(own)?
            {
                return kept(&format!(
                    "its only work is what git ignores, such as {name}; delete that if it is not wanted"
                ));
            }
            if !is_merged(&own.resolve("HEAD")?) {
                return kept("it has a commit that is not merged");
            }
            // Without --force git looks once more for anything that would be lost, which includes what a setup has left.
            let force = (!worktree.left.is_empty() || is_as_merged).then_some("--force");
            git.run(["worktree", "remove"].into_iter().chain(force).map(OsStr::new).chain([top.as_os_str()]))?;
        }
        checkout::destroy(&git, &top);
        let is_checked_out = git
            .run(["worktree", "list", "--porcelain"])?
            .lines()
            .any(|line| line.strip_prefix("branch ") == Some(&worktree.reference()));
        if let Some(tip) = tip
            && !is_checked_out
        {
            git.run(["update-ref", "-d", &worktree.reference(), &tip])?;
        }
        Ok(())
    }
}
