//! What a rule for git covers. The matcher and the text that describes it are made from one table.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    process::Command,
};

/// A subcommand, and its safe options. `=` takes a value only when attached, and `:` also as the next word.
const TABLE: [(&str, &str); 16] = [
    ("add", "-A -N -n -u -v --all --dry-run --intent-to-add --update --verbose"),
    ("branch", "-a -d -m -r -v --all --delete --list --move --remotes --show-current --verbose"),
    ("checkout", "-b: -q -t --detach --quiet --track"),
    ("commit", "-a -m: -q -s --all --allow-empty --amend --message: --no-edit --quiet --signoff"),
    (
        "diff",
        "-M -U= -p -w --cached --check --exit-code --name-only --name-status --no-color --numstat --quiet --staged --stat --unified=",
    ),
    ("fetch", "-p -q -t -v --all --depth: --no-tags --prune --quiet --tags --unshallow --verbose"),
    (
        "log",
        "-n: -p --all --author: --decorate --format= --graph --grep: --max-count: --name-only --name-status --no-color --no-merges --oneline --pretty= --reverse --since: --stat",
    ),
    ("ls-files", "-c -d -m -o -z --cached --deleted --exclude-standard --modified --others"),
    ("merge", "-m: -q --abort --ff-only --no-commit --no-edit --no-ff --quiet --squash"),
    ("pull", "-q --ff-only --no-edit --no-rebase --prune --quiet --rebase"),
    (
        "push",
        "-d -f -n -q -u --delete --dry-run --follow-tags --force --force-with-lease --quiet --set-upstream --tags",
    ),
    ("restore", "-S -W -q --quiet --source: --staged --worktree"),
    ("rev-parse", "-q --abbrev-ref --quiet --short --show-toplevel --verify"),
    ("show", "-p -s --format= --name-only --name-status --no-color --no-patch --oneline --pretty= --stat"),
    ("status", "-b -s -u= -z --branch --ignored --porcelain --porcelain= --short --untracked-files="),
    ("switch", "-c: -q --create: --detach --quiet"),
];

/// The subcommands whose first operand is a remote.
const WITH_REMOTE: [&str; 3] = ["fetch", "pull", "push"];

/// A repository that no agent can have written.
#[derive(Default)]
pub(in super::super) struct Repository {
    /// The names and URLs of its remotes.
    remotes: Vec<String>,
    /// Further URLs, each with all that is under it.
    permitted: Vec<String>,
    /// Variables that keep git to this repository, whatever appears in the workspace meanwhile.
    pub(in super::super) pinned: BTreeMap<String, String>,
    /// Its git folders, and each file that git would take settings from if it were there.
    pub(in super::super) sources: Vec<PathBuf>,
}

impl Repository {
    pub(in super::super) fn read(git: &Path, top: &Path, permitted: &[String]) -> Result<Self, String> {
        let top_name = top.to_str().ok_or("the repository's path is not UTF-8")?;
        let pinned =
            BTreeMap::from([("GIT_DIR".into(), format!("{top_name}/.git")), ("GIT_WORK_TREE".into(), top_name.into())]);
        let ask = |arguments: &[&str]| {
            let output = Command::new(git)
                .args(["-c", "core.fsmonitor=false"])
                .args(arguments)
                .envs(&pinned)
                .current_dir(top)
                .output();
            let output =
                output.ok().filter(|output| output.status.success()).ok_or("git cannot read this repository")?;
            Ok::<_, String>(String::from_utf8_lossy(&output.stdout).into_owned())
        };
        // Git goes into a submodule, and runs what the settings there name.
        if ask(&["ls-files", "--stage"])?.lines().any(|entry| entry.starts_with("160000")) {
            return Err("this repository has a submodule, whose settings agents may be able to write".into());
        }
        let folders = ask(&["rev-parse", "--git-dir", "--git-common-dir"])?;
        let sources = folders.lines().map(|folder| top.join(folder)).collect();
        let config = ask(&["config", "--list", "--show-origin", "-z"])?;
        let mut repository = Self { remotes: Vec::new(), permitted: permitted.into(), pinned, sources };
        for [origin, entry] in config.split('\0').collect::<Vec<_>>().as_chunks().0 {
            let (key, value) = entry.split_once('\n').unwrap_or((entry, ""));
            if let Some(name) = key.strip_prefix("remote.").and_then(|rest| rest.strip_suffix(".url")) {
                repository.remotes.extend([name.into(), value.into()]);
            }
            let Some(file) = origin.strip_prefix("file:").map(|file| top.join(file)) else { continue };
            if key.starts_with("include") && key.ends_with(".path") {
                let in_home = value.strip_prefix("~/").zip(dirs::home_dir()).map(|(rest, home)| home.join(rest));
                repository.sources.push(in_home.unwrap_or_else(|| file.parent().unwrap_or(top).join(value)));
            }
            repository.sources.push(file);
        }
        Ok(repository)
    }

