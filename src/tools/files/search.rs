//! `files.list`, `files.glob` and `files.grep`.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use globset::GlobBuilder;
use grep_regex::RegexMatcherBuilder;
use grep_searcher::{BinaryDetection, SearcherBuilder, sinks::Lossy};
use ignore::WalkBuilder;
use rhizo_schemas::{Error, ErrorCode, text::clip};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use super::text;
use crate::tools::{
    scope::{Scope, failed, here},
    workspace::Intent,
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
struct Found {
    room: usize,
    items: Vec<Value>,
    bytes: usize,
    truncated: bool,
}

impl Found {
    fn new(scope: &Scope<'_>) -> Self {
        Self { room: scope.room.saturating_sub(64), items: Vec::new(), bytes: 0, truncated: false }
    }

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
        self.bytes > self.room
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
    let (mut entries, overlaid) = (BTreeMap::new(), scope.overlaid(&inner));
    match scope.dir.read_dir(here(&inner)) {
        Ok(real) => entries
            .extend(real.flatten().filter_map(|entry| Some((entry.file_name(), describe(&entry.metadata().ok()?))))),
        Err(error) if overlaid.is_empty() => return Err(failed(path.as_deref().unwrap_or("."), &error)),
        Err(_) => {}
    }
    for (file, size) in overlaid {
        let mut names = file.iter().skip(inner.iter().count());
        entries.extend(
            names
                .next()
                .map(|name| (name.to_owned(), if names.next().is_some() { ("folder", 0) } else { ("file", size) })),
        );
    }
    let mut found = Found::new(scope);
    for (name, (kind, size)) in entries {
        let is_hidden = scope.workspace.objection(&scope.real.join(&inner).join(&name), Intent::Find).is_some();
        if !is_hidden && !found.push(json!({ "name": name.to_string_lossy(), "kind": kind, "size": size })) {
            break;
        }
    }
    Ok(found.into_result("entries"))
}

fn describe(metadata: &cap_std::fs::Metadata) -> (&'static str, u64) {
    match metadata.file_type() {
        kind if kind.is_file() => ("file", metadata.len()),
        kind if kind.is_dir() => ("folder", 0),
        kind if kind.is_symlink() => ("symlink", 0),
        _ => ("other", 0),
    }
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
    let mut found = Found::new(scope);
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
    if scope.overlaid(&start).is_empty() {
        scope.dir.metadata(here(&start)).map_err(|error| failed(path.as_deref().unwrap_or("."), &error))?;
    }
    let matcher = RegexMatcherBuilder::new()
        .multi_line(true)
        .crlf(true)
        .line_terminator(Some(b'\n'))
        .build(&pattern)
        .map_err(bad_pattern)?;
    let mut searcher =
        SearcherBuilder::new().binary_detection(BinaryDetection::quit(0)).heap_limit(Some(MAX_LINE_BYTES)).build();
    let mut found = Found::new(scope);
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
fn walk<'a>(scope: &'a Scope<'_>, start: &Path) -> Box<dyn Iterator<Item = PathBuf> + 'a> {
    let overlaid = scope.overlaid(start);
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
    let files = files.filter_map(move |entry| entry.path().strip_prefix(real).ok().map(Path::to_owned));
    if overlaid.is_empty() {
        return Box::new(files);
    }
    Box::new(files.chain(overlaid.into_iter().map(|(path, _)| path)).collect::<BTreeSet<_>>().into_iter())
}

fn bad_pattern(error: impl std::fmt::Display) -> Error {
    Error::new(ErrorCode::InvalidInput, format!("the pattern is not valid: {error}"))
}
