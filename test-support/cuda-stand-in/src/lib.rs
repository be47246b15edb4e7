//! An imitation of `libcuda.so.1` that needs no GPU, works across processes and is stricter than the driver.
//!
//! `scripts/with-stand-in COMMAND` runs a command on it. `gpu_kit::StandIn` injects faults and reads its counters, and
//! `gpu_kit::Sweep` aims faults at the library under test alone.
//!
//! # Settings
//!
//! Each process reads these in `cuInit`. A bad value aborts with a message.
//!
//! | `CUDA_STAND_IN_` | default | meaning |
//! |---|---|---|
//! | `GPUS` | `0` | The physical GPUs (0 to 255) that the process sees, in ordinal order: `1,0`. Empty or `none`: no GPU. |
//! | `PEER_ACCESS` | `on` | `off`: memory of another GPU cannot be opened or mapped. |
//! | `HIDDEN_GPUS` | `reachable` | Memory of an unseen GPU can be opened, as under `CUDA_VISIBLE_DEVICES`; `isolated`: it cannot, as in a cgroup. |
//! | `PEER_COPIES` | `work` | `drop`: copies between GPUs succeed and move nothing, as behind a bad IOMMU. |
//! | `MPS` | `off` | `on`: devices report that MPS is enabled. |
//! | `C2C` | `off` | `on`: the GPU says that it uses the host's page tables, as one beside a Grace CPU does. |
//! | `SANITIZER` | `off` | `on`: as under compute-sanitizer, the first query, synchronisation or destruction that finds a stream's kernels finished waits as a free does, a context's first launch is a barrier for all its streams, and the first close of an IPC handle ends all its opens. |
//! | `GPU_DIRECT` | `on` | `off`: no memory can be pinned for another device, as on a GeForce card. |
//! | `DMA_BUF` | `on` | `off`: no dma-buf can be exported, as with the proprietary kernel driver. |
//! | `REMOTE_WRITES` | `need-flush` | `ordered`: devices report that a NIC's writes need no flush. |
//! | `BAR1_MIB` | `16384` | How much one process can have pinned, in 64 KiB pages. Pins of the same range count once. |
//! | `MEMORY_MIB` | `16384` | The size of each GPU. Only the pages touched cost RAM. |
//! | `DELAY_MS` | `0` | Delays all queued work by so much more, as other processes' time slices do on a shared GPU. |
//! | `SEED` | `0` | Seeds the delays of queued work. |
//! | `MACHINE` | empty | Any text. Processes with the same text count each other's memory; give a test its own to measure free memory. |
//!
//! # Where it is strict
//!
//! - Device memory faults when the CPU touches it. A freed address is the next one handed out, with a new buffer id.
//! - A destroyed stream's handle is the next one handed out, with a new id. A query of the legacy stream sees only its own work.
//! - Queued work finishes late: in order within a stream, out of order across streams. `cuMemcpyAsync` and
//!   `cuMemcpy2DAsync` touch even pageable memory late.
//! - A synchronous copy or fill returns as early as CUDA allows, and runs milliseconds later, unless the context or the
//!   allocation has `SYNC_MEMOPS`. As on the driver, setting that on pool memory succeeds and does nothing.
//! - Work that finds its memory unmapped, or freed on another stream, aborts the process with a message.
//! - Work is queued only on a stream of the current context. Only device queries, pointer attributes, the VMM calls,
//!   `cuEventQuery` and `cuStreamGetCtx` do without a current context.
//! - Freeing, unregistering, closing, and loading a module or a kernel wait for all the process's queued work, streams
//!   that wait for a value included. Meanwhile every call of every other thread blocks. `cuCtxSynchronize` blocks nobody.
//! - A call that leaves a stream with more than 1024 pieces of unfinished work blocks until one has finished.
//! - With `CUDA_DEVICE_MAX_CONNECTIONS`, kernels and value waits share so many hardware queues, and run in order in each.
//! - A capture is invalidated by a query or a wait on its stream, and by any allocation, query or wait that its mode and
//!   the calling thread's forbid.
//! - A graph with an event node cannot be instantiated for device launch.
//! - A user object's destructor runs on a thread of its own, where every driver call fails.
//! - A copy between GPUs counts as staged unless the context has peer access, which covers only `cuMemAlloc` memory.
//!   A kernel that is given such memory fails. One that writes another GPU with no system-wide fence aborts the process.
//! - `cuMemFreeAsync` gives `cuMemAlloc` memory back, and ends its buffer id, only when that stream or the context is next
//!   synchronised; a query or the stream's destruction does not. On a capturing stream it fails with `INVALID_VALUE`.
//! - An IPC mapping keeps freed memory allocated, and blocks the opening of whatever overlaps it in the exporter.
//! - Only `cuMemAlloc` memory, and VMM chunks made with `gpuDirectRDMACapable`, can be pinned or exported as a dma-buf;
//!   `gpudirect-stand-in` does the pinning. A pin keeps the old pages after a free, and a dma-buf is refused once the
//!   memory behind it has been replaced.
//!
//! # Where it falls short
//!
//! - A kernel is a native function found by its entry name, in `twins/`. PTX is not run.
//! - A graph is one stream's chain of kernels, copies, fills, value operations and external event waits. No other stream
//!   can join a capture. Only nodes that record an event can be added beside the chain, and have their edges changed.
//! - Without `CUDA_DEVICE_MAX_CONNECTIONS` no streams share a hardware queue, and the work of a graph never does.
//! - A NIC's writes are visible without `cuFlushGPUDirectRDMAWrites`, so a test has to count its calls.
//! - Opening a legacy IPC handle needs the exporter to be visible in `/proc`.
//! - Each device allocation holds a file descriptor, so `cuInit` raises the soft limit on them.
//! - An exported VMM descriptor keeps its bytes, but alone does not count as used memory.

mod abi;
mod capture;
mod config;
mod context;
mod control;
mod copy;
mod device;
mod driver;
mod error;
mod event;
mod exports;
mod graph;
mod hardware_queues;
mod kernel;
mod memory;
mod queue;
mod stream;
mod sweep;
mod twins;
mod user_object;
mod value;
