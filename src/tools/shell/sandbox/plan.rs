//! What a command may do with each path, worked out from the scope that guards `files`.

use std::{
    collections::BTreeMap,
    env,
    ffi::OsString,
    path::{Path, PathBuf},
};

use rhizo_schemas::Error;

use super::{
    Commons, Sandbox,
    git_config::without_credentials,
    home,
    survey::{Found, Survey},
    unavailable,
};
use crate::{
    disk::real_path,
    system::lock,
    tools::{
        policy::{Intent, Runner},
        scope::Scope,
        workspace::Workspace,
    },
};

/// Other programs' temporary files and secrets.
const SYSTEM_HIDDEN: [&str; 7] =
    ["/etc/gshadow", "/etc/shadow", "/run/credentials", "/run/secrets", "/run/user", "/tmp", "/var/tmp"];

/// Each place that can be read or written takes a descriptor, and each of any kind a mount.
const MAX_OPEN_RULES: usize = 500;
const MAX_RULES: usize = 1500;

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
    pub(super) may_write: bool,
    #[cfg_attr(not(target_os = "linux"), expect(dead_code, reason = "only bubblewrap changes the folder itself"))]
    pub(super) cwd: PathBuf,
    /// Protected names that are symlinks in a writable folder. No mount can keep one from being replaced.
    pub(super) loose: Vec<PathBuf>,
    /// Symlinks in a hidden folder by which programs reach what is shown, each with its real target.
    pub(super) links: BTreeMap<PathBuf, PathBuf>,
    /// The user's own settings for git.
    pub(super) git_configs: Vec<PathBuf>,
    pub(super) repository: Option<Repository>,
    /// What the command gets in its environment, in place of the user's values.
    pub(super) variables: BTreeMap<&'static str, OsString>,
}

/// The git repository that the workspace is part of.
pub(super) struct Repository {
    pub(super) top: PathBuf,
    pub(super) git_dir: PathBuf,
    pub(super) common_dir: PathBuf,
    /// In a worktree, the git folder that commands use in place of those.
    pub(super) stand_in: Option<PathBuf>,
}

impl Plan {
    pub(in super::super) fn of(
        scope: &Scope<'_>,
        settings: &Sandbox,
        may_write: bool,
        commons: &Commons,
        cwd: PathBuf,
    ) -> Result<Self, Error> {
        let workspace = scope.workspace;
        let mut plan = Self {
            rules: BTreeMap::new(),
            workspace: workspace.root.clone(),
            may_write,
            cwd,
            loose: Vec::new(),
            links: BTreeMap::new(),
            git_configs: workspace.git_configs.clone(),
            repository: Repository::of(workspace),
            variables: BTreeMap::new(),
        };
        let survey = &mut lock(&commons.survey);
        plan.open_folders(scope, settings, survey);
        plan.protect_all(workspace, survey);
        plan.set(scope.also_readable.clone(), &Rule::Read);
        if let Some(stand_in) = plan.repository.as_ref().and_then(|repository| repository.stand_in.clone()) {
            // Git can check out any file of the project, so it is of use only to an agent that may write them all.
            let rule = if may_write && scope.real == workspace.root { Rule::Write } else { Rule::Read };
            plan.set([stand_in], &rule);
        }
        plan.pin();
        plan.rules.insert(commons.temp(), Rule::Write);
        let open = plan.rules.values().filter(|rule| **rule > Rule::Hidden).count();
        if open > MAX_OPEN_RULES || plan.rules.len() > MAX_RULES {
            return Err(unavailable(format!(
                "the folder has {} places to protect, which is too many; give the agent a narrower `folder`, \
                 or list harmless secrets in `read` under [sandbox]",
                plan.rules.len()
            )));
        }
        Ok(plan)
    }

