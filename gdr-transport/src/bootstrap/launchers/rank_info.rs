//! A rank's place in its job, and in the binary tree over the job's ranks.
//!
//! The tree is numbered in preorder, so every subtree is one run of ranks, which tend to share a host.

use std::fmt::Write;
use std::ops::Range;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct RankInfo {
    pub rank: usize,
    pub size: usize,
}

impl RankInfo {
    pub const MAX_SIZE: usize = 1 << 20;
    pub const MAX_NEIGHBOURS: usize = 3;

    pub fn new(rank: usize, size: usize) -> Result<Self, String> {
        match size {
            1..=Self::MAX_SIZE if rank < size => Ok(Self { rank, size }),
            1..=Self::MAX_SIZE => Err(format!("a job of {size} has no rank {rank}; ranks start at 0")),
            _ => Err(format!("a job has from 1 to {} ranks, not {size}", Self::MAX_SIZE)),
        }
    }

    /// The parent, which all but rank 0 have, and then the children.
    pub fn neighbours(self) -> impl Iterator<Item = usize> {
        let (parent, subtree) = self.descend();
        parent.into_iter().chain(halves(subtree).into_iter().filter_map(|mut half| half.next()))
    }

    fn descend(self) -> (Option<usize>, Range<usize>) {
        let (mut parent, mut subtree) = (None, 0..self.size);
        while subtree.start != self.rank {
            parent = Some(subtree.start);
            let [left, right] = halves(subtree);
            subtree = if left.contains(&self.rank) { left } else { right };
        }
        (parent, subtree)
    }
}

fn halves(subtree: Range<usize>) -> [Range<usize>; 2] {
    let middle = (subtree.start + 1).midpoint(subtree.end);
    [subtree.start + 1..middle, middle..subtree.end]
}

/// "rank 3" or "ranks 1, 4-7", from ranks in ascending order, and short however many there are.
pub(super) fn name_ranks(ranks: &[usize]) -> String {
    const MAX_RUNS: usize = 12;
    let mut text = String::from(if ranks.len() == 1 { "rank" } else { "ranks" });
    let mut runs = ranks.chunk_by(|a, b| a + 1 == *b);
    for (index, run) in runs.by_ref().take(MAX_RUNS).enumerate() {
        _ = write!(text, "{} {}", if index == 0 { "" } else { "," }, run[0]);
        if let [_, .., last] = run {
            _ = write!(text, "-{last}");
        }
    }
    match runs.flatten().count() {
        0 => text,
        more => format!("{text} and {more} more"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_subtree_is_its_rank_and_then_its_childrens() {
        for (rank, size) in (1..70).flat_map(|size| (0..size).map(move |rank| (rank, size))) {
            let info = RankInfo { rank, size };
            let children: Vec<_> =
                info.neighbours().skip(usize::from(rank > 0)).map(|rank| RankInfo { rank, size }).collect();
            assert!(children.iter().all(|child| child.neighbours().next() == Some(rank)));
            assert!(info.descend().1.skip(1).eq(children.iter().flat_map(|child| child.descend().1)));
        }
    }

    #[test]
    fn ranks_are_named_in_runs() {
        assert_eq!(name_ranks(&[3]), "rank 3");
        assert_eq!(name_ranks(&[1, 4, 5, 6, 7]), "ranks 1, 4-7");
        assert!(name_ranks(&(0..100).step_by(2).collect::<Vec<_>>()).ends_with(" 20, 22 and 38 more"));
    }
}
