//! What confines a command, and the settings for it.

#[cfg(target_os = "linux")]
mod bubblewrap;
#[cfg(target_os = "linux")]
mod landlock;
mod plan;
#[cfg(target_os = "linux")]
mod seccomp;

use std::{
    ffi::OsString,
    os::fd::OwnedFd,
    path::{Path, PathBuf},
    time::Duration,
};

use rhizo_schemas::{Error, ErrorCode, fleet::Backend};
use tokio::process::Command;

pub(super) use self::plan::Plan;
use crate::process;

/// How commands are confined, and exceptions to what agents are kept from.
///
/// By default a command can write only its agent's folder and a temporary one, has no network, and cannot read
/// Rhizo's state or the usual credentials. A path here starts at the workspace, or at `~/`.
#[derive(Clone, Debug)]
#[must_use]
pub struct Sandbox {
    pub(crate) backend: Backend,
    pub(crate) allow_unprotected: bool,
    pub(crate) network: bool,
    pub(crate) read: Vec<PathBuf>,
    pub(crate) write: Vec<PathBuf>,
    pub(crate) pass_env: Vec<String>,
    pub(crate) timeout: Duration,
    pub(crate) cpu: Duration,
    pub(crate) git_urls: Vec<String>,
}

impl Default for Sandbox {
    fn default() -> Self {
        Self {
            backend: Backend::Auto,
            allow_unprotected: false,
            network: false,
            read: Vec::new(),
            write: Vec::new(),
            pass_env: Vec::new(),
            timeout: Duration::from_secs(10 * 60),
            cpu: Duration::from_secs(30 * 60),
            git_urls: Vec::new(),
        }
    }
}

impl Sandbox {
    /// Insists on one backend.
    pub fn backend(self, backend: Backend) -> Self {
        Self { backend, ..self }
    }

    /// Lets Landlock run commands in a writable folder, though it cannot protect the `.git`, fleet file or secrets there.
    pub fn allow_unprotected(self) -> Self {
        Self { allow_unprotected: true, ..self }
    }

    /// Lets commands use the network.
    pub fn network(self) -> Self {
        Self { network: true, ..self }
    }

    /// Lets commands and `files` read a path that would be kept from them as a secret.
    pub fn read(mut self, path: impl Into<PathBuf>) -> Self {
        self.read.push(path.into());
        self
    }

    /// Lets the commands of an agent with a `write` grant write another path.
    pub fn write(mut self, path: impl Into<PathBuf>) -> Self {
        self.write.push(path.into());
        self
    }

    /// Passes on one of this process's environment variables, and masks its value as a secret.
    pub fn pass_env(mut self, name: impl Into<String>) -> Self {
        self.pass_env.push(name.into());
        self
    }

    /// For a command in the foreground that names none. Default 10 minutes.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// The processor time of each process. Default 30 minutes.
    pub fn cpu(self, cpu: Duration) -> Self {
        Self { cpu, ..self }
    }

    /// Lets a saved git rule fetch and push under this URL, besides those of the repository's remotes.
    pub fn git_url(mut self, url: impl Into<String>) -> Self {
        self.git_urls.push(url.into());
        self
    }
}

/// A backend that works on this machine.
#[derive(Clone, Debug)]
pub(crate) enum Jail {
    #[cfg(target_os = "linux")]
    Bubblewrap(PathBuf),
    /// With whether this kernel's can scope signals.
    #[cfg(target_os = "linux")]
    Landlock(#[cfg_attr(not(feature = "cli"), expect(dead_code))] bool),
    None,
}

/// Something that a sandbox may enforce.
#[cfg(feature = "cli")]
#[derive(serde::Serialize)]
pub(crate) struct Promise {
    pub(crate) what: &'static str,
    pub(crate) kept: bool,
}

/// A command that is ready to start.
pub(super) struct Launch {
    pub(super) command: Command,
    pub(super) passed: Vec<(OwnedFd, i32)>,
    pub(super) wrappers: u8,
    /// What loses its protection if it is replaced from outside, each with its inode.
    pub(super) watched: Vec<(PathBuf, u64)>,
}

pub(super) fn unavailable(message: impl std::fmt::Display) -> Error {
    Error::new(ErrorCode::SandboxUnavailable, message).ran(false)
}

impl Jail {
    /// Tries the backends that the settings allow. No program is taken from the workspace.
    pub(crate) fn find(backend: Backend, workspace: &Path) -> Result<Self, Error> {
        #[cfg(target_os = "linux")]
        let found = {
            let bubblewrap = || bubblewrap::find(workspace).map(Self::Bubblewrap);
            let landlock = || landlock::find().map(Self::Landlock);
            match backend {
                Backend::Bubblewrap => bubblewrap(),
                Backend::Landlock => landlock(),
                Backend::None => Ok(Self::None),
                _ => bubblewrap().or_else(|first| landlock().map_err(|second| format!("{first}; and {second}"))),
            }
        };
        #[cfg(not(target_os = "linux"))]
        let found = match (backend, workspace) {
            (Backend::None, _) => Ok(Self::None),
            _ => Err("only Linux has a sandbox"),
        };
        found.map_err(|reason| {
            unavailable(format!(
                "{reason}. To run commands with all of your rights instead, set `backend = \"none\"` under [sandbox]"
            ))
        })
    }

