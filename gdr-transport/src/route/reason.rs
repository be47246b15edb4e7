//! Why a path was passed over.

use std::fmt;

use super::names::{Named, choices};

/// New reasons go at the end, since their position is their number on the wire.
macro_rules! reasons {
    ($($variant:ident, $name:literal, $cause:literal, $remedy:expr;)*) => {
        choices! {
            /// Why a path, or a more direct way along it, was not taken. It prints as the cause.
            Reason { $(#[doc = concat!("Because ", $cause, ".")] $variant = $name,)* }
        }

        impl Reason {
            /// What to change to get the path, if anything can be.
            pub fn remedy(self) -> Option<&'static str> {
                match self {
                    $(Self::$variant => $remedy,)*
                }
            }
        }

        impl fmt::Display for Reason {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(match self {
                    $(Self::$variant => $cause,)*
                })
            }
        }
    };
}

reasons! {
    Forbidden, "forbidden", "GDRT_PATHS does not allow it on one side or both", Some("add it there, or unset the variable");
    Slower, "slower", "a faster path is available", None;
    HostMemory, "host-memory", "a buffer is in host memory", None;
    DeviceMemory, "device-memory", "a buffer is in device memory", None;
    NotShm, "not-shm", "the link to this peer is not shm",
        Some("run both on one host, in one network namespace, with shm in GDRT_LINKS");
    NotRdma, "not-rdma", "the link to this peer is not rdma", None;
    SharedGpu, "shared-gpu", "both processes share one GPU that may be busy, and staging this size is quicker than a context switch",
        Some("give each process a GPU, or run under MPS");
    NotExportable, "not-exportable", "neither buffer can be shared with another process",
        Some("allocate one with Context::alloc_zeros, Context::alloc, cuMemAlloc, or cuMemCreate with the POSIX file descriptor handle type");
    PullOnly, "pull-only", "the send buffer cannot be shared, and the sender may not write the receive buffer (GDRT_PULL_ONLY, MPS, or no pidfd)",
        Some("allocate the send buffer with Context::alloc_zeros, Context::alloc or cuMemAlloc");
    TooManyChunks, "too-many-chunks", "the buffer spans more than 256 separate allocations, or is a list with very many short pieces",
        Some("map it from larger chunks, or send it in parts");
    ExportFailed, "export-failed", "memory could not be exported or the device ring could not be allocated",
        Some("check free GPU memory and \"ulimit -n\"");
    ImportFailed, "import-failed", "the peer's memory could not be mapped", Some("check \"ulimit -n\" and free GPU memory");
    GpuUnreachable, "gpu-unreachable", "one process cannot map the other's GPU",
        Some("let every rank see all GPUs of the job (no per-task device cgroup), and check \"nvidia-smi topo -p2p r\"");
    TrialCorrupt, "trial-corrupt", "a trial copy reported success but the bytes did not arrive",
        Some("turn off PCIe ACS, or put the IOMMU in pass-through mode");
    Unusable, "unusable", "the buffer or the endpoint cannot be used", None;
    Short, "short", "a message this short is quicker staged", Some("lower GDRT_GDR_MIN_SIZE");
    NicTooFar, "nic-too-far", "the nearest network card is further from the GPU than GDRT_GDR_LEVEL allows",
        Some("use a GPU beside a card (see \"gdrt doctor\"), describe a virtual machine in GDRT_TOPO_FILE, or raise the level");
    GdrUnavailable, "gdr-unavailable", "the network card cannot register this GPU's memory, by dma-buf or as peer memory",
        Some("use NVIDIA's open kernel driver on Linux 5.12 or later, or load nvidia-peermem; see \"gdrt doctor\"");
    NotRegistrable, "not-registrable", "a network card cannot reach this kind of device memory",
        Some("allocate it with Context::alloc_zeros, Context::alloc or cuMemAlloc");
    RegistrationFailed, "registration-failed", "the buffer could not be registered with the network card",
        Some("check \"ulimit -l\" and the size of the GPU's BAR1");
    NoCopier, "no-copier", "none of the copiers that GDRT_COPIERS allows can do the copy",
        Some("add copy-engine there; see \"gdrt doctor\"");
    StreamOrdered, "stream-ordered", "an enqueued call, or an ordinary one while a stream waits for a message, goes through bounce buffers",
        Some("use a channel; keep ordinary device transfers apart from waiting streams");
    NicLost, "nic-lost", "the network cards nearest to the GPU no longer reach this peer",
        Some("check those cards and their cables, which \"explain\" names, and connect again");
    NoReceive, "no-receive", "the message was short and had no receive yet, so it was staged to let its send complete",
        Some("post the receive before the send");
    NoRail, "no-rail", "the network cards nearest to the GPU have no subnet or route in common with those that carry the message at the peer",
        Some("exchange messages between GPUs on the same rail, or add routes between the rails' subnets; check that the peer's ports are up");
    Scattered, "scattered", "the device buffer is a list of buffers, or its layout's pieces average less than 4 KiB, so they are packed",
        Some("allow staged in GDRT_PATHS, or pick longer pieces of one buffer");
    NoKernel, "no-kernel", "the driver copies a layout piece by piece, since the library's kernels are not loaded or cannot reach the memory",
        Some("call warm_up before the GPU gets busy, and give this GPU read and write access to all memory between the pieces");
}

impl Reason {
    /// Whether something was tried and failed, as opposed to a choice or a property of the buffers.
    pub(crate) fn is_failure(self) -> bool {
        matches!(self, Self::ExportFailed | Self::ImportFailed)
            || matches!(self, Self::GdrUnavailable | Self::RegistrationFailed | Self::NicLost)
            || self.holds_for_gpu_pair()
    }

    /// Whether it keeps a network card from device memory, and a change to the machine or the program would help.
    pub(crate) fn prevents_gdr(self) -> bool {
        matches!(self, Self::NicTooFar | Self::NoRail | Self::NicLost | Self::GdrUnavailable | Self::TrialCorrupt)
            || matches!(self, Self::NotRegistrable | Self::RegistrationFailed)
    }

    /// Whether it applies to every message between the same two GPUs.
    pub(crate) fn holds_for_gpu_pair(self) -> bool {
        matches!(self, Self::GpuUnreachable | Self::TrialCorrupt)
    }
}

/// Why a way of moving a message cannot be used, and what the driver or the system said about it.
#[derive(Debug, Clone)]
pub(crate) struct FallbackCause {
    pub reason: Reason,
    pub detail: String,
}

impl FallbackCause {
    /// For `map_err`.
    pub fn of<E: fmt::Display>(reason: Reason) -> impl Fn(E) -> Self {
        move |error| Self { reason, detail: error.to_string() }
    }
}
