//! Finding programs.

use std::{
    env,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use crate::disk::real_path;

/// The absolute folders of `PATH`.
pub(crate) fn folders() -> Vec<PathBuf> {
    env::split_paths(&env::var_os("PATH").unwrap_or_default()).filter(|folder| folder.is_absolute()).collect()
}

/// The first program of this name in the folders of `PATH` that are `usable`.
pub(crate) fn on_path(name: &str, usable: impl Fn(&Path) -> bool) -> Option<PathBuf> {
    let runs = |path: &PathBuf| path.metadata().is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o111 != 0);
    folders().into_iter().filter(|folder| usable(folder)).map(|folder| folder.join(name)).find(runs)
}

/// The value that a command has been given for a variable.
pub(super) fn variable_of(command: &tokio::process::Command, name: &str) -> Option<std::ffi::OsString> {
    command.as_std().get_envs().find(|(key, _)| *key == name)?.1.map(Into::into)
}

/// Whether a path is in this real folder, by its name or by where any part of it leads.
pub(crate) fn is_inside(path: &Path, folder: &Path) -> bool {
    path.ancestors().any(|part| real_path(part).starts_with(folder))
}

/// Models write for bash.
pub(crate) fn shell() -> &'static str {
    if Path::new("/bin/bash").exists() { "/bin/bash" } else { "/bin/sh" }
}
