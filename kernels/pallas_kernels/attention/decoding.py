"""Few queries: the heads that share keys become one head's rows, and the keys may be split."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import hardware, launch
from pallas_kernels._jax import mosaic
from pallas_kernels._jax.mosaic import Ref
from pallas_kernels.attention.problem import MOST_SPLITS, Operands, Problem
from pallas_kernels.attention.registers import ROWS
from pallas_kernels.attention.softmax import LOG2_E, LOWEST_ROW_MAX, LogSumExp
from pallas_kernels.hardware import Card
from pallas_kernels.indexing import divide
from pallas_kernels.launch import GRID

# Few queries: the heads that share keys become one head's rows, and the keys may be split.


MOST_FUSED_SPLITS = 16  # XLA takes two launches to merge many more.
MERGE_CYCLES = 4000  # An estimate for one such launch, in an SM's cycles.


def split_counts(problem: Problem, card: Card) -> list[int]:
    """Those worth trying."""
    filling = min(max(1, card.sms // (problem.batch * problem.kv_heads)), MOST_SPLITS)
    counts = {1, 2, 4, 8, MOST_FUSED_SPLITS, filling} if problem.decoding else {1}
    return sorted({min(count, math.ceil(problem.keys / ROWS)) for count in counts})


def merge_cycles(splits: int) -> int:
    return ((splits > 1) + (splits > MOST_FUSED_SPLITS)) * MERGE_CYCLES


def attend(
    forward: Callable[[bool, Operands], Any],
    problem: Problem,
    splits: int,
    with_lse: bool,
    operands: Operands,
) -> tuple[jax.Array, Any]:
    """Runs a forward kernel, which takes q as (batch, kv_heads, rows, size) when decoding.

    Returns the output and, if asked, the (batch, heads, padded queries) `LogSumExp`.
    """
    if not problem.decoding:
        out, lse = forward(with_lse, operands)
        return out, lse

    batch, queries, kv_heads, group = (
        problem.batch,
        problem.queries,
        problem.kv_heads,
        problem.group,
    )
    q = operands.q
    out, lse = forward(with_lse or splits > 1, _folded(problem, operands))
    out, lse = jax.tree.map(lambda x: x[:, :, : queries * group], (out, lse))
    if splits > 1:
        out, lse = _merge(splits, out, lse)
    out = out.reshape(batch, kv_heads, queries, group, -1).swapaxes(1, 2).reshape(q.shape)

    def unfolded(x: jax.Array) -> jax.Array:
        x = x.reshape(batch, kv_heads, queries, group).mT.reshape(batch, -1, queries)
        return jnp.pad(x, [(0, 0), (0, 0), (0, -queries % ROWS)])

    return out.astype(q.dtype), jax.tree.map(unfolded, lse) if with_lse else None


def _folded(problem: Problem, operands: Operands) -> Operands:
    (q, k, v, bias, masks), queries, group = operands, problem.queries, problem.group

    def like_scores(x: jax.Array | None) -> jax.Array | None:
        if x is None or x.shape[1:3] == (1, 1):
            return x
        batch, heads, _, keys = x.shape
        x = jnp.broadcast_to(x, (batch, max(heads, group), queries, keys))
        x = x.reshape(batch, -1, group, queries, keys).swapaxes(2, 3)
        return x.reshape(batch, -1, queries * group, keys)

    q = q.reshape(problem.batch, queries, problem.kv_heads, group, -1).swapaxes(1, 2)
    q = q.reshape(problem.batch, problem.kv_heads, queries * group, -1)
    ids = masks.segments and (jnp.repeat(masks.segments[0], group, axis=1), masks.segments[1])
    masks = masks._replace(segments=ids, dense=like_scores(masks.dense))
    return Operands(q, k, v, like_scores(bias), masks)


def _merge(splits: int, outs: jax.Array, lse: LogSumExp) -> tuple[jax.Array, LogSumExp]:
    """A chain fixes the order of the additions, and takes fewer launches than a reduction."""

    def parts(x: jax.Array) -> tuple[jax.Array, ...]:
        return jnp.unstack(x.reshape(-1, splits, *x.shape[1:]), axis=1)

    def per_value(x: jax.Array) -> tuple[jax.Array, ...]:
        return parts(jnp.broadcast_to(x[..., None], outs.shape))

    logs, shift = list(per_value(lse.log2)), None
    if lse.shift is not None:  # Every part is measured from the largest shift.
        shifts = per_value(lse.shift)
        shift = functools.reduce(jnp.maximum, shifts)
        for index, own in enumerate(shifts):
            logs[index] += jnp.maximum((own - shift) * LOG2_E, LOWEST_ROW_MAX / 2)
    (peak, out), *rest = zip(logs, parts(outs), strict=True)
    total = jnp.ones_like(peak)
    for log, part in rest:
        higher = jnp.maximum(peak, log)
        shrink, weight = jnp.exp2(peak - higher), jnp.exp2(log - higher)
        peak, total, out = higher, total * shrink + weight, out * shrink + part * weight
    merged = LogSumExp(peak + jnp.log2(total), shift)
    return out / total, jax.tree.map(lambda x: x[..., 0], merged)


# Starts a decoding step in one launch: rotates new queries and keys, and extends the cache.


type Pair = tuple[jax.Array, jax.Array]

LAYOUT = plgpu.Layout.WGMMA.reduce(0)  # It takes any multiple of 8 values.
HEAD_MULTIPLE = 16  # RoPE takes a head in halves.


def append(
    qkv: jax.Array, cache: Pair, start: jax.Array | int, rotation: Pair | None = None
) -> tuple[jax.Array, Pair]:
    """Returns q, and the cache with the new keys and values written in place.

    Args:
      qkv: (B, T, N + 2K, H), the heads of q, k and v. H is a multiple of 16.
      cache: Keys and values, each (B, S, K, H).
      start: The first new position. It is clamped as in `lax.dynamic_update_slice`.
      rotation: RoPE's cosines and sines, each with T × H / 2 values. They turn q and k, pairing
        each feature of a head's first half with the one half a head later.
    """
    rotation = jax.tree.map(lambda x: x.reshape(qkv.shape[1], -1), rotation)
    return _append(
        hardware.current_card(), qkv, cache, jnp.asarray(start, jnp.int32)[None], rotation
    )


@functools.partial(jax.jit, static_argnums=0)
def _append(
    card: Card, qkv: jax.Array, cache: Pair, start: jax.Array, rotation: Pair | None
) -> tuple[jax.Array, Pair]:
    batch, tokens, every, size = qkv.shape
    q_type = jax.ShapeDtypeStruct((batch, tokens, every - 2 * cache[0].shape[2], size), qkv.dtype)
    refs = [jax.new_ref(x) for x in cache]
    q = launch.launch(
        _one_head,
        qkv,
        start,
        rotation,
        *refs,
        card=card,
        name="pallas_cache_append",
        out_type=q_type,
        clusters=batch * tokens * every,
    )
    return q, (jax.freeze(refs[0]), jax.freeze(refs[1]))


def _one_head(qkv: Ref, start: Ref, rotation: Pair | None, keys: Ref, values: Ref, q: Ref) -> None:
    (_, tokens, every, size), heads, kv_heads = qkv.shape, q.shape[2], keys.shape[2]
    row, head = divide(lax.axis_index(GRID), every)
    batch, token = divide(row, tokens)
    halves = [pl.ds(0, size // 2), pl.ds(size // 2, size // 2)]

    def load(ref: Ref) -> jax.Array:
        return plgpu.load(ref, layout=LAYOUT, optimized=False).astype(jnp.float32)

    def store(ref: Ref, *index: jax.Array, parts: list[jax.Array]) -> None:
        for half, part in zip(halves, parts, strict=True):
            mosaic.store_with_conflicts(ref.at[batch, *index, half], part.astype(ref.dtype))

    plain = turned = [load(qkv.at[batch, token, head, half]) for half in halves]
    if rotation:
        (first, second), (cos, sin) = plain, (load(ref.at[token]) for ref in rotation)
        turned = [first * cos - second * sin, second * cos + first * sin]
    position = jnp.clip(start[0], 0, keys.shape[1] - tokens) + token
    key_head, value_head = head - heads, head - heads - kv_heads
    pl.when(key_head < 0)(lambda: store(q, token, head, parts=turned))
    pl.when((key_head >= 0) & (value_head < 0))(
        lambda: store(keys, position, key_head, parts=turned)
    )
    pl.when(value_head >= 0)(lambda: store(values, position, value_head, parts=plain))
