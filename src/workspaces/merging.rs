//! Merging the branches of several worktrees. It is done among git's objects, away from any folder.

use std::{collections::BTreeSet, fs};

use rhizo_actors::ports::WorkspaceSpec;
use rhizo_schemas::Error;

use super::{
    WorkspaceStore,
    git::{Git, names},
    message::{Occasion, merge_subject},
    worktree::{Conflicts, Worktree},
};
use crate::disk::unusable;

/// A commit to be merged.
#[derive(Clone)]
pub(super) struct Source {
    /// The branch of the worktree that has it.
    pub(super) branch: String,
    pub(super) commit: String,
}

/// The work of some worktrees, ready to be merged into the user's `HEAD`.
pub(super) struct Gathered {
    /// That commit, or one with the same files that records what was squashed into it.
    pub(super) start: String,
    /// What it lacks. None of these contains another.
    pub(super) sources: Vec<Source>,
}

/// As much as merges cleanly.
pub(super) struct Merged {
    pub(super) commit: String,
    /// The rest, each with the files in which it conflicts.
    pub(super) conflicting: Vec<(Source, Vec<String>)>,
}

/// One merge of two commits.
struct Attempt {
    /// It has conflict markers where there are conflicts.
    tree: String,
    is_clean: bool,
    /// The versions of each file with a conflict, as lines for `git update-index --index-info`.
    stages: Vec<String>,
}

impl WorkspaceStore {
    /// Commits whatever has been changed in these worktrees since their tasks ended, and finds what `head` lacks of them.
    pub(super) fn gather(&self, git: &Git, head: &str, places: &[WorkspaceSpec]) -> Result<Gathered, Error> {
        let mut start = head.to_owned();
        let mut all = Vec::new();
        for spec in places {
            let _held = self.lock(&spec.id.to_string())?;
            let worktree = self.worktree(spec)?;
            let branch = &worktree.branch;
            let saved = self.save(spec, &Occasion::Merge);
            let saved = saved.map_err(|error| Error::new(error.code, format!("{branch}: {}", error.message)))?;
            // A merge that nobody has settled still stands for all of its sides.
            for commit in [git.resolve(&worktree.reference())?].into_iter().chain(saved.unsettled) {
                all.push(Source { branch: branch.clone(), commit });
            }
            if let Some(squashed) = worktree.squashed_into(git, head).filter(|tip| !git.contains(&start, tip)) {
                let message = format!("Record that {branch} was squashed");
                start = git.commit(&format!("{start}^{{tree}}"), &[&start, squashed], &message)?;
            }
        }
        let commits = all.iter().map(|source| source.commit.as_str());
        let independent = git.run(["merge-base", "--independent", &start].into_iter().chain(commits))?;
        let mut wanted: BTreeSet<&str> = independent.lines().filter(|commit| *commit != start).collect();
        let mut sources = Vec::new();
        for source in all {
            if wanted.remove(source.commit.as_str()) {
                sources.push(source);
            }
        }
        Ok(Gathered { start, sources })
    }
}

impl Gathered {
    pub(super) fn merge(&self, git: &Git) -> Result<Merged, Error> {
        let mut commit = self.start.clone();
        let mut waiting = self.sources.clone();
        // One that conflicts may merge after another, which holds the settlement.
        loop {
            let count = waiting.len();
            let mut conflicting = Vec::new();
            for source in waiting {
                if git.contains(&source.commit, &commit) {
                    commit = source.commit;
                    continue;
                }
                let attempt = Attempt::of(git, &commit, &source.commit)?;
                if attempt.is_clean {
                    let message = format!("Merge branch '{}'", source.branch);
                    commit = git.commit(&attempt.tree, &[&commit, &source.commit], &message)?;
                } else {
                    conflicting.push((source, attempt.files()));
                }
            }
            if conflicting.is_empty() || conflicting.len() == count {
                return Ok(Merged { commit, conflicting });
            }
            waiting = conflicting.into_iter().map(|(source, _)| source).collect();
        }
    }
}

impl Merged {
    /// Leaves a worktree as `git merge` would: at the clean part, with the rest under way and its conflicts marked.
    pub(super) fn check_out(&self, own: &Git, worktree: &mut Worktree) -> Result<(), Error> {
        own.run(["reset", "--quiet", "--hard", &self.commit])?;
        if self.conflicting.is_empty() {
            return Ok(());
        }
        let mut marked = self.commit.clone();
        let mut files = BTreeSet::new();
        let mut entries = String::new();
        for (source, _) in &self.conflicting {
            // The markers show each side by the name that git is given.
            let ours = if marked == self.commit { "HEAD" } else { &marked };
            let is_tip = own.resolve(&source.branch).is_ok_and(|tip| tip == source.commit);
            let attempt = Attempt::of(own, ours, if is_tip { &source.branch } else { &source.commit })?;
            let zeroes = "0".repeat(source.commit.len());
            entries.extend(attempt.files().iter().map(|file| format!("0 {zeroes}\t{file}\0")));
            entries.extend(attempt.stages.iter().map(|stage| format!("{stage}\0")));
            files.extend(attempt.files());
            marked = own.commit(&attempt.tree, &[&marked, &source.commit], "With conflict markers")?;
        }
        own.run(["read-tree", "--reset", "-u", &marked])?;
        let tree = worktree.snapshot(own)?.tree;
        own.bytes(["update-index", "-z", "--index-info"], entries.as_bytes())?;

        let merging: Vec<String> = self.conflicting.iter().map(|(source, _)| source.commit.clone()).collect();
        for (name, text) in
            [("MERGE_HEAD", merging.join("\n")), ("MERGE_MSG", merge_subject(own, &worktree.branch, &merging))]
        {
            let path = worktree.git_dir.join(name);
            fs::write(&path, text + "\n").map_err(|error| unusable(&path, error))?;
        }
        worktree.conflicts = Some(Conflicts { files: files.into_iter().collect(), tree });
        Ok(())
    }
}

impl Attempt {
    fn of(git: &Git, ours: &str, theirs: &str) -> Result<Self, Error> {
        let output = git.output(["merge-tree", "--write-tree", "--no-messages", "-z", ours, theirs], b"")?;
        let listed = String::from_utf8_lossy(&output.stdout);
        let mut parts = names(&listed).map(String::from);
        let Some(tree) = parts.next() else {
            let said = String::from_utf8_lossy(&output.stderr);
            return Err(Error::failed(format!(
                "git could not merge, for which it must be 2.38 or later: {}",
                said.trim()
            )));
        };
        Ok(Self { tree, is_clean: output.status.success(), stages: parts.collect() })
    }

    fn files(&self) -> Vec<String> {
        let mut files: Vec<String> =
            self.stages.iter().filter_map(|stage| Some(stage.split_once('\t')?.1.into())).collect();
        files.dedup();
        files
    }
}
