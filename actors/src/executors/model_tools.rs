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
    pass::{Ended, Script},
};
use crate::{
    calls::{Execution, Work},
    ports::{Image, Message, ToolCall},
    rules::{
        json,
        output::{self, Shown},
    },
};

/// The most calls in one response that are run.
const MAX_CALLS: usize = 128;

/// Runs the calls of the response at place `turn`, side by side. Each gets exactly one result.
pub(super) async fn run(work: &Arc<Work>, offer: &Offer, turn: usize, calls: &[ToolCall]) -> Vec<Message> {
    work.unless_draining().await;
    let budget = work.limits().output as usize;
    let results = calls.iter().enumerate().map(|(index, call)| async move {
        let running = async {
            let (key, input) = (format!("turn:{turn}.{index}"), arguments(index, call)?);
            match offer.paths.get(&call.name) {
                Some(path) => direct(work, key, call, path, input, budget).await,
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
        Message::Tool { call: call.id.clone(), text, failed, images }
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
    let Ended { result, report } = work.run_pass(script).await;
    Ok((output::of_pass(result, &report, budget), work.images_of(key).await?))
}

async fn direct(
    work: &Arc<Work>,
    key: String,
    call: &ToolCall,
    path: &str,
    input: Value,
    budget: usize,
) -> Result<(Shown, Vec<Image>), Error> {
    let execution = Arc::new(Execution::new(work, key.clone(), work.catalog_for(path).await, Some(call.id.clone())));
    let redactor = work.env.redactor();
    let result = match work.call(&execution, key.clone(), path, Ok(input)).await.answer {
        Ok(value) if path == "mesh.delegate" => Ok(reply(work, key.clone(), &redactor.value(value), budget).await?),
        Ok(value) => Ok(redactor.value(value).to_string()),
        Err(error) => Err(redactor.error(error)),
    };
    Ok((output::of_call(result, budget), work.images_of(key).await?))
}

/// A reply, labelled with its replier and its task. The work is done, so a preview serves better than an error.
async fn reply(work: &Work, key: String, reply: &Value, budget: usize) -> Result<String, Error> {
    let parent = work.job.task();
    let labelling = work.env.transact(move |tx| {
        let sent = tx.request(Some(parent), &key)?.map(|(_, task)| tx.delegation(task)).transpose()?.flatten();
        sent.map(|sent| Ok(format!("Reply from {} to task {}:\n", tx.label(sent.recipient)?, sent.task))).transpose()
    });
    let (label, reply) = (labelling.await?.unwrap_or_default(), json::plain(reply));
    if label.len() + reply.len() <= budget {
        return Ok(label + &reply);
    }
    let cut = format!("\n[truncated from {} bytes; in `execute`, mesh.wait({{task}}) gives all]", reply.len());
    Ok(format!("{}{cut}", clip(&(label + &reply), budget - cut.len())))
}
