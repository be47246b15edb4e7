//! `fi_getinfo`: whether the provider can do what the hints ask, and its description if so.

use std::ffi::{CStr, c_char, c_int};
use std::ptr;

use gdr_transport::Address;
use libloading::os::unix::{Library, RTLD_NOW};

use crate::abi::*;
use crate::boundary::{Errno, Result, required, status};
use crate::log;
use crate::operation::{DATA_SIZE, UNTAGGED};
use crate::queue::ERROR_TEXT_SIZE;
use crate::transfers::{MAX_SENDS, RECV_FLAGS, SEND_FLAGS};

/// Of the provider, its fabric and its domain.
pub const NAME: &CStr = c"gdrt";
/// The first whose error entries have `err_data_size`.
const OLDEST_API: u32 = version(1, 5);

const KINDS: u64 = FI_MSG | FI_TAGGED;
const DIRECTIONS: u64 = FI_SEND | FI_RECV;
const REACH: u64 = FI_LOCAL_COMM | FI_REMOTE_COMM;
const CAPS: u64 = KINDS | DIRECTIONS | REACH | FI_DIRECTED_RECV | FI_HMEM;
/// Alternating bits make each of the 63 a field of its own, so any mask will do.
const TAG_FORMAT: u64 = 0x5555_5555_5555_5555;
/// For what only memory limits.
const PLENTY: usize = i32::MAX as usize;

/// An injected message is copied by the CPU, so none may be where a buffer could be on a GPU.
pub const fn inject_size(caps: u64) -> usize {
    if caps & FI_HMEM == 0 { 4096 } else { 0 }
}

/// The hints, each part of which may be missing.
#[derive(Default)]
struct Hints<'a> {
    info: Option<&'a fi_info>,
    tx: Option<&'a fi_tx_attr>,
    rx: Option<&'a fi_rx_attr>,
    endpoint: Option<&'a fi_ep_attr>,
    domain: Option<&'a fi_domain_attr>,
    names: [Option<&'a CStr>; 2],
}

pub unsafe extern "C" fn get(
    api: u32,
    node: Ignored,
    service: Ignored,
    _flags: u64,
    hints: Option<&fi_info>,
    out: Out<*mut fi_info>,
) -> c_int {
    status(|| {
        let out = required(out, "info")?;
        // A bad `GDRT_LOG` is for those who go on to use this provider to hear of.
        log::start_quietly();
        // SAFETY: the C contract.
        let hints = hints.map(|hints| unsafe { Hints::read(hints) }).unwrap_or_default();
        let general =
            [("a version before 1.5", api >= OLDEST_API), ("node or service", node.is_null() && service.is_null())];
        if let Some(what) = first_unmet(general).or_else(|| hints.unmet()) {
            tracing::debug!("fi_getinfo asks for what gdrt does not offer: {what}");
            return Err(Errno(FI_ENODATA));
        }
        let info = allocate()?;
        // SAFETY: just allocated, with all its parts.
        unsafe { hints.answer(&mut *info) };
        out.write(info);
        Ok(())
    })
}

impl<'a> Hints<'a> {
    /// # Safety
    /// Each pointer in `info` must be null or valid.
    unsafe fn read(info: &'a fi_info) -> Self {
        // SAFETY: passed on to the caller.
        unsafe {
            let text = |name: *mut c_char| (!name.is_null()).then(|| CStr::from_ptr(name));
            let (domain, fabric) = (info.domain_attr.as_ref(), info.fabric_attr.as_ref());
            let names = [domain.and_then(|it| text(it.name)), fabric.and_then(|it| text(it.name))];
            let (tx, rx, endpoint) = (info.tx_attr.as_ref(), info.rx_attr.as_ref(), info.ep_attr.as_ref());
            Self { info: Some(info), tx, rx, endpoint, domain, names }
        }
    }

    /// What was asked for. To name no member of a group is to ask for all of it.
    fn caps(&self) -> u64 {
        let asked = self.info.map(|it| it.caps).filter(|caps| *caps != 0).unwrap_or(CAPS);
        let asked = asked | self.tx.map_or(0, |it| it.caps) | self.rx.map_or(0, |it| it.caps);
        [KINDS, DIRECTIONS]
            .into_iter()
            .filter(|group| asked & group == 0)
            .fold(asked | REACH, |caps, group| caps | group)
    }

