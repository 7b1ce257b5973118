//! What a model or an outside agent is told of where it works.

use std::sync::Arc;

use rhizo_ledger::commands::OpenSurroundings;
use rhizo_schemas::{Error, fleet::Access};

use crate::{
    fleet::{Executor, Workplace},
    ports::Message,
    session::Session,
};

const CHANGED: &str = "Note from Rhizo: since this conversation began, where you work has changed.";

/// The facts as they were when a conversation began, and as they are now.
///
/// The system prompt keeps the first, so that caches and signed reasoning stay valid. A change arrives as a note.
pub(super) struct Surroundings {
    first: String,
    now: String,
}

impl Surroundings {
    pub(super) async fn open(session: &Arc<Session>) -> Result<Self, Error> {
        let now = describe(session).await;
        let first = session.env.commit(OpenSurroundings { job: session.job.clone(), now: now.clone() }).await?;
        Ok(Self { first, now })
    }

    pub(super) fn for_system_prompt(&self) -> &str {
        &self.first
    }

    /// A note of what has changed, unless the conversation has it already.
    pub(super) fn news(&self, messages: &[Message]) -> Option<String> {
        let told = messages.iter().rev().find_map(|message| match message {
            Message::User { text, .. } if text.starts_with(CHANGED) => Some(text),
            _ => None,
        });
        let mut note = CHANGED.to_owned();
        for (heading, text, other) in [("Now:", &self.now, &self.first), ("No longer true:", &self.first, &self.now)] {
            let lines: Vec<&str> = text.lines().filter(|line| other.lines().all(|known| known != *line)).collect();
            if !lines.is_empty() {
                note += &format!("\n{heading}\n{}", lines.join("\n"));
            }
        }
        if note == CHANGED {
            told?;
            note += " It is now again as your instructions say.";
        }
        (told != Some(&note)).then_some(note)
    }
}

/// The date, and what each module says of itself to this agent. One fact stands on each line.
pub(super) async fn describe(session: &Session) -> String {
    let catalog = session.catalog(|_| false).await;
    let is_outside = matches!(session.profile.template.executor, Executor::Outside(..));
    let grant = |id: &str| catalog.modules().find(|(module, _)| module.id == id).map_or(Access::None, |found| found.1);
    let workplace = Workplace {
        // An outside agent has tools of its own, which no grant limits.
        files: if is_outside { Access::Write } else { grant("files") },
        shell: if is_outside { Access::None } else { grant("shell") },
        has_own_tools: is_outside,
        folder: session.profile.authority.grants.folders.last().map(|folder| folder.as_path()),
        leased: session.leased.get(),
        is_given: session.job.workspace.as_ref().is_some_and(|workspace| workspace.id != session.job.first),
        others_have_worktrees: session.env.fleet().has_worktrees,
    };
    let mut text = format!("Where you work:\n- Today is {:.10} (UTC).", session.env.clock.now().to_string());
    for briefing in catalog.briefings() {
        for fact in briefing(&workplace) {
            text += &format!("\n- {}", fact.replace(char::is_control, " "));
        }
    }
    session.env.redactor().text(text)
}
