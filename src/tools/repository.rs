//! What the project's repository says of its files: which git runs, and which the user has committed.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use super::policy::is_among_fixtures;
use crate::disk::real_path;

fn top_of(root: &Path) -> Option<&Path> {
    root.ancestors().find(|folder| folder.join(".git").exists())
}

/// The nearest `.git` at or above a folder. As a file, it names one folder, which may name another.
pub(super) fn git_folders(root: &Path) -> Vec<PathBuf> {
    let Some(top) = top_of(root) else { return Vec::new() };
    let text = |path: PathBuf| path.is_file().then(|| fs::read_to_string(path).ok()).flatten();
    let named = text(top.join(".git")).and_then(|text| Some(top.join(text.strip_prefix("gitdir:")?.trim())));
    let own = named.unwrap_or_else(|| top.join(".git"));
    text(own.join("commondir")).map(|common| own.join(common.trim())).into_iter().chain([own]).collect()
}

/// Its hooks, the configs that it includes, and its file system monitor.
pub(super) fn run_by_git(root: &Path) -> Vec<PathBuf> {
    let (Some(top), Some(common)) = (top_of(root), git_folders(root).into_iter().next()) else { return Vec::new() };
    let mut paths = vec![common.join("hooks")];
    let keys = r"^(core\.(hookspath|fsmonitor)|include\.path|includeif\..*\.path)$";
    // Each setting is its origin, and then its key and value.
    let listed =
        git(root, root, &["config", "-z", "--show-origin", "--type=path", "--get-regexp", keys]).unwrap_or_default();
    let fields: Vec<&str> = listed.split('\0').collect();
    for pair in fields.chunks_exact(2) {
        let Some((key, value)) = pair[1].split_once('\n') else { continue };
        let origin = top.join(pair[0].trim_start_matches("file:"));
        let start = if key.starts_with("include") { origin.parent().unwrap_or(top) } else { top };
        if !["", "false", "true"].contains(&value) {
            paths.push(start.join(value));
        }
    }
    // A hook is often a link to a script of the project.
    let hooks = paths.iter().filter(|folder| *folder != top).flat_map(fs::read_dir).flatten().flatten();
    let links: Vec<PathBuf> = hooks.map(|hook| hook.path()).filter(|hook| hook.is_symlink()).collect();
    paths.extend(links);
    paths.retain(|path| !root.starts_with(real_path(path)));
    paths
}

/// The `.env` files that are tracked, in the clear, among tests and examples.
pub(super) fn fixtures(root: &Path) -> Vec<PathBuf> {
    let tracked = ls_files(root, root, &["--", ":(glob,icase)**/.env*", ":(exclude,attr:filter=git-crypt)"]);
    tracked.into_iter().flatten().filter(|path| is_among_fixtures(path)).map(|path| root.join(path)).collect()
}

/// Whether the user's git is changing files now, in the project or in a worktree of it.
#[cfg(feature = "shell")]
pub(super) fn is_checking_out(root: &Path) -> bool {
    let folders = git_folders(root);
    let others = folders.iter().flat_map(|folder| fs::read_dir(folder.join("worktrees"))).flatten().flatten();
    // A lock that a crash has left must not count for good.
    let is_fresh = |lock: PathBuf| {
        lock.metadata().and_then(|it| it.modified()).is_ok_and(|at| at.elapsed().is_ok_and(|age| age.as_secs() < 3))
    };
    let mut all = folders.iter().cloned().chain(others.map(|entry| entry.path()));
    all.any(|folder| is_fresh(folder.join("index.lock")) || is_fresh(folder.join("locked")))
}

/// Whether a file or folder is just as the user's git has put it there. No command can write git's own record of that.
#[cfg(feature = "shell")]
pub(super) fn is_checked_out(root: &Path, path: &Path) -> bool {
    if path.ends_with(".git") {
        return is_own_worktree(root, path);
    }
    let mut inside = path.ancestors().skip(1).take_while(|folder| *folder != root);
    let top = inside.find(|folder| is_own_worktree(root, &folder.join(".git"))).unwrap_or(root);
    let Some(name) = path.strip_prefix(top).ok().and_then(Path::to_str) else { return false };
    let list = |which| ls_files(root, top, &[which, "--", &format!(":(literal){name}")]);
    let (Some(tracked), Some(changed)) = (list("--cached"), list("--modified")) else { return false };
    let mut open = vec![path.to_owned()];
    while let Some(path) = open.pop() {
        if path.symlink_metadata().is_ok_and(|it| it.is_dir()) {
            let Ok(entries) = fs::read_dir(&path) else { return false };
            open.extend(entries.flatten().map(|entry| entry.path()));
        } else if !tracked.iter().any(|name| top.join(name) == path) {
            return false;
        }
    }
    !tracked.is_empty() && changed.is_empty()
}

/// Whether this `.git` is the file of a worktree that the project's repository lists at this very place.
#[cfg(feature = "shell")]
fn is_own_worktree(root: &Path, dot_git: &Path) -> bool {
    let is_small = dot_git.symlink_metadata().is_ok_and(|it| it.is_file() && it.len() < 4096);
    let Some(common) = git_folders(root).into_iter().next().filter(|_| is_small) else { return false };
    let text = fs::read_to_string(dot_git).unwrap_or_default();
    let listed = fs::read_dir(real_path(&common).join("worktrees")).into_iter().flatten().flatten();
    listed.map(|entry| entry.path()).any(|folder| {
        text == format!("gitdir: {}\n", folder.display())
            && fs::read_to_string(folder.join("gitdir")).is_ok_and(|place| Path::new(place.trim_end()) == dot_git)
    })
}

fn ls_files(root: &Path, folder: &Path, options: &[&str]) -> Option<Vec<PathBuf>> {
    let listed = git(root, folder, &[&["-c", "core.fsmonitor=false", "ls-files", "-z"], options].concat())?;
    Some(listed.split_terminator('\0').map(PathBuf::from).collect())
}

/// What git prints in a folder. It is no git that an agent could have put into the project.
fn git(root: &Path, folder: &Path, arguments: &[&str]) -> Option<String> {
    top_of(root)?;
    let path = env::var_os("PATH")?;
    let outside = env::split_paths(&path).filter(|folder| folder.is_absolute() && !real_path(folder).starts_with(root));
    let git = outside.map(|folder| folder.join("git")).find(|git| git.is_file())?;
    let output = Command::new(git).args(arguments).current_dir(folder).output().ok()?;
    String::from_utf8(output.stdout).ok().filter(|_| output.status.success())
}
