//! A latency benchmark to start your own from: `cargo run --release --example ping_pong`.
//!
//! It uses GPU 0 if there is one, and host memory if not. `gdrt bench` is the complete one.

use std::env;
use std::error::Error;
use std::process::Command;
use std::time::{Duration, Instant};

use cudarc::driver::{CudaContext, sys};
use gdr_transport::{Context, Endpoint, Memory, RecvBuffer, SendBuffer};

const SIZES: [usize; 3] = [8, 4 << 10, 1 << 20];
const WARM_UP_ROUNDS: usize = 10;
const ROUNDS: usize = 200;

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

fn main() -> Result {
    let context = Context::new()?;
    if let Some(address) = env::args().nth(1) {
        return run(&context.connect(&address)?, false);
    }
    let listener = context.listen("127.0.0.1:0")?;
    let mut echo = Command::new(env::current_exe()?).arg(listener.local_addr().to_string()).spawn()?;
    run(&listener.accept_timeout(Duration::from_secs(60))?, true)?;
    Ok(echo.wait()?.success().then_some(()).ok_or("the second process failed")?)
}

fn run(peer: &Endpoint, leads: bool) -> Result {
    // SAFETY: loading the driver has no preconditions. cudarc would panic without it.
    let gpu = unsafe { sys::is_culib_present() }.then(|| CudaContext::new(0).ok()).flatten();
    if leads {
        println!("{} memory", if gpu.is_some() { "device" } else { "host" });
    }
    // Keeps streams, pinning and the trial of CUDA IPC out of the first message's time.
    peer.warm_up(if gpu.is_some() { Memory::Device(0) } else { Memory::Host })?;

    for size in SIZES {
        // The leader's bytes go there and back, into a buffer that starts as zeros.
        let message: Vec<u8> = (0..size).map(|index| (index % 251) as u8 + 1).collect();
        let arrived = if let Some(gpu) = &gpu {
            let stream = gpu.default_stream();
            // A peer can map these slices, and cannot map those of cudarc's own calls.
            let alloc = || peer.context().alloc_zeros::<u8>(&stream, size);
            let (mut outbox, mut inbox) = (alloc()?, alloc()?);
            stream.memcpy_htod(&message, &mut outbox)?;
            ping_pong(peer, leads, &outbox, &mut inbox)?;
            stream.clone_dtoh(&inbox)?
        } else {
            let mut inbox = vec![0; size];
            ping_pong(peer, leads, &message, &mut inbox)?;
            inbox
        };
        if arrived != message {
            return Err(format!("wrong data at {size} bytes").into());
        }
    }
    Ok(())
}

/// The same calls serve every kind of memory.
fn ping_pong<B: SendBuffer + RecvBuffer>(peer: &Endpoint, leads: bool, message: &B, inbox: &mut B) -> Result {
    let mut rounds = Vec::with_capacity(WARM_UP_ROUNDS + ROUNDS);
    for _ in 0..WARM_UP_ROUNDS + ROUNDS {
        let start = Instant::now();
        if leads {
            peer.send(message)?;
            let transfer = peer.recv(inbox)?;
            rounds.push((start.elapsed() / 2, transfer));
        } else {
            peer.recv(inbox)?;
            peer.send(inbox)?;
        }
    }
    if leads {
        let timed = &mut rounds[WARM_UP_ROUNDS..];
        timed.sort_by_key(|(one_way, _)| *one_way);
        // A figure means little without the path that it was measured on.
        let (median, transfer) = timed[ROUNDS / 2];
        println!("{median:>10.2?} one way: {transfer}");
    }
    Ok(())
}
