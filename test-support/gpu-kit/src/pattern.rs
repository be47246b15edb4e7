//! Test data: an endless byte sequence for each seed, in which no aligned 8-byte word ever recurs.

const WORD: usize = size_of::<u64>();

fn scramble(value: u64) -> u64 {
    let product = value.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    product ^ (product >> 32)
}

/// Writes the sequence of `seed`, from its byte `offset` on.
pub fn fill(seed: u64, offset: usize, out: &mut [u8]) {
    let key = scramble(scramble(!seed));
    let word = |index: usize| scramble(key.wrapping_add(index as u64)).to_le_bytes();

    let skipped = offset % WORD;
    let (head, rest) = out.split_at_mut(((WORD - skipped) % WORD).min(out.len()));
    head.copy_from_slice(&word(offset / WORD)[skipped..][..head.len()]);

    let first = offset.div_ceil(WORD);
    let (words, tail) = rest.as_chunks_mut::<WORD>();
    tail.copy_from_slice(&word(first + words.len())[..tail.len()]);
    for (index, out) in words.iter_mut().enumerate() {
        *out = word(first + index);
    }
}

/// The first `len` bytes of the sequence of `seed`.
pub fn bytes(seed: u64, len: usize) -> Vec<u8> {
    let mut out = vec![0; len];
    fill(seed, 0, &mut out);
    out
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_piece_agrees_with_the_whole() {
        let whole = bytes(3, 64);
        for offset in 0..24 {
            for len in 0..24 {
                let mut piece = vec![0; len];
                fill(3, offset, &mut piece);
                assert_eq!(piece, whole[offset..][..len]);
            }
        }
    }

    #[test]
    fn differs_between_seeds_and_across_4_gib() {
        let mut later = vec![0; 8];
        fill(3, 1 << 32, &mut later);
        assert_ne!(later, bytes(3, 8));
        assert_ne!(bytes(4, 8), bytes(3, 8));
    }
}
