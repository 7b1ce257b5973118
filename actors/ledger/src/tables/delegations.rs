//! The sender's side of tasks.

use rhizo_schemas::{
    Address, After, Compensation, Digest, Envelope, Error, Identity, Kind, NodeId, Outcome, PublicKey, SessionId,
    Spend, TaskId, TaskReport, Timestamp,
};
use rusqlite::Row;

use super::{
    Db, Sql, Tx,
    mail::damaged,
    sql::{FromRow, Json, column},
};
use crate::{
    defects::{Defect, planted},
    effect::Effect,
    rules::outcome,
};

#[derive(Clone, Debug)]
pub(crate) struct DelegationRow {
    pub(crate) task: TaskId,
    pub(crate) mail: i64,
    pub(crate) sender: PublicKey,
    pub(crate) session: Option<SessionId>,
    pub(crate) recipient: Identity,
    pub(crate) root: TaskId,
    pub(crate) parent: Option<TaskId>,
    pub(crate) deadline: Timestamp,
    pub(crate) accepted: bool,
    pub(crate) outcome: Option<Outcome>,
    pub(crate) reply: Option<i64>,
    pub(crate) error: Option<Error>,
    pub(crate) spend: Option<Spend>,
}

impl DelegationRow {
    pub(crate) fn reply_to(&self, here: NodeId) -> Address {
        Address { member: Identity { node: here, key: self.sender }, session: self.session }
    }

    /// Whether this mail is the one that opened the task, as the row has it.
    pub(crate) fn is_request(&self, mail: &Envelope) -> bool {
        (mail.task, mail.kind, mail.sender.key, mail.recipient.member, mail.expires)
            == (self.task, Kind::Task, self.sender, self.recipient, self.deadline)
    }

    /// Whether this mail is a reply to the task, with the row's outcome, from someone who could give it.
    pub(crate) fn is_reply(&self, mail: &Envelope) -> bool {
        let is_given_up = mail.sender.is_node() && mail.kind == Kind::Reply(Outcome::Undeliverable);
        mail.task == self.task
            && Some(mail.kind) == self.outcome.map(Kind::Reply)
            && (mail.sender == self.recipient || is_given_up)
    }

    pub(crate) fn disagrees_with(&self, what: &str) -> Error {
        damaged(format!("the record of task {} disagrees with its {what}", self.task))
    }
}

/// Selects a [`DelegationRow`], given the rest of the statement.
macro_rules! select_delegations {
    ($rest:literal) => {
        concat!(
            "SELECT task, mail, sender, session, recipient_node, recipient, root, parent, deadline, accepted, outcome,
                    reply, error, spend FROM delegations ",
            $rest
        )
    };
}
pub(crate) use select_delegations;

impl FromRow for DelegationRow {
    fn from_row(row: &Row<'_>) -> Sql<Self> {
        Ok(Self {
            task: column(row, 0)?,
            mail: column(row, 1)?,
            sender: column(row, 2)?,
            session: column(row, 3)?,
            recipient: Identity { node: column(row, 4)?, key: column(row, 5)? },
            root: column(row, 6)?,
            parent: column(row, 7)?,
            deadline: column(row, 8)?,
            accepted: column(row, 9)?,
            outcome: column(row, 10)?,
            reply: column(row, 11)?,
            error: column::<Option<Json<Error>>>(row, 12)?.map(|error| error.0),
            spend: column::<Option<Json<Spend>>>(row, 13)?.map(|spend| spend.0),
        })
    }
}

/// What decided a task's outcome.
pub(crate) enum Settlement<'a> {
    Reply(i64),
    Sender(&'a Error),
}

/// Keeps the keys that a sender chooses apart from those that the runtime makes up.
pub(crate) fn operator_key(key: &str) -> String {
    format!("id:{key}")
}

/// What makes sending a task or note idempotent.
#[derive(Clone, Debug)]
pub(crate) struct RequestKey {
    /// The job that sends it, or none for the operator.
    pub(crate) scope: Option<TaskId>,
    pub(crate) key: String,
    pub(crate) fingerprint: Digest,
}

