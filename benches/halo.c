// The exchange of the six faces of a periodic grid of doubles. It prints the time of one: blocking, queued on a stream,
// and in a graph.
//
//   gdrt run -n RANKS halo SIZES REPEATS MS
//
// SIZES is a list of a face's byte counts, such as 131072 for a grid of 128³. RANKS is 2, 4 or 8, and every face leads to
// another rank. Built with -DWITH_MPI, one kernel packs all faces and one unpacks them, around a CUDA-aware MPI.
#define PROGRAM "halo"
#include "ranks.h"

enum { FACES = 6, STEPS_PER_LAP = 20, MIN_LAPS = 5, MAX_LAPS = 1000, MAX_REPEATS = 100, MAX_SIDE = 512 };
enum mode { BLOCKING, STREAM, GRAPH };

static void *stream;

// `n` is the side without the halo.
struct grid {
    unsigned n;
    size_t len;
    double *values;
    void *state[2];
};

// Faces 0 and 1 are the lower and the upper one of the first axis.
static int neighbour(int face) {
    int axes = ranks == 8 ? 3 : ranks / 2;
    return rank ^ 1 << face / 2 % axes;
}

#ifdef WITH_MPI
// The assembler finds it from the root of the checkout.
__asm__(".pushsection .rodata\n"
        "halo_ptx: .incbin \"benches/halo.ptx\"\n"
        ".byte 0\n"
        ".popsection");
extern const char halo_ptx[] __attribute__((visibility("hidden")));

enum { MODES = 2, THREADS = 256 };

static void *move_faces;

// The state is the packed faces that go out, and those that come in.
static void open_grid(struct grid *grid) {
    void *module;
    CU(cuModuleLoadData(&module, halo_ptx));
    CU(cuModuleGetFunction(&move_faces, module, "move_faces"));
    for (int i = 0; i < 2; i++) CU(cuMemAlloc(&grid->state[i], FACES * grid->n * grid->n * sizeof(double)));
}

static void launch(struct grid *grid, unsigned packs) {
    void *parameters[] = {&grid->values, &grid->state[!packs], &grid->n, &packs};
    unsigned blocks = (grid->n * grid->n + THREADS - 1) / THREADS;
    CU(cuLaunchKernel(move_faces, blocks, FACES, 1, THREADS, 1, 1, 0, stream, parameters, NULL));
}

// On a stream, the unpacking is not waited for until the next exchange has packed.
static void run(struct grid *grid, enum mode mode) {
    int count = grid->n * grid->n;
    double *out = grid->state[0], *in = grid->state[1];
    for (int step = 0; step < STEPS_PER_LAP; step++) {
        MPI_Request requests[2 * FACES];
        launch(grid, 1);
        if (mode == STREAM) CU(cuStreamSynchronize(stream));
        for (int face = 0; face < FACES; face++) {
            MPI_Irecv(in + face * count, count, MPI_DOUBLE, neighbour(face), 1 + (face ^ 1), MPI_COMM_WORLD, &requests[face]);
        }
        if (mode == BLOCKING) CU(cuStreamSynchronize(stream));
        for (int face = 0; face < FACES; face++) {
            MPI_Isend(out + face * count, count, MPI_DOUBLE, neighbour(face), 1 + face, MPI_COMM_WORLD, &requests[FACES + face]);
        }
        wait_all(requests, 2 * FACES);
        launch(grid, 0);
        if (mode == BLOCKING) CU(cuStreamSynchronize(stream));
    }
    CU(cuStreamSynchronize(stream));
}

static void close_grid(struct grid *grid) {
    (void)grid;
}
#else
enum { MODES = 3 };

// The state is the halo exchange, and a graph of one lap.
static void open_grid(struct grid *grid) {
    size_t side = grid->n + 2, shape[] = {side, side, side}, widths[] = {1, 1, 1};
    gdrt_endpoint *neighbours[FACES];
    gdrt_halo *halo;
    for (int face = 0; face < FACES; face++) neighbours[face] = peers[neighbour(face)];
    MUST(gdrt_halo_open(context, grid->values, grid->len, sizeof(double), 3, shape, widths, neighbours, &halo));
    begin_capture(stream);
    for (int step = 0; step < STEPS_PER_LAP; step++) MUST(gdrt_halo_start(halo, stream));
    grid->state[0] = halo, grid->state[1] = end_capture(stream);
}

