//! `shell.run`: a command in the sandbox or, once a person or a saved rule allows it, outside.

mod capture;
mod child;
pub(crate) mod program;
mod review;
pub(crate) mod rules;
pub(crate) mod sandbox;
mod temp;

use std::{
    collections::BTreeMap,
    env,
    ffi::OsString,
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
    time::Duration,
};

use rhizo_actors::{CallContext, Module, Tool, object_schema, ports::Process, shell_module};
use rhizo_schemas::{Approval, Decision, Error, ErrorCode, Review, fleet::Access};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use self::{
    child::Child,
    rules::Rules,
    sandbox::{Jail, Launch, Plan, Sandbox},
    temp::TempFolders,
};
use super::{
    scope::Scope,
    workspace::{Intent, Workspace},
};

/// What is kept of each stream: the start of a command in the foreground, and the end of one in the background.
const KEPT_BYTES: usize = 512 * 1024;
const FOREGROUND_TAIL_BYTES: usize = 4096;

/// Where toolchains are. None of these is a secret.
const TOOLCHAINS: &str = "CARGO_HOME CONDA_PREFIX GOPATH GOROOT JAVA_HOME NVM_DIR PYENV_ROOT RUSTUP_HOME RUSTUP_TOOLCHAIN SSL_CERT_DIR \
    SSL_CERT_FILE VIRTUAL_ENV";

/// What a command outside the sandbox also needs to act as the user.
const OF_THE_USER: &str = "ALL_PROXY DBUS_SESSION_BUS_ADDRESS HTTPS_PROXY HTTP_PROXY NO_PROXY SSH_AUTH_SOCK XDG_CACHE_HOME XDG_CONFIG_HOME \
    XDG_DATA_HOME XDG_RUNTIME_DIR all_proxy http_proxy https_proxy no_proxy";

