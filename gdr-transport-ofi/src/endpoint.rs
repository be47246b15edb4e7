//! The endpoint, from its opening to its close. Its messages are in `transfers`.

use std::ffi::c_int;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use gdr_transport::Context;

use crate::abi::*;
use crate::addresses::AddressVector;
use crate::boundary::{Errno, Result, check_flags, count, required, status, write_bytes};
use crate::events::EventQueue;
use crate::info::inject_size;
use crate::ledger::Account;
use crate::object::{Class, base_ops, body, create, downcast};
use crate::queue::Queue;
use crate::unsupported::{self, unsupported};
use crate::{log, messages};

pub struct Endpoint {
    pub context: Context,
    pub caps: u64,
    pub inject_size: usize,
    pub sending: Direction,
    pub receiving: Direction,
    addresses: OnceLock<Arc<AddressVector>>,
    is_enabled: AtomicBool,
}

#[derive(Default)]
pub struct Direction {
    /// For the calls that take none.
    pub default_flags: u64,
    binding: OnceLock<Binding>,
}

#[derive(Clone)]
pub struct Binding {
    pub queue: Arc<Queue>,
    /// The key of the endpoint's account in the queue's ledger. Both directions share one if they share the queue.
    pub account: usize,
    pub is_selective: bool,
}

impl Endpoint {
    /// Where `direction` reports and where peers are looked up, once the endpoint is ready for messages.
    #[inline]
    pub fn bound<'a>(&'a self, direction: &'a Direction) -> Result<(&'a Binding, &'a AddressVector)> {
        let Some(addresses) = self.addresses.get().filter(|_| self.is_enabled.load(Relaxed)) else {
            return Err(Errno::because(FI_EOPBADSTATE, "call fi_enable before sending or receiving"));
        };
        Ok((direction.binding.get().ok_or_else(no_queue)?, addresses))
    }

    fn bindings(&self) -> impl Iterator<Item = &Binding> {
        [&self.receiving, &self.sending].into_iter().filter_map(|direction| direction.binding.get())
    }

    fn directions(&self, flags: u64) -> impl Iterator<Item = &Direction> {
        let both = [(FI_SEND, &self.sending), (FI_RECV, &self.receiving)];
        both.into_iter().filter_map(move |(flag, direction)| (flags & flag != 0).then_some(direction))
    }

    fn bind_queue(&self, queue: &Arc<Queue>, flags: u64) -> Result {
        check_flags(flags, FI_SEND | FI_RECV | FI_SELECTIVE_COMPLETION)?;
        if self.directions(flags).next().is_none() || self.directions(flags).any(|it| it.binding.get().is_some()) {
            return Err(Errno::invalid(
                "bind one completion queue for FI_TRANSMIT and one for FI_RECV, or one for both",
            ));
        }
        let account = match self.bindings().find(|other| Arc::ptr_eq(&other.queue, queue)) {
            Some(other) => other.account,
            None => queue.ledger.lock().accounts.insert(Account::new(&self.context)?),
        };
        let binding = Binding { queue: Arc::clone(queue), account, is_selective: flags & FI_SELECTIVE_COMPLETION != 0 };
        self.directions(flags).for_each(|direction| _ = direction.binding.set(binding.clone()));
        Ok(())
    }

    fn enable(&self) -> Result {
        if self.addresses.get().is_none() {
            return Err(Errno::because(FI_ENOAV, "bind an address vector before enabling the endpoint"));
        }
        if self.directions(self.caps).any(|direction| direction.binding.get().is_none()) {
            return Err(no_queue());
        }
        self.is_enabled.store(true, Relaxed);
        Ok(())
    }
}

fn no_queue() -> Errno {
    Errno::because(FI_ENOCQ, "the endpoint needs a completion queue for each direction that it is used in")
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        let mut bindings: Vec<&Binding> = self.bindings().collect();
        bindings.dedup_by_key(|binding| Arc::as_ptr(&binding.queue));
        let withdraw = |binding: &Binding| binding.queue.ledger.lock().accounts.remove(binding.account);
        let mut accounts: Vec<Account> = bindings.into_iter().map(withdraw).collect();
        accounts.iter_mut().for_each(Account::stop_receiving);
        // The sends live through the close, since the application takes an injected one as sent.
        if let Err(error) = self.context.close() {
            tracing::warn!(%error, "closing an endpoint");
        }
        log::totals(&self.context.counters());
    }
}

static OPS: fi_ops_ep = fi_ops_ep {
    size: size_of::<fi_ops_ep>(),
    cancel,
    getopt: get_option,
    setopt: set_option,
    tx_ctx: unsupported,
    rx_ctx: unsupported,
    rx_size_left: unsupported,
    tx_size_left: unsupported,
};

