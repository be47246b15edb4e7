// A step of a mailbox, apart from its copy. gpu/mailbox.rs has the protocol.

typedef unsigned int u32;
typedef unsigned long long u64;

constexpr u32 WARP = 32;

// Loads two words in one trip over PCIe.
__device__ __forceinline__ ulonglong2 load_pair(const void *from) {
    ulonglong2 pair;
    asm volatile("ld.volatile.v2.u64 {%0, %1}, [%2];" : "=l"(pair.x), "=l"(pair.y) : "l"(from) : "memory");
    return pair;
}

__device__ __forceinline__ u64 now() {
    u64 nanoseconds;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
    return nanoseconds;
}

struct Copy {
    char *to;
    const char *from;
    u64 len;
};

// In pinned host memory. The arrays are indexed by SENDING.
struct Control {
    u32 state;
    unsigned char released, unused, missed[2];
    u64 len;
    // Steps done, and how many of them had a ticket.
    ulonglong2 records[2];
    // Where a step with REDIRECTABLE finds the message, unless that is in its own room.
    const char *source;
};

enum : u32 { EMPTY = 1, FULL = 2, COUNT_SHIFT = 2 };
enum : u32 { SENDING = 1, ADMIT = 2, MOVE = 4, PUBLISH = 8, SPIN = 16, ONE_GPU = 32, TICKET = 128 };
enum : u32 { REDIRECTABLE = 256, STOPPABLE = 512, STANDBY = 1024, LOOK = 2048, HAS_LOOKED = 4096 };

struct Step {
    Control *control;
    Copy message;
    u32 flags;
};

// What the control says of a step.
struct Verdict {
    const char *from;
    u64 len;
    bool admitted;
};

// Reads the control once. Returns false if the step is to spin, and its turn has yet to come.
__device__ __forceinline__ bool try_admit(const Step &step, bool needs_source, Verdict &verdict) {
    u32 side = step.flags & SENDING;
    ulonglong2 head = load_pair(step.control);
    bool is_our_turn = head.x & (side ? EMPTY : FULL), released = head.x >> 32 & 0xff;
    bool has_missed = head.x >> (48 + 8 * side) & 0xff;
    if (step.flags & SPIN && !is_our_turn && !released) return false;
    const char *source = step.flags & REDIRECTABLE && needs_source ? ((volatile Control *)step.control)->source : nullptr;
    u64 len = step.flags & STOPPABLE && released ? 0 : min(head.y, step.message.len);
    verdict = {source ? source : step.message.from, len, is_our_turn && !has_missed};
    return true;
}

__device__ __forceinline__ ulonglong2 load_record(const Step &step) {
    return load_pair(&step.control->records[step.flags & SENDING]);
}

__device__ __forceinline__ void mark_missed(const Step &step) {
    ((volatile Control *)step.control)->missed[step.flags & SENDING] = 1;
}

// Orders the block's copy, which must lie behind a barrier, before this thread's later stores.
__device__ __forceinline__ void fence_copy(const Step &step) {
    if (step.flags & ONE_GPU) __threadfence();
    else __threadfence_system();
}

// Gives the other side its turn. `record` is this side's from before the step.
__device__ __forceinline__ void publish(const Step &step, ulonglong2 record) {
    fence_copy(step);
    u32 side = step.flags & SENDING;
    u64 steps = record.x + 1, tickets = record.y + (step.flags & TICKET ? 1 : 0);
    ((volatile Control *)step.control)->state = (u32)steps << COUNT_SHIFT | (side ? FULL : EMPTY);
    asm volatile("st.volatile.v2.u64 [%0], {%1, %2};" ::"l"(&step.control->records[side]), "l"(steps), "l"(tickets) : "memory");
}
