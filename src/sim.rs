//! Deterministic simulation: your fleet, on any number of nodes, on virtual time, under faults that a seed draws.
//!
//! The actors, the mail rules, the SQL and the JavaScript engine are the production ones. Only the clock,
//! randomness, the network, models and stubbed tools are replaced. It runs from a plain `#[test]`.
//!
//! ```
//! use rhizo::{
//!     Access, Agent, Context, Fleet,
//!     sim::{self, SimTask, ToolStub},
//! };
//! use serde_json::{Value, json};
//!
//! let clerk = Agent::handler("clerk", async |cx: Context, order: u32| {
//!     cx.call::<Value>("bank.refund", json!({ "order": order })).await
//! });
//! sim::new(Fleet::new().agent(clerk.grant("bank", Access::Write).replay_safe()))
//!     .tool("bank.refund", ToolStub::steps([Ok(json!("paid"))]))
//!     .task(SimTask::new("clerk", 17).result("paid"))
//!     .invariant("no refund is paid twice", |run| match run.effects("bank.refund").len() {
//!         0 | 1 => Ok(()),
//!         times => Err(format!("it was paid {times} times")),
//!     })
//!     .check(0..20);
//! ```

use std::{path::Path, sync::Arc};

use rhizo_actors::{Fleet, ports::Engine};
use rhizo_sim::Adapters;
pub use rhizo_sim::{Effect, Failure, Fault, FaultKind, ModelStub, Run, Sim, SimTask, Sweep, ToolStub, Violation};

use crate::tools::{files, workspace::Workspace};

/// Begins a simulation of this fleet: on one node, under every kind of fault, until told otherwise.
pub fn new(fleet: Fleet) -> Sim {
    rhizo_sim::new(fleet, |workspace: Option<&Path>| {
        let overlaid =
            workspace.map(|root| Workspace { overlay: Some(Default::default()), ..Workspace::new(root, None) });
        Adapters {
            engine: engine(),
            built_ins: overlaid.map(|workspace| files::modules(&Arc::new(workspace))).unwrap_or_default(),
        }
    })
}

fn engine() -> Option<Arc<dyn Engine>> {
    #[cfg(feature = "js")]
    return Some(Arc::new(crate::js::QuickJs::inline(crate::state::cache())));
    #[cfg(not(feature = "js"))]
    None
}
