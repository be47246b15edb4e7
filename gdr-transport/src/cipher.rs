//! Encrypts and authenticates the tokens that one peer hands another, with ChaCha20-Poly1305.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use chacha20poly1305::aead::Aead;
use chacha20poly1305::{ChaCha20Poly1305, KeyInit, Nonce};

/// A key for each direction of one connection. A sealed record begins with its nonce, so records may be opened in any
/// order.
#[derive(derive_more::Debug)]
#[debug("Cipher {{ .. }}")]
pub(crate) struct Cipher {
    outgoing: ChaCha20Poly1305,
    incoming: ChaCha20Poly1305,
    sealed: AtomicU64,
}

impl Cipher {
    /// The bytes that sealing adds: the nonce and the authentication tag.
    pub const OVERHEAD: usize = 12 + 16;

    /// `key` must be secret and belong to this connection alone. The two sides pass the names the other way round.
    pub fn new(key: &[u8; 32], ours: &[u8], theirs: &[u8]) -> Self {
        let derive = |name| ChaCha20Poly1305::new(blake3::keyed_hash(key, name).as_bytes().into());
        Self { outgoing: derive(ours), incoming: derive(theirs), sealed: AtomicU64::new(0) }
    }

    /// The cipher of a context that talks to itself, where there is nobody to hide from.
    pub fn looped() -> Self {
        Self::new(&[0; _], &[], &[])
    }

    pub fn seal(&self, plain: &[u8]) -> Vec<u8> {
        let mut nonce = Nonce::default();
        nonce[..8].copy_from_slice(&self.sealed.fetch_add(1, Relaxed).to_le_bytes());
        let encrypted = self.outgoing.encrypt(&nonce, plain).expect("a record is far below 256 GiB");
        [&nonce[..], &encrypted].concat()
    }

    /// Decrypts a record, unless it was altered or the peer did not seal it.
    pub fn open(&self, sealed: &[u8]) -> Option<Vec<u8>> {
        let (nonce, encrypted) = sealed.split_first_chunk::<12>()?;
        self.incoming.decrypt(nonce.into(), encrypted).ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_other_side_opens_a_record_and_only_unaltered() {
        let (near, far) = (Cipher::new(&[1; _], b"near", b"far"), Cipher::new(&[1; _], b"far", b"near"));
        let (first, second) = (near.seal(b"token"), near.seal(b"token"));
        assert_eq!(first.len(), 5 + Cipher::OVERHEAD);
        assert_ne!(first[12..], second[12..]);
        assert!([&second, &first].iter().all(|sealed| far.open(sealed).unwrap() == b"token"));
        assert_eq!(near.open(&first), None);
        assert_eq!(Cipher::new(&[2; _], b"far", b"near").open(&first), None);
        for at in 0..first.len() {
            let mut altered = first.clone();
            altered[at] ^= 1;
            assert!(far.open(&altered).is_none() && far.open(&first[..at]).is_none());
        }
    }
}
