//! Seeing one task through, on whichever process's node.

use std::{collections::BTreeSet, time::Duration};

use rhizo_actors::{Denial, Records};
use rhizo_schemas::{Error, ErrorCode, EventKind, TaskId, TaskReport, Usage, text::clip};
use serde_json::{Value, json};

use super::{
    args::{Approvals, Attendance},
    attend::Attendant,
    output::{self, Status},
    progress::Progress,
    project::Project,
    runtime::{Interrupts, block_on},
    service::{
        Launch, Owner, Request, Role, Started, Wishes, Work,
        background::{self, Job},
    },
    summary,
};

pub(super) const REFRESH: Duration = Duration::from_millis(100);

/// What `--json` prints when no task was sent.
pub(super) fn unsent(error: &Error) -> Value {
    unfinished(None, "failed", error, Usage::default())
}

fn unfinished(task: Option<TaskId>, outcome: &str, error: &Error, usage: Usage) -> Value {
    json!({ "task": task, "outcome": outcome, "result": null, "error": error, "usage": usage })
}

pub(super) enum Ending {
    Report(TaskReport),
    Interrupted,
    Halted(Error),
}

/// Another process has limits of its own, so there the flags bound only the task.
fn bounded(mut work: Work, wishes: &Wishes, owner: &Owner) -> Request {
    if let (Work::Task(order), Owner::There(_)) = (&mut work, owner) {
        (order.timeout, order.budget_usd) = (wishes.timeout, wishes.budget_usd);
    }
    Request::Start(work)
}

pub(super) fn see_through(
    project: &Project,
    wishes: &Wishes,
    mut work: Work,
    attendance: &Attendance,
    json: bool,
) -> Result<Status, Error> {
    if let Work::Task(order) = &mut work {
        order.never_asks = attendance.approvals == Some(Approvals::Deny);
    }
    block_on(async {
        let mut owner = Owner::reach(project, wishes, Role::Run).await?;
        let (mut interrupts, records) = (Interrupts::listen()?, owner.records(project)?);
        // A task that is sent only now has an agent, so the open work need not be read for it.
        let is_new = matches!(&work, Work::Task(order) if order.key.is_none());
        let is_exec = matches!(&work, Work::Task(order) if order.exec);
        let mut progress = Progress::new(records.last_event()?, is_exec && json);
        let task = match owner.ask::<Started>(bounded(work, wishes, &owner)).await {
            Ok(started) => started.task(),
            Err(error) => {
                if error.code == ErrorCode::UnknownAgent {
                    super::node::warn_of_outdated(&owner).await;
                }
                return part(&owner, &mut interrupts, true).await.and(Err(error));
            }
        };
        if !is_new {
            warn_of_absent_agents(&records, task);
        }
        let ending = loop {
            let mut attendant = Attendant::new(attendance.approvals, owner.is_service(), task);
            let following = follow(&owner, &records, task, &mut progress, &mut attendant, &mut interrupts);
            match super::node::warning_of_outdated(&owner, following).await {
                Ending::Halted(_) if matches!(owner, Owner::There(_)) && !owner.is_service() => {
                    owner = take_over(project, wishes, task, Role::Run).await?
                }
                ending => break ending,
            }
        };
        let records = owner.records(project)?;
        let mut more = if is_exec { pass_report(&records, task) } else { json!({}) };
        let usage = progress.finish();
        let denied: Vec<Denial> = owner.ask(Request::Denied(task)).await.unwrap_or_default();
        denied.iter().for_each(warn_of_denial);
        if !denied.is_empty() {
            more["denied"] = json!(denied);
        }
        let has_ended = matches!(ending, Ending::Report(_));
        let status = conclude(project, task, ending, usage, more, json);
        if let (true, Err(error)) = (has_ended, part(&owner, &mut interrupts, has_ended).await) {
            output::warn(&error.message);
        }
        Ok(status)
    })
}

