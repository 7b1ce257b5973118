//! The operations of `mesh` for work that lasts: signals and compensations.

use std::time::Duration;

use rhizo_ledger::{
    UndoCall,
    commands::{AddCompensation, CheckRecipient, SendSignal},
    rules::{admission::check_name, json::plain},
};
use rhizo_schemas::{Error, ErrorCode, Retry, fleet::Span};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::session;
use crate::{
    fleet::{Nature, Tool},
    handles::CallContext,
    session::waits,
};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Receive {
    name: String,
    /// After this long it fails with DeadlineExceeded
    timeout_ms: Option<u64>,
}

#[derive(Serialize, JsonSchema)]
struct Received {
    value: Value,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Signal {
    /// An id from `mesh.start`
    task: String,
    name: String,
    #[serde(default)]
    value: Value,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Compensate {
    /// Such as "bank.reverse"
    operation: String,
    input: Value,
    /// Default: 10 attempts
    retry: Option<Retry>,
}

pub(super) fn tools() -> [Tool; 3] {
    let compensating =
        "Register a call to make if this task fails, is cancelled or runs out of time. The last runs first.";
    [
        Tool::new("receive", "Wait for the next signal of this name.", receive)
            .of_nature(Nature::Wait)
            .returns::<Received>(),
        Tool::new("signal", "Send a started task a named value.", signal).of_nature(Nature::Ledger),
        Tool::new("compensate", compensating, compensate).of_nature(Nature::Ledger),
    ]
}

async fn receive(call: CallContext, Receive { name, timeout_ms }: Receive) -> Result<Received, Error> {
    check_name("a signal's name", &name)?;
    let timeout = timeout_ms.map(Duration::from_millis);
    match waits::wait(session(&call), &call.cancelled, call.key.clone(), Some(name.clone()), timeout).await? {
        Some(value) => Ok(Received { value }),
        None => {
            let message = format!("no signal `{name}` came within {}", Span(timeout.unwrap_or_default()));
            Err(Error::new(ErrorCode::DeadlineExceeded, message))
        }
    }
}

async fn signal(call: CallContext, Signal { task, name, value }: Signal) -> Result<Value, Error> {
    let session = session(&call);
    let task = task.parse().map_err(|error: Error| error.ran(false))?;
    let signal =
        SendSignal { by: session.profile.id, job: Some(call.task()), key: call.key.clone(), task, name, value };
    session.env.commit(signal).await??;
    Ok(json!({}))
}

async fn compensate(call: CallContext, Compensate { operation, input, retry }: Compensate) -> Result<Value, Error> {
    let session = session(&call);
    if operation == call.operation {
        return Err(Error::new(ErrorCode::InvalidInput, "a compensation cannot register another").ran(false));
    }
    // A call that could never be made is refused now, while there is nothing to undo.
    let catalog = session.catalog_for(&operation).await;
    let mut checked = catalog.authorise(&operation).and_then(|found| found.tool.bind(input.clone())).map(drop);
    if checked.is_ok() && ["mesh.delegate", "mesh.start", "mesh.send"].contains(&operation.as_str()) {
        checked = session.env.query(CheckRecipient { sender: session.profile.id, to: plain(&input["to"]) }).await?;
    }
    if let Err(error) = checked {
        return Err(Error::new(error.code, format!("the compensation `{operation}`: {}", error.message)).ran(false));
    }
    let undo = UndoCall { operation, input, retry };
    session.env.commit(AddCompensation { task: call.task(), key: call.key.clone(), call: undo }).await??;
    Ok(json!({}))
}
