//! What a server's program writes.

use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader, DuplexStream},
    process::ChildStdout,
};

/// A longer line is passed on in pieces, and left as it is.
const MAX_REPAIRED_BYTES: u64 = 4 << 20;

/// A server in JavaScript that cuts text can leave half of a surrogate pair, for which the whole reply would be dropped.
pub(crate) fn repaired(stdout: ChildStdout) -> DuplexStream {
    let (mut stdout, (mut writer, reader)) = (BufReader::new(stdout), tokio::io::duplex(64 * 1024));
    tokio::spawn(async move {
        let mut line = Vec::new();
        let mut starts_line = true;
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
