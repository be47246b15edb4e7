// Solves Laplace's equation on the GPUs of a job: gdrt run -n 4 ./jacobi [SIDE [STEPS [MODE]]]
//
// Each rank has a strip of the grid's rows, and swaps edge rows with its neighbours at every step, from device memory
// to device memory. At the end rank 0 solves the whole grid alone, and the answers must agree to the bit.
//
// MODE is plain (sends and receives), stream (channels, so that the host waits only at the end) or graph (two steps of
// those, captured once and replayed).
#define _POSIX_C_SOURCE 200809L
#include <time.h>

#include "driver.h"
#include "must.h"

__asm__(".pushsection .rodata\n"
        "jacobi_ptx: .incbin \"../kernels/jacobi.ptx\"\n"
        ".byte 0\n"
        ".popsection");
extern const char jacobi_ptx[] __attribute__((visibility("hidden")));

enum { ANSWER, HALO, MAX_SIDE = 32768, THREADS = 256 };
enum mode { PLAIN, STREAM, GRAPH, MODES };
static const char *const MODE_NAMES[] = {"plain", "stream", "graph"};

static void *stream, *kernel;

// Some rows of the grid, with a halo row above and below. Where there is no neighbour, the halo is the boundary.
struct strip {
    size_t rows, columns;
    double *current, *next;
};

static void fail(const char *why) {
    fprintf(stderr, "jacobi: %s\n", why);
    exit(1);
}

static double *host_values(size_t count) {
    double *values = malloc(count * sizeof *values);
    if (!values) fail("out of host memory; try a smaller SIDE");
    return values;
}

static void copy(double *to, const double *from, size_t count) {
    CU(cuMemcpyAsync(to, from, count * sizeof *to, stream));
    CU(cuStreamSynchronize(stream));
}

// Rough everywhere, so that a halo which is late or lost changes the answer.
static double initial_value(uint64_t at) {
    return (double)(at * 0x9e3779b97f4a7c15u >> 40) / (1 << 24);
}

static struct strip make_strip(size_t first_row, size_t rows, size_t columns) {
    size_t count = (rows + 2) * columns;
    double *initial = host_values(count);
    for (size_t at = 0; at < count; at++) initial[at] = initial_value(first_row * columns + at);
    void *arrays[2];
    for (int which = 0; which < 2; which++) {
        CU(cuMemAlloc(&arrays[which], count * sizeof *initial));
        copy(arrays[which], initial, count);
    }
    free(initial);
    return (struct strip){rows, columns, arrays[0], arrays[1]};
}

static void free_strip(gdrt_context *context, struct strip *strip) {
    double *arrays[] = {strip->current, strip->next};
    for (int which = 0; which < 2; which++) {
        MUST(gdrt_release(context, arrays[which], (strip->rows + 2) * strip->columns * sizeof(double)));
        CU(cuMemFree(arrays[which]));
    }
}

static void step(struct strip *strip) {
    void *parameters[] = {&strip->next, &strip->current, &strip->rows, &strip->columns};
    unsigned blocks = (unsigned)((strip->rows * strip->columns + THREADS - 1) / THREADS);
    CU(cuLaunchKernel(kernel, blocks, 1, 1, THREADS, 1, 1, 0, stream, parameters, NULL));
    double *written = strip->next;
    strip->next = strip->current;
    strip->current = written;
}

// Side 0 is towards the rank above, and side 1 towards the rank below.
static double *edge(const struct strip *strip, double *array, int side) {
    return array + (side ? strip->rows : 1) * strip->columns;
}

static double *halo(const struct strip *strip, double *array, int side) {
    return array + (side ? strip->rows + 1 : 0) * strip->columns;
}