    fn knows(&self, remote: &str) -> bool {
        let is_under = |url: &String| {
            remote.strip_prefix(url.trim_end_matches('/')).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
        };
        self.remotes.iter().any(|known| known == remote)
            || self.permitted.iter().any(is_under) && !remote.contains("..") && !remote.contains('%')
    }
}

fn options(subcommand: &str) -> Result<&'static str, String> {
    let names = || TABLE.map(|(name, _)| name).join(", ");
    let found = TABLE.iter().find(|(name, _)| *name == subcommand).map(|(_, options)| *options);
    found.ok_or_else(|| format!("a rule for git needs one of these as its second word: {}", names()))
}

pub(super) fn coverage(subcommand: &str) -> Result<String, String> {
    let listed: Vec<String> = options(subcommand)?
        .split(' ')
        .map(|option| option.replace(':', " …").replace('=', if option.starts_with("--") { "=…" } else { "…" }))
        .collect();
    let operands = match WITH_REMOTE.contains(&subcommand) {
        true => "a configured remote or a URL in `git_urls`, and any branches",
        false => "any revisions, and paths that stay below its folder",
    };
    let count = if subcommand == "log" { ", -NUMBER" } else { "" };
    Ok(format!(
        "`git {subcommand}` in this project's repository, with {operands}, and with no option but {}{count}.",
        listed.join(", ")
    ))
}

/// Checks a subcommand and its arguments.
pub(super) fn check(arguments: &[String], repository: &Repository) -> Result<(), String> {
    let Some((subcommand, arguments)) = arguments.split_first() else { return options("").map(drop) };
    let options = options(subcommand)?;
    let mut words = arguments.iter().map(String::as_str);
    let mut operands = Vec::new();
    while let Some(word) = words.next() {
        let refused = || format!("a rule for `git {subcommand}` does not cover `{word}`");
        match word {
            "--" => operands.extend(words.by_ref()),
            _ if !word.starts_with('-') => operands.push(word),
            _ if subcommand == "log" && word[1..].parse::<u32>().is_ok() => {}
            // A value that looks like an option is refused too, in case git reads it as one.
            _ if takes_next(word, options).ok_or_else(refused)? => {
                _ = words.next().filter(|value| !value.starts_with('-')).ok_or_else(refused)?
            }
            _ => {}
        }
    }
    let remote = operands.first().filter(|_| WITH_REMOTE.contains(&subcommand.as_str()));
    if let Some(remote) = remote.filter(|remote| !repository.knows(remote)) {
        return Err(format!("`{remote}` is neither a remote of this repository nor in `git_urls` under [sandbox]"));
    }
    // Given a path outside the repository, `git diff` compares any two files.
    let leaves = |operand: &&&str| operand.starts_with(['/', '-']) || operand.split('/').any(|part| part == "..");
    operands
        .iter()
        .skip(remote.iter().count())
        .find(leaves)
        .map_or(Ok(()), |operand| Err(format!("a rule for git does not cover the operand `{operand}`")))
}

/// Whether the next word is this option's value. `None` if it is not in the table.
fn takes_next(word: &str, options: &str) -> Option<bool> {
    let has = |option: &str, mark: &str| options.split(' ').any(|listed| listed.strip_suffix(mark) == Some(option));
    if word.starts_with("--") {
        return match word.split_once('=') {
            Some((option, _)) => (has(option, "=") || has(option, ":")).then_some(false),
            None if word.ends_with(':') => None,
            None => has(word, ":").then_some(true).or(has(word, "").then_some(false)),
        };
    }
    let letters = Some(&word[1..]).filter(|letters| !letters.is_empty())?;
    for (at, letter) in letters.char_indices() {
        let option = format!("-{letter}");
        if has(&option, ":") || has(&option, "=") {
            return Some(has(&option, ":") && at + 1 == letters.len());
        }
        has(&option, "").then_some(())?;
    }
    Some(false)
}

