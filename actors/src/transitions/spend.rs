//! Reserving for a model request, and settling it. A reservation is taken once, so it is charged once.

use std::time::Duration;

use rhizo_schemas::{
    Error, ErrorCode, EventKind, Spend, TaskId, Timestamp,
    fleet::{Allowance, Span},
};

use super::start::Job;
use crate::{
    Agent,
    defects::{Defect, planted},
    ledger::{Reservation, Sql, Tx},
    rules::{
        budget::show_chain,
        spending::{Balance, Caps, Fit, Need},
    },
};

/// One of the limits that a request counts against.
struct Limit {
    /// `None` for the root's, which is kept with the rest of its tree's account.
    account: Option<(String, Timestamp)>,
    caps: Caps,
    /// Whose it is, and the table that sets it, for a message.
    owner: String,
    table: Option<String>,
    per: Option<Duration>,
}

pub(crate) fn task_account(task: TaskId) -> String {
    format!("task {task}")
}

fn limits(tx: &Tx<'_>, job: &Job, agent: &Agent, root: Caps) -> Sql<Vec<Limit>> {
    let periodic = |name: String, owner, table, allowance: Allowance| {
        let since = tx.now.millis() - tx.now.millis() % (allowance.per.as_millis() as u64).max(1);
        Limit {
            account: Some((name, since.into())),
            caps: allowance.into(),
            owner,
            table: Some(table),
            per: Some(allowance.per),
        }
    };
    let name = &agent.name;
    let mut limits = vec![
        Limit { account: None, caps: root, owner: "this root task".into(), table: Some("limits".into()), per: None },
        periodic(
            format!("agent {name} of {}", tx.env.fleet),
            format!("`{name}`"),
            format!("agents.{name}.limits"),
            agent.limits.allowance(),
        ),
        periodic("mesh".into(), "the mesh".into(), "limits.mesh".into(), tx.env.limits.mesh),
    ];
    for link in &job.chain {
        let name = task_account(link.task);
        if let Some(nano_usd) = tx.own_budget(&name)? {
            let (caps, owner) =
                (Caps { nano_usd: Some(nano_usd), ..Caps::default() }, format!("the task for `{}`", link.agent));
            limits.push(Limit { account: Some((name, Timestamp::default())), caps, owner, table: None, per: None });
        }
    }
    Ok(limits)
}

/// Returns the output that the request may have, or `None` if it must wait for others to be settled.
pub(crate) fn reserve(tx: &mut Tx<'_>, job: &Job, agent: &Agent, need: Need) -> Sql<Result<Option<u32>, Error>> {
    let (Some(_), Some(root)) = (tx.open_job(job.task())?, tx.account(job.row.root)?) else {
        return Ok(Err(Error::new(ErrorCode::Cancelled, "the task has ended")));
    };
    let caps =
        Caps { requests: Some(root.share.requests), tokens: Some(root.share.tokens), nano_usd: root.share.nano_usd };
    let (limits, open, mut balances) = (limits(tx, job, agent, caps)?, tx.reservations()?, Vec::new());
    if need.price.is_none() && limits.iter().any(|limit| limit.caps.nano_usd.is_some()) {
        let message = format!("a limit in dollars needs the `price` of the model of `{}`", agent.name);
        return Ok(Err(Error::new(ErrorCode::InvalidConfig, message)));
    }
    for Limit { account, caps, .. } in &limits {
        let counts = |other: &&Reservation| {
            account
                .as_ref()
                .map_or(other.root == job.row.root, |(name, _)| other.accounts.iter().any(|it| it.0 == *name))
        };
        let mut reserved = Spend::default();
        open.iter().filter(counts).for_each(|other| reserved += other.spend);
        let spent = account.as_ref().map_or(Ok(root.spend), |(name, since)| tx.spent(name, *since))?;
        balances.push(Balance { caps: *caps, spent, reserved });
    }
    match need.fit(&balances) {
        Fit::Wait => Ok(Ok(None)),
        Fit::Refused(place, key) => Ok(Err(limits[place].explain(key, job))),
        Fit::Output(output) => {
            let accounts = limits.into_iter().filter_map(|limit| limit.account).collect();
            tx.store_reservation(
                job.task(),
                &Reservation { root: job.row.root, at: tx.now, accounts, spend: need.reservation(output) },
            )?;
            Ok(Ok(Some(output)))
        }
    }
}

impl Limit {
    fn explain(&self, key: &str, job: &Job) -> Error {
        let Caps { requests, tokens, nano_usd } = self.caps;
        let amount = match key {
            "requests" => format!("{} model requests", requests.unwrap_or_default()),
            "tokens" => format!("{} tokens", tokens.unwrap_or_default()),
            _ => format!("${}", nano_usd.unwrap_or_default() as f64 / 1e9),
        };
        let per = self.per.map(|per| format!(" for each {}", Span(per))).unwrap_or_default();
        let setting = self.table.as_ref().map_or("budget_usd".into(), |table| format!("{table}.{key}"));
        let message = format!(
            "{} has too little left of its {amount}{per} for another request; raise `{setting}`, and continue task {}. Chain: {}",
            self.owner,
            job.task(),
            show_chain(&job.chain, None)
        );
        Error::new(ErrorCode::BudgetExceeded, message)
    }
}

/// Replaces a task's reservation with what was `reported`, or charges it as it stands. Returns the charge, if it had one.
pub(crate) fn settle(tx: &mut Tx<'_>, task: TaskId, reported: Option<Spend>) -> Sql<Option<Spend>> {
    let Some(Reservation { root, at, accounts, spend }) = tx.take_reservation(task)? else { return Ok(None) };
    let spend = reported.unwrap_or(spend);
    tx.charge_job(task, spend)?;
    tx.charge_root(root, spend)?;
    for (name, since) in accounts {
        // A request that ends after another has begun a new period counts in that one.
        let since = tx.period_of(&name)?.filter(|latest| *latest > at).unwrap_or(since);
        let mut total = tx.spent(&name, since)?;
        total += spend;
        tx.store_spent(&name, since, total)?;
    }
    // Those that wake look again in a later transaction.
    tx.env.settled.notify_waiters();
    Ok(Some(spend))
}

/// Charges a request whose response will never be recorded. The provider may have done all of the work.
pub(crate) fn charge_unanswered(tx: &mut Tx<'_>, task: TaskId, reported: Option<Spend>) -> Sql<()> {
    let reported = reported.or(planted(Defect::ForgiveCutRequests).then(Spend::default));
    match (settle(tx, task, reported)?, tx.job(task)?) {
        (Some(spend), Some(job)) if spend.tokens() > 0 => {
            tx.log(job.root, task, EventKind::ModelCharged { usage: spend.into() })
        }
        _ => Ok(()),
    }
}
