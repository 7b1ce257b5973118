//! A stream of any length in a fixed amount of memory: its start, and its end.

use std::collections::VecDeque;

use rhizo_actors::ports::Tail;

use crate::tools::page::{Page, json_width};

pub(super) struct Capture {
    head: Vec<u8>,
    head_size: usize,
    tail: VecDeque<u8>,
    tail_size: usize,
    total: u64,
}

impl Capture {
    pub(super) fn new(head_size: usize, tail_size: usize) -> Self {
        Self { head: Vec::new(), head_size, tail: VecDeque::new(), tail_size, total: 0 }
    }

    pub(super) fn push(&mut self, bytes: &[u8]) {
        self.total += bytes.len() as u64;
        self.head.extend(&bytes[..bytes.len().min(self.head_size - self.head.len())]);
        let last = &bytes[bytes.len().saturating_sub(self.tail_size)..];
        self.tail.drain(..(self.tail.len() + last.len()).saturating_sub(self.tail_size));
        self.tail.extend(last);
    }

    /// Its start within `room` bytes of JSON, and whether that is less than all.
    pub(super) fn head(&self, room: usize) -> (Page, bool) {
        let page = Page::decode(&self.head, self.total > self.head.len() as u64, room);
        let is_cut = (page.used as u64) < self.total;
        (page, is_cut)
    }

    /// Its end within `room` bytes of JSON. If it is `open`, a character that is not all there yet is left out.
    pub(super) fn tail(&self, room: usize, open: bool) -> Tail {
        let bytes: Vec<u8> = self.tail.range(self.tail.len().saturating_sub(room)..).copied().collect();
        let is_cut = (bytes.len() as u64) < self.total;
        let halved = bytes.iter().take(3).take_while(|byte| is_cut && **byte & 0xc0 == 0x80).count();
        let (Page { text, lossy, .. }, mut used) = (Page::decode(&bytes[halved..], open, usize::MAX), 0);
        let fitting = text.char_indices().rev().take_while(|(_, character)| {
            used += json_width(*character);
            used <= room
        });
        let start = fitting.last().map_or(text.len(), |(at, _)| at);
        Tail {
            text: text[start..].into(),
            truncated: is_cut || start > 0,
            overflowed: self.total > self.tail_size as u64,
            lossy,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_ends_fall_between_characters_and_a_loss_stays_marked() {
        let mut capture = Capture::new(4, 5);
        "aaa€€".as_bytes().chunks(2).for_each(|chunk| capture.push(chunk));
        let ((head, is_cut), tail) = (capture.head(100), capture.tail(100, false));
        assert_eq!((head.text.as_str(), is_cut, head.lossy), ("aaa", true, false));
        assert_eq!((tail.text.as_str(), tail.truncated, tail.overflowed, tail.lossy), ("€", true, true, false));
        capture.push(b"\x01b\xe2");
        assert_eq!((capture.tail(6, true).text.as_str(), capture.tail(6, true).overflowed), ("b", true));
    }
}
