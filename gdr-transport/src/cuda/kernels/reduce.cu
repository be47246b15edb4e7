// The reduction of the collectives. `reduce.rs` mirrors the struct, and `collective/reduce.rs` gives the same bits on the
// host: ranks are taken in order, 16-bit floats are combined as floats and rounded once, and there is one NaN.

typedef unsigned long long u64;

enum Op { SUM, PRODUCT, MIN, MAX, AVERAGE };
// Up to `U64`, the lowest bit says unsigned, and the others give the size.
enum DataType { U64 = 7, F16, BF16, F32, F64 };

struct Reduction {
    const char *own;
    // Each other rank's elements, `stride` bytes apart.
    const char *slots;
    u64 stride;
    // The second may be null.
    char *targets[2];
    u64 count;
    unsigned rank, ranks, data_type, op;

    __device__ const char *source(unsigned of) const { return of == rank ? own : slots + of * stride; }
};

struct Half {
    unsigned short bits;
};

struct Bfloat {
    unsigned short bits;
};

__device__ float widen(Half it) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(it.bits));
    return wide;
}

__device__ float widen(Bfloat it) { return __uint_as_float((unsigned)it.bits << 16); }
__device__ float widen(float it) { return it; }
__device__ double widen(double it) { return it; }

__device__ void narrow(Half &it, float wide) {
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(it.bits) : "f"(wide));
    if (wide != wide) it.bits = 0x7e00;
}

__device__ void narrow(Bfloat &it, float wide) {
    unsigned bits = __float_as_uint(wide);
    it.bits = wide != wide ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

__device__ void narrow(float &it, float wide) { it = __uint_as_float(wide != wide ? 0x7fc00000u : __float_as_uint(wide)); }

__device__ void narrow(double &it, double wide) {
    it = __longlong_as_double(wide != wide ? 0x7ff8000000000000ll : __double_as_longlong(wide));
}

// What a thread loads at once.
template <typename T, int N> struct alignas(sizeof(T) * N) Lanes {
    T of[N];
};

// Reduces the `N` elements from the `at`th.
template <typename T, int N> __device__ void reduce_floats(const Reduction &it, u64 at) {
    decltype(widen(T())) values[N];
    Lanes<T, N> lanes = *(const Lanes<T, N> *)(it.source(0) + at * sizeof(T));
    for (int lane = 0; lane < N; lane++) values[lane] = widen(lanes.of[lane]);
#pragma unroll 1
    for (unsigned rank = 1; rank < it.ranks; rank++) {
        lanes = *(const Lanes<T, N> *)(it.source(rank) + at * sizeof(T));
        if (it.op == SUM || it.op == AVERAGE) {
            for (int lane = 0; lane < N; lane++) values[lane] += widen(lanes.of[lane]);
        } else if (it.op == PRODUCT) {
            for (int lane = 0; lane < N; lane++) values[lane] *= widen(lanes.of[lane]);
        } else {
            for (int lane = 0; lane < N; lane++) {
                auto next = widen(lanes.of[lane]);
                if ((it.op == MIN ? next < values[lane] : next > values[lane]) | (next != next)) values[lane] = next;
            }
        }
    }
    if (it.op == AVERAGE) {
        for (int lane = 0; lane < N; lane++) values[lane] /= it.ranks;
    }
    for (int lane = 0; lane < N; lane++) narrow(lanes.of[lane], values[lane]);
    *(Lanes<T, N> *)(it.targets[0] + at * sizeof(T)) = lanes;
    if (it.targets[1]) *(Lanes<T, N> *)(it.targets[1] + at * sizeof(T)) = lanes;
}

template <typename T> __device__ void floats(const Reduction &it, u64 thread, u64 threads) {
    const int N = 16 / sizeof(T);
    bool is_aligned = ((u64)it.own | (u64)it.slots | it.stride | (u64)it.targets[0] | (u64)it.targets[1]) % 16 == 0;
    u64 in_lanes = is_aligned ? it.count / N * N : 0;
#pragma unroll 1
    for (u64 at = thread * N; at < in_lanes; at += threads * N) reduce_floats<T, N>(it, at);
#pragma unroll 1
    for (u64 at = in_lanes + thread; at < it.count; at += threads) reduce_floats<T, 1>(it, at);
}

__device__ u64 load(const char *from, unsigned size) {
    if (size == 1) return *(const unsigned char *)from;
    if (size == 2) return *(const unsigned short *)from;
    return size == 4 ? *(const unsigned *)from : *(const u64 *)from;
}

__device__ void store(char *to, unsigned size, u64 value) {
    if (size == 1) *(unsigned char *)to = value;
    else if (size == 2) *(unsigned short *)to = value;
    else if (size == 4) *(unsigned *)to = value;
    else *(u64 *)to = value;
}

// One routine serves all integers, which keeps the module quick to load.
__device__ void integers(const Reduction &it, u64 thread, u64 threads) {
    unsigned size = 1 << (it.data_type >> 1);
    // Flipping the sign bit adds half the range, after which signed values compare and average as unsigned ones.
    u64 bias = it.data_type & 1 || it.op == SUM || it.op == PRODUCT ? 0 : 1ull << (8 * size - 1);
#pragma unroll 1
    for (u64 at = thread * size; at < it.count * size; at += threads * size) {
        u64 value = it.op == PRODUCT ? 1 : it.op == MIN ? ~0ull : 0, remainder = 0;
#pragma unroll 1
        for (unsigned rank = 0; rank < it.ranks; rank++) {
            u64 next = load(it.source(rank) + at, size) ^ bias;
            if (it.op == SUM) value += next;
            else if (it.op == PRODUCT) value *= next;
            else if (it.op == MIN) value = min(value, next);
            else if (it.op == MAX) value = max(value, next);
            else value += next / it.ranks, remainder += next % it.ranks;
        }
        if (it.op == AVERAGE) {
            value += remainder / it.ranks;
            // A negative average has been rounded away from zero.
            value += value < bias && remainder % it.ranks != 0;
        }
        store(it.targets[0] + at, size, value ^ bias);
        if (it.targets[1]) store(it.targets[1] + at, size, value ^ bias);
    }
}

extern "C" __global__ void gdrt_reduce(const Reduction it) {
    u64 thread = (u64)blockIdx.x * blockDim.x + threadIdx.x, threads = (u64)gridDim.x * blockDim.x;
    if (it.data_type <= U64) integers(it, thread, threads);
    else if (it.data_type == F16) floats<Half>(it, thread, threads);
    else if (it.data_type == BF16) floats<Bfloat>(it, thread, threads);
    else if (it.data_type == F32) floats<float>(it, thread, threads);
    else floats<double>(it, thread, threads);
}
