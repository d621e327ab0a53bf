"""Facts about the device that a worker runs on."""

import contextlib
import dataclasses
import functools
import glob
import os
import pathlib
import platform
import re
import time

import jax
import jax.numpy as jnp
import numpy as np

from pallas_bench.measure import nvml
from pallas_kernels import hardware, ptxas

# About the largest L2 of any GPU that JAX supports, so rotating for this size is cold on all.
UNKNOWN_GPU_CACHE_BYTES = 128 * 2**20
UNKNOWN_CPU_CACHE_BYTES = 32 * 2**20
MAX_HOST_WORKERS = 8


@dataclasses.dataclass(frozen=True, kw_only=True)
class Device:
    platform: str
    kind: str
    memory_bytes: int
    cache_bytes: int
    card: hardware.Card | None = None  # Set for NVIDIA's from Ampere on.
    capability: float | None = None  # NVIDIA's compute capability.
    driver: str | None = None
    ptxas: str | None = None  # The version that assembles Mosaic's kernels in that process.
    # The indices of all local devices of the same kind. For cards, these are CUDA's numbers.
    indices: tuple[int, ...] = (0,)

    @property
    def hopper(self) -> hardware.Card | None:
        """The card, if it is one that most on-card tests are written for."""
        return self.card if self.card and self.card.arch.family == "sm90" else None


def nvidia_present() -> bool:
    """Whether the machine has an NVIDIA card, whatever JAX makes of it."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    return bool(glob.glob("/dev/nvidia[0-9]*") or glob.glob("/usr/lib/wsl/lib/libcuda.so*"))


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def largest() -> jax.Device:
    """Returns the JAX device with the most SMs, to pass over a card that only drives a display."""
    return max(jax.local_devices(), key=lambda one: getattr(one, "core_count", 0))


@functools.cache
def probe() -> Device:
    """Describes this process's device. That opens the device, so only a worker may call it."""
    devices, device = jax.local_devices(), largest()
    if device.platform == "cpu":
        return dataclasses.replace(host(), indices=tuple(range(len(devices))))
    card, found = hardware.card_of(device), str(getattr(device, "compute_capability", ""))
    return Device(
        platform=device.platform,
        kind=device.device_kind,
        memory_bytes=(device.memory_stats() or {}).get("bytes_limit") or host().memory_bytes,
        cache_bytes=card.l2_bytes if card and card.known else UNKNOWN_GPU_CACHE_BYTES,
        card=card,
        capability=float(found) if re.fullmatch(r"\d+\.\d+", found) else None,
        driver=nvml.driver_version(),
        ptxas=_ptxas_version(),
        indices=tuple(d.local_hardware_id for d in devices if d.device_kind == device.device_kind),
    )


def host() -> Device:
    """Describes the CPU, without starting JAX."""
    name, cache_bytes = platform.processor() or platform.machine(), UNKNOWN_CPU_CACHE_BYTES
    with contextlib.suppress(OSError, IndexError, ValueError):
        name = re.findall(r"model name\s*: (.*)", pathlib.Path("/proc/cpuinfo").read_text())[0]
        sizes = pathlib.Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
        cache_bytes = 1024 * max(int(size.read_text().strip("K\n")) for size in sizes)
    return Device(
        platform="cpu",
        kind=f"CPU ({name.strip()}, {cores()} core{'s' if cores() > 1 else ''})",
        memory_bytes=os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"),
        cache_bytes=cache_bytes,
        ptxas=_ptxas_version(),
    )


def _ptxas_version() -> str | None:
    # XLA's rows can run with a broken assembler. It is refused later, if a kernel needs it.
    with contextlib.suppress(ptxas.PtxasError):
        return ptxas.version()
    return None


def peak_bytes(compiled: jax.stages.Compiled) -> int | None:
    """Returns the memory that XLA sets aside for a call's arguments, temporaries and outputs."""
    if not (sizes := compiled.memory_analysis()):
        return None
    held = sizes.argument_size_in_bytes + sizes.temp_size_in_bytes + sizes.output_size_in_bytes
    return held - sizes.alias_size_in_bytes


def estimate_seconds(flops: int, byte_count: int) -> float:
    """Estimates XLA's time on this device, so that a slow one can skip the largest cases."""
    on_cpu = probe().platform == "cpu"
    flops_per_second = _flops_per_second(1024 if on_cpu else 4096)
    bytes_per_second = 0.5e9 if on_cpu else 50e9
    return flops / flops_per_second + byte_count / bytes_per_second


@functools.cache
def _flops_per_second(size: int) -> float:
    x = jax.device_put(np.ones((size, size), np.float32))
    times = []
    for _ in range(4):
        start = time.perf_counter()
        jnp.matmul(x, x).block_until_ready()
        times.append(time.perf_counter() - start)
    return 2 * size**3 / min(times)
