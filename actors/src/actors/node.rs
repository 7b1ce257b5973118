//! The Node actor: supervises the rest, wakes agents when they have work, and keeps the alarm for deadlines.

use std::{collections::BTreeMap, time::Duration};

use futures_util::FutureExt;
use ractor::{ActorId, ActorRef};
use rhizo_ledger::{Effect, commands::Expire};
use rhizo_schemas::{Error, PublicKey, TaskId, Timestamp};
use tokio_util::sync::CancellationToken;

use super::{
    agent::{AgentActor, AgentMsg},
    notifier,
    router::Router,
    supervision::{Cx, Restarts, Role, escalation},
    writer::WriterActor,
};
use crate::{
    extensions::alarms,
    ports::ActorKind,
    runtime::{Address, Child, Committed, MailboxMsg, NodeMsg, RouterMsg},
    session::workspace,
    sync::lock,
};

/// Timers stand still while a laptop sleeps, so the alarm looks at the clock this often.
const LONGEST_SLEEP: Duration = Duration::from_secs(60);

struct Awake {
    actor: ActorRef<AgentMsg>,
    mailbox: Address<MailboxMsg>,
    jobs_sent: u64,
}

#[derive(Default)]
pub(crate) struct NodeActor {
    awake: BTreeMap<PublicKey, Awake>,
    children: BTreeMap<u64, Child>,
    restarts: BTreeMap<Child, Restarts>,
    alarm: Option<Timestamp>,
    /// For each job whose session holds a workspace, the end of that session.
    lease_holders: BTreeMap<TaskId, CancellationToken>,
}

impl Role for NodeActor {
    type Msg = NodeMsg;
    const KIND: ActorKind = ActorKind::Node;

    async fn start(&mut self, cx: &mut Cx<NodeMsg>) -> Result<(), Error> {
        cx.env.root.set(cx.me.clone());
        cx.background(alarms::keep(cx.env.clone()).map(drop));
        cx.background(notifier::keep(cx.env.clone()));
        self.spawn(cx, Child::Writer).await?;
        self.spawn(cx, Child::Router).await
    }

    async fn handle(&mut self, cx: &mut Cx<NodeMsg>, message: NodeMsg) -> Result<(), Error> {
        match message {
            NodeMsg::Committed(committed) => self.act(cx, committed).await?,
            NodeMsg::Wake(agents) => {
                for agent in agents {
                    self.wake(cx, agent).await?;
                }
            }
            NodeMsg::Idle(agent, jobs_seen) => self.retire(cx, agent, jobs_seen),
            NodeMsg::Leasing(task, gone) => {
                self.lease_holders.retain(|_, gone| !gone.is_cancelled());
                self.lease_holders.insert(task, gone);
            }
            NodeMsg::Alarm(at) if self.alarm == Some(at) => self.ring(cx, at),
            NodeMsg::Alarm(_) => {}
            NodeMsg::Restart(child) => self.spawn(cx, child).await?,
        }
        Ok(())
    }

    async fn child_ended(&mut self, cx: &mut Cx<NodeMsg>, actor: ActorId, crash: Option<String>) -> Result<(), Error> {
        let Some(child) = self.children.remove(&actor.pid()) else { return Ok(()) };
        let reason = crash.unwrap_or_default();
        tracing::warn!(%reason, "an actor crashed");
        match self.restarts.entry(child).or_default().next() {
            Some(delay) => cx.after(delay, NodeMsg::Restart(child)),
            None => cx.env.halt(escalation("an actor", &reason)),
        }
        Ok(())
    }
}

impl NodeActor {
    async fn spawn(&mut self, cx: &Cx<NodeMsg>, child: Child) -> Result<(), Error> {
        let actor = match child {
            Child::Writer => cx.spawn(WriterActor).await?.get_id(),
            Child::Router => cx.spawn(Router::default()).await?.get_id(),
            Child::Agent(key) => {
                let mailbox = if key == cx.env.settings.operator.key {
                    cx.env.operator_mailbox.clone()
                } else {
                    Address::default()
                };
                let actor = cx.spawn(AgentActor::new(key, mailbox.clone())).await?;
                self.awake.insert(key, Awake { actor: actor.clone(), mailbox, jobs_sent: 0 });
                actor.get_id()
            }
        };
        self.children.insert(actor.pid(), child);
        Ok(())
    }

