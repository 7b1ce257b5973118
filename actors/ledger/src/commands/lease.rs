//! Giving a job its workspace. The lease is stored before anything is made, so whatever was made is released.

use std::sync::Arc;

use rhizo_schemas::{Envelope, Error, ErrorCode, EventKind, Identity, Options, PublicKey, TaskId, fleet::Workspace};

use super::{admit::may_continue, directory};
use crate::{
    command::{Command, Query},
    defects::{Defect, planted},
    effect::Effect,
    job::{Job, WorkspaceSpec},
    tables::{Sql, Tx, WorkspaceLease},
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
    if to.node != tx.settings.node {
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

/// Whether this is the sender's own task, one that it has sent on this node, or a workspace that it has merged.
fn may_name(tx: &Tx<'_>, sender: Identity, job: Option<&Job>, named: TaskId) -> Sql<bool> {
    if tx.job(named)?.is_some() {
        let is_own = job.is_some_and(|job| job.task() == named);
        let is_sent = tx.delegation(named)?.is_some_and(|sent| sent.sender == sender.key);
        return Ok(is_own || is_sent || sender == tx.settings.operator);
    }
    let Some(merged) = tx.lease(named)?.filter(|merged| merged.branch.is_some()) else { return Ok(false) };
    Ok(sender == tx.settings.operator || tx.job(merged.job)?.is_some_and(|maker| maker.id.agent == sender.key))
}

/// The worktree of a task that a job's agent may name.
pub struct WorktreeOf {
    pub job: Arc<Job>,
    pub named: TaskId,
}

impl Query for WorktreeOf {
    type Answer = Result<WorkspaceSpec, Error>;

    fn read(&self, tx: &Tx<'_>) -> Sql<Self::Answer> {
        worktree_of(tx, &self.job, self.named)
    }
}

fn worktree_of(tx: &Tx<'_>, job: &Job, named: TaskId) -> Sql<Result<WorkspaceSpec, Error>> {
    let asker = Identity { node: tx.settings.node, key: job.row.id.agent };
    if !may_name(tx, asker, Some(job), named)? {
        let message =
            format!("{named} is neither a task that you have sent on this node, nor a workspace that you have merged");
        return Ok(Err(Error::new(ErrorCode::UnknownTask, message).ran(false)));
    }
    let problem = match tx.lease(named)? {
        Some(lease) if lease.workspace.kind == Workspace::Worktree => return Ok(Ok(lease.workspace)),
        _ if named == job.task() => "you work in no worktree; name a task that does".into(),
        _ => format!("task {named} works in no worktree, so its changes are on no branch"),
    };
    Ok(Err(Error::new(ErrorCode::InvalidInput, problem).ran(false)))
}

/// The worktrees of these tasks, each once, provided that no job but the asker's own is at work in any.
pub struct EndedWorktrees {
    pub job: Arc<Job>,
    pub named: Vec<TaskId>,
}

impl Query for EndedWorktrees {
    type Answer = Result<Vec<WorkspaceSpec>, Error>;

    fn read(&self, tx: &Tx<'_>) -> Sql<Self::Answer> {
        let Self { job, named } = self;
        let mut workspaces = Vec::new();
        for &task in named {
            let workspace = match worktree_of(tx, job, task)? {
                Ok(workspace) => workspace,
                Err(refusal) => return Ok(Err(refusal)),
            };
            if let Some(worker) =
                tx.workers_in(workspace.id)?.iter().find(|worker| worker.open && worker.job != job.task())
            {
                let message =
                    format!("task {} is still at work in one of those worktrees; wait for it first", worker.job);
                return Ok(Err(Error::new(ErrorCode::InvalidInput, message).ran(false)));
            }
            if !workspaces.contains(&workspace) {
                workspaces.push(workspace);
            }
        }
        Ok(Ok(workspaces))
    }
}

/// The project's folder is never given, so that no sender can take an agent out of its worktree.
pub(super) fn assign(tx: &Tx<'_>, mail: &Envelope, agent: PublicKey, options: &Options) -> Sql<()> {
    if !tx.fleet().has_workspaces {
        return Ok(());
    }
    let mut given = options.workspace;
    if given.is_none()
        && let Some(earlier) = options.continues
        && tx.job(earlier)?.is_some_and(|earlier| may_continue(tx, &earlier, mail.sender, agent))
    {
        given = Some(earlier);
    }
    if let Some(task) = given
        && let Some(lease) = tx.lease(task)?
    {
        return tx.store_workspace(mail.task, &lease.workspace);
    }
    match directory::principal(tx, agent)? {
        Some(own) if own.authority.workspace != Workspace::Project => {
            let workspace = WorkspaceSpec { id: mail.task, kind: own.authority.workspace, agent: own.template };
            tx.store_workspace(mail.task, &workspace)
        }
        _ => Ok(()),
    }
}

/// Stores the workspace that a job is about to make with `mesh.merge`, so that `gc` finds whatever a crash leaves.
pub struct StoreMergedWorkspace {
    pub maker: TaskId,
    pub workspace: WorkspaceSpec,
}

impl Command for StoreMergedWorkspace {
    type Answer = ();

    fn apply(self, tx: &mut Tx<'_>) -> Sql<()> {
        tx.store_merged_workspace(self.maker, &self.workspace)
    }
}

/// Records that a workspace has been made, and on which branch.
pub struct WorkspaceReady {
    pub job: Arc<Job>,
    /// What names the workspace: the job's task, or the id of a merged one.
    pub id: TaskId,
    pub branch: Option<String>,
    pub event: EventKind,
}

impl Command for WorkspaceReady {
    type Answer = ();

    fn apply(self, tx: &mut Tx<'_>) -> Sql<()> {
        tx.store_branch(self.id, self.branch.as_deref())?;
        tx.log(self.job.row.root, self.job.task(), self.event)
    }
}

/// A task's lease on its workspace, with the task's input as JSON text.
pub struct LeaseOf(pub TaskId);

impl Query for LeaseOf {
    type Answer = Option<(WorkspaceLease, String)>;

    fn read(&self, tx: &Tx<'_>) -> Sql<Self::Answer> {
        let Some(lease) = tx.lease(self.0)? else { return Ok(None) };
        Ok(Some((lease, tx.mail_of_job(self.0)?.map(|mail| mail.body).unwrap_or_default())))
    }
}

/// Ends a lease, once its workspace has been released.
pub struct EndLease {
    pub root: TaskId,
    pub task: TaskId,
    /// What of the work could not be saved.
    pub problem: Option<String>,
}

impl Command for EndLease {
    type Answer = ();

    fn apply(self, tx: &mut Tx<'_>) -> Sql<()> {
        let was_leased = tx.set_leased(self.task, false)?;
        if was_leased {
            tx.log(self.root, self.task, EventKind::WorkspaceReleased { problem: self.problem })?;
        }
        Ok(())
    }
}

/// Has the workspace of a job that ends released, if its session has not.
pub(super) fn release_left(tx: &mut Tx<'_>, task: TaskId) -> Sql<()> {
    if tx.lease(task)?.is_some_and(|lease| lease.leased) {
        tx.emit(Effect::ReleaseWorkspace(task));
    }
    Ok(())
}

/// At start: releases what a crash has left leased.
pub(super) fn recover(tx: &mut Tx<'_>) -> Sql<()> {
    if planted(Defect::ForgetLeases) {
        return Ok(());
    }
    for lease in tx.unreleased()? {
        tx.emit(Effect::ReleaseWorkspace(lease.task));
    }
    Ok(())
}
