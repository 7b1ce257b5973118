//! Watching one node from inside, and striking it with faults.

use std::{
    panic::{AssertUnwindSafe, resume_unwind},
    sync::Arc,
    time::Duration,
};

use futures_util::FutureExt;
use rhizo_actors::{
    panic_message,
    ports::{
        ActorKind, CallRefused, CallSeen, ExtensionSeen, HandlerCall, INJECTED, Probe, Running, SessionSeen, WaitSeen,
    },
};
use rhizo_schemas::{ErrorCode, TaskId};
use tokio::time::sleep;

use crate::{
    FaultKind,
    dice::{Luck, Site},
    history::What,
    invariants::{NO_PANICS, RUNTIME},
    machine::Machine,
    power, stand_ins,
    world::{World, lock},
};

/// How long a node stays down after a fault at a commit.
fn downtime(luck: &mut Luck) -> Duration {
    luck.span(Duration::from_millis(10), Duration::from_secs(5))
}

pub(crate) struct NodeProbe {
    pub(crate) world: Arc<World>,
    pub(crate) place: usize,
}

impl NodeProbe {
    fn machine(&self) -> &Machine {
        &self.world.machines[self.place]
    }

    fn commit_fault(&self, kind: FaultKind, how: &str) -> Result<(), String> {
        let Some(mut luck) = self.world.strikes(kind, Site::Node(self.place), self.place, || how.into()) else {
            return Ok(());
        };
        let downtime = downtime(&mut luck);
        // After a failed commit, stopping is left to the node.
        if kind != FaultKind::FailedCommit {
            self.machine().crash(downtime);
        }
        self.machine().stay_down(downtime);
        Err(INJECTED.into())
    }

    /// The most is lost just before a sync. That is often in the instant of the commits, where no timed cut can fall.
    fn cut_before_sync(&self) -> Result<(), String> {
        let machine = self.machine();
        if lock(&machine.write_cache).unsynced_commits() == 0 || machine.node().is_none() {
            return Ok(());
        }
        let Some((id, mut luck)) = self.world.dice.roll(FaultKind::PowerCut, Site::Node(self.place)) else {
            return Ok(());
        };
        power::cut(&self.world, id, self.place, downtime(&mut luck));
        Err(INJECTED.into())
    }

    /// The runtime turns a panic in the user's code into a failed task. A test should fail instead.
    fn catching(&self, running: Running, who: String) -> Running {
        let world = self.world.clone();
        let place = self.place;
        let report = move |panic: Box<dyn std::any::Any + Send>| {
            world.broken(Some(place), NO_PANICS, format!("`{who}` panicked: {}", panic_message(&*panic)));
            resume_unwind(panic)
        };
        AssertUnwindSafe(running).catch_unwind().map(|ended| ended.unwrap_or_else(report)).boxed()
    }
}

impl Probe for NodeProbe {
    fn before_unsynced_batch(&self) {
        if !power::may_fail(&self.world) {
            return;
        }
        let machine = self.machine();
        if let Err(error) = lock(&machine.write_cache).before_unsynced_batch(&machine.store) {
            self.world.broken(Some(self.place), RUNTIME, format!("its disk cannot be copied: {error}"));
        }
    }

    fn before_commit(&self, is_synced: bool) -> Result<(), String> {
        self.commit_fault(FaultKind::CrashBeforeCommit, "killed just before a commit")?;
        self.commit_fault(FaultKind::FailedCommit, "a commit fails")?;
        if is_synced {
            self.cut_before_sync()?;
            lock(&self.machine().write_cache).sync();
        } else {
            lock(&self.machine().write_cache).count_unsynced_commit();
        }
        Ok(())
    }

    fn after_commit(&self) -> Result<(), String> {
        self.commit_fault(FaultKind::CrashAfterCommit, "killed just after a commit")
    }

    fn panics(&self, actor: ActorKind) -> bool {
        let site = Site::Actor(self.place, actor as usize);
        self.world.strikes(FaultKind::Panic, site, self.place, || format!("a {actor:?} actor panics")).is_some()
    }

    fn crashed(&self, reason: &str) {
        if !reason.contains(INJECTED) {
            self.world.broken(Some(self.place), RUNTIME, format!("an actor crashed by itself: {reason}"));
        }
    }

    fn session(&self, session: SessionSeen, running: Running) -> Running {
        let world = self.world.clone();
        let place = Some(self.place);
        let running = self.catching(running, session.agent.clone());
        async move {
            world.see(place, What::Started(session.clone()));
            let result = match &world.replay {
                Some(replay) => replay.session(&world, &session, running).await,
                None => running.await,
            };
            let SessionSeen { task, agent, from, note, .. } = session;
            world.see(place, What::Returned { task, agent, from, note, result: result.clone() });
            result
        }
        .boxed()
    }

    fn handler_call(&self, call: HandlerCall, running: Running) -> Running {
        let world = self.world.clone();
        let place = Some(self.place);
        async move {
            world.see(place, What::HandlerAsked(call.clone()));
            let answer = running.await;
            world.see(place, What::HandlerTold(call, answer.clone()));
            // A handler that retries for ever is stopped a moment after its cancel, and that moment has to come.
            if answer.as_ref().is_err_and(|error| error.code == ErrorCode::Cancelled) {
                sleep(Duration::from_millis(50)).await;
            }
            answer
        }
        .boxed()
    }

    fn refused(&self, call: CallRefused) {
        self.world.see(Some(self.place), What::Refused(call.clone()));
        if let Some(replay) = &self.world.replay {
            replay.refused(&self.world, &call);
        }
    }

    fn timer(&self, delay: Duration) {
        self.world.patience.allow_timer(delay);
    }

    fn wait(&self, wait: WaitSeen) {
        self.world.see(Some(self.place), What::Wait(wait));
    }

    fn evicts(&self) -> bool {
        let how = || "a session that only waits is parked at once".into();
        self.world.strikes(FaultKind::Eviction, Site::Node(self.place), self.place, how).is_some()
    }

    fn parked(&self, task: TaskId) {
        self.world.see(Some(self.place), What::Parked(task));
    }

    fn extension(&self, run: &ExtensionSeen, is_committed: bool) {
        self.world.see(Some(self.place), What::Extension(run.clone(), is_committed));
    }

    fn call(&self, call: CallSeen, running: Running) -> Running {
        let operation = call.operation.clone();
        self.catching(stand_ins::execute(self.world.clone(), self.place, call, running).boxed(), operation)
    }
}
