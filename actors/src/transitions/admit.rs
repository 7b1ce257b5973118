//! Letting mail take effect on this node.

use std::time::Duration;

use rhizo_schemas::{
    Budget, Digest, Envelope, Error, ErrorCode, EventKind, Identity, Kind, Outcome, PublicKey, Refusal, Verified,
    text::clip,
};
use serde_json::Value;

use super::{
    directory,
    end::{self, Ending},
    lease, loans, rollback,
};
use crate::{
    defects::{Defect, planted},
    ledger::{AgentRow, JobRow, Sql, Tx},
    rules::{
        admission::{self, Admission, Facts, Parties, Seen, Standing},
        budget::Account,
        json,
    },
};

/// How far ahead of this node's clock a sender's may be, and still be taken to show the same time.
const MAX_SKEW: Duration = Duration::from_secs(60 * 60);

/// How many unexpired cancels of one other node may have found no open task.
const MAX_STRAY_CANCELS: u32 = 1000;

/// Admits mail, and returns its number unless it is a repeat. A refusal is logged and changes nothing else.
pub(crate) fn admit(tx: &mut Tx<'_>, mail: &Verified<Envelope>) -> Sql<Result<Option<i64>, Refusal>> {
    let recipient = mail.recipient.member;
    let opens_work = matches!(mail.kind, Kind::Task | Kind::Note);
    let agent = if opens_work && recipient.node == tx.env.node { tx.agent(recipient.key)? } else { None };
    #[cfg(feature = "planted-defects")]
    if planted(Defect::NoDeduplication) {
        tx.forget_mail(mail)?;
    }
    let facts = gather(tx, mail, agent.as_ref())?;
    let admitted = match (admission::judge(mail, &facts), agent) {
        (Ok(Admission::Repeat), _) => return Ok(Ok(None)),
        (Ok(Admission::New), Some(agent)) => open(tx, mail, &agent)?,
        (Ok(Admission::New), None) => match mail.kind {
            Kind::Reply(outcome) => {
                let seq = tx.store_mail(mail, None)?;
                let is_late = tx.delegation(mail.task)?.is_some_and(|task| task.outcome.is_some());
                end::take_reply(tx, mail, seq, outcome)?;
                if is_late && mail.sender.node != tx.env.node {
                    // Nobody will read it, and another node can send any number.
                    keep_only_hash(tx, seq, mail)?;
                }
                Ok(seq)
            }
            _ => take_cancel(tx, mail)?,
        },
        (Err(refusal), _) => Err(refusal),
    };
    if let Err(refusal) = admitted {
        // Its sender will be told that it never ran, so a delayed copy must not get in under new settings.
        let first_from_member = matches!(facts.seen, Seen::Never) && facts.sender == Standing::Current;
        if opens_work && first_from_member && !refusal.is_temporary() && mail.sender.node != tx.env.node {
            let seq = tx.store_mail(mail, Some(refusal))?;
            // Its hash is enough for that, however large it is and however far off its expiry.
            keep_only_hash(tx, seq, mail)?;
        }
        log_refusal(tx, Some(mail), refusal)?;
    }
    Ok(admitted.map(Some))
}

/// Keeps of a stored mail only what tells a copy of it from new mail, until it expires.
fn keep_only_hash(tx: &Tx<'_>, seq: i64, mail: &Verified<Envelope>) -> Sql<()> {
    tx.prune_mail(seq, Digest::of(&[&mail.signed().bytes]), mail.expires)
}

pub(crate) fn log_refusal(tx: &mut Tx<'_>, mail: Option<&Envelope>, reason: Refusal) -> Sql<()> {
    // Only this node's own mail is believed about the tree that it belongs to.
    let event = EventKind::MailRefused { mail: mail.map(|mail| mail.id), reason };
    match mail.filter(|mail| mail.sender.node == tx.env.node) {
        Some(own) => tx.log_about(own.parent().map(|parent| (own.root(), parent)), event),
        None => super::nodes::log_refusal(tx, event),
    }
}

fn gather(tx: &Tx<'_>, mail: &Verified<Envelope>, agent: Option<&AgentRow>) -> Sql<Facts> {
    let (here, recipient) = (tx.env.node, mail.recipient.member);
    let hosted = match mail.kind {
        Kind::Task | Kind::Note => agent.is_some(),
        _ => recipient.node == here && !recipient.is_node() && tx.standing(recipient)? == Standing::Current,
    };
    let local = |key| Identity { node: here, key };
    Ok(Facts {
        now: tx.now,
        is_stale: mail.sender.node != here && is_stale(tx, mail)?,
        operator: tx.env.operator,
        hosted,
        seen: tx.seen(mail)?,
        sender: tx.standing(mail.sender)?,
        may_address: agent.map_or(Ok(false), |agent| directory::may_address(tx, mail.sender, agent))?,
        sent: tx.delegation(mail.task)?.map(|task| Parties { from: task.reply_to(here), to: task.recipient }),
        held: tx.job(mail.task)?.map(|job| Parties { from: job.sender, to: local(job.id.agent) }),
    })
}

/// Whether a mail is old, although a clock that was set back says that it has yet to expire.
fn is_stale(tx: &Tx<'_>, mail: &Envelope) -> Sql<bool> {
    // Its sender agrees with the time that the clock had before, so it may be the present one that is wrong.
    let is_from_future = mail.id.made_at() > tx.now + MAX_SKEW;
    if is_from_future && tx.set_back_from()?.is_some_and(|was| mail.expires <= was) {
        return Ok(true);
    }
    Ok(tx.may_have_forgotten(mail)? && !planted(Defect::TrustCorrectedClock))
}

