//! A command's time with a node: starting tasks there, showing them, and hearing the person meanwhile.

use std::rc::Rc;

use futures_util::{FutureExt, future::LocalBoxFuture};
use tokio::time::{Instant, sleep_until, timeout};

use super::{
    attend::{Attendant, Wish},
    node::{warn_of_outdated, warning_of_outdated},
    output,
    progress::{Progress, REFRESH},
    terminal::{Keyboard, screen},
};
use crate::{
    Error, ErrorCode, Project, Records, TaskId, TaskReport,
    project::LoadOptions,
    service::{Connection, Denial, Hello, Interrupts, Presence, Request, Role, Work},
    text::{clip, one_line},
};

pub(super) struct Sitting<'a> {
    pub(super) project: &'a Project,
    pub(super) options: &'a LoadOptions,
    pub(super) connection: Rc<Connection>,
    pub(super) records: Records,
    pub(super) attendant: Attendant,
    interrupts: Interrupts,
}

/// A root task that is being shown.
pub(super) struct Followed {
    pub(super) task: TaskId,
    pub(super) progress: Progress,
    ended: LocalBoxFuture<'static, Result<TaskReport, Error>>,
    next_look: Instant,
}

pub(super) enum Happening {
    /// The task has ended, with the notes that it left behind.
    Ended(TaskReport),
    /// The node has stopped under the task.
    Halted(Error),
    Said(String),
    /// Escape.
    Interrupted,
    /// Ctrl-D, while no approval is shown.
    InputEnded,
    /// Ctrl-C, or a signal.
    Left,
}

impl<'a> Sitting<'a> {
    /// `presence` is what `--approvals` says.
    pub(super) async fn open(
        project: &'a Project,
        options: &'a LoadOptions,
        presence: Option<Presence>,
    ) -> Result<Self, Error> {
        let connection = Rc::new(Connection::open(project, options, Role::Run).await?);
        let interrupts = Interrupts::listen()?;
        let records = connection.records(project)?;
        let attendant = Attendant::new(presence, connection.is_service());
        Ok(Self { project, options, connection, records, attendant, interrupts })
    }

    pub(super) async fn hello(&self) -> Result<Hello, Error> {
        self.connection.ask(Request::Hello).await
    }

    /// Finds a node again if the process that had it has gone.
    pub(super) async fn reconnect(&mut self) -> Result<(), Error> {
        if self.connection.other_process().is_some() && self.hello().await.is_err() {
            // The settings may ask for trust.
            self.attendant.stop_listening();
            self.use_connection(Connection::open(self.project, self.options, Role::Run).await?)?;
        }
        Ok(())
    }

    fn use_connection(&mut self, connection: Connection) -> Result<(), Error> {
        self.records = connection.records(self.project)?;
        self.connection = Rc::new(connection);
        Ok(())
    }

    /// Starts work, and begins to follow its task.
    pub(super) async fn start(&self, mut work: Work) -> Result<Followed, Error> {
        if let Work::Task(request) = &mut work {
            request.options.never_asks = self.attendant.presence == Presence::NeverAsk;
        }
        let known = self.records.last_event()?;
        let started = self.connection.start(work, self.options).await;
        if started.as_ref().is_err_and(|error| error.code == ErrorCode::UnknownAgent) {
            warn_of_outdated(&self.connection).await;
        }
        let task = started?.task();
        let progress = Progress::new(self.project, task, known);
        Ok(Followed { task, progress, ended: self.end_of(task), next_look: Instant::now() + REFRESH })
    }

