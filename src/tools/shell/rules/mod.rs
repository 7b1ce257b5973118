//! Saved rules: which commands one can cover, and what it then covers.

pub(super) mod git;
mod store;

#[cfg_attr(not(feature = "cli"), expect(unreachable_pub))]
pub use self::store::Rule;
pub(crate) use self::store::Rules;
use crate::text::quoted;

/// Shells, interpreters, and programs that run others. A version after the name makes no difference.
const RUN_ANYTHING: &str = "ash awk bash bc bun bunx busybox bwrap caffeinate chroot chrt command csh dash dc deno doas ed elixir \
    emacs env erl eval ex exec expect fakeroot find firejail fish flock gawk gdb ghci groovy guile hyperfine iex ionice ipython irb \
    java jshell julia ksh ld less lldb ltrace lua luajit man mawk mksh more nawk nice nix-shell node nodejs nohup npx nsenter nu nvim \
    open osascript parallel perf perl php pkexec pnpx powershell prlimit pwsh pypy python pythonw r racket rbash rhizo rscript rsync \
    ruby run runuser scala screen script sed setarch setpriv setsid sg sh sqlite ssh stdbuf strace su sudo systemd-run tar \
    taskset tclsh tcsh time timeout tmux toybox ts-node tsx unshare uvx valgrind vi vim watch wish xargs xdg-open xonsh zsh";

/// Programs with subcommands that run any command or install an extension. A rule for one must name another subcommand.
const WITH_WRAPPERS: [(&str, &str); 13] = [
    ("bundle pipenv poetry pdm hatch rye pixi", "exec run shell self"),
    ("cargo", "install"),
    ("code codium cursor", "ext"),
    ("conda mamba micromamba", "run"),
    ("direnv mise asdf rbenv pyenv", "exec x run plugin plugins"),
    ("docker podman nerdctl", "exec run compose container create plugin"),
    ("gh", "alias extension extensions ext"),
    ("go", "run install tool"),
    ("kubectl helm", "exec run debug plugin krew"),
    ("nix", "develop run shell"),
    ("npm pnpm yarn", "create dlx exec explore init node plugin x"),
    ("rustup", "run"),
    ("uv pipx", "run tool install"),
];

/// What "always" would save.
pub(crate) struct Offer {
    pub(crate) prefix: Vec<String>,
    pub(crate) covers: String,
}

fn lists(words: &str, word: &str) -> bool {
    words.split_whitespace().any(|listed| listed == word)
}

pub(super) fn runs_anything(name: &str) -> bool {
    let name = name.to_lowercase();
    let plain = name.split(|c: char| c.is_ascii_digit() || c == '.').next().unwrap_or_default().trim_end_matches('-');
    lists(RUN_ANYTHING, plain) || name.starts_with("ld-")
}

pub(super) fn check_program(name: &str) -> Result<(), String> {
    match name {
        _ if name.contains('/') => {
            Err("a program that is given by its path can be swapped, so no rule covers it".into())
        }
        _ if name.is_empty() || !name.chars().all(|c| c.is_ascii_alphanumeric() || "+-._".contains(c)) => {
            Err("that is not the name of a program".into())
        }
        _ if runs_anything(name) => Err(format!("`{name}` can run any command, so no rule covers it")),
        _ if name.starts_with("git-") => Err("write it as `git` and a subcommand".into()),
        _ => Ok(()),
    }
}

/// Checks the words of a rule, and says what it covers.
pub(crate) fn check_prefix(prefix: &[String]) -> Result<String, String> {
    let (name, second) = match prefix {
        [name] => (name, None),
        [name, second] => (name, Some(second.as_str())),
        _ => return Err("a rule is a program and at most one more word".into()),
    };
    check_program(name)?;
    if name == "git" {
        return git::coverage(second.unwrap_or_default());
    }
    if let Some((_, wrappers)) = WITH_WRAPPERS.iter().find(|(programs, _)| lists(programs, name)) {
        let subcommand = second.filter(|word| word.starts_with(|first: char| first.is_ascii_alphabetic()));
        let subcommand =
            subcommand.ok_or_else(|| format!("a rule for `{name}` needs a subcommand as its second word"))?;
        // npm takes any start of a subcommand that is not ambiguous.
        if wrappers
            .split(' ')
            .any(|wrapper| wrapper == subcommand || subcommand.len() > 2 && wrapper.starts_with(subcommand))
        {
            return Err(format!(
                "`{name} {subcommand}` can run any command or install an extension, so no rule covers it"
            ));
        }
    }
    Ok(format!(
        "`{}` with any further arguments, in any folder of this project, for every agent that may write with the shell.",
        quoted(prefix)
    ))
}

/// The rule that would cover this very command, or why none can. A git command needs its `repository`.
pub(super) fn offer(argv: &[String], repository: Option<&git::Repository>) -> Result<Offer, String> {
    let prefix = argv[..argv.len().min(2)].to_vec();
    let covers = check_prefix(&prefix)?;
    if argv[0] == "git" {
        git::check(&argv[1..], repository.ok_or("this is no git repository")?)?;
    }
    Ok(Offer { prefix, covers })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn prefix(command: &str) -> Result<String, String> {
        offer(&command.split(' ').map(String::from).collect::<Vec<_>>(), None).map(|offer| offer.prefix.join(" "))
    }

    #[test]
    fn a_rule_is_the_first_two_words() {
        assert_eq!(
            ["cargo fetch --locked", "make", "ls -la a"].map(|command| prefix(command).unwrap()),
            ["cargo fetch", "make", "ls -la"]
        );
    }

    #[test]
    fn what_can_run_any_command_gets_no_rule() {
        let commands = "bash -c|python3.11 x|Python x|env ls|sudo ls|xargs rm|perl5.36-x86_64 x|./build.sh|/bin/ls|npm exec x|npm exe x|npm -y exec|npm|\
                        uv run x|cargo +nightly install|gh extension install|code --install-extension x|rhizo extension|git-push|git|a;b";
        commands.split('|').for_each(|command| assert!(prefix(command).is_err(), "{command}"));
    }
}
