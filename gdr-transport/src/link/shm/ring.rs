//! A ring of variable-length records with one writer and one reader.
//!
//! A record starts on a cache line with a non-zero word that gives its lengths. The reader polls that word, not a
//! separate index, so a short message costs one transfer of one line. For that the next record's word must be zero
//! before this one is published.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::segment::{RING_LEN, Segment};
use crate::link::INLINE_LIMIT;
use crate::os::Span;
use crate::protocol::{Frame, MAX_HEADER_LEN, Violation};

const LINE: usize = 64;
const WORD: usize = 8;
/// The writer zeroes the words of this much ahead of itself, after publishing. Those lines' cache misses then overlap,
/// and delay no record.
const CLEARED_AT_ONCE: usize = 16 * LINE;
const LONG_PAYLOAD: usize = 4 * LINE;
/// A reader that finds so many records in a row is behind the writer, and fetches as many lines ahead. Otherwise that
/// would take lines that the writer is about to fill.
const BACKLOG: usize = 3;
/// In place of a record that would not fit before the ring's end.
const WRAP: u64 = u64::MAX;

pub(super) struct Record {
    pub header: Span,
    pub payload: Span,
    /// The payload is not the message's bytes but says where they are.
    pub indirect: bool,
}

fn record_len(header_len: usize, payload_len: usize) -> usize {
    (WORD + header_len + payload_len + LINE - 1) & !(LINE - 1)
}

#[inline]
fn prefetch(_address: usize) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch changes nothing.
    unsafe {
        std::arch::asm!("prefetcht0 [{}]", in(reg) _address, options(nostack, readonly));
    }
}

/// Its positions, like the reader's, count bytes over all laps.
pub(super) struct Writer {
    segment: Segment,
    written: usize,
    /// Every line from `written` up to here starts with a zero word.
    cleared: usize,
    /// The reader's position when last looked at, which spares most writes a cache miss.
    consumed: usize,
}

impl Writer {
    pub fn new(segment: Segment) -> Self {
        Self { segment, written: 0, cleared: RING_LEN, consumed: 0 }
    }

    #[inline]
    pub fn has_room(&mut self, payload_len: usize) -> bool {
        self.find_room(payload_len).is_some()
    }

    /// False if there is no room.
    pub fn push(&mut self, frame: &Frame, payload: &[u8], indirect: bool) -> bool {
        assert!(payload.len() <= INLINE_LIMIT);
        let Some(start) = self.find_room(payload.len()) else { return false };
        let front = self.segment.front();
        let room = front.ring().part(start % RING_LEN + WORD, MAX_HEADER_LEN + payload.len());
        // The reader keeps taking the first line back, and later stores would wait for it. So it is written last.
        let mut head = payload;
        if payload.len() > LONG_PAYLOAD {
            let header_len = frame.encode().len();
            let tail;
            (head, tail) = payload.split_at(LINE.saturating_sub(WORD + header_len));
            // SAFETY: the room lies in the mapped ring, where the reader has finished.
            unsafe { room.part(header_len + head.len(), tail.len()).copy_from(Span::of(tail)) };
        }
        // SAFETY: likewise.
        let header_len = frame.encode_into(unsafe { &mut *room.as_ptr() });
        // SAFETY: likewise.
        unsafe { room.part(header_len, head.len()).copy_from(Span::of(head)) };
        let end = start + record_len(header_len, payload.len());
        if end >= self.cleared {
            front.ring_word(end).store(0, Relaxed);
        }
        let word = header_len as u64 | u64::from(indirect) << 8 | (payload.len() as u64) << 32;
        front.ring_word(start).store(word, Release);
        if start != self.written {
            front.ring_word(self.written).store(WRAP, Release);
        }
        self.written = end;
        if end + LINE >= self.cleared {
            self.cleared = end + CLEARED_AT_ONCE;
            (end + LINE..self.cleared).step_by(LINE).for_each(|line| front.ring_word(line).store(0, Relaxed));
        }
        true
    }

    /// Starts to take the next record's line from the reader, which is most of what writing it costs.
    #[inline]
    pub fn prepare(&self) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch changes nothing. The intrinsic would fetch the line only for reading.
        unsafe {
            let line = self.segment.front().ring_word(self.written).as_ptr();
            std::arch::asm!("prefetchw [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
        }
    }

    /// Where a record with any header can start. It does not straddle the ring's end.
    #[inline]
    fn find_room(&mut self, payload_len: usize) -> Option<usize> {
        let (len, to_end) = (record_len(MAX_HEADER_LEN, payload_len), RING_LEN - self.written % RING_LEN);
        let start = if len > to_end { self.written + to_end } else { self.written };
        let fits = |consumed: usize| (start + len + CLEARED_AT_ONCE).wrapping_sub(consumed) <= RING_LEN;
        if !fits(self.consumed) {
            self.consumed = self.segment.front().consumed.0.load(Acquire) as usize;
        }
        fits(self.consumed).then_some(start)
    }
}

