//! The bubblewrap backend: each rule of the plan is a mount, in namespaces of the command's own.

use std::{
    ffi::OsString,
    fs::File,
    io::{self, Seek, Write},
    os::{
        fd::{AsFd, AsRawFd, OwnedFd},
        unix::fs::MetadataExt,
    },
    path::{Path, PathBuf},
    process::Stdio,
};

use rhizo_schemas::Error;
use rustix::fs::{MemfdFlags, memfd_create};
use tokio::process::Command;

use super::{
    Commons, Launch, Sandbox,
    jail::{started, unprepared},
    open_real,
    plan::{Plan, Rule},
    seccomp::{self, Sockets},
    unavailable,
};
use crate::{
    process,
    tools::shell::{program, sandbox::watch::Watch},
};

const ALWAYS: &str =
    "--unshare-all --die-with-parent --new-session --cap-drop ALL --ro-bind / / --dev /dev --proc /proc";

/// Git cannot compare a device, so a secret in the workspace is replaced by a file.
const PLACEHOLDER: &str =
    "# Rhizo's sandbox hides this file. The fleet file can allow it, in `read` under [sandbox].\n";

const APPARMOR: &str = "Let it make a user namespace. On Ubuntu 24.04 and later that takes the AppArmor profile \
    `bwrap-userns-restrict`: `sudo apt install apparmor-profiles`, `sudo install -m 644 \
    /usr/share/apparmor/extra-profiles/bwrap-userns-restrict /etc/apparmor.d/`, and `sudo apparmor_parser -r \
    /etc/apparmor.d/bwrap-userns-restrict`. Elsewhere, see the sysctl `user.max_user_namespaces`, or your container's options";

/// The program, if it is installed and works here. The error says what to do about it.
pub(super) fn find(workspace: &Path) -> Result<PathBuf, String> {
    let found = program::on_path("bwrap", |folder| !program::is_inside(folder, workspace));
    let bwrap = found.ok_or("Install bubblewrap, which is not installed (the package is `bubblewrap`)")?;
    let mut trial = std::process::Command::new(&bwrap);
    trial.args(ALWAYS.split(' ')).args(["--ro-bind-fd", "0", "/tmp", "/bin/sh", "-c", ":"]).env_clear();
    let tried = File::open("/tmp").and_then(|folder| trial.stdin(folder).stdout(Stdio::null()).output());
    let output = tried.map_err(|error| format!("Mend {}, which cannot be run: {error}", bwrap.display()))?;
    if output.status.success() {
        return Ok(bwrap);
    }
    let said = String::from_utf8_lossy(&output.stderr);
    let remedy = if said.contains("Unknown option") { "Update it to a version with `--bind-fd`" } else { APPARMOR };
    Err(format!("Bubblewrap is installed, and fails with \"{}\". {remedy}", said.trim()))
}

#[derive(Default)]
struct Arguments {
    words: Vec<OsString>,
    passed: Vec<(OwnedFd, i32)>,
}

impl Arguments {
    fn add(&mut self, option: &str, path: &Path) {
        self.words.extend(option.split(' ').map(OsString::from).chain([path.into()]));
    }

    fn pass(&mut self, option: &str, descriptor: impl AsFd, path: Option<&Path>) -> io::Result<()> {
        let descriptor = process::raised(descriptor)?;
        let number = descriptor.as_raw_fd();
        self.words.extend([option.into(), number.to_string().into()].into_iter().chain(path.map(OsString::from)));
        self.passed.push((descriptor, number));
        Ok(())
    }

    fn pass_bytes(&mut self, option: &str, bytes: &[u8], path: Option<&Path>) -> io::Result<()> {
        let mut file = File::from(memfd_create("rhizo", MemfdFlags::CLOEXEC)?);
        file.write_all(bytes).and_then(|()| file.rewind())?;
        self.pass(option, file, path)
    }

    /// By descriptor, so that no running command can swap the source for a symlink.
    fn bind(&mut self, option: &str, source: &Path, target: &Path) -> io::Result<()> {
        open_real(source)?.map_or(Ok(()), |source| self.pass(option, source, Some(target)))
    }

