//! `rhizo init`.

use std::{fs, io::Write, path::Path};

use rhizo_schemas::{Error, ErrorCode};
use serde_json::json;

use super::{
    output::{self, Status},
    project::{FLEET_FILE, Project},
    trust,
};
use crate::state::unusable;

const FLEET: &str = include_str!("../../examples/survey/rhizo.toml");
const SCRIPTS: [(&str, &str); 2] = [
    ("agents/lead.js", include_str!("../../examples/survey/agents/lead.js")),
    ("agents/reader.js", include_str!("../../examples/survey/agents/reader.js")),
];

pub(super) fn init(project: &Project, json: bool) -> Result<Status, Error> {
    let fleet = project.other_fleet.clone().unwrap_or_else(|| project.root.join(FLEET_FILE));
    let folder = fleet.parent().unwrap_or(&project.root);
    let files: Vec<_> =
        SCRIPTS.iter().map(|(name, text)| (folder.join(name), *text)).chain([(fleet.clone(), FLEET)]).collect();
    if let Some((taken, _)) = files.iter().rev().find(|(path, _)| path.symlink_metadata().is_ok()) {
        let message = format!("{} exists, so nothing was written; move it away to start afresh", taken.display());
        return Err(Error::new(ErrorCode::InvalidConfig, message));
    }
    for (path, text) in &files {
        let folder = fs::create_dir_all(path.parent().unwrap_or(Path::new(".")));
        folder
            .and_then(|()| fs::File::create_new(path)?.write_all(text.as_bytes()))
            .map_err(|error| unusable(path, error))?;
    }
    trust::pin_starter(project)?;
    let names: Vec<_> = files
        .iter()
        .rev()
        .map(|(path, _)| path.strip_prefix(&project.root).unwrap_or(path).to_string_lossy())
        .collect();
    if json {
        output::print_json(&json!({ "files": names }));
    } else {
        output::print(&format!(
            "Wrote {}.\nNext: `rhizo run` surveys this folder, and `rhizo trace` shows how.",
            names.join(", ")
        ));
    }
    Ok(Status::Completed)
}
