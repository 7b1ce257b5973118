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
    let words = match &table.setup {
        Some(CommandLine::Text(text)) => shlex::split(&text.replace([';', '&', '|'], " ")).unwrap_or_default(),
        setup => setup.as_ref().map(CommandLine::words).unwrap_or_default(),
    };
    named_files(&words, workspace, workspace)
}

/// The words after which a file is run, and not only read.
const RUNNERS: [&str; 16] = [
    "-f", ".", ";", "bash", "bun", "do", "else", "exec", "node", "perl", "python", "python3", "ruby", "sh", "source",
    "then",
];

/// What a hook's command names when it runs in this folder, each with whether it is run. Output files are left out.
pub(super) fn of_hook(command: &CommandLine, folder: &Path) -> Vec<(PathBuf, bool)> {
    let words = match command {
        CommandLine::Words(words) => words.clone(),
        CommandLine::Text(text) => {
            let spaced =
                text.replace([';', '&', '|', '(', '`', '\n'], " ; ").replace('>', " > ").replace(['"', '\''], "");
            // A name with a space in it is one word only to the second reading.
            let quoted = shlex::split(&text.replace([';', '&', '|'], " ; ").replace('>', " > ")).unwrap_or_default();
            spaced.split_whitespace().map(String::from).chain([";".into()]).chain(quoted).collect()
        }
    };
    let mut folders = vec![folder.to_owned()];
    let mut files = Vec::new();
    let mut before = ";";
    for word in &words {
        let path = spelled_out(word.trim_end_matches(')'));
        if before == "cd" {
            folders.push(folder.join(&path));
        } else if before != ">" {
            for file in folders.iter().flat_map(|folder| named_files(std::slice::from_ref(&path), folder, folder)) {
                let is_run = RUNNERS.contains(&before) || file.extension().is_some_and(|ending| ending == "sh");
                files.push((file, is_run));
            }
        }
        before = word;
    }
    files
}

/// The path that a word most likely means. A variable or a command before it is taken for the command's own folder.
fn spelled_out(word: &str) -> String {
    let in_home = ["~/", "$HOME/", "${HOME}/"].iter().find_map(|start| word.strip_prefix(start));
    match (in_home.zip(dirs::home_dir()), word.split_once('/')) {
        (Some((rest, home)), _) => home.join(rest).to_string_lossy().into(),
        (None, Some((start, rest))) if start.contains(['$', ')']) => rest.into(),
        _ => word.into(),
    }
}
