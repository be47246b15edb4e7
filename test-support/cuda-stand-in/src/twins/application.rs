//! The kernels of `gpu-kit`, the benchmark and the examples.

use std::sync::atomic::Ordering;
use std::thread::sleep;
use std::time::{Duration, Instant};

use zerocopy::IntoBytes;

use super::{Launch, Twin, Work, operand};
use crate::driver::Driver;
use crate::error::{Error, Result, ensure};
use crate::memory::Access;

pub const TWINS: &[(&str, Twin)] = &[
    ("delayed_fill", delayed_fill),
    ("delayed_copy", delayed_copy),
    ("fill_next", fill_next),
    ("check_next", check_next),
    ("spin", spin),
    ("relay", relay),
    ("jacobi_step", jacobi_step),
    ("stencil_step", stencil_step),
];

fn delayed_fill(driver: &Driver, launch: &Launch) -> Result<Work> {
    let [delay_ns, target, len, byte] = launch.words()?;
    let target = operand(driver, target, len, Access::Write)?;
    Ok(Box::new(move || {
        sleep(Duration::from_nanos(delay_ns));
        target.fill(byte as u8);
    }))
}

fn delayed_copy(driver: &Driver, launch: &Launch) -> Result<Work> {
    let [delay_ns, target, len, source] = launch.words()?;
    let target = operand(driver, target, len, Access::Write)?;
    let source = operand(driver, source, len, Access::Read)?;
    Ok(Box::new(move || {
        sleep(Duration::from_nanos(delay_ns));
        target.copy_from(0, &source, 0, len as usize);
    }))
}

/// The bytes that `gpu-kit/src/series.cu` computes.
fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let scramble = |value: u64| {
        let product = value.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        product ^ (product >> 32)
    };
    let key = scramble(scramble(!seed));
    let words: Vec<_> = (0..len.div_ceil(8) as u64).map(|index| scramble(key.wrapping_add(index)).to_le()).collect();
    words.as_bytes()[..len].to_vec()
}

fn fill_next(driver: &Driver, launch: &Launch) -> Result<Work> {
    let [seed, _, target, len] = launch.words()?;
    let seed = operand(driver, seed, 8, Access::Write)?;
    let target = operand(driver, target, len, Access::Write)?;
    Ok(Box::new(move || target.write(0, &pattern(seed.word64().fetch_add(1, Ordering::Relaxed), len as usize))))
}

fn check_next(driver: &Driver, launch: &Launch) -> Result<Work> {
    let [seed, first_wrong, source, len] = launch.words()?;
    let seed = operand(driver, seed, 8, Access::Write)?;
    let first_wrong = operand(driver, first_wrong, 8, Access::Write)?;
    let source = operand(driver, source, len, Access::Read)?;
    Ok(Box::new(move || {
        let seed = seed.word64().fetch_add(1, Ordering::Relaxed);
        if source.read(len as usize) != pattern(seed, len as usize) {
            first_wrong.word64().fetch_min(seed, Ordering::Relaxed);
        }
    }))
}

/// Runs until the flag is 0, for two seconds at most.
fn spin(driver: &Driver, launch: &Launch) -> Result<Work> {
    let [flag] = launch.words()?;
    ensure(flag.is_multiple_of(4), Error::ILLEGAL_ADDRESS)?;
    let flag = operand(driver, flag, 4, Access::Read)?;
    Ok(Box::new(move || {
        let deadline = Instant::now() + Duration::from_secs(2);
        while flag.word32().load(Ordering::Acquire) != 0 && Instant::now() < deadline {
            sleep(Duration::from_millis(1));
        }
    }))
}

/// The twin of `gdr-transport-cli/src/gpu/relay.ptx`.
fn relay(driver: &Driver, launch: &Launch) -> Result<Work> {
    let [target, source, len] = launch.words()?;
    let target = operand(driver, target, len, Access::Write)?;
    let source = operand(driver, source, len, Access::Read)?;
    Ok(Box::new(move || {
        let raised: Vec<_> = source.read(len as usize).iter().map(|byte| byte.wrapping_add(1)).collect();
        target.write(0, &raised);
    }))
}

/// The twin of `examples/kernels/jacobi.cu`.
fn jacobi_step(driver: &Driver, launch: &Launch) -> Result<Work> {
    let [next, current, rows, columns] = launch.words()?;
    let len = rows.saturating_add(2).saturating_mul(columns).saturating_mul(8);
    let next = operand(driver, next, len, Access::Write)?;
    let current = operand(driver, current, len, Access::Read)?;
    let (rows, columns) = (rows as usize, columns as usize);
    Ok(Box::new(move || {
        let bytes = current.read(len as usize);
        let value = |at: usize| f64::from_ne_bytes(bytes.as_chunks().0[at]);
        let mean = |at| 0.25 * ((value(at - 1) + value(at + 1)) + (value(at - columns) + value(at + columns)));
        for start in (1..=rows).map(|row| row * columns) {
            let inner: Vec<[u8; 8]> =
                (start + 1..start + columns.max(1) - 1).map(|at| mean(at).to_ne_bytes()).collect();
            next.write(8 * (start + 1), inner.as_flattened());
        }
    }))
}

/// The twin of `examples/kernels/stencil.cu`.
fn stencil_step(driver: &Driver, launch: &Launch) -> Result<Work> {
    let [next, current, sizes @ ..] = launch.words::<5>()?;
    let len = sizes.iter().fold(8u64, |len, size| len.saturating_mul(size.saturating_add(2)));
    let next = operand(driver, next, len, Access::Write)?;
    let current = operand(driver, current, len, Access::Read)?;
    let [nx, ny, nz] = sizes.map(|size| size as usize);
    let (row, plane) = (nz + 2, (ny + 2) * (nz + 2));
    Ok(Box::new(move || {
        let bytes = current.read(len as usize);
        let value = |at: usize| f64::from_ne_bytes(bytes.as_chunks().0[at]);
        let sum =
            |at| [at, at, at - plane, at + plane, at - row, at + row, at - 1, at + 1].map(value).iter().sum::<f64>();
        for start in (1..=nx).flat_map(|x| (1..=ny).map(move |y| x * plane + y * row + 1)) {
            let values: Vec<f64> = (start..start + nz).map(|at| sum(at) / 8.0).collect();
            next.write(8 * start, values.as_bytes());
        }
    }))
}
