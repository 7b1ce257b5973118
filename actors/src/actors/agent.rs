//! The Agent actor: exists while its member has work, and starts a Session for each job as slots come free.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use ractor::{ActorId, ActorRef};
use rhizo_ledger::{
    Job, JobRef,
    commands::{CountCrash, LoadAgent},
};
use rhizo_schemas::{Error, PublicKey, SecretKey};
use tokio::sync::OwnedSemaphorePermit;

use super::{
    mailbox::Mailbox,
    session::{SessionActor, StartedJob},
    supervision::{Cx, Restarts, Role, escalation, restart_delay},
};
use crate::{
    fleet::Profile,
    ports::ActorKind,
    runtime::{Address, Env, MailboxMsg, NodeMsg, Slot, StartGate, StartPermit},
    session::SessionMsg,
};

/// How long an agent without work keeps its actors, in case more comes.
const LINGER: Duration = Duration::from_secs(5);

pub(super) enum AgentMsg {
    /// A job may run.
    Queue(JobRef),
    /// A job has started in the commit that admitted it.
    Run(Box<Job>, StartPermit),
    Ended(JobRef),
    /// A crashed session's wait is over.
    Retry(JobRef),
    SlotFree(Option<OwnedSemaphorePermit>),
    RestartMailbox,
    FleetChanged,
    Lingered,
}

/// Who an agent is.
struct Member {
    profile: Arc<Profile>,
    key: SecretKey,
}

