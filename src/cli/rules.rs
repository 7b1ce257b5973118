//! `rhizo rules`.

use serde_json::{Value, json};

use super::{
    args::RuleCommand,
    output::{self, Status},
};
use crate::{
    Error, ErrorCode, Project,
    project::{Rule, RuleMatch},
    text::quoted,
};

pub(super) fn rules(project: &Project, command: RuleCommand, mut json: bool) -> Result<Status, Error> {
    let mut status = Status::Completed;
    let (object, text) = match command {
        RuleCommand::List => {
            let all = project.rules()?;
            let lines: Vec<_> = all.iter().map(line).collect();
            let text = if all.is_empty() { "There are no saved rules.".into() } else { lines.join("\n") };
            (json!({ "rules": all.iter().map(object).collect::<Value>() }), text)
        }
        RuleCommand::Add { words } => {
            let not_words = || Error::new(ErrorCode::InvalidInput, "a rule is words, and never shell text");
            let rule = project.add_rule(&argv(words, &mut json).ok_or_else(not_words)?)?;
            (object(&rule), line(&rule))
        }
        RuleCommand::Remove { id } => {
            let rule = project.remove_rule(&id)?;
            (json!({ "removed": rule }), format!("Removed {}  {}", rule.id, quoted(&rule.prefix)))
        }
        RuleCommand::Check { words } => match project.match_rule(argv(words, &mut json).as_deref())? {
            RuleMatch::Covered(rule) => (json!({ "matches": true, "rule": rule }), line(&rule)),
            RuleMatch::NotCovered(reason) => {
                status = Status::Failed;
                (json!({ "matches": false, "reason": reason }), format!("No rule covers it: {reason}."))
            }
        },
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

fn object(rule: &Rule) -> Value {
    json!({ "id": rule.id, "prefix": rule.prefix, "covers": rule.covers() })
}

fn line(rule: &Rule) -> String {
    format!("{}  {}\n  covers {}", rule.id, quoted(&rule.prefix), rule.covers())
}
