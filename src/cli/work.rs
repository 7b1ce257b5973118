//! `rhizo diff`, `merge` and `gc`. They need no running node, and work beside one.

use std::{
    collections::BTreeSet,
    io::{self, IsTerminal},
    time::Duration,
};

use rhizo_actors::{Records, Tenancy, ports::Place};
use rhizo_schemas::{Error, ErrorCode, EventKind, Outcome, TaskId, fleet::Workspace};
use serde_json::{Value, json};

use super::{
    args::Merge,
    output::{self, Status},
    project::Project,
    risks::Risks,
    rules,
    runtime::block_on,
    service::{Launch, Owner, Request, Wishes},
    tree::Tree,
};
use crate::workspaces::{
    Places,
    landing::{Check, Landed, Landing},
};

/// The worktrees that a command's arguments name.
struct Chosen {
    /// What `--json` calls them: the task that the only one was made for, or else the first that was named.
    task: TaskId,
    places: Vec<Place>,
}

impl Chosen {
    fn by(records: &Records, places: &Places, arguments: &[String]) -> Result<Self, Error> {
        let mut tasks = Vec::new();
        let mut chosen = Vec::new();
        for typed in arguments {
            let (task, found) = named_by(records, places, typed)?;
            tasks.push(task);
            for place in found {
                if !chosen.contains(&place) {
                    chosen.push(place);
                }
            }
        }
        match (&chosen[..], tasks.first()) {
            ([only], _) => Ok(Self { task: only.id, places: chosen }),
            (_, Some(&task)) => Ok(Self { task, places: chosen }),
            (_, None) => Err(Error::new(ErrorCode::InvalidInput, "name a task or a branch")),
        }
    }
}

/// The worktrees of a task and of all under it, or the one that has this branch or this id from `mesh.merge`.
fn named_by(records: &Records, places: &Places, typed: &str) -> Result<(TaskId, Vec<Place>), Error> {
    let unknown = match records.find(typed) {
        Ok((task, _)) => {
            let mut found = worktrees_under(records, places, task)?;
            if found.is_empty() {
                return Err(why_none(records, places, task)?);
            }
            found.retain(|place| {
                let is_left_out = place.id != task && places.is_set_aside(place);
                if is_left_out && let Some(branch) = places.branch_of(place) {
                    output::say(&format!("{branch} was discarded, and is left out. Name it to have it all the same."));
                }
                !is_left_out
            });
            return Ok((task, found));
        }
        Err(unknown) => unknown,
    };
    let branch = format!("rhizo/{}", typed.trim_start_matches("refs/heads/").trim_start_matches("rhizo/"));
    let is_named = |tenancy: &Tenancy| tenancy.branch.as_ref() == Some(&branch) || tenancy.task.to_string() == typed;
    match records.tenancies()?.into_iter().find(is_named) {
        Some(Tenancy { place, .. }) => Ok((place.id, vec![place])),
        None if typed.contains('/') => {
            Err(Error::new(unknown.code, format!("no task has worked on the branch `{}`", output::one_line(typed))))
        }
        None => Err(unknown),
    }
}

/// Why a task has no worktree.
fn why_none(records: &Records, places: &Places, task: TaskId) -> Result<Error, Error> {
    let invalid = |why: String| Error::new(ErrorCode::InvalidInput, format!("task {task} has no worktree{why}"));
    let Some(tenancy) = records.tenancies_under(task)?.into_iter().next() else {
        return Ok(invalid("; give its agent `workspace = \"worktree\"`".into()));
    };
    for event in records.events(Some(tenancy.root), 0)? {
        if let EventKind::WorkspaceFailed { error } = event.kind {
            return Ok(invalid(format!(", since none could be made: {}", error.message)));
        }
    }
    Ok(places.compare(&tenancy.place).err().unwrap_or_else(|| invalid(String::new())))
}

/// The worktrees that still exist of a task, of the tasks that it continues, and of all that those have delegated.
pub(super) fn worktrees_under(records: &Records, places: &Places, task: TaskId) -> Result<Vec<Place>, Error> {
    let mut tenancies = records.tenancies_under(task)?;
    // A merged one comes after those that it is made of.
    tenancies.sort_by_key(|tenancy| tenancy.task != tenancy.job);
    let mut found = Vec::new();
    for Tenancy { place, .. } in tenancies.iter().rev() {
        found.retain(|later| later != place);
        if place.kind == Workspace::Worktree && places.branch_of(place).is_some() {
            found.push(place.clone());
        }
    }
    found.reverse();
    Ok(found)
}

