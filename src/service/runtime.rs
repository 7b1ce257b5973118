//! The tokio runtime of a command, and the signals that stop it.

use std::io;

use rhizo_schemas::{Error, ErrorCode};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{Signal, SignalKind, signal};

/// The most that macOS allows.
const MAX_DESCRIPTORS: u64 = 10_240;

/// Ctrl-C, or a supervisor's `SIGTERM`.
pub(crate) struct Interrupts([Signal; 2]);

impl Interrupts {
    pub(crate) fn listen() -> Result<Self, Error> {
        let [interrupt, terminate] =
            [SignalKind::interrupt(), SignalKind::terminate()].map(|kind| signal(kind).map_err(cannot_start));
        Ok(Self([interrupt?, terminate?]))
    }

    pub(crate) async fn next(&mut self) {
        futures_util::future::select_all(self.0.iter_mut().map(|signal| Box::pin(signal.recv()))).await;
    }
}

fn cannot_start(error: io::Error) -> Error {
    Error::new(ErrorCode::Stopped, format!("the runtime cannot start: {error}"))
}

/// Each waiting client takes one, and the usual soft limit is 1,024, or on macOS 256.
fn allow_more_descriptors() {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let wanted = maximum.map_or(MAX_DESCRIPTORS, |most| most.min(MAX_DESCRIPTORS));
    if current.is_some_and(|current| current < wanted) {
        // Without them, clients take turns.
        let _ = setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), maximum });
    }
}

pub(crate) fn block_on<T>(command: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
    allow_more_descriptors();
    let runtime = tokio::runtime::Runtime::new().map_err(cannot_start)?;
    let status = runtime.block_on(command);
    // A tool that ignores its cancel signal must not keep the process alive.
    runtime.shutdown_background();
    status
}
