"""XLA's part in the backward pass of any generation."""

import functools
import operator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels._jax.mosaic import Ref
from pallas_kernels.attention import registers
from pallas_kernels.attention.masks import TileLoop, Tiling, clip
from pallas_kernels.attention.problem import Problem
from pallas_kernels.attention.registers import ROWS, STRIP, broadcast_per_row
from pallas_kernels.indexing import divide

# XLA's part in the backward pass of any generation.


def delta(out: jax.Array, out_grad: jax.Array) -> jax.Array:
    """Each row's sum of `out * out_grad`, as (batch, heads, queries rounded up to 64)."""
    sums = (out.astype(jnp.float32) * out_grad.astype(jnp.float32)).sum(axis=-1).mT
    return jnp.pad(sums, [(0, 0), (0, 0), (0, -out.shape[1] % ROWS)])


def packed_ref(problem: Problem, qkv: jax.Array) -> Ref:
    """The one array that takes all three gradients, if the problem is packed."""
    return jax.new_ref(jax.lax.empty(qkv.shape, qkv.dtype)) if problem.packed else None


# Keeps an offset that all keys share out of q's gradient.
#
# A row's score gradients sum to 0, so such an offset adds nothing to `score_grads @ k`. Rounded to
# 16 bits, and with `delta` taken from a rounded output, they sum to a small residue instead, which
# multiplies the offset. So the kernels for q's gradient add up each row's residue, and then visit
# some tiles of keys again to subtract the residue times the mean of those keys.


# One unmasked tile in this many is visited again. The error of their mean then shrinks with the
# sequence's length as fast as the gradient itself does.
SAMPLING = 8
SMALLEST_UNIT = 2.0**-30


def empty() -> jax.Array:
    """The sums are one strip wide, so that threads exchange them only once, at the end."""
    return registers.zeros(ROWS, STRIP)


def add(sums: jax.Array, rounded_grads: jax.Array) -> jax.Array:
    strips = registers.strips(rounded_grads.astype(jnp.float32))
    return functools.reduce(operator.add, strips, sums)


def second_walk(tiling: Tiling, walk: TileLoop) -> TileLoop:
    """The tiles to visit again. A key that a row does not see must not enter that row's mean.

    Every row sees all of an unmasked tile, so the plain mean of a few such tiles will do. If there
    are none, or a bias could hide any key, it is the mean of all tiles under the softmax's weights.
    """
    if tiling.problem.biased:
        return walk
    unmasked = walk.steps - walk.masked
    steps = jnp.where(unmasked > 0, divide(unmasked + SAMPLING - 1, SAMPLING)[0], walk.steps)
    masked = jnp.where(unmasked > 0, 0, steps)
    # Where the compiler sees that a loop takes one step at most, it hoists its descriptors.
    steps, masked = lax.optimization_barrier((steps, masked))
    return TileLoop(steps, masked, lambda step: walk.tile(walk.steps - steps + step))


class Correction(NamedTuple):
    """Score gradients that take each row's residue away, in a `unit` of each row's own.

    In float16 they would otherwise underflow. The caller counts q's gradient in that unit while it
    adds their product with the keys.
    """

    unit: jax.Array
    multiple: jax.Array  # Of each key's weight.

    @classmethod
    def of(cls, sums: jax.Array, tiling: Tiling, walk: TileLoop) -> "Correction":
        """`walk` is the second walk."""
        share = 0 - sums.sum(axis=1)
        if not tiling.problem.biased:
            keys = jnp.where(walk.masked < walk.steps, walk.steps * tiling.tile_columns, 1)
            share *= 1 / keys.astype(jnp.float32)
        unit = clip(abs(share), SMALLEST_UNIT, 1.0)
        return cls(unit, share / unit)

    def into_units(self, q_grad: jax.Array) -> jax.Array:
        return q_grad * broadcast_per_row(1 / self.unit, q_grad)

    def from_units(self, q_grad: jax.Array, scale: float) -> jax.Array:
        return q_grad * broadcast_per_row(self.unit * scale, q_grad)

    def weighted(self, weights: jax.Array) -> jax.Array:
        """For a masked or biased tile, from the softmax's weights."""
        return weights * broadcast_per_row(self.multiple, weights)

    def even(self, columns: int) -> jax.Array:
        """For any other tile."""
        spread = lax.broadcast_in_dim(self.multiple, (ROWS, columns), [0])
        return plgpu.layout_cast(spread, registers.LAYOUT)
