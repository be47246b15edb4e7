//! `beside-mpi LIBMPI STEP...` takes each step in turn: `init` and `finalize` are MPI's, `join` is ours, and `hang`
//! never ends.
//!
//! Both use the process's one session with its launcher, so the order matters.

use std::error::Error;
use std::ffi::{c_int, c_void};
use std::{env, mem, ptr, thread};

use gdr_transport::{Context, World};
use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};

type Init = unsafe extern "C" fn(*mut c_void, *mut c_void) -> c_int;
type Finalize = unsafe extern "C" fn() -> c_int;

fn main() -> Result<(), Box<dyn Error>> {
    // SAFETY: the caller names an MPI library.
    let mpi = unsafe { Library::open(env::args().nth(1), RTLD_NOW | RTLD_GLOBAL) }?;
    let mut worlds = Vec::new();
    for step in env::args().skip(2) {
        match &*step {
            // SAFETY: this is its signature, and both arguments may be null.
            "init" => assert_eq!(unsafe { mpi.get::<Init>("MPI_Init")?(ptr::null_mut(), ptr::null_mut()) }, 0),
            // SAFETY: this is its signature.
            "finalize" => assert_eq!(unsafe { mpi.get::<Finalize>("MPI_Finalize")?() }, 0),
            "join" => worlds.push(World::join(&Context::new()?)?),
            "hang" => loop {
                thread::park();
            },
            _ => return Err(format!("{step:?} is not a step").into()),
        }
    }
    for world in worlds {
        let (opposite, mut heard) = (world.size() - 1 - world.rank(), [usize::MAX]);
        world.endpoint(opposite)?.sendrecv(&[world.rank()], &mut heard)?;
        assert_eq!(heard, [opposite]);
        world.barrier()?;
        println!("rank {} of {} by {}", world.rank(), world.size(), world.launcher());
    }
    // A program that is linked to MPI never unloads it.
    mem::forget(mpi);
    Ok(())
}
