//! Sending, reading and steering tasks.

use std::time::Duration;

use rhizo_schemas::{Error, Event, TaskId, Timestamp, fleet::Dollars};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::time::{Instant, timeout_at};

use super::{
    inbox::ApprovalView,
    refusal::invalid,
    route::{Call, Nothing},
};
use crate::{
    Entry, Records, TaskFilter, TaskGroup, TaskRef, TaskState, TaskSummary, TraceRow,
    service::{NewTask, Request, Started, Work},
};

const MAX_WAIT_SECONDS: u32 = 300;
const MAX_LISTED_TASKS: u32 = 500;
const MAX_TREE_ROWS: usize = 2000;

/// A task to send.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Sending {
    /// The task: text, or any JSON value.
    input: Value,
    /// Who gets it. Default: the fleet's entry.
    to: Option<String>,
    /// The same key again sends nothing, and gives the first task. With another input it is refused.
    key: Option<String>,
    /// Has the task take its turn in the session of this key, and share its state and conversation.
    session: Option<String>,
    /// A JSON Schema that the result must fit.
    schema: Option<Value>,
    /// How long the task may take, in milliseconds.
    #[schemars(range(min = 1))]
    timeout_ms: Option<u32>,
    /// The most that the task and its delegates may spend on models, in US dollars.
    budget_usd: Option<f64>,
    /// What happens to a call that needs a person. Default: `ask`.
    approvals: Option<Approvals>,
}

#[derive(PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Approvals {
    Ask,
    Deny,
}

/// A task, its result, and what its tree asks of a person.
#[derive(Serialize, JsonSchema)]
pub(super) struct TaskView {
    #[serde(flatten)]
    summary: TaskSummary,
    /// The root of the task's tree.
    root: TaskId,
    /// Whether the task has ended.
    done: bool,
    input: Value,
    /// The task's result, or null unless it has completed.
    result: Value,
    /// The calls and questions of the task's tree that wait for a person.
    approvals: Vec<ApprovalView>,
}

impl TaskView {
    pub(super) fn read(records: &Records, found: TaskRef) -> Result<Self, Error> {
        let summary = records.status(found.task)?;
        let (input, result) = records.reader.input_and_result(summary.task)?;
        let approvals = ApprovalView::blocking(records, found.root)?;
        Ok(Self { done: has_ended(&summary), summary, root: found.root, input, result, approvals })
    }
}

pub(super) fn has_ended(summary: &TaskSummary) -> bool {
    matches!(summary.state, TaskState::Ended(_))
}

