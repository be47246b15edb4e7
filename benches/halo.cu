// The kernel with which halo.c packs and unpacks by hand. `scripts/compile-kernels` turns it into halo.ptx.

// Copies all six faces of a grid of `n`³ doubles within a layer of halo: its outermost layers to `packed`, or `packed`
// to its halo. A row of blocks does a face, and a thread one value.
extern "C" __global__ void move_faces(double *grid, double *packed, unsigned n, unsigned packs) {
    unsigned at = blockIdx.x * blockDim.x + threadIdx.x, face = blockIdx.y, side = n + 2;
    if (at >= n * n) return;
    unsigned layer = face % 2 ? n + 1 - packs : packs, slow = at / n + 1, fast = at % n + 1;
    unsigned x = face < 2 ? layer : slow, y = face < 2 ? slow : face < 4 ? layer : fast, z = face < 4 ? fast : layer;
    double *value = grid + ((size_t)x * side + y) * side + z, *slot = packed + face * n * n + at;
    if (packs) *slot = *value;
    else *value = *slot;
}
