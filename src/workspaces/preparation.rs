//! Running an agent's `setup` in a new workspace.

use std::{
    env, fs, io,
    os::unix::{ffi::OsStrExt, fs::symlink},
    path::{Path, PathBuf},
};

use rhizo_schemas::Error;

use crate::{
    disk::{create_private, unusable},
    process::{self, Pipes, Tail, Tree},
    text::quoted,
};

/// By default these tools link packages from the user's cache, where an agent's edit would then land too.
const COPY_PACKAGES: [(&str, &str); 3] = [
    ("UV_LINK_MODE", "copy"),
    ("npm_config_package_import_method", "clone-or-copy"),
    ("pnpm_config_package_import_method", "clone-or-copy"),
];

/// Runs as the user in `folder`, with the project's own in `RHIZO_PROJECT`. `git_dir` is that of a worktree.
pub(super) async fn run(setup: &[String], project: &Path, folder: &Path, git_dir: Option<&Path>) -> Result<(), Error> {
    if setup.is_empty() {
        return Ok(());
    }
    let divert = |git_dir| Diversion::of(git_dir).map_err(|error| unusable(git_dir, error));
    let _diversion = git_dir.map(divert).transpose()?;
    let failed = |how: String| {
        Error::failed(format!("the workspace's setup (the user's, in the fleet file), {}, {how}", quoted(setup)))
    };
    let mut command = process::command(setup);
    command.envs(env::vars_os()).envs(COPY_PACKAGES).env("RHIZO_PROJECT", project).current_dir(folder);
    let (mut tree, Pipes { stdin, stdout, stderr }) =
        Tree::spawn(command, Vec::new()).map_err(|error| failed(format!("could not be started: {error}")))?;
    drop(stdin);
    let tail = Tail::default();
    let (status, ..) = tokio::join!(
        tree.wait(),
        tail.clone().follow("setup".into(), stdout),
        tail.clone().follow("setup".into(), stderr)
    );
    match status.map_err(Error::failed)? {
        status if status.success() => Ok(()),
        status => Err(failed(format!("ended with {status}{}", tail.quoted()))),
    }
}

/// While it lasts, git in a worktree has a copy of the user's config, and hooks of its own.
///
/// Installing packages often installs hooks, as husky does. In the user's repository, those would run an agent's files.
struct Diversion {
    /// The file that names the repository's common folder, and what it held.
    pointer: PathBuf,
    original: String,
    copy: PathBuf,
}

impl Diversion {
    fn of(git_dir: &Path) -> io::Result<Self> {
        let pointer = git_dir.join("commondir");
        let original = fs::read_to_string(&pointer)?;
        let common = git_dir.join(original.trim_end()).canonicalize()?;
        let diversion = Self { pointer, original, copy: git_dir.join("rhizo-setup") };
        let copy = &diversion.copy;

        create_private(&copy.join("hooks"))?;
        let own =
            format!("\n[core]\nhooksPath = {:?}\n[gc]\nauto = 0\n[maintenance]\nauto = false\n", copy.join("hooks"));
        fs::write(copy.join("config"), [fs::read(common.join("config"))?, own.into()].concat())?;
        // Git writes these two through a link, also before they exist.
        let mut names = vec!["packed-refs".into(), "shallow".into()];
        names.extend(fs::read_dir(&common)?.flatten().map(|entry| entry.file_name()));
        for name in names {
            if copy.join(&name).symlink_metadata().is_err() && !name.as_bytes().ends_with(b".lock") {
                symlink(common.join(&name), copy.join(&name))?;
            }
        }
        fs::write(&diversion.pointer, "rhizo-setup\n")?;
        Ok(diversion)
    }
}

impl Drop for Diversion {
    fn drop(&mut self) {
        let _ = fs::write(&self.pointer, &self.original).and_then(|()| fs::remove_dir_all(&self.copy));
    }
}
