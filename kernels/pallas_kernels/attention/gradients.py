"""The arithmetic of the backward pass, which the kernels of every generation share.

The forward pass is `S = Q @ K.T`, `P = softmax(scale * S)` and `O = P @ V`. It saves O and each
row's log-sum-exp, `lse`. Given dO, the gradient of O, a backward kernel computes for each tile:

    P  = exp(scale * S - lse)      `probabilities`
    dP = dO @ V.T
    dS = P * (dP - delta)          `score_gradients`, where `delta` is each row's sum of O * dO
    dV += P.T @ dO
    dK += scale * dS.T @ Q
    dQ += scale * dS @ K

The last line needs care if the keys have a large mean. Each row of dS sums to 0, so in exact
arithmetic the mean adds nothing to dQ. But dS is rounded to 16 bits, and `delta` comes from a
rounded O, so a row sums to a small error instead, which the mean multiplies. `KeyMeanCorrection`
takes that product out again.

A soft cap multiplies dS by the cap's slope, on its way to dK and dQ. A sink is one more column of
P, whose value is 0, so its gradient is `-P * delta`. With either, a row of dS has a true sum that
is not 0, and `RowSums` tells the error from it.
"""

from __future__ import annotations

import functools
import operator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels._jax.mosaic import Ref
from pallas_kernels.attention import registers, soft_cap
from pallas_kernels.attention.masks import TileLoop, Tiling, clip
from pallas_kernels.attention.problem import Problem
from pallas_kernels.attention.registers import STRIP_COLUMNS, WARPGROUP_ROWS, broadcast_per_row
from pallas_kernels.attention.softmax import LOG2_E, LogSumExp
from pallas_kernels.indexing import divide

# The correction visits one in this many of the unmasked key tiles again. As the sequence grows, the
# error of their mean then shrinks as fast as the gradient itself does.
SAMPLING_INTERVAL = 8
SMALLEST_UNIT = 2.0**-30


class Gradients(NamedTuple):
    """What a backward pass returns. Every array starts with the batch axis."""

    qkv: list[jax.Array]  # The gradients of q, k and v, or that of the packed array.
    bias: jax.Array | None = None
    sinks: jax.Array | None = None  # Each sequence's part.


def probabilities(logits: jax.Array, lse: LogSumExp) -> jax.Array:
    """Recomputes a tile of P. `lse` has been broadcast to the tile's shape.

    Without a bias, the logits are `scale * log2(e) * S`. With one they are `scale * S + bias`, and
    change to base 2 only after the shift is subtracted, as in the forward pass.
    """
    if lse.shift is not None:
        # Keys past the end have no bias. Under a huge one, their probabilities would overflow.
        logits = jnp.minimum(logits - lse.shift, 0) * LOG2_E
    return jnp.exp2(logits - lse.log2)


def score_gradients(probs: jax.Array, prob_grads: jax.Array, delta: jax.Array) -> jax.Array:
    """Returns a tile of dS from P and dP. `delta` has been broadcast to the tile's shape."""
    return probs * (prob_grads - delta)


def sink_gradients(sinks: jax.Array, lse: LogSumExp, delta: jax.Array) -> jax.Array:
    """Returns each row's part of its sink's gradient, inside a kernel or outside."""
    logits = sinks.astype(jnp.float32) * (LOG2_E if lse.shift is None else 1.0)
    # Rounding could take the probability of a huge sink far above 1.
    return 0 - jnp.minimum(probabilities(logits, lse), 1) * delta


def sum_sink_gradients(
    problem: Problem, sinks: jax.Array | None, lse: LogSumExp, delta: jax.Array
) -> jax.Array | None:
    """Has XLA sum the gradient of any sinks over the queries, as (batch, heads) in float32."""
    if sinks is None:
        return None
    lse, delta = jax.tree.map(lambda x: x[..., : problem.queries], (lse, delta))
    return sink_gradients(sinks[..., None], lse, delta).sum(axis=2)


def delta(out: jax.Array, out_grad: jax.Array) -> jax.Array:
    """Has XLA sum `out * out_grad` over each row, as (batch, heads, queries rounded up to 64)."""
    sums = (out.astype(jnp.float32) * out_grad.astype(jnp.float32)).sum(axis=-1).mT
    return jnp.pad(sums, [(0, 0), (0, 0), (0, -out.shape[1] % WARPGROUP_ROWS)])


def packed_gradient_ref(problem: Problem, qkv: jax.Array) -> jax.Ref | None:
    """If q, k and v are packed in one array, returns the one that takes all three gradients."""
    return jax.new_ref(jax.lax.empty(qkv.shape, qkv.dtype)) if problem.packed else None


def destination(own_gmem: Ref | None, packed_gmem: Ref | None) -> Ref:
    """Returns the array that a gradient goes to. A kernel is given exactly one of these two."""
    gmem = own_gmem if packed_gmem is None else packed_gmem
    assert gmem is not None
    return gmem


