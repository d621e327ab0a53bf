"""Every use of the private parts of JAX, Mosaic GPU and MLIR. Look here when a new JAX breaks us.

    mosaic    What a Pallas kernel needs and Pallas cannot express, and the type of a ref
    lowering  Caches that Mosaic uses while it lowers one of our kernels
    emit      The MLIR behind the `thread` package
    meshes    Two JAX primitives: one for sharded calls, and one that shields a kernel's lowering

`meshes` needs the most from JAX, so it is imported on first use. If it breaks, the library still
imports, and compiled calls under JAX's default settings still work outside a mesh.

This file has what the library needs of JAX's global settings and state.
"""

import contextlib
import os
from collections.abc import Iterator

import jax
from jax._src import core
from jax.experimental.mosaic.gpu import core as mosaic_core

NO_MESH = jax.sharding.AbstractMesh((), ())


def quiet_an_unused_cuda_plugin() -> None:
    """Stops JAX's CUDA plugin from logging a traceback on a machine with no card.

    There the plugin is installed only to compile, and CUDA's libraries are missing.
    """
    if not any(map(os.path.exists, ("/dev/nvidiactl", "/dev/dxg"))):  # The second is WSL's.
        os.environ.setdefault("JAX_SKIP_CUDA_CONSTRAINTS_CHECK", "1")


@contextlib.contextmanager
def default_types() -> Iterator[None]:
    """Restores 32-bit scalars and standard promotion, which kernels and Mosaic's rules rely on."""
    with jax.enable_x64(False), lenient_promotion():
        yield


@contextlib.contextmanager
def lenient_promotion() -> Iterator[None]:
    """Allows implicit promotion of dtypes and of ranks, whatever the caller has set."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def promotion_is_strict() -> bool:
    """Returns whether the caller has restricted the promotion of dtypes or of ranks."""
    dtypes, ranks = jax.numpy_dtype_promotion.value, jax.numpy_rank_promotion.value
    return bool(dtypes != "standard" or ranks != "allow")


def is_tracing() -> bool:
    """Returns whether any of JAX's transformations, such as `jit` or `grad`, is under way."""
    return not core.trace_state_clean()


def mosaic_has_lowered_a_kernel() -> bool:
    return bool(mosaic_core.KNOWN_KERNELS)
