//! The `session` module: the state that the tasks of one keyed session share.

use std::sync::LazyLock;

use rhizo_ledger::{
    commands::{SessionKeys, SessionValue, SetSessionValue},
    rules::json,
};
use rhizo_schemas::Error;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Nothing, session};
use crate::{
    fleet::{Module, Nature, Tool},
    handles::CallContext,
};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Get {
    key: String,
}

#[derive(Serialize, JsonSchema)]
struct Found {
    value: Value,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Set {
    key: String,
    /// Any JSON. null deletes the key
    value: Value,
}

#[derive(Serialize, JsonSchema)]
struct Keys {
    keys: Vec<String>,
}

pub(super) fn module() -> Module {
    static MODULE: LazyLock<Module> = LazyLock::new(|| {
        let tools = [
            Tool::new("get", "Read a value of this session's memory, or null.", get)
                .read_only()
                .returns::<Found>()
                .plain(|_, found| json::plain(&found["value"])),
            Tool::new("set", "Keep a value in this session's memory, for its later tasks too.", set)
                .plain(|_, _| "Kept.".into()),
            Tool::new("keys", "List the keys of this session's memory.", keys).read_only().returns::<Keys>(),
        ];
        tools.into_iter().map(|tool| tool.of_nature(Nature::Ledger)).fold(Module::new("session"), Module::tool)
    });
    MODULE.clone()
}

async fn get(call: CallContext, Get { key }: Get) -> Result<Found, Error> {
    let session = session(&call);
    Ok(Found { value: session.env.query(SessionValue { job: session.job.clone(), key }).await?? })
}

async fn set(call: CallContext, Set { key, value }: Set) -> Result<Value, Error> {
    let session = session(&call);
    session.env.commit(SetSessionValue { job: session.job.clone(), call: call.key.clone(), key, value }).await??;
    Ok(json!({}))
}

async fn keys(call: CallContext, Nothing {}: Nothing) -> Result<Keys, Error> {
    let session = session(&call);
    Ok(Keys { keys: session.env.query(SessionKeys(session.job.clone())).await?? })
}
