//! `rhizo run`, `exec` and `resume`: what each asks for, and the checks that come first.

use std::{io, path::Path};

use rhizo_schemas::{Error, ErrorCode, fleet::LimitsTable, text::suggest};
use serde_json::Value;

use super::{
    args::{Attendance, Authority, Bounds, Exec, Run},
    follow::{Request, see_through},
    output::Status,
    project::Project,
    trust,
};
use crate::{
    Mesh, MeshBuilder,
    mesh::ProjectOptions,
    settings::{self, Overrides, Settings},
};

pub(super) fn run(project: &Project, args: Run, json: bool) -> Result<Status, Error> {
    let mut overrides = overrides(&args.bounds, &args.authority)?;
    overrides.entry = args.to.clone().or(overrides.entry);
    overrides.model = args.model.or(overrides.model);
    let continued = args.continues.as_ref().map(|typed| project.records()?.worker_of(typed)).transpose()?;
    overrides.entry = continued.as_ref().map(|(_, agent)| agent.clone()).or(overrides.entry);
    let mut settings = project.settings(args.authority.no_project_config, overrides)?;
    settings.provide_assistant(&project.root)?;
    let to = settings.entry().ok_or_else(|| {
        let message =
            format!("{} has no agents; `rhizo init` writes a starter fleet, or pass --model", project.root.display());
        Error::new(ErrorCode::InvalidConfig, message)
    })?;
    settings.check_keys()?;
    let builder = prepare(project, &settings, &args.authority, Some(&to))?;
    let input = match (args.text.as_deref(), &args.input_json) {
        (_, Some(text)) => Some(serde_json::from_str(text).map_err(|error| invalid("--input-json", error))?),
        (Some("-"), _) => Some(read(Path::new("-"))?.trim_end_matches('\n').into()),
        (text, _) => text.map(Value::from),
    };
    // A key alone names its task, so that the input need not be typed again.
    let earlier = match (&args.id, &input, &args.to) {
        (Some(key), None, None) if project.has_ledger() => {
            project.records().and_then(|records| records.keyed(key)).unwrap_or(None)
        }
        _ => None,
    };
    let parse =
        |path: &Path| serde_json::from_str(&read(path)?).map_err(|error| invalid(&path.to_string_lossy(), error));
    let (schema, continues) = (args.schema.as_deref().map(parse).transpose()?, continued.map(|(task, _)| task));
    let input = input.unwrap_or_else(|| if continues.is_some() { "Go on." } else { "" }.into());
    let request = earlier.map_or(Request::Task { to, input, key: args.id, continues, schema }, Request::Resume);
    see_through(project, builder, request, &args.attendance, json)
}

pub(super) fn exec(project: &Project, args: Exec, json: bool) -> Result<Status, Error> {
    let settings = project.settings(args.authority.no_project_config, overrides(&args.bounds, &args.authority)?)?;
    let builder = prepare(project, &settings, &args.authority, args.agent.as_deref())?;
    let source = args.code.map_or_else(|| read(&args.file.unwrap_or_default()), Ok)?;
    see_through(project, builder, Request::Exec { agent: args.agent, source }, &args.attendance, json)
}

pub(super) fn resume(
    project: &Project,
    task: Option<&str>,
    model: Option<String>,
    attendance: &Attendance,
    authority: &Authority,
    json: bool,
) -> Result<Status, Error> {
    let mut overrides = overrides(&Bounds::default(), authority)?;
    overrides.model = model.or(overrides.model);
    let mut settings = project.settings(authority.no_project_config, overrides)?;
    settings.provide_assistant(&project.root)?;
    let builder = prepare(project, &settings, authority, None)?;
    settings.check_keys()?;
    let nothing = || Error::new(ErrorCode::UnknownTask, "no task is unfinished, so there is nothing to resume");
    let root = match task {
        Some(typed) => project.records()?.find(typed)?.1,
        None => project.records()?.latest(true)?.ok_or_else(nothing)?,
    };
    see_through(project, builder, Request::Resume(root), attendance, json)
}

fn invalid(what: &str, problem: impl std::fmt::Display) -> Error {
    Error::new(ErrorCode::InvalidInput, format!("{what}: {problem}"))
}

fn read(path: &Path) -> Result<String, Error> {
    if path == Path::new("-") {
        return settings::decode(io::stdin()).map_err(|problem| invalid("standard input", problem));
    }
    settings::read_text(path).map_err(|problem| invalid(&path.to_string_lossy(), problem))
}

pub(super) fn overrides(bounds: &Bounds, authority: &Authority) -> Result<Overrides, Error> {
    let mut overrides = Overrides::from_environment()?;
    overrides.limits.push(LimitsTable { timeout: bounds.timeout, cost_usd: bounds.budget, ..LimitsTable::default() });
    overrides.grants.extend(authority.allow.iter().cloned());
    Ok(overrides)
}

/// Makes every check that needs no ledger, so that a mistake leaves no state behind.
pub(super) fn prepare(
    project: &Project,
    settings: &Settings,
    authority: &Authority,
    agent: Option<&str>,
) -> Result<MeshBuilder, Error> {
    let fleet = settings.fleet(&project.root)?;
    // With a ledger, the name may be that of a spawned agent.
    if let Some(name) = agent.filter(|name| !project.has_ledger() && fleet.names().all(|known| known != *name)) {
        return Err(Error::new(
            ErrorCode::UnknownAgent,
            format!("no agent is named `{name}`; {}", suggest(name, fleet.names())),
        ));
    }
    if !authority.trust {
        trust::require(project, settings)?;
    }
    let mut builder = Mesh::builder(fleet);
    builder.machine = settings.machine(&project.root, project.fleet_file(false))?;
    builder.project = ProjectOptions {
        fleet_name: project.fleet_name(authority.no_project_config),
        operator_grants: settings.overrides.grants.clone(),
        on_request: true,
    };
    Ok(builder)
}
