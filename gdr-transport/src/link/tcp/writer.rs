//! The sending half: writes at once if the socket takes it, and queues the rest.

use std::collections::VecDeque;
use std::io::IoSlice;

use rustix::io::Errno;
use rustix::net::{Shutdown, shutdown};
use smallvec::SmallVec;
use zerocopy::IntoBytes;

use super::Prefix;
use crate::link::pool::Share;
use crate::link::{Direction, Slot};
use crate::os::{Socket, Span};
use crate::protocol::{Frame, Violation};

/// Past this many queued bytes of frames, new messages wait in the engine, where they can still be cancelled.
const ROOM: usize = 64 << 10;
/// A peer that reads never lets this many bytes of answers pile up.
const MAX_BACKLOG: usize = 64 << 20;
const PARTS_PER_CALL: usize = 16;

pub(super) enum Part {
    Copied(Vec<u8>),
    Slot(Slot),
    /// Valid until it has been returned or let go of, by the contract of `Network::send_direct`.
    Direct(Span),
}

impl Part {
    fn bytes(&self) -> &[u8] {
        match self {
            Self::Copied(bytes) => bytes,
            // SAFETY: the slot is filled, and ours until we give it back.
            Self::Slot(slot) => unsafe { slot.span().bytes() },
            // SAFETY: see the variant.
            Self::Direct(span) => unsafe { span.bytes() },
        }
    }
}

#[derive(Default)]
pub(super) struct Writer {
    queue: VecDeque<Part>,
    /// Bytes of the first part that have been written.
    written: usize,
    /// The length of all copied parts in the queue.
    copied: usize,
    returned: usize,
    /// Nothing more is written. The reader finds out why.
    is_broken: bool,
}

fn head(frame: &Frame, payload_len: usize) -> SmallVec<[u8; 128]> {
    let header = frame.encode();
    let prefix = Prefix { payload_len: (payload_len as u32).into(), header_len: header.len() as u8 };
    let mut head = SmallVec::from_slice(prefix.as_bytes());
    head.extend_from_slice(&header);
    head
}

impl Writer {
    pub fn has_room(&self) -> bool {
        self.copied < ROOM && !self.is_broken
    }

    pub fn check_backlog(&self) -> Result<(), Violation> {
        if self.copied > MAX_BACKLOG { Err(Violation("it keeps asking and does not read the answers")) } else { Ok(()) }
    }

    pub fn take_returned(&mut self) -> usize {
        std::mem::take(&mut self.returned)
    }

    pub fn send_inline(&mut self, socket: &Socket, frame: &Frame, payload: &[u8]) {
        let head = head(frame, payload.len());
        let parts = [IoSlice::new(&head), IoSlice::new(payload)];
        let mut written = if self.queue.is_empty() { write(socket, &parts, &mut self.is_broken) } else { 0 };
        for part in parts {
            self.enqueue_copy(&part[written.min(part.len())..]);
            written = written.saturating_sub(part.len());
        }
    }

    pub fn send_part(&mut self, socket: &Socket, slots: &mut Share, frame: &Frame, payload: Part) {
        self.enqueue_copy(&head(frame, payload.bytes().len()));
        self.queue.push_back(payload);
        self.flush(socket, slots);
    }

    /// True if nothing is left that could be written.
    pub fn flush(&mut self, socket: &Socket, slots: &mut Share) -> bool {
        if !self.queue.is_empty() && !self.is_broken {
            let parts = self.queue.iter().take(PARTS_PER_CALL).map(|part| IoSlice::new(part.bytes()));
            let mut parts: SmallVec<[_; PARTS_PER_CALL]> = parts.collect();
            parts[0].advance(self.written);
            self.written += write(socket, &parts, &mut self.is_broken);
        }
        while let Some(part) = self.queue.pop_front_if(|part| part.bytes().len() <= self.written) {
            self.written -= part.bytes().len();
            match part {
                Part::Copied(bytes) => self.copied -= bytes.len(),
                Part::Slot(slot) => slots.give_back(Direction::Outgoing, slot),
                Part::Direct(_) => self.returned += 1,
            }
        }
        self.queue.is_empty() || self.is_broken
    }

    /// Drops the first caller's buffer in the queue and all behind it. The peer sees a connection cut in mid-frame.
    pub fn let_go_of_buffers(&mut self) {
        if let Some(first) = self.queue.iter().position(|part| matches!(part, Part::Direct(_))) {
            self.queue.truncate(first);
        }
    }

    fn enqueue_copy(&mut self, bytes: &[u8]) {
        self.copied += bytes.len();
        match self.queue.back_mut() {
            _ if bytes.is_empty() => {}
            Some(Part::Copied(last)) if last.len() < ROOM / 4 => last.extend_from_slice(bytes),
            _ => self.queue.push_back(Part::Copied(bytes.to_vec())),
        }
    }
}

fn write(socket: &Socket, parts: &[IoSlice<'_>], is_broken: &mut bool) -> usize {
    let written = socket.try_write_parts(parts, &[]);
    *is_broken |= !matches!(written, Ok(_) | Err(Errno::AGAIN | Errno::INTR));
    if *is_broken {
        // Some errors leave the connection up, and then neither side would ever hear of them.
        _ = shutdown(socket, Shutdown::Both);
    }
    written.unwrap_or(0)
}
