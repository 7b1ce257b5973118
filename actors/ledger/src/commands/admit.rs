//! Letting mail take effect on this node.

use std::time::Duration;

use rhizo_schemas::{
    Budget, Digest, Envelope, Error, ErrorCode, EventKind, Identity, Kind, Outcome, PublicKey, Refusal, TaskId,
    Verified, text::clip,
};

use super::{
    approve, directory,
    end::{self, Ending},
    keyed_sessions, lease, remote_shares, rollback, signals,
};
use crate::{
    defects::{Defect, planted},
    job::JobRow,
    rules::{
        admission::{self, Admission, Facts, Membership, Parties, Seen},
        budget::Account,
        json,
    },
    tables::{AgentRow, Placement, Sql, Tx},
};

/// How far ahead of this node's clock a sender's may be, and still be taken to show the same time.
const MAX_SKEW: Duration = Duration::from_secs(60 * 60);

/// How many unexpired cancels of one other node may have found no open task.
const MAX_STRAY_CANCELS: u32 = 1000;

/// Admits mail, and returns its number unless it is a repeat. A refusal is logged and changes nothing else.
pub(super) fn admit(tx: &mut Tx<'_>, mail: &Verified<Envelope>) -> Sql<Result<Option<i64>, Refusal>> {
    let recipient = mail.recipient.member;
    let opens_work = matches!(mail.kind, Kind::Task | Kind::Note);
    let agent = if opens_work && recipient.node == tx.settings.node { tx.agent(recipient.key)? } else { None };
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
                if is_late && mail.sender.node != tx.settings.node {
                    // Nobody will read it, and another node can send any number.
                    keep_only_hash(tx, seq, mail)?;
                }
                Ok(seq)
            }
            Kind::Signal => signals::take(tx, mail)?,
            _ => take_cancel(tx, mail)?,
        },
        (Err(refusal), _) => Err(refusal),
    };
    if let Err(refusal) = admitted {
        // Its sender will be told that it never ran, so a delayed copy must not get in under new settings.
        // And the mail that follows it must not wait for it.
        let is_remembered = opens_work || mail.kind == Kind::Signal;
        let first_from_member = matches!(facts.seen, Seen::Never) && facts.sender == Membership::Current;
        if is_remembered && first_from_member && !refusal.is_temporary() && mail.sender.node != tx.settings.node {
            let seq = tx.store_mail(mail, Some(refusal))?;
            // Its hash is enough for that, however large it is and however far off its expiry.
            keep_only_hash(tx, seq, mail)?;
        }
        log_refusal(tx, Some(mail), refusal)?;
    }
    Ok(admitted.map(Some))
}

/// Keeps of a stored mail only what tells a copy of it from new mail, until it expires.
pub(super) fn keep_only_hash(tx: &Tx<'_>, seq: i64, mail: &Verified<Envelope>) -> Sql<()> {
    tx.prune_mail(seq, Digest::of(&[&mail.signed().bytes]), mail.expires)
}

pub(super) fn log_refusal(tx: &mut Tx<'_>, mail: Option<&Envelope>, reason: Refusal) -> Sql<()> {
    // Only this node's own mail is believed about the tree that it belongs to.
    let event = EventKind::MailRefused { mail: mail.map(|mail| mail.id), reason };
    match mail.filter(|mail| mail.sender.node == tx.settings.node) {
        Some(own) => tx.log_about(own.parent().map(|parent| (own.root(), parent)), event),
        None => super::nodes::log_refusal(tx, event),
    }
}

fn gather(tx: &Tx<'_>, mail: &Verified<Envelope>, agent: Option<&AgentRow>) -> Sql<Facts> {
    let here = tx.settings.node;
    let recipient = mail.recipient.member;
    let hosted = match mail.kind {
        Kind::Task | Kind::Note => agent.is_some(),
        _ => recipient.node == here && !recipient.is_node() && tx.membership(recipient)? == Membership::Current,
    };
    let local = |key| Identity { node: here, key };
    Ok(Facts {
        now: tx.now,
        is_stale: mail.sender.node != here && is_stale(tx, mail)?,
        has_overtaken: mail.sender.node != here && has_overtaken(tx, mail)?,
        operator: tx.settings.operator,
        hosted,
        seen: tx.seen(mail)?,
        sender: tx.membership(mail.sender)?,
        may_address: agent.map_or(Ok(false), |agent| directory::may_address(tx, mail.sender, agent))?,
        sent: tx.delegation(mail.task)?.map(|task| Parties { from: task.reply_to(here), to: task.recipient }),
        held: tx.job(mail.task)?.map(|job| Parties { from: job.sender, to: local(job.id.agent) }),
    })
}

