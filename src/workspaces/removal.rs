//! Removing the workspaces that are no longer needed.

use std::{ffi::OsStr, fs};

use rhizo_actors::ports::Place;
use rhizo_schemas::Error;

use super::{Git, Note, Places, STASHED, checkout, worktree::Worktree};

impl Places {
    /// Removes a place if all of its work is merged, or there is none. `None` if it was gone already.
    ///
    /// The error says why it is kept. `is_used` is asked under the lock that a session needs to get it.
    pub(crate) fn collect(&self, place: &Place, is_used: impl Fn() -> bool) -> Option<Result<(), Error>> {
        let top = self.top(place);
        let collect = || {
            let busy = || if is_used() { Err(Error::failed("a task is using it")) } else { Ok(()) };
            let _held = busy().and_then(|()| self.lock(&place.id.to_string()))?;
            busy()?;
            match self.note(place)? {
                Some(Note { worktree: Some(worktree) }) => self.remove_worktree(place, &worktree)?,
                Some(_) if top.exists() => fs::remove_dir(&top).map_err(|_| Error::failed("it has files in it"))?,
                Some(_) => {}
                None => self.discard(place)?,
            }
            let _ = ["json", "lock"].map(|ending| fs::remove_file(top.with_extension(ending)));
            Ok(())
        };
        (top.exists() || top.with_extension("json").exists()).then(collect)
    }

    fn remove_worktree(&self, place: &Place, worktree: &Worktree) -> Result<(), Error> {
        let git = Git::of(&self.project)?;
        let top = self.top(place);
        let own = top.exists().then(|| git.at(worktree.git_dir.clone(), top.clone())).transpose()?;
        let kept = |why: &str| Err(Error::failed(why));
        if let Some(sandbox_git) = own.as_ref().map(|own| self.sandbox_git(place, worktree, own)) {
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
