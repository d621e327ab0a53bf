"""Attention in XLA's own operations: the baseline to time, and what the "xla" target runs."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.attention.problem import Masks, Problem
from pallas_kernels.dtypes import at_least_float32

NO_KEYS = -0.7 * float(np.finfo(np.float32).max)  # JAX's log-sum-exp of a row that is all masked.


def attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    is_causal: bool = False,
    *,
    kv_length: jax.Array | None = None,
    **options: Any,
) -> Any:
    """Calls `jax.nn.dot_product_attention` with `options`. A `kv_length` joins any mask."""
    if kv_length is not None:
        # In a causal call, the queries are the last positions that count.
        later_queries = jnp.arange(q.shape[1], dtype=jnp.int32)[::-1, None]
        visible_keys = jnp.reshape(kv_length, (-1, 1, 1, 1)) - later_queries * int(is_causal)
        in_length = jnp.arange(k.shape[1], dtype=jnp.int32) < visible_keys
        mask = options.get("mask")
        options["mask"] = in_length if mask is None else jnp.logical_and(in_length, mask)
    operands = [q, k, v]
    # JAX 0.11 cannot run it in float16 on a CPU.
    if q.dtype == jnp.float16 and jax.__version_info__ < (0, 12) and jax.default_backend() == "cpu":
        operands = [*map(at_least_float32, operands)]
    causal = is_causal and kv_length is None
    results = jax.nn.dot_product_attention(*operands, is_causal=causal, **options)
    return jax.tree.map(lambda x: x.astype(q.dtype), results)


def split_heads(qkv: jax.Array, heads: int) -> list[jax.Array]:
    """Cuts (B, T, N + 2K, H) into q, k and v, where `heads` is N."""
    return jnp.split(qkv, [heads, (qkv.shape[2] + heads) // 2], axis=2)


def rope(x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    """Rotates the heads of x, which is (B, T, N, H). `cos` and `sin` are ([B,] T, H / 2).

    Each feature of a head's first half is paired with the one half a head later.
    """
    cos, sin = (at_least_float32(y)[..., None, :] for y in (cos, sin))
    cos, sin = (y if y.ndim == x.ndim else y[None] for y in (cos, sin))
    first, second = jnp.split(x, 2, axis=-1)
    halves = [first * cos - second * sin, second * cos + first * sin]
    return jnp.concatenate(halves, axis=-1).astype(x.dtype)


def append_kv_cache(
    qkv: jax.Array,
    k_cache: jax.Array,
    v_cache: jax.Array,
    start: jax.Array | int,
    rotation: tuple[jax.Array, jax.Array] | None = None,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Computes what `pallas_kernels.append_kv_cache` does."""

    def write(cache: jax.Array, new: jax.Array, start: jax.Array | int) -> jax.Array:
        axis = cache.ndim - 3
        return lax.dynamic_update_slice_in_dim(
            cache, new, start, axis, allow_negative_indices=False
        )

    q, k, v = split_heads(qkv, qkv.shape[2] - 2 * k_cache.shape[2])
    if rotation is not None:
        q, k = rope(q, *rotation), rope(k, *rotation)
    write_all = jax.vmap(write) if jnp.ndim(start) else write
    return q, write_all(k_cache, k, start), write_all(v_cache, v, start)


def attend(
    problem: Problem,
    scale: float,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    bias: jax.Array | None,
    masks: Masks,
) -> tuple[jax.Array, jax.Array]:
    """Returns the output and the log-sum-exp, with the kernels' meaning in every edge case.

    Unlike in JAX, a query that sees no key gives zeros, and a cache's unused part may hold NaN.
    """
    seen = _visible(problem, masks)
    k, v = zero_unused_cache(problem, masks, k, v)
    if bias is not None:
        bias = bias.astype(jnp.float32)
        seen &= bias > -jnp.inf
    # We write attention out, as the gradient of JAX's own cannot be lowered under strict promotion.
    k, v = (jnp.repeat(x, problem.group, axis=2) for x in (k, v))
    scores = jnp.einsum("btnh,bsnh->bnts", q, k, preferred_element_type=jnp.float32) * scale
    # A bias may lie below any finite value, so hidden scores are -inf unless all of a row's are.
    hidden = jnp.where(seen.any(axis=3, keepdims=True), -jnp.inf, NO_KEYS).astype(scores.dtype)
    scores = jnp.where(seen, scores if bias is None else scores + bias, hidden)
    probs = jax.nn.softmax(scores).astype(q.dtype)
    lse = jax.nn.logsumexp(scores, axis=3).mT
    out = jnp.einsum("bnts,bsnh->btnh", probs, v, preferred_element_type=jnp.float32)
    return jnp.where(seen.any(axis=3).mT[..., None], out, 0).astype(q.dtype), lse


def _visible(problem: Problem, masks: Masks) -> jax.Array:
    """Returns whether each query sees each key, in a shape that broadcasts to (B, N, T, S)."""
    query = jnp.arange(problem.queries, dtype=jnp.int32).reshape(1, 1, -1, 1)
    key = jnp.arange(problem.keys, dtype=jnp.int32).reshape(1, 1, 1, -1)
    seen = jnp.ones((1, 1, 1, 1), bool) if masks.dense is None else masks.dense
    if masks.query_lengths is not None:
        seen &= query < masks.query_lengths[:, None, None, None]
    if masks.key_lengths is not None:
        lengths = masks.key_lengths.clip(0, problem.keys)[:, None, None, None]
        seen &= key < lengths
        query += lengths - problem.queries if problem.cached else 0
    if masks.segments is not None:
        seen &= masks.segments[0][:, None, :, None] == masks.segments[1][:, None, None, :]
    left, right = problem.reach
    if left is not None:
        seen &= key >= query - left
    if right is not None:
        seen &= key <= query + right
    return seen


def zero_unused_cache(
    problem: Problem, masks: Masks, k: jax.Array, v: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Zeroes the keys and values past `kv_length`, which may hold NaN, if the call has one."""
    if not problem.cached or masks.key_lengths is None:
        return k, v
    lengths = masks.key_lengths

    def zero_past_length(x: jax.Array) -> jax.Array:
        in_use = jnp.arange(x.shape[1], dtype=jnp.int32) < lengths[:, None]
        return jnp.where(in_use[..., None, None], x, 0)

    return zero_past_length(k), zero_past_length(v)
