//! Where the project's repository keeps its settings, and which other files those have git run.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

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
    let listed = settings(root).unwrap_or_default();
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

/// Each such setting as its origin, and then its key and value.
fn settings(root: &Path) -> Option<String> {
    let path = env::var_os("PATH")?;
    let outside = env::split_paths(&path).filter(|folder| folder.is_absolute() && !real_path(folder).starts_with(root));
    let git = outside.map(|folder| folder.join("git")).find(|git| git.is_file())?;
    let keys = r"^(core\.(hookspath|fsmonitor)|include\.path|includeif\..*\.path)$";
    let arguments = ["config", "-z", "--show-origin", "--type=path", "--get-regexp", keys];
    let output = Command::new(git).args(arguments).current_dir(root).output().ok()?;
    String::from_utf8(output.stdout).ok()
}
