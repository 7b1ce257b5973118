//! Mail rules 2 to 9. Rule 1 is the type: only `Verified` mail is judged.

use rhizo_schemas::{
    Address, After, Budget, Envelope, Error, ErrorCode, Identity, Kind, Options, Outcome, Refusal, SignalOptions,
    Timestamp, Verified,
};

use super::json;
use crate::defects::{Defect, planted};

/// A cancel has nothing to say, and one for an unknown task is kept until it expires.
const MAX_CANCEL_TEXT_BYTES: usize = 256;

pub(crate) const MAX_SIGNAL_BYTES: usize = 64 << 10;
const MAX_NAME_BYTES: usize = 256;

/// What the ledger knows that bears on one mail.
#[derive(Debug)]
pub(crate) struct Facts {
    pub(crate) now: Timestamp,
    /// Whether the mail had expired before the clock was set back, and is not to be taken for new.
    pub(crate) is_stale: bool,
    /// Whether the mail must follow another, which has neither arrived nor expired.
    pub(crate) has_overtaken: bool,
    pub(crate) operator: Identity,
    /// Whether the recipient is a current agent of this node.
    pub(crate) hosted: bool,
    pub(crate) seen: Seen,
    pub(crate) sender: Membership,
    pub(crate) may_address: bool,
    /// The task of this id that this node sent.
    pub(crate) sent: Option<Parties>,
    /// The task or note of this id that this node holds.
    pub(crate) held: Option<Parties>,
}

/// Whether this sender has used this mail id.
#[derive(Debug)]
pub(crate) enum Seen {
    Never,
    /// For these very bytes, with this refusal if they were refused.
    Same(Option<Refusal>),
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Membership {
    Unknown,
    Former,
    Current,
}

impl Membership {
    pub(crate) fn check(self) -> Result<(), Refusal> {
        match self {
            Self::Unknown => Err(Refusal::UnknownSender),
            Self::Former => Err(Refusal::FormerSender),
            Self::Current => Ok(()),
        }
    }
}

#[derive(Debug)]
pub(crate) struct Parties {
    pub(crate) from: Address,
    pub(crate) to: Identity,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Admission {
    New,
    /// Acknowledge it, and do nothing.
    Repeat,
}

pub(crate) fn judge(mail: &Verified<Envelope>, facts: &Facts) -> Result<Admission, Refusal> {
    // A repeat gets its first answer, though its recipient may have left and its time run out since.
    match facts.seen {
        Seen::Same(None) => return Ok(Admission::Repeat),
        Seen::Same(Some(refusal)) => return Err(refusal),
        Seen::Other => return Err(Refusal::IdReused),
        Seen::Never => {}
    }
    require(facts.hosted, Refusal::WrongRecipient)?;
    // The sender comes first: only a member's refusal is stored, and so still holds if the clock is set back.
    facts.sender.check()?;
    require(facts.now < mail.expires && !facts.is_stale, Refusal::Expired)?;
    require(!facts.has_overtaken, Refusal::Overtook)?;
    match mail.kind {
        _ if mail.sender.is_node() => judge_system_mail(mail, facts),
        Kind::Task | Kind::Note => judge_work(mail, facts),
        Kind::Reply(_) => {
            require(answered(mail, facts)?.to == mail.sender || planted(Defect::AnyReplier), Refusal::WrongReplier)
        }
        Kind::Cancel => judge_cancel(mail, facts),
        Kind::Signal => judge_signal(mail, facts),
    }?;
    Ok(Admission::New)
}

/// Rules 4 and 5.
fn judge_work(mail: &Envelope, facts: &Facts) -> Result<(), Refusal> {
    let Options { exec, workspace, method, session, continues, compensates, .. } = options(mail)?;
    require(compensates.is_none(), Refusal::Malformed)?;
    if let Some(key) = session {
        require(mail.kind == Kind::Task && continues.is_none() && check_name("", &key).is_ok(), Refusal::Malformed)?;
    }
    require(method.is_none() || mail.sender == facts.operator, Refusal::NotAddressable)?;
    require(workspace.is_none() || mail.sender.node == facts.operator.node, Refusal::NotAddressable)?;
    require(facts.may_address && (!exec || mail.sender == facts.operator), Refusal::NotAddressable)?;
    // The operator reads notes, but has no executor to give a task to.
    require(mail.recipient.member != facts.operator || mail.kind == Kind::Note || exec, Refusal::NotAddressable)?;
    // Each task opens a session of its own, so there is none that this sender could name.
    require(mail.recipient.session.is_none(), Refusal::NotAddressable)?;
    let own = mail.reply_to.is_some_and(|reply| reply.member == mail.sender && reply.session.is_some());
    require(if mail.kind == Kind::Task { own } else { mail.reply_to.is_none() }, Refusal::BadReplyAddress)?;
    require(facts.sent.is_none() && facts.held.is_none(), Refusal::IdReused)
}

/// The task that a reply answers, if its recipient really sent it.
fn answered<'a>(mail: &Envelope, facts: &'a Facts) -> Result<&'a Parties, Refusal> {
    facts.sent.as_ref().filter(|task| task.from == mail.recipient).ok_or(Refusal::UnknownTask)
}

