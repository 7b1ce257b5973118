//! A note from the operator ends a model's wait for its delegates, so that the model reads it at once.

use rhizo_ledger::{
    commands::{IsSteered, ReadOngoing},
    rules::transcript::WAIT_ENDED,
};
use rhizo_schemas::{Error, text::clip};

use super::Session;

const MAX_LISTED_TASKS: u32 = 50;

/// Resolves once the session's model has a note from the operator to read.
pub(crate) async fn note_arrives(session: &Session) {
    let task = session.job.task();
    let changes = session.env.writer.signals.waits_changed.hold(task);
    loop {
        let changed = changes.notified();
        if session.env.query(IsSteered(task)).await == Ok(true) {
            return;
        }
        changed.await;
    }
}

/// What a model is told in place of the replies that it was waiting for.
pub(crate) async fn unfinished_business(session: &Session) -> Result<String, Error> {
    let ongoing = session.env.query(ReadOngoing { task: session.job.task(), most_tasks: MAX_LISTED_TASKS }).await?;
    let mut text = format!("{WAIT_ENDED} Your latest tasks:");
    for sent in ongoing.delegated {
        let state = sent.outcome.map_or("still at work", |outcome| outcome.as_str());
        text += &format!("\n- task {} for {}, {state}: {}", sent.task, sent.to, clip(&sent.input, 100));
    }
    text += "\nAct on the note. Take each reply with `mesh.wait`, and do not send a task again. To change a task, cancel it \
             or delegate with `continue` and `interrupt`. Those still at work are cancelled when you give your final answer.";
    Ok(text)
}
