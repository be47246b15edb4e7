//! Lists of separate buffers whose members have layouts of their own.

use std::ops::Range;

use super::{Layout, Pieces, overflow};
use crate::error::Result;
use crate::os::Span;

/// Up to this many pieces, one table of ranges and one launch cost less than a launch for each member.
const MOST_FLATTENED: usize = 1 << 14;

/// One buffer of a list. It is not empty, and is no list itself.
#[derive(Debug)]
pub(crate) struct Member {
    /// The address that its layout's offsets count from.
    pub base: usize,
    pub layout: Layout,
    /// Where it ends in the message.
    pub end: usize,
}

impl Member {
    /// Where it begins in the message.
    pub fn start(&self) -> usize {
        self.end - self.layout.len()
    }

    /// The addresses from its lowest byte to its highest.
    pub fn extent(&self) -> Range<usize> {
        self.addresses(self.layout.extent())
    }

    fn addresses(&self, offsets: Range<usize>) -> Range<usize> {
        self.base + offsets.start..self.base + offsets.end
    }
}

impl PartialEq for Member {
    fn eq(&self, other: &Self) -> bool {
        (self.base, self.layout.pieces()) == (other.base, other.layout.pieces())
    }
}

impl Layout {
    /// As [`of_addresses`](Self::of_addresses), for buffers that may each have a layout. It is for the Python package.
    ///
    /// # Safety
    /// The same, and no member's layout may be one of addresses.
    #[doc(hidden)]
    pub unsafe fn of_members(buffers: &[(Range<usize>, Option<Layout>)]) -> Result<Self> {
        if buffers.iter().all(|(_, layout)| layout.is_none()) {
            return Self::of_list(buffers.iter().map(|(buffer, _)| buffer.clone()));
        }
        let (mut members, mut end, mut pieces) = (Vec::new(), 0usize, 0);
        for (buffer, layout) in buffers {
            let layout = layout.clone().map_or_else(|| Self::new(Pieces::contiguous(0, buffer.len())), Ok)?;
            if !layout.is_empty() {
                layout.extent_in(Span { address: buffer.start, len: buffer.len() })?;
                end = end.checked_add(layout.len()).ok_or_else(overflow)?;
                pieces += layout.pieces().count();
                members.push(Member { base: buffer.start, layout, end });
            }
        }
        if pieces <= MOST_FLATTENED {
            return Self::of_list(
                members.iter().flat_map(|it| it.layout.pieces().walk_from(0).map(|at| it.addresses(at))),
            );
        }
        Self::checked(Pieces::Members(members), true)
    }
}
