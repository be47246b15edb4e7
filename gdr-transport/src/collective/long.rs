//! The algorithm for long messages: each rank exchanges parts directly with every other, in one step or two.
//!
//! A ring would take as many dependent steps as there are ranks, each with a kernel, and would add in another order for
//! each part.

use super::fault::Fault;
use super::header::Header;
use super::peers::{DATA, Move, Peers};
use super::task::{Pattern, Task};
use super::workspace::{Contributions, Operand, Workspace};
use super::{DataType, Op};
use crate::protocol::Role;

/// The most staging memory of a rank. On the host it is small enough to be reduced while it is in the caches.
const DEVICE_ROOM: usize = 64 << 20;
const HOST_ROOM: usize = 4 << 20;
/// Parts begin at multiples of this, which keeps whole elements and the kernel's wide loads.
const ALIGNMENT: usize = 256;
/// A message that would make shorter parts is divided among fewer ranks.
const LEAST_PART: usize = 64 << 10;

/// How much staging memory this rank offers, or `usize::MAX` if it needs none.
pub(super) fn room(task: &Task) -> usize {
    let stages = match task.pattern {
        Pattern::AllReduce(_) | Pattern::ReduceScatter(_) => true,
        Pattern::AllToAll | Pattern::UnevenAllToAll { .. } => task.input.span == task.output.span,
        Pattern::Broadcast { .. } | Pattern::AllGather => false,
    };
    match (stages, task.input.is_on_device()) {
        (false, _) => usize::MAX,
        (true, true) => DEVICE_ROOM,
        (true, false) => HOST_ROOM,
    }
}

/// Moves the data, on the terms in the header of `all` ranks.
///
/// # Safety
/// The task's buffers must be valid and ready, and otherwise unused until the workspace has finished.
pub(super) unsafe fn run(task: &Task, all: &Header, peers: &mut Peers, workspace: &mut Workspace) -> Result<(), Fault> {
    let slot_len = (all.room().min(self::room(task)) / task.info.size / ALIGNMENT).max(1) * ALIGNMENT;
    let (Task { input, output, .. }, rank, size) = (*task, task.info.rank, task.info.size);
    // Ranks that share a GPU also share its bandwidth, so dividing the work among them would only add launches.
    let least_part = if all.is_on_one_gpu() { slot_len } else { LEAST_PART };
    let mut steps = Steps { rank, size, slot_len, least_part, peers, workspace };
    match task.pattern {
        _ if size == 1 && !matches!(task.pattern, Pattern::UnevenAllToAll { .. }) => steps.copy(output, input),
        Pattern::AllReduce(op) => steps.all_reduce(task.reduction(op), input, output),
        Pattern::ReduceScatter(op) => (0..output.span.len).step_by(slot_len).try_for_each(|at| {
            let part = |rank| task.part_of(input, rank).up_to(at, slot_len);
            steps.reduce(task.reduction(op), part, output.up_to(at, slot_len), false).map(drop)
        }),
        Pattern::Broadcast { root } => steps.broadcast(output, root),
        Pattern::AllGather => {
            steps.copy(task.part_of(output, rank), input)?;
            steps.exchange(|_| input, |peer| task.part_of(output, peer))
        }
        Pattern::AllToAll => {
            let parts = |whole| (0..size).map(|rank| task.part_of(whole, rank)).collect::<Vec<_>>();
            steps.all_to_all(&parts(input), &parts(output))
        }
        Pattern::UnevenAllToAll { sent, received } => {
            let parts = |whole: Operand, counts: &[usize]| {
                let lens = counts.iter().map(|count| count * task.element_size());
                lens.scan(0, |at, len| Some(whole.part(std::mem::replace(at, *at + len), len))).collect::<Vec<_>>()
            };
            steps.all_to_all(&parts(input, sent), &parts(output, received))
        }
    }
}

/// Only [`run`] makes one, so its promise covers every operand here.
struct Steps<'a> {
    rank: usize,
    size: usize,
    /// The most that is staged for one rank at a time.
    slot_len: usize,
    least_part: usize,
    peers: &'a mut Peers,
    workspace: &'a mut Workspace,
}

