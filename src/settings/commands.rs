//! The files that a command in the settings names. Trust pins what they hold, and agents may not write them.

use std::{
    io::{self, BufRead},
    path::{Path, PathBuf},
};

use rhizo_schemas::fleet::{AgentTable, CommandLine};
use sha2::{Digest, Sha256};

use super::Layer;
use crate::disk::real_path;
use crate::typed_files::open_regular;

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
    let words = match &table.setup {
        Some(CommandLine::Text(text)) => shlex::split(&text.replace([';', '&', '|'], " ")).unwrap_or_default(),
        setup => setup.as_ref().map(CommandLine::words).unwrap_or_default(),
    };
    named_files(&words, workspace, workspace)
}

pub(super) fn content_hash(path: &Path) -> io::Result<String> {
    let mut file = io::BufReader::new(open_regular(path)?);
    let mut hasher = Sha256::new();
    while let size @ 1.. = file.fill_buf()?.len() {
        hasher.update(file.buffer());
        file.consume(size);
    }
    Ok(format!("sha256 {}", hex::encode(hasher.finalize())))
}
