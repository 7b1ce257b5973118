//! What was typed before, for the arrow keys. The file has a JSON string on each line, and losing it loses nothing else.

use std::{
    fs::{self, File},
    io::Write,
    os::unix::fs::OpenOptionsExt,
    path::PathBuf,
};

use serde_json::json;

const MAX_ENTRIES: usize = 500;

/// A longer text, which was pasted, is remembered only until the program ends.
const MAX_STORED_BYTES: usize = 16 * 1024;

#[derive(Default)]
pub(in crate::cli) struct History {
    /// Oldest first.
    pub(super) entries: Vec<String>,
    file: Option<PathBuf>,
}

impl History {
    pub(in crate::cli) fn in_file(path: PathBuf) -> Self {
        let text = fs::read_to_string(&path).unwrap_or_default();
        let mut lines: Vec<&str> = text.lines().collect();
        if lines.len() > 2 * MAX_ENTRIES {
            lines.drain(..lines.len() - MAX_ENTRIES);
            let _ = fs::write(&path, lines.join("\n") + "\n");
        }
        Self { entries: lines.iter().filter_map(|line| serde_json::from_str(line).ok()).collect(), file: Some(path) }
    }

    pub(in crate::cli) fn add(&mut self, text: &str) {
        if self.entries.last().is_some_and(|last| last == text) {
            return;
        }
        self.entries.push(text.into());
        if let Some(path) = &self.file
            && text.len() <= MAX_STORED_BYTES
            && let Ok(mut file) = File::options().create(true).append(true).mode(0o600).open(path)
        {
            let _ = file.write_all(format!("{}\n", json!(text)).as_bytes());
        }
    }
}
