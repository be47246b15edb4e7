// The kernel of the stencil example. `scripts/compile-kernels` turns it into stencil.ptx.

typedef unsigned long long u64;

// One step of diffusion in a box of `nx` by `ny` by `nz` values. Both arrays have a layer of halo around that, which is
// read and never written.
extern "C" __global__ void stencil_step(double *next, const double *current, u64 nx, u64 ny, u64 nz) {
    u64 row = nz + 2, plane = (ny + 2) * row;
    for (u64 cell = (u64)blockIdx.x * blockDim.x + threadIdx.x; cell < nx * ny * nz; cell += (u64)gridDim.x * blockDim.x) {
        u64 at = (cell / nz / ny + 1) * plane + (cell / nz % ny + 1) * row + cell % nz + 1;
        const double *it = current + at;
        next[at] = (*it + *it + *(it - plane) + it[plane] + *(it - row) + it[row] + it[-1] + it[1]) / 8;
    }
}
