//! The live lines at the bottom of standard error.
//!
//! The cursor rests at their top. So they can be erased however a resize has wrapped them, and whatever is printed
//! takes their place and joins the scrollback.

use std::{
    io::{self, IsTerminal, Write},
    sync::{Mutex, PoisonError},
};

use console::{Term, measure_text_width, truncate_str};
use unicode_segmentation::UnicodeSegmentation;

const ERASE_LINE: &str = "\x1b[2K";
const ERASE_BELOW: &str = "\x1b[J";

/// What is on the screen, and the size that it was drawn for.
static DRAWN: Mutex<Option<(Vec<String>, Size)>> = Mutex::new(None);

/// The room for live lines. The last column and row stay free, so that no line wraps or scrolls out of reach.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::cli) struct Size {
    pub(in crate::cli) width: usize,
    pub(in crate::cli) height: usize,
}

pub(in crate::cli) fn size() -> Size {
    let (rows, columns) = Term::stderr().size();
    Size { width: usize::from(columns).max(2) - 1, height: usize::from(rows).max(2) - 1 }
}

/// Whether standard error is a terminal that can redraw.
pub(in crate::cli) fn is_live() -> bool {
    io::stderr().is_terminal() && std::env::var_os("TERM").is_none_or(|name| name != "dumb")
}

/// Replaces the live lines, which must be harmless but for their styles. Of too many, the last are kept.
pub(in crate::cli) fn draw(lines: &[String]) {
    if lines.is_empty() {
        return clear();
    }
    let size = size();
    let last = &lines[lines.len().saturating_sub(size.height)..];
    let lines: Vec<String> = last.iter().map(|line| truncate_str(line, size.width, "…").into_owned()).collect();
    let mut drawn = DRAWN.lock().unwrap_or_else(PoisonError::into_inner);
    if drawn.as_ref().is_some_and(|(old, old_size)| *old == lines && *old_size == size) {
        return;
    }
    let mut frame = format!("\r{ERASE_LINE}{}{ERASE_BELOW}\r", lines.join(&format!("\r\n{ERASE_LINE}")));
    if lines.len() > 1 {
        frame += &format!("\x1b[{}A", lines.len() - 1);
    }
    let _ = io::stderr().write_all(frame.as_bytes());
    *drawn = Some((lines, size));
}

/// Erases the live lines until the next [`draw`].
pub(in crate::cli) fn clear() {
    let mut drawn = DRAWN.lock().unwrap_or_else(PoisonError::into_inner);
    if drawn.take().is_some() {
        // The first line by itself, since tmux saves a screen that is erased from its corner in the scrollback.
        let _ = write!(io::stderr(), "\r{ERASE_LINE} {ERASE_BELOW}\r");
    }
}

/// Breaks one line of plain text into rows, as the terminal would.
pub(in crate::cli) fn wrap(line: &str, width: usize) -> Vec<String> {
    let mut rows = Vec::new();
    let mut row = String::new();
    let mut used = 0;
    for grapheme in line.replace('\t', "    ").graphemes(true) {
        let needed = measure_text_width(grapheme);
        if used + needed > width && used > 0 {
            rows.push(std::mem::take(&mut row));
            used = 0;
        }
        row += grapheme;
        used += needed;
    }
    rows.push(row);
    rows
}
