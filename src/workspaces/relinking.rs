//! Mending the absolute paths between a repository and its worktrees, after either has moved.

use std::{
    fs,
    io::Write,
    os::unix::{
        ffi::OsStrExt,
        fs::{OpenOptionsExt, symlink},
    },
    path::{Path, PathBuf},
};

use rhizo_schemas::Error;

use super::{Note, WorkspaceStore, checkout::sandbox_git_of, git::Git, sandbox_git::SandboxGit};
use crate::disk::{read_json, real_path, unusable, write_json};

impl WorkspaceStore {
    /// Points each worktree at the project's repository where that is now. One that the repository does not know is left.
    pub(crate) fn relink(&self) -> Result<(), Error> {
        let entries = fs::read_dir(&self.folder).into_iter().flatten().flatten().map(|entry| entry.path());
        let notes: Vec<_> = entries.filter(|path| path.extension().is_some_and(|it| it == "json")).collect();
        if notes.is_empty() {
            return Ok(());
        }
        let Ok(git) = Git::of(&self.project) else { return Ok(()) };
        let common = git.common_dir()?;
        // One that is damaged must not keep the others from being mended.
        let mended: Vec<_> = notes.iter().map(|note| self.relink_one(&git, &common, note)).collect();
        mended.into_iter().collect()
    }

    fn relink_one(&self, git: &Git, common: &Path, note: &Path) -> Result<(), Error> {
        let top = note.with_extension("");
        let _held = self.lock(&top.file_name().unwrap_or_default().to_string_lossy())?;
        let Some(Note { worktree: Some(mut worktree) }) = read_json(note, "restore it from a backup")? else {
            return Ok(());
        };
        let git_dir = common.join("worktrees").join(worktree.git_dir.file_name().unwrap_or_default());
        let Ok(known_as) = fs::read_to_string(git_dir.join("gitdir")) else { return Ok(()) };
        // If the folder that git knows is still there, this one is a copy of it.
        if !git_dir.join(known_as.trim_end()).exists() && top.exists() {
            write_path(&git_dir.join("gitdir"), "", &top.join(".git"))?;
        }
        if git_dir == worktree.git_dir {
            return Ok(());
        }
        worktree.git_dir = git_dir.clone();
        let keys = git_dir.join("git-crypt");
        if keys.is_symlink() {
            let linked = fs::remove_file(&keys).and_then(|()| symlink(common.join("git-crypt"), &keys));
            linked.map_err(|error| unusable(&keys, error))?;
        }
        if top.exists() {
            point_at(git, &top, git_dir)?;
        }
        SandboxGit { path: sandbox_git_of(&top), worktree: &worktree, git }.relink(common)?;
        // The note goes last, so that what a crash cuts off is done again.
        write_json(note, &Note { worktree: Some(worktree) })
    }
}

/// Rewrites the `.git` file of a checkout, and those of its submodules.
fn point_at(git: &Git, tree: &Path, git_dir: PathBuf) -> Result<(), Error> {
    // An agent may have put a symlink on the way.
    if real_path(tree) != tree || !git_dir.is_dir() || !tree.join(".git").is_file() {
        return Ok(());
    }
    write_path(&tree.join(".git"), "gitdir: ", &git_dir)?;
    for (path, _) in git.at(git_dir.clone(), tree.into())?.submodules()? {
        point_at(git, &tree.join(&path), git_dir.join("modules").join(&path))?;
    }
    Ok(())
}

/// In place, since a running command's mount protects only that very file.
pub(super) fn write_path(file: &Path, prefix: &str, path: &Path) -> Result<(), Error> {
    let line = [prefix.as_bytes(), path.as_os_str().as_bytes(), b"\n"].concat();
    let flags = libc::O_NOFOLLOW | libc::O_NONBLOCK;
    let opened = fs::File::options().write(true).create(true).truncate(true).custom_flags(flags).open(file);
    opened.and_then(|mut file| file.write_all(&line)).map_err(|error| unusable(file, error))
}