    async fn wake(&mut self, cx: &Cx<NodeMsg>, agent: PublicKey) -> Result<(), Error> {
        if self.awake.contains_key(&agent) { Ok(()) } else { self.spawn(cx, Child::Agent(agent)).await }
    }

    async fn hand(&mut self, cx: &Cx<NodeMsg>, agent: PublicKey, job: AgentMsg) -> Result<(), Error> {
        self.wake(cx, agent).await?;
        if let Some(awake) = self.awake.get_mut(&agent) {
            awake.jobs_sent += 1;
            let _ = awake.actor.cast(job);
        }
        Ok(())
    }

    /// Ends an idle agent's actors, unless a job is on its way to it.
    fn retire(&mut self, cx: &Cx<NodeMsg>, agent: PublicKey, jobs_seen: u64) {
        let is_idle =
            |awake: &Awake| awake.jobs_sent == jobs_seen && self.children.contains_key(&awake.actor.get_id().pid());
        if self.awake.get(&agent).is_some_and(is_idle)
            && let Some(awake) = self.awake.remove(&agent)
        {
            self.children.remove(&awake.actor.get_id().pid());
            self.restarts.remove(&Child::Agent(agent));
            cx.env.writer.remove_gate(agent);
            awake.actor.stop(None);
        }
    }

    async fn act(&mut self, cx: &mut Cx<NodeMsg>, Committed { effects, mut permits }: Committed) -> Result<(), Error> {
        let mut for_router = Vec::new();
        for effect in effects {
            match effect {
                Effect::QueueJob(job) => self.hand(cx, job.agent, AgentMsg::Queue(job)).await?,
                Effect::RunJob(job) => {
                    if let Some(permit) = permits.remove(&job.task()) {
                        self.hand(cx, job.row.id.agent, AgentMsg::Run(job, permit)).await?;
                    }
                }
                Effect::JobEnded(job) => {
                    lock(&cx.env.callers_spans).remove(&job.task);
                    if let Some(awake) = self.awake.get(&job.agent) {
                        let _ = awake.actor.cast(AgentMsg::Ended(job));
                    }
                }
                Effect::TaskEnded { sender, report } => {
                    if let Some(awake) = self.awake.get(&sender) {
                        awake.mailbox.cast(MailboxMsg::Settled(report.task, Ok(*report)));
                    }
                }
                Effect::FleetChanged => {
                    for awake in self.awake.values() {
                        let _ = awake.actor.cast(AgentMsg::FleetChanged);
                    }
                }
                Effect::ReleaseWorkspace(task) => self.release_workspace(cx, task),
                Effect::Send { node, entry, item } => for_router.push((node, entry, item)),
                Effect::Deadline(at) if self.alarm.is_none_or(|alarm| at < alarm) => self.set_alarm(cx, at),
                // A later deadline waits for the alarm, and the writer's signals have told of the rest.
                _ => {}
            }
        }
        if !for_router.is_empty() {
            cx.env.router.cast(RouterMsg::Queued(for_router));
        }
        Ok(())
    }

    /// Releases the workspace of a job that has ended, once its session is gone and so writes nothing more.
    fn release_workspace(&mut self, cx: &mut Cx<NodeMsg>, task: TaskId) {
        let session_gone = self.lease_holders.remove(&task);
        let env = cx.env.clone();
        let shutdown_guard = env.shutdown_guards.token();
        cx.background(async move {
            if let Some(gone) = session_gone {
                gone.cancelled().await;
            }
            // It fails only if the node has stopped, and the next start releases the workspace.
            let _ = workspace::release(&env, task).await;
            drop(shutdown_guard);
        });
    }

    fn set_alarm(&mut self, cx: &mut Cx<NodeMsg>, at: Timestamp) {
        self.alarm = Some(at);
        cx.after(at.since(cx.env.clock.now()).min(LONGEST_SLEEP), NodeMsg::Alarm(at));
    }

    fn ring(&mut self, cx: &mut Cx<NodeMsg>, at: Timestamp) {
        if cx.env.clock.now() < at {
            return self.set_alarm(cx, at);
        }
        self.alarm = None;
        cx.env.submit(Expire);
    }
}
