//! What every actor shares: how it is spawned, how it crashes, and when it is restarted.

use std::{collections::VecDeque, marker::PhantomData, panic::AssertUnwindSafe, sync::Arc, time::Duration};

use futures_util::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use ractor::{Actor, ActorCell, ActorId, ActorProcessingErr, ActorRef, SupervisionEvent};
use rhizo_schemas::{Error, ErrorCode};
use tokio::{
    sync::mpsc,
    time::{Instant, sleep},
};
use tokio_util::sync::CancellationToken;

use crate::{
    ports::{ActorKind, INJECTED},
    runtime::{Env, kill_children},
    sync::panic_message,
};

/// One actor's state and behaviour. An `Err` or a panic crashes it, and its children with it.
pub(crate) trait Role: Send + Sized + 'static {
    type Msg: Send + 'static;
    const KIND: ActorKind;

    fn start(&mut self, _cx: &mut Cx<Self::Msg>) -> impl Future<Output = Result<(), Error>> + Send {
        async { Ok(()) }
    }

    fn handle(&mut self, cx: &mut Cx<Self::Msg>, message: Self::Msg) -> impl Future<Output = Result<(), Error>> + Send;

    /// A child has stopped: by choice, or with the reason for its crash.
    fn child_ended(
        &mut self,
        _cx: &mut Cx<Self::Msg>,
        _child: ActorId,
        _crash: Option<String>,
    ) -> impl Future<Output = Result<(), Error>> + Send {
        async { Ok(()) }
    }
}

/// An actor's means of acting.
pub(crate) struct Cx<M> {
    pub(crate) env: Arc<Env>,
    pub(crate) me: ActorRef<M>,
    /// Cancelled when it or an actor above it crashes, or the node halts. A kill takes a moment to arrive, and this none.
    doomed: CancellationToken,
    background: Option<mpsc::UnboundedSender<BoxFuture<'static, ()>>>,
}

impl<M: Send + 'static> Cx<M> {
    pub(crate) async fn spawn<R: Role>(&self, role: R) -> Result<ActorRef<R::Msg>, Error> {
        let arguments = (role, self.env.clone(), self.doomed.child_token());
        let spawned = Actor::spawn_linked(None, Shell(PhantomData), arguments, self.me.get_cell()).await;
        spawned.map(|(actor, _)| actor).map_err(|_| self.env.stopped())
    }

    /// Runs slow work beside the handler. It starts in the order given, and ends with the actor.
    pub(crate) fn background(&mut self, work: impl Future<Output = ()> + Send + 'static) {
        let queue = self.background.get_or_insert_with(|| {
            let (queue, arrivals) = mpsc::unbounded_channel();
            let env = self.env.clone();
            let me = self.me.get_cell();
            let doomed = self.doomed.clone();
            tokio::spawn(async move {
                if let Err(panic) = AssertUnwindSafe(drive(&doomed, arrivals)).catch_unwind().await {
                    doomed.cancel();
                    crash(&env, &me, panic_message(&*panic));
                }
            });
            queue
        });
        let _ = queue.send(work.boxed());
    }

    /// Sends itself what `work` gives.
    pub(crate) fn then(&mut self, work: impl Future<Output = M> + Send + 'static) {
        let me = self.me.clone();
        self.background(async move { drop(me.cast(work.await)) });
    }

    pub(crate) fn after(&mut self, delay: Duration, message: M) {
        self.then(sleep(delay).map(|()| message));
    }

    /// Ends the actor by choice.
    pub(crate) fn stop(&self) {
        kill_children(&self.me);
        self.me.stop(None);
    }
}

async fn drive(doomed: &CancellationToken, mut arrivals: mpsc::UnboundedReceiver<BoxFuture<'static, ()>>) {
    let mut running = FuturesUnordered::new();
    let mut doomed = std::pin::pin!(doomed.cancelled());
    loop {
        tokio::select! {
            biased;
            () = &mut doomed => return,
            work = arrivals.recv() => match work {
                Some(work) => running.push(work),
                None => return,
            },
            Some(()) = running.next() => {}
        }
    }
}

/// Starts the root of the tree.
pub(crate) async fn spawn_root<R: Role>(env: &Arc<Env>, role: R) -> Result<ActorRef<R::Msg>, Error> {
    let spawned = Actor::spawn(None, Shell(PhantomData), (role, env.clone(), env.halted.child_token())).await;
    spawned.map(|(actor, _)| actor).map_err(|_| env.stopped())
}

