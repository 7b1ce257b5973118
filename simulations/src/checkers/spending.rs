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

struct Request {
    task: TaskId,
    root: TaskId,
    agent: String,
    node: Option<usize>,
    bill: Bill,
}

#[derive(Default)]
pub(super) struct Spending {
    roots: BTreeMap<TaskId, TaskId>,
    requests: Vec<Request>,
    /// For each root, the starts of its sessions and the most that a request could generate.
    starts: BTreeMap<TaskId, (u64, u32)>,
    cut_streams: u64,
    reports: BTreeMap<TaskId, TaskReport>,
}

impl Spending {
    fn billed(&self, counts: impl Fn(&Request) -> bool) -> Bill {
        self.requests.iter().filter(|request| counts(request)).fold(Bill::default(), |all, Request { bill, .. }| Bill {
            requests: all.requests + bill.requests,
            tokens: all.tokens + bill.tokens,
            output: all.output + bill.output,
            dollars: all.dollars + bill.dollars,
        })
    }

    pub(super) fn take(&mut self, seen: &Seen, fleet: &Outline, nodes: usize) -> Verdict {
        match &seen.what {
            What::Started(session) => {
                let root =
                    session.parent.map_or(session.task, |parent| self.roots.get(&parent).copied().unwrap_or(parent));
                self.roots.insert(session.task, root);
                self.starts.entry(root).or_default().0 += 1;
            }
            What::Fault(id, _) if id.kind == FaultKind::CutStream => self.cut_streams += 1,
            What::ModelRefused(task) => {
                self.requests
                    .iter_mut()
                    .rfind(|request| request.task == *task)
                    .into_iter()
                    .for_each(|it| it.bill = Bill { requests: 1, ..Bill::default() });
            }
            What::ModelAsked { task, agent, tokens, most } => {
                let (root, outline) = (self.roots.get(task).copied().unwrap_or(*task), &fleet.agents[agent]);
                let dollars = outline.price.map_or(0.0, |price| {
                    (tokens.input as f64 * price.input + tokens.output as f64 * price.output) / 1e6
                });
                let bill = Bill { requests: 1, tokens: tokens.input + tokens.output, output: tokens.output, dollars };
                self.requests.push(Request { task: *task, root, agent: agent.clone(), node: seen.node, bill });
                let start = self.starts.entry(root).or_default();
                start.1 = start.1.max(*most);
                let (limits, here) = (&fleet.limits, |request: &Request| request.node == seen.node);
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

    /// Only a cut stream, and the last request of each start of a session, can be charged as a reservation.
    fn balances(&self, TaskReport { task, usage, .. }: &TaskReport) -> Verdict {
        let (billed, (starts, most)) =
            (self.billed(|request| request.root == *task), self.starts.get(task).copied().unwrap_or_default());
        let slack = if usage.estimated { (starts + self.cut_streams) * u64::from(most) } else { 0 };
        let is_right = (billed.output..=billed.output + slack).contains(&usage.output_tokens) || billed.requests == 0;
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
