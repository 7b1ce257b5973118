//! Reserving for a model request, and settling it. A reservation is taken once, so it is charged once.

use std::{sync::Arc, time::Duration};

use rhizo_schemas::{
    Error, ErrorCode, EventKind, Link, Spend, TaskId, Timestamp,
    fleet::{Allowance, Span},
};

use crate::{
    command::Command,
    defects::{Defect, planted},
    effect::Effect,
    job::Job,
    rules::{
        budget::show_chain,
        outcome,
        spending::{Balance, Caps, Fit, Need, fit_run, period_start},
    },
    tables::{MESH_ACCOUNT, OwnBudget, Reservation, Sql, Tx, agent_account, root_account, task_account},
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
pub enum Wanted {
    Request(Need),
    /// The run of an outside agent, with its estimate.
    Run(Spend),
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
    let caps = tx.account(root)?.map_or(tx.fleet().limits.share(), |account| account.share).into();
    let owner = "this root task".into();
    limits.push(Limit { account: None, caps, owner, table: Some("limits".into()), per: None, is_of_tree: true });
    Ok(limits)
}

/// Sets aside the most that a model request can cost, if every limit that it counts against has room.
pub struct Reserve {
    pub job: Arc<Job>,
    /// The agent of the fleet that the job's agent is, or is a copy of.
    pub template: String,
    /// What that agent may spend.
    pub allowance: Allowance,
    pub wanted: Wanted,
}

/// What became of a [`Reserve`].
#[derive(Debug, PartialEq, Eq)]
pub enum Reserved {
    /// The request may generate so many tokens.
    Output(u32),
    /// The requests under way may leave room once they are settled.
    Wait,
    Refused(Error),
}

impl Command for Reserve {
    type Answer = Reserved;

    fn apply(self, tx: &mut Tx<'_>) -> Sql<Reserved> {
        let job = &self.job;
        if tx.open_job(job.task())?.is_none() {
            return Ok(Reserved::Refused(outcome::task_has_ended()));
        }
        let limits = self.limits(tx)?;
        if self.lacks_price(&limits) {
            let message = format!("a budget in dollars needs the `price` of the model of `{}`", self.template);
            return Ok(Reserved::Refused(Error::new(ErrorCode::InvalidConfig, message)));
        }
        let balances = self.balances(tx, &limits)?;
        let is_outside = matches!(self.wanted, Wanted::Run(_));
        let fit = match self.wanted {
            Wanted::Request(need) => need.fit(&balances),
            Wanted::Run(estimate) => fit_run(estimate, &balances),
        };
        let output = match fit {
            Fit::Output(output) => output,
            Fit::Wait => return Ok(Reserved::Wait),
            Fit::Refused(index, key) => return Ok(Reserved::Refused(limits[index].explain(key, job, is_outside))),
        };
        let spend = match self.wanted {
            Wanted::Request(need) => need.reservation(output),
            Wanted::Run(estimate) => estimate,
        };
        let of_root = limits.iter().any(|limit| limit.account.is_none());
        let accounts = limits.into_iter().filter_map(|limit| limit.account).collect();
        let reservation = Reservation { root: job.row.root, at: tx.now, accounts, of_root, is_outside, spend };
        tx.store_reservation(job.task(), &reservation)?;
        Ok(Reserved::Output(output))
    }
}

impl Reserve {
    /// The limits of the job's tree, of its agent and of the mesh.
    fn limits(&self, tx: &Tx<'_>) -> Sql<Vec<Limit>> {
        let periodic = |name: String, owner, table, allowance: Allowance| Limit {
            account: Some((name, period_start(tx.now, allowance))),
            caps: allowance.into(),
            owner,
            table: Some(table),
            per: Some(allowance.per),
            is_of_tree: false,
        };
        let name = &self.template;
        let account = agent_account(&tx.settings.fleet_name, name);
        let mut limits = limits_of_tree(tx, self.job.row.root, &self.job.chain)?;
        limits.push(periodic(account, format!("`{name}`"), format!("agents.{name}.limits"), self.allowance));
        limits.push(periodic(MESH_ACCOUNT.into(), "the mesh".into(), "limits.mesh".into(), tx.fleet().limits.mesh));
        Ok(limits)
    }

    /// Whether somebody has chosen a limit in dollars, and the model has no price.
    fn lacks_price(&self, limits: &[Limit]) -> bool {
        let is_chosen = |limit: &Limit| !limit.is_of_tree && limit.caps.nano_usd.is_some();
        let is_budgeted = self.job.options.nano_usd.is_some() || limits.iter().any(is_chosen);
        is_budgeted && matches!(self.wanted, Wanted::Request(Need { price: None, .. }))
    }

    fn balances(&self, tx: &Tx<'_>, limits: &[Limit]) -> Sql<Vec<Balance>> {
        let mut open = tx.reservations()?;
        // An outside run may be waiting for its own descendants, so only a run that is none can wait for the others.
        if matches!(self.wanted, Wanted::Run(_)) {
            let reserving = tx.reserving_tasks()?;
            let is_descendant = self.job.chain.iter().any(|ancestor| reserving.contains(&ancestor.task));
            if !is_descendant {
                for other in &mut open {
                    other.is_outside = false;
                }
            }
        }
        limits.iter().map(|limit| limit.balance(tx, self.job.row.root, &open)).collect()
    }
}

/// Raises an outside run's reservation to the dollars that it has reported so far.
pub struct RaiseReservation {
    pub task: TaskId,
    pub nano_usd: u64,
}

impl Command for RaiseReservation {
    type Answer = ();

    fn apply(self, tx: &mut Tx<'_>) -> Sql<()> {
        let Some(mut reservation) = tx.take_reservation(self.task)? else { return Ok(()) };
        reservation.spend.nano_usd = reservation.spend.nano_usd.max(self.nano_usd);
        tx.store_reservation(self.task, &reservation)
    }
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
            if other.is_outside {
                balance.spent += other.spend;
            } else {
                balance.reserved += other.spend;
            }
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
pub(super) fn settle(tx: &mut Tx<'_>, task: TaskId, reported: Option<Spend>) -> Sql<Option<Spend>> {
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
    tx.emit(Effect::ReservationSettled);
    Ok(Some(spend))
}

/// Charges a request whose response will not be recorded.
pub struct ChargeUnanswered {
    pub task: TaskId,
    /// What the request cost, if that is known.
    pub spend: Option<Spend>,
}

impl Command for ChargeUnanswered {
    type Answer = ();

    fn apply(self, tx: &mut Tx<'_>) -> Sql<()> {
        charge_unanswered(tx, self.task, self.spend)
    }
}

/// Unless a request's cost or its progress is known, the provider may have done all of the work.
pub(super) fn charge_unanswered(tx: &mut Tx<'_>, task: TaskId, reported: Option<Spend>) -> Sql<()> {
    let mut reported = reported.or_else(|| (tx.cost_so_far)(task));
    if reported.is_none() && planted(Defect::ForgiveCutRequests) {
        reported = Some(Spend::default());
    }
    let Some(spend) = settle(tx, task, reported)? else { return Ok(()) };
    if (spend.tokens() > 0 || spend.nano_usd > 0)
        && let Some(job) = tx.job(task)?
    {
        tx.log(job.root, task, EventKind::ModelCharged { usage: spend.into() })?;
    }
    Ok(())
}

/// At a shutdown: charges the requests under way by their progress, which the next start could no longer know.
pub struct ChargeInterrupted;

impl Command for ChargeInterrupted {
    type Answer = ();

    fn apply(self, tx: &mut Tx<'_>) -> Sql<()> {
        for task in tx.reserving_tasks()? {
            if let Some(estimate) = (tx.cost_so_far)(task) {
                charge_unanswered(tx, task, Some(estimate))?;
            }
        }
        Ok(())
    }
}
