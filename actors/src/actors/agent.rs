//! The Agent actor: exists while its member has work, and starts a Session for each job as slots come free.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use ractor::{ActorId, ActorRef};
use rhizo_schemas::{Error, PublicKey, SecretKey};
use tokio::sync::{OwnedSemaphorePermit, SemaphorePermit};

use super::{
    address::Address,
    desk::{Desk, Seat},
    mailbox::{Mailbox, MailboxMsg},
    node::NodeMsg,
    session::{Begun, Session, SessionMsg},
    slot::Slot,
    supervision::{Cx, Restarts, Role, escalation, restart_delay},
};
use crate::{
    env::lock,
    ledger::JobRef,
    ports::ActorKind,
    transitions::{
        directory::{self, Profile},
        start,
    },
};

/// How long an agent without work keeps its actors, in case more comes.
const LINGER: Duration = Duration::from_secs(5);

pub(crate) enum AgentMsg {
    Work(JobRef),
    Seated(JobRef, Box<Seat>),
    Ended(JobRef),
    /// A crashed session's wait is over.
    Retry(JobRef),
    SlotFree(Option<OwnedSemaphorePermit>),
    RestartMailbox,
    FleetChanged,
    Lingered,
}

pub(crate) struct AgentActor {
    key: PublicKey,
    mailbox: Address<MailboxMsg>,
    /// `None` if the agent has been removed or absent ever since it woke.
    member: Option<(Arc<Profile>, SecretKey)>,
    desk: Arc<Desk>,
    /// The number of the latest mail that it has heard of.
    latest: i64,
    /// Jobs without a session, and jobs with one, both by mail number.
    queue: BTreeMap<i64, JobRef>,
    sessions: BTreeMap<i64, ActorRef<SessionMsg>>,
    jobs_by_actor: BTreeMap<u64, JobRef>,
    /// Jobs that were resumed while a session of theirs, which may have found them paused, had yet to end.
    woken_again: BTreeSet<i64>,
    mailbox_restarts: Restarts,
    jobs_seen: u64,
    /// What `jobs_seen` was when it said that it is idle. Until another job comes, it may be stopped at any moment.
    idle_after: Option<u64>,
    retries: usize,
    awaiting_slot: bool,
    lingering: bool,
}

impl Role for AgentActor {
    type Msg = AgentMsg;
    const KIND: ActorKind = ActorKind::Agent;

    async fn start(&mut self, cx: &mut Cx<AgentMsg>) -> Result<(), Error> {
        // Before the ledger is read, so that the desk knows of every job that the read misses.
        lock(&cx.env.desks).insert(self.key, Arc::downgrade(&self.desk));
        self.load(cx).await?;
        self.advance(cx, None).await
    }

    async fn handle(&mut self, cx: &mut Cx<AgentMsg>, message: AgentMsg) -> Result<(), Error> {
        let mut permit = None;
        match message {
            AgentMsg::Seated(job, seat) if self.desk.receive(&seat) => {
                self.jobs_seen += 1;
                let Seat { job: begun, permit, irreplaceable, .. } = *seat;
                self.start_session(cx, job, permit, Some((begun, irreplaceable))).await?;
            }
            AgentMsg::Work(job) | AgentMsg::Seated(job, _) => {
                self.jobs_seen += 1;
                self.latest = self.latest.max(job.mail);
                self.queue.insert(job.mail, job);
            }
            AgentMsg::Retry(job) => {
                self.retries -= 1;
                self.queue.insert(job.mail, job);
            }
            AgentMsg::Ended(job) => {
                self.queue.remove(&job.mail);
                if let Some(session) = self.sessions.get(&job.mail) {
                    let _ = session.cast(SessionMsg::Stop);
                }
            }
            AgentMsg::SlotFree(free) => (self.awaiting_slot, permit) = (false, free),
            AgentMsg::RestartMailbox => self.spawn_mailbox(cx).await?,
            AgentMsg::FleetChanged if self.member.is_none() => self.load(cx).await?,
            AgentMsg::FleetChanged => self.renew(cx).await?,
            AgentMsg::Lingered => {
                self.lingering = false;
                if self.is_idle() && self.desk.close() {
                    self.idle_after = Some(self.jobs_seen);
                    cx.env.root.cast(NodeMsg::Idle(self.key, self.jobs_seen));
                    return Ok(());
                }
            }
        }
        self.advance(cx, permit).await
    }

    async fn child_ended(&mut self, cx: &mut Cx<AgentMsg>, child: ActorId, crash: Option<String>) -> Result<(), Error> {
        if self.mailbox.is(child) {
            let delay =
                self.mailbox_restarts.next().ok_or_else(|| escalation("a mailbox", &crash.unwrap_or_default()))?;
            cx.after(delay, AgentMsg::RestartMailbox);
            return Ok(());
        }
        let Some(job) = self.jobs_by_actor.remove(&child.pid()) else { return Ok(()) };
        self.sessions.remove(&job.mail);
        if self.woken_again.remove(&job.mail) && crash.is_none() {
            self.queue.insert(job.mail, job);
        }
        if let Some(reason) = crash
            && let Some(crashes) = cx.env.transact(move |tx| start::crashed(tx, job.task, &reason)).await?
        {
            self.retries += 1;
            cx.after(restart_delay(crashes), AgentMsg::Retry(job));
        }
        self.advance(cx, None).await
    }
}

