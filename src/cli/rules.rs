//! `rhizo rules`.

use std::sync::Arc;

use rhizo_schemas::{Error, ErrorCode, text::clip};
use serde_json::{Value, json};

use super::{
    args::RuleCommand,
    output::{self, Status},
    project::Project,
};
use crate::{
    mesh::machine::Machine,
    settings::{Overrides, Settings},
    tools::shell::{
        Shell,
        program::quoted,
        rules::{Rule, Rules, check_prefix},
    },
};

/// The project's shell, to ask and not to run.
pub(super) fn shell(project: &Project, settings: &Settings) -> Result<Arc<Shell>, Error> {
    let machine = Machine::new(&settings.machine(&project.root, project.fleet_file(false))?, Some(&project.state))?;
    machine.shell.ok_or_else(|| Error::new(ErrorCode::InvalidConfig, "the project has no workspace"))
}

pub(super) fn rules(project: &Project, command: RuleCommand, mut json: bool) -> Result<Status, Error> {
    let (rules, invalid) =
        (Rules::in_folder(&project.state), |problem: String| Error::new(ErrorCode::InvalidInput, problem));
    let shell = || shell(project, &project.settings(false, Overrides::default())?);
    let (object, text, status) = match command {
        RuleCommand::List => {
            let all = rules.list()?;
            let text = if all.is_empty() {
                "There are no saved rules.".into()
            } else {
                all.iter().map(line).collect::<Vec<_>>().join("\n")
            };
            (json!({ "rules": all.iter().map(object).collect::<Value>() }), text, Status::Completed)
        }
        RuleCommand::Add { words } => {
            let prefix =
                argv(words, &mut json).ok_or_else(|| invalid("a rule is words, and never shell text".into()))?;
            check_prefix(&prefix).map_err(invalid)?;
            shell()?.trusted_program(&prefix[0]).map_err(invalid)?;
            let rule = rules.add(&prefix)?;
            (object(&rule), line(&rule), Status::Completed)
        }
        RuleCommand::Remove { id } => {
            let found: Vec<Rule> =
                rules.list()?.into_iter().filter(|rule| !id.is_empty() && rule.id.starts_with(&id)).collect();
            let [rule] = &found[..] else {
                return Err(invalid(format!(
                    "`{}` is the id of {} rules; `rhizo rules list` shows them",
                    clip(&id, 80),
                    found.len()
                )));
            };
            rules.remove(&rule.id)?;
            (json!({ "removed": rule }), format!("Removed {}  {}", rule.id, quoted(&rule.prefix)), Status::Completed)
        }
        RuleCommand::Check { words } => {
            let finding = shell()?.examine(argv(words, &mut json).as_deref(), &project.root)?;
            let reason = finding
                .offer
                .map_or_else(|reason| reason, |offer| format!("`rhizo rules add {}` would", quoted(&offer.prefix)));
            match finding.rule {
                Some(rule) => (json!({ "matches": true, "rule": rule }), line(&rule), Status::Completed),
                None => (
                    json!({ "matches": false, "reason": reason }),
                    format!("No rule covers it: {reason}."),
                    Status::Failed,
                ),
            }
        }
    };
    output::print_either(json, &object, &text);
    Ok(status)
}

/// A command's words, or `None` for shell text. Plain words may come as one argument, and `--json` may follow them.
fn argv(mut words: Vec<String>, json: &mut bool) -> Option<Vec<String>> {
    if !std::env::args_os().any(|argument| argument == "--") {
        *json |= words.pop_if(|last| last == "--json").is_some();
    }
    let [text] = &words[..] else { return Some(words) };
    let is_plain = text.chars().all(|character| character.is_alphanumeric() || " +,-./:=@_".contains(character));
    is_plain.then(|| text.split_whitespace().map(String::from).collect())
}

fn covers(rule: &Rule) -> String {
    check_prefix(&rule.prefix).unwrap_or_else(|reason| format!("nothing: {reason}."))
}

fn object(rule: &Rule) -> Value {
    json!({ "id": rule.id, "prefix": rule.prefix, "covers": covers(rule) })
}

fn line(rule: &Rule) -> String {
    format!("{}  {}\n  covers {}", rule.id, quoted(&rule.prefix), covers(rule))
}
