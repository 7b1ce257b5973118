//! The person who sends the tasks, and asks again after every crash.

use std::sync::Arc;

use rhizo_schemas::{Error, ErrorCode};

use crate::{SimTask, history::What, world::World};

/// Sends a task under its key, and waits for its outcome. Doing so again must give the same task and outcome.
pub(crate) async fn see_through(world: Arc<World>, number: usize, task: SimTask) {
    let home = world.home_of(&task.to);
    let machine = &world.machines[home];
    let see = |what| world.see(Some(home), what);
    see(What::Asked { to: task.to.clone(), input: task.input.clone() });
    let restores = machine.restores();
    let sending = machine.persist(|node| {
        let delegation = node.delegate(&task.to, &task.input).key(number.to_string());
        let delegation = if let Some(timeout) = task.timeout { delegation.timeout(timeout) } else { delegation };
        async move {
            // A backup may be older than the key, which then no longer keeps the task from running twice.
            if machine.restores() != restores {
                return Err(Error::new(ErrorCode::OutcomeUnknown, "its node was restored while it was being sent"));
            }
            delegation.start().await
        }
    });
    let answer = match sending.await.map(|sent| sent.id()) {
        Ok(id) => {
            see(What::Acknowledged { number, task: id });
            machine.persist(|node| async move { node.task(id).wait().await }).await
        }
        Err(refusal) => Err(refusal),
    };
    see(What::Answered { number, answer });
}
