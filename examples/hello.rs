//! Sends a plain cudarc slice from one process to another: `cargo run --example hello`.

use std::{env, error::Error, process::Command, time::Duration};

fn main() -> Result<(), Box<dyn Error>> {
    // SAFETY: loading the driver has no preconditions. cudarc would panic without it.
    unsafe { cudarc::driver::sys::is_culib_present() }.then_some(()).ok_or("hello needs a GPU; ping_pong does not")?;
    let stream = cudarc::driver::CudaContext::new(0)?.default_stream();
    let context = gdr_transport::Context::new()?;

    if let Some(address) = env::args().nth(1) {
        let greeting = stream.clone_htod(b"hello from the GPU")?;
        let peer = context.connect(&address)?;
        println!("{}", peer.explain(&greeting));
        peer.send(&greeting)?;
        return Ok(());
    }

    let listener = context.listen("127.0.0.1:0")?;
    let mut sender = Command::new(env::current_exe()?).arg(listener.local_addr().to_string()).spawn()?;
    let mut inbox = stream.alloc_zeros::<u8>(64)?;
    let got = listener.accept_timeout(Duration::from_secs(60))?.recv(&mut inbox)?;
    println!("received {:?}: {got}", str::from_utf8(&stream.clone_dtoh(&inbox)?[..got.len()])?);
    Ok(sender.wait()?.success().then_some(()).ok_or("the sender failed")?)
}
