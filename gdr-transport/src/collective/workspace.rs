//! A rank's local work in a collective: finding its buffers, staging memory, copies and reductions.

use std::sync::Arc;

use super::{DataType, Op, reduce};
use crate::buffer::{Buffer, Memory};
use crate::context::Context;
use crate::cuda::{
    CudaResult, Dependency, Gpu, Kernels, Pinnable, Reduction, Stream, after_synchronous_calls, kernels_reach,
    may_a_stream_wait,
};
use crate::error::{Error, ErrorKind, Result};
use crate::gpu::copy_to_device;
use crate::memory::BufferRef;
use crate::os::Span;

/// A buffer, or a part of one, and where it is.
#[derive(Debug, Clone, Copy)]
pub(super) struct Operand {
    pub span: Span,
    /// Its place among the workspace's devices.
    device: Option<usize>,
}

impl Operand {
    pub fn on_host(span: Span) -> Self {
        Self { span, device: None }
    }

    pub fn is_on_device(self) -> bool {
        self.device.is_some()
    }

    pub fn part(self, offset: usize, len: usize) -> Self {
        Self { span: self.span.part(offset, len), ..self }
    }

    /// The part from `offset`, cut short at the end.
    pub fn up_to(self, offset: usize, len: usize) -> Self {
        let offset = offset.min(self.span.len);
        self.part(offset, len.min(self.span.len - offset))
    }

    pub fn describe(self) -> BufferRef<'static> {
        BufferRef { known_host: self.device.is_none(), ..BufferRef::unknown(self.span.address, self.span.len) }
    }
}

/// What every rank has contributed to one part of a reduction.
#[derive(Clone, Copy)]
pub(super) struct Contributions {
    pub ranks: usize,
    pub rank: usize,
    pub own: Operand,
    /// A slot for each rank, beside `own`. This rank's is free.
    pub slots: Operand,
}

impl Contributions {
    pub fn slot(&self, rank: usize) -> Operand {
        self.slots.part(rank * (self.slots.span.len / self.ranks), self.own.span.len)
    }
}

struct Device {
    /// Dropped first, which waits for the work on the rest.
    stream: Stream,
    is_busy: bool,
    pinned: Option<Pinnable>,
    staging: Option<Buffer>,
    gpu: Arc<Gpu>,
}

#[derive(Default)]
pub(super) struct Workspace {
    devices: Vec<Device>,
    host_staging: Option<Buffer>,
}

impl Workspace {
    /// Finds a buffer, and adds what it has to wait for to `dependencies`.
    pub fn locate(&mut self, buffer: &BufferRef, dependencies: &mut Vec<Dependency>) -> Result<Operand> {
        if buffer.members.is_some() {
            return Err(Error::new(ErrorKind::InvalidArgument, "collectives take no list of buffers"));
        }
        if let Some(span) = buffer.plain_host() {
            return Ok(Operand::on_host(span));
        }
        let pointer = if buffer.known_host { None } else { buffer.query()? };
        // Pool memory belongs to no context, and goes with that of its stream.
        let of_stream = buffer.streams[0].and_then(|stream| stream.context);
        let device = pointer.map(|it| self.device(it.ordinal, it.context.or(of_stream))).transpose()?;
        let gpu = device.map(|device| &*self.devices[device].gpu);
        for stream in buffer.all_streams() {
            match Dependency::after(stream, gpu) {
                // A mistake of the caller's, which must leave the world usable.
                Err(error) if error.is_from_capture() => {
                    let text = "the stream is being captured, and a collective cannot be; call it between graphs";
                    return Err(Error::new(ErrorKind::InvalidArgument, text));
                }
                dependency => dependencies.extend(dependency?),
            }
        }
        if let Some(gpu) = gpu.filter(|_| !buffer.has_stream()) {
            after_synchronous_calls(gpu, |dependency| dependencies.push(dependency))?;
        }
        Ok(Operand { span: buffer.span, device })
    }

    fn device(&mut self, ordinal: usize, context: Option<usize>) -> CudaResult<usize> {
        if let Some(known) = self.devices.iter().position(|it| it.gpu.serves(ordinal, context)) {
            return Ok(known);
        }
        let gpu = Gpu::open(ordinal, context)?;
        let device = Device { stream: Stream::new(&gpu)?, is_busy: false, pinned: None, staging: None, gpu };
        // A reset of a CUDA context leaves its entry behind.
        let place = self.devices.iter().position(|it| !it.gpu.is_alive()).unwrap_or(self.devices.len());
        self.devices.splice(place..self.devices.len().min(place + 1), [device]);
        Ok(place)
    }

    pub fn gpu_of(&self, operand: Operand) -> Option<&Gpu> {
        operand.device.map(|device| &*self.devices[device].gpu)
    }

