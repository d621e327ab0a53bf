"""Every use of JAX's private parts is in this folder. This file has the smallest ones.

`meshes` is imported on first use, so a change in what it needs from JAX breaks only sharded calls.
"""

import contextlib
import os
from collections.abc import Iterator

import jax
from jax.experimental.mosaic.gpu import core as mosaic_core


def quiet_an_unused_cuda_plugin() -> None:
    """Installed only to compile, it would log a traceback about CUDA's missing libraries."""
    if not any(map(os.path.exists, ("/dev/nvidiactl", "/dev/dxg"))):  # The second is WSL's.
        os.environ.setdefault("JAX_SKIP_CUDA_CONSTRAINTS_CHECK", "1")


NO_MESH = jax.sharding.AbstractMesh((), ())


@contextlib.contextmanager
def default_types() -> Iterator[None]:
    """Kernels, and Mosaic's own rules, count on 32-bit scalars and on NumPy's promotion."""
    with jax.enable_x64(False), lenient_promotion():
        yield


@contextlib.contextmanager
def lenient_promotion() -> Iterator[None]:
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def promotion_is_strict() -> bool:
    dtypes, ranks = jax.numpy_dtype_promotion.value, jax.numpy_rank_promotion.value
    return bool(dtypes != "standard" or ranks != "allow")


def mosaic_has_lowered_a_kernel() -> bool:
    return bool(mosaic_core.KNOWN_KERNELS)
