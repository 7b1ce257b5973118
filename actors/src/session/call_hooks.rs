//! The fleet's `before_call` and `after_call` hooks.

use rhizo_schemas::{
    Error, ErrorCode,
    fleet::{Access, HookEvent},
    text::elide,
};
use serde_json::{Value, json};

use super::{Execution, Session};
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
    /// Why no call of the module may run: a hook names an operation that the module turns out not to have.
    flaw: Option<String>,
}

impl CallHooks {
    pub(super) fn of(execution: &Execution, operation: &str, input: &Value) -> Option<Box<Self>> {
        let fleet = execution.session.env.fleet();
        let hooks: Vec<Hook> = fleet.hooks.iter().filter(|hook| hook.covers(operation)).cloned().collect();
        let module = |name: &'_ str| name.split_once('.').map(|(module, _)| module.to_owned());
        let is_missing = |name: &&String| {
            !name.ends_with('*') && module(name) == module(operation) && execution.catalog.snapshot.get(name).is_none()
        };
        let flaw = fleet.hooks.iter().filter(|hook| hook.on == HookEvent::BeforeCall).find_map(|hook| {
            let missing = hook.operations.iter().find(is_missing)?;
            Some(format!("{} is for `{missing}`, which does not exist; the user has to correct that", hook.label))
        });
        if hooks.is_empty() && flaw.is_none() {
            None
        } else {
            Some(Box::new(Self { hooks, input: input.clone(), flaw }))
        }
    }

    /// Asks each hook in turn. The first that does not agree refuses the call.
    pub(super) async fn before(&self, session: &Session, call: &CallContext) -> Result<(), Error> {
        if let Some(flaw) = &self.flaw {
            return Err(Error::new(ErrorCode::Denied, format!("`{}` was refused: {flaw}", call.operation)));
        }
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
