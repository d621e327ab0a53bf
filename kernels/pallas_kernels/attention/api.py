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
from pallas_kernels.attention.problem import (
    MOST_POSITIONS,
    WIDEST_WINDOW,
    AttentionConfig,
    Masks,
    Operands,
    Problem,
)
from pallas_kernels.attention.search import ATTENTION
from pallas_kernels.attention.softmax import LogSumExp
from pallas_kernels.attention.wgmma_plan import fastest_head_sizes
from pallas_kernels.dtypes import check_precision
from pallas_kernels.indexing import round_up
from pallas_kernels.launch import varying_alike
from pallas_kernels.op import Call, may_be_negative, on_one_device, public
from pallas_kernels.sharding import Axes, Rule
from pallas_kernels.tuning import fields_of

DTYPES = ("bfloat16", "float16")
LARGEST_HEAD = 256
HEAD_MULTIPLE = 8  # The kernels copy 16 bytes at a time, so other head sizes are padded.
# Beyond these, a cap changes no result in float32, but its factors could overflow.
SMALLEST_CAP, LARGEST_CAP = 1e-20, 1e20
_LENGTHS = ("query_seq_lengths", "key_value_seq_lengths", "kv_length")

type Window = ArrayLike | tuple[ArrayLike, ArrayLike]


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
        "sinks": ("heads",),
        "segment_ids": trailing_axes(segment_ids, ("batch", None)),
    }
    return Rule(operands, qkv_axes)


def _window_may_be_negative(local_window_size: object, **_: object) -> bool:
    sides = jax.tree.leaves(local_window_size)
    return any(may_be_negative(side) for side in sides if isinstance(side, jax.Array))


