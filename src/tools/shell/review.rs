//! The host's account of a command that is to run outside the sandbox, and whether a saved rule covers it.

use std::{fs, path::Path};

use rhizo_actors::{ApprovalNeed, CallContext};
use rhizo_schemas::{
    Error, ErrorCode, Review,
    fleet::{Access, Backend},
};
use serde::Deserialize;
use serde_json::Value;

use super::{
    Shell,
    input::{Run, invalid},
    program,
    rules::{self, Offer, Rule, git::Repository},
    sandbox::Jail,
};
use crate::text::{quoted, visible};
use crate::{disk::real_path, tools::scope::Scope};

/// Nobody reads more than this before saying yes.
const MAX_COMMAND_BYTES: usize = 8 * 1024;

const RISK: &str = "It runs as you, outside the sandbox.";
const RISK_DETAIL: &str = "It can read and change all of your files, use the network, and use your credentials. \
    Agents can edit the workspace at any time, so any script, build file or setting that it takes from there may be theirs.";
const GIT_RISK: &str = "Git runs hooks and fsmonitor as you, also those that are kept in the workspace, and can stage or show files that \
    the sandbox hides. A push can force or delete branches. A remote can use your SSH keys.";

/// What can be said of a command before anyone is asked.
pub(crate) struct Finding {
    /// What a rule for it would be, or why there can be none.
    pub(crate) offer: Result<Offer, String>,
    /// The saved rule that covers it.
    pub(crate) rule: Option<Rule>,
    repository: Option<Repository>,
}

impl Shell {
    pub(super) fn approval_policy(&self, call: &CallContext, input: &Value) -> Result<ApprovalNeed, Error> {
        let run = Run::deserialize(input).map_err(|error| invalid(&error.to_string()))?;
        let mut argv = run.words()?;
        let Some(escape) = &run.escape else { return Ok(ApprovalNeed::None) };
        if call.granted() < Access::Write {
            return Err(Error::new(ErrorCode::Denied, "an escape takes the grant `shell = \"write\"`"));
        }
        if escape.justification.trim().is_empty() {
            return Err(invalid("an escape needs a `justification`: say what the sandbox keeps the command from"));
        }
        if run.stdin.is_some() || argv.iter().map(String::len).sum::<usize>() > MAX_COMMAND_BYTES {
            return Err(invalid(
                "a person must be able to read all of an escape, so it has no `stdin` and at most 8 KiB",
            ));
        }
        let cwd = run.cwd(&Scope::open(&self.workspace.within(call.leased()), call)?)?;
        let Finding { offer, rule, repository } = self.examine(run.argv.as_deref(), &cwd)?;
        let is_git = argv[0] == "git";
        if !argv[0].contains('/') {
            let found = program::on_path(&argv[0], |_| true).and_then(|path| path.into_os_string().into_string().ok());
            argv[0] = found.ok_or_else(|| invalid("that program is not on the PATH"))?;
        }
        let mut review = Review::default();
        review.cwd = cwd.to_str().ok_or_else(|| invalid("the folder's name is not UTF-8"))?.into();
        review.command = quoted(&argv);
        review.folder = visible(&review.cwd);
        review.is_shell_text = run.command.is_some();
        review.justification = visible(escape.justification.trim());
        review.risk = RISK.into();
        review.risk_detail = if is_git { format!("{RISK_DETAIL} {GIT_RISK}") } else { RISK_DETAIL.into() };
        match offer {
            Ok(Offer { prefix, covers }) => (review.always_prefix, review.always_covers) = (Some(prefix), Some(covers)),
            Err(reason) => review.why_not_always = Some(visible(&reason)),
        }
        review.env = repository
            .filter(|_| review.always_prefix.is_some())
            .map(|repository| repository.pinned)
            .unwrap_or_default();
        review.argv = argv;
        Ok(ApprovalNeed::Escape(Box::new(review), rule.map(|rule| rule.id)))
    }

