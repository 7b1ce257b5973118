//! Lets a command use Unix sockets of its task's own, and none of the host's.
//!
//! No mount and no filter can tell the two apart, so seccomp hands each `connect` to Rhizo. Rhizo makes the call itself,
//! on its own copy of the socket and of the address, so that no other thread can change them after the check.

use std::{
    ffi::OsStr,
    fs::{self, File},
    io,
    os::{
        fd::{AsRawFd, FromRawFd, OwnedFd},
        unix::{ffi::OsStrExt, fs::FileExt, net::UnixStream, process::CommandExt},
    },
    path::{Path, PathBuf},
    process::Stdio,
    sync::Arc,
    thread,
    time::SystemTime,
};

use rustix::{
    event::{PollFd, PollFlags, poll},
    io::Errno,
    net::{AddressFamily, SocketAddrUnix, sockopt::socket_domain},
    process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open},
    thread::set_no_new_privs,
};

use super::{handover, open_real};

/// A `connect` may block, so each has a thread. Past this many, one is told to try again.
const MAX_AT_ONCE: usize = 256;

/// Which sockets count as the task's own.
pub(super) struct OwnSockets {
    pub(super) temp: PathBuf,
    /// The other folders that the command can write.
    pub(super) writable: Vec<PathBuf>,
    /// A socket in those that is older is the host's.
    pub(super) since: SystemTime,
    /// Abstract names belong to a network namespace, so they are safe only in one of the task's own.
    pub(super) has_own_network: bool,
}

/// Whether this system lets Rhizo answer for a child's calls. Some containers do not.
pub(super) fn can_supervise() -> bool {
    let mut trial = std::process::Command::new("/bin/sh");
    trial.args(["-c", "read -r _"]).env_clear().stdin(Stdio::piped());
    // SAFETY: between fork and exec, the closure makes only system calls, and neither allocates nor locks.
    unsafe { trial.pre_exec(|| hand_over_connects().map(drop)) };
    let Ok(mut child) = trial.spawn() else { return false };
    let is_reached = copy_descriptor(child.id(), 0).is_ok() && File::open(format!("/proc/{}/mem", child.id())).is_ok();
    let _ = child.wait();
    is_reached
}

/// Answers the `connect` calls of a command and all that it starts, until they have ended.
pub(super) fn supervise(command: &mut tokio::process::Command, own: OwnSockets) -> io::Result<()> {
    let (ours, theirs) = UnixStream::pair()?;
    // SAFETY: between fork and exec, the closure makes only system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(move || handover::send(&theirs, hand_over_connects()?)) };
    let supervising = move || {
        if let Ok(listener) = handover::receive(&ours) {
            drop(ours);
            Arc::new(Supervisor { listener, own }).serve();
        }
    };
    thread::Builder::new().name("sandbox".into()).spawn(supervising).map(drop)
}

/// Installs the filter in this process, and returns the descriptor on which its calls arrive.
fn hand_over_connects() -> io::Result<OwnedFd> {
    let step = |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    // The sandbox's other filter refuses the calls of any other architecture.
    let mut steps = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, 1, libc::SYS_connect as u32),
        step(libc::BPF_RET | libc::BPF_K, 0, libc::SECCOMP_RET_USER_NOTIF),
        step(libc::BPF_RET | libc::BPF_K, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    set_no_new_privs(true)?;
    // From Linux 5.19, a signal need not make the caller begin again a call that Rhizo is making.
    for patience in [libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV, 0] {
        let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | patience;
        // SAFETY: the call reads the program, which outlives it.
        let listener = unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &program) };
        if listener >= 0 {
            // SAFETY: the call has returned a new descriptor, which nothing else owns.
            return Ok(unsafe { OwnedFd::from_raw_fd(listener as i32) });
        }
    }
    Err(io::Error::last_os_error())
}

struct Supervisor {
    listener: OwnedFd,
    own: OwnSockets,
}

impl Supervisor {
    fn serve(self: Arc<Self>) {
        while self.has_call() {
            // SAFETY: all zeroes is a valid `seccomp_notif`, and the kernel asks for that.
            let mut call: libc::seccomp_notif = unsafe { std::mem::zeroed() };
            // SAFETY: the request writes one `seccomp_notif`. It fails if the caller has died meanwhile.
            if unsafe { libc::ioctl(self.listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &mut call) } != 0 {
                continue;
            }
            let supervisor = self.clone();
            let answering = move || supervisor.answer(call.id, supervisor.connect(&call));
            if Arc::strong_count(&self) > MAX_AT_ONCE || thread::Builder::new().spawn(answering).is_err() {
                self.answer(call.id, Err(Errno::AGAIN.into()));
            }
        }
    }

