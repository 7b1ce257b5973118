//! `rhizo extension`.

use serde_json::{Value, json};

use super::{
    args::{Authority, Enable, ExtensionCommand},
    output::{self, Status},
};
use crate::{
    Error, Project,
    project::{Activation, EnableOptions, ExtensionEntry, Installed, Needs},
    service::{Connection, Request, Role, block_on},
};

pub(super) fn extension(
    project: &Project,
    command: ExtensionCommand,
    authority: Authority,
    json: bool,
) -> Result<Status, Error> {
    let (object, text) = match command {
        ExtensionCommand::Add { source } => {
            let installed = project.install_extension(&source)?;
            let Installed { name, revision, .. } = &installed;
            let next = format!("`rhizo extension enable {name}` activates it in this project.");
            (json!(installed), format!("Installed `{name}`, revision {revision:.12}. {next}"))
        }
        ExtensionCommand::List => {
            let entries = project.extensions()?;
            (json!({ "extensions": entries }), table(&entries))
        }
        ExtensionCommand::Enable(Enable { name, agents, without, skills, yes }) => {
            let options = EnableOptions {
                agents: agents.into_iter().collect(),
                without: without.into_iter().collect(),
                skills,
                consent: yes,
            };
            let activation = project.enable_extension(&name, &options)?;
            (json!({ "name": name, "enabled": activation }), format!("`{name}` is {}.", scope(&activation)))
        }
        ExtensionCommand::Disable { name } => {
            project.disable_extension(&name)?;
            (json!({ "disabled": name }), format!("`{name}` is disabled."))
        }
        ExtensionCommand::Remove { name } => {
            project.remove_extension(&name)?;
            (json!({ "removed": name }), format!("`{name}` is removed."))
        }
        ExtensionCommand::Run { name, command, args } => {
            return run(project, Request::Command { extension: name, command, args }, &authority, json);
        }
    };
    output::print_either(json, &object, &text);
    Ok(Status::Completed)
}

fn run(project: &Project, request: Request, authority: &Authority, json: bool) -> Result<Status, Error> {
    let result: Value = block_on(async {
        Connection::open(project, &authority.options(Needs::Nothing), Role::Run).await?.ask_and_finish(request).await
    })?;
    if json {
        output::print_json(&json!({ "result": result }));
    } else if !result.is_null() {
        output::print_value(&result);
    }
    Ok(Status::Completed)
}

fn table(entries: &[ExtensionEntry]) -> String {
    if entries.is_empty() {
        return "No extension is installed.".into();
    }
    let row = |entry: &ExtensionEntry| {
        let installed = entry.installed.as_ref().map(|installed| installed.revision);
        let in_use = entry.enabled.as_ref().map(|enabled| enabled.revision).or(installed);
        let newer = if installed.is_some() && installed != in_use { "; another revision is installed" } else { "" };
        vec![
            entry.name.clone(),
            in_use.map(|revision| format!("{revision:.12}")).unwrap_or_default(),
            entry.enabled.as_ref().map_or("disabled".into(), scope) + newer,
            entry.commands.join(" "),
            entry.description.clone(),
        ]
    };
    output::headed(["NAME", "REVISION", "IN THIS PROJECT", "COMMANDS", "DESCRIPTION"], entries.iter().map(row))
}

fn scope(activation: &Activation) -> String {
    match activation.agents.as_ref().map(|agents| agents.iter().map(String::as_str).collect::<Vec<_>>().join(", ")) {
        None => "enabled for every agent".into(),
        Some(agents) if agents.is_empty() => "enabled for `run --method`".into(),
        Some(agents) => format!("enabled for {agents}"),
    }
}
