//! Ordinary host memory that two processes of one host copy through the kernel, and what happens when it refuses.

use gdr_transport::{ErrorKind, Method, Reason};

use crate::harness::process::{self, Process};
use crate::harness::{Rank, Scenario};
use crate::kit::*;

pub fn scenarios() -> Vec<Scenario> {
    let scenarios = [
        Scenario::new(one_copy_is_made_wherever_the_kernel_allows),
        Scenario::new(a_stopped_sender_is_not_waited_for).stops_a_rank(),
        Scenario::variant(a_refusal_falls_back_to_chunks, "reading", libc::SYS_process_vm_readv),
        Scenario::variant(a_refusal_falls_back_to_chunks, "writing", libc::SYS_process_vm_writev),
        Scenario::new(a_push_that_cannot_be_mapped_falls_back_to_chunks),
    ];
    scenarios.map(Scenario::shm_only).into()
}

/// Asks the kernel, not the library, whether each rank may read the other.
fn kernel_allows(rank: &Rank) -> bool {
    let ours = 0u8;
    let (other, address) = rank.swap((Process::this(), (&raw const ours).expose_provenance()));
    let allowed = other.can_be_read_at(address);
    rank.swap(allowed) && allowed
}

fn one_copy_is_made_wherever_the_kernel_allows(rank: &Rank) {
    let direct = if kernel_allows(rank) { Method::Direct } else { Method::Pipelined };
    let one_sided: Settings = if rank.leads() { NO_CROSS_MEMORY } else { &[] };
    for (settings, method) in [(&[][..], direct), (&[("GDRT_PULL_ONLY", "on")], direct), (one_sided, Method::Pipelined)]
    {
        let pair = Pair::with(rank, settings);
        let block = pair.alloc(Mem::Pageable, large() + KIB);
        assert_eq!(pair.peer.explain(&block.whole()).method(), Some(method));
        for len in [32 * KIB + 1, 40 * KIB, 256 * KIB - 1, large()] {
            assert_eq!(pair.pass(&block, 3, len).method(), method);
        }

        let capacity = large() / 2;
        if rank.leads() {
            block.fill(1, 0..large());
            pair.peer.send(&block.part(0..large())).unwrap();
        } else {
            block.clear(0..large());
            fails_with(ErrorKind::Truncated, pair.peer.recv(&mut block.part(0..capacity)));
            block.check(1, 0..capacity);
            block.check_untouched(capacity..large());
        }
    }
}

fn a_stopped_sender_is_not_waited_for(rank: &Rank) {
    if !kernel_allows(rank) {
        return eprintln!("skipped: the kernel does not let the ranks read each other");
    }
    let pair = Pair::new(rank);
    let block = pair.alloc(Mem::Pageable, large());
    if rank.leads() {
        block.fill(1, 0..large());
        let send = pair.peer.options().send_owned(block.whole());
        rank.tell(1, Process::this());
        finish(send).unwrap();
    } else {
        let sender: Process = rank.hear(0);
        pair.peer.options().probe().unwrap();
        sender.stop();
        finish(pair.peer.options().recv_owned(block.whole())).unwrap();
        block.check(1, 0..large());
        block.clear(0..large());
        sender.resume();
    }
    // The sender has now read the request for help, which it must not have acted on.
    pair.assert_alive();
    if !rank.leads() {
        block.check_untouched(0..large());
    }
}

/// The call starts to fail after one pair's trial, and before another's.
fn a_refusal_falls_back_to_chunks(rank: &Rank, call: libc::c_long) {
    let earlier = Pair::new(rank);
    process::refuse_system_call(call);
    let later = Pair::new(rank);
    let block = earlier.alloc(Mem::Pageable, large());
    // The route of these depends on who gets to the steps first.
    (0..8).for_each(|_| _ = earlier.pass(&block, 0, large()));
    if call == libc::SYS_process_vm_readv {
        let (one_step, options) = (block.part(0..SMALL), earlier.peer.options());
        let transfer =
            if rank.leads() { options.synchronous().send(&one_step) } else { options.recv(&mut { one_step }) };
        assert_eq!(transfer.unwrap().method(), Method::Pipelined);
    }
    assert_eq!(later.pass(&block, 0, large()).method(), Method::Pipelined);
}

/// Asking for a push ends the loan of the send buffer, so no joint copy may follow.
fn a_push_that_cannot_be_mapped_falls_back_to_chunks(rank: &Rank) {
    let pair = Way::HOST_PUSH.pair(rank);
    let block = Way::HOST_PUSH.block(&pair, large());
    let transfer = if rank.leads() {
        process::out_of_descriptors(|| pair.deliver(&block, 0, large()))
    } else {
        pair.deliver(&block, 0, large())
    };
    assert_eq!((transfer.method(), transfer.reason()), (Method::Pipelined, Some(Reason::ImportFailed)));
    pair.assert_alive();
}