impl Steps<'_> {
    fn all_reduce(&mut self, reduction: (DataType, Op), input: Operand, output: Operand) -> Result<(), Fault> {
        // Two ranks send no more if each reduces everything, which saves the second step.
        let chunk_len = if self.size == 2 { self.slot_len } else { self.slot_len * self.size };
        for at in (0..input.span.len).step_by(chunk_len) {
            let (input, output) = (input.up_to(at, chunk_len), output.up_to(at, chunk_len));
            if self.size == 2 {
                self.reduce(reduction, |_| input, output, false)?;
                continue;
            }
            let len = self.part_len(input).min(self.slot_len);
            let part = |whole: Operand, rank: usize| whole.up_to(rank * len, len);
            // The result is sent from staging memory, which peers can map even if they cannot map the output.
            let result = self.reduce(reduction, |rank| part(input, rank), part(output, self.rank), true)?;
            self.exchange(|_| result, |peer| part(output, peer))?;
        }
        Ok(())
    }

    /// Sends each rank its `part`, and reduces this one's into `target`. With `keeps_copy` it returns where else that is.
    fn reduce(
        &mut self,
        reduction: (DataType, Op),
        part: impl Fn(usize) -> Operand,
        target: Operand,
        keeps_copy: bool,
    ) -> Result<Operand, Fault> {
        let own = part(self.rank);
        if own.span.len == 0 {
            return self.exchange(part, |_| own).map(|()| own);
        }
        let slots = self.staging(own, own.span.len.next_multiple_of(ALIGNMENT) * self.size)?;
        let parts = Contributions { ranks: self.size, rank: self.rank, own, slots };
        self.exchange(part, |peer| parts.slot(peer))?;
        // SAFETY: the caller of `run` has promised it, and the checks of the task keep the target in place or apart.
        unsafe { self.workspace.reduce(reduction, &parts, target, keeps_copy) }?;
        self.workspace.finish()?;
        Ok(parts.slot(self.rank))
    }

    /// The root scatters parts and their holders pass them on, so that no link carries the message more than twice.
    fn broadcast(&mut self, buffer: Operand, root: usize) -> Result<(), Fault> {
        let (rank, size, nothing) = (self.rank, self.size, buffer.part(0, 0));
        let len = if size == 2 { buffer.span.len } else { self.part_len(buffer) };
        let part = |holder: usize| buffer.up_to((holder + size - root) % size * len, len);
        if rank == root {
            self.exchange(part, |_| nothing)?;
            self.exchange(|_| part(root), |_| nothing)
        } else {
            self.exchange(|_| nothing, |peer| if peer == root { part(rank) } else { nothing })?;
            self.exchange(|peer| if peer == root { nothing } else { part(rank) }, part)
        }
    }

    fn all_to_all(&mut self, sent: &[Operand], received: &[Operand]) -> Result<(), Fault> {
        let (rank, slot_len) = (self.rank, self.slot_len);
        self.copy(received[rank], sent[rank])?;
        let longest = sent.iter().chain(received).map(|it| it.span.len).max().unwrap_or(0);
        let is_in_place = sent.iter().zip(received).all(|(from, to)| from.span == to.span);
        for at in (0..longest).step_by(slot_len) {
            let (chunk, target) =
                (|peer: usize| sent[peer].up_to(at, slot_len), |peer: usize| received[peer].up_to(at, slot_len));
            if !is_in_place {
                self.exchange(chunk, target)?;
                continue;
            }
            let stride = longest.min(slot_len);
            let slots = self.staging(sent[rank], stride * self.size)?;
            let slot = |peer: usize| slots.part(peer * stride, chunk(peer).span.len);
            (0..self.size).filter(|peer| *peer != rank).try_for_each(|peer| self.copy(slot(peer), chunk(peer)))?;
            self.workspace.finish()?;
            self.exchange(slot, target)?;
        }
        Ok(())
    }

    fn part_len(&self, whole: Operand) -> usize {
        whole.span.len.div_ceil(self.size).next_multiple_of(ALIGNMENT).max(self.least_part).min(whole.span.len)
    }

    fn staging(&mut self, beside: Operand, len: usize) -> Result<Operand, Fault> {
        Ok(self.workspace.staging(&self.peers.context, beside, len)?)
    }

    fn copy(&mut self, target: Operand, source: Operand) -> Result<(), Fault> {
        // SAFETY: the caller of `run` has promised it.
        Ok(unsafe { self.workspace.copy(target, source) }?)
    }

    /// Sends to every other rank and receives from it, except where the operand is empty. Each rank begins with another.
    fn exchange(&mut self, sent: impl Fn(usize) -> Operand, received: impl Fn(usize) -> Operand) -> Result<(), Fault> {
        let others = (1..self.size).map(|distance| (self.rank + distance) % self.size);
        let receives = others.clone().rev().map(|peer| (Role::Recv, peer, received(peer)));
        let moves: smallvec::SmallVec<[Move; 16]> =
            receives.chain(others.map(|peer| (Role::Send, peer, sent(peer)))).collect();
        let neighbours = 0..self.peers.neighbours.len();
        // SAFETY: the caller of `run` has promised it.
        unsafe { self.peers.exchange(DATA, &moves, neighbours) }.map(drop)
    }
}
