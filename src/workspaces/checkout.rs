//! Adding a worktree to the user's repository, with its submodules, and removing one.

use std::{
    ffi::OsStr,
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use rhizo_schemas::Error;

use super::git::Git;
use crate::disk::{create_private, unusable};

pub(super) struct Added {
    pub(super) git_dir: PathBuf,
    /// The submodules that stay empty, since the user's own checkout lacks them.
    pub(super) missing: Vec<String>,
}

/// Checks out a commit, also where the remains of a worktree were deleted.
pub(super) fn add(project: &Git, top: &Path, options: &[&str], commit: &str) -> Result<Added, Error> {
    let options = ["worktree", "add", "--quiet", "--force", "--force", "--no-checkout"].iter().chain(options);
    project.run(options.map(OsStr::new).chain([top.as_os_str(), commit.as_ref()]))?;
    let git_dir =
        project.path_from([OsStr::new("rev-parse"), "--resolve-git-dir".as_ref(), top.join(".git").as_os_str()])?;
    // git-crypt looks for its key in the worktree's own git folder.
    let keys = project.common_dir()?.join("git-crypt");
    if keys.exists() {
        symlink(keys, git_dir.join("git-crypt")).map_err(|error| unusable(&git_dir, error))?;
    }
    let own = project.at(git_dir.clone(), top.into())?;
    own.run(["reset", "--quiet", "--hard"])?;
    let missing = fill_submodules(&own, &git_dir, &project.tree)?;
    Ok(Added { git_dir, missing })
}

/// Clones each submodule from the user's own checkout of it, which needs no network. Returns those that it could not.
fn fill_submodules(git: &Git, git_dir: &Path, users_tree: &Path) -> Result<Vec<String>, Error> {
    let mut missing = Vec::new();
    for (path, commit) in git.submodules()? {
        let source = users_tree.join(&path);
        let folder = git.tree.join(&path);
        let own_dir = git_dir.join("modules").join(&path);
        let fill = || {
            create_private(own_dir.parent().unwrap_or(git_dir)).map_err(|error| unusable(&own_dir, error))?;
            let options = "-c protocol.file.allow=always clone --quiet --no-checkout --template= --separate-git-dir";
            let paths = [own_dir.as_os_str(), "--".as_ref(), source.as_os_str(), folder.as_os_str()];
            git.outside().run(options.split(' ').map(OsStr::new).chain(paths))?;
            let inner = git.at(own_dir.clone(), folder.clone())?;
            inner.run(["checkout", "--quiet", "--detach", &commit])?;
            fill_submodules(&inner, &own_dir, &source)
        };
        match source.join(".git").exists().then(fill) {
            Some(Ok(deeper)) => missing.extend(deeper.iter().map(|inner| format!("{path}/{inner}"))),
            _ => {
                let _ = (fs::remove_dir_all(&own_dir), fs::remove_dir_all(&folder), fs::create_dir(&folder));
                missing.push(path);
            }
        }
    }
    Ok(missing)
}

/// Deletes a worktree, or what there is of it, with all that is in it.
pub(super) fn destroy(project: &Git, top: &Path) {
    let _ = (fs::remove_dir_all(top), fs::remove_dir_all(sandbox_git_of(top)));
    let _ =
        project.run(["worktree", "remove", "--force", "--force"].map(OsStr::new).into_iter().chain([top.as_os_str()]));
}

/// Where the [git folder of sandboxed commands](super::sandbox_git) is.
pub(super) fn sandbox_git_of(top: &Path) -> PathBuf {
    top.with_extension("sandbox")
}
