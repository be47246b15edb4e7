//! Passes a token round the ranks of a job, under any launcher: `gdrt run -n 4 target/debug/examples/ring`.

use std::error::Error;

use gdr_transport::{Context, World};

fn main() -> Result<(), Box<dyn Error>> {
    let world = World::join(&Context::new()?)?;
    let (rank, size) = (world.rank(), world.size());
    let (previous, next) = (world.endpoint((rank + size - 1) % size)?, world.endpoint((rank + 1) % size)?);

    // Each rank adds its number.
    let mut token = [0usize];
    if rank > 0 {
        previous.recv(&mut token)?;
    }
    next.send(&[token[0] + rank])?;
    if rank == 0 {
        let got = previous.recv(&mut token)?;
        if token[0] != (0..size).sum() {
            return Err(format!("the token came back as {}", token[0]).into());
        }
        println!("the token went round {size} ranks (launcher: {}): {got}", world.launcher());
    }
    // A rank that has exited can no longer be connected to.
    Ok(world.barrier()?)
}
