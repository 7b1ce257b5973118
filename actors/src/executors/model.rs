//! The model loop. Each response is committed before its calls run, so the transcript says where to resume.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use rhizo_schemas::{Error, ErrorCode, EventKind, Spend, text::clip};
use serde_json::Value;

use super::{model_tools, offer::Offer};
use crate::{
    Member,
    calls::Work,
    ledger::{Sql, Tx},
    ports::{Message, Model, ModelError, ModelRequest, ModelResponse, TokenCount},
    rules::json,
    transitions::{directory, start::Job},
};

const MAX_ATTEMPTS: u32 = 6;
const FIRST_RETRY: Duration = Duration::from_millis(500);
const LONGEST_RETRY: Duration = Duration::from_secs(300);

/// Keeps the prompt's size apart from the mesh's. `mesh.members` lists the rest.
const MAX_LISTED_MEMBERS: usize = 50;

/// A rough rule, for providers that report no usage.
const BYTES_PER_TOKEN: usize = 4;
const IMAGE_TOKENS: usize = 1600;

pub(super) async fn run(work: &Arc<Work>, model: &dyn Model) -> Result<Value, Error> {
    let (job, me) = (&work.job, work.profile.id.key);
    let input = json::plain(&work.env.redactor().value(job.input.clone()));
    if job.input.is_null() || input.trim().is_empty() {
        return Err(Error::new(
            ErrorCode::InvalidInput,
            format!("the task is empty; tell `{}` what to do", work.profile.name),
        ));
    }
    let session = job.row.session;
    let (messages, members) =
        work.env.transact(move |tx| Ok((tx.transcript(session)?, directory::members(tx, me)?))).await?;
    let mut offer = Offer::to(work).await;
    let system = instructions(work, if offer.may_delegate { &members } else { &[] });
    let mut request = ModelRequest { system, messages, tools: offer.specs.clone() };
    loop {
        let next = match request.messages.last() {
            None => {
                let kind = if job.row.note { "Note" } else { "Task" };
                vec![Message::User { text: format!("{kind} from {}:\n{input}", job.from) }]
            }
            Some(Message::Assistant(response)) if response.calls.is_empty() => return Ok(response.text.clone().into()),
            Some(Message::Assistant(response)) => {
                let results = model_tools::run(work, &offer, request.messages.len(), &response.calls).await;
                // The calls may have changed the catalogue.
                offer = Offer::to(work).await;
                request.tools.clone_from(&offer.specs);
                results
            }
            Some(_) => {
                request.messages.extend(notices(work).await?);
                let response = ask(work, model, &request).await?;
                request.messages.push(Message::Assistant(response));
                continue;
            }
        };
        request.messages.extend(next.iter().cloned());
        work.env.submit(move |tx| tx.append_transcript(session, &next));
    }
}

/// Moves the session's notices into its transcript, in one commit, so that each is told once.
async fn notices(work: &Work) -> Result<Vec<Message>, Error> {
    let (task, session) = (work.job.task(), work.job.row.session);
    let moving = work.env.transact(move |tx| {
        let told: Vec<Message> = tx.take_notices(task)?.into_iter().map(|text| Message::User { text }).collect();
        tx.append_transcript(session, &told).map(|()| told)
    });
    moving.await
}

fn instructions(work: &Work, members: &[Member]) -> String {
    let name = work.profile.name.as_str();
    let mut text = format!("You are the agent `{name}`. Your final message is the result of your task.");
    let own = work.profile.template.model.instructions.trim();
    if !own.is_empty() {
        text += &format!("\n\n{own}");
    }
    let others: Vec<&Member> = members.iter().filter(|member| member.name != name).collect();
    if !others.is_empty() {
        text += "\n\nAgents that you can delegate to:";
        for Member { name, description } in others.iter().take(MAX_LISTED_MEMBERS) {
            let description = description.split_whitespace().collect::<Vec<_>>().join(" ");
            text += &if description.is_empty() { format!("\n- {name}") } else { format!("\n- {name}: {description}") };
        }
        if others.len() > MAX_LISTED_MEMBERS {
            text += "\n`mesh.members` lists more.";
        }
    }
    text
}

