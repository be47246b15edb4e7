// The kernels that copy from one layout to another. `scripts/compile-kernels` makes layouts.ptx from this; layouts.rs
// mirrors the structs.

#include "mailbox.cuh"

enum : u32 { CONTIGUOUS, STRIDED, BLOCKS, RANGES };
// What a warp moves with one round of loads.
constexpr u32 TILE = 2 << 10;
// From this length on there is work for all warps even in longer tiles, each of which needs one search of the tables.
constexpr u64 LONG_MESSAGE = 256 << 20;

// A negative stride wraps around.
struct Dimension {
    u64 count, stride;
};

// Consecutive bytes of a message, and where they lie.
struct View {
    char *base;
    // The position of its first byte among those that the layout picks.
    u64 first;
    u32 kind;
    // How many dimensions or ranges it has.
    u32 count;
    // The length of a strided piece, or of a block.
    u64 piece;
    // In device memory: an index for each block, or for each range its offset and where it ends in the message.
    const void *table;
    // The fastest comes first.
    Dimension dimensions[8];
};

struct ViewCopy {
    View to, from;
    u64 len;
    // A thread copies this many bytes at a time, which divides every address and length. With 0, a warp copies a tile.
    u64 unit;
};

struct LayoutCopy {
    ViewCopy copy;
    // As in a batch of kernels.cu. With no flag, the stream reports the end.
    u32 *arrivals;
    volatile u64 *flag;
    u64 ticket;
};

// Contiguous bytes.
struct Run {
    char *start;
    u64 len;
};

// From a byte of the view to the end of its piece.
__device__ __forceinline__ Run locate(const View &view, char *base, u64 position) {
    if (view.kind == CONTIGUOUS) return {base + position, ~0ull};
    position += view.first;
    if (view.kind == RANGES) {
        const u64 *table = (const u64 *)view.table;
        u32 low = 0, high = view.count - 1;
        while (low < high) {
            u32 middle = (low + high) / 2;
            if (__ldg(table + 2 * middle + 1) <= position) low = middle + 1;
            else high = middle;
        }
        u64 start = low ? __ldg(table + 2 * low - 1) : 0;
        return {base + __ldg(table + 2 * low) + (position - start), __ldg(table + 2 * low + 1) - position};
    }
    u64 index = position / view.piece, within = position - index * view.piece, offset = 0;
    if (view.kind == BLOCKS) {
        offset = __ldg((const u32 *)view.table + index) * view.piece;
    } else {
#pragma unroll 1
        for (u32 at = 0; at < view.count; at++) {
            u64 slower = at + 1 < view.count ? index / view.dimensions[at].count : 0;
            offset += (index - slower * view.dimensions[at].count) * view.dimensions[at].stride;
            index = slower;
        }
    }
    return {base + offset + within, view.piece - within};
}

template <class Unit> __device__ __forceinline__ void copy_run_as(char *to, const char *from, u32 len, u32 lane) {
    u32 head = min(len, (u32)(-(u64)to % sizeof(Unit))), units = (len - head) / sizeof(Unit);
    u32 tail = head + units * sizeof(Unit);
    Unit *units_to = (Unit *)(to + head);
    const Unit *units_from = (const Unit *)(from + head);
    // Four loads before the first store, so that their latencies overlap.
#pragma unroll 1
    for (u32 at = lane; at < units; at += 4 * WARP) {
        Unit loaded[4] = {};
        for (u32 i = 0; i < 4; i++) if (at + i * WARP < units) loaded[i] = __ldcv(units_from + at + i * WARP);
        for (u32 i = 0; i < 4; i++) if (at + i * WARP < units) units_to[at + i * WARP] = loaded[i];
    }
    if (lane < head) to[lane] = __ldcv(from + lane);
    if (lane < len - tail) to[tail + lane] = __ldcv(from + tail + lane);
}

// Where a copy's bytes go or come from. `base` takes the place of the view's.
struct End {
    const View &view;
    char *base;
};

// For long pieces: a warp goes through its tile run by run, each in the widest unit that suits both addresses.
__device__ __forceinline__ void copy_by_tiles(End target, End source, u64 total, u64 thread, u64 threads) {
    u32 lane = thread % WARP;
    u32 tile_len = total < LONG_MESSAGE ? TILE : 4 * TILE;
    for (u64 tile = thread / WARP * tile_len; tile < total; tile += threads / WARP * tile_len) {
        u64 end = min(total, tile + tile_len);
        for (u64 position = tile; position < end;) {
            Run to = locate(target.view, target.base, position), from = locate(source.view, source.base, position);
            u32 len = min(min(to.len, from.len), end - position);
            u64 skew = (u64)to.start ^ (u64)from.start;
            if (skew % 16 == 0) copy_run_as<uint4>(to.start, from.start, len, lane);
            else if (skew % 8 == 0) copy_run_as<u64>(to.start, from.start, len, lane);
            else if (skew % 4 == 0) copy_run_as<u32>(to.start, from.start, len, lane);
            else copy_run_as<unsigned char>(to.start, from.start, len, lane);
            position += len;
        }
    }
}

// For short pieces: each thread finds its own unit in both layouts.
__device__ __forceinline__ void copy_by_units(End target, End source, u64 total, u64 unit, u64 thread, u64 threads) {
    for (u64 position = thread * unit; position < total; position += threads * unit) {
        char *to = locate(target.view, target.base, position).start;
        const char *from = locate(source.view, source.base, position).start;
        if (unit == 16) *(uint4 *)to = __ldcv((const uint4 *)from);
        else if (unit == 8) *(u64 *)to = __ldcv((const u64 *)from);
        else if (unit == 4) *(u32 *)to = __ldcv((const u32 *)from);
        else if (unit == 2) *(unsigned short *)to = __ldcv((const unsigned short *)from);
        else *to = __ldcv(from);
    }
}

