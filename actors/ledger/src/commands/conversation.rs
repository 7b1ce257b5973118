//! The conversation of a model or an outside agent.

use std::sync::Arc;

use rhizo_schemas::{
    Error, ErrorCode, EventKind, Message, ModelResponse, Outcome, SessionId, Spend, TaskId, text::clip,
};

use super::{admit::may_continue, spend};
use crate::{
    command::{Command, Query},
    defects::{Defect, planted},
    job::Job,
    rules::{outcome, transcript},
    tables::{Sql, StoredRetries, Tx},
};

/// Loads a job's conversation, or begins it with the task: after an earlier conversation, if the task continues one
/// or is in a keyed session.
pub struct OpenConversation {
    pub job: Arc<Job>,
    /// The task, as the model is to read it.
    pub task: String,
    /// The result for each call that the earlier conversation left without one.
    pub interrupted: String,
}

/// The messages that a model is still sent.
pub struct Conversation {
    /// The number of the first of them, among all that the session has had.
    pub first: u32,
    pub messages: Vec<Message>,
}

impl Command for OpenConversation {
    type Answer = Result<Conversation, Error>;

    fn apply(self, tx: &mut Tx<'_>) -> Sql<Self::Answer> {
        let session = self.job.row.session;
        let (first, messages) = tx.transcript(session)?;
        if !messages.is_empty() {
            return Ok(Ok(Conversation { first, messages }));
        }
        let earlier = match earlier_session(tx, &self.job)? {
            Ok(earlier) => earlier,
            Err(error) => return Ok(Err(error)),
        };
        let mut conversation =
            earlier.map_or(Ok(Conversation { first, messages }), |it| go_on_from(tx, session, it))?;
        let mut own = Vec::new();
        for (_, call) in transcript::unanswered(&conversation.messages).map(|open| open.calls).unwrap_or_default() {
            own.push(Message::tool(call.id, &self.interrupted, true, Vec::new()));
        }
        own.push(Message::user(self.task));
        tx.append_transcript(session, &own)?;
        if let Some(keyed) = self.job.row.keyed_session {
            tx.set_transcript_of_session(keyed, session)?;
        }
        conversation.messages.extend(own);
        Ok(Ok(conversation))
    }
}

/// The session whose conversation a job goes on with, if any.
fn earlier_session(tx: &Tx<'_>, job: &Job) -> Sql<Result<Option<SessionId>, Error>> {
    if let Some(keyed) = job.row.keyed_session {
        // Its successor may have the conversation by now.
        if tx.open_job(job.task())?.is_none() {
            return Ok(Err(outcome::task_has_ended()));
        }
        return tx.transcript_of_session(keyed).map(Ok);
    }
    let Some(task) = job.options.continues else { return Ok(Ok(None)) };
    Ok(match tx.job(task)?.filter(|earlier| may_continue(tx, earlier, job.row.sender.member, job.row.id.agent)) {
        Some(earlier) if !earlier.open => Ok(Some(earlier.session)),
        Some(_) => {
            Err(Error::new(ErrorCode::InvalidInput, format!("task {task} is still open; wait for it, or interrupt it")))
        }
        None => Err(Error::new(
            ErrorCode::UnknownTask,
            format!("this sender has given this agent no task {task} to continue"),
        )),
    })
}

/// Has a session's conversation begin with what an earlier one's model was last sent.
fn go_on_from(tx: &Tx<'_>, session: SessionId, earlier: SessionId) -> Sql<Conversation> {
    let (mut first, messages) = tx.transcript(earlier)?;
    if !messages.is_empty() {
        let last = first + messages.len() as u32 - 1;
        if planted(Defect::CutSharedConversation) {
            first = last;
        }
        tx.store_follow_up(session, earlier, first, last)?;
    }
    Ok(Conversation { first, messages })
}

/// Answers with what a conversation was first told of where it works. A new conversation is told `now`.
pub struct OpenSurroundings {
    pub job: Arc<Job>,
    pub now: String,
}

impl Command for OpenSurroundings {
    type Answer = String;

    fn apply(self, tx: &mut Tx<'_>) -> Sql<String> {
        if let Some(first) = tx.surroundings(self.job.row.session)? {
            return Ok(first);
        }
        let inherited = match tx.earlier_session(self.job.row.session)? {
            Some(earlier) => tx.surroundings(earlier)?,
            None => None,
        };
        let first = inherited.unwrap_or(self.now);
        tx.store_surroundings(self.job.row.session, &first)?;
        Ok(first)
    }
}

/// Adds a message to a job's conversation.
pub struct AppendMessage {
    pub job: Arc<Job>,
    pub message: Message,
}

impl Command for AppendMessage {
    type Answer = ();

    fn apply(self, tx: &mut Tx<'_>) -> Sql<()> {
        // A call that the end of its task cut off has no result. A follow-up marks it as interrupted.
        if matches!(self.message, Message::Tool { .. }) && tx.open_job(self.job.task())?.is_none() {
            return Ok(());
        }
        tx.append_message(self.job.row.session, &self.message, false)
    }
}

/// Moves a job's notices into its conversation, so that each is told once. Answers with the new messages.
pub struct TakeNotices(pub Arc<Job>);

impl Command for TakeNotices {
    type Answer = Vec<Message>;

    fn apply(self, tx: &mut Tx<'_>) -> Sql<Vec<Message>> {
        let told: Vec<Message> = tx.take_notices(self.0.task())?.into_iter().map(Message::user).collect();
        tx.append_transcript(self.0.row.session, &told)?;
        Ok(told)
    }
}

