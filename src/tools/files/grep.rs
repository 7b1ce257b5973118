//! `files.grep`.

use std::{io, path::Path};

use grep_regex::RegexMatcherBuilder;
use grep_searcher::{BinaryDetection, Searcher, SearcherBuilder, Sink, SinkContext, SinkContextKind, SinkMatch};
use rhizo_schemas::{Error, text::clip};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    content,
    search::{Found, Reach, bad_pattern, glob_matcher, walk},
};
use crate::tools::{
    policy::Intent,
    scope::{Scope, failed, here},
};

const MAX_MATCH_BYTES: usize = 1000;

/// The longest line that it will hold.
const MAX_LINE_BYTES: usize = 16 << 20;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct GrepInput {
    #[schemars(length(max = 4096))]
    pattern: String,
    /// A file or folder
    path: Option<String>,
    /// Only files like *.rs or src/**/*.{js,ts}
    #[schemars(length(max = 4096))]
    glob: Option<String>,
    /// Lines to show around each match
    #[schemars(range(max = 100))]
    context: Option<usize>,
}

pub(super) fn grep(scope: &Scope<'_>, GrepInput { pattern, path, glob, context }: GrepInput) -> Result<Value, Error> {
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
    // As in .gitignore, a glob without a slash is for a name at any depth.
    let glob =
        glob.filter(|glob| !glob.is_empty()).map(|glob| if glob.contains('/') { glob } else { format!("**/{glob}") });
    let glob = glob.as_deref().map(glob_matcher).transpose()?;
    let is_chosen = |inner: &Path| {
        let from_start = inner.strip_prefix(&start).unwrap_or(inner);
        glob.as_ref().is_none_or(|glob| glob.is_match(scope.name(inner)) || glob.is_match(from_start))
    };
    let mut searcher = SearcherBuilder::new()
        .binary_detection(BinaryDetection::quit(0))
        .heap_limit(Some(MAX_LINE_BYTES))
        .before_context(context.unwrap_or(0))
        .after_context(context.unwrap_or(0))
        .build();

    let mut found = Found::new(scope);
    for inner in walk(scope, &start, Reach::everywhere()) {
        if !is_chosen(&inner) || scope.workspace.objection(&scope.real.join(&inner), Intent::Read).is_some() {
            continue;
        }
        let mut matches = Matches { path: scope.name(&inner), found: &mut found, before: Vec::new(), latest: None };
        let searched =
            content::open(scope, &inner).and_then(|(file, _)| searcher.search_reader(&matcher, file, &mut matches));
        matches.finish_latest();
        // A file that could not be searched leaves the list incomplete.
        found.truncated |= searched.is_err();
        if found.is_full() {
            break;
        }
    }
    Ok(found.into_result("matches"))
}

/// The matches of one file. A line of context goes with one match only.
struct Matches<'a> {
    path: String,
    found: &'a mut Found,
    before: Vec<String>,
    /// The match to which lines of context may still be added, with those.
    latest: Option<(Value, Vec<String>)>,
}

impl Matches<'_> {
    /// Returns whether there is room for more.
    fn finish_latest(&mut self) -> bool {
        let Some((mut item, after)) = self.latest.take() else { return true };
        if !after.is_empty() {
            item["after"] = after.into();
        }
        self.found.push(item)
    }
}

impl Sink for Matches<'_> {
    type Error = io::Error;

    fn matched(&mut self, _: &Searcher, found: &SinkMatch<'_>) -> io::Result<bool> {
        if !self.finish_latest() {
            return Ok(false);
        }
        let text = line_text(found.bytes());
        let mut item = json!({ "path": self.path, "line": found.line_number(), "text": clip(&text, MAX_MATCH_BYTES) });
        if text.len() > MAX_MATCH_BYTES {
            item["truncated"] = true.into();
        }
        if !self.before.is_empty() {
            item["before"] = std::mem::take(&mut self.before).into();
        }
        self.latest = Some((item, Vec::new()));
        Ok(true)
    }

    fn context(&mut self, _: &Searcher, context: &SinkContext<'_>) -> io::Result<bool> {
        let text = clip(&line_text(context.bytes()), MAX_MATCH_BYTES).into_owned();
        match (context.kind(), &mut self.latest) {
            (SinkContextKind::After, Some((_, after))) => after.push(text),
            _ => self.before.push(text),
        }
        Ok(true)
    }
}

fn line_text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).trim_end_matches(['\r', '\n']).into()
}

/// Each file's name, and under it `line:text` for a match and `line-text` for context.
pub(super) fn show(result: &Value) -> String {
    let texts = |lines: &Value| -> Vec<String> { serde_json::from_value(lines.clone()).unwrap_or_default() };
    let mut lines = Vec::new();
    let mut path = None;
    for found in result["matches"].as_array().into_iter().flatten() {
        if path != found["path"].as_str() {
            path = found["path"].as_str();
            lines.push(path.unwrap_or_default().to_owned());
        }
        let line = found["line"].as_u64().unwrap_or(1) as usize;
        let before = texts(&found["before"]);
        lines
            .extend((line.saturating_sub(before.len())..).zip(before).map(|(number, text)| format!("{number}-{text}")));
        lines.push(format!("{line}:{}", found["text"].as_str().unwrap_or_default()));
        lines.extend((line + 1..).zip(texts(&found["after"])).map(|(number, text)| format!("{number}-{text}")));
    }
    if result["truncated"] == true {
        lines.push("[There may be more: narrow the search with `path` or `glob`.]".into());
    }
    if lines.is_empty() { "Nothing matches.".into() } else { lines.join("\n") }
}
