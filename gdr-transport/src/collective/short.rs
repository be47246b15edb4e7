//! The algorithm for short messages: the first round carries every rank's input, and each works out its own output.

use super::fault::Fault;
use super::reduce;
use super::task::{Pattern, Task};
use super::tree::{SHORT_LIMIT, Tree};
use super::workspace::Workspace;
use crate::error::Result;
use crate::os::Span;

/// How many bytes the round would carry, if that is few enough. A lone rank only copies, so it needs no round.
pub(super) fn total_len(task: &Task) -> Option<usize> {
    let total = match task.pattern {
        Pattern::UnevenAllToAll { .. } => return None,
        Pattern::Broadcast { .. } => task.input.span.len,
        _ => task.input.span.len.saturating_mul(task.info.size),
    };
    (total <= SHORT_LIMIT && task.info.size > 1).then_some(total)
}

/// This rank's bytes for the round, in host memory.
///
/// # Safety
/// The task's buffers must be valid and ready.
pub(super) unsafe fn contribute(task: &Task, workspace: &mut Workspace) -> Result<Span> {
    if matches!(task.pattern, Pattern::Broadcast { root } if root != task.info.rank) {
        return Ok(Span::default());
    }
    let bytes = workspace.on_host_for(task.input)?;
    // SAFETY: passed on to the caller.
    unsafe { workspace.copy(bytes, task.input) }.and(workspace.finish())?;
    Ok(bytes.span)
}

/// Starts to write the output.
///
/// # Safety
/// As for [`contribute`], until the workspace has finished.
pub(super) unsafe fn conclude(task: &Task, tree: &Tree, workspace: &mut Workspace) -> Result<(), Fault> {
    let all = Span::of(tree.bytes(total_len(task).ok_or_else(|| Fault::violation(0))?)?);
    let (rank, size, len) = (task.info.rank, task.info.size, task.input.span.len);
    let result = workspace.on_host_for(task.output)?;
    let (input_of, target) = (|sender: usize| all.part(sender * len, len), result.span);
    let our_part_of = |sender| input_of(sender).part(rank * (len / size), len / size);
    // SAFETY: passed on to the caller. What was gathered is ours, and lies apart from the output.
    unsafe {
        match task.pattern {
            Pattern::AllReduce(op) => reduce::on_host(task.reduction(op), size, input_of, target),
            Pattern::ReduceScatter(op) => reduce::on_host(task.reduction(op), size, our_part_of, target),
            Pattern::Broadcast { root } if root == rank => return Ok(()),
            Pattern::Broadcast { .. } | Pattern::AllGather => target.copy_from(all),
            Pattern::AllToAll => (0..size).for_each(|it| task.part_of(result, it).span.copy_from(our_part_of(it))),
            Pattern::UnevenAllToAll { .. } => unreachable!("it is never short"),
        }
        Ok(workspace.copy(task.output, result)?)
    }
}
