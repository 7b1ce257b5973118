//! The Node actor: supervises the rest, wakes agents when they have work, and keeps the alarm for deadlines.

use std::{collections::BTreeMap, time::Duration};

use futures_util::FutureExt;
use ractor::{ActorId, ActorRef};
use rhizo_schemas::{Error, PublicKey, Timestamp};

use super::{
    address::Address,
    agent::{AgentActor, AgentMsg},
    ledger::{Committed, LedgerActor},
    mailbox::MailboxMsg,
    router::{Router, RouterMsg},
    supervision::{Cx, Restarts, Role, escalation},
    tenant,
};
use crate::{env::lock, extensions::alarms, ledger::Effect, ports::ActorKind, transitions::end};

/// Timers stand still while a laptop sleeps, so the alarm looks at the clock this often.
const LONGEST_SLEEP: Duration = Duration::from_secs(60);

pub(crate) enum NodeMsg {
    Committed(Committed),
    /// These agents have work from before the node started.
    Wake(Vec<PublicKey>),
    /// An agent has nothing to do, having been sent this many jobs.
    Idle(PublicKey, u64),
    Alarm(Timestamp),
    Restart(Child),
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Child {
    Ledger,
    Router,
    Agent(PublicKey),
}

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
}

impl Role for NodeActor {
    type Msg = NodeMsg;
    const KIND: ActorKind = ActorKind::Node;

    async fn start(&mut self, cx: &mut Cx<NodeMsg>) -> Result<(), Error> {
        cx.env.root.set(cx.me.clone());
        cx.background(alarms::keep(cx.env.clone()).map(drop));
        self.spawn(cx, Child::Ledger).await?;
        self.spawn(cx, Child::Router).await
    }

    async fn handle(&mut self, cx: &mut Cx<NodeMsg>, message: NodeMsg) -> Result<(), Error> {
        match message {
            NodeMsg::Committed(committed) => self.release(cx, committed).await?,
            NodeMsg::Wake(agents) => {
                for agent in agents {
                    self.wake(cx, agent).await?;
                }
            }
            NodeMsg::Idle(agent, jobs_seen) => self.retire(cx, agent, jobs_seen),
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
            Child::Ledger => cx.spawn(LedgerActor).await?.get_id(),
            Child::Router => cx.spawn(Router::default()).await?.get_id(),
            Child::Agent(key) => {
                let mailbox =
                    if key == cx.env.operator.key { cx.env.operator_mailbox.clone() } else { Address::default() };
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
            lock(&cx.env.desks).remove(&agent);
            awake.actor.stop(None);
        }
    }

    async fn release(&mut self, cx: &mut Cx<NodeMsg>, committed: Committed) -> Result<(), Error> {
        let mut queued = Vec::new();
        for effect in committed.effects {
            match effect {
                Effect::Arrived(job) | Effect::Work(job) => self.hand(cx, job.agent, AgentMsg::Work(job)).await?,
                Effect::Seated(job, seat) => self.hand(cx, job.agent, AgentMsg::Seated(job, seat)).await?,
                Effect::JobEnded(job) => {
                    drop(self.awake.get(&job.agent).map(|awake| awake.actor.cast(AgentMsg::Ended(job))))
                }
                Effect::Release(task) => cx.background(tenant::release_left(cx.env.clone(), task)),
                Effect::FleetChanged => {
                    self.awake.values().for_each(|awake| drop(awake.actor.cast(AgentMsg::FleetChanged)))
                }
                Effect::Outbox(node, seq, item) => queued.push((node, seq, item)),
                Effect::Deadline(at) if self.alarm.is_none_or(|alarm| at < alarm) => self.set_alarm(cx, at),
                Effect::Deadline(_) | Effect::Settled(..) => {}
            }
        }
        for (sender, report) in committed.reports {
            if let Some(awake) = self.awake.get(&sender) {
                awake.mailbox.cast(MailboxMsg::Settled(report.task, Ok(report)));
            }
        }
        if !queued.is_empty() {
            cx.env.router.cast(RouterMsg::Queued(queued));
        }
        Ok(())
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
        cx.env.submit(end::expire);
    }
}
