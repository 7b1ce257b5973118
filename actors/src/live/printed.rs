//! What a command prints, as a person wants to read it: its start and its end, in a fixed amount of memory.

use std::collections::VecDeque;

/// Output of up to this size is shown whole.
const WHOLE_BYTES: usize = 8 * 1024;

/// More is kept than is shown, so that a secret which a cut has halved is cut away too.
const KEPT_START_BYTES: usize = 6 * 1024;
const KEPT_END_BYTES: usize = 10 * 1024;

#[derive(Clone, Default)]
pub(super) struct Printed {
    start: Vec<u8>,
    end: VecDeque<u8>,
    total: u64,
}

impl Printed {
    pub(super) fn push(&mut self, bytes: &[u8]) {
        self.total += bytes.len() as u64;
        self.start.extend(&bytes[..bytes.len().min(KEPT_START_BYTES - self.start.len())]);
        let last = &bytes[bytes.len().saturating_sub(KEPT_END_BYTES)..];
        self.end.drain(..(self.end.len() + last.len()).saturating_sub(KEPT_END_BYTES));
        self.end.extend(last);
    }

    /// All of it, or its first 2 KiB and its last 6 KiB around a mark.
    pub(super) fn text(mut self, mask: impl Fn(String) -> String) -> String {
        let end = mask(as_on_screen(self.end.make_contiguous()));
        if self.total <= WHOLE_BYTES as u64 {
            return end;
        }
        let start = mask(as_on_screen(&self.start));
        let start = &start[..start.floor_char_boundary(start.len() / 3)];
        let start = start.rsplit_once('\n').map_or(start, |(whole_lines, _)| whole_lines);
        let end = &end[end.ceil_char_boundary(end.len() * 2 / 5)..];
        let end = match end.split_once('\n') {
            Some((_, whole_lines)) if !whole_lines.is_empty() => whole_lines,
            _ => end,
        };
        format!("{start}\n[the middle is cut: it printed {} bytes in all]\n{end}", self.total)
    }
}

/// The text that a terminal would leave: without colours, and with only the last state of a line that was redrawn.
fn as_on_screen(bytes: &[u8]) -> String {
    let text = without_colours(&String::from_utf8_lossy(bytes));
    let last_states = text.split('\n').map(|line| line.trim_end_matches('\r').rsplit('\r').next().unwrap_or_default());
    last_states.collect::<Vec<_>>().join("\n")
}

/// Drops the codes that colour a terminal or move its cursor. Some programs print them whatever they are told.
pub(crate) fn without_colours(text: &str) -> String {
    let mut parts = text.split("\u{1b}[");
    let mut plain = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        let code = part.trim_start_matches(|character: char| character.is_ascii_digit() || ";:?".contains(character));
        plain += code.strip_prefix(|character: char| character.is_ascii_alphabetic()).unwrap_or(code);
    }
    plain
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shown(pieces: impl IntoIterator<Item = String>) -> String {
        let mut printed = Printed::default();
        for piece in pieces {
            printed.push(piece.as_bytes());
        }
        printed.text(|text| text.replace("the-secret-value", "[redacted]"))
    }

    #[test]
    fn short_output_is_whole_without_colours_and_redrawn_lines() {
        let pieces = ["\u{1b}[1;3", "2mok\u{1b}[0m\r\n", "10%\r", "100%\rdone\n"];
        assert_eq!(shown(pieces.map(String::from)), "ok\ndone\n");
    }

    #[test]
    fn long_output_keeps_whole_lines_of_its_start_and_end_around_a_mark() {
        let text = shown((0..10_000).map(|number| format!("line {number}\n")));
        assert!(text.starts_with("line 0\n") && text.ends_with("line 9999\n") && text.len() <= WHOLE_BYTES + 100);
        let others: Vec<&str> = text.lines().filter(|line| !line.starts_with("line ")).collect();
        assert_eq!(others, ["[the middle is cut: it printed 98890 bytes in all]"]);
    }

    #[test]
    fn no_cut_leaves_part_of_a_secret() {
        for offset in 0..16 {
            let text = shown([".".repeat(offset), "the-secret-value".repeat(5000), ".".repeat(offset)]);
            assert!(!text.contains('-') && !text.contains("value"), "{text}");
        }
    }
}
