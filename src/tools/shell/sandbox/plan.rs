//! What a command may do with each path, worked out from the scope that guards `files`.

use std::{
    collections::BTreeMap,
    env, fs,
    path::{Path, PathBuf},
};

use rhizo_schemas::Error;

use super::{Sandbox, unavailable};
use crate::{
    disk::real_path,
    tools::{
        scope::Scope,
        workspace::{Intent, Workspace},
    },
};

/// Other programs' temporary files and secrets.
const SYSTEM_HIDDEN: [&str; 7] =
    ["/etc/gshadow", "/etc/shadow", "/run/credentials", "/run/secrets", "/run/user", "/tmp", "/var/tmp"];

/// What builds make. These are large, and are not searched for anything to protect.
const NOT_SEARCHED: [&str; 5] = [".venv", "__pycache__", "node_modules", "target", "venv"];

/// The sections of git's config that it needs, and that hold no credential but in a URL.
const HARMLESS_SECTIONS: &str =
    "branch core diff extensions feature fetch gc index init merge pack pull push remote safe submodule user";

/// Each takes a descriptor.
const MAX_RULES: usize = 400;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Rule {
    Hidden,
    /// A file that is read as this text instead.
    Replaced(String),
    Read,
    Write,
}

pub(in super::super) struct Plan {
    /// The nearest rule at or above a path holds for it. Without one, it can be read.
    pub(super) rules: BTreeMap<PathBuf, Rule>,
    pub(super) workspace: PathBuf,
    temp: PathBuf,
    pub(super) cwd: PathBuf,
    /// Protected names that are symlinks in a writable folder. No mount can keep one from being replaced.
    pub(super) loose: Vec<PathBuf>,
    /// The user's own settings for git.
    git_configs: Vec<PathBuf>,
}