    /// Waits for one. Returns false once no process is left that could make one.
    fn has_call(&self) -> bool {
        let mut waiting = [PollFd::new(&self.listener, PollFlags::IN)];
        rustix::io::retry_on_intr(|| poll(&mut waiting, None)).is_ok() && !waiting[0].revents().contains(PollFlags::HUP)
    }

    fn answer(&self, id: u64, result: io::Result<()>) {
        let error = result.err().map_or(0, |error| -error.raw_os_error().unwrap_or(libc::EPERM));
        let answer = libc::seccomp_notif_resp { id, val: 0, error, flags: 0 };
        // SAFETY: the request reads one `seccomp_notif_resp`. It fails only if the caller has died.
        unsafe { libc::ioctl(self.listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &answer) };
    }

    fn connect(&self, call: &libc::seccomp_notif) -> io::Result<()> {
        let [descriptor, pointer, length, ..] = call.data.args;
        let socket = copy_descriptor(call.pid, descriptor as i32)?;
        let mut address = [0; size_of::<libc::sockaddr_storage>()];
        let address = address.get_mut(..length as u32 as usize).ok_or(Errno::INVAL)?;
        File::open(format!("/proc/{}/mem", call.pid))?.read_exact_at(address, pointer).map_err(|_| Errno::FAULT)?;
        // SAFETY: the request reads one id. If the call still waits, the pid above was its caller's.
        if unsafe { libc::ioctl(self.listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_ID_VALID, &call.id) } != 0 {
            return Err(io::Error::last_os_error());
        }

        if socket_domain(&socket)? == AddressFamily::UNIX {
            let name = address.get(size_of::<libc::sa_family_t>()..).unwrap_or_default();
            let path = name.split(|byte| *byte == 0).next().unwrap_or_default();
            if !path.is_empty() {
                let folder = fs::read_link(format!("/proc/{}/cwd", call.pid))?;
                let file = self.own.open(&folder.join(OsStr::from_bytes(path)))?;
                let checked = SocketAddrUnix::new(format!("/proc/self/fd/{}", file.as_raw_fd()))?;
                return Ok(rustix::net::connect(&socket, &checked)?);
            }
            if !self.own.has_own_network {
                return Err(Errno::PERM.into());
            }
        }
        // SAFETY: the call reads `address.len()` bytes of `address`.
        if unsafe { libc::connect(socket.as_raw_fd(), address.as_ptr().cast(), address.len() as u32) } != 0 {
            return Err(io::Error::last_os_error());
        }
        Ok(())
    }
}

impl OwnSockets {
    /// Opens the socket that a command knows by this path, if it is the task's own.
    fn open(&self, seen: &Path) -> io::Result<File> {
        // Under bubblewrap, the task's temporary folder is its /tmp.
        let in_temp = seen.strip_prefix("/tmp").ok().and_then(|rest| self.temp.join(rest).canonicalize().ok());
        let real = in_temp.map_or_else(|| seen.canonicalize(), Ok)?;
        let file = File::from(open_real(&real)?.ok_or(Errno::NOENT)?);
        let is_new = file.metadata()?.created().is_ok_and(|created| created >= self.since);
        if real.starts_with(&self.temp) || is_new && self.writable.iter().any(|folder| real.starts_with(folder)) {
            Ok(file)
        } else {
            Err(Errno::PERM.into())
        }
    }
}

/// A descriptor for the same open file as one that another process's thread has.
fn copy_descriptor(thread: u32, descriptor: i32) -> io::Result<OwnedFd> {
    let status = fs::read(format!("/proc/{thread}/status"))?;
    let status = String::from_utf8_lossy(&status);
    let process = status.lines().find_map(|line| Pid::from_raw(line.strip_prefix("Tgid:")?.trim().parse().ok()?));
    let process = pidfd_open(process.ok_or(Errno::SRCH)?, PidfdFlags::empty())?;
    Ok(pidfd_getfd(process, descriptor, PidfdGetfdFlags::empty())?)
}
