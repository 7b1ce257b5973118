//! `mesh.diff`, `mesh.merge` and `mesh.discard`: reading, combining and leaving out the work in delegates' worktrees.

use std::{fmt::Write, path::Path};

use rhizo_ledger::{
    commands::{EndedWorktrees, StoreMergedWorkspace, WorkspaceReady, WorktreeOf},
    defects::{Defect, planted},
    rules::{authority::relative_path, json},
};
use rhizo_schemas::{Error, ErrorCode, EventKind, TaskId, fleet::Workspace};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::session;
use crate::{
    fleet::Tool,
    handles::CallContext,
    ports::{ChangedFile, Changes, Combined, WorkspaceSpec, Workspaces},
    session::{Execution, Session},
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

fn workspaces(call: &CallContext) -> Result<&dyn Workspaces, Error> {
    let none = || Error::new(ErrorCode::InvalidInput, "no agent of this mesh has a worktree").ran(false);
    session(call).env.ports.workspaces.as_deref().ok_or_else(none)
}

pub(super) fn named_task(call: &CallContext, typed: &str) -> Result<TaskId, Error> {
    match typed {
        "" | "own" => Ok(call.task()),
        _ if typed.starts_with("rhizo/") => {
            let message = "a workspace is named by the id of its task, and not by its branch";
            Err(Error::new(ErrorCode::InvalidInput, message).ran(false))
        }
        _ => typed.parse().map_err(|error: Error| error.ran(false)),
    }
}

async fn ended_worktrees(call: &CallContext, tasks: &[String]) -> Result<Vec<WorkspaceSpec>, Error> {
    let named = tasks.iter().map(|task| named_task(call, task)).collect::<Result<_, _>>()?;
    let Session { env, job, .. } = session(call);
    env.query(EndedWorktrees { job: job.clone(), named }).await?
}

async fn diff(call: CallContext, DiffInput { task, path, offset }: DiffInput) -> Result<Diff, Error> {
    // A diff shows files, so it needs what reading them does.
    let catalog = &Execution::of(&call).catalog;
    catalog.authorise("files.read").or_else(|refusal| catalog.authorise("shell.run").or(Err(refusal)))?;
    let folder = call.folders().last().cloned().unwrap_or_default();
    let under = path.map_or(Some(folder.clone()), |path| relative_path(Path::new(&path)));
    let Some(under) = under.filter(|under| under.starts_with(&folder)) else {
        return Err(Error::new(ErrorCode::Denied, "`path` must be relative, and inside this agent's folder").ran(false));
    };
    let named = named_task(&call, &task.unwrap_or_default())?;
    let Session { env, job, .. } = session(&call);
    let workspace = env.query(WorktreeOf { job: job.clone(), named }).await??;
    let Changes { branch, mut files, patch } = workspaces(&call)?.changes(&workspace, &under).await?;

    let start = patch.floor_char_boundary(offset.unwrap_or(0));
    files.truncate(MAX_LISTED_FILES);
    while json::text(&files).len() > call.max_result_bytes() / 4 {
        files.pop();
    }
    let room = call.max_result_bytes().saturating_sub(json::text(&files).len() + 256);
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
    let Session { env, job, .. } = session(&call);
    let workspaces = workspaces(&call)?;
    let id = if planted(Defect::MergeAnew) { env.id(TaskId::new) } else { workspace_id(&call) };
    let sources = ended_worktrees(&call, &tasks).await?;
    let agent = sources.first().map(|first| first.agent.clone()).unwrap_or_default();
    let workspace = WorkspaceSpec { id, kind: Workspace::Worktree, agent };

    env.commit(StoreMergedWorkspace { maker: job.task(), workspace: workspace.clone() }).await?;
    let setup = env.fleet().setup_of(&workspace.agent).to_vec();
    let combining = call.cancelled.run_until_cancelled(workspaces.combine(&workspace, &sources, &setup));
    let Combined { branch, conflicts } =
        combining.await.ok_or_else(|| Error::new(ErrorCode::Cancelled, "the merge was cancelled"))??;

    let event = EventKind::WorktreesMerged { workspace: id, branch: branch.clone(), conflicts: conflicts.len() as u32 };
    env.commit(WorkspaceReady { job: job.clone(), id, branch: Some(branch.clone()), event }).await?;
    Ok(Merged { workspace: id, branch, conflicts })
}

async fn discard(call: CallContext, Tasks { tasks }: Tasks) -> Result<Value, Error> {
    for workspace in ended_worktrees(&call, &tasks).await? {
        workspaces(&call)?.set_aside(&workspace).await?;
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
