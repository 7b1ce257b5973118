//! The one way that a call takes, from a script, a model or a handler: grant, schema, guards, hooks, approval, execute, record.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
    time::Duration,
};

use futures_util::FutureExt;
use rhizo_ledger::{
    Command, Unsynced,
    commands::{BeginCall, CallConditions, CallEnd, CallId, CallStart, FinishCall, step_name},
    defects::{Defect, planted},
    rules::{json, outcome},
};
use rhizo_schemas::{
    Decision, Error, ErrorCode,
    fleet::{Bytes, Span},
    summary_of_input,
    text::clip,
};
use serde_json::Value;
use tokio::{
    sync::oneshot,
    time::{Instant, sleep},
};
use tokio_util::{sync::CancellationToken, task::task_tracker::TaskTrackerToken};
use tracing::Instrument;

use super::{
    Execution, GRACE, Session,
    call_hooks::CallHooks,
    person,
    recording::{self, Begun, Named},
    spans,
    stopwatch::Running,
};
use crate::{
    catalog::Operation,
    fleet::{ApprovalNeed, Invoke, Nature, Tool},
    handles::{CallContext, CallRecord},
    live::RunningCall,
    ports::CallSeen,
    sync::{lock, panic_message},
};

/// Makes a call. `key` names it within the task, so that after a restart it is answered from the record.
pub(crate) async fn call(
    execution: &Arc<Execution>,
    key: String,
    operation: &str,
    input: Result<Value, Error>,
) -> CallEnd {
    let session = &execution.session;
    let (begun, _open) = recording::begin(session, operation, input.as_ref().ok());
    let mut call = Call::new(execution.clone(), key, operation, begun);
    call.hooks = input.as_ref().ok().and_then(|input| CallHooks::of(execution, operation, input));
    let admitted = match call.admit(input) {
        Ok(admitted) => admitted,
        Err(refusal) => return detach(session, call.refuse(refusal)).await,
    };
    let span = spans::of_call(session, operation, execution.tool_call.as_deref());
    let tool = &admitted.operation.tool;
    let end = if tool.nature != Nature::Outside {
        call.run_unrecorded(admitted).instrument(span.clone()).await
    } else if !tool.has_effects() {
        detach(session, call.run_unrecorded(admitted).instrument(span.clone())).await
    } else {
        let turn = if tool.in_order { Some(Turn::take(session)) } else { None };
        detach(session, call.run_recorded(admitted, turn).instrument(span.clone())).await
    };
    spans::record_end(&span, &end.answer);
    end
}

/// Makes one call outside any pass.
pub(crate) async fn call_directly(session: &Arc<Session>, key: String, operation: &str, input: Value) -> CallEnd {
    let execution = Execution::new(session, key.clone(), session.catalog_for(operation).await, None);
    call(&Arc::new(execution), key, operation, Ok(input)).await
}

/// Asks a person about something that an outside agent will do by itself.
pub(crate) async fn confirm(session: &Arc<Session>, key: String, operation: &str, input: Value) -> Result<(), Error> {
    put_to_person(session, key, operation, ApprovalNeed::Confirm, input, None).await.map(drop)
}

/// Asks a person a question for a running call.
pub(super) async fn ask(
    session: &Arc<Session>,
    key: String,
    question: &str,
    cancelled: CancellationToken,
) -> Result<String, Error> {
    let input = serde_json::json!({ "question": clip(&session.env.redactor().text(question.into()), 8000) });
    let answer = put_to_person(session, key, "user.ask", ApprovalNeed::Question, input, Some(cancelled)).await?;
    Ok(json::plain(&answer))
}

