//! The person who sends the tasks, and asks again after every crash.

use std::sync::Arc;

use crate::{SimTask, history::What, world::World};

/// Sends a task under its key, and waits for its outcome. Doing so again must give the same task and outcome.
pub(crate) async fn see_through(world: Arc<World>, number: usize, task: SimTask) {
    let home = world.home_of(&task.to);
    let (machine, see) = (&world.machines[home], |what| world.see(Some(home), what));
    see(What::Asked { to: task.to.clone(), input: task.input.clone() });
    let sending = machine.persist(|node| {
        let delegation = node.delegate(&task.to, &task.input).key(number.to_string());
        if let Some(timeout) = task.timeout { delegation.timeout(timeout).start() } else { delegation.start() }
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
