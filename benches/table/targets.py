"""The lines of the table. A row, which is what the command line selects, has one line or more."""

from dataclasses import dataclass

from . import setups as s
from .setups import KIB, MIB, OURS, Setup, sizes

RIVALS = ("ucx", "smcuda")
# "No slower", within the noise of a median of five.
LEVEL = 0.95


@dataclass(frozen=True)
class Target:
    """A least ratio between our figure and the best of some others, at every size and in every setup."""

    row: str
    case: str
    least: float
    setups: tuple[Setup, ...]
    field: str
    sizes: tuple[int, ...]
    # With none, `least` is the figure itself.
    against: tuple[str, ...] = RIVALS
    # Where the others' figure is not the same as ours.
    their_setup: Setup | None = None
    their_field: str | None = None


def _device() -> list[Target]:
    short, top = sizes(most=4 * MIB), (256 * MIB,)
    latency, busy, window = "latency_us", "busy_us", "window_gbps"
    device, computing, mps, pool = (s.DEVICE,), (s.COMPUTING,), (s.MPS,), (s.POOL,)
    phases, few, many = sizes(most=MIB), sizes(most=32 * KIB), sizes(256 * KIB)
    return [
        Target("latency", "device latency", 9, device, latency, short),
        Target("busy", "latency while computing", 50, computing, busy, sizes(most=256 * KIB)),
        Target("busy", "latency while computing", 12, computing, busy, sizes(MIB, 4 * MIB)),
        Target("busy", "latency while computing", 1, computing, busy, sizes(32 * KIB, 4 * MIB), ("ucx-staged",)),
        Target("alternating", "alternating phases, mean latency", 5, computing, "alternating_mean_us", phases),
        Target("alternating", "alternating phases, 99th percentile", 1, computing, "alternating_p99_us", phases),
        Target("latency-mps", "device latency under MPS", 1.3, mps, latency, short),
        Target("window-small", "window rate", 8, device, window, few),
        Target("window-small-mps", "window rate under MPS", 8, mps, window, few),
        Target("window-large", "window rate", LEVEL, device, window, many),
        Target("window-large", "window rate to a plain copy", 0.95, device, window, top, (OURS,), None, "copy_gbps"),
        Target("window-large-mps", "window rate under MPS", LEVEL, mps, window, many),
        Target("pool", "pool memory, latency", 8, pool, latency, sizes(most=4 * KIB), ("ucx",), s.DEVICE),
        Target("pool", "pool memory, window rate in GB/s", 300, pool, window, top, ()),
    ]


def _through_the_host() -> list[Target]:
    latency, window = "latency_us", "window_gbps"
    staged, size, by_ucx = (s.STAGED,), (32 * MIB,), ("ucx-staged",)
    shm_rivals, by_tcp = ("ucx", "sm"), ("ucx-tcp",)
    return [
        Target("staged", "staged window rate to PCIe's", 0.85, staged, window, size, by_ucx, None, "pcie_gbps"),
        Target("staged", "staged window rate", LEVEL, staged, window, size, by_ucx),
        Target("staged", "staged latency", LEVEL, staged, latency, size, by_ucx),
        Target("host-device", "host to device and back, latency", 3, (s.HOST_DEVICE,), latency, sizes(MIB)),
        Target("shm", "host latency over shm", LEVEL, (s.SHM,), latency, (8,), shm_rivals),
        Target("shm", "host latency over shm", 1.3, (s.SHM,), latency, sizes(256 * KIB), shm_rivals),
        Target("tcp", "host latency over tcp", LEVEL, (s.TCP,), latency, sizes(), by_tcp),
        Target("tcp", "host window rate over tcp", LEVEL, (s.TCP_WINDOW,), window, sizes(most=4 * MIB), by_tcp),
        Target("first", "first message", LEVEL, (s.FIRST,), "first_us", sizes(most=32 * MIB), ("ucx",)),
    ]


def _host_messages() -> list[Target]:
    window, ucx = "window_gbps", ("ucx",)
    windows = (
        ("shm-window", "from Rust", LEVEL, s.SHM_WINDOW, None),
        ("shm-window-c", "from C", LEVEL, s.SHM_WINDOW_C, s.SHM_WINDOW),
        ("shm-window-c", "from C, with CUDA started", LEVEL, s.SHM_WINDOW_CUDA, None),
        ("shm-window-ofi", "through the provider", 0.5, s.SHM_WINDOW_OFI, s.SHM_WINDOW),
        ("shm-window-ofi", "through the provider, with CUDA started", 0.5, s.SHM_WINDOW_OFI_CUDA, s.SHM_WINDOW_CUDA),
    )
    threads = "four threads' rate to one's"
    return [
        *(
            Target(row, f"host window rate {how}", least, (setup,), window, s.WINDOW_SIZES, ucx, theirs)
            for row, how, least, setup, theirs in windows
        ),
        Target("shm-sizes", "host latency over shm", LEVEL, (s.SHM_SIZES,), "latency_us", s.LATENCY_SIZES, ucx),
        Target("threads", threads, 3, (s.FOUR_THREADS,), "sustained_gbps", (8,), (OURS,), s.ONE_THREAD),
    ]


