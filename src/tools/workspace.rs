//! The folder that agents work in, and what they are kept from. `files` and the sandbox both ask here.

use std::{
    env, fs,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use rhizo_actors::ports::{Checkout, Leased};

use super::overlay::Overlay;
use crate::{disk::real_path, state};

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

/// A `.env` file that ends so shows which variables there are, and holds no real value.
const TEMPLATE_ENDINGS: [&str; 6] = ["dist", "example", "sample", "template", "tmpl", "tpl"];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Intent {
    /// Only its name and size.
    Find,
    Read,
    Write,
}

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
    /// Fleet files, and the files that their commands name: never written.
    pub(crate) settings: Vec<PathBuf>,
    /// Secrets that the fleet file allows to be read.
    pub(crate) readable: Vec<PathBuf>,
    /// The folders of skills, which commands may read wherever they are.
    pub(crate) skills: Vec<PathBuf>,
    /// Whether a model is given the `AGENTS.md` of each folder that it works in.
    pub(crate) gives_instructions: bool,
    /// Set for a session's own workspace.
    #[cfg_attr(not(feature = "shell"), expect(dead_code))]
    pub(crate) apart: Option<Apart>,
    /// Held from an edit's read to its write, so that parallel edits of a file all land.
    pub(crate) writing: Arc<Mutex<()>>,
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
            root,
            ..Self::default()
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
            settings: self.settings.iter().map(moved).chain(self.settings.clone()).collect(),
            readable: self.readable.iter().map(moved).collect(),
            skills: self.skills.clone(),
            gives_instructions: self.gives_instructions,
            apart: Some(Apart { project: self.root.clone(), top: top.clone(), checkout: checkout.clone() }),
            writing: self.writing.clone(),
            overlay: None,
        })
    }

    #[cfg(feature = "shell")]
    pub(super) fn checkout(&self) -> Option<&Checkout> {
        self.apart.as_ref()?.checkout.as_ref()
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

    fn is_in_git(&self, path: &Path) -> bool {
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
        // A session's own folder lies in Rhizo's state, and is no part of it.
        let holds = |folder: &PathBuf| {
            path.starts_with(folder) && !(path.starts_with(&self.root) && self.root.starts_with(folder))
        };
        let is_under = |folders: &[PathBuf]| folders.iter().any(holds);
        let is_skills = intent != Intent::Write && self.skills.iter().any(|skill| path.starts_with(skill));
        if is_under(&self.hidden) && !is_skills {
            return Some("it holds Rhizo's own state");
        }
        // Letter case is ignored, as some file systems do.
        let is_named = |name: &str| path.file_name().is_some_and(|last| last.eq_ignore_ascii_case(name));

        let in_env = || has_secret_name(path.strip_prefix(&self.root).unwrap_or(path));
        // Listing the home folder, or the whole workspace, does not list what is hidden in it.
        let is_lifted = |secret: &PathBuf| {
            self.readable.iter().any(|listed| listed.starts_with(secret) && path.starts_with(listed))
        };
        let is_wide = |listed: &Path| self.root.starts_with(listed) || is_under(&self.git_configs) && listed != path;
        let is_listed = || self.readable.iter().any(|listed| path.starts_with(listed) && !is_wide(listed));
        let is_credential = || !is_skills && self.credentials.iter().any(|secret| holds(secret) && !is_lifted(secret));
        match intent {
            Intent::Write if self.is_in_git(path) => Some("agents never write inside .git"),
            Intent::Write
                if is_named("rhizo.toml") || is_named(".mcp.json") || self.settings.iter().any(|it| it == path) =>
            {
                Some("agents never write a fleet file, or a file that one of its commands names")
            }
            Intent::Write if is_under(&self.credentials) || is_under(&self.git_configs) => Some("it holds credentials"),
            Intent::Read if (in_env() || self.is_git_config(path)) && !is_listed() || is_credential() => {
                Some("it may hold secrets. The fleet file can allow it, in `read` under [sandbox]")
            }
            _ => None,
        }
    }
}

/// Whether a relative path is, or is under, one like `.env` or `.env.local`.
pub(crate) fn has_secret_name(path: &Path) -> bool {
    path.iter().any(|name| {
        let is_env = name.as_encoded_bytes().get(..4).is_some_and(|start| start.eq_ignore_ascii_case(b".env"));
        let ending = || name.as_encoded_bytes().rsplit(|byte| b".-_".contains(byte)).next().unwrap_or_default();
        is_env && !TEMPLATE_ENDINGS.iter().any(|template| ending().eq_ignore_ascii_case(template.as_bytes()))
    })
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

/// The nearest `.git` at or above a folder. As a file, it names one folder, which may name another.
fn git_folders(root: &Path) -> Vec<PathBuf> {
    let Some(top) = root.ancestors().find(|folder| folder.join(".git").exists()) else { return Vec::new() };
    let text = |path: PathBuf| path.is_file().then(|| fs::read_to_string(path).ok()).flatten();
    let named = text(top.join(".git")).and_then(|text| Some(top.join(text.strip_prefix("gitdir:")?.trim())));
    let own = named.unwrap_or_else(|| top.join(".git"));
    text(own.join("commondir")).map(|common| own.join(common.trim())).into_iter().chain([own]).collect()
}
