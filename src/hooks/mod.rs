//! What a fleet file's hooks run: a command, or a POST to a URL.

mod command;
mod url;

pub(crate) use self::{command::CommandHook, url::UrlHook};

/// How much of what a hook answers is read.
const MAX_ANSWER_BYTES: usize = 64 * 1024;