pub(super) struct AgentActor {
    key: PublicKey,
    mailbox: Address<MailboxMsg>,
    /// `None` if the agent has been removed or absent ever since it woke.
    member: Option<Member>,
    gate: Arc<StartGate>,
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
        // Before the ledger is read, so that the gate knows of every job that the read misses.
        cx.env.writer.add_gate(self.key, &self.gate);
        self.load(cx).await?;
        self.advance(cx, None).await
    }

    async fn handle(&mut self, cx: &mut Cx<AgentMsg>, message: AgentMsg) -> Result<(), Error> {
        let mut permit = None;
        match message {
            AgentMsg::Run(job, StartPermit { slot, shutdown_guard, .. }) if self.gate.owns(&slot) => {
                self.jobs_seen += 1;
                self.start_session(cx, job.row.id, slot, Some(StartedJob { job, shutdown_guard })).await?;
            }
            // The permit is from before a crash of this agent, so the job counts as cut off.
            AgentMsg::Run(job, _) => self.enqueue(job.row.id),
            AgentMsg::Queue(job) => self.enqueue(job),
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
            AgentMsg::SlotFree(free) => {
                self.awaiting_slot = false;
                permit = free;
            }
            AgentMsg::RestartMailbox => self.spawn_mailbox(cx).await?,
            AgentMsg::FleetChanged if self.member.is_none() => self.load(cx).await?,
            AgentMsg::FleetChanged => self.renew(cx).await?,
            AgentMsg::Lingered => {
                self.lingering = false;
                self.gate.close();
                if self.is_idle() && !self.gate.has_job_on_its_way() {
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
        let was_woken_again = self.woken_again.remove(&job.mail);
        if was_woken_again && crash.is_none() {
            self.queue.insert(job.mail, job);
        }
        if let Some(reason) = crash
            && let Some(crashes) = cx.env.commit(CountCrash { task: job.task, reason }).await?
        {
            self.retries += 1;
            cx.after(restart_delay(crashes), AgentMsg::Retry(job));
        }
        self.advance(cx, None).await
    }
}

impl AgentActor {
    pub(super) fn new(key: PublicKey, mailbox: Address<MailboxMsg>) -> Self {
        Self {
            key,
            mailbox,
            member: None,
            gate: StartGate::new(),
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

    /// Reads who the agent is, and its open jobs.
    async fn load(&mut self, cx: &Cx<AgentMsg>) -> Result<(), Error> {
        let Some((member, jobs)) = read_member(&cx.env, self.key).await? else { return Ok(()) };
        self.gate.slots.add_permits(member.profile.template.concurrency as usize);
        self.member = Some(member);
        self.queue.extend(jobs.into_iter().map(|job| (job.mail, job)));
        self.spawn_mailbox(cx).await
    }

    async fn spawn_mailbox(&self, cx: &Cx<AgentMsg>) -> Result<(), Error> {
        if let Some(Member { profile, key }) = &self.member {
            self.mailbox.set(cx.spawn(Mailbox::new(profile.id, key.clone())).await?);
        }
        Ok(())
    }

    /// Takes the agent's new settings, for the sessions that start from now on.
    async fn renew(&mut self, cx: &mut Cx<AgentMsg>) -> Result<(), Error> {
        let (Some((new, _)), Some(old)) = (read_member(&cx.env, self.key).await?, &self.member) else { return Ok(()) };
        let had = old.profile.template.concurrency;
        let has = new.profile.template.concurrency;
        self.member = Some(new);
        let slots = self.gate.slots.clone();
        if has >= had {
            slots.add_permits((has - had) as usize);
            return Ok(());
        }
        // The slots that are in use are taken away as they come free.
        let in_use = had - has - slots.forget_permits((had - has) as usize) as u32;
        if in_use > 0 {
            cx.background(async move {
                if let Ok(freed) = slots.acquire_many(in_use).await {
                    freed.forget();
                }
            });
        }
        Ok(())
    }

    fn enqueue(&mut self, job: JobRef) {
        self.jobs_seen += 1;
        self.latest = self.latest.max(job.mail);
        self.queue.insert(job.mail, job);
    }

    fn is_idle(&self) -> bool {
        self.queue.is_empty() && self.sessions.is_empty() && self.retries == 0
    }

    async fn start_session(
        &mut self,
        cx: &Cx<AgentMsg>,
        job: JobRef,
        permit: OwnedSemaphorePermit,
        started: Option<StartedJob>,
    ) -> Result<(), Error> {
        let Some(Member { profile, .. }) = &self.member else { return Ok(()) };
        let session = cx
            .spawn(SessionActor::new(job.task, profile.clone(), self.mailbox.clone(), Slot::new(permit), started))
            .await?;
        self.jobs_by_actor.insert(session.get_id().pid(), job);
        self.sessions.insert(job.mail, session);
        Ok(())
    }

    /// Does what the agent's state now allows. `free` is a slot that it has waited for.
    async fn advance(&mut self, cx: &mut Cx<AgentMsg>, free: Option<OwnedSemaphorePermit>) -> Result<(), Error> {
        if !self.awaiting_slot && !cx.env.draining.is_cancelled() {
            self.start_queued(cx, free).await?;
        }
        let may_be_stopped = self.idle_after == Some(self.jobs_seen);
        match &self.member {
            Some(member) if self.queue.is_empty() && !may_be_stopped => {
                self.gate.open(member.profile.clone(), self.latest);
            }
            _ => self.gate.close(),
        }
        // The operator's mailbox serves the API, so it never sleeps.
        if self.is_idle() && !self.lingering && self.key != cx.env.settings.operator.key {
            self.lingering = true;
            cx.after(LINGER, AgentMsg::Lingered);
        }
        Ok(())
    }

    /// Starts as many queued jobs as there are slots for, and then waits for the next slot.
    async fn start_queued(
        &mut self,
        cx: &mut Cx<AgentMsg>,
        mut free: Option<OwnedSemaphorePermit>,
    ) -> Result<(), Error> {
        if self.member.is_none() {
            self.queue.clear();
        }
        while let Some((_, job)) = self.queue.pop_first() {
            if self.sessions.contains_key(&job.mail) {
                self.woken_again.insert(job.mail);
                continue;
            }
            let slots = self.gate.slots.clone();
            let Some(slot) = free.take().or_else(|| slots.clone().try_acquire_owned().ok()) else {
                self.queue.insert(job.mail, job);
                self.awaiting_slot = true;
                cx.then(async { AgentMsg::SlotFree(slots.acquire_owned().await.ok()) });
                break;
            };
            self.start_session(cx, job, slot, None).await?;
        }
        Ok(())
    }
}

/// The agent with this key and its jobs that may run, unless it has been removed or is absent.
async fn read_member(env: &Arc<Env>, key: PublicKey) -> Result<Option<(Member, Vec<JobRef>)>, Error> {
    loop {
        let fleet = env.fleet();
        let loaded = env.query(LoadAgent(key)).await?;
        // An agent's authority and its code must be of the same fleet.
        if !Arc::ptr_eq(&fleet, &env.fleet()) {
            continue;
        }
        let Some(loaded) = loaded else { return Ok(None) };
        let Some(profile) = fleet.profile(loaded.principal) else { return Ok(None) };
        let member = Member { profile: Arc::new(profile), key: env.settings.key.derive(&loaded.salt) };
        return Ok(Some((member, loaded.jobs)));
    }
}