    /// `len` bytes in the same memory as `beside`, which peers can map. They are the same bytes each time.
    pub fn staging(&mut self, context: &Context, beside: Operand, len: usize) -> Result<Operand> {
        let (place, gpu) = match beside.device.map(|device| &mut self.devices[device]) {
            Some(Device { staging, gpu, .. }) => (staging, Some(&**gpu)),
            None => (&mut self.host_staging, None),
        };
        if place.as_ref().is_none_or(|it| it.len() < len) {
            *place = None;
            let _current = gpu.map(Gpu::enter).transpose()?;
            let memory = gpu.map_or(Memory::Host, |gpu| Memory::Device(gpu.ordinal));
            *place = Some(context.alloc(memory, len.next_power_of_two().max(2 << 20))?);
        }
        let address = place.as_ref().expect("just allocated").as_ptr().expose_provenance();
        Ok(Operand { span: Span { address, len }, ..beside })
    }

    /// Host memory of the length of `operand`, which is short: itself, or else pinned memory for its GPU.
    pub fn on_host_for(&mut self, operand: Operand) -> Result<Operand> {
        let Some(Device { pinned, gpu, .. }) = operand.device.map(|device| &mut self.devices[device]) else {
            return Ok(operand);
        };
        if pinned.is_none() {
            let mut memory = Pinnable::new_or_spare(gpu, super::tree::SHORT_LIMIT)?;
            memory.pin(gpu)?;
            *pinned = Some(memory);
        }
        Ok(Operand::on_host(pinned.as_ref().expect("just pinned").span().part(0, operand.span.len)))
    }

    /// Starts a copy, unless the two are the same. Those from one device run in order.
    ///
    /// # Safety
    /// Both must be valid, and `target` otherwise unused, until [`finish`](Self::finish).
    pub unsafe fn copy(&mut self, target: Operand, source: Operand) -> CudaResult<()> {
        let (to, from) = (target.span, source.span);
        if to == from || to.len == 0 {
            return Ok(());
        }
        let Some(device) = source.device.or(target.device).map(|device| &mut self.devices[device]) else {
            // SAFETY: passed on to the caller.
            unsafe { to.copy_from(from) };
            return Ok(());
        };
        device.is_busy = true;
        // SAFETY: passed on to the caller.
        unsafe {
            // Under MPS no copy waits for a switch between processes, and a short plain one is the quicker.
            if source.device.is_none() && !device.gpu.mps {
                copy_to_device(&device.stream, to, from)
            } else {
                device.stream.copy(to, from)
            }
        }
    }

    /// Starts to reduce into `target`, and with `keeps_copy` into this rank's slot as well.
    ///
    /// # Safety
    /// As for [`copy`](Self::copy). `target` must be the rank's own contribution, or lie apart from all.
    pub unsafe fn reduce(
        &mut self,
        (data_type, op): (DataType, Op),
        parts: &Contributions,
        target: Operand,
        keeps_copy: bool,
    ) -> CudaResult<()> {
        let (Contributions { ranks, rank, own, slots }, slot) = (*parts, parts.slot(parts.rank));
        let gpu = own.device.map(|device| Arc::clone(&self.devices[device].gpu));
        let is_in_reach = |it: Operand| {
            let is_aligned = it.span.address.is_multiple_of(data_type.size());
            it.device == own.device && gpu.as_ref().is_none_or(|gpu| is_aligned && kernels_reach(gpu, &it.span.into()))
        };
        let source = if is_in_reach(own) { own } else { slot };
        let result = if is_in_reach(target) { target } else { slot };
        // SAFETY: passed on to the caller. The kernel is given only what it can reach.
        unsafe {
            self.copy(source, own)?;
            if let Some(Device { stream, is_busy, gpu, .. }) = own.device.map(|device| &mut self.devices[device]) {
                let reduction = Reduction {
                    own: source.span.address,
                    slots: slots.span.address,
                    stride: slots.span.len / ranks,
                    targets: [result.span.address, if keeps_copy { slot.span.address } else { 0 }],
                    count: own.span.len / data_type.size(),
                    rank: rank as u32,
                    ranks: ranks as u32,
                    data_type: data_type as u32,
                    op: op as u32,
                };
                *is_busy = true;
                stream.reduce(&Kernels::of(gpu)?, &reduction, data_type.size())?;
            } else {
                let of = |it| if it == rank { own.span } else { parts.slot(it).span };
                let result = if keeps_copy { slot } else { result };
                reduce::on_host((data_type, op), ranks, of, result.span);
                return self.copy(target, result);
            }
            self.copy(target, result)
        }
    }

    /// Waits for the copies and reductions that have been started. None of them waits for anything else.
    pub fn finish(&mut self) -> CudaResult<()> {
        let busy = self.devices.iter_mut().filter_map(|it| std::mem::take(&mut it.is_busy).then_some(&it.stream));
        let wait = if may_a_stream_wait() { Stream::synchronize_by_event } else { Stream::synchronize };
        busy.map(wait).fold(Ok(()), Result::and)
    }
}
