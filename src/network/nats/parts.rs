//! Frames in parts, for a broker whose messages are smaller than mail.

use std::collections::{BTreeMap, VecDeque};

use rhizo_schemas::MAX_FRAME_BYTES;

use super::seal::MAX_SEALED_BYTES;

/// A frame's id, then the part's number and the number of parts.
const HEADER_BYTES: usize = 16 + 2 + 2;

/// What is kept of frames that lack a part. The oldest go first, and their senders send them again.
const MAX_HELD_BYTES: usize = 16 * MAX_FRAME_BYTES;
const MAX_HELD_FRAMES: usize = 256;
const MAX_HELD_PARTS: usize = 10_000;

/// The messages of at most `room` bytes that carry a frame.
pub(super) fn split(id: [u8; 16], frame: &[u8], room: usize) -> impl Iterator<Item = Vec<u8>> {
    let parts = frame.chunks(room.saturating_sub(HEADER_BYTES).max(512));
    let count = parts.len() as u16;
    parts.zip(0u16..).map(move |(part, place)| [&id[..], &place.to_be_bytes(), &count.to_be_bytes(), part].concat())
}

struct Partial<R> {
    id: [u8; 16],
    parts: BTreeMap<u16, Vec<u8>>,
    bytes: usize,
    receipts: Vec<R>,
}

/// `R` is what acknowledges a message to the broker.
pub(super) struct Assembly<R>(VecDeque<Partial<R>>);

impl<R> Assembly<R> {
    pub(super) fn new() -> Self {
        Self(VecDeque::new())
    }

    /// Returns a frame that is whole now, and the receipts that are due once it is committed or of what was dropped.
    pub(super) fn take(&mut self, message: &[u8], receipt: R) -> (Option<Vec<u8>>, Vec<R>) {
        let Some((&[id @ .., a, b, c, d], part)) = message.split_first_chunk::<HEADER_BYTES>() else {
            return (None, vec![receipt]);
        };
        let place = u16::from_be_bytes([a, b]);
        let count = u16::from_be_bytes([c, d]);
        let known = self.0.iter().position(|frame| frame.id == id).and_then(|place| self.0.remove(place));
        let mut frame = known.unwrap_or(Partial { id, parts: BTreeMap::new(), bytes: 0, receipts: Vec::new() });
        frame.bytes += part.len();
        frame.bytes -= frame.parts.insert(place, part.into()).map_or(0, |again| again.len());
        frame.receipts.push(receipt);
        // One that is too long goes on as it is, to be refused with an event.
        if frame.parts.len() >= count.into() || frame.bytes > MAX_SEALED_BYTES {
            return (Some(frame.parts.into_values().flatten().collect()), frame.receipts);
        }
        self.0.push_back(frame);
        let mut dropped = Vec::new();
        while self.0.len() > MAX_HELD_FRAMES
            || self.0.iter().map(|frame| frame.bytes).sum::<usize>() > MAX_HELD_BYTES
            || self.0.iter().map(|frame| frame.receipts.len()).sum::<usize>() > MAX_HELD_PARTS
        {
            dropped.extend(self.0.pop_front().into_iter().flat_map(|frame| frame.receipts));
        }
        (None, dropped)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_in_any_order_and_twice_give_the_frame_and_unfinished_frames_are_bounded() {
        let (frame, mut assembly): (Vec<u8>, _) = ((0..5000).map(|n| n as u8).collect(), Assembly::new());
        let parts: Vec<_> = split([1; 16], &frame, 2000).collect();
        assert!(parts.iter().all(|part| part.len() <= 2000));
        let taken = [2, 0, 2, 1].map(|place| assembly.take(&parts[place], place));
        assert_eq!(taken, [(None, vec![]), (None, vec![]), (None, vec![]), (Some(frame.clone()), vec![2, 0, 2, 1])]);

        let first_of = |n: u128| split(n.to_be_bytes(), &frame, 2000).next().unwrap_or_default();
        let dropped: usize = (0..1000).map(|n| assembly.take(&first_of(n), 0).1.len()).sum();
        assert_eq!((dropped, assembly.take(b"short", 7)), (1000 - MAX_HELD_FRAMES, (None, vec![7])));
    }
}
