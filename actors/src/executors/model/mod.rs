//! The model loop. Each response is committed before its calls run, so the transcript says where to resume.

mod compact;
mod offer;
mod request;
pub(super) mod shown;
mod tools;

use std::sync::Arc;

use rhizo_schemas::{Error, ErrorCode};
use serde_json::Value;

use self::{
    offer::Offer,
    request::{Asker, Failure},
};
use super::{
    brief::{answer, instructions, task_text},
    surroundings::Surroundings,
    transcript::Transcript,
};
use crate::{
    calls::Work,
    ports::{Message, Model},
    transitions::directory,
};

/// How often a model is told that its answer does not fit the schema, before its task fails.
const MAX_CORRECTIONS: usize = 2;
const CORRECTION: &str = "Note from Rhizo: that does not fit the schema";

pub(super) async fn run(work: &Arc<Work>, model: &dyn Model) -> Result<Value, Error> {
    let (task, me) = (task_text(work)?, work.profile.id.key);
    let members = work.env.transact(move |tx| directory::members(tx, me)).await?;
    let (mut transcript, mut offer) = (Transcript::open(work, task.clone()).await?, Offer::to(work).await);
    let surroundings = Surroundings::open(work).await?;
    let members = if offer.may_delegate { &members[..] } else { &[] };
    let system = instructions(work, &work.env.in_force().instructions, surroundings.for_system_prompt(), members);
    let asker = Asker { work, model, system: system + &work.extension_texts(None).await };
    loop {
        if let Some((turn, calls)) = transcript.unanswered() {
            transcript.add_results(tools::run(work, &offer, turn, calls).await);
            // The calls may have changed the catalogue.
            offer = Offer::to(work).await;
            continue;
        }
        let id = work.job.task();
        if let Some(Message::Assistant(response)) = transcript.messages.last()
            && work.env.transact(move |tx| tx.unread_notes(id)).await? == 0
        {
            let is_correction =
                |message: &&Message| matches!(message, Message::User { text } if text.starts_with(CORRECTION));
            let corrected =
                transcript.messages.iter().rev().take(2 * MAX_CORRECTIONS + 1).filter(is_correction).count();
            match answer(work, &response.text) {
                Ok(result) if work.extensions.is_empty() => return Ok(result),
                Ok(result) => {
                    work.settle(transcript.end(), Ok(&result)).await;
                    if work.env.transact(move |tx| tx.unread_notes(id)).await? == 0 {
                        return Ok(result);
                    }
                }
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
        if let Some(news) = surroundings.news(&transcript.messages) {
            transcript.tell(news);
        }
        transcript.take_guidance();
        transcript.take_notices().await?;
        let mut request = asker.request(std::mem::take(&mut transcript.messages), offer.specs.clone());
        let can_shrink = request.messages.iter().any(|message| matches!(message, Message::Assistant(_)));
        let asked =
            if can_shrink && request::is_crowded(&request) { None } else { Some(asker.ask(&mut request, true).await) };
        transcript.messages = request.messages;
        match asked {
            Some(Ok(response)) => transcript.messages.push(Message::Assistant(response)),
            Some(Err(Failure { error, overflow })) if !(overflow && can_shrink) => return Err(error),
            _ => {
                let summary = compact::summary(&asker, &task, &transcript.messages).await?;
                let handed_on = work.extension_texts(Some(transcript.end())).await;
                transcript.replace_with(summary + &handed_on)
            }
        }
    }
}