/// A call that does nothing but wait for a person. It gives their answer, or null for a plain yes.
async fn put_to_person(
    session: &Arc<Session>,
    key: String,
    operation: &str,
    need: ApprovalNeed,
    input: Value,
    cancelled: Option<CancellationToken>,
) -> Result<Value, Error> {
    let execution = Execution::new(session, key.clone(), session.catalog(|_| false).await, None);
    let (begun, _open) = recording::begin(session, operation, None);
    let mut call = Call::new(Arc::new(execution), key, operation, begun);
    if let Some(cancelled) = cancelled {
        call.context.cancelled = cancelled;
    }
    let approval = Some(person::request(session, &call.context, need, input));
    let end = match call.begin(Ok(CallConditions { replay_safe: false, approval }), None).await {
        Beginning::Run(started) => {
            let answer = if let Some(Decision::Answer(text)) = started.decision { text.into() } else { Value::Null };
            call.finish(CallEnd::ran(Ok(answer))).await?
        }
        Beginning::Ended(end) | Beginning::Replayed(end) => end,
        Beginning::Stopped(error) => return Err(error),
    };
    end.answer
}

/// Runs a call on a task of its own, so that it is recorded even if its caller stops waiting.
pub(super) async fn detach(session: &Session, call: impl Future<Output = CallEnd> + Send + 'static) -> CallEnd {
    let gone = session.gone.clone();
    let halted = session.env.halted.clone();
    let running = session.calls.spawn(async move {
        tokio::select! {
            biased;
            () = halted.cancelled() => None,
            () = gone.cancelled() => None,
            end = call => Some(end),
        }
    });
    match running.await {
        Ok(Some(end)) => end,
        // The caller is going down too, and must not act on an answer that was never recorded.
        Ok(None) => std::future::pending().await,
        Err(_) => lost(),
    }
}

fn lost() -> CallEnd {
    let message = "the call ended without an answer; check whether it took effect";
    CallEnd::ran(Err(Error::new(ErrorCode::DispatchLost, message).ran(true)))
}

/// A call's turn among those that run in order.
struct Turn {
    earlier: Option<oneshot::Receiver<()>>,
    /// The next call goes once this is dropped.
    _ours: oneshot::Sender<()>,
}

impl Turn {
    fn take(session: &Session) -> Self {
        let (ours, next) = oneshot::channel();
        Self { earlier: lock(&session.last_in_order).replace(next), _ours: ours }
    }

    async fn wait(&mut self) {
        if let Some(earlier) = self.earlier.take() {
            let _ = earlier.await;
        }
    }
}

/// A call that has passed its grant, its schema and the guards.
struct Admitted {
    operation: Arc<Operation>,
    invoke: Invoke,
    conditions: CallConditions,
    /// The call's input in a few words, for whoever watches.
    summary: String,
}

/// What the ledger says of a call that is about to run.
enum Beginning {
    Run(Started),
    /// The call is not to run.
    Ended(CallEnd),
    /// The call had ended before a restart.
    Replayed(CallEnd),
    /// The node has stopped.
    Stopped(Error),
}

/// A call whose start is committed.
struct Started {
    /// What the person said, if one was needed.
    decision: Option<Decision>,
    _shutdown_guard: TaskTrackerToken,
    _time: Option<Running>,
}

struct Call {
    execution: Arc<Execution>,
    context: CallContext,
    /// The name of the step that the call is a try of.
    step: Option<String>,
    begun: Begun,
    hooks: Option<Box<CallHooks>>,
    /// Whether its start and its result wait for the disk.
    needs_sync: bool,
}

impl Call {
    fn new(execution: Arc<Execution>, mut key: String, operation: &str, begun: Begun) -> Self {
        let step = step_name(&key).map(String::from);
        if planted(Defect::NewKeyForEachTry) && step.is_some() {
            key += &hex::encode(execution.session.env.settings.random::<8>());
        }
        Self {
            context: CallContext::new(execution.clone(), key, operation, execution.cancelled.clone()),
            execution,
            step,
            begun,
            hooks: None,
            needs_sync: true,
        }
    }

    fn session(&self) -> &Session {
        &self.execution.session
    }

    fn id(&self) -> CallId {
        let CallContext { key, operation, .. } = &self.context;
        let job = &self.session().job.row;
        CallId {
            root: job.root,
            task: job.id.task,
            key: key.clone(),
            operation: operation.clone(),
            has_effects: self.execution.catalog.has_effects(operation),
            is_resumed: job.started,
        }
    }

