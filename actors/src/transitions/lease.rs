//! Giving a job its workspace. The lease is stored before anything is made, so whatever was made is released.

use rhizo_schemas::{Envelope, Error, ErrorCode, Identity, Options, PublicKey, TaskId, fleet::Workspace};

use super::{admit::may_continue, directory, start::Job};
use crate::{
    defects::{Defect, planted},
    ledger::{Effect, Sql, Tx},
    ports::Place,
};

/// A sender can give its own workspace, that of a task which it has sent, or one that it has merged.
pub(super) fn check_given(
    tx: &Tx<'_>,
    sender: Identity,
    job: Option<&Job>,
    to: Identity,
    options: &Options,
) -> Sql<Result<(), Error>> {
    let Some(given) = options.workspace else { return Ok(Ok(())) };
    if to.node != tx.env.node {
        return Ok(Err(Error::new(ErrorCode::InvalidInput, "a workspace cannot be given to an agent of another node")));
    }
    if may_name(tx, sender, job, given)? {
        return Ok(Ok(()));
    }
    let message = format!(
        "`workspace` must be \"own\", a task that you have sent on this node, or one from `mesh.merge`, and {given} is none"
    );
    Ok(Err(Error::new(ErrorCode::UnknownTask, message)))
}

/// Whether this is the sender's own task, one that it has sent on this node, or a place that it has merged.
fn may_name(tx: &Tx<'_>, sender: Identity, job: Option<&Job>, named: TaskId) -> Sql<bool> {
    if tx.job(named)?.is_some() {
        let is_own = job.is_some_and(|job| job.task() == named);
        let is_sent = tx.delegation(named)?.is_some_and(|sent| sent.sender == sender.key);
        return Ok(is_own || is_sent || sender == tx.env.operator);
    }
    let Some(merged) = tx.tenancy(named)?.filter(|merged| merged.branch.is_some()) else { return Ok(false) };
    Ok(sender == tx.env.operator || tx.job(merged.job)?.is_some_and(|maker| maker.id.agent == sender.key))
}

/// The worktree of a task that `asker` may name.
pub(crate) fn worktree_of(tx: &Tx<'_>, asker: Identity, job: &Job, named: TaskId) -> Sql<Result<Place, Error>> {
    if !may_name(tx, asker, Some(job), named)? {
        let message =
            format!("{named} is neither a task that you have sent on this node, nor a workspace that you have merged");
        return Ok(Err(Error::new(ErrorCode::UnknownTask, message).ran(false)));
    }
    let problem = match tx.tenancy(named)? {
        Some(tenancy) if tenancy.place.kind == Workspace::Worktree => return Ok(Ok(tenancy.place)),
        _ if named == job.task() => "you work in no worktree; name a task that does".into(),
        _ => format!("task {named} works in no worktree, so its changes are on no branch"),
    };
    Ok(Err(Error::new(ErrorCode::InvalidInput, problem).ran(false)))
}

/// The worktrees of these tasks, each once, provided that no job but the asker's own is at work in any.
pub(crate) fn ended_worktrees(
    tx: &Tx<'_>,
    asker: Identity,
    job: &Job,
    named: &[TaskId],
) -> Sql<Result<Vec<Place>, Error>> {
    let mut places = Vec::new();
    for &task in named {
        let place = match worktree_of(tx, asker, job, task)? {
            Ok(place) => place,
            Err(refusal) => return Ok(Err(refusal)),
        };
        if let Some(worker) = tx.workers_in(place.id)?.iter().find(|worker| worker.open && worker.job != job.task()) {
            let message = format!("task {} is still at work in one of those worktrees; wait for it first", worker.job);
            return Ok(Err(Error::new(ErrorCode::InvalidInput, message).ran(false)));
        }
        if !places.contains(&place) {
            places.push(place);
        }
    }
    Ok(Ok(places))
}

/// The project's folder is never given, so that no sender can take an agent out of its worktree.
pub(super) fn assign(tx: &Tx<'_>, mail: &Envelope, agent: PublicKey, options: &Options) -> Sql<()> {
    if !tx.env.in_force().has_places {
        return Ok(());
    }
    let continued = options.continues.map(|earlier| tx.job(earlier)).transpose()?.flatten();
    let continued =
        continued.filter(|earlier| may_continue(tx, earlier, mail.sender, agent)).map(|earlier| earlier.id.task);
    let given = options.workspace.or(continued).map(|task| tx.tenancy(task)).transpose()?.flatten();
    let own = directory::profile(tx, agent)?.filter(|profile| profile.authority.workspace != Workspace::Project);
    let own = own.map(|own| Place { id: mail.task, kind: own.authority.workspace, agent: own.template.name.clone() });
    given.map(|given| given.place).or(own).map_or(Ok(()), |place| tx.store_place(mail.task, &place))
}

/// The place of a job whose session is about to start.
pub(super) fn begin(tx: &Tx<'_>, task: TaskId) -> Sql<Option<Place>> {
    let Some(tenancy) = tx.tenancy(task)? else { return Ok(None) };
    tx.set_leased(task, true).map(|_| Some(tenancy.place))
}

/// Has the place of a job that ends released, if its session has not. Returns its branch.
pub(super) fn end(tx: &mut Tx<'_>, task: TaskId) -> Sql<Option<String>> {
    let Some(tenancy) = tx.tenancy(task)? else { return Ok(None) };
    tx.effects.extend(Some(Effect::Release(task)).filter(|_| tenancy.leased));
    Ok(tenancy.branch)
}

/// At start: releases what a crash has left leased.
pub(crate) fn recover(tx: &mut Tx<'_>) -> Sql<()> {
    let left = tx.unreleased()?.into_iter().filter(|_| !planted(Defect::ForgetLeases));
    tx.effects.extend(left.map(|tenancy| Effect::Release(tenancy.task)));
    Ok(())
}
