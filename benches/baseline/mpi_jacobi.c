// The twin of examples/jacobi on a CUDA-aware MPI: the same kernel, grid, steps, check and report.
//
//   mpirun -np RANKS mpi_jacobi SIDE STEPS [SIDE STEPS]...
//
// Halos go from device memory to device memory. Their receives are posted while the kernel runs.
#include <cuda.h>
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

__asm__(".pushsection .rodata\n"
        "jacobi_ptx: .incbin \"../../examples/kernels/jacobi.ptx\"\n"
        ".byte 0\n"
        ".popsection");
extern const char jacobi_ptx[] __attribute__((visibility("hidden")));

#define CU(call) do { if ((call) != CUDA_SUCCESS) fail(#call " failed"); } while (0)
enum { HALO = 1, ANSWER = 2, LAPS = 5, MAX_SIDE = 32768, THREADS = 256 };

static int rank, ranks;
static CUstream stream;
static CUfunction kernel;

// Some rows of the grid, with a halo row above and below. Where there is no neighbour, the halo is the boundary.
struct strip {
    size_t rows, columns;
    double *current, *next;
};

static void fail(const char *why) {
    fprintf(stderr, "mpi_jacobi: %s\n", why);
    exit(1);
}

static double *host_values(size_t count) {
    double *values = malloc(count * sizeof *values);
    if (!values) fail("out of host memory; try a smaller SIDE");
    return values;
}

static void copy(double *to, const double *from, size_t count) {
    CU(cuMemcpyAsync((CUdeviceptr)to, (CUdeviceptr)from, count * sizeof *to, stream));
    CU(cuStreamSynchronize(stream));
}

static double initial_value(uint64_t at) {
    return (double)(at * 0x9e3779b97f4a7c15u >> 40) / (1 << 24);
}

static size_t first_row(int of_rank, size_t side) {
    return of_rank * side / ranks;
}

// The arrays are never freed, since peers keep them mapped.
static struct strip make_strip(size_t first, size_t rows, size_t columns) {
    size_t count = (rows + 2) * columns;
    double *initial = host_values(count), *arrays[2];
    for (size_t at = 0; at < count; at++) initial[at] = initial_value(first * columns + at);
    for (int which = 0; which < 2; which++) {
        CUdeviceptr address;
        CU(cuMemAlloc(&address, count * sizeof *initial));
        copy(arrays[which] = (double *)address, initial, count);
    }
    free(initial);
    return (struct strip){rows, columns, arrays[0], arrays[1]};
}

static void step(struct strip *strip) {
    void *parameters[] = {&strip->next, &strip->current, &strip->rows, &strip->columns};
    unsigned blocks = (strip->rows * strip->columns + THREADS - 1) / THREADS;
    CU(cuLaunchKernel(kernel, blocks, 1, 1, THREADS, 1, 1, 0, stream, parameters, NULL));
    double *written = strip->next;
    strip->next = strip->current;
    strip->current = written;
}

static void exchange(const struct strip *strip) {
    int neighbours[] = {rank > 0 ? rank - 1 : MPI_PROC_NULL, rank + 1 < ranks ? rank + 1 : MPI_PROC_NULL};
    size_t edges[] = {1, strip->rows}, halos[] = {0, strip->rows + 1}, columns = strip->columns;
    MPI_Request requests[4];
    for (int side = 0; side < 2; side++) {
        double *halo = strip->current + halos[side] * columns;
        MPI_Irecv(halo, columns, MPI_DOUBLE, neighbours[side], HALO, MPI_COMM_WORLD, &requests[side]);
    }
    CU(cuStreamSynchronize(stream));
    for (int side = 0; side < 2; side++) {
        double *edge = strip->current + edges[side] * columns;
        MPI_Isend(edge, columns, MPI_DOUBLE, neighbours[side], HALO, MPI_COMM_WORLD, &requests[2 + side]);
    }
    MPI_Waitall(4, requests, MPI_STATUSES_IGNORE);
}

// Gathers the strips on rank 0, which compares them with a run of its own on the whole grid.
static void check(const struct strip *own, size_t steps) {
    size_t side = own->columns, count = side * side;
    double *answer = host_values(rank == 0 ? count : own->rows * side);
    copy(answer, own->current + side, own->rows * side);
    if (rank > 0) {
        MPI_Send(answer, own->rows * side, MPI_DOUBLE, 0, ANSWER, MPI_COMM_WORLD);
        free(answer);
        return;
    }
    for (int other = 1; other < ranks; other++) {
        size_t start = first_row(other, side) * side, end = first_row(other + 1, side) * side;
        MPI_Recv(answer + start, end - start, MPI_DOUBLE, other, ANSWER, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    }
    struct strip whole = make_strip(0, side, side);
    for (size_t done = 0; done < steps; done++) step(&whole);
    double *expected = host_values(count);
    copy(expected, whole.current + side, count);
    if (expected[1] == initial_value(side + 1)) fail("the kernel changed nothing");
    if (memcmp(answer, expected, count * sizeof *answer) != 0) fail("the answer differs from the one-rank run");
    printf("all %zu values match the one-rank run\n", count);
    fflush(stdout);
    free(answer);
    free(expected);
}

static int by_value(const void *a, const void *b) {
    return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b);
}

static void solve(long side, long steps) {
    if (side < 3 || side > MAX_SIDE || side < ranks || steps < 1) fail("SIDE is from 3 to 32768, and STEPS from 1");
    struct strip strip = make_strip(first_row(rank, side), first_row(rank + 1, side) - first_row(rank, side), side);
    double laps[LAPS];
    for (int lap = 0; lap < LAPS; lap++) {
        MPI_Barrier(MPI_COMM_WORLD);
        double start = MPI_Wtime();
        for (long done = 0; done < steps; done++) {
            step(&strip);
            exchange(&strip);
        }
        MPI_Barrier(MPI_COMM_WORLD);
        laps[lap] = MPI_Wtime() - start;
    }
    qsort(laps, LAPS, sizeof *laps, by_value);
    if (rank == 0) {
        printf("%ld x %ld on %d ranks, %d laps of %ld steps, plain: %.2f us a step\n", side, side, ranks, LAPS, steps,
               laps[LAPS / 2] / steps * 1e6);
    }
    check(&strip, LAPS * steps);
    MPI_Barrier(MPI_COMM_WORLD);
}

int main(int argc, char **argv) {
    if (argc < 3 || argc % 2 == 0) fail("usage: mpi_jacobi SIDE STEPS [SIDE STEPS]...");
    // The GPU is chosen before MPI_Init, as the example chooses it: by local rank.
    const char *local_rank = getenv("OMPI_COMM_WORLD_LOCAL_RANK");
    int gpus;
    CUdevice device;
    CUcontext context;
    CUmodule module;
    CU(cuInit(0));
    CU(cuDeviceGetCount(&gpus));
    CU(cuDeviceGet(&device, local_rank && gpus > 0 ? atoi(local_rank) % gpus : 0));
    CU(cuDevicePrimaryCtxRetain(&context, device));
    CU(cuCtxSetCurrent(context));
    CU(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
    CU(cuModuleLoadData(&module, jacobi_ptx));
    CU(cuModuleGetFunction(&kernel, module, "jacobi_step"));

    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    for (int at = 1; at < argc; at += 2) solve(atol(argv[at]), atol(argv[at + 1]));
    return MPI_Finalize();
}
