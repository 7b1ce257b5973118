//! Landing agents' work in the user's tree: all of it, or none.

use std::path::Path;

use rhizo_actors::ports::WorkspaceSpec;
use rhizo_schemas::Error;
use serde_json::Value;

use super::{
    Git, Note, WorkspaceStore, checkout,
    git::names,
    merging::{Gathered, Merged},
    preparation,
    worktree::Squashed,
};
use super::{MergeOutcome, is_manifest};
use crate::tools::shell::Shell;

/// The worktree in which a merge is checked.
const SCRATCH: &str = "check";

/// How the user wants it landed.
#[derive(Default)]
pub(crate) struct Landing<'a> {
    pub(crate) squash: bool,
    pub(crate) message: Option<&'a str>,
    pub(crate) check: Option<Check<'a>>,
}

/// The user's test of a merge.
pub(crate) struct Check<'a> {
    pub(crate) shell: &'a Shell,
    /// Each different `setup` of the agents whose work it is.
    pub(crate) setups: Vec<Vec<String>>,
    pub(crate) command: &'a str,
}

impl WorkspaceStore {
    /// The merge is made and checked elsewhere. The user's tree only ever moves forward to it.
    pub(crate) async fn land(&self, places: &[WorkspaceSpec], landing: Landing<'_>) -> Result<MergeOutcome, Error> {
        let git = Git::of(&self.project)?;
        let user = if git.run(["var", "GIT_COMMITTER_IDENT"]).is_ok() { git.clone() } else { git.as_agent("operator") };
        let _landing = self.lock(SCRATCH)?;
        let head = git.resolve("HEAD")?;
        let gathered = self.gather(&user, &head, places)?;
        if gathered.sources.is_empty() {
            return Ok(MergeOutcome::Unchanged);
        }
        let Merged { commit, conflicting } = gathered.merge(&user)?;
        if !conflicting.is_empty() {
            return Ok(MergeOutcome::Conflict(
                conflicting.into_iter().map(|(source, files)| (source.branch, files)).collect(),
            ));
        }
        let tree = format!("{commit}^{{tree}}");
        let commit = match (landing.squash, landing.message) {
            (true, Some(message)) => user.commit(&tree, &[&head], message)?,
            (true, None) => user.commit(&tree, &[&head], &squash_message(&git, &gathered)?)?,
            (false, Some(message)) => {
                let merged = gathered.sources.iter().map(|source| source.commit.as_str());
                user.commit(&tree, &[head.as_str()].into_iter().chain(merged).collect::<Vec<_>>(), message)?
            }
            (false, None) => commit,
        };

        if let Some(check) = landing.check {
            let result = self.check(&git, &head, &commit, check).await;
            self.clear_scratch(&git)?;
            let result = result?;
            if result["exit_code"] != 0 {
                return Ok(MergeOutcome::CheckFailed(result));
            }
        }
        if landing.squash {
            // First, since a record counts only once its commit is in the user's history.
            for spec in places {
                self.note_squash(&git, spec, &gathered, &commit)?;
            }
        }
        let untouched = |error: Error| Error::failed(format!("nothing was merged; {}", error.message));
        git.run(["merge", "--quiet", "--ff-only", "--no-autostash", "--no-overwrite-ignore", &commit])
            .map_err(untouched)?;
        Ok(MergeOutcome::Merged(commit))
    }

    /// Leaves out each worktree whose branch is part of another's, as it is after `mesh.merge`.
    pub(crate) fn without_merged_parts(&self, places: &[WorkspaceSpec]) -> Result<Vec<WorkspaceSpec>, Error> {
        let git = Git::of(&self.project)?;
        let mut tips = Vec::new();
        for spec in places {
            let worktree = self.worktree(spec)?;
            tips.push((git.resolve(&worktree.reference()).unwrap_or_default(), worktree.base));
        }
        let mut kept = Vec::new();
        for (spec, (tip, base)) in places.iter().zip(&tips) {
            let holds_it = |(other, its_base): &(String, String)| {
                other != tip && git.contains(other, tip) && !git.contains(its_base, tip)
            };
            if tip == base || !tips.iter().any(holds_it) {
                kept.push(spec.clone());
            }
        }
        Ok(kept)
    }

