"""Accumulators, and the care that ptxas needs to keep `wgmma` asynchronous."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.core import Ref

ROWS = 64  # Of one `wgmma`, and so of one accumulator.


def with_accumulators(body: Callable[..., Any], *columns: int, dtype: str = "float32") -> Any:
    return pl.run_scoped(body, *(plgpu.ACC((ROWS, count), jnp.dtype(dtype)) for count in columns))


def result(acc: Ref, still_running: int = 0) -> jax.Array:
    """Waits for all but the last `wgmma`s. The barrier keeps uses of the value after the wait."""
    return lax.optimization_barrier(plgpu.wgmma_accumulator_load(acc, wait_n=still_running))


def rounded(value: jax.Array, dtype: Any) -> jax.Array:
    """Keeps values rounded in pairs. Rounding them singly makes ptxas serialise the `wgmma`s."""
    return value if value.dtype == dtype else lax.optimization_barrier(value.astype(dtype))
