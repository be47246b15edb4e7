// A sum of floats in device memory over all ranks. It prints the time of a call.
//
//   gdrt run -n RANKS all_reduce SIZES REPEATS MS
//
// SIZES is a list of byte counts. Built with -DWITH_MPI, the same calls run on a CUDA-aware MPI.
#define PROGRAM "all_reduce"
#include "ranks.h"

enum { MIN_CALLS = 3, MAX_CALLS = 10000, MAX_REPEATS = 100, MAX_BYTES = 256 << 20 };

static void sum(const float *input, float *output, size_t count) {
#ifdef WITH_MPI
    MPI_Allreduce(input, output, count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
#else
    MUST(gdrt_world_all_reduce(world, input, output, count, GDRT_TYPE_FLOAT, GDRT_OP_SUM, NULL));
#endif
}

static double timed_call(const float *input, float *output, size_t count) {
    double start = now();
    sum(input, output, count);
    return now() - start;
}

static double median_call(const float *input, float *output, size_t count, int calls) {
    static double times[MAX_CALLS];
    for (int i = 0; i < calls; i++) times[i] = timed_call(input, output, count);
    qsort(times, calls, sizeof *times, by_value);
    return times[calls / 2];
}

// Whole numbers, whose sum is exact in any order.
static float pattern(int round, size_t at) {
    return (at + 1 + ((uint64_t)round << 40)) * 0x9e3779b97f4a7c15u >> 52;
}

// Sums fresh contents, which no earlier call's result matches.
static void check(float *input, float *output, size_t count, int round) {
    float *host = malloc(count * sizeof *host);
    if (!host) fail("out of memory");
    for (size_t at = 0; at < count; at++) host[at] = (rank + 1) * pattern(round, at);
    CU(cuMemcpy(input, host, count * sizeof *host));
    CU(cuCtxSynchronize());
    sum(input, output, count);
    CU(cuMemcpy(host, output, count * sizeof *host));
    for (size_t at = 0; at < count; at++) {
        if (host[at] != ranks * (ranks + 1) / 2 * pattern(round, at)) fail("wrong data");
    }
    free(host);
}

int main(int argc, char **argv) {
    if (argc != 4) fail("usage: all_reduce SIZES REPEATS MS");
    int repeats = atoi(argv[2]);
    double seconds = atoi(argv[3]) / 1e3, medians[MAX_REPEATS];
    if (repeats < 1 || repeats > MAX_REPEATS || seconds <= 0) fail("REPEATS is from 1 to 100, and MS from 1");
    join();
    if (ranks < 2 || ranks > MAX_RANKS) fail("the job must have 2 to 64 ranks");
    for (char *list = argv[1], *size; (size = strsep(&list, ","));) {
        char *end;
        size_t bytes = strtoul(size, &end, 10), count = bytes / sizeof(float);
        if (*end || !bytes || bytes % sizeof(float) || bytes > MAX_BYTES) fail("a size is a multiple of 4, up to 256 MiB");
        // They are never freed, as a solver's are not.
        void *input, *output;
        CU(cuMemAlloc(&input, bytes));
        CU(cuMemAlloc(&output, bytes));
        check(input, output, count, 0);
        double fit = seconds / median_call(input, output, count, MIN_CALLS);
        int calls = broadcast(fit < MIN_CALLS ? MIN_CALLS : fit > MAX_CALLS ? MAX_CALLS : fit);
        for (int repeat = 0; repeat < repeats; repeat++) medians[repeat] = median_call(input, output, count, calls);
        check(input, output, count, 1);
        // No row is printed until every rank has checked its data.
        broadcast(0);
        for (int repeat = 0; repeat < repeats && rank == 0; repeat++) {
            printf("{\"bytes\":%zu,\"all_reduce_us\":%g}\n", bytes, medians[repeat] * 1e6);
        }
        fflush(stdout);
    }
    leave();
    return 0;
}
