//! Hides the tokens that one peer hands another from whoever reads the network.

use std::fmt;

use blake3::{Hasher, OutputReader};

/// A key stream for each direction of one connection. No part of either is used twice, so what one side covers the
/// other must uncover in the same order. It hides bytes, and does nothing against their being altered.
pub(crate) struct Veil {
    outgoing: OutputReader,
    incoming: OutputReader,
}

impl Veil {
    /// `key` must be secret and belong to this connection alone. The two sides pass the names the other way round.
    pub fn new(key: &[u8; 32], ours: &[u8], theirs: &[u8]) -> Self {
        let stream = |name| Hasher::new_keyed(key).update(name).finalize_xof();
        Self { outgoing: stream(ours), incoming: stream(theirs) }
    }

    /// For a context that talks to itself, where there is nobody to hide from.
    pub fn looped() -> Self {
        Self::new(&[0; _], &[], &[])
    }

    pub fn cover(&mut self, bytes: &mut [u8]) {
        mix(&mut self.outgoing, bytes);
    }

    pub fn uncover(&mut self, bytes: &mut [u8]) {
        mix(&mut self.incoming, bytes);
    }
}

impl fmt::Debug for Veil {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Veil").finish_non_exhaustive()
    }
}

fn mix(stream: &mut OutputReader, bytes: &mut [u8]) {
    let mut pad = [0; 1024];
    for piece in bytes.chunks_mut(pad.len()) {
        stream.fill(&mut pad[..piece.len()]);
        piece.iter_mut().zip(&pad).for_each(|(byte, pad)| *byte ^= pad);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_other_side_uncovers_and_no_pad_comes_twice() {
        let (mut near, mut far) = (Veil::new(&[1; _], b"near", b"far"), Veil::new(&[1; _], b"far", b"near"));
        let covered = |veil: &mut Veil| {
            let mut bytes = vec![7; 1500];
            veil.cover(&mut bytes);
            bytes
        };
        let other_key = covered(&mut Veil::new(&[2; _], b"near", b"far"));
        let mut all = [covered(&mut near), covered(&mut near), covered(&mut far), other_key, vec![7; 1500]];
        let blocks: std::collections::HashSet<_> = all.iter().flat_map(|it| [&it[..32], &it[1024..1056]]).collect();
        assert_eq!(blocks.len(), 9, "only the plain bytes repeat");
        all[..2].iter_mut().for_each(|bytes| far.uncover(bytes));
        near.uncover(&mut all[2]);
        assert!(all[..3].iter().all(|bytes| *bytes == all[4]));
    }
}