// The library orders the sends after the kernel, on the stream that the options name. The receives need no ordering:
// the kernel that read these halos had ended before the last step's sends did.
static void exchange(struct strip *strip, gdrt_endpoint *const neighbours[2], gdrt_transfer *report) {
    gdrt_options options = GDRT_INIT(gdrt_options);
    options.flags = GDRT_OPTION_STREAM;
    options.stream = stream;
    size_t len = strip->columns * sizeof(double);
    gdrt_request requests[4] = {GDRT_REQUEST_NULL};
    gdrt_transfer reports[4] = {GDRT_INIT(gdrt_transfer)};
    for (int side = 0; side < 2; side++) {
        if (!neighbours[side]) continue;
        MUST(gdrt_irecv(neighbours[side], halo(strip, strip->current, side), len, HALO, NULL, &requests[side]));
        MUST(gdrt_isend(neighbours[side], edge(strip, strip->current, side), len, HALO, &options, &requests[2 + side]));
    }
    MUST(gdrt_wait_all(requests, 4, reports));
    *report = reports[1];
}

// Four for even steps and four for odd ones, since a channel has one buffer.
enum { CHANNELS = 8 };

static void open_channels(const struct strip *strip, gdrt_endpoint *const neighbours[2], gdrt_channel *channels,
                          gdrt_transfer *report) {
    size_t len = strip->columns * sizeof(double);
    for (int odd = 0; odd < 2; odd++) {
        double *array = odd ? strip->current : strip->next;
        for (int side = 0; side < 2; side++) {
            if (!neighbours[side]) continue;
            gdrt_channel *send = &channels[4 * odd + side], *receive = send + 2;
            MUST(gdrt_send_channel(neighbours[side], edge(strip, array, side), len, HALO + odd, NULL, send));
            MUST(gdrt_recv_channel(neighbours[side], halo(strip, array, side), len, HALO + odd, NULL, receive));
        }
    }
    // All are open before any is waited for, so the ranks' orders need not agree.
    for (int at = 0; at < CHANNELS; at++) {
        if (channels[at]) MUST(gdrt_channel_matched(channels[at], report));
    }
}

static void enqueue_two_steps(struct strip *strip, const gdrt_channel *channels) {
    for (int at = 0; at < CHANNELS; at += 4) {
        step(strip);
        MUST(gdrt_channel_start_all(channels + at, 4, stream));
    }
}

static double microseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec * 1e6 + (double)now.tv_nsec / 1e3;
}

// Returns the microseconds of a step, and reports on the halos from below.
static double solve(gdrt_world *world, struct strip *strip, gdrt_endpoint *const neighbours[2], size_t steps,
                    enum mode mode, gdrt_transfer *report) {
    gdrt_channel channels[CHANNELS] = {GDRT_CHANNEL_NULL};
    void *graph = NULL;
    if (mode != PLAIN) open_channels(strip, neighbours, channels, report);
    if (mode == GRAPH) {
        begin_capture(stream);
        enqueue_two_steps(strip, channels);
        graph = end_capture(stream);
    }

    MUST(gdrt_world_barrier(world));
    double start = microseconds();
    for (size_t done = 0; done < steps; done += mode == PLAIN ? 1 : 2) {
        if (mode == GRAPH) {
            CU(cuGraphLaunch(graph, stream));
        } else if (mode == STREAM) {
            enqueue_two_steps(strip, channels);
        } else {
            step(strip);
            exchange(strip, neighbours, report);
        }
    }
    CU(cuStreamSynchronize(stream));
    MUST(gdrt_world_barrier(world));
    double each = (microseconds() - start) / (double)steps;

    if (graph) CU(cuGraphExecDestroy(graph));
    for (int at = 0; at < CHANNELS; at++) {
        // The stream also goes on if a peer dies, so only the channels can tell that every halo came.
        if (channels[at]) MUST(gdrt_channel_check(channels[at], NULL));
        MUST(gdrt_channel_destroy(&channels[at]));
    }
    return each;
}

static size_t first_row(gdrt_world *world, int rank, size_t side) {
    return (size_t)rank * side / (size_t)gdrt_world_size(world);
}