    /// Whether the user's `HEAD` has all that is on a worktree's branch.
    pub(crate) fn has_landed(&self, spec: &WorkspaceSpec) -> Result<bool, Error> {
        let git = Git::of(&self.project)?;
        let worktree = self.worktree(spec)?;
        let tip = git.resolve(&worktree.reference())?;
        Ok(tip != worktree.base && (git.contains("HEAD", &tip) || worktree.squashed_into(&git, "HEAD") == Some(&tip)))
    }

    pub(crate) fn is_set_aside(&self, spec: &WorkspaceSpec) -> bool {
        self.worktree(spec).is_ok_and(|worktree| worktree.is_set_aside)
    }

    /// The worktree's branch, unless it has none or `gc` has removed it.
    pub(crate) fn branch_of(&self, spec: &WorkspaceSpec) -> Option<String> {
        self.worktree(spec).ok().map(|worktree| worktree.branch)
    }

    fn note_squash(&self, git: &Git, spec: &WorkspaceSpec, gathered: &Gathered, commit: &str) -> Result<(), Error> {
        let _held = self.lock(&spec.id.to_string())?;
        let mut worktree = self.worktree(spec)?;
        let tip = git.resolve(&worktree.reference())?;
        if gathered.sources.iter().any(|source| git.contains(&source.commit, &tip)) {
            worktree.squashed.push(Squashed { tip, into: commit.into() });
            self.write_note(spec, &Note { worktree: Some(worktree) })?;
        }
        Ok(())
    }

    /// A setup is not confined, so it runs before the agents' work is checked out.
    async fn check(&self, project: &Git, head: &str, merged: &str, check: Check<'_>) -> Result<Value, Error> {
        self.clear_scratch(project)?;
        let top = self.folder.join(SCRATCH);
        let added = self.lock("git").and_then(|_adding| checkout::add(project, &top, &["--detach"], head))?;
        let leased = self.leased(top.clone(), Some(project))?;
        for setup in &check.setups {
            preparation::run(setup, &self.project, &leased.folder, Some(&added.git_dir)).await?;
        }
        project.at(added.git_dir, top.clone())?.run(["reset", "--quiet", "--hard", merged])?;

        // The work may have put a symlink in the folder's place.
        let leased = self.leased(top, Some(project))?;
        let trial = check.shell.trial(Some(&leased))?;
        let changed = project.run(["diff-tree", "-r", "-z", "--name-only", head, merged])?;
        if check.shell.reaches_hosts() && names(&changed).any(|name| is_manifest(Path::new(name))) {
            // The work has changed its dependencies. If they cannot be installed in the sandbox, the check says what it lacks.
            for setup in check.setups.into_iter().filter(|setup| !setup.is_empty()) {
                trial.run(setup).await?;
            }
        }
        trial.run_text(check.command).await
    }

    fn clear_scratch(&self, project: &Git) -> Result<(), Error> {
        let _removing = self.lock("git")?;
        checkout::destroy(project, &self.folder.join(SCRATCH));
        Ok(())
    }
}

/// The message of the one commit, or else the first subject above a list of all.
fn squash_message(git: &Git, gathered: &Gathered) -> Result<String, Error> {
    let range = gathered.sources.iter().map(|source| source.commit.as_str()).chain(["--not", &gathered.start]);
    let log = git.run(
        ["log", "-z", "--reverse", "--no-merges", "--no-show-signature", "--format=%B"].into_iter().chain(range),
    )?;
    let messages: Vec<&str> = names(&log).collect();
    let subjects: Vec<&str> = messages.iter().filter_map(|message| message.lines().next()).collect();
    Ok(match (&messages[..], subjects.first()) {
        ([only], _) => (*only).into(),
        (_, Some(first)) => format!("{first}, and {} more\n\n- {}", subjects.len() - 1, subjects.join("\n- ")),
        (_, None) => "Merge the work of agents".into(),
    })
}
