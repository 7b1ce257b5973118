//! `files.read`: a page of a file, by bytes or by lines.

use std::{
    io::{self, BufRead, BufReader, Read, Seek, SeekFrom},
    ops::Range,
    path::Path,
    sync::Arc,
};

use rhizo_actors::CallContext;
use rhizo_schemas::{Error, ErrorCode};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    content, guidance,
    turn::{Turn, Version},
};
use crate::tools::{
    page::Page,
    policy::Intent,
    scope::{Scope, failed},
    workspace::Workspace,
};

/// What a result needs besides its text.
const FRAME_BYTES: usize = 192;

/// What a line's number adds to it for a model.
const NUMBER_BYTES: usize = 8;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct ReadInput {
    path: String,
    /// The line to start at, from 1
    #[schemars(range(min = 1))]
    line: Option<u64>,
    /// How many lines to read
    #[schemars(range(min = 1))]
    lines: Option<usize>,
    /// Or the byte to start at
    offset: Option<u64>,
    /// The most bytes to read
    #[schemars(range(min = 4))]
    limit: Option<u64>,
}

/// Where a page starts.
struct Start {
    offset: u64,
    line: u64,
}

pub(super) async fn read(workspace: Arc<Workspace>, call: CallContext, input: ReadInput) -> Result<Value, Error> {
    if input.line.is_some_and(|line| line > 1) && input.offset.is_some_and(|offset| offset > 0) {
        return Err(Error::new(ErrorCode::InvalidInput, "give either `line` or `offset`, and not both").ran(false));
    }
    let turn = Turn::take(workspace, call, input.path.clone(), &[Intent::Read]).await?;
    let reading = turn.run(|scope, turn| {
        // First, so that a change meanwhile counts as one that the task has not seen.
        let version = turn.version(scope);
        Ok((version, read_page(scope, &turn.inner, input)))
    });
    let (version, page) = reading.await?;
    match (version, &page) {
        (Ok(version), Ok((_, span, size))) => turn.note_read(&version, span, *size).await?,
        (Ok(version), Err(_)) if version == Version::absent() => turn.note(&version),
        _ => {}
    }
    page.map(|(result, ..)| result)
}

/// The result, the bytes that it covers, and the size of the whole.
fn read_page(scope: &Scope<'_>, inner: &Path, input: ReadInput) -> Result<(Value, Range<u64>, u64), Error> {
    let ReadInput { path, line, lines, offset, limit } = input;
    let by_lines = line.is_some() || lines.is_some() || scope.is_direct;
    let room = scope.room.saturating_sub(FRAME_BYTES);
    let mut bytes = Vec::new();
    let mut load = || {
        let (mut file, size) = content::open_text(scope, inner)?;
        let start = match (line.filter(|line| *line > 1), offset.unwrap_or(0)) {
            (Some(line), _) => find_line(&mut file, line)?,
            (None, offset) if by_lines => Start { offset, line: line_at(&mut file, offset)? },
            (None, offset) => Start { offset, line: 1 },
        };
        file.seek(SeekFrom::Start(start.offset))?;
        file.take(limit.unwrap_or(u64::MAX).min(scope.room as u64)).read_to_end(&mut bytes)?;
        io::Result::Ok((start, size))
    };
    let (start, size) = load().map_err(|error| failed(&path, &error))?;

    let decode = |bytes: &[u8]| Page::decode(bytes, start.offset + (bytes.len() as u64) < size, room);
    let mut page = decode(&bytes);
    if by_lines {
        let is_all = start.offset + page.used as u64 >= size;
        let added = if scope.is_direct { NUMBER_BYTES } else { 0 };
        page = decode(&bytes[..whole_lines(&bytes[..page.used], is_all, lines, added, room)]);
    }
    let end = start.offset + page.used as u64;
    let mut result = json!({ "text": page.text, "size": size });
    if by_lines {
        result["line"] = start.line.into();
    }
    if end < size {
        result["truncated"] = true.into();
        result["next_offset"] = end.into();
        if by_lines && page.text.ends_with('\n') {
            result["next_line"] = (start.line + page.text.matches('\n').count() as u64).into();
        }
    }
    if page.lossy {
        result["lossy"] = true.into();
    }
    guidance::offer(scope, inner);
    Ok((result, start.offset..end, size))
}

fn find_line(file: &mut impl Read, line: u64) -> io::Result<Start> {
    let mut reader = BufReader::new(file);
    let mut offset = 0;
    for passed in 0..line - 1 {
        match reader.skip_until(b'\n')? {
            0 => return Err(io::Error::other(format!("it has only {passed} lines"))),
            length => offset += length as u64,
        }
    }
    Ok(Start { offset, line })
}

/// The number of the line that a byte is in.
fn line_at(file: &mut impl Read, offset: u64) -> io::Result<u64> {
    let mut reader = BufReader::new(file.take(offset));
    let mut line = 1;
    while let length @ 1.. = reader.fill_buf()?.len() {
        line += memchr::memchr_iter(b'\n', reader.buffer()).count() as u64;
        reader.consume(length);
    }
    Ok(line)
}

/// The length of the first lines that fit `room`, if each grows by `added`. One line that is too long is kept in part.
fn whole_lines(bytes: &[u8], is_all: bool, most: Option<usize>, added: usize, room: usize) -> usize {
    let mut length = 0;
    for (place, line) in bytes.split_inclusive(|byte| *byte == b'\n').take(most.unwrap_or(usize::MAX)).enumerate() {
        let fits = length + line.len() + (place + 1) * added <= room;
        if place > 0 && !(fits && (is_all || line.ends_with(b"\n"))) {
            break;
        }
        length += line.len();
    }
    length
}

/// Numbered lines, and how to go on.
pub(super) fn show(result: &Value) -> String {
    let text = result["text"].as_str().unwrap_or_default();
    if text.contains('\0') {
        return format!("[It is not text, and has {} bytes.]", result["size"]);
    }
    if text.is_empty() {
        return if result["size"] == 0 { "[The file is empty.]" } else { "[That is past the end of the file.]" }.into();
    }
    let numbers = result["line"].as_u64().unwrap_or(1)..;
    let mut lines: Vec<String> = numbers
        .zip(text.trim_start_matches('\u{feff}').lines())
        .map(|(number, line)| format!("{number}\t{line}"))
        .collect();
    if let Some(line) = result["next_line"].as_u64() {
        lines.push(format!("[There is more, of {} bytes in all: go on with line {line}.]", result["size"]));
    } else if let Some(offset) = result["next_offset"].as_u64() {
        lines.push(format!("[That line is cut: go on with offset {offset}.]"));
    }
    if result["lossy"] == true {
        lines.push("[Bytes that are not UTF-8 are shown as \u{fffd}.]".into());
    }
    lines.join("\n")
}
