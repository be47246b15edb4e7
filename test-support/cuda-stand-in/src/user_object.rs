//! User objects: the application's resources, kept alive by graphs.

use std::cell::Cell;
use std::sync::Arc;
use std::thread;

use crate::abi::{Handle, Out};
use crate::driver::{self, Driver, fresh_id};
use crate::error::{Error, Result, ensure};

const NO_DESTRUCTOR_SYNC: u32 = 1;
const MOVE: u32 = 1;

pub type Destructor = extern "C" fn(usize);

thread_local! {
    static IN_DESTRUCTOR: Cell<bool> = const { Cell::new(false) };
}

pub struct UserObject {
    argument: usize,
    destructor: Destructor,
}

/// The references that the application itself owns.
pub struct Owned {
    object: Arc<UserObject>,
    count: u32,
}

impl Drop for UserObject {
    fn drop(&mut self) {
        let (argument, destructor) = (self.argument, self.destructor);
        thread::spawn(move || {
            IN_DESTRUCTOR.set(true);
            destructor(argument);
        });
    }
}

/// Whether this thread runs a destructor, and so may not call the driver.
pub fn in_destructor() -> bool {
    IN_DESTRUCTOR.get()
}

impl Driver {
    /// Takes `count` of the application's references.
    fn take_references(&mut self, handle: Handle, count: u32) -> Result<Arc<UserObject>> {
        let owned = self.user_objects.get_mut(&handle).ok_or(Error::INVALID_VALUE)?;
        owned.count = owned.count.checked_sub(count).ok_or(Error::INVALID_VALUE)?;
        let object = Arc::clone(&owned.object);
        if owned.count == 0 {
            self.user_objects.remove(&handle);
        }
        Ok(object)
    }
}

pub fn create(out: Out<Handle>, argument: usize, destructor: Option<Destructor>, count: u32, flags: u32) -> Result {
    let mut driver = driver::lock()?;
    let destructor = destructor.ok_or(Error::INVALID_VALUE)?;
    ensure(count > 0 && flags == NO_DESTRUCTOR_SYNC, Error::INVALID_VALUE)?;
    let handle = fresh_id();
    out.set(handle)?;
    driver.user_objects.insert(handle, Owned { object: Arc::new(UserObject { argument, destructor }), count });
    Ok(())
}

pub fn release(object: Handle, count: u32) -> Result {
    ensure(count > 0, Error::INVALID_VALUE)?;
    driver::lock()?.take_references(object, count).map(drop)
}

pub fn give_to_graph(graph: Handle, object: Handle, count: u32, flags: u32) -> Result {
    let mut driver = driver::lock()?;
    ensure(count > 0 && flags <= MOVE, Error::INVALID_VALUE)?;
    driver.graph(graph)?;
    let object = driver.take_references(object, if flags == MOVE { count } else { 0 })?;
    driver.graph(graph)?.objects.push(object);
    Ok(())
}
