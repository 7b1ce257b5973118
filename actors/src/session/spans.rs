//! A session's tracing spans, named by OpenTelemetry's conventions for generative AI. They hold no content.

use std::sync::Arc;

use rhizo_ledger::Job;
use rhizo_schemas::{Error, TaskId, TokenCount};
use tracing::{Span, dispatcher, field::Empty, info_span};

use super::Session;
use crate::{
    fleet::{Choice, Profile},
    runtime::Env,
    sync::lock,
};

/// A session's span, listed so that the sessions of its delegations can nest under it.
pub(crate) struct TaskSpan {
    env: Arc<Env>,
    task: TaskId,
    pub(crate) span: Span,
}

impl TaskSpan {
    pub(crate) fn open(env: &Arc<Env>, job: &Job, profile: &Profile) -> Self {
        let task = job.task();
        let parent = match job.parent() {
            Some(parent) => lock(&env.spans).get(&parent).cloned(),
            None => lock(&env.callers_spans).remove(&task),
        };
        let parent = parent.unwrap_or_else(Span::none);
        let span = under(&parent, || {
            info_span!(
                parent: parent.id(),
                "task",
                agent = %profile.name,
                %task,
                root = %job.row.root,
                otel.name = format!("invoke_agent {}", profile.name),
                gen_ai.operation.name = "invoke_agent",
                gen_ai.agent.name = %profile.name,
                otel.status_code = Empty,
                error.type = Empty,
            )
        });
        under(&span, || tracing::info!(parent: &span, from = %job.from, resumed = job.row.started, "session started"));
        lock(&env.spans).insert(task, span.clone());
        Self { env: env.clone(), task, span }
    }
}

impl Drop for TaskSpan {
    fn drop(&mut self) {
        lock(&self.env.spans).remove(&self.task);
    }
}

/// Runs `make` with the subscriber of `parent`. A caller's subscriber need not be this thread's, and only it knows that id.
pub(crate) fn under<T>(parent: &Span, make: impl Fn() -> T) -> T {
    parent.with_subscriber(|(_, subscriber)| dispatcher::with_default(subscriber, &make)).unwrap_or_else(make)
}

/// The span of one call. `tool_call` is the id of the model's call that it serves.
pub(super) fn of_call(session: &Session, operation: &str, tool_call: Option<&str>) -> Span {
    under(&session.span, || {
        info_span!(
            parent: &session.span,
            "call",
            otel.name = format!("execute_tool {operation}"),
            gen_ai.operation.name = "execute_tool",
            gen_ai.tool.name = operation,
            gen_ai.tool.call.id = tool_call,
            otel.status_code = Empty,
            error.type = Empty,
        )
    })
}

/// The span of one request to a model.
pub(crate) fn of_request(session: &Session, choice: &Choice, max_tokens: u32) -> Span {
    let (provider, model) = choice.model.identity().unwrap_or_else(|| ("custom".into(), choice.name.clone()));
    under(&session.span, || {
        info_span!(
            parent: &session.span,
            "chat",
            otel.name = format!("chat {model}"),
            otel.kind = "client",
            gen_ai.operation.name = "chat",
            gen_ai.provider.name = provider,
            gen_ai.request.model = model,
            gen_ai.request.max_tokens = i64::from(max_tokens),
            gen_ai.conversation.id = %session.job.first,
            gen_ai.usage.input_tokens = Empty,
            gen_ai.usage.output_tokens = Empty,
            otel.status_code = Empty,
            error.type = Empty,
        )
    })
}

/// The conventions count cached tokens as input too.
pub(crate) fn record_usage(span: &Span, tokens: TokenCount) {
    span.record("gen_ai.usage.input_tokens", tokens.prompt().cast_signed());
    span.record("gen_ai.usage.output_tokens", tokens.output.cast_signed());
}

/// Marks a span as failed, by the error's code. A message may hold content.
pub(crate) fn record_end<T>(span: &Span, end: &Result<T, Error>) {
    if let Err(error) = end {
        record_failure(span, error.code);
    }
}

pub(crate) fn record_failure(span: &Span, code: rhizo_schemas::ErrorCode) {
    span.record("otel.status_code", "error");
    span.record("error.type", tracing::field::display(code));
}
