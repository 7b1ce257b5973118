//! `rhizo --help`, with the commands grouped by what a person wants to do. clap has one heading for all of them.

use clap::{Command, CommandFactory};

use super::Cli;

const GROUPS: [(&str, &[&str]); 8] = [
    ("Get started", &["init", "doctor", "trust"]),
    ("Give work", &["chat", "run", "exec", "send", "signal", "resume", "wait", "cancel"]),
    ("See the work", &["ps", "tasks", "transcript", "trace", "logs", "cost", "sessions", "ui"]),
    ("Answer agents", &["approvals", "approve", "deny", "answer", "rules"]),
    ("Land changes", &["diff", "merge", "gc"]),
    ("Run a service", &["up", "down", "api", "agent", "node"]),
    ("Test and check", &["sim", "audit"]),
    ("Set up", &["config", "tools", "mcp", "extension", "state", "completions"]),
];

/// The command line's grammar, with its grouped help.
pub(in crate::cli) fn command() -> Command {
    let command = Cli::command();
    let heading = *command.get_styles().get_header();
    let literal = *command.get_styles().get_literal();
    let mut listing = String::new();
    for (title, names) in GROUPS {
        listing += &format!("{heading}{title}:{heading:#}\n");
        for found in names.iter().filter_map(|name| command.find_subcommand(name)) {
            let about = found.get_about().map(ToString::to_string).unwrap_or_default();
            listing += &format!("  {literal}{:12}{literal:#} {about}\n", found.get_name());
        }
        listing += "\n";
    }
    let options = format!("{heading}Options:{heading:#}\n{{options}}");
    command.help_template(format!("{{about}}\n\n{{usage-heading}} {{usage}}\n\n{listing}{options}{{after-help}}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_command_is_in_one_group() {
        let command = Cli::command();
        let mut all: Vec<&str> =
            command.get_subcommands().filter(|it| !it.is_hide_set()).map(Command::get_name).collect();
        let mut grouped: Vec<&str> = GROUPS.iter().flat_map(|(_, names)| names.iter().copied()).collect();
        all.sort_unstable();
        grouped.sort_unstable();
        assert_eq!(grouped, all);
    }
}
