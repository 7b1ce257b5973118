//! The Seatbelt backend of macOS: each rule of the plan is a line of a profile for `sandbox-exec`.
//!
//! A profile that means something else than intended fails open, so the backend proves itself before it is used.

use std::{
    collections::BTreeMap,
    ffi::OsString,
    fs, io,
    net::{Ipv4Addr, TcpListener},
    path::{Path, PathBuf},
    process::Stdio,
};

use rhizo_schemas::Error;

use super::{
    Commons, Launch, NetworkAdvice, Sandbox,
    git_stand_ins::lead_to_stand_ins,
    jail::{started, unprepared},
    plan::{Plan, Rule},
    watch::Watch,
};
use crate::{disk::real_path, process};

/// By its whole path, so that no program on the `PATH` can stand in for it.
pub(super) const PROGRAM: &str = "/usr/bin/sandbox-exec";

/// What any program needs. It leaves out the services that would act for a command, such as the keychain and `open`.
const BASE: &str = r#"(version 1)
(deny default)
(allow process-exec process-fork sysctl-read ipc-posix-sem pseudo-tty file-read*)
(allow signal process-info* (target same-sandbox))
(allow file-write-data file-ioctl (literal "/dev/null") (literal "/dev/zero") (literal "/dev/ptmx") (subpath "/dev/fd"))
(allow mach-lookup (global-name "com.apple.system.opendirectoryd.libinfo"))
(allow system-socket (socket-domain AF_UNIX))
(allow network-bind network-inbound (local unix-socket (subpath (param "TEMP"))))
(allow network-outbound (remote unix-socket (subpath (param "TEMP"))))
"#;

/// Addresses, their look-up and the checking of certificates.
const NETWORK: &str = r#"(allow system-socket)
(allow network-bind network-inbound (local ip "*:*"))
(allow network-outbound (remote ip "*:*") (literal "/private/var/run/mDNSResponder"))
(allow mach-lookup (global-name "com.apple.trustd.agent") (global-name "com.apple.SystemConfiguration.configd")
    (global-name "com.apple.SystemConfiguration.DNSConfiguration"))
"#;

/// A hidden path's metadata can still be read, since programs resolve their way through the home folder.
const READ: &str = "file-read-data file-read-xattr";

/// Each line has a probe: a write where it is allowed, one where it is not, a hidden read, and a connection.
const PROOF: &str = r#"echo ran > "$1/own/file"
echo escaped > "$1/file"
read -r secret < "$1/own/hidden" && echo "$secret"
(exec 3<> "/dev/tcp/127.0.0.1/$2")"#;

/// The arguments of `sandbox-exec` before its command. Paths are parameters, so none can be taken for a rule.
///
/// The last line that matches a path holds, and a folder comes before all that is in it.
fn arguments(rules: &BTreeMap<PathBuf, Rule>, temp: &Path, has_network: bool) -> Vec<OsString> {
    let parameter = |name: &str, path: &Path| {
        let mut setting = OsString::from(format!("{name}="));
        setting.push(path);
        ["-D".into(), setting]
    };
    let mut words = Vec::from(parameter("TEMP", temp));
    let mut profile = format!("{BASE}{}", if has_network { NETWORK } else { "" });
    for (place, (path, rule)) in rules.iter().enumerate() {
        words.extend(parameter(&format!("P{place}"), path));
        let below = format!(r#"(subpath (param "P{place}"))"#);
        profile += &match rule {
            Rule::Hidden | Rule::Replaced(_) => format!("(deny {READ} file-write* {below})\n"),
            Rule::Read => format!("(allow {READ} {below})\n(deny file-write* {below})\n"),
            // Rules go by name, so a folder that could be renamed would take what it protects out of their reach.
            Rule::Write => {
                format!("(allow {READ} file-write* {below})\n(deny file-write-unlink (literal (param \"P{place}\")))\n")
            }
        };
    }
    words.extend(["-p".into(), profile.into(), "--".into()]);
    words
}

/// Tries to get out of a small sandbox, and judges that from outside. The error says what got through.
pub(super) fn prove(program: &Path) -> Result<(), String> {
    match try_to_escape(program) {
        Ok(escapes) if escapes.is_empty() => Ok(()),
        Ok(escapes) => Err(format!("Seatbelt does not confine commands here: one could {}", escapes.join(", and "))),
        Err(error) => Err(format!("Seatbelt, which needs macOS and {}, cannot be used: {error}", program.display())),
    }
}

fn try_to_escape(program: &Path) -> io::Result<Vec<&'static str>> {
    let scratch = tempfile::tempdir()?;
    let top = real_path(scratch.path());
    let own = top.join("own");
    fs::create_dir(&own)?;
    fs::write(own.join("hidden"), "secret\n")?;
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    listener.set_nonblocking(true)?;

    let rules = [(own.clone(), Rule::Write), (own.join("hidden"), Rule::Hidden)].into();
    let mut command = std::process::Command::new(program);
    command.args(arguments(&rules, &own, false)).args(["/bin/bash", "-c", PROOF, "bash"]);
    command.arg(&top).arg(listener.local_addr()?.port().to_string());
    let output = command.env_clear().current_dir(&own).stdin(Stdio::null()).output()?;
    if !own.join("file").exists() {
        let said = String::from_utf8_lossy(&output.stderr);
        return Err(io::Error::other(format!("a command could not write its own folder ({})", said.trim())));
    }
    let tries = [
        (top.join("file").exists(), "write outside its folder"),
        (output.stdout.starts_with(b"secret"), "read a hidden file"),
        (listener.accept().is_ok(), "open a connection"),
    ];
    Ok(tries.into_iter().filter(|(has_worked, _)| *has_worked).map(|(_, what)| what).collect())
}

