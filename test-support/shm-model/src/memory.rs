//! Shared memory in which loom sees each access to a cache line, and reports any two that are not ordered.

use std::cell::{Cell, RefCell};
use std::rc::{Rc, Weak};
use std::sync::atomic::Ordering::{self, Relaxed};
use std::{ptr, slice};

use loom::cell::UnsafeCell;

use crate::atomics::SharedWord;

const LINE: usize = 64;
const WORD: usize = 8;

thread_local! {
    static AREAS: RefCell<Vec<Weak<Area>>> = RefCell::default();
}

pub struct Area {
    bytes: Box<[Cell<u8>]>,
    lines: Vec<Line>,
}

struct Line {
    first: FirstWord,
    rest: UnsafeCell<()>,
}

/// It is an atomic where a record starts, and plain bytes where a payload runs over it.
pub struct FirstWord {
    atomic: SharedWord,
    plain: UnsafeCell<()>,
}

impl FirstWord {
    #[track_caller]
    pub fn load(&self, ordering: Ordering) -> u64 {
        self.atomic.load(ordering)
    }

    #[track_caller]
    pub fn store(&self, value: u64, ordering: Ordering) {
        self.plain.with_mut(drop);
        self.atomic.store(value, ordering);
    }

    pub fn as_ptr(&self) -> *const Self {
        self
    }
}

impl Area {
    pub fn new(len: usize) -> Rc<Self> {
        let first = || FirstWord { atomic: SharedWord::default(), plain: UnsafeCell::new(()) };
        let lines = (0..len / LINE).map(|_| Line { first: first(), rest: UnsafeCell::new(()) }).collect();
        let area = Rc::new(Self { bytes: vec![Cell::new(0); len].into(), lines });
        AREAS.with_borrow_mut(|areas| {
            areas.retain(|area| area.strong_count() > 0);
            areas.push(Rc::downgrade(&area));
        });
        area
    }

    pub fn span(&self) -> Span {
        Span { address: self.bytes.as_ptr().expose_provenance(), len: self.bytes.len() }
    }

    pub fn word(&self, offset: usize) -> &FirstWord {
        assert!(offset.is_multiple_of(LINE));
        &self.lines[offset / LINE].first
    }
}

/// As the library's own.
#[derive(Debug, Clone, Copy)]
pub struct Span {
    pub address: usize,
    pub len: usize,
}

impl Span {
    pub fn of(bytes: &[u8]) -> Self {
        Self { address: bytes.as_ptr().expose_provenance(), len: bytes.len() }
    }

    pub fn get(self, offset: usize, len: usize) -> Option<Self> {
        (offset.checked_add(len)? <= self.len).then(|| Self { address: self.address + offset, len })
    }

    pub fn part(self, offset: usize, len: usize) -> Self {
        self.get(offset, len).expect("a part lies within its span")
    }

    /// Counts as writing a `T`.
    pub fn as_ptr<T>(self) -> *mut T {
        self.part(0, size_of::<T>()).visit(|cell| cell.with_mut(drop), |_, _| {});
        ptr::with_exposed_provenance_mut(self.address)
    }

    /// # Safety
    /// The span must stay mapped during `'a`.
    pub unsafe fn bytes<'a>(self) -> &'a [u8] {
        self.visit(|cell| cell.with(drop), |_, _| {});
        // SAFETY: passed on to the caller.
        unsafe { slice::from_raw_parts(ptr::with_exposed_provenance(self.address), self.len) }
    }

    /// # Safety
    /// Both must be mapped, and `self` writable.
    pub unsafe fn copy_from(self, source: Self) {
        // SAFETY: passed on to the caller.
        unsafe { ptr::copy(source.bytes().as_ptr(), ptr::with_exposed_provenance_mut(self.address), self.len) };
        self.visit(|cell| cell.with_mut(drop), |word, value| word.atomic.store(value, Relaxed));
    }

    /// Calls `access` for each part of a line that it covers, and `overlay` for each first word, with its bytes.
    fn visit(self, access: impl Fn(&UnsafeCell<()>), overlay: impl Fn(&FirstWord, u64)) {
        let offset_in = |area: &Area| self.address.checked_sub(area.span().address).filter(|at| *at < area.bytes.len());
        let find = |areas: &Vec<Weak<Area>>| areas.iter().filter_map(Weak::upgrade).find(|it| offset_in(it).is_some());
        let Some(area) = AREAS.with_borrow(find).filter(|_| self.len > 0) else { return };
        let start = self.address - area.span().address;
        let end = start + self.len;
        for at in (start / LINE * LINE..end).step_by(LINE) {
            let Line { first, rest } = &area.lines[at / LINE];
            if start < at + WORD {
                access(&first.plain);
                overlay(first, u64::from_le_bytes(std::array::from_fn(|byte| area.bytes[at + byte].get())));
            }
            if end > at + WORD {
                access(rest);
            }
        }
    }
}