/// Goes on with a tree whose node has stopped under it.
async fn take_over(project: &Project, wishes: &Wishes, root: TaskId, role: Role) -> Result<Owner, Error> {
    tokio::time::sleep(REFRESH).await;
    let owner = Owner::reach(project, wishes, role).await?;
    match owner.ask::<Started>(Request::Start(Work::Resume(root))).await {
        Err(error) if error.code != ErrorCode::Stopped => Err(error),
        _ => Ok(owner),
    }
}

/// Leaves the node. If it is this command's and is not waited for, those who have joined it take over.
pub(super) async fn part(owner: &Owner, interrupts: &mut Interrupts, wait_for_guests: bool) -> Result<(), Error> {
    if wait_for_guests {
        tokio::select! {
            () = owner.linger() => {}
            () = interrupts.next() => {}
        }
    }
    tokio::select! {
        biased;
        stopped = owner.leave() => stopped,
        () = interrupts.next() => Ok(()),
    }
}

fn warn_of_absent_agents(records: &Records, root: TaskId) {
    let waiting = records.activities().unwrap_or_default().into_iter();
    let absent: BTreeSet<_> =
        waiting.filter(|it| it.root == root && it.waits_for == "agent").map(|it| it.agent).collect();
    for agent in absent {
        output::warn(&format!(
            "the task waits for `{agent}`, which is not in the fleet; put it back and resume, or `rhizo agent remove {agent}`"
        ));
    }
}

fn warn_of_denial(Denial { chain, operation, summary, .. }: &Denial) {
    let call = format!("{}: {operation} {}", chain.join(" → "), clip(summary, 300));
    output::warn(&format!("denied, since nobody can be asked (see --approvals): {}", output::one_line(&call)));
}

/// Hands work to the service, or else to a process that ends with it. Only if `may_ask` is a terminal asked for trust.
pub(super) async fn detach(project: &Project, wishes: &Wishes, work: Work, may_ask: bool) -> Result<Started, Error> {
    if let Some(service) = Owner::service(project, wishes).await? {
        return service.ask(bounded(work, wishes, &service)).await;
    }
    if may_ask {
        Owner::await_turn(project, wishes, &Launch::new(project, wishes)?).await?;
    }
    tokio::task::block_in_place(|| background::spawn(project, &Job::Work(wishes.clone(), work)))
}

/// That process's own side. What needs a person waits in the inbox.
pub(super) fn in_background(project: &Project, wishes: &Wishes, work: Work) -> Result<Status, Error> {
    block_on(async {
        let (mut owner, mut interrupts) = (Owner::reach(project, wishes, Role::Detached).await?, Interrupts::listen()?);
        let started = owner.ask(bounded(work, wishes, &owner)).await;
        background::answer(started.as_ref());
        while let (Ok(Started::Task(root) | Started::Note(root)), false) = (&started, owner.is_service()) {
            let ended = async {
                let _ = owner.ask::<TaskReport>(Request::Outcome(*root)).await;
                owner.ask::<()>(Request::Quiet(*root)).await
            };
            let is_cut_off = tokio::select! {
                ended = ended => ended.is_err() && matches!(&owner, Owner::There(guest) if guest.hello.role == Role::Run),
                () = interrupts.next() => return owner.leave().await.map(|()| Status::Interrupted),
            };
            if !is_cut_off {
                break;
            }
            owner = take_over(project, wishes, *root, Role::Detached).await?;
        }
        part(&owner, &mut interrupts, true).await.map(|()| Status::Completed)
    })
}

