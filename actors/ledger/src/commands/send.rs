//! Sending tasks and notes.

use std::sync::Arc;

use rhizo_schemas::{
    Address, Budget, Envelope, Error, ErrorCode, Identity, Item, Kind, MailId, Options, Refusal, SecretKey, SessionId,
    TaskId, TaskOptions, Timestamp, Verified, fleet::Limits, text::clip,
};
use serde_json::Value;

use super::{admit, directory, lease, remote_shares, waits};
use crate::{
    command::{Command, Query},
    job::Job,
    rules::{admission::Membership, json, outcome},
    settings::{Heading, Settings},
    tables::{RequestKey, Sql, Tx, operator_key},
};

/// Entries that may wait for one node. Replies and cancels are exempt.
const MAX_BACKLOG: u32 = 100_000;

/// Who sends a request, and what makes the request idempotent.
pub enum Sender {
    /// The operator. Without a key among its options, the request goes by this id.
    Operator(MailId),
    /// A job's session, with the key of the call that sends it.
    Session(Arc<Job>, String),
}

/// A task or note, as its author gave it.
pub struct TaskRequest {
    kind: Kind,
    to: String,
    body: String,
    options: TaskOptions,
    key: RequestKey,
    /// The job whose session sends it, or none for the operator.
    parent: Option<Arc<Job>>,
}

impl TaskRequest {
    pub fn new(sender: Sender, kind: Kind, to: String, input: &Value, options: TaskOptions) -> Self {
        let (parent, key) = match (sender, &options.key) {
            (Sender::Session(job, key), _) => (Some(job), key),
            (Sender::Operator(_), Some(key)) => (None, operator_key(key)),
            (Sender::Operator(id), None) => (None, format!("any:{id}")),
        };
        // A budget is a bound, like a timeout, and does not make it another task.
        let asked = Options { nano_usd: None, ..options.mail.clone() };
        let fingerprint = json::fingerprint(&format!("{to} {}", json::text(&asked)), input);
        let key = RequestKey { scope: parent.as_ref().map(|job| job.task()), key, fingerprint };
        Self { kind, to, body: json::text(input), options, key, parent }
    }

    /// The recipient's name, as it was given.
    pub fn to(&self) -> &str {
        &self.to
    }

    pub fn is_task(&self) -> bool {
        self.kind == Kind::Task
    }

    /// The mail for this request, unsigned. A task expires with the job that sends it, or after the fleet's timeout.
    ///
    /// Its share is the node's own limits. On one node, the root's account says what is left of them.
    pub fn envelope(
        &self,
        settings: &Settings,
        limits: &Limits,
        now: Timestamp,
        from: Identity,
        to: Identity,
    ) -> Envelope {
        let parent = self.parent.as_deref();
        let latest = parent.map_or(now + limits.timeout, |job| job.row.deadline);
        let session = parent.map_or_else(|| SessionId::new(now, settings.random()), |job| job.row.session);
        let mut share = limits.share();
        // The operator's own figure replaces the default one, which nobody chose.
        if parent.is_none() && limits.cost_usd.is_none() {
            share.nano_usd = self.options.mail.nano_usd.or(share.nano_usd);
        }
        let task = TaskId::new(now, settings.random());
        let expires = self.expiry(now, latest);
        Envelope {
            reply_to: if self.is_task() { Some(Address { member: from, session: Some(session) }) } else { None },
            chain: parent.map(|job| job.chain.clone()).unwrap_or_default(),
            budget: Budget::Share(share),
            options: json::text(&self.options.mail),
            body: self.body.clone(),
            ..settings.envelope(now, Heading { kind: self.kind, task, sender: from, recipient: to.into(), expires })
        }
    }

    fn expiry(&self, now: Timestamp, latest: Timestamp) -> Timestamp {
        self.options.timeout.map_or(latest, |timeout| latest.min(now + timeout))
    }
}

/// Signs and commits a task or note, or explains why it was refused. The same request again is answered with the same task.
pub struct SendMail {
    pub from: Identity,
    pub key: Arc<SecretKey>,
    pub request: Arc<TaskRequest>,
    /// The mail for a local agent, signed ahead. It is sent if the request's name still finds that agent.
    pub presigned: Option<Verified<Envelope>>,
}

