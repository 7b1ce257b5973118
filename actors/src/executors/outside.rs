//! An outside agent's run: admitted on an estimate, with the node's inbox, log and tools behind it.

use std::sync::{
    Arc, Mutex,
    atomic::{AtomicU32, Ordering},
};

use rhizo_schemas::{Error, ErrorCode, EventKind, Spend, fleet::Dollars, text::clip};
use serde_json::Value;

use super::handler::Calls;
use super::{brief, pass::Script, surroundings, transcript::Transcript};
use crate::{
    Context,
    calls::Work,
    env::lock,
    ports::{Message, ModelResponse, Outsider, Reported},
    transitions::{
        directory,
        spend::{self, Wanted},
    },
};

const MEMENTO: &str = "outside";
const MAX_OUTPUT_BYTES: usize = 16 * 1024;

/// Past so many entries of one run, the log gets no more.
const MAX_OUTPUTS: u32 = 10_000;

/// One task, as an [`Outsider`] sees it. Clones are of the same run.
#[derive(Clone)]
pub struct Assignment {
    /// What it is told once in a conversation.
    pub instructions: String,
    /// The task, as its sender's words.
    pub task: String,
    /// The conversation that it continues, as text.
    pub earlier: String,
    /// What its last run of that conversation left to go on with.
    pub memento: Value,
    /// Its way to tools and other agents, under its own identity and grants.
    pub context: Context,
    run: Arc<Run>,
}

struct Run {
    work: Arc<Work>,
    reported: Mutex<Reported>,
    calls: AtomicU32,
    outputs: AtomicU32,
}

impl Assignment {
    fn next_key(&self) -> String {
        format!("outside:{}", self.run.calls.fetch_add(1, Ordering::Relaxed))
    }

    /// Its `folder` within the workspace.
    pub fn folder(&self) -> std::path::PathBuf {
        self.run.work.profile.authority.grants.folders.last().cloned().unwrap_or_default()
    }

    /// Puts what it says or does into the log.
    pub fn log(&self, text: &str) {
        let Work { env, job, .. } = &*self.run.work;
        if !text.trim().is_empty() && self.run.outputs.fetch_add(1, Ordering::Relaxed) < MAX_OUTPUTS {
            let text = clip(&env.redactor().text(text.trim().into()), MAX_OUTPUT_BYTES).into_owned();
            let (root, task) = (job.row.root, job.task());
            env.submit(move |tx| tx.log(root, task, EventKind::OutsideOutput { text }));
        }
    }

    /// Asks a person, through the one inbox. `Err` means no.
    pub async fn confirm(&self, operation: &str, input: Value) -> Result<(), Error> {
        let work = &self.run.work;
        work.confirm(self.next_key(), operation, work.env.redactor().value(input)).await
    }

    /// Runs a pass. Returns what a model would be shown of it, and whether it failed.
    pub async fn execute(&self, source: String) -> (String, bool) {
        let work = &self.run.work;
        let ended = work.run_pass(Script { key: self.next_key(), source, task: None, tool_call: None }).await;
        let shown = ended.show(work.limits().output as usize);
        (shown.text, shown.failed)
    }

    /// Stores its memento now, for a follow-up to a run that is cut off.
    pub fn keep(&self, memento: Value) {
        let (mut response, session) = (ModelResponse::default(), self.run.work.job.row.session);
        response.opaque.insert(MEMENTO.into(), memento);
        self.run.work.env.submit(move |tx| tx.append_transcript(session, &[Message::Assistant(response)]));
    }

    /// Adds to what is known of the run. If it is cut off, it is charged the more of these dollars and its estimate.
    pub fn report(&self, change: impl FnOnce(&mut Reported)) {
        let mut reported = lock(&self.run.reported);
        let before = reported.cost_usd;
        change(&mut reported);
        if let Some(dollars) = reported.cost_usd.filter(|_| reported.cost_usd != before) {
            let task = self.context.task();
            self.run.work.env.submit(move |tx| spend::raise(tx, task, Dollars(dollars).nano()));
        }
    }
}

pub(super) async fn run(work: &Arc<Work>, program: &dyn Outsider, estimate: Spend) -> Result<Value, Error> {
    let (task, me) = (brief::task_text(work)?, work.profile.id.key);
    let may_delegate = work.catalog(|_| false).await.authorise("mesh.delegate").is_ok();
    let members = work.env.transact(move |tx| directory::members(tx, me)).await?;
    let messages = Transcript::open(work, task.clone()).await?.messages;
    let before = &messages[..messages.len().saturating_sub(1)];
    let said = |message: &Message| match message {
        Message::User { text } => Some(format!("{text}\n\n")),
        Message::Assistant(response) if response.text.is_empty() => None,
        Message::Assistant(response) => Some(format!("Your answer:\n{}\n\n", response.text)),
        Message::Tool { .. } => None,
    };
    let surroundings = surroundings::describe(work).await;
    let assignment = Assignment {
        instructions: brief::instructions(work, "", &surroundings, if may_delegate { &members } else { &[] })
            + &work.extension_texts(None).await,
        task,
        earlier: before.iter().filter_map(said).collect(),
        memento: match before.last() {
            Some(Message::Assistant(response)) => response.opaque.get(MEMENTO).cloned().unwrap_or_default(),
            _ => Value::Null,
        },
        context: Context::new(work.clone(), Calls::unrecorded(work.clone())),
        run: Arc::new(Run { work: work.clone(), reported: Mutex::default(), calls: 0.into(), outputs: 0.into() }),
    };
    work.reserve(Wanted::Run(estimate)).await?;
    let redactor = work.env.redactor();
    let answer = program.run(&assignment).await.map(|text| redactor.text(text)).map_err(|error| redactor.error(error));

    let Reported { began, tokens, cost_usd, memento } = lock(&assignment.run.reported).clone();
    let (input_tokens, output_tokens) = tokens.unwrap_or((estimate.input_tokens, estimate.output_tokens));
    let nano_usd = cost_usd.map_or(estimate.nano_usd, |dollars| Dollars(dollars).nano());
    let charge = if began { Spend { input_tokens, output_tokens, nano_usd, ..estimate } } else { Spend::default() };
    let mut response = ModelResponse::text(answer.clone().unwrap_or_else(|error| format!("(none: {})", error.message)));
    response.opaque.insert(MEMENTO.into(), memento);
    let (task, session) = (work.job.task(), work.job.row.session);
    let recording = work.env.transact(move |tx| {
        spend::charge_unanswered(tx, task, Some(charge))?;
        tx.append_transcript(session, &[Message::Assistant(response)])
    });
    recording.await?;
    let unfit = |problem| format!("the answer of `{}` does not fit the schema: {problem}", work.profile.name);
    brief::answer(work, &answer?).map_err(|problem| Error::new(ErrorCode::InvalidOutput, unfit(problem)))
}