/// Says so if the last task that a worktree's own agent had there did not complete.
pub(super) fn cut_short(records: &Records, place: &Place) -> Result<Option<String>, Error> {
    for tenancy in
        records.tenancies()?.iter().rev().filter(|tenancy| tenancy.place == *place && tenancy.job == tenancy.task)
    {
        let mut tree = Tree::default();
        records.events(Some(tenancy.root), 0)?.iter().for_each(|event| tree.take(event));
        let Some(row) = tree.row(tenancy.task).filter(|row| row.to == place.agent) else { continue };
        let outcome = row.outcome.filter(|outcome| *outcome != Outcome::Completed);
        return Ok(outcome
            .map(|outcome| format!("its task {:.16} ended as {outcome}, so the work may be half done", row.task)));
    }
    Ok(None)
}

pub(super) fn diff(project: &Project, arguments: &[String], json: bool) -> Result<Status, Error> {
    let places = Places::new(&project.root, &project.state);
    let chosen = Chosen::by(&project.records()?, &places, arguments)?;
    let mut worktrees = Vec::new();
    let mut patches = Vec::new();
    let mut risks = Risks::of(project);
    for place in places.without_merged_parts(&chosen.places)? {
        let comparison = places.compare(&place)?;
        if let Some(problem) = &comparison.left_out {
            output::warn(problem);
        }
        risks.point_out(&comparison)?;
        let patch = comparison.patch()?;
        worktrees.push(json!({
            "task": place.id,
            "branch": comparison.branch,
            "folder": places.top(&place).to_string_lossy(),
            "diff": String::from_utf8_lossy(&patch),
        }));
        if !patch.is_empty() {
            patches.push((comparison.branch, patch));
        }
    }
    let mut whole = Vec::new();
    for (branch, patch) in &patches {
        if chosen.places.len() > 1 {
            // `git apply` skips such a line.
            whole.extend(format!("# {branch}\n").bytes());
        }
        whole.extend(patch);
    }

    if json {
        let only = if let [only] = &worktrees[..] { only } else { &Value::Null };
        output::print_json(&json!({
            "task": chosen.task,
            "branch": only["branch"],
            "folder": only["folder"],
            "diff": String::from_utf8_lossy(&whole),
            "worktrees": worktrees,
            "runs_later": risks.found,
        }));
    } else if whole.is_empty() {
        output::say("There are no changes.");
    } else if io::stdout().is_terminal() {
        output::print(&String::from_utf8_lossy(&whole));
    } else {
        output::write(&whole);
    }
    Ok(Status::Completed)
}

pub(super) fn merge(project: &Project, arguments: Merge, json: bool) -> Result<Status, Error> {
    let Merge { tasks, check, squash, message, authority } = arguments;
    if message.as_ref().is_some_and(|message| message.trim().is_empty()) {
        return Err(Error::new(ErrorCode::InvalidInput, "--message: it is empty"));
    }
    let places = Places::new(&project.root, &project.state);
    let records = project.records()?;
    let chosen = Chosen::by(&records, &places, &tasks)?;
    let is_at_work =
        |tenancy: &Tenancy| tenancy.open && tenancy.job == tenancy.task && chosen.places.contains(&tenancy.place);
    if let Some(Tenancy { task, .. }) = records.tenancies()?.into_iter().find(is_at_work) {
        let message = format!("task {task} works in that worktree, and is still open; let it end first, or cancel it");
        return Err(Error::new(ErrorCode::InvalidInput, message));
    }

    let shell;
    let mut landing = Landing { squash, message: message.as_deref(), check: None };
    if let Some(command) = &check {
        let settings = Launch::new(project, &Wishes::of(authority))?.settings;
        shell = rules::shell(project, &settings)?;
        let setups: BTreeSet<Vec<String>> = chosen.places.iter().map(|place| settings.setup_of(&place.agent)).collect();
        landing.check = Some(Check { shell: &shell, setups: setups.into_iter().collect(), command });
    }
    let before: Vec<_> = chosen.places.iter().map(|place| places.compare(place)).collect::<Result<_, _>>()?;
    let mut risks = Risks::of(project);
    for (place, comparison) in chosen.places.iter().zip(&before) {
        risks.point_out(comparison)?;
        if let Some(doubt) = cut_short(&records, place)? {
            output::warn(&format!("{}: {doubt}", comparison.branch));
        }
    }
    let landed = block_on(places.land(&chosen.places, landing))?;

    let mut branches = Vec::new();
    for (place, comparison) in chosen.places.iter().zip(before) {
        if let Some(problem) = &comparison.left_out {
            output::warn(problem);
        }
        if let Some(why) = comparison.unfinished.as_ref().filter(|_| matches!(landed, Landed::Conflict(_))) {
            output::warn(&format!("{}: {why}; that is in {}", comparison.branch, places.top(place).display()));
        }
        if chosen.places.len() == 1 || !comparison.files()?.is_empty() {
            branches.push(comparison.branch);
        }
    }
    let (mut object, text) = describe(&landed, &branches, &tasks[0]);
    let status = if matches!(landed, Landed::Already | Landed::At(_)) { Status::Completed } else { Status::Failed };
    if json {
        object["task"] = json!(chosen.task);
        object["branch"] = json!(branches.first().filter(|_| branches.len() == 1));
        object["branches"] = json!(branches);
        object["runs_later"] = json!(risks.found);
        output::print_json(&object);
    } else if status == Status::Completed {
        output::print(&text);
    } else {
        output::say(&text);
    }
    Ok(status)
}

