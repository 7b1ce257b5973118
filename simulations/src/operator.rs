//! The person who sends the tasks, and asks again after every crash.

use std::{sync::Arc, time::Duration};

use futures_util::future::join;
use rhizo_schemas::{Error, ErrorCode, TaskId};
use tokio::time::{Instant, sleep, sleep_until};

use crate::{
    SimTask,
    history::{SignalSeen, What},
    task::Cue,
    world::{World, lock},
};

/// Sends a task under its key, and waits for its outcome. Doing so again must give the same task and outcome.
pub(crate) async fn see_through(world: Arc<World>, number: usize, task: SimTask) {
    let home = world.home_of(&task.to);
    let machine = &world.machines[home];
    let see = |what| world.see(Some(home), what);
    see(What::Asked { number, to: task.to.clone(), input: task.input.clone() });
    if task.is_stand_in {
        world.stands_in_for("the task");
    }
    let restores = machine.restores();
    let sending = machine.persist(|node| {
        let mut delegation = node.delegate(&task.to, &task.input).key(number.to_string());
        if let Some(timeout) = task.timeout {
            delegation = delegation.timeout(timeout);
        }
        if let Some(key) = &task.session {
            delegation = delegation.session(key);
        }
        if let Some(schema) = world.sim.recorded.as_ref().and_then(|it| it.recording.task.schema.as_ref()) {
            delegation = delegation.schema(schema.clone());
        }
        async move {
            // A backup may be older than the key, which then no longer keeps the task from running twice.
            if machine.restores() != restores {
                return Err(Error::new(ErrorCode::OutcomeUnknown, "its node was restored while it was being sent"));
            }
            delegation.start().await
        }
    });
    let id = match sending.await {
        Ok(sent) => sent.id(),
        Err(refusal) => return see(What::Answered { number, answer: Err(refusal) }),
    };
    see(What::Acknowledged { number, task: id });
    world.patience.allow_timer(task.timeout.unwrap_or_default());
    let waiting = async {
        let answer = machine.persist(|node| async move { node.task(id).wait().await }).await;
        see(What::Answered { number, answer });
    };
    join(waiting, follow_cues(&world, home, id, &task)).await;
}

/// Signals and cancels a task on time. Each request is idempotent, and one that comes too late is refused.
async fn follow_cues(world: &World, home: usize, id: TaskId, task: &SimTask) {
    let began = lock(&world.began).unwrap_or_else(Instant::now);
    for (place, (at, cue)) in task.cues.iter().enumerate() {
        sleep_until(began + *at).await;
        let Cue::Signal(name, value) = cue else {
            cancel(world, home, id).await;
            continue;
        };
        let signal = SignalSeen { task: id, name: name.clone(), value: value.clone(), key: place.to_string() };
        world.see(Some(home), What::Signalled(signal.clone(), false));
        let sending =
            world.machines[home].persist(|node| node.task(id).signal(name, value).key(&signal.key).into_future());
        if sending.await.is_ok() {
            world.see(Some(home), What::Signalled(signal, true));
        }
    }
}

/// Ends a model's wait with a note, as in the recording. A wait that has ended by itself needs none.
pub(crate) async fn steer(world: Arc<World>, home: usize, task: TaskId, turn: usize, delay: Duration) {
    world.patience.allow(delay);
    sleep(delay).await;
    let still_waits = || world.replay.as_ref().is_some_and(|replay| replay.is_at_turn(task, turn));
    let sending = world.machines[home]
        .persist(|node| async move { if still_waits() { node.steer(task, "As recorded").await } else { Ok(false) } });
    // A restore may have taken the task away.
    let _ = sending.await;
}

pub(crate) async fn cancel(world: &World, home: usize, task: TaskId) {
    // A restore may have taken the task away.
    let _ = world.machines[home].persist(|node| async move { node.task(task).cancel().await }).await;
}
