//! Replacing a long conversation with a summary. What the runtime knows, it restates itself.

use rhizo_schemas::{Error, TaskId, text::clip};

use super::request::{Asker, BYTES_PER_TOKEN, Failure};
use crate::{
    ledger::{Sql, Tx},
    ports::Message,
};

const ASK: &str = "Summarise the conversation above for yourself, since you will go on from the summary alone. Say what was done and \
    what it showed, what has taken effect and must not be repeated, what is left to do, and any names, paths and ids that you need. \
    Use at most 1,000 words.";

const MAX_RESTATED_TASKS: u32 = 100;

/// A request for a summary that is still too long is halved so many times.
const MAX_HALVINGS: u32 = 4;

/// The one message that is to stand for `messages`.
pub(super) async fn summary(asker: &Asker<'_>, task: &str, messages: &[Message]) -> Result<String, Error> {
    let entries: Vec<String> = messages.iter().map(entry).collect();
    let window = asker.work.profile.template.model.context_window.map(|tokens| tokens as usize * BYTES_PER_TOKEN);
    let mut room = window.map_or(usize::MAX, |bytes| bytes / 2).min(entries.iter().map(String::len).sum());
    let mut halvings = 0..MAX_HALVINGS;
    let summary = loop {
        let mut request =
            asker.request(vec![Message::User { text: format!("{}\n\n{ASK}", fitted(&entries, room)) }], Vec::new());
        request.reasoning = None;
        match asker.ask(&mut request, false).await {
            Ok(response) => break response.text,
            Err(Failure { overflow: true, .. }) if halvings.next().is_some() => room /= 2,
            Err(failure) => return Err(failure.error),
        }
    };
    let (parent, task) = (asker.work.job.task(), clip(task, window.map_or(usize::MAX, |bytes| bytes / 4)));
    let restated = asker.work.env.transact(move |tx| restate(tx, parent)).await?;
    Ok(format!(
        "{task}\n\nNote from Rhizo: the conversation grew too long, and this is your summary of it:\n{}{restated}",
        summary.trim()
    ))
}

fn entry(message: &Message) -> String {
    match message {
        Message::User { text } => format!("[mail]\n{text}"),
        Message::Tool { text, .. } => format!("[result]\n{text}"),
        Message::Assistant(response) => {
            response.calls.iter().fold(format!("[you]\n{}", response.text), |text, call| {
                format!("{text}\n{}({})", call.name, call.arguments)
            })
        }
    }
}

/// Cuts the longest entries first, so that every step keeps a trace.
fn fitted(entries: &[String], room: usize) -> String {
    let mut sizes: Vec<usize> = entries.iter().map(String::len).collect();
    sizes.sort_unstable();
    let (mut left, mut each) = (room, usize::MAX);
    for (place, size) in sizes.iter().enumerate() {
        if size * (sizes.len() - place) > left {
            each = left / (sizes.len() - place);
            break;
        }
        left -= size;
    }
    entries.iter().map(|entry| clip(entry, each)).collect::<Vec<_>>().join("\n\n")
}

fn restate(tx: &Tx<'_>, parent: TaskId) -> Sql<String> {
    let mut text = String::new();
    for (place, sent) in tx.children_of(parent, MAX_RESTATED_TASKS)?.into_iter().enumerate() {
        text += if place == 0 { "\n\nTasks that you have delegated; `mesh.wait` gives each one's result:" } else { "" };
        let state = sent.outcome.map_or("open", |outcome| outcome.as_str());
        let input = tx.mail_of(sent.task, sent.mail)?.map(|mail| tx.env.redactor().text(mail.body)).unwrap_or_default();
        text += &format!("\n- {} to {}, {state}: {}", sent.task, tx.label(sent.recipient)?, clip(&input, 80));
    }
    let running = tx.running_processes(parent)?;
    Ok(if running.is_empty() { text } else { format!("{text}\n\nYour background processes: {}", running.join(", ")) })
}
