//! The Landlock backend. It can only grant, and a grant covers all below it, so it hides a path by granting what lies beside it.

use std::{
    ffi::OsString,
    fs, io,
    ops::Bound,
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::fs::symlink,
    },
    path::Path,
};

use landlock::{
    ABI, Access, AccessFs, BitFlags, CompatLevel, Compatible, PathBeneath, Ruleset, RulesetAttr, RulesetCreated,
    RulesetCreatedAttr, Scope,
};
use rhizo_schemas::Error;
use rustix::thread::{CapabilitySet, CapabilitySets, set_capabilities, set_no_new_privs};
use tokio::process::Command;

use super::{
    Commons, Launch, Sandbox,
    git_stand_ins::lead_to_stand_ins,
    home,
    jail::unprepared,
    open_real,
    plan::{Plan, Rule},
    seccomp::{self, Sockets},
    unavailable,
};
use crate::{disk::create_private, tools::shell::program};

/// The first that keeps a command from truncating what it may not write. Linux 6.2 has it.
const NEEDED: ABI = ABI::V3;

const DEVICES: [&str; 5] = ["/dev/full", "/dev/null", "/dev/random", "/dev/urandom", "/dev/zero"];

/// Whether it can scope signals, if this kernel has it at all.
pub(super) fn find() -> Result<bool, String> {
    let strict = || Ruleset::default().set_compatibility(CompatLevel::HardRequirement);
    let tried = strict().handle_access(AccessFs::from_all(NEEDED)).and_then(Ruleset::create);
    tried.map_err(|_| "Landlock is turned off, or the kernel is older than 6.2")?;
    Ok(strict().scope(Scope::Signal).is_ok())
}

struct Grants<'a> {
    plan: &'a Plan,
    ruleset: RulesetCreated,
    /// What lies inside a writable folder, and so cannot be protected.
    exposed: Vec<&'a Path>,
}

impl<'a> Grants<'a> {
    fn add(&mut self, path: &Path, access: BitFlags<AccessFs>) -> io::Result<()> {
        // What cannot be opened stays out of reach.
        let Ok(Some(opened)) = open_real(path) else { return Ok(()) };
        let access = if path.is_dir() { access } else { access & AccessFs::from_file(NEEDED) };
        (&mut self.ruleset).add_rule(PathBeneath::new(opened, access)).map(drop).map_err(io::Error::other)
    }

    fn lowered_below(&self, folder: &Path, rule: &Rule) -> Vec<&'a Path> {
        let after = self.plan.rules.range::<Path, _>((Bound::Excluded(folder), Bound::Unbounded));
        after
            .take_while(|(path, _)| path.starts_with(folder))
            .filter(|(_, own)| *own < rule)
            .map(|(path, _)| path.as_path())
            .collect()
    }

    fn grant(&mut self, path: &Path, rule: &Rule) -> io::Result<()> {
        let lowered = self.lowered_below(path, rule);
        match rule {
            Rule::Hidden | Rule::Replaced(_) => Ok(()),
            Rule::Write => {
                self.exposed.extend(lowered);
                self.add(path, AccessFs::from_all(NEEDED) & !(AccessFs::MakeBlock | AccessFs::MakeChar))
            }
            Rule::Read if lowered.is_empty() => self.add(path, AccessFs::from_read(NEEDED)),
            Rule::Read => {
                self.add(path, AccessFs::ReadDir.into())?;
                let inside = fs::read_dir(path).into_iter().flatten().flatten().map(|entry| entry.path());
                let plan = self.plan;
                inside
                    .filter(|path| !plan.rules.contains_key(path) && path != Path::new("/dev"))
                    .try_for_each(|path| self.grant(&path, rule))
            }
        }
    }
}

fn ruleset(plan: &Plan) -> io::Result<(OwnedFd, Vec<&Path>)> {
    let handled =
        Ruleset::default().handle_access(AccessFs::from_all(NEEDED)).and_then(|rules| rules.scope(Scope::Signal));
    let mut grants =
        Grants { plan, ruleset: handled.and_then(Ruleset::create).map_err(io::Error::other)?, exposed: Vec::new() };
    DEVICES.iter().try_for_each(|device| grants.add(Path::new(device), AccessFs::from_all(NEEDED)))?;
    grants.grant(Path::new("/"), &Rule::Read)?;
    plan.rules.iter().try_for_each(|(path, rule)| grants.grant(path, rule))?;
    Ok((Option::from(grants.ruleset).ok_or_else(|| io::Error::other("Landlock made no ruleset"))?, grants.exposed))
}

/// `remedy` says how to have bubblewrap. `prepare` gets the command before anything else is done to it.
pub(super) fn launch(
    remedy: &str,
    mut plan: Plan,
    settings: &Sandbox,
    commons: &Commons,
    argv: Vec<OsString>,
    sockets: Sockets,
    prepare: impl FnOnce(&mut Command) -> io::Result<()>,
) -> Result<Launch, Error> {
    plan.let_read(commons.supplies());
    let (ruleset, exposed) = ruleset(&plan).map_err(unprepared)?;
    if let Some(first) = exposed.first().filter(|_| !settings.allow_unprotected) {
        return Err(unavailable(format!(
            "Landlock cannot protect `{}` inside a writable folder, and bubblewrap can. {remedy}. Or else grant \
             `shell = \"read\"`, or accept the risk with `allow_unprotected = true` under [sandbox]",
            first.strip_prefix(&plan.workspace).unwrap_or(first).display()
        )));
    }
    let filter = seccomp::filter(sockets).map_err(unavailable)?;
    let confine = move || {
        let none = CapabilitySet::empty();
        set_no_new_privs(true)?;
        set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none })?;
        // SAFETY: the call takes only numbers, and this closure owns the descriptor.
        if unsafe { libc::syscall(libc::SYS_landlock_restrict_self, ruleset.as_raw_fd(), 0) } != 0 {
            return Err(io::Error::last_os_error());
        }
        seccompiler::apply_filter(&filter).map_err(|_| io::Error::last_os_error())
    };
    let mut launch = Launch::unconfined(argv, commons, settings);
    prepare(&mut launch.command).map_err(unprepared)?;
    launch.command.envs(&plan.variables);
    lead_to_stand_ins(&mut launch.command, &plan, &commons.supplies()).map_err(unprepared)?;
    lead_maven_past_its_settings(&mut launch.command, &plan, &commons.supplies()).map_err(unprepared)?;
    // SAFETY: between fork and exec, `confine` makes only system calls, and neither allocates nor locks.
    unsafe { launch.command.pre_exec(confine) };
    Ok(launch)
}

/// Maven stops at settings that it can see and not read, so it gets a home that has the rest of `~/.m2`.
fn lead_maven_past_its_settings(command: &mut Command, plan: &Plan, supplies: &Path) -> io::Result<()> {
    let Some(real) = home::folder().map(|home| home.join(".m2")) else { return Ok(()) };
    let settings = real.join("settings.xml");
    if !settings.exists() || *plan.rule(&settings) >= Rule::Read {
        return Ok(());
    }
    create_private(&supplies.join(".m2"))?;
    for name in ["repository", "toolchains.xml", "wrapper"] {
        // That fails for a link that an earlier command has had made.
        let _ = symlink(real.join(name), supplies.join(".m2").join(name));
    }
    let mut options = program::variable_of(command, "MAVEN_OPTS").unwrap_or_default();
    options.push(" -Duser.home=");
    options.push(supplies);
    command.env("MAVEN_OPTS", options);
    Ok(())
}
