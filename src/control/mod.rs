//! The control socket: how another process asks the one that runs a node. Nothing here knows what answers it.

mod listener;
mod protocol;

#[cfg(feature = "cli")]
pub(crate) use self::protocol::LaunchTerms;
#[cfg(feature = "cli")]
pub(crate) use self::protocol::{ASK_AGAIN, SOCKET, receive, send};
pub(crate) use self::{
    listener::listen,
    protocol::{Hello, NewTask, Request, Role, Started, Work},
};
