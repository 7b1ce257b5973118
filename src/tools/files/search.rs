//! `files.list` and `files.glob`.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

use globset::{GlobBuilder, GlobMatcher};
use rhizo_schemas::{Error, ErrorCode};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::tools::{
    policy::Intent,
    scope::{Scope, failed, here},
    walk::Walk,
};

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

/// A list that stops growing when the result is full, and says so.
pub(super) struct Found {
    room: usize,
    items: Vec<Value>,
    bytes: usize,
    pub(super) truncated: bool,
}

impl Found {
    pub(super) fn new(scope: &Scope<'_>) -> Self {
        Self { room: scope.room.saturating_sub(128), items: Vec::new(), bytes: 0, truncated: false }
    }

    /// Returns whether there was room.
    pub(super) fn push(&mut self, item: Value) -> bool {
        self.bytes += item.to_string().len() + 1;
        if self.is_full() {
            self.truncated = true;
        } else {
            self.items.push(item);
        }
        !self.is_full()
    }

    pub(super) fn is_full(&self) -> bool {
        self.bytes > self.room
    }

    pub(super) fn into_result(self, key: &str) -> Value {
        let mut result = json!({ key: self.items });
        if self.truncated {
            result["truncated"] = true.into();
        }
        result
    }
}

pub(super) fn list(scope: &Scope<'_>, ListInput { path }: ListInput) -> Result<Value, Error> {
    let inner = scope.locate(path.as_deref(), Intent::Find)?;
    let mut entries = BTreeMap::new();
    let overlaid = scope.overlaid(&inner);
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
    let matcher = glob_matcher(&pattern)?;
    let mut found = Found::new(scope);
    for name in walk(scope, &scope.locate(None, Intent::Find)?, Reach::of(&pattern)).map(|inner| scope.name(&inner)) {
        let is_new = after.as_ref().is_none_or(|after| Path::new(&name) > Path::new(after));
        if is_new && matcher.is_match(&name) && !found.push(name.into()) {
            break;
        }
    }
    Ok(found.into_result("paths"))
}

/// The folders in which a pattern can find anything.
pub(super) struct Reach {
    /// What the names of a folder's path must match, as far as the pattern says.
    levels: Vec<GlobMatcher>,
    goes_deeper: bool,
}

impl Reach {
    pub(super) fn everywhere() -> Self {
        Self { levels: Vec::new(), goes_deeper: true }
    }

    fn of(pattern: &str) -> Self {
        let parts: Vec<&str> = pattern.trim_start_matches("./").split('/').collect();
        // `**` can match a slash, and a part that is no pattern by itself has one inside its braces.
        let of_one_name = |part: &&str| if part.contains("**") { None } else { glob_matcher(part).ok() };
        let mut levels: Vec<GlobMatcher> = parts.iter().map_while(of_one_name).collect();
        let goes_deeper = levels.len() < parts.len();
        levels.truncate(parts.len() - 1);
        Self { levels, goes_deeper }
    }

    fn includes(&self, folder: &Path) -> bool {
        let fits =
            |(level, name)| self.levels.get(level).map_or(self.goes_deeper, |it: &GlobMatcher| it.is_match(name));
        folder.iter().enumerate().all(fits)
    }
}

pub(super) fn glob_matcher(pattern: &str) -> Result<GlobMatcher, Error> {
    let glob = GlobBuilder::new(pattern.trim_start_matches("./")).literal_separator(true).build();
    Ok(glob.map_err(bad_pattern)?.compile_matcher())
}

pub(super) fn show_entries(result: &Value) -> String {
    let line = |entry: &Value| {
        let name = entry["name"].as_str().unwrap_or_default();
        match entry["kind"].as_str().unwrap_or_default() {
            "folder" => format!("{name}/"),
            "file" => format!("{name} ({} bytes)", entry["size"]),
            kind => format!("{name} ({kind})"),
        }
    };
    let mut lines: Vec<String> = result["entries"].as_array().into_iter().flatten().map(line).collect();
    if result["truncated"] == true {
        lines.push("[There are more: `files.glob` gives them a page at a time.]".into());
    }
    if lines.is_empty() { "The folder is empty.".into() } else { lines.join("\n") }
}

pub(super) fn show_paths(result: &Value) -> String {
    let mut lines: Vec<&str> = result["paths"].as_array().into_iter().flatten().filter_map(Value::as_str).collect();
    if result["truncated"] == true {
        lines.push("[There are more: pass the last path as `after`.]");
    }
    if lines.is_empty() { "No file matches.".into() } else { lines.join("\n") }
}

/// The regular files under `start`, in order, without what git ignores. Symlinks are not followed.
pub(super) fn walk<'a>(scope: &'a Scope<'_>, start: &Path, reach: Reach) -> Box<dyn Iterator<Item = PathBuf> + 'a> {
    let overlaid = scope.overlaid(start);
    let real = scope.real.clone();
    let named = scope.folder.clone();
    let enters = move |folder: &Path| folder.strip_prefix(&real).is_ok_and(|inner| reach.includes(&named.join(inner)));
    let files = Walk::new(&scope.real.join(start), &scope.workspace.hidden).entering(enters).files();
    let files = files.filter_map(|path| path.strip_prefix(&scope.real).ok().map(Path::to_owned));
    if overlaid.is_empty() {
        return Box::new(files);
    }
    Box::new(files.chain(overlaid.into_iter().map(|(path, _)| path)).collect::<BTreeSet<_>>().into_iter())
}

pub(super) fn bad_pattern(error: impl std::fmt::Display) -> Error {
    Error::new(ErrorCode::InvalidInput, format!("the pattern is not valid: {error}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_reaches_the_folders_of_what_it_matches_and_no_others() {
        let files = ["a.rs", "src/a.rs", "src/x/a.rs", "src/x/y/a.rs", "docs/a.md", "docs/x/a.rs"];
        for (pattern, unreached) in [
            ("*.rs", Some("src")),
            ("./src/*.rs", Some("src/x")),
            ("src/**/*.rs", Some("docs")),
            ("*/x/*", Some("src/x/y")),
            ("{src,lib}/*.{rs,md}", Some("docs")),
            ("src/{x/y,x}/a.rs", Some("docs")),
            ("{src/x,docs}/*", None),
            ("sr[a-c]/*.rs", Some("docs")),
            ("**", None),
        ] {
            let reach = Reach::of(pattern);
            let matcher = glob_matcher(pattern).unwrap();
            let matched: Vec<&Path> = files.iter().filter(|file| matcher.is_match(file)).map(Path::new).collect();
            assert!(
                !matched.is_empty() && matched.iter().all(|file| reach.includes(file.parent().unwrap())),
                "{pattern}"
            );
            assert!(unreached.is_none_or(|folder| !reach.includes(folder.as_ref())), "{pattern}");
        }
    }
}
