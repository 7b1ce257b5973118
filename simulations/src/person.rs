//! The person who is asked. They take their time, and say yes unless a fault has them refuse or stay away:
//! mostly for this once, sometimes for the task, and sometimes always.

use std::{future::pending, sync::Arc, time::Duration};

use rhizo_schemas::{Approval, ApprovalKind, Decision, fleet::Span};
use tokio::time::{Instant, sleep, sleep_until};

use crate::{
    FaultKind,
    bursts::{self, Moment},
    dice::Site,
    history::What,
    world::{World, lock},
};

const MINUTE: Duration = Duration::from_secs(60);
const LATEST: Duration = Duration::from_secs(3 * 24 * 60 * 60);

pub(crate) async fn answer(world: Arc<World>, node: usize, approval: Approval) -> Option<Decision> {
    bursts::reach(&world, Moment::Question, node);
    let refusal = || format!("the person will refuse `{}`", approval.operation);
    let refuses = world.strikes(FaultKind::Refusal, Site::Node(node), node, refusal).is_some();
    stay_away(&world, node, &approval).await;
    sleep(world.latency(node, Duration::from_millis(200), Duration::from_secs(10))).await;
    let decision = match &world.replay {
        _ if refuses => Decision::Deny,
        Some(replay) => replay.decision(&approval),
        None => {
            world.stands_in_for("the person");
            match (approval.kind, world.dice.luck(Site::Node(node)).below(4)) {
                (ApprovalKind::Question, _) => Decision::Answer("yes".into()),
                (_, 0) => Decision::AllowForTask,
                (_, 1) => Decision::AllowAlways,
                _ => Decision::Allow,
            }
        }
    };
    world.see(Some(node), What::Decided(approval, decision.clone()));
    Some(decision)
}

/// A restart asks again, which does not bring the person back.
async fn stay_away(world: &World, node: usize, approval: &Approval) {
    let is_new = !lock(&world.used).put_off.contains_key(&approval.id);
    if is_new {
        put_off(world, node, approval);
    }
    let put_off = lock(&world.used).put_off.get(&approval.id).copied();
    match put_off {
        Some(Some(until)) => sleep_until(until).await,
        Some(None) => pending().await,
        None => {}
    }
}

fn put_off(world: &World, node: usize, approval: &Approval) {
    let operation = &approval.operation;
    let asker = approval.chain.last().and_then(|agent| world.sim.outline.agents.get(agent));
    // Only code can put a time on its wait, so only code is to blame for a wait without one.
    if asker.is_some_and(|asker| !asker.has_model)
        && let Some((id, _)) = world.dice.roll(FaultKind::AbsentPerson, Site::Node(node))
    {
        world.fired(id, Some(node), format!("the person will never answer about `{operation}`"));
        lock(&world.used).put_off.insert(approval.id, None);
    } else if let Some((id, mut luck)) = world.dice.roll(FaultKind::LatePerson, Site::Node(node)) {
        let delay = Duration::from_secs(luck.span(MINUTE, LATEST).as_secs());
        world.fired(id, Some(node), format!("the person will take {} to answer about `{operation}`", Span(delay)));
        world.patience.allow(delay);
        lock(&world.used).put_off.insert(approval.id, Some(Instant::now() + delay));
    }
}
