//! Deterministic simulation of a Rhizo mesh: the production actors, rules and SQL, on one thread and
//! virtual time, under faults that a seed draws.
//!
//! Programs should use `rhizo::sim`, which adds the JavaScript engine and the `files` module.

mod bursts;
mod checkers;
mod dice;
mod effect;
mod expectations;
mod failure;
mod fault;
mod history;
mod hooks;
mod hostile;
mod ids;
mod invariants;
mod machine;
mod network;
mod operator;
mod patience;
mod person;
mod play;
mod power;
mod prepare;
mod probe;
mod replay;
mod restore;
mod run;
mod shell;
mod shrink;
mod sim;
mod stand_ins;
mod state;
mod stubs;
mod summary;
mod sweep;
mod task;
mod timeline;
mod unfinished;
mod workspaces;
mod world;

pub use rhizo_schemas::scenario::FaultKind;

pub use self::{
    effect::Effect,
    failure::Failure,
    fault::Fault,
    prepare::check,
    replay::stubs as recorded_stubs,
    run::{Run, Violation},
    sim::{Adapters, Sim, expect_script, is_built_in, new},
    stubs::{ModelStub, ToolStub, model_of_file},
    summary::Sweep,
    sweep::explain,
    task::{SimTask, stand_in_task},
    timeline::{TimelineLine, TimelineMark, marked_timeline},
};
