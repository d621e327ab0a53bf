"""`attention`, with `jax.nn.dot_product_attention`'s arguments and meanings."""

import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from pallas_kernels import hardware
from pallas_kernels.attention import reference
from pallas_kernels.attention.autodiff import attend
from pallas_kernels.attention.problem import AttentionConfig, Masks, Problem
from pallas_kernels.attention.search import ATTENTION
from pallas_kernels.attention.softmax import LogSumExp
from pallas_kernels.dtypes import check_precision
from pallas_kernels.launch import varying_alike
from pallas_kernels.op import Call, on_one_device, public
from pallas_kernels.sharding import Axes, Rule

# `attention`, with `jax.nn.dot_product_attention`'s arguments and meanings.


HEAD_SIZES = (64, 128)  # Those that Hopper's wgmma kernels take, and so worth padding to.
HEAD_MULTIPLE = 8  # The kernels copy 16 bytes at a time.


_LENGTHS = ("query_seq_lengths", "key_value_seq_lengths", "kv_length")


def _sharding(q: jax.Array, bias: Any, mask: Any, segment_ids: Any, **_: Any) -> Rule:
    """Sequences and heads may be split over devices, but positions may not."""

    def each(arrays: Any, axes: Axes) -> list[Axes]:
        return [axes[len(axes) - x.ndim :] for x in jax.tree.leaves(arrays)]

    (heads,), scores = each(q, ("batch", None, "heads", None)), ("batch", "heads", None, None)
    operands: dict[str, Any] = dict.fromkeys("qkv", heads) | dict.fromkeys(_LENGTHS, ("batch",))
    operands |= {"bias": each(bias, scores), "mask": each(mask, scores)}
    return Rule(operands | {"segment_ids": each(segment_ids, ("batch", None))}, heads)


@public(_sharding, ["q", "k", "v", "bias", "mask", *_LENGTHS], tuples=["segment_ids"])
def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    is_causal: bool = False,
    *,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    scale: float | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    kv_length: ArrayLike | None = None,
    return_residual: bool = False,
    config: AttentionConfig | None = None,
) -> Any:
    """`softmax(scale * q @ k.T + bias) @ v` for each head, as `jax.nn.dot_product_attention`.

    It works under `jit`, `vmap` and `grad`. A query sees the keys that every given mask allows, and
    one that sees none gives zeros.

    Args:
      q: (B, T, N, H) in bfloat16 or float16, with H up to 256. B may be left out of all three.
      k: (B, S, K, H), where N is a multiple of K.
      v: As `k`.
      is_causal: Query i sees keys 0 to i.
      bias: Added to the scaled scores. It broadcasts to (B, N, T, S).
      mask: Booleans that broadcast to (B, N, T, S), True where a query sees a key.
      scale: A positive number; 1 / sqrt(H) by default.
      local_window_size: (left, right), or one number for both. Query i sees keys i - left to
        i + right.
      query_seq_lengths: (B,) integers. Later queries are padding, and give zeros.
      key_value_seq_lengths: (B,) integers. Later keys are padding.
      segment_ids: (B, T) integers, or a tuple of those and the keys' (B, S). A query sees the keys
        that have its id.
      kv_length: For decoding over a cache: an integer or (B,) integers. Only this many keys count,
        and the rest may hold anything. `is_causal` and the window then take the queries to be the
        last T of those positions, so a padded batch needs `key_value_seq_lengths` instead.
      return_residual: Also return the scores' log-sum-exp, as (B, T, N). It has no gradient.
      config: Fields to fix. By default a tuned config if there is one, else the heuristic's.

    Raises:
      ConfigError: No config with the given fields can work for these operands.
    """
    q, k, v = map(jnp.asarray, (q, k, v))
    check_operands(q, k, v)
    check_precision("attention", q.dtype)
    config, shape = ATTENTION.checked(config), q.shape
    q, k, v = (x if x.ndim == 4 else x[None] for x in (q, k, v))
    (batch, queries, heads, head_size), (_, keys, kv_heads, _) = q.shape, k.shape
    if kv_length is not None and key_value_seq_lengths is not None:
        raise ValueError(
            "give kv_length for a cache or key_value_seq_lengths for padding, not both"
        )
    cached = lengths("kv_length", kv_length, batch, keys)
    padded = lengths("key_value_seq_lengths", key_value_seq_lengths, batch, keys)
    masks = Masks(
        key_lengths=padded if cached is None else cached,
        query_lengths=lengths("query_seq_lengths", query_seq_lengths, batch, queries),
        segments=segments(segment_ids, batch, queries, keys),
        dense=checked_mask(mask, (batch, heads, queries, keys)),
    )
    bias = checked_bias(bias, (batch, heads, queries, keys))
    scale = checked_scale(scale, head_size)
    return_residual = flag("return_residual", return_residual)
    padding = -head_size % HEAD_MULTIPLE
    problem = Problem(
        *(batch, queries, keys, heads, kv_heads, head_size + padding),
        dtype=q.dtype.name,
        causal=flag("is_causal", is_causal),
        window=window(local_window_size),
        cached=cached is not None,
        padded_keys=padded is not None,
        padded_queries=masks.query_lengths is not None,
        segmented=masks.segments is not None,
        masked=masks.dense is not None,
        biased=bias is not None,
    )
    if not (q.size and k.size):
        out, lse = jnp.zeros_like(q), jnp.full_like(q[..., 0], reference.NO_KEYS, jnp.float32)
    elif hardware.on_xla():
        out, lse = reference.attend(problem, scale, q, k, v, bias, masks)
    else:
        if padding:  # Zeros add nothing to a score.
            q, k, v = (jnp.pad(x, [(0, 0)] * 3 + [(0, padding)]) for x in (q, k, v))
        call = Call(problem, hardware.current_card(), config)
        out, saved = attend(call, scale, return_residual, *varying_alike(((q, k, v), bias, masks)))
        out, lse = out[..., :head_size], _natural(saved, queries) if return_residual else saved
    if not return_residual:
        return out.reshape(shape)
    return out.reshape(shape), jax.lax.stop_gradient(lse).astype(q.dtype).reshape(shape[:-1])


