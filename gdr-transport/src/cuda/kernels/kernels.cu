// The library's kernels. `scripts/compile-kernels` makes kernels.ptx from this; mod.rs mirrors the structs.

#include "mailbox.cuh"

extern "C" __global__ void gdrt_nothing() {}

template <class Unit> __device__ void copy_as(char *to, const char *from, u64 len, u64 thread, u64 threads) {
    u64 head = min(len, -(u64)to % sizeof(Unit)), units = (len - head) / sizeof(Unit);
    u64 tail = head + units * sizeof(Unit);
    Unit *units_to = (Unit *)(to + head);
    const Unit *units_from = (const Unit *)(from + head);
    u64 at = thread;
    // Four loads before the first store, so that their latencies overlap.
    for (; at + 3 * threads < units; at += 4 * threads) {
        Unit loaded[4];
        for (int i = 0; i < 4; i++) loaded[i] = __ldcv(units_from + at + i * threads);
        for (int i = 0; i < 4; i++) units_to[at + i * threads] = loaded[i];
    }
#pragma unroll 1
    for (; at < units; at += threads) units_to[at] = __ldcv(units_from + at);
    if (thread < head) to[thread] = __ldcv(from + thread);
    if (thread < len - tail) to[tail + thread] = __ldcv(from + tail + thread);
}

// One thread's share, in the widest unit that suits both addresses. Its loads bypass the cache, so they see what was
// stored after the kernel began.
__device__ void copy(Copy all, u64 thread, u64 threads) {
    u64 skew = (u64)all.to ^ (u64)all.from;
    if (skew % 16 == 0) copy_as<uint4>(all.to, all.from, all.len, thread, threads);
    else if (skew % 4 == 0) copy_as<u32>(all.to, all.from, all.len, thread, threads);
    else copy_as<unsigned char>(all.to, all.from, all.len, thread, threads);
}

__device__ void copy_by_row(Copy all) {
    copy(all, (u64)blockIdx.x * blockDim.x + threadIdx.x, (u64)gridDim.x * blockDim.x);
}

struct Batch {
    // Counts the blocks that have finished, and wraps to 0 with the last.
    u32 *arrivals;
    // In pinned host memory. It gets `ticket` once every copy is visible on this GPU. It may be null.
    volatile u64 *flag;
    u64 ticket;
    Copy copies[64];
};

// A row of the grid for each copy.
extern "C" __global__ void gdrt_copy_batch(const __grid_constant__ Batch batch) {
    copy_by_row(batch.copies[blockIdx.y]);
    if (!batch.flag) return;
    __syncthreads();
    if (threadIdx.x) return;
    __threadfence();
    if (u32 last = gridDim.x * gridDim.y - 1) {
        if (atomicInc(batch.arrivals, last) != last) return;
        __threadfence();
    }
    *batch.flag = batch.ticket;
}

constexpr u32 ALL_LANES = ~0u;
constexpr u32 SLOTS = 64;
// How many commands one look fetches, and so how many copies run side by side: a warp each, at the least.
constexpr u32 ROUND = 8;
// Up to here, one block is quicker than waking the others.
constexpr u32 SOLO_LIMIT = 32 << 10;
// Beside a length: the target is in host memory or on another GPU.
constexpr u32 OFF_GPU = 1u << 31;

// In pinned host memory. gpu/persistent.rs has the protocol.
struct Commands {
    // The target, and the length under the ticket's low half; the source, and the ticket.
    ulonglong2 slots[SLOTS][2];
    // A heartbeat, and for how many nanoseconds the kernel waits after a beat or a copy.
    alignas(128) ulonglong2 lease;
    alignas(128) u64 done;
    // The number of the last launch that has reached the GPU, whose copying kernel has, and that has exited.
    alignas(128) u64 started;
    u64 running, exited;
};

// In device memory: how the block that began first passes long copies on to the others.
struct Broadcast {
    Copy copies[ROUND];
    // The number of the broadcast, above a byte each for how many copies and blocks it has. It has none at the exit.
    u64 signal;
    // Blocks that have done their share, that have begun, and that have ended.
    u32 arrivals, begun, ended;
};

struct PersistentLaunch {
    Commands *commands;
    // A launch of one block has none.
    Broadcast *broadcast;
    u64 number, first_ticket, lifetime_ns;
};

enum class Wait { Never, AfterCopy, AfterCopyOrBeat };