    pub(crate) fn backend(&self) -> Backend {
        match self {
            #[cfg(target_os = "linux")]
            Self::Bubblewrap(_) => Backend::Bubblewrap,
            #[cfg(target_os = "linux")]
            Self::Landlock(_) => Backend::Landlock,
            Self::None => Backend::None,
        }
    }

    #[cfg(feature = "cli")]
    pub(crate) fn promises(&self) -> [Promise; 9] {
        let (confines, has_namespaces) = (self.backend() != Backend::None, self.backend() == Backend::Bubblewrap);
        let scopes_signals = match self {
            #[cfg(target_os = "linux")]
            Self::Landlock(scopes) => *scopes,
            _ => has_namespaces,
        };
        [
            ("writes only its folder and a private temporary one", confines),
            ("cannot read Rhizo's state or your credentials", confines),
            ("has no network unless it is allowed", confines),
            ("cannot reach a Unix socket", confines),
            ("cannot signal your other processes", scopes_signals),
            ("cannot write .git or a fleet file, or read .env, inside a writable folder", has_namespaces),
            ("cannot change the mode or times of other files", has_namespaces),
            ("cannot list the names in a hidden folder", has_namespaces),
            ("leaves no process behind even if it kills its own keeper", has_namespaces),
        ]
        .map(|(what, kept)| Promise { what, kept })
    }

    /// Wraps a command so that it can do only what the plan allows.
    pub(super) fn launch(&self, plan: &Plan, settings: &Sandbox, argv: Vec<OsString>) -> Result<Launch, Error> {
        if let Some(link) =
            plan.loose.first().filter(|_| !settings.allow_unprotected && self.backend() != Backend::None)
        {
            return Err(unavailable(format!(
                "`{}` is a symlink in a writable folder, so a command could replace it. Put the real one there, \
                 grant `shell = \"read\"`, or accept that with `allow_unprotected = true` under [sandbox]",
                link.strip_prefix(&plan.workspace).unwrap_or(link).display()
            )));
        }
        match self {
            #[cfg(target_os = "linux")]
            Self::Bubblewrap(program) => bubblewrap::launch(program, plan, settings, argv),
            #[cfg(target_os = "linux")]
            Self::Landlock(_) => landlock::launch(plan, settings, argv),
            Self::None => Ok(Launch::unconfined(argv, plan.temp(), settings)),
        }
    }
}

impl Launch {
    pub(super) fn unconfined(argv: Vec<OsString>, temp: &Path, settings: &Sandbox) -> Self {
        let mut command = process::command(started(argv, settings, false));
        command.env("TMPDIR", temp);
        Self { command, passed: Vec::new(), wrappers: 0, watched: Vec::new() }
    }
}

/// The command behind `start.sh`.
fn started(argv: Vec<OsString>, settings: &Sandbox, own_pids: bool) -> impl Iterator<Item = OsString> {
    let (seconds, own_pids) = (settings.cpu.as_secs().clamp(1, 1 << 30).to_string(), own_pids.to_string());
    ["/bin/sh", "-c", include_str!("../start.sh"), "sh", &seconds, &own_pids]
        .map(OsString::from)
        .into_iter()
        .chain(argv)
}

/// Opens a real path. A symlink on the way means that a running command has swapped a part of it.
#[cfg(target_os = "linux")]
fn open_real(path: &Path) -> std::io::Result<Option<OwnedFd>> {
    use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat2};
    match openat2(CWD, path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::NO_SYMLINKS) {
        Err(rustix::io::Errno::NOENT) => Ok(None),
        opened => Ok(Some(opened?)),
    }
}