    /// `argv` is `None` for shell text.
    pub(crate) fn examine(&self, argv: Option<&[String]>, cwd: &Path) -> Result<Finding, Error> {
        let mut repository = None;
        let mut judge = || {
            let argv = argv.ok_or("shell text can do anything, so no rule covers it")?;
            let program = self.trusted_program(argv.first().ok_or("there is no command")?)?;
            if argv[0] == "git" {
                repository = Some(self.protected_repository(&program, cwd)?);
            }
            rules::offer(argv, repository.as_ref())
        };
        let (offer, Some(rules)) = (judge(), &self.rules) else {
            return Ok(Finding {
                offer: Err("this mesh has no state folder to save a rule in".into()),
                rule: None,
                repository: None,
            });
        };
        // Only what could be offered can match, so one matcher serves both.
        let covers = |rule: &Rule| {
            offer.is_ok()
                && argv.is_some_and(|argv| argv.starts_with(&rule.prefix) && rules::check_prefix(&rule.prefix).is_ok())
        };
        Ok(Finding { rule: rules.list()?.into_iter().find(covers), offer, repository })
    }

    /// The program of this name, unless it may be an agent's, or is something else under another name.
    pub(crate) fn trusted_program(&self, name: &str) -> Result<std::path::PathBuf, String> {
        rules::check_program(name)?;
        let path = program::on_path(name, |_| true).ok_or_else(|| format!("`{name}` is not on the PATH"))?;
        if self.is_agents(&path) {
            return Err(format!("`{name}` is found in a folder that agents can write"));
        }
        match real_path(&path).file_name().and_then(|real| real.to_str()).filter(|real| *real != name) {
            Some("git") => Err(format!("`{name}` is git under another name")),
            Some(real) if rules::runs_anything(real) => Err(format!("`{name}` is `{real}`, which can run any command")),
            _ => Ok(path),
        }
    }

    /// Git runs programs that its folder names, so a rule needs one that no agent can have written.
    fn protected_repository(&self, git: &Path, cwd: &Path) -> Result<Repository, String> {
        if !self.jail().is_ok_and(|jail| self.protects_git(jail)) {
            return Err("the sandbox in use does not protect .git".into());
        }
        let top = cwd
            .ancestors()
            .find(|folder| folder.join(".git").symlink_metadata().is_ok())
            .ok_or("this is no git repository")?;
        let git_dir = top.join(".git");
        let is_own = top == self.workspace.root;
        if git_dir.is_symlink() || !is_own && self.is_agents(top) {
            return Err("this repository lies in a folder that agents can write".into());
        }
        if let Some(mark) =
            self.rules.as_ref().map(|rules| rules.exposure_mark()).filter(|mark| is_own && mark.exists())
        {
            return Err(format!(
                "a command has run that could write .git; check its config and hooks, then delete {}",
                mark.display()
            ));
        }
        let repository = Repository::read(git, top, &self.settings.git_urls)?;
        let is_protected = |path: &Path| {
            git_dir.is_dir() && real_path(path).starts_with(&git_dir) && !path.iter().any(|name| name == "..")
        };
        match repository.sources.iter().find(|path| self.is_agents(path) && !is_protected(path)) {
            Some(path) => Err(format!("git takes settings from {}, which agents may be able to write", path.display())),
            None => Ok(repository),
        }
    }

    fn protects_git(&self, jail: &Jail) -> bool {
        matches!(jail.backend(), Backend::Bubblewrap | Backend::Seatbelt)
            || jail.backend() == Backend::Landlock && !self.settings.allow_unprotected
    }

    /// Records that a command is about to run which could write the workspace's `.git`, or create it.
    pub(super) fn note_exposure(&self, jail: &Jail, may_write: bool) -> Result<(), Error> {
        let is_safe = self.protects_git(jail) && self.workspace.root.join(".git").exists()
            || !may_write && jail.backend() != Backend::None;
        let Some(mark) =
            self.rules.as_ref().map(|rules| rules.exposure_mark()).filter(|mark| !is_safe && !mark.exists())
        else {
            return Ok(());
        };
        fs::File::create(&mark)
            .and_then(|file| file.sync_all())
            .map_err(|error| crate::disk::unusable(&mark, error).ran(false))
    }
}