    /// Waits for the task, and for the notes that it leaves behind.
    fn end_of(&self, task: TaskId) -> LocalBoxFuture<'static, Result<TaskReport, Error>> {
        let connection = self.connection.clone();
        let presence = self.attendant.presence;
        async move {
            let ended = async {
                connection.ask::<()>(Request::Attend(task, presence)).await?;
                connection.ask::<TaskReport>(Request::Outcome(task)).await?;
                connection.ask::<()>(Request::Quiet(task)).await?;
                // The notes may have added to its usage.
                connection.ask(Request::Outcome(task)).await
            };
            warning_of_outdated(&connection, ended).await
        }
        .boxed_local()
    }

    /// Shows the task until something happens that the caller must act on.
    pub(super) async fn next(&mut self, followed: &mut Followed) -> Happening {
        loop {
            let wish = tokio::select! {
                biased;
                ended = &mut followed.ended => match self.survive(ended, followed).await {
                    Some(end) => return end,
                    None => Wish::Redraw,
                },
                () = self.interrupts.next() => Wish::Leave,
                wish = self.attendant.next() => wish,
                () = async { sleep_until(followed.next_look).await; followed.progress.news().await } => {
                    self.look(followed);
                    Wish::Redraw
                }
            };
            match wish {
                Wish::Say(text) => return Happening::Said(text),
                Wish::Interrupt => return Happening::Interrupted,
                Wish::Leave => return Happening::Left,
                Wish::EndInput => return Happening::InputEnded,
                Wish::Decide(decide) => {
                    // It may have been answered elsewhere in the same moment.
                    if let Err(error) = self.connection.ask::<()>(Request::Decide(decide)).await {
                        output::warn(&error.message);
                    }
                }
                Wish::Redraw => {}
            }
            self.draw(followed);
        }
    }

    /// What an end comes to, or `None` if another command's node has stopped and this one goes on with the task.
    async fn survive(&mut self, ended: Result<TaskReport, Error>, followed: &mut Followed) -> Option<Happening> {
        let error = match ended {
            Ok(report) => return Some(Happening::Ended(report)),
            Err(error) => error,
        };
        if self.connection.other_process().is_none() || self.connection.is_service() {
            return Some(Happening::Halted(error));
        }
        self.attendant.stop_listening();
        let taken = Connection::take_over(self.project, self.options, followed.task, Role::Run).await;
        if let Err(error) = taken.and_then(|connection| self.use_connection(connection)) {
            return Some(Happening::Halted(error));
        }
        followed.ended = self.end_of(followed.task);
        None
    }

    /// Nothing is printed while an approval is shown, so that its review stays beside its prompt.
    fn look(&mut self, followed: &mut Followed) {
        if !self.attendant.is_prompting() {
            followed.progress.update(&self.records);
        }
        if self.attendant.hint.is_none()
            && let Some(agent) = followed.progress.model_at_work()
        {
            self.attendant.hint = Some(format!("Type to steer {agent}. Ctrl-C pauses."));
        }
        if self.attendant.hint.is_some() {
            self.attendant.listen(Keyboard::take_afresh);
        }
        self.attendant.look(&self.records, followed.task);
        followed.next_look = Instant::now() + REFRESH;
    }

    fn draw(&self, followed: &Followed) {
        let typing = self.attendant.lines();
        let work = if self.attendant.is_prompting() { Vec::new() } else { followed.progress.lines(typing.len()) };
        screen::draw(&[work, typing].concat());
    }

    /// Pauses a task on this process's node, and waits for its running calls, which leaving would cut off.
    pub(super) async fn let_calls_end(&mut self, followed: &mut Followed) {
        if self.connection.other_process().is_some()
            || self.connection.ask::<()>(Request::Pause(followed.task)).await.is_err()
        {
            return;
        }
        self.attendant.stop_prompting();
        self.attendant.stop_listening();
        if followed.progress.has_running_calls() {
            output::say("Waiting for the commands that are running. Ctrl-C cuts them off.");
        }
        while followed.progress.has_running_calls() && timeout(REFRESH, self.interrupts.next()).await.is_err() {
            followed.progress.update(&self.records);
            self.draw(followed);
        }
    }

    /// Waits for a line while no task is open. `None` means that the person has left.
    pub(super) async fn read_line(&mut self) -> Option<String> {
        while self.attendant.listen(Keyboard::take) {
            screen::draw(&self.attendant.lines());
            let wish = tokio::select! {
                () = self.interrupts.next() => Wish::Leave,
                wish = self.attendant.next() => wish,
            };
            match wish {
                Wish::Say(text) => return Some(text),
                Wish::Leave | Wish::EndInput => break,
                _ => {}
            }
        }
        None
    }

    /// Gives a task's model a note. Returns false if the task has ended.
    pub(super) async fn steer(&self, task: TaskId, text: &str) -> Result<bool, Error> {
        self.connection.ask(Request::Steer(task, text.into())).await
    }

    /// Warns of the calls that were denied since nobody could be asked, and returns them.
    pub(super) async fn denials(&self, task: TaskId) -> Vec<Denial> {
        let denied: Vec<Denial> = self.connection.ask(Request::Denied(task)).await.unwrap_or_default();
        for Denial { chain, operation, summary, .. } in &denied {
            let call = format!("{}: {operation} {}", chain.join(" → "), clip(summary, 300));
            output::warn(&format!("denied, since nobody can be asked (see --approvals): {}", one_line(&call)));
        }
        denied
    }

    /// Waits for the commands that have joined this process's node, and stops that.
    pub(super) async fn finish(mut self) -> Result<(), Error> {
        self.attendant.stop_listening();
        self.connection.finish(&mut self.interrupts).await
    }

    /// Stops this process's node at once. Those who have joined it take over.
    pub(super) async fn leave(mut self) {
        self.attendant.stop_listening();
        // Why the task has not ended is told already.
        let _ = self.connection.leave(&mut self.interrupts).await;
    }
}
