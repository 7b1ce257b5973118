//! One process runs a project's node. Any other reads the ledger itself, and asks that process for changes.
//!
//! What this module exports is the service's client, for the command line and the dashboard. It prints nothing.

mod anchor;
mod api_port;
mod background;
mod client;
mod connection;
mod daemon;
mod joining;
mod mcp;
mod overview;
mod reload;
mod runtime;
mod server;
mod terms;
mod watcher;

pub(crate) use rhizo_ledger::{
    Denial,
    commands::{Decide, Presence},
};
pub(crate) use rhizo_schemas::{Doing, Live, OpenResponse};

pub(crate) use self::{
    background::{detach, run_in_background, start_service},
    client::{Client, greet},
    connection::{Connection, Errand, errand, gc},
    daemon::{USUAL_GRACE, down, prepare, serve},
    joining::join,
    mcp::{relay_mcp, serve_mcp},
    overview::{NodeProcess, Overview, cost},
    runtime::{Interrupts, block_on},
    watcher::Watcher,
};
pub(crate) use crate::{
    control::{Hello, NewTask, Request, Role, Started, Work},
    network::OUTDATED,
};
