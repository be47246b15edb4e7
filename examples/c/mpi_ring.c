// An MPI program that uses MPI only to exchange addresses: mpiexec -n 4 ./mpi_ring
//
// A token goes round the ring through gdr-transport, and every rank adds its number.
#include <mpi.h>

#include "must.h"

static int all_gather(void *communicator, const void *mine, void *all, size_t len) {
    return MPI_Allgather(mine, (int)len, MPI_BYTE, all, (int)len, MPI_BYTE, *(MPI_Comm *)communicator) != MPI_SUCCESS;
}

int main(int argc, char **argv) {
    // The library has threads of its own, but they never call MPI.
    int rank, size, provided;
    MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &provided);
    MPI_Comm communicator = MPI_COMM_WORLD;
    MPI_Comm_rank(communicator, &rank);
    MPI_Comm_size(communicator, &size);

    gdrt_context *context;
    gdrt_world *world;
    gdrt_endpoint *previous, *next;
    MUST(gdrt_context_create(NULL, &context));
    MUST(gdrt_world_create(context, rank, size, all_gather, &communicator, &world));
    MUST(gdrt_world_endpoint(world, (rank + size - 1) % size, &previous));
    MUST(gdrt_world_endpoint(world, (rank + 1) % size, &next));

    long token = 0;
    if (rank == 0) {
        const long start = 0;
        gdrt_transfer got = GDRT_INIT(gdrt_transfer);
        MUST(gdrt_sendrecv(next, &start, sizeof start, 0, previous, &token, sizeof token, 0, NULL, &got));
        if (token != (long)size * (size - 1) / 2) {
            fprintf(stderr, "the token came back as %ld\n", token);
            MPI_Abort(communicator, 1);
        }
        printf("the token went round %d ranks over %s, and came back as %ld\n", size, gdrt_link_name(got.link), token);
    } else {
        MUST(gdrt_recv(previous, &token, sizeof token, 0, NULL, NULL));
        token += rank;
        MUST(gdrt_send(next, &token, sizeof token, 0, NULL, NULL));
    }

    MUST(gdrt_world_barrier(world));
    gdrt_context_destroy(context);
    MPI_Finalize();
    return 0;
}
