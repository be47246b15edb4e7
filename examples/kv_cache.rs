//! A prefill worker hands pages of its KV cache to decode workers that come and go: `cargo run --example kv_cache`.
//!
//! Each decoder is a process that fetches the pages of one request. The second dies before it does.

use std::collections::HashMap;
use std::error::Error;
use std::process::{self, Command};
use std::{env, iter};

use cudarc::driver::CudaContext;
use gdr_transport::{Access, Context, Layout};

const PAGE: usize = 32 << 10;
const PAGES: u32 = 64;
const PAGES_PER_REQUEST: usize = 8;
const DECODERS: u8 = 3;

const KEY: u64 = 1;
const PAGE_LIST: u64 = 2;
const FETCHED: u64 = 3;

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

fn main() -> Result {
    env::args().nth(1).map_or_else(prefill, |address| decode(&address))
}

fn prefill() -> Result {
    let (stream, context) = (CudaContext::new(0)?.default_stream(), Context::new()?);
    let mut cache = context.expose(context.alloc_zeros::<u8>(&stream, PAGES as usize * PAGE)?, Access::Read)?;
    let listener = context.listen("127.0.0.1:0")?;
    let mut free: Vec<u32> = (0..PAGES).map(|at| at * 27 % PAGES).collect();

    let start = |_| Command::new(env::current_exe()?).arg(listener.local_addr().to_string()).spawn();
    let processes = (0..DECODERS).map(start).collect::<std::io::Result<Vec<_>>>()?;
    let mut lent = HashMap::new();
    for request in 1..=DECODERS {
        let (decoder, pages) = (listener.accept()?, free.split_off(free.len() - PAGES_PER_REQUEST));
        // This stands for the kernels that compute the pages.
        for start in pages.iter().map(|page| *page as usize * PAGE) {
            stream.memcpy_htod(&[request; PAGE], &mut cache.view_mut().slice_mut(start..start + PAGE))?;
        }
        decoder.tag(KEY).send(cache.key())?;
        // The list is ordered after the stream, so the decoder cannot fetch a page before it is written.
        decoder.tag(PAGE_LIST).word(request.into()).stream(&stream).send(&pages)?;
        lent.insert(request, (decoder, pages));
    }

    // The decoders need nothing more of this process. It waits only to learn when their pages are free again.
    for request in 1..=DECODERS {
        let (decoder, pages) = lent.remove(&request).ok_or("no such request")?;
        match decoder.tag(FETCHED).recv(&mut [0u8; 0]) {
            Ok(_) => println!("request {request} was fetched"),
            Err(error) => println!("request {request} was lost: {error}"),
        }
        // Once this has returned, not even a dead decoder's get is still reading.
        _ = decoder.close();
        free.extend(pages);
    }
    for mut process in processes {
        process.wait()?;
    }
    println!("{} of {PAGES} pages are free", free.len());
    Ok(())
}

fn decode(address: &str) -> Result {
    let (stream, context) = (CudaContext::new(0)?.default_stream(), Context::new()?);
    let mut cache = context.alloc_zeros::<u8>(&stream, 2 * PAGES_PER_REQUEST * PAGE)?;
    let prefill = context.connect(address)?;

    let (mut key, mut their_pages) = ([0u8; 32], [0u32; PAGES_PER_REQUEST]);
    prefill.tag(KEY).recv(&mut key)?;
    let request = prefill.tag(PAGE_LIST).recv(&mut their_pages)?.word() as u8;
    if request == 2 {
        process::exit(1);
    }

    let our_pages: Vec<usize> = (0..PAGES_PER_REQUEST).map(|at| 2 * at).collect();
    let (theirs, ours) = (Layout::blocks(PAGE, &their_pages)?, Layout::blocks(PAGE, &our_pages)?);
    let got = prefill.attach(&key)?.layout(&theirs).local_layout(&ours).notify(FETCHED).get(&mut cache)?;

    let expected = [request, 0].into_iter().cycle().flat_map(|byte| iter::repeat_n(byte, PAGE));
    if !stream.clone_dtoh(&cache)?.into_iter().eq(expected.take(cache.len())) {
        return Err("wrong data".into());
    }
    println!("request {request} has all its pages: {got}");
    Ok(())
}
