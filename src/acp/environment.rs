//! What an outside agent gets of this process's environment, beyond what every program gets.

use std::{env, ffi::OsString};

use crate::process::network::{credentials_in, network_variables};

/// Where to find a stored login and toolchains. None of it is a secret.
const PLACES: [&str; 14] = [
    "DBUS_SESSION_BUS_ADDRESS",
    "XDG_CACHE_HOME",
    "XDG_CONFIG_HOME",
    "XDG_DATA_HOME",
    "XDG_RUNTIME_DIR",
    "XDG_STATE_HOME",
    "CARGO_HOME",
    "GOPATH",
    "GOROOT",
    "JAVA_HOME",
    "NVM_DIR",
    "PYENV_ROOT",
    "RUSTUP_HOME",
    "VIRTUAL_ENV",
];

/// Programs that only start the one that they are given.
const LAUNCHERS: [&str; 5] = ["bun", "bunx", "node", "npx", "pnpx"];

/// The variables by which a well-known program logs in.
struct Login {
    /// How the program's name starts.
    program: &'static str,
    keys: &'static [&'static str],
    settings: &'static [&'static str],
    /// What its default mode does without asking, if anything.
    unasked: Option<&'static str>,
}

const LOGINS: [Login; 4] = [
    Login {
        program: "claude",
        keys: &["ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN"],
        settings: &["ANTHROPIC_BASE_URL", "ANTHROPIC_MODEL", "CLAUDE_CONFIG_DIR"],
        unasked: Some("do whatever your own Claude settings allow"),
    },
    Login {
        program: "codex",
        keys: &["CODEX_API_KEY", "OPENAI_API_KEY"],
        settings: &["CODEX_HOME", "OPENAI_BASE_URL"],
        unasked: Some("edit files and run commands in its workspace"),
    },
    Login {
        program: "gemini",
        keys: &["GEMINI_API_KEY", "GOOGLE_API_KEY"],
        settings: &["GOOGLE_CLOUD_LOCATION", "GOOGLE_CLOUD_PROJECT", "GOOGLE_GENAI_USE_VERTEXAI"],
        unasked: None,
    },
    Login {
        program: "opencode",
        keys: &["OPENCODE_API_KEY"],
        settings: &["OPENCODE_CONFIG", "OPENCODE_CONFIG_DIR"],
        unasked: Some("edit files and run any command"),
    },
];

/// The variables of one outside agent, and which of their values to mask.
#[derive(Default)]
pub(crate) struct Environment {
    pub(super) variables: Vec<(String, OsString)>,
    pub(super) secrets: Vec<String>,
    /// Whether it has a key of the program's own, and so needs no stored login.
    pub(super) has_key: bool,
}

impl Environment {
    pub(crate) fn of(command: &[String], pass_env: &[String]) -> Self {
        let mut environment = Self::default();
        for (name, _) in network_variables() {
            environment.pass(&name);
        }
        for name in PLACES {
            environment.pass(name);
        }
        if let Some(login) = login_of(command) {
            login.settings.iter().for_each(|name| environment.pass(name));
            login.keys.iter().for_each(|name| environment.pass_secret(name));
            environment.has_key = login.keys.iter().any(|name| env::var_os(name).is_some());
        }
        pass_env.iter().for_each(|name| environment.pass_secret(name));
        environment
    }

    /// Passes a variable on. If it is a URL with credentials, those are masked.
    fn pass(&mut self, name: &str) {
        let Some(value) = env::var_os(name) else { return };
        self.secrets.extend(credentials_in(&value.to_string_lossy()));
        self.variables.push((name.into(), value));
    }

    fn pass_secret(&mut self, name: &str) {
        let Some(value) = env::var_os(name) else { return };
        self.secrets.push(value.to_string_lossy().into());
        self.variables.push((name.into(), value));
    }
}

/// Only the program's own name counts, so that `--model claude-…` earns no key.
fn login_of(command: &[String]) -> Option<&'static Login> {
    let mut names = command.iter().filter_map(|word| word.rsplit('/').next());
    let program = names.find(|name| !name.starts_with('-') && !LAUNCHERS.contains(name))?;
    LOGINS.iter().find(|login| program.starts_with(login.program))
}

/// What a well-known program does in its default mode without asking for permission.
pub(crate) fn unasked_by_default(command: &[String]) -> Option<&'static str> {
    login_of(command)?.unasked
}
