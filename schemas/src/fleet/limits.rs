//! Limits: as typed, where each is optional, and as in force.

use std::{num::NonZeroU32, time::Duration};

use schemars::JsonSchema;
use serde::Deserialize;

use super::{Allowance, AllowanceTable, Bytes, Dollars, PassLimits, PassTable, Span};
use crate::{MAX_CHAIN, Share};

/// The limits of each root task and all that it delegates.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Limits {
    /// Levels of delegation below the root. Default 4.
    pub depth: u32,
    /// Tasks below the root. Default 1,000.
    pub tasks: u32,
    /// Notes. Default 1,000.
    pub notes: u32,
    /// Agents spawned. Default 100.
    pub agents: u32,
    /// Model requests. Default 10,000.
    pub requests: u64,
    /// Model tokens, not counting cache reads. Default 5,000,000.
    pub tokens: u64,
    /// US dollars, and then every model must have a price. `None` means $10, over the models that have one.
    pub cost_usd: Option<f64>,
    /// From sending the root task to its deadline. Default 24 hours.
    pub timeout: Duration,
    /// For each compensation of a task, with its retries, while the node runs. Default 10 minutes.
    pub compensation: Duration,
    /// Open tasks and notes of one agent, over all roots. Default 10,000.
    pub mailbox: u32,
    /// The bytes of memory for all of a node's runs of JavaScript together. Default 1 GiB.
    pub script_memory: u64,
    /// The bytes of calls and their answers that are kept, so that the task can be replayed. Default 4 MiB.
    pub recording: u64,
    /// For each run of JavaScript.
    pub pass: PassLimits,
    /// For all the agents of a node together.
    pub mesh: Allowance,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            depth: 4,
            tasks: 1_000,
            notes: 1_000,
            agents: 100,
            requests: 10_000,
            tokens: 5_000_000,
            cost_usd: None,
            timeout: Duration::from_secs(24 * 60 * 60),
            compensation: Duration::from_secs(10 * 60),
            mailbox: 10_000,
            script_memory: 1 << 30,
            recording: 4 << 20,
            pass: PassLimits::default(),
            mesh: Allowance::default(),
        }
    }
}

impl Limits {
    /// The part that travels with a task.
    #[doc(hidden)]
    pub fn share(&self) -> Share {
        let Self { depth, tasks, notes, agents, requests, tokens, .. } = *self;
        let nano_usd = Some(Dollars(self.dollars()).nano());
        Share { depth, tasks, notes, agents, requests, tokens, nano_usd }
    }

    /// The US dollars that a root task may spend: `cost_usd`, or the default.
    pub fn dollars(&self) -> f64 {
        self.cost_usd.unwrap_or(10.0)
    }

    /// Each limit that is set: its key, and its value as it would be typed.
    #[doc(hidden)]
    pub fn entries(&self) -> Vec<(&'static str, String)> {
        let pass = self.pass;
        let mesh = self.mesh;
        let quoted = |time| format!("\"{}\"", Span(time));
        let counts = [
            ("depth", Some(self.depth.into())),
            ("tasks", Some(self.tasks.into())),
            ("notes", Some(self.notes.into())),
            ("agents", Some(self.agents.into())),
            ("requests", Some(self.requests)),
            ("tokens", Some(self.tokens)),
            ("mailbox", Some(self.mailbox.into())),
            ("pass.calls", Some(pass.calls.into())),
            ("pass.concurrency", Some(pass.concurrency.into())),
            ("mesh.requests", mesh.requests),
            ("mesh.tokens", mesh.tokens),
        ];
        let dollars = [("cost_usd", Some(self.dollars())), ("mesh.cost_usd", mesh.cost_usd)];
        (counts.into_iter().filter_map(|(key, count)| Some((key, count?.to_string()))))
            .chain(dollars.into_iter().filter_map(|(key, dollars)| Some((key, dollars?.to_string()))))
            .chain(
                [
                    ("timeout", self.timeout),
                    ("compensation", self.compensation),
                    ("pass.timeout", pass.timeout),
                    ("mesh.per", mesh.per),
                ]
                .map(|(key, time)| (key, quoted(time))),
            )
            .chain([("script_memory", format!("\"{}\"", Bytes(self.script_memory)))])
            .chain([("recording", format!("\"{}\"", Bytes(self.recording)))])
            .chain(pass.sizes().map(|(key, size, ..)| (key, format!("\"{}\"", Bytes(size)))))
            .collect()
    }

    /// The first limit that cannot work: its key, and what it must be.
    #[doc(hidden)]
    pub fn flaw(&self) -> Option<(&'static str, String)> {
        if self.depth as usize > MAX_CHAIN {
            Some(("depth", format!("must be at most {MAX_CHAIN}")))
        } else if let Some(Err(message)) = self.cost_usd.map(Dollars::try_from) {
            Some(("cost_usd", message))
        } else if let Some(Err(message)) = self.mesh.cost_usd.map(Dollars::try_from) {
            Some(("mesh.cost_usd", message))
        } else if self.timeout.is_zero() {
            Some(("timeout", "must be above zero".into()))
        } else if self.compensation.is_zero() {
            Some(("compensation", "must be above zero".into()))
        } else if self.mailbox == 0 {
            Some(("mailbox", "must be at least 1".into()))
        } else if self.script_memory < 1 << 20 {
            Some(("script_memory", "must be at least 1MiB".into()))
        } else {
            self.pass.flaw()
        }
    }
}

