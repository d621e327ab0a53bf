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

from pallas_kernels._jax.mosaic import Ref
from pallas_kernels.attention import registers
from pallas_kernels.attention.registers import broadcast_per_row
from pallas_kernels.indexing import divide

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

    def finish(
        self, real_rows: jax.Array | None, biased: bool, sinks: jax.Array | None
    ) -> tuple[jax.Array, LogSumExp]:
        """Returns the factor that normalises each row's output, and each row's log-sum-exp.

        `sinks` is one more logit for each row, or one for all. It joins only now, so that a large
        sink cannot push the keys' probabilities out of the range of float16.

        The rows from `real_rows` on are padding. Their factor is 0, and their log-sum-exp is huge,
        so that their probabilities are 0 in the backward pass.
        """
        row_max, row_sum = self.row_max, self.partial_sums.sum(axis=1)
        rescale: jax.Array | int = 1
        if sinks is not None:
            # With a bias the maximum is in base e, and without one it is in base 2.
            sinks, to_base_2 = (sinks, LOG2_E) if biased else (sinks * LOG2_E, 1.0)
            row_max = jnp.maximum(row_max, sinks)
            rescale = jnp.exp2((self.row_max - row_max) * to_base_2)
            row_sum = row_sum * rescale + jnp.exp2((sinks - row_max) * to_base_2)
        row_sum = jnp.maximum(row_sum, SMALLEST_ROW_SUM)
        inverse = rescale / row_sum
        log2 = jnp.log2(row_sum) if biased else row_max + jnp.log2(row_sum)
        if real_rows is not None:
            is_real = registers.iota(self.partial_sums.shape, 0).max(axis=1) < real_rows
            inverse = jnp.where(is_real, inverse, 0)
            log2 = jnp.where(is_real, log2, -LOWEST_ROW_MAX)
        return inverse, LogSumExp(log2, row_max if biased else None)


def load_sink(gmem: Ref, batch: jax.Array, head: jax.Array) -> jax.Array:
    """Loads one query head's sink as a float32."""
    return gmem[batch if gmem.shape[0] > 1 else 0, head].astype(jnp.float32)


def load_row_sinks(
    gmem: Ref | None,
    batch: jax.Array,
    head: jax.Array,
    split: jax.Array,
    *,
    first_row: jax.Array,
    rows: int,
    rows_per_query: int,
) -> jax.Array | None:
    """Loads the `sinks` of `Softmax.finish`, for some rows of one head of a forward kernel.

    When decoding, `rows_per_query` query heads take turns in those rows. A sink must count only
    once, so it is -inf in every split of the keys but the first.
    """
    if gmem is None:
        return None
    first_head = head * rows_per_query
    sinks = load_sink(gmem, batch, first_head)
    if rows_per_query > 1:
        row = first_row + registers.iota((rows, registers.STRIP_COLUMNS), 0).max(axis=1)
        _, head_in_group = divide(row, rows_per_query)
        for index in range(1, rows_per_query):
            sink = load_sink(gmem, batch, first_head + index)
            sinks = jnp.where(head_in_group == index, sink, sinks)
    return sinks + jnp.where(split == 0, jnp.float32(0), jnp.float32(-jnp.inf))


class LogSumExp(NamedTuple):
    """Each row's log-sum-exp, which is `shift + log2 * ln(2)`.

    With a bias, `shift` is the row's largest logit, and without one it is None. A bias such as -1e9
    would leave no bits for the logarithm of the row's sum, if one float32 had to hold both.
    """

    log2: jax.Array
    shift: jax.Array | None = None
