//! What a [`Tool`](crate::Tool) needs to do all that the built-in ones do, and the catalogue in which agents find it.
//!
//! | to | use |
//! |---|---|
//! | ask a person about some calls only | [`Tool::approval_policy`](crate::Tool::approval_policy) and [`ApprovalNeed`] |
//! | keep state for a session, or across a restart | [`CallContext::session_state`](crate::CallContext::session_state), [`remember`](crate::CallContext::remember) |
//! | tell a model where it works | [`Module::briefing`](crate::Module::briefing) and [`Workplace`] |
//! | find a module's tools at run time | [`Module::sourced`](crate::Module::sourced) and [`ToolSource`] |
//! | leave a process running, under the session's registry | [`Process`] |

pub use rhizo_actors::{
    ApprovalNeed, Catalog, Item, ListInput, Listing, Page, SearchInput, ToolSource, Workplace,
    ports::{Checkout, Exit, Leased, Process, Tail},
};
