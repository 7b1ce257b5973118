//! `rhizo cost`: what each agent has spent, and how much of each limit that is.

use std::collections::{BTreeMap, BTreeSet};

use rhizo_actors::{Records, ports::Clock};
use rhizo_schemas::{
    Error, Spend, TaskId, Usage,
    fleet::{Allowance, Span},
};
use serde::Serialize;
use serde_json::json;

use super::{
    output::{self, Status},
    project::Project,
    tree::{Tree, add},
};
use crate::{settings::Settings, system::SystemClock};

const OF_ESTIMATES: &str = "~ is an estimate: of a request whose use was never reported, or of an outside agent. \
    Rhizo bounds such an agent's runs and time, and not its spend, which can overshoot a limit.";

#[derive(Serialize)]
pub(super) struct Costs {
    agents: BTreeMap<String, Usage>,
    total: Usage,
    limits: Vec<Gauge>,
    /// Set aside for requests that are under way, or were when their node was killed. No other figure includes it.
    #[serde(skip_serializing_if = "Option::is_none")]
    reserved: Option<Usage>,
}

#[derive(Serialize)]
pub(super) struct Gauge {
    /// Its key in the fleet file.
    limit: String,
    used: f64,
    most: f64,
    per: Option<String>,
}

fn gauges(
    table: &str,
    spent: Spend,
    (requests, tokens, dollars): (Option<u64>, Option<u64>, Option<f64>),
    per: Option<String>,
) -> Vec<Gauge> {
    let all = [
        ("requests", spent.requests as f64, requests.map(|most| most as f64)),
        ("tokens", spent.tokens() as f64, tokens.map(|most| most as f64)),
        ("cost_usd", spent.nano_usd as f64 / 1e9, dollars),
    ];
    all.into_iter()
        .filter_map(|(key, used, most)| {
            Some(Gauge { limit: format!("{table}.{key}"), used, most: most?, per: per.clone() })
        })
        .collect()
}

impl Costs {
    /// Of a task, with its root, and all that it delegated. Without one, of the whole project.
    pub(super) fn of(
        records: &Records,
        settings: Option<&Settings>,
        fleet: &str,
        task: Option<(TaskId, TaskId)>,
    ) -> Result<Self, Error> {
        let reserved = records.reserved(task.map(|(_, root)| root))?;
        let reserved = if reserved.requests > 0 { Some(reserved.into()) } else { None };
        let mut costs = Self { agents: BTreeMap::new(), total: Usage::default(), limits: Vec::new(), reserved };
        let mut charges = records.charges(task.map(|(_, root)| root))?;
        if let Some((task, root)) = task.filter(|(task, root)| task != root) {
            let mut tree = Tree::default();
            records.events(Some(root), 0)?.iter().for_each(|event| tree.take(event));
            let below: BTreeSet<_> = tree.walk(Some(task), &|_| true).iter().map(|(_, row)| row.task).collect();
            charges.retain(|(task, ..)| below.contains(task));
        }
        for (_, agent, usage) in charges {
            add(costs.agents.entry(agent).or_default(), usage);
            add(&mut costs.total, usage);
        }
        if let Some((spent, share)) = task.map(|(_, root)| records.root_account(root)).transpose()?.flatten() {
            let most = (Some(share.requests), Some(share.tokens), share.nano_usd.map(|nano| nano as f64 / 1e9));
            costs.limits = gauges("limits", spent, most, None);
            costs.total = if task.is_some_and(|(task, root)| task == root) { spent.into() } else { costs.total };
        }
        costs.limits.extend(Self::allowances(records, settings, fleet)?);
        Ok(costs)
    }

    /// How much of the mesh's and each agent's limits is used in this period.
    pub(super) fn allowances(records: &Records, settings: Option<&Settings>, fleet: &str) -> Result<Vec<Gauge>, Error> {
        let mut all = Vec::new();
        for (agent, allowance @ Allowance { requests, tokens, cost_usd, per, .. }) in
            settings.into_iter().flat_map(Settings::allowances)
        {
            let spent = records.spent(agent.map(|agent| (fleet, agent)), allowance, SystemClock.now())?;
            let table = agent.map_or("limits.mesh".into(), |agent| format!("agents.{agent}.limits"));
            all.extend(gauges(&table, spent, (requests, tokens, cost_usd), Some(Span(per).to_string())));
        }
        Ok(all)
    }
}

pub(super) fn dollars(usage: Usage) -> String {
    usage
        .cost_usd
        .map_or("unpriced".into(), |dollars| format!("{}${dollars:.4}", if usage.estimated { "~" } else { "" }))
}

pub(super) fn cost(project: &Project, task: Option<&str>, json: bool) -> Result<Status, Error> {
    let (records, settings) = (project.records()?, project.quiet_settings());
    let costs = Costs::of(
        &records,
        settings.as_ref(),
        &project.fleet_name(false),
        task.map(|typed| records.find(typed)).transpose()?,
    )?;
    if json {
        output::print_json(&json!(costs));
        return Ok(Status::Completed);
    }
    let row = |(name, usage): (&str, &Usage)| {
        let mark = if usage.estimated { "~" } else { "" };
        vec![
            name.into(),
            format!("{mark}{}", usage.input_tokens),
            format!("{mark}{}", usage.output_tokens),
            dollars(*usage),
        ]
    };
    let agents = costs.agents.iter().map(|(name, usage)| (name.as_str(), usage));
    let reserved = costs.reserved.iter().map(|usage| ("not yet charged, at most", usage));
    let rows = agents.chain([("total", &costs.total)]).chain(reserved).map(row);
    let mut parts = vec![output::headed(["AGENT", "TOKENS IN", "TOKENS OUT", "COST"], rows)];
    let gauge = |Gauge { limit, used, most, per }: &Gauge| {
        vec![
            limit.clone(),
            format!("{} of {most}", (used * 1e4).round() / 1e4),
            per.as_ref().map(|per| format!("in this {per}")).unwrap_or_default(),
        ]
    };
    parts.extend((!costs.limits.is_empty()).then(|| output::table(costs.limits.iter().map(gauge))));
    parts.extend(costs.total.estimated.then(|| OF_ESTIMATES.into()));
    output::print(&parts.join("\n\n"));
    Ok(Status::Completed)
}
