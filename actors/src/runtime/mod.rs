//! What all the actors of one node share: its settings, its ports, the way to its ledger, and each other's addresses.

mod active_fleet;
mod address;
mod clock;
mod delta;
mod env;
mod messages;
mod providers;
mod queue;
mod registry;
pub(crate) mod script_memory;
mod signals;
mod slot;
mod start_gate;
mod writer;

pub(crate) use self::{
    active_fleet::ActiveFleet,
    address::{Address, Reply, kill_children},
    clock::SteadyClock,
    delta::TextSoFar,
    env::{Env, Ports},
    messages::{Child, Committed, MailboxMsg, NodeMsg, RouterMsg},
    providers::{Meter, Providers},
    registry::{Registry, Turn, Turns},
    slot::Slot,
    start_gate::{StartGate, StartPermit},
    writer::{Flush, Writer},
};
pub use self::{
    delta::{Delta, DeltaKind},
    env::OnCall,
};
