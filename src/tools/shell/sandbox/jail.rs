//! The backend that works on this machine, and a command wrapped in it.

use std::{ffi::OsString, os::fd::OwnedFd, path::Path};

use rhizo_schemas::{Error, fleet::Backend};
use tokio::process::Command;

use super::{Commons, NetworkAdvice, Plan, Sandbox, seatbelt, unavailable};
#[cfg(target_os = "linux")]
use super::{
    bubblewrap, landlock,
    network::Network,
    seccomp::Sockets,
    sockets::{self, OwnSockets},
};
use crate::{
    process,
    tools::{hosts::Policy, shell::sandbox::watch::Watch},
};

/// A backend that works on this machine.
#[derive(Clone, Debug)]
pub(crate) struct Jail {
    kind: Kind,
    /// Whether commands can have Unix sockets, which takes Rhizo answering for their `connect` calls.
    pub(crate) has_unix_sockets: bool,
    /// Whether a task can have a network of its own.
    pub(crate) has_loopback: bool,
}

#[derive(Clone, Debug)]
enum Kind {
    #[cfg(target_os = "linux")]
    Bubblewrap(std::path::PathBuf),
    #[cfg(target_os = "linux")]
    Landlock {
        #[cfg_attr(not(feature = "cli"), expect(dead_code))]
        scopes_signals: bool,
        /// What to do in order to have bubblewrap.
        remedy: String,
    },
    Seatbelt,
    None,
}

/// Something that a sandbox may enforce.
#[cfg(feature = "cli")]
#[derive(Clone, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct Promise {
    /// The end of a sentence that starts with "a command".
    pub what: &'static str,
    /// Whether this machine's sandbox enforces that.
    pub kept: bool,
}

/// A command that is ready to start.
pub(in super::super) struct Launch {
    pub(in super::super) command: Command,
    pub(in super::super) passed: Vec<(OwnedFd, i32)>,
    pub(in super::super) wrappers: u8,
    pub(in super::super) watch: Watch,
    /// Set if the command is kept from the network.
    pub(in super::super) network_advice: Option<NetworkAdvice>,
}

impl Jail {
    /// Tries the backends that the settings allow. No program is taken from the workspace.
    pub(crate) fn find(backend: Backend, workspace: &Path) -> Result<Self, Error> {
        if backend == Backend::None {
            return Ok(Self { kind: Kind::None, has_unix_sockets: true, has_loopback: true });
        }
        let found =
            if backend == Backend::Seatbelt { Self::find_seatbelt() } else { Self::find_confining(backend, workspace) };
        found.map_err(|reason| {
            unavailable(format!(
                "{reason}. To run commands with all of your rights instead, set `backend = \"none\"` under [sandbox]"
            ))
        })
    }

    #[cfg(target_os = "linux")]
    fn find_confining(backend: Backend, workspace: &Path) -> Result<Self, String> {
        let bubblewrap = match backend {
            Backend::Landlock => Err("Set `backend = \"bubblewrap\"` under [sandbox]".into()),
            _ => bubblewrap::find(workspace),
        };
        let (kind, has_loopback) = match (bubblewrap, backend) {
            (Ok(program), _) => (Kind::Bubblewrap(program), true),
            (Err(remedy), Backend::Bubblewrap) => return Err(remedy),
            (Err(remedy), _) => {
                let scopes_signals = landlock::find().map_err(|reason| format!("{reason}. {remedy}"))?;
                (Kind::Landlock { scopes_signals, remedy }, Network::by_unshare().is_ok())
            }
        };
        Ok(Self { kind, has_unix_sockets: sockets::can_supervise(), has_loopback })
    }

    #[cfg(not(target_os = "linux"))]
    fn find_confining(backend: Backend, _: &Path) -> Result<Self, String> {
        if backend == Backend::Auto {
            Self::find_seatbelt()
        } else {
            Err("only Linux has that backend; take \"auto\"".into())
        }
    }

    fn find_seatbelt() -> Result<Self, String> {
        seatbelt::prove(seatbelt::PROGRAM.as_ref())?;
        Ok(Self { kind: Kind::Seatbelt, has_unix_sockets: true, has_loopback: false })
    }

    pub(crate) fn backend(&self) -> Backend {
        match self.kind {
            #[cfg(target_os = "linux")]
            Kind::Bubblewrap(_) => Backend::Bubblewrap,
            #[cfg(target_os = "linux")]
            Kind::Landlock { .. } => Backend::Landlock,
            Kind::Seatbelt => Backend::Seatbelt,
            Kind::None => Backend::None,
        }
    }

    #[cfg(feature = "cli")]
    pub(crate) fn promises(&self) -> [Promise; 11] {
        let confines = self.backend() != Backend::None;
        let has_namespaces = self.backend() == Backend::Bubblewrap;
        let guards_each_path = has_namespaces || self.backend() == Backend::Seatbelt;
        let scopes_signals = match self.kind {
            #[cfg(target_os = "linux")]
            Kind::Landlock { scopes_signals, .. } => scopes_signals,
            _ => guards_each_path,
        };
        [
            ("writes only its folder and a private temporary one", confines),
            ("cannot read Rhizo's state, or more of your home folder than toolchains", confines),
            ("has no network unless it is allowed", confines),
            ("cannot reach a Unix socket of the host", confines),
            ("shares a private loopback with its task's other commands", confines && self.has_loopback),
            ("shares private Unix sockets with them", confines && self.has_unix_sockets),
            ("cannot signal your other processes", scopes_signals),
            ("cannot write .git or a fleet file, or read .env, inside a writable folder", guards_each_path),
            ("cannot change the mode or times of other files", guards_each_path),
            ("cannot list the names in a hidden folder", guards_each_path),
            ("leaves no process behind even if it kills its own reaper", has_namespaces),
        ]
        .map(|(what, kept)| Promise { what, kept })
    }

