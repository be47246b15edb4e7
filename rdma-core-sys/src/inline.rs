//! The verbs that the C header defines inline. Each posting verb returns zero or an `errno` value.

use std::ffi::c_int;
use std::ptr::null_mut;

use crate::types::*;

/// Takes up to `capacity` completions. Returns how many, or a negative number on failure.
///
/// # Safety
/// `cq` is a live queue and `completions` has room for `capacity` entries.
#[inline]
pub unsafe fn ibv_poll_cq(cq: *mut ibv_cq, capacity: c_int, completions: *mut ibv_wc) -> c_int {
    // SAFETY: a live queue has a live context, whose table the library filled; the rest is the caller's promise.
    unsafe { ((*(*cq).context).ops.poll_cq)(cq, capacity, completions) }
}

/// Asks for one event on the queue's channel at the next completion.
///
/// # Safety
/// `cq` is a live queue.
#[inline]
pub unsafe fn ibv_req_notify_cq(cq: *mut ibv_cq, solicited_only: c_int) -> c_int {
    // SAFETY: a live queue has a live context, whose table the library filled.
    unsafe { ((*(*cq).context).ops.req_notify_cq)(cq, solicited_only) }
}

/// Posts one request to the send queue.
///
/// # Safety
/// `qp` is live, and the memory that `request` names stays valid until the request completes.
#[inline]
pub unsafe fn ibv_post_send(qp: *mut ibv_qp, request: &mut ibv_send_wr) -> c_int {
    // SAFETY: a live queue pair has a live context, whose table the library filled; the rest is the caller's promise.
    unsafe { ((*(*qp).context).ops.post_send)(qp, request, &mut null_mut()) }
}

/// Posts one request to the receive queue.
///
/// # Safety
/// `qp` is live, and the memory that `request` names stays valid until the request completes.
#[inline]
pub unsafe fn ibv_post_recv(qp: *mut ibv_qp, request: &mut ibv_recv_wr) -> c_int {
    // SAFETY: a live queue pair has a live context, whose table the library filled; the rest is the caller's promise.
    unsafe { ((*(*qp).context).ops.post_recv)(qp, request, &mut null_mut()) }
}
