// Kernels that write or check the next pattern of a series. Each runs as one block, so that it can count its own runs.
// The patterns are those of pattern.rs. The stand-in driver has a native twin of each kernel, found by name.

using u64 = unsigned long long;

__device__ u64 scramble(u64 value) {
    u64 product = value * 0x9e3779b97f4a7c15;
    return product ^ (product >> 32);
}

__device__ unsigned char pattern(u64 seed, u64 index) {
    return scramble(scramble(scramble(~seed)) + index / 8) >> (index % 8 * 8);
}

__device__ u64 take(volatile u64 *next_seed) {
    u64 seed = *next_seed;
    __syncthreads();
    if (threadIdx.x == 0) *next_seed = seed + 1;
    return seed;
}

extern "C" __global__ void fill_next(u64 *next_seed, u64 *, unsigned char *bytes, u64 len) {
    u64 seed = take(next_seed);
#pragma unroll 1
    for (u64 index = threadIdx.x; index < len; index += blockDim.x) bytes[index] = pattern(seed, index);
}

extern "C" __global__ void check_next(u64 *next_seed, u64 *first_wrong, const unsigned char *bytes, u64 len) {
    u64 seed = take(next_seed);
    bool wrong = false;
#pragma unroll 1
    for (u64 index = threadIdx.x; index < len; index += blockDim.x) wrong |= bytes[index] != pattern(seed, index);
    if (wrong) atomicMin(first_wrong, seed);
}
