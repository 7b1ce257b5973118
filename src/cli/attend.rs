//! What `run` does with a call that needs a person: prompts, or points to another terminal.

use std::{
    collections::BTreeSet,
    io::{self, Write},
};

use tokio::sync::mpsc;

use super::{inbox, output, progress::Progress};
use crate::{
    Approval, ApprovalId, ApprovalKind, Decision, Records, TaskId,
    service::{Presence, Request},
    text::{clip, one_line},
};

/// Puts the approvals of one tree to the person at the terminal, one at a time.
pub(super) struct Prompter {
    pub(super) presence: Presence,
    root: TaskId,
    has_terminal: bool,
    prompting: Option<Approval>,
    announced: BTreeSet<ApprovalId>,
    lines: Option<mpsc::UnboundedReceiver<String>>,
}

impl Prompter {
    /// Without a `choice`, a person is asked if there is a way to reach one.
    pub(super) fn new(choice: Option<Presence>, has_service: bool, root: TaskId) -> Self {
        let has_terminal = output::has_terminal();
        let presence = choice.unwrap_or(if has_terminal || has_service { Presence::There } else { Presence::Away });
        Self { presence, root, has_terminal, prompting: None, announced: BTreeSet::new(), lines: None }
    }

    pub(super) fn is_prompting(&self) -> bool {
        self.prompting.is_some()
    }

    /// Shows what is new in the tree's part of the inbox.
    pub(super) fn look(&mut self, records: &Records, progress: &mut Progress) {
        if matches!(self.presence, Presence::Away | Presence::NeverAsk) {
            return;
        }
        let mut waiting = records.approvals().unwrap_or_default();
        waiting.retain(|approval| approval.root == self.root);
        if self.prompting.take_if(|shown| !waiting.contains(shown)).is_some() {
            output::say("\nThat was answered elsewhere, or is no longer wanted.");
        }
        for approval in waiting {
            if self.has_terminal && !self.is_prompting() {
                progress.hide();
                output::say(&inbox::describe(&approval));
                self.prompt(approval);
            } else if !self.has_terminal && self.announced.insert(approval.id) {
                // Not its input, which may hold a secret, and this may be a log.
                let call = one_line(&format!("{}: {}", approval.chain.join(" → "), clip(&approval.operation, 300)));
                output::say(&format!("Waiting for you, as {:.8} in `rhizo approvals`: {call}", approval.id));
            }
        }
    }

    /// What to ask of the node, once the person has answered or has left. Safe to cancel.
    pub(super) async fn typed(&mut self) -> Request {
        loop {
            let Some(lines) = self.lines.as_mut().filter(|_| self.prompting.is_some()) else {
                return std::future::pending().await;
            };
            let Some((line, approval)) = lines.recv().await.zip(self.prompting.take()) else {
                self.presence = Presence::Away;
                return Request::Attend(self.root, self.presence);
            };
            match read_decision(&approval, line.trim()) {
                Some(decision) => return Request::Decide(approval.id, decision),
                None => self.prompt(approval),
            }
        }
    }

    fn prompt(&mut self, asked: Approval) {
        // What was typed before the question was shown is no answer to it.
        let _ = rustix::termios::tcflush(io::stdin(), rustix::termios::QueueSelector::IFlush);
        let lines = self.lines.get_or_insert_with(read_lines);
        while lines.try_recv().is_ok() {}
        let always = if asked.accepts(&Decision::AllowAlways).is_ok() { ", [a]lways" } else { "" };
        let _ = match asked.kind {
            ApprovalKind::Question => write!(io::stderr(), "Your answer, or nothing to decline: "),
            ApprovalKind::Install => write!(io::stderr(), "Allow it? [y]es, [N]o: "),
            _ => write!(io::stderr(), "Allow it? [y]es, for this [t]ask{always}, [N]o: "),
        };
        self.prompting = Some(asked);
    }
}

fn read_lines() -> mpsc::UnboundedReceiver<String> {
    let (typed, lines) = mpsc::unbounded_channel();
    std::thread::spawn(move || io::stdin().lines().map_while(Result::ok).try_for_each(|line| typed.send(line)));
    lines
}

fn read_decision(approval: &Approval, line: &str) -> Option<Decision> {
    let decision = match (approval.kind, line.to_lowercase().as_str()) {
        (_, "") => Decision::Deny,
        (ApprovalKind::Question, _) => Decision::Answer(line.into()),
        (_, "y" | "yes") => Decision::Allow,
        (_, "t" | "task") => Decision::AllowForTask,
        (_, "a" | "always") => Decision::AllowAlways,
        (_, "n" | "no") => Decision::Deny,
        _ => return None,
    };
    approval.accepts(&decision).ok().map(|()| decision)
}
