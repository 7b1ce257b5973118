//! The last lines of a run: what it cost, what it has changed, and how to land that.

use rhizo_actors::{Records, ports::ChangedFile};
use rhizo_schemas::{Error, TaskId, Usage};

use super::{
    follow::command_with,
    output,
    project::Project,
    work::{cut_short, worktrees_under},
};
use crate::workspaces::Places;

const MAX_LISTED_FILES: usize = 6;
const MAX_LISTED_BRANCHES: usize = 12;

/// Prints nothing for a task that has used no model and changed no worktree.
pub(super) fn print(project: &Project, records: &Records, task: TaskId, usage: Usage) {
    let mut lines: Vec<String> = cost(usage).into_iter().collect();
    match work(project, records, task) {
        Ok(work) => lines.extend(work),
        Err(error) => lines.push(format!("Its worktrees cannot be read: {}", error.message)),
    }
    if !lines.is_empty() {
        output::say(&format!("\n{}", lines.join("\n")));
    }
}

fn cost(usage: Usage) -> Option<String> {
    let tokens = format!("{} tokens in, {} out", usage.input_tokens, usage.output_tokens);
    let about = if usage.estimated { "about " } else { "" };
    match usage.cost_usd {
        _ if usage == Usage::default() => None,
        Some(dollars) if dollars > 0.0 && dollars < 0.005 => Some(format!("Cost: under $0.01 ({tokens})")),
        Some(dollars) => Some(format!("Cost: {about}${dollars:.2} ({tokens})")),
        None => Some(format!("Cost: {tokens}, at no known price")),
    }
}

fn work(project: &Project, records: &Records, task: TaskId) -> Result<Vec<String>, Error> {
    let places = Places::new(&project.root, &project.state);
    let mut lines = Vec::new();
    let mut has_wanted = false;
    let mut is_finished = true;
    let worktrees = worktrees_under(records, &places, task)?;
    if worktrees.is_empty() {
        return Ok(lines);
    }
    let (set_aside, wanted): (Vec<_>, Vec<_>) = worktrees.iter().cloned().partition(|place| places.is_set_aside(place));
    let outermost = places.without_merged_parts(&wanted)?;
    for place in &worktrees {
        let comparison = places.compare(place)?;
        let files = comparison.files()?;
        if files.is_empty() || places.has_landed(place)? {
            continue;
        }
        let mut line = format!("{}: {}", comparison.branch, listed(&files));
        if set_aside.contains(place) {
            line += "; discarded, so it will not land";
        } else if let Some(why) = comparison.unfinished.filter(|_| outermost.contains(place)) {
            line += &format!("; {why}");
            is_finished = false;
        } else if let Some(doubt) = cut_short(records, place)? {
            line += &format!("; {doubt}");
        }
        has_wanted |= !set_aside.contains(place);
        lines.push(output::one_line(&line));
    }
    if lines.len() > MAX_LISTED_BRANCHES {
        let more = lines.split_off(MAX_LISTED_BRANCHES).len();
        lines.push(format!("and {more} more branches"));
    }
    let command = |verb: &str| command_with(verb, &format!("{task:.16}"), &["-C", "--fleet", "--state"]);
    if has_wanted {
        lines.push(format!("To read it: {}", command("diff")));
        lines.push(match is_finished {
            true => format!("To land it: {}", command("merge")),
            false => {
                format!("It cannot land yet. To have it finished: {} \"Finish the merge\"", command("run --continue"))
            }
        });
    }
    Ok(lines)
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
