//! `files.write` and `files.edit`.

use std::{fmt::Write, sync::Arc};

use memchr::memmem;
use rhizo_actors::CallContext;
use rhizo_schemas::{
    Error, ErrorCode,
    text::{clip, elide},
};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};
use similar::TextDiff;

use super::{
    content::{self, MAX_WHOLE_BYTES, Utf16},
    draft, guidance, nearest,
    turn::{Turn, Version},
};
use crate::tools::{
    policy::Intent,
    scope::{Scope, failed},
    workspace::Workspace,
};

const CONTEXT_LINES: usize = 2;
const MAX_DIFF_BYTES: usize = 4096;

/// The diff shows so many of the places that were replaced.
const MAX_SHOWN_PLACES: usize = 20;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct WriteInput {
    path: String,
    text: String,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct EditInput {
    path: String,
    /// The exact text, without line numbers
    #[schemars(length(min = 1))]
    old: String,
    new: String,
    replace_all: Option<bool>,
}

pub(super) async fn write(workspace: Arc<Workspace>, call: CallContext, input: WriteInput) -> Result<Value, Error> {
    let turn = Turn::take(workspace, call, input.path, &[Intent::Write]).await?;
    let before = turn.run(|scope, turn| turn.version(scope)).await?;
    let after = Version::of(input.text.as_bytes());
    if before != after && turn.is_news(&before).await? {
        return Err(turn.changed());
    }
    turn.announce(&before, &after).await?;
    let writing = turn.run(move |scope, turn| {
        replace(scope, turn, &before, input.text.as_bytes())?;
        turn.note(&after);
        Ok(json!({}))
    });
    writing.await
}

/// An edit loses nothing that another has written, so it applies to the file as it is now.
pub(super) async fn edit(workspace: Arc<Workspace>, call: CallContext, input: EditInput) -> Result<Value, Error> {
    // Whether an edit applies tells what the file holds.
    let turn = Turn::take(workspace, call, input.path.clone(), &[Intent::Read, Intent::Write]).await?;
    let (before, after, result) = turn.run(|scope, turn| apply(scope, turn, input)).await?;
    if !turn.is_news(&before).await? {
        turn.note(&after);
    }
    Ok(result)
}

/// Replaces the file, unless it has changed in the last moments.
fn replace(scope: &Scope<'_>, turn: &Turn, before: &Version, bytes: &[u8]) -> Result<(), Error> {
    let is_unchanged = || turn.version(scope).is_ok_and(|now| now == *before);
    if !draft::replace(scope, &turn.inner, bytes, is_unchanged).map_err(|error| failed(&turn.path, &error))? {
        return Err(turn.changed());
    }
    scope.workspace.note_written(&scope.real.join(&turn.inner), bytes);
    guidance::offer(scope, &turn.inner);
    Ok(())
}

/// Returns the file's versions before and after, and the call's result.
fn apply(scope: &Scope<'_>, turn: &Turn, input: EditInput) -> Result<(Version, Version, Value), Error> {
    let EditInput { path, old, new, replace_all } = input;
    let refused = |problem: String| Error::new(ErrorCode::OperationFailed, format!("`{path}`: {problem}")).ran(false);
    let mut before =
        content::read_whole(scope, &turn.inner, MAX_WHOLE_BYTES).map_err(|error| failed(&path, &error).ran(false))?;
    let version = Version::of(&before);
    let utf16 = Utf16::of(&before);
    if let Some(utf16) = utf16 {
        before = utf16.decode(&before).map_err(|error| refused(error.to_string()))?.into_bytes();
    }

    let splice = Splice::find(&before, &old, &new, replace_all == Some(true)).map_err(refused)?;
    let after = splice.apply(&before, splice.places.len());
    let saved = match utf16 {
        Some(utf16) => utf16.encode(&String::from_utf8_lossy(&after)),
        None => after,
    };
    replace(scope, turn, &version, &saved)?;
    // Escaping can make a byte six.
    let room = MAX_DIFF_BYTES.min(scope.room / 8);
    let result = json!({ "replaced": splice.places.len(), "diff": elide(&splice.diff(&before), room) });
    Ok((version, Version::of(&saved), result))
}

/// The places where one text gives way to another. Every other byte is kept.
struct Splice {
    places: Vec<usize>,
    old_length: usize,
    new: String,
}

impl Splice {
    /// In a file with CRLF, `\n` stands for that.
    fn find(bytes: &[u8], old: &str, new: &str, all: bool) -> Result<Self, String> {
        let crlf = |text: &str| text.replace("\r\n", "\n").replace('\n', "\r\n");
        let uses_crlf = memchr::memchr(b'\n', bytes).is_some_and(|at| bytes[..at].ends_with(b"\r"));
        let mut forms = [(old.to_owned(), new.to_owned()), (crlf(old), crlf(new))];
        if uses_crlf {
            forms.reverse();
        }
        for (old, new) in forms {
            let places: Vec<usize> = memmem::find_iter(bytes, &old).collect();
            let Some(&first) = places.first() else { continue };
            // A second match may overlap the first.
            if !all && memmem::find(&bytes[first + 1..], old.as_bytes()).is_some() {
                let lines: Vec<String> = places.iter().take(10).map(|at| line_of(bytes, *at).to_string()).collect();
                return Err(format!(
                    "`old` stands in several places (line {}); include more of the text around the one you mean, or set \
                     `replace_all`",
                    lines.join(", ")
                ));
            }
            if (places.len() * new.len().saturating_sub(old.len())) as u64 > MAX_WHOLE_BYTES {
                return Err("that would make it grow by over 16 MiB".into());
            }
            return Ok(Self { places, old_length: old.len(), new });
        }
        Err(format!("`old` is not in the file. {}", nearest::describe(&String::from_utf8_lossy(bytes), old)))
    }

    /// The bytes with the first `count` places replaced.
    fn apply(&self, bytes: &[u8], count: usize) -> Vec<u8> {
        let mut spliced = Vec::with_capacity(bytes.len());
        let mut copied = 0;
        for &place in self.places.iter().take(count) {
            spliced.extend(&bytes[copied..place]);
            spliced.extend(self.new.as_bytes());
            copied = place + self.old_length;
        }
        spliced.extend(&bytes[copied..]);
        spliced
    }

    /// The hunks of a unified diff.
    fn diff(&self, bytes: &[u8]) -> String {
        let after = self.apply(bytes, MAX_SHOWN_PLACES);
        let [before, after] = [bytes, &after].map(String::from_utf8_lossy);
        let diff = TextDiff::from_lines(before.as_ref(), after.as_ref());
        let mut text = String::new();
        for hunk in diff.unified_diff().context_radius(CONTEXT_LINES).iter_hunks() {
            let _ = writeln!(text, "{}", hunk.header());
            for change in hunk.iter_changes() {
                let _ = writeln!(text, "{}{}", change.tag(), clip(change.value().trim_end_matches(['\r', '\n']), 500));
            }
        }
        if self.places.len() > MAX_SHOWN_PLACES {
            let _ = writeln!(text, "[and {} more places]", self.places.len() - MAX_SHOWN_PLACES);
        }
        text
    }
}

fn line_of(bytes: &[u8], at: usize) -> usize {
    1 + memchr::memchr_iter(b'\n', &bytes[..at]).count()
}

pub(super) fn show_write(input: &Value) -> String {
    let lines = input["text"].as_str().unwrap_or_default().lines().count();
    format!("Wrote {}: {lines} line{}.", input["path"].as_str().unwrap_or_default(), if lines == 1 { "" } else { "s" })
}

pub(super) fn show_edit(input: &Value, result: &Value) -> String {
    let path = input["path"].as_str().unwrap_or_default();
    match (result["diff"].as_str(), result["replaced"].as_u64()) {
        (Some(""), _) => format!("{path} is as it was, since `new` is the same as `old`."),
        (diff, Some(places @ 2..)) => format!("Edited {path}, in {places} places:\n{}", diff.unwrap_or_default()),
        (diff, _) => format!("Edited {path}:\n{}", diff.unwrap_or_default()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn edited(text: &str, old: &str, new: &str, all: bool) -> Result<String, String> {
        let splice = Splice::find(text.as_bytes(), old, new, all)?;
        Ok(String::from_utf8(splice.apply(text.as_bytes(), usize::MAX)).unwrap())
    }

    #[test]
    fn an_edit_keeps_the_line_ends_and_the_mark_of_a_windows_file() {
        assert_eq!(
            edited("\u{feff}a\r\nb\r\nc\r\n", "a\nb", "x\ny\nz", false).unwrap(),
            "\u{feff}x\r\ny\r\nz\r\nc\r\n"
        );
    }

    #[test]
    fn an_edit_must_fit_exactly_one_place_unless_it_is_for_all() {
        assert!(edited("aaa", "aa", "b", false).unwrap_err().contains("several places"));
        assert!(edited("a\nb\na", "a", "c", false).unwrap_err().contains("(line 1, 3)"));
        assert!(edited("a a", "c", "b", true).unwrap_err().contains("not in the file"));
        assert_eq!(edited("aaa a", "a", "aa", true).unwrap(), "aaaaaa aa");
    }
}
