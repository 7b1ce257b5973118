//! An outside agent's run: admitted on an estimate, with the node's inbox, log and tools behind it.

use std::sync::{
    Arc, Mutex,
    atomic::{AtomicU32, Ordering},
};

use async_trait::async_trait;
use rhizo_ledger::{
    commands::{AppendMessage, IsBranch, MembersFor, RaiseReservation, RecordOutsideRun, Wanted},
    rules::transcript::OUTSIDE_MEMENTO,
};
use rhizo_schemas::{Error, ErrorCode, EventKind, Spend, fleet::Dollars, text::clip};
use serde_json::Value;

use super::{
    brief,
    handler::Calls,
    pass::{self, Script},
    surroundings,
    transcript::Transcript,
};
use crate::{
    fleet::OutsideAgent,
    handles::{Assignment, AssignmentHost, Context, Reported},
    ports::{Message, ModelResponse},
    session::{self, Session, extension_hooks},
    sync::lock,
};

const MAX_OUTPUT_BYTES: usize = 16 * 1024;

/// Past so many entries of one run, the log gets no more.
const MAX_OUTPUTS: u32 = 10_000;

struct Run {
    session: Arc<Session>,
    reported: Mutex<Reported>,
    calls: AtomicU32,
    outputs: AtomicU32,
}

impl Run {
    fn next_key(&self) -> String {
        format!("outside:{}", self.calls.fetch_add(1, Ordering::Relaxed))
    }
}

#[async_trait]
impl AssignmentHost for Run {
    fn log(&self, text: &str) {
        if text.trim().is_empty() {
            return;
        }
        let earlier = self.outputs.fetch_add(1, Ordering::Relaxed);
        if earlier < MAX_OUTPUTS {
            let text = clip(&self.session.env.redactor().text(text.trim().into()), MAX_OUTPUT_BYTES).into_owned();
            self.session.log(EventKind::OutsideOutput { text });
        }
    }

    async fn confirm(&self, operation: &str, input: Value) -> Result<(), Error> {
        session::confirm(&self.session, self.next_key(), operation, self.session.env.redactor().value(input)).await
    }

    async fn execute(&self, source: String) -> (String, bool) {
        let ended =
            pass::run(&self.session, Script { key: self.next_key(), source, task: None, tool_call: None }).await;
        let shown = ended.show(self.session.limits().output as usize);
        (shown.text, shown.failed)
    }

    fn keep(&self, memento: Value) {
        let message = Message::Assistant(response(String::new(), memento));
        self.session.env.submit(AppendMessage { job: self.session.job.clone(), message });
    }

    fn report(&self, change: Box<dyn FnOnce(&mut Reported) + '_>) {
        let mut reported = lock(&self.reported);
        let before = reported.cost_usd;
        change(&mut reported);
        if let Some(dollars) = reported.cost_usd
            && reported.cost_usd != before
        {
            let nano_usd = Dollars(dollars).nano();
            self.session.env.submit(RaiseReservation { task: self.session.job.task(), nano_usd });
        }
    }
}

pub(super) async fn run(session: &Arc<Session>, program: &dyn OutsideAgent, estimate: Spend) -> Result<Value, Error> {
    let run =
        Arc::new(Run { session: session.clone(), reported: Mutex::default(), calls: 0.into(), outputs: 0.into() });
    let assignment = assign(session, run.clone()).await?;
    session.reserve(Wanted::Run(estimate)).await?;
    let redactor = session.env.redactor();
    let answer = program.run(&assignment).await.map(|text| redactor.text(text)).map_err(|error| redactor.error(error));

    let reported = lock(&run.reported).clone();
    let spend = charge(&reported, estimate);
    let text = answer.clone().unwrap_or_else(|error| format!("(none: {})", error.message));
    let recording = RecordOutsideRun { job: session.job.clone(), spend, answer: response(text, reported.memento) };
    session.env.commit(recording).await?;
    let mut answer = answer?;
    // An answer to a schema has no room for it.
    if !reported.denied.is_empty() && session.job.options.schema.is_none() {
        let denied = redactor.text(reported.denied.join("; "));
        answer += &format!("\n\nNote from Rhizo: this was denied, and not done: {}", clip(&denied, 2000));
    }
    brief::answer(session, answer.trim()).map_err(|problem| {
        let message = format!("the answer of `{}` does not fit the schema: {problem}", session.profile.name);
        Error::new(ErrorCode::InvalidOutput, message)
    })
}

async fn assign(session: &Arc<Session>, run: Arc<Run>) -> Result<Assignment, Error> {
    let task = brief::task_text(session)?;
    let mut members = Vec::new();
    if session.catalog(|_| false).await.authorise("mesh.delegate").is_ok() {
        members = session.env.query(MembersFor(session.profile.id.key)).await?;
    }
    let mut earlier = Transcript::open(session, task.clone()).await?.messages;
    earlier.pop();
    let surroundings = surroundings::describe(session).await;
    // The program's own session has gone on with the other follow-up, which this one must not see.
    let is_branch = session.env.query(IsBranch(session.job.row.session)).await?;
    Ok(Assignment {
        instructions: brief::instructions(session, "", &surroundings, &members)
            + &extension_hooks::prompt_texts(session).await,
        task,
        earlier: earlier.iter().map(as_text).collect(),
        memento: match earlier.last() {
            Some(Message::Assistant(response)) if !is_branch => {
                response.opaque.get(OUTSIDE_MEMENTO).cloned().unwrap_or_default()
            }
            _ => Value::Null,
        },
        folder: session.job.grants.folders.last().cloned().unwrap_or_default(),
        context: Context::new(Calls::unrecorded(session.clone())),
        host: run,
    })
}

fn as_text(message: &Message) -> String {
    match message {
        Message::User { text, .. } => format!("{text}\n\n"),
        Message::Assistant(response) if !response.text.is_empty() => format!("Your answer:\n{}\n\n", response.text),
        _ => String::new(),
    }
}

fn response(text: String, memento: Value) -> ModelResponse {
    let mut response = ModelResponse::text(text);
    response.opaque.insert(OUTSIDE_MEMENTO.into(), memento);
    response
}

/// What a run has reported, and the estimate for what it has not.
fn charge(reported: &Reported, estimate: Spend) -> Spend {
    if !reported.began {
        return Spend::default();
    }
    let (input_tokens, output_tokens) = reported.tokens.unwrap_or((estimate.input_tokens, estimate.output_tokens));
    let nano_usd = reported.cost_usd.map_or(estimate.nano_usd, |dollars| Dollars(dollars).nano());
    Spend { input_tokens, output_tokens, nano_usd, ..estimate }
}
