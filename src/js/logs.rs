//! Bounds what one step logs. Of a flood, the first lines and the last get through.

use std::collections::VecDeque;

use rhizo_actors::ports::Output;

use super::host::OUTPUT_OVERHEAD;

/// Logs are passed on until they are this far over what a pass keeps, since masking may shorten them.
const SLACK_BYTES: usize = 1 << 20;

/// A pass keeps less than this of one line.
const MAX_LINE_COST: usize = 64 * 1024;

#[derive(Default)]
pub(super) struct Logs {
    /// The room for the first lines, and again for the last.
    room: usize,
    first_bytes: usize,
    last: VecDeque<String>,
    last_bytes: usize,
    is_cut: bool,
}

impl Logs {
    pub(super) fn new(kept_by_pass: usize) -> Self {
        Self { room: kept_by_pass + SLACK_BYTES, ..Self::default() }
    }

    /// Gives the line back if it is among the first. Otherwise holds it, until later lines push it out.
    pub(super) fn pass_on(&mut self, line: String) -> Option<String> {
        let size = OUTPUT_OVERHEAD + line.len();
        if self.first_bytes <= self.room {
            self.first_bytes += size.min(MAX_LINE_COST);
            return Some(line);
        }
        self.last_bytes += size;
        while self.last_bytes > self.room {
            let Some(oldest) = self.last.pop_front() else { break };
            self.last_bytes -= OUTPUT_OVERHEAD + oldest.len();
            self.is_cut = true;
        }
        self.last.push_back(line);
        None
    }

    /// The last lines, after a mark if some were lost.
    pub(super) fn held_back(&mut self) -> Vec<Output> {
        let mut outputs = Vec::new();
        if self.is_cut {
            outputs.push(Output::LogsCut);
        }
        outputs.extend(self.last.drain(..).map(Output::Log));
        outputs
    }
}
