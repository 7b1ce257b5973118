//! Built-in modules that touch the machine.

pub(crate) mod files;
#[cfg(feature = "shell")]
pub(crate) mod git_environment;
#[cfg(any(feature = "http", feature = "shell"))]
pub(crate) mod hosts;
#[cfg(feature = "http")]
pub(crate) mod http;
mod overlay;
mod page;
#[cfg(feature = "images")]
pub(crate) mod picture;
pub(crate) mod policy;
mod repository;
mod scope;
#[cfg(feature = "shell")]
pub(crate) mod shell;
mod turns;
pub(crate) mod walk;
pub(crate) mod workspace;
