//! How a model's calls are run, and what it is shown of them.

use std::sync::Arc;

use futures_util::future::join_all;
use rhizo_schemas::{
    Error, ErrorCode,
    text::{clip, suggest},
};
use serde_json::Value;

use super::{
    offer::{EXECUTE, Offer},
    request::BYTES_PER_TOKEN,
};
use crate::{
    calls::{Execution, Work},
    executors::pass::Script,
    ports::{Image, Message, ToolCall},
    rules::{
        json,
        output::{self, Shown},
    },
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

/// Runs calls of the response at place `turn`, side by side. Each gets exactly one result, which is stored at once.
pub(super) async fn run(work: &Arc<Work>, offer: &Offer, turn: u32, calls: Vec<(usize, ToolCall)>) -> Vec<Message> {
    work.unless_held().await;
    // All the results of one turn take at most a quarter of the window.
    let window =
        work.profile.template.model.context_window.map_or(usize::MAX, |tokens| tokens as usize * BYTES_PER_TOKEN);
    let budget = (window / 4 / calls.len()).max(MIN_PREVIEW_BYTES).min(work.limits().output as usize);
    let room = Room { result: budget, preview: budget.min(PREVIEW_BYTES) };
    let results = calls.iter().map(|&(index, ref call)| async move {
        let running = async {
            let (key, input) = (format!("turn:{turn}.{index}"), arguments(index, call)?);
            match offer.paths.get(&call.name) {
                Some(path) => direct(work, key, call, path, input, room).await,
                None if call.name == EXECUTE && offer.has_code => execute(work, key, call, &input, budget).await,
                None => {
                    let advice = suggest(&call.name, offer.specs.iter().map(|tool| tool.name.as_str()));
                    let message = format!("there is no tool `{}`; {advice}", clip(&call.name, 80));
                    Err(Error::new(ErrorCode::UnknownOperation, message).ran(false))
                }
            }
        };
        let (Shown { text, failed }, images) =
            running.await.unwrap_or_else(|error| (output::of_call(Err(error), budget), Vec::new()));
        let result = Message::Tool { call: call.id.clone(), text, failed, images };
        let (job, stored) = (work.job.clone(), result.clone());
        // One that the end of its task cut off has no result. A follow-up marks it as interrupted.
        work.env.submit(move |tx| {
            tx.open_job(job.task())?.map_or(Ok(()), |_| tx.append_transcript(job.row.session, &[stored]))
        });
        result
    });
    join_all(results).await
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
    work: &Arc<Work>,
    key: String,
    call: &ToolCall,
    input: &Value,
    budget: usize,
) -> Result<(Shown, Vec<Image>), Error> {
    let Some(source) = input["code"].as_str() else {
        return Err(Error::new(ErrorCode::InvalidInput, "`execute` takes {code}, a string of JavaScript").ran(false));
    };
    let script = Script { key: key.clone(), source: source.into(), task: None, tool_call: Some(call.id.clone()) };
    Ok((work.run_pass(script).await.show(budget), work.images_of(key).await?))
}

async fn direct(
    work: &Arc<Work>,
    key: String,
    call: &ToolCall,
    path: &str,
    input: Value,
    room: Room,
) -> Result<(Shown, Vec<Image>), Error> {
    let execution = Arc::new(Execution::new(work, key.clone(), work.catalog_for(path).await, Some(call.id.clone())));
    let redactor = work.env.redactor();
    let result = match work.call(&execution, key.clone(), path, Ok(input)).await.answer {
        Ok(value) if path == "mesh.delegate" => {
            Ok(reply(work, key.clone(), &redactor.value(value), room.preview).await?)
        }
        Ok(value) if path == "mesh.wait" => Ok(report(redactor.value(value), room.preview)),
        Ok(value) => Ok(redactor.value(value).to_string()),
        Err(error) => Err(redactor.error(error)),
    };
    Ok((output::of_call(result, room.result), work.images_of(key).await?))
}

/// A reply, labelled with its replier and its task. The work is done, so a preview serves better than an error.
async fn reply(work: &Work, key: String, reply: &Value, budget: usize) -> Result<String, Error> {
    let parent = work.job.task();
    let labelling = work.env.transact(move |tx| {
        let sent = tx.request(Some(parent), &key)?.map(|(_, task)| tx.delegation(task)).transpose()?.flatten();
        let Some(sent) = sent else { return Ok(String::new()) };
        let (from, task, branch) =
            (tx.label(sent.recipient)?, sent.task, tx.report(sent)?.and_then(|report| report.branch));
        let branch =
            branch.map(|branch| format!(", whose work is on the branch {:?}", clip(&branch, 200))).unwrap_or_default();
        Ok(format!("Reply from {from} to task {task}{branch}:\n"))
    });
    let (label, reply) = (labelling.await?, json::plain(reply));
    if label.len() + reply.len() <= budget {
        return Ok(label + &reply);
    }
    let cut = format!("\n[truncated from {} bytes; `mesh.read` gives the rest]", reply.len());
    Ok(format!("{}{cut}", clip(&(label + &reply), budget - cut.len())))
}

/// A task's report, with a preview in place of a long result.
fn report(mut report: Value, room: usize) -> String {
    let (result, mut shown) = (json::plain(&report["result"]), room);
    while json::size(&report) as usize > room && shown > 0 && !result.is_empty() && report["error"].is_null() {
        shown = shown * 3 / 4;
        report["result"] = clip(&result, shown).into();
        report["truncated"] = format!("from {} bytes; `mesh.read` gives the rest", result.len()).into();
    }
    report.to_string()
}
