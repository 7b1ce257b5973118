//! `rhizo transcript`.

use serde_json::json;

use super::{
    args::Transcript,
    entries::Detail,
    feed::{Feed, is_settled},
    inspect::task_or_latest,
    logs::pause,
    output::{self, Status},
    progress::{Progress, REFRESH},
    terminal::screen,
};
use crate::{
    Error, Project, Records, TaskId, TaskRef,
    service::{Interrupts, block_on},
};

pub(super) fn transcript(
    project: &Project,
    Transcript { task, follow, full }: Transcript,
    json: bool,
) -> Result<Status, Error> {
    let records = project.records()?;
    let found = task_or_latest(&records, task.as_deref())?;
    let task = found.task;
    let earlier = if full { records.earlier_entries(task)? } else { Vec::new() };
    if json && follow {
        return follow_as_json(&records, task);
    }
    if json {
        output::print_json(&json!({ "task": task, "earlier": earlier, "entries": records.entries(task)? }));
        return Ok(Status::Completed);
    }
    let detail = if full { Detail::Full } else { Detail::Folded };
    if !earlier.is_empty() {
        let mut before = Feed::new(task, detail);
        earlier.iter().for_each(|entry| before.print_entry(entry));
        output::print("");
    }
    let mut feed = Feed::new(task, detail);
    if follow && output::is_interactive() {
        return block_on(follow_live(project, &records, found, feed));
    }
    while follow && records.is_open(task)? {
        feed.update(&records, None, records.last_event()?)?;
        if !pause() {
            return Ok(Status::Completed);
        }
    }
    feed.finish(&records)?;
    Ok(Status::Completed)
}

/// With the words as they come, and under them what the tree is doing.
async fn follow_live(project: &Project, records: &Records, found: TaskRef, feed: Feed) -> Result<Status, Error> {
    let mut interrupts = Interrupts::listen()?;
    let mut progress = Progress::new(project, found.root, u64::MAX).with_feed(feed);
    while records.is_open(found.task)? {
        progress.update(records);
        screen::draw(&progress.lines(0));
        if tokio::time::timeout(REFRESH, interrupts.next()).await.is_ok() {
            screen::clear();
            return Ok(Status::Interrupted);
        }
    }
    progress.finish(records);
    Ok(Status::Completed)
}

fn follow_as_json(records: &Records, task: TaskId) -> Result<Status, Error> {
    let mut shown = 0;
    loop {
        let is_over = !records.is_open(task)?;
        for entry in records.entries(task)?.iter().skip(shown).take_while(|entry| is_over || is_settled(entry)) {
            output::print_json(&json!(entry));
            shown += 1;
        }
        if is_over || !pause() {
            return Ok(Status::Completed);
        }
    }
}