    /// Hides what belongs to others, and opens the agent's folder and what the settings list.
    fn open_folders(&mut self, scope: &Scope<'_>, settings: &Sandbox, survey: &mut Survey) {
        let workspace = scope.workspace;
        let system = SYSTEM_HIDDEN.iter().map(PathBuf::from).chain([env::temp_dir()]).map(|path| real_path(&path));
        self.set(system.filter(|path| path.parent().is_some()).chain([workspace.root.clone()]), &Rule::Hidden);
        self.set(workspace.apart.iter().map(|apart| apart.project.clone()), &Rule::Hidden);
        if let Some(home) = home::folder() {
            self.hide_home(&home, workspace, settings, survey);
        }
        if let Some(apart) = &workspace.apart {
            // A worktree is nothing to git without its repository.
            let needed = workspace.git.iter().chain([&apart.top]).filter(|path| **path != workspace.root);
            self.set(needed.cloned(), &Rule::Read);
        }
        self.set(listed(workspace).filter(|path| !path.starts_with(&scope.real)), &Rule::Read);
        self.set([scope.real.clone()], &if self.may_write { Rule::Write } else { Rule::Read });
        if self.may_write {
            self.set(settings.write.iter().map(|path| workspace.resolve(path)), &Rule::Write);
        }
    }

    /// Hides the home folder, but for toolchains, git's settings and the rest of the project's repository.
    fn hide_home(&mut self, home: &Path, workspace: &Workspace, settings: &Sandbox, survey: &mut Survey) {
        self.set([home.to_owned()], &Rule::Hidden);
        let is_in_home = |plan: &Self, path: &Path| {
            path != home && path.ancestors().find(|folder| plan.rules.contains_key(*folder)) == Some(home)
        };
        let mut shown = home::toolchains(home);
        shown.extend([".gitconfig", ".config/git/config"].map(|name| home.join(name)));
        shown.extend(workspace.git_configs.clone());
        shown.extend(settings.read.iter().filter_map(|path| Some(home.join(path.strip_prefix("~").ok()?))));
        let top = self.repository.as_ref().map(|repository| repository.top.clone());
        if let Some(top) = top.filter(|top| workspace.apart.is_none() && !home.starts_with(top)) {
            if is_in_home(self, &top) {
                self.set([top.clone()], &Rule::Read);
                self.search(workspace, &top, survey);
            }
            shown.extend(workspace.git.clone());
        }
        // A folder comes before what is in it, which then needs no rule.
        shown.sort();
        for path in shown.into_iter().filter(|path| path.is_absolute() && path.exists()) {
            let real = real_path(&path);
            let is_allowed = workspace.is_git_config(&real) || workspace.objection(&real, Intent::Read).is_none();
            if is_allowed && is_in_home(self, &real) {
                self.set([real.clone()], &Rule::Read);
            }
            if real != path && is_in_home(self, &path) && self.links.keys().all(|link| !path.starts_with(link)) {
                self.links.insert(path, real);
            }
        }
    }

    /// Lowers the rule of each secret and each protected file, and then lifts what may be read all the same.
    fn protect_all(&mut self, workspace: &Workspace, survey: &mut Survey) {
        let open = self.rules.iter().filter(|(path, rule)| **rule > Rule::Hidden && path.starts_with(&workspace.root));
        for folder in open.map(|(path, _)| path.clone()).collect::<Vec<_>>() {
            self.search(workspace, &folder, survey);
        }
        let configs =
            workspace.git.iter().flat_map(|folder| ["config", "config.worktree"].map(|name| folder.join(name)));
        for path in workspace.listed_paths().map(real_path).chain(configs) {
            self.protect(workspace, &path);
        }
        for config in home::folder().iter().flat_map(|home| home::cargo_configs(home)) {
            let most = home::cargo_config_rule(&config);
            if most < *self.rule(&config) && !workspace.readable.contains(&config) {
                self.set([config], &most);
            }
        }
        // The user's git would run in a repository that a command made there.
        for submodule in workspace.checkout().iter().flat_map(|checkout| &checkout.empty_submodules) {
            if *self.rule(submodule) == Rule::Write {
                self.set([submodule.clone()], &Rule::Read);
            }
        }
        for path in listed(workspace) {
            self.let_read(path);
        }
        for skill in &workspace.skills {
            self.let_read(skill.clone());
            self.search(workspace, skill, survey);
        }
    }