    fn mount(&mut self, plan: &Plan, commons: &Commons) -> io::Result<()> {
        let tmp = Path::new("/tmp");
        let temp = commons.temp();
        let placeholder = commons.supplies().join("placeholder");
        if let Ok(mut file) = File::create_new(&placeholder) {
            file.write_all(PLACEHOLDER.as_bytes())?;
        }
        let mut empty = Vec::new();
        let has_own_tmp = *plan.rule(tmp) == Rule::Hidden;
        for (path, rule) in plan.rules.iter().filter(|(path, _)| **path != temp) {
            // A command could turn folders of its own /tmp into symlinks, so those that lead to a mount are not its own.
            let top = path.strip_prefix(tmp).ok().and_then(|rest| rest.iter().next()).map(|name| tmp.join(name));
            if let Some(top) =
                top.filter(|top| has_own_tmp && top != path && !plan.rules.contains_key(top) && !empty.contains(top))
            {
                self.add("--tmpfs", &top);
                empty.push(top);
            }
            match rule {
                Rule::Hidden if path == tmp => self.bind("--bind-fd", &temp, tmp)?,
                Rule::Hidden if path.is_dir() => {
                    self.add("--tmpfs", path);
                    empty.push(path.clone());
                }
                Rule::Hidden if path.starts_with(&plan.workspace) => {
                    self.words.extend(["--ro-bind".into(), placeholder.clone().into(), path.into()])
                }
                Rule::Hidden => self.add("--ro-bind /dev/null", path),
                Rule::Replaced(text) => self.pass_bytes("--ro-bind-data", text.as_bytes(), Some(path))?,
                Rule::Read => self.bind("--ro-bind-fd", path, path)?,
                Rule::Write => self.bind("--bind-fd", path, path)?,
            }
        }
        for (link, target) in &plan.links {
            let is_shown = plan.rules.iter().any(|(path, rule)| *rule > Rule::Hidden && link.starts_with(path));
            if !is_shown && !plan.rules.contains_key(link) {
                self.words.extend(["--symlink".into(), target.into(), link.into()]);
            }
        }
        // On the disk, where it counts as temporary space. The rest of /dev would be memory that nothing counts.
        self.bind("--bind-fd", &commons.shared_memory(), Path::new("/dev/shm"))?;
        empty.push("/dev".into());
        empty.iter().for_each(|folder| self.add("--remount-ro", folder));
        Ok(())
    }
}

/// `prepare` gets the command before anything else is done to it.
pub(super) fn launch(
    bwrap: &Path,
    mut plan: Plan,
    settings: &Sandbox,
    commons: &Commons,
    argv: Vec<OsString>,
    sockets: Sockets,
    prepare: impl FnOnce(&mut Command) -> io::Result<()>,
) -> Result<Launch, Error> {
    if let Some(repository) = &plan.repository
        && let Some(stand_in) = &repository.stand_in
        && *plan.rule(&repository.top.join(".git")) > Rule::Hidden
    {
        plan.rules.insert(repository.top.join(".git"), Rule::Replaced(format!("gitdir: {}\n", stand_in.display())));
    }
    let mut arguments = Arguments::default();
    // The network that it shares is the task's own, unless the settings allow the host's.
    arguments.words.extend(ALWAYS.split(' ').chain(["--share-net"]).map(OsString::from));
    arguments.mount(&plan, commons).map_err(unprepared)?;
    let filter = seccomp::filter(sockets).map_err(unavailable)?;
    let bytes = filter
        .iter()
        .flat_map(|step| [&step.code.to_ne_bytes()[..], &[step.jt, step.jf], &step.k.to_ne_bytes()].concat());
    arguments.pass_bytes("--seccomp", &bytes.collect::<Vec<_>>(), None).map_err(unprepared)?;
    arguments.add("--chdir", &plan.cwd);
    let mut command =
        process::command([bwrap.into()].into_iter().chain(arguments.words).chain(started(argv, settings, true)));
    prepare(&mut command).map_err(unprepared)?;
    command.env("TMPDIR", "/tmp").envs(&plan.variables);
    let protected = plan.rules.iter().filter(|(path, rule)| **rule < Rule::Write && path.starts_with(&plan.workspace));
    let mounted = protected.filter_map(|(path, _)| Some((path.clone(), path.symlink_metadata().ok()?.ino()))).collect();
    Ok(Launch {
        command,
        passed: arguments.passed,
        wrappers: 1,
        watch: Watch { mounted, ..Watch::default() },
        network_advice: None,
    })
}
