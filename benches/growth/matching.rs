//! A send and a receive within one context, while few or many others wait under eight masks.

use anyhow::Result;
use gdr_transport::{Endpoint, Link, Options, Request};

use crate::{compare, context, print_comparison};

const WAITING: [u64; 2] = [10, 100_000];
const MASKS: u64 = 8;

/// Each mask ignores some of the tag's low bits, so only the message of the same number matches.
fn numbered(peer: &Endpoint, number: u64) -> Options<'_> {
    peer.tag(number << MASKS).mask(u64::MAX << (number % MASKS))
}

pub fn report() -> Result<()> {
    // A tag that is new each time also shows what it costs when a large table is not in the cache.
    for (tags, which) in [(64, "64 tags"), (u64::MAX, "new tags")] {
        let posted = measure(
            tags,
            |options| options.recv_owned([0; 8]),
            |_, options| Ok(options.sendrecv(&[0u8; 8], &mut [0u8; 8]).map(drop)?),
        )?;
        print_comparison(&format!("a message, with 10 and 100,000 posted, {which}"), posted);

        // Synchronous, so that they leave the credit to the messages that are timed.
        let unexpected = measure(
            tags,
            |options| options.synchronous().send_owned([0; 8]),
            |peer, options| {
                options.send(&[0u8; 8])?;
                peer.context().progress()?;
                Ok(options.recv(&mut [0u8; 8]).map(drop)?)
            },
        )?;
        print_comparison(&format!("a message, with 10 and 100,000 unexpected, {which}"), unexpected);
    }
    Ok(())
}

fn measure(
    tags: u64,
    start_waiting: impl Fn(Options<'_>) -> Request<[u8; 8]>,
    step: impl Fn(&Endpoint, Options<'_>) -> Result<()>,
) -> Result<[std::time::Duration; 2]> {
    let case = |waiting| -> Result<_> {
        let context = context(Link::Shm)?;
        let peer = context.connect_to(&context.address()?)?;
        let requests: Vec<_> = (0..waiting).map(|number| start_waiting(numbered(&peer, number))).collect();
        while context.progress()? {}
        Ok((peer, requests))
    };
    let mut steps = 0;
    compare(&[case(WAITING[0])?, case(WAITING[1])?], |(peer, _)| {
        steps += 1;
        step(peer, numbered(peer, WAITING[1] + steps % tags))
    })
}
