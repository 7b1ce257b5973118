//! What agents may do with each kind of path. `files` and the sandbox both follow this table.

use std::{ffi::OsStr, fmt, path::Path};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Intent {
    /// Only its name and size.
    Find,
    Read,
    Write,
}

/// A path may be of several kinds, and then each must allow its use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    /// Rhizo's own state, keys and cache.
    State,
    Git,
    /// The user's, or a repository's.
    GitConfig,
    Credentials,
    /// `.env` and its like.
    Secret,
    /// What a [`Runner`] would run or obey unasked, outside the sandbox.
    RunsLater,
    /// What the hook of a call names. It runs in a task's own workspace too.
    OfHook,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum May {
    Yes,
    No,
    /// If `read` under [sandbox] lists it.
    IfListed,
    /// What an agent may not read, it may not replace.
    IfListedOrNew,
    /// In a worktree or a fresh folder, whose files reach the user's only by a merge.
    IfApart,
}

pub(super) const TABLE: [(Kind, [May; 3]); 7] = [
    // The columns are find, read and write.
    (Kind::State, [May::No, May::No, May::No]),
    (Kind::Git, [May::Yes, May::Yes, May::No]),
    (Kind::GitConfig, [May::Yes, May::IfListed, May::No]),
    (Kind::Credentials, [May::Yes, May::IfListed, May::No]),
    (Kind::Secret, [May::Yes, May::IfListed, May::IfListedOrNew]),
    (Kind::OfHook, [May::Yes, May::Yes, May::No]),
    (Kind::RunsLater, [May::Yes, May::Yes, May::IfApart]),
];

impl Kind {
    pub(super) fn reason(self, intent: Intent) -> &'static str {
        match (self, intent) {
            (Self::State, _) => "it holds Rhizo's own state",
            (Self::Git, _) => "agents never write inside .git",
            (Self::GitConfig | Self::Credentials, Intent::Write) => "it holds credentials",
            (Self::Secret, Intent::Write) => {
                "it may hold secrets, and an agent that may not read it may not replace it. The fleet file can allow \
                 both, in `read` under [sandbox]"
            }
            (Self::GitConfig | Self::Credentials | Self::Secret, _) => {
                "it may hold secrets. The fleet file can allow it, in `read` under [sandbox]"
            }
            (Self::OfHook, _) => "a hook runs it to check your calls, so only the user changes it",
            (Self::RunsLater, _) => {
                "Rhizo, git, a shell or an editor would run or obey it unasked, so in the user's own folder only the \
                 user changes it. Tell them what it should hold, or have an agent with a worktree do it"
            }
        }
    }
}

/// Who runs or obeys a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Runner {
    Rhizo,
    Git,
    Shell,
    Editor,
}

impl fmt::Display for Runner {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Rhizo => "Rhizo",
            Self::Git => "git",
            Self::Shell => "a shell",
            Self::Editor => "an editor or a coding agent",
        })
    }
}

/// At any depth, with all that is below them. `*` stands for the rest of a name.
const RUN_BY_NAME: [(Runner, &[&str]); 4] = [
    (Runner::Rhizo, &[".mcp.json", "rhizo.toml"]),
    (
        Runner::Git,
        &[
            ".git",
            ".githooks",
            ".husky",
            ".huskyrc*",
            ".lefthook*",
            ".pre-commit-config.y*",
            "lefthook.*",
            "lefthook-local.*",
        ],
    ),
    (
        Runner::Shell,
        &[
            ".bash_login",
            ".bash_logout",
            ".bash_profile",
            ".bashrc",
            ".direnv",
            ".envrc",
            ".envrc.local",
            ".mise.*",
            ".profile",
            ".zlogin",
            ".zprofile",
            ".zshenv",
            ".zshrc",
            "mise.local.toml",
            "mise.toml",
        ],
    ),
    (
        Runner::Editor,
        &[
            "*.code-workspace",
            ".claude",
            ".codex",
            ".cursor",
            ".devcontainer",
            ".devcontainer.json",
            ".dir-locals.el",
            ".exrc",
            ".gemini",
            ".helix",
            ".idea",
            ".lazy.lua",
            ".nvim.lua",
            ".nvimrc",
            ".opencode",
            ".vimrc",
            ".vscode",
            ".windsurf",
            ".zed",
            "opencode.json",
            "opencode.jsonc",
        ],
    ),
];

