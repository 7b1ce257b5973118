//! `rhizo init`.

mod team;

use std::{fs, io::Write, path::Path};

use rhizo_schemas::{Error, ErrorCode};
use serde_json::json;

use self::team::Found;
use super::{
    output::{self, Status},
    project::{FLEET_FILE, Project},
    runtime::block_on,
    trust,
};
use crate::disk::unusable;

const FLEET: &str = include_str!("../../../examples/survey/rhizo.toml");
const SCRIPTS: [(&str, &str); 2] = [
    ("agents/lead.js", include_str!("../../../examples/survey/agents/lead.js")),
    ("agents/reader.js", include_str!("../../../examples/survey/agents/reader.js")),
];

pub(super) fn init(project: &Project, scripts: bool, json: bool) -> Result<Status, Error> {
    let fleet = project.other_fleet.clone().unwrap_or_else(|| project.root.join(FLEET_FILE));
    let folder = fleet.parent().unwrap_or(&project.root);
    let found = if scripts { Found::default() } else { block_on(async { Ok(Found::at_hand(&project.root).await) })? };
    let (text, scripts, next) = match found.fleet() {
        Some(text) => {
            (text, found.scripts(), "commit, and `rhizo run \"a change that you want\"`; `rhizo merge` then lands it")
        }
        None => (FLEET.into(), &SCRIPTS[..], "`rhizo run` surveys this folder, and `rhizo trace` shows how"),
    };
    let files: Vec<_> =
        scripts.iter().map(|(name, text)| (folder.join(name), *text)).chain([(fleet.clone(), text.as_str())]).collect();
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
        output::print_json(&json!({ "files": names, "found": found.names() }));
    } else {
        let names_found = Some(found.names().join(", ")).filter(|names| !names.is_empty());
        let found = names_found.map(|names| format!("Found {}.\n", output::one_line(&names))).unwrap_or_default();
        output::print(&format!("{found}Wrote {}.\nNext: {next}.", names.join(", ")));
    }
    Ok(Status::Completed)
}