    fn admit(&self, input: Result<Value, Error>) -> Result<Admitted, Error> {
        let name = &self.context.operation;
        let operation = self.execution.catalog.authorise(name)?.clone();
        let input = input?;
        let env = &self.session().env;
        let tool = &operation.tool;
        let guards = &env.fleet().guards;
        let mut conditions = CallConditions { replay_safe: tool.replay_safe, approval: None };
        let summary = if tool.nature == Nature::Outside { summary_of_input(&input) } else { String::new() };
        // Most calls need no copy of their input.
        if !tool.may_ask() && guards.is_empty() && env.ports.probe.is_none() {
            return Ok(Admitted { invoke: self.bind(tool, input)?, operation, conditions, summary });
        }
        let invoke = self.bind(tool, input.clone())?;
        for guard in guards {
            catch_unwind(AssertUnwindSafe(|| guard(&self.context, &input)))
                .unwrap_or_else(|panic| Err(format!("a guard panicked: {}", panic_message(&*panic))))
                .map_err(|reason| Error::new(ErrorCode::Denied, format!("`{name}` was refused: {reason}")))?;
        }
        conditions.approval = person::needed(self.session(), &self.context, tool, &input)?;
        let invoke = self.probed(&operation, invoke, input, conditions.approval.is_some());
        Ok(Admitted { operation, invoke, conditions, summary })
    }

    fn bind(&self, tool: &Tool, input: Value) -> Result<Invoke, Error> {
        let bound = catch_unwind(AssertUnwindSafe(|| tool.bind(input))).unwrap_or_else(|panic| {
            Err(Error::new(ErrorCode::InvalidInput, format!("reading the input panicked: {}", panic_message(&*panic))))
        });
        bound.map_err(|error| Error::new(error.code, format!("`{}`: {}", self.context.operation, error.message)))
    }

    /// In a simulation, the probe stands between the runtime and the tool.
    fn probed(&self, operation: &Operation, invoke: Invoke, input: Value, confirm: bool) -> Invoke {
        let Some(probe) = self.session().env.ports.probe.clone() else { return invoke };
        let seen = CallSeen {
            task: self.context.task(),
            agent: self.context.agent().into(),
            key: self.context.idempotency_key(),
            operation: self.context.operation.clone(),
            input,
            module: operation.module.id.clone(),
            shared_grant: operation.module.shared_grant.clone(),
            access: operation.tool.access,
            replay_safe: operation.tool.replay_safe,
            announces_effects: operation.tool.announces_effects,
            confirm,
            step: self.step.clone(),
            compensates: self.session().job.options.compensates,
        };
        Box::new(move |context| probe.call(seen, invoke(context)))
    }

    /// Runs the pass's time, unless the tool waits for a reply or has a time of its own.
    fn time(&self, tool: Option<&Tool>) -> Option<Running> {
        if tool.is_some_and(|tool| tool.nature == Nature::Wait || tool.timeout.is_some()) {
            return None;
        }
        self.execution.stopwatch.as_ref().map(|stopwatch| stopwatch.run())
    }

    /// Runs a read, or a call whose effects in the ledger are their own record.
    async fn run_unrecorded(self, Admitted { operation, invoke, summary, .. }: Admitted) -> CallEnd {
        if let Err(refusal) = self.ask_hooks().await {
            return self.refuse(refusal).await;
        }
        let time = self.time(Some(&operation.tool));
        let began = Instant::now();
        let end = match operation.tool.nature {
            Nature::Outside => self.execute(&operation.tool, invoke, summary).await,
            Nature::Ledger | Nature::Wait => CallEnd::ran(invoke(self.context.clone()).await),
        };
        self.record(&end, began.elapsed());
        drop(time);
        self.tell_hooks(&end).await;
        self.tell_host(end)
    }

    /// Records that today's rules refuse the call, unless it ran before a restart.
    async fn refuse(self, refusal: Error) -> CallEnd {
        match self.begin(Err(refusal), None).await {
            Beginning::Ended(end) => self.end_unrun(end),
            Beginning::Replayed(end) => self.end_again(end),
            Beginning::Stopped(error) => CallEnd::ran(Err(error)),
            Beginning::Run(_) => lost(),
        }
    }

