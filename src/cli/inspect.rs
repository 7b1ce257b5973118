//! `rhizo trace` and `rhizo audit verify`. Both only read, so they work while a task is running.

use std::collections::BTreeSet;

use serde_json::json;

use super::{
    output::{self, Status},
    tree::{self, Twig},
};
use crate::{
    Error, ErrorCode, Project, Records, TaskRef, Timestamp, Trace,
    text::{clip, count, one_line},
};

/// The task that was typed, or else the operator's latest.
pub(super) fn task_or_latest(records: &Records, typed: Option<&str>) -> Result<TaskRef, Error> {
    if let Some(typed) = typed {
        return records.find(typed);
    }
    let none = || Error::new(ErrorCode::UnknownTask, "no task has been sent yet; start with `rhizo run`");
    records.find(&records.latest()?.ok_or_else(none)?.to_string())
}

pub(super) fn trace(project: &Project, task: Option<&str>, json: bool) -> Result<Status, Error> {
    let records = project.records()?;
    let TaskRef { task, root, .. } = task_or_latest(&records, task)?;
    let mut events = records.events(task)?;
    let trace: Trace = events.iter().collect();
    // A root of another node stands for all of its tree that is here.
    let tops = if task == root { trace.tops() } else { &[task] };
    let twigs = tree::walk(&trace, tops, |_| true);
    if json {
        let shown: BTreeSet<_> = twigs.iter().map(|twig| twig.row.task).collect();
        events.retain(|event| event.task.is_some_and(|task| shown.contains(&task)));
        let tasks: Vec<_> = twigs.iter().map(|twig| twig.row).collect();
        output::print_json(&json!({ "task": task, "tasks": tasks, "events": events }));
    } else {
        let latest = events.last().map(|event| event.at).unwrap_or_default();
        let lines: Vec<String> = twigs.iter().flat_map(|twig| describe(twig, latest)).collect();
        output::print(&format!("{}\n{}", lines.join("\n"), tree::tally(&trace)));
    }
    Ok(Status::Completed)
}

fn describe(Twig { lines, row }: &Twig<'_>, now: Timestamp) -> Vec<String> {
    let mut details = Vec::new();
    details.extend(row.branch.iter().map(|branch| format!("branch: {branch}")));
    details.extend(row.warnings.iter().map(|warning| format!("warning: {warning}")));
    details.extend(row.logs.iter().map(|line| format!("log: {line}")));
    details.extend(row.error.iter().map(Error::to_string));
    // Sixteen digits are the time and two random bytes: enough to name a task to any command.
    let mut all = vec![format!("{:.16}  {lines}{}", row.task, clip(&tree::summary(row, now), 100))];
    all.extend(details.iter().map(|detail| format!("{:16}  {}  {}", "", tree::continued(lines), one_line(detail))));
    all
}

pub(super) fn audit(project: &Project, json: bool) -> Result<Status, Error> {
    let audit = project.records()?.audit()?;
    let ok = audit.problems.is_empty();
    if json {
        output::print_json(
            &json!({ "ok": ok, "mail": audit.mail, "records": audit.records, "tasks": audit.tasks, "problems": audit.problems }),
        );
    } else {
        audit.problems.iter().for_each(|problem| output::print(&one_line(&problem.message)));
        let checked = format!(
            "{}, {} and {}",
            count(audit.mail, "mail"),
            count(audit.records, "membership record"),
            count(audit.tasks, "task")
        );
        output::print(&if ok {
            format!("Verified {checked}.")
        } else {
            format!("Found {} in {checked}.", count(audit.problems.len() as u64, "problem"))
        });
    }
    Ok(if ok { Status::Completed } else { Status::Failed })
}
