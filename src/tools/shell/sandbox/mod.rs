//! What confines a command, and the settings for it.

mod advice;
#[cfg(target_os = "linux")]
mod bubblewrap;
mod commons;
mod git_config;
mod git_stand_ins;
#[cfg(target_os = "linux")]
mod handover;
mod home;
mod jail;
#[cfg(target_os = "linux")]
mod landlock;
pub(super) mod lookout;
pub(crate) mod meter;
#[cfg(target_os = "linux")]
mod network;
mod plan;
#[cfg(target_os = "linux")]
mod proxy;
mod seatbelt;
#[cfg(target_os = "linux")]
mod seccomp;
#[cfg(target_os = "linux")]
mod sockets;
mod survey;
pub(super) mod watch;

#[cfg(feature = "cli")]
pub use self::jail::Promise;
use std::{path::PathBuf, time::Duration};

use rhizo_schemas::{Error, ErrorCode, fleet::Backend};

pub(crate) use self::jail::Jail;
pub(super) use self::{advice::NetworkAdvice, commons::Commons, home::VARIABLES, jail::Launch, plan::Plan};

/// How commands are confined, and exceptions to what agents are kept from.
///
/// By default a command can write only its agent's folder and a temporary one, has no network, and cannot read
/// Rhizo's state, or more of the home folder than toolchains. A path here starts at the workspace, or at `~/`.
#[derive(Clone, Debug)]
#[must_use]
pub struct Sandbox {
    pub(crate) backend: Backend,
    pub(crate) allow_unprotected: bool,
    pub(crate) network: bool,
    pub(crate) hosts: Vec<String>,
    pub(crate) read: Vec<PathBuf>,
    pub(crate) write: Vec<PathBuf>,
    pub(crate) pass_env: Vec<String>,
    pub(crate) timeout: Duration,
    pub(crate) cpu: Duration,
    pub(crate) memory: Option<u64>,
    pub(crate) processes: u32,
    pub(crate) temp_space: u64,
    pub(crate) git_urls: Vec<String>,
}

impl Default for Sandbox {
    fn default() -> Self {
        Self {
            backend: Backend::Auto,
            allow_unprotected: false,
            network: false,
            hosts: Vec::new(),
            read: Vec::new(),
            write: Vec::new(),
            pass_env: Vec::new(),
            timeout: Duration::from_secs(10 * 60),
            cpu: Duration::from_secs(30 * 60),
            memory: None,
            processes: 512,
            temp_space: 16 << 30,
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

    /// Lets commands reach a host such as `example.com`, `*.example.com` or `localhost:8080`, through a proxy.
    ///
    /// A private, loopback or link-local address is reached only if it is listed itself, or through `localhost`.
    pub fn host(mut self, host: impl Into<String>) -> Self {
        self.hosts.push(host.into());
        self
    }

    /// Lets commands and `files` read a secret, or lets commands read a path in the home folder.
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

    /// The bytes of memory of a command with all of its processes. Default: half of the machine's.
    pub fn memory(self, bytes: u64) -> Self {
        Self { memory: Some(bytes), ..self }
    }

    /// How many processes a command may have at once. Default 512.
    pub fn processes(self, processes: u32) -> Self {
        Self { processes, ..self }
    }

    /// The bytes that a task's commands may keep in their temporary folder. Default 16 GiB.
    pub fn temp_space(self, temp_space: u64) -> Self {
        Self { temp_space, ..self }
    }

    /// Lets a saved git rule fetch and push under this URL, besides those of the repository's remotes.
    pub fn git_url(mut self, url: impl Into<String>) -> Self {
        self.git_urls.push(url.into());
        self
    }
}

pub(super) fn unavailable(message: impl std::fmt::Display) -> Error {
    Error::new(ErrorCode::SandboxUnavailable, message).ran(false)
}

/// Opens a real path. A symlink on the way means that a running command has swapped a part of it.
#[cfg(target_os = "linux")]
fn open_real(path: &std::path::Path) -> std::io::Result<Option<std::os::fd::OwnedFd>> {
    use rustix::fs::{CWD, Mode, OFlags, ResolveFlags, openat2};
    match openat2(CWD, path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), ResolveFlags::NO_SYMLINKS) {
        Err(rustix::io::Errno::NOENT) => Ok(None),
        opened => Ok(Some(opened?)),
    }
}