#[cfg(test)]
mod tests {
    use proptest::{
        collection::vec,
        prelude::*,
        sample::{Index, select},
        test_runner::{Config, RngSeed},
    };

    use super::*;

    fn covers(words: &[&str]) -> bool {
        let repository = Repository {
            remotes: vec!["origin".into()],
            permitted: vec!["https://example.com/team".into()],
            ..Repository::default()
        };
        check(&words.iter().map(|&word| word.into()).collect::<Vec<_>>(), &repository).is_ok()
    }

    #[test]
    fn everyday_commands_are_covered_and_their_dangerous_kin_are_not() {
        let covered = "commit -am x|commit -amx|commit --message=-x|status --porcelain=v2 -uno|log -5 --oneline a..b -- src|push -u origin +a:b|\
                       fetch --depth 1 https://example.com/team/a.git|pull|diff -U0 HEAD~1";
        covered.split('|').for_each(|command| assert!(covers(&command.split(' ').collect::<Vec<_>>()), "{command}"));
        let refused = "-c core.pager=x status|-C .. status|st|fetch --upload-pack=x origin|fetch --upload-pack x|push --exec=x origin|diff --output=x|\
                       log --pretty --output=x|commit -aF x|commit -m|commit --am|diff /etc/hosts a|diff -- ../a b|push other|push ext::x|push -- ./here|\
                       fetch https://example.com/team2/a|fetch https://example.com/team/../a|fetch --depth 1 other|add -f .env|status -";
        refused.split('|').for_each(|command| assert!(!covers(&command.split(' ').collect::<Vec<_>>()), "{command}"));
    }

    /// Real options that run a program or write a file, starts of listed ones, the options of other subcommands, and noise.
    fn any_option() -> impl Strategy<Value = String> {
        let dangerous = "-c -C -F -O -S -e -o -x --exec --ext-diff --file --git-dir --no-index --output --receive-pack --repo --template --upload-pack";
        let listed =
            TABLE.iter().flat_map(|(_, options)| options.split(' ')).map(|option| option.trim_end_matches([':', '=']));
        let known: Vec<&str> = listed.chain(dangerous.split(' ')).collect();
        let shortened =
            (select(known.clone()), 2..8_usize).prop_map(|(option, end)| option[..end.min(option.len())].to_owned());
        prop_oneof![select(known).prop_map(String::from), shortened, "-[a-zA-Z]", "--[a-z:-]{1,8}"]
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), cases: 3000, max_global_rejects: 10_000, failure_persistence: None, ..Config::default() })]

        #[test]
        fn no_command_with_an_option_outside_the_table_is_covered(
            (subcommand, options) in select(&TABLE[..]), picks in vec(any::<Index>(), 0..5),
            stranger in any_option(), value in select(&["", "=x"][..]), at in any::<Index>(), clustered in any::<bool>(),
        ) {
            let options: Vec<&str> = options.split(' ').collect();
            prop_assume!(stranger != "--" && options.iter().all(|option| option.trim_end_matches([':', '=']) != stranger));
            let spell = |option: &&str| option.replace(':', " x").replace('=', if option.starts_with("--") { "=x" } else { "x" });
            let safe = picks.iter().map(|pick| spell(pick.get(&options))).chain(["origin".into()]).collect::<Vec<_>>().join(" ");
            let mut words: Vec<&str> = [subcommand].into_iter().chain(safe.split(' ')).collect();
            prop_assert!(covers(&words), "{words:?}");
            let flag = options.iter().find(|option| clustered && option.len() == 2 && stranger.len() == 2);
            let stranger = flag.map_or_else(|| format!("{stranger}{value}"), |flag| format!("{flag}{}", &stranger[1..]));
            words.insert(at.index(words.len() + 1), &stranger);
            prop_assert!(!covers(&words), "{words:?}");
        }
    }
}
