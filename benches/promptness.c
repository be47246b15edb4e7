// How long a device synchronise and a cuMemFree take straight after a run of messages: gdrt run -n 2 promptness
//
// Both wait for the library's resident kernel. Run it again with GDRT_RESIDENT_TIME=0 to see what that adds.
#include <time.h>

#include "driver.h"
#include "must.h"

enum { BYTES = 4096, SAMPLES = 100 };

static double now_us(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec * 1e6 + (double)time.tv_nsec / 1e3;
}

static int by_value(const void *one, const void *other) {
    return (*(const double *)one > *(const double *)other) - (*(const double *)one < *(const double *)other);
}

static void exchange(gdrt_endpoint *peer, int rank, void *buffer, int round_trips) {
    for (int message = 0; message < 2 * round_trips; message++) {
        if (message % 2 == rank) MUST(gdrt_send(peer, buffer, BYTES, 0, NULL, NULL));
        else MUST(gdrt_recv(peer, buffer, BYTES, 0, NULL, NULL));
    }
}

int main(void) {
    gdrt_context *context;
    gdrt_world *world;
    gdrt_endpoint *peer;
    void *buffer, *spare;
    int gpu = use_gpu(0);
    MUST(gdrt_context_create(NULL, &context));
    MUST(gdrt_world_join(context, &world));
    int rank = gdrt_world_rank(world);
    if (gdrt_world_size(world) != 2) return fputs("this needs 2 ranks\n", stderr), 2;
    MUST(gdrt_world_endpoint(world, !rank, &peer));
    MUST(gdrt_warm_up(peer, gpu));
    CU(cuMemAlloc(&buffer, BYTES));

    for (int round_trips = 2; round_trips <= 200; round_trips *= 10) {
        for (int frees = 0; frees < 2; frees++) {
            double times[SAMPLES];
            for (int sample = 0; sample < SAMPLES; sample++) {
                if (frees) CU(cuMemAlloc(&spare, BYTES));
                exchange(peer, rank, buffer, round_trips);
                double start = now_us();
                CU(frees ? cuMemFree(spare) : cuCtxSynchronize());
                times[sample] = now_us() - start;
            }
            qsort(times, SAMPLES, sizeof *times, by_value);
            printf("rank %d, %-11s after %3d round trips: median %5.1f us, longest %6.1f us\n", rank,
                   frees ? "free" : "synchronise", round_trips, times[SAMPLES / 2], times[SAMPLES - 1]);
        }
    }
    MUST(gdrt_world_barrier(world));
    gdrt_context_destroy(context);
    return 0;
}
