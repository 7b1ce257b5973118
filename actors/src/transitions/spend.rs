//! Reserving for a model request, and settling it. A reservation is taken once, so it is charged once.

use std::time::Duration;

use rhizo_schemas::{
    Error, ErrorCode, EventKind, Link, Spend, TaskId, Timestamp,
    fleet::{Allowance, Span},
};

use super::start::Job;
use crate::{
    Agent,
    defects::{Defect, planted},
    ledger::{OwnBudget, Reservation, Sql, Tx},
    rules::{
        budget::show_chain,
        outcome,
        spending::{Balance, Caps, Fit, Need, fit_run},
    },
};

/// One of the limits that a request counts against.
pub(super) struct Limit {
    /// `None` for the root's, which is kept with the rest of its tree's account.
    pub(super) account: Option<(String, Timestamp)>,
    caps: Caps,
    /// Whose it is, and the table that sets it, for a message.
    owner: String,
    table: Option<String>,
    per: Option<Duration>,
    /// Whether it is a tree's. Such a limit may be the default, under which a model without a price still runs.
    is_of_tree: bool,
}

/// What is to be admitted.
#[derive(Clone, Copy)]
pub(crate) enum Wanted {
    Request(Need),
    /// Of an outside agent, with its estimate.
    Run(Spend),
}

pub(crate) fn task_account(task: TaskId) -> String {
    format!("task {task}")
}

/// The name under which a root's loans are summed.
pub(super) fn root_account(root: TaskId) -> String {
    format!("root {root}")
}

pub(crate) fn agent_account(fleet: &str, agent: &str) -> String {
    format!("agent {agent} of {fleet}")
}

pub(crate) const MESH_ACCOUNT: &str = "mesh";

pub(crate) fn period_start(now: Timestamp, allowance: Allowance) -> Timestamp {
    (now.millis() - now.millis() % (allowance.per.as_millis() as u64).max(1)).into()
}

/// The limits of the last of a chain, up to its root or to the nearest task that came from another node.
pub(super) fn limits_of_tree(tx: &Tx<'_>, root: TaskId, chain: &[Link]) -> Sql<Vec<Limit>> {
    let mut limits = Vec::new();
    for link in chain.iter().rev() {
        let name = task_account(link.task);
        if let Some(OwnBudget { caps, is_share }) = tx.own_budget(&name)? {
            let owner = format!(
                "the {} `{}`",
                if is_share { "share that another node sent with the task for" } else { "task for" },
                link.agent
            );
            let table = is_share.then(|| "limits".into());
            let account = Some((name, Timestamp::default()));
            limits.push(Limit { account, caps, owner, table, per: None, is_of_tree: is_share });
            if is_share {
                return Ok(limits);
            }
        }
    }
    let caps = tx.account(root)?.map_or(tx.env.in_force().limits.share(), |account| account.share).into();
    let owner = "this root task".into();
    limits.push(Limit { account: None, caps, owner, table: Some("limits".into()), per: None, is_of_tree: true });
    Ok(limits)
}

fn limits(tx: &Tx<'_>, job: &Job, agent: &Agent) -> Sql<Vec<Limit>> {
    let periodic = |name: String, owner, table, allowance: Allowance| Limit {
        account: Some((name, period_start(tx.now, allowance))),
        caps: allowance.into(),
        owner,
        table: Some(table),
        per: Some(allowance.per),
        is_of_tree: false,
    };
    let (name, mut limits) = (&agent.name, limits_of_tree(tx, job.row.root, &job.chain)?);
    limits.extend([
        periodic(
            agent_account(&tx.env.fleet, name),
            format!("`{name}`"),
            format!("agents.{name}.limits"),
            agent.limits.allowance(),
        ),
        periodic(MESH_ACCOUNT.into(), "the mesh".into(), "limits.mesh".into(), tx.env.in_force().limits.mesh),
    ]);
    Ok(limits)
}

/// Returns the output that a request may have, or `None` if it must wait for others to be settled.
pub(crate) fn reserve(tx: &mut Tx<'_>, job: &Job, agent: &Agent, wanted: Wanted) -> Sql<Result<Option<u32>, Error>> {
    if tx.open_job(job.task())?.is_none() {
        return Ok(Err(outcome::task_has_ended()));
    }
    let (root, limits, mut open) = (job.row.root, limits(tx, job, agent)?, tx.reservations()?);
    // An outside run may be waiting for its own descendants, so only a run that is none can wait for the others.
    if matches!(wanted, Wanted::Run(_))
        && !tx.reserving_tasks()?.iter().any(|task| job.chain.iter().any(|it| it.task == *task))
    {
        open.iter_mut().for_each(|other| other.is_outside = false);
    }
    let is_budgeted =
        job.options.nano_usd.is_some() || limits.iter().any(|limit| !limit.is_of_tree && limit.caps.nano_usd.is_some());
    if is_budgeted && matches!(wanted, Wanted::Request(Need { price: None, .. })) {
        let message = format!("a budget in dollars needs the `price` of the model of `{}`", agent.name);
        return Ok(Err(Error::new(ErrorCode::InvalidConfig, message)));
    }
    let balances = limits.iter().map(|limit| limit.balance(tx, root, &open)).collect::<Sql<Vec<_>>>()?;
    let is_outside = matches!(wanted, Wanted::Run(_));
    let fit = match wanted {
        Wanted::Request(need) => need.fit(&balances),
        Wanted::Run(estimate) => fit_run(estimate, &balances),
    };
    let (output, spend) = match (fit, wanted) {
        (Fit::Wait, _) => return Ok(Ok(None)),
        (Fit::Refused(place, key), _) => return Ok(Err(limits[place].explain(key, job, is_outside))),
        (Fit::Output(output), Wanted::Request(need)) => (output, need.reservation(output)),
        (Fit::Output(output), Wanted::Run(estimate)) => (output, estimate),
    };
    let of_root = limits.iter().any(|limit| limit.account.is_none());
    let accounts = limits.into_iter().filter_map(|limit| limit.account).collect();
    tx.store_reservation(job.task(), &Reservation { root, at: tx.now, accounts, of_root, is_outside, spend })?;
    Ok(Ok(Some(output)))
}

