//! A copy whose stores go past the processor's caches.
//!
//! An ordinary store first reads the line that it is going to overwrite. `memcpy` spares that only for a length that
//! exceeds the caches, which no chunk of a message does.

use super::Span;

impl Span {
    /// As [`copy_from`](Self::copy_from), for bytes that this core will not read soon. They are visible on return.
    ///
    /// # Safety
    /// As for `copy_from`.
    pub(crate) unsafe fn copy_uncached_from(self, source: Self) {
        assert_eq!(self.len, source.len);
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx") && !self.overlaps(source) {
            let head = (self.address.wrapping_neg() % LINE).min(self.len);
            let tail = self.len - (self.len - head) % LINE;
            // SAFETY: passed on to the caller. The middle part is whole lines of the target.
            unsafe {
                self.part(0, head).copy_from(source.part(0, head));
                stream_lines(self.part(head, tail - head), source.part(head, tail - head));
                return self.part(tail, self.len - tail).copy_from(source.part(tail, self.len - tail));
            }
        }
        // SAFETY: passed on to the caller.
        unsafe { self.copy_from(source) }
    }
}

#[cfg(target_arch = "x86_64")]
const LINE: usize = 64;

/// One page after another: taking turns between pages gains little on Intel's processors, and takes six times as long on
/// AMD's.
///
/// # Safety
/// As for [`Span::copy_from`], and `target` must be whole lines.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx")]
unsafe fn stream_lines(target: Span, source: Span) {
    use std::arch::x86_64::{__m256i, _MM_HINT_T1, _mm_prefetch, _mm_sfence, _mm256_loadu_si256, _mm256_stream_si256};

    /// The processor's own prefetching stops at the end of each page.
    const AHEAD: usize = 4096;
    let (to, from) = (target.as_ptr::<__m256i>(), source.as_ptr::<__m256i>());
    for half in (0..target.len / size_of::<__m256i>()).step_by(2) {
        _mm_prefetch::<_MM_HINT_T1>(from.wrapping_add(half).wrapping_byte_add(AHEAD).cast());
        for at in [half, half + 1] {
            // SAFETY: both lie within their spans, and the target is aligned. The fence below comes before any other use.
            unsafe { _mm256_stream_si256(to.add(at), _mm256_loadu_si256(from.add(at))) };
        }
    }
    _mm_sfence();
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_length_is_copied_at_any_alignment_and_nothing_beside_it() {
        let source: Vec<u8> = (0..9000u32).map(|at| (at % 251 + 1) as u8).collect();
        for (offset, len) in (0..=64).flat_map(|offset| [0, 1, 63, 64, 65, 127, 128, 8197].map(|len| (offset, len))) {
            let (mut target, mut expected) = (vec![0; source.len()], vec![0; source.len()]);
            let sent = &source[offset / 2..][..len];
            expected[offset..][..len].copy_from_slice(sent);
            let span = Span { address: target[offset..].as_mut_ptr().expose_provenance(), len };
            // SAFETY: both are parts of the vectors.
            unsafe { span.copy_uncached_from(Span::of(sent)) };
            assert!(target == expected, "{len} bytes at {offset}");
        }
    }
}
