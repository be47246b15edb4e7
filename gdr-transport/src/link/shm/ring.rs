//! A ring of variable-length records with one writer and one reader.
//!
//! A record starts on a cache line with a non-zero word that gives its lengths. The reader polls that word, not a
//! separate index, so a short message costs one transfer of one line. For that the writer zeroes the next record's word
//! before it publishes this one.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::segment::{RING_LEN, Segment};
use crate::link::INLINE_LIMIT;
use crate::os::Span;
use crate::protocol::Violation;

const LINE: usize = 64;
const WORD: usize = 8;
/// In place of a record that would not fit before the ring's end.
const WRAP: u64 = u64::MAX;

pub(super) struct Record {
    pub header: Span,
    pub payload: Span,
    /// The payload is not the message's bytes but says where they are.
    pub indirect: bool,
}

fn record_len(header_len: usize, payload_len: usize) -> usize {
    (WORD + header_len + payload_len).next_multiple_of(LINE)
}

pub(super) struct Writer {
    segment: Segment,
    written: u64,
    /// The reader's position when last looked at, which spares most writes a cache miss.
    consumed: u64,
}

impl Writer {
    pub fn new(segment: Segment) -> Self {
        Self { segment, written: 0, consumed: 0 }
    }

    pub fn has_room(&mut self, header_len: usize, payload_len: usize) -> bool {
        let len = record_len(header_len, payload_len);
        let end = self.written + (self.padding(len) + len + LINE) as u64;
        let fits = |consumed: u64| end.wrapping_sub(consumed) <= RING_LEN as u64;
        if !fits(self.consumed) {
            self.consumed = self.segment.consumed().load(Acquire);
        }
        fits(self.consumed)
    }

    /// False if there is no room.
    pub fn push(&mut self, header: &[u8], payload: &[u8], indirect: bool) -> bool {
        assert!((1..=255).contains(&header.len()) && payload.len() <= INLINE_LIMIT);
        if !self.has_room(header.len(), payload.len()) {
            return false;
        }
        let len = record_len(header.len(), payload.len());
        let (position, padding) = (self.written as usize % RING_LEN, self.padding(len));
        let start = (position + padding) % RING_LEN;
        let ring = self.segment.ring();
        self.segment.ring_word((start + len) % RING_LEN).store(0, Relaxed);
        // SAFETY: both parts lie in the mapped ring, where the reader has finished.
        unsafe {
            ring.part(start + WORD + header.len(), payload.len()).copy_from(Span::of(payload));
            ring.part(start + WORD, header.len()).copy_from(Span::of(header));
        }
        let word = header.len() as u64 | u64::from(indirect) << 8 | (payload.len() as u64) << 32;
        self.segment.ring_word(start).store(word, Release);
        if padding > 0 {
            self.segment.ring_word(position).store(WRAP, Release);
        }
        self.written += (padding + len) as u64;
        true
    }

    fn padding(&self, len: usize) -> usize {
        let to_end = RING_LEN - self.written as usize % RING_LEN;
        if len > to_end { to_end } else { 0 }
    }
}

pub(super) struct Reader {
    segment: Segment,
    read: u64,
    published: u64,
}

impl Reader {
    pub fn new(segment: Segment) -> Self {
        Self { segment, read: 0, published: 0 }
    }

    pub fn is_empty(&self) -> bool {
        self.word() == 0
    }

    /// The record stays in place until the next call.
    pub fn pop(&mut self) -> Result<Option<Record>, Violation> {
        // In steps, so that the line does not bounce with every message.
        if self.read - self.published >= RING_LEN as u64 / 4 {
            self.published = self.read;
            self.segment.consumed().store(self.read, Release);
        }
        let mut word = self.word();
        if word == WRAP {
            self.read = self.read.next_multiple_of(RING_LEN as u64);
            word = self.word();
        }
        if word == 0 {
            return Ok(None);
        }
        let (header_len, payload_len) = (word as u8 as usize, (word >> 32) as usize);
        let len = record_len(header_len, payload_len);
        let record =
            self.segment.ring().get(self.read as usize % RING_LEN, len).filter(|_| payload_len <= INLINE_LIMIT);
        let record = record.ok_or(Violation("a record runs past the ring"))?;
        self.read += len as u64;
        let (header, payload) = (record.part(WORD, header_len), record.part(WORD + header_len, payload_len));
        Ok(Some(Record { header, payload, indirect: word >> 8 & 1 != 0 }))
    }

    fn word(&self) -> u64 {
        self.segment.ring_word(self.read as usize % RING_LEN).load(Acquire)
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
        let payload = |n: u32| vec![n as u8 | 1; n as usize * 131 % (INLINE_LIMIT + 1)];
        std::thread::scope(|scope| {
            scope.spawn(move || {
                for n in 0..20_000u32 {
                    while !writer.push(&n.to_le_bytes(), &payload(n), n % 3 == 0) {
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
                assert_eq!(seen, (&n.to_le_bytes()[..], &payload(n)[..], n.is_multiple_of(3)));
                n += 1;
            }
        });
        assert!(reader.is_empty());
    }

    #[test]
    fn a_length_past_the_ring_is_refused() {
        for word in [WRAP, 1 | (RING_LEN as u64) << 32] {
            let (writer, mut reader) = ring();
            writer.segment.ring_word(0).store(word, Release);
            assert!(reader.pop().is_err());
        }
    }
}
