//! The options that several commands have.

use crate::{
    Access,
    project::{Dollars, LoadOptions, Needs, Span},
    service::Presence,
};
use clap::{Args, ValueEnum};

/// What happens to a call that needs a person.
#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(in crate::cli) enum Approvals {
    /// It waits for the prompt, or for `rhizo approve` in another terminal
    Ask,
    /// It is denied
    Deny,
}

#[derive(Args, Default)]
pub(in crate::cli) struct Attendance {
    /// What happens to a call that needs a person [default: ask on a terminal or under `up`, else deny]
    #[arg(long, value_name = "HOW")]
    pub(in crate::cli) approvals: Option<Approvals>,
}

impl Attendance {
    /// What `--approvals` says, if it is given.
    pub(in crate::cli) fn presence(&self) -> Option<Presence> {
        self.approvals.map(|choice| match choice {
            Approvals::Ask => Presence::Ask,
            Approvals::Deny => Presence::NeverAsk,
        })
    }
}

#[derive(Args, Default)]
pub(in crate::cli) struct Bounds {
    /// The task's deadline, such as 90s or 2h
    #[arg(long, value_name = "TIME")]
    pub(in crate::cli) timeout: Option<Span>,
    /// The most that the task and all it delegates may spend on models
    #[arg(long, value_name = "USD")]
    pub(in crate::cli) budget: Option<Dollars>,
}

impl Bounds {
    pub(in crate::cli) fn over(&self, options: LoadOptions) -> LoadOptions {
        LoadOptions {
            timeout: self.timeout.map(|span| span.0),
            budget_usd: self.budget.map(|dollars| dollars.0),
            ..options
        }
    }
}

#[derive(Args)]
pub(in crate::cli) struct Authority {
    /// Trust the project's settings for this run only
    #[arg(long, global = true)]
    pub(in crate::cli) trust: bool,
    /// Set a grant for every agent, such as files=write
    #[arg(long, value_name = "MODULE=ACCESS", value_delimiter = ',', value_parser = grant, global = true)]
    pub(in crate::cli) allow: Vec<(String, Access)>,
    /// Ignore the project's own rhizo.toml, .mcp.json, instructions, skills and Markdown agents
    #[arg(long, global = true)]
    pub(in crate::cli) no_project_config: bool,
}

impl Authority {
    pub(in crate::cli) fn options(&self, needs: Needs) -> LoadOptions {
        LoadOptions {
            trust: self.trust,
            ignore_project_config: self.no_project_config,
            grants: self.allow.iter().cloned().collect(),
            needs,
            ..LoadOptions::default()
        }
    }
}

fn grant(text: &str) -> Result<(String, Access), String> {
    let parsed = text
        .split_once('=')
        .and_then(|(module, access)| Some((module.trim().into(), serde_json::from_value(access.trim().into()).ok()?)));
    parsed.ok_or_else(|| "write it like files=write, with none, read or write".into())
}

// What `run` and `resume` have in common. A doc comment here would replace their help.
#[derive(Args)]
pub(in crate::cli) struct Going {
    /// For every agent that has a model: a table of [models], or such as anthropic/NAME. It needs no fleet file
    #[arg(long, value_name = "NAME")]
    pub(in crate::cli) model: Option<String>,
    /// Print the task's id and return. What needs a person waits in the inbox
    #[arg(long, short, conflicts_with = "approvals")]
    pub(in crate::cli) detach: bool,
    #[command(flatten)]
    pub(in crate::cli) attendance: Attendance,
    #[command(flatten)]
    pub(in crate::cli) authority: Authority,
}
