//! Where a session calls its extensions.

use std::sync::Arc;

use futures_util::FutureExt;
use rhizo_ledger::{Job, Origin, commands::Occasion};
use rhizo_schemas::{Capability, Error, ErrorCode, fleet::Access, text::clip};
use serde_json::{Value, json};

use super::{Session, call_directly};
use crate::{
    extensions::{self, Invocation},
    fleet::{Extension, Profile},
    runtime::ActiveFleet,
};

/// What one extension may add to instructions or to a summary.
const MAX_TEXT_BYTES: usize = 16 * 1024;

/// A method that was chosen for the task takes the place of its agent's. `exec` and compensations have none.
pub(super) fn active_for(fleet: &ActiveFleet, profile: &Profile, job: &Job) -> Vec<Arc<Extension>> {
    let has_method = !job.options.exec && job.options.compensates.is_none();
    let is_active = |it: &&Arc<Extension>| match &job.options.method {
        Some(chosen) if it.is_method => it.name == *chosen,
        _ => it.is_for(&profile.template.name) && (has_method || !it.is_method),
    };
    fleet.extensions.iter().filter(is_active).cloned().collect()
}

/// Gives an agent the tools of the method that was chosen for its task, and those of no other.
pub(super) fn grant_only_method(profile: &mut Profile, fleet: &ActiveFleet, chosen: &str) {
    for method in fleet.extensions.iter().filter(|it| it.is_method) {
        profile.authority.set(&method.name, if method.name == chosen { Access::Write } else { Access::None });
    }
}

/// The session, as an extension sees it.
fn origin(session: &Session) -> Origin {
    let job = &session.job;
    Origin { id: job.first, task: job.task(), root: job.row.root, agent: session.profile.name.to_string() }
}

async fn hook(
    session: &Arc<Session>,
    extension: &Extension,
    path: &[&str],
    key: &str,
    args: Vec<Value>,
) -> Result<Value, Error> {
    let caller = session.clone();
    let call_files = move |key, operation: String, input| {
        let session = caller.clone();
        async move { call_directly(&session, key, &operation, input).await.answer }.boxed()
    };
    let occasion = Occasion::Session(origin(session), format!("{}:{key}", extension.name));
    let invocation = Invocation { extension, occasion, path, args, call_files: Some(&call_files) };
    session.unless_cancelled(Box::pin(extensions::invoke(&session.env, invocation))).await?
}

fn extensions_that(session: &Session, may: Capability) -> impl Iterator<Item = &Arc<Extension>> {
    session.extensions.iter().filter(move |it| it.may(may) && it.code.is_ok())
}

pub(crate) async fn activate_method(session: &Arc<Session>) -> Result<(), Error> {
    let failed = |name: &str, problem: &str| {
        Err(Error::new(ErrorCode::InvalidConfig, format!("the method `{name}` could not be activated: {problem}")))
    };
    let method = match (session.extensions.iter().find(|it| it.is_method), &session.job.options.method) {
        (Some(method), _) => method,
        (None, Some(name)) => return failed(name, "no such method is enabled; see `rhizo extension list`"),
        (None, None) => return Ok(()),
    };
    match hook(session, method, &["activate"], "activate", vec![json!(origin(session))]).await {
        Ok(_) => Ok(()),
        Err(error) => failed(&method.name, &error.message),
    }
}

/// What the extensions add to the instructions.
pub(crate) async fn prompt_texts(session: &Arc<Session>) -> String {
    texts(session, Capability::Prompt, "prompt", 0).await
}

/// What the extensions add to the summary that is made at the message `turn`.
pub(crate) async fn handoff_texts(session: &Arc<Session>, turn: u32) -> String {
    texts(session, Capability::CompactionHandoff, "handoff", turn).await
}

async fn texts(session: &Arc<Session>, may: Capability, name: &str, turn: u32) -> String {
    let mut all = String::new();
    for extension in extensions_that(session, may) {
        let answer = hook(session, extension, &[name], &format!("{name}:{turn}"), vec![json!(origin(session))]).await;
        if let Ok(Value::String(text)) = answer
            && !text.trim().is_empty()
        {
            all += &format!("\n\nFrom the extension {}:\n{}", extension.name, clip(text.trim(), MAX_TEXT_BYTES));
        }
    }
    all
}

/// Tells the extensions that a turn has ended, at the message `turn` of a model's. A failure of theirs is only logged.
pub(crate) async fn settle(session: &Arc<Session>, turn: u32, end: Result<&Value, &Error>) {
    if session.job.options.exec {
        return;
    }
    for extension in extensions_that(session, Capability::Settled) {
        let told = json!({ "input": session.job.input, "result": end.ok(), "error": end.err() });
        let args = vec![json!(origin(session)), session.env.redactor().value(told)];
        let _ = hook(session, extension, &["settled"], &format!("settled:{turn}"), args).await;
    }
}

/// Runs a tool of an extension's, for the call with this key.
pub(super) async fn run_tool(
    session: &Arc<Session>,
    key: &str,
    name: &str,
    tool: &str,
    input: Value,
) -> Result<Value, Error> {
    let Some(extension) = session.extensions.iter().find(|it| it.name == name) else {
        let message = format!("the extension `{name}` is not active in this session");
        return Err(Error::new(ErrorCode::Denied, message).ran(false));
    };
    extension.require(Capability::RunTools)?;
    match hook(session, extension, &["tools", tool], key, vec![input, json!(origin(session))]).await {
        // The extension's limits are not the caller's, so their codes must not pass for those.
        Err(error) if error.code != ErrorCode::Denied => Err(Error::failed(format!("`{name}`: {}", error.message))),
        answer => answer,
    }
}