/// Rule 7.
fn judge_system_mail(mail: &Envelope, facts: &Facts) -> Result<(), Refusal> {
    require(mail.kind == Kind::Reply(Outcome::Undeliverable), Refusal::BadSystemMail)?;
    let task = answered(mail, facts)?;
    require([task.from.member.node, task.to.node].contains(&mail.sender.node), Refusal::BadSystemMail)
}

/// Rule 8. A cancel for a task not yet here passes, and binds only a task from the same sender.
fn judge_cancel(mail: &Envelope, facts: &Facts) -> Result<(), Refusal> {
    let Some(task) = &facts.held else { return Ok(()) };
    require(task.to == mail.recipient.member, Refusal::WrongRecipient)?;
    require(mail.sender == task.from.member || mail.sender == facts.operator, Refusal::WrongCanceller)
}

/// Rule 9. A signal from another node follows its task, so a task that is not here will never be.
fn judge_signal(mail: &Envelope, facts: &Facts) -> Result<(), Refusal> {
    let task = facts.held.as_ref().ok_or(Refusal::WrongSignaller)?;
    require(task.to == mail.recipient.member, Refusal::WrongRecipient)?;
    let may_signal = mail.sender == task.from.member || mail.sender == facts.operator;
    require(may_signal || planted(Defect::AnySignaller), Refusal::WrongSignaller)
}

/// Whether the parts fit the kind. Mail from another node is checked before it reaches the ledger.
pub(crate) fn well_formed(mail: &Envelope) -> Result<(), Refusal> {
    let body = json::parse(&mail.body, ErrorCode::InvalidInput).map_err(|_| Refusal::Malformed)?;
    let fits = match (mail.kind, mail.budget) {
        (Kind::Task, Budget::Share(_)) | (Kind::Reply(_), Budget::Settled(_)) => true,
        (Kind::Cancel, Budget::None) => {
            mail.chain.is_empty() && mail.body.len() + mail.options.len() <= MAX_CANCEL_TEXT_BYTES
        }
        (Kind::Note, Budget::Share(_)) => body.is_string(),
        (Kind::Signal, Budget::None) => {
            let is_named = check_name("", &signal_options(mail)?.name).is_ok();
            is_named && mail.chain.is_empty() && mail.body.len() + mail.options.len() <= 2 * MAX_SIGNAL_BYTES
        }
        _ => false,
    };
    require(fits, Refusal::Malformed)
}

pub(crate) fn options(mail: &Envelope) -> Result<Options, Refusal> {
    serde_json::from_str(&mail.options).map_err(|_| Refusal::Malformed)
}

pub(crate) fn signal_options(mail: &Envelope) -> Result<SignalOptions, Refusal> {
    serde_json::from_str(&mail.options).map_err(|_| Refusal::Malformed)
}

/// The mail that this one must follow.
pub(crate) fn predecessor(mail: &Envelope) -> Option<After> {
    match mail.kind {
        Kind::Task => options(mail).ok()?.after,
        Kind::Signal => signal_options(mail).ok()?.after,
        _ => None,
    }
}

/// Bounds a name or a key that a user has chosen. `what` says which, such as "a step's name".
pub fn check_name(what: &str, name: &str) -> Result<(), Error> {
    if (1..=MAX_NAME_BYTES).contains(&name.len()) {
        return Ok(());
    }
    Err(Error::new(ErrorCode::InvalidInput, format!("{what} must be 1 to {MAX_NAME_BYTES} bytes long")).ran(false))
}

fn require(holds: bool, otherwise: Refusal) -> Result<(), Refusal> {
    if holds { Ok(()) } else { Err(otherwise) }
}
