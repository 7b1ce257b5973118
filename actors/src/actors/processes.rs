//! The Processes actor: holds one session's background processes, and tells it of each that ends by itself.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use futures_util::future::join_all;
use rhizo_ledger::commands::{Log, ProcessEnded, ProcessStarted};
use rhizo_schemas::{Error, TaskId, fleet::Span};

use super::supervision::{Cx, Role};
use crate::{
    ports::{ActorKind, Exit},
    session::processes::{Background, ProcessesMsg, output_event},
};

/// A process that has ended can be polled for this long, unless so many have ended since.
const KEPT_FOR: Duration = Duration::from_secs(10 * 60);
const MAX_KEPT: usize = 32;

const NOTE_TAIL_BYTES: usize = 1024;

/// What a model is told of a process that has ended by itself.
fn note(background: &Background, Exit { code, timed_out }: Exit) -> String {
    let took = Span(Duration::from_millis(background.began.elapsed().as_millis() as u64));
    let how = if timed_out { "reached its timeout" } else { "exited" };
    let mut note =
        format!("Note from Rhizo: your background process {} {how} with code {code} after {took}.", background.handle);
    for (name, tail) in ["stdout", "stderr"].into_iter().zip(background.process.tails(NOTE_TAIL_BYTES)) {
        // Each line is quoted, so that none can pass for Rhizo's own.
        let lines: String =
            tail.text.lines().filter(|line| !line.trim().is_empty()).map(|line| format!("\n> {line}")).collect();
        if !lines.is_empty() {
            note += &format!("\n{} {name}:{lines}", if tail.truncated { "The end of its" } else { "Its" });
        }
    }
    note
}

pub(super) struct Processes {
    root: TaskId,
    task: TaskId,
    running: Vec<Arc<Background>>,
    ended: VecDeque<Arc<Background>>,
}

impl Processes {
    pub(super) fn new(root: TaskId, task: TaskId) -> Self {
        Self { root, task, running: Vec::new(), ended: VecDeque::new() }
    }

    fn end(&mut self, cx: &mut Cx<ProcessesMsg>, background: Arc<Background>, exit: Exit) {
        let Self { root, task, .. } = *self;
        let handle = background.handle.clone();
        let note = if background.was_killed() { None } else { Some(cx.env.redactor().text(note(&background, exit))) };
        cx.after(KEPT_FOR, ProcessesMsg::Forget(handle.clone()));
        let event = output_event(&cx.env, background.call.as_deref(), &handle, Some(exit.code), &*background.process);
        cx.env.submit(Log { about: Some((root, task)), event });
        cx.env.submit(ProcessEnded { root, task, handle, exit_code: exit.code, note });
        background.settled.cancel();
        self.running.retain(|other| other.handle != background.handle);
        self.ended.push_back(background);
        self.ended.drain(..self.ended.len().saturating_sub(MAX_KEPT));
    }
}

impl Role for Processes {
    type Msg = ProcessesMsg;
    const KIND: ActorKind = ActorKind::Processes;

    async fn handle(&mut self, cx: &mut Cx<ProcessesMsg>, message: ProcessesMsg) -> Result<(), Error> {
        match message {
            ProcessesMsg::Adopt(background, reply) => {
                cx.env.submit(ProcessStarted { root: self.root, task: self.task, handle: background.handle.clone() });
                self.running.push(background.clone());
                let listed = background.call.clone().map(|call| cx.env.board.list_call(self.root, self.task, call));
                cx.then(async move {
                    let exit = background.process.ended().await;
                    drop(listed);
                    ProcessesMsg::Ended(background, exit)
                });
                let _ = reply.send(());
            }
            ProcessesMsg::Find(handle, reply) => {
                let _ = reply.send(
                    self.running.iter().chain(&self.ended).find(|background| background.handle == handle).cloned(),
                );
            }
            ProcessesMsg::CountRunning(reply) => drop(reply.send(self.running.len())),
            ProcessesMsg::Ended(background, exit) => self.end(cx, background, exit),
            ProcessesMsg::Forget(handle) => self.ended.retain(|background| background.handle != handle),
            ProcessesMsg::Close(reply) => {
                let running = self.running.clone();
                cx.background(async move {
                    join_all(running.iter().map(|background| background.kill())).await;
                    let _ = reply.send(());
                });
            }
        }
        Ok(())
    }
}
