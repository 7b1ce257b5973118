//! What becomes of an agent's work: its diff, merging it, and removing what is no longer needed.

use std::{ffi::OsStr, fs};

use rhizo_actors::ports::Place;
use rhizo_schemas::{Error, ErrorCode};
use serde_json::Value;

use super::{
    Git, Note, Places,
    worktree::{self, Snapshot, Worktree},
};
use crate::{
    disk::{create_private, unusable},
    tools::shell::Shell,
};

/// The worktree in which a merge is checked.
const SCRATCH: &str = "check";

/// The user's test of a merge.
pub(crate) struct Check<'a> {
    pub(crate) shell: &'a Shell,
    pub(crate) setup: Vec<String>,
    pub(crate) command: &'a str,
}

pub(crate) enum Merged {
    Already,
    /// The project is at this commit now.
    Landed(String),
    /// In these files.
    Conflict(Vec<String>),
    /// With what `shell.run` would give.
    FailedCheck(Value),
}

impl Places {
    fn worktree(&self, place: &Place) -> Result<Worktree, Error> {
        let why = match self.note(place)? {
            Some(Note { worktree: Some(worktree) }) => return Ok(worktree),
            Some(_) => format!("it worked in the fresh folder {}", self.top(place).display()),
            None => "none was made, or `rhizo gc` has removed it".into(),
        };
        Err(Error::new(ErrorCode::InvalidInput, format!("task {} has no worktree: {why}", place.id)))
    }

    fn snapshot(&self, project: &Git, place: &Place, worktree: &Worktree) -> Result<Option<Snapshot>, Error> {
        let top = Some(self.top(place)).filter(|top| top.exists());
        top.map(|top| worktree.snapshot(&project.at(worktree.git_dir.clone(), top)?)).transpose()
    }

    /// Its branch, and the patch from where it began to how it stands now, committed or not.
    pub(crate) fn diff(&self, place: &Place) -> Result<(String, Vec<u8>), Error> {
        let (worktree, git) = (self.worktree(place)?, Git::of(&self.project)?);
        let now = match self.snapshot(&git, place, &worktree)? {
            Some(Snapshot { tree, .. })
                if worktree.is_unsaved(&git.at(worktree.git_dir.clone(), self.top(place))?, &tree)? =>
            {
                tree
            }
            _ => worktree.reference(),
        };
        let options = ["diff-tree", "--patch", "--binary", "--find-renames", "--no-ext-diff", "--no-textconv"];
        Ok((worktree.branch.clone(), git.bytes(options.into_iter().chain([worktree.base.as_str(), &now]), b"")?))
    }

    /// What neither its diff nor its merge has.
    pub(crate) fn left_out(&self, place: &Place) -> Option<String> {
        let (worktree, git) = self.worktree(place).ok().zip(Git::of(&self.project).ok())?;
        let problem = worktree.left_out(&self.snapshot(&git, place, &worktree).ok()??)?;
        Some(format!("{problem}; that stays in {}", self.top(place).display()))
    }

    /// The merge is made and checked elsewhere. The user's tree only ever moves forward to it.
    pub(crate) async fn merge(&self, place: &Place, check: Option<Check<'_>>) -> Result<(String, Merged), Error> {
        let (worktree, git) = (self.worktree(place)?, Git::of(&self.project)?);
        let _merging = self.lock(SCRATCH)?;
        self.lock(&place.id.to_string()).and_then(|_held| self.save(place, "Changes since the task ended"))?;
        let (head, tip, branch) = (git.resolve("HEAD")?, git.resolve(&worktree.reference())?, worktree.branch);
        let merged = if git.contains(&head, &tip) {
            return Ok((branch, Merged::Already));
        } else if git.contains(&tip, &head) {
            tip
        } else {
            let tried =
                git.output(["merge-tree", "--write-tree", "--name-only", "--no-messages", "-z", &head, &tip], b"")?;
            let listed = String::from_utf8_lossy(&tried.stdout);
            let mut parts = listed.split('\0').filter(|part| !part.is_empty());
            let Some(tree) = parts.next() else {
                let said = String::from_utf8_lossy(&tried.stderr);
                return Err(Error::failed(format!(
                    "git could not merge, for which it must be 2.38 or later: {}",
                    said.trim()
                )));
            };
            if !tried.status.success() {
                return Ok((branch, Merged::Conflict(parts.map(String::from).collect())));
            }
            let user =
                if git.run(["var", "GIT_COMMITTER_IDENT"]).is_ok() { git.clone() } else { git.as_agent("operator") };
            user.commit(tree, &[&head, &tip], &format!("Merge branch '{branch}'"))?
        };
        if let Some(check) = check {
            let result = self.check(&git, &head, &merged, check).await;
            self.clear_scratch(&git)?;
            if let Some(failed) = Some(result?).filter(|result| result["exit_code"] != 0) {
                return Ok((branch, Merged::FailedCheck(failed)));
            }
        }
        let untouched = |error: Error| Error::failed(format!("nothing was merged; {}", error.message));
        git.run(["merge", "--quiet", "--ff-only", "--no-autostash", "--no-overwrite-ignore", &merged])
            .map_err(untouched)?;
        Ok((branch, Merged::Landed(merged)))
    }

