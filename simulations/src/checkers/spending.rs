//! G5 for models, by what their providers bill: no limit is passed, and a root's usage has every charge once.

use std::collections::BTreeMap;

use rhizo_actors::Outline;
use rhizo_schemas::{TaskId, TaskReport};

use super::{BOOKS, BOUNDED, Verdict, require};
use crate::{
    FaultKind,
    history::{Seen, What},
};

#[derive(Clone, Copy, Default)]
struct Bill {
    requests: u64,
    tokens: u64,
    output: u64,
    dollars: f64,
}

struct BilledRequest {
    task: TaskId,
    root: TaskId,
    agent: String,
    node: Option<usize>,
    bill: Bill,
}

#[derive(Default)]
pub(super) struct Spending {
    roots: BTreeMap<TaskId, TaskId>,
    requests: Vec<BilledRequest>,
    /// For each root, how many of its sessions were cut off, and the most that a request could generate.
    unfinished: BTreeMap<TaskId, (u64, u32)>,
    cut_streams: u64,
    reports: BTreeMap<TaskId, TaskReport>,
}

impl Spending {
    fn billed(&self, counts: impl Fn(&BilledRequest) -> bool) -> Bill {
        self.requests.iter().filter(|request| counts(request)).fold(
            Bill::default(),
            |all, BilledRequest { bill, .. }| Bill {
                requests: all.requests + bill.requests,
                tokens: all.tokens + bill.tokens,
                output: all.output + bill.output,
                dollars: all.dollars + bill.dollars,
            },
        )
    }

    pub(super) fn take(&mut self, seen: &Seen, fleet: &Outline, nodes: usize) -> Verdict {
        match &seen.what {
            What::Started(session) => {
                let root =
                    session.parent.map_or(session.task, |parent| self.roots.get(&parent).copied().unwrap_or(parent));
                self.roots.insert(session.task, root);
                self.unfinished.entry(root).or_default().0 += 1;
            }
            What::Returned { task, result: Ok(_), .. } => {
                let root = self.roots.get(task).copied().unwrap_or(*task);
                self.unfinished.entry(root).and_modify(|(count, _)| *count = count.saturating_sub(1));
            }
            What::Fault(id, _) if id.kind == FaultKind::CutStream => self.cut_streams += 1,
            What::ModelRefused { task, .. } => {
                self.requests
                    .iter_mut()
                    .rfind(|request| request.task == *task)
                    .into_iter()
                    .for_each(|it| it.bill = Bill { requests: 1, ..Bill::default() });
            }
            What::ModelAsked { task, agent, tokens, dollars, most, .. } => {
                let root = self.roots.get(task).copied().unwrap_or(*task);
                let outline = &fleet.agents[agent];
                let bill = Bill {
                    requests: 1,
                    tokens: tokens.input + tokens.output,
                    output: tokens.output,
                    dollars: *dollars,
                };
                self.requests.push(BilledRequest { task: *task, root, agent: agent.clone(), node: seen.node, bill });
                let (_, longest) = self.unfinished.entry(root).or_default();
                *longest = (*longest).max(*most);
                let limits = &fleet.limits;
                let here = |request: &BilledRequest| request.node == seen.node;
                within(
                    "its root's",
                    self.billed(|it| it.root == root),
                    (Some(limits.requests), Some(limits.tokens), Some(limits.dollars())),
                )?;
                for (whose, allowance, all) in
                    [("its agent's", outline.allowance, false), ("the mesh's", limits.mesh, true)]
                {
                    // A run that outlasts a period may spend the allowance again.
                    if seen.at < allowance.per / 2 && allowance.per.as_secs() >= 24 * 60 * 60 {
                        within(
                            whose,
                            self.billed(|it| here(it) && (all || it.agent == *agent)),
                            (allowance.requests, allowance.tokens, allowance.cost_usd),
                        )?;
                    }
                }
            }
            What::Answered { answer: Ok(report), .. } => drop(self.reports.insert(report.task, report.clone())),
            What::Settled if nodes == 1 => self.reports.values().try_for_each(|report| self.balances(report))?,
            _ => {}
        }
        Ok(())
    }

    /// Only a cut stream, and the last request of a session that was cut off, can be charged as a reservation.
    fn balances(&self, TaskReport { task, usage, .. }: &TaskReport) -> Verdict {
        let billed = self.billed(|request| request.root == *task);
        let (unfinished, most) = self.unfinished.get(task).copied().unwrap_or_default();
        let cut_off = if usage.estimated { unfinished + self.cut_streams } else { 0 };
        let is_within = (billed.output..=billed.output + cut_off * u64::from(most)).contains(&usage.output_tokens);
        // An outside agent that reports no cost is charged its estimate.
        let is_fair =
            |dollars: f64| dollars > billed.dollars - 1e-6 && (usage.estimated || dollars < billed.dollars + 1e-6);
        let is_exact = usage.input_tokens + usage.output_tokens == billed.tokens && usage.cost_usd.is_none_or(is_fair);
        let is_right = is_within && (is_exact || cut_off > 0) || billed.requests == 0;
        require(is_right && usage.input_tokens + usage.output_tokens >= billed.tokens, BOOKS, || {
            format!(
                "task {task} was charged {usage:?}, and billed {} tokens, {} of them output",
                billed.tokens, billed.output
            )
        })
    }
}

fn within(whose: &str, bill: Bill, (requests, tokens, dollars): (Option<u64>, Option<u64>, Option<f64>)) -> Verdict {
    let holds = requests.is_none_or(|most| bill.requests <= most)
        && tokens.is_none_or(|most| bill.tokens <= most)
        && dollars.is_none_or(|most| bill.dollars <= most + 1e-6);
    require(holds, BOUNDED, || {
        format!(
            "a model request passed {whose} limit: {} requests, {} tokens, ${}",
            bill.requests, bill.tokens, bill.dollars
        )
    })
}
