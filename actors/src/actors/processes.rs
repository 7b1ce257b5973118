//! The Processes actor: holds one session's background processes, and tells it of each that ends by itself.

use std::{
    collections::VecDeque,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use futures_util::future::join_all;
use rhizo_schemas::{Error, EventKind, TaskId, fleet::Span, text::clip};
use tokio::{sync::oneshot, time::Instant};
use tokio_util::sync::CancellationToken;

use super::supervision::{Cx, Role};
use crate::{
    env::Env,
    ports::{ActorKind, Exit, Process},
};

/// A process that has ended can be polled for this long, unless so many have ended since.
const KEPT_FOR: Duration = Duration::from_secs(10 * 60);
const MAX_KEPT: usize = 32;

const NOTE_TAIL_BYTES: usize = 1024;

const LOGGED_TAIL_BYTES: usize = 2048;

/// Logs the end of what a process wrote.
pub(crate) fn log_output(
    env: &Env,
    (root, task): (TaskId, TaskId),
    command: &str,
    exit_code: i32,
    process: &dyn Process,
) {
    let redactor = env.redactor();
    // Masked before it is cut, so that no part of a secret is left.
    let [stdout, stderr] = process.tails(4 * LOGGED_TAIL_BYTES).map(|tail| {
        let text = redactor.text(tail.text);
        text[text.ceil_char_boundary(text.len().saturating_sub(LOGGED_TAIL_BYTES))..].to_owned()
    });
    let command = clip(&redactor.text(command.into()), 500).into_owned();
    env.submit(move |tx| tx.log(root, task, EventKind::ProcessOutput { command, exit_code, stdout, stderr }));
}

pub(crate) struct Held {
    pub(crate) handle: String,
    pub(crate) process: Box<dyn Process>,
    /// Cancelled once its end, with any note, is on its way to the ledger.
    pub(crate) settled: CancellationToken,
    began: Instant,
    killed: AtomicBool,
}

impl Held {
    pub(crate) async fn kill(&self) {
        self.killed.store(true, Ordering::Relaxed);
        self.process.kill().await;
    }

    fn note(&self, Exit { code, timed_out }: Exit) -> String {
        let took = Span(Duration::from_millis(self.began.elapsed().as_millis() as u64));
        let how = if timed_out { "reached its timeout" } else { "exited" };
        let mut note =
            format!("Note from Rhizo: your background process {} {how} with code {code} after {took}.", self.handle);
        for (name, tail) in ["stdout", "stderr"].into_iter().zip(self.process.tails(NOTE_TAIL_BYTES)) {
            // Each line is quoted, so that none can pass for Rhizo's own.
            let lines: String =
                tail.text.lines().filter(|line| !line.trim().is_empty()).map(|line| format!("\n> {line}")).collect();
            if !lines.is_empty() {
                note += &format!("\n{} {name}:{lines}", if tail.truncated { "The end of its" } else { "Its" });
            }
        }
        note
    }
}

pub(crate) enum ProcessesMsg {
    Adopt(String, Box<dyn Process>, oneshot::Sender<()>),
    Find(String, oneshot::Sender<Option<Arc<Held>>>),
    CountRunning(oneshot::Sender<usize>),
    Ended(Arc<Held>, Exit),
    Forget(String),
    /// Kills all that run, and replies when they are gone.
    Close(oneshot::Sender<()>),
}

pub(crate) struct Processes {
    root: TaskId,
    task: TaskId,
    running: Vec<Arc<Held>>,
    ended: VecDeque<Arc<Held>>,
}

impl Processes {
    pub(crate) fn new(root: TaskId, task: TaskId) -> Self {
        Self { root, task, running: Vec::new(), ended: VecDeque::new() }
    }

    fn end(&mut self, cx: &mut Cx<ProcessesMsg>, held: Arc<Held>, exit: Exit) {
        let (root, task, handle) = (self.root, self.task, held.handle.clone());
        let note = (!held.killed.load(Ordering::Relaxed)).then(|| cx.env.redactor().text(held.note(exit)));
        cx.after(KEPT_FOR, ProcessesMsg::Forget(handle.clone()));
        log_output(&cx.env, (root, task), &handle, exit.code, &*held.process);
        cx.env.submit(move |tx| {
            if !tx.drop_process(task, &handle)? {
                return Ok(());
            }
            note.iter().try_for_each(|note| tx.store_notice(task, note))?;
            tx.log(root, task, EventKind::ProcessEnded { handle, exit_code: note.map(|_| exit.code) })
        });
        held.settled.cancel();
        self.running.retain(|other| other.handle != held.handle);
        self.ended.push_back(held);
        self.ended.drain(..self.ended.len().saturating_sub(MAX_KEPT));
    }
}

impl Role for Processes {
    type Msg = ProcessesMsg;
    const KIND: ActorKind = ActorKind::Processes;

    async fn handle(&mut self, cx: &mut Cx<ProcessesMsg>, message: ProcessesMsg) -> Result<(), Error> {
        let (root, task) = (self.root, self.task);
        match message {
            ProcessesMsg::Adopt(handle, process, reply) => {
                let (began, killed) = (Instant::now(), AtomicBool::new(false));
                let held = Arc::new(Held {
                    handle: handle.clone(),
                    process,
                    settled: CancellationToken::new(),
                    began,
                    killed,
                });
                cx.env.submit(move |tx| {
                    tx.store_process(task, &handle)?;
                    tx.log(root, task, EventKind::ProcessStarted { handle })
                });
                self.running.push(held.clone());
                cx.then(async move {
                    let exit = held.process.ended().await;
                    ProcessesMsg::Ended(held, exit)
                });
                let _ = reply.send(());
            }
            ProcessesMsg::Find(handle, reply) => {
                let _ = reply.send(self.running.iter().chain(&self.ended).find(|held| held.handle == handle).cloned());
            }
            ProcessesMsg::CountRunning(reply) => drop(reply.send(self.running.len())),
            ProcessesMsg::Ended(held, exit) => self.end(cx, held, exit),
            ProcessesMsg::Forget(handle) => self.ended.retain(|held| held.handle != handle),
            ProcessesMsg::Close(reply) => {
                let running = self.running.clone();
                cx.background(async move {
                    join_all(running.iter().map(|held| held.kill())).await;
                    let _ = reply.send(());
                });
            }
        }
        Ok(())
    }
}
