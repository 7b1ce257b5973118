//! A task's own network: a namespace with only loopback, which each of its commands joins.

use std::{
    fs::{self, File},
    io::{self, BufRead, BufReader},
    net::{SocketAddr, TcpListener, TcpStream},
    os::{
        fd::{AsFd, AsRawFd, OwnedFd},
        unix::{fs::MetadataExt, net::UnixStream, process::CommandExt},
    },
    path::Path,
    process::{Command, Stdio},
    sync::{Arc, Mutex},
};

use rustix::{
    net::{AddressFamily, SocketFlags, SocketType},
    process::{getegid, geteuid},
    thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe},
};

use super::{handover, proxy::Proxy};
use crate::{system::lock, tools::hosts::Policy};

/// Prints its pid, and holds its namespaces until its input is closed.
const HOLDER: [&str; 3] = ["/bin/sh", "-c", "echo $$; read -r _"];

pub(super) struct Network {
    namespace: Namespace,
    /// Started for the first command that may reach a host.
    proxy: Mutex<Option<Arc<Proxy>>>,
}

/// The descriptors keep the namespaces alive, with no process in them.
#[derive(Clone)]
pub(super) struct Namespace {
    /// The user namespace that owns the network, unless that is Rhizo's own.
    user: Option<Arc<File>>,
    net: Arc<File>,
}

impl Network {
    /// Has bubblewrap make it, since some systems let no other program make a user namespace.
    pub(super) fn by_bubblewrap(bwrap: &Path) -> io::Result<Self> {
        let mut holder = Command::new(bwrap);
        holder.args(["--unshare-user-try", "--unshare-net", "--ro-bind", "/", "/"]).args(HOLDER);
        Namespace::held_by(holder, |_| Ok(())).map(Self::new)
    }

    pub(super) fn by_unshare() -> io::Result<Self> {
        let mut holder = Command::new(HOLDER[0]);
        holder.args(&HOLDER[1..]);
        // SAFETY: the closure makes one system call, in a child with one thread, and shares no descriptor table.
        unsafe { holder.pre_exec(|| Ok(unshare_unsafe(UnshareFlags::NEWUSER | UnshareFlags::NEWNET)?)) };
        let namespace = Namespace::held_by(holder, |process| {
            fs::write(process.join("setgroups"), "deny")?;
            fs::write(process.join("gid_map"), format!("{0} {0} 1", getegid().as_raw()))?;
            fs::write(process.join("uid_map"), format!("{0} {0} 1", geteuid().as_raw()))
        })?;
        bring_up_loopback(&namespace.socket(AddressFamily::INET)?)?;
        Ok(Self::new(namespace))
    }

    fn new(namespace: Namespace) -> Self {
        Self { namespace, proxy: Mutex::default() }
    }

    /// Has a command start in it.
    pub(super) fn admit(&self, command: &mut tokio::process::Command) {
        let namespace = self.namespace.clone();
        // SAFETY: between fork and exec, `enter` makes only system calls, and neither allocates nor locks.
        unsafe { command.pre_exec(move || namespace.enter()) };
    }

    /// Puts these hosts in force for all of the task's commands. Without any, no proxy is started.
    pub(super) fn open_to(&self, hosts: &Arc<Policy>) -> io::Result<Option<Arc<Proxy>>> {
        let mut proxy = lock(&self.proxy);
        if proxy.is_none() && !hosts.is_empty() {
            *proxy = Some(Arc::new(Proxy::start(self.namespace.clone())?));
        }
        let Some(proxy) = &*proxy else { return Ok(None) };
        proxy.allow(hosts.clone());
        Ok((!hosts.is_empty()).then(|| proxy.clone()))
    }
}

impl Namespace {
    /// Takes the namespaces of a [`HOLDER`], after `prepare` has had its folder under /proc.
    fn held_by(mut holder: Command, prepare: impl FnOnce(&Path) -> io::Result<()>) -> io::Result<Self> {
        let piped = holder.env_clear().stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = piped.spawn()?;
        let take = |stdout| {
            let mut pid = String::new();
            BufReader::new(stdout).read_line(&mut pid)?;
            let process = Path::new("/proc").join(pid.trim().parse::<u32>().map_err(io::Error::other)?.to_string());
            prepare(&process)?;
            let user = File::open(process.join("ns/user"))?;
            let is_ours = user.metadata()?.ino() == fs::metadata("/proc/self/ns/user")?.ino();
            let net = Arc::new(File::open(process.join("ns/net"))?);
            Ok(Self { user: (!is_ours).then(|| Arc::new(user)), net })
        };
        let taken = child.stdout.take().ok_or_else(|| io::Error::other("its pipe is missing")).and_then(take);
        let said = child.wait_with_output()?.stderr;
        taken.map_err(
            |error| if said.is_empty() { error } else { io::Error::other(String::from_utf8_lossy(&said).trim()) },
        )
    }

    fn enter(&self) -> io::Result<()> {
        if let Some(user) = &self.user {
            move_into_link_name_space(user.as_fd(), Some(LinkNameSpaceType::User))?;
        }
        Ok(move_into_link_name_space(self.net.as_fd(), Some(LinkNameSpaceType::Network))?)
    }

    /// A TCP socket inside. A process with several threads cannot enter, so a child makes it.
    fn socket(&self, family: AddressFamily) -> io::Result<OwnedFd> {
        let (ours, theirs) = UnixStream::pair()?;
        let namespace = self.clone();
        let make = move || {
            namespace.enter()?;
            handover::send(&theirs, rustix::net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC, None)?)
        };
        let mut child = Command::new("/bin/sh");
        child.args(["-c", ":"]).env_clear();
        // SAFETY: between fork and exec, `make` makes only system calls, and neither allocates nor locks.
        unsafe { child.pre_exec(make) };
        child.status()?;
        drop(child);
        handover::receive(&ours)
    }

    fn socket_for(&self, address: SocketAddr) -> io::Result<OwnedFd> {
        self.socket(if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 })
    }

    pub(super) fn listen(&self, address: SocketAddr) -> io::Result<TcpListener> {
        let socket = self.socket_for(address)?;
        rustix::net::bind(&socket, &address)?;
        rustix::net::listen(&socket, 1024)?;
        Ok(socket.into())
    }

    pub(super) fn connect(&self, address: SocketAddr) -> io::Result<TcpStream> {
        let socket = self.socket_for(address)?;
        rustix::net::connect(&socket, &address)?;
        Ok(socket.into())
    }
}

fn bring_up_loopback(socket: &OwnedFd) -> io::Result<()> {
    let mut request = libc::ifreq {
        ifr_name: [0; libc::IFNAMSIZ],
        ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_flags: libc::IFF_UP as libc::c_short },
    };
    request.ifr_name[..2].copy_from_slice(&[b'l', b'o'].map(|letter| letter as libc::c_char));
    // SAFETY: the call reads one `ifreq`, which outlives it.
    if unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS as _, &request) } != 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(())
}
