"""Tiles in registers, in the layout of an accumulator.

`wgmma` and `mma.sync` lay an accumulator out alike. Each of four warps holds 16 of every 64 rows.
In each strip of 8 columns, a thread holds two neighbouring columns of two of its warp's rows.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels._jax.mosaic import Ref

WARPGROUP_ROWS = 64  # The rows of one accumulator of four warps. On Hopper this is `WGMMA_M`.
STRIP_COLUMNS = 8
LAYOUT = plgpu.Layout.WGMMA
# The layouts of a vector with one value for each row of a tile, or for each column.
PER_ROW, PER_COLUMN = LAYOUT.reduce(1), LAYOUT.reduce(0)


def zeros(rows: int, columns: int) -> jax.Array:
    return plgpu.layout_cast(jnp.zeros((rows, columns), jnp.float32), LAYOUT)


def iota(shape: tuple[int, ...], axis: int) -> jax.Array:
    """Returns a tile that holds each value's row (axis 0) or column (axis 1)."""
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=LAYOUT)


def broadcast_per_row(vector: jax.Array, like: jax.Array) -> jax.Array:
    """Repeats each row's value along that row, to the shape of `like`."""
    return lax.broadcast_in_dim(vector, like.shape, [0])


def load_broadcast(axis: int, gmem: Ref, start: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Loads one value for each row (axis 0) or column (axis 1), and broadcasts them to a tile."""
    window = gmem.at[pl.ds(start, shape[axis])]
    vector = plgpu.load(window, layout=PER_COLUMN if axis else PER_ROW, optimized=False)
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, shape, [axis]), LAYOUT)


def strips(tile: jax.Array) -> list[jax.Array]:
    return [
        tile[:, start : start + STRIP_COLUMNS] for start in range(0, tile.shape[1], STRIP_COLUMNS)
    ]


def map_strips(function: Callable[[jax.Array, int], jax.Array], tile: jax.Array) -> jax.Array:
    """Applies `function(strip, its first column)` to each strip of a tile.

    That first column is a constant, whereas an `iota` as wide as the tile would take registers.
    """
    parts = [function(strip, index * STRIP_COLUMNS) for index, strip in enumerate(strips(tile))]
    return jnp.concatenate(parts, axis=1)


def prevent_hoisting(value: jax.Array, loop_counter: jax.Array) -> jax.Array:
    """Returns `value`, but makes the compiler believe that it depends on a loop's counter.

    Otherwise the compiler computes all that follows from `value` before the loop, and spills it.
    The counter must not be negative.
    """
    return value + jnp.minimum(lax.optimization_barrier(loop_counter), 0)
