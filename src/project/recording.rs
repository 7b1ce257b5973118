//! Writes a task of the ledger as a scenario that replays it.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

use rhizo_schemas::{Digest, Error, ErrorCode, Outcome, TaskId, fleet::Source, recording::Recording};
use serde::Serialize;
use serde_json::{Value, json};

use super::{FLEET_FILE, Project};
use crate::{
    disk::{real_path, unusable},
    mcp,
    typed_files::read_source,
};

pub(super) const SCENARIO: &str = "scenario.toml";
const RECORDING: &str = "recording.json";

/// The files that [`Project::record`] has written.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct RecordedFiles {
    /// The [`Recording`], as JSON.
    pub recording: PathBuf,
    /// The scenario. There is none if no fleet file describes the task's agents.
    pub scenario: Option<PathBuf>,
}

/// Recording.
impl Project {
    /// Writes a task that has ended into a folder, as a scenario for [`simulation`](Self::simulation). It replaces no file.
    pub fn record(&self, task: TaskId, folder: impl AsRef<Path>) -> Result<RecordedFiles, Error> {
        let folder = folder.as_ref();
        let recording = self.records()?.recording(task)?;
        if let Some(taken) = [SCENARIO, RECORDING].iter().map(|name| folder.join(name)).find(|path| path.exists()) {
            let message = format!("{} exists already; delete it, or name another folder", taken.display());
            return Err(Error::new(ErrorCode::InvalidInput, message));
        }
        fs::create_dir_all(folder).map_err(|error| unusable(folder, error))?;
        let write = |name, text: String| {
            let path = folder.join(name);
            fs::write(&path, text).map_err(|error| unusable(&path, error)).map(|()| path)
        };
        let mut files =
            RecordedFiles { recording: write(RECORDING, format!("{:#}\n", json!(recording)))?, scenario: None };
        let fleet = self.other_fleet().map_or_else(|| self.root.join(FLEET_FILE), Path::to_owned);
        if fleet.is_file() && !self.has_embedded_state() {
            let settings = recorded_settings(&read_source(&fleet)?, &recording);
            let fleet = path_from(&real_path(folder), &real_path(&fleet));
            files.scenario = Some(write(SCENARIO, scenario(&fleet, &recording) + &settings)?);
        }
        Ok(files)
    }
}

/// The relative path that leads from a folder to a file, so that both can be checked in.
fn path_from(folder: &Path, file: &Path) -> PathBuf {
    let shared = folder.components().zip(file.components()).take_while(|(one, other)| one == other).count();
    let up = folder.components().skip(shared).map(|_| Path::new(".."));
    up.chain(file.iter().skip(shared).map(Path::new)).collect()
}

fn scenario(fleet: &Path, recording: &Recording) -> String {
    let mut text = format!(
        "# A real task. The fleet and its scripts run, and the recording answers for models, tools and the person.\n\
         fleet = {}\nrecording = \"{RECORDING}\"\n\
         skip_faults = [\"absent_person\"]  # delete this to find a wait for a person that has no timeout\n\n",
        toml::Value::from(fleet.to_string_lossy().as_ref())
    );
    let task = &recording.task;
    match (task.outcome, in_toml(&task.input), in_toml(&task.result)) {
        (Outcome::Completed, Some(input), Some(result)) => {
            text += &format!("[[tasks]]\nto = \"{}\"\ninput = {input}\nresult = {result}\n", task.agent);
        }
        _ => text += "# With no [[tasks]], the recording's own task is sent, and must end as it did.\n",
    }
    text
}

/// The table that pins the settings of the tools that were called. No real tool runs in a replay, so none would object.
fn recorded_settings(fleet: &Source, recording: &Recording) -> String {
    let modules: BTreeSet<&str> = recording.tools.keys().filter_map(|tool| tool.split('.').next()).collect();
    let mut parts = BTreeSet::new();
    for (module, part) in [("http", "http"), ("shell", "sandbox")] {
        if modules.contains(module) {
            parts.insert(part.to_owned());
        }
    }
    for (key, ..) in fleet.entries() {
        if let [table, server, ..] = &key[..]
            && table == "mcp"
            && modules.contains(mcp::script_name(server).as_str())
        {
            parts.insert(format!("mcp.{server}"));
        }
    }
    for task in recording.delegated.iter().chain([&recording.task]) {
        if task.calls.iter().any(|call| call.operation.starts_with("files.") || call.operation.starts_with("shell.")) {
            parts.insert(format!("agents.{}.folder", task.agent));
        }
    }
    let lines: String = parts.iter().map(|part| format!("\"{part}\" = \"{}\"\n", hash_of(fleet, part))).collect();
    if lines.is_empty() {
        lines
    } else {
        format!("\n# Only real tools obey these, so they must not change.\n[recorded_settings]\n{lines}")
    }
}

/// A short hash of all that a fleet file has under a dotted key, which may be nothing.
pub(super) fn hash_of(fleet: &Source, part: &str) -> String {
    let part: Vec<String> = part.split('.').map(String::from).collect();
    let under = fleet.entries().into_iter().filter(|(key, ..)| key.starts_with(&part));
    let entries: BTreeSet<_> = under.map(|(key, value, _)| (key, value)).collect();
    format!("{:.8}", Digest::of(&[json!(entries).to_string().as_bytes()]))
}

/// TOML has no null, and no integer past 63 bits.
fn in_toml(value: &Value) -> Option<toml::Value> {
    let converted = toml::Value::try_from(value).ok()?;
    (json!(converted) == *value).then_some(converted)
}
