//! The path to one peer for each kind of memory and each size, as the library explains it and as a message finds it.

use anyhow::Result;
use gdr_transport::{Endpoint, Explanation, Link, Path, Reason};
use serde::Serialize;

use super::conversation::{Conversation, MAX_LEN};
use super::memory::Allocator;
use crate::gpu::Gpu;
use crate::log::printable;
use crate::storage::Storage;

/// A range is checked with the size nearest to this, which is odd and has several pages.
const USUAL_CHECK: usize = 100_001;

#[derive(Debug, Serialize)]
pub struct Survey {
    pub to: String,
    pub link: &'static str,
    pub rows: Vec<Row>,
    /// What was left out, and why.
    pub notes: Vec<String>,
}

#[derive(Debug, Serialize)]
pub struct Row {
    pub memory: &'static str,
    pub min_bytes: usize,
    /// `None` in the last row of a kind of memory.
    pub max_bytes: Option<usize>,
    #[serde(flatten)]
    pub route: Route,
    /// The path of a message of this range that arrived unchanged.
    pub checked_path: Option<&'static str>,
    /// Why none did.
    pub error: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub struct Route {
    /// `None` if no allowed path can carry it.
    pub path: Option<&'static str>,
    pub method: Option<&'static str>,
    /// Why not the best path that this memory could hope for over this link, or why not in one copy.
    #[serde(serialize_with = "by_name")]
    pub reason: Option<Reason>,
    #[serde(skip)]
    pub why_not_ipc: Option<Reason>,
}

fn by_name<S: serde::Serializer>(reason: &Option<Reason>, serializer: S) -> Result<S::Ok, S::Error> {
    reason.map(Reason::name).serialize(serializer)
}

impl Route {
    fn of(explanation: &Explanation, allocator: Allocator) -> Self {
        let best = match explanation.link() {
            _ if !allocator.is_on_device() => Path::Host,
            Link::Shm => Path::CudaIpc,
            _ => Path::Gdr,
        };
        Self {
            path: explanation.path().map(Path::name),
            method: explanation.method().map(|method| method.name()),
            reason: explanation.why_not(best).or(explanation.reason()),
            why_not_ipc: explanation.why_not(Path::CudaIpc),
        }
    }
}

impl Survey {
    pub fn take(peer: &Endpoint, gpu: Option<&Gpu>, to: &str) -> Result<Self> {
        let conversation = Conversation::open(peer)?;
        let mut survey = Self { to: to.to_owned(), link: peer.link().name(), rows: Vec::new(), notes: Vec::new() };
        let without_gpu =
            gpu.is_none().then_some("this process").or((!conversation.peer_has_gpu).then_some("the peer"));
        survey.notes.extend(without_gpu.map(|who| format!("CUDA memory is left out: {who} has no GPU")));

        for allocator in Allocator::ALL.into_iter().filter(|it| without_gpu.is_none() || !it.needs_gpu()) {
            match Storage::new(peer.context(), gpu, allocator.origin, MAX_LEN) {
                Ok(mut block) => {
                    survey.rows.extend(rows(peer, &conversation, &mut block, allocator));
                    block.free(peer.context())?;
                }
                Err(error) => survey.notes.push(format!("{} memory is left out: {error:#}", allocator.name)),
            }
        }
        conversation.close().map(|()| survey)
    }

    pub fn has_checked(&self, path: Path) -> bool {
        self.rows.iter().any(|row| row.checked_path == Some(path.name()))
    }
}

fn rows(peer: &Endpoint, conversation: &Conversation<'_>, block: &mut Storage, allocator: Allocator) -> Vec<Row> {
    let ranges = ranges(MAX_LEN, |len| Route::of(&block.lend(len, |part| peer.explain(part)), allocator));
    let row = |(min_bytes, last, route): (usize, usize, Route)| {
        let checked = route.path.map(|_| conversation.check(block, allocator, USUAL_CHECK.clamp(min_bytes, last)));
        let (checked_path, error) = match checked.transpose() {
            Ok(transfer) => (transfer.map(|transfer| transfer.path().name()), None),
            Err(error) => (None, Some(printable(&format!("{error:#}")))),
        };
        let max_bytes = (last < MAX_LEN).then_some(last);
        Row { memory: allocator.name, min_bytes, max_bytes, route, checked_path, error }
    };
    ranges.into_iter().map(row).collect()
}

/// The first and last of each run of sizes from 1 to `max` that have the same value. A run that begins and ends
/// between one size and its double, with the same value on both sides, is missed.
fn ranges<T: PartialEq>(max: usize, mut value_at: impl FnMut(usize) -> T) -> Vec<(usize, usize, T)> {
    let (mut runs, mut first) = (Vec::new(), 1);
    while first <= max {
        let value = value_at(first);
        let (mut last, mut beyond) = (first, max + 1);
        while last + 1 < beyond {
            let probe = if beyond > max { max.min(2 * last) } else { last.midpoint(beyond) };
            *(if value_at(probe) == value { &mut last } else { &mut beyond }) = probe;
        }
        runs.push((first, last, value));
        first = beyond;
    }
    runs
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_end_exactly_where_the_value_changes() {
        let steps = |len| [2, 100, 101, 1000].iter().filter(|step| len >= **step).count();
        assert_eq!(ranges(1000, steps), [(1, 1, 0), (2, 99, 1), (100, 100, 2), (101, 999, 3), (1000, 1000, 4)]);
        assert_eq!(ranges(1000, |_| ()), [(1, 1000, ())]);
    }
}
