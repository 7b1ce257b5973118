//! What `run` does with a call that needs a person: prompts, points to another terminal, or denies.

use std::{
    io::{self, IsTerminal, Write},
    sync::Arc,
};

use rhizo_actors::{Node, ports::Approver};
use rhizo_schemas::{Approval, ApprovalKind, Decision, text::clip};
use serde_json::{Value, json};
use tokio::sync::{mpsc, oneshot};

use super::{args::Approvals, inbox, output, progress::Progress};

/// Dropping the sender means that nobody can be asked.
type Asked = (Approval, oneshot::Sender<Decision>);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Mode {
    Prompt,
    Inbox,
    Deny,
}

pub(super) struct Attendant {
    mode: Mode,
    asked: mpsc::UnboundedReceiver<Asked>,
    prompting: Option<Asked>,
    waiting: Vec<oneshot::Sender<Decision>>,
    lines: Option<mpsc::UnboundedReceiver<String>>,
    /// What nobody could be asked about.
    pub(super) denied: Vec<Value>,
}

impl Attendant {
    pub(super) fn new(choice: Option<Approvals>) -> (Self, Arc<Approver>) {
        let mode = match (choice, io::stdin().is_terminal() && io::stderr().is_terminal()) {
            (Some(Approvals::Deny), _) | (None, false) => Mode::Deny,
            (_, true) => Mode::Prompt,
            (Some(Approvals::Ask), false) => Mode::Inbox,
        };
        let (queue, asked) = mpsc::unbounded_channel();
        let approver: Arc<Approver> = Arc::new(move |approval| {
            let (reply, decision) = oneshot::channel();
            let _ = queue.send((approval, reply));
            Box::pin(async { decision.await.ok() })
        });
        (Self { mode, asked, prompting: None, waiting: Vec::new(), lines: None, denied: Vec::new() }, approver)
    }

    pub(super) fn is_prompting(&self) -> bool {
        self.prompting.is_some()
    }

    /// Takes the next step. Safe to cancel.
    pub(super) async fn attend(&mut self, node: &Node, progress: &mut Progress) {
        let Some(((_, reply), lines)) = self.prompting.as_mut().zip(self.lines.as_mut()) else {
            let Some(asked) = self.asked.recv().await else { return std::future::pending().await };
            progress.hide();
            return self.open(asked, node);
        };
        let line = tokio::select! {
            () = reply.closed() => Err(()),
            line = lines.recv() => Ok(line),
        };
        let Some((approval, reply)) = self.prompting.take() else { return };
        match line.map(|line| line.map(|line| read_decision(&approval, line.trim()))) {
            Ok(Some(Some(decision))) => drop(reply.send(decision)),
            Ok(Some(None)) => self.prompt((approval, reply)),
            Ok(None) => {
                self.mode = Mode::Deny;
                self.open((approval, reply), node);
            }
            Err(()) => output::say("\nThat was answered elsewhere, or is no longer wanted."),
        }
    }

    fn open(&mut self, (approval, reply): Asked, node: &Node) {
        let Approval { id, chain, operation, input, review, .. } = &approval;
        let summary = node.mask(review.as_ref().map_or_else(|| input.to_string(), |review| review.command.clone()));
        let call = output::one_line(&format!("{}: {operation} {}", chain.join(" → "), clip(&summary, 300)));
        match self.mode {
            _ if reply.is_closed() => {}
            Mode::Deny => {
                output::warn(&format!("denied, since nobody can be asked (see --approvals): {call}"));
                self.denied
                    .push(json!({ "id": id, "chain": chain, "operation": operation, "summary": clip(&summary, 2000) }));
            }
            Mode::Inbox => {
                output::say(&format!("Waiting for you, as {id:.8} in `rhizo approvals`: {call}"));
                self.waiting.retain(|reply| !reply.is_closed());
                self.waiting.push(reply);
            }
            Mode::Prompt => {
                output::say(&inbox::describe(&approval));
                self.prompt((approval, reply));
            }
        }
    }

    fn prompt(&mut self, asked: Asked) {
        // What was typed before the question was shown is no answer to it.
        let _ = rustix::termios::tcflush(io::stdin(), rustix::termios::QueueSelector::IFlush);
        let lines = self.lines.get_or_insert_with(read_lines);
        while lines.try_recv().is_ok() {}
        let always = if asked.0.accepts(&Decision::AllowAlways).is_ok() { ", [a]lways" } else { "" };
        let _ = match asked.0.kind {
            ApprovalKind::Question => write!(io::stderr(), "Your answer, or nothing to decline: "),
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