    /// The setup is not confined, so it runs before the agent's work is checked out.
    async fn check(&self, project: &Git, head: &str, merged: &str, check: Check<'_>) -> Result<Value, Error> {
        self.clear_scratch(project)?;
        let top = self.folder.join(SCRATCH);
        let git_dir = self.lock("git").and_then(|_adding| worktree::add(project, &top, &["--detach"], head))?;
        self.set_up(&self.leased(top.clone(), Some(project))?.folder, &check.setup).await?;
        project.at(git_dir, top.clone())?.run(["reset", "--quiet", "--hard", merged])?;
        let temp = top.with_extension("tmp");
        create_private(&temp).map_err(|error| unusable(&temp, error))?;
        check.shell.check(&self.leased(top, Some(project))?, temp, check.command).await
    }

    fn clear_scratch(&self, project: &Git) -> Result<(), Error> {
        let (top, _removing) = (self.folder.join(SCRATCH), self.lock("git")?);
        worktree::destroy(project, &top);
        let _ = fs::remove_dir_all(top.with_extension("tmp"));
        Ok(())
    }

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
                _ => drop(self.save(place, "")?),
            }
            let _ = ["json", "lock"].map(|ending| fs::remove_file(top.with_extension(ending)));
            Ok(())
        };
        (top.exists() || top.with_extension("json").exists()).then(collect)
    }

    fn remove_worktree(&self, place: &Place, worktree: &Worktree) -> Result<(), Error> {
        let (git, top, kept) = (Git::of(&self.project)?, self.top(place), |why: &str| Err(Error::failed(why)));
        // A checkout of the branch itself, or of its commit, keeps nothing once the branch is gone.
        let is_elsewhere = git.run(["symbolic-ref", "HEAD"]).is_ok_and(|branch| branch != worktree.reference());
        let is_merged = |commit: &str| commit == worktree.base || (is_elsewhere && git.contains("HEAD", commit));
        let tip = git.resolve(&worktree.reference()).ok();
        if tip.as_deref().is_some_and(|tip| !is_merged(tip)) {
            return kept("its branch is not merged");
        }
        let _removing = self.lock("git")?;
        if let Some(Snapshot { tree, nested, .. }) = self.snapshot(&git, place, worktree)? {
            let own = git.at(worktree.git_dir.clone(), top.clone())?;
            if !nested.is_empty() || (own.resolve("HEAD^{tree}")? != tree && worktree.is_unsaved(&own, &tree)?) {
                return kept("it has changes that are not committed");
            }
            if let Some(name) = worktree.first_ignored(&own)?.filter(|_| tip.as_ref() == Some(&worktree.base)) {
                return kept(&format!(
                    "its only work is what git ignores, such as {name}; delete that if it is not wanted"
                ));
            }
            if !is_merged(&own.resolve("HEAD")?) {
                return kept("it has a commit that is not merged");
            }
            // Without --force git looks once more for anything that would be lost, which includes what a setup has left.
            let force = (!worktree.left.is_empty()).then_some("--force");
            git.run(["worktree", "remove"].into_iter().chain(force).map(OsStr::new).chain([top.as_os_str()]))?;
        }
        worktree::destroy(&git, &top);
        let is_checked_out = git
            .run(["worktree", "list", "--porcelain"])?
            .lines()
            .any(|line| line.strip_prefix("branch ") == Some(&worktree.reference()));
        tip.filter(|_| !is_checked_out)
            .map_or(Ok(()), |tip| git.run(["update-ref", "-d", &worktree.reference(), &tip]).map(drop))
    }
}
