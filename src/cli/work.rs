//! `rhizo diff`, `merge` and `gc`. They need no running node, and work beside one.

use std::{
    io::{self, IsTerminal},
    time::Duration,
};

use rhizo_actors::{Records, ports::Place};
use rhizo_schemas::{Error, ErrorCode, fleet::Workspace};
use serde_json::json;

use super::{
    args::Merge,
    output::{self, Status},
    project::Project,
    rules,
    runtime::block_on,
    service::{Launch, Owner, Request, Wishes},
};
use crate::workspaces::{
    Places,
    harvest::{Check, Merged},
};

/// A task's own place or, for a root, the one worktree in its tree.
fn place_of(records: &Records, typed: &str) -> Result<Place, Error> {
    let ((task, _), all) = (records.find(typed)?, records.tenancies()?);
    if let Some(own) = all.iter().find(|it| it.task == task) {
        return Ok(own.place.clone());
    }
    let mut below: Vec<&Place> = all
        .iter()
        .filter(|it| it.root == task && it.place.kind == Workspace::Worktree && it.branch.is_some())
        .map(|it| &it.place)
        .collect();
    below.sort_by_key(|place| place.id);
    below.dedup();
    let problem = match below[..] {
        [one] => return Ok(one.clone()),
        [] => "has no worktree; give its agent `workspace = \"worktree\"`".into(),
        _ => below.iter().fold("has several worktrees under it; name one:".to_owned(), |text, place| {
            format!("{text}\n  {} ({})", place.id, place.agent)
        }),
    };
    Err(Error::new(ErrorCode::InvalidInput, format!("task {task} {problem}")))
}

fn is_used(records: &Records, place: &Place) -> bool {
    records.tenancies().map_or(true, |all| all.iter().any(|it| it.place.id == place.id && it.open))
}

pub(super) fn diff(project: &Project, task: &str, json: bool) -> Result<Status, Error> {
    let (places, place) = (Places::new(&project.root, &project.state), place_of(&project.records()?, task)?);
    let (branch, patch) = places.diff(&place)?;
    places.left_out(&place).iter().for_each(|problem| output::warn(problem));
    if json {
        let folder = places.top(&place).to_string_lossy().into_owned();
        output::print_json(
            &json!({ "task": place.id, "branch": branch, "folder": folder, "diff": String::from_utf8_lossy(&patch) }),
        );
    } else if patch.is_empty() {
        output::say(&format!("{branch} has no changes."));
    } else if io::stdout().is_terminal() {
        output::print(&String::from_utf8_lossy(&patch));
    } else {
        output::write(&patch);
    }
    Ok(Status::Completed)
}

pub(super) fn merge(project: &Project, Merge { task, check, authority }: Merge, json: bool) -> Result<Status, Error> {
    let (places, records) = (Places::new(&project.root, &project.state), project.records()?);
    let place = place_of(&records, &task)?;
    if is_used(&records, &place) {
        return Err(Error::new(
            ErrorCode::InvalidInput,
            "a task that works in that worktree is still open; let it end first",
        ));
    }
    let prepare = |_: &String| {
        let settings = Launch::new(project, &Wishes::of(authority.clone()))?.settings;
        Ok::<_, Error>((rules::shell(project, &settings)?, settings.setup_of(&place.agent)))
    };
    let prepared = check.as_ref().map(prepare).transpose()?;
    let check = prepared.as_ref().zip(check.as_deref()).map(|((shell, setup), command)| Check {
        shell,
        setup: setup.clone(),
        command,
    });
    block_on(async {
        let (branch, merged) = places.merge(&place, check).await?;
        places.left_out(&place).iter().for_each(|problem| output::warn(problem));
        let untouched = "Your tree is as it was";
        let (outcome, text, more) = match &merged {
            Merged::Already => ("unchanged", format!("{branch} has nothing to merge."), None),
            Merged::Landed(commit) => {
                ("merged", format!("Merged {branch}; HEAD is now {commit:.10}."), Some(("commit", json!(commit))))
            }
            Merged::Conflict(files) => (
                "conflict",
                format!(
                    "{branch} conflicts in {}. {untouched}; `git merge {branch}` lets you settle that.",
                    files.join(", ")
                ),
                Some(("conflicts", json!(files))),
            ),
            Merged::FailedCheck(result) => {
                let streams = ["stdout", "stdout_tail", "stderr", "stderr_tail"]
                    .into_iter()
                    .filter_map(|name| result[name].as_str());
                let said: String = streams.flat_map(str::lines).map(|line| format!("[check] {line}\n")).collect();
                (
                    "check_failed",
                    format!("{said}The check ended with code {}. {untouched}.", result["exit_code"]),
                    Some(("check", result.clone())),
                )
            }
        };
        let status =
            if matches!(merged, Merged::Already | Merged::Landed(_)) { Status::Completed } else { Status::Failed };
        if json {
            let mut object = json!({ "task": place.id, "branch": branch, "outcome": outcome });
            more.into_iter().for_each(|(key, value)| object[key] = value);
            output::print_json(&object);
        } else if status == Status::Completed {
            output::print(&text);
        } else {
            output::say(&text);
        }
        Ok(status)
    })
}

pub(super) fn gc(project: &Project, age: Duration, json: bool) -> Result<Status, Error> {
    let (places, mut removed, mut kept) = (Places::new(&project.root, &project.state), Vec::new(), Vec::new());
    let mut pruned = 0;
    if project.has_ledger() {
        let records = project.records()?;
        for place in records.tenancies()?.into_iter().filter(|it| it.task == it.place.id).map(|it| it.place) {
            let folder = places.top(&place).to_string_lossy().into_owned();
            match places.collect(&place, || is_used(&records, &place)) {
                Some(Ok(())) => removed.push(place.id),
                Some(Err(why)) => kept.push((place.id, folder, why.message)),
                None => {}
            }
        }
        // `diff` and `merge` find a workspace by its tasks.
        let is_kept = |it: &rhizo_actors::Tenancy| kept.iter().any(|(place, ..)| *place == it.place.id);
        let keep = records.tenancies()?.into_iter().filter(is_kept).map(|it| it.root).collect();
        pruned = block_on(Owner::errand::<u64>(project, Request::Prune { age, keep }))?.0;
    }
    if json {
        let kept: Vec<_> = kept
            .iter()
            .map(|(task, folder, reason)| json!({ "task": task, "folder": folder, "reason": reason }))
            .collect();
        output::print_json(&json!({ "removed": removed, "kept": kept, "pruned": pruned }));
    } else {
        kept.iter()
            .for_each(|(_, folder, reason)| output::print(&output::one_line(&format!("Kept {folder}: {reason}"))));
        output::print(&format!(
            "Removed {}, and forgot {}.",
            output::count(removed.len() as u64, "workspace"),
            output::count(pruned, "finished task")
        ));
    }
    Ok(Status::Completed)
}
