//! What a model or an outside agent is told of where it works.

use std::sync::Arc;

use rhizo_schemas::{Error, fleet::Access};

use crate::{Workplace, calls::Work, fleet::Executor, ports::Message, transitions::admit::may_continue};

const CHANGED: &str = "Note from Rhizo: since this conversation began, where you work has changed.";

/// The facts as they were when a conversation began, and as they are now.
///
/// The system prompt keeps the first, so that caches and signed reasoning stay valid. A change arrives as a note.
pub(super) struct Surroundings {
    first: String,
    now: String,
}

impl Surroundings {
    pub(super) async fn open(work: &Arc<Work>) -> Result<Self, Error> {
        let now = describe(work).await;
        let job = work.job.clone();
        let fresh = now.clone();
        let opening = work.env.transact(move |tx| {
            if let Some(first) = tx.surroundings(job.row.session)? {
                return Ok(first);
            }
            let earlier = job.options.continues.map(|task| tx.job(task)).transpose()?.flatten();
            let inherited = match earlier {
                Some(earlier) if may_continue(tx, &earlier, job.row.sender.member, job.row.id.agent) => {
                    tx.surroundings(earlier.session)?
                }
                _ => None,
            };
            let first = inherited.unwrap_or(fresh);
            tx.store_surroundings(job.row.session, &first)?;
            Ok(first)
        });
        Ok(Self { first: opening.await?, now })
    }

    pub(super) fn for_system_prompt(&self) -> &str {
        &self.first
    }

    /// A note of what has changed, unless the conversation has it already.
    pub(super) fn news(&self, messages: &[Message]) -> Option<String> {
        let told = messages.iter().rev().find_map(|message| match message {
            Message::User { text } if text.starts_with(CHANGED) => Some(text),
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
pub(super) async fn describe(work: &Work) -> String {
    let catalog = work.catalog(|_| false).await;
    let is_outside = matches!(work.profile.template.executor, Executor::Outside(..));
    let grant = |id: &str| catalog.modules().find(|(module, _)| module.id == id).map_or(Access::None, |found| found.1);
    let workplace = Workplace {
        // An outside agent has tools of its own, which no grant limits.
        files: if is_outside { Access::Write } else { grant("files") },
        shell: if is_outside { Access::None } else { grant("shell") },
        has_own_tools: is_outside,
        folder: work.profile.authority.grants.folders.last().map(|folder| folder.as_path()),
        leased: work.leased.get(),
        is_given: work.job.place.as_ref().is_some_and(|place| place.id != work.job.first),
        others_have_worktrees: work.env.in_force().has_worktrees,
    };
    let mut text = format!("Where you work:\n- Today is {:.10} (UTC).", work.env.clock.now().to_string());
    for briefing in catalog.briefings() {
        for fact in briefing(&workplace) {
            text += &format!("\n- {}", fact.replace(char::is_control, " "));
        }
    }
    work.env.redactor().text(text)
}
