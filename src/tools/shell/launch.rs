//! From a call to a command that is ready to start: its confinement, its folder and its environment.

use std::{
    collections::BTreeMap,
    env,
    ffi::OsString,
    path::{Path, PathBuf},
};

use rhizo_actors::CallContext;
use rhizo_schemas::{Error, ErrorCode, Review, fleet::Access};

use super::{
    Shell,
    input::Run,
    program,
    sandbox::{Launch, Plan},
};
use crate::tools::scope::Scope;

/// Where toolchains are. None of these is a secret.
const TOOLCHAINS: &str = "CARGO_HOME CONDA_PREFIX GOPATH GOROOT JAVA_HOME NVM_DIR PYENV_ROOT RUSTUP_HOME RUSTUP_TOOLCHAIN SSL_CERT_DIR \
    SSL_CERT_FILE VIRTUAL_ENV";

/// What a command outside the sandbox also needs to act as the user.
const OF_THE_USER: &str = "ALL_PROXY DBUS_SESSION_BUS_ADDRESS HTTPS_PROXY HTTP_PROXY NO_PROXY SSH_AUTH_SOCK XDG_CACHE_HOME XDG_CONFIG_HOME \
    XDG_DATA_HOME XDG_RUNTIME_DIR all_proxy http_proxy https_proxy no_proxy";

impl Shell {
    pub(super) fn prepare(&self, call: &CallContext, input: &Run) -> Result<Launch, Error> {
        let workspace = self.workspace.within(call.leased());
        let scope = Scope::open(&workspace, call)?;
        let no_temp = |error| Error::failed(format!("its temporary folder cannot be made: {error}")).ran(false);
        let (cwd, temp) = (input.cwd(&scope)?, self.temp.of(call).map_err(no_temp)?);
        let launch = match call.cleared().and_then(|(approval, _)| approval.review.as_ref()) {
            Some(review) => self.escaped(review, &cwd, &temp)?,
            None if input.escape.is_some() => {
                return Err(Error::new(ErrorCode::Denied, "the escape was not reviewed").ran(false));
            }
            None => self.confined(&scope, call.granted() == Access::Write, input.words()?, cwd.clone(), temp)?,
        };
        Ok(self.equipped(launch, &cwd))
    }

    pub(super) fn equipped(&self, mut launch: Launch, cwd: &Path) -> Launch {
        let names = TOOLCHAINS.split_whitespace().chain(self.settings.pass_env.iter().map(String::as_str));
        launch
            .command
            .envs(passed_on(names))
            .envs([("TERM", "dumb"), ("NO_COLOR", "1"), ("GIT_TERMINAL_PROMPT", "0")])
            .current_dir(cwd);
        launch
    }

    pub(super) fn confined(
        &self,
        scope: &Scope<'_>,
        may_write: bool,
        words: Vec<String>,
        cwd: PathBuf,
        temp: PathBuf,
    ) -> Result<Launch, Error> {
        let (jail, plan) = (self.jail()?, Plan::of(scope, &self.settings, may_write, temp, cwd)?);
        let mut launch = jail.launch(&plan, &self.settings, words.into_iter().map(OsString::from).collect())?;
        self.note_exposure(jail, may_write)?;
        // The user's own caches are read-only here.
        let temp = launch
            .command
            .as_std()
            .get_envs()
            .find_map(|(name, value)| value.filter(|_| name == "TMPDIR").map(PathBuf::from));
        launch.command.envs(
            temp.iter()
                .flat_map(|temp| [("XDG_CACHE_HOME", temp.join(".cache")), ("npm_config_cache", temp.join(".npm"))]),
        );
        Ok(launch)
    }

    /// Takes the command from the review, and nothing from the call.
    fn escaped(&self, review: &Review, cwd: &Path, temp: &Path) -> Result<Launch, Error> {
        if cwd != Path::new(&review.cwd) {
            return Err(Error::new(ErrorCode::Denied, "its folder has changed since the review; ask again").ran(false));
        }
        let mut launch = Launch::unconfined(review.argv.iter().map(OsString::from).collect(), temp, &self.settings);
        let trusted = program::folders().into_iter().filter(|folder| !self.is_agents(folder));
        launch
            .command
            .envs(passed_on(OF_THE_USER.split_whitespace()))
            .env("PATH", env::join_paths(trusted).unwrap_or_default())
            .envs(&review.env);
        Ok(launch)
    }

    /// Whether an agent can write this path.
    pub(super) fn is_agents(&self, path: &Path) -> bool {
        let writable = self.settings.write.iter().map(|path| self.workspace.resolve(path));
        writable
            .chain([self.workspace.root.clone()])
            .chain(self.places.clone())
            .any(|folder| program::is_inside(path, &folder))
    }
}

fn passed_on<'a>(names: impl Iterator<Item = &'a str>) -> BTreeMap<&'a str, OsString> {
    names.filter_map(|name| Some((name, env::var_os(name)?))).collect()
}
