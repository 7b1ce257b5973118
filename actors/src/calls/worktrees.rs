//! `mesh.diff`, `mesh.merge` and `mesh.discard`: reading, combining and leaving out the work in delegates' worktrees.

use std::{fmt::Write, path::Path};

use rhizo_schemas::{Error, ErrorCode, EventKind, TaskId, fleet::Workspace};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::CallContext;
use crate::{
    Tool,
    defects::{Defect, planted},
    ports::{ChangedFile, Changes, Combined, Place, Workspaces},
    relative_path,
    rules::json,
    transitions::lease,
};

/// A longer list of files is cut. The patch still names each.
const MAX_LISTED_FILES: usize = 200;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct DiffInput {
    /// A task that you sent, or a workspace that you merged. Default: your own workspace
    task: Option<String>,
    /// Only this file or folder
    path: Option<String>,
    /// The byte of the diff to start at
    offset: Option<usize>,
}

#[derive(Serialize, JsonSchema)]
struct Diff {
    branch: String,
    files: Vec<ChangedFile>,
    diff: String,
    next_offset: Option<usize>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Tasks {
    /// Ended tasks that you sent, or workspaces that you merged
    #[schemars(length(min = 1, max = 64))]
    tasks: Vec<String>,
}

#[derive(Serialize, JsonSchema)]
struct Merged {
    workspace: TaskId,
    branch: String,
    conflicts: Vec<String>,
}

pub(super) fn tools() -> [Tool; 3] {
    let merging = "Merge the work of several tasks in a new worktree, and learn of any conflicts. \
        The user's folder is not touched.";
    let discarding = "Leave out the work of tasks that is not wanted. The user lands all other work of your delegates, \
        whether you have merged it or not.";
    [
        Tool::new("diff", "Show what has been changed in a task's worktree.", diff)
            .read_only()
            .replay_safe()
            .returns::<Diff>()
            .plain(|_, diff| show_diff(diff)),
        Tool::new("merge", merging, merge)
            .replay_safe()
            .self_timed()
            .returns::<Merged>()
            .plain(|_, merged| show_merge(merged)),
        Tool::new("discard", discarding, discard)
            .replay_safe()
            .plain(|_, _| "That work will not land, unless a task goes on with it or you merge it.".into()),
    ]
}

impl CallContext {
    fn workspaces(&self) -> Result<&dyn Workspaces, Error> {
        let none = || Error::new(ErrorCode::InvalidInput, "no agent of this mesh has a worktree").ran(false);
        self.work.env.workspaces.as_deref().ok_or_else(none)
    }

    pub(super) fn named_task(&self, typed: &str) -> Result<TaskId, Error> {
        match typed {
            "" | "own" => Ok(self.task()),
            _ if typed.starts_with("rhizo/") => {
                let message = "a workspace is named by the id of its task, and not by its branch";
                Err(Error::new(ErrorCode::InvalidInput, message).ran(false))
            }
            _ => typed.parse().map_err(|error: Error| error.ran(false)),
        }
    }

