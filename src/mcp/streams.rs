//! What a server's program writes.

use std::sync::{Arc, Mutex, PoisonError};

use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, DuplexStream},
    process::{ChildStderr, ChildStdout},
};

const TAIL_BYTES: usize = 1000;

/// A longer line is passed on in pieces, and left as it is.
const MAX_REPAIRED_BYTES: u64 = 4 << 20;

/// The end of what a program has written to its standard error.
#[derive(Clone, Default)]
pub(super) struct Tail(Arc<Mutex<Vec<u8>>>);

impl Tail {
    pub(super) async fn follow(self, id: String, mut stderr: ChildStderr) {
        let mut chunk = [0; 4096];
        while let Ok(size @ 1..) = stderr.read(&mut chunk).await {
            tracing::debug!(server = id, text = ?String::from_utf8_lossy(&chunk[..size]));
            let mut tail = self.0.lock().unwrap_or_else(PoisonError::into_inner);
            tail.extend(&chunk[..size]);
            let excess = tail.len().saturating_sub(TAIL_BYTES);
            tail.drain(..excess);
        }
    }

    /// The end of a sentence.
    pub(super) fn quoted(&self) -> String {
        let tail = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        // The first word may be the end of a secret, which nothing would know to mask.
        let start = tail.iter().position(|byte| tail.len() < TAIL_BYTES || byte.is_ascii_whitespace());
        match String::from_utf8_lossy(&tail[start.unwrap_or(tail.len())..]).trim() {
            "" => String::new(),
            text => format!("; it last wrote: {text}"),
        }
    }
}

/// A server in JavaScript that cuts text can leave half of a surrogate pair, for which the whole reply would be dropped.
pub(super) fn repaired(stdout: ChildStdout) -> DuplexStream {
    let (mut stdout, (mut writer, reader)) = (BufReader::new(stdout), tokio::io::duplex(64 * 1024));
    tokio::spawn(async move {
        let (mut line, mut starts_line) = (Vec::new(), true);
        while let Ok(1..) = (&mut stdout).take(MAX_REPAIRED_BYTES).read_until(b'\n', &mut line).await {
            if std::mem::replace(&mut starts_line, line.ends_with(b"\n")) && starts_line {
                replace_lone_surrogates(&mut line);
            }
            if writer.write_all(&std::mem::take(&mut line)).await.is_err() {
                break;
            }
        }
    });
    reader
}

fn replace_lone_surrogates(json: &mut [u8]) {
    let unit = |json: &[u8], at: usize| {
        u16::from_str_radix(str::from_utf8(json.get(at..at + 6)?.strip_prefix(b"\\u")?).ok()?, 16).ok()
    };
    let mut at = 0;
    while let Some(found) = json.get(at..).and_then(|rest| memchr::memchr(b'\\', rest)) {
        at += found;
        match (unit(json, at), unit(json, at + 6)) {
            (Some(0xd800..0xdc00), Some(0xdc00..0xe000)) => at += 6,
            (Some(0xd800..0xe000), _) => json[at + 2..at + 6].copy_from_slice(b"fffd"),
            _ => {}
        }
        at += 2;
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_a_lone_surrogate_is_replaced() {
        let mut json = br#""\ud83d\ude00 \ud83d \ude00 \\ud83d \u00e9""#.to_vec();
        super::replace_lone_surrogates(&mut json);
        assert_eq!(serde_json::from_slice::<String>(&json).unwrap(), "😀 \u{fffd} \u{fffd} \\ud83d é");
    }
}
