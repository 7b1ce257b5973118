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
    pool: Option<Pool>,
    cache: Option<PathBuf>,
}

impl QuickJs {
    /// Runs scripts on threads of its own. Nothing is compiled or spawned until the first pass.
    pub(crate) fn threaded(cache: Option<PathBuf>) -> Self {
        Self { pool: Some(Pool::default()), cache }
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
        let thread = self.pool.as_ref().map_or(Ok(Thread::Current), Pool::pick)?;
        let id = NEXT.fetch_add(1, Ordering::Relaxed);
        let stage = Stage::Unopened(self.cache.clone(), limits);
        Ok(Box::new(Handle { id, thread, stage, interrupt: Arc::default(), memory: None }))
    }
}

/// A sandbox that lives on some thread. wasmer's stores cannot move between threads.
struct Handle {
    id: u64,
    thread: Thread,
    stage: Stage,
    interrupt: Arc<AtomicBool>,
    memory: Option<Arc<dyn Memory>>,
}

/// Its first step opens it and one that returns closes it, since each errand to its thread costs two wake-ups.
enum Stage {
    Unopened(Option<PathBuf>, PassLimits),
    Open,
    Closed,
}

#[async_trait]
impl Sandbox for Handle {
    fn draw_on(&mut self, memory: Arc<dyn Memory>) {
        self.memory = Some(memory);
    }

    async fn step(&mut self, step: &Step, time_left: Duration) -> Stepped {
        struct InterruptOnDrop<'a>(&'a AtomicBool);

        impl Drop for InterruptOnDrop<'_> {
            fn drop(&mut self) {
                self.0.store(true, Ordering::Relaxed);
            }
        }

        self.interrupt = Arc::default();
        let _guard = InterruptOnDrop(&self.interrupt);
        let allowance = Allowance {
            time: time_left,
            in_fuel: matches!(self.thread, Thread::Current),
            interrupt: self.interrupt.clone(),
            memory: self.memory.clone(),
        };
        let id = self.id;
        let step = step.clone();
        let stage = std::mem::replace(&mut self.stage, Stage::Open);
        let stepping = self.thread.run(move |sandboxes| {
            if let Stage::Unopened(cache, limits) = stage {
                sandboxes.open(id, cache.as_deref(), limits)?;
            }
            sandboxes.step(id, &step, allowance)
        });
        let stepped = stepping
            .await
            .flatten()
            .unwrap_or_else(|error| Stepped { outputs: vec![Output::Stopped(error)], took: Duration::ZERO });
        if has_returned(&stepped) {
            self.stage = Stage::Closed;
        }
        stepped
    }
}

fn has_returned(stepped: &Stepped) -> bool {
    matches!(stepped.outputs.last(), Some(Output::Returned(_)))
}

impl Drop for Handle {
    fn drop(&mut self) {
        let id = self.id;
        if matches!(self.stage, Stage::Open) {
            // Its thread may be busy, and the memory is not free until that has closed it.
            let memory = self.memory.take();
            self.thread.post(move |sandboxes| {
                sandboxes.close(id);
                drop(memory);
            });
        }
    }
}

fn crashed(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorCode::SandboxCrashed, cause)
}