/// What [`SendMail`] has sent.
#[derive(Debug, PartialEq, Eq)]
pub struct Sent {
    pub task: TaskId,
    /// Who answered to the request's name, unless the request had been sent before.
    pub recipient: Option<Identity>,
}

impl Command for SendMail {
    type Answer = Result<Sent, Error>;

    fn apply(self, tx: &mut Tx<'_>) -> Sql<Self::Answer> {
        let Self { from, key, request, presigned } = self;
        if let Some(decided) = decided(tx, &request)? {
            return Ok(decided.map(|task| Sent { task, recipient: None }));
        }
        let to = match directory::resolve(tx, from, &request.to)? {
            Ok(recipient) => recipient,
            Err(error) => return Ok(Err(error.ran(false))),
        };
        let parent = request.parent.as_deref();
        if let Err(error) = lease::check_given(tx, from, parent, to, &request.options.mail)? {
            return Ok(Err(error.ran(false)));
        }
        if let Err(error) = waits::check_delay(tx, parent.map(|job| job.row.deadline), request.options.timeout) {
            return Ok(Err(error));
        }
        if let Some(mail) = presigned.filter(|mail| mail.recipient.member == to && tx.now < mail.expires) {
            let posted = admit::admit(tx, &mail)?;
            return record(tx, &request, &mail, posted);
        }
        let mut mail = request.envelope(tx.settings, &tx.memory.fleet.limits, tx.now, from, to);
        // A note can outlive its sender's task, so it has as long as their root.
        if !request.is_task()
            && let Some(parent) = parent
            && let Some(root) = tx.job(parent.row.root)?
        {
            mail.expires = request.expiry(tx.now, root.expires.max(parent.row.deadline));
        }
        let posted = if to.node == tx.settings.node {
            send_here(tx, &mail, &key)?
        } else {
            send_away(tx, mail.clone(), &request, &key)?.map(Some)
        };
        record(tx, &request, &mail, posted)
    }
}

/// The task that a job has sent under the key of one of its calls.
pub struct SentUnder {
    pub job: TaskId,
    pub key: String,
}

impl Query for SentUnder {
    type Answer = Option<TaskId>;

    fn read(&self, tx: &Tx<'_>) -> Sql<Option<TaskId>> {
        Ok(tx.request(Some(self.job), &self.key)?.map(|(_, task)| task))
    }
}

/// The name of the member that this task was sent to.
pub struct RecipientOf(pub TaskId);

impl Query for RecipientOf {
    type Answer = Option<String>;

    fn read(&self, tx: &Tx<'_>) -> Sql<Option<String>> {
        tx.delegation(self.0)?.map(|sent| tx.label(sent.recipient)).transpose()
    }
}

fn send_here(tx: &mut Tx<'_>, mail: &Envelope, key: &SecretKey) -> Sql<Result<Option<i64>, Refusal>> {
    match Verified::sign(mail.clone(), key) {
        Ok(signed) => admit::admit(tx, &signed),
        Err(refusal) => {
            admit::log_refusal(tx, Some(mail), refusal)?;
            Ok(Err(refusal))
        }
    }
}

fn record(
    tx: &mut Tx<'_>,
    request: &TaskRequest,
    mail: &Envelope,
    posted: Result<Option<i64>, Refusal>,
) -> Sql<Result<Sent, Error>> {
    match posted {
        Ok(Some(seq)) if request.is_task() => tx.insert_delegation(mail, seq)?,
        Ok(_) => {}
        Err(refusal) => return Ok(Err(admit::account(tx, mail)?.explain(refusal, mail, &request.to))),
    }
    if mail.recipient.member.node != tx.settings.node
        && let Some(key) = &request.options.mail.session
    {
        tx.store_session_key(mail.task, key)?;
    }
    tx.store_request(&request.key, mail.task)?;
    if request.options.never_asks {
        tx.store_unattended(mail.root(), true)?;
    }
    Ok(Ok(Sent { task: mail.task, recipient: Some(mail.recipient.member) }))
}