class RowSums(NamedTuple):
    """Sums along the rows of dS, from which `error` finds what rounding has added to each row.

    The first is one strip wide, so threads add it up only once. The others are vectors, which take
    half the registers.

    Attributes:
      rounded: The sum of the rounded dS. Under a soft cap, the sum before rounding is subtracted.
      before_cap: Under a soft cap, the sum of dS without the slope, which shows `delta`'s error.
      slopes: Under a soft cap, the sum of P times the slope, with which that error reaches dS.
    """

    rounded: jax.Array
    before_cap: jax.Array | None = None
    slopes: jax.Array | None = None

    @classmethod
    def zeros(cls, problem: Problem) -> RowSums:
        zeros = registers.zeros(WARPGROUP_ROWS, STRIP_COLUMNS)
        if problem.soft_cap is None:
            return cls(zeros)
        per_row = plgpu.layout_cast(jnp.zeros(WARPGROUP_ROWS, jnp.float32), registers.PER_ROW)
        return cls(zeros, per_row, per_row)

    def through_cap(
        self, score_grads: jax.Array, probs: jax.Array, tanh: jax.Array
    ) -> tuple[jax.Array, RowSums]:
        """Multiplies a tile of dS by the slope of any soft cap. Returns it, and the new sums."""
        if self.before_cap is None or self.slopes is None:
            return score_grads, self
        rounded, sloped = self.rounded, []
        before_cap = slopes = registers.zeros(WARPGROUP_ROWS, STRIP_COLUMNS)
        # Going strip by strip frees each strip's registers before the next one needs its own.
        for grads, weights, strip in zip(
            *map(registers.strips, (score_grads, probs, tanh)), strict=True
        ):
            slope = soft_cap.slope(strip)
            sloped.append(grads * slope)
            rounded, before_cap, slopes = lax.optimization_barrier(
                (rounded - sloped[-1], before_cap + grads, slopes + weights * slope)
            )
        sums = RowSums(
            rounded, self.before_cap + before_cap.sum(axis=1), self.slopes + slopes.sum(axis=1)
        )
        return jnp.concatenate(sloped, axis=1), lax.optimization_barrier(sums)

    def add_rounded(self, score_grads: jax.Array) -> RowSums:
        strips = registers.strips(score_grads.astype(jnp.float32))
        return self._replace(rounded=functools.reduce(operator.add, strips, self.rounded))

    def error(self, sink_grads: jax.Array | None) -> jax.Array:
        """Returns each row's error. Without one, the keys' and the sink's gradients sum to 0."""
        total = self.rounded.sum(axis=1) if self.before_cap is None else self.before_cap
        if sink_grads is not None:
            total += sink_grads
        if self.slopes is None:
            return total
        return self.rounded.sum(axis=1) + total * self.slopes


def correction_loop(tiling: Tiling, loop: TileLoop) -> TileLoop:
    """Returns the key tiles that the correction visits, out of those of the main `loop`.

    A key that a row does not see must not enter that row's mean. Every row sees all of an unmasked
    tile, so the plain mean of a few such tiles will do. If there are none, or if a bias could hide
    any key, the correction visits all tiles and weights each key by its probability.
    """
    if tiling.problem.biased:
        return loop
    unmasked = loop.steps - loop.masked_steps
    steps = jnp.where(
        unmasked > 0, divide(unmasked + SAMPLING_INTERVAL - 1, SAMPLING_INTERVAL)[0], loop.steps
    )
    masked_steps = jnp.where(unmasked > 0, 0, steps)
    # If the compiler sees that a loop takes at most one step, it hoists that loop's descriptors.
    steps, masked_steps = lax.optimization_barrier((steps, masked_steps))
    return TileLoop(steps, masked_steps, lambda step: loop.tile_at(loop.steps - steps + step))


class KeyMeanCorrection(NamedTuple):
    """Extra score gradients that cancel the error in the sum of each row of dS.

    A kernel for dQ adds up each row of the rounded dS in its main loop. In the `correction_loop` it
    then multiplies these extra gradients by the keys, which subtracts the row's error times the
    keys' mean from dQ.

    The extra gradients are so small that float16 would flush them to 0. Each row therefore has a
    unit of its own, and the kernel holds dQ in that unit while it adds the correction.
    """

    unit: jax.Array
    per_key: jax.Array  # In units: the extra gradient of a key, or its factor to the probability.

    @classmethod
    def of(cls, row_errors: jax.Array, tiling: Tiling, loop: TileLoop) -> KeyMeanCorrection:
        """Takes the result of `RowSums.error`, and the `correction_loop`."""
        per_key = 0 - row_errors
        if not tiling.problem.biased:
            keys = jnp.where(loop.masked_steps < loop.steps, loop.steps * tiling.tile_columns, 1)
            per_key *= 1 / keys.astype(jnp.float32)
        unit = clip(abs(per_key), SMALLEST_UNIT, 1.0)
        return cls(unit, per_key / unit)

    def to_units(self, q_grad: jax.Array) -> jax.Array:
        return q_grad * broadcast_per_row(1 / self.unit, q_grad)

    def from_units(self, q_grad: jax.Array, scale: float) -> jax.Array:
        """Undoes `to_units`, and applies the call's scale in the same multiplication."""
        return q_grad * broadcast_per_row(self.unit * scale, q_grad)

    def weighted_gradients(self, probs: jax.Array) -> jax.Array:
        """Returns the extra gradients of a masked or biased tile, from its probabilities."""
        return probs * broadcast_per_row(self.per_key, probs)

    def uniform_gradients(self, columns: int) -> jax.Array:
        """Returns the extra gradients of an unmasked tile, which are the same for every key."""
        tile = lax.broadcast_in_dim(self.per_key, (WARPGROUP_ROWS, columns), [0])
        return plgpu.layout_cast(tile, registers.LAYOUT)