pub(super) fn launch(
    mut plan: Plan,
    settings: &Sandbox,
    commons: &Commons,
    argv: Vec<OsString>,
) -> Result<Launch, Error> {
    plan.let_read(commons.supplies());
    let confinement = arguments(&plan.rules, &commons.temp(), settings.network);
    let mut command =
        process::command([PROGRAM.into()].into_iter().chain(confinement).chain(started(argv, settings, false)));
    command.env("TMPDIR", commons.short_temp()).envs(&plan.variables);
    lead_to_stand_ins(&mut command, &plan, &commons.supplies()).map_err(unprepared)?;
    let network_advice =
        if settings.network { None } else { Some(NetworkAdvice::without_network(&mut command, plan.may_write)) };
    Ok(Launch { command, passed: Vec::new(), wrappers: 0, watch: Watch::default(), network_advice })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What [`prove`] says of a program that runs this shell text in place of `sandbox-exec`, with its options dropped.
    fn verdict_on(stand_in: &str) -> Result<(), String> {
        let folder = tempfile::tempdir().unwrap();
        let script = format!("#!/bin/sh\nwhile [ \"$1\" != -- ]; do shift; done; shift\n{stand_in}\n");
        // Written by another process, so that no child of this one inherits it open, which would keep it from running.
        let write = "printf %s \"$1\" > program; chmod +x program";
        let mut writer = std::process::Command::new("/bin/sh");
        assert!(writer.args(["-c", write, "sh", &script]).current_dir(&folder).status().unwrap().success());
        prove(&folder.path().join("program"))
    }

    #[test]
    fn the_proof_names_each_probe_that_gets_through() {
        let only =
            |lines: &str| verdict_on(&format!(r#"exec "$1" -c "$(echo "$3" | sed -n '{lines}')" bash "$5" "$6""#));
        assert_eq!(only("1p"), Ok(()));
        for (lines, escape) in
            [("1p;2p", "write outside its folder"), ("1p;3p", "read a hidden file"), ("1p;4p", "open a connection")]
        {
            assert_eq!(only(lines), Err(format!("Seatbelt does not confine commands here: one could {escape}")));
        }
    }

    #[test]
    fn a_profile_that_is_refused_proves_nothing() {
        let verdict = verdict_on("echo 'unbound variable' >&2; exit 65").unwrap_err();
        assert!(verdict.ends_with("a command could not write its own folder (unbound variable)"), "{verdict}");
    }

    #[test]
    fn inner_rules_come_last_and_no_path_is_part_of_the_profile() {
        let odd = "/work/a\")) (allow default";
        let rules = [(odd, Rule::Hidden), ("/work/.git", Rule::Read), ("/work", Rule::Write)];
        let words = arguments(&rules.map(|(path, rule)| (path.into(), rule)).into(), "/temp".as_ref(), false);
        let words: Vec<&str> = words.iter().map(|word| word.to_str().unwrap()).collect();
        let last = format!("P2={odd}");
        assert_eq!(words[..9], ["-D", "TEMP=/temp", "-D", "P0=/work", "-D", "P1=/work/.git", "-D", &last, "-p"]);
        let expected = r#"(allow file-read-data file-read-xattr file-write* (subpath (param "P0")))
(deny file-write-unlink (literal (param "P0")))
(allow file-read-data file-read-xattr (subpath (param "P1")))
(deny file-write* (subpath (param "P1")))
(deny file-read-data file-read-xattr file-write* (subpath (param "P2")))
"#;
        assert_eq!(words[9].strip_prefix(BASE), Some(expected));
    }
}
