"""`attention`, with `jax.nn.dot_product_attention`'s arguments and meanings."""

import dataclasses
import math
import numbers
from collections.abc import Sequence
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
from pallas_kernels.attention.wgmma_plan import fastest_head_size
from pallas_kernels.dtypes import check_precision
from pallas_kernels.launch import varying_alike
from pallas_kernels.op import Call, on_one_device, public
from pallas_kernels.sharding import Axes, Rule
from pallas_kernels.tuning import fields_of

DTYPES = ("bfloat16", "float16")
LARGEST_HEAD = 256
HEAD_MULTIPLE = 8  # The kernels copy 16 bytes at a time, so other head sizes are padded.
MOST_POSITIONS = 2**20  # Schedules are worked out tile by tile, while tracing.
_LENGTHS = ("query_seq_lengths", "key_value_seq_lengths", "kv_length")


def _sharding(
    q: jax.Array,
    bias: jax.Array | None,
    mask: jax.Array | None,
    segment_ids: jax.Array | tuple[jax.Array, jax.Array] | None,
    **_: object,
) -> Rule:
    """Sequences and heads may be split over devices, but positions may not."""

    def trailing_axes(arrays: object, axes: Axes) -> list[Axes]:
        """Names the axes of each array, which may leave out the leading ones."""
        return [axes[len(axes) - x.ndim :] for x in jax.tree.leaves(arrays)]

    (qkv_axes,) = trailing_axes(q, ("batch", None, "heads", None))
    score_axes = ("batch", "heads", None, None)
    operands: dict[str, Axes | list[Axes]] = {
        **dict.fromkeys(("q", "k", "v"), qkv_axes),
        **dict.fromkeys(_LENGTHS, ("batch",)),
        "bias": trailing_axes(bias, score_axes),
        "mask": trailing_axes(mask, score_axes),
        "segment_ids": trailing_axes(segment_ids, ("batch", None)),
    }
    return Rule(operands, qkv_axes)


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
    cache_lengths = _checked_lengths("kv_length", kv_length, batch, keys)
    key_lengths = _checked_lengths("key_value_seq_lengths", key_value_seq_lengths, batch, keys)
    masks = Masks(
        key_lengths=key_lengths if cache_lengths is None else cache_lengths,
        query_lengths=_checked_lengths("query_seq_lengths", query_seq_lengths, batch, queries),
        segments=_checked_segments(segment_ids, batch, queries, keys),
        dense=_checked_mask(mask, (batch, heads, queries, keys)),
    )
    bias = _checked_bias(bias, (batch, heads, queries, keys))
    scale = _checked_scale(scale, head_size)
    return_residual = _checked_flag("return_residual", return_residual)
    padding = -head_size % HEAD_MULTIPLE
    problem = Problem(
        batch,
        queries,
        keys,
        heads,
        kv_heads,
        head_size + padding,
        dtype=q.dtype.name,
        causal=_checked_flag("is_causal", is_causal),
        window=_checked_window(local_window_size),
        cached=cache_lengths is not None,
        padded_keys=key_lengths is not None,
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
        if not fields_of(config):  # A caller's config is meant for the head size as it is.
            size = fastest_head_size(problem, hardware.current_card())
            problem, padding = dataclasses.replace(problem, head_size=size), size - head_size
        if padding:  # Zeros add nothing to a score.
            q, k, v = (jnp.pad(x, [(0, 0)] * 3 + [(0, padding)]) for x in (q, k, v))
        call = Call(problem, hardware.current_card(), config)
        out, saved = attend(call, scale, return_residual, *varying_alike(((q, k, v), bias, masks)))
        out = out[..., :head_size]
        if saved is not None:
            lse = _natural_lse(saved, queries)
    if not return_residual:
        return out.reshape(shape)
    return out.reshape(shape), jax.lax.stop_gradient(lse).astype(q.dtype).reshape(shape[:-1])


def _packed_sharding(**_: object) -> Rule:
    """Only sequences may be split over devices, since a part of the heads would be all q or v."""
    return Rule({"qkv": ("batch",)}, ("batch",))


@public(_packed_sharding, ["qkv"])
def packed_attention(
    qkv: ArrayLike, heads: int, is_causal: bool = False, *, scale: float | None = None
) -> jax.Array:
    """Computes `attention` on q, k and v that lie side by side, as one projection gives them.

    The kernels read the three in place, and write their gradients into one array of that shape.
    It works under `jit`, `vmap` and `grad`.

    Args:
      qkv: (B, T, N + 2K, H): the N heads of q, then the K heads of k, then those of v.
      heads: N.
      is_causal: Query i sees keys 0 to i.
      scale: A positive number; 1 / sqrt(H) by default.

    Returns:
      An array of shape (B, T, N, H).
    """
    qkv = jnp.asarray(qkv)
    if not isinstance(heads, numbers.Integral) or isinstance(heads, bool):
        raise TypeError(f"heads must be an integer known while tracing, not {heads!r}")
    if qkv.ndim != 4 or not 0 < heads < qkv.shape[2] or (qkv.shape[2] - heads) % 2:
        raise ValueError(
            f"packed_attention takes qkv as (B, T, N + 2K, H) with N = heads = {heads}, "
            f"not {qkv.shape}"
        )
    q, k, v = reference.split_heads(qkv, heads)
    check_operands(q, k, v)
    batch, length, kv_heads, head_size = k.shape
    sizes = batch, length, length, int(heads), kv_heads, head_size
    causal = _checked_flag("is_causal", is_causal)
    problem = Problem(*sizes, dtype=qkv.dtype.name, causal=causal, packed=True)
    # Decoding reorders q, and an odd head size is padded, so both copy anyway.
    if problem.decoding or head_size % HEAD_MULTIPLE or not qkv.size or hardware.on_xla():
        return on_one_device(attention)(q, k, v, causal, scale=scale)
    check_precision("attention", q.dtype)
    call = Call(problem, hardware.current_card())
    return attend(call, _checked_scale(scale, head_size), False, (qkv,), None, Masks())[0]


def _natural_lse(lse: LogSumExp, queries: int) -> jax.Array:
    """Turns the kernels' (B, N, padded T) log-sum-exp into a (B, T, N) one in base e.

    A row that sees no key gets the value that JAX gives it.
    """
    log2, shift = jax.tree.map(lambda x: x[..., :queries].mT, lse)
    if shift is None:  # The kernels leave such a row near float32's lowest or highest value.
        return jnp.where(abs(log2) > 1e37, reference.NO_KEYS, log2 * math.log(2))
    # Measured from its maximum, any other row's sum lies between 1 and the number of keys.
    return jnp.where(abs(log2) > 64, reference.NO_KEYS, shift + log2 * math.log(2))


# These functions check the arguments, and put them in the one form that the kernels take.


def check_operands(q: jax.Array, k: jax.Array, v: jax.Array) -> None:
    """Raises unless the kernels take the types and shapes of q, k and v."""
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
    if max(q.shape[-3], k.shape[-3]) > MOST_POSITIONS:
        raise ValueError(f"attention takes at most {MOST_POSITIONS:,} positions: {shapes}")


def _checked_flag(name: str, value: ArrayLike | None) -> bool:
    if not isinstance(value, bool | np.bool_):
        hint = "; pass bias= and mask= by name" if value is None or np.ndim(value) else ""
        raise TypeError(f"{name} must be True or False, not {type(value).__name__}{hint}")
    return bool(value)


def _checked_scale(given: float | None, head_size: int) -> float:
    if given is None:
        return head_size**-0.5
    if isinstance(given, jax.core.Tracer) or not (
        isinstance(given, numbers.Real) or getattr(given, "shape", None) == ()
    ):
        raise TypeError(f"scale must be a number known while tracing, not {type(given).__name__}")
    if not 0 < (value := float(given)) < math.inf:
        raise ValueError(f"scale must be positive and finite, not {value}")
    return value


def _checked_window(given: int | Sequence[int] | None) -> tuple[int, int] | None:
    if given is None:
        return None
    sides = tuple(given) if isinstance(given, tuple | list) else (given, given)
    if len(sides) != 2 or not all(isinstance(side, numbers.Integral) for side in sides):
        raise TypeError(
            f"local_window_size must be one or two integers known while tracing, not {given!r}"
        )
    if min(sides) < 0:
        raise ValueError(f"local_window_size must not be negative, and is {given}")
    return min(int(sides[0]), MOST_POSITIONS), min(int(sides[1]), MOST_POSITIONS)


def _checked_lengths(name: str, given: ArrayLike | None, batch: int, most: int) -> jax.Array | None:
    """Returns (1,) or (batch,) int32. The kernels clip those to `most`, which saves a launch."""
    if given is None:
        return None
    values = _integers(name, given)
    if values.shape not in ((), (1,), (batch,)):
        raise ValueError(f"{name} must be a scalar or have shape ({batch},), not {values.shape}")
    if jnp.iinfo(values.dtype).max > jnp.iinfo(jnp.int32).max:
        values = values.clip(0, most)
    return jnp.asarray(values.astype(np.int32)).reshape(-1)


def _checked_segments(
    given: Any, batch: int, queries: int, keys: int
) -> tuple[jax.Array, jax.Array] | None:
    """Returns the ids of the queries and of the keys, each as (1 or batch, positions) int32."""
    if given is None:
        return None
    paired = isinstance(given, tuple) and len(given) == 2 and np.ndim(given[0]) > 0
    if not paired and queries != keys:
        raise ValueError(f"segment_ids must be a tuple of two for {queries} queries, {keys} keys")

    def checked(given_ids: ArrayLike, length: int) -> jax.Array:
        ids = _integers("segment_ids", given_ids)
        if ids.shape not in ((length,), (1, length), (batch, length)):
            raise ValueError(f"segment_ids must have shape ({batch}, {length}), not {ids.shape}")
        if isinstance(ids, np.ndarray) and (ids != ids.astype(np.int32)).any():
            raise ValueError("segment_ids must fit in int32")
        return jnp.atleast_2d(jnp.asarray(ids.astype(np.int32)))

    query_ids, key_ids = given if paired else (given, given)
    return checked(query_ids, queries), checked(key_ids, keys)


def _checked_mask(given: ArrayLike | None, scores: tuple[int, ...]) -> jax.Array | None:
    if given is None:
        return None
    if (values := jnp.asarray(given)).dtype != bool:
        raise TypeError(f"mask must hold booleans, not {values.dtype}; an additive mask is a bias")
    return _like_scores("mask", values, scores)


def _checked_bias(given: ArrayLike | None, scores: tuple[int, ...]) -> jax.Array | None:
    if given is None:
        return None
    if jnp.issubdtype((values := jnp.asarray(given)).dtype, jnp.complexfloating):
        raise TypeError(f"bias must hold real numbers, not {values.dtype}")
    if values.dtype.name not in DTYPES:
        values = values.astype(jnp.float32)
    return _like_scores("bias", values, scores)


def _like_scores(name: str, values: jax.Array, scores: tuple[int, ...]) -> jax.Array:
    """Gives a mask or a bias four axes, and checks that it broadcasts to the scores' shape."""
    shape = (1,) * (4 - values.ndim) + values.shape
    if len(shape) > 4 or any(n not in (1, full) for n, full in zip(shape, scores, strict=True)):
        raise ValueError(f"{name} must broadcast to (B, N, T, S) = {scores}, not be {values.shape}")
    return values.reshape(shape)


def _integers(name: str, given: ArrayLike) -> jax.Array | np.ndarray:
    """Returns an integer array. Host values stay in NumPy, as JAX would wrap them to 32 bits."""
    traced = any(isinstance(x, jax.Array) for x in jax.tree.leaves(given))
    values = jnp.asarray(given) if traced else np.asarray(given)
    if not jnp.issubdtype(values.dtype, jnp.integer):
        raise TypeError(f"{name} must hold integers, not {values.dtype}")
    return values
