//! Contents that differ with the position and the seed, so that stale or misplaced bytes show.

const WORD: usize = size_of::<u64>();

/// Writes the part of pattern `seed` that starts at `offset`, a multiple of 8.
pub fn fill(bytes: &mut [u8], seed: u64, offset: usize) {
    let (words, tail) = bytes.as_chunks_mut::<WORD>();
    let first = offset / WORD;
    for (index, bytes) in words.iter_mut().enumerate() {
        *bytes = word(seed, first + index);
    }
    tail.copy_from_slice(&word(seed, first + words.len())[..tail.len()]);
}

fn word(seed: u64, index: usize) -> [u8; WORD] {
    let product = (index as u64).wrapping_add(seed << 40).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    // The seed reaches only the product's high bytes, which a message of one byte would miss.
    (product ^ (product >> 40)).to_le_bytes()
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn parts_join_into_the_whole() {
        let (mut whole, mut part) = ([0; 29], [0; 13]);
        fill(&mut whole, 5, 0);
        fill(&mut part, 5, 16);
        assert_eq!(whole[16..], part);
    }

    #[test]
    fn even_one_byte_differs_between_seeds() {
        let first_bytes: HashSet<u8> = (0..256).map(|seed| word(seed, 0)[0]).collect();
        assert_eq!(first_bytes.len(), 256);
    }
}