/// One response, with retries. It is in the transcript by the time this returns.
async fn ask(work: &Arc<Work>, model: &dyn Model, request: &ModelRequest) -> Result<ModelResponse, Error> {
    let (env, failed) = (&work.env, |message: String| Error::new(ErrorCode::ModelFailed, message));
    let sent = estimate(request);
    if let Some(window) = work.profile.template.model.context_window.filter(|window| sent > u64::from(*window)) {
        return Err(failed(format!(
            "the conversation, about {sent} tokens, has outgrown the model's {window}; send smaller tasks"
        )));
    }
    let mut attempts = 0;
    loop {
        work.slot.hold().await;
        work.unless_draining().await;
        let job = work.job.clone();
        env.transact(move |tx| admit_request(tx, &job)).await??;
        let error = match unless_cancelled(work, model.respond(request)).await? {
            Ok(response) => match record(work, request, response, sent).await? {
                Some(response) => return Ok(response),
                None => ModelError::temporary("its response was empty"),
            },
            Err(error) => error,
        };
        attempts += 1;
        if !error.temporary || attempts == MAX_ATTEMPTS {
            let times = if attempts > 1 { format!(" {attempts} times") } else { String::new() };
            return Err(failed(format!("the model of `{}` failed{times}: {error}", work.profile.name)));
        }
        let (root, task, reason) = (work.job.row.root, work.job.task(), clip(&error.message, 1024).into_owned());
        env.submit(move |tx| tx.log(root, task, EventKind::ModelRetried { reason }));
        // Jitter keeps the sessions that failed together from returning together.
        let backoff = (FIRST_RETRY * (1 << (attempts - 1))).mul_f64(0.5 + f64::from(env.random::<1>()[0]) / 512.0);
        unless_cancelled(work, tokio::time::sleep(error.retry_after.unwrap_or(backoff).min(LONGEST_RETRY))).await?;
    }
}

async fn unless_cancelled<T>(work: &Work, step: impl Future<Output = T>) -> Result<T, Error> {
    work.cancelled.run_until_cancelled(step).await.ok_or_else(|| Error::new(ErrorCode::Cancelled, "the task has ended"))
}

/// Counts a request before it is sent, if the tree's limits leave room for one.
fn admit_request(tx: &Tx<'_>, job: &Job) -> Sql<Result<(), Error>> {
    let verdict = match (tx.open_job(job.task())?, tx.account(job.row.root)?) {
        (Some(_), Some(account)) => account.admit_request(&job.chain),
        _ => Err(Error::new(ErrorCode::Cancelled, "the task has ended")),
    };
    if verdict.is_ok() {
        charge(tx, job, Spend { requests: 1, ..Spend::default() })?;
    }
    Ok(verdict)
}

fn charge(tx: &Tx<'_>, job: &Job, spend: Spend) -> Sql<()> {
    tx.charge_job(job.task(), spend)?;
    tx.charge_root(job.row.root, spend)
}

/// Charges a response and commits it. An empty one is charged and not kept.
async fn record(
    work: &Work,
    request: &ModelRequest,
    mut response: ModelResponse,
    sent: u64,
) -> Result<Option<ModelResponse>, Error> {
    let mut ids = BTreeSet::new();
    for (index, call) in response.calls.iter_mut().enumerate() {
        if call.id.is_empty() || !ids.insert(call.id.clone()) {
            call.id = format!("call_{}_{index}", request.messages.len());
        }
    }
    let written =
        response.text.len() + response.calls.iter().map(|call| call.name.len() + call.arguments.len()).sum::<usize>();
    let tokens = response.tokens.unwrap_or(TokenCount::new(sent, written.div_ceil(BYTES_PER_TOKEN) as u64));
    let price = work.profile.template.model.price;
    // Dollars per million tokens are thousands of nanodollars per token. Cache reads are priced as input.
    let cost =
        |(input, output)| ((tokens.input as f64 + tokens.cached as f64) * input + tokens.output as f64 * output) * 1e3;
    let nano_usd = price.map_or(0.0, cost).round() as u64;
    let spend = Spend {
        requests: 0,
        input_tokens: tokens.input,
        output_tokens: tokens.output,
        nano_usd,
        unpriced: price.is_none(),
    };
    let kept = (!response.calls.is_empty() || !response.text.trim().is_empty()).then_some(response);
    let job = work.job.clone();
    let recording = work.env.transact(move |tx| {
        charge(tx, &job, spend)?;
        let calls = kept.iter().flat_map(|kept| &kept.calls).map(|call| clip(&call.name, 200).into_owned()).collect();
        tx.log(job.row.root, job.task(), EventKind::ModelResponded { usage: spend.into(), calls })?;
        tx.append_transcript(job.row.session, kept.clone().map(Message::Assistant).as_slice())?;
        Ok(kept)
    });
    recording.await
}

fn estimate(request: &ModelRequest) -> u64 {
    let tools: usize = request.tools.iter().map(|tool| tool.description.len() + tool.schema.to_string().len()).sum();
    let size = |message: &Message| match message {
        Message::Tool { call, text, images, .. } => {
            call.len() + text.len() + images.len() * IMAGE_TOKENS * BYTES_PER_TOKEN
        }
        other => json::text(other).len(),
    };
    (request.system.len() + request.messages.iter().map(size).sum::<usize>() + tools).div_ceil(BYTES_PER_TOKEN) as u64
}