// One thread's share. Its loads bypass the cache, since a CPU or a network card may have written the source.
__device__ __forceinline__ void copy_share(End target, End source, u64 len, u64 unit, u32 block, u32 blocks) {
    u64 thread = (u64)block * blockDim.x + threadIdx.x, threads = (u64)blocks * blockDim.x;
    if (unit) copy_by_units(target, source, len, unit, thread, threads);
    else copy_by_tiles(target, source, len, thread, threads);
}

// The bound keeps the registers few enough for five blocks on a multiprocessor, whose loads hide those of the tables.
extern "C" __global__ void __launch_bounds__(256, 5) gdrt_copy_layout(const __grid_constant__ LayoutCopy launch) {
    const ViewCopy &copy = launch.copy;
    copy_share({copy.to, copy.to.base}, {copy.from, copy.from.base}, copy.len, copy.unit, blockIdx.x, gridDim.x);
    if (!launch.flag) return;
    __syncthreads();
    if (threadIdx.x) return;
    __threadfence();
    if (u32 last = gridDim.x - 1) {
        if (atomicInc(launch.arrivals, last) != last) return;
        __threadfence();
    }
    *launch.flag = launch.ticket;
}

// How long a step's blocks wait for its turn. Blocks that waited for longer could keep the peer's kernel off the GPU.
constexpr u64 PATIENCE_NS = 50000;

// Which blocks copy a step's message: all, or only the one that goes on waiting.
enum : u32 { UNDECIDED, TOGETHER, ALONE };

// In device memory, for one side of one mailbox. Reads of one line of host memory take their turns, a microsecond each,
// so one thread reads the control and leaves here what it has found. The first three words are 0 between steps.
struct Workspace {
    u32 sharing, begun, ended, admitted;
    const char *from;
    u64 len, steps, tickets;
};

struct Admission {
    Step step;
    Workspace *workspace;
};

struct LayoutSteps {
    // The steps that this launch does, a row of the grid each.
    struct Row {
        Admission admission;
        ViewCopy copy;
        u64 blocks;
    } rows[8];
    // Those of the next launch. One block of a further row waits for their turns, so that the many of that launch need not.
    Admission next[8];
    u32 row_count, next_count;
};

// Waits for a step's turn. If that comes after `deadline`, it has sent the other blocks away by then, and returns ALONE.
__device__ __forceinline__ u32 admit(const Admission &admission, u64 deadline) {
    volatile Workspace *workspace = admission.workspace;
    ulonglong2 record = load_record(admission.step);
    Verdict verdict;
    u32 sharing = TOGETHER;
    while (!try_admit(admission.step, true, verdict)) {
        if (sharing == TOGETHER && now() > deadline) workspace->sharing = sharing = ALONE;
    }
    workspace->admitted = verdict.admitted, workspace->from = verdict.from, workspace->len = verdict.len;
    workspace->steps = record.x, workspace->tickets = record.y;
    __threadfence();
    workspace->sharing = sharing;
    return sharing;
}

// Whole steps of mailboxes whose buffers have layouts. The block that begins first admits a step, so that none waits for
// a block that has no room on the GPU. The one that ends last reports it, after which none touches its memory.
extern "C" __global__ void __launch_bounds__(256, 4) gdrt_step_layouts(const __grid_constant__ LayoutSteps all) {
    if (blockIdx.y == all.row_count) {
        u32 warp = threadIdx.x / WARP;
        if (blockIdx.x == 0 && threadIdx.x % WARP == 0 && warp < all.next_count) admit(all.next[warp], ~0ull);
        return;
    }
    const LayoutSteps::Row &row = all.rows[blockIdx.y];
    if (blockIdx.x >= row.blocks) return;
    const Step &step = row.admission.step;
    volatile Workspace *workspace = row.admission.workspace;
    __shared__ Verdict verdict;
    __shared__ bool is_alone;
    if (threadIdx.x == 0) {
        u32 sharing = workspace->sharing;
        bool leads = sharing == UNDECIDED && atomicAdd(&row.admission.workspace->begun, 1) == 0;
        if (leads) sharing = admit(row.admission, now() + PATIENCE_NS);
        while (sharing == UNDECIDED) sharing = workspace->sharing;
        __threadfence();
        is_alone = sharing == ALONE;
        if (leads || !is_alone) verdict = {workspace->from, workspace->len, workspace->admitted != 0};
        else verdict.admitted = false;
    }
    __syncthreads();
    if (verdict.admitted) {
        const ViewCopy &copy = row.copy;
        // A receive's message may be shorter than its buffer, and lie elsewhere than in its room.
        char *from = step.flags & SENDING ? copy.from.base : (char *)verdict.from;
        u64 bits = copy.unit | verdict.len | (u64)from, unit = copy.unit ? bits & -bits : 0;
        copy_share({copy.to, copy.to.base}, {copy.from, from}, verdict.len, unit, is_alone ? 0 : blockIdx.x, is_alone ? 1 : row.blocks);
    }
    __syncthreads();
    if (threadIdx.x) return;
    fence_copy(step);
    if (atomicInc(&row.admission.workspace->ended, row.blocks - 1) != row.blocks - 1) return;
    __threadfence();
    bool admitted = workspace->admitted;
    ulonglong2 record = {workspace->steps, workspace->tickets};
    workspace->sharing = UNDECIDED, workspace->begun = 0;
    if (admitted) return publish(step, record);
    __threadfence();
    mark_missed(step);
}
