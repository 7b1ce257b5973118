//! Reading the files that people type.

use std::{
    env,
    fs::File,
    io::{self, Read},
    path::Path,
};

use rhizo_schemas::{Error, ErrorCode, fleet::Source, text::normalise};
use rustix::fs::{Mode, OFlags};
use sha2::{Digest, Sha256};
use std::io::BufRead;

/// No settings file or script comes near this. It keeps a wrong path from filling memory.
const MAX_FILE_BYTES: u64 = 16 << 20;

/// An error message quotes its script, so any other kind of file could be read through one.
pub(crate) fn is_script(real: &Path) -> bool {
    real.extension().is_some_and(|ending| ending == "js" || ending == "mjs")
}

/// A settings file, named in messages by its path from the current folder.
pub(crate) fn read_source(path: &Path) -> Result<Source, Error> {
    let current = env::current_dir().unwrap_or_default();
    let label = path.strip_prefix(current).unwrap_or(path).display().to_string();
    let text =
        read_text(path).map_err(|problem| Error::new(ErrorCode::InvalidConfig, format!("{label}: {problem}")))?;
    Ok(Source::new(label, &text))
}

/// Reads a regular file that a person has typed, as [`decode`] does.
pub fn read_text(path: &Path) -> Result<String, String> {
    decode(open_regular(path).map_err(|error| error.to_string())?)
}

/// Opens a file to read, unless it is a FIFO, a device or the like, which could block or never end.
pub(crate) fn open_regular(path: &Path) -> io::Result<File> {
    let special = || io::Error::other("it is not a regular file; put one in its place");
    if !path.metadata()?.is_file() {
        return Err(special());
    }
    // It may have been replaced since.
    let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOCTTY;
    let file = File::from(rustix::fs::open(path, flags, Mode::empty())?);
    if file.metadata()?.is_file() { Ok(file) } else { Err(special()) }
}

/// Reads text that a person has typed: up to 16 MiB of UTF-8, or of UTF-16 with its mark, with any line ends.
///
/// The error says what is wrong, and leaves it to the caller to say where.
pub fn decode(from: impl Read) -> Result<String, String> {
    let mut bytes = Vec::new();
    from.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes).map_err(|error| error.to_string())?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err("it is over 16 MiB".into());
    }
    let (text, encoding, is_damaged) = encoding_rs::UTF_8.decode(&bytes);
    if is_damaged {
        let line = text.split(char::REPLACEMENT_CHARACTER).next().unwrap_or_default().matches('\n').count() + 1;
        return Err(format!("line {line} is not {}; save the file in that encoding", encoding.name()));
    }
    Ok(normalise(&text))
}

/// Where a project keeps its instructions for agents. The first that exists counts.
pub(crate) const INSTRUCTION_FILES: [&str; 3] = ["AGENTS.md", "CLAUDE.md", ".claude/CLAUDE.md"];

/// Reads a file whose links are resolved. Its text goes to a provider, so it must be the project's own Markdown.
pub(crate) fn read_own_markdown(root: &Path, real: &Path) -> Result<String, String> {
    if !real.starts_with(root) || real.extension().is_none_or(|ending| ending != "md") {
        return Err("it leads to a file that is not the project's Markdown".into());
    }
    read_text(real)
}

/// A project's instructions for agents.
pub(crate) fn read_instructions(root: &Path, warnings: &mut Vec<String>) -> String {
    const MAX_BYTES: usize = 64 * 1024;
    let find = |name| Some((name, root.join(name).canonicalize().ok().filter(|path| path.is_file())?));
    let Some((name, path)) = INSTRUCTION_FILES.into_iter().find_map(find) else { return String::new() };
    let text = read_own_markdown(root, &path)
        .inspect_err(|problem| warnings.push(format!("{name} is left out: {problem}")))
        .unwrap_or_default();
    if text.len() > MAX_BYTES {
        warnings.push(format!("{name} is over 64 KiB, and models get only that much"));
    }
    rhizo_schemas::text::clip(&text, MAX_BYTES).into_owned()
}

/// What trust pins of a file.
pub(crate) fn content_hash(path: &Path) -> io::Result<String> {
    let mut file = io::BufReader::new(open_regular(path)?);
    let mut hasher = Sha256::new();
    while let size @ 1.. = file.fill_buf()?.len() {
        hasher.update(file.buffer());
        file.consume(size);
    }
    Ok(format!("sha256 {}", hex::encode(hasher.finalize())))
}
