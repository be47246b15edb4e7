"""The conditions under which figures are taken. One setup on one stack is one job."""

from dataclasses import dataclass, replace

KIB, MIB = 1 << 10, 1 << 20
SIZES = (8, 512, 4 * KIB, 32 * KIB, 256 * KIB, MIB, 4 * MIB, 32 * MIB, 256 * MIB)
WINDOW_SIZES = (8, 64, 512, 4 * KIB, 16 * KIB, 32 * KIB)
# Each power of two around the places where either library changes its protocol.
LATENCY_SIZES = (8, 64, 512, *(KIB << shift for shift in range(1, 9)), MIB, 4 * MIB)
OURS = "gdrt"

# The solver's "sizes" are the sides of its grids.
SMALL_GRID, LARGE_GRID = 256, 4096
SOLVER_MODES = ("plain", "stream", "graph")


def sizes(least: int = SIZES[0], most: int = SIZES[-1]) -> tuple[int, ...]:
    """Return the message sizes in a range."""
    return tuple(size for size in SIZES if least <= size <= most)


@dataclass(frozen=True)
class Setup:
    """What is the same for all the figures of a job."""

    name: str
    memory: str = "DD"
    mps: bool = False
    # Whether each figure is taken several times.
    repeated: bool = True
    # Sizes up to this are measured in several starts, because a start's luck moves them past the target's margin.
    restarted_up_to: int = 0
    starts: int = 5
    # How gdrt is called: from "rust", from "c", or by MPI through the "ofi" provider.
    interface: str = "rust"
    # Whether a job on host memory starts CUDA, where there is a GPU, as a program with device buffers has.
    starts_cuda: bool = False
    # How many threads of each rank send at once, with a context each.
    threads: int = 1
    # How many ranks run the solver. With none, the job is a benchmark between two.
    solver_ranks: int = 0
    # How many ranks run a program that is built on MPI too, and its name in `benches`.
    exchange_ranks: int = 0
    exchange_program: str = "exchange"
    # The kind of device memory, on every stack.
    allocator: str = "cuMemAlloc"
    # Settings and options for gdrt alone.
    settings: tuple[tuple[str, str], ...] = ()
    options: tuple[str, ...] = ()
    # A slow stack's rate, only to foresee how long a job takes.
    rough_gbps: float = 1000

    @property
    def uses_gpu(self) -> bool:
        """Whether either side has device memory."""
        return "D" in self.memory

    @property
    def runs_alone(self) -> bool:
        """Whether a job on host memory needs more than the few cores that it would get beside those on the GPU."""
        return self.starts_cuda or self.threads > 1


DEVICE = Setup("device")
COMPUTING = Setup("computing", repeated=False)
POOL = Setup("pool", allocator="pool", rough_gbps=300)
STAGED = Setup("staged", settings=(("GDRT_PATHS", "staged"),), rough_gbps=30)
# A round trip goes host to device and back, so one setup covers both directions.
HOST_DEVICE = Setup("host-device", memory="HD", repeated=False, rough_gbps=2)
FIRST = Setup("first")
STEP = Setup("step")
MPS = Setup("mps", mps=True)
STEP_MPS = Setup("step-mps", mps=True)
SHM = Setup("shm", memory="HH", restarted_up_to=256 * KIB, rough_gbps=4)
SHM_SIZES = replace(SHM, name="shm-sizes", starts=2)
SHM_WINDOW = replace(SHM_SIZES, name="shm-window")
SHM_WINDOW_C = replace(SHM_WINDOW, name="shm-window-c", interface="c")
SHM_WINDOW_CUDA = replace(SHM_WINDOW_C, name="shm-window-cuda", starts_cuda=True, starts=1)
SHM_WINDOW_OFI = replace(SHM_WINDOW, name="shm-window-ofi", interface="ofi")
SHM_WINDOW_OFI_CUDA = replace(SHM_WINDOW_CUDA, name="shm-window-ofi-cuda", interface="ofi")
ONE_THREAD = replace(SHM_WINDOW_C, name="one-thread")
FOUR_THREADS = replace(ONE_THREAD, name="four-threads", threads=4)
TCP = Setup("tcp", memory="HH", restarted_up_to=4 * KIB, settings=(("GDRT_LINKS", "tcp"),), rough_gbps=3)
TCP_WINDOW = Setup("tcp-window", memory="HH", settings=TCP.settings, rough_gbps=3)
JACOBI = tuple(Setup(f"jacobi-{ranks}", solver_ranks=ranks) for ranks in (2, 4))
JACOBI_MPS = tuple(Setup(f"jacobi-{ranks}-mps", mps=True, solver_ranks=ranks) for ranks in (2, 4))

# As applications call the library: with gaps between messages, in each kind of memory, and with no warm_up.
_APPLICATION = Setup("", options=("--no-warm-up",))
_ALLOCATORS = ("cuMemAlloc", "vmm", "pool")
SPACED = {kind: replace(_APPLICATION, name=f"spaced-{kind}", allocator=kind) for kind in _ALLOCATORS}
SPACED_MPS = {kind: replace(setup, name=f"{setup.name}-mps", mps=True) for kind, setup in SPACED.items()}
HOST_DEVICE_MPS = replace(_APPLICATION, name="host-device-mps", memory="HD", mps=True)
PROVIDER_MPS = Setup("provider-mps", mps=True, interface="ofi")
EXCHANGE = tuple(Setup(f"exchange-{ranks}", exchange_ranks=ranks, repeated=False) for ranks in (2, 4, 8))
EXCHANGE_MPS = tuple(replace(setup, name=f"{setup.name}-mps", mps=True, repeated=True) for setup in EXCHANGE)
_ALL_REDUCE = Setup("", mps=True, exchange_program="all_reduce", rough_gbps=2)
ALL_REDUCE_MPS = tuple(replace(_ALL_REDUCE, name=f"all-reduce-{n}-mps", exchange_ranks=n) for n in (2, 8))
LONG_STEP_MPS = Setup("long-step-mps", mps=True, repeated=False, rough_gbps=20)
HALO = Setup("halo", exchange_ranks=2, exchange_program="halo", repeated=False)
HALO_MPS = tuple(replace(HALO, name=f"halo-{n}-mps", exchange_ranks=n, mps=True, repeated=True) for n in (2, 8))
