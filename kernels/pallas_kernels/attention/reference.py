"""Attention in XLA's own operations: the baseline to time, and what the "xla" target runs."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.attention.problem import Masks, Operands, Problem
from pallas_kernels.dtypes import at_least_float32

NO_KEYS = -0.7 * float(np.finfo(np.float32).max)  # JAX's log-sum-exp of a row that is all masked.


def attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    is_causal: bool = False,
    *,
    kv_length: jax.Array | None = None,
    logits_soft_cap: float | None = None,
    sinks: jax.Array | None = None,
    local_window_size: Any = None,
    **options: Any,
) -> Any:
    """Calls `jax.nn.dot_product_attention` with `options`, or uses einsums for what that lacks.

    It uses einsums if the call has a soft cap, sinks, another head size for `v`, or a window over a
    cache. The arguments are as in `pallas_kernels.attention`, without `segment_ids`.
    """
    window = local_window_size
    if window is not None:
        is_pair = isinstance(window, tuple | list) or jnp.ndim(window) == 1
        window = tuple(window) if is_pair else (window, window)
    window_over_cache = window is not None and kv_length is not None
    if logits_soft_cap or sinks is not None or k.shape != v.shape or window_over_cache:
        return _written_out(
            q, k, v, is_causal, kv_length, logits_soft_cap, sinks, window, **options
        )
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
    results = jax.nn.dot_product_attention(
        *operands, is_causal=causal, local_window_size=window, **options
    )
    return jax.tree.map(lambda x: x.astype(q.dtype), results)


def _written_out(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    is_causal: bool,
    kv_length: jax.Array | None,
    soft_cap: float | None,
    sinks: jax.Array | None,
    window: tuple[Any, Any] | None,
    *,
    bias: jax.Array | None = None,
    mask: jax.Array | None = None,
    scale: float | None = None,
    query_seq_lengths: jax.Array | None = None,
    key_value_seq_lengths: jax.Array | None = None,
    return_residual: bool = False,
    implementation: str | None = None,
) -> Any:
    """Puts the arguments of `attention` in the form that `attend` takes, and calls that."""
    if implementation not in (None, "xla"):
        raise ValueError(f"only XLA can run this call, and not {implementation=}")
    if kv_length is not None and key_value_seq_lengths is not None:
        raise ValueError("give kv_length or key_value_seq_lengths, not both")

    def with_axes(count: int, x: Any) -> Any:
        return None if x is None else jnp.array(x, copy=False, ndmin=count)

    masks = Masks(
        key_lengths=with_axes(1, key_value_seq_lengths if kv_length is None else kv_length),
        query_lengths=with_axes(1, query_seq_lengths),
        dense=with_axes(4, mask),
        window=window and (with_axes(1, window[0]), with_axes(1, window[1])),
    )
    rows = q.shape[:-1]
    q, k, v = (with_axes(4, x) for x in (q, k, v))
    (batch, queries, heads, head_size), (_, keys, kv_heads, _) = q.shape, k.shape
    sizes = batch, queries, keys, heads, kv_heads, head_size
    problem = Problem(*sizes, causal=is_causal, cached=kv_length is not None, soft_cap=soft_cap)
    operands = Operands(q, k, v, with_axes(4, bias), masks, with_axes(2, sinks))
    out, lse = attend(problem, head_size**-0.5 if scale is None else scale, operands)
    out = out.reshape(*rows, v.shape[3])
    return (out, lax.stop_gradient(lse).astype(q.dtype).reshape(rows)) if return_residual else out


def split_heads(qkv: jax.Array, heads: int) -> list[jax.Array]:
    """Splits a (B, T, N + 2K, H) array into q, k and v, where `heads` is N."""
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


def attend(problem: Problem, scale: float, operands: Operands) -> tuple[jax.Array, jax.Array]:
    """Returns the output and the log-sum-exp, with the kernels' meaning in every edge case.

    Unlike in JAX, a query that sees no key gives zeros, and a cache's unused part may hold NaN.
    """
    q, k, v, bias, masks, sinks = operands
    wide = q.dtype if q.dtype == jnp.float64 else jnp.float32
    seen = _visible(problem, masks)
    k, v = zero_unused_cache(problem, masks, k, v)
    if bias is not None:
        bias = bias.astype(wide)
        seen &= bias > -jnp.inf
    # We write attention out, as the gradient of JAX's own cannot be lowered under strict promotion.
    k, v = (jnp.repeat(x, problem.group, axis=2) for x in (k, v))
    scores = jnp.einsum("btnh,bsnh->bnts", q, k, preferred_element_type=wide) * scale
    if problem.soft_cap:
        scores = problem.soft_cap * jnp.tanh(scores / problem.soft_cap)
    # A bias may lie below any finite value, so hidden scores are -inf unless all of a row's are.
    hidden = jnp.where(seen.any(axis=3, keepdims=True), -jnp.inf, NO_KEYS).astype(scores.dtype)
    scores = jnp.where(seen, scores if bias is None else scores + bias, hidden)
    if sinks is not None:  # A sink is the logit of one more key, whose value is 0.
        column = jnp.broadcast_to(sinks.astype(wide)[..., None, None], (*scores.shape[:3], 1))
        scores = jnp.concatenate([scores, column], axis=3)
    probs = jax.nn.softmax(scores)[..., : problem.keys].astype(q.dtype)
    lse = jax.nn.logsumexp(scores, axis=3).mT
    out = jnp.einsum("bnts,bsnh->btnh", probs, v, preferred_element_type=wide)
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
    if masks.window is not None:
        before, after = (side[:, None, None, None] for side in masks.window)
        seen &= (query - key <= before) & (key - query <= after)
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
