"""Decoding: attention for a few queries over a long cache.

With so few queries, a tile of rows would be nearly empty and most SMs would have no work. Two
changes fix that, and both use the ordinary forward kernels:
- The query heads that share keys are folded into the rows of one head, so each key is read once.
- The keys are cut into `splits` parts, each for a block of its own, and XLA merges the results.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from pallas_kernels.attention.problem import MOST_SPLITS, Operands, Problem
from pallas_kernels.attention.registers import WARPGROUP_ROWS
from pallas_kernels.attention.softmax import LOG2_E, LOWEST_ROW_MAX, LogSumExp
from pallas_kernels.hardware import Card

MOST_SPLITS_IN_ONE_MERGE = 16  # XLA takes two launches to merge many more.


def run_forward(
    kernel: Callable[[bool, Operands], tuple[jax.Array, LogSumExp | None]],
    problem: Problem,
    splits: int,
    with_lse: bool,
    operands: Operands,
) -> tuple[jax.Array, LogSumExp | None]:
    """Runs `kernel(with_lse, operands)`. If the problem is decoding, it folds and merges around it.

    Returns the output and, if `with_lse`, the log-sum-exp as (batch, heads, padded queries).
    """
    if not problem.decoding:
        return kernel(with_lse, operands)

    batch, queries = problem.batch, problem.queries
    folded_axes = batch, problem.kv_heads, queries, problem.group
    results = kernel(with_lse or splits > 1, _fold_heads(problem, operands))
    out, lse = jax.tree.map(lambda x: x[:, :, : queries * problem.group], results)
    if splits > 1:
        out, lse = _merge_splits(splits, out, lse)
    out = out.reshape(*folded_axes, -1).swapaxes(1, 2).reshape(batch, queries, problem.heads, -1)

    def unfold_heads(per_row: jax.Array) -> jax.Array:
        per_query = per_row.reshape(folded_axes).mT.reshape(batch, -1, queries)
        return jnp.pad(per_query, [(0, 0), (0, 0), (0, -queries % WARPGROUP_ROWS)])

    return out.astype(operands.q.dtype), jax.tree.map(unfold_heads, lse) if with_lse else None


def _fold_heads(problem: Problem, operands: Operands) -> Operands:
    """Makes q (batch, kv_heads, queries × group, head size), and the bias and masks to match."""
    queries, group, masks = problem.queries, problem.group, operands.masks

    def fold_like_scores(x: jax.Array | None) -> jax.Array | None:
        if x is None or x.shape[1:3] == (1, 1):
            return x
        batch, heads, _, keys = x.shape
        x = jnp.broadcast_to(x, (batch, max(heads, group), queries, keys))
        x = x.reshape(batch, -1, group, queries, keys).swapaxes(2, 3)
        return x.reshape(batch, -1, queries * group, keys)

    q = operands.q.reshape(problem.batch, queries, problem.kv_heads, group, -1).swapaxes(1, 2)
    q = q.reshape(problem.batch, problem.kv_heads, queries * group, -1)
    if masks.segments is not None:
        query_ids, key_ids = masks.segments
        masks = masks._replace(segments=(jnp.repeat(query_ids, group, axis=1), key_ids))
    masks = masks._replace(dense=fold_like_scores(masks.dense))
    return operands._replace(q=q, bias=fold_like_scores(operands.bias), masks=masks)


def _merge_splits(splits: int, outs: jax.Array, lse: LogSumExp) -> tuple[jax.Array, LogSumExp]:
    """Averages the splits' outputs, each weighted by its share of the softmax's sum.

    A chain of additions fixes their order, and takes XLA fewer launches than a reduction does.
    """

    def by_split(x: jax.Array) -> tuple[jax.Array, ...]:
        return jnp.unstack(x.reshape(-1, splits, *x.shape[1:]), axis=1)

    def like_outs(per_row: jax.Array) -> jax.Array:
        return jnp.broadcast_to(per_row[..., None], outs.shape)

    log_sums, shift = list(by_split(like_outs(lse.log2))), None
    if lse.shift is not None:  # Measure every split's sum from the largest shift.
        shifts = by_split(like_outs(lse.shift))
        shift = functools.reduce(jnp.maximum, shifts)
        for split, own_shift in enumerate(shifts):
            log_sums[split] += jnp.maximum((own_shift - shift) * LOG2_E, LOWEST_ROW_MAX / 2)

    (largest, out), *others = zip(log_sums, by_split(outs), strict=True)
    total = jnp.ones_like(largest)
    for log_sum, split_out in others:
        new_largest = jnp.maximum(largest, log_sum)
        rescale, weight = jnp.exp2(largest - new_largest), jnp.exp2(log_sum - new_largest)
        total = total * rescale + weight
        out = out * rescale + split_out * weight
        largest = new_largest
    merged = LogSumExp(largest + jnp.log2(total), shift)
    return out / total, jax.tree.map(lambda x: x[..., 0], merged)


def split_counts(problem: Problem, card: Card) -> list[int]:
    """Returns the numbers of splits that are worth trying."""
    if not problem.decoding:
        return [1]
    fills_card = min(max(1, card.sms // (problem.batch * problem.kv_heads)), MOST_SPLITS)
    key_tiles = math.ceil(problem.keys / WARPGROUP_ROWS)
    counts = 1, 2, 4, 8, MOST_SPLITS_IN_ONE_MERGE, fills_card
    return sorted({min(count, key_tiles) for count in counts})
