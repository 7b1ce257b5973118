//! The last lines of a run: what it cost, what it has changed, and how to land that.

use super::{cost::short_dollars, follow::command_with, output};
use crate::{Branch, ChangedFile, Project, TaskId, Usage, text::one_line};

const MAX_LISTED_FILES: usize = 6;
const MAX_LISTED_BRANCHES: usize = 12;

/// Prints nothing for a task that has used no model and changed no worktree.
pub(super) fn print(project: &Project, task: TaskId, usage: Usage) {
    let mut lines: Vec<String> = cost(usage).into_iter().collect();
    match project.branches(task) {
        Ok(branches) => lines.extend(work(&branches, task)),
        Err(error) => lines.push(format!("Its worktrees cannot be read: {}", error.message)),
    }
    if !lines.is_empty() {
        output::say(&format!("\n{}", lines.join("\n")));
    }
}

pub(super) fn cost(usage: Usage) -> Option<String> {
    let tokens = format!("{} tokens in, {} out", usage.input_tokens, usage.output_tokens);
    let about = if usage.estimated { "about " } else { "" };
    match usage.cost_usd {
        _ if usage == Usage::default() => None,
        Some(dollars) if dollars > 0.0 && dollars < 0.005 => Some(format!("Cost: under $0.01 ({tokens})")),
        Some(dollars) => Some(format!("Cost: {about}${dollars:.2} ({tokens})")),
        None if usage.priced_usd.is_some() => Some(format!("Cost: {} ({tokens})", short_dollars(usage))),
        None => Some(format!("Cost: {tokens}, at no known price")),
    }
}

fn work(branches: &[Branch], task: TaskId) -> Vec<String> {
    let mut lines: Vec<String> = branches.iter().take(MAX_LISTED_BRANCHES).map(describe).collect();
    if branches.len() > MAX_LISTED_BRANCHES {
        lines.push(format!("and {} more branches", branches.len() - MAX_LISTED_BRANCHES));
    }
    if branches.iter().all(|branch| branch.is_discarded) {
        return lines;
    }
    let command = |verb: &str| command_with(verb, &format!("{task:.16}"), &["-C", "--fleet", "--state"]);
    lines.push(format!("To read it: {}", command("diff")));
    if branches.iter().any(|branch| branch.obstacle.is_some()) {
        lines.push(format!(
            "It cannot land yet. To have it finished: {} \"Finish the merge\"",
            command("run --continue")
        ));
    } else {
        lines.push(format!("To land it: {}", command("merge")));
    }
    lines
}

pub(super) fn describe(branch: &Branch) -> String {
    let mut line = format!("{}: {}", branch.name, listed(&branch.files));
    if branch.is_discarded {
        line += "; discarded, so it will not land";
    } else if let Some(remark) = branch.obstacle.as_ref().or(branch.doubt.as_ref()) {
        line += &format!("; {remark}");
    }
    one_line(&line)
}

fn listed(files: &[ChangedFile]) -> String {
    let mut names: Vec<String> = files.iter().take(MAX_LISTED_FILES).map(|file| file.path.clone()).collect();
    if files.len() > MAX_LISTED_FILES {
        names.push(format!("and {} more", files.len() - MAX_LISTED_FILES));
    }
    let added: u64 = files.iter().map(|file| file.added).sum();
    let removed: u64 = files.iter().map(|file| file.removed).sum();
    format!("{} (+{added} -{removed})", names.join(", "))
}
