//! The stand-in for a fleet's hooks. No real one runs in a simulation.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use rhizo_actors::{Fleet, HookAnswer, HookTarget, HookedCall, assembly};
use serde_json::Value;
use tokio::time::sleep;

use crate::{FaultKind, dice::Site, history::What, world::World};

/// Has a listener take the notifications of each hook, and drops the hooks of calls.
pub(crate) fn stand_in(fleet: Fleet, world: &Arc<World>, node: usize) -> Fleet {
    let mut hooks = assembly::hooks(&fleet).to_vec();
    hooks.retain(|hook| hook.on.notifies());
    for hook in &mut hooks {
        hook.target = Arc::new(Listener { world: world.clone(), node, hook: hook.id.clone() });
    }
    assembly::with_hooks(fleet, hooks)
}

struct Listener {
    world: Arc<World>,
    node: usize,
    hook: String,
}

#[async_trait]
impl HookTarget for Listener {
    async fn run(&self, event: &Value, _: Option<HookedCall>) -> Result<HookAnswer, String> {
        let Self { world, node, hook } = self;
        sleep(world.latency(*node, Duration::from_millis(10), Duration::from_secs(2))).await;
        let fault = world.strikes(FaultKind::FailingHook, Site::Node(*node), *node, || "a hook fails".into());
        let has_failed = fault.is_some();
        if fault.is_none_or(|mut luck| luck.below(2) == 0) {
            world.see(Some(*node), What::Notified { hook: hook.clone(), event: event.clone() });
        }
        if has_failed { Err("an injected fault".into()) } else { Ok(HookAnswer { failure: None, text: String::new() }) }
    }
}
