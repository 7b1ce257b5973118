//! Bubblewrap mounts a stand-in over each file that git may not use. Under Landlock and Seatbelt, git has to be told of them.

use std::{
    env, fs,
    io::{self, Write},
    os::unix::fs::{PermissionsExt, symlink},
    path::{Path, PathBuf},
};

use tokio::process::Command;

use super::plan::{Plan, Rule};
use crate::{disk::create_private, tools::shell::program};

/// `supplies` is a folder that the command can read and not write.
pub(super) fn lead_to_stand_ins(command: &mut Command, plan: &Plan, supplies: &Path) -> io::Result<()> {
    // Git stops at a config that it may not read.
    let global: Vec<&PathBuf> = plan.git_configs.iter().filter(|config| config.exists()).rev().collect();
    if global.iter().any(|config| *plan.rule(config) < Rule::Read) {
        let text: Vec<String> = global.iter().map(|config| readable_part(plan, config)).collect();
        replace(&supplies.join("gitconfig"), &text.join("\n"))?;
        command.env("GIT_CONFIG_GLOBAL", supplies.join("gitconfig"));
    }
    let Some(repository) = &plan.repository else { return Ok(()) };
    let (git_dir, common_dir) = match &repository.stand_in {
        Some(own) => (own.clone(), own.clone()),
        None if matches!(plan.rule(&repository.common_dir.join("config")), Rule::Replaced(_)) => {
            (repository.git_dir.clone(), with_readable_config(plan, &repository.common_dir, supplies)?)
        }
        None => return Ok(()),
    };
    let Some(git) = program::on_path("git", |folder| *plan.rule(folder) == Rule::Read) else { return Ok(()) };
    let bin = supplies.join("bin");
    if !bin.join("git").exists() {
        create_private(&bin)?;
        replace(&bin.join("git"), include_str!("git.sh"))?;
    }
    let path = program::variable_of(command, "PATH").unwrap_or_default();
    let path = env::join_paths([bin].into_iter().chain(env::split_paths(&path))).map_err(io::Error::other)?;
    command.env("PATH", path).env("RHIZO_GIT", git).env("RHIZO_GIT_TOP", &repository.top);
    command.env("RHIZO_GIT_DIR", git_dir).env("RHIZO_GIT_COMMON_DIR", common_dir);
    Ok(())
}

fn readable_part(plan: &Plan, config: &Path) -> String {
    match plan.rule(config) {
        Rule::Hidden => String::new(),
        Rule::Replaced(text) => text.clone(),
        Rule::Read | Rule::Write => fs::read_to_string(config).unwrap_or_default(),
    }
}

/// A folder of links to all that a git folder holds, but with a config that has no credential.
fn with_readable_config(plan: &Plan, real: &Path, supplies: &Path) -> io::Result<PathBuf> {
    let linked = supplies.join("git");
    create_private(&linked)?;
    replace(&linked.join("config"), &readable_part(plan, &real.join("config")))?;
    for entry in fs::read_dir(real)?.flatten() {
        // That fails for the config, and for a link that an earlier command has had made.
        let _ = symlink(entry.path(), linked.join(entry.file_name()));
    }
    Ok(linked)
}

/// Another command may be reading the file, so it changes all at once.
fn replace(path: &Path, text: &str) -> io::Result<()> {
    let mut draft = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
    draft.write_all(text.as_bytes())?;
    draft.as_file().set_permissions(fs::Permissions::from_mode(0o700))?;
    Ok(draft.into_temp_path().persist(path)?)
}
