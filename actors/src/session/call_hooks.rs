//! The fleet's `before_call` and `after_call` hooks.

use rhizo_schemas::{
    Error, ErrorCode,
    fleet::{Access, HookEvent},
    text::elide,
};
use serde_json::{Value, json};

use super::Session;
use crate::{
    fleet::{Hook, HookAnswer, HookedCall},
    handles::CallContext,
};

/// How much of a hook's words the agent gets.
const MAX_TEXT_BYTES: usize = 8 * 1024;

/// The hooks of one call.
pub(super) struct CallHooks {
    hooks: Vec<Hook>,
    input: Value,
}

impl CallHooks {
    pub(super) fn of(session: &Session, operation: &str, input: &Value) -> Option<Box<Self>> {
        let hooks: Vec<Hook> =
            session.env.fleet().hooks.iter().filter(|hook| hook.covers(operation)).cloned().collect();
        if hooks.is_empty() { None } else { Some(Box::new(Self { hooks, input: input.clone() })) }
    }

    /// Asks each hook in turn. The first that does not agree refuses the call.
    pub(super) async fn before(&self, session: &Session, call: &CallContext) -> Result<(), Error> {
        for hook in self.hooks.iter().filter(|hook| hook.on == HookEvent::BeforeCall) {
            let reason = match self.run(session, call, hook, None).await {
                Ok(HookAnswer { failure: None, .. }) => continue,
                Ok(HookAnswer { failure: Some(failure), text }) if text.is_empty() => format!(", with {failure}"),
                Ok(HookAnswer { text, .. }) => format!(": {text}"),
                Err(_) if call.cancelled.is_cancelled() => {
                    return Err(Error::new(ErrorCode::Cancelled, "the call was cancelled before it began"));
                }
                Err(problem) => format!(", since it could not be run: {problem}"),
            };
            let message = format!("`{}` was refused by {}{reason}", call.operation, hook.label);
            return Err(Error::new(ErrorCode::Denied, message));
        }
        Ok(())
    }

    /// Runs each hook for a call that has succeeded, and has the model told what they say.
    pub(super) async fn after(&self, session: &Session, call: &CallContext, result: &Value) {
        for hook in self.hooks.iter().filter(|hook| hook.on == HookEvent::AfterCall) {
            let (how, text) = match self.run(session, call, hook, Some(result)).await {
                Ok(HookAnswer { failure: None, text }) if text.is_empty() => continue,
                Ok(HookAnswer { failure: None, text }) => ("said".into(), text),
                Ok(HookAnswer { failure: Some(failure), text }) => (format!("ended with {failure}"), text),
                Err(problem) => ("could not be run".into(), problem),
            };
            let subject = self.input["path"].as_str().map(|path| format!(" of {path:?}")).unwrap_or_default();
            let id = call.idempotency_key();
            call.guide(format!("after `{}`{subject} (call {id:.6}), {} {how}:", call.operation, hook.label), text);
        }
    }

    async fn run(
        &self,
        session: &Session,
        call: &CallContext,
        hook: &Hook,
        result: Option<&Value>,
    ) -> Result<HookAnswer, String> {
        let redactor = session.env.redactor();
        let mut event = json!({
            "event": hook.on, "id": call.idempotency_key(), "task": call.task(), "agent": call.agent(),
            "operation": call.operation, "input": self.input,
        });
        if let Some(result) = result {
            event["result"] = result.clone();
        }
        let event = redactor.value(event);
        let may_write = ["files.write", "shell.run"].iter().any(|it| call.host.grant_for(it) == Access::Write);
        let hooked = HookedCall { context: call.clone(), access: if may_write { Access::Write } else { Access::Read } };
        let running = async {
            // Calls keep their order, and no two formatters meet in one file.
            let _turn = session.hook_turn.lock().await;
            hook.target.run(&event, Some(hooked)).await
        };
        let shown = |text: String| elide(&redactor.text(text), MAX_TEXT_BYTES).into_owned();
        match call.cancelled.run_until_cancelled(running).await {
            Some(Ok(HookAnswer { failure, text })) => Ok(HookAnswer { failure, text: shown(text) }),
            Some(Err(problem)) => {
                let problem = shown(problem);
                session.env.warn("hooks", format!("{} could not be run: {problem}", hook.label));
                Err(problem)
            }
            None => Err("the call was cancelled".into()),
        }
    }
}
