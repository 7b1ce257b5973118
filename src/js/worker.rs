//! The threads that hold sandboxes. One thread can hold thousands that are waiting.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    panic::{AssertUnwindSafe, catch_unwind},
    path::Path,
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering},
        mpsc,
    },
};

use rhizo_actors::ports::{Step, Stepped};
use rhizo_schemas::{Error, fleet::PassLimits};
use tokio::sync::oneshot;

use super::{compile, crashed, has_returned, host::Allowance, vm::Vm};
use crate::system::lock;

/// Threads are added while all are busy, so that a few runaway scripts do not hold up new ones.
const MAX_THREADS: usize = 16;

/// Used instances kept for reuse, on each thread.
const MAX_SPARES: usize = 8;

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
    Worker { errands: mpsc::Sender<Errand>, pending: Arc<AtomicUsize> },
}

impl Thread {
    fn spawn() -> Result<Self, Error> {
        let (errands, arrivals) = mpsc::channel::<Errand>();
        let work = move || arrivals.into_iter().for_each(run_here);
        std::thread::Builder::new().name("rhizo-js".into()).spawn(work).map_err(crashed)?;
        Ok(Self::Worker { errands, pending: Arc::default() })
    }

    fn pending(&self) -> usize {
        if let Self::Worker { pending, .. } = self { pending.load(Ordering::Relaxed) } else { 0 }
    }

    pub(super) fn post(&self, errand: impl FnOnce(&mut Sandboxes) + Send + 'static) {
        match self {
            Self::Current => run_here(Box::new(errand)),
            Self::Worker { errands, .. } => drop(errands.send(Box::new(errand))),
        }
    }

    pub(super) async fn run<T: Send + 'static>(
        &self,
        errand: impl FnOnce(&mut Sandboxes) -> T + Send + 'static,
    ) -> Result<T, Error> {
        let pending = if let Self::Worker { pending, .. } = self { pending.clone() } else { Arc::default() };
        pending.fetch_add(1, Ordering::Relaxed);
        let (reply, answer) = oneshot::channel();
        self.post(move |sandboxes| {
            let value = errand(sandboxes);
            pending.fetch_sub(1, Ordering::Relaxed);
            let _ = reply.send(value);
        });
        answer.await.map_err(|_| crashed("its thread panicked"))
    }
}

/// A panic loses the errand's answer, which its caller reports. The thread's other sandboxes go on.
fn run_here(errand: Errand) {
    let _ = catch_unwind(AssertUnwindSafe(|| SANDBOXES.try_with(|sandboxes| errand(&mut sandboxes.borrow_mut()))));
}

/// Its threads end when it and their sandboxes have been dropped.
#[derive(Default)]
pub(super) struct Pool(Mutex<Vec<Thread>>);

impl Pool {
    pub(super) fn pick(&self) -> Result<Thread, Error> {
        let mut threads = lock(&self.0);
        match threads.iter().min_by_key(|thread| thread.pending()) {
            Some(idlest) if idlest.pending() == 0 || threads.len() == MAX_THREADS => Ok(idlest.clone()),
            _ => Thread::spawn().inspect(|thread| threads.push(thread.clone())),
        }
    }
}
