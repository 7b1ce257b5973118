//! `rhizo extension`.

use std::collections::BTreeSet;

use rhizo_schemas::{Capability, Error, ErrorCode, text::suggest};
use serde_json::{Value, json};

use super::{
    args::{Authority, Enable, ExtensionCommand},
    follow,
    output::{self, Status},
    project::Project,
    runtime::{Interrupts, block_on},
    service::{Owner, Request, Role, Wishes},
    trust,
};
use crate::{
    disk::real_path,
    extensions::{
        activation::{self, Activation},
        package::{Package, is_git_url},
        registry::{self, Installed, Registry},
    },
    settings::Overrides,
};

fn open() -> Result<Registry, Error> {
    Registry::open().inspect(|registry| registry.lost.iter().for_each(|lost| output::warn(lost)))
}

fn invalid(message: String) -> Error {
    Error::new(ErrorCode::InvalidInput, message)
}

pub(super) fn extension(
    project: &Project,
    command: ExtensionCommand,
    authority: Authority,
    json: bool,
) -> Result<Status, Error> {
    let (object, text) = match command {
        ExtensionCommand::Add { source } => {
            let source =
                if is_git_url(&source) { source } else { real_path(source.as_ref()).to_string_lossy().into_owned() };
            let package = Package::fetch(&source)?;
            let installed = open()?.add(&package, &source)?;
            let (name, revision) = (&installed.name, installed.revision);
            (
                json!(installed),
                format!(
                    "Installed `{name}`, revision {revision:.12}. `rhizo extension enable {name}` activates it in this project."
                ),
            )
        }
        ExtensionCommand::List => list(project)?,
        ExtensionCommand::Enable(wanted) => enable(project, wanted)?,
        ExtensionCommand::Disable { name } => {
            let unknown = || invalid(format!("`{name}` is not enabled in this project"));
            activation::change(&open()?, &project.state, |all| all.remove(&name).ok_or_else(unknown))?;
            (json!({ "disabled": name }), format!("`{name}` is disabled."))
        }
        ExtensionCommand::Remove { name } => {
            let mut registry = open()?;
            registry.remove(&name)?;
            activation::change(&registry, &project.state, |all| Ok(all.remove(&name)))?;
            (json!({ "removed": name }), format!("`{name}` is removed."))
        }
        ExtensionCommand::Run { name, command, args } => {
            let result: Value = block_on(async {
                let owner = Owner::reach(project, &Wishes::of(authority), Role::Run).await?;
                let result = owner.ask(Request::Command { extension: name, command, args }).await;
                follow::part(&owner, &mut Interrupts::listen()?, true).await.and(result)
            })?;
            if json {
                output::print_json(&json!({ "result": result }))
            } else if !result.is_null() {
                output::print_value(&result)
            }
            return Ok(Status::Completed);
        }
    };
    output::print_either(json, &object, &text);
    Ok(Status::Completed)
}

fn list(project: &Project) -> Result<(Value, String), Error> {
    let (registry, enabled) = (open()?, activation::read(&project.state)?);
    let (mut objects, mut rows) = (Vec::new(), Vec::new());
    for name in registry.installed.keys().chain(enabled.keys()).collect::<BTreeSet<_>>() {
        let (installed, active) = (registry.installed.get(name), enabled.get(name));
        let Some(revision) = active.map(|it| it.revision).or(installed.map(|it| it.revision)) else { continue };
        let manifest = registry::load(revision).map(|package| package.manifest);
        let newer =
            if installed.is_some_and(|it| it.revision != revision) { "; another revision is installed" } else { "" };
        let commands: Vec<&str> = manifest.iter().flat_map(|it| it.commands.keys()).map(|name| name.as_str()).collect();
        let description = manifest.as_ref().map_or_else(Clone::clone, |it| it.description.clone());
        objects.push(json!({ "name": name, "installed": installed, "enabled": active, "commands": commands, "description": description }));
        rows.push(vec![
            name.clone(),
            format!("{revision:.12}"),
            active.map_or("disabled".into(), scope) + newer,
            commands.join(" "),
            description,
        ]);
    }
    let text = if objects.is_empty() {
        "No extension is installed.".into()
    } else {
        output::headed(["NAME", "REVISION", "IN THIS PROJECT", "COMMANDS", "DESCRIPTION"], rows)
    };
    Ok((json!({ "extensions": objects }), text))
}

