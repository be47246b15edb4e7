//! Averages a vector over the ranks of a job: `gdrt run -n 4 target/debug/examples/mean`.

use gdr_transport::{Context, Op, World};

fn main() -> gdr_transport::Result<()> {
    let world = World::join(&Context::new()?)?;

    let mut values = vec![world.rank() as f64; 20_000];
    world.all_reduce(&mut values, Op::Average)?;

    let mut wrong = values.iter().filter(|value| **value != (world.size() - 1) as f64 / 2.0).count();
    world.all_reduce(&mut wrong, Op::Sum)?;
    if world.rank() == 0 {
        println!("the mean of {} ranks is {}, and {wrong} values are wrong", world.size(), values[0]);
    }
    Ok(())
}
