"""The environment and flags of each kind of worker."""

import dataclasses
import glob
import os
import random
import sys

from pallas_bench.measure import device
from pallas_bench.options import Options
from pallas_kernels import tuning

# A warpgroup that waits in the interpreter holds one of XLA's threads. With one thread a core,
# a small machine can run out and deadlock.
INTERPRETER_THREADS = "16"
VISIBLE_CARDS = "--jax_cuda_visible_devices="


@dataclasses.dataclass(frozen=True)
class Launch:
    """How to start a worker: what to add to the environment, and its JAX flags."""

    variables: dict[str, str]
    jax_flags: tuple[str, ...]
    cores: tuple[int, ...] = ()  # Where it may run; anywhere if empty.


def device_worker(options: Options, on_cpu: bool, gpu: str | None = None) -> Launch:
    variables = _common(options) | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    # NumPy's idle threads would spin for 30 ms, into the next implementation's turn.
    variables["OPENBLAS_THREAD_TIMEOUT"] = "20"
    # JAX stops at 75% of the card even without preallocation, and refuses both names at once.
    if not {"XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"} & set(os.environ):
        variables["XLA_CLIENT_MEM_FRACTION"] = "0.95"
    if not device.nvidia_present():
        variables["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"  # It would log a missing driver.
    flags = options.jax_flags
    if gpu is not None:  # CUDA then numbers the cards anew, so JAX's own choice of them must go.
        variables["CUDA_VISIBLE_DEVICES"] = gpu
        flags = tuple(flag for flag in flags if not flag.startswith(VISIBLE_CARDS))
    if on_cpu and options.time_interpreted:
        variables["PJRT_NPROC"] = INTERPRETER_THREADS
    launch = _cpu_only(variables, options) if on_cpu else Launch(variables, flags)
    if on_cpu or expects_cpu():
        # We time on one core by default. With several cores, the median varies by tens of percent
        # between runs, depending on where the threads are placed.
        return dataclasses.replace(launch, cores=_allowed_cores()[: options.cpu_cores])
    return launch


def expects_cpu() -> bool:
    """Guesses, before JAX starts, whether the machine has no accelerator."""
    return not (device.nvidia_present() or glob.glob("/dev/kfd") or glob.glob("/dev/accel*"))


def _allowed_cores() -> tuple[int, ...]:
    return tuple(sorted(os.sched_getaffinity(0))) if hasattr(os, "sched_getaffinity") else ()


def card_name(index: int) -> str:
    """Returns the `CUDA_VISIBLE_DEVICES` under which a process sees only the card `index`."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return listed.split(",")[index].strip() if listed else str(index)


def allows_card(options: Options, index: int) -> bool:
    """Whether `--jax_cuda_visible_devices` lets the run use CUDA's card `index`."""
    given = [
        x.removeprefix(VISIBLE_CARDS) for x in options.jax_flags if x.startswith(VISIBLE_CARDS)
    ]
    return not given or given[-1] == "all" or index in map(int, given[-1].split(","))


def host_workers(options: Options) -> list[Launch]:
    """Returns one worker for each core, to compile, emulate and interpret.

    Each is pinned to its core. The interpreter's threads hand Python's lock back and forth, which
    is more than twice as fast on one core.
    """
    variables = _common(options) | {"PJRT_NPROC": INTERPRETER_THREADS}
    # A cached executable would come without its dumps.
    launch = _cpu_only(variables, options, "--jax_enable_compilation_cache=false")
    count = min(device.cores(), device.MAX_HOST_WORKERS)
    if not _allowed_cores():
        return [launch] * count
    cores = random.sample(_allowed_cores(), count)  # Other runs may be here too.
    return [dataclasses.replace(launch, cores=(core,)) for core in cores]


def _cpu_only(variables: dict[str, str], options: Options, *flags: str) -> Launch:
    flags = (*options.jax_flags, "--jax_platforms=cpu", *flags)
    return Launch(variables | {"JAX_PLATFORMS": "cpu"}, flags)


def _common(options: Options) -> dict[str, str]:
    variables = {
        "PYTHONPATH": os.pathsep.join(path or os.getcwd() for path in sys.path),
        "PYTHONUNBUFFERED": "1",
    }
    if options.tuning_cache:
        variables[tuning.ENVIRONMENT_VARIABLE] = options.tuning_cache
    return variables
