//! Schedules and hooks.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{CommandLine, Dollars, Span};

/// A task that the service sends by itself. It has `cron` or `every`.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(deny_unknown_fields)]
pub struct ScheduleTable {
    /// Minute, hour, day, month and weekday, such as "0 3 * * MON-FRI".
    pub cron: Option<String>,
    /// The time zone of `cron`, such as "Europe/Berlin". Default: this machine's.
    pub timezone: Option<String>,
    /// The time from one run to the next, such as "6h".
    pub every: Option<Span>,
    /// Who gets the task. Default: the entry agent.
    pub to: Option<String>,
    /// The task.
    pub input: Value,
    /// The longest that a run may take. Default: the fleet's `timeout`.
    pub timeout: Option<Span>,
    /// The most that a run may spend. Default: the fleet's `cost_usd`.
    pub cost_usd: Option<Dollars>,
    /// Whether a run starts while the last is still open. Default: false.
    pub overlap: Option<bool>,
    /// Whether the runs that were missed while the service was down become one run. Default: true.
    pub catch_up: Option<bool>,
}

/// A program or a URL that is given an event as JSON. It has `command` or `url`.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[schemars(deny_unknown_fields)]
pub struct HookTable {
    /// The event.
    pub on: HookEvent,
    /// For `before_call` and `after_call`: the operations, such as "files.edit" or "files.*".
    #[serde(default)]
    pub operations: Vec<String>,
    /// Gets the event on its standard input.
    pub command: Option<CommandLine>,
    /// Gets the event in a POST. `${NAME}` is filled in from the environment.
    pub url: Option<String>,
    /// Headers for that POST, filled in likewise.
    #[serde(default)]
    pub headers: BTreeMap<String, String>,
    /// The longest that it may take. Default "60s".
    pub timeout: Option<Span>,
}

/// What a hook is run for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum HookEvent {
    /// Something has come into the inbox.
    Approval,
    /// A root task has ended.
    TaskEnded,
    /// A call is about to run. The hook can refuse it.
    BeforeCall,
    /// A call has succeeded. The model is told what the hook prints.
    AfterCall,
}

impl HookEvent {
    /// Whether its hooks are told after the fact, and no work waits for them.
    pub fn notifies(self) -> bool {
        matches!(self, Self::Approval | Self::TaskEnded)
    }

    /// The word that a fleet file uses.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Approval => "approval",
            Self::TaskEnded => "task_ended",
            Self::BeforeCall => "before_call",
            Self::AfterCall => "after_call",
        }
    }
}
