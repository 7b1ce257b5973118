//! Listing root tasks, and summing them up.

use rhizo_schemas::{Outcome, Spend, TaskId, Timestamp, Usage};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{TaskRef, TaskState, TaskSummary, tasks};
use crate::{
    rules::json,
    tables::{Db, Json, Sql},
};

/// How many roots are looked at in one statement.
const PAGE: u32 = 256;

/// How a root task stands, in one of four words.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum TaskGroup {
    /// The task, or other work of its tree, has yet to end.
    Open,
    /// The task has a result.
    Completed,
    /// The task has failed, or was undeliverable.
    Failed,
    /// The task was cancelled.
    Cancelled,
}

impl TaskGroup {
    fn of(summary: &TaskSummary) -> Self {
        match summary.state {
            _ if summary.at_work => Self::Open,
            TaskState::Ended(outcome) => Self::of_ended(outcome),
            TaskState::Queued | TaskState::Running | TaskState::Paused => Self::Open,
        }
    }

    fn of_ended(outcome: Outcome) -> Self {
        match outcome {
            Outcome::Completed => Self::Completed,
            Outcome::Cancelled => Self::Cancelled,
            Outcome::Failed | Outcome::Undeliverable => Self::Failed,
        }
    }
}

/// Which root tasks to list. The default is the latest 50.
#[derive(Clone, Debug)]
#[must_use]
pub struct TaskFilter {
    group: Option<TaskGroup>,
    since: Option<Timestamp>,
    agent: Option<String>,
    /// In lower case.
    words: Vec<String>,
    search: String,
    before: Option<TaskId>,
    limit: u32,
}

impl Default for TaskFilter {
    fn default() -> Self {
        Self {
            group: None,
            since: None,
            agent: None,
            words: Vec::new(),
            search: String::new(),
            before: None,
            limit: 50,
        }
    }
}

impl TaskFilter {
    /// Leaves out the trees that have no open work.
    pub fn only_open(self) -> Self {
        self.group(TaskGroup::Open)
    }

    /// Lists only the tasks that stand so.
    pub fn group(self, group: TaskGroup) -> Self {
        Self { group: Some(group), ..self }
    }

    /// Lists only the trees that are open, or in which anything has happened since this time.
    pub fn since(self, time: Timestamp) -> Self {
        Self { since: Some(time), ..self }
    }

    /// Lists only the tasks that were sent to this agent.
    pub fn agent(self, name: impl Into<String>) -> Self {
        Self { agent: Some(name.into()), ..self }
    }

    /// Lists only the task that has this key, and those whose id, agent, input, result or error hold all of its words.
    pub fn search(self, text: &str) -> Self {
        let words = text.split_whitespace().map(str::to_lowercase).collect();
        Self { words, search: text.trim().into(), ..self }
    }

    /// Lists only the tasks that were sent before this one. Give the last task of a page to get the next page.
    pub fn before(self, task: TaskId) -> Self {
        Self { before: Some(task), ..self }
    }

    /// Lists at most so many trees.
    pub fn limit(self, limit: u32) -> Self {
        Self { limit, ..self }
    }

    /// `keyed` is the task whose key is what is searched for.
    fn admits(&self, db: Db<'_>, summary: &TaskSummary, keyed: Option<TaskId>) -> Sql<bool> {
        if self.group.is_some_and(|group| group != TaskGroup::of(summary))
            || self.agent.as_ref().is_some_and(|agent| *agent != summary.to)
        {
            return Ok(false);
        }
        if self.words.is_empty() || keyed == Some(summary.task) {
            return Ok(true);
        }
        let text = searchable_text(db, summary)?.to_lowercase();
        Ok(self.words.iter().all(|word| text.contains(word)))
    }
}

/// How many root tasks stand how, and what their trees have cost.
#[derive(Clone, Debug, Default, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct Totals {
    /// The tasks whose trees have open work.
    pub open: u32,
    /// The tasks that have completed.
    pub completed: u32,
    /// The tasks that have failed, or were undeliverable.
    pub failed: u32,
    /// The tasks that were cancelled.
    pub cancelled: u32,
    /// All that their trees have spent.
    pub usage: Usage,
}

impl Totals {
    fn add(&mut self, group: TaskGroup, usage: Usage) {
        match group {
            TaskGroup::Open => self.open += 1,
            TaskGroup::Completed => self.completed += 1,
            TaskGroup::Failed => self.failed += 1,
            TaskGroup::Cancelled => self.cancelled += 1,
        }
        self.usage += usage;
    }
}

pub(super) fn list(db: Db<'_>, filter: &TaskFilter) -> Sql<Vec<TaskSummary>> {
    let keyed = if filter.words.is_empty() { None } else { tasks::keyed(db, &filter.search)? };
    let mut listed = Vec::new();
    let mut trees = 0;
    let mut roots = Roots::of(filter);
    while trees < filter.limit
        && let Some(root) = roots.next(db)?
    {
        if root.settled.zip(filter.group).is_some_and(|(settled, wanted)| settled != wanted) {
            continue;
        }
        let known = listed.len();
        for summary in tops(db, root.task)? {
            if filter.admits(db, &summary, keyed)? {
                listed.push(summary);
            }
        }
        trees += u32::from(listed.len() > known);
    }
    Ok(listed)
}

