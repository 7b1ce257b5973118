//! What a model is told of its commands, under today's settings.

use rhizo_actors::Workplace;
use rhizo_schemas::fleet::{Access, Backend, Span};

use super::Shell;

const BACKGROUND: &str =
    "With `background` it returns a handle: you get a note when it ends, and it ends with your task.";

impl Shell {
    /// The description of `shell.run` for an agent with this grant.
    pub(super) fn description(&self, access: Access) -> String {
        let place = match (self.settings.backend, access) {
            (Backend::None, _) => "with all of the user's rights",
            (_, Access::Write) => "in a sandbox where it can write your folder and $TMPDIR",
            _ => "in a sandbox where your folder is read-only, and it can write only $TMPDIR",
        };
        format!("Run a command, {place}. {BACKGROUND}")
    }

    pub(super) fn briefing(&self, workplace: &Workplace<'_>) -> Vec<String> {
        if workplace.shell == Access::None {
            return Vec::new();
        }
        let jail = match self.jail() {
            Ok(jail) => jail,
            Err(error) => return vec![format!("No command can run here: {}.", error.message)],
        };
        let may_write = workplace.shell == Access::Write;
        let timeout = Span(self.settings.timeout);
        let mut facts =
            vec![format!("Each command starts anew in your folder, has no terminal, and is stopped after {timeout}.")];
        if jail.backend() == Backend::None {
            facts.push("Commands run with all of the user's rights, and no sandbox.".into());
            return facts;
        }

        facts.push(if may_write {
            let more: String = self.settings.write.iter().map(|path| format!(", {}", path.display())).collect();
            format!("Commands can write only your folder{more} and $TMPDIR, which they share. Secrets such as .env are hidden, and so is the home folder but for toolchains.")
        } else {
            "Commands can write only $TMPDIR, which they share. To run tests that write beside the code, copy the folder \
             there first."
                .into()
        });
        let loopback = if jail.has_loopback {
            "They share a private localhost, so you can start a server in the background and test it."
        } else {
            "They cannot use localhost either."
        };
        facts.push(match &self.settings.hosts[..] {
            _ if self.settings.network => "Commands can use the network.".into(),
            [] => format!("Commands have no network, so they cannot install packages. {loopback}"),
            hosts => {
                format!(
                    "Commands can reach only these hosts, and their proxy is set for that: {}. {loopback}",
                    hosts.join(", ")
                )
            }
        });
        if may_write {
            facts.push("A command that needs more can ask for it with `escape`, and then waits for a person.".into());
        }

        let has_worktree = workplace.leased.is_some_and(|leased| leased.checkout.is_some());
        if has_worktree && may_write && workplace.folder.is_none() {
            facts.push(
                "Git can commit, stash, restore, merge and rebase here. You see copies of the user's branches, and only \
                 your own is kept: leave nothing in a stash. There is no remote to fetch from or push to."
                    .into(),
            );
            if workplace.leased.is_some_and(|leased| leased.top.join(".gitmodules").is_file()) {
                facts.push(
                    "Submodules are for reading: a change inside one cannot be committed, and does not land.".into(),
                );
            }
        } else if workplace.folder.is_none()
            && self.workspace.branch().is_some()
            && (has_worktree || workplace.leased.is_none())
        {
            facts.push("Git can only read here: status, diff, log and show work, and commit does not.".into());
        }
        facts
    }
}
