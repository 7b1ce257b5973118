//! The folder that agents work in, and which [kind](Kind) each path is. `files` and the sandbox both ask here.

use std::{
    collections::BTreeMap,
    env, fs,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use rhizo_actors::ports::{Checkout, Leased};
use rhizo_schemas::Digest;

use super::{
    overlay::Overlay,
    policy::{self, Intent, Kind, May, Runner},
    repository::{fixtures, git_folders, run_by_git},
    turns::Turns,
};
use crate::{disk::real_path, state, system::lock};

/// Where tools keep credentials, under the home folder.
const CREDENTIALS: &str = ".aws .azure .bash_history .cache/huggingface/token .cargo/credentials .cargo/credentials.toml .claude \
    .claude.json .codex .config/chromium .config/gcloud .config/gh .config/git/credentials .config/glab-cli .config/google-chrome \
    .config/op .config/rclone .config/rhizo .docker .gem/credentials .gemini .git-credentials .gnupg .kube .local/share/keyrings \
    .local/share/opencode .local/state/rhizo .mozilla .netrc .npmrc .password-store .pgpass .pypirc .ssh .terraform.d \
    .vault-token .zsh_history Library/Keychains";

/// The variables that move some of those, each with the start of the paths that it replaces.
const MOVED_BY: [(&str, &str); 10] = [
    ("AWS_SHARED_CREDENTIALS_FILE", ".aws"),
    ("CARGO_HOME", ".cargo"),
    ("CLAUDE_CONFIG_DIR", ".claude"),
    ("CODEX_HOME", ".codex"),
    ("DOCKER_CONFIG", ".docker"),
    ("GNUPGHOME", ".gnupg"),
    ("KUBECONFIG", ".kube"),
    ("XDG_CACHE_HOME", ".cache"),
    ("XDG_CONFIG_HOME", ".config"),
    ("XDG_DATA_HOME", ".local/share"),
];

const GIT_CONFIGS: &str = ".gitconfig .config/git/config";

/// All paths are real and absolute.
#[derive(Debug, Default)]
pub(crate) struct Workspace {
    pub(crate) root: PathBuf,
    /// Rhizo's own state, keys and cache: neither read, listed nor written.
    pub(crate) hidden: Vec<PathBuf>,
    /// The user's credentials: never written, and read only if `readable`.
    pub(crate) credentials: Vec<PathBuf>,
    /// The git folders of the repository that it is part of, whatever their names.
    pub(crate) git: Vec<PathBuf>,
    /// The user's own settings for git.
    pub(crate) git_configs: Vec<PathBuf>,
    /// The files that a server's command, `acp` or a hook names. Trust pins these, so none runs if it is made or changed.
    pub(crate) pinned: Vec<PathBuf>,
    /// Those of them that the hooks of calls name.
    pub(crate) of_call_hooks: Vec<PathBuf>,
    /// What runs later and has no telling name, such as an agent's script. Links are listed with their targets.
    pub(crate) runs_later: BTreeMap<PathBuf, Runner>,
    /// Secrets that the fleet file allows to be read, and the fixtures of tests.
    pub(crate) readable: Vec<PathBuf>,
    /// What agents have written to files with a secret's name, since the process began.
    pub(crate) written: Arc<Mutex<BTreeMap<PathBuf, Digest>>>,
    /// The folders of skills, which commands may read wherever they are.
    pub(crate) skills: Vec<PathBuf>,
    /// Whether a model is given the `AGENTS.md` of each folder that it works in.
    pub(crate) gives_instructions: bool,
    /// Set for a session's own workspace.
    pub(crate) apart: Option<Apart>,
    pub(crate) turns: Arc<Turns>,
    /// The folder with a link to each draft that is being written.
    pub(crate) drafts: Option<PathBuf>,
    /// In a simulation, where writes go. Calls then run on the caller's thread.
    pub(crate) overlay: Option<Overlay>,
}

/// A worktree or a fresh folder.
#[derive(Debug)]
#[cfg_attr(not(feature = "shell"), expect(dead_code))]
pub(crate) struct Apart {
    /// The project's folder, which its session is kept out of.
    pub(crate) project: PathBuf,
    /// The top of the worktree, of which the workspace may be only a part.
    pub(crate) top: PathBuf,
    checkout: Option<Checkout>,
}

impl Workspace {
    pub(crate) fn new(root: &Path, state_dir: Option<&Path>) -> Self {
        let root = real_path(root);
        let real = |paths: Vec<PathBuf>| {
            paths.iter().map(|path| real_path(path)).filter(|path| !root.starts_with(path)).collect()
        };
        let own = [state_dir.map(Path::to_owned), state::home(), state::cache(), state::user_config()];
        Self {
            hidden: real(own.into_iter().flatten().collect()),
            credentials: real(of_the_user(CREDENTIALS)),
            git: real(git_folders(&root)),
            git_configs: real(of_the_user(GIT_CONFIGS)),
            readable: fixtures(&root),
            drafts: state_dir.map(|state| state.join("drafts")),
            root,
            ..Self::default()
        }
    }

    /// Lists what runs later: these files of Rhizo's, what git's settings name, and what the top's links lead to.
    pub(crate) fn find_what_runs_later(&mut self, of_rhizo: &[PathBuf]) {
        let mut found: Vec<(PathBuf, Runner)> = of_rhizo.iter().map(|path| (path.clone(), Runner::Rhizo)).collect();
        found.extend(run_by_git(&self.root).into_iter().map(|path| (path, Runner::Git)));
        for entry in fs::read_dir(&self.root).into_iter().flatten().flatten() {
            let runner = policy::runner_by_name(&entry.file_name()).filter(|_| entry.path().is_symlink());
            found.extend(runner.map(|runner| (entry.path(), runner)));
        }
        for (path, runner) in found {
            for form in [real_path(&path), path.components().collect()] {
                if !self.root.starts_with(&form) {
                    self.runs_later.insert(form, runner);
                }
            }
        }
    }

    /// The same protections around a session's own folder, if it has one. A simulation has only the one overlay.
    pub(crate) fn within(self: &Arc<Self>, leased: Option<&Leased>) -> Arc<Self> {
        let Some(Leased { top, folder, checkout, .. }) = leased.filter(|_| self.overlay.is_none()) else {
            return self.clone();
        };
        let moved = |path: &PathBuf| path.strip_prefix(&self.root).map_or(path.clone(), |rest| folder.join(rest));
        Arc::new(Self {
            root: folder.clone(),
            hidden: self.hidden.clone(),
            credentials: self.credentials.clone(),
            git: self.git.clone(),
            git_configs: self.git_configs.clone(),
            pinned: self.pinned.clone(),
            of_call_hooks: self.of_call_hooks.iter().map(moved).collect(),
            runs_later: self.runs_later.clone(),
            readable: self.readable.iter().map(moved).collect(),
            written: self.written.clone(),
            skills: self.skills.clone(),
            gives_instructions: self.gives_instructions,
            apart: Some(Apart { project: self.root.clone(), top: top.clone(), checkout: checkout.clone() }),
            turns: self.turns.clone(),
            drafts: self.drafts.clone(),
            overlay: None,
        })
    }

    #[cfg(feature = "shell")]
    pub(super) fn checkout(&self) -> Option<&Checkout> {
        self.apart.as_ref()?.checkout.as_ref()
    }

    /// The paths that are of some kind whatever their names.
    #[cfg(feature = "shell")]
    pub(super) fn listed_paths(&self) -> impl Iterator<Item = &Path> {
        let Self { hidden, credentials, pinned, of_call_hooks, git, git_configs, runs_later, .. } = self;
        let lists = [hidden, credentials, pinned, of_call_hooks, git, git_configs];
        lists.into_iter().flatten().chain(runs_later.keys()).map(PathBuf::as_path)
    }

    /// The branch that the user has checked out, if the project is in a repository.
    pub(super) fn branch(&self) -> Option<String> {
        let head = fs::read_to_string(self.git.last()?.join("HEAD")).ok()?;
        let branch = head.trim().strip_prefix("ref: refs/heads/").filter(|name| *name != ".invalid");
        Some(branch.unwrap_or("HEAD").into())
    }

    /// Whether git reads its settings from this file. A branch may be named `config` too.
    pub(super) fn is_git_config(&self, path: &Path) -> bool {
        let is_named = |name: &str| path.file_name().is_some_and(|last| last.eq_ignore_ascii_case(name));
        let is_ref = || path.iter().rev().take_while(|name| *name != ".git").any(|name| name == "refs");
        (is_named("config") || is_named("config.worktree")) && self.is_in_git(path) && !path.is_dir() && !is_ref()
            || self.git_configs.iter().any(|config| config == path)
    }

    pub(super) fn is_in_git(&self, path: &Path) -> bool {
        path.strip_prefix(&self.root).unwrap_or(path).iter().any(|name| name.eq_ignore_ascii_case(".git"))
            || self.git.iter().any(|folder| path.starts_with(folder))
    }

    /// Where a path in the settings leads: from the workspace, or from the home folder after `~/`.
    #[cfg(feature = "shell")]
    pub(crate) fn resolve(&self, typed: &Path) -> PathBuf {
        let in_home = typed.strip_prefix("~").ok().zip(dirs::home_dir()).map(|(rest, home)| home.join(rest));
        real_path(&in_home.unwrap_or_else(|| self.root.join(typed)))
    }

    /// Why this real, absolute path may not be used.
    pub(super) fn objection(&self, path: &Path, intent: Intent) -> Option<&'static str> {
        // A path can be of several kinds, and each of them must allow the use.
        for (kind, columns) in policy::TABLE {
            let may = columns[intent as usize];
            if may != May::Yes && self.is(kind, path, intent) && !self.allows(may, kind, path) {
                return Some(kind.reason(intent));
            }
        }
        None
    }

    fn is(&self, kind: Kind, path: &Path, intent: Intent) -> bool {
        // A skill may be installed among Rhizo's state or another program's, and is there to be read.
        let is_skill = || intent != Intent::Write && self.skills.iter().any(|skill| path.starts_with(skill));
        match kind {
            Kind::State => self.hidden.iter().any(|folder| self.holds(folder, path)) && !is_skill(),
            Kind::Git => self.is_in_git(path),
            Kind::GitConfig => self.is_git_config(path),
            Kind::Credentials => self.credentials.iter().any(|folder| self.holds(folder, path)) && !is_skill(),
            Kind::Secret => self.has_secret_name(path) && !self.is_known_to_agents(path),
            Kind::OfHook => self.of_call_hooks.iter().any(|file| file == path),
            Kind::RunsLater => self.runner_of(path).is_some(),
        }
    }

    /// Python's virtual environment is often named `.env`, and is no secret.
    fn has_secret_name(&self, path: &Path) -> bool {
        let is_python = |folder: &Path| folder.join("pyvenv.cfg").is_file() && folder.join("bin/python").is_symlink();
        let mut parts = path.ancestors().take_while(|part| !self.root.starts_with(part));
        parts
            .any(|part| part.file_name().is_some_and(|name| policy::has_secret_name(name.as_ref())) && !is_python(part))
    }

    /// Whether a file holds only what an agent has written there, or what its template does.
    fn is_known_to_agents(&self, path: &Path) -> bool {
        let digest = |path: &Path| {
            let is_small = path.symlink_metadata().is_ok_and(|it| it.is_file() && it.len() <= 64 << 10);
            if is_small { fs::read(path).ok().map(|bytes| Digest::of(&[&bytes])) } else { None }
        };
        let Some(now) = digest(path) else { return false };
        let template = |ending| digest(&path.with_file_name(format!(".env.{ending}")));
        lock(&self.written).get(path) == Some(&now) || policy::TEMPLATE_ENDINGS.map(template).contains(&Some(now))
    }

    /// Lets agents go on with a file that has a secret's name, for as long as it holds what they have written.
    pub(super) fn note_written(&self, path: &Path, bytes: &[u8]) {
        if self.has_secret_name(path) {
            lock(&self.written).insert(path.into(), Digest::of(&[bytes]));
        }
    }

    /// A session's own folder lies in Rhizo's state, and is no part of it.
    fn holds(&self, folder: &Path, path: &Path) -> bool {
        path.starts_with(folder) && !(path.starts_with(&self.root) && self.root.starts_with(folder))
    }

    fn allows(&self, may: May, kind: Kind, path: &Path) -> bool {
        let is_overlaid = || self.overlay.as_ref().is_some_and(|overlay| overlay.read(path).is_some());
        match may {
            May::Yes => true,
            May::No => false,
            May::IfListed => self.is_listed(kind, path),
            May::IfListedOrNew => self.is_listed(kind, path) || path.symlink_metadata().is_err() && !is_overlaid(),
            May::IfApart => self.apart.is_some() && path.starts_with(&self.root),
        }
    }

    /// Listing the home folder, or the whole workspace, does not list the secrets in it.
    fn is_listed(&self, kind: Kind, path: &Path) -> bool {
        let is_narrow = |listed: &PathBuf| match kind {
            Kind::Credentials => {
                self.credentials.iter().all(|secret| !self.holds(secret, path) || listed.starts_with(secret))
            }
            _ if self.git_configs.iter().any(|config| config == path) => listed == path,
            _ => !self.root.starts_with(listed),
        };
        self.readable.iter().any(|listed| path.starts_with(listed) && is_narrow(listed))
    }

    /// Who would run or obey this absolute path unasked, or a folder that it is in.
    pub(crate) fn runner_of(&self, path: &Path) -> Option<Runner> {
        if self.pinned.iter().any(|pinned| pinned == path) {
            return Some(Runner::Rhizo);
        }
        path.ancestors().take_while(|part| !self.root.starts_with(part)).find_map(|part| self.runner_of_entry(part))
    }

    /// Who would run or obey a path unasked, judged by its last part alone.
    pub(super) fn runner_of_entry(&self, path: &Path) -> Option<Runner> {
        let of_git = || policy::is_of_bare_repository(path).then_some(Runner::Git);
        policy::runner_by_name(path.file_name()?).or_else(|| self.runs_later.get(path).copied()).or_else(of_git)
    }
}

/// These paths under the home folder, and wherever a variable has moved them.
fn of_the_user(paths: &str) -> Vec<PathBuf> {
    let mut all = Vec::new();
    for path in paths.split_whitespace().map(Path::new) {
        all.extend(dirs::home_dir().map(|home| home.join(path)));
        for (rest, moved) in
            MOVED_BY.iter().filter_map(|(name, start)| path.strip_prefix(start).ok().zip(env::var_os(name)))
        {
            all.extend(env::split_paths(&moved).filter(|start| start.is_absolute()).map(|start| start.join(rest)));
        }
    }
    all
}
