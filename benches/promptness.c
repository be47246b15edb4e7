// How long the persistent kernel holds up what has to wait for it: gdrt run -n 2 promptness
//
// It times a device synchronise, a cuMemFree and a kernel that fills the GPU: straight after a run of messages, and while
// another thread waits for one. Run it again with GDRT_RESIDENT_TIME=0 to see what the persistent kernel adds.
#include <pthread.h>
#include <time.h>
#include <unistd.h>

#include "driver.h"
#include "must.h"

enum { SHORT = 4096, LONG = 4 << 20, SAMPLES = 100, THREADS = 1024, MULTIPROCESSOR_COUNT = 16 };
enum { SYNCHRONISE, FREE, FILL, ACTIONS };
static const char *const NAMES[ACTIONS] = {"synchronise", "free", "full kernel"};

// Each block waits until all have begun, as in a cooperative launch.
static const char FILL_PTX[] = ".version 7.0\n.target sm_70\n.address_size 64\n"
                               ".entry fill(.param .u64 counter, .param .u32 goal) {\n"
                               ".reg .u64 at; .reg .u32 seen, all, thread; .reg .pred skips, waits;\n"
                               "ld.param.u64 at, [counter]; ld.param.u32 all, [goal];\n"
                               "mov.u32 thread, %tid.x; setp.ne.u32 skips, thread, 0; @skips bra END;\n"
                               "atom.global.add.u32 seen, [at], 1;\n"
                               "LOOK: ld.volatile.global.u32 seen, [at]; setp.lt.u32 waits, seen, all; @waits bra LOOK;\n"
                               "END: bar.sync 0; ret; }";

static gdrt_endpoint *peer;
static void *buffer, *counter, *fill, *stream;
static int rank, blocks;

static double now_us(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec * 1e6 + (double)time.tv_nsec / 1e3;
}

static int by_value(const void *one, const void *other) {
    return (*(const double *)one > *(const double *)other) - (*(const double *)one < *(const double *)other);
}

static void exchange(size_t bytes, int round_trips) {
    for (int message = 0; message < 2 * round_trips; message++) {
        if (message % 2 == rank) MUST(gdrt_send(peer, buffer, bytes, 0, NULL, NULL));
        else MUST(gdrt_recv(peer, buffer, bytes, 0, NULL, NULL));
    }
}

static void *receive(void *bytes) {
    MUST(gdrt_recv(peer, buffer, *(size_t *)bytes, 0, NULL, NULL));
    return NULL;
}

static double time_action(int action, void *spare) {
    static unsigned goal;
    double start = now_us();
    if (action == FILL) {
        goal += blocks;
        CU(cuLaunchKernel(fill, blocks, 1, 1, THREADS, 1, 1, 0, stream, (void *[]){&counter, &goal}, NULL));
        CU(cuStreamSynchronize(stream));
    } else {
        CU(action == FREE ? cuMemFree(spare) : cuCtxSynchronize());
    }
    return now_us() - start;
}

// Rank 1 does the action, while rank 0 waits for a word from it in host memory.
static double sample(int action, size_t bytes, int round_trips, int is_beside_receive) {
    void *spare = NULL;
    char word = 0;
    if (rank == 1 && action == FREE) CU(cuMemAlloc(&spare, SHORT));
    exchange(bytes, round_trips);
    if (rank == 0) {
        MUST(gdrt_recv(peer, &word, 1, 1, NULL, NULL));
        if (is_beside_receive) MUST(gdrt_send(peer, buffer, bytes, 0, NULL, NULL));
        return 0;
    }
    pthread_t receiver;
    if (is_beside_receive) {
        if (pthread_create(&receiver, NULL, receive, &bytes) != 0) exit(1);
        usleep(200 + rand() % 500);
    }
    double time = time_action(action, spare);
    MUST(gdrt_send(peer, &word, 1, 1, NULL, NULL));
    if (is_beside_receive) pthread_join(receiver, NULL);
    return time;
}

static void measure(size_t bytes, int round_trips, int is_beside_receive) {
    for (int action = 0; action < ACTIONS; action++) {
        double times[SAMPLES];
        for (int i = 0; i < SAMPLES; i++) times[i] = sample(action, bytes, round_trips, is_beside_receive);
        qsort(times, SAMPLES, sizeof *times, by_value);
        if (rank == 0) continue;
        printf("%-11s after %3d round trips of %7zu bytes%s: median %5.1f us, longest %6.1f us\n", NAMES[action],
               round_trips, bytes, is_beside_receive ? ", beside a receive" : "", times[SAMPLES / 2], times[SAMPLES - 1]);
    }
}

// The kernel gets as many blocks as the GPU has room for.
static void prepare_fill(int gpu) {
    int (*get_attribute)(int *, int, int), (*get_occupancy)(int *, void *, int, size_t), each;
    void *library = dlopen("libcuda.so.1", RTLD_NOW), *module;
    load_call(library, "cuDeviceGetAttribute", &get_attribute);
    load_call(library, "cuOccupancyMaxActiveBlocksPerMultiprocessor", &get_occupancy);
    CU(cuModuleLoadData(&module, FILL_PTX));
    CU(cuModuleGetFunction(&fill, module, "fill"));
    CU(get_attribute(&blocks, MULTIPROCESSOR_COUNT, gpu));
    CU(get_occupancy(&each, fill, THREADS, 0));
    blocks *= each;
    CU(cuStreamCreate(&stream, NON_BLOCKING));
    CU(cuMemAlloc(&counter, sizeof(unsigned)));
    CU(cuMemcpy(counter, &(unsigned){0}, sizeof(unsigned)));
}

int main(void) {
    gdrt_context *context;
    gdrt_world *world;
    int gpu = use_gpu(0);
    MUST(gdrt_context_create(NULL, &context));
    MUST(gdrt_world_join(context, &world));
    rank = gdrt_world_rank(world);
    if (gdrt_world_size(world) != 2) return fputs("this needs 2 ranks\n", stderr), 2;
    MUST(gdrt_world_endpoint(world, !rank, &peer));
    MUST(gdrt_warm_up(peer, gpu));
    CU(cuMemAlloc(&buffer, LONG));
    prepare_fill(gpu);

    for (size_t bytes = SHORT; bytes <= LONG; bytes *= LONG / SHORT) {
        measure(bytes, 2, 0);
        measure(bytes, 50, 0);
        measure(bytes, 2, 1);
    }
    MUST(gdrt_world_barrier(world));
    gdrt_context_destroy(context);
    return 0;
}
