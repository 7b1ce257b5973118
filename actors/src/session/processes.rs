//! A session's way to its background processes, which its Processes actor holds.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use ractor::ActorRef;
use rhizo_ledger::commands::IsProcessLost;
use rhizo_schemas::{Error, ErrorCode, EventKind, text::clip};
use tokio::{
    sync::{OnceCell, oneshot},
    time::Instant,
};
use tokio_util::sync::CancellationToken;

use super::{Session, SessionMsg};
use crate::{
    live::RunningCall,
    ports::{Exit, Process},
    runtime::Env,
};

const MAX_RUNNING: usize = 32;
const LOGGED_TAIL_BYTES: usize = 2048;

/// The code that a shell gives a command which `SIGTERM` has ended.
const TERMINATED: i32 = 143;

pub(crate) enum ProcessesMsg {
    Adopt(Arc<Background>, oneshot::Sender<()>),
    Find(String, oneshot::Sender<Option<Arc<Background>>>),
    CountRunning(oneshot::Sender<usize>),
    Ended(Arc<Background>, Exit),
    Forget(String),
    /// Kills all that run, and replies when they are gone.
    Close(oneshot::Sender<()>),
}

/// A process that a session has put in the background.
pub(crate) struct Background {
    pub(crate) handle: String,
    pub(crate) process: Box<dyn Process>,
    /// The call that started the process, which goes on showing its output.
    pub(crate) call: Option<Arc<RunningCall>>,
    /// Cancelled once the process's end, with any note, is on its way to the ledger.
    pub(crate) settled: CancellationToken,
    pub(crate) began: Instant,
    killed: AtomicBool,
}

impl Background {
    pub(crate) async fn kill(&self) {
        self.killed.store(true, Ordering::Relaxed);
        self.process.kill().await;
    }

    pub(crate) fn was_killed(&self) -> bool {
        self.killed.load(Ordering::Relaxed)
    }

    /// How the process has ended, unless it is running.
    pub(crate) async fn exit(&self) -> Option<Exit> {
        if self.settled.is_cancelled() { Some(self.process.ended().await) } else { None }
    }
}

#[derive(Default)]
pub(super) struct ProcessesLink {
    /// Started for the first background process.
    actor: OnceCell<ActorRef<ProcessesMsg>>,
    /// Held until a new process counts, so that calls side by side cannot all take the last place.
    starting: tokio::sync::Mutex<()>,
}

impl ProcessesLink {
    pub(super) fn has_started(&self) -> bool {
        self.actor.initialized()
    }
}

pub(super) async fn adopt(
    session: &Session,
    handle: String,
    call: Option<Arc<RunningCall>>,
    start: impl Future<Output = Result<Box<dyn Process>, Error>>,
) -> Result<(), Error> {
    let _starting = session.processes.starting.lock().await;
    if ask(session, ProcessesMsg::CountRunning).await >= MAX_RUNNING {
        let message = format!("this task has {MAX_RUNNING} processes running; kill one, or wait for one to end");
        return Err(Error::new(ErrorCode::CallLimit, message).ran(false));
    }
    let process = start.await?;
    let settled = CancellationToken::new();
    let background =
        Background { handle, process, call, settled, began: Instant::now(), killed: AtomicBool::new(false) };
    ask(session, |reply| ProcessesMsg::Adopt(Arc::new(background), reply)).await;
    Ok(())
}

pub(crate) async fn find(session: &Session, handle: String) -> Result<Arc<Background>, Error> {
    if let Some(found) = ask(session, |reply| ProcessesMsg::Find(handle.clone(), reply)).await {
        return Ok(found);
    }
    let shown = clip(&handle, 80).into_owned();
    let error = if session.env.query(IsProcessLost { task: session.job.task(), handle }).await? {
        Error::failed(format!("a restart ended the process {shown}, and its output is gone"))
    } else {
        let message = format!("this task has no process `{shown}`; one that has ended is kept for 10 minutes");
        Error::new(ErrorCode::InvalidInput, message)
    };
    Err(error.ran(false))
}

/// Kills the session's processes, and returns when they are gone.
pub(crate) async fn close(session: &Session) {
    if session.processes.actor.initialized() {
        ask(session, ProcessesMsg::Close).await;
    }
}

/// The event that logs what a process wrote. One that is being stopped has no exit code.
pub(crate) fn output_event(
    env: &Env,
    call: Option<&RunningCall>,
    command: &str,
    exit_code: Option<i32>,
    process: &dyn Process,
) -> EventKind {
    let redactor = env.redactor();
    // Masked before it is cut, so that no part of a secret is left.
    let [stdout, stderr] = process.tails(4 * LOGGED_TAIL_BYTES).map(|tail| {
        let text = redactor.text(tail.text);
        text[text.ceil_char_boundary(text.len().saturating_sub(LOGGED_TAIL_BYTES))..].to_owned()
    });
    let command = clip(&redactor.text(command.into()), 500).into_owned();
    EventKind::ProcessOutput {
        command,
        exit_code: exit_code.unwrap_or(TERMINATED),
        stdout,
        stderr,
        output: call.map(|call| call.whole_output(&redactor)).unwrap_or_default(),
        stopped: exit_code.is_none(),
        model_call: call.and_then(|call| call.model_call.clone()),
    }
}

async fn ask<T>(session: &Session, request: impl FnOnce(oneshot::Sender<T>) -> ProcessesMsg) -> T {
    let start = || {
        let (reply, started) = oneshot::channel();
        let _ = session.actor.cast(SessionMsg::StartProcesses(session.job.row.root, reply));
        answer_of(started)
    };
    let actor = session.processes.actor.get_or_init(start).await;
    let (reply, answer) = oneshot::channel();
    let _ = actor.cast(request(reply));
    answer_of(answer).await
}

/// Never returns if the actor is down: its session is then going down too, and will be resumed.
async fn answer_of<T>(answer: oneshot::Receiver<T>) -> T {
    match answer.await {
        Ok(answer) => answer,
        Err(_) => std::future::pending().await,
    }
}
