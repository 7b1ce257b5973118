//! How a model's calls are run, and what it is shown of them.

use std::sync::Arc;

use futures_util::future::join_all;
use rhizo_ledger::{
    commands::{AppendMessage, ReadReplier, Replier, SentUnder},
    rules::{json, transcript::call_key},
};
use rhizo_schemas::{
    Error, ErrorCode, TaskId,
    text::{clip, suggest},
};
use serde_json::Value;
use tokio_util::sync::CancellationToken;

use super::{
    offer::{EXECUTE, Offer},
    size::BYTES_PER_TOKEN,
};
use crate::{
    executors::{
        pass::{self, Script},
        shown,
        transcript::Unanswered,
    },
    ports::{Image, Message, ToolCall},
    rules::output::Shown,
    session::{self, Execution, Session, recording, steering},
};

/// The most calls in one response that are run.
const MAX_CALLS: usize = 128;

/// What a model is shown at first of a delegate's reply.
const PREVIEW_BYTES: usize = 16 * 1024;
const MIN_PREVIEW_BYTES: usize = 1024;

#[derive(Clone, Copy)]
struct Room {
    result: usize,
    preview: usize,
}

/// What a call does with the workspace. A model expects its tests to run after the edits that it wrote before them.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Touch {
    /// It may change files, so it has them to itself.
    Changes,
    Reads,
    /// It begins after earlier changes, and may take long, so later ones do not wait for it.
    Other,
}

impl Touch {
    fn of(offer: &Offer, call: &ToolCall) -> Self {
        match offer.paths.get(&call.name).map(String::as_str) {
            Some("files.edit" | "files.write" | "shell.run") => Self::Changes,
            Some("files.glob" | "files.grep" | "files.list" | "files.read" | "images.view") => Self::Reads,
            _ => Self::Other,
        }
    }

    fn waits_for(self, earlier: Self) -> bool {
        earlier == Self::Changes || self == Self::Changes && earlier == Self::Reads
    }
}

/// Runs the calls of a response, side by side as far as their [`Touch`] allows.
///
/// Each gets exactly one result, which is stored at once.
pub(super) async fn run(session: &Arc<Session>, offer: &Offer, window: Option<u32>, open: Unanswered) -> Vec<Message> {
    let Unanswered { turn, calls, cut } = open;
    // All the results of one turn take at most a quarter of the window.
    let window = window.map_or(usize::MAX, |tokens| tokens as usize * BYTES_PER_TOKEN);
    let budget = (window / 4 / calls.len()).max(MIN_PREVIEW_BYTES).min(session.limits().output as usize);
    let room = Room { result: budget, preview: budget.min(PREVIEW_BYTES) };
    let ends: Vec<_> = calls.iter().map(|(_, call)| (Touch::of(offer, call), CancellationToken::new())).collect();
    let ends = &ends;
    let results = calls.iter().enumerate().map(|(place, &(index, ref call))| async move {
        let (touch, end) = &ends[place];
        let _ending = end.drop_guard_ref();
        for (_, earlier) in ends[..place.min(MAX_CALLS)].iter().filter(|(earlier, _)| touch.waits_for(*earlier)) {
            earlier.cancelled().await;
        }
        session.unless_held().await;
        let key = call_key(turn, index);
        let running = async {
            if let Some((_, cap)) = cut.filter(|(cut, _)| *cut == index) {
                return Err(cut_off(cap));
            }
            let key = key.clone();
            let input = arguments(index, call)?;
            match offer.paths.get(&call.name) {
                Some(path) => direct(session, key, call, path, input, room).await,
                None if call.name == EXECUTE && offer.has_code => execute(session, key, call, &input, budget).await,
                None => {
                    let advice = suggest(&call.name, offer.specs.iter().map(|tool| tool.name.as_str()));
                    let message = format!("there is no tool `{}`; {advice}", clip(&call.name, 80));
                    Err(Error::new(ErrorCode::UnknownOperation, message).ran(false))
                }
            }
        };
        let (Shown { text, failed }, images) = running.await.unwrap_or_else(|error| {
            if error.may_have_run == Some(false) {
                recording::record_refusal(session, &key, &call.name, &error);
            }
            (shown::failure(&error, budget), Vec::new())
        });
        let result = Message::tool(&call.id, text, failed, images);
        session.env.submit(AppendMessage { job: session.job.clone(), message: result.clone() });
        result
    });
    join_all(results).await
}

fn cut_off(cap: u32) -> Error {
    let message = format!(
        "this call was cut off at your cap of {cap} tokens for one response, so it did not run and its arguments are lost. \
         The same call would be cut off again. Do it in smaller parts: write the start of a long file, and then add to it"
    );
    Error::new(ErrorCode::InvalidInput, message).ran(false)
}

fn arguments(index: usize, call: &ToolCall) -> Result<Value, Error> {
    if index >= MAX_CALLS {
        let message = format!("only the first {MAX_CALLS} calls of a response are run");
        return Err(Error::new(ErrorCode::CallLimit, message).ran(false));
    }
    json::parse(if call.arguments.trim().is_empty() { "{}" } else { &call.arguments }, ErrorCode::InvalidInput).map_err(
        |error| Error::new(error.code, format!("the arguments are {}; send them again", error.message)).ran(false),
    )
}

