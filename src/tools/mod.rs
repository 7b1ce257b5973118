//! Built-in modules that touch the machine.

pub(crate) mod files;