    /// Wraps a command so that it can do only what the plan allows, and reach only `hosts`.
    pub(in super::super) fn launch(
        &self,
        plan: Plan,
        settings: &Sandbox,
        hosts: &std::sync::Arc<Policy>,
        commons: &Commons,
        argv: Vec<OsString>,
    ) -> Result<Launch, Error> {
        if self.backend() == Backend::None {
            let mut launch = Launch::unconfined(argv, commons, settings);
            launch.command.envs(plan.variables);
            return Ok(launch);
        }
        if let Some(link) = plan.loose.first().filter(|_| !settings.allow_unprotected) {
            return Err(unavailable(format!(
                "`{}` is a symlink in a writable folder, so a command could replace it. Put the real one there, \
                 grant `shell = \"read\"`, or accept that with `allow_unprotected = true` under [sandbox]",
                link.strip_prefix(&plan.workspace).unwrap_or(link).display()
            )));
        }
        #[cfg(target_os = "linux")]
        if self.backend() != Backend::Seatbelt {
            return self.confine(plan, settings, hosts, commons, argv);
        }
        if !settings.network && !hosts.is_empty() {
            return Err(unavailable("`hosts` under [sandbox] needs Linux. Take it out, or set `network = true`"));
        }
        seatbelt::launch(plan, settings, commons, argv)
    }

    #[cfg(target_os = "linux")]
    fn confine(
        &self,
        plan: Plan,
        settings: &Sandbox,
        hosts: &std::sync::Arc<Policy>,
        commons: &Commons,
        argv: Vec<OsString>,
    ) -> Result<Launch, Error> {
        let network = if settings.network { None } else { self.network_of(commons, hosts)? };
        let allowed = Sockets { ip: settings.network || network.is_some(), unix: self.has_unix_sockets };
        let own_sockets = OwnSockets {
            temp: commons.temp(),
            writable: plan.writable(),
            since: commons.began,
            has_own_network: network.is_some(),
        };
        // These steps run between fork and exec, in this order and before the backend's own.
        let prepare = |command: &mut Command| {
            if let Some(network) = network {
                network.admit(command);
            }
            if allowed.unix { sockets::supervise(command, own_sockets) } else { Ok(()) }
        };
        let may_escape = plan.may_write;
        let mut launch = match &self.kind {
            Kind::Bubblewrap(program) => bubblewrap::launch(program, plan, settings, commons, argv, allowed, prepare)?,
            Kind::Landlock { remedy, .. } => landlock::launch(remedy, plan, settings, commons, argv, allowed, prepare)?,
            Kind::Seatbelt | Kind::None => return Err(unavailable("there is no backend to confine the command")),
        };
        if !settings.network {
            let proxy = network.map(|network| network.open_to(hosts)).transpose().map_err(unprepared)?.flatten();
            launch.network_advice = Some(NetworkAdvice::for_command(&mut launch.command, proxy, may_escape));
        }
        Ok(launch)
    }

    /// The task's own network. Without one, a command has none at all.
    #[cfg(target_os = "linux")]
    fn network_of<'a>(&self, commons: &'a Commons, hosts: &Policy) -> Result<Option<&'a Network>, Error> {
        let make = || match &self.kind {
            Kind::Bubblewrap(program) => Network::by_bubblewrap(program),
            _ => Network::by_unshare(),
        };
        match &self.kind {
            Kind::Landlock { .. } if !self.has_loopback && hosts.is_empty() => Ok(None),
            Kind::Landlock { remedy, .. } if !self.has_loopback => Err(unavailable(format!(
                "`hosts` under [sandbox] needs a network namespace, which Rhizo may not make here. {remedy}"
            ))),
            _ => match commons.network.get_or_init(|| make().map_err(|error| error.to_string())) {
                Ok(network) => Ok(Some(network)),
                Err(reason) => Err(unavailable(format!("the task's network could not be made: {reason}"))),
            },
        }
    }
}

pub(super) fn unprepared(error: std::io::Error) -> Error {
    unavailable(format!("the sandbox could not be prepared: {error}"))
}

impl Launch {
    pub(in super::super) fn unconfined(argv: Vec<OsString>, commons: &Commons, settings: &Sandbox) -> Self {
        let mut command = process::command(started(argv, settings, false));
        command.env("TMPDIR", commons.short_temp());
        Self { command, passed: Vec::new(), wrappers: 0, watch: Watch::default(), network_advice: None }
    }
}

/// The command behind `start.sh`.
pub(super) fn started(argv: Vec<OsString>, settings: &Sandbox, own_pids: bool) -> impl Iterator<Item = OsString> {
    let seconds = settings.cpu.as_secs().clamp(1, 1 << 30).to_string();
    ["/bin/sh", "-c", include_str!("../start.sh"), "sh", &seconds, &own_pids.to_string()]
        .map(OsString::from)
        .into_iter()
        .chain(argv)
}