    pub(super) fn rule(&self, path: &Path) -> &Rule {
        path.ancestors().find_map(|path| self.rules.get(path)).unwrap_or(&Rule::Read)
    }

    pub(super) fn writable(&self) -> Vec<PathBuf> {
        self.rules.iter().filter(|(_, rule)| **rule == Rule::Write).map(|(path, _)| path.clone()).collect()
    }

    pub(in super::super) fn can_write_under(&self, folder: &Path) -> bool {
        self.writable().iter().any(|path| path.starts_with(folder) || folder.starts_with(path))
    }

    /// Shows a path that would be hidden.
    pub(in super::super) fn let_read(&mut self, path: PathBuf) {
        if *self.rule(&path) == Rule::Hidden {
            self.set([path], &Rule::Read);
        }
    }

    /// The text that a command reads in place of a file's own.
    pub(in super::super) fn replacement(&self, path: &Path) -> Option<&str> {
        match self.rule(&real_path(path)) {
            Rule::Hidden => Some(""),
            Rule::Replaced(text) => Some(text),
            Rule::Read | Rule::Write => None,
        }
    }

    pub(in super::super) fn let_write(&mut self, path: PathBuf) {
        self.set([path], &Rule::Write);
    }

    pub(in super::super) fn set_variable(&mut self, name: &'static str, value: impl Into<OsString>) {
        self.variables.insert(name, value.into());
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
    fn search(&mut self, workspace: &Workspace, top: &Path, survey: &mut Survey) {
        if !self.protect(workspace, top) || !top.is_dir() {
            return;
        }
        survey.refresh(workspace, top);
        survey.visit(top, |found| match found {
            Found::Entry(link, kind) if kind.is_symlink() => {
                self.protect_link(workspace, link.into());
                false
            }
            Found::Entry(path, _) => self.protect(workspace, path),
            Found::Closed(folder, _) => {
                self.set([folder.into()], &Rule::Hidden);
                false
            }
        });
    }

    fn protect_link(&mut self, workspace: &Workspace, link: PathBuf) {
        if workspace.objection(&link, Intent::Read).is_some() && link.is_file() {
            self.set([real_path(&link)], &Rule::Hidden);
        } else if workspace.objection(&link, Intent::Write).is_some() && *self.rule(&link) == Rule::Write {
            // Editors' and shells' settings are often links, and the lookout notices if one is replaced.
            if workspace.is_in_git(&link) || workspace.runner_of(&link) == Some(Runner::Rhizo) {
                self.loose.push(link);
            } else if *self.rule(&real_path(&link)) == Rule::Write && !workspace.root.starts_with(real_path(&link)) {
                self.set([real_path(&link)], &Rule::Read);
            }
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

/// The paths in `read` under [sandbox] that do lift something.
fn listed(workspace: &Workspace) -> impl Iterator<Item = PathBuf> {
    workspace.readable.iter().filter(|path| workspace.objection(path, Intent::Read).is_none()).cloned()
}

impl Repository {
    fn of(workspace: &Workspace) -> Option<Self> {
        let top = match &workspace.apart {
            Some(apart) => &apart.top,
            None => workspace.root.ancestors().find(|folder| folder.join(".git").exists())?,
        };
        let stand_in = workspace.checkout().map(|checkout| checkout.sandbox_git.clone());
        if workspace.apart.is_some() && stand_in.is_none() {
            return None;
        }
        Some(Self {
            top: top.into(),
            git_dir: workspace.git.last()?.clone(),
            common_dir: workspace.git.first()?.clone(),
            stand_in,
        })
    }
}
