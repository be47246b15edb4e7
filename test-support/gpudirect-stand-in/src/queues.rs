//! The verbs that go through a device's table of operations, work that fails, and devices that are removed.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_int, c_uint};
use std::sync::{LazyLock, OnceLock};

use gdr_rdma_core_sys::*;
use parking_lot::Mutex;

use crate::faults::{declare, strikes, strikes_work};
use crate::lookup::real;

/// What a completion that is made to fail reports, in turn.
const STATUSES: [c_uint; 4] = [IBV_WC_RETRY_EXC_ERR, IBV_WC_LOC_PROT_ERR, IBV_WC_REM_OP_ERR, IBV_WC_WR_FLUSH_ERR];

/// Every device is taken to have the same provider.
static PROVIDER: OnceLock<Provider> = OnceLock::new();
/// By the address of its completion queue, which it is taken not to share.
static QUEUE_PAIRS: Mutex<BTreeMap<usize, QueuePair>> = Mutex::new(BTreeMap::new());
static REMOVED: OnceLock<Box<CStr>> = OnceLock::new();
/// With the number of reads to let pass first.
static AMBUSH: Mutex<Option<(u64, extern "C" fn())>> = Mutex::new(None);

struct Provider {
    poll: unsafe extern "C" fn(*mut ibv_cq, c_int, *mut ibv_wc) -> c_int,
    notify: unsafe extern "C" fn(*mut ibv_cq, c_int) -> c_int,
    send: unsafe extern "C" fn(*mut ibv_qp, *mut ibv_send_wr, *mut *mut ibv_send_wr) -> c_int,
    receive: unsafe extern "C" fn(*mut ibv_qp, *mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> c_int,
}

struct QueuePair {
    address: usize,
    has_failed: bool,
}

impl QueuePair {
    /// Puts it in the error state, so that the peer gets no more answers.
    fn fail(&mut self) {
        type Modify = unsafe extern "C" fn(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
        // SAFETY: this is the verb's type.
        static MODIFY: LazyLock<Modify> = LazyLock::new(|| unsafe { real(c"ibv_modify_qp", c"IBVERBS_1.1") });
        let mut failed = ibv_qp_attr { qp_state: IBV_QPS_ERR, ..Default::default() };
        // SAFETY: it is live for as long as it is listed.
        assert_eq!(unsafe { MODIFY(self.address as *mut ibv_qp, &mut failed, IBV_QP_STATE) }, 0);
        self.has_failed = true;
    }
}

fn provider() -> &'static Provider {
    PROVIDER.get().expect("a device has been opened")
}

/// # Safety
/// `context` is null or has just been opened.
pub unsafe fn take_over(context: *mut ibv_context) -> *mut ibv_context {
    // SAFETY: the caller's promise.
    if let Some(ibv_context { ops, .. }) = unsafe { context.as_mut() } {
        let (poll, notify, send, receive) = (ops.poll_cq, ops.req_notify_cq, ops.post_send, ops.post_recv);
        PROVIDER.get_or_init(|| Provider { poll, notify, send, receive });
        (ops.poll_cq, ops.req_notify_cq, ops.post_send, ops.post_recv) = (poll_cq, notify_cq, post_send, post_recv);
        let verbs = [c"ibv_poll_cq", c"ibv_req_notify_cq", c"ibv_post_send", c"ibv_post_recv"];
        verbs.into_iter().chain([c"completion", c"remote_key"]).for_each(declare);
    }
    context
}

/// # Safety
/// `queue_pair` is null, or live until [`forget`].
pub unsafe fn remember(queue_pair: *mut ibv_qp) -> *mut ibv_qp {
    // SAFETY: the caller's promise.
    if let Some(ibv_qp { send_cq, .. }) = unsafe { queue_pair.as_ref() } {
        QUEUE_PAIRS.lock().insert(*send_cq as usize, QueuePair { address: queue_pair as usize, has_failed: false });
    }
    queue_pair
}

pub fn forget(queue_pair: *mut ibv_qp) -> *mut ibv_qp {
    QUEUE_PAIRS.lock().retain(|_, it| it.address != queue_pair as usize);
    queue_pair
}

/// # Safety
/// `context` is null, or open during `'a`.
pub unsafe fn device_name<'a>(context: *mut ibv_context) -> Option<&'a CStr> {
    // SAFETY: the caller's promise, and a device's name ends in a NUL.
    unsafe { context.as_ref().map(|context| CStr::from_ptr((*context.device).name.as_ptr())) }
}

/// # Safety
/// `context` is null or open.
pub unsafe fn is_removed(context: *mut ibv_context) -> bool {
    // SAFETY: the caller's promise.
    REMOVED.get().is_some_and(|removed| unsafe { device_name(context) } == Some(removed))
}

/// Has one device behave in this process as a card does that has been unplugged or reset.
#[unsafe(export_name = "gpuDirectStandInRemove")]
unsafe extern "C" fn remove(device: *const c_char) {
    // SAFETY: the caller passes a C string, and a queue pair is live for as long as it is listed.
    unsafe {
        REMOVED.set(CStr::from_ptr(device).into()).expect("only one device can be removed");
        let mut all = QUEUE_PAIRS.lock();
        all.values_mut().filter(|it| is_removed((*(it.address as *mut ibv_qp)).context)).for_each(QueuePair::fail);
    }
}

/// Has `action` run just before the `nth` read from now is posted, in the thread that posts it.
#[unsafe(export_name = "gpuDirectStandInBeforeRead")]
extern "C" fn before_read(nth: u64, action: extern "C" fn()) {
    *AMBUSH.lock() = Some((nth - 1, action));
}

fn count_read() {
    let ambush = AMBUSH.lock().take_if(|(left, _)| left.checked_sub(1).inspect(|fewer| *left = *fewer).is_none());
    ambush.into_iter().for_each(|(_, action)| action());
}

/// Only a poll that finds something counts, and if it fails, what it found is lost.
unsafe extern "C" fn poll_cq(queue: *mut ibv_cq, capacity: c_int, out: *mut ibv_wc) -> c_int {
    // SAFETY: the caller passes what the verb takes.
    let found = unsafe { if is_removed((*queue).context) { 0 } else { (provider().poll)(queue, capacity, out) } };
    if found <= 0 || strikes(c"ibv_poll_cq") {
        return if found == 0 { 0 } else { -1 };
    }
    let mut queue_pairs = QUEUE_PAIRS.lock();
    let Some(queue_pair) = queue_pairs.get_mut(&(queue as usize)) else { return found };
    // SAFETY: a queue's device is open.
    let device = unsafe { device_name((*queue).context) };
    // SAFETY: the provider has filled so many.
    for completion in unsafe { std::slice::from_raw_parts_mut(out, found as usize) } {
        if queue_pair.has_failed {
            completion.status = IBV_WC_WR_FLUSH_ERR;
        } else if strikes_work(c"completion", (device, completion.opcode)) {
            completion.status = STATUSES[completion.qp_num as usize % STATUSES.len()];
            queue_pair.fail();
        }
    }
    found
}

unsafe extern "C" fn notify_cq(queue: *mut ibv_cq, solicited_only: c_int) -> c_int {
    // SAFETY: the caller passes what the verb takes.
    if strikes(c"ibv_req_notify_cq") { libc::EIO } else { unsafe { (provider().notify)(queue, solicited_only) } }
}

unsafe extern "C" fn post_send(to: *mut ibv_qp, request: *mut ibv_send_wr, bad: *mut *mut ibv_send_wr) -> c_int {
    // SAFETY: the caller passes what the verb takes.
    unsafe {
        let reads = (*request).opcode == IBV_WR_RDMA_READ && (*request).num_sge > 0;
        if reads {
            count_read();
        }
        if is_removed((*to).context) {
            return 0;
        }
        if strikes(c"ibv_post_send") {
            *bad = request;
            return libc::ENOMEM;
        }
        if reads && strikes_work(c"remote_key", device_name((*to).context)) {
            (*request).rkey ^= 0xFF;
        }
        (provider().send)(to, request, bad)
    }
}

unsafe extern "C" fn post_recv(to: *mut ibv_qp, request: *mut ibv_recv_wr, bad: *mut *mut ibv_recv_wr) -> c_int {
    // SAFETY: the caller passes what the verb takes.
    unsafe {
        if is_removed((*to).context) {
            return 0;
        }
        if strikes(c"ibv_post_recv") {
            *bad = request;
            return libc::ENOMEM;
        }
        (provider().receive)(to, request, bad)
    }
}
