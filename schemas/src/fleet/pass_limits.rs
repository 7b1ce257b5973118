//! The limits of one run of JavaScript: as typed, and as in force.

use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

use super::{Bytes, Span, limits::above};

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;

/// The limits of one run of JavaScript. Sizes are in bytes, and those of values count their JSON.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PassLimits {
    /// Time spent computing and in calls. Default 30 s.
    ///
    /// Waiting for a timer, a reply, a person or a call with its own timeout does not count.
    pub timeout: Duration,
    /// Heap. Default 64 MiB.
    pub memory: u64,
    /// Calls. Default 10,000.
    pub calls: u32,
    /// Calls at once, besides waits for replies. Default 8.
    pub concurrency: u32,
    /// The script's text. Default 256 KiB.
    pub source: u64,
    /// What is kept of its logs. Default 256 KiB.
    pub logs: u64,
    /// What it returns. Default 1 MiB.
    pub result: u64,
    /// One call's input. Default 256 KiB.
    pub arguments: u64,
    /// One call's result. Default 1 MiB.
    pub call_result: u64,
    /// All that a model is shown of one pass or direct call. Default 64 KiB.
    pub output: u64,
}

impl Default for PassLimits {
    fn default() -> Self {
        Self {
            timeout: Duration::from_secs(30),
            memory: 64 * MIB,
            calls: 10_000,
            concurrency: 8,
            source: 256 * KIB,
            logs: 256 * KIB,
            result: MIB,
            arguments: 256 * KIB,
            call_result: MIB,
            output: 64 * KIB,
        }
    }
}

impl PassLimits {
    /// Each size: its key, its value, and the least and the most that it may be.
    pub(super) fn sizes(&self) -> [(&'static str, u64, u64, u64); 7] {
        [
            ("pass.memory", self.memory, MIB, 1024 * MIB),
            ("pass.source", self.source, 1, 16 * MIB),
            ("pass.logs", self.logs, 0, 16 * MIB),
            ("pass.result", self.result, 4, 16 * MIB),
            ("pass.arguments", self.arguments, 2, 16 * MIB),
            ("pass.call_result", self.call_result, 4, 16 * MIB),
            ("pass.output", self.output, 256, 4 * MIB),
        ]
    }

    pub(super) fn flaw(&self) -> Option<(&'static str, String)> {
        if self.timeout.is_zero() {
            return Some(("pass.timeout", "must be above zero".into()));
        }
        if self.concurrency == 0 {
            return Some(("pass.concurrency", "must be at least 1".into()));
        }
        let wrong = self.sizes().into_iter().find(|(_, size, least, most)| !(least..=most).contains(&size));
        wrong.map(|(key, _, least, most)| (key, format!("must be from {} to {}", Bytes(least), Bytes(most))))
    }

    pub(super) fn raised(self, base: Self) -> impl Iterator<Item = (&'static str, String)> {
        let sizes = self.sizes().into_iter().zip(base.sizes());
        [
            above("pass.timeout", Span(self.timeout), Span(base.timeout)),
            above("pass.calls", self.calls, base.calls),
            above("pass.concurrency", self.concurrency, base.concurrency),
        ]
        .into_iter()
        .chain(sizes.map(|(new, base)| above(new.0, Bytes(new.1), Bytes(base.1))))
        .flatten()
    }
}

/// Limits for each run of JavaScript.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(deny_unknown_fields)]
pub struct PassTable {
    /// Time spent computing and in calls. Default "30s".
    pub timeout: Option<Span>,
    /// Heap. Default "64MiB".
    pub memory: Option<Bytes>,
    /// Calls. Default 10,000.
    pub calls: Option<u32>,
    /// Calls at once, besides waits for replies. Default 8.
    pub concurrency: Option<u32>,
    /// The script's text. Default "256KiB".
    pub source: Option<Bytes>,
    /// What is kept of its logs. Default "256KiB".
    pub logs: Option<Bytes>,
    /// What it returns. Default "1MiB".
    pub result: Option<Bytes>,
    /// One call's input. Default "256KiB".
    pub arguments: Option<Bytes>,
    /// One call's result. Default "1MiB".
    pub call_result: Option<Bytes>,
    /// All that a model is shown of one pass or direct call. Default "64KiB".
    pub output: Option<Bytes>,
}

impl PassTable {
    pub(super) fn over(&self, base: PassLimits) -> PassLimits {
        let size = |typed: Option<Bytes>, base| typed.map_or(base, |bytes| bytes.0);
        PassLimits {
            timeout: self.timeout.map_or(base.timeout, |span| span.0),
            memory: size(self.memory, base.memory),
            calls: self.calls.unwrap_or(base.calls),
            concurrency: self.concurrency.unwrap_or(base.concurrency),
            source: size(self.source, base.source),
            logs: size(self.logs, base.logs),
            result: size(self.result, base.result),
            arguments: size(self.arguments, base.arguments),
            call_result: size(self.call_result, base.call_result),
            output: size(self.output, base.output),
        }
    }
}
