//! The model loop. [`Course`] decides each step, and this takes it.
//!
//! Each response is committed before its calls run, so the transcript says where to resume.

mod compact;
mod course;
mod offer;
mod relay;
mod repeats;
mod request;
mod size;
mod tools;
mod waiting;
mod written_call;

use std::sync::Arc;

use rhizo_ledger::commands::{HasUnreadNotes, MembersFor, RetriesOf};
use rhizo_schemas::{Error, ErrorCode, EventKind};
use serde_json::Value;
use tokio::time::Instant;

use self::{
    course::{Course, Step, TAKEOVER},
    offer::Offer,
    request::{Asker, Failure, Purpose, can_shrink},
    waiting::Models,
};
use super::{
    brief::{answer, instructions, task_text},
    surroundings::Surroundings,
    transcript::Transcript,
};
use crate::{
    ports::Message,
    session::{Session, extension_hooks},
};

struct Loop<'a> {
    session: &'a Arc<Session>,
    /// The task, as the model was given it.
    task: String,
    transcript: Transcript,
    course: Course,
    offer: Offer,
    surroundings: Surroundings,
    asker: Asker<'a>,
}

pub(super) async fn run(session: &Arc<Session>) -> Result<Value, Error> {
    let mut this = Loop::open(session).await?;
    loop {
        let has_schema = session.job.options.schema.is_some();
        match this.course.step(&this.offer.specs, has_schema, |text| answer(session, text)) {
            Step::Ask { answer_only } => this.ask(answer_only).await?,
            Step::RunCalls => this.run_calls().await,
            Step::Correct(note) => this.correct(note),
            // A note that the model has not read may change how its task ends.
            Step::Answer(_) | Step::Fail(..) if this.has_unread_notes().await? => this.ask(false).await?,
            Step::Answer(result) if session.extensions.is_empty() => return Ok(result),
            Step::Answer(result) => {
                extension_hooks::settle(session, this.transcript.end(), Ok(&result)).await;
                if !this.has_unread_notes().await? {
                    return Ok(result);
                }
            }
            Step::Fail(code, reason) => this.fall_back(code, &reason)?,
        }
    }
}

/// `reason` ends a sentence about the agent's model.
fn model_failed(session: &Session, reason: &str) -> Error {
    Error::new(ErrorCode::ModelFailed, format!("the model of `{}` {reason}", session.profile.name))
}

impl<'a> Loop<'a> {
    async fn open(session: &'a Arc<Session>) -> Result<Self, Error> {
        let task = task_text(session)?;
        let members = session.env.query(MembersFor(session.profile.id.key)).await?;
        let retries = session.env.query(RetriesOf(session.job.task())).await?;
        let transcript = Transcript::open(session, task.clone()).await?;
        let offer = Offer::to(session).await;
        let surroundings = Surroundings::open(session).await?;
        let members = if offer.may_delegate { &members[..] } else { &[] };
        let system =
            instructions(session, &session.env.fleet().instructions, surroundings.for_system_prompt(), members);
        let system = system + &extension_hooks::prompt_texts(session).await;
        let models = Models::new(session, retries, session.job.row.spend.output_tokens > 0);
        let course = Course::after(&transcript.messages);
        Ok(Self {
            session,
            task,
            transcript,
            course,
            offer,
            surroundings,
            asker: Asker { session, models, system, turn: 0 },
        })
    }

    async fn has_unread_notes(&self) -> Result<bool, Error> {
        self.session.env.query(HasUnreadNotes(self.session.job.task())).await
    }

    async fn run_calls(&mut self) {
        let Some(open) = self.transcript.unanswered() else { return };
        let began = Instant::now();
        let window = self.asker.models.current().info.context_window;
        let results = tools::run(self.session, &self.offer, window, open).await;
        self.course.see_results(&results, began.elapsed());
        self.transcript.add_results(results);
        // The calls may have changed the catalogue.
        self.offer = Offer::to(self.session).await;
    }

    fn correct(&mut self, note: String) {
        self.course.see(&Message::user(note.clone()));
        let event = EventKind::ModelCorrected { note: note.trim_start_matches("Note from Rhizo: ").into() };
        self.session.log(event);
        self.transcript.tell(note);
    }

    /// Hands a conversation that its model cannot mend to a fallback. Without one, the task fails.
    fn fall_back(&mut self, code: ErrorCode, reason: &str) -> Result<(), Error> {
        if !self.asker.models.replace(&format!("it {reason}")) {
            return Err(Error::new(code, model_failed(self.session, reason).message));
        }
        let note = format!("{TAKEOVER}, which {reason}. Go on with the task, and give your final answer whole.");
        self.course.see(&Message::user(note.clone()));
        self.transcript.tell(note);
        Ok(())
    }

    /// Gets the next response, or else summarises a conversation that has grown too long for one.
    async fn ask(&mut self, answer_only: bool) -> Result<(), Error> {
        self.take_news().await?;
        self.asker.turn = self.transcript.end();
        let mut request = self.asker.request(std::mem::take(&mut self.transcript.messages), self.offer.specs.clone());
        // The rest of a cut answer is no JSON by itself.
        if !self.course.is_continuing() {
            request.schema.clone_from(&self.session.job.options.schema);
            request.answer_only = answer_only;
        }
        let summary = match self.asker.ask(&mut request, Purpose::Converse).await {
            Ok(response) => {
                let response = Message::Assistant(response);
                self.course.see(&response);
                self.transcript.messages = request.messages;
                self.transcript.messages.push(response);
                return Ok(());
            }
            Err(Failure::Crowded) => compact::in_place(&mut self.asker, &mut request).await?,
            Err(Failure::Overflow(_)) if can_shrink(&request.messages) => {
                compact::from_outline(&mut self.asker, &request.messages).await?
            }
            Err(Failure::Overflow(error) | Failure::Final(error)) => return Err(error),
        };
        self.transcript.messages = request.messages;
        let opening = compact::opening(&self.asker, &self.task, &summary).await?;
        let handed_on = extension_hooks::handoff_texts(self.session, self.transcript.end()).await;
        self.transcript.replace_with(opening + &handed_on);
        self.course.see_summary();
        Ok(())
    }

    async fn take_news(&mut self) -> Result<(), Error> {
        let known = self.transcript.messages.len();
        if let Some(news) = self.surroundings.news(&self.transcript.messages) {
            self.transcript.tell(news);
        }
        self.transcript.take_guidance();
        self.transcript.take_notices().await?;
        for message in &self.transcript.messages[known..] {
            self.course.see(message);
        }
        Ok(())
    }
}
