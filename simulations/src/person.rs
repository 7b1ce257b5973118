//! The person who is asked. They take their time, and say yes unless a fault has them refuse:
//! mostly for this once, sometimes for the task, and sometimes always.

use std::{sync::Arc, time::Duration};

use rhizo_schemas::{Approval, ApprovalKind, Decision};
use tokio::time::sleep;

use crate::{FaultKind, dice::Site, history::What, world::World};

pub(crate) async fn answer(world: Arc<World>, node: usize, approval: Approval) -> Option<Decision> {
    let mut luck = world.dice.luck(Site::Node(node));
    sleep(luck.span(Duration::from_millis(200), Duration::from_secs(10))).await;
    let refusal = world
        .strikes(FaultKind::Refusal, Site::Node(node), node, || format!("the person refuses `{}`", approval.operation));
    let decision = match (refusal, approval.kind) {
        (Some(_), _) => Decision::Deny,
        (None, ApprovalKind::Question) => Decision::Answer("yes".into()),
        (None, _) => match luck.below(4) {
            0 => Decision::AllowForTask,
            1 => Decision::AllowAlways,
            _ => Decision::Allow,
        },
    };
    world.see(Some(node), What::Decided(approval, decision.clone()));
    Some(decision)
}