/// Sums up what a filter with only this time would list.
pub(super) fn totals(db: Db<'_>, since: Option<Timestamp>) -> Sql<Totals> {
    let mut totals = Totals::default();
    let mut roots = Roots::of(&TaskFilter { since, ..TaskFilter::default() });
    while let Some(root) = roots.next(db)? {
        if let Some(group) = root.settled {
            totals.add(group, root.spend.into());
            continue;
        }
        for summary in tops(db, root.task)? {
            totals.add(TaskGroup::of(&summary), summary.usage);
        }
    }
    Ok(totals)
}

/// A root, with what one statement can tell of many. That spares most roots their summary.
struct Root {
    task: TaskId,
    /// How the root has ended, if it is the operator's task and its tree has no open work.
    settled: Option<TaskGroup>,
    spend: Spend,
}

/// The roots that a filter may admit, newest first: those sent in its period, and then older ones that were at work in it.
struct Roots {
    /// The last is the next.
    waiting: Vec<Root>,
    before: TaskId,
    /// The least id of the period. Ids sort by time.
    first: TaskId,
    since: Option<Timestamp>,
    has_read_all: bool,
}

impl Roots {
    fn of(filter: &TaskFilter) -> Self {
        let before = filter.before.unwrap_or(TaskId::from_bytes([0xff; 16]));
        let (first, since) = match filter.group {
            Some(TaskGroup::Open) => (before, None),
            _ => (TaskId::new(filter.since.unwrap_or_default().min(before.made_at()), [0; 10]), filter.since),
        };
        Self { waiting: Vec::new(), before, first, since, has_read_all: false }
    }

    fn next(&mut self, db: Db<'_>) -> Sql<Option<Root>> {
        if self.waiting.is_empty() && !self.has_read_all {
            self.waiting = self.page(db)?;
            match self.waiting.last() {
                Some(last) => self.before = last.task,
                None => {
                    self.waiting = self.older(db)?;
                    self.has_read_all = true;
                }
            }
            self.waiting.reverse();
        }
        Ok(self.waiting.pop())
    }

    fn page(&self, db: Db<'_>) -> Sql<Vec<Root>> {
        let sql = "SELECT r.task, json_quote(iif(EXISTS (SELECT 1 FROM jobs WHERE root = r.task AND open), NULL, outcome)), r.spend
                   FROM roots r LEFT JOIN delegations USING (task) WHERE r.task < ? AND r.task >= ? ORDER BY r.task DESC LIMIT ?";
        type Row = (TaskId, Json<Option<Outcome>>, Option<Json<Spend>>);
        let rows: Vec<Row> = db.all(sql, &[&self.before, &self.first, &PAGE])?;
        let mut roots = Vec::new();
        for (task, Json(outcome), spend) in rows {
            let settled = outcome.map(TaskGroup::of_ended);
            roots.push(Root { task, settled, spend: spend.map(|Json(spend)| spend).unwrap_or_default() });
        }
        Ok(roots)
    }

    fn older(&self, db: Db<'_>) -> Sql<Vec<Root>> {
        const OPEN: &str = "SELECT root FROM jobs INDEXED BY open_jobs_by_root WHERE open AND root < ?1
            UNION SELECT root FROM delegations INDEXED BY open_delegations_by_deadline WHERE outcome IS NULL AND root < ?1";
        // The log is read backwards as far as the time, so that work before it costs nothing.
        const ACTIVE: &str = "SELECT root FROM events NOT INDEXED WHERE root < ?1
            AND seq > coalesce((SELECT seq FROM events WHERE at < ?2 ORDER BY seq DESC LIMIT 1), 0)";
        let tasks = match self.since {
            Some(since) => db.all(&format!("{OPEN} UNION {ACTIVE} ORDER BY 1 DESC"), &[&self.first, &since])?,
            None => db.all(&format!("{OPEN} ORDER BY 1 DESC"), &[&self.first])?,
        };
        Ok(tasks.into_iter().map(|task| Root { task, settled: None, spend: Spend::default() }).collect())
    }
}

/// A tree's root or, if that is on another node, each task that has come here from there.
fn tops(db: Db<'_>, root: TaskId) -> Sql<Vec<TaskSummary>> {
    let Some(first) = tasks::summary(db, TaskRef { task: root, root })? else { return Ok(Vec::new()) };
    if first.task == root {
        return Ok(vec![first]);
    }
    let sql = "WITH opened AS (SELECT task, unhex(kind ->> 'parent') AS parent FROM events
                               WHERE root = ? AND kind ->> 'event' IN ('task_opened', 'note_opened'))
               SELECT task FROM opened WHERE parent IS NULL OR parent NOT IN (SELECT task FROM opened) ORDER BY task DESC";
    let mut summaries = Vec::new();
    for task in db.all(sql, &[&root])? {
        summaries.extend(tasks::summary(db, TaskRef { task, root })?);
    }
    Ok(summaries)
}

/// Signatures are not checked here, since none of this is shown.
fn searchable_text(db: Db<'_>, summary: &TaskSummary) -> Sql<String> {
    let mut text = format!("{} {}", summary.task, summary.to);
    if let Some(error) = &summary.error {
        text += &format!(" {error}");
    }
    let mails = match db.delegation(summary.task)? {
        Some(sent) => [Some(sent.mail), sent.reply],
        None => [db.job(summary.task)?.map(|job| job.id.mail), None],
    };
    for seq in mails.into_iter().flatten() {
        if let Some(mail) = db.signed_mail(seq)?.and_then(|(_, signed)| signed.claim().ok()) {
            text += &format!(" {}", json::plain(&serde_json::from_str(&mail.body).unwrap_or_default()));
        }
    }
    Ok(text)
}
