//! A program that runs in the background.

use async_trait::async_trait;
use serde_json::{Value, json};

const SIGXCPU: i32 = 24;

/// A program and all that it starts. Dropping it kills them.
#[async_trait]
pub trait Process: Send + Sync {
    /// Resolves once all have ended and their output is in.
    async fn ended(&self) -> Exit;

    /// The end of its standard output and of its standard error, each in at most so many bytes of JSON.
    fn tails(&self, most: usize) -> [Tail; 2];

    /// Writes all of the text to its input, or begins none of it, and then closes that if asked.
    async fn write(&self, text: String, close: bool) -> Result<(), rhizo_schemas::Error>;

    /// Ends them all, gently at first.
    async fn kill(&self);
}

/// How a program ended.
#[derive(Clone, Copy, Debug, Default)]
pub struct Exit {
    /// As in a shell, signal N gives 128 + N.
    pub code: i32,
    /// Whether it was stopped for its timeout.
    pub timed_out: bool,
}

impl Exit {
    /// Its fields in a call's result.
    pub fn fields(self) -> Value {
        let signal = Some(self.code - 128).filter(|signal| (1..=64).contains(signal));
        json!({ "exit_code": self.code, "signal": signal, "cpu_exceeded": signal == Some(SIGXCPU), "timed_out": self.timed_out })
    }
}

/// The end of a stream.
#[derive(Clone, Debug, Default)]
pub struct Tail {
    /// What it holds.
    pub text: String,
    /// Whether there was more before it.
    pub truncated: bool,
    /// Whether some of that is no longer kept. Once true, it stays so.
    pub overflowed: bool,
    /// Whether some bytes were not UTF-8.
    pub lossy: bool,
}