@public(
    _sharding,
    ["q", "k", "v", "bias", "mask", "sinks", *_LENGTHS],
    tuples=["segment_ids"],
    maybe_traced=["local_window_size"],
    needs_values=_window_may_be_negative,
)
def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    is_causal: bool = False,
    *,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    scale: float | None = None,
    logits_soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    local_window_size: Window | None = None,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    segment_ids: ArrayLike | tuple[ArrayLike, ArrayLike] | None = None,
    kv_length: ArrayLike | None = None,
    return_residual: bool = False,
    config: AttentionConfig | None = None,
) -> Any:
    """Computes `softmax(scale * q @ k.T + bias) @ v` for each head, by flash attention.

    The scores are scaled, then capped, then biased and then masked. A query sees the keys that
    every given mask allows, and a query that sees no key gives zeros.

    Args:
      q: (B, T, N, H) in bfloat16 or float16: B sequences of T queries, with N heads of size H. H
        may be up to 256, and T up to 2**20. B may be left out of `q`, `k` and `v` together.
      k: (B, S, K, H): up to 2**20 keys in each sequence, with K heads. K must divide N.
      v: As `k`, but it may have another head size, up to 256.
      is_causal: Whether query i sees only keys 0 to i.
      bias: Floats that broadcast to (B, N, T, S). The bias has a gradient.
      mask: Booleans that broadcast to (B, N, T, S), True where a query sees a key.
      scale: A positive number, which cannot be traced. The default is 1 / sqrt(H).
      logits_soft_cap: A positive number c, which cannot be traced. A scaled score x becomes
        `c * tanh(x / c)`.
      sinks: (N,) floats, with a gradient. Each is one more logit in every softmax of its head, for
        a key whose value is 0. It is not scaled, capped or masked.
      local_window_size: (left, right), or one integer for both. Query i sees keys i - left to i +
        right. The integers may be traced. For no limit, pass the sequence's length and not -1.
      query_seq_lengths: (B,) integers. Queries past a sequence's length are padding, and give
        zeros.
      key_value_seq_lengths: (B,) integers. Keys past a sequence's length are padding. It cannot be
        combined with `kv_length`.
      segment_ids: (B, T) integers, or a tuple of those and the keys' (B, S) integers. A query sees
        the keys that have its id.
      kv_length: The number of keys in a decoding cache, as an integer or (B,) integers. Later
        positions may hold anything, even NaN. For `is_causal` and the window, query i is then at
        position `kv_length - T + i`. A padded batch therefore needs `key_value_seq_lengths`
        instead.
      return_residual: Whether to return the logits' log-sum-exp too. It includes any sink, and has
        no gradient.
      config: The config fields to fix. The library chooses the others.

    Returns:
      An array of shape (B, T, N, head size of `v`). With `return_residual`, a pair of that array
      and the (B, T, N) log-sum-exp. Both have the type of `q`.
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
    window, traced_window = _checked_window(local_window_size)
    masks = Masks(
        key_lengths=key_lengths if cache_lengths is None else cache_lengths,
        query_lengths=_checked_lengths("query_seq_lengths", query_seq_lengths, batch, queries),
        segments=_checked_segments(segment_ids, batch, queries, keys),
        dense=_checked_mask(mask, (batch, heads, queries, keys)),
        window=traced_window,
    )
    bias = _checked_bias(bias, (batch, heads, queries, keys))
    sinks = _checked_sinks(sinks, heads)
    scale = _checked_scale(scale, head_size)
    return_residual = _checked_flag("return_residual", return_residual)
    value_size = v.shape[3]
    problem = Problem(
        batch,
        queries,
        keys,
        heads,
        kv_heads,
        head_size,
        dtype=q.dtype.name,
        causal=_checked_flag("is_causal", is_causal),
        window=window,
        traced_window=traced_window is not None,
        cached=cache_lengths is not None,
        padded_keys=key_lengths is not None,
        padded_queries=masks.query_lengths is not None,
        segmented=masks.segments is not None,
        masked=masks.dense is not None,
        biased=bias is not None,
        soft_cap=_checked_cap(logits_soft_cap),
        sinks=sinks is not None,
    ).with_head_sizes(round_up(head_size, HEAD_MULTIPLE), round_up(value_size, HEAD_MULTIPLE))
    if not (q.size and k.size):
        out = jnp.zeros_like(q, shape=(batch, queries, heads, value_size))
        lse = jnp.zeros_like(q[..., 0], jnp.float32) + _lse_without_keys(sinks)
    elif hardware.on_xla():
        out, lse = reference.attend(problem, scale, Operands(q, k, v, bias, masks, sinks))
    else:
        if not fields_of(config):  # A caller's config is meant for the head sizes as they are.
            problem = problem.with_head_sizes(*fastest_head_sizes(problem, hardware.current_card()))
        q, k = _padded(q, problem.head_size), _padded(k, problem.head_size)
        arrays = varying_alike(((q, k, _padded(v, problem.value_size)), bias, masks, sinks))
        call = Call(problem, hardware.current_card(), config)
        out, saved = attend(call, scale, return_residual, *arrays)
        out = out[..., :value_size]
        if saved is not None:
            lse = _natural_lse(saved, queries, sinks)
    out = out.reshape(*shape[:-1], value_size)
    if not return_residual:
        return out
    return out, jax.lax.stop_gradient(lse).astype(q.dtype).reshape(shape[:-1])


def _padded(x: jax.Array, head_size: int) -> jax.Array:
    """Pads each head with zeros, which add nothing to a score."""
    padding = head_size - x.shape[3]
    return jnp.pad(x, [(0, 0)] * 3 + [(0, padding)]) if padding else x


def _packed_sharding(**_: object) -> Rule:
    """Only sequences may be split over devices, since a part of the heads would be all q or v."""
    return Rule({"qkv": ("batch",)}, ("batch",))


@public(
    _packed_sharding,
    ["qkv", "sinks"],
    maybe_traced=["local_window_size"],
    needs_values=_window_may_be_negative,
)
def packed_attention(
    qkv: ArrayLike,
    heads: int,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    logits_soft_cap: float | None = None,
    sinks: ArrayLike | None = None,
    local_window_size: Window | None = None,
) -> jax.Array:
    """Computes `attention` on q, k and v that lie side by side, as one projection gives them.

    The kernels read the three in place, and write their gradients into one array. XLA copies them
    if T is at most 16 or H is not a multiple of 8. The options are as in `attention`.

    Args:
      qkv: (B, T, N + 2K, H): the N heads of q, then the K heads of k, then those of v.
      heads: N, the number of query heads.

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
    window, traced_window = _checked_window(local_window_size)
    problem = Problem(
        *sizes,
        dtype=qkv.dtype.name,
        causal=causal,
        window=window,
        traced_window=traced_window is not None,
        soft_cap=_checked_cap(logits_soft_cap),
        sinks=sinks is not None,
        packed=True,
    )
    # Decoding reorders q, and an odd head size is padded, so both copy anyway.
    if problem.decoding or head_size % HEAD_MULTIPLE or not qkv.size or hardware.on_xla():
        return on_one_device(attention)(
            q,
            k,
            v,
            causal,
            scale=scale,
            logits_soft_cap=logits_soft_cap,
            sinks=sinks,
            local_window_size=local_window_size,
        )
    check_precision("attention", q.dtype)
    call = Call(problem, hardware.current_card())
    masks = Masks(window=traced_window)
    arrays = varying_alike(((qkv,), None, masks, _checked_sinks(sinks, problem.heads)))
    return attend(call, _checked_scale(scale, head_size), False, *arrays)[0]


def _lse_without_keys(sinks: jax.Array | None) -> jax.Array | float:
    """Returns the log-sum-exp of a row that sees no key: its sink, or the value that JAX gives."""
    if sinks is None:
        return reference.NO_KEYS
    return jnp.maximum(sinks.astype(jnp.float32), reference.NO_KEYS)[:, None]


