//! One process owns a project's ledger. Any other reads the ledger itself, and asks that one for changes.

mod anchor;
pub(super) mod background;
mod host;
mod launch;
mod owner;
mod reload;
mod request;
pub(super) mod up;

pub(super) use self::{
    launch::{Launch, Wishes},
    owner::{Guest, Owner, greet},
    request::{Hello, Order, Request, Role, Started, Work},
};
