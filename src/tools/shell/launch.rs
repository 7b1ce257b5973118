//! From a call to a command that is ready to start: its confinement, its folder and its environment.

use std::{
    collections::BTreeMap,
    env,
    ffi::OsString,
    path::Path,
    sync::{Arc, Mutex},
};

use rhizo_actors::CallContext;
use rhizo_schemas::{
    Error, ErrorCode, Review,
    fleet::{Access, Backend},
};

use super::{
    Shell,
    input::Run,
    program,
    sandbox::{Commons, Launch, Plan, VARIABLES, unavailable},
    sandbox::{lookout::Lookout, meter::Meter},
    toolchains,
};
use crate::{
    system::lock,
    tools::{scope::Scope, workspace::Workspace},
};

/// What commands get besides the [`VARIABLES`] whose paths they may read.
const OF_TOOLCHAINS: [&str; 3] = ["CARGO_HOME", "GOPATH", "RUSTUP_TOOLCHAIN"];

/// What a command outside the sandbox also needs to act as the user.
const OF_THE_USER: &str = "ALL_PROXY DBUS_SESSION_BUS_ADDRESS HTTPS_PROXY HTTP_PROXY NO_PROXY SSH_AUTH_SOCK XDG_CACHE_HOME XDG_CONFIG_HOME \
    XDG_DATA_HOME XDG_RUNTIME_DIR all_proxy http_proxy https_proxy no_proxy";

impl Shell {
    pub(super) fn prepare(&self, call: &CallContext, input: &Run) -> Result<Launch, Error> {
        let workspace = self.workspace.within(call.leased());
        let scope = Scope::open(&workspace, call)?;
        let cwd = input.cwd(&scope)?;
        let commons = self.commons_of(call)?;
        let mut launch = match call.decision().and_then(|(approval, _)| approval.review.as_ref()) {
            Some(review) => self.escaped(review, &cwd, &commons)?,
            None if input.escape.is_some() => {
                return Err(Error::new(ErrorCode::Denied, "the escape was not reviewed").ran(false));
            }
            None => {
                let mut launch = self.confined(&scope, call.granted(), input.words()?, &cwd, &commons)?;
                self.look_out(&mut launch, &workspace, &scope, call, call.granted())?;
                launch
            }
        };
        launch.watch.meter = Some(Meter::new(&self.settings, commons));
        Ok(launch)
    }

    /// Has the project's own folder watched for what no plan can protect.
    pub(super) fn look_out(
        &self,
        launch: &mut Launch,
        workspace: &Arc<Workspace>,
        scope: &Scope<'_>,
        call: &CallContext,
        access: Access,
    ) -> Result<(), Error> {
        let may_write = access == Access::Write;
        self.note_exposure(self.jail()?, may_write)?;
        if workspace.apart.is_none() && self.jail()?.backend() != Backend::None {
            let commons = self.commons_of(call)?;
            launch.watch.lookout =
                Some(Lookout::over(workspace.clone(), call.clone(), &scope.real, may_write, commons));
        }
        Ok(())
    }

    /// Made for a session's first command.
    pub(super) fn commons_of(&self, call: &CallContext) -> Result<Arc<Commons>, Error> {
        let shared = call.session_state::<Mutex<Option<Arc<Commons>>>>();
        let mut commons = lock(&shared);
        match &*commons {
            Some(commons) => Ok(commons.clone()),
            None => Ok(commons.insert(Arc::new(Commons::make(&self.temp)?)).clone()),
        }
    }

    pub(super) fn confined(
        &self,
        scope: &Scope<'_>,
        access: Access,
        words: Vec<String>,
        cwd: &Path,
        commons: &Commons,
    ) -> Result<Launch, Error> {
        let jail = self.jail()?;
        let may_write = access == Access::Write;
        let mut plan = Plan::of(scope, &self.settings, may_write, commons, cwd.into())?;
        for (name, value) in self.passed_on() {
            plan.set_variable(name, value);
        }
        // Maven's settings hold passwords and are hidden, so it must not ask which of their mirrors a package came from.
        plan.set_variable("MAVEN_OPTS", "-Daether.enhancedLocalRepository.trackingFilename=_none");
        toolchains::follow_workspace(scope.workspace, &mut plan);
        if !(may_write && self.reaches_hosts()) && jail.backend() != Backend::None {
            // After any change to pyproject.toml, `uv run` would build the project anew, and need a registry for that.
            plan.set_variable("UV_NO_SYNC", "1");
        }
        if may_write && self.reaches_hosts() && jail.backend() != Backend::None {
            toolchains::lend_stores(scope.workspace, commons, &mut plan)
                .map_err(|error| unavailable(format!("the task's store of packages could not be made: {error}")))?;
        }
        let argv = words.into_iter().map(OsString::from).collect();
        let mut launch = jail.launch(plan, &self.settings, &self.hosts, commons, argv)?;
        let temp = program::variable_of(&launch.command, "TMPDIR").unwrap_or_default();
        launch.command.envs(toolchains::in_temp(scope.workspace, Path::new(&temp), may_write)).current_dir(cwd);
        // What the settings name comes before what Rhizo has chosen.
        launch.command.envs(values_of(self.settings.pass_env.iter().map(String::as_str)));
        Ok(launch)
    }

    pub(crate) fn reaches_hosts(&self) -> bool {
        self.settings.network || !self.settings.hosts.is_empty()
    }

    /// What every command gets, in the sandbox or outside.
    fn passed_on(&self) -> BTreeMap<&'static str, OsString> {
        let mut variables = values_of(VARIABLES.split_whitespace().chain(OF_TOOLCHAINS));
        variables.extend(
            [("TERM", "dumb"), ("NO_COLOR", "1"), ("GIT_TERMINAL_PROMPT", "0")]
                .map(|(name, value)| (name, value.into())),
        );
        variables
    }

    /// Takes the command from the review, and nothing from the call.
    fn escaped(&self, review: &Review, cwd: &Path, commons: &Commons) -> Result<Launch, Error> {
        if cwd != Path::new(&review.cwd) {
            return Err(Error::new(ErrorCode::Denied, "its folder has changed since the review; ask again").ran(false));
        }
        let mut launch = Launch::unconfined(review.argv.iter().map(OsString::from).collect(), commons, &self.settings);
        let trusted = program::folders().into_iter().filter(|folder| !self.is_agents(folder));
        launch
            .command
            .envs(values_of(OF_THE_USER.split_whitespace()))
            .env("PATH", env::join_paths(trusted).unwrap_or_default())
            .envs(&review.env)
            .envs(self.passed_on())
            .envs(values_of(self.settings.pass_env.iter().map(String::as_str)))
            .current_dir(cwd);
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

fn values_of<'a>(names: impl Iterator<Item = &'a str>) -> BTreeMap<&'a str, OsString> {
    names.filter_map(|name| Some((name, env::var_os(name)?))).collect()
}
