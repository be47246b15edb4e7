//! What a device reports outside its completion queues.

use std::ffi::CStr;

use gdr_rdma_core_sys as sys;
use rustix::io::Errno;

use super::device::Device;
use super::error::{Result, status};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum AsyncEvent {
    /// The queue pair has entered the error state.
    QueuePairFailed {
        number: u32,
        what: &'static str,
    },
    /// A failed queue pair will take no more entries from its shared receive queue.
    QueuePairDrained {
        number: u32,
    },
    /// The device, a completion queue or a shared receive queue is beyond use.
    Fatal {
        what: &'static str,
    },
    PortUp {
        port: u8,
    },
    PortDown {
        port: u8,
    },
    Other {
        what: &'static str,
    },
}

impl Device {
    /// Takes and acknowledges the oldest event, without blocking.
    pub(crate) fn next_event(&self) -> Result<Option<AsyncEvent>> {
        let mut raw = sys::ibv_async_event::default();
        // SAFETY: the context is open and `raw` is a valid place for the result.
        match status(unsafe { (self.library.ibv_get_async_event)(self.context.as_ptr(), &mut raw) }) {
            Ok(()) => {}
            Err(Errno::AGAIN) => return Ok(None),
            Err(errno) => return Err(self.error("read an event", errno)),
        }
        // SAFETY: the library returns a static string for any value.
        let what = unsafe { CStr::from_ptr((self.library.ibv_event_type_str)(raw.event_type)) };
        let what = what.to_str().unwrap_or("unknown");
        // SAFETY: called only for events about a queue pair, whose destruction waits for the acknowledgement below.
        let number = || unsafe { (*raw.element.qp).qp_num };
        // SAFETY: the union was zeroed, so this integer is initialised.
        let port = unsafe { raw.element.port_num } as u8;
        let event = match raw.event_type {
            sys::IBV_EVENT_QP_FATAL | sys::IBV_EVENT_QP_REQ_ERR | sys::IBV_EVENT_QP_ACCESS_ERR => {
                AsyncEvent::QueuePairFailed { number: number(), what }
            }
            sys::IBV_EVENT_QP_LAST_WQE_REACHED => AsyncEvent::QueuePairDrained { number: number() },
            sys::IBV_EVENT_DEVICE_FATAL | sys::IBV_EVENT_CQ_ERR | sys::IBV_EVENT_SRQ_ERR => AsyncEvent::Fatal { what },
            sys::IBV_EVENT_PORT_ACTIVE => AsyncEvent::PortUp { port },
            sys::IBV_EVENT_PORT_ERR => AsyncEvent::PortDown { port },
            _ => AsyncEvent::Other { what },
        };
        // SAFETY: the event came from the library and is acknowledged once.
        unsafe { (self.library.ibv_ack_async_event)(&mut raw) };
        Ok(Some(event))
    }
}