// Has one warp wait for the commands from `ticket` on. Returns how many it has put in `copies`, which is 0 on a time-out.
__device__ u32 await_commands(Commands *commands, u64 ticket, Wait wait, u64 end, Copy *copies) {
    constexpr u32 LEASE_LANE = 2 * ROUND, FIRST_HALVES = 0x5555;
    u32 lane = threadIdx.x;
    u64 wanted = ticket + lane / 2, since = now(), beat = 0;
    const ulonglong2 *place = lane < LEASE_LANE ? &commands->slots[wanted % SLOTS][lane % 2] : &commands->lease;
    for (;;) {
        u64 time = now();
        ulonglong2 pair = load_pair(place);
        bool is_posted = lane % 2 ? pair.y == wanted : pair.y >> 32 == (u32)wanted;
        if (wait == Wait::AfterCopyOrBeat && pair.x != beat) beat = pair.x, since = time;
        bool has_lapsed = wait == Wait::Never || time - since > pair.y || time > end;
        u32 votes = __ballot_sync(ALL_LANES, lane < LEASE_LANE ? is_posted : has_lapsed);
        u32 count = (__ffs(~(votes & votes >> 1 & FIRST_HALVES) & (FIRST_HALVES | 1 << LEASE_LANE)) - 1) / 2;
        u64 from = __shfl_down_sync(ALL_LANES, pair.x, 1);
        if (lane % 2 == 0 && lane / 2 < count) copies[lane / 2] = {(char *)pair.x, (char *)from, (u32)pair.y};
        if (count || votes >> LEASE_LANE & 1) return count;
    }
}

// One warp that ends when a command is there. It goes ahead of a launch of many blocks, so that those need not wait.
extern "C" __global__ void gdrt_gate(PersistentLaunch launch) {
    __shared__ Copy unused[ROUND];
    if (threadIdx.x >= WARP) return;
    if (threadIdx.x == 0) ((volatile Commands *)launch.commands)->started = launch.number;
    await_commands(launch.commands, launch.first_ticket, Wait::AfterCopyOrBeat, now() + launch.lifetime_ns, unused);
}

// What the blocks of the persistent kernel do next.
struct Round {
    Copy copies[ROUND];
    u32 count, blocks;
};

// For the first warp of the first block: takes the next round from the host, and passes it on if it is long.
__device__ void lead(PersistentLaunch launch, u64 ticket, u64 end, u64 &signal, Round &round) {
    volatile Broadcast *broadcast = launch.broadcast;
    bool is_alone = gridDim.x == 1, is_first = ticket == launch.first_ticket;
    Wait wait = is_alone ? Wait::AfterCopyOrBeat : is_first ? Wait::Never : Wait::AfterCopy;
    bool is_over = __any_sync(ALL_LANES, !is_first && now() > end);
    u32 count = is_over ? 0 : await_commands(launch.commands, ticket, wait, end, round.copies);
    __syncwarp();
    u32 len = 0, blocks = 1;
    for (u32 i = 0; i < count && !is_alone; i++) len += round.copies[i].len & ~OFF_GPU;
    if (len > SOLO_LIMIT) {
        if (threadIdx.x < count) {
            Copy mine = round.copies[threadIdx.x];
            volatile Copy &shared = broadcast->copies[threadIdx.x];
            shared.to = mine.to, shared.from = mine.from, shared.len = mine.len;
        }
        if (threadIdx.x == 0) broadcast->arrivals = 0, blocks = broadcast->begun;
        __threadfence();
        __syncwarp();
    }
    if (threadIdx.x) return;
    if (blocks > 1 || (count == 0 && !is_alone)) {
        signal = ((signal >> 16) + 1) << 16 | count << 8 | blocks;
        broadcast->signal = signal;
    }
    round.count = count, round.blocks = blocks;
}

// For the first warp of any other block: waits for a round that it has a share in, or for the exit.
__device__ void follow(volatile Broadcast *broadcast, u32 block, u64 &signal, Round &round) {
    if (threadIdx.x == 0) {
        u64 seen = signal;
        do {
            signal = broadcast->signal;
            round.count = signal >> 8 & 0xff, round.blocks = signal & 0xff;
        } while (signal == seen || (round.count && round.blocks <= block));
        __threadfence();
    }
    __syncwarp();
    if (threadIdx.x < round.count) {
        volatile Copy &shared = broadcast->copies[threadIdx.x];
        round.copies[threadIdx.x] = {shared.to, shared.from, shared.len};
    }
}

// A small or busy GPU may have no room for some blocks until others end. So blocks are numbered as they begin, and a
// round is shared only among those that have.
extern "C" __global__ void gdrt_persistent(PersistentLaunch launch) {
    __shared__ Round round;
    __shared__ u32 block;
    volatile Commands *commands = launch.commands;
    bool is_leader = threadIdx.x == 0;
    if (is_leader) block = gridDim.x == 1 ? 0 : atomicAdd(&launch.broadcast->begun, 1);
    __syncthreads();
    if (is_leader && block == 0) commands->started = launch.number, commands->running = launch.number;
    u64 end = now() + launch.lifetime_ns, signal = 0, ticket = launch.first_ticket;
    for (;;) {
        if (threadIdx.x < WARP) {
            if (block == 0) lead(launch, ticket, end, signal, round);
            else follow(launch.broadcast, block, signal, round);
        }
        __syncthreads();
        u32 count = round.count, blocks = round.blocks;
        if (count == 0) break;
        // The warps are dealt out to the copies in turn.
        u32 warps = blocks * blockDim.x / WARP, warp = (block * blockDim.x + threadIdx.x) / WARP, index = warp % count;
        Copy mine = round.copies[index];
        bool is_off_gpu = mine.len & OFF_GPU;
        mine.len &= ~OFF_GPU;
        copy(mine, warp / count * WARP + threadIdx.x % WARP, (warps - index + count - 1) / count * WARP);
        is_off_gpu = __syncthreads_or(is_off_gpu);
        ticket += count;
        if (!is_leader) continue;
        if (is_off_gpu) __threadfence_system();
        else __threadfence();
        if (block != 0) {
            atomicAdd(&launch.broadcast->arrivals, 1);
            continue;
        }
        if (blocks > 1) {
            while (((volatile Broadcast *)launch.broadcast)->arrivals != blocks - 1) {}
            __threadfence();
        }
        commands->done = ticket - 1;
    }
    if (!is_leader) return;
    if (block == 0) {
        __threadfence_system();
        commands->exited = launch.number;
    }
    if (gridDim.x > 1) {
        __threadfence();
        if (atomicInc(&launch.broadcast->ended, gridDim.x - 1) == gridDim.x - 1) launch.broadcast->begun = 0, launch.broadcast->signal = 0;
    }
}

