//! The `files` module: reading, searching and changing the workspace, and nothing outside it.

mod overlay;
mod scope;
mod search;
mod text;

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use rhizo_actors::{CallContext, Tool};
use rhizo_schemas::Error;
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde_json::Value;

use self::{overlay::Overlay, scope::Scope};
use crate::state::{self, real_path};

/// What one result may hold, as JSON. The pipeline's limit is 1 MiB.
const MAX_RESULT_BYTES: usize = 1000 * 1000;

/// A folder that agents work in, and what they are kept from inside it. All paths are real and absolute.
#[derive(Debug, Default)]
pub(crate) struct Workspace {
    pub(crate) root: PathBuf,
    /// Rhizo's own state, keys and cache: neither read, listed nor written.
    pub(crate) hidden: Vec<PathBuf>,
    /// Fleet files: never written.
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

pub(crate) fn tools(workspace: Workspace) -> Vec<Tool> {
    let workspace = Arc::new(workspace);
    let reading = |tool: Tool| tool.read_only().replay_safe();
    vec![
        reading(tool(
            &workspace,
            "files.read",
            "Read a file. Returns {text, size}; if it was cut, also truncated and next_offset.",
            text::read,
        )),
        reading(tool(
            &workspace,
            "files.list",
            "List a folder. Returns {entries: [{name, kind, size}]}.",
            search::list,
        )),
        reading(tool(
            &workspace,
            "files.glob",
            "Find files by a pattern such as src/**/*.rs. Returns {paths}.",
            search::glob,
        )),
        reading(tool(
            &workspace,
            "files.grep",
            "Search files for a regular expression. Returns {matches: [{path, line, text}]}.",
            search::grep,
        )),
        tool(&workspace, "files.write", "Create or replace a file.", text::write).replay_safe(),
        tool(&workspace, "files.edit", "Replace the one place where `old` stands in a file with `new`.", text::edit),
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
    Tool::new(name, description, move |call: CallContext, input: I| {
        let (workspace, inline) = (workspace.clone(), workspace.overlay.is_some());
        let work = move || run(&Scope::open(&workspace, call.folders(), call.idempotency_key())?, input);
        async move { if inline { work() } else { tokio::task::spawn_blocking(work).await.map_err(Error::failed)? } }
    })
}

/// How many bytes a character takes inside a JSON string.
fn json_width(character: char) -> usize {
    match character {
        '"' | '\\' | '\n' | '\r' | '\t' => 2,
        ..' ' => 6,
        _ => character.len_utf8(),
    }
}