async fn execute(
    session: &Arc<Session>,
    key: String,
    call: &ToolCall,
    input: &Value,
    budget: usize,
) -> Result<(Shown, Vec<Image>), Error> {
    let Some(source) = input["code"].as_str() else {
        return Err(Error::new(ErrorCode::InvalidInput, "`execute` takes {code}, a string of JavaScript").ran(false));
    };
    let script = Script { key: key.clone(), source: source.into(), task: None, tool_call: Some(call.id.clone()) };
    let ended = pass::run(session, script).await;
    let shown = if ended.was_steered() {
        let unfinished = steering::unfinished_business(session).await?;
        let text = ended.show(budget.saturating_sub(unfinished.len()).max(MIN_PREVIEW_BYTES)).text;
        Shown { text: format!("{text}\n{unfinished}"), failed: false }
    } else {
        ended.show(budget)
    };
    Ok((shown, session.images_of(key).await?))
}

async fn direct(
    session: &Arc<Session>,
    key: String,
    call: &ToolCall,
    path: &str,
    input: Value,
    room: Room,
) -> Result<(Shown, Vec<Image>), Error> {
    let mut execution = Execution::new(session, key.clone(), session.catalog_for(path).await, Some(call.id.clone()));
    // A tool that can give a page gives one that fits.
    execution.limits.output = room.result as u64;
    let execution = Arc::new(execution);
    let redactor = session.env.redactor();
    let Some(answer) = unless_steered(&execution, path, input.clone()).await else {
        return Ok((Shown { text: steering::unfinished_business(session).await?, failed: false }, Vec::new()));
    };
    let answer = answer.map(|value| redactor.value(value)).map_err(|error| redactor.error(error));
    let shown = match (path, answer) {
        ("mesh.delegate", answer) => {
            match (session.env.query(SentUnder { job: session.job.task(), key: key.clone() }).await?, answer) {
                (Some(task), answer) => reply(session, task, answer, room.preview).await?,
                (None, Ok(value)) => shown::result(&json::plain(&value), room.result),
                (None, Err(error)) => shown::failure(&error, room.result),
            }
        }
        ("mesh.wait", Ok(mut report)) => {
            let task = json::plain(&report["task"]).parse()?;
            let error: Option<Error> = json::from_value(report["error"].take(), ErrorCode::InvalidOutput, "the error")?;
            reply(session, task, error.map_or_else(|| Ok(report["result"].take()), Err), room.preview).await?
        }
        (_, Ok(value)) => {
            let tool = execution.catalog.snapshot.get(path).map(|operation| &operation.tool);
            shown::result(&shown::wording(tool, &redactor.value(input), &value, room.result), room.result)
        }
        (_, Err(error)) => shown::failure(&error, room.result),
    };
    Ok((shown, session.images_of(key).await?))
}

/// Makes a direct call. Gives `None` if it only waited for a delegate, and a note from the operator has ended that.
async fn unless_steered(execution: &Arc<Execution>, path: &str, input: Value) -> Option<Result<Value, Error>> {
    let mut calling = std::pin::pin!(session::call(execution, execution.key.clone(), path, Ok(input)));
    let awaits_reply = matches!(path, "mesh.delegate" | "mesh.wait");
    tokio::select! {
        biased;
        end = &mut calling => return Some(end.answer),
        () = steering::note_arrives(&execution.session), if awaits_reply => execution.cancelled.cancel(),
    }
    // The task is still sent, and only the wait for its reply is given up.
    match calling.await.answer {
        Err(error) if error.code == ErrorCode::Cancelled => None,
        answer => Some(answer),
    }
}

/// A reply, labelled with its replier, its task and its branch. Of a long one, `mesh.read` gives the rest.
async fn reply(session: &Session, task: TaskId, answer: Result<Value, Error>, budget: usize) -> Result<Shown, Error> {
    let label = session.env.query(ReadReplier(task)).await?.map(|replier| label(task, replier)).unwrap_or_default();
    let reply = match answer {
        Ok(reply) => json::plain(&reply),
        Err(error) => {
            let text = label + &shown::failure(&error, budget).text;
            return Ok(Shown { failed: true, ..shown::result(&text, budget) });
        }
    };
    if label.len() + reply.len() <= budget {
        return Ok(Shown { text: label + &reply, failed: false });
    }
    let cut = format!("\n[truncated from {} bytes; `mesh.read` gives the rest]", reply.len());
    Ok(Shown { text: format!("{}{cut}", clip(&(label + &reply), budget - cut.len())), failed: false })
}

fn label(task: TaskId, Replier { name, branch, unsaved }: Replier) -> String {
    let mut label = format!("Reply from {name} to task {task}");
    if let Some(branch) = branch {
        label += &format!(", whose work is on the branch {:?}", clip(&branch, 200));
    }
    if let Some(problem) = unsaved {
        label += &format!(" (Note from Rhizo: some of it is not, and will not land: {})", clip(&problem, 300));
    }
    label + ":\n"
}
