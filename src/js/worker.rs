//! The threads that hold sandboxes. An open sandbox has one to itself, so no script waits for another to end.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    panic::{AssertUnwindSafe, catch_unwind},
    path::Path,
    sync::{Arc, Mutex, mpsc},
    time::Duration,
};

use rhizo_actors::ports::{Step, Stepped};
use rhizo_schemas::{Error, fleet::PassLimits};
use tokio::sync::{Semaphore, SemaphorePermit, oneshot};

use super::{compile, crashed, has_returned, host::Allowance, vm::Vm};
use crate::system::lock;

/// Threads that are kept for reuse, each with its used instance.
const MAX_IDLE_THREADS: usize = 16;

/// Used instances kept for reuse on one thread. Only a simulation's has more than one.
const MAX_SPARES: usize = 8;

/// How long a step keeps others from starting. After that the system shares out the processors.
const TURN: Duration = Duration::from_millis(10);

thread_local! {
    static SANDBOXES: RefCell<Sandboxes> = RefCell::default();
}

/// One thread's sandboxes.
#[derive(Default)]
pub(super) struct Sandboxes {
    open: BTreeMap<u64, Vm>,
    spares: Vec<Vm>,
}

impl Sandboxes {
    pub(super) fn open(&mut self, id: u64, cache: Option<&Path>, limits: PassLimits) -> Result<(), Error> {
        let image = compile::image(cache)?;
        let mut vm = self.spares.pop().map_or_else(|| Vm::new(&image.engine, &image.module), Ok)?;
        vm.restore(&image.snapshot, limits)?;
        self.open.insert(id, vm);
        Ok(())
    }

    pub(super) fn step(&mut self, id: u64, step: &Step, allowance: Allowance) -> Result<Stepped, Error> {
        let stepped = self.open.get_mut(&id).ok_or_else(|| crashed("the sandbox is gone"))?.step(step, allowance);
        if has_returned(&stepped) {
            self.close(id);
        }
        Ok(stepped)
    }

    pub(super) fn close(&mut self, id: u64) {
        let reusable = self.open.remove(&id).filter(|vm| vm.is_reusable() && self.spares.len() < MAX_SPARES);
        self.spares.extend(reusable);
    }
}

type Errand = Box<dyn FnOnce(&mut Sandboxes) + Send>;

#[derive(Clone)]
pub(super) enum Thread {
    Current,
    Worker(mpsc::Sender<Errand>),
}

impl Thread {
    fn spawn() -> Result<Self, Error> {
        let (errands, arrivals) = mpsc::channel::<Errand>();
        let work = move || arrivals.into_iter().for_each(run_here);
        std::thread::Builder::new().name("rhizo-js".into()).spawn(work).map_err(crashed)?;
        Ok(Self::Worker(errands))
    }

    pub(super) fn post(&self, errand: impl FnOnce(&mut Sandboxes) + Send + 'static) {
        match self {
            Self::Current => run_here(Box::new(errand)),
            Self::Worker(errands) => drop(errands.send(Box::new(errand))),
        }
    }

    /// Gives up the `turn` once the errand has ended, or has proved to be long.
    pub(super) async fn run<T: Send + 'static>(
        &self,
        turn: Option<SemaphorePermit<'_>>,
        errand: impl FnOnce(&mut Sandboxes) -> T + Send + 'static,
    ) -> Result<T, Error> {
        let (reply, mut answer) = oneshot::channel();
        self.post(move |sandboxes| drop(reply.send(errand(sandboxes))));
        let panicked = |_| crashed("its thread panicked");
        if let Some(_turn) = turn
            && let Ok(answer) = tokio::time::timeout(TURN, &mut answer).await
        {
            return answer.map_err(panicked);
        }
        answer.await.map_err(panicked)
    }
}

/// A panic loses the errand's answer, which its caller reports. The thread's other sandboxes go on.
fn run_here(errand: Errand) {
    let _ = catch_unwind(AssertUnwindSafe(|| SANDBOXES.try_with(|sandboxes| errand(&mut sandboxes.borrow_mut()))));
}

/// Its threads end when it and their sandboxes have been dropped.
pub(super) struct Pool {
    /// The last has the warmest instance.
    idle: Mutex<Vec<Thread>>,
    /// One for each processor, so that a crowd of short passes shares a few threads.
    turns: Semaphore,
}

impl Pool {
    pub(super) fn new() -> Arc<Self> {
        let processors = std::thread::available_parallelism().map_or(2, usize::from);
        Arc::new(Self { idle: Mutex::default(), turns: Semaphore::new(processors.min(MAX_IDLE_THREADS)) })
    }

    pub(super) async fn turn(&self) -> Option<SemaphorePermit<'_>> {
        self.turns.acquire().await.ok()
    }

    pub(super) fn take(&self) -> Result<Thread, Error> {
        let idle = lock(&self.idle).pop();
        idle.map_or_else(Thread::spawn, Ok)
    }

    /// Takes back a thread whose sandbox is closed.
    pub(super) fn put_back(&self, thread: Thread) {
        let mut idle = lock(&self.idle);
        if idle.len() < MAX_IDLE_THREADS {
            idle.push(thread);
        }
    }
}