/// Adapts a [`Role`] to ractor.
struct Shell<R>(PhantomData<fn() -> R>);

impl<R: Role> Actor for Shell<R> {
    type Msg = R::Msg;
    type State = (R, Cx<R::Msg>);
    type Arguments = (R, Arc<Env>, CancellationToken);

    async fn pre_start(
        &self,
        me: ActorRef<R::Msg>,
        (role, env, doomed): Self::Arguments,
    ) -> Result<Self::State, ActorProcessingErr> {
        Ok((role, Cx { env, me, doomed, background: None }))
    }

    async fn post_start(&self, me: ActorRef<R::Msg>, (role, cx): &mut Self::State) -> Result<(), ActorProcessingErr> {
        guard(&me, cx.env.clone(), cx.doomed.clone(), role.start(cx)).await
    }

    async fn handle(
        &self,
        me: ActorRef<R::Msg>,
        message: R::Msg,
        (role, cx): &mut Self::State,
    ) -> Result<(), ActorProcessingErr> {
        let env = cx.env.clone();
        let doomed = cx.doomed.clone();
        let work = async {
            if cx.env.ports.probe.as_ref().is_some_and(|probe| probe.panics(R::KIND)) {
                // Unlike `panic!`, this keeps a sweep of thousands of faults off the terminal.
                std::panic::resume_unwind(Box::new(INJECTED));
            }
            role.handle(cx, message).await
        };
        guard(&me, env, doomed, work).await
    }

    async fn handle_supervisor_evt(
        &self,
        me: ActorRef<R::Msg>,
        event: SupervisionEvent,
        (role, cx): &mut Self::State,
    ) -> Result<(), ActorProcessingErr> {
        let (child, crash) = match event {
            SupervisionEvent::ActorTerminated(child, _, reason) => (child, reason),
            SupervisionEvent::ActorFailed(child, error) => (child, Some(error.to_string())),
            _ => return Ok(()),
        };
        guard(&me, cx.env.clone(), cx.doomed.clone(), role.child_ended(cx, child.get_id(), crash)).await
    }
}

async fn guard(
    me: &ActorCell,
    env: Arc<Env>,
    doomed: CancellationToken,
    work: impl Future<Output = Result<(), Error>>,
) -> Result<(), ActorProcessingErr> {
    let reason = if env.halted.is_cancelled() {
        "the node has stopped".into()
    } else {
        match AssertUnwindSafe(work).catch_unwind().await {
            Ok(Ok(())) => return Ok(()),
            Ok(Err(error)) => error.message,
            Err(panic) => panic_message(&*panic),
        }
    };
    doomed.cancel();
    if let Some(probe) = &env.ports.probe
        && !env.halted.is_cancelled()
    {
        probe.crashed(&reason);
    }
    if me.try_get_supervisor().is_none() {
        env.halt(escalation("the node", &reason));
    }
    kill_children(me);
    Err(reason.into())
}

fn crash(env: &Env, actor: &ActorCell, reason: String) {
    if let Some(probe) = &env.ports.probe {
        probe.crashed(&reason);
    }
    kill_children(actor);
    actor.stop(Some(reason));
}

/// The error of a parent that gives up on a child.
pub(crate) fn escalation(child: &str, reason: &str) -> Error {
    Error::new(ErrorCode::Stopped, format!("{child} kept crashing ({reason}); open tasks go on at the next start"))
}

/// The recent crashes of one child.
#[derive(Default)]
pub(crate) struct Restarts(VecDeque<Instant>);

impl Restarts {
    const LIMIT: usize = 5;
    const WINDOW: Duration = Duration::from_secs(60);

    /// Counts a crash, and returns the wait before a restart. `None` means escalate.
    pub(crate) fn next(&mut self) -> Option<Duration> {
        self.0.retain(|crash| crash.elapsed() < Self::WINDOW);
        self.0.push_back(Instant::now());
        (self.0.len() <= Self::LIMIT).then(|| restart_delay(self.0.len() as u32))
    }
}

pub(crate) fn restart_delay(crashes: u32) -> Duration {
    Duration::from_millis(10 << crashes.min(8))
}
