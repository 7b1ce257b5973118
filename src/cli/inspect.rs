//! `rhizo trace` and `rhizo audit verify`. Both only read, so they work while a task is running.

use std::collections::BTreeSet;

use rhizo_schemas::{Error, Timestamp, text::clip};
use serde_json::json;

use super::{
    output::{self, Status, count, one_line},
    project::Project,
    tree::{Row, Tree, continued},
};
use crate::state;

pub(super) fn trace(project: &Project, task: Option<&str>, json: bool) -> Result<Status, Error> {
    let records = project.records()?;
    let (task, root) = project.task_or_latest(&records, task)?;
    let mut events = records.events(Some(root), 0)?;
    let mut tree = Tree::default();
    events.iter().for_each(|event| tree.take(event));
    // A root of another node stands for all of its tree that is here.
    let rows = tree.walk(Some(task).filter(|task| *task != root), &|_| true);
    if json {
        let shown: BTreeSet<_> = rows.iter().map(|(_, row)| row.task).collect();
        events.retain(|event| event.task.is_some_and(|task| shown.contains(&task)));
        let tasks: Vec<&Row> = rows.iter().map(|(_, row)| *row).collect();
        output::print_json(&json!({ "task": task, "tasks": tasks, "events": events }));
    } else {
        let latest = events.last().map(|event| event.at).unwrap_or_default();
        let lines: Vec<String> = rows.iter().flat_map(|(lines, row)| describe(lines, row, latest)).collect();
        output::print(&format!("{}\n{}", lines.join("\n"), tree.tally()));
    }
    Ok(Status::Completed)
}

fn describe(lines: &str, row: &Row, now: Timestamp) -> Vec<String> {
    // Sixteen digits are the time and two random bytes: enough to name a task to any command.
    let first = format!("{:.16}  {lines}{}", row.task, clip(&row.summary(now), 100));
    let details = row
        .branch
        .iter()
        .map(|branch| format!("branch: {branch}"))
        .chain(row.logs.iter().map(|line| format!("log: {line}")))
        .chain(row.error.iter().map(Error::to_string));
    [first]
        .into_iter()
        .chain(details.map(|detail| format!("{:16}  {}  {}", "", continued(lines), one_line(&detail))))
        .collect()
}

pub(super) fn audit(project: &Project, json: bool) -> Result<Status, Error> {
    let records = project.records()?;
    let audit = records.audit(state::mesh_id(&project.state)?)?;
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