def _steps() -> list[Target]:
    orders = (("stream", "channels on a stream"), ("graph", "channels in a graph"), ("enqueued", "enqueued calls"))
    return [
        Target(
            setup.name,
            f"kernel then message{where}, {how}",
            least,
            (setup,),
            f"step_{order}_us",
            (4 * KIB,),
            their_field="step_us",
        )
        for setup, where, least in ((s.STEP, "", 1), (s.STEP_MPS, " under MPS", 2.5))
        for order, how in orders
    ]


def _spaced() -> list[Target]:
    short, small, top = sizes(most=4 * MIB), sizes(most=256 * KIB), (4 * MIB,)
    rows = [
        ("spaced-mps", f"{kind} under MPS", least, s.SPACED_MPS[kind], at)
        for kind, least, at in (("cuMemAlloc", 2, short), ("vmm", 2, short), ("pool", 1.3, small), ("pool", 4, top))
    ]
    rows += [
        ("spaced", kind, least, setup, at)
        for kind, setup in s.SPACED.items()
        for least, at in ((LEVEL, short), (8, (8,)))
    ]
    return [
        Target(row, f"spaced {calls} messages, {where}", least, (setup,), field, at)
        for row, where, least, setup, at in rows
        for calls, field in (("blocking", "spaced_us"), ("non-blocking", "spaced_nonblocking_us"))
    ]


def _applications() -> list[Target]:
    short, everyone = sizes(most=4 * MIB), "kernel, then every rank to every other"
    few, many = (8, 4 * KIB, 64 * KIB), (256 * KIB, 4 * MIB)
    through_mpi = (
        ("spaced latency", "spaced_us"),
        ("latency", "latency_us"),
        ("window rate", "window_gbps"),
        ("window rate both ways", "both_ways_gbps"),
    )
    long_messages = (("enqueued calls", "enqueued_us"), ("calls beside a waiting step", "beside_step_us"))
    plain = ((64 * MIB,), (OURS,), None, "latency_us")
    there_and_back = "host to device and back under MPS"
    return [
        Target("exchange-mps", f"{everyone} under MPS", 2, s.EXCHANGE_MPS, "exchange_us", few),
        Target("exchange-mps", f"{everyone} under MPS", 1.3, s.EXCHANGE_MPS, "exchange_us", many),
        Target("exchange", everyone, 1.3, s.EXCHANGE, "exchange_us", few + many),
        *(
            Target("all-reduce-mps", "sum of floats under MPS", least, s.ALL_REDUCE_MPS, "all_reduce_us", (size,))
            for least, size in ((LEVEL, 8), (20, MIB), (200, 32 * MIB))
        ),
        *(
            Target("provider-mps", f"an MPI program under MPS, {what}", LEVEL, (s.PROVIDER_MPS,), field, short)
            for what, field in through_mpi
        ),
        Target("host-device-mps", there_and_back, LEVEL, (s.HOST_DEVICE_MPS,), "latency_us", sizes(most=4 * KIB)),
        *(
            Target("long-step-mps", f"rate of {what} to that of ordinary ones", 0.5, (s.LONG_STEP_MPS,), ours, *plain)
            for what, ours in long_messages
        ),
    ]


def _halo() -> list[Target]:
    face = (128 * 128 * 8,)
    modes = (
        ("blocking", "blocking", "blocking"),
        ("on a stream", "stream", "stream"),
        ("in a graph", "graph", "stream"),
    )
    return [
        Target(
            row, f"six faces{where}, {how}", least, setups, f"halo_{ours}_us", face, ("ucx",), None, f"halo_{theirs}_us"
        )
        for row, where, least, setups in (("halo-mps", " under MPS", 1.5, s.HALO_MPS), ("halo", "", LEVEL, (s.HALO,)))
        for how, ours, theirs in modes
    ]


def _solver() -> list[Target]:
    small, both = (s.SMALL_GRID,), (s.SMALL_GRID, s.LARGE_GRID)
    rows = (
        ("jacobi", "", LEVEL, s.JACOBI, both),
        ("jacobi-mps", " under MPS", LEVEL, s.JACOBI_MPS, both),
        ("jacobi-mps", " under MPS", 2, s.JACOBI_MPS, small),
    )
    return [
        Target(row, f"Jacobi{where}, {mode} mode", least, setups, f"{mode}_us", grids, their_field="plain_us")
        for row, where, least, setups, grids in rows
        for mode in s.SOLVER_MODES
    ]


TARGETS = (
    *_spaced(),
    *_applications(),
    *_device(),
    *_through_the_host(),
    *_host_messages(),
    *_steps(),
    *_halo(),
    *_solver(),
)
ROWS = tuple(dict.fromkeys(target.row for target in TARGETS))
