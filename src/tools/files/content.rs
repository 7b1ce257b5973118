//! Opening a file of the workspace.

use std::{
    io::{self, Read, Seek},
    path::Path,
};

use encoding_rs::{Encoding, UTF_8, UTF_16LE};
use rhizo_schemas::fleet::Bytes;

use crate::tools::scope::{Scope, here};

/// An edit, and a read of UTF-16, hold the whole file in memory.
pub(super) const MAX_WHOLE_BYTES: u64 = 16 << 20;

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

/// Opens a file as UTF-8, and gives its size as that.
pub(super) fn open_text(scope: &Scope<'_>, inner: &Path) -> io::Result<(Box<dyn Content>, u64)> {
    let (mut file, size) = open(scope, inner)?;
    let mut mark = Vec::new();
    file.by_ref().take(2).read_to_end(&mut mark)?;
    file.rewind()?;
    let Some(utf16) = Utf16::of(&mark) else { return Ok((file, size)) };
    let text = utf16.0.decode(&read_whole(scope, inner, MAX_WHOLE_BYTES)?).0.into_owned();
    let size = text.len() as u64;
    Ok((Box::new(io::Cursor::new(text)), size))
}

/// One of the two byte orders of UTF-16.
#[derive(Clone, Copy)]
pub(super) struct Utf16(&'static Encoding);

impl Utf16 {
    /// The one that a file's mark names.
    pub(super) fn of(bytes: &[u8]) -> Option<Self> {
        Encoding::for_bom(bytes).map(|(encoding, _)| Self(encoding)).filter(|found| found.0 != UTF_8)
    }

    /// Fails for bytes that [`encode`](Self::encode) would not give back.
    pub(super) fn decode(self, bytes: &[u8]) -> io::Result<String> {
        match self.0.decode_with_bom_removal(bytes) {
            (text, false) => Ok(text.into_owned()),
            (_, true) => Err(io::Error::other("it has the mark of UTF-16, and is not valid as that")),
        }
    }

    pub(super) fn encode(self, text: &str) -> Vec<u8> {
        let to_bytes = if self.0 == UTF_16LE { u16::to_le_bytes } else { u16::to_be_bytes };
        [0xfeff].into_iter().chain(text.encode_utf16()).flat_map(to_bytes).collect()
    }
}