/// Whether a task's model has a note from the operator or an extension that it has yet to read.
pub struct HasUnreadNotes(pub TaskId);

impl Query for HasUnreadNotes {
    type Answer = bool;

    fn read(&self, tx: &Tx<'_>) -> Sql<bool> {
        Ok(tx.unread_notes(self.0)? > 0)
    }
}

/// Has one message stand for all of a job's conversation so far.
pub struct Compact {
    pub job: Arc<Job>,
    pub summary: Message,
}

impl Command for Compact {
    type Answer = ();

    fn apply(self, tx: &mut Tx<'_>) -> Sql<()> {
        // A follow-up may already point to what the summary would replace.
        if tx.open_job(self.job.task())?.is_none() {
            return Ok(());
        }
        tx.append_message(self.job.row.session, &self.summary, true)?;
        tx.log(self.job.row.root, self.job.task(), EventKind::Compacted {})
    }
}

/// Charges a model's response and records it, unless the end of its task has charged it already.
pub struct RecordResponse {
    pub job: Arc<Job>,
    pub model: String,
    /// What the response cost. Without this, it costs what was reserved.
    pub spend: Option<Spend>,
    /// What goes into the conversation. A summary does not.
    pub response: Option<ModelResponse>,
}

impl Command for RecordResponse {
    type Answer = ();

    fn apply(self, tx: &mut Tx<'_>) -> Sql<()> {
        let job = &self.job;
        let Some(spend) = spend::settle(tx, job.task(), self.spend)? else { return Ok(()) };
        let mut calls = Vec::new();
        let mut turn = None;
        if let Some(response) = self.response {
            calls.extend(response.calls.iter().map(|call| clip(&call.name, 200).into_owned()));
            tx.append_message(job.row.session, &Message::Assistant(response), false)?;
            turn = tx.last_place(job.row.session)?;
        }
        let event = EventKind::ModelResponded { usage: spend.into(), model: Some(self.model), calls, turn };
        tx.log(job.row.root, job.task(), event)
    }
}

/// Charges an outside agent's run, and records its answer.
pub struct RecordOutsideRun {
    pub job: Arc<Job>,
    pub spend: Spend,
    pub answer: ModelResponse,
}

impl Command for RecordOutsideRun {
    type Answer = ();

    fn apply(self, tx: &mut Tx<'_>) -> Sql<()> {
        spend::charge_unanswered(tx, self.job.task(), Some(self.spend))?;
        tx.append_message(self.job.row.session, &Message::Assistant(self.answer), false)
    }
}

/// Whether another session goes on with the same conversation as this one.
pub struct IsBranch(pub rhizo_schemas::SessionId);

impl Query for IsBranch {
    type Answer = bool;

    fn read(&self, tx: &Tx<'_>) -> Sql<bool> {
        tx.has_sibling(self.0)
    }
}

/// Stores where a task stands with its models.
pub struct StoreRetries {
    pub task: TaskId,
    pub retries: StoredRetries,
}

impl Command for StoreRetries {
    type Answer = ();

    fn apply(self, tx: &mut Tx<'_>) -> Sql<()> {
        tx.store_retries(self.task, &self.retries)
    }
}

/// Where a task stands with its models, if it has had trouble with one.
pub struct RetriesOf(pub TaskId);

impl Query for RetriesOf {
    type Answer = Option<StoredRetries>;

    fn read(&self, tx: &Tx<'_>) -> Sql<Self::Answer> {
        tx.retries(self.0)
    }
}

/// What a task has set going, which a summary of its conversation must not lose.
pub struct ReadOngoing {
    pub task: TaskId,
    pub most_tasks: u32,
}

/// What [`ReadOngoing`] finds.
pub struct Ongoing {
    /// The open tasks first, and then the latest.
    pub delegated: Vec<Delegated>,
    /// The handles of the processes that are running.
    pub processes: Vec<String>,
}

/// A task that another has sent.
pub struct Delegated {
    pub task: TaskId,
    pub to: String,
    pub outcome: Option<Outcome>,
    /// JSON text.
    pub input: String,
}

impl Query for ReadOngoing {
    type Answer = Ongoing;

    fn read(&self, tx: &Tx<'_>) -> Sql<Ongoing> {
        let mut delegated = Vec::new();
        for sent in tx.children_of(self.task, self.most_tasks)? {
            let input = tx.mail_of(sent.task, sent.mail)?.map(|mail| mail.body).unwrap_or_default();
            delegated.push(Delegated { task: sent.task, to: tx.label(sent.recipient)?, outcome: sent.outcome, input });
        }
        Ok(Ongoing { delegated, processes: tx.running_processes(self.task)? })
    }
}

/// Who was sent a task, and where its work is.
pub struct ReadReplier(pub TaskId);

/// What [`ReadReplier`] finds.
pub struct Replier {
    pub name: String,
    pub branch: Option<String>,
    /// What of the work could not be put on that branch.
    pub unsaved: Option<String>,
}

impl Query for ReadReplier {
    type Answer = Option<Replier>;

    fn read(&self, tx: &Tx<'_>) -> Sql<Option<Replier>> {
        let Some(sent) = tx.delegation(self.0)? else { return Ok(None) };
        let root = sent.root;
        let name = tx.label(sent.recipient)?;
        let branch = tx.report(sent)?.and_then(|report| report.branch);
        let unsaved = if branch.is_some() { tx.unsaved_work(root, self.0)? } else { None };
        Ok(Some(Replier { name, branch, unsaved }))
    }
}
