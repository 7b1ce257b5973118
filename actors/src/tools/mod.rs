//! The built-in modules that need no adapter, since they act on the runtime itself.

mod catalog;
mod mesh;
mod processes;
mod user;
mod worktrees;

pub use self::processes::shell_module;
use crate::{
    fleet::Module,
    handles::CallContext,
    session::{Execution, Session},
};

pub(crate) fn modules() -> [Module; 3] {
    [mesh::module(), catalog::module(), user::module()]
}

fn session(call: &CallContext) -> &Session {
    &Execution::of(call).session
}
