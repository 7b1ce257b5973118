//! The JavaScript engine, as a machine that is stepped: inputs go in, requests come out.

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use rhizo_schemas::{Error, Timestamp, fleet::PassLimits};
use serde::{Deserialize, Serialize};

/// Makes sandboxes.
#[async_trait]
pub trait Engine: Send + Sync {
    /// Names the build, so that a journal can say what wrote it.
    fn version(&self) -> &str;

    /// A sandbox that holds nothing of any earlier pass.
    async fn open(&self, limits: PassLimits) -> Result<Box<dyn Sandbox>, Error>;
}

/// One pass's JavaScript. The same steps must always give the same outputs.
#[async_trait]
pub trait Sandbox: Send + Sync {
    /// Makes it ask before it grows. When it is refused, it stops.
    fn draw_on(&mut self, _memory: Arc<dyn Memory>) {}

    /// Delivers the inputs in order, running the script after each until it waits.
    ///
    /// Computing for longer than `time_left` fails the pass. Dropping the future interrupts it.
    async fn step(&mut self, step: &Step, time_left: Duration) -> Stepped;
}

/// A sandbox's share of the memory that all passes have together.
pub trait Memory: Send + Sync {
    /// Whether the sandbox may be this many bytes larger than a new one.
    fn grow_to(&self, bytes: u64) -> bool;
}

/// All that a script can observe between two waits.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Step {
    /// What its clock reads.
    pub now: Timestamp,
    /// What has happened.
    pub inputs: Vec<Input>,
}

/// One thing that a script is told.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Input {
    /// Begin.
    Start(Start),
    /// The call with this id gave this JSON.
    Resolve(u32, String),
    /// The call with this id failed.
    Reject(u32, Error),
    /// The timer with this id is due.
    Timer(u32),
}

/// What a pass begins with.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Start {
    /// The body of an async function.
    pub source: String,
    /// The global `task`, as JSON text.
    pub task: Option<String>,
    /// The modules to define as globals.
    pub modules: Vec<String>,
    /// The operations named `then` or `toJSON`, which JavaScript probes for and must otherwise not find.
    pub probed: Vec<String>,
    /// Seeds `Math.random` and `crypto`.
    pub seed: [u8; 16],
    /// [`Engine::version`] when the pass first began.
    pub engine: String,
    /// [`Start::EDITION`] when the pass first began. A journal replays only under the rules that wrote it.
    #[serde(default)]
    pub edition: u32,
    /// Whether the script's end is preceded by [`Output::State`]. Only a simulation's stubs have that.
    #[serde(skip)]
    pub reports_state: bool,
}

impl Input {
    /// What a script is told when its call of this number has ended.
    pub fn answer(id: u32, answer: Result<serde_json::Value, Error>) -> Self {
        match answer {
            Ok(value) => Self::Resolve(id, value.to_string()),
            Err(error) => Self::Reject(id, error),
        }
    }
}

impl Start {
    /// Counts the changes in how a script behaves.
    ///
    /// In edition 0 a pass ends with its last statement, and has no `URL`, `crypto` or `Intl`.
    /// Before edition 2, a call ignores what follows its input.
    pub const EDITION: u32 = 2;
}

/// What a step did.
#[derive(Debug, Default)]
pub struct Stepped {
    /// In the order that they happened.
    pub outputs: Vec<Output>,
    /// Time spent computing.
    pub took: Duration,
}

/// One thing that a script did.
#[derive(Clone, Debug, PartialEq)]
pub enum Output {
    /// It called an operation.
    Call {
        /// Unique among its calls.
        id: u32,
        /// Such as `files.read`.
        operation: String,
        /// JSON text.
        input: String,
        /// The name and the retry policy of its step, as JSON text.
        step: Option<String>,
    },
    /// It set the timer with this id.
    SetTimer(u32, Duration),
    /// It no longer wants the timer with this id.
    ClearTimer(u32),
    /// It wrote to `console`.
    Log(String),
    /// It wrote more than the engine holds, so lines are missing here.
    LogsCut,
    /// It leaves this JSON text in `task.state`.
    State(String),
    /// It returned this JSON text.
    Returned(String),
    /// It threw.
    Threw {
        /// Its own error, or a call's.
        error: Error,
        /// Where, and any hint: the end of the message.
        place: String,
    },
    /// The engine stopped it: at a limit, or by failing.
    Stopped(Error),
}
