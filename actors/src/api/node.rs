//! The operator's handle on a running node.

use std::{sync::Arc, time::Duration};

use rhizo_schemas::{
    Approval, ApprovalId, Decision, Error, ErrorCode, Kind, MailId, Name, NodeId, Options, RosterNode, TaskId,
    TaskReport, fleet::Access,
};
use serde::Serialize;

use super::{Delegation, Events, NodeConfig, Task, delegation::Via};
use crate::{
    Catalog, Member, Module,
    actors::{
        address::Reply,
        mailbox::MailboxMsg,
        node::{NodeActor, NodeMsg},
        supervision::spawn_root,
    },
    calls::GRACE,
    defects::{Defect, planted},
    env::{Env, lock},
    ledger::Tx,
    transitions::{
        agents::{self, Spawn},
        approve, directory, end, exchange, lease, rollback,
        send::Letter,
        spend, start, steer,
    },
};

/// A running node. Clones are handles on the same one, which runs until it is stopped or killed.
#[derive(Clone)]
pub struct Node(pub(super) Arc<Env>);

impl Node {
    /// Starts the actors on the current tokio runtime, and recovers from the ledger.
    pub async fn start(config: NodeConfig) -> Result<Self, Error> {
        let (name, resume_all) = (config.name.clone(), config.resume_all);
        let unsound = |refusal| {
            Error::new(ErrorCode::StorageFailed, format!("the roster that this node joined with is refused: {refusal}"))
        };
        let joined = config.roster.clone().map(|roster| roster.verify(config.mesh)).transpose().map_err(unsound)?;
        let env = Arc::new(config.into_env()?);
        // Queued before the actors exist, so it is the first thing that the ledger does.
        let recovering = env.transact(move |tx| {
            tx.env.ledger.started_at_mail(tx.last_mail()?);
            if tx.env.owner.is_some() && tx.epoch()? == 0 {
                let first = exchange::change_roster(tx, vec![RosterNode::new(tx.env.node, name)])?;
                first.map_err(|error| tx.impossible(error))?;
            }
            joined.map(|roster| exchange::take_roster(tx, &roster)).transpose()?;
            tx.hold_open_roots(!resume_all)?;
            tx.forget_who_was_away()?;
            if tx.take_copy_flag()? {
                rollback::notice(tx, "the ledger is a copy")?;
            }
            if planted(Defect::ForgetTimers) {
                tx.env.in_force().extensions.iter().try_for_each(|it| {
                    tx.timer_names(&it.name)?.iter().try_for_each(|name| tx.clear_timer(&it.name, name))
                })?;
            }
            if planted(Defect::ForgetFilesSeen) {
                tx.forget_files_seen()?;
            }
            tx.reserving_tasks()?.into_iter().try_for_each(|task| spend::charge_unanswered(tx, task, None))?;
            if planted(Defect::ForgetRetries) {
                tx.forget_retries()?;
            }
            for (provider, outage) in tx.model_waits()?.into_iter().filter_map(|(_, waiting)| waiting.outage) {
                tx.env.providers.restore(provider, outage, tx.now);
            }
            lease::recover(tx)?;
            agents::sync(tx)?;
            end::expire(tx)?;
            tx.agents_with_runnable_jobs()
        });
        let root = spawn_root(&env, NodeActor::default()).await?;
        let busy = recovering.await?;
        let _ = root.cast(NodeMsg::Wake([vec![env.operator.key], busy].concat()));
        Ok(Self(env))
    }

    /// This node's key.
    pub fn id(&self) -> NodeId {
        self.0.node
    }

    /// Prepares a task from the operator.
    pub fn delegate(&self, to: impl Into<String>, input: impl Serialize) -> Delegation {
        Delegation::new(Via::Operator(self.clone()), to.into(), &input, Options::default())
    }

    /// Prepares one pass with an agent's tools, or with the operator's.
    pub fn exec(&self, agent: Option<&str>, source: &str) -> Delegation {
        let to = agent.map_or_else(|| Name::operator().to_string(), str::to_owned);
        Delegation::new(Via::Operator(self.clone()), to, &source, Options { exec: true, ..Options::default() })
    }

