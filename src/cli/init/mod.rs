//! `rhizo init`.

mod team;

use std::{fs, io::Write, path::Path};

use rhizo_schemas::{Error, ErrorCode};
use serde_json::json;

use self::team::Found;
use super::{
    output::{self, Status},
    project::{FLEET_FILE, Project},
    readiness, rules,
    runtime::block_on,
    trust,
};
use crate::{disk::unusable, setup, tools::shell::program::quoted};

const FLEET: &str = include_str!("../../../examples/survey/rhizo.toml");
const SCRIPTS: [(&str, &str); 2] = [
    ("agents/lead.js", include_str!("../../../examples/survey/agents/lead.js")),
    ("agents/reader.js", include_str!("../../../examples/survey/agents/reader.js")),
];

pub(super) fn init(project: &Project, scripts: bool, json: bool) -> Result<Status, Error> {
    let fleet = project.other_fleet.clone().unwrap_or_else(|| project.root.join(FLEET_FILE));
    let folder = fleet.parent().unwrap_or(&project.root);
    let default = project.quiet_settings().and_then(|settings| settings.default_model().map(str::to_owned));
    let found =
        if scripts { Found::default() } else { block_on(async { Ok(Found::at_hand(&project.root, default).await) })? };
    let recipes = readiness::recipes(project);
    let team = found.fleet(&setup::joined(&recipes, |recipe| &recipe.setup));
    let is_team = team.is_some();
    let (text, scripts) = team.map_or((FLEET.into(), &SCRIPTS[..]), |text| (text, found.scripts()));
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
    let recipes = if is_team { &recipes[..] } else { &[] };
    let setup = Some(setup::joined(recipes, |recipe| &recipe.setup)).filter(|setup| !setup.is_empty());
    let problems = if is_team { problems(project)? } else { Vec::new() };
    if json {
        output::print_json(&json!({ "files": names, "found": found.names(), "setup": setup, "problems": problems }));
        return Ok(Status::Completed);
    }

    if !found.names().is_empty() {
        output::print(&format!("Found {}.", output::one_line(&found.names().join(", "))));
    }
    output::print(&format!("Wrote {}.", names.join(", ")));
    if let Some(setup) = &setup {
        output::print(&format!("Each coder's worktree is prepared, outside the sandbox, by: {setup}"));
    } else if is_team {
        output::print("No package manager was recognised. If the tests need dependencies, give the coder a `setup`.");
    }
    problems.iter().for_each(|problem| output::warn(problem));
    let test = setup::joined(recipes, |recipe| &recipe.test);
    let check = if test.is_empty() { test } else { format!(" --check {}", quoted(&[test])) };
    output::print(&match is_team {
        true => format!("Next: rhizo run --id first \"a change that you want\"\nThen: rhizo merge first{check}"),
        false => "Next: `rhizo run` surveys this folder, and `rhizo trace` shows how.".into(),
    });
    Ok(Status::Completed)
}

/// What the user has to mend before the team can work.
fn problems(project: &Project) -> Result<Vec<String>, Error> {
    let Some(settings) = project.quiet_settings() else { return Ok(Vec::new()) };
    let mut problems = readiness::worktree_warnings(project, &settings);
    if settings.agent_tables().any(|(_, table)| table.tools.contains_key("shell")) {
        let tried = readiness::try_sandbox(&*rules::shell(project, &settings)?, &settings);
        problems.extend(tried.err().map(|error| error.message));
    }
    Ok(problems)
}
