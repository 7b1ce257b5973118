//! Giving a job its workspace. The lease is stored before anything is made, so whatever was made is released.

use rhizo_schemas::{Envelope, Error, ErrorCode, Identity, Options, PublicKey, TaskId, fleet::Workspace};

use super::{admit::may_continue, directory, start::Job};
use crate::{
    defects::{Defect, planted},
    ledger::{Effect, Sql, Tx},
    ports::Place,
};

/// A sender can give its own workspace, or that of a task which it has sent. The operator can give any.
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
    let is_its = job.is_some_and(|job| job.task() == given)
        || sender == tx.env.operator
        || tx.delegation(given)?.is_some_and(|sent| sent.sender == sender.key);
    let unknown = || {
        Error::new(
            ErrorCode::UnknownTask,
            format!("`workspace` must be \"own\", or a task that you have sent on this node, and {given} is none"),
        )
    };
    Ok(if is_its && tx.job(given)?.is_some() { Ok(()) } else { Err(unknown()) })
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