impl Db<'_> {
    pub(crate) fn delegation(&self, task: TaskId) -> Sql<Option<DelegationRow>> {
        self.first(select_delegations!("WHERE task = ?"), &[&task])
    }

    pub(crate) fn first_open_child(&self, parent: TaskId) -> Sql<Option<DelegationRow>> {
        self.first(select_delegations!("WHERE parent = ? AND outcome IS NULL LIMIT 1"), &[&parent])
    }

    /// The tasks that an open job has sent: the open ones first, and then the latest.
    pub(crate) fn children_of(&self, parent: TaskId, most: u32) -> Sql<Vec<DelegationRow>> {
        let sql = select_delegations!(
            "JOIN requests USING (task) WHERE scope = ? ORDER BY outcome IS NOT NULL, mail DESC LIMIT ?"
        );
        self.all(sql, &[&parent, &most])
    }

    /// The open tasks sent to this member or, if it is a node, to any of its members.
    pub(crate) fn open_delegations_to(&self, to: Identity) -> Sql<Vec<TaskId>> {
        let sql = "SELECT task FROM delegations INDEXED BY open_delegations_by_deadline
                   WHERE outcome IS NULL AND recipient_node = ?1 AND ?2 IN (recipient, recipient_node)";
        self.all(sql, &[&to.node, &to.key])
    }

    /// The fingerprint and task of an earlier request with this key.
    pub(crate) fn request(&self, scope: Option<TaskId>, key: &str) -> Sql<Option<(Digest, TaskId)>> {
        self.first("SELECT fingerprint, task FROM requests WHERE scope = coalesce(?, x'') AND key = ?", &[&scope, &key])
    }
}

