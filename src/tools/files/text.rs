//! `files.read`, `files.write` and `files.edit`.

use std::{
    io::{self, Read, Seek, SeekFrom, Write},
    path::Path,
};

use cap_std::fs::OpenOptions;
use rhizo_schemas::{Error, ErrorCode, fleet::Bytes};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::system::lock;
use crate::tools::{
    page::Page,
    scope::{Scope, failed, here},
    workspace::Intent,
};

/// `edit` holds the whole file in memory.
const MAX_EDIT_BYTES: u64 = 16 << 20;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct ReadInput {
    path: String,
    /// The byte to start at
    offset: Option<u64>,
    /// The most bytes to read
    #[schemars(range(min = 4))]
    limit: Option<u64>,
}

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
    #[schemars(length(min = 1))]
    old: String,
    new: String,
}

pub(super) trait Content: Read + Seek {}

impl<T: Read + Seek> Content for T {}

/// Opens a regular file, and gives its size. Opening a pipe would block for good.
pub(super) fn open(scope: &Scope<'_>, inner: &Path) -> io::Result<(Box<dyn Content>, u64)> {
    if let Some(bytes) = scope.workspace.overlay.as_ref().and_then(|overlay| overlay.read(&scope.real.join(inner))) {
        return Ok((Box::new(io::Cursor::new(bytes.clone())), bytes.len() as u64));
    }
    match scope.dir.metadata(here(inner))? {
        metadata if metadata.is_file() => Ok((Box::new(scope.dir.open(inner)?), metadata.len())),
        metadata if metadata.is_dir() => Err(io::Error::other("it is a folder; use `files.list`")),
        _ => Err(io::Error::other("it is not a regular file")),
    }
}

pub(super) fn read_whole(scope: &Scope<'_>, inner: &Path, most: u64) -> io::Result<Vec<u8>> {
    let ((file, size), mut bytes) = (open(scope, inner)?, Vec::new());
    if size > most || file.take(most + 1).read_to_end(&mut bytes)? as u64 > most {
        return Err(io::Error::other(format!("it is over {}, too large for this", Bytes(most))));
    }
    Ok(bytes)
}

pub(super) fn read(scope: &Scope<'_>, ReadInput { path, offset, limit }: ReadInput) -> Result<Value, Error> {
    let inner = scope.locate(Some(&path), Intent::Read)?;
    let (offset, mut bytes) = (offset.unwrap_or(0), Vec::new());
    let size = open(scope, &inner).and_then(|(mut file, size)| {
        file.seek(SeekFrom::Start(offset))?;
        file.take(limit.unwrap_or(u64::MAX).min(scope.room as u64)).read_to_end(&mut bytes).map(|_| size)
    });
    let size = size.map_err(|error| failed(&path, &error))?;
    let page = Page::decode(&bytes, offset + (bytes.len() as u64) < size, scope.room.saturating_sub(128));
    let mut result = json!({ "text": page.text, "size": size });
    let end = offset + page.used as u64;
    if end < size {
        (result["truncated"], result["next_offset"]) = (true.into(), end.into());
    }
    if page.lossy {
        result["lossy"] = true.into();
    }
    Ok(result)
}

pub(super) fn write(scope: &Scope<'_>, WriteInput { path, text }: WriteInput) -> Result<Value, Error> {
    let inner = scope.locate(Some(&path), Intent::Write)?;
    let _writing = lock(&scope.workspace.writing);
    replace(scope, &inner, text.as_bytes()).map_err(|error| failed(&path, &error))?;
    Ok(json!({}))
}

pub(super) fn edit(scope: &Scope<'_>, EditInput { path, old, new }: EditInput) -> Result<Value, Error> {
    // Whether an edit applies tells what the file holds.
    scope.locate(Some(&path), Intent::Read)?;
    let inner = scope.locate(Some(&path), Intent::Write)?;
    let _writing = lock(&scope.workspace.writing);
    let bytes = read_whole(scope, &inner, MAX_EDIT_BYTES).map_err(|error| failed(&path, &error).ran(false))?;
    let edited = splice(&bytes, &old, &new)
        .map_err(|problem| Error::new(ErrorCode::OperationFailed, format!("`{path}`: {problem}")).ran(false))?;
    replace(scope, &inner, &edited).map_err(|error| failed(&path, &error))?;
    Ok(json!({}))
}

/// Replaces the one `old`, and keeps every other byte. In a file with CRLF, `\n` stands for that.
fn splice(bytes: &[u8], old: &str, new: &str) -> Result<Vec<u8>, String> {
    let crlf = |text: &str| text.replace("\r\n", "\n").replace('\n', "\r\n");
    let uses_crlf = bytes.iter().position(|&byte| byte == b'\n').is_some_and(|at| bytes[..at].ends_with(b"\r"));
    let mut forms = [(old.to_owned(), new.to_owned()), (crlf(old), crlf(new))];
    if uses_crlf {
        forms.reverse();
    }
    for (old, new) in forms {
        let from = |start: usize| memchr::memmem::find(&bytes[start..], old.as_bytes()).map(|at| start + at);
        let places: Vec<usize> = std::iter::successors(from(0), |at| from(at + 1)).take(2).collect();
        match places[..] {
            [] => {}
            [at] => return Ok([&bytes[..at], new.as_bytes(), &bytes[at + old.len()..]].concat()),
            _ => return Err("`old` stands in several places; include more of the text around the one you mean".into()),
        }
    }
    Err("`old` is not in the file; read it again and copy the text exactly".into())
}

/// Writes beside the file and renames, so that a crash leaves the old text or the new and never half.
fn replace(scope: &Scope<'_>, inner: &Path, bytes: &[u8]) -> io::Result<()> {
    let (dir, existing) = (&scope.dir, scope.dir.metadata(here(inner)).ok());
    if existing.as_ref().is_some_and(|existing| !existing.is_file()) {
        return Err(io::Error::other("it is not a regular file"));
    }
    // Renaming over it would ignore its mode.
    if existing.as_ref().is_some_and(|existing| existing.permissions().readonly()) {
        return Err(io::Error::other("it is read-only"));
    }
    if let Some(overlay) = &scope.workspace.overlay {
        return overlay.write(scope.real.join(inner), bytes);
    }
    let parent = here(inner.parent().unwrap_or(inner));
    dir.create_dir_all(parent)?;
    let draft = parent.join(format!(".rhizo-{}", scope.call));
    let _ = dir.remove_file(&draft);
    let written = dir.open_with(&draft, OpenOptions::new().write(true).create_new(true)).and_then(|mut file| {
        existing.map(|existing| file.set_permissions(existing.permissions())).transpose()?;
        file.write_all(bytes)?;
        file.sync_all()?;
        dir.rename(&draft, dir, inner)?;
        dir.open(parent)?.sync_all()
    });
    written.inspect_err(|_| drop(dir.remove_file(&draft)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_edit_keeps_the_line_ends_and_the_mark_of_a_windows_file() {
        let edited = splice("\u{feff}a\r\nb\r\nc\r\n".as_bytes(), "a\nb", "x\ny\nz");
        assert_eq!(edited.unwrap(), "\u{feff}x\r\ny\r\nz\r\nc\r\n".as_bytes());
    }

    #[test]
    fn an_edit_must_fit_exactly_one_place() {
        assert!(splice(b"aaa", "aa", "b").unwrap_err().contains("several places"));
        assert!(splice(b"a a", "c", "b").unwrap_err().contains("not in the file"));
    }
}