    async fn run_recorded(mut self, admitted: Admitted, mut turn: Option<Turn>) -> CallEnd {
        let Admitted { operation, invoke, conditions, summary } = admitted;
        if let Some(turn) = &mut turn {
            turn.wait().await;
        }
        if let Err(refusal) = self.ask_hooks().await {
            return self.refuse(refusal).await;
        }
        // A person or a hook would act on what a power cut can undo.
        self.needs_sync = !operation.tool.announces_effects || conditions.approval.is_some() || self.hooks.is_some();
        let mut started = match self.begin(Ok(conditions.clone()), Some(&operation.tool)).await {
            Beginning::Run(started) => started,
            Beginning::Ended(end) => return self.end_unrun(end),
            Beginning::Replayed(end) => {
                // The restart may have come before the hooks had run.
                self.tell_hooks(&end).await;
                return self.end_again(end);
            }
            Beginning::Stopped(error) => return CallEnd::ran(Err(error)),
        };
        if let (Some(request), Some(decision)) = (conditions.approval, started.decision.take()) {
            self.context.decision = Some(Arc::new((request.approval, decision)));
        }
        let began = Instant::now();
        let mut end = self.execute(&operation.tool, invoke, summary).await;
        if let Err(error) = &mut end.answer {
            error.may_have_run.get_or_insert(true);
        }
        // Queued first, so that no call is finished in the ledger and missing from the recording.
        self.record(&end, began.elapsed());
        let end = match self.finish(end).await {
            Ok(end) => end,
            Err(stopped) => return CallEnd::ran(Err(stopped)),
        };
        drop(started);
        self.tell_hooks(&end).await;
        self.tell_host(end)
    }

    async fn ask_hooks(&self) -> Result<(), Error> {
        let Some(hooks) = &self.hooks else { return Ok(()) };
        Box::pin(hooks.before(self.session(), &self.context)).await
    }

    async fn tell_hooks(&self, end: &CallEnd) {
        if let (Some(hooks), Ok(result)) = (&self.hooks, &end.answer) {
            Box::pin(hooks.after(self.session(), &self.context, result)).await;
        }
    }

    /// Commits the call's start. If it needs a person, this waits until the ledger has a decision.
    async fn begin(&self, admitted: Result<CallConditions, Error>, tool: Option<&Tool>) -> Beginning {
        let session = self.session();
        let id = self.id();
        let needs_person = admitted.as_ref().is_ok_and(|conditions| conditions.approval.is_some());
        loop {
            let shutdown_guard = session.env.shutdown_guards.token();
            let time = self.time(tool);
            // Before the ledger is asked, so that no decision can slip between the two.
            let mut changed = None;
            if needs_person {
                changed = Some(session.env.writer.signals.watch_approval(self.context.approval_id()));
            }
            let start = self.commit(BeginCall { call: id.clone(), admitted: admitted.clone() }).await;
            let (approval, changed) = match (start, changed) {
                (Ok(CallStart::Run(decision)), _) => {
                    return Beginning::Run(Started { decision, _shutdown_guard: shutdown_guard, _time: time });
                }
                (Ok(CallStart::Wait(approval)), Some(changed)) => (approval, changed),
                (Ok(CallStart::Wait(_)), None) => return Beginning::Ended(lost()),
                (Ok(CallStart::Ended(end)), _) => return Beginning::Ended(end),
                (Ok(CallStart::Replayed(end)), _) => return Beginning::Replayed(end),
                (Err(error), _) => return Beginning::Stopped(error),
            };
            // Neither a shutdown nor the pass's time waits for a person.
            drop((shutdown_guard, time));
            if let Some(refused) = person::wait(session, &self.context, &id, *approval, changed).await {
                return Beginning::Ended(refused);
            }
            session.unless_held().await;
        }
    }

    async fn finish(&self, end: CallEnd) -> Result<CallEnd, Error> {
        self.commit(FinishCall { call: self.id(), end }).await
    }

    async fn commit<C: Command>(&self, command: C) -> Result<C::Answer, Error> {
        let env = &self.session().env;
        let needs_sync = self.needs_sync && !planted(Defect::ActBeforeSync);
        if needs_sync { env.commit(command).await } else { env.commit(Unsynced(command)).await }
    }

