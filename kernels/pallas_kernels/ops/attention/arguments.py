"""Checks `attention`'s arguments, and puts them in the one form that the kernels take."""

import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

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


def scale(given: Any, head_size: int) -> float:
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


def mask(given: Any, scores: tuple[int, ...]) -> jax.Array | None:
    if given is None:
        return None
    if (values := jnp.asarray(given)).dtype != bool:
        raise TypeError(f"mask must hold booleans, not {values.dtype}; an additive mask is a bias")
    return _like_scores("mask", values, scores)


def bias(given: Any, scores: tuple[int, ...]) -> jax.Array | None:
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