def _natural_lse(lse: LogSumExp, queries: int, sinks: jax.Array | None) -> jax.Array:
    """Turns the kernels' (B, N, padded T) log-sum-exp into a (B, T, N) one in base e."""
    no_keys = _lse_without_keys(sinks)
    log2, shift = jax.tree.map(lambda x: x[..., :queries].mT, lse)
    if shift is None:  # The kernels leave an empty row near float32's lowest or highest value.
        return jnp.where(abs(log2) > 1e37, no_keys, log2 * math.log(2))
    # Measured from its maximum, any other row's sum lies between 1 and the number of keys.
    return jnp.where(abs(log2) > 64, no_keys, shift + log2 * math.log(2))


# These functions check the arguments, and put them in the one form that the kernels take.


def check_operands(q: jax.Array, k: jax.Array, v: jax.Array) -> None:
    """Raises unless the kernels take the types and shapes of q, k and v."""
    if not (q.dtype.name in DTYPES and q.dtype == k.dtype == v.dtype):
        raise TypeError(
            f"attention takes q, k and v all in {' or all in '.join(DTYPES)}, "
            f"not in {q.dtype}, {k.dtype} and {v.dtype}"
        )
    shapes = f"q is {q.shape}, k is {k.shape} and v is {v.shape}"
    if q.ndim not in (3, 4) or k.ndim != q.ndim or k.shape[:-1] != v.shape[:-1]:
        raise ValueError(
            "attention takes q as ([B,] T, N, H), k as ([B,] S, K, H), and v in k's shape "
            f"except for the last axis: {shapes}"
        )
    if q.shape[:-3] != k.shape[:-3] or q.shape[-1] != k.shape[-1]:
        raise ValueError(f"q and k must agree in batch and head size: {shapes}")
    for size in (q.shape[-1], v.shape[-1]):
        if not 0 < size <= LARGEST_HEAD:
            raise ValueError(f"attention takes head sizes of 1 to {LARGEST_HEAD}, not {size}")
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
    return head_size**-0.5 if given is None else _positive_number("scale", given)


def _checked_cap(given: float | None) -> float | None:
    if given is None:
        return None
    if isinstance(given, bool):
        raise TypeError("logits_soft_cap must be a number or None, not bool")
    return min(max(_positive_number("logits_soft_cap", given), SMALLEST_CAP), LARGEST_CAP)


def _positive_number(name: str, given: float) -> float:
    if isinstance(given, jax.core.Tracer) or not (
        isinstance(given, numbers.Real) or getattr(given, "shape", None) == ()
    ):
        raise TypeError(f"{name} must be a number known while tracing, not {type(given).__name__}")
    if not 0 < (value := float(given)) < math.inf:
        raise ValueError(f"{name} must be positive and finite, or None, not {value}")
    return value


def _checked_sinks(given: ArrayLike | None, heads: int) -> jax.Array | None:
    """Returns the sinks as (1, heads), in a type that the kernels read."""
    if given is None:
        return None
    if not jnp.issubdtype((values := jnp.asarray(given)).dtype, jnp.floating):
        raise TypeError(f"sinks must hold floats, not {values.dtype}")
    if values.shape != (heads,):
        raise ValueError(f"sinks must have shape ({heads},), for q's heads, not {values.shape}")
    return (values if values.dtype.name in DTYPES else values.astype(jnp.float32))[None]


def _checked_window(
    given: Any,
) -> tuple[tuple[int, int] | None, tuple[jax.Array, jax.Array] | None]:
    """Returns `Problem.window` and `Masks.window`. A window that has a JAX array is traced."""
    if given is None:
        return None, None
    is_pair = isinstance(given, tuple | list) or getattr(given, "shape", None) == (2,)
    sides = tuple(given) if is_pair else (given, given)

    def is_integer(side: object) -> bool:
        if isinstance(side, jax.Array | np.ndarray):
            return side.shape == () and jnp.issubdtype(side.dtype, jnp.integer)
        return isinstance(side, numbers.Integral)

    def as_int32(side: Any) -> jax.Array:
        if not isinstance(side, jax.Array):
            return jnp.full(1, min(int(side), MOST_POSITIONS), jnp.int32)
        if (limits := jnp.iinfo(side.dtype)).max > jnp.iinfo(jnp.int32).max:
            side = side.clip(max(limits.min, -MOST_POSITIONS), MOST_POSITIONS)
        return side.astype(jnp.int32).reshape(1)

    if len(sides) != 2 or not all(map(is_integer, sides)):
        raise TypeError(f"local_window_size must be one or two integers, not {given!r}")
    known = [int(side) for side in sides if not isinstance(side, jax.Array)]
    values = (x for x in jax.tree.leaves(given) if not isinstance(x, jax.core.Tracer))
    if any((np.asarray(x) < 0).any() for x in values):
        raise ValueError(f"local_window_size must not be negative, and is {given}")
    if len(known) == 2:
        return (min(known[0], MOST_POSITIONS), min(known[1], MOST_POSITIONS)), None
    return WIDEST_WINDOW, (as_int32(sides[0]), as_int32(sides[1]))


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
