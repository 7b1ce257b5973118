//! `rhizo cost`: what each agent has spent, and how much of each limit that is.

use serde_json::json;

use super::output::{self, Status};
use crate::{
    Error, Gauge, Project, Usage,
    service::{self, block_on},
};

const OF_ESTIMATES: &str = "~ is an estimate: of a request whose use was never reported, or of an outside agent. \
    Rhizo bounds such an agent's runs and time, and not its spend, which can overshoot a limit.";

pub(super) fn dollars(usage: Usage) -> String {
    with_places(usage, 4)
}

/// In cents, unless that would round to nothing.
pub(super) fn short_dollars(usage: Usage) -> String {
    with_places(usage, if usage.known_usd() < 0.01 { 4 } else { 2 })
}

/// The known sum, marked if some model has no price.
fn with_places(usage: Usage, places: usize) -> String {
    let known = format!("{}${:.places$}", if usage.estimated { "~" } else { "" }, usage.known_usd());
    match (usage.cost_usd, usage.priced_usd) {
        (Some(_), _) => known,
        (None, Some(_)) => format!("{known} + unpriced"),
        (None, None) => "unpriced".into(),
    }
}

pub(super) fn cost(project: &Project, task: Option<&str>, json: bool) -> Result<Status, Error> {
    let records = project.records()?;
    let task = task.map(|typed| records.find(typed)).transpose()?;
    let costs = block_on(service::cost(project, task.map(|found| found.task)))?;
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
    let gauge = |Gauge { limit, used, most, per, .. }: &Gauge| {
        vec![
            limit.clone(),
            format!("{} of {most}", (used * 1e4).round() / 1e4),
            per.as_ref().map(|per| format!("in this {per}")).unwrap_or_default(),
        ]
    };
    if !costs.limits.is_empty() {
        parts.push(output::table(costs.limits.iter().map(gauge)));
    }
    if costs.total.estimated {
        parts.push(OF_ESTIMATES.into());
    }
    output::print(&parts.join("\n\n"));
    Ok(Status::Completed)
}
