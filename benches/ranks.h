// The ranks of a benchmark that runs on this library, or with -DWITH_MPI on a CUDA-aware MPI. PROGRAM is its name.
#include <stdint.h>
#include <time.h>

#include "driver.h"

enum { MAX_RANKS = 64 };

static int rank, ranks;

static void fail(const char *why) {
    fprintf(stderr, PROGRAM ": %s\n", why);
    exit(2);
}

#ifdef WITH_MPI
#include <mpi.h>

typedef MPI_Request request;

static void join(void) {
    const char *local_rank = getenv("OMPI_COMM_WORLD_LOCAL_RANK");
    use_gpu(local_rank ? atoi(local_rank) : 0);
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
}

static void start_send(int to, void *buffer, size_t bytes, request *out) {
    MPI_Isend(buffer, bytes, MPI_BYTE, to, 0, MPI_COMM_WORLD, out);
}

static void start_recv(int from, void *buffer, size_t bytes, request *out) {
    MPI_Irecv(buffer, bytes, MPI_BYTE, from, 0, MPI_COMM_WORLD, out);
}

static void wait_all(request *requests, int count) {
    MPI_Waitall(count, requests, MPI_STATUSES_IGNORE);
}

static void leave(void) {
    MPI_Finalize();
}
#else
#include "must.h"

typedef gdrt_request request;

static gdrt_context *context;
static gdrt_world *world;
static gdrt_endpoint *peers[MAX_RANKS];

// The GPU comes last, since only the job tells a rank which is its own.
static void join(void) {
    MUST(gdrt_context_create(NULL, &context));
    MUST(gdrt_world_join(context, &world));
    rank = gdrt_world_rank(world), ranks = gdrt_world_size(world);
    for (int peer = 0; peer < ranks && peer < MAX_RANKS; peer++) {
        if (peer != rank) MUST(gdrt_world_endpoint(world, peer, &peers[peer]));
    }
    use_gpu(gdrt_world_local_rank(world));
}

static void start_send(int to, void *buffer, size_t bytes, request *out) {
    MUST(gdrt_isend(peers[to], buffer, bytes, 0, NULL, out));
}

static void start_recv(int from, void *buffer, size_t bytes, request *out) {
    MUST(gdrt_irecv(peers[from], buffer, bytes, 0, NULL, out));
}

static void wait_all(request *requests, int count) {
    MUST(gdrt_wait_all(requests, count, NULL));
}

static void leave(void) {
    MUST(gdrt_world_barrier(world));
    gdrt_world_destroy(world);
    gdrt_context_destroy(context);
}
#endif

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

static int by_value(const void *one, const void *other) {
    return (*(const double *)one > *(const double *)other) - (*(const double *)one < *(const double *)other);
}

// Sends slot N of `out` to rank N, and receives slot N of `in` from it.
static void exchange(char *out, char *in, size_t bytes) {
    request requests[2 * MAX_RANKS];
    int count = 0;
    for (int distance = 1; distance < ranks; distance++) {
        int from = (rank + ranks - distance) % ranks;
        start_recv(from, in + from * bytes, bytes, &requests[count++]);
    }
    for (int distance = 1; distance < ranks; distance++) {
        int to = (rank + distance) % ranks;
        start_send(to, out + to * bytes, bytes, &requests[count++]);
    }
    wait_all(requests, count);
}

// Returns rank 0's value on every rank.
static int broadcast(int value) {
    int outgoing[MAX_RANKS], incoming[MAX_RANKS];
    for (int peer = 0; peer < ranks; peer++) outgoing[peer] = incoming[peer] = value;
    exchange((char *)outgoing, (char *)incoming, sizeof value);
    return incoming[0];
}
