//! Built-in modules that touch the machine.

pub(crate) mod files;
#[cfg(feature = "http")]
pub(crate) mod http;
mod page;
#[cfg(feature = "images")]
pub(crate) mod picture;
