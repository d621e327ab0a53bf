"""The online softmax of a tile's rows, in base 2."""

import functools
import math
import operator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.ops.attention import registers
from pallas_kernels.ops.attention.registers import along_rows

LOG2_E = math.log2(math.e)
# Both are finite, so that a row with no keys gives zeros and not NaN.
LOWEST_PEAK, LEAST_TOTAL = -1e38, 1e-30


class Softmax(NamedTuple):
    peak: jax.Array
    totals: jax.Array  # One strip wide: threads exchange their sums only once, at the end.

    @classmethod
    def empty(cls, rows: int) -> "Softmax":
        peak = plgpu.layout_cast(jnp.full(rows, LOWEST_PEAK, jnp.float32), registers.PER_ROW)
        return cls(peak, registers.zeros(rows, registers.STRIP))

    def absorb(self, scores: jax.Array, scale: float) -> tuple["Softmax", jax.Array, jax.Array]:
        """Also gives the weights of these scores, and the factor by which earlier ones shrink.

        `scale` includes log2(e).
        """
        peak = jnp.maximum(self.peak, scores.max(axis=1) * scale)
        shrink = jnp.exp2(self.peak - peak)
        weights = jnp.exp2(scores * scale - along_rows(peak, scores))
        earlier = self.totals * along_rows(shrink, self.totals)
        totals = functools.reduce(operator.add, registers.strips(weights), earlier)
        # Keeps this work ahead of the next wait, under the matmul that is still running.
        peak, totals, weights, shrink = lax.optimization_barrier((peak, totals, weights, shrink))
        return Softmax(peak, totals), weights, shrink

    def finish(self, counted: jax.Array | None = None) -> tuple[jax.Array, jax.Array]:
        """The factor that normalises each row, and log2 of its sum of exponentials.

        Rows from `counted` on are padding. Their sum is huge, so they weigh nothing going backward.
        """
        total = jnp.maximum(self.totals.sum(axis=1), LEAST_TOTAL)
        inverse, lse = 1 / total, self.peak + jnp.log2(total)
        if counted is None:
            return inverse, lse
        real = registers.indices(self.totals.shape, 0).max(axis=1) < counted
        return jnp.where(real, inverse, 0), jnp.where(real, lse, -LOWEST_PEAK)
