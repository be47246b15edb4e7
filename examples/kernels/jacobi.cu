// The kernel of the Jacobi examples. `scripts/compile-kernels` turns it into jacobi.ptx.

// One step of Laplace's equation on a strip of the grid. Both arrays have rows + 2 rows of `columns` values: a halo,
// the strip, and a halo. The halos and the first and last columns are read, and never written.
//
// Any launch geometry gives the same answer, and so does any split into strips, to the bit.
extern "C" __global__ void jacobi_step(double *next, const double *current, unsigned long long rows,
                                       unsigned long long columns) {
    unsigned long long first = (unsigned long long)blockIdx.x * blockDim.x + threadIdx.x;
    unsigned long long stride = (unsigned long long)gridDim.x * blockDim.x;
    for (unsigned long long at = columns + first; at < (rows + 1) * columns; at += stride) {
        unsigned long long column = at % columns;
        if (column > 0 && column + 1 < columns) {
            next[at] = 0.25 * ((current[at - 1] + current[at + 1]) + (current[at - columns] + current[at + columns]));
        }
    }
}
