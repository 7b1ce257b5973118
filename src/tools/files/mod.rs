//! The `files` module: reading, searching and changing the workspace, and nothing outside it.

mod search;
mod text;
#[cfg(feature = "images")]
mod view;

use std::sync::Arc;

use rhizo_actors::{CallContext, Module, Tool, object_schema};
use rhizo_schemas::Error;
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{scope::Scope, workspace::Workspace};

/// `files`, and `images` on the same workspace.
pub(crate) fn modules(workspace: &Arc<Workspace>) -> Vec<Module> {
    let (text, number, flag) = (json!({ "type": "string" }), json!({ "type": "integer" }), json!({ "const": true }));
    let reading = |tool: Tool, fields: Value| tool.read_only().replay_safe().output_schema(object_schema(&fields));
    let entry = json!({ "name": text, "kind": { "enum": ["file", "folder", "symlink", "other"] }, "size": number });
    let found = json!({ "path": text, "line": number, "text": text, "truncated?": flag });
    let tools = [
        reading(
            tool(workspace, "read", "Read a file as text.", text::read),
            json!({ "text": text, "size": number, "truncated?": flag, "next_offset?": number, "lossy?": flag }),
        ),
        reading(
            tool(workspace, "list", "List a folder.", search::list),
            json!({ "entries": { "items": object_schema(&entry) }, "truncated?": flag }),
        ),
        reading(
            tool(
                workspace,
                "glob",
                "Find files by a pattern such as src/*.rs, where ** stands for any folders.",
                search::glob,
            ),
            json!({ "paths": { "items": text }, "truncated?": flag }),
        ),
        reading(
            tool(workspace, "grep", "Search files for a regular expression.", search::grep),
            json!({ "matches": { "items": object_schema(&found) }, "truncated?": flag }),
        ),
        tool(workspace, "write", "Create or replace a file.", text::write).replay_safe(),
        tool(workspace, "edit", "Replace the one place where `old` stands in a file with `new`.", text::edit),
    ];
    vec![
        tools.into_iter().fold(Module::new("files"), Module::tool),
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
