//! The `files` module: reading, searching and changing the workspace, and nothing outside it.

mod overlay;
mod scope;
mod search;
mod text;
#[cfg(feature = "images")]
mod view;

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use rhizo_actors::{CallContext, Module, Tool, object_schema};
use rhizo_schemas::Error;
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use self::{overlay::Overlay, scope::Scope};
use crate::state::{self, real_path};

/// A folder that agents work in, and what they are kept from inside it. All paths are real and absolute.
#[derive(Debug, Default)]
pub(crate) struct Workspace {
    pub(crate) root: PathBuf,
    /// Rhizo's own state, keys and cache: neither read, listed nor written.
    pub(crate) hidden: Vec<PathBuf>,
    /// Fleet files, and the files that their commands name: never written.
    pub(crate) settings: Vec<PathBuf>,
    /// Secrets that the fleet file allows to be read.
    pub(crate) readable: Vec<PathBuf>,
    /// Held from an edit's read to its write, so that parallel edits of a file all land.
    pub(crate) writing: std::sync::Mutex<()>,
    /// In a simulation, where writes go. Calls then run on the caller's thread.
    pub(crate) overlay: Option<Overlay>,
}

impl Workspace {
    pub(crate) fn new(root: &Path, state_dir: Option<&Path>) -> Self {
        let root = real_path(root);
        let own = [state_dir.map(Path::to_owned), state::home(), state::cache(), state::user_config()];
        let hidden = own.iter().flatten().map(|path| real_path(path)).filter(|path| !root.starts_with(path)).collect();
        Self { root, hidden, ..Self::default() }
    }
}

/// `files`, and `images` on the same workspace.
pub(crate) fn modules(workspace: Workspace) -> Vec<Module> {
    let workspace = &Arc::new(workspace);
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
    let work = move || run(&Scope::open(&workspace, call.folders(), call.idempotency_key())?);
    if inline { work() } else { tokio::task::spawn_blocking(work).await.map_err(Error::failed)? }
}