pub(super) async fn send(Call { site, input: sending, .. }: Call<Sending>) -> Result<TaskView, Error> {
    if sending.input.as_str().is_some_and(|text| text.trim().is_empty()) {
        return Err(invalid("the task is empty; say what is to be done"));
    }
    if sending.budget_usd.is_some_and(|dollars| dollars <= 0.0) || sending.timeout_ms == Some(0) {
        return Err(invalid("`budget_usd` and `timeout_ms` must be above 0"));
    }
    let mut task = NewTask::new(sending.to.clone(), sending.input);
    task.options.key = sending.key;
    task.options.timeout = sending.timeout_ms.map(|ms| Duration::from_millis(ms.into()));
    task.options.never_asks = sending.approvals == Some(Approvals::Deny);
    task.options.mail.session = sending.session;
    task.options.mail.schema = sending.schema;
    task.options.mail.nano_usd = sending.budget_usd.map(|dollars| Dollars(dollars).nano());
    let task = site.start(task.into(), sending.to).await?.task();
    site.read(|records| TaskView::read(records, records.reader.locate(task)?))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Listing {
    /// Only the tasks that stand so.
    state: Option<TaskGroup>,
    /// Only the trees that are open, or in which anything has happened since this time.
    since: Option<Timestamp>,
    /// Only the tasks that were sent to this agent.
    to: Option<String>,
    /// Only the task with this key, and those whose id, agent, input, result or error hold all of these words.
    search: Option<String>,
    /// Only the tasks that were sent before this one. Give the last of a page to get the next page.
    before: Option<TaskId>,
    /// How many. Default 50.
    #[schemars(range(min = 1, max = MAX_LISTED_TASKS))]
    limit: Option<u32>,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct TaskList {
    tasks: Vec<TaskSummary>,
}

pub(super) async fn list(Call { site, input, .. }: Call<Listing>) -> Result<TaskList, Error> {
    let mut filter = TaskFilter::default().search(&input.search.unwrap_or_default());
    if let Some(limit) = input.limit {
        if !(1..=MAX_LISTED_TASKS).contains(&limit) {
            return Err(invalid(format!("`limit` must be from 1 to {MAX_LISTED_TASKS}")));
        }
        filter = filter.limit(limit);
    }
    if let Some(group) = input.state {
        filter = filter.group(group);
    }
    if let Some(time) = input.since {
        filter = filter.since(time);
    }
    if let Some(agent) = input.to {
        filter = filter.agent(agent);
    }
    if let Some(task) = input.before {
        filter = filter.before(task);
    }
    site.read(|records| Ok(TaskList { tasks: records.tasks(filter)? }))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Waiting {
    /// Wait up to so many seconds for the task to end. The reply is the same either way, so look at `done`.
    #[schemars(range(max = MAX_WAIT_SECONDS))]
    wait: Option<u32>,
    /// With `approval`, the wait also ends once the task's tree needs a person. Default: `end`.
    until: Option<Until>,
}

#[derive(PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Until {
    End,
    Approval,
}

pub(super) async fn read(call: Call<Waiting>) -> Result<TaskView, Error> {
    let seconds = call.input.wait.unwrap_or(0);
    if seconds > MAX_WAIT_SECONDS {
        return Err(invalid(format!("`wait` is in seconds, and may be at most {MAX_WAIT_SECONDS}")));
    }
    let found = call.task()?;
    if seconds > 0 {
        let deadline = Instant::now() + Duration::from_secs(seconds.into());
        timeout_at(deadline, wait(&call, found)).await.unwrap_or(Ok(()))?;
    }
    call.site.read(|records| TaskView::read(records, found))
}

async fn wait(call: &Call<Waiting>, found: TaskRef) -> Result<(), Error> {
    let is_over = |records: &Records| {
        let needs_person =
            call.input.until == Some(Until::Approval) && !records.approvals_blocking(found.root)?.is_empty();
        Ok(needs_person || has_ended(&records.status(found.task)?))
    };
    let mut watcher = call.site.watcher();
    let mut seen = None;
    loop {
        let last_event = watcher.latest().map(|live| live.version.last_event);
        // Words and output change the node's state many times a second, and end no wait.
        if (last_event.is_none() || last_event != seen) && call.site.read(is_over)? {
            return Ok(());
        }
        seen = last_event;
        watcher.changed().await;
    }
}

#[derive(Serialize, JsonSchema)]
pub(super) struct Cancelled {
    task: TaskId,
    /// False if the task and all of its work had ended already.
    cancelled: bool,
    /// Whether a node is running. Compensations wait for one.
    running: bool,
}

pub(super) async fn cancel(call: Call<Nothing>) -> Result<Cancelled, Error> {
    let task = call.task()?.task;
    let cancelled = call.site.read(|records| records.has_open_work(task))?;
    let running = call.site.errand::<()>(Request::Cancel(task)).await?.is_running;
    Ok(Cancelled { task, cancelled, running })
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Signalling {
    /// What the task receives.
    #[serde(default)]
    value: Value,
    /// The same key again sends nothing. Use a webhook's own event id.
    key: Option<String>,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct Signalled {
    task: TaskId,
    signal: String,
}

pub(super) async fn signal(call: Call<Signalling>) -> Result<Signalled, Error> {
    let task = call.task()?.task;
    let name = call.part("name").to_owned();
    let Signalling { value, key } = call.input;
    call.site.errand::<()>(Request::Signal { task, name: name.clone(), value, key }).await?;
    Ok(Signalled { task, signal: name })
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Messaging {
    /// What to say.
    text: String,
    /// Cancels the task if it is open, and goes on with its conversation as a new one.
    #[serde(default)]
    interrupt: bool,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct Messaged {
    /// The task that reads the message.
    task: TaskId,
    /// Whether that is the open task itself. Otherwise it is a new task, which goes on with the conversation.
    steered: bool,
}

pub(super) async fn message(call: Call<Messaging>) -> Result<Messaged, Error> {
    let task = call.task()?.task;
    let Messaging { text, interrupt } = call.input;
    if text.trim().is_empty() {
        return Err(invalid("the message is empty"));
    }
    let worker = call.site.read(|records| records.worker_of(task))?;
    let agent = worker.ok_or_else(|| invalid(format!("no agent of this node has worked on task {task}")))?;
    let work = if interrupt {
        let mut follow_up = NewTask::new(Some(agent), text);
        follow_up.interrupt(task);
        follow_up.into()
    } else {
        Work::Steer { task, agent, text }
    };
    let started = call.site.start(work, None).await?;
    Ok(Messaged { steered: matches!(started, Started::Steered(_)), task: started.task() })
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Reading {
    /// Also give the conversation that the task goes on with.
    earlier: Option<bool>,
}

#[derive(Serialize, JsonSchema)]
pub(super) struct Transcript {
    task: TaskId,
    /// The conversation that the task goes on with, if that was asked for.
    earlier: Vec<Entry>,
    entries: Vec<Entry>,
}

pub(super) async fn transcript(call: Call<Reading>) -> Result<Transcript, Error> {
    call.read_task(|records, TaskRef { task, .. }| {
        let earlier = if call.input.earlier == Some(true) { records.earlier_entries(task)? } else { Vec::new() };
        Ok(Transcript { task, earlier, entries: records.entries(task)? })
    })
}

#[derive(Serialize, JsonSchema)]
pub(super) struct Tree {
    task: TaskId,
    root: TaskId,
    /// The tree's tasks and notes, parents first.
    rows: Vec<TraceRow>,
    /// How many rows are left out, after the first 2,000.
    omitted: usize,
}

pub(super) async fn tree(call: Call<Nothing>) -> Result<Tree, Error> {
    call.read_task(|records, TaskRef { task, root, .. }| {
        let trace = records.trace(task)?;
        let all = trace.rows();
        let omitted = all.len().saturating_sub(MAX_TREE_ROWS);
        Ok(Tree { task, root, rows: all.into_iter().take(MAX_TREE_ROWS).cloned().collect(), omitted })
    })
}

#[derive(Serialize, JsonSchema)]
pub(super) struct EventList {
    events: Vec<Event>,
}

pub(super) async fn events(call: Call<Nothing>) -> Result<EventList, Error> {
    call.read_task(|records, TaskRef { task, .. }| {
        let mut events = records.events(task)?;
        events.retain(|event| event.task == Some(task));
        Ok(EventList { events })
    })
}