/// Raises an outside run's reservation to the dollars that it has reported so far.
pub(crate) fn raise(tx: &mut Tx<'_>, task: TaskId, nano_usd: u64) -> Sql<()> {
    let Some(mut reservation) = tx.take_reservation(task)? else { return Ok(()) };
    reservation.spend.nano_usd = reservation.spend.nano_usd.max(nano_usd);
    tx.store_reservation(task, &reservation)
}

impl Limit {
    pub(super) fn name(&self, root: TaskId) -> String {
        self.account.as_ref().map_or_else(|| root_account(root), |(name, _)| name.clone())
    }

    pub(super) fn balance(&self, tx: &Tx<'_>, root: TaskId, open: &[Reservation]) -> Sql<Balance> {
        let counts = |other: &&Reservation| match &self.account {
            Some((name, _)) => other.accounts.iter().any(|it| it.0 == *name),
            None => other.of_root && other.root == root,
        };
        let spent = match &self.account {
            Some((name, since)) => tx.spent(name, *since)?,
            None => tx.account(root)?.map(|account| account.spend).unwrap_or_default(),
        };
        let mut balance =
            Balance { caps: self.caps, spent: spent + tx.lent(&self.name(root))?.1, reserved: Spend::default() };
        for other in open.iter().filter(counts) {
            *(if other.is_outside { &mut balance.spent } else { &mut balance.reserved }) += other.spend;
        }
        Ok(balance)
    }

    fn explain(&self, key: &str, job: &Job, is_outside: bool) -> Error {
        let Caps { requests, tokens, nano_usd } = self.caps;
        let amount = match key {
            "requests" => format!("{} model requests", requests.unwrap_or_default()),
            "tokens" => format!("{} tokens", tokens.unwrap_or_default()),
            _ => format!("${}", nano_usd.unwrap_or_default() as f64 / 1e9),
        };
        let per = self.per.map(|per| format!(" for each {}", Span(per))).unwrap_or_default();
        let setting = self.table.as_ref().map_or("budget_usd".into(), |table| format!("{table}.{key}"));
        let wanted = if is_outside { "the `estimate` of another run" } else { "another request" };
        let message = format!(
            "{} has too little left of its {amount}{per} for {wanted}; raise `{setting}`, and continue task {}. Chain: {}",
            self.owner,
            job.task(),
            show_chain(&job.chain, None)
        );
        Error::new(ErrorCode::BudgetExceeded, message)
    }
}

/// Replaces a task's reservation with what was `reported`, or charges it as it stands. Returns the charge, if it had one.
pub(crate) fn settle(tx: &mut Tx<'_>, task: TaskId, reported: Option<Spend>) -> Sql<Option<Spend>> {
    let Some(Reservation { root, at, accounts, of_root, spend, .. }) = tx.take_reservation(task)? else {
        return Ok(None);
    };
    let spend = reported.unwrap_or(spend);
    tx.charge_job(task, spend)?;
    if of_root {
        tx.charge_root(root, spend)?;
    }
    for (name, since) in accounts {
        // A request that ends after another has begun a new period counts in that one.
        let since = tx.period_of(&name)?.filter(|latest| *latest > at).unwrap_or(since);
        // The clock may have been set back since the request was made.
        let since = since.min(tx.now);
        tx.store_spent(&name, since, tx.spent(&name, since)? + spend)?;
    }
    // Those that wake look again in a later transaction.
    tx.env.settled.notify_waiters();
    Ok(Some(spend))
}

/// Charges a request whose response will never be recorded. Unless its progress is known, the provider may have done all of the work.
pub(crate) fn charge_unanswered(tx: &mut Tx<'_>, task: TaskId, reported: Option<Spend>) -> Sql<()> {
    let reported = reported.or_else(|| tx.env.providers.estimate(task));
    let reported = reported.or(planted(Defect::ForgiveCutRequests).then(Spend::default));
    let charged = settle(tx, task, reported)?.filter(|spend| spend.tokens() > 0 || spend.nano_usd > 0);
    let Some(spend) = charged else { return Ok(()) };
    tx.job(task)?.map_or(Ok(()), |job| tx.log(job.root, task, EventKind::ModelCharged { usage: spend.into() }))
}

/// At a shutdown: charges the requests under way by their progress, which the next start could no longer know.
pub(crate) fn charge_interrupted(tx: &mut Tx<'_>) -> Sql<()> {
    for task in tx.reserving_tasks()? {
        if let Some(estimate) = tx.env.providers.estimate(task) {
            charge_unanswered(tx, task, Some(estimate))?;
        }
    }
    Ok(())
}
