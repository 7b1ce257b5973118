//! What each agent has spent, and how much of each limit that is.

use std::collections::{BTreeMap, BTreeSet};

use rhizo_schemas::{
    Spend, TaskId, Timestamp, Usage,
    fleet::{Allowance, Span},
};
use schemars::JsonSchema;
use serde::Serialize;

use super::{TaskRef, Trace};
use crate::{
    rules::spending::{Caps, period_start},
    tables::{Db, Json, MESH_ACCOUNT, Sql, agent_account},
};

/// What models and outside agents have cost.
#[derive(Clone, Debug, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct Costs {
    /// What each agent of this node has spent, by name.
    pub agents: BTreeMap<String, Usage>,
    /// The sum. For a root task it includes what was spent on other nodes.
    pub total: Usage,
    /// How much of each limit is used.
    pub limits: Vec<Gauge>,
    /// What is set aside for requests that are under way, or were when their node was killed. No other figure includes it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reserved: Option<Usage>,
}

/// How much of one limit is used.
#[derive(Clone, Debug, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct Gauge {
    /// The limit's key in a fleet file, such as `limits.mesh.cost_usd`.
    pub limit: String,
    /// The requests, tokens or dollars that are used.
    pub used: f64,
    /// The most that may be used.
    pub most: f64,
    /// The limit's period, such as `1d`. A task's limit has none.
    pub per: Option<String>,
}

/// The costs of a task and all that it has delegated, or else of the whole node.
pub(super) fn costs(db: Db<'_>, of: Option<TaskRef>) -> Sql<Costs> {
    let root = of.map(|of| of.root);
    let mut costs =
        Costs { agents: BTreeMap::new(), total: Usage::default(), limits: Vec::new(), reserved: reserved(db, root)? };
    let mut charges = charges(db, root)?;
    if let Some(TaskRef { task, root }) = of
        && task != root
    {
        let trace: Trace = db.all_events(root)?.iter().collect();
        let below: BTreeSet<TaskId> = trace.rows_under(task).iter().map(|row| row.task).collect();
        charges.retain(|(task, ..)| below.contains(task));
    }
    for (_, agent, Json(usage)) in charges {
        *costs.agents.entry(agent).or_default() += usage;
        costs.total += usage;
    }
    if let Some(TaskRef { task, root }) = of
        && let Some(account) = db.account(root)?
    {
        costs.limits = gauges("limits", account.spend, account.share.into(), None);
        if task == root {
            costs.total = account.spend.into();
        }
    }
    Ok(costs)
}

/// How much an agent of a fleet, or else the mesh, has used of its allowance in the current period.
pub(super) fn allowance(
    db: Db<'_>,
    fleet: &str,
    agent: Option<&str>,
    allowance: Allowance,
    now: Timestamp,
) -> Sql<Vec<Gauge>> {
    let (account, table) = match agent {
        Some(agent) => (agent_account(fleet, agent), format!("agents.{agent}.limits")),
        None => (MESH_ACCOUNT.into(), "limits.mesh".into()),
    };
    let spent = db.spent(&account, period_start(now, allowance))?;
    Ok(gauges(&table, spent, allowance.into(), Some(Span(allowance.per).to_string())))
}

fn gauges(table: &str, spent: Spend, caps: Caps, per: Option<String>) -> Vec<Gauge> {
    let mut gauges = Vec::new();
    for (key, used, most, unit) in [
        ("requests", spent.requests, caps.requests, 1.0),
        ("tokens", spent.tokens(), caps.tokens, 1.0),
        ("cost_usd", spent.nano_usd, caps.nano_usd, 1e9),
    ] {
        if let Some(most) = most {
            let limit = format!("{table}.{key}");
            gauges.push(Gauge { limit, used: used as f64 / unit, most: most as f64 / unit, per: per.clone() });
        }
    }
    gauges
}

/// Each charge on this node, with its task and the name of its agent.
fn charges(db: Db<'_>, root: Option<TaskId>) -> Sql<Vec<(TaskId, String, Json<Usage>)>> {
    let sql = format!(
        "SELECT e.task, name, kind -> 'usage' FROM events e CROSS JOIN jobs j USING (task) JOIN members ON key = agent
         WHERE kind ->> 'event' IN ('model_responded', 'model_charged') AND {}",
        if root.is_some() { "e.root = ?" } else { "? IS NULL" }
    );
    db.all(&sql, &[&root])
}

fn reserved(db: Db<'_>, root: Option<TaskId>) -> Sql<Option<Usage>> {
    let mut total = Spend::default();
    for reservation in db.reservations()? {
        if root.is_none_or(|root| root == reservation.root) {
            total += reservation.spend;
        }
    }
    Ok(if total.requests > 0 { Some(total.into()) } else { None })
}