fn has_overtaken(tx: &Tx<'_>, mail: &Envelope) -> Sql<bool> {
    let Some(earlier) = admission::predecessor(mail) else { return Ok(false) };
    Ok(tx.now < earlier.expires && !tx.has_arrived(earlier.mail, mail.sender.key)?)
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
pub(super) fn account(tx: &Tx<'_>, mail: &Envelope) -> Sql<Account> {
    let own = tx.fleet().limits.share();
    let share = match mail.budget {
        Budget::Share(share) if mail.sender == tx.settings.operator => share,
        Budget::Share(share) => share.clamp_to(own),
        _ => own,
    };
    Ok(tx.account(mail.root())?.unwrap_or(Account::new(share)))
}

/// Turns a task or note into a job, if the limits leave room.
fn open(tx: &mut Tx<'_>, mail: &Verified<Envelope>, agent: &AgentRow) -> Sql<Result<i64, Refusal>> {
    let key = agent.member.id.key;
    let root = mail.root();
    let is_remote = mail.sender.node != tx.settings.node;
    let limits = tx.fleet().limits_of(&agent.template);
    let account = match account(tx, mail)?.with(mail) {
        Ok(account) => account,
        Err(refusal) => return Ok(Err(refusal)),
    };
    let mut options = admission::options(mail).unwrap_or_default();
    let seat = match options.session.take().map(|key| keyed_sessions::find_seat(tx, mail, key)).transpose()? {
        Some(Ok(seat)) => Some(seat),
        Some(Err(refusal)) => return Ok(Err(refusal)),
        None => None,
    };
    if tx.count_open_jobs(key)? >= limits.mailbox {
        return Ok(Err(Refusal::MailboxFull));
    }
    if is_remote && !tx.settings.works_on_all && !is_asked_for(tx, root)? {
        tx.hold(root)?;
    }

    let seq = tx.store_mail(mail, None)?;
    tx.store_account(root, &account)?;
    if !tx.settings.ceiling.is_empty() {
        tx.store_ceiling(root, &tx.settings.ceiling)?;
    }
    log_opened(tx, mail)?;
    let operator = tx.settings.operator;
    if mail.kind == Kind::Note && mail.recipient.member == operator && mail.sender != operator {
        approve::leave_note(tx, mail)?;
    }
    let placement = Placement {
        keyed_session: seat.as_ref().map(|seat| seat.session),
        is_in_line: seat.as_ref().is_some_and(|seat| seat.behind.is_some()),
        compensates: !is_remote && mail.parent().map_or(Ok(false), |parent| tx.compensates(parent))?,
    };
    tx.insert_job(mail, seq, mail.expires.min(tx.now + limits.timeout), placement)?;
    if let Some(seat) = &seat {
        keyed_sessions::take_seat(tx, mail, seat)?;
        // A session stays in one workspace, as a follow-up does.
        options.workspace = options.workspace.or(seat.previous);
    }
    remote_shares::receive(tx, mail, &options)?;
    lease::assign(tx, mail, key, &options)?;

    if options.interrupt
        && let Some(earlier) = options.continues
    {
        interrupt(tx, earlier, mail, agent)?;
    }
    if is_remote {
        let was_cancelled = tx.take_early_cancel(mail.task, mail.sender.key)?;
        if was_cancelled {
            cancel_job(tx, mail)?;
        }
        rollback::hold_arrival(tx, mail)?;
    }
    Ok(Ok(seq))
}

/// Whether this node has begun a tree, or is at work on it.
fn is_asked_for(tx: &Tx<'_>, root: TaskId) -> Sql<bool> {
    Ok(tx.delegation(root)?.is_some() || tx.first_open_job_under(root)?.is_some())
}

/// Cancels the earlier task that a follow-up names, if that is open and the follow-up may continue it.
fn interrupt(tx: &mut Tx<'_>, earlier: TaskId, follow_up: &Envelope, agent: &AgentRow) -> Sql<()> {
    let converses = tx.fleet().templates.get(&agent.template).is_some_and(|template| template.kind.converses());
    if !converses || earlier == follow_up.task {
        return Ok(());
    }
    let Some(earlier) = tx.open_job(earlier)? else { return Ok(()) };
    if !may_continue(tx, &earlier, follow_up.sender, agent.member.id.key) {
        return Ok(());
    }
    let error = Error::new(ErrorCode::Cancelled, format!("the follow-up {} interrupted the task", follow_up.task));
    end::finish(tx, &earlier, Ending::error(Outcome::Cancelled, error.ran(earlier.started)))
}

/// A session is its sender's and the operator's to go on with, and stays with its agent.
pub(super) fn may_continue(tx: &Tx<'_>, earlier: &JobRow, sender: Identity, agent: PublicKey) -> bool {
    earlier.id.agent == agent && (earlier.sender.member == sender || sender == tx.settings.operator)
}

pub(super) fn log_opened(tx: &mut Tx<'_>, mail: &Envelope) -> Sql<()> {
    let from = tx.label(mail.sender)?;
    let to = tx.label(mail.recipient.member)?;
    let parent = mail.parent();
    let kind = if mail.kind == Kind::Note {
        // The operator reads notes in the log, so that gets more of them.
        let length = if mail.recipient.member == tx.settings.operator { 4096 } else { 100 };
        EventKind::NoteOpened { from, to, parent, preview: clip(&json::plain_of(&mail.body), length).into() }
    } else {
        EventKind::TaskOpened { from, to, parent, preview: clip(&mail.body, 100).into() }
    };
    tx.log(mail.root(), mail.task, kind)
}

fn take_cancel(tx: &mut Tx<'_>, mail: &Verified<Envelope>) -> Sql<Result<i64, Refusal>> {
    let node = mail.sender.node;
    if node != tx.settings.node && tx.open_job(mail.task)?.is_none() {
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
