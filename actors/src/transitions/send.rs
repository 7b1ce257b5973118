//! Sending tasks and notes.

use std::{sync::Arc, time::Duration};

use rhizo_schemas::{
    Address, Budget, Envelope, Error, ErrorCode, Identity, Item, Kind, Options, Refusal, SecretKey, SessionId, TaskId,
    Timestamp, Verified, text::clip,
};
use serde_json::Value;

use super::{admit, directory, envelope, lease, loans, seal, start::Job};
use crate::{
    env::Env,
    ledger::{Request, Sql, Tx},
    rules::{admission::Standing, json, outcome},
};

/// Entries that may wait for one node. Replies and cancels are exempt.
const MAX_BACKLOG: u32 = 100_000;

/// A task or note, as its author gave it.
pub(crate) struct Letter {
    kind: Kind,
    pub(crate) to: String,
    body: String,
    options: Options,
    timeout: Option<Duration>,
    request: Request,
    /// The job whose session sends it, or none for the operator.
    origin: Option<Arc<Job>>,
    /// Whether to deny all that its tree would put to a person.
    pub(crate) never_asks: bool,
}

impl Letter {
    pub(crate) fn new(
        origin: Option<Arc<Job>>,
        key: String,
        kind: Kind,
        to: String,
        input: &Value,
        options: Options,
    ) -> Self {
        // A budget is a bound, like a timeout, and does not make it another task.
        let asked = Options { nano_usd: None, ..options.clone() };
        let fingerprint = json::fingerprint(&format!("{to} {}", json::text(&asked)), input);
        let request = Request { scope: origin.as_ref().map(|job| job.task()), key, fingerprint };
        Self { kind, to, body: input.to_string(), options, timeout: None, request, origin, never_asks: false }
    }

    pub(crate) fn within(self, timeout: Option<Duration>) -> Self {
        Self { timeout, ..self }
    }

    /// A task's own deadline: that of the job which sends it, or the fleet's timeout.
    fn deadline(&self, env: &Env, now: Timestamp) -> Timestamp {
        self.origin.as_ref().map_or_else(|| now + env.in_force().limits.timeout, |job| job.row.deadline)
    }

    /// Its share is the node's own limits. On one node, the root's account says what is left of them.
    fn envelope(&self, env: &Env, sender: Identity, to: Identity, now: Timestamp, latest: Timestamp) -> Envelope {
        let job = self.origin.as_deref();
        let expires = self.timeout.map_or(latest, |timeout| latest.min(now + timeout));
        let session = job.map_or_else(|| env.id(SessionId::new), |job| job.row.session);
        let limits = env.in_force().limits;
        let mut share = limits.share();
        // The operator's own figure replaces the default one, which nobody chose.
        if job.is_none() && limits.cost_usd.is_none() {
            share.nano_usd = self.options.nano_usd.or(share.nano_usd);
        }
        Envelope {
            reply_to: (self.kind == Kind::Task).then_some(Address { member: sender, session: Some(session) }),
            chain: job.map(|job| job.chain.clone()).unwrap_or_default(),
            budget: Budget::Share(share),
            options: json::text(&self.options),
            body: self.body.clone(),
            ..envelope(env, self.kind, env.id(TaskId::new), sender, to.into(), expires)
        }
    }

    /// The envelope of a task for a known agent of this node, which can be signed off the ledger's thread.
    pub(crate) fn foresee(&self, env: &Env, sender: Identity) -> Option<Envelope> {
        let recipient = env.ledger.memo.agent_named(&self.to).filter(|_| self.kind == Kind::Task)?;
        let now = env.clock.now();
        Some(self.envelope(env, sender, recipient, now, self.deadline(env, now)))
    }
}

/// Commits the mail, or explains why it was refused. What was `foreseen` is sent if its name still finds its recipient.
pub(crate) fn send(
    tx: &mut Tx<'_>,
    (sender, key): (Identity, &SecretKey),
    letter: &Letter,
    foreseen: Option<Verified<Envelope>>,
) -> Sql<Result<TaskId, Error>> {
    if let Some(decided) = decided(tx, letter)? {
        return Ok(decided);
    }
    let recipient = match directory::resolve(tx, sender, &letter.to)? {
        Ok(recipient) => recipient,
        Err(error) => return Ok(Err(error.ran(false))),
    };
    let job = letter.origin.as_deref();
    if let Err(error) = lease::check_given(tx, sender, job, recipient, &letter.options)? {
        return Ok(Err(error.ran(false)));
    }
    if let Some(mail) = foreseen.filter(|mail| mail.recipient.member == recipient && tx.now < mail.expires) {
        let posted = admit::admit(tx, &mail)?;
        return record(tx, letter, &mail, posted);
    }
    // A note can outlive its sender's task, so it has as long as their root.
    let root = job.filter(|_| letter.kind == Kind::Note).map(|job| tx.job(job.row.root)).transpose()?.flatten();
    let latest = root.map_or_else(|| letter.deadline(tx.env, tx.now), |root| root.expires);
    let mail = letter.envelope(tx.env, sender, recipient, tx.now, latest);
    let posted = if recipient.node != tx.env.node {
        send_away(tx, mail.clone(), letter, key)?.map(Some)
    } else {
        match seal(tx.env, &mail, key) {
            Ok(sealed) => admit::admit(tx, &sealed)?,
            Err(refusal) => admit::log_refusal(tx, Some(&mail), refusal).map(|()| Err(refusal))?,
        }
    };
    record(tx, letter, &mail, posted)
}