/// The answer to a request that must not be sent now: its key has been used, or its job has ended.
fn decided(tx: &Tx<'_>, request: &TaskRequest) -> Sql<Option<Result<TaskId, Error>>> {
    let RequestKey { scope, key, fingerprint } = &request.key;
    if let Some((earlier, task)) = tx.request(*scope, key)? {
        let conflict = || {
            let key = clip(key.split_once(':').map_or(key, |(_, typed)| typed), 80);
            let message = format!(
                "the key `{key}` already names task {task}, with another input, recipient or session; use a new key"
            );
            Error::new(ErrorCode::KeyConflict, message).ran(false)
        };
        if scope.is_none() && request.kind == Kind::Task && tx.delegation(task)?.is_none() {
            let message = format!("the key was used for task {task}, which has ended and been pruned; use a new key");
            return Ok(Some(Err(Error::new(ErrorCode::KeyConflict, message).ran(false))));
        }
        return Ok(Some(if earlier == *fingerprint { Ok(task) } else { Err(conflict()) }));
    }
    // A child sent now would miss the cancel that its parent's end has already sent out.
    if let Some(parent) = scope
        && tx.open_job(*parent)?.is_none()
    {
        // Its keys went with it, so this may be a request that it has sent before.
        return Ok(Some(Err(outcome::task_has_ended().ran(true))));
    }
    Ok(None)
}

/// Applies the sender's share of the rules to a task or note for another node, and queues it.
fn send_away(tx: &mut Tx<'_>, mut mail: Envelope, request: &TaskRequest, key: &SecretKey) -> Sql<Result<i64, Refusal>> {
    let to = mail.recipient.member;
    if let Some(key) = &request.options.mail.session {
        let after = tx.last_unaccepted(mail.sender.key, to.key, key)?;
        mail.options = json::text(&Options { after, ..request.options.mail.clone() });
    }
    let account = admit::account(tx, &mail)?;
    mail.budget = Budget::Share(account.remaining());
    let account = if tx.membership(to)? != Membership::Current {
        Err(Refusal::WrongRecipient)
    } else if !directory::may_address_remote(tx, mail.sender.key, &request.to, to)? {
        Err(Refusal::NotAddressable)
    } else if tx.backlog(to.node)? >= MAX_BACKLOG {
        Err(Refusal::MailboxFull)
    } else {
        account.with(&mail)
    };
    let share = remote_shares::offer(tx, &mut mail, &request.options.mail)?;
    let (account, signed) = match account.and_then(|account| Ok((account, Verified::sign(mail.clone(), key)?))) {
        Ok(both) => both,
        Err(refusal) => return admit::log_refusal(tx, Some(&mail), refusal).map(|()| Err(refusal)),
    };
    tx.store_account(mail.root(), &account)?;
    remote_shares::set_aside(tx, &mail, &share)?;
    admit::log_opened(tx, &mail)?;
    queue(tx, &signed).map(Ok)
}

/// Signs inside the transaction, for mail that could not be signed ahead.
pub(super) fn sign(tx: &mut Tx<'_>, mail: &Envelope) -> Sql<Result<Verified<Envelope>, Refusal>> {
    let key = if mail.sender.is_node() {
        tx.settings.key.clone()
    } else {
        tx.settings.key.derive(&tx.salt(mail.sender.key)?)
    };
    let signed = Verified::sign(mail.clone(), &key);
    if let Err(refusal) = signed {
        admit::log_refusal(tx, Some(mail), refusal)?;
    }
    Ok(signed)
}

/// Signs and [posts](post) a reply, a cancel or a signal.
pub(super) fn sign_and_post(tx: &mut Tx<'_>, mail: &Envelope) -> Sql<Result<(), Refusal>> {
    match sign(tx, mail)? {
        Ok(signed) => post(tx, &signed),
        Err(refusal) => Ok(Err(refusal)),
    }
}

/// Sends a reply, a cancel or a signal, to this node or another.
pub(super) fn post(tx: &mut Tx<'_>, mail: &Verified<Envelope>) -> Sql<Result<(), Refusal>> {
    let node = mail.recipient.member.node;
    if node == tx.settings.node {
        Ok(admit::admit(tx, mail)?.map(drop))
    } else if tx.membership(Identity::of_node(node))? == Membership::Current {
        queue(tx, mail).map(|_| Ok(()))
    } else {
        Ok(Err(Refusal::WrongRecipient))
    }
}

fn queue(tx: &mut Tx<'_>, mail: &Verified<Envelope>) -> Sql<i64> {
    let task = (mail.kind == Kind::Task).then_some(mail.task);
    tx.enqueue(mail.recipient.member.node, &Item::Mail(mail.signed().clone()), task, mail.expires)?;
    tx.store_mail(mail, None)
}