    fn unmet(&self) -> Option<&'static str> {
        let within = |asked: u64, offered: u64| asked & !offered == 0;
        let (info, tx, rx, endpoint, domain) = (self.info, self.tx, self.rx, self.endpoint, self.domain);
        first_unmet([
            // Accepting FI_EP_MSG would have libfabric put ofi_rxm on top.
            ("an endpoint type", endpoint.is_none_or(|it| matches!(it.r#type, FI_EP_UNSPEC | FI_EP_RDM))),
            ("caps", within(self.caps() | domain.map_or(0, |it| it.caps), CAPS)),
            ("another fabric or domain", self.names.iter().flatten().all(|name| *name == NAME)),
            ("addr_format or src_addr", info.is_none_or(|it| it.addr_format == 0 && it.src_addr.is_null())),
            ("dest_addr", info.is_none_or(|it| it.dest_addr.is_null() || it.dest_addrlen == Address::LEN)),
            ("a protocol", endpoint.is_none_or(|it| it.protocol == 0)),
            ("a tag of 64 bits", endpoint.is_none_or(|it| it.mem_tag_format & UNTAGGED == 0)),
            ("several or shared contexts", endpoint.is_none_or(|it| it.tx_ctx_cnt.max(it.rx_ctx_cnt) <= 1)),
            ("scalable endpoints", domain.is_none_or(|it| it.max_ep_tx_ctx.max(it.max_ep_rx_ctx) <= 1)),
            ("counters", domain.is_none_or(|it| it.cntr_cnt == 0)),
            ("cq_data_size", domain.is_none_or(|it| it.cq_data_size <= DATA_SIZE)),
            ("an authorization key", endpoint.is_none_or(|it| it.auth_key_size == 0)),
            ("an authorization key", domain.is_none_or(|it| it.auth_key_size == 0)),
            ("an order of sends", tx.is_none_or(|it| within(it.msg_order, FI_ORDER_SAS) && it.comp_order == 0)),
            ("an order of receives", rx.is_none_or(|it| within(it.msg_order, FI_ORDER_SAS) && it.comp_order == 0)),
            ("op_flags of sends", tx.is_none_or(|it| within(it.op_flags, SEND_FLAGS))),
            ("op_flags of receives", rx.is_none_or(|it| within(it.op_flags, RECV_FLAGS))),
            ("iov_limit", tx.is_none_or(|it| it.iov_limit <= 1) && rx.is_none_or(|it| it.iov_limit <= 1)),
            ("inject_size", tx.is_none_or(|it| it.inject_size <= inject_size(self.caps()))),
            ("a longer queue of sends", tx.is_none_or(|it| it.size <= MAX_SENDS)),
        ])
    }

    /// # Safety
    /// `info` must come from [`allocate`], and the hints must have been met.
    unsafe fn answer(&self, info: &mut fi_info) {
        // SAFETY: passed on to the caller.
        let (tx, rx, endpoint, domain) =
            unsafe { (&mut *info.tx_attr, &mut *info.rx_attr, &mut *info.ep_attr, &mut *info.domain_attr) };
        // SAFETY: as above. `fi_freeinfo` frees the copies.
        unsafe { ((*info.fabric_attr).name, domain.name) = (libc::strdup(NAME.as_ptr()), libc::strdup(NAME.as_ptr())) };
        if let Some(asked) = self.info.filter(|it| !it.dest_addr.is_null()) {
            // SAFETY: the hint has this length, and `fi_freeinfo` frees the copy.
            if let Some(copy) = unsafe { libc::malloc(Address::LEN).cast::<[u8; Address::LEN]>().as_mut() } {
                // SAFETY: as above.
                *copy = unsafe { asked.dest_addr.cast::<[u8; Address::LEN]>().read() };
                (info.dest_addr, info.dest_addrlen) = (ptr::from_mut(copy).cast(), Address::LEN);
            }
        }
        info.caps = self.caps();

        tx.caps = info.caps & !(FI_RECV | FI_DIRECTED_RECV | REACH);
        tx.op_flags = self.tx.map_or(0, |it| it.op_flags);
        (tx.msg_order, tx.size, tx.iov_limit, tx.inject_size) = (FI_ORDER_SAS, MAX_SENDS, 1, inject_size(info.caps));

        rx.caps = info.caps & !(FI_SEND | REACH);
        rx.op_flags = self.rx.map_or(0, |it| it.op_flags);
        (rx.msg_order, rx.size, rx.iov_limit) = (FI_ORDER_SAS, self.rx.map_or(0, |it| it.size).max(MAX_SENDS), 1);

        (endpoint.r#type, endpoint.max_msg_size) = (FI_EP_RDM, isize::MAX as usize);
        (endpoint.tx_ctx_cnt, endpoint.rx_ctx_cnt) = (1, 1);
        endpoint.mem_tag_format = self.endpoint.map(|it| it.mem_tag_format).filter(|it| *it != 0).unwrap_or(TAG_FORMAT);

        (domain.caps, domain.threading, domain.resource_mgmt) = (REACH, FI_THREAD_SAFE, FI_RM_ENABLED);
        (domain.control_progress, domain.data_progress) = (FI_PROGRESS_AUTO, FI_PROGRESS_AUTO);
        domain.av_type = self.domain.map_or(FI_AV_UNSPEC, |it| it.av_type);
        (domain.cq_data_size, domain.max_err_data) = (DATA_SIZE, ERROR_TEXT_SIZE);
        (domain.cq_cnt, domain.ep_cnt, domain.tx_ctx_cnt, domain.rx_ctx_cnt) = (PLENTY, PLENTY, PLENTY, PLENTY);
        (domain.max_ep_tx_ctx, domain.max_ep_rx_ctx) = (1, 1);
        (domain.mr_cnt, domain.mr_iov_limit, domain.mr_key_size) = (PLENTY, 1, size_of::<u64>());
    }
}

fn first_unmet(conditions: impl IntoIterator<Item = (&'static str, bool)>) -> Option<&'static str> {
    conditions.into_iter().find_map(|(what, is_met)| (!is_met).then_some(what))
}

/// A zeroed `fi_info` with all its parts, from the libfabric that is running: only that knows how long they are.
fn allocate() -> Result<*mut fi_info> {
    let missing = |error| Errno::because(FI_ENODATA, format_args!("gdrt needs libfabric as a shared library: {error}"));
    // SAFETY: it is loaded already, so no code runs, and this is the function's signature in every version.
    let info = unsafe {
        let library = Library::open(Some("libfabric.so.1"), RTLD_NOW | libc::RTLD_NOLOAD).map_err(missing)?;
        library.get::<unsafe extern "C" fn(*const fi_info) -> *mut fi_info>("fi_dupinfo").map_err(missing)?(ptr::null())
    };
    if info.is_null() { Err(Errno(FI_ENOMEM)) } else { Ok(info) }
}
