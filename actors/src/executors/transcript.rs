//! A session's conversation. Whatever cut it off, each call has exactly one result before it is sent again.

use std::sync::Arc;

use rhizo_schemas::{Error, ErrorCode, EventKind};

use super::model::shown;
use crate::{
    calls::Work,
    env::lock,
    ledger::{Sql, Tx},
    ports::{Message, ToolCall},
    transitions::{admit::may_continue, start::Job},
};

pub(super) struct Transcript {
    work: Arc<Work>,
    /// The place of the first message in the ledger.
    first: u32,
    pub(super) messages: Vec<Message>,
}

/// The calls of the latest response that have no result.
pub(super) struct Unanswered {
    /// The place of that response.
    pub(super) turn: u32,
    /// Each with its place within the response.
    pub(super) calls: Vec<(usize, ToolCall)>,
    /// The place of the call that was cut off, and the cap on output that cut it.
    pub(super) cut: Option<(usize, u32)>,
}

impl Transcript {
    /// Loads it, or begins it with the task: after an earlier conversation, if the task continues one.
    pub(super) async fn open(work: &Arc<Work>, task: String) -> Result<Self, Error> {
        let job = work.job.clone();
        let loading = work.env.transact(move |tx| match tx.transcript(job.row.session)? {
            (first, messages) if messages.is_empty() => match inherited(tx, &job)? {
                Ok(mut messages) => {
                    messages.push(Message::User { text: task });
                    tx.append_transcript(job.row.session, &messages).map(|()| Ok((first, messages)))
                }
                Err(refusal) => Ok(Err(refusal)),
            },
            stored => Ok(Ok(stored)),
        });
        let (first, mut messages) = loading.await??;
        order_results(&mut messages);
        Ok(Self { work: work.clone(), first, messages })
    }

    pub(super) fn unanswered(&self) -> Option<Unanswered> {
        let (place, calls) = unanswered(&self.messages)?;
        let Message::Assistant(response) = &self.messages[place] else { return None };
        let cut = response.cut_at.map(|cap| (response.calls.len() - 1, cap));
        Some(Unanswered { turn: self.first + place as u32, calls, cut })
    }

    /// The place of the next message.
    pub(super) fn end(&self) -> u32 {
        self.first + self.messages.len() as u32
    }

    /// Each is in the ledger already.
    pub(super) fn add_results(&mut self, results: Vec<Message>) {
        let turn = self.messages.iter().rposition(|message| !matches!(message, Message::Tool { .. })).unwrap_or(0);
        self.messages.extend(results);
        order_results(&mut self.messages[turn..]);
    }

    pub(super) fn tell(&mut self, text: String) {
        let (session, message) = (self.work.job.row.session, Message::User { text });
        self.messages.push(message.clone());
        self.work.env.submit(move |tx| tx.append_transcript(session, &[message]));
    }

    /// Tells what the session's calls have found for the model to read, unless the conversation holds it.
    pub(super) fn take_guidance(&mut self) {
        let found = std::mem::take(&mut *lock(&self.work.guidance));
        for (heading, text) in found {
            let redactor = self.work.env.redactor();
            let heading = redactor.text(format!("Note from Rhizo: {heading}\n"));
            let is_told = |message: &Message| matches!(message, Message::User { text } if text.starts_with(&heading));
            if !self.messages.iter().any(is_told) {
                self.tell(heading + &redactor.text(text));
            }
        }
    }

    /// Moves the session's notices in, in one commit, so that each is told once.
    pub(super) async fn take_notices(&mut self) -> Result<(), Error> {
        let (task, session) = (self.work.job.task(), self.work.job.row.session);
        let moving = self.work.env.transact(move |tx| {
            let told: Vec<Message> = tx.take_notices(task)?.into_iter().map(|text| Message::User { text }).collect();
            tx.append_transcript(session, &told).map(|()| told)
        });
        self.messages.extend(moving.await?);
        Ok(())
    }

    pub(super) fn replace_with(&mut self, summary: String) {
        let (job, message) = (self.work.job.clone(), Message::User { text: summary });
        self.first += self.messages.len() as u32;
        self.messages = vec![message.clone()];
        self.work.env.submit(move |tx| {
            tx.append_message(job.row.session, &message, true)?;
            tx.log(job.row.root, job.task(), EventKind::Compacted {})
        });
    }
}

fn inherited(tx: &Tx<'_>, job: &Job) -> Sql<Result<Vec<Message>, Error>> {
    let Some(task) = job.options.continues else { return Ok(Ok(Vec::new())) };
    let earlier =
        match tx.job(task)?.filter(|earlier| may_continue(tx, earlier, job.row.sender.member, job.row.id.agent)) {
            None => {
                return Ok(Err(Error::new(
                    ErrorCode::UnknownTask,
                    format!("this sender has given this agent no task {task} to continue"),
                )));
            }
            Some(earlier) if earlier.open => {
                return Ok(Err(Error::new(
                    ErrorCode::InvalidInput,
                    format!("task {task} is still open; wait for it, or interrupt it"),
                )));
            }
            Some(earlier) => earlier,
        };
    let (_, mut messages) = tx.transcript(earlier.session)?;
    let error = Error::new(ErrorCode::Cancelled, "it was interrupted before it gave a result").ran(true);
    let interrupted = |(_, call): (usize, ToolCall)| Message::Tool {
        call: call.id,
        text: shown::failure(&error, usize::MAX).text,
        failed: true,
        images: Vec::new(),
    };
    messages.extend(unanswered(&messages).into_iter().flat_map(|(_, calls)| calls).map(interrupted));
    Ok(Ok(messages))
}

fn answers(message: &Message, id: &str) -> bool {
    matches!(message, Message::Tool { call, .. } if call == id)
}

fn unanswered(messages: &[Message]) -> Option<(usize, Vec<(usize, ToolCall)>)> {
    let place = messages.iter().rposition(|message| !matches!(message, Message::Tool { .. }))?;
    let Message::Assistant(response) = &messages[place] else { return None };
    let open = response
        .calls
        .iter()
        .cloned()
        .enumerate()
        .filter(|(_, call)| !messages[place..].iter().any(|it| answers(it, &call.id)));
    Some((place, open.collect::<Vec<_>>())).filter(|(_, open)| !open.is_empty())
}

/// Results are stored as they come. Some APIs match them to their calls only by order.
fn order_results(messages: &mut [Message]) {
    for turn in messages.chunk_by_mut(|_, next| matches!(next, Message::Tool { .. })) {
        if let [Message::Assistant(response), results @ ..] = turn {
            results.sort_by_key(|result| response.calls.iter().position(|call| answers(result, &call.id)));
        }
    }
}
