// The kernels that copy from one layout to another. `scripts/compile-kernels` makes layouts.ptx from this; layouts.rs
// mirrors the structs.

typedef unsigned int u32;
typedef unsigned long long u64;

enum : u32 { CONTIGUOUS, STRIDED, BLOCKS, RANGES };
constexpr u32 WARP = 32;
// What a warp moves with one round of loads.
constexpr u32 TILE = 2 << 10;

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
    Dimension dimensions[4];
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
__device__ __forceinline__ Run locate(const View &view, u64 position) {
    if (view.kind == CONTIGUOUS) return {view.base + position, ~0ull};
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
        return {view.base + __ldg(table + 2 * low) + (position - start), __ldg(table + 2 * low + 1) - position};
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
    return {view.base + offset + within, view.piece - within};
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

// For long pieces: a warp goes through its tile run by run, each in the widest unit that suits both addresses.
__device__ __forceinline__ void copy_by_tiles(const ViewCopy &copy, u64 thread, u64 threads) {
    u32 lane = thread % WARP;
    for (u64 tile = thread / WARP * TILE; tile < copy.len; tile += threads / WARP * TILE) {
        u64 end = min(copy.len, tile + TILE);
        for (u64 position = tile; position < end;) {
            Run to = locate(copy.to, position), from = locate(copy.from, position);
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
__device__ __forceinline__ void copy_by_units(const ViewCopy &copy, u64 thread, u64 threads) {
    for (u64 position = thread * copy.unit; position < copy.len; position += threads * copy.unit) {
        char *to = locate(copy.to, position).start;
        const char *from = locate(copy.from, position).start;
        if (copy.unit == 16) *(uint4 *)to = __ldcv((const uint4 *)from);
        else if (copy.unit == 8) *(u64 *)to = __ldcv((const u64 *)from);
        else if (copy.unit == 4) *(u32 *)to = __ldcv((const u32 *)from);
        else if (copy.unit == 2) *(unsigned short *)to = __ldcv((const unsigned short *)from);
        else *to = __ldcv(from);
    }
}

// One thread's share. Its loads bypass the cache, since a CPU or a network card may have written the source.
__device__ __forceinline__ void copy_by_row(const ViewCopy &copy) {
    u64 thread = (u64)blockIdx.x * blockDim.x + threadIdx.x, threads = (u64)gridDim.x * blockDim.x;
    if (copy.unit) copy_by_units(copy, thread, threads);
    else copy_by_tiles(copy, thread, threads);
}

// The bound keeps the registers few enough for five blocks on a multiprocessor, whose loads hide those of the tables.
extern "C" __global__ void __launch_bounds__(256, 5) gdrt_copy_layout(const __grid_constant__ LayoutCopy launch) {
    copy_by_row(launch.copy);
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

enum : u32 { EMPTY = 1, FULL = 2 };

struct LayoutSteps {
    struct Row {
        ViewCopy copy;
        // A mailbox's Control in kernels.cu. Its first word has the state, whether it is released, and who has missed.
        volatile unsigned char *control;
        // In device memory. Reads of one line of host memory take their turns, so only one thread looks at the control.
        u32 *is_admitted;
        u32 is_sending, spins;
    } rows[8];
};

// The ADMIT phase of gdrt_step, for buffers with layouts. A row of the grid for each step.
extern "C" __global__ void gdrt_admit_layouts(const __grid_constant__ LayoutSteps all) {
    const LayoutSteps::Row &row = all.rows[blockIdx.y];
    if (threadIdx.x) return;
    u64 head, turn = row.is_sending ? EMPTY : FULL;
    do head = *(volatile u64 *)row.control;
    while (row.spins && !(head & turn) && !(head >> 32 & 0xff));
    bool is_admitted = head & turn && !(head >> (48 + 8 * row.is_sending) & 0xff);
    if (!is_admitted) row.control[6 + row.is_sending] = 1;
    *row.is_admitted = is_admitted;
}

// The MOVE phase.
extern "C" __global__ void __launch_bounds__(256, 4) gdrt_move_layouts(const __grid_constant__ LayoutSteps all) {
    const LayoutSteps::Row &row = all.rows[blockIdx.y];
    if (*row.is_admitted) copy_by_row(row.copy);
}
