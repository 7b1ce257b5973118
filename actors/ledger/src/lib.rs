//! A node's durable state, and every change to it.
//!
//! A [`Command`] goes into a [`Batch`], which is one SQLite transaction. Only [`Batch::commit`] gives out the
//! commands' answers and their [`Effect`]s, so nothing can act on a change that is not on disk. A [`Reader`] reads a
//! ledger without running it.
//!
//! Nothing here knows of tokio, of an actor or of the clock. Programs should depend on `rhizo`, which re-exports the
//! stable part; the rest of this crate may change in any release.

#![allow(missing_docs, reason = "an inner crate, where a field whose name says it all needs no comment")]

mod batch;
mod command;
pub mod commands;
pub mod defects;
mod effect;
mod job;
#[warn(missing_docs)]
pub mod queries;
pub mod rules;
mod settings;
mod store;
mod tables;

pub use self::{
    batch::{Batch, Committed, Ledger, Moment},
    command::{Answer, Command, Query, Request, Unsynced},
    effect::Effect,
    job::{Job, JobRef, JobRow, Rest, Shutdown, UndoCall, WorkspaceSpec},
    queries::Reader,
    settings::{Entropy, FleetSettings, ScheduledTask, Settings, Template, TemplateKind},
    store::{Store, storage_error},
    tables::{Denial, MAX_STEP_BACK, Notification, Origin, Rollback, StoredRetries, Waiting, WorkspaceLease},
};
