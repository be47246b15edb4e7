//! Running out of descriptors is an error that names `ulimit -n`, and the same call works once there are some.

use std::fs;
use std::os::fd::AsRawFd;

use gdr_transport::{Address, Context, ErrorKind, Memory, Result};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use super::limits::TOPOLOGY;
use crate::harness::{Rank, Scenario};
use crate::kit::*;

pub fn scenarios() -> Vec<Scenario> {
    vec![
        Scenario::new(whatever_lacks_a_descriptor_names_the_limit).at_full_scale(),
        Scenario::new(a_context_without_descriptors_accepts_once_it_has_some).at_full_scale(),
    ]
}

fn with_room_for_descriptors<T>(room: usize, body: impl FnOnce() -> T) -> T {
    // The limit is on their numbers, and each new one gets the lowest that is free.
    let free: Vec<_> = (0..=room).map(|_| fs::File::open("/dev/null").unwrap()).collect();
    let (usual, limit) = (getrlimit(Resource::Nofile), free[room].as_raw_fd() as u64);
    drop(free);
    setrlimit(Resource::Nofile, Rlimit { current: Some(limit), ..usual }).unwrap();
    let value = body();
    setrlimit(Resource::Nofile, usual).unwrap();
    value
}

/// Rank 1 makes each call with room for no more descriptors, then for one, and so on until it works.
fn whatever_lacks_a_descriptor_names_the_limit(rank: &Rank) {
    fn sweep<T>(rank: &Rank, name: &str, call: impl Fn() -> Result<T>) -> T {
        let attempt = |room| {
            let outcome = with_room_for_descriptors(room, &call);
            outcome.inspect_err(|error| assert_mentions(error, &["ulimit -n"])).ok()
        };
        rank.case(name, || (0..32).find_map(attempt).expect("32 descriptors are enough"))
    }

    if rank.leads() {
        let context = Context::new().unwrap();
        let listener = context.listen(&rank.any_port()).unwrap();
        rank.tell(1, (listener.local_addr(), context.address().unwrap().to_hex()));
        let mut words = Vec::new();
        while words.len() < 2 {
            match context.any_source().recv(&mut [0u8]) {
                Ok(transfer) => words.push(transfer.word()),
                // An attempt that failed at its last step.
                lost => drop(fails_with(ErrorKind::PeerLost, lost)),
            }
        }
        assert_eq!(words, [1, 2]);
        rank.meet();
    } else {
        let (port, address): (String, String) = rank.hear(0);
        fails_with(ErrorKind::System, with_room_for_descriptors(0, Context::new));
        let context = sweep(rank, "a context", Context::new);
        let file = rank.home().join("topology");
        fs::write(&file, TOPOLOGY).unwrap();
        sweep(rank, "a topology file", || try_context_with(&[("GDRT_TOPO_FILE", file.to_str().unwrap())]));
        sweep(rank, "a queue", || context.completion_queue());
        sweep(rank, "shared memory", || context.alloc(Memory::Host, MIB));
        let _listener = sweep(rank, "a listener", || context.listen(&rank.any_port()));
        let by_port = sweep(rank, "a call to a port", || context.connect(&port));
        let by_address = sweep(rank, "a call by address", || context.connect_to(&Address::from_hex(&address)?));
        (1..).zip([by_port, by_address]).for_each(|(word, to)| _ = to.options().word(word).synchronous().send(&[0u8]));
        rank.meet();
    }
}

fn a_context_without_descriptors_accepts_once_it_has_some(rank: &Rank) {
    let context = Context::new().unwrap();
    if rank.leads() {
        let listener = context.listen(&rank.any_port()).unwrap();
        with_room_for_descriptors(0, || {
            rank.tell(1, listener.local_addr());
            rank.hear::<()>(1);
        });
        rank.tell(1, ());
        assert_eq!(listener.accept().unwrap().recv(&mut [0u8; 3]).unwrap().len(), 3);
    } else {
        let (port, impatient) = (rank.hear::<String>(0), context_with(&[("GDRT_CONNECT_TIMEOUT", "200 ms")]));
        assert_mentions(fails_with(ErrorKind::Timeout, impatient.connect(&port)), &["ulimit -n"]);
        rank.meet();
        context.connect(&port).unwrap().send(&[0u8; 3]).unwrap();
    }
}
