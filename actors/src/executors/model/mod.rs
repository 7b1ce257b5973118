//! The model loop. Each response is committed before its calls run, so the transcript says where to resume.

mod compact;
mod offer;
mod request;
mod tools;
mod transcript;

use std::sync::Arc;

use rhizo_schemas::{Error, ErrorCode};
use serde_json::Value;

use self::{
    offer::Offer,
    request::{Asker, Failure},
    transcript::Transcript,
};
use crate::{
    Member,
    calls::Work,
    catalog::Schema,
    ports::{Message, Model},
    rules::json,
    transitions::directory,
};

/// Keeps the prompt's size apart from the mesh's. `mesh.members` lists the rest.
const MAX_LISTED_MEMBERS: usize = 50;

/// How often a model is told that its answer does not fit the schema, before its task fails.
const MAX_CORRECTIONS: usize = 2;
const CORRECTION: &str = "Note from Rhizo: that does not fit the schema";

pub(super) async fn run(work: &Arc<Work>, model: &dyn Model) -> Result<Value, Error> {
    let (task, me) = (task_text(work)?, work.profile.id.key);
    let members = work.env.transact(move |tx| directory::members(tx, me)).await?;
    let (mut transcript, mut offer) = (Transcript::open(work, task.clone()).await?, Offer::to(work).await);
    let asker = Asker { work, model, system: instructions(work, if offer.may_delegate { &members } else { &[] }) };
    loop {
        if let Some((turn, calls)) = transcript.unanswered() {
            transcript.add_results(tools::run(work, &offer, turn, calls).await);
            // The calls may have changed the catalogue.
            offer = Offer::to(work).await;
            continue;
        }
        if let Some(Message::Assistant(response)) = transcript.messages.last() {
            let is_correction =
                |message: &&Message| matches!(message, Message::User { text } if text.starts_with(CORRECTION));
            let corrected =
                transcript.messages.iter().rev().take(2 * MAX_CORRECTIONS + 1).filter(is_correction).count();
            match answer(work, &response.text) {
                Ok(result) => return Ok(result),
                Err(problem) if corrected < MAX_CORRECTIONS => {
                    transcript.tell(format!("{CORRECTION}: {problem}. Answer again, with only the JSON."))
                }
                Err(problem) => {
                    return Err(Error::new(
                        ErrorCode::InvalidOutput,
                        format!("the answer of `{}` does not fit the schema: {problem}", work.profile.name),
                    ));
                }
            }
        }
        transcript.take_notices().await?;
        let request = asker.request(transcript.messages.clone(), offer.specs.clone());
        let can_shrink = transcript.messages.len() > 1;
        let asked =
            if can_shrink && request::is_crowded(&request) { None } else { Some(asker.ask(request, true).await) };
        match asked {
            Some(Ok(response)) => transcript.messages.push(Message::Assistant(response)),
            Some(Err(Failure { error, overflow })) if !(overflow && can_shrink) => return Err(error),
            _ => transcript.replace_with(compact::summary(&asker, &task, &transcript.messages).await?),
        }
    }
}

/// The task, as its sender's words.
fn task_text(work: &Work) -> Result<String, Error> {
    let job = &work.job;
    let input = json::plain(&work.env.redactor().value(job.input.clone()));
    if job.input.is_null() || input.trim().is_empty() {
        return Err(Error::new(
            ErrorCode::InvalidInput,
            format!("the task is empty; tell `{}` what to do", work.profile.name),
        ));
    }
    let kind = if job.row.note { "Note" } else { "Task" };
    let form = job
        .options
        .schema
        .as_ref()
        .map(|schema| format!("\n\nYour final message must be only JSON that fits this schema: {schema}"));
    Ok(format!("{kind} from {}:\n{input}{}", job.from, form.unwrap_or_default()))
}

/// A final message as the task's result.
fn answer(work: &Work, text: &str) -> Result<Value, String> {
    let Some(schema) = &work.job.options.schema else { return Ok(text.into()) };
    let fenced = text.trim().strip_prefix("```").and_then(|rest| rest.strip_suffix("```")?.split_once('\n'));
    let value = json::parse(fenced.map_or(text, |(_, inside)| inside), ErrorCode::InvalidOutput)
        .map_err(|error| error.message)?;
    Schema::raw(schema.clone()).check(&value, "the answer").map(|()| value)
}

fn instructions(work: &Work, members: &[Member]) -> String {
    let name = work.profile.name.as_str();
    let mut text = format!("You are the agent `{name}`. Your final message is the result of your task.");
    for given in [&work.env.instructions, &work.profile.template.model.instructions] {
        text.extend(Some(given.trim()).filter(|given| !given.is_empty()).map(|given| format!("\n\n{given}")));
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
