//! The one way that a call takes, from a script, a model or a handler: grant, schema, guards, approval, execute, record.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
};

use futures_util::{FutureExt, future::OptionFuture};
use rhizo_schemas::{
    Error, ErrorCode,
    fleet::{Bytes, Span},
};
use serde_json::Value;
use tokio::{sync::oneshot, time::sleep};
use tracing::Instrument;

use super::{
    CallContext, Called, Execution, GRACE, Work,
    record::{Begun, Record, Terms},
    stopwatch::Running,
};
use crate::{
    Tool,
    actors::supervision::panic_message,
    catalog::Operation,
    env::lock,
    fleet::{Invoke, Nature},
    ports::CallSeen,
    rules::{json, outcome},
};

/// A call that has passed its grant, its schema and the guards.
struct Admitted {
    operation: Arc<Operation>,
    invoke: Invoke,
    terms: Terms,
}

/// A call's place among those that run in order.
struct Turn {
    earlier: Option<oneshot::Receiver<()>>,
    ours: oneshot::Sender<()>,
}

impl Turn {
    /// The next call goes once what this returns is dropped.
    async fn wait(self) -> oneshot::Sender<()> {
        OptionFuture::from(self.earlier).await;
        self.ours
    }
}

impl Work {
    /// Makes a call. `key` names it within the task, so that after a restart it is answered from the record.
    pub(crate) async fn call(
        self: &Arc<Self>,
        execution: &Arc<Execution>,
        key: String,
        operation: &str,
        input: Result<Value, Error>,
    ) -> Called {
        let context = CallContext::new(self, execution, key, operation);
        match context.admit(input) {
            Ok(call) if call.operation.tool.nature != Nature::Outside => context.run_unrecorded(call).await,
            Ok(call) if !call.operation.tool.has_effects() => {
                self.detach(operation, context.run_unrecorded(call)).await
            }
            admitted => {
                let turn = admitted.as_ref().is_ok_and(|call| call.operation.tool.in_order).then(|| self.take_turn());
                self.detach(operation, context.run_recorded(admitted, turn)).await
            }
        }
    }

    /// Makes one call outside any pass.
    pub(crate) async fn call_directly(self: &Arc<Self>, key: String, operation: &str, input: Value) -> Called {
        let execution = Execution::new(self, key.clone(), self.catalog_for(operation).await, None);
        self.call(&Arc::new(execution), key, operation, Ok(input)).await
    }

    fn take_turn(&self) -> Turn {
        let (ours, next) = oneshot::channel();
        Turn { earlier: lock(&self.last_in_order).replace(next), ours }
    }

    /// Runs a call on a task of its own, so that it is recorded even if its caller stops waiting.
    async fn detach(&self, operation: &str, call: impl Future<Output = Called> + Send + 'static) -> Called {
        let (gone, halted) = (self.gone.clone(), self.env.halted.clone());
        let call = call.instrument(tracing::debug_span!(parent: &self.span, "call", operation));
        let running = self.calls.spawn(async move {
            tokio::select! {
                biased;
                () = halted.cancelled() => None,
                () = gone.cancelled() => None,
                called = call => Some(called),
            }
        });
        match running.await {
            Ok(Some(called)) => called,
            // The caller is going down too, and must not act on an answer that was never recorded.
            Ok(None) => std::future::pending().await,
            Err(_) => Called::ran(Err(lost())),
        }
    }
}

fn lost() -> Error {
    Error::new(ErrorCode::DispatchLost, "the call ended without an answer; check whether it took effect").ran(true)
}

fn cancelled_unstarted() -> Called {
    Called::refused(Error::new(ErrorCode::Cancelled, "the call was cancelled before it began"))
}

impl CallContext {
    fn admit(&self, input: Result<Value, Error>) -> Result<Admitted, Error> {
        let operation = self.catalog().authorise(&self.operation)?.clone();
        let (env, tool, input) = (&self.work.env, &operation.tool, input?);
        let guards = &env.in_force().guards;
        let kept = (tool.may_ask() || !guards.is_empty() || env.probe.is_some()).then(|| input.clone());
        let bound = catch_unwind(AssertUnwindSafe(|| tool.bind(input))).unwrap_or_else(|panic| {
            Err(Error::new(ErrorCode::InvalidInput, format!("reading the input panicked: {}", panic_message(&*panic))))
        });
        let invoke =
            bound.map_err(|error| Error::new(error.code, format!("`{}`: {}", self.operation, error.message)))?;
        let mut terms = Terms { replay_safe: tool.replay_safe, approval: None, rule: None };
        let Some(input) = kept else { return Ok(Admitted { operation, invoke, terms }) };
        for guard in guards {
            catch_unwind(AssertUnwindSafe(|| guard(self, &input)))
                .unwrap_or_else(|panic| Err(format!("a guard panicked: {}", panic_message(&*panic))))
                .map_err(|reason| {
                    Error::new(ErrorCode::Denied, format!("`{}` was refused: {reason}", self.operation))
                })?;
        }
        (terms.approval, terms.rule) = self.needs(tool, &input)?;
        Ok(Admitted { invoke: self.probed(&operation, invoke, input, terms.approval.is_some()), operation, terms })
    }