pub(super) struct Reader {
    segment: Segment,
    read: usize,
    published: usize,
    found_in_a_row: usize,
}

impl Reader {
    pub fn new(segment: Segment) -> Self {
        Self { segment, read: 0, published: 0, found_in_a_row: 0 }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.word() == 0
    }

    /// The record stays in place until the next call.
    #[inline]
    pub fn pop(&mut self) -> Result<Option<Record>, Violation> {
        // In steps, so that the line does not bounce with every message.
        if self.read - self.published >= RING_LEN / 4 {
            self.published = self.read;
            self.segment.front().consumed.0.store(self.read as u64, Release);
        }
        let mut word = self.word();
        if word == WRAP {
            self.read = self.read.next_multiple_of(RING_LEN);
            word = self.word();
        }
        if word == 0 {
            self.found_in_a_row = 0;
            return Ok(None);
        }
        let (header_len, payload_len) = (word as u8 as usize, (word >> 32) as usize);
        let len = record_len(header_len, payload_len);
        let record = self.segment.front().ring().get(self.read % RING_LEN, len).filter(|_| payload_len <= INLINE_LIMIT);
        let record = record.ok_or(Violation("a record runs past the ring"))?;
        self.read += len;
        // The misses on the payload's first lines then overlap with decoding and matching.
        (LINE..len.min(16 * LINE)).step_by(LINE).for_each(|line| prefetch(record.address + line));
        self.found_in_a_row += 1;
        if self.found_in_a_row >= BACKLOG {
            let ring = self.segment.front().ring();
            (0..BACKLOG).for_each(|line| prefetch(ring.address + (self.read + line * LINE) % RING_LEN));
        }
        let (header, payload) = (record.part(WORD, header_len), record.part(WORD + header_len, payload_len));
        Ok(Some(Record { header, payload, indirect: word >> 8 & 1 != 0 }))
    }

    #[inline]
    fn word(&self) -> u64 {
        self.segment.front().ring_word(self.read).load(Acquire)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ring() -> (Writer, Reader) {
        let (segment, _) = Segment::create(8192).unwrap();
        (Writer::new(segment.clone()), Reader::new(segment))
    }

    #[test]
    fn records_of_every_length_cross_threads_in_order() {
        let (mut writer, mut reader) = ring();
        let frame = |n: u32| Frame::Credit { bytes: n as usize };
        // Runs of long records and of short ones, which land on lines that were cleared ahead.
        let limit = |n: u32| if (n / 100).is_multiple_of(2) { INLINE_LIMIT } else { 2 * LINE };
        let payload = |n: u32| vec![n as u8 | 1; n as usize * 131 % (limit(n) + 1)];
        std::thread::scope(|scope| {
            scope.spawn(move || {
                for n in 0..20_000u32 {
                    while !writer.push(&frame(n), &payload(n), n % 3 == 0) {
                        std::thread::yield_now();
                    }
                }
            });
            let mut n = 0u32;
            while n < 20_000 {
                let Some(record) = reader.pop().unwrap() else {
                    std::thread::yield_now();
                    continue;
                };
                // SAFETY: the record stays in place until the next `pop`.
                let seen = unsafe { (record.header.bytes(), record.payload.bytes(), record.indirect) };
                assert_eq!(seen, (&frame(n).encode()[..], &payload(n)[..], n.is_multiple_of(3)));
                n += 1;
            }
        });
        assert!(reader.is_empty());
    }

    #[test]
    fn positions_cross_every_boundary() {
        for boundary in crate::protocol::BOUNDARIES {
            let ((writer, reader), start) = (ring(), boundary as usize - RING_LEN);
            writer.segment.front().consumed.0.store(start as u64, Release);
            let mut writer = Writer { written: start, cleared: start + RING_LEN, consumed: start, ..writer };
            let mut reader = Reader { read: start, published: start, ..reader };
            let (payload, mut sent, mut received) = (|number: usize| [number as u8; 3000], 0, 0);
            for _ in 0..4 {
                while writer.push(&Frame::Credit { bytes: sent }, &payload(sent), false) {
                    sent += 1;
                    assert!((sent - received) * 3000 < RING_LEN, "it writes over what has not been read");
                }
                while let Some(record) = reader.pop().unwrap() {
                    // SAFETY: the record stays in place until the next `pop`.
                    assert_eq!(unsafe { record.payload.bytes() }, payload(received));
                    received += 1;
                }
            }
            assert!(received == sent && reader.read > start + 2 * RING_LEN);
        }
    }

    #[test]
    fn a_length_past_the_ring_is_refused() {
        for word in [WRAP, 1 | (RING_LEN as u64) << 32] {
            let (writer, mut reader) = ring();
            writer.segment.front().ring_word(0).store(word, Release);
            assert!(reader.pop().is_err());
        }
    }
}