impl Tx<'_> {
    pub(crate) fn delegation(&self, task: TaskId) -> Sql<Option<DelegationRow>> {
        self.memory.memo.delegations.get_or_read(task, || self.db.delegation(task))
    }

    pub(crate) fn store_request(&self, request: &RequestKey, task: TaskId) -> Sql<()> {
        let sql = "INSERT INTO requests (scope, key, fingerprint, task)
                   VALUES (coalesce(?, x''), ?, ?, ?)";
        self.run(sql, &[&request.scope, &request.key, &request.fingerprint, &task]).map(drop)
    }

    pub(crate) fn insert_delegation(&mut self, mail: &Envelope, seq: i64) -> Sql<()> {
        let to = mail.recipient.member;
        let sent = DelegationRow {
            task: mail.task,
            mail: seq,
            sender: mail.sender.key,
            session: mail.reply_to.and_then(|reply| reply.session),
            recipient: to,
            root: mail.root(),
            parent: mail.parent(),
            deadline: mail.expires,
            accepted: to.node == self.settings.node,
            outcome: None,
            reply: None,
            error: None,
            spend: None,
        };
        let DelegationRow { task, sender, session, root, parent, deadline, accepted, .. } = &sent;
        self.run(
            "INSERT INTO delegations (task, mail, sender, session, recipient_node, recipient, root, parent, deadline, accepted)
             VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            &[task, &seq, sender, session, &to.node, &to.key, root, parent, deadline, accepted],
        )?;
        self.memory.memo.delegations.set(mail.task, Some(sent));
        self.emit(Effect::Deadline(mail.expires));
        Ok(())
    }

    /// Of those past their deadline, the one sent first: a parent comes before its children.
    pub(crate) fn first_overdue_delegation(&self) -> Sql<Option<DelegationRow>> {
        let sql = select_delegations!("WHERE outcome IS NULL AND deadline <= ? ORDER BY deadline, mail LIMIT 1");
        self.first(sql, &[&self.now])
    }

    pub(crate) fn store_session_key(&self, task: TaskId, key: &str) -> Sql<()> {
        self.run("UPDATE delegations SET session_key = ? WHERE task = ?", &[&key, &task]).map(drop)
    }

    /// The latest task that a sender has sent under a session's key, and that the other node has yet to accept.
    pub(crate) fn last_unaccepted(&self, sender: PublicKey, recipient: PublicKey, key: &str) -> Sql<Option<After>> {
        let sql = "SELECT id, deadline FROM delegations JOIN mail ON seq = mail
                   WHERE session_key = ? AND delegations.sender = ? AND recipient = ? AND NOT accepted AND outcome IS NULL
                   ORDER BY mail DESC LIMIT 1";
        Ok(self.first(sql, &[&key, &sender, &recipient])?.map(|(mail, expires)| After { mail, expires }))
    }

    /// Keeps how a task's compensations have ended, by the first reply that says so.
    pub(crate) fn store_compensations(&self, task: TaskId, ended: &[Compensation]) -> Sql<()> {
        let sql = "UPDATE delegations SET compensations = ? WHERE task = ? AND compensations IS NULL";
        self.run(sql, &[&Json(ended), &task]).map(drop)
    }

    pub(crate) fn mark_accepted(&self, task: TaskId) -> Sql<()> {
        self.memory.memo.delegations.change(&task, |sent| sent.accepted = true);
        self.run("UPDATE delegations SET accepted = 1 WHERE task = ?", &[&task]).map(drop)
    }

    pub(crate) fn store_outcome(&mut self, task: &DelegationRow, outcome: Outcome, by: Settlement<'_>) -> Sql<()> {
        let (reply, error) = match by {
            Settlement::Reply(seq) => (Some(seq), None),
            Settlement::Sender(error) => (None, Some(Json(error))),
        };
        let sql = "UPDATE delegations SET outcome = ?, reply = ?, error = ? WHERE task = ?";
        self.run(sql, &[&outcome, &reply, &error, &task.task])?;
        self.memory.memo.delegations.change(&task.task, |sent| {
            sent.outcome = Some(outcome);
            sent.reply = reply;
            sent.error = error.map(|Json(error)| error.clone());
        });
        self.pending.ended_tasks.push(task.task);
        Ok(())
    }

    pub(crate) fn store_settled_spend(&self, task: TaskId, spend: Spend) -> Sql<()> {
        self.memory.memo.delegations.change(&task, |sent| sent.spend = Some(spend));
        self.run("UPDATE delegations SET spend = ? WHERE task = ?", &[&Json(spend), &task]).map(drop)
    }

    /// The reply that a task's row names, if the row agrees with that and with its request.
    fn reply_of(&self, task: &DelegationRow, seq: i64) -> Sql<Result<Envelope, Error>> {
        // The request says who may reply. A row that this node has just made from it needs no second look.
        if !self.stored_since_start(task.mail) {
            match self.mail(task.mail)? {
                Ok(request) if task.is_request(&request) => {}
                Ok(_) => return Ok(Err(task.disagrees_with("request"))),
                Err(error) => return Ok(Err(error)),
            }
        }
        Ok(match self.mail(seq)? {
            Ok(reply) if !task.is_reply(&reply) && !planted(Defect::AnyReplier) => Err(task.disagrees_with("reply")),
            read => read,
        })
    }

    /// How a task ended, if it has and its compensations on this node have too.
    pub(crate) fn report(&self, task: DelegationRow) -> Sql<Option<TaskReport>> {
        let Some(stored) = task.outcome else { return Ok(None) };
        if stored != Outcome::Completed && self.runner_of(task.task)?.is_some() {
            return Ok(None);
        }
        // The root's account also holds what was spent on notes.
        let spend =
            if task.parent.is_none() { self.account(task.root)?.map(|account| account.spend) } else { task.spend };
        let reply = task.reply.map(|seq| self.reply_of(&task, seq)).transpose()?;
        let named = reply.as_ref().and_then(|reply| outcome::remarks(reply.as_ref().ok()?).branch);
        let (end, branch) = match reply {
            Some(reply) => (reply.and_then(|reply| outcome::of_reply(&reply)), named),
            None => (
                Err(match &task.error {
                    Some(error) if stored != Outcome::Completed => error.clone(),
                    _ => damaged(format!("the reply to task {} is missing", task.task)),
                }),
                self.lease(task.task)?.and_then(|it| it.branch),
            ),
        };
        let outcome = if stored == Outcome::Completed && end.is_err() { Outcome::Failed } else { stored };
        let mut report = TaskReport::new(task.task, outcome, end, spend.unwrap_or_default().into());
        report.branch = branch;
        if stored != Outcome::Completed {
            let ended = self.first("SELECT compensations FROM delegations WHERE task = ?", &[&task.task])?.flatten();
            outcome::add_compensations(&mut report, ended.map(|Json(ended)| ended).unwrap_or_default());
        }
        Ok(Some(report))
    }
}
