//! The files that a command in the settings names. Trust pins what they hold, and agents may not write them.

use std::path::{Path, PathBuf};

use rhizo_schemas::fleet::{AgentTable, CommandLine};

use super::Layer;
use crate::{disk::real_path, typed_files::content_hash};

/// The endings of files that a program is given to write to, and whose contents trust therefore cannot pin.
const DATA: [&str; 7] = ["csv", "db", "duckdb", "jsonl", "log", "sqlite", "sqlite3"];

/// The real paths of the files that it names, or may name once they exist: its program from `folder`, the rest from `cwd`.
pub(super) fn named_files(words: &[String], folder: &Path, cwd: &Path) -> Vec<PathBuf> {
    let paths = words.iter().enumerate().flat_map(|(place, word)| {
        let start = if place == 0 { folder } else { cwd };
        [start.join(word), start.join(word.rsplit('=').next().unwrap_or(word))]
    });
    let mut files: Vec<PathBuf> = paths
        .filter(|path| path.is_file() || !path.exists() && path.extension().is_some())
        .map(|path| real_path(&path))
        .collect();
    files.dedup();
    files
}

/// Those that may be code, each with a hash of what it holds now.
pub(super) fn pinned(files: Vec<PathBuf>) -> Vec<(PathBuf, Option<String>)> {
    let is_data = |path: &PathBuf| path.extension().is_some_and(|ending| DATA.iter().any(|data| ending == *data));
    files.into_iter().filter(|path| !is_data(path)).map(|path| (path.clone(), content_hash(&path).ok())).collect()
}

pub(super) fn of_acp(table: &AgentTable, layer: &Layer) -> Vec<PathBuf> {
    named_files(table.acp.as_deref().unwrap_or_default(), &layer.beside(""), &layer.beside(""))
}

pub(super) fn of_setup(table: &AgentTable, workspace: &Path) -> Vec<PathBuf> {
    table.setup.as_ref().map(|setup| of_line(setup, workspace)).unwrap_or_default()
}

/// What a command names when it runs in this folder, but for the files that its output is sent to.
pub(super) fn of_line(command: &CommandLine, folder: &Path) -> Vec<PathBuf> {
    let CommandLine::Text(text) = command else { return named_files(&command.words(), folder, folder) };
    let spaced = text.replace([';', '&', '|'], " ").replace('>', " > ");
    let mut words = Vec::new();
    let mut is_output = false;
    for word in shlex::split(&spaced).unwrap_or_default() {
        let follows_arrow = std::mem::replace(&mut is_output, word == ">");
        match word.strip_prefix("~/").zip(dirs::home_dir()) {
            _ if follows_arrow => {}
            Some((rest, home)) => words.push(home.join(rest).to_string_lossy().into()),
            None => words.push(word),
        }
    }
    named_files(&words, folder, folder)
}
