//! Modules and launches.

use std::ffi::c_char;

use crate::abi::{Handle, In, Out};
use crate::driver::{self, fresh_id};
use crate::error::{Error, Result, ensure};
use crate::hardware_queues;
use crate::twins::{self, Launch, Twin};

pub struct Module {
    pub context: Handle,
    entries: Vec<String>,
}

pub struct Function {
    module: Handle,
    name: String,
    twin: Twin,
}

pub fn load(out: Out<Handle>, ptx: In<c_char>) -> Result {
    let mut driver = driver::lock_drained()?;
    let context = driver.current()?.handle;
    let declarations = ptx.text()?.split(".entry").skip(1);
    let entries = declarations.filter_map(|text| Some(text.split_once('(')?.0.trim().to_owned())).collect();
    let handle = fresh_id();
    out.set(handle)?;
    driver.modules.insert(handle, Module { context, entries });
    Ok(())
}

pub fn unload(module: Handle) -> Result {
    let mut driver = driver::lock_drained()?;
    driver.functions.retain(|_, function| function.module != module);
    driver.modules.remove(&module).map(drop).ok_or(Error::INVALID_HANDLE)
}

/// The first look-up of a kernel loads it, as its first launch does under the runtime API.
pub fn function(out: Out<Handle>, module: Handle, name: In<c_char>) -> Result {
    let driver = driver::lock()?;
    driver.current()?;
    let name = name.text()?;
    if let Some((&loaded, _)) = driver.functions.iter().find(|(_, it)| it.module == module && it.name == name) {
        return out.set(loaded);
    }
    let entries = &driver.modules.get(&module).ok_or(Error::INVALID_HANDLE)?.entries;
    ensure(entries.iter().any(|entry| entry == name), Error::NOT_FOUND)?;
    let twin = twins::named(name).ok_or(Error::NOT_FOUND)?;
    drop(driver);
    let handle = fresh_id();
    driver::lock_drained()?.functions.insert(handle, Function { module, name: name.to_owned(), twin });
    out.set(handle)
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
    parameters: In<In<u64>>,
    _extra: usize,
) -> Result {
    let mut driver = driver::lock()?;
    let context = driver.current()?.handle;
    let function = driver.functions.get(&function).ok_or(Error::INVALID_HANDLE)?;
    let loaded_here = driver.modules.get(&function.module).is_some_and(|module| module.context == context);
    ensure(loaded_here, Error::INVALID_HANDLE)?;
    ensure(![grid_x, grid_y, grid_z, block_x, block_y, block_z].contains(&0), Error::INVALID_VALUE)?;
    let work = (function.twin)(&driver, &Launch { parameters, columns: grid_x as usize, rows: grid_y as usize })?;
    driver.prepare_launch(stream)?;
    driver.compute_or_capture(stream, work)?;
    drop(driver);
    hardware_queues::let_other_threads_launch();
    Ok(())
}
