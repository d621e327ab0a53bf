"""The online softmax, which takes each row's scores one tile at a time. It works in base 2."""

from __future__ import annotations

import functools
import math
import operator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention import registers
from pallas_kernels.attention.registers import broadcast_per_row

LOG2_E = math.log2(math.e)
# These stand in for -inf and 0, so that a row with no keys gives zeros and not NaN.
LOWEST_ROW_MAX = float(jnp.finfo(jnp.float32).min)
SMALLEST_ROW_SUM = 1e-30


class Softmax(NamedTuple):
    """Each row's largest scaled score so far, and its sum of exponentials relative to that."""

    row_max: jax.Array
    # Each thread sums its own columns, one strip wide. Threads add these up only once, at the end.
    partial_sums: jax.Array

    @classmethod
    def empty(cls, rows: int) -> Softmax:
        row_max = plgpu.layout_cast(jnp.full(rows, LOWEST_ROW_MAX, jnp.float32), registers.PER_ROW)
        return cls(row_max, registers.zeros(rows, registers.STRIP_COLUMNS))

    def update(
        self, scores: jax.Array, scale: float | None
    ) -> tuple[Softmax, jax.Array, jax.Array]:
        """Takes in one tile of scores.

        Args:
          scale: The call's scale times log2(e). It is None if the scores have been scaled and have
            had a bias added. Those change to base 2 only after the maximum is subtracted, so that a
            huge bias cancels exactly.

        Returns:
          The new state, the tile's probabilities before their division by the row sums, and the
          factor that rescales each row's earlier results to its new maximum.
        """
        if scale is None:
            row_max = jnp.maximum(self.row_max, scores.max(axis=1))
            rescale = jnp.exp2((self.row_max - row_max) * LOG2_E)
            probs = jnp.exp2((scores - broadcast_per_row(row_max, scores)) * LOG2_E)
        else:
            row_max = jnp.maximum(self.row_max, scores.max(axis=1) * scale)
            rescale = jnp.exp2(self.row_max - row_max)
            probs = jnp.exp2(scores * scale - broadcast_per_row(row_max, scores))
        earlier_sums = self.partial_sums * broadcast_per_row(rescale, self.partial_sums)
        sums = functools.reduce(operator.add, registers.strips(probs), earlier_sums)
        # The barrier keeps this work ahead of the next wait, under the matmul that is running.
        row_max, sums, probs, rescale = lax.optimization_barrier((row_max, sums, probs, rescale))
        return Softmax(row_max, sums), probs, rescale

    def finish(self, real_rows: jax.Array | None, biased: bool) -> tuple[jax.Array, LogSumExp]:
        """Returns the inverse of each row's sum, and each row's log-sum-exp.

        The rows from `real_rows` on are padding. Their inverse is 0, and their log-sum-exp is huge,
        so that their probabilities are 0 in the backward pass.
        """
        row_sum = jnp.maximum(self.partial_sums.sum(axis=1), SMALLEST_ROW_SUM)
        inverse = 1 / row_sum
        log2 = jnp.log2(row_sum) if biased else self.row_max + jnp.log2(row_sum)
        if real_rows is not None:
            is_real = registers.iota(self.partial_sums.shape, 0).max(axis=1) < real_rows
            inverse = jnp.where(is_real, inverse, 0)
            log2 = jnp.where(is_real, log2, -LOWEST_ROW_MAX)
        return inverse, LogSumExp(log2, self.row_max if biased else None)


class LogSumExp(NamedTuple):
    """Each row's log-sum-exp, which is `shift + log2 * ln(2)`.

    With a bias, `shift` is the row's largest logit, and without one it is None. A bias such as -1e9
    would leave no bits for the logarithm of the row's sum, if one float32 had to hold both.
    """

    log2: jax.Array
    shift: jax.Array | None = None
