// Open MPI's CUDA component does not load without these, which the stand-in driver lacks. It asks them about pools
// and VMM chunks, and after a refusal goes by the pointer's attributes.
enum { CUDA_ERROR_NOT_SUPPORTED = 801 };

int cuMemGetAccess(void) { return CUDA_ERROR_NOT_SUPPORTED; }
int cuMemGetAllocationPropertiesFromHandle(void) { return CUDA_ERROR_NOT_SUPPORTED; }
int cuMemPoolGetAccess(void) { return CUDA_ERROR_NOT_SUPPORTED; }
