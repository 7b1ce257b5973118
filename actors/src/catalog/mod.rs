//! The catalogue: which operations a node has, who may see them, and how they are found and declared.

mod declare;
mod discovery;
mod library;
mod rank;
mod revision;

pub use self::discovery::{Catalog, Item, ListInput, Page, SearchInput};
pub(crate) use self::{
    library::{Library, Snapshot, Warn},
    revision::Operation,
};