def causal_self_attention(qkv: jax.Array, heads: int) -> jax.Array:
    """Causal `attention` on (B, T, N + 2K, H): the heads of q, k and v, as a projection makes them.

    Neither they nor their gradients are copied apart or together.
    """
    batch, length, every, head_size = qkv.shape
    kv_heads = (every - heads) // 2
    q, k, v = jnp.split(qkv, [heads, heads + kv_heads], axis=2)
    sizes = batch, length, length, heads, kv_heads, head_size
    problem = Problem(*sizes, dtype=qkv.dtype.name, causal=True, packed=True)
    # Decoding takes q in another order.
    if problem.decoding or head_size % HEAD_MULTIPLE or not qkv.size or hardware.on_xla():
        return on_one_device(attention)(q, k, v, True)
    check_operands(q, k, v)
    check_precision("attention", q.dtype)
    call = Call(problem, hardware.current_card())
    return attend(call, checked_scale(None, head_size), False, (qkv,), None, Masks())[0]


def _natural(lse: LogSumExp, queries: int) -> jax.Array:
    """From the kernels' form and (B, N, T), to one number for each of (B, T, N)."""
    log2, shift = jax.tree.map(lambda x: x[..., :queries].mT, lse)
    if shift is None:  # A row with no keys is huge in size.
        return jnp.where(abs(log2) > 1e37, reference.NO_KEYS, log2 * math.log(2))
    # Measured from its peak, any other row's sum lies between 1 and the number of keys.
    return jnp.where(abs(log2) > 64, reference.NO_KEYS, shift + log2 * math.log(2))


# Checks `attention`'s arguments, and puts them in the one form that the kernels take.


DTYPES = ("bfloat16", "float16")
LARGEST_HEAD = 256
LONGEST = 2**20  # Schedules are worked out tile by tile, while tracing.


def check_operands(q: jax.Array, k: jax.Array, v: jax.Array) -> None:
    if not (q.dtype.name in DTYPES and q.dtype == k.dtype == v.dtype):
        raise TypeError(
            f"attention takes q, k and v all in {' or all in '.join(DTYPES)}, "
            f"not in {q.dtype}, {k.dtype} and {v.dtype}"
        )
    shapes = f"q is {q.shape}, k is {k.shape} and v is {v.shape}"
    if q.ndim not in (3, 4) or k.ndim != q.ndim or k.shape != v.shape:
        raise ValueError(
            f"attention takes q as ([B,] T, N, H), k and v as ([B,] S, K, H): {shapes}"
        )
    if q.shape[:-3] != k.shape[:-3] or q.shape[-1] != k.shape[-1]:
        raise ValueError(f"q, k and v must agree in batch and head size: {shapes}")
    if not 0 < q.shape[-1] <= LARGEST_HEAD:
        raise ValueError(f"attention takes head sizes of 1 to {LARGEST_HEAD}, not {q.shape[-1]}")
    if not k.shape[-2] or q.shape[-2] % k.shape[-2]:
        raise ValueError(f"q's {q.shape[-2]} heads must be a multiple of k's {k.shape[-2]}")
    if max(q.shape[-3], k.shape[-3]) > LONGEST:
        raise ValueError(f"attention takes at most {LONGEST:,} positions: {shapes}")


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        hint = "; pass bias= and mask= by name" if value is None or np.ndim(value) else ""
        raise TypeError(f"{name} must be True or False, not {type(value).__name__}{hint}")
    return bool(value)


