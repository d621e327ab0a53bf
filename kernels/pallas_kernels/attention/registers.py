"""Tiles in registers. `wgmma` and `mma.sync` lay an accumulator out alike, 16 rows to a warp."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels._jax.mosaic import Ref

ROWS = 64  # Of one warpgroup's matmul.
STRIP = 8  # Columns in which each thread holds one pair of values a row.
LAYOUT = plgpu.Layout.WGMMA
PER_ROW, PER_COLUMN = LAYOUT.reduce(1), LAYOUT.reduce(0)


def zeros(rows: int, columns: int) -> jax.Array:
    return plgpu.layout_cast(jnp.zeros((rows, columns), jnp.float32), LAYOUT)


def iota(shape: tuple[int, ...], axis: int) -> jax.Array:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=LAYOUT)


def broadcast_per_row(vector: jax.Array, like: jax.Array) -> jax.Array:
    return lax.broadcast_in_dim(vector, like.shape, [0])


def load_broadcast(axis: int, gmem: Ref, start: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """A tile with one of a vector's values in each row (axis 0) or column."""
    window = gmem.at[pl.ds(start, shape[axis])]
    vector = plgpu.load(window, layout=PER_COLUMN if axis else PER_ROW, optimized=False)
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, shape, [axis]), LAYOUT)


def strips(value: jax.Array) -> list[jax.Array]:
    return [value[:, start : start + STRIP] for start in range(0, value.shape[1], STRIP)]


def map_strips(function: Callable[[jax.Array, int], jax.Array], value: jax.Array) -> jax.Array:
    """A strip's first column is a constant, where an index for each column takes registers."""
    parts = [function(strip, index * STRIP) for index, strip in enumerate(strips(value))]
    return jnp.concatenate(parts, axis=1)


def prevent_hoisting(value: jax.Array, counter: jax.Array) -> jax.Array:
    """Adds a 0 that the compiler cannot see, as `counter` is never negative.

    Otherwise it works out all that follows from `value` before the loop, and spills it.
    """
    return value + jnp.minimum(lax.optimization_barrier(counter), 0)
