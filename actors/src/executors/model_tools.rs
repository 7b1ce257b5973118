//! The tools that a model is offered, and how its calls of them are run and reported.

use std::sync::Arc;

use futures_util::future::join_all;
use rhizo_schemas::{
    Error, ErrorCode, TaskReport,
    fleet::Expose,
    text::{clip, suggest},
};
use serde_json::{Value, json};

use super::pass::Script;
use crate::{
    Tool,
    calls::Work,
    ports::{Message, ToolCall, ToolSpec},
    rules::{json, outcome},
};

const EXECUTE: &str = "execute";

/// The most that one call's result adds to the transcript.
const MAX_RESULT_BYTES: usize = 64 * 1024;
const MAX_LOG_BYTES: usize = 8 * 1024;

/// The most calls in one response that are run.
const MAX_CALLS: usize = 128;

fn offers_code(work: &Work) -> bool {
    work.profile.template.model.expose != Expose::Direct && work.env.engine.is_some()
}

fn direct_tools(work: &Work) -> impl Iterator<Item = &Tool> {
    work.env.catalog.granted(&work.profile).filter(|_| work.profile.template.model.expose != Expose::Code)
}

pub(super) fn offered(work: &Work) -> Vec<ToolSpec> {
    let direct = direct_tools(work).map(|tool| ToolSpec {
        name: tool.direct_name(),
        description: tool.description.clone(),
        schema: tool.schema().clone(),
    });
    offers_code(work).then(|| execute_spec(work)).into_iter().chain(direct).collect()
}

fn execute_spec(work: &Work) -> ToolSpec {
    let mut description = String::from(
        "Run JavaScript in a fresh sandbox that keeps nothing between runs. `code` is the body of an async function: \
         `return` a JSON value. Each operation takes one object, returns a promise, and rejects with an Error that has \
         a `code`. Use Promise.all for independent calls. Never repeat a write whose error has `may_have_run`. Operations:",
    );
    for tool in work.env.catalog.granted(&work.profile) {
        let schema = tool.schema();
        let required =
            |key: &str| schema["required"].as_array().is_some_and(|keys| keys.iter().any(|listed| listed == key));
        let keys = schema["properties"].as_object().into_iter().flat_map(|keys| keys.keys());
        let keys: Vec<String> = keys.map(|key| if required(key) { key.clone() } else { format!("{key}?") }).collect();
        description += &format!("\n{}({{{}}}): {}", tool.name, keys.join(", "), tool.description);
    }
    let schema = json!({ "type": "object", "properties": { "code": { "type": "string" } }, "required": ["code"] });
    ToolSpec { name: EXECUTE.into(), description, schema }
}

/// Runs the calls of the response at place `turn`, side by side. Each gets exactly one result.
pub(super) async fn run(work: &Arc<Work>, turn: usize, calls: &[ToolCall]) -> Vec<Message> {
    work.unless_draining().await;
    let results = calls.iter().enumerate().map(|(index, call)| async move {
        let (result, logs) = run_one(work, format!("turn:{turn}.{index}"), index, call).await;
        let result = result.and_then(|text| match text.len() {
            ..=MAX_RESULT_BYTES => Ok(text),
            size => {
                let message = format!(
                    "the result is {size} bytes and you can be shown 64 KiB; ask for less, or filter it in code"
                );
                Err(Error::new(ErrorCode::ResultTooLarge, message).ran(true))
            }
        });
        let failed = result.is_err();
        let mut text = result.unwrap_or_else(|error| json!({ "error": error }).to_string());
        if !logs.is_empty() {
            text += &format!("\nLogs:\n{}", clip(&logs.join("\n"), MAX_LOG_BYTES));
        }
        Message::Tool { call: call.id.clone(), text, failed }
    });
    join_all(results).await
}

async fn run_one(work: &Arc<Work>, key: String, index: usize, call: &ToolCall) -> (Result<String, Error>, Vec<String>) {
    let refused = |code, message: String| (Err(Error::new(code, message).ran(false)), Vec::new());
    if index >= MAX_CALLS {
        return refused(ErrorCode::CallLimit, format!("only the first {MAX_CALLS} calls of a response are run"));
    }
    let arguments = if call.arguments.trim().is_empty() { "{}" } else { &call.arguments };
    let input = match json::parse(arguments, ErrorCode::InvalidInput) {
        Ok(input) => input,
        Err(error) => return refused(error.code, format!("the arguments are {}; send them again", error.message)),
    };
    if call.name == EXECUTE && offers_code(work) {
        let Some(source) = input["code"].as_str() else {
            return refused(ErrorCode::InvalidInput, "`execute` takes {code}, a string of JavaScript".into());
        };
        let ended = work.run_pass(Script { key, source: source.into(), task: None }).await;
        return (ended.result.map(|value| value.to_string()), ended.report.logs);
    }
    let result = match direct_tools(work).find(|tool| tool.direct_name() == call.name) {
        Some(tool) if tool.name == "mesh.delegate" => delegate(work, key, input).await,
        Some(tool) => work.call(key, &tool.name, input, &work.cancelled).await.map(|value| value.to_string()),
        None => {
            let offered = offered(work);
            let advice = suggest(&call.name, offered.iter().map(|tool| tool.name.as_str()));
            return refused(
                ErrorCode::UnknownOperation,
                format!("there is no tool `{}`; {advice}", clip(&call.name, 80)),
            );
        }
    };
    (result, Vec::new())
}

/// `mesh.delegate` in two steps, so that the reply can be labelled with its replier and its task.
async fn delegate(work: &Arc<Work>, key: String, input: Value) -> Result<String, Error> {
    let started = work.call(key.clone(), "mesh.start", input, &work.cancelled).await?;
    let reply = work.call(key, "mesh.wait", started, &work.cancelled).await?;
    let from = json::plain(&reply["from"]);
    let report: TaskReport = json::from_value(reply, ErrorCode::InvalidOutput, "the report")?;
    let task = report.task;
    let reply = json::plain(&outcome::for_delegator(report, &from)?);
    // The work is done, so a preview serves the model better than an error.
    let shown = clip(&reply, MAX_RESULT_BYTES - 1024);
    let cut = if shown.len() < reply.len() {
        format!("\n[truncated: the reply is {} bytes; in `execute`, mesh.wait({{task}}) gives all of it]", reply.len())
    } else {
        String::new()
    };
    Ok(format!("Reply from {from} to task {task}:\n{shown}{cut}"))
}
