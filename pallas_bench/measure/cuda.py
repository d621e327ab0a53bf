"""Asks the CUDA driver which cards this process can see. It creates no context on them."""

import ctypes
import functools
import uuid

import jax


@functools.cache
def uuids() -> tuple[str, ...]:
    """Returns the cards' UUIDs in CUDA's order, as NVML spells them.

    CUDA and NVML number the cards differently, so an index cannot be passed from one to the other.
    """
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return ()
    count, device, raw = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(16)
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return ()
    found = []
    for index in range(count.value):
        failed = driver.cuDeviceGet(ctypes.byref(device), index)
        if failed or driver.cuDeviceGetUuid_v2(raw, device):
            return ()
        found.append(f"GPU-{uuid.UUID(bytes=raw.raw)}")
    return tuple(found)


def own_uuid() -> str | None:
    """Returns the UUID of JAX's first card, which need not be CUDA's first."""
    return dict(enumerate(uuids())).get(jax.local_devices()[0].local_hardware_id)
