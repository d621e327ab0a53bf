"""The online softmax of a tile's rows, in base 2."""

import functools
import math
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention import registers
from pallas_kernels.attention.registers import broadcast_per_row

LOG2_E = math.log2(math.e)
# Both are finite, so that a row with no keys gives zeros and not NaN.
LOWEST_ROW_MAX, SMALLEST_ROW_SUM = float(jnp.finfo(jnp.float32).min), 1e-30


class LogSumExp(NamedTuple):
    """Each row's log-sum-exp is `shift + log2 * ln(2)`.

    With a bias, `shift` is the row's largest logit, and without one it is None. A bias such as -1e9
    would leave no bits for the logarithm of the row's sum, if one float32 had to hold both.
    """

    log2: Any
    shift: Any = None


class Softmax(NamedTuple):
    peak: jax.Array
    totals: jax.Array  # One strip wide: threads exchange their sums only once, at the end.

    @classmethod
    def empty(cls, rows: int) -> "Softmax":
        peak = plgpu.layout_cast(jnp.full(rows, LOWEST_ROW_MAX, jnp.float32), registers.PER_ROW)
        return cls(peak, registers.zeros(rows, registers.STRIP))

    def update(
        self, scores: jax.Array, scale: float | None
    ) -> tuple["Softmax", jax.Array, jax.Array]:
        """Also gives the weights of these scores, and the factor by which earlier ones shrink.

        `scale` includes log2(e). It is None for scores that are already scaled and have a bias.
        Those change base only after the peak is subtracted, so that a huge bias cancels exactly.
        """
        if scale is None:
            peak = jnp.maximum(self.peak, scores.max(axis=1))
            shrink = jnp.exp2((self.peak - peak) * LOG2_E)
            weights = jnp.exp2((scores - broadcast_per_row(peak, scores)) * LOG2_E)
        else:
            peak = jnp.maximum(self.peak, scores.max(axis=1) * scale)
            shrink = jnp.exp2(self.peak - peak)
            weights = jnp.exp2(scores * scale - broadcast_per_row(peak, scores))
        earlier = self.totals * broadcast_per_row(shrink, self.totals)
        totals = functools.reduce(operator.add, registers.strips(weights), earlier)
        # Keeps this work ahead of the next wait, under the matmul that is still running.
        peak, totals, weights, shrink = lax.optimization_barrier((peak, totals, weights, shrink))
        return Softmax(peak, totals), weights, shrink

    def finish(self, counted: jax.Array | None, biased: bool) -> tuple[jax.Array, LogSumExp]:
        """The factor that normalises each row, and its log-sum-exp.

        Rows from `counted` on are padding. Their sum is huge, so they weigh nothing going backward.
        """
        total = jnp.maximum(self.totals.sum(axis=1), SMALLEST_ROW_SUM)
        inverse, log2 = 1 / total, jnp.log2(total) if biased else self.peak + jnp.log2(total)
        if counted is not None:
            real = registers.iota(self.totals.shape, 0).max(axis=1) < counted
            inverse, log2 = jnp.where(real, inverse, 0), jnp.where(real, log2, -LOWEST_ROW_MAX)
        return inverse, LogSumExp(log2, self.peak if biased else None)
