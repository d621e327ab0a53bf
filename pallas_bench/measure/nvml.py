"""The driver's view of the card, where NVML is installed. Nothing here is essential."""

import contextlib
import functools
import types
from typing import Any

from pallas_bench.measure import cuda

# The bits of nvmlClocksEventReasons that mean lost speed.
THROTTLE_REASONS = {
    0x2: "application clocks",
    0x4: "power cap",
    0x8: "hardware slowdown",
    0x20: "thermal (software)",
    0x40: "thermal (hardware)",
    0x80: "power brake",
}
# An operator locks the clocks to steady them, and dense math always reaches the power cap.
HARMLESS = (THROTTLE_REASONS[0x2], THROTTLE_REASONS[0x4])


@functools.cache
def _library() -> types.ModuleType | None:
    try:
        import pynvml

        pynvml.nvmlInit()
    except Exception:  # Not installed, or no driver.
        return None
    return pynvml


def driver_version() -> str | None:
    if nvml := _library():
        with contextlib.suppress(nvml.NVMLError):
            return str(nvml.nvmlSystemGetDriverVersion())
    return None


def gpu_state() -> dict[str, Any] | None:
    """Returns the present clocks, throttle reasons and other users of this process's card."""
    if (nvml := _library()) and (uuid := cuda.own_uuid()):
        with contextlib.suppress(nvml.NVMLError):
            handle = nvml.nvmlDeviceGetHandleByUUID(uuid)
            reasons = nvml.nvmlDeviceGetCurrentClocksEventReasons(handle)
            # Counted, since a container sees other process ids than the driver does.
            processes = nvml.nvmlDeviceGetComputeRunningProcesses(handle)
            return {
                "sm_mhz": nvml.nvmlDeviceGetClockInfo(handle, nvml.NVML_CLOCK_SM),
                "memory_mhz": nvml.nvmlDeviceGetClockInfo(handle, nvml.NVML_CLOCK_MEM),
                "throttled": [name for bit, name in THROTTLE_REASONS.items() if reasons & bit],
                "other_processes": max(0, len(processes) - 1),
            }
    return None
