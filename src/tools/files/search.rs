//! `files.list`, `files.glob` and `files.grep`.

use std::path::{Path, PathBuf};

use globset::GlobBuilder;
use grep_regex::RegexMatcherBuilder;
use grep_searcher::{BinaryDetection, SearcherBuilder, sinks::Lossy};
use ignore::WalkBuilder;
use rhizo_schemas::{Error, ErrorCode, text::clip};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    MAX_RESULT_BYTES,
    scope::{Intent, Scope, failed, here},
    text,
};

const MAX_MATCH_BYTES: usize = 1000;

/// The longest line that `grep` will hold.
const MAX_LINE_BYTES: usize = 16 << 20;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct ListInput {
    path: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct GlobInput {
    #[schemars(length(max = 4096))]
    pattern: String,
    /// The last path of a truncated result, to get the rest
    after: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct GrepInput {
    #[schemars(length(max = 4096))]
    pattern: String,
    /// A file or folder
    path: Option<String>,
}

/// A list that stops growing when the result is full, and says so.
#[derive(Default)]
struct Found {
    items: Vec<Value>,
    bytes: usize,
    truncated: bool,
}

impl Found {
    /// Returns whether there was room.
    fn push(&mut self, item: Value) -> bool {
        self.bytes += item.to_string().len() + 1;
        if self.is_full() {
            self.truncated = true;
        } else {
            self.items.push(item);
        }
        !self.is_full()
    }

    fn is_full(&self) -> bool {
        self.bytes > MAX_RESULT_BYTES
    }

    fn into_result(self, key: &str) -> Value {
        let mut result = json!({ key: self.items });
        if self.truncated {
            result["truncated"] = true.into();
        }
        result
    }
}

pub(super) fn list(scope: &Scope<'_>, ListInput { path }: ListInput) -> Result<Value, Error> {
    let inner = scope.locate(path.as_deref(), Intent::Find)?;
    let entries = scope.dir.read_dir(here(&inner)).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let mut entries = entries.map_err(|error| failed(path.as_deref().unwrap_or("."), &error))?;
    entries.sort_by_cached_key(|entry| entry.file_name());
    let mut found = Found::default();
    for entry in entries {
        let Ok(metadata) = entry.metadata() else { continue };
        if scope.workspace.objection(&scope.real.join(&inner).join(entry.file_name()), Intent::Find).is_some() {
            continue;
        }
        let kind = match metadata.file_type() {
            kind if kind.is_file() => "file",
            kind if kind.is_dir() => "folder",
            kind if kind.is_symlink() => "symlink",
            _ => "other",
        };
        let size = if metadata.is_file() { metadata.len() } else { 0 };
        if !found.push(json!({ "name": entry.file_name().to_string_lossy(), "kind": kind, "size": size })) {
            break;
        }
    }
    Ok(found.into_result("entries"))
}

pub(super) fn glob(scope: &Scope<'_>, GlobInput { pattern, after }: GlobInput) -> Result<Value, Error> {
    if pattern.starts_with('/') || pattern.split('/').any(|part| part == "..") {
        return Err(Error::new(ErrorCode::Denied, "a pattern starts at the workspace, and cannot leave it").ran(false));
    }
    let matcher = GlobBuilder::new(pattern.trim_start_matches("./"))
        .literal_separator(true)
        .build()
        .map_err(bad_pattern)?
        .compile_matcher();
    let mut found = Found::default();
    for name in walk(scope, &scope.locate(None, Intent::Find)?).map(|inner| scope.name(&inner)) {
        let is_new = after.as_ref().is_none_or(|after| Path::new(&name) > Path::new(after));
        if is_new && matcher.is_match(&name) && !found.push(name.into()) {
            break;
        }
    }
    Ok(found.into_result("paths"))
}

pub(super) fn grep(scope: &Scope<'_>, GrepInput { pattern, path }: GrepInput) -> Result<Value, Error> {
    let start = scope.locate(path.as_deref(), Intent::Read)?;
    scope.dir.metadata(here(&start)).map_err(|error| failed(path.as_deref().unwrap_or("."), &error))?;
    let matcher = RegexMatcherBuilder::new()
        .multi_line(true)
        .crlf(true)
        .line_terminator(Some(b'\n'))
        .build(&pattern)
        .map_err(bad_pattern)?;
    let mut searcher =
        SearcherBuilder::new().binary_detection(BinaryDetection::quit(0)).heap_limit(Some(MAX_LINE_BYTES)).build();
    let mut found = Found::default();
    for inner in
        walk(scope, &start).filter(|inner| scope.workspace.objection(&scope.real.join(inner), Intent::Read).is_none())
    {
        let sink = Lossy(|line, text: &str| {
            let text = text.trim_end_matches(['\r', '\n']);
            let mut item = json!({ "path": scope.name(&inner), "line": line, "text": clip(text, MAX_MATCH_BYTES) });
            if text.len() > MAX_MATCH_BYTES {
                item["truncated"] = true.into();
            }
            Ok(found.push(item))
        });
        let searched = text::open(scope, &inner).and_then(|(file, _)| searcher.search_reader(&matcher, file, sink));
        // A file that could not be searched leaves the list incomplete.
        found.truncated |= searched.is_err();
        if found.is_full() {
            break;
        }
    }
    Ok(found.into_result("matches"))
}

/// The regular files under `start`, in order, without what git ignores. Symlinks are not followed.
fn walk<'a>(scope: &'a Scope<'_>, start: &Path) -> impl Iterator<Item = PathBuf> + use<'a> {
    let (start, hidden) = (scope.real.join(start), scope.workspace.hidden.clone());
    // Inside a repository, the rules stop at its top. Without one they still apply.
    let in_repository = start.ancestors().any(|folder| folder.join(".git").exists());
    let walk = WalkBuilder::new(&start)
        .hidden(false)
        .ignore(false)
        .git_global(false)
        .require_git(in_repository)
        .sort_by_file_name(Ord::cmp)
        .filter_entry(move |entry| entry.file_name() != ".git" && hidden.iter().all(|hidden| hidden != entry.path()))
        .build();
    let (files, real) =
        (walk.flatten().filter(|entry| entry.file_type().is_some_and(|kind| kind.is_file())), &scope.real);
    files.filter_map(move |entry| entry.path().strip_prefix(real).ok().map(Path::to_owned))
}

fn bad_pattern(error: impl std::fmt::Display) -> Error {
    Error::new(ErrorCode::InvalidInput, format!("the pattern is not valid: {error}"))
}