const DESCRIPTION: &str = "Run a command in a sandbox that writes only your folder and has no network. Check exit_code. \
    With `background` it returns {handle}: you get a note when that ends, and it is killed when your task does.";

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Run {
    /// Text for bash
    command: Option<String>,
    /// Or a program and its arguments, which need no quoting
    argv: Option<Vec<String>>,
    cwd: Option<String>,
    stdin: Option<String>,
    background: Option<bool>,
    #[schemars(range(min = 1))]
    timeout_ms: Option<u64>,
    /// Of each stream
    max_bytes: Option<usize>,
    /// Ask a person to let it run outside the sandbox. Prefer argv, which they can allow for good
    escape: Option<Escape>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Escape {
    #[schemars(length(max = 2000))]
    justification: String,
}

fn invalid(message: &str) -> Error {
    Error::new(ErrorCode::InvalidInput, message).ran(false)
}

impl Run {
    fn words(&self) -> Result<Vec<String>, Error> {
        let words = match (&self.command, self.argv.as_deref()) {
            (Some(text), None) if !text.trim().is_empty() => {
                [program::shell(), "-c", "--", text].map(String::from).into()
            }
            (None, Some(argv @ [first, ..])) if !first.is_empty() && !first.starts_with('-') => argv.to_vec(),
            _ => {
                return Err(invalid(
                    "give it either `command`, some shell text, or `argv`, a program and its arguments",
                ));
            }
        };
        if self.stdin.is_some() && self.background == Some(true) {
            return Err(invalid("a background process takes its input from `shell.stdin`"));
        }
        if words.iter().any(|word| word.contains('\0')) {
            Err(invalid("a command cannot hold a NUL"))
        } else {
            Ok(words)
        }
    }

    /// Its real folder.
    fn cwd(&self, scope: &Scope<'_>) -> Result<PathBuf, Error> {
        let cwd = scope.real.join(scope.locate(self.cwd.as_deref(), Intent::Find)?).components().collect::<PathBuf>();
        if cwd.is_dir() { Ok(cwd) } else { Err(invalid("`cwd` is not a folder")) }
    }
}

pub(crate) struct Shell {
    workspace: Arc<Workspace>,
    settings: Sandbox,
    /// A mesh that keeps nothing has none.
    pub(crate) rules: Option<Rules>,
    temp: TempFolders,
    /// Where sessions' own workspaces are.
    places: Option<PathBuf>,
    jail: OnceLock<Result<Jail, Error>>,
}

impl Shell {
    pub(crate) fn new(workspace: Arc<Workspace>, settings: Sandbox, state: Option<&Path>) -> Arc<Self> {
        Arc::new(Self {
            workspace,
            settings,
            rules: state.map(Rules::in_folder),
            temp: TempFolders::new(state),
            places: state.map(crate::workspaces::folder_in),
            jail: OnceLock::new(),
        })
    }

    /// Only the owner of the state folder may call this.
    pub(crate) fn clear_temp(&self) {
        self.temp.clear();
    }

    /// Saves the rule that a review offers, if the decision is "always".
    pub(crate) fn remember(&self, approval: &Approval, decision: &Decision) -> Result<(), Error> {
        let offered = approval.review.as_ref().and_then(|review| review.always_prefix.as_ref());
        let saving = self.rules.as_ref().zip(offered).filter(|_| *decision == Decision::AllowAlways);
        saving.map_or(Ok(()), |(rules, prefix)| rules.add(prefix).map(drop))
    }

    pub(crate) fn jail(&self) -> Result<&Jail, Error> {
        self.jail.get_or_init(|| Jail::find(self.settings.backend, &self.workspace.root)).as_ref().map_err(Error::clone)
    }

    pub(crate) fn module(self: &Arc<Self>) -> Module {
        let (text, number, flag) =
            (json!({ "type": "string" }), json!({ "type": "integer" }), json!({ "type": "boolean" }));
        let result = object_schema(&json!({
            "handle?": text, "exit_code?": number, "stdout?": text, "stderr?": text, "signal?": { "type": ["integer", "null"] },
            "cpu_exceeded?": flag, "timed_out?": flag, "truncated?": flag, "stdout_tail?": text, "stderr_tail?": text, "lossy?": flag,
        }));
        let (running, reviewing) = (self.clone(), self.clone());
        let run = Tool::new("run", DESCRIPTION, move |call, input| running.clone().run(call, input));
        shell_module(
            run.output_schema(result).self_timed().clearance(move |call, input| reviewing.clearance(call, input)),
        )
    }

    async fn run(self: Arc<Self>, call: CallContext, input: Run) -> Result<Value, Error> {
        let (in_background, limit) = (input.background == Some(true), input.timeout_ms.map(Duration::from_millis));
        let (head_size, stdin) =
            (input.max_bytes.unwrap_or(KEPT_BYTES).min(KEPT_BYTES), input.stdin.clone().unwrap_or_default());
        let (sizes, limit) = match in_background {
            true => ((0, KEPT_BYTES), limit.unwrap_or(Duration::MAX)),
            false => ((head_size, FOREGROUND_TAIL_BYTES), limit.unwrap_or(self.settings.timeout)),
        };
        let (context, is_escape) = (call.clone(), input.escape.is_some());
        let shown = input.command.clone().or(input.argv.as_deref().map(program::quoted)).unwrap_or_default();
        let start = async move {
            let launch =
                tokio::task::spawn_blocking(move || self.prepare(&context, &input)).await.map_err(Error::failed)??;
            let child = Child::start(launch, sizes, limit).await?;
            // Later input would be more than what was reviewed.
            if is_escape {
                child.feed("").await;
            }
            Ok(child)
        };
        if in_background {
            return Ok(json!({ "handle": call.run_in_background(start).await? }));
        }
        let child = start.await?;
        tokio::select! {
            exit = child.ended() => {
                call.log_output(&shown, exit.code, &child);
                Ok(report(&child, exit.fields(), call.room()))
            }
            () = async { child.feed(&stdin).await; std::future::pending().await } => unreachable!("it never ends"),
            () = call.cancelled() => {
                child.kill().await;
                Err(Error::new(ErrorCode::Cancelled, "the command was stopped"))
            }
        }
    }

    fn prepare(&self, call: &CallContext, input: &Run) -> Result<Launch, Error> {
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

    fn equipped(&self, mut launch: Launch, cwd: &Path) -> Launch {
        let names = TOOLCHAINS.split_whitespace().chain(self.settings.pass_env.iter().map(String::as_str));
        launch
            .command
            .envs(passed_on(names))
            .envs([("TERM", "dumb"), ("NO_COLOR", "1"), ("GIT_TERMINAL_PROMPT", "0")])
            .current_dir(cwd);
        launch
    }

    /// Runs the user's shell text in the sandbox, on what agents have written. Returns what `shell.run` would.
    #[cfg(feature = "cli")]
    pub(crate) async fn check(
        &self,
        leased: &rhizo_actors::ports::Leased,
        temp: PathBuf,
        text: &str,
    ) -> Result<Value, Error> {
        let workspace = self.workspace.within(Some(leased));
        let words = [program::shell(), "-c", "--", text].map(String::from).into();
        let launch = self.confined(&Scope::whole(&workspace)?, true, words, leased.folder.clone(), temp)?;
        let child = Child::start(
            self.equipped(launch, &leased.folder),
            (KEPT_BYTES, FOREGROUND_TAIL_BYTES),
            self.settings.timeout,
        )
        .await?;
        child.feed("").await;
        Ok(report(&child, child.ended().await.fields(), 64 * 1024))
    }

    fn confined(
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
    fn is_agents(&self, path: &Path) -> bool {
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

/// Adds the start of each stream, and the end too where that is not all.
fn report(child: &Child, mut result: Value, room: usize) -> Value {
    let each = room.saturating_sub(256) / 2;
    let for_tail = FOREGROUND_TAIL_BYTES.min(each / 2);
    for (which, name) in ["stdout", "stderr"].into_iter().enumerate() {
        let stream = child.stream(which);
        let (head, is_cut) = stream.head(each - for_tail);
        result[name] = head.text.into();
        if is_cut {
            result["truncated"] = true.into();
            result[format!("{name}_tail")] = stream.tail(for_tail, false).text.into();
        }
        if head.lossy {
            result["lossy"] = true.into();
        }
    }
    result
}
