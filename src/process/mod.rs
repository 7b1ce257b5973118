//! Starting a program so that none of its descendants can outlive it, its handle, or this process.

#[cfg(feature = "mcp")]
pub(crate) mod network;
mod tail;

use std::{
    env,
    ffi::{OsStr, OsString},
    io::{self, PipeWriter, Write},
    os::fd::{AsFd, AsRawFd, OwnedFd},
    process::{ExitStatus, Stdio},
    time::Duration,
};

use tokio::{
    process::{Child, ChildStderr, ChildStdin, ChildStdout, Command},
    time::timeout,
};

pub(crate) use self::tail::Tail;

const REAPER: &str = include_str!("reaper.sh");
const LIFELINE: i32 = 3;

/// The reaper and its wrappers use the descriptors below this.
const FIRST_FREE: i32 = 10;

const AFTER_TERM: Duration = Duration::from_secs(1);
const AFTER_KILL: Duration = Duration::from_secs(2);

/// What a program gets of the environment without asking, besides `LC_*`. None of it is a secret.
const HARMLESS: [&str; 8] = ["HOME", "LANG", "LOGNAME", "PATH", "SHELL", "TMPDIR", "TZ", "USER"];

/// A running program and all that it has started. Dropping it kills them.
pub(crate) struct Tree {
    reaper: Child,
    lifeline: Option<PipeWriter>,
    /// The levels of processes between the reaper and the program, which would not pass a TERM on.
    pub(crate) wrappers: u8,
}

pub(crate) struct Pipes {
    pub(crate) stdin: ChildStdin,
    pub(crate) stdout: ChildStdout,
    pub(crate) stderr: ChildStderr,
}

/// A command for [`Tree::spawn`], with a scrubbed environment.
pub(crate) fn command(argv: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Command {
    let is_harmless =
        |name: &OsString| name.to_str().is_some_and(|name| HARMLESS.contains(&name) || name.starts_with("LC_"));
    let mut command = Command::new("/bin/sh");
    command
        .args(["-c", REAPER, "sh"])
        .args(argv)
        .env_clear()
        .envs(env::vars_os().filter(|(name, _)| is_harmless(name)));
    command
}

/// A copy of a descriptor, under a number that nothing in a reaper's way uses.
pub(crate) fn raised(descriptor: impl AsFd) -> io::Result<OwnedFd> {
    Ok(rustix::io::fcntl_dupfd_cloexec(descriptor, FIRST_FREE)?)
}

impl Tree {
    /// The program inherits each [`raised`] descriptor of `passed` under the number beside it.
    pub(crate) fn spawn(mut command: Command, mut passed: Vec<(OwnedFd, i32)>) -> io::Result<(Self, Pipes)> {
        let (theirs, ours) = io::pipe()?;
        passed.push((raised(theirs)?, LIFELINE));
        let detach = move || {
            // SAFETY: these calls take only numbers, and this closure owns the descriptors.
            let failed = unsafe {
                #[cfg(target_os = "linux")]
                {
                    libc::prctl(libc::PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0);
                    // What this process has inherited would be a way out of any sandbox.
                    libc::syscall(libc::SYS_close_range, 3, libc::c_uint::MAX, libc::CLOSE_RANGE_CLOEXEC);
                }
                #[cfg(not(target_os = "linux"))]
                for inherited in 3..libc::getdtablesize().min(libc::c_int::from(i16::MAX)) {
                    libc::fcntl(inherited, libc::F_SETFD, libc::FD_CLOEXEC);
                }
                let fails = |(from, to): &(OwnedFd, i32)| {
                    libc::dup2(from.as_raw_fd(), *to) < 0 || libc::fcntl(*to, libc::F_SETFD, 0) < 0
                };
                libc::setsid() < 0 || passed.iter().any(fails)
            };
            if failed { Err(io::Error::last_os_error()) } else { Ok(()) }
        };
        // SAFETY: between fork and exec, `detach` makes only system calls, and neither allocates nor locks.
        unsafe { command.pre_exec(detach) };
        let mut reaper = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
        let (Some(stdin), Some(stdout), Some(stderr)) =
            (reaper.stdin.take(), reaper.stdout.take(), reaper.stderr.take())
        else {
            return Err(io::Error::other("its pipes are missing"));
        };
        Ok((Self { reaper, lifeline: Some(ours), wrappers: 0 }, Pipes { stdin, stdout, stderr }))
    }

    /// The program's status, once its descendants are gone too. As in a shell, signal N gives the code 128 + N.
    pub(crate) async fn wait(&mut self) -> io::Result<ExitStatus> {
        self.reaper.wait().await
    }

    /// The reaper's, until it has ended.
    #[cfg(feature = "shell")]
    pub(crate) fn id(&self) -> Option<u32> {
        self.reaper.id()
    }

    /// Sends KILL to them all.
    pub(crate) fn kill(&mut self) {
        self.lifeline = None;
    }

    /// Sends TERM to them all, and KILL a second later.
    pub(crate) async fn stop(&mut self) {
        let _ = self.lifeline.as_mut().map(|lifeline| lifeline.write_all(format!("{}\n", self.wrappers).as_bytes()));
        let _ = timeout(AFTER_TERM, self.wait()).await;
        self.kill();
        let _ = timeout(AFTER_KILL, self.wait()).await;
    }
}