fn scope(activation: &Activation) -> String {
    match activation.agents.as_ref().map(|agents| agents.iter().map(String::as_str).collect::<Vec<_>>().join(", ")) {
        None => "enabled for every agent".into(),
        Some(agents) if agents.is_empty() => "enabled for `run --method`".into(),
        Some(agents) => format!("enabled for {agents}"),
    }
}

fn enable(project: &Project, Enable { name, agents, without, skills, yes }: Enable) -> Result<(Value, String), Error> {
    // Not held while a person is asked.
    let Installed { revision, source, .. } = open()?.get(&name)?.clone();
    let manifest =
        registry::load(revision).map_err(|problem| invalid(format!("`{name}`: {problem}; add it again")))?.manifest;
    let (mut settings, before) =
        (project.settings(false, Overrides::default())?, activation::read(&project.state)?.remove(&name));
    let known = || settings.members().map(|(name, _)| name);
    if let Some(unknown) = agents.iter().find(|agent| known().all(|known| known != *agent)) {
        return Err(Error::new(
            ErrorCode::UnknownAgent,
            format!("no agent is named `{unknown}`; {}", suggest(unknown, known())),
        ));
    }
    let usual = before
        .as_ref()
        .filter(|it| it.method == manifest.method)
        .map_or(manifest.method.then(BTreeSet::new), |it| it.agents.clone());
    let withheld: BTreeSet<_> =
        before.as_ref().filter(|_| without.is_empty()).map_or(without.into_iter().collect(), |it| it.withheld.clone());
    let activation = Activation {
        revision,
        source: source.clone(),
        capabilities: manifest.capabilities.into_iter().filter(|it| !withheld.contains(it)).collect(),
        withheld,
        agents: if agents.is_empty() { usual } else { Some(agents.into_iter().collect()) },
        method: manifest.method,
        skills: skills || before.as_ref().is_some_and(|it| it.skills),
    };
    let shares_agent = |other: &Activation| {
        other.agents.iter().flatten().any(|agent| activation.agents.iter().any(|own| own.contains(agent)))
    };
    if let Some((other, _)) = settings
        .additions
        .activations
        .iter()
        .find(|(other, it)| **other != name && it.method && activation.method && shares_agent(it))
    {
        return Err(invalid(format!("an agent has one method, and one of those has `{other}`; disable that first")));
    }
    settings.additions.activations.insert(name.clone(), activation.clone());
    let _ = settings.fleet(&project.root)?;
    // A git URL with another #tag is the same source.
    let before = before.filter(|it| it.source.split('#').next() == source.split('#').next());
    let is_new = |it: &&Capability| before.as_ref().is_none_or(|before| !before.capabilities.contains(it));
    let asked: String =
        activation.capabilities.iter().filter(is_new).map(|it| format!("\n  {it:18}  {}", it.meaning())).collect();
    if !asked.is_empty() && !yes {
        let more = if before.is_some() { " more" } else { "" };
        trust::ask(
            &format!("`{name}`, revision {revision:.12} from {source}, asks for{more}:{asked}"),
            "Allow that?",
            "Pass --yes to consent, or withhold some with --without",
        )?;
    }
    activation::change(&open()?, &project.state, |all| Ok(all.insert(name.clone(), activation.clone())))?;
    Ok((json!({ "name": name, "enabled": activation }), format!("`{name}` is {}.", scope(&activation))))
}