// Gathers the other ranks' strips straight from their GPUs, and compares all with a run on one rank.
static void check(gdrt_context *context, gdrt_world *world, const struct strip *own, size_t steps) {
    size_t side = own->columns, count = side * side;
    double *answer = host_values(count), *expected = host_values(count);
    copy(answer, own->current + side, own->rows * side);
    for (int rank = 1; rank < gdrt_world_size(world); rank++) {
        gdrt_endpoint *peer;
        size_t start = first_row(world, rank, side) * side, end = first_row(world, rank + 1, side) * side;
        MUST(gdrt_world_endpoint(world, rank, &peer));
        MUST(gdrt_recv(peer, answer + start, (end - start) * sizeof *answer, ANSWER, NULL, NULL));
    }

    struct strip whole = make_strip(0, side, side);
    for (size_t done = 0; done < steps; done++) step(&whole);
    copy(expected, whole.current + side, count);
    if (expected[1] == initial_value(side + 1)) fail("the kernel changed nothing");
    if (memcmp(answer, expected, count * sizeof *answer) != 0) fail("the answer differs from the one-rank run");
    printf("all %zu values match the one-rank run\n", count);
    free_strip(context, &whole);
    free(answer);
    free(expected);
}

static size_t argument(int argc, char **argv, int position, size_t fallback) {
    if (position >= argc) return fallback;
    char *end;
    long value = strtol(argv[position], &end, 10);
    if (*end || value < 1) fail("usage: jacobi [SIDE [STEPS [MODE]]], the first two whole numbers from 1");
    return (size_t)value;
}

static enum mode mode_named(const char *name) {
    int mode = PLAIN;
    while (mode < MODES && strcmp(name, MODE_NAMES[mode]) != 0) mode++;
    if (mode == MODES) fail("MODE is plain, stream or graph");
    return (enum mode)mode;
}

int main(int argc, char **argv) {
    size_t side = argument(argc, argv, 1, 1024), steps = argument(argc, argv, 2, 200);
    enum mode mode = mode_named(argc > 3 ? argv[3] : "plain");
    if (mode != PLAIN && steps % 2 == 1) fail("STEPS must be even in this mode");
    gdrt_context *context;
    gdrt_world *world;
    MUST(gdrt_context_create(NULL, &context));
    MUST(gdrt_world_join(context, &world));
    int rank = gdrt_world_rank(world), size = gdrt_world_size(world);
    if (side < 3 || side > MAX_SIDE || side < (size_t)size) fail("SIDE must be from 3 to 32768, with a row a rank");

    void *module;
    int gpu = use_gpu(gdrt_world_local_rank(world));
    CU(cuStreamCreate(&stream, NON_BLOCKING));
    CU(cuModuleLoadData(&module, jacobi_ptx));
    CU(cuModuleGetFunction(&kernel, module, "jacobi_step"));
    size_t first = first_row(world, rank, side);
    struct strip strip = make_strip(first, first_row(world, rank + 1, side) - first, side);

    gdrt_endpoint *neighbours[2] = {NULL, NULL};
    if (rank > 0) MUST(gdrt_world_endpoint(world, rank - 1, &neighbours[0]));
    if (rank + 1 < size) MUST(gdrt_world_endpoint(world, rank + 1, &neighbours[1]));
    for (int which = 0; which < 2; which++) {
        if (neighbours[which]) MUST(gdrt_warm_up(neighbours[which], gpu));
    }

    gdrt_transfer halos = GDRT_INIT(gdrt_transfer);
    double each = solve(world, &strip, neighbours, steps, mode, &halos);
    if (rank == 0) {
        printf("%zu x %zu on %d ranks, %zu steps, %s: %.1f us a step; halo: %zu bytes by %s over %s\n", side, side,
               size, steps, MODE_NAMES[mode], each, halos.len, gdrt_path_name(halos.path), gdrt_link_name(halos.link));
        check(context, world, &strip, steps);
    } else {
        gdrt_endpoint *root;
        MUST(gdrt_world_endpoint(world, 0, &root));
        MUST(gdrt_send(root, strip.current + side, strip.rows * side * sizeof(double), ANSWER, NULL, NULL));
    }
    free_strip(context, &strip);
    MUST(gdrt_world_barrier(world));
    gdrt_context_destroy(context);
    return 0;
}