impl AgentActor {
    pub(crate) fn new(key: PublicKey, mailbox: Address<MailboxMsg>) -> Self {
        Self {
            key,
            mailbox,
            member: None,
            desk: Desk::new(),
            latest: 0,
            queue: BTreeMap::new(),
            sessions: BTreeMap::new(),
            jobs_by_actor: BTreeMap::new(),
            woken_again: BTreeSet::new(),
            mailbox_restarts: Restarts::default(),
            jobs_seen: 0,
            idle_after: None,
            retries: 0,
            awaiting_slot: false,
            lingering: false,
        }
    }

    /// Reads who it is, and its open jobs.
    async fn load(&mut self, cx: &Cx<AgentMsg>) -> Result<(), Error> {
        let key = self.key;
        let loading =
            cx.env.transact(move |tx| Ok((directory::profile(tx, key)?, tx.salt(key)?, tx.runnable_jobs_of(key)?)));
        let (Some(profile), salt, jobs) = loading.await? else { return Ok(()) };
        self.desk.slots.add_permits(profile.template.concurrency as usize);
        self.member = Some((Arc::new(profile), cx.env.key.derive(&salt)));
        self.queue.extend(jobs.into_iter().map(|job| (job.mail, job)));
        self.spawn_mailbox(cx).await
    }

    async fn spawn_mailbox(&self, cx: &Cx<AgentMsg>) -> Result<(), Error> {
        if let Some((profile, key)) = &self.member {
            self.mailbox.set(cx.spawn(Mailbox::new(profile.id, key.clone())).await?);
        }
        Ok(())
    }

    /// Takes its new settings, for the sessions that start from now on.
    async fn renew(&mut self, cx: &mut Cx<AgentMsg>) -> Result<(), Error> {
        let key = self.key;
        let loading = cx.env.transact(move |tx| directory::profile(tx, key));
        let (Some(new), Some((old, _))) = (loading.await?, &mut self.member) else { return Ok(()) };
        let (more, fewer) = [(&new, &**old), (&**old, &new)]
            .map(|(this, that)| this.template.concurrency.saturating_sub(that.template.concurrency))
            .into();
        *old = Arc::new(new);
        self.desk.slots.add_permits(more as usize);
        let owed = fewer - self.desk.slots.forget_permits(fewer as usize) as u32;
        if owed > 0 {
            let slots = self.desk.slots.clone();
            cx.background(async move { slots.acquire_many(owed).await.into_iter().for_each(SemaphorePermit::forget) });
        }
        Ok(())
    }

    fn is_idle(&self) -> bool {
        self.queue.is_empty() && self.sessions.is_empty() && self.retries == 0
    }

    async fn start_session(
        &mut self,
        cx: &Cx<AgentMsg>,
        job: JobRef,
        permit: OwnedSemaphorePermit,
        begun: Option<Begun>,
    ) -> Result<(), Error> {
        let Some((profile, _)) = &self.member else { return Ok(()) };
        let session =
            cx.spawn(Session::new(job.task, profile.clone(), self.mailbox.clone(), Slot::new(permit), begun)).await?;
        self.jobs_by_actor.insert(session.get_id().pid(), job);
        self.sessions.insert(job.mail, session);
        Ok(())
    }

    /// Starts as many queued jobs as there are slots for.
    async fn advance(&mut self, cx: &mut Cx<AgentMsg>, mut permit: Option<OwnedSemaphorePermit>) -> Result<(), Error> {
        while !self.awaiting_slot
            && !cx.env.draining.is_cancelled()
            && let Some((_, job)) = self.queue.pop_first()
        {
            if self.member.is_none() {
                continue;
            }
            if self.sessions.contains_key(&job.mail) {
                self.woken_again.insert(job.mail);
                continue;
            }
            let Some(permit) = permit.take().or_else(|| self.desk.slots.clone().try_acquire_owned().ok()) else {
                self.queue.insert(job.mail, job);
                self.awaiting_slot = true;
                let slots = self.desk.slots.clone();
                cx.then(async { AgentMsg::SlotFree(slots.acquire_owned().await.ok()) });
                break;
            };
            self.start_session(cx, job, permit, None).await?;
        }
        let member = self.member.as_ref().filter(|_| self.queue.is_empty() && self.idle_after != Some(self.jobs_seen));
        self.desk.set_open(member.map(|(profile, _)| (profile.clone(), self.latest)));
        // The operator's mailbox serves the API, so it never sleeps.
        if self.is_idle() && !self.lingering && self.key != cx.env.operator.key {
            self.lingering = true;
            cx.after(LINGER, AgentMsg::Lingered);
        }
        Ok(())
    }
}