/// Waits for the task, and for the notes that it leaves behind.
async fn follow(
    owner: &Owner,
    records: &Records,
    task: TaskId,
    progress: &mut Progress,
    attendant: &mut Attendant,
    interrupts: &mut Interrupts,
) -> Ending {
    let presence = attendant.presence;
    let mut ended = std::pin::pin!(async {
        owner.ask::<()>(Request::Attend(task, presence)).await?;
        owner.ask::<TaskReport>(Request::Outcome(task)).await?;
        owner.ask::<()>(Request::Quiet(task)).await?;
        // The notes may have added to its usage.
        owner.ask(Request::Outcome(task)).await
    });
    loop {
        let ending = tokio::select! {
            biased;
            report = &mut ended => Some(report.map_or_else(Ending::Halted, Ending::Report)),
            () = interrupts.next() => Some(owner.ask(Request::Pause(task)).await.map_or_else(Ending::Halted, |()| Ending::Interrupted)),
            request = attendant.typed() => {
                // It may have been answered elsewhere in the same moment.
                let _ = owner.ask::<()>(request).await;
                None
            }
            () = tokio::time::sleep(REFRESH) => None,
        };
        if ending.is_some() || !attendant.is_prompting() {
            progress.update(records, task);
        }
        match ending {
            Some(ending) => return ending,
            None => attendant.look(records, progress),
        }
    }
}

fn pass_report(records: &Records, task: TaskId) -> Value {
    let events = records.events(Some(task), 0).unwrap_or_default();
    let report = events.into_iter().rev().find_map(|event| match event.kind {
        EventKind::PassEnded(report) if event.task == Some(task) => Some(report),
        _ => None,
    });
    let report = report.unwrap_or_default();
    json!({ "logs": report.logs, "calls": report.calls, "calls_omitted": report.calls_omitted })
}

/// The options that chose the project, its state, the fleet and the grants. Without them a task could fail.
const TO_GO_ON: [&str; 8] =
    ["-C", "--fleet", "--state", "--allow", "--approvals", "--model", "--trust", "--no-project-config"];

fn resume_command(task: TaskId) -> String {
    command_with("resume", &task.to_string(), &TO_GO_ON)
}

/// A command for the user to type, with those of `options` that this one was given.
pub(super) fn command_with(verb: &str, task: &str, options: &[&str]) -> String {
    let mut words = vec!["rhizo".into(), verb.into(), task.to_owned()];
    let mut typed = std::env::args_os().map(|word| word.to_string_lossy().into_owned()).take_while(|word| word != "--");
    while let Some(word) = typed.next() {
        let name = if word.starts_with("-C") { "-C" } else { word.split('=').next().unwrap_or_default() };
        if options.contains(&name) {
            let value_follows = word == name && !["--trust", "--no-project-config"].contains(&name);
            words.push(word);
            if value_follows {
                words.extend(typed.next());
            }
        }
    }
    shlex::try_join(words.iter().map(String::as_str)).unwrap_or_default()
}

pub(super) fn conclude(
    project: &Project,
    task: TaskId,
    ending: Ending,
    usage: Usage,
    more: Value,
    json: bool,
) -> Status {
    let final_usage = if let Ending::Report(report) = &ending { Some(report.usage) } else { None };
    let (mut object, error, status) = match ending {
        Ending::Report(report) => {
            let status = report.error.as_ref().map_or(Status::Completed, Status::of_failure);
            (json!(report), report.error, status)
        }
        Ending::Interrupted => {
            let error =
                Error::new(ErrorCode::Stopped, format!("the task is paused; go on with `{}`", resume_command(task)));
            (unfinished(Some(task), "paused", &error, usage), Some(error), Status::Interrupted)
        }
        Ending::Halted(error) => (unfinished(Some(task), "paused", &error, usage), Some(error), Status::Failed),
    };
    if let (Some(object), Value::Object(more)) = (object.as_object_mut(), more) {
        object.extend(more);
    }
    match error {
        _ if json => output::print_json(&object),
        Some(error) if status == Status::Interrupted => output::say(&format!("Interrupted: {}", error.message)),
        Some(error) => {
            output::print_error(&error);
            if error.code == ErrorCode::BudgetExceeded && error.message.contains("`limits.cost_usd`") {
                let command = command_with("run", &format!("--continue={task}"), &TO_GO_ON);
                output::say(&format!("To go on with another budget: {command} --budget DOLLARS"));
            }
        }
        None => output::print_value(&object["result"]),
    }
    if !json
        && let Some(usage) = final_usage
        && let Ok(records) = project.records()
    {
        summary::print(project, &records, task, usage);
    }
    status
}
