//! The folder that agents work in, and what they are kept from. `files` and the sandbox both ask here.

use std::path::{Path, PathBuf};

use super::overlay::Overlay;
use crate::state::{self, real_path};

/// Where tools keep credentials, under the home folder.
const CREDENTIALS: &str = ".aws .azure .bash_history .cache/huggingface/token .cargo/credentials .cargo/credentials.toml .claude \
    .claude.json .codex .config/chromium .config/gcloud .config/gh .config/git/credentials .config/glab-cli .config/google-chrome \
    .config/op .config/rclone .config/rhizo .docker .gem/credentials .gemini .git-credentials .gnupg .kube .local/share/keyrings \
    .local/share/opencode .local/state/rhizo .mozilla .netrc .npmrc .password-store .pgpass .pypirc .ssh .terraform.d \
    .vault-token .zsh_history Library/Keychains";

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
    /// Fleet files, and the files that their commands name: never written.
    pub(crate) settings: Vec<PathBuf>,
    /// Secrets that the fleet file allows to be read.
    pub(crate) readable: Vec<PathBuf>,
    /// Held from an edit's read to its write, so that parallel edits of a file all land.
    pub(crate) writing: std::sync::Mutex<()>,
    /// In a simulation, where writes go. Calls then run on the caller's thread.
    pub(crate) overlay: Option<Overlay>,
}

impl Workspace {
    pub(crate) fn new(root: &Path, state_dir: Option<&Path>) -> Self {
        let root = real_path(root);
        let real = |paths: Vec<PathBuf>| {
            paths.iter().map(|path| real_path(path)).filter(|path| !root.starts_with(path)).collect()
        };
        let own = [state_dir.map(Path::to_owned), state::home(), state::cache(), state::user_config()];
        let under = |home: PathBuf| CREDENTIALS.split_whitespace().map(move |path| home.join(path));
        let credentials = real(dirs::home_dir().into_iter().flat_map(under).filter(|path| path.exists()).collect());
        Self { hidden: real(own.into_iter().flatten().collect()), credentials, root, ..Self::default() }
    }

    /// Where a path in the settings leads: from the workspace, or from the home folder after `~/`.
    #[cfg(feature = "shell")]
    pub(crate) fn resolve(&self, typed: &Path) -> PathBuf {
        let in_home = typed.strip_prefix("~").ok().zip(dirs::home_dir()).map(|(rest, home)| home.join(rest));
        real_path(&in_home.unwrap_or_else(|| self.root.join(typed)))
    }

    /// Why this real, absolute path may not be used.
    pub(super) fn objection(&self, path: &Path, intent: Intent) -> Option<&'static str> {
        let is_under = |folders: &[PathBuf]| folders.iter().any(|folder| path.starts_with(folder));
        if is_under(&self.hidden) {
            return Some("it holds Rhizo's own state");
        }
        // Letter case is ignored, as some file systems do.
        let names = || path.strip_prefix(&self.root).unwrap_or(path).iter().map(|name| name.as_encoded_bytes());
        let is_named = |name: &str| path.file_name().is_some_and(|last| last.eq_ignore_ascii_case(name));
        let in_git = names().any(|name| name.eq_ignore_ascii_case(b".git"));
        let in_env = || names().any(|name| name.get(..4).is_some_and(|start| start.eq_ignore_ascii_case(b".env")));
        // Listing the home folder does not list what is hidden in it.
        let is_lifted = |secret: &PathBuf| {
            self.readable.iter().any(|listed| listed.starts_with(secret) && path.starts_with(listed))
        };
        let is_credential = || self.credentials.iter().any(|secret| path.starts_with(secret) && !is_lifted(secret));
        match intent {
            Intent::Write if in_git => Some("agents never write inside .git"),
            Intent::Write
                if is_named("rhizo.toml") || is_named(".mcp.json") || self.settings.iter().any(|it| it == path) =>
            {
                Some("agents never write a fleet file, or a file that one of its commands names")
            }
            Intent::Write if is_under(&self.credentials) => Some("it holds credentials"),
            Intent::Read
                if (in_env() || in_git && is_named("config")) && !is_under(&self.readable) || is_credential() =>
            {
                Some("it may hold secrets. The fleet file can allow it, in `read` under [sandbox]")
            }
            _ => None,
        }
    }
}