impl Plan {
    pub(in super::super) fn of(
        scope: &Scope<'_>,
        settings: &Sandbox,
        may_write: bool,
        temp: PathBuf,
        cwd: PathBuf,
    ) -> Result<Self, Error> {
        let workspace = scope.workspace;
        let mut plan = Self {
            rules: BTreeMap::new(),
            workspace: workspace.root.clone(),
            temp,
            cwd,
            loose: Vec::new(),
            git_configs: workspace.git_configs.clone(),
        };
        let system = SYSTEM_HIDDEN.iter().map(PathBuf::from).chain([env::temp_dir()]).map(|path| real_path(&path));
        plan.set(system.filter(|path| path.parent().is_some()).chain([workspace.root.clone()]), &Rule::Hidden);
        if let Some((project, top)) = &workspace.apart {
            plan.set([project.clone()], &Rule::Hidden);
            // A worktree is nothing to git without its repository.
            let needed = workspace.git.iter().chain([top]).filter(|path| **path != workspace.root);
            plan.set(needed.cloned(), &Rule::Read);
        }
        let is_listed = |path: &PathBuf| workspace.objection(path, Intent::Read).is_none();
        plan.set(
            workspace.readable.iter().filter(|path| is_listed(path) && !path.starts_with(&scope.real)).cloned(),
            &Rule::Read,
        );
        plan.set([scope.real.clone()], &if may_write { Rule::Write } else { Rule::Read });
        plan.set(settings.write.iter().filter(|_| may_write).map(|path| workspace.resolve(path)), &Rule::Write);

        let searched =
            plan.rules.iter().filter(|(path, rule)| **rule > Rule::Hidden && path.starts_with(&workspace.root));
        searched
            .map(|(path, _)| path.clone())
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|folder| plan.search(workspace, folder));
        let configs =
            workspace.git.iter().flat_map(|folder| ["config", "config.worktree"].map(|name| folder.join(name)));
        let Workspace { hidden, credentials, settings: files, git, git_configs, .. } = workspace;
        for path in [hidden, credentials, files, git, git_configs, &configs.collect()].into_iter().flatten() {
            plan.protect(workspace, path);
        }
        let lifted = workspace.readable.iter().filter(|path| is_listed(path) && *plan.rule(path) == Rule::Hidden);
        plan.set(lifted.cloned().collect::<Vec<_>>(), &Rule::Read);
        plan.pin();
        plan.rules.insert(plan.temp.clone(), Rule::Write);
        if plan.rules.len() > MAX_RULES {
            let advice = "give the agent a narrower `folder`, or list harmless secrets in `read` under [sandbox]";
            return Err(unavailable(format!("the folder has over {MAX_RULES} places to protect; {advice}")));
        }
        Ok(plan)
    }

    pub(super) fn temp(&self) -> &Path {
        &self.temp
    }

    pub(super) fn rule(&self, path: &Path) -> &Rule {
        path.ancestors().find_map(|path| self.rules.get(path)).unwrap_or(&Rule::Read)
    }

    /// Whether one of the user's settings for git cannot be read as it is, by its own rule or that of a folder above.
    pub(super) fn withholds_git_config(&self) -> bool {
        self.git_configs.iter().any(|config| *self.rule(config) < Rule::Read && config.exists())
    }

    fn set(&mut self, paths: impl IntoIterator<Item = PathBuf>, rule: &Rule) {
        self.rules.extend(paths.into_iter().filter(|path| path.exists()).map(|path| (path, rule.clone())));
    }

    /// Lowers a path's rule to what the workspace allows of it. Returns whether it can still be read.
    fn protect(&mut self, workspace: &Workspace, path: &Path) -> bool {
        let most = match (workspace.objection(path, Intent::Read), workspace.objection(path, Intent::Write)) {
            (None, None) => return true,
            (None, Some(_)) => Rule::Read,
            _ if workspace.is_git_config(path) && workspace.objection(path, Intent::Find).is_none() => {
                without_credentials(path)
            }
            _ => Rule::Hidden,
        };
        if most < *self.rule(path) {
            self.set([path.to_owned()], &most);
        }
        most > Rule::Hidden
    }

    /// Symlinks are not followed: what one leads to has its own rule.
    fn search(&mut self, workspace: &Workspace, top: PathBuf) {
        let mut open = vec![(top.is_dir(), top)];
        while let Some((is_folder, path)) = open.pop() {
            let is_skipped = NOT_SEARCHED.iter().any(|name| path.ends_with(name) && path != workspace.root)
                || path.ends_with(".git/objects");
            if !self.protect(workspace, &path) || !is_folder || is_skipped {
                continue;
            }
            let Ok(entries) = fs::read_dir(&path) else {
                self.set([path], &Rule::Hidden);
                continue;
            };
            let typed = entries.flatten().filter_map(|entry| Some((entry.file_type().ok()?, entry.path())));
            for (kind, path) in typed {
                if kind.is_symlink() {
                    self.protect_link(workspace, path);
                } else {
                    open.push((kind.is_dir(), path));
                }
            }
        }
    }

    fn protect_link(&mut self, workspace: &Workspace, link: PathBuf) {
        if workspace.objection(&link, Intent::Read).is_some() && link.is_file() {
            self.set([real_path(&link)], &Rule::Hidden);
        } else if workspace.objection(&link, Intent::Write).is_some() && *self.rule(&link) == Rule::Write {
            self.loose.push(link);
        }
    }

    /// Gives each writable folder above a protected path a rule of its own, so that it cannot be renamed away.
    fn pin(&mut self) {
        let protected = self.rules.iter().filter(|(_, rule)| **rule < Rule::Write).map(|(path, _)| path);
        let above =
            protected.flat_map(|path| path.ancestors().skip(1).take_while(|folder| *self.rule(folder) == Rule::Write));
        self.set(above.map(Path::to_owned).collect::<Vec<_>>(), &Rule::Write);
    }
}

/// Git needs its config, so a command reads it without whatever may be a credential.
fn without_credentials(config: &Path) -> Rule {
    let text = fs::metadata(config)
        .ok()
        .filter(|it| it.is_file() && it.len() < 1 << 20)
        .and_then(|_| fs::read_to_string(config).ok());
    let Some(text) = text else { return Rule::Hidden };
    let mut is_harmless = true;
    let kept: String = (text.split_inclusive('\n'))
        .filter(|line| {
            if let Some(header) = line.trim_start().strip_prefix('[') {
                let section = header.split([']', ' ', '.', '\t']).next().unwrap_or_default();
                is_harmless = HARMLESS_SECTIONS.split(' ').any(|harmless| harmless.eq_ignore_ascii_case(section));
            }
            is_harmless && !(line.contains("://") && line.contains(['@', '?']))
        })
        .collect();
    if kept == text { Rule::Read } else { Rule::Replaced(kept) }
}