/// Limits for each root task and all that it delegates.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(deny_unknown_fields)]
pub struct LimitsTable {
    /// Levels of delegation below the root. Default 4.
    pub depth: Option<u32>,
    /// Tasks below the root. Default 1,000.
    pub tasks: Option<u32>,
    /// Notes. Default 1,000.
    pub notes: Option<u32>,
    /// Agents spawned. Default 100.
    pub agents: Option<u32>,
    /// Model requests. Default 10,000.
    pub requests: Option<u64>,
    /// Model tokens, not counting cache reads. Default 5,000,000.
    pub tokens: Option<u64>,
    /// US dollars. Default 10, over the models that have a price. If it is set, every model in use must have one.
    pub cost_usd: Option<Dollars>,
    /// From sending the root task to its deadline. Default "24h".
    pub timeout: Option<Span>,
    /// For each compensation of a task, with its retries. Default "10m".
    pub compensation: Option<Span>,
    /// Open tasks and notes of one agent. Default 10,000.
    pub mailbox: Option<NonZeroU32>,
    /// Memory for all of a node's runs of JavaScript together. Default "1GiB".
    pub script_memory: Option<Bytes>,
    /// The calls and answers that are kept for `rhizo sim --from`. Default "4MiB"; "0B" keeps none.
    pub recording: Option<Bytes>,
    /// For each run of JavaScript.
    pub pass: PassTable,
    /// For all the agents of a node together.
    pub mesh: AllowanceTable,
}

impl LimitsTable {
    /// Lays these settings over `base`.
    pub fn over(&self, base: Limits) -> Limits {
        Limits {
            depth: self.depth.unwrap_or(base.depth),
            tasks: self.tasks.unwrap_or(base.tasks),
            notes: self.notes.unwrap_or(base.notes),
            agents: self.agents.unwrap_or(base.agents),
            requests: self.requests.unwrap_or(base.requests),
            tokens: self.tokens.unwrap_or(base.tokens),
            cost_usd: self.cost_usd.map(|dollars| dollars.0).or(base.cost_usd),
            timeout: self.timeout.map_or(base.timeout, |span| span.0),
            compensation: self.compensation.map_or(base.compensation, |span| span.0),
            mailbox: self.mailbox.map_or(base.mailbox, NonZeroU32::get),
            script_memory: self.script_memory.map_or(base.script_memory, |bytes| bytes.0),
            recording: self.recording.map_or(base.recording, |bytes| bytes.0),
            pass: self.pass.over(base.pass),
            mesh: self.mesh.over(base.mesh),
        }
    }

    /// The settings that are looser than `base`: each key, with its value.
    pub fn raised(&self, base: Limits) -> Vec<(&'static str, String)> {
        let new = self.over(base);
        [
            above("depth", new.depth, base.depth),
            above("tasks", new.tasks, base.tasks),
            above("notes", new.notes, base.notes),
            above("agents", new.agents, base.agents),
            above("requests", new.requests, base.requests),
            above("tokens", new.tokens, base.tokens),
            above("cost_usd", new.dollars(), base.dollars()),
            above("timeout", Span(new.timeout), Span(base.timeout)),
            above("compensation", Span(new.compensation), Span(base.compensation)),
            above("mailbox", new.mailbox, base.mailbox),
            above("script_memory", Bytes(new.script_memory), Bytes(base.script_memory)),
            above("recording", Bytes(new.recording), Bytes(base.recording)),
        ]
        .into_iter()
        .flatten()
        .chain(new.pass.raised(base.pass))
        .chain(new.mesh.raised(base.mesh))
        .collect()
    }
}

/// One agent's own limits.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(deny_unknown_fields)]
pub struct AgentLimits {
    /// From a task's arrival to its deadline, if that is sooner than its sender's.
    pub timeout: Option<Span>,
    /// Its open tasks and notes.
    pub mailbox: Option<NonZeroU32>,
    /// Its model requests in each period, over all root tasks.
    pub requests: Option<u64>,
    /// Its model tokens in each period.
    pub tokens: Option<u64>,
    /// Its US dollars in each period.
    pub cost_usd: Option<Dollars>,
    /// The length of that period. Default "24h", which ends at midnight UTC.
    pub per: Option<Span>,
    /// For each of its runs of JavaScript.
    pub pass: PassTable,
}

impl AgentLimits {
    /// What it may spend.
    pub fn allowance(&self) -> Allowance {
        let Self { requests, tokens, cost_usd, per, .. } = *self;
        AllowanceTable { requests, tokens, cost_usd, per }.over(Allowance::default())
    }

    /// The same settings, to lay over the fleet's.
    pub fn table(&self) -> LimitsTable {
        LimitsTable { timeout: self.timeout, mailbox: self.mailbox, pass: self.pass.clone(), ..Default::default() }
    }
}

pub(super) fn above<T: PartialOrd + ToString>(key: &str, value: T, base: T) -> Option<(&str, String)> {
    (value > base).then(|| (key, value.to_string()))
}
