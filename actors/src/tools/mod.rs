//! The built-in modules that need no adapter, since they act on the runtime itself.

mod catalog;
mod durable;
mod keyed_session;
mod mesh;
mod processes;
mod user;
mod worktrees;

use schemars::JsonSchema;
use serde::Deserialize;

pub use self::processes::shell_module;
use crate::{
    fleet::Module,
    handles::CallContext,
    session::{Execution, Session},
};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Nothing {}

/// The modules that every node has.
pub fn modules() -> [Module; 4] {
    [mesh::module(), catalog::module(), keyed_session::module(), user::module()]
}

fn session(call: &CallContext) -> &Session {
    &Execution::of(call).session
}