/// What is added to the name of such a file that a command has made, so that nothing runs it.
pub(super) const HELD: &str = ".rhizo-held";

/// Letter case is ignored, as some file systems do.
pub(super) fn runner_by_name(name: &OsStr) -> Option<Runner> {
    let name = name.as_encoded_bytes();
    let fits = |pattern: &&str| {
        let Some((start, end)) = pattern.split_once('*') else { return name.eq_ignore_ascii_case(pattern.as_bytes()) };
        name.len() >= start.len() + end.len()
            && name[..start.len()].eq_ignore_ascii_case(start.as_bytes())
            && name[name.len() - end.len()..].eq_ignore_ascii_case(end.as_bytes())
    };
    let (runner, _) = RUN_BY_NAME.iter().find(|(_, patterns)| patterns.iter().any(fits))?;
    (!name.ends_with(HELD.as_bytes())).then_some(*runner)
}

/// Whether this name, in some folder, could by itself make a path one of the [kinds](Kind).
#[cfg(feature = "shell")]
pub(super) fn has_telling_name(name: &OsStr) -> bool {
    let is_of_git = name == "HEAD" || OBEYED_BY_GIT.iter().any(|obeyed| name.eq_ignore_ascii_case(obeyed));
    is_of_git || has_secret_name(name.as_ref()) || runner_by_name(name).is_some()
}

const OBEYED_BY_GIT: [&str; 4] = ["commondir", "config", "config.worktree", "hooks"];

/// Git takes any folder with a `HEAD` for a repository, whatever its name, and obeys these in it.
pub(super) fn is_of_bare_repository(path: &Path) -> bool {
    let is_obeyed = OBEYED_BY_GIT.iter().any(|name| path.ends_with(name));
    path.ends_with("HEAD") || is_obeyed && path.with_file_name("HEAD").symlink_metadata().is_ok()
}

/// A `.env` file that ends so shows which variables there are, and holds no real value.
pub(super) const TEMPLATE_ENDINGS: [&str; 6] = ["dist", "example", "sample", "template", "tmpl", "tpl"];

/// A `.env` file that git tracks under one of these is an input of a test, and no secret.
const FIXTURE_FOLDERS: [&str; 9] =
    ["__fixtures__", "__tests__", "example", "examples", "fixtures", "spec", "test", "testdata", "tests"];

/// Whether a relative path is under a folder of tests or examples.
pub(crate) fn is_among_fixtures(path: &Path) -> bool {
    path.iter().any(|name| FIXTURE_FOLDERS.iter().any(|folder| name == *folder))
}

/// Whether a relative path is, or is under, one like `.env` or `.env.local`.
pub(crate) fn has_secret_name(path: &Path) -> bool {
    path.iter().any(|name| {
        let is_env = name.as_encoded_bytes().get(..4).is_some_and(|start| start.eq_ignore_ascii_case(b".env"));
        let ending = || name.as_encoded_bytes().rsplit(|byte| b".-_".contains(byte)).next().unwrap_or_default();
        let is_types = name.as_encoded_bytes().ends_with(b".d.ts");
        is_env
            && !is_types
            && !TEMPLATE_ENDINGS.iter().any(|template| ending().eq_ignore_ascii_case(template.as_bytes()))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_that_cannot_be_read_can_be_replaced() {
        for (kind, [find, read, write]) in TABLE {
            let allowed: &[May] = match read {
                May::Yes => continue,
                May::IfListed => &[May::No, May::IfListedOrNew],
                _ => &[May::No],
            };
            assert!(allowed.contains(&write) && (find == May::Yes || read == May::No), "{kind:?}");
        }
    }

    #[test]
    fn a_name_counts_in_any_case_and_not_once_it_is_held() {
        for (name, runner) in [
            ("Rhizo.TOML", Some(Runner::Rhizo)),
            (".pre-commit-config.yml", Some(Runner::Git)),
            (".mise.toml", Some(Runner::Shell)),
            ("my.code-workspace", Some(Runner::Editor)),
            (".mise.toml.rhizo-held", None),
            (".gitignore", None),
            (".github", None),
            (".envrc.example", None),
        ] {
            assert_eq!(runner_by_name(name.as_ref()), runner, "{name}");
        }
    }
}