fn record(
    tx: &mut Tx<'_>,
    letter: &Letter,
    mail: &Envelope,
    posted: Result<Option<i64>, Refusal>,
) -> Sql<Result<TaskId, Error>> {
    match posted {
        Ok(Some(seq)) if letter.kind == Kind::Task => tx.insert_delegation(mail, seq)?,
        Ok(_) => {}
        Err(refusal) => return Ok(Err(admit::account(tx, mail)?.explain(refusal, mail, &letter.to))),
    }
    tx.store_request(&letter.request, mail.task)?;
    if letter.never_asks {
        tx.store_unattended(mail.root(), true)?;
    }
    Ok(Ok(mail.task))
}

fn decided(tx: &Tx<'_>, letter: &Letter) -> Sql<Option<Result<TaskId, Error>>> {
    let Request { scope, key, fingerprint } = &letter.request;
    if let Some((earlier, task)) = tx.request(*scope, key)? {
        let conflict = || {
            let key = clip(key.split_once(':').map_or(key, |(_, typed)| typed), 80);
            let message =
                format!("the key `{key}` already names task {task}, with another input or recipient; use a new key");
            Error::new(ErrorCode::KeyConflict, message).ran(false)
        };
        if scope.is_none() && letter.kind == Kind::Task && tx.delegation(task)?.is_none() {
            let message = format!("the key was used for task {task}, which has ended and been pruned; use a new key");
            return Ok(Some(Err(Error::new(ErrorCode::KeyConflict, message).ran(false))));
        }
        return Ok(Some(if earlier == *fingerprint { Ok(task) } else { Err(conflict()) }));
    }
    // A child sent now would miss the cancel that its parent's end has already sent out.
    if let Some(parent) = scope
        && tx.open_job(*parent)?.is_none()
    {
        // Its keys went with it, so this may be a letter that it has sent before.
        return Ok(Some(Err(outcome::task_has_ended().ran(true))));
    }
    Ok(None)
}

/// Applies the sender's share of the rules to a task or note for another node, and queues it.
fn send_away(tx: &mut Tx<'_>, mut mail: Envelope, letter: &Letter, key: &SecretKey) -> Sql<Result<i64, Refusal>> {
    let (to, account) = (mail.recipient.member, admit::account(tx, &mail)?);
    mail.budget = Budget::Share(account.remaining());
    let account = if tx.standing(to)? != Standing::Current {
        Err(Refusal::WrongRecipient)
    } else if !directory::may_address_remote(tx, mail.sender.key, &letter.to, to)? {
        Err(Refusal::NotAddressable)
    } else if tx.backlog(to.node)? >= MAX_BACKLOG {
        Err(Refusal::MailboxFull)
    } else {
        account.with(&mail)
    };
    let loan = loans::offer(tx, &mut mail, &letter.options)?;
    let (account, sealed) = match account.and_then(|account| Ok((account, seal(tx.env, &mail, key)?))) {
        Ok(both) => both,
        Err(refusal) => return admit::log_refusal(tx, Some(&mail), refusal).map(|()| Err(refusal)),
    };
    tx.store_account(mail.root(), &account)?;
    loans::make(tx, &mail, &loan)?;
    admit::log_opened(tx, &mail)?;
    queue(tx, &sealed).map(Ok)
}

/// Sends a reply or a cancel, to this node or another.
pub(crate) fn post(tx: &mut Tx<'_>, mail: &Verified<Envelope>) -> Sql<()> {
    let node = mail.recipient.member.node;
    if node == tx.env.node {
        admit::admit(tx, mail).map(drop)
    } else if tx.standing(Identity::of_node(node))? == Standing::Current {
        queue(tx, mail).map(drop)
    } else {
        Ok(())
    }
}

fn queue(tx: &mut Tx<'_>, mail: &Verified<Envelope>) -> Sql<i64> {
    let task = (mail.kind == Kind::Task).then_some(mail.task);
    tx.enqueue(mail.recipient.member.node, &Item::Mail(mail.signed().clone()), task, mail.expires)?;
    tx.store_mail(mail, None)
}
