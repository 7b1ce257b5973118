//! Deterministic simulation of a Rhizo mesh: the production actors, rules and SQL, on one thread and
//! virtual time, under faults that a seed draws.
//!
//! Programs should use `rhizo::sim`, which adds the JavaScript engine and the `files` module.

mod checkers;
mod dice;
mod fault;
mod history;
mod hostile;
mod invariants;
mod machine;
mod network;
mod operator;
mod person;
mod play;
mod probe;
mod restore;
mod run;
mod shell;
mod shrink;
mod sim;
mod stand_ins;
mod stubs;
mod sweep;
mod task;
mod timeline;
mod workspaces;
mod world;

pub use rhizo_schemas::scenario::FaultKind;

pub use self::{
    fault::Fault,
    run::{Effect, Run, Violation},
    sim::{Adapters, Sim, check, is_built_in, new},
    stubs::{ModelStub, ToolStub, model_of_file},
    sweep::{Failure, Sweep, run_and_keep},
    task::SimTask,
};