static void run(struct grid *grid, enum mode mode) {
    if (mode == GRAPH) CU(cuGraphLaunch(grid->state[1], stream));
    for (int step = 0; step < STEPS_PER_LAP && mode != GRAPH; step++) {
        MUST((mode == BLOCKING ? gdrt_halo_exchange : gdrt_halo_start)(grid->state[0], stream));
    }
    CU(cuStreamSynchronize(stream));
    MUST(gdrt_halo_check(grid->state[0]));
}

static void close_grid(struct grid *grid) {
    CU(cuGraphExecDestroy(grid->state[1]));
    gdrt_halo_destroy(grid->state[0]);
}
#endif

static double lap(struct grid *grid, enum mode mode) {
    double start = now();
    run(grid, mode);
    return now() - start;
}

static double median_lap(struct grid *grid, enum mode mode, double seconds) {
    double times[MAX_LAPS];
    lap(grid, mode);
    double fit = seconds / lap(grid, mode);
    int laps = broadcast(fit < MIN_LAPS ? MIN_LAPS : fit > MAX_LAPS ? MAX_LAPS : fit);
    for (int i = 0; i < laps; i++) times[i] = lap(grid, mode);
    qsort(times, laps, sizeof *times, by_value);
    return times[laps / 2];
}

static double pattern(int owner, enum mode mode, size_t at) {
    return (double)((at * MAX_RANKS + owner) * MODES + mode);
}

// Runs a lap on fresh contents, and then looks at every value.
static void check(struct grid *grid, enum mode mode) {
    size_t n = grid->n, side = n + 2, count = side * side * side, strides[] = {side * side, side, 1};
    double *host = malloc(grid->len);
    if (!host) fail("out of memory");
    for (size_t at = 0; at < count; at++) host[at] = pattern(rank, mode, at);
    CU(cuMemcpy(grid->values, host, grid->len));
    CU(cuCtxSynchronize());
    run(grid, mode);
    CU(cuMemcpy(host, grid->values, grid->len));
    for (size_t at = 0; at < count; at++) {
        int face = 0, faces = 0;
        for (int axis = 0; axis < 3; axis++) {
            size_t layer = at / strides[axis] % side;
            if (layer == 0 || layer > n) face = 2 * axis + (layer > n), faces++;
        }
        size_t shift = n * strides[face / 2], source = face % 2 ? at - shift : at + shift;
        if (host[at] != (faces == 1 ? pattern(neighbour(face), mode, source) : pattern(rank, mode, at))) fail("wrong data");
    }
    free(host);
}

int main(int argc, char **argv) {
    static const char *const names[] = {"blocking", "stream", "graph"};
    if (argc != 4) fail("usage: halo SIZES REPEATS MS");
    int repeats = atoi(argv[2]);
    double seconds = atoi(argv[3]) / 1e3, laps[MAX_REPEATS];
    if (repeats < 1 || repeats > MAX_REPEATS || seconds <= 0) fail("REPEATS is from 1 to 100, and MS from 1");
    join();
    if (ranks != 2 && ranks != 4 && ranks != 8) fail("the job must have 2, 4 or 8 ranks");
    CU(cuStreamCreate(&stream, NON_BLOCKING));
    for (char *list = argv[1], *size; (size = strsep(&list, ","));) {
        char *end;
        size_t bytes = strtoul(size, &end, 10), n = 1;
        while (n < MAX_SIDE && n * n * sizeof(double) < bytes) n++;
        if (*end || n * n * sizeof(double) != bytes) fail("a size is 8 times the square of a side from 1 to 512");
        // It is never freed, as a solver's is not.
        struct grid grid = {.n = n, .len = (n + 2) * (n + 2) * (n + 2) * sizeof(double)};
        CU(cuMemAlloc((void **)&grid.values, grid.len));
        open_grid(&grid);
        for (enum mode mode = 0; mode < (int)MODES; mode++) {
            for (int repeat = 0; repeat < repeats; repeat++) laps[repeat] = median_lap(&grid, mode, seconds);
            check(&grid, mode);
            // No row is printed until every rank has checked its data.
            broadcast(0);
            for (int repeat = 0; repeat < repeats && rank == 0; repeat++) {
                printf("{\"bytes\":%zu,\"halo_%s_us\":%g}\n", bytes, names[mode], laps[repeat] / STEPS_PER_LAP * 1e6);
            }
            fflush(stdout);
        }
        close_grid(&grid);
    }
    leave();
    return 0;
}
