//! `rhizo diff`, `merge` and `gc`.

use std::{
    collections::BTreeSet,
    io::{self, IsTerminal},
    time::Duration,
};

use serde_json::{Value, json};

use super::{
    args,
    entries::diff_line,
    output::{self, Status},
};
use crate::{
    Error, Merge, MergeOptions, MergeOutcome, Project, WorktreeDiff,
    project::{KeptWorkspace, Needs},
    service::{self, block_on},
    text::{count, harmless, one_line},
};

pub(super) fn diff(project: &Project, names: &[String], json: bool) -> Result<Status, Error> {
    let diff = project.diff(names)?;
    if json {
        let worktrees: Vec<_> = diff.worktrees.iter().map(worktree_object).collect();
        let only = if let [only] = &worktrees[..] { only } else { &Value::Null };
        output::print_json(&json!({
            "task": diff.task,
            "branch": only["branch"],
            "folder": only["folder"],
            "diff": String::from_utf8_lossy(&diff.patch),
            "worktrees": worktrees,
            "runs_later": diff.runs_later,
        }));
    } else if diff.patch.is_empty() {
        output::say("There are no changes.");
    } else if io::stdout().is_terminal() {
        output::print_styled(
            &harmless(&String::from_utf8_lossy(&diff.patch)).lines().map(diff_line).collect::<Vec<_>>(),
        );
    } else {
        output::write(&diff.patch);
    }
    Ok(Status::Completed)
}

fn worktree_object(WorktreeDiff { task, branch, folder, patch }: &WorktreeDiff) -> Value {
    json!({ "task": task, "branch": branch, "folder": folder.to_string_lossy(), "diff": String::from_utf8_lossy(patch) })
}

pub(super) fn merge(project: &Project, arguments: args::Merge, json: bool) -> Result<Status, Error> {
    let args::Merge { tasks, check, squash, message, authority } = arguments;
    let options = MergeOptions { squash, message, check };
    let merge = block_on(project.merge(&tasks, &options, &authority.options(Needs::Nothing)))?;
    Ok(print_merge(&merge, &tasks[0], json))
}

/// Tells how a merge of the task or branch `named` has ended.
pub(super) fn print_merge(merge: &Merge, named: &str, json: bool) -> Status {
    let has_landed = matches!(merge.outcome, MergeOutcome::Unchanged | MergeOutcome::Merged(_));
    let (mut object, text) = describe(&merge.outcome, &merge.branches, named);
    if json {
        object["task"] = json!(merge.task);
        object["branch"] = if let [only] = &merge.branches[..] { json!(only) } else { Value::Null };
        object["branches"] = json!(merge.branches);
        object["runs_later"] = json!(merge.runs_later);
        output::print_json(&object);
    } else if has_landed {
        output::print(&text);
    } else {
        output::say(&text);
    }
    if has_landed { Status::Completed } else { Status::Failed }
}

/// How a merge has ended: for `--json`, and for a person who has typed `named`.
fn describe(outcome: &MergeOutcome, branches: &[String], named: &str) -> (Value, String) {
    let untouched = "Nothing was merged, and your tree is as it was";
    match outcome {
        MergeOutcome::Unchanged => (json!({ "outcome": "unchanged" }), "There is nothing to merge.".into()),
        MergeOutcome::Merged(commit) => (
            json!({ "outcome": "merged", "commit": commit }),
            format!("Merged {}; HEAD is now {commit:.10}.", branches.join(", ")),
        ),
        MergeOutcome::Conflict(conflicts) => {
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
        MergeOutcome::CheckFailed(result) => {
            let streams = ["stdout", "stdout_tail", "stderr", "stderr_tail"]
                .map(|name| result[name].as_str().unwrap_or_default());
            let said: String =
                streams.into_iter().flat_map(str::lines).map(|line| format!("[check] {line}\n")).collect();
            let text = format!("{said}The check ended with code {}. {untouched}.", result["exit_code"]);
            (json!({ "outcome": "check_failed", "check": result }), text)
        }
    }
}

pub(super) fn gc(project: &Project, age: Duration, json: bool) -> Result<Status, Error> {
    let (cleanup, pruned) = block_on(service::gc(project, age))?;
    if json {
        output::print_json(&json!({ "removed": cleanup.removed, "kept": cleanup.kept, "pruned": pruned }));
        return Ok(Status::Completed);
    }
    for KeptWorkspace { branch, folder, reason, .. } in &cleanup.kept {
        let branch = branch.as_ref().map(|branch| format!(" ({branch})")).unwrap_or_default();
        output::print(&one_line(&format!("Kept {folder}{branch}: {reason}")));
    }
    let removed = count(cleanup.removed.len() as u64, "workspace");
    output::print(&format!("Removed {removed}, and forgot {}.", count(pruned, "finished task")));
    Ok(Status::Completed)
}