/// How a merge has ended: for `--json`, and for a person who has typed `named`.
fn describe(landed: &Landed, branches: &[String], named: &str) -> (Value, String) {
    let untouched = "Nothing was merged, and your tree is as it was";
    match landed {
        Landed::Already => (json!({ "outcome": "unchanged" }), "There is nothing to merge.".into()),
        Landed::At(commit) => (
            json!({ "outcome": "merged", "commit": commit }),
            format!("Merged {}; HEAD is now {commit:.10}.", branches.join(", ")),
        ),
        Landed::Conflict(conflicts) => {
            let files: BTreeSet<&String> = conflicts.iter().flat_map(|(_, files)| files).collect();
            let line =
                |(branch, files): &(String, Vec<String>)| format!("{branch} conflicts in {}.\n", files.join(", "));
            let by_agents = match named.contains('/') {
                true => String::new(),
                false => format!(
                    " To have agents do it: rhizo run --continue {named} \"Merge the work with my branch, and settle the conflicts\""
                ),
            };
            let lines: String = conflicts.iter().map(line).collect();
            let first = conflicts.first().map_or("", |(branch, _)| branch);
            let text = format!("{lines}{untouched}. `git merge {first}` lets you settle that.{by_agents}");
            (json!({ "outcome": "conflict", "conflicts": files }), text)
        }
        Landed::FailedCheck(result) => {
            let streams = ["stdout", "stdout_tail", "stderr", "stderr_tail"]
                .map(|name| result[name].as_str().unwrap_or_default());
            let said: String =
                streams.into_iter().flat_map(str::lines).map(|line| format!("[check] {line}\n")).collect();
            let text = format!("{said}The check ended with code {}. {untouched}.", result["exit_code"]);
            (json!({ "outcome": "check_failed", "check": result }), text)
        }
    }
}

fn is_used(records: &Records, place: &Place) -> bool {
    records.tenancies().map_or(true, |all| all.iter().any(|it| it.place.id == place.id && it.open))
}

pub(super) fn gc(project: &Project, age: Duration, json: bool) -> Result<Status, Error> {
    let (places, mut removed, mut kept) = (Places::new(&project.root, &project.state), Vec::new(), Vec::new());
    let mut pruned = 0;
    if project.has_ledger() {
        let records = project.records()?;
        for place in records.tenancies()?.into_iter().filter(|it| it.task == it.place.id).map(|it| it.place) {
            let folder = places.top(&place).to_string_lossy().into_owned();
            let branch = places.branch_of(&place);
            match places.collect(&place, || is_used(&records, &place)) {
                Some(Ok(())) => removed.push(place.id),
                Some(Err(why)) => kept.push((place.id, branch, folder, why.message)),
                None => {}
            }
        }
        // `diff` and `merge` find a workspace by its tasks.
        let is_kept = |it: &Tenancy| kept.iter().any(|(place, ..)| *place == it.place.id);
        let keep = records.tenancies()?.into_iter().filter(is_kept).map(|it| it.root).collect();
        pruned = block_on(Owner::errand::<u64>(project, Request::Prune { age, keep }))?.0;
    }
    if json {
        let kept: Vec<_> = kept
            .iter()
            .map(|(task, branch, folder, reason)| json!({ "task": task, "branch": branch, "folder": folder, "reason": reason }))
            .collect();
        output::print_json(&json!({ "removed": removed, "kept": kept, "pruned": pruned }));
    } else {
        for (_, branch, folder, reason) in &kept {
            let branch = branch.as_ref().map(|branch| format!(" ({branch})")).unwrap_or_default();
            output::print(&output::one_line(&format!("Kept {folder}{branch}: {reason}")));
        }
        output::print(&format!(
            "Removed {}, and forgot {}.",
            output::count(removed.len() as u64, "workspace"),
            output::count(pruned, "finished task")
        ));
    }
    Ok(Status::Completed)
}
