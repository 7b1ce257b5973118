//! What is kept of a pass's log: its first lines and its last, and both ends of a long line.

use std::collections::VecDeque;

use crate::rules::{output::LOGS_CUT, shorten::CUT};

const MAX_LINES: usize = 4096;
const MAX_LINE_CHARACTERS: usize = 16_000;

#[derive(Default)]
pub(super) struct Log {
    max_bytes: usize,
    bytes: usize,
    /// These take up to half of each limit, and stay.
    first: Vec<String>,
    last: VecDeque<String>,
    is_cut: bool,
}

impl Log {
    pub(super) fn new(max_bytes: usize) -> Self {
        Self { max_bytes, ..Self::default() }
    }

    pub(super) fn push(&mut self, line: String) {
        let line = within_limit(line);
        self.bytes += line.len();
        let is_at_start = self.last.is_empty() && !self.is_cut;
        if is_at_start && self.first.len() < MAX_LINES / 2 && self.bytes <= self.max_bytes / 2 {
            self.first.push(line);
            return;
        }
        self.last.push_back(line);
        while self.first.len() + self.last.len() > MAX_LINES || self.bytes > self.max_bytes {
            let Some(oldest) = self.last.pop_front() else { break };
            self.bytes -= oldest.len();
            self.is_cut = true;
        }
    }

    /// The engine has dropped lines here. One gap is enough, so the lines since the first go too.
    pub(super) fn cut(&mut self) {
        self.bytes -= self.last.iter().map(String::len).sum::<usize>();
        self.last.clear();
        self.is_cut = true;
    }

    pub(super) fn into_lines(self) -> Vec<String> {
        let mut lines = self.first;
        if self.is_cut {
            lines.push(LOGS_CUT.into());
        }
        lines.extend(self.last);
        lines
    }
}

fn within_limit(line: String) -> String {
    let length = line.chars().count();
    if length <= MAX_LINE_CHARACTERS {
        return line;
    }
    let half = (MAX_LINE_CHARACTERS - CUT.chars().count()) / 2;
    line.chars().take(half).chain(CUT.chars()).chain(line.chars().skip(length - half)).collect()
}