def checked_scale(given: Any, head_size: int) -> float:
    if given is None:
        return head_size**-0.5
    if isinstance(given, jax.core.Tracer) or not (
        isinstance(given, numbers.Real) or getattr(given, "shape", None) == ()
    ):
        raise TypeError(f"scale must be a number known while tracing, not {type(given).__name__}")
    if not 0 < (value := float(given)) < math.inf:
        raise ValueError(f"scale must be positive and finite, not {value}")
    return value


def window(given: Any) -> tuple[int, int] | None:
    if given is None:
        return None
    sides = tuple(given) if isinstance(given, tuple | list) else (given, given)
    if len(sides) != 2 or not all(isinstance(side, numbers.Integral) for side in sides):
        raise TypeError(
            f"local_window_size must be one or two integers known while tracing, not {given!r}"
        )
    if min(sides) < 0:
        raise ValueError(f"local_window_size must not be negative, and is {given}")
    return min(int(sides[0]), LONGEST), min(int(sides[1]), LONGEST)


def lengths(name: str, given: Any, batch: int, most: int) -> jax.Array | None:
    """(1,) or (batch,) int32. The kernels clip these, which saves a launch."""
    if given is None:
        return None
    values = _integers(name, given)
    if values.shape not in ((), (1,), (batch,)):
        raise ValueError(f"{name} must be a scalar or have shape ({batch},), not {values.shape}")
    if jnp.iinfo(values.dtype).max > jnp.iinfo(jnp.int32).max:
        values = values.clip(0, most)
    return jnp.asarray(values.astype(np.int32)).reshape(-1)


def segments(given: Any, batch: int, queries: int, keys: int) -> tuple[jax.Array, ...] | None:
    """The ids of the queries and of the keys, each (1 or batch, positions) int32."""
    if given is None:
        return None
    paired = isinstance(given, tuple) and len(given) == 2 and np.ndim(given[0]) > 0
    if not paired and queries != keys:
        raise ValueError(f"segment_ids must be a tuple of two for {queries} queries, {keys} keys")
    found = []
    for ids, length in zip(given if paired else (given, given), (queries, keys), strict=True):
        ids = _integers("segment_ids", ids)
        if ids.shape not in ((length,), (1, length), (batch, length)):
            raise ValueError(f"segment_ids must have shape ({batch}, {length}), not {ids.shape}")
        if isinstance(ids, np.ndarray) and (ids != ids.astype(np.int32)).any():
            raise ValueError("segment_ids must fit in int32")
        found.append(jnp.atleast_2d(jnp.asarray(ids.astype(np.int32))))
    return tuple(found)


def checked_mask(given: Any, scores: tuple[int, ...]) -> jax.Array | None:
    if given is None:
        return None
    if (values := jnp.asarray(given)).dtype != bool:
        raise TypeError(f"mask must hold booleans, not {values.dtype}; an additive mask is a bias")
    return _like_scores("mask", values, scores)


def checked_bias(given: Any, scores: tuple[int, ...]) -> jax.Array | None:
    if given is None:
        return None
    if jnp.issubdtype((values := jnp.asarray(given)).dtype, jnp.complexfloating):
        raise TypeError(f"bias must hold real numbers, not {values.dtype}")
    kept = values.dtype.name in DTYPES
    return _like_scores("bias", values if kept else values.astype(jnp.float32), scores)


def _like_scores(name: str, values: jax.Array, scores: tuple[int, ...]) -> jax.Array:
    shape = (1,) * (4 - values.ndim) + values.shape
    if len(shape) > 4 or any(n not in (1, full) for n, full in zip(shape, scores, strict=True)):
        raise ValueError(f"{name} must broadcast to (B, N, T, S) = {scores}, not be {values.shape}")
    return values.reshape(shape)


def _integers(name: str, given: Any) -> Any:
    """NumPy's stay NumPy's, since JAX would wrap those that need 64 bits."""
    traced = any(isinstance(x, jax.Array) for x in jax.tree.leaves(given))
    values = jnp.asarray(given) if traced else np.asarray(given)
    if not jnp.issubdtype(values.dtype, jnp.integer):
        raise TypeError(f"{name} must hold integers, not {values.dtype}")
    return values