    async fn execute(&self, tool: &Tool, invoke: Invoke, summary: String) -> CallEnd {
        let cancelled = &self.context.cancelled;
        if cancelled.is_cancelled() {
            return CallEnd::refused(Error::new(ErrorCode::Cancelled, "the call was cancelled before it began"));
        }
        let signal = cancelled.child_token();
        let mut context = self.context.clone();
        context.cancelled = signal.clone();
        let Session { env, job, .. } = self.session();
        let model_call = if self.execution.tool_call.is_some() { Some(self.execution.key.clone()) } else { None };
        let running = RunningCall::new(&env.board, &context.operation, summary, model_call);
        let _listed = env.board.list_call(job.row.root, job.task(), running.clone());
        context.running = Some(running);
        if let Some(time) = tool.timeout.or_else(|| Some(self.execution.stopwatch.as_ref()?.left())) {
            context.deadline = context.deadline.min(env.clock.now() + time);
        }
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
        let has_timed_out = signal.is_cancelled() && !cancelled.is_cancelled();
        CallEnd::ran(match (answer, tool.timeout) {
            (Ok(value), _) => self.check_result(tool, value),
            (Err(error), Some(timeout)) if has_timed_out => {
                let message = format!("`{}` did not answer within its {}", self.context.operation, Span(timeout));
                Err(Error::failed(message).ran(error.may_have_run != Some(false)))
            }
            (Err(error), _) => Err(outcome::bounded(error)),
        })
    }

    fn check_result(&self, tool: &Tool, value: Value) -> Result<Value, Error> {
        let size = json::size(&value);
        let limit = self.execution.limits.call_result;
        if size > limit {
            let message = format!("the call's result is {size} bytes, over {}; ask for less", Bytes(limit));
            return Err(Error::new(ErrorCode::ResultTooLarge, message));
        }
        if let Some(schema) = &tool.output
            && let Err(problem) = schema.check(&value, "the result")
        {
            let name = &self.context.operation;
            let message = format!("`{name}` ran, but its result does not fit its own schema: {problem}");
            return Err(Error::new(ErrorCode::InvalidOutput, message));
        }
        Ok(value)
    }

    fn record(&self, end: &CallEnd, took: Duration) {
        let CallContext { key, operation, .. } = &self.context;
        let tool = self.execution.catalog.snapshot.get(operation).map(|operation| &operation.tool);
        self.begun.record(self.session(), Named { key, operation, tool }, &end.answer, took);
    }

    /// Ends a call whose tool is not to run.
    fn end_unrun(&self, end: CallEnd) -> CallEnd {
        self.record(&end, Duration::ZERO);
        if let Err(error) = &end.answer {
            self.begun.show_refusal(self.session(), &self.context.operation, error);
        }
        self.tell_host(end)
    }

    /// Ends a call that had ended before a restart. The recording of one that a crash cut off may not have been committed.
    fn end_again(&self, end: CallEnd) -> CallEnd {
        if end.answer.as_ref().is_err_and(|error| error.code == ErrorCode::OutcomeUnknown) {
            self.record(&end, Duration::ZERO);
        }
        end
    }

    /// Passes a call that has just ended by the host's `on_call`. A panic there changes nothing.
    fn tell_host(&self, end: CallEnd) -> CallEnd {
        let Some(on_call) = &self.session().env.ports.on_call else { return end };
        let operation = self.execution.catalog.snapshot.get(&self.context.operation);
        let rendering = match (operation.and_then(|operation| operation.tool.render.as_ref()), &end.answer) {
            (Some(render), Ok(value)) => catch_unwind(AssertUnwindSafe(|| render(value))).ok(),
            _ => None,
        };
        let record = CallRecord {
            task: self.context.task(),
            agent: self.context.agent().into(),
            operation: self.context.operation.clone(),
            value: end.answer.as_ref().ok().cloned(),
            rendering,
            error: end.answer.as_ref().err().cloned(),
            verdict: end.verdict,
        };
        let _ = catch_unwind(AssertUnwindSafe(|| on_call(record)));
        end
    }
}
