// A kernel, and then a message from every rank to every other, as in a solver's step. It prints the time of a step.
//
//   gdrt run -n RANKS exchange SIZES REPEATS MS
//
// SIZES is a list of byte counts. Built with -DWITH_MPI, the same steps run on a CUDA-aware MPI.
#define PROGRAM "exchange"
#include "ranks.h"

// The kernel adds one to each byte that it copies. The assembler finds it from the root of the checkout.
__asm__(".pushsection .rodata\n"
        "relay_ptx: .incbin \"gdr-transport-cli/src/gpu/relay.ptx\"\n"
        ".byte 0\n"
        ".popsection");
extern const char relay_ptx[] __attribute__((visibility("hidden")));

// After an odd number of steps, each slot holds what its peer began with.
enum { STEPS_PER_LAP = 11, MIN_LAPS = 5, MAX_LAPS = 1000, MAX_REPEATS = 100, THREADS = 256 };
enum { MAX_BYTES = 64 << 20 };

static void *relay, *stream;

static double lap(char *out, char *in, size_t bytes) {
    size_t total = ranks * bytes;
    void *parameters[] = {&out, &in, &total};
    double start = now();
    for (int step = 0; step < STEPS_PER_LAP; step++) {
        CU(cuLaunchKernel(relay, (total + THREADS - 1) / THREADS, 1, 1, THREADS, 1, 1, 0, stream, parameters, NULL));
        CU(cuStreamSynchronize(stream));
        exchange(out, in, bytes);
    }
    return now() - start;
}

static double median_lap(char *out, char *in, size_t bytes, double seconds) {
    double times[MAX_LAPS];
    lap(out, in, bytes);
    double fit = seconds / lap(out, in, bytes);
    int laps = broadcast(fit < MIN_LAPS ? MIN_LAPS : fit > MAX_LAPS ? MAX_LAPS : fit);
    for (int i = 0; i < laps; i++) times[i] = lap(out, in, bytes);
    qsort(times, laps, sizeof *times, by_value);
    return times[laps / 2];
}

static unsigned char pattern(int owner, int slot, size_t at) {
    return (at + 1 + ((uint64_t)(owner * MAX_RANKS + slot) << 40)) * 0x9e3779b97f4a7c15u >> 56;
}

// Runs a lap on fresh contents, which shows whether every step had the one before it.
static void check(char *out, char *in, size_t bytes) {
    size_t total = ranks * bytes;
    unsigned char *host = malloc(total);
    if (!host) fail("out of memory");
    for (size_t at = 0; at < total; at++) host[at] = pattern(rank, at / bytes, at % bytes);
    CU(cuMemcpy(in, host, total));
    CU(cuCtxSynchronize());
    lap(out, in, bytes);
    CU(cuMemcpy(host, in, total));
    for (size_t at = 0; at < total; at++) {
        int peer = at / bytes;
        if (peer != rank && host[at] != (unsigned char)(pattern(peer, rank, at % bytes) + STEPS_PER_LAP)) fail("wrong data");
    }
    free(host);
}

int main(int argc, char **argv) {
    if (argc != 4) fail("usage: exchange SIZES REPEATS MS");
    int repeats = atoi(argv[2]);
    double seconds = atoi(argv[3]) / 1e3, laps[MAX_REPEATS];
    if (repeats < 1 || repeats > MAX_REPEATS || seconds <= 0) fail("REPEATS is from 1 to 100, and MS from 1");
    join();
    if (ranks < 2 || ranks > MAX_RANKS) fail("the job must have 2 to 64 ranks");
    void *module;
    CU(cuModuleLoadData(&module, relay_ptx));
    CU(cuModuleGetFunction(&relay, module, "relay"));
    CU(cuStreamCreate(&stream, NON_BLOCKING));
    for (char *list = argv[1], *size; (size = strsep(&list, ","));) {
        char *end;
        size_t bytes = strtoul(size, &end, 10);
        if (*end || !bytes || bytes > MAX_BYTES) fail("a size is from 1 byte to 64 MiB");
        // They are never freed, as a solver's are not.
        void *out, *in;
        CU(cuMemAlloc(&out, ranks * bytes));
        CU(cuMemAlloc(&in, ranks * bytes));
        for (int repeat = 0; repeat < repeats; repeat++) laps[repeat] = median_lap(out, in, bytes, seconds);
        check(out, in, bytes);
        // No row is printed until every rank has checked its data.
        broadcast(0);
        for (int repeat = 0; repeat < repeats && rank == 0; repeat++) {
            printf("{\"bytes\":%zu,\"exchange_us\":%g}\n", bytes, laps[repeat] / STEPS_PER_LAP * 1e6);
        }
        fflush(stdout);
    }
    leave();
    return 0;
}
