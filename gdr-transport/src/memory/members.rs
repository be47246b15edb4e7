//! The members of a list of separate buffers. They are one buffer at address 0, whose layout has their addresses.

use super::located::{BufferRef, check_address, query};
use crate::cuda::{DevicePointer, RawStream};
use crate::error::{Error, ErrorKind, Result};
use crate::layout::{Layout, View};
use crate::os::Span;

#[derive(Debug, Default)]
pub(crate) struct Members {
    spans: Vec<Span>,
    may_be_on_device: bool,
    /// Each comes once.
    streams: Vec<RawStream>,
    layout: Option<Result<Layout>>,
}

impl Members {
    /// Adds a buffer, or the members of a list.
    pub fn add(&mut self, buffer: BufferRef) {
        self.spans.extend(buffer.spans());
        self.may_be_on_device |= !buffer.known_host;
        for stream in buffer.all_streams() {
            if !self.streams.iter().any(|it| (it.stream, it.context) == (stream.stream, stream.context)) {
                self.streams.push(stream);
            }
        }
    }

    /// The list as a buffer, which is empty until it has been [picked](BufferRef::picked_by).
    pub fn as_buffer(&mut self) -> BufferRef<'_> {
        let checked = self.spans.iter().filter(|span| span.len > 0).try_for_each(|span| check_address(*span));
        self.layout = Some(checked.and_then(|()| Layout::of_list(self.spans.iter().map(|it| it.address..it.end()))));
        let (known_host, streams) = (!self.may_be_on_device, [self.streams.first().copied(), None]);
        BufferRef { known_host, streams, members: Some(self), ..BufferRef::unknown(0, 0) }
    }

    pub(super) fn spans(&self) -> &[Span] {
        &self.spans
    }

    /// All but the first, which is the buffer's own.
    pub(super) fn other_streams(&self) -> &[RawStream] {
        self.streams.get(1..).unwrap_or_default()
    }

    pub(super) fn layout(&self) -> Result<&Layout> {
        self.layout.as_ref().expect("the list is complete").as_ref().map_err(Error::clone)
    }
}

/// As [`query`], for a list. The answer is the first member's, and claims only what holds for all.
#[inline(never)]
pub(super) fn query_list(list: &View) -> Result<Option<DevicePointer>> {
    let mut members = list.buffers();
    let mut first = members.next().map_or(Ok(None), query)?;
    let mut latest = first;
    for member in members {
        if latest.is_some_and(|it| it.is_fully_mapped && it.range.contains(member)) {
            continue;
        }
        latest = query(member)?;
        match (&mut first, latest) {
            (None, None) => {}
            (Some(first), Some(other))
                if first.ordinal == other.ordinal && first.context.zip(other.context).is_none_or(|(a, b)| a == b) =>
            {
                first.context = first.context.or(other.context);
                first.sharing = first.sharing.and(other.sharing);
            }
            _ => {
                let text = format_args!(
                    "the buffers of a list must all be in host memory, or all in one CUDA context, and the one at \
                     {:#x} is not where the first is",
                    member.address
                );
                return Err(Error::new(ErrorKind::InvalidArgument, text));
            }
        }
    }
    Ok(first.map(|first| DevicePointer { is_fully_mapped: false, ..first }))
}
