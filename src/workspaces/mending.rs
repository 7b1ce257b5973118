//! Bringing a worktree and the repository together again, after one of them was replaced without the other.

use std::{fs, path::Path};

use rhizo_actors::ports::WorkspaceSpec;
use rhizo_schemas::Error;

use super::{Note, WorkspaceStore, checkout::sandbox_git_of, git::Git, relinking::write_path, worktree::Worktree};
use crate::disk::{create_private, read_json, unusable, write_json};

/// In the worktree's git folder: the repository's own count of [`Worktree::saves`].
const SAVES: &str = "rhizo-saves";

impl WorkspaceStore {
    /// Mends a worktree that git has forgotten, or whose folder has come from a backup.
    pub(super) fn mended(&self, spec: &WorkspaceSpec, mut worktree: Worktree) -> Result<Worktree, Error> {
        let top = self.top(spec);
        let is_forgotten = !worktree.git_dir.exists();
        if !top.exists() || !is_forgotten && saves_in_git(&worktree) <= worktree.saves {
            return Ok(worktree);
        }
        let git = Git::of(&self.project)?;
        if is_forgotten {
            let git_dir = git.common_dir()?.join("worktrees").join(top.file_name().unwrap_or_default());
            if git_dir.exists() {
                // The repository has only moved, which `relink` mends.
                return Ok(worktree);
            }
            worktree.git_dir = git_dir;
            register(&git, &top, &mut worktree)?;
        }
        // It stands where the folder did, and would take the branch back there.
        let _ = fs::remove_dir_all(sandbox_git_of(&top));
        if !is_forgotten {
            // The branch has the work that was done since the backup, and the backup keeps the rest.
            git.at(worktree.git_dir.clone(), top)?.run(["reset", "--quiet", "--hard", &worktree.reference()])?;
            worktree.saves = saves_in_git(&worktree);
        }
        self.write_note(spec, &Note { worktree: Some(worktree.clone()) })?;
        Ok(worktree)
    }

    /// Counts a save that is about to begin. The note goes first, so that no crash leaves it behind the repository.
    pub(super) fn count_save(&self, spec: &WorkspaceSpec, worktree: &mut Worktree) -> Result<(), Error> {
        worktree.saves += 1;
        self.write_note(spec, &Note { worktree: Some(worktree.clone()) })?;
        write_json(&worktree.git_dir.join(SAVES), &worktree.saves)
    }
}

fn saves_in_git(worktree: &Worktree) -> u64 {
    read_json(&worktree.git_dir.join(SAVES), "").ok().flatten().unwrap_or(0)
}

/// Makes a folder a worktree again, and leaves its files as they are. `git worktree add` takes only an empty one.
fn register(git: &Git, top: &Path, worktree: &mut Worktree) -> Result<(), Error> {
    if git.resolve(&format!("{}^{{commit}}", worktree.base)).is_err() {
        worktree.base = git.resolve("HEAD")?;
    }
    if git.resolve(&worktree.reference()).is_err() {
        git.run(["update-ref", &worktree.reference(), &worktree.base])?;
    }
    // Under another name until it is whole.
    let draft = worktree.git_dir.with_extension("draft");
    let write = || {
        create_private(&draft)?;
        fs::write(draft.join("commondir"), "../..\n")?;
        fs::write(draft.join("HEAD"), format!("ref: {}\n", worktree.reference()))
    };
    write().map_err(|error| unusable(&draft, error))?;
    write_path(&draft.join("gitdir"), "", &top.join(".git"))?;
    write_path(&top.join(".git"), "gitdir: ", &worktree.git_dir)?;
    git.at(draft.clone(), top.into())?.run(["read-tree", "HEAD"])?;
    fs::rename(&draft, &worktree.git_dir).map_err(|error| unusable(&draft, error))
}