/// The account of a mail's tree. A new one gets the share that came with it, within this node's limits.
pub(crate) fn account(tx: &Tx<'_>, mail: &Envelope) -> Sql<Account> {
    let own = tx.env.in_force().limits.share();
    let share = match mail.budget {
        Budget::Share(share) if mail.sender == tx.env.operator => share,
        Budget::Share(share) => share.clamp_to(own),
        _ => own,
    };
    Ok(tx.account(mail.root())?.unwrap_or(Account::new(share)))
}

/// Turns a task or note into a job, if the limits leave room.
fn open(tx: &mut Tx<'_>, mail: &Verified<Envelope>, agent: &AgentRow) -> Sql<Result<i64, Refusal>> {
    let limits = tx.env.limits_of(&agent.template);
    let account = match account(tx, mail)?.with(mail) {
        Ok(_) if !tx.claim_room(agent.member.id.key, limits.mailbox)? => return Ok(Err(Refusal::MailboxFull)),
        Ok(account) => account,
        Err(refusal) => return Ok(Err(refusal)),
    };
    let is_asked_for = |root| Sql::Ok(tx.delegation(root)?.is_some() || tx.first_open_job_under(root)?.is_some());
    if mail.sender.node != tx.env.node && !tx.env.works_on_all && !is_asked_for(mail.root())? {
        tx.hold(mail.root())?;
    }
    let seq = tx.store_mail(mail, None)?;
    tx.store_account(mail.root(), &account)?;
    if !tx.env.ceiling.is_empty() {
        tx.store_ceiling(mail.root(), &tx.env.ceiling)?;
    }
    log_opened(tx, mail)?;
    tx.insert_job(mail, seq, mail.expires.min(tx.now + limits.timeout))?;
    let options = admission::options(mail).unwrap_or_default();
    loans::receive(tx, mail, &options)?;
    lease::assign(tx, mail, agent.member.id.key, &options)?;
    let converses = || tx.env.in_force().templates.get(&agent.template).is_some_and(|it| it.converses());
    if let Some(earlier) = options.continues.filter(|earlier| options.interrupt && *earlier != mail.task && converses())
        && let Some(earlier) = tx.open_job(earlier)?.filter(|it| may_continue(tx, it, mail.sender, agent.member.id.key))
    {
        let error = Error::new(ErrorCode::Cancelled, format!("the follow-up {} interrupted the task", mail.task));
        end::finish(tx, &earlier, Ending::error(Outcome::Cancelled, error.ran(earlier.started)))?;
    }
    if mail.sender.node != tx.env.node && tx.take_early_cancel(mail.task, mail.sender.key)? {
        cancel_job(tx, mail)?;
    }
    if mail.sender.node != tx.env.node {
        rollback::hold_arrival(tx, mail)?;
    }
    Ok(Ok(seq))
}

/// A session is its sender's and the operator's to go on with, and stays with its agent.
pub(crate) fn may_continue(tx: &Tx<'_>, earlier: &JobRow, sender: Identity, agent: PublicKey) -> bool {
    earlier.id.agent == agent && (earlier.sender.member == sender || sender == tx.env.operator)
}

pub(crate) fn log_opened(tx: &mut Tx<'_>, mail: &Envelope) -> Sql<()> {
    let (from, to, parent) = (tx.label(mail.sender)?, tx.label(mail.recipient.member)?, mail.parent());
    let kind = if mail.kind == Kind::Note {
        // The log is the operator's only mailbox, so it gets more of a note.
        let length = if mail.recipient.member == tx.env.operator { 4096 } else { 100 };
        let text = serde_json::from_str::<Value>(&mail.body).map(|text| json::plain(&text)).unwrap_or_default();
        EventKind::NoteOpened { from, to, parent, preview: clip(&text, length).into() }
    } else {
        EventKind::TaskOpened { from, to, parent, preview: clip(&mail.body, 100).into() }
    };
    tx.log(mail.root(), mail.task, kind)
}

fn take_cancel(tx: &mut Tx<'_>, mail: &Verified<Envelope>) -> Sql<Result<i64, Refusal>> {
    let node = mail.sender.node;
    if node != tx.env.node && tx.open_job(mail.task)?.is_none() {
        if tx.count_stray_cancels(node)? >= MAX_STRAY_CANCELS {
            // An early cancel is sent again until its task is here. A late one has nothing left to do.
            let is_early = tx.job(mail.task)?.is_none();
            return Ok(Err(if is_early { Refusal::MailboxFull } else { Refusal::TooMany }));
        }
        if !tx.store_stray_cancel(mail)? {
            return Ok(Err(Refusal::IdReused));
        }
    }
    let seq = tx.store_mail(mail, None)?;
    cancel_job(tx, mail).map(|()| Ok(seq))
}

fn cancel_job(tx: &mut Tx<'_>, mail: &Envelope) -> Sql<()> {
    let Some(job) = tx.open_job(mail.task)? else { return Ok(()) };
    let error = Error::new(ErrorCode::Cancelled, format!("`{}` cancelled the task", tx.label(mail.sender)?));
    end::finish(tx, &job, Ending::error(Outcome::Cancelled, error.ran(job.started)))
}