static CONNECTION_OPS: fi_ops_cm = fi_ops_cm {
    size: size_of::<fi_ops_cm>(),
    setname: unsupported,
    getname: get_name,
    getpeer: unsupported,
    connect: unsupported,
    listen: unsupported,
    accept: unsupported,
    reject: unsupported,
    shutdown: unsupported,
    join: unsupported,
};

// SAFETY: the head is libfabric's, and the table is this kind's own.
unsafe impl Class for Endpoint {
    type Head = fid_ep;
    const NUMBER: usize = FI_CLASS_EP;
    const NAME: &str = "endpoint";

    fn ops() -> &'static fi_ops {
        static BASE: fi_ops = base_ops::<Endpoint>();
        &BASE
    }

    fn head(&self, fid: fid) -> fid_ep {
        fid_ep {
            fid,
            ops: &OPS,
            cm: &CONNECTION_OPS,
            msg: &messages::UNTAGGED,
            rma: &unsupported::RMA,
            tagged: &messages::TAGGED,
            atomic: &unsupported::ATOMIC,
            collective: &unsupported::COLLECTIVE,
        }
    }

    unsafe fn bind(&self, other: Fid, flags: u64) -> Result {
        // SAFETY: passed on to the caller.
        match unsafe { (downcast::<Arc<Queue>>(other), downcast::<Arc<AddressVector>>(other), downcast(other)) } {
            (Some(queue), _, _) => self.bind_queue(queue, flags),
            (_, Some(addresses), _) => self
                .addresses
                .set(Arc::clone(addresses))
                .map_err(|_| Errno::invalid("an address vector is bound already")),
            (_, _, Some(EventQueue)) => Ok(()),
            _ => Err(Errno::invalid("only queues and address vectors of this provider can be bound to its endpoints")),
        }
    }

    fn control(&self, command: c_int) -> Result {
        if command == FI_ENABLE { self.enable() } else { Err(Errno(FI_ENOSYS)) }
    }
}

pub unsafe extern "C" fn open(_domain: Fid, info: Option<&fi_info>, out: Out<Fid>, context: UserContext) -> c_int {
    create(out, context, || {
        let info = required(info, "info")?;
        // SAFETY: the C contract.
        let (tx, rx) = unsafe { (info.tx_attr.as_ref(), info.rx_attr.as_ref()) };
        Ok(Endpoint {
            context: Context::new()?,
            caps: info.caps,
            inject_size: inject_size(info.caps),
            sending: Direction { default_flags: tx.map_or(0, |it| it.op_flags), ..Direction::default() },
            receiving: Direction { default_flags: rx.map_or(0, |it| it.op_flags), ..Direction::default() },
            addresses: OnceLock::new(),
            is_enabled: AtomicBool::new(false),
        })
    })
}

unsafe extern "C" fn get_name(endpoint: Fid, target: *mut u8, len: Option<&mut usize>) -> c_int {
    status(|| {
        // SAFETY: the C contract.
        let (address, len) = (unsafe { body::<Endpoint>(endpoint) }?.context.address()?, required(len, "addrlen")?);
        // SAFETY: the C contract.
        let written = unsafe { write_bytes(address.as_bytes(), target, *len) };
        *len = address.as_bytes().len();
        if (1..*len).contains(&written) {
            tracing::warn!("gdrt's addresses have {len} bytes, not {written}; if this is Open MPI, use version 5");
        }
        if written < *len { Err(Errno(FI_ETOOSMALL)) } else { Ok(()) }
    })
}

unsafe extern "C" fn cancel(endpoint: Fid, context: UserContext) -> isize {
    count(|| {
        // SAFETY: the C contract.
        let endpoint = unsafe { body::<Endpoint>(endpoint) }?;
        let cancel = |binding: &Binding| binding.queue.ledger.lock().accounts[binding.account].cancel(context);
        // Injected messages have no context, and cannot be taken back.
        _ = context != 0 && endpoint.bindings().any(cancel);
        // Finding nothing is no error: after one, Open MPI forgets that an earlier cancel succeeded.
        Ok(0)
    })
}

extern "C" fn get_option(_endpoint: Fid, _level: c_int, _name: c_int, _value: Ignored, _len: Ignored) -> c_int {
    -FI_ENOPROTOOPT
}

extern "C" fn set_option(_endpoint: Fid, _level: c_int, _name: c_int, _value: Ignored, _len: usize) -> c_int {
    -FI_ENOPROTOOPT
}
