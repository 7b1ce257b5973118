//! What a model or an outside agent is told, and how its answer is read.

use rhizo_ledger::{commands::Member, rules::json};
use rhizo_schemas::{Error, ErrorCode};
use serde_json::Value;

use crate::{schema::Schema, session::Session};

/// Keeps the prompt's size apart from the mesh's. `mesh.members` lists the rest.
const MAX_LISTED_MEMBERS: usize = 50;

/// The task, as its sender's words.
pub(super) fn task_text(session: &Session) -> Result<String, Error> {
    let job = &session.job;
    let input = json::plain(&session.env.redactor().value(job.input.clone()));
    if job.input.is_null() || input.trim().is_empty() {
        return Err(Error::new(
            ErrorCode::InvalidInput,
            format!("the task is empty; tell `{}` what to do", session.profile.name),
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
pub(super) fn answer(session: &Session, text: &str) -> Result<Value, String> {
    let Some(schema) = &session.job.options.schema else { return Ok(text.into()) };
    let fenced = text.trim().strip_prefix("```").and_then(|rest| rest.strip_suffix("```")?.split_once('\n'));
    let value = json::parse(fenced.map_or(text, |(_, inside)| inside), ErrorCode::InvalidOutput)
        .map_err(|error| error.message)?;
    Schema::raw(schema.clone()).check(&value, "the answer").map(|()| value)
}

/// `shared` is what every agent is told.
pub(super) fn instructions(session: &Session, shared: &str, surroundings: &str, members: &[Member]) -> String {
    let name = session.profile.name.as_str();
    let mut text = format!("You are the agent `{name}`. Your final message is the result of your task.");
    for given in [shared, &session.profile.template.model.instructions, surroundings] {
        if !given.trim().is_empty() {
            text += &format!("\n\n{}", given.trim());
        }
    }
    let others: Vec<&Member> = members.iter().filter(|member| member.name != name).collect();
    if !others.is_empty() {
        text += "\n\nAgents that you can delegate to:";
        for Member { name, description, input, .. } in others.iter().take(MAX_LISTED_MEMBERS) {
            let description = description.split_whitespace().collect::<Vec<_>>().join(" ");
            text += &if description.is_empty() { format!("\n- {name}") } else { format!("\n- {name}: {description}") };
            if let Some(schema) = input {
                text += &format!("\n  Its input must fit: {schema}");
            }
        }
        if others.len() > MAX_LISTED_MEMBERS {
            text += "\n`mesh.members` lists more.";
        }
    }
    text
}
