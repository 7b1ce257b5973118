//! Extensions on disk: packages, the user's installed revisions, and each project's activations.

pub(crate) mod activation;
pub(crate) mod install_tool;
pub(crate) mod package;
pub(crate) mod registry;
