//! A session's conversation. Whatever cut it off, each call has exactly one result before it is sent again.

use std::sync::Arc;

use rhizo_ledger::{
    commands::{AppendMessage, Compact, Conversation, OpenConversation, TakeNotices},
    rules::transcript::{self, order_results},
};
use rhizo_schemas::{Error, ErrorCode};

use super::shown;
use crate::{
    ports::{Message, ToolCall},
    session::Session,
    sync::lock,
};

pub(super) struct Transcript {
    session: Arc<Session>,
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
    pub(super) async fn open(session: &Arc<Session>, task: String) -> Result<Self, Error> {
        let error = Error::new(ErrorCode::Cancelled, "it was interrupted before it gave a result").ran(true);
        let interrupted = shown::failure(&error, usize::MAX).text;
        let opening = OpenConversation { job: session.job.clone(), task, interrupted };
        let Conversation { first, mut messages } = session.env.commit(opening).await??;
        order_results(&mut messages);
        Ok(Self { session: session.clone(), first, messages })
    }

    pub(super) fn unanswered(&self) -> Option<Unanswered> {
        let transcript::Unanswered { response: place, calls } = transcript::unanswered(&self.messages)?;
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
        let message = Message::user(text);
        self.messages.push(message.clone());
        self.session.env.submit(AppendMessage { job: self.session.job.clone(), message });
    }

    /// Tells what the session's calls have found for the model to read, unless the conversation holds it.
    pub(super) fn take_guidance(&mut self) {
        let found = std::mem::take(&mut *lock(&self.session.guidance));
        for (heading, text) in found {
            let redactor = self.session.env.redactor();
            let heading = redactor.text(format!("Note from Rhizo: {heading}\n"));
            let is_told =
                |message: &Message| matches!(message, Message::User { text, .. } if text.starts_with(&heading));
            if !self.messages.iter().any(is_told) {
                self.tell(heading + &redactor.text(text));
            }
        }
    }

    /// Moves the session's notices in, in one commit, so that each is told once.
    pub(super) async fn take_notices(&mut self) -> Result<(), Error> {
        self.messages.extend(self.session.env.commit(TakeNotices(self.session.job.clone())).await?);
        Ok(())
    }

    pub(super) fn replace_with(&mut self, summary: String) {
        let summary = Message::user(summary);
        self.first += self.messages.len() as u32;
        self.messages = vec![summary.clone()];
        self.session.env.submit(Compact { job: self.session.job.clone(), summary });
    }
}
