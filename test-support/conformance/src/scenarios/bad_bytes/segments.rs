//! A rank that abuses its own mappings of an `shm` link's two segments.
//!
//! The ring that its library writes is swapped for a decoy. What appears there is forged, and put into the true ring.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::{fs, ptr, slice};

use rustix::mm::{self, MapFlags, MremapFlags, ProtFlags};

use super::forger::{Forger, Record};
use crate::kit::{KIB, MIB};

// Offsets in a segment.
const ASLEEP: usize = 0;
const STATE: usize = 128;
const CONSUMED: usize = 256;
const RING: usize = 384;
const MESSAGE_WORDS: usize = RING + 64 * KIB;
const SLOT_FLAGS: usize = MESSAGE_WORDS + 2 * MIB;
/// Whole pages, with all of the ring that one short connection uses.
const DECOY_LEN: usize = 64 * KIB;

/// A segment's addresses, and its inode, since a new link may get the addresses of one that has just gone.
type Mapped = (Range<usize>, u64);

/// The segments that this process has mapped.
pub fn mapped() -> Vec<Mapped> {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let ranges = maps.lines().filter(|line| line.contains("memfd:gdr-transport")).map(|line| {
        let (start, end) = line.split(' ').next().unwrap().split_once('-').unwrap();
        let inode = line.split(' ').nth(4).unwrap().parse().unwrap();
        (usize::from_str_radix(start, 16).unwrap()..usize::from_str_radix(end, 16).unwrap(), inode)
    });
    ranges.filter(|(range, _)| range.len() > SLOT_FLAGS).collect()
}

/// A second mapping of shared pages, which outlasts the library's.
struct View(Range<usize>);

impl View {
    fn of(range: Range<usize>) -> Self {
        // SAFETY: with an old length of 0 this leaves the mapping as it is, and makes another.
        let start =
            unsafe { mm::mremap(ptr::without_provenance_mut(range.start), 0, range.len(), MremapFlags::MAYMOVE) };
        let start = start.unwrap().expose_provenance();
        Self(start..start + range.len())
    }

    fn word(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: it is mapped while `self` lives, and any bytes are valid atomics.
        let words = unsafe { slice::from_raw_parts(ptr::with_exposed_provenance(self.0.start), self.0.len() / 8) };
        &words[offset / 8]
    }
}

impl Drop for View {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and no longer borrowed.
        unsafe { mm::munmap(ptr::with_exposed_provenance_mut(self.0.start), self.0.len()) }.unwrap();
    }
}

pub struct Segments {
    ours: View,
    theirs: View,
    decoy: View,
    /// Where the next record is in the decoy, and where it goes in the true ring.
    read: usize,
    written: usize,
}

impl Segments {
    /// Takes over the one link that has been made since `before`. It must not have sent yet, and ours must be the
    /// segment with more staging memory.
    pub fn seize(before: &[Mapped]) -> Self {
        let mut new: Vec<_> = mapped().into_iter().filter(|it| !before.contains(it)).map(|it| it.0).collect();
        new.sort_by_key(Range::len);
        let [theirs, ours] = new.try_into().expect("one new link");
        let (start, theirs, ours) = (ours.start, View::of(theirs), View::of(ours));
        let (access, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED | MapFlags::FIXED);
        // SAFETY: the library takes those pages for memory that a peer may change at will, and zeros are valid there.
        unsafe { mm::mmap_anonymous(ptr::without_provenance_mut(start), DECOY_LEN, access, flags) }.unwrap();
        Self { ours, theirs, decoy: View::of(start..start + DECOY_LEN), read: RING, written: RING }
    }

    /// Passes on what the library has done since the last call. True if it had sent anything.
    pub fn pump(&mut self, forger: &mut Forger) -> bool {
        let (state, before) = (self.decoy.word(STATE).load(Acquire), self.read);
        while let word @ 1.. = self.decoy.word(self.read).load(Acquire) {
            let (header_len, payload_len) = (word as u8 as usize, (word >> 32) as usize);
            let words = (self.read + 8..).step_by(8).map(|at| self.decoy.word(at).load(Relaxed));
            let mut header: Vec<u8> = words.flat_map(u64::to_le_bytes).take(header_len + payload_len).collect();
            let payload = header.split_off(header_len);
            self.read += (8 + header_len + payload_len).next_multiple_of(64);
            let record = Record { header, payload, claimed_len: None, indirect: word >> 8 & 1 != 0 };
            forger.forge(record).iter().for_each(|record| self.write(record));
            if forger.feels_like_lying() {
                self.scribble(forger);
            }
        }
        self.ours.word(STATE).store(state, Release);
        self.read > before
    }

    fn write(&mut self, record: &Record) {
        let bytes = [&record.header[..], &record.payload, &[0; 7]].concat();
        for (at, word) in (self.written + 8..).step_by(8).zip(bytes.as_chunks().0) {
            self.ours.word(at).store(u64::from_le_bytes(*word), Relaxed);
        }
        let word = record.header.len() as u64 | u64::from(record.indirect) << 8 | u64::from(record.len()) << 32;
        self.ours.word(self.written).store(word, Release);
        self.written += (8 + record.header.len() + record.payload.len()).next_multiple_of(64);
    }

    /// On a word that the other side reads: a position, a claim, a count of steps, or a slot's flag.
    fn scribble(&self, forger: &mut Forger) {
        let random = &mut forger.random;
        let (message, slot) = (MESSAGE_WORDS + 8 * random.usize(..12), SLOT_FLAGS + 8 * random.usize(..16));
        let offset = random.choice([ASLEEP, CONSUMED, message, message, message, slot]).unwrap();
        let word = if random.bool() { self.ours.word(offset) } else { self.theirs.word(offset) };
        word.store(forger.number(word.load(Relaxed)), Release);
    }
}
