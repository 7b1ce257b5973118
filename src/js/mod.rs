//! The JavaScript engine: QuickJS, compiled to WebAssembly and run by wasmer.

mod compile;
mod fuel;
mod host;
mod library;
mod logs;
mod url;
mod vm;
mod worker;

use std::{
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    time::Duration,
};

use async_trait::async_trait;
use rhizo_actors::ports::{Engine, Memory, Output, Sandbox, Step, Stepped};
use rhizo_schemas::{Error, ErrorCode, fleet::PassLimits};

use self::{
    host::Allowance,
    worker::{Pool, Thread},
};

/// The QuickJS build, and the Rhizo whose prelude runs in it.
const VERSION: &str = concat!(env!("RHIZO_QUICKJS"), ", rhizo ", env!("CARGO_PKG_VERSION"));

pub(crate) struct QuickJs {
    /// Without a pool, scripts run on the caller's thread and their time is counted in fuel.
    pool: Option<Arc<Pool>>,
    cache: Option<PathBuf>,
}

impl QuickJs {
    /// Runs scripts on threads of its own. Nothing is compiled or spawned until the first pass.
    pub(crate) fn threaded(cache: Option<PathBuf>) -> Self {
        Self { pool: Some(Pool::new()), cache }
    }

    /// Loads the engine in the background, if it is compiled already, so that the first pass need not wait as long.
    #[cfg(feature = "cli")]
    pub(crate) fn warm_up(cache: Option<PathBuf>) {
        let load =
            move || cache.filter(|cache| compile::is_cached(cache)).map(|cache| compile::image(Some(&cache)).is_ok());
        let _ = std::thread::Builder::new().name("rhizo-js".into()).spawn(load);
    }

    /// Runs scripts on the caller's thread, where the same steps always take the same time.
    #[cfg(feature = "sim")]
    pub(crate) fn inline(cache: Option<PathBuf>) -> Self {
        Self { pool: None, cache }
    }
}

#[async_trait]
impl Engine for QuickJs {
    fn version(&self) -> &str {
        VERSION
    }

    async fn open(&self, limits: PassLimits) -> Result<Box<dyn Sandbox>, Error> {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Ok(Box::new(Handle {
            id: NEXT.fetch_add(1, Ordering::Relaxed),
            pool: self.pool.clone(),
            unopened: Some((self.cache.clone(), limits)),
            thread: None,
            memory: None,
        }))
    }
}

/// A sandbox that lives on some thread. wasmer's stores cannot move between threads.
///
/// Its first step opens it and one that returns closes it, since each errand to its thread costs two wake-ups.
struct Handle {
    id: u64,
    pool: Option<Arc<Pool>>,
    /// What to open it with, until its first step.
    unopened: Option<(Option<PathBuf>, PassLimits)>,
    /// Set while it is open.
    thread: Option<Thread>,
    memory: Option<Arc<dyn Memory>>,
}

impl Handle {
    async fn try_step(&mut self, step: Step, allowance: Allowance) -> Result<Stepped, Error> {
        let turn = match &self.pool {
            Some(pool) => pool.turn().await,
            None => None,
        };
        let opening = self.unopened.take();
        if opening.is_some() {
            self.thread = Some(self.pool.as_ref().map_or(Ok(Thread::Current), |pool| pool.take())?);
        }
        let id = self.id;
        let thread = self.thread.as_ref().ok_or_else(|| crashed("the sandbox is gone"))?;
        let stepping = thread.run(turn, move |sandboxes| {
            if let Some((cache, limits)) = opening {
                sandboxes.open(id, cache.as_deref(), limits)?;
            }
            sandboxes.step(id, &step, allowance)
        });
        let stepped = stepping.await??;
        if has_returned(&stepped)
            && let Some((thread, pool)) = self.thread.take().zip(self.pool.as_ref())
        {
            pool.put_back(thread);
        }
        Ok(stepped)
    }
}

#[async_trait]
impl Sandbox for Handle {
    fn draw_on(&mut self, memory: Arc<dyn Memory>) {
        self.memory = Some(memory);
    }

    async fn step(&mut self, step: &Step, time_left: Duration) -> Stepped {
        struct InterruptOnDrop(Arc<AtomicBool>);

        impl Drop for InterruptOnDrop {
            fn drop(&mut self) {
                self.0.store(true, Ordering::Relaxed);
            }
        }

        let interrupt = InterruptOnDrop(Arc::default());
        let allowance = Allowance {
            time: time_left,
            in_fuel: self.pool.is_none(),
            interrupt: interrupt.0.clone(),
            memory: self.memory.clone(),
        };
        let stepped = self.try_step(step.clone(), allowance).await;
        stepped.unwrap_or_else(|error| Stepped { outputs: vec![Output::Stopped(error)], took: Duration::ZERO })
    }
}

fn has_returned(stepped: &Stepped) -> bool {
    matches!(stepped.outputs.last(), Some(Output::Returned(_)))
}

impl Drop for Handle {
    fn drop(&mut self) {
        let Some(thread) = self.thread.take() else { return };
        let id = self.id;
        let pool = self.pool.take();
        // Its thread may be busy, and neither that nor the memory is free until it has closed the sandbox.
        let memory = self.memory.take();
        thread.clone().post(move |sandboxes| {
            sandboxes.close(id);
            drop(memory);
            if let Some(pool) = pool {
                pool.put_back(thread);
            }
        });
    }
}

fn crashed(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorCode::SandboxCrashed, cause)
}
