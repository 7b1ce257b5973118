//! The limits of a tree of tasks, and how a stop is explained.

use rhizo_schemas::{Envelope, Error, Kind, Link, MAX_CHAIN, Refusal, Share, Spend};

use crate::defects::{Defect, planted};

/// What one root may use on this node, and what it has used.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Account {
    pub(crate) share: Share,
    pub(crate) tasks: u32,
    pub(crate) notes: u32,
    pub(crate) agents: u32,
    pub(crate) spend: Spend,
}

impl Account {
    pub(crate) fn new(share: Share) -> Self {
        Self { share, tasks: 0, notes: 0, agents: 0, spend: Spend::default() }
    }

    /// What is left of it.
    pub(crate) fn remaining(&self) -> Share {
        Share {
            depth: self.share.depth,
            tasks: self.share.tasks.saturating_sub(self.tasks),
            notes: self.share.notes.saturating_sub(self.notes),
            agents: self.share.agents.saturating_sub(self.agents),
            requests: self.share.requests.saturating_sub(self.spend.requests),
            tokens: self.share.tokens.saturating_sub(self.spend.tokens()),
            nano_usd: self.share.nano_usd.map(|limit| limit.saturating_sub(self.spend.nano_usd)),
        }
    }

    /// The account after one more task or note. The root itself is free.
    pub(crate) fn with(mut self, mail: &Envelope) -> Result<Self, Refusal> {
        let is_task = mail.kind == Kind::Task;
        if mail.chain.len() > MAX_CHAIN || is_task && depth(mail) > self.share.depth {
            return Err(Refusal::TooDeep);
        }
        if !mail.chain.is_empty() {
            let (used, limit) =
                if is_task { (&mut self.tasks, self.share.tasks) } else { (&mut self.notes, self.share.notes) };
            if *used >= limit && !planted(Defect::NoTaskLimit) {
                return Err(Refusal::TooMany);
            }
            *used += 1;
        }
        Ok(self)
    }

    /// Why a local sender's task or note to `to` was refused.
    pub(crate) fn explain(&self, refusal: Refusal, mail: &Envelope, to: &str) -> Error {
        let Share { depth, tasks, notes, .. } = self.share;
        let reason = match (refusal, mail.kind) {
            (Refusal::TooDeep, _) if mail.chain.len() > MAX_CHAIN => {
                format!("a chain of mail can be at most {MAX_CHAIN} long. Let one of these agents stop answering")
            }
            (Refusal::TooDeep, _) => {
                format!("delegation is limited to a depth of {depth}. Do the work here, or raise `limits.depth`")
            }
            (Refusal::TooMany, Kind::Task) => {
                format!(
                    "this root task has used its {tasks} tasks. Send fewer and larger ones, or raise `limits.tasks`"
                )
            }
            (Refusal::TooMany, _) => {
                format!("this root task has used its {notes} notes. Send fewer, or raise `limits.notes`")
            }
            (Refusal::MailboxFull, _) => "its mailbox is full. Try again later, or raise `limits.mailbox`".into(),
            (Refusal::NotAddressable, _) => {
                "this sender may not address it. `mesh.members` lists those that it may".into()
            }
            (Refusal::OwnSession, _) => format!("{refusal}. Use another `session`, or do the work here"),
            (Refusal::Expired, _) => "its deadline has already passed".into(),
            _ => refusal.to_string(),
        };
        let message = format!("nothing was sent to `{to}`: {reason}. Chain: {}", show_chain(&mail.chain, Some(to)));
        Error::new(refusal.code(), message).ran(false)
    }
}

/// How many delegations lie between the root and this task. Notes do not count.
fn depth(mail: &Envelope) -> u32 {
    let above = mail.chain.iter().skip(1).filter(|link| !link.note).count();
    (above + usize::from(!mail.chain.is_empty())) as u32
}

/// `operator → a → b`, without the middle of a long chain.
pub(crate) fn show_chain(chain: &[Link], next: Option<&str>) -> String {
    const ENDS: usize = 6;
    let mut names: Vec<&str> =
        ["operator"].into_iter().chain(chain.iter().map(|link| link.agent.as_str())).chain(next).collect();
    // An `exec` pass is the operator's own.
    if names.get(1) == Some(&"operator") {
        names.remove(0);
    }
    if names.len() > 2 * ENDS + 1 {
        names.splice(ENDS..names.len() - ENDS, ["…"]);
    }
    names.join(" → ")
}