    /// In a simulation, the probe stands between the runtime and the tool.
    fn probed(
        &self,
        Operation { module, tool, .. }: &Operation,
        invoke: Invoke,
        input: Value,
        confirm: bool,
    ) -> Invoke {
        let Some(probe) = self.work.env.probe.clone() else { return invoke };
        let seen = CallSeen {
            task: self.task(),
            agent: self.agent().into(),
            key: self.idempotency_key(),
            operation: self.operation.clone(),
            input,
            module: module.id.clone(),
            shared_grant: module.shared_grant.clone(),
            access: tool.access,
            replay_safe: tool.replay_safe,
            confirm,
        };
        Box::new(move |context| probe.call(seen, invoke(context)))
    }

    /// Runs the pass's time, unless the tool waits for a reply or has a time of its own.
    fn time(&self, tool: Option<&Tool>) -> Option<Running> {
        let is_free = tool.is_some_and(|tool| tool.nature == Nature::Wait || tool.timeout.is_some());
        self.execution.stopwatch.as_ref().filter(|_| !is_free).map(|stopwatch| stopwatch.run())
    }

    /// For a read, and for a call whose effects in the ledger are their own record.
    async fn run_unrecorded(self, Admitted { operation, invoke, .. }: Admitted) -> Called {
        let _running = self.time(Some(&operation.tool));
        let called = match operation.tool.nature {
            Nature::Outside => self.execute(&operation.tool, invoke).await,
            Nature::Ledger | Nature::Wait => Called::ran(invoke(self.clone()).await),
        };
        self.tell_host(called)
    }

    async fn run_recorded(mut self, admitted: Result<Admitted, Error>, turn: Option<Turn>) -> Called {
        let (env, record) = (self.work.env.clone(), Record::of(&self));
        let (terms, call) = match admitted {
            Ok(Admitted { operation, invoke, terms }) => (Ok(terms), Some((operation, invoke))),
            Err(refusal) => (Err(refusal), None),
        };
        let _turn = OptionFuture::from(turn.map(Turn::wait)).await;
        let (decision, _holds) = loop {
            let holds = (env.irreplaceable.token(), self.time(call.as_ref().map(|call| &call.0.tool)));
            let (opened, terms) = (record.clone(), terms.clone());
            let (approval, decided) = match env.transact(move |tx| opened.begin(tx, terms)).await {
                Ok(Begun::Started(decision)) => break (decision, holds),
                Ok(Begun::Waiting(approval, decided)) => (approval, decided),
                Ok(Begun::Replayed(called)) => return called,
                Ok(Begun::Ended(called)) => return self.tell_host(called),
                Err(stopped) => return Called::ran(Err(stopped)),
            };
            drop(holds);
            if let Some(refused) = self.await_person(&record, *approval, decided).await {
                return self.tell_host(refused);
            }
            self.work.unless_held().await;
        };
        self.cleared = terms.ok().and_then(|terms| terms.approval).zip(decision).map(Arc::new);
        let Some((operation, invoke)) = call else { return Called::ran(Err(lost())) };
        let mut called = self.execute(&operation.tool, invoke).await;
        if let Err(error) = &mut called.answer {
            error.may_have_run.get_or_insert(true);
        }
        match env.transact(move |tx| record.finish(tx, &called).map(|()| called)).await {
            Ok(called) => self.tell_host(called),
            Err(stopped) => Called::ran(Err(stopped)),
        }
    }

    async fn execute(&self, tool: &Tool, invoke: Invoke) -> Called {
        if self.cancelled.is_cancelled() {
            return cancelled_unstarted();
        }
        let (mut context, signal) = (self.clone(), self.cancelled.child_token());
        let time = tool.timeout.or_else(|| self.execution.stopwatch.as_ref().map(|stopwatch| stopwatch.left()));
        context.deadline = time.map_or(self.deadline, |time| self.deadline.min(self.work.env.clock.now() + time));
        context.cancelled = signal.clone();
        let overdue = async {
            match tool.timeout {
                Some(timeout) => drop(signal.run_until_cancelled(sleep(timeout)).await),
                None => signal.cancelled().await,
            }
            signal.cancel();
            sleep(GRACE).await;
        };
        let answer = tokio::select! {
            biased;
            answer = AssertUnwindSafe(invoke(context)).catch_unwind() => {
                answer.unwrap_or_else(|panic| Err(Error::failed(format!("the tool panicked: {}", panic_message(&*panic)))))
            }
            () = overdue => Err(Error::new(ErrorCode::Cancelled, "the call was cancelled and did not end in time")),
        };
        let timed_out = tool.timeout.filter(|_| signal.is_cancelled() && !self.cancelled.is_cancelled());
        Called::ran(match (answer, timed_out) {
            (Ok(value), _) => self.check_result(tool, value),
            (Err(error), Some(timeout)) => {
                let message = format!("`{}` did not answer within its {}", self.operation, Span(timeout));
                Err(Error::failed(message).ran(error.may_have_run != Some(false)))
            }
            (Err(error), None) => Err(outcome::bounded(error)),
        })
    }

    fn check_result(&self, tool: &Tool, value: Value) -> Result<Value, Error> {
        let (size, limit) = (json::size(&value), self.execution.limits.call_result);
        if size > limit {
            let message = format!("the call's result is {size} bytes, over {}; ask for less", Bytes(limit));
            return Err(Error::new(ErrorCode::ResultTooLarge, message));
        }
        match tool.output.as_ref().and_then(|schema| schema.check(&value, "the result").err()) {
            Some(problem) => Err(Error::new(
                ErrorCode::InvalidOutput,
                format!("`{}` ran, but its result does not fit its own schema: {problem}", self.operation),
            )),
            None => Ok(value),
        }
    }
}