    /// A handle on a task that the operator sent earlier.
    pub fn task(&self, id: TaskId) -> Task {
        Task::new(Via::Operator(self.clone()), id)
    }

    /// Waits for the outcome of any task that this node has sent.
    pub async fn outcome(&self, task: TaskId) -> Result<TaskReport, Error> {
        let look = move |tx: &mut Tx<'_>| match tx.delegation(task)? {
            Some(sent) => Ok(tx.report(sent)?.map(Ok)),
            None => Ok(Some(Err(Error::new(
                ErrorCode::UnknownTask,
                format!("{task} is no task that this node has sent, or it has been pruned"),
            )))),
        };
        match self.task(task).wait().await {
            Err(error) if error.code == ErrorCode::UnknownTask => self.0.when_logged(|| self.0.transact(look)).await?,
            own => own,
        }
    }

    /// Sends a note from the operator. It is the root of whatever it sets off.
    pub async fn note(&self, to: &str, text: &str) -> Result<TaskId, Error> {
        let key = format!("any:{}", self.0.id(MailId::new));
        let letter = Arc::new(Letter::new(None, key, Kind::Note, to.into(), &text.into(), Options::default()));
        self.ask(|reply| MailboxMsg::Send(letter.clone(), reply)).await
    }

    /// Gives the model of an open task a note to read before it ends. Returns false if the task has ended.
    pub async fn steer(&self, task: TaskId, text: &str) -> Result<bool, Error> {
        let text: Arc<str> = text.into();
        let look = || {
            let text = text.clone();
            self.0.transact(move |tx| steer::steer(tx, task, &text))
        };
        self.0.when_logged(look).await?
    }

    /// Lets a paused or held tree go on.
    pub async fn resume(&self, root: TaskId) -> Result<(), Error> {
        self.0.transact(move |tx| start::resume(tx, root)).await?
    }

    /// Keeps a tree from starting anything until it is resumed, also after a restart.
    pub async fn pause(&self, root: TaskId) -> Result<(), Error> {
        self.0.transact(move |tx| start::pause(tx, root)).await
    }

    /// Waits until a tree has no open work on this node, and holds no workspace. Its notes can outlast its root.
    pub async fn quiet(&self, root: TaskId) -> Result<(), Error> {
        let look = move |tx: &mut Tx<'_>| {
            let is_loaded =
                |name: &String| tx.env.in_force().extensions.iter().any(|it| it.name == *name && it.code.is_ok());
            let is_busy = tx.first_open_job_under(root)?.is_some()
                || tx.unreleased()?.iter().any(|it| it.root == root)
                || tx.active_methods(root)?.iter().any(is_loaded);
            Ok((!is_busy).then_some(()))
        };
        self.0.when_logged(|| self.0.transact(look)).await
    }

    /// Follows the event log, of one tree or of the whole node, from its start.
    pub fn events(&self, root: Option<TaskId>) -> Events {
        Events::new(self.0.clone(), root)
    }

    /// Follows what models write from now on, in one tree or on the whole node.
    pub fn deltas(&self, root: Option<TaskId>) -> super::Deltas {
        super::Deltas::new(self.0.clone(), root)
    }

    /// The agents that the operator can give tasks.
    pub async fn members(&self) -> Result<Vec<Member>, Error> {
        self.0.transact(|tx| directory::members(tx, tx.env.operator.key)).await
    }

    /// Creates an agent like `template`, once for each request id.
    pub async fn spawn(&self, name: &str, template: &str, request_id: &str) -> Result<(), Error> {
        let spawn = Spawn { name: name.parse()?, template: template.into(), request: request_id.into() };
        self.0.transact(move |tx| agents::spawn(tx, tx.env.operator.key, None, &spawn)).await?
    }

    /// Removes an agent of this node, and those that it spawned.
    pub async fn remove(&self, name: &str) -> Result<(), Error> {
        let name = name.to_owned();
        let removing = self.0.transact(move |tx| {
            // An absent agent answers to its name for nothing else.
            let found = match tx.agent_named(&name)? {
                Some(agent) => Ok(agent.member.id),
                None => directory::resolve(tx, tx.env.operator, &name)?,
            };
            match found {
                Ok(id) if id.node == tx.env.node && id != tx.env.operator => agents::remove(tx, id.key).map(Ok),
                Ok(_) => Ok(Err(Error::new(ErrorCode::Denied, format!("`{name}` is not an agent of this node")))),
                Err(unknown) => Ok(Err(unknown)),
            }
        });
        removing.await?
    }

    /// What waits for a person, oldest first.
    pub async fn approvals(&self) -> Result<Vec<Approval>, Error> {
        self.0.transact(|tx| tx.waiting_approvals()).await
    }

    /// Ends an approval with the operator's decision.
    pub async fn decide(&self, id: ApprovalId, decision: Decision) -> Result<(), Error> {
        self.0.transact(move |tx| approve::decide(tx, id, decision)).await?
    }

    /// Says whether a person can be asked about a tree's calls.
    pub async fn attend(&self, root: TaskId, presence: approve::Presence) -> Result<(), Error> {
        self.0.transact(move |tx| approve::attend(tx, root, presence)).await
    }

    /// Takes the list of what a tree was denied because nobody could be asked.
    pub async fn take_denials(&self, root: TaskId) -> Result<Vec<approve::Denial>, Error> {
        self.0.transact(move |tx| tx.take_denials(root)).await
    }

    /// Adds a module, or replaces the one with its id. Running passes keep what they had.
    pub fn install(&self, module: Module) -> Result<(), Error> {
        for secret in &module.secrets {
            Arc::make_mut(&mut lock(&self.0.redactor)).add_secret(secret.clone());
        }
        self.0.library.install(module)
    }

    /// The operations that an agent may call, or all that there are.
    pub async fn catalog(&self, agent: Option<&str>) -> Result<Catalog, Error> {
        let name = agent.map(str::to_owned);
        let finding =
            self.0.transact(move |tx| match name.map(|name| directory::resolve(tx, tx.env.operator, &name)) {
                None => Ok(Ok(None)),
                Some(found) => match found? {
                    Ok(id) => directory::profile(tx, id.key).map(Ok),
                    Err(unknown) => Ok(Err(unknown)),
                },
            });
        let viewer = finding.await??.map(Arc::new);
        let is_granted =
            |module: &Module| viewer.as_ref().is_none_or(|it| it.authority.access_to(module) > Access::None);
        Ok(Catalog::new(self.0.lease(is_granted).await, viewer))
    }

    /// Starts nothing new, gives running calls and handlers `grace` to end, stops, and closes the modules' sources.
    ///
    /// The error is that of a node which had already stopped by itself.
    pub async fn stop(&self, grace: Duration) -> Result<(), Error> {
        let env = &self.0;
        env.draining.cancel();
        env.irreplaceable.close();
        let _ = tokio::time::timeout(grace, env.irreplaceable.wait()).await;
        let flushed = env.transact(spend::charge_interrupted).await;
        self.kill();
        env.library.close(GRACE).await;
        flushed.or_else(|error| if error == shut_down() { Ok(()) } else { Err(error) })
    }

    /// Stops at once, as a crash would.
    pub fn kill(&self) {
        self.0.halt(shut_down());
    }

    /// Resolves when the node has stopped, with the reason.
    pub async fn stopped(&self) -> Error {
        self.0.halted.cancelled().await;
        self.0.stopped()
    }

    pub(super) async fn ask<T>(&self, request: impl Fn(Reply<T>) -> MailboxMsg) -> Result<T, Error> {
        self.0.operator_mailbox.ask(&self.0, request).await
    }
}

fn shut_down() -> Error {
    Error::new(ErrorCode::Stopped, "the mesh was shut down; open tasks go on when it is started again")
}