struct StepBatch {
    Step rows[8];
    u32 phases;
};

// Looks after each 128 KiB of a block whether the mailbox has been released, and then leaves the rest.
__device__ void copy_until_released(Copy all, volatile Control *control) {
    u64 round = (u64)gridDim.x << 17;
    for (u64 at = 0; at < all.len && !__syncthreads_or(threadIdx.x == 0 && control->released); at += round)
        copy_by_row({all.to + at, all.from + at, min(round, all.len - at)});
}

__device__ Verdict read_control(Step step) {
    volatile Control *control = step.control;
    // A stream of writes to the host holds up the reports of all kernels on this GPU. So the receiver's kernel gets the
    // time of a few copies within it first.
    if (step.flags & STANDBY && step.flags & LOOK) {
        u64 end = now() + step.message.len / 256;
        while (!control->released && now() < end) {}
    }
    Verdict verdict;
    while (!try_admit(step, step.flags & (LOOK | MOVE), verdict)) {}
    return verdict;
}

// Reads of one line of host memory take their turns, a microsecond each. So a launch with LOOK leaves the verdict here for
// the many blocks of the next. A step whose place is taken by another has its blocks read the control after all.
struct Note {
    u64 owner;
    Verdict verdict;
};
constexpr u32 NOTES = 1021;
__device__ Note notes[NOTES];

// The words are in pinned host memory. Only kernels of this GPU write `winner`, so its atomics suffice.
struct Claim {
    volatile u32 *state;
    volatile u64 *may_claim;
    u64 *winner;
    u64 attempt, patience, insists;
};

// Goes ahead of one attempt at a step, and takes its turn away unless it is the winner: the first to bid.
// While it waits for leave to bid, its stream keeps its hardware queue.
extern "C" __global__ void gdrt_claim(const __grid_constant__ Claim claim) {
    if (threadIdx.x) return;
    u64 deadline = now() + claim.patience;
    bool may_claim = *claim.may_claim;
    while (!may_claim && now() < deadline) may_claim = *claim.may_claim;
    u64 bid = may_claim || claim.insists ? claim.attempt : 0, found = atomicCAS(claim.winner, 0, bid);
    if ((found ? found : bid) != claim.attempt) *claim.state = 0;
    __threadfence_system();
}

// A step of a mailbox for each row of the grid. Messages for several blocks take a launch for each of ADMIT, MOVE and
// PUBLISH.
extern "C" __global__ void gdrt_step(const __grid_constant__ StepBatch all) {
    Step step = all.rows[blockIdx.y];
    step.flags |= all.phases;
    __shared__ Verdict verdict;
    u32 side = step.flags & SENDING;
    volatile Control *control = step.control;
    ulonglong2 record;
    if (threadIdx.x == 0) {
        u64 owner = (u64)step.control | side;
        Note &note = notes[owner % NOTES];
        bool has_note = step.flags & HAS_LOOKED && __ldcv(&note.owner) == owner;
        if (step.flags & PUBLISH) record = load_record(step);
        verdict = has_note && step.flags & MOVE ? note.verdict : read_control(step);
        if (step.flags & LOOK) {
            u64 found = atomicCAS(&note.owner, 0, owner);
            if (found == 0 || found == owner) note.verdict = verdict;
        }
        if (has_note && step.flags & PUBLISH) {
            atomicExch(&note.owner, 0);
            __threadfence();
        }
        if (!verdict.admitted && step.flags & ADMIT) mark_missed(step);
    }
    __syncthreads();
    if (!verdict.admitted) return;
    Copy message = {step.message.to, verdict.from, verdict.len};
    if (step.flags & MOVE && step.flags & STANDBY) copy_until_released(message, control);
    else if (step.flags & MOVE) copy_by_row(message);
    __syncthreads();
    if (threadIdx.x == 0 && step.flags & PUBLISH) publish(step, record);
}
