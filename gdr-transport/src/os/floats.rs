//! The thread's floating-point mode.

/// Runs `work` in the default mode: it rounds to nearest, keeps subnormals and traps nothing.
///
/// A program that is built with `-ffast-math`, or that has called `fesetround`, runs in another.
pub(crate) fn in_default_float_mode(work: impl FnOnce()) {
    let _restore = scopeguard::guard(replace_mode(DEFAULT), |theirs| _ = replace_mode(theirs));
    work();
}

const DEFAULT: u64 = if cfg!(target_arch = "x86_64") { 0x1f80 } else { 0 };

/// The compiler takes it to touch any memory, so arithmetic between a load and a store stays on its side of the call.
#[cfg(target_arch = "x86_64")]
fn replace_mode(mode: u64) -> u64 {
    let mut previous = 0u64;
    // SAFETY: the mode is the one that Rust assumes, or the one that the thread came with.
    unsafe { std::arch::asm!("stmxcsr [{}]", "ldmxcsr [{}]", in(reg) &mut previous, in(reg) &mode, options(nostack)) };
    previous
}

#[cfg(target_arch = "aarch64")]
fn replace_mode(mode: u64) -> u64 {
    let previous;
    // SAFETY: as for x86-64.
    unsafe { std::arch::asm!("mrs {}, fpcr", "msr fpcr, {}", out(reg) previous, in(reg) mode, options(nostack)) };
    previous
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
fn replace_mode(mode: u64) -> u64 {
    mode
}
