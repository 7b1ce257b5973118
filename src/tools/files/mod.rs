//! The `files` module: reading, searching and changing the workspace, and nothing outside it.

mod briefing;
mod content;
mod draft;
mod edit;
mod grep;
mod guidance;
mod nearest;
mod read;
mod search;
mod turn;
#[cfg(feature = "images")]
mod view;

#[cfg(feature = "cli")]
pub(crate) use self::turn::change_for_task;
use std::sync::Arc;

use rhizo_actors::{CallContext, Module, Tool};
use rhizo_ledger::rules::json::object_schema;
use rhizo_schemas::Error;
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

pub(crate) use self::draft::clear_drafts;
#[cfg(feature = "shell")]
pub(crate) use self::draft::draft_pattern;
use super::{scope::Scope, workspace::Workspace};

/// `files`, and `images` on the same workspace.
pub(crate) fn modules(workspace: &Arc<Workspace>) -> Vec<Module> {
    let text = json!({ "type": "string" });
    let number = json!({ "type": "integer" });
    let flag = json!({ "const": true });
    let texts = json!({ "items": text });
    let reading = |tool: Tool, show: fn(&Value) -> String, fields: Value| {
        tool.read_only().replay_safe().output_schema(object_schema(&fields)).plain(move |_, result| show(result))
    };
    let entry = json!({ "name": text, "kind": { "enum": ["file", "folder", "symlink", "other"] }, "size": number });
    let found =
        json!({ "path": text, "line": number, "text": text, "before?": texts, "after?": texts, "truncated?": flag });
    let globbing = "Find files by a pattern such as src/*.rs, where ** stands for any folders.";
    let editing = "Replace `old` with `new` in a file. It must stand in one place, unless you set `replace_all`.";
    let tools = [
        reading(
            tool_in_turn(workspace, "read", "Read a file as text.", read::read),
            read::show,
            json!({
                "text": text, "size": number, "line?": number, "truncated?": flag, "next_line?": number, "next_offset?": number,
                "lossy?": flag,
            }),
        ),
        reading(
            tool(workspace, "list", "List a folder.", search::list),
            search::show_entries,
            json!({ "entries": { "items": object_schema(&entry) }, "truncated?": flag }),
        ),
        reading(
            tool(workspace, "glob", globbing, search::glob),
            search::show_paths,
            json!({ "paths": texts, "truncated?": flag }),
        ),
        reading(
            tool(workspace, "grep", "Search files for a regular expression.", grep::grep),
            grep::show,
            json!({ "matches": { "items": object_schema(&found) }, "truncated?": flag }),
        ),
        tool_in_turn(workspace, "write", "Create or replace a file.", edit::write)
            .announces_effects()
            .plain(|input, _| edit::show_write(input)),
        tool_in_turn(workspace, "edit", editing, edit::edit)
            .output_schema(object_schema(&json!({ "replaced": number, "diff": text })))
            .plain(edit::show_edit),
    ];
    let briefed = workspace.clone();
    let files = Module::new("files").briefing(move |workplace| briefing::facts(&briefed, workplace));
    vec![
        tools.into_iter().fold(files, Module::tool),
        #[cfg(feature = "images")]
        view::module(workspace),
    ]
}

fn tool<I>(
    workspace: &Arc<Workspace>,
    name: &str,
    description: &str,
    run: fn(&Scope<'_>, I) -> Result<Value, Error>,
) -> Tool
where
    I: DeserializeOwned + JsonSchema + Send + 'static,
{
    let workspace = workspace.clone();
    Tool::new(name, description, move |call, input: I| {
        in_scope(workspace.clone(), call, move |scope| run(scope, input))
    })
}

/// A tool for one file, which waits for its [turn](turn::Turn) there.
fn tool_in_turn<I, F>(
    workspace: &Arc<Workspace>,
    name: &str,
    description: &str,
    run: fn(Arc<Workspace>, CallContext, I) -> F,
) -> Tool
where
    I: DeserializeOwned + JsonSchema + Send + 'static,
    F: Future<Output = Result<Value, Error>> + Send + 'static,
{
    let workspace = workspace.clone();
    Tool::new(name, description, move |call, input: I| run(workspace.clone(), call, input))
}

/// Runs blocking work on a call's view of the workspace.
async fn in_scope<T: Send + 'static>(
    workspace: Arc<Workspace>,
    call: CallContext,
    run: impl FnOnce(&Scope<'_>) -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    let inline = workspace.overlay.is_some();
    let work = move || run(&Scope::open(&workspace.within(call.leased()), &call)?);
    if inline { work() } else { tokio::task::spawn_blocking(work).await.map_err(Error::failed)? }
}
