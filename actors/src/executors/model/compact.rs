//! Replacing a long conversation with a summary. What the runtime knows, it restates itself.

use rhizo_ledger::{
    commands::{Delegated, Ongoing, ReadOngoing},
    rules::transcript::EMPTY_RESPONSE,
};
use rhizo_schemas::{Error, text::clip};

use super::{
    model_failed,
    request::{Asker, Failure, Purpose},
    size::BYTES_PER_TOKEN,
};
use crate::{
    ports::{Message, ModelRequest, ModelResponse},
    session::Session,
};

const ASK: &str = "Summarise the conversation above for yourself, since you will go on from the summary alone. Say what was done and \
    what it showed, what has taken effect and must not be repeated, what is left to do, and any names, paths and ids that you need. \
    Use at most 1,000 words, and call no tool.";

const MAX_RESTATED_TASKS: u32 = 100;

/// A request for a summary that is still too long is halved so many times.
const MAX_HALVINGS: u32 = 4;

/// Asks at the end of the conversation as it stands, which the provider has in its cache. If that fails, asks from an outline.
pub(super) async fn in_place(asker: &mut Asker<'_>, request: &mut ModelRequest) -> Result<String, Error> {
    request.schema = None;
    request.messages.push(Message::user(format!("Note from Rhizo: {ASK}")));
    let asked = asker.ask(request, Purpose::Summarise).await;
    request.messages.pop();
    match asked {
        Ok(response) if response.calls.is_empty() && response.cut_at.is_none() && has_words(&response) => {
            Ok(response.text)
        }
        Err(Failure::Final(error)) => Err(error),
        _ => from_outline(asker, &request.messages).await,
    }
}

/// Asks for a summary of a conversation that is too long to be sent, from a shortened copy.
pub(super) async fn from_outline(asker: &mut Asker<'_>, messages: &[Message]) -> Result<String, Error> {
    let entries: Vec<String> = messages.iter().map(entry).collect();
    let mut room = (window_bytes(asker) / 2).min(entries.iter().map(String::len).sum());
    let mut failure = model_failed(asker.session, "gave no summary of its conversation, which has grown too long");
    for _ in 0..=MAX_HALVINGS {
        let text = format!("{}\n\n{ASK}", fitted(&entries, room));
        let mut request = asker.request(vec![Message::user(text)], Vec::new());
        match asker.ask(&mut request, Purpose::Summarise).await {
            Ok(response) if has_words(&response) => return Ok(response.text),
            Ok(_) | Err(Failure::Crowded) => {}
            Err(Failure::Overflow(error)) => failure = error,
            Err(Failure::Final(error)) => return Err(error),
        }
        room /= 2;
    }
    Err(failure)
}

/// The one message that is to stand for the conversation.
pub(super) async fn opening(asker: &Asker<'_>, task: &str, summary: &str) -> Result<String, Error> {
    let restated = restate(asker.session).await?;
    Ok(format!(
        "{}\n\nNote from Rhizo: the conversation grew too long, and this is your summary of it:\n{}{restated}",
        clip(task, window_bytes(asker) / 4),
        summary.trim()
    ))
}

fn has_words(response: &ModelResponse) -> bool {
    !["", EMPTY_RESPONSE].contains(&response.text.trim())
}

fn window_bytes(asker: &Asker<'_>) -> usize {
    asker.models.current().info.context_window.map_or(usize::MAX, |tokens| tokens as usize * BYTES_PER_TOKEN)
}

fn entry(message: &Message) -> String {
    match message {
        Message::User { text, .. } => format!("[mail]\n{text}"),
        Message::Tool { text, .. } => format!("[result]\n{text}"),
        Message::Assistant(response) => {
            response.calls.iter().fold(format!("[you]\n{}", response.text), |text, call| {
                format!("{text}\n{}({})", call.name, call.arguments)
            })
        }
        _ => String::new(),
    }
}

/// Cuts the longest entries first, so that every step keeps a trace.
fn fitted(entries: &[String], room: usize) -> String {
    let mut sizes: Vec<usize> = entries.iter().map(String::len).collect();
    sizes.sort_unstable();
    let mut left = room;
    let mut each = usize::MAX;
    for (place, size) in sizes.iter().enumerate() {
        if size * (sizes.len() - place) > left {
            each = left / (sizes.len() - place);
            break;
        }
        left -= size;
    }
    entries.iter().map(|entry| clip(entry, each)).collect::<Vec<_>>().join("\n\n")
}

async fn restate(session: &Session) -> Result<String, Error> {
    let reading = ReadOngoing { task: session.job.task(), most_tasks: MAX_RESTATED_TASKS };
    let Ongoing { delegated, processes } = session.env.query(reading).await?;
    let mut text = String::new();
    if !delegated.is_empty() {
        text += "\n\nTasks that you have delegated; `mesh.wait` gives each one's result:";
    }
    for Delegated { task, to, outcome, input } in delegated {
        let state = outcome.map_or("open", |outcome| outcome.as_str());
        text += &format!("\n- {task} to {to}, {state}: {}", clip(&session.env.redactor().text(input), 80));
    }
    if !processes.is_empty() {
        text += &format!("\n\nYour background processes: {}", processes.join(", "));
    }
    Ok(text)
}