    async fn ended_worktrees(&self, tasks: &[String]) -> Result<Vec<Place>, Error> {
        let named: Vec<TaskId> = tasks.iter().map(|task| self.named_task(task)).collect::<Result<_, _>>()?;
        let asker = self.work.profile.id;
        let job = self.work.job.clone();
        self.work.env.transact(move |tx| lease::ended_worktrees(tx, asker, &job, &named)).await?
    }
}

async fn diff(call: CallContext, DiffInput { task, path, offset }: DiffInput) -> Result<Diff, Error> {
    // A diff shows files, so it needs what reading them does.
    call.catalog().authorise("files.read").or_else(|refusal| call.catalog().authorise("shell.run").or(Err(refusal)))?;
    let folder = call.folders().last().cloned().unwrap_or_default();
    let under = path.map_or(Some(folder.clone()), |path| relative_path(Path::new(&path)));
    let Some(under) = under.filter(|under| under.starts_with(&folder)) else {
        return Err(Error::new(ErrorCode::Denied, "`path` must be relative, and inside this agent's folder").ran(false));
    };
    let named = call.named_task(&task.unwrap_or_default())?;
    let asker = call.work.profile.id;
    let job = call.work.job.clone();
    let place = call.work.env.transact(move |tx| lease::worktree_of(tx, asker, &job, named)).await??;
    let Changes { branch, mut files, patch } = call.workspaces()?.changes(&place, &under).await?;

    let start = patch.floor_char_boundary(offset.unwrap_or(0));
    files.truncate(MAX_LISTED_FILES);
    while json::text(&files).len() > call.room() / 4 {
        files.pop();
    }
    let room = call.room().saturating_sub(json::text(&files).len() + 256);
    let end = start + page_length(&patch[start..], room);
    Ok(Diff { branch, files, diff: patch[start..end].into(), next_offset: (end < patch.len()).then_some(end) })
}

/// How much of a text fits so many bytes of JSON: whole lines, or else a part of the first.
fn page_length(text: &str, room: usize) -> usize {
    let mut length = 0;
    let mut used = 0;
    for line in text.split_inclusive('\n') {
        used += json::text(line).len() - 2;
        if used > room {
            break;
        }
        length += line.len();
    }
    // Escaping can make a byte six.
    if length == 0 { text.ceil_char_boundary((room / 6).max(1)) } else { length }
}

async fn merge(call: CallContext, Tasks { tasks }: Tasks) -> Result<Merged, Error> {
    let env = &call.work.env;
    let workspaces = call.workspaces()?;
    let id = if planted(Defect::MergeAnew) { env.id(TaskId::new) } else { workspace_id(&call) };
    let sources = call.ended_worktrees(&tasks).await?;
    let agent = sources.first().map(|first| first.agent.clone()).unwrap_or_default();
    let place = Place { id, kind: Workspace::Worktree, agent };

    // Stored before anything is made, so that `gc` finds whatever a crash leaves.
    let task = call.task();
    let stored = place.clone();
    env.transact(move |tx| tx.store_merged_place(task, &stored)).await?;
    let setup = env.in_force().setup_of(&place.agent).to_vec();
    let combining = call.cancelled.run_until_cancelled(workspaces.combine(&place, &sources, &setup));
    let Combined { branch, conflicts } =
        combining.await.ok_or_else(|| Error::new(ErrorCode::Cancelled, "the merge was cancelled"))??;

    let root = call.work.job.row.root;
    let event = EventKind::WorktreesMerged { workspace: id, branch: branch.clone(), conflicts: conflicts.len() as u32 };
    let named = branch.clone();
    let recording = env.transact(move |tx| {
        tx.store_branch(id, Some(&named))?;
        tx.log(root, task, event)
    });
    recording.await?;
    Ok(Merged { workspace: id, branch, conflicts })
}

async fn discard(call: CallContext, Tasks { tasks }: Tasks) -> Result<Value, Error> {
    for place in call.ended_worktrees(&tasks).await? {
        call.workspaces()?.set_aside(&place).await?;
    }
    Ok(Value::Object(Default::default()))
}

/// The same when a call is made again after a crash. It begins as its task's id does, and so sorts beside it.
fn workspace_id(call: &CallContext) -> TaskId {
    let mut bytes = *call.approval_id().as_bytes();
    bytes[..6].copy_from_slice(&call.task().as_bytes()[..6]);
    TaskId::from_bytes(bytes)
}

fn show_diff(diff: &Value) -> String {
    let branch = json::plain(&diff["branch"]);
    let files = diff["files"].as_array().map_or(&[][..], Vec::as_slice);
    let patch = json::plain(&diff["diff"]);
    if files.is_empty() && patch.is_empty() {
        return format!("Nothing has changed on {branch}.");
    }
    let mut text = format!("Changed on {branch}:\n");
    for file in files {
        let _ = writeln!(text, "{} +{} -{}", json::plain(&file["path"]), file["added"], file["removed"]);
    }
    text = format!("{text}\n{patch}");
    if let Some(offset) = diff["next_offset"].as_u64() {
        let _ = write!(text, "[There is more: go on with offset {offset}, or give a `path`.]");
    }
    text
}

fn show_merge(merged: &Value) -> String {
    let workspace = json::plain(&merged["workspace"]);
    let branch = json::plain(&merged["branch"]);
    let conflicts: Vec<String> = merged["conflicts"].as_array().into_iter().flatten().map(json::plain).collect();
    if conflicts.is_empty() {
        return format!(
            "Merged without conflicts on {branch}. To have the result tested or changed, \
             delegate with workspace \"{workspace}\"."
        );
    }
    format!(
        "The merge on {branch} has conflicts in: {}.\nTo have them settled, delegate a new task with workspace \
         \"{workspace}\" to an agent that can write. Say what each change was for.",
        conflicts.join(", ")
    )
}
