//! Modules and launches. Each known kernel has a native twin, which ignores the launch's geometry.

use std::ffi::c_char;
use std::sync::atomic::Ordering;
use std::thread::sleep;
use std::time::{Duration, Instant};

use crate::abi::{Handle, In, Out};
use crate::driver::{self, Driver, fresh_id};
use crate::error::{Error, Result, ensure};
use crate::memory::{Access, Span};

type Work = Box<dyn FnOnce() + Send>;
type Parameters = In<In<u64>>;
/// Reads a launch's parameters and returns what the kernel will do.
type Twin = fn(&Driver, &Parameters) -> Result<Work>;

const TWINS: [(&str, Twin); 4] =
    [("delayed_fill", delayed_fill), ("delayed_copy", delayed_copy), ("spin", spin), ("jacobi_step", jacobi_step)];

fn delayed_fill(driver: &Driver, parameters: &Parameters) -> Result<Work> {
    let [delay_ns, target, len, byte] = words(parameters)?;
    let target = operand(driver, target, len, Access::Write)?;
    Ok(Box::new(move || {
        sleep(Duration::from_nanos(delay_ns));
        target.fill(byte as u8);
    }))
}

fn delayed_copy(driver: &Driver, parameters: &Parameters) -> Result<Work> {
    let [delay_ns, target, len, source] = words(parameters)?;
    let target = operand(driver, target, len, Access::Write)?;
    let source = operand(driver, source, len, Access::Read)?;
    Ok(Box::new(move || {
        sleep(Duration::from_nanos(delay_ns));
        target.copy_from(0, &source, 0, len as usize);
    }))
}

/// Runs until the flag is 0, for two seconds at most.
fn spin(driver: &Driver, parameters: &Parameters) -> Result<Work> {
    let [flag] = words(parameters)?;
    ensure(flag.is_multiple_of(4), Error::ILLEGAL_ADDRESS)?;
    let flag = operand(driver, flag, 4, Access::Read)?;
    Ok(Box::new(move || {
        let deadline = Instant::now() + Duration::from_secs(2);
        while flag.word32().load(Ordering::Acquire) != 0 && Instant::now() < deadline {
            sleep(Duration::from_millis(1));
        }
    }))
}

/// The twin of `examples/kernels/jacobi.cu`.
fn jacobi_step(driver: &Driver, parameters: &Parameters) -> Result<Work> {
    let [next, current, rows, columns] = words(parameters)?;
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

fn words<const N: usize>(parameters: &Parameters) -> Result<[u64; N]> {
    let mut words = [0; N];
    for (word, parameter) in words.iter_mut().zip(parameters.slice(N)?) {
        *word = *parameter.get()?;
    }
    Ok(words)
}

fn operand(driver: &Driver, address: u64, len: u64, access: Access) -> Result<Span> {
    let span = driver.span(address, len as usize, access).ok();
    span.filter(|span| len == 0 || span.region().is_some()).ok_or(Error::ILLEGAL_ADDRESS)
}

pub struct Module {
    pub context: Handle,
    entries: Vec<String>,
}

pub struct Function {
    module: Handle,
    twin: Twin,
}

pub fn load(out: Out<Handle>, ptx: In<c_char>) -> Result {
    let mut driver = driver::lock()?;
    let context = driver.current()?.handle;
    let declarations = ptx.text()?.split(".entry").skip(1);
    let entries = declarations.filter_map(|text| Some(text.split_once('(')?.0.trim().to_owned())).collect();
    let handle = fresh_id();
    out.set(handle)?;
    driver.modules.insert(handle, Module { context, entries });
    Ok(())
}

pub fn unload(module: Handle) -> Result {
    let mut driver = driver::lock()?;
    driver.current()?;
    driver.functions.retain(|_, function| function.module != module);
    driver.modules.remove(&module).map(drop).ok_or(Error::INVALID_HANDLE)
}

pub fn function(out: Out<Handle>, module: Handle, name: In<c_char>) -> Result {
    let mut driver = driver::lock()?;
    driver.current()?;
    let name = name.text()?;
    let entries = &driver.modules.get(&module).ok_or(Error::INVALID_HANDLE)?.entries;
    ensure(entries.iter().any(|entry| entry == name), Error::NOT_FOUND)?;
    let (_, twin) = TWINS.into_iter().find(|(known, _)| *known == name).ok_or(Error::NOT_FOUND)?;
    let handle = fresh_id();
    out.set(handle)?;
    driver.functions.insert(handle, Function { module, twin });
    Ok(())
}

#[expect(clippy::too_many_arguments, reason = "the signature of cuLaunchKernel")]
pub fn launch(
    function: Handle,
    grid_x: u32,
    grid_y: u32,
    grid_z: u32,
    block_x: u32,
    block_y: u32,
    block_z: u32,
    _shared_bytes: u32,
    stream: Handle,
    parameters: Parameters,
    _extra: usize,
) -> Result {
    let mut driver = driver::lock()?;
    let context = driver.current()?.handle;
    let function = driver.functions.get(&function).ok_or(Error::INVALID_HANDLE)?;
    let loaded_here = driver.modules.get(&function.module).is_some_and(|module| module.context == context);
    ensure(loaded_here, Error::INVALID_HANDLE)?;
    ensure(![grid_x, grid_y, grid_z, block_x, block_y, block_z].contains(&0), Error::INVALID_VALUE)?;
    let work = (function.twin)(&driver, &parameters)?;
    driver.enqueue(stream, None, work).map(drop)
}
