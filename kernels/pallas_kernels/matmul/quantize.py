"""`quantize` rounds weights, or takes them already rounded, and packs them for the kernels."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from pallas_kernels.dtypes import FLOATS
from pallas_kernels.matmul.formats import (
    BLOCK,
    GROUP_SIZES,
    MOST_ZERO,
    PACKED,
    Packed,
    QuantizedWeights,
)

# For each type of value, the format that has one scale for each column.
BY_DTYPE = {format.dtype: format for format in (kind() for kind in PACKED)}
LEAST_GROUP = min(GROUP_SIZES)


def quantize(
    w: ArrayLike,
    scales: ArrayLike | None = None,
    *,
    dtype: DTypeLike | None = None,
    group_size: int | None = None,
    zeros: ArrayLike | bool | None = None,
) -> QuantizedWeights:
    """Packs weights for `matmul`, `ragged_dot` and the fusions, as `(values - zeros) * scales`.

    Float weights are rounded to the nearest value, and values that are already quantised are kept.
    A column or group that holds a NaN or an infinity gives NaN products.

    Args:
      w: (..., k, n) floats, or quantised values. int4 values are integers from -8 to 7, or with
        `zeros` from 0 to 15. Others raise `ValueError`, or give NaN products if they are traced.
      scales: The scales of quantised values: a scalar for the tensor, (..., n) for columns,
        (..., groups, n) for groups along k, or (..., k / 128, n / 128) for blocks. None means 1.
      dtype: "int8" (the default), "int4" or "float8_e4m3fn". If it is left out, an int4 `w` stays
        int4, and an FP8 `w` with `scales` stays FP8. An FP8 `w` without `scales` counts as floats,
        and is rounded to int8.
      group_size: How many consecutive values along k share a scale. If `w` is floats, the size is
        32, 64 or 128, and must divide k. The default is 128 for int4, and otherwise a whole column.
        If `w` is already quantised, the size is any multiple of 32, and is needed only if the last
        group may be partial.
      zeros: The zero points of int4 values: whole numbers from -16 to 16, as a scalar or in the
        shape of `scales`. If `w` is floats, pass True to have zero points chosen. That suits groups
        that are not centred on 0.

    Returns:
      The packed weights.
    """
    w, zeros = jnp.asarray(w), None if zeros is False else zeros
    if w.ndim < 2:
        raise ValueError(f"quantize needs a (k, n) matrix, not shape {w.shape}")
    format = _format_for(w, dtype, has_scales=scales is not None)
    if zeros is not None and not format.takes_zeros:
        takers = " or ".join(f'"{name}"' for name, other in BY_DTYPE.items() if other.takes_zeros)
        raise ValueError(f"zeros go with dtype={takers}, not {format.dtype}")
    if format.is_quantized(w.dtype):
        return _from_values(format, w, scales, group_size, zeros)
    if not jnp.issubdtype(w.dtype, jnp.floating):
        raise TypeError(f"quantize needs floats or {format.dtype}, not {w.dtype}")
    if scales is not None or not (zeros is None or zeros is True):
        given = "zeros" if scales is None else "scales"
        raise TypeError(f"{given} go with weights that are {format.dtype} already, not {w.dtype}")
    if group_size is None:
        group_size = format.default_group_size
    if group_size is not None:
        _check_group_size(group_size, k=w.shape[-2])
        scale_dtype = "float16" if w.dtype == jnp.float16 else "bfloat16"
        format = format.with_groups(group_size, scale_dtype, zeros is True)
    return _round(format, w)


def _format_for(w: jax.Array, dtype: DTypeLike | None, has_scales: bool) -> Packed:
    """Returns the format for `dtype`. By default, quantised values keep their type."""
    if dtype is None:
        own = w.dtype.name.replace("uint4", "int4")
        quantized = has_scales or jnp.issubdtype(w.dtype, jnp.integer)
        return BY_DTYPE[own if quantized and own in BY_DTYPE else "int8"]
    name = dtype if isinstance(dtype, str) else jnp.dtype(dtype).name
    if name not in BY_DTYPE:
        raise ValueError(f"dtype must be one of {', '.join(BY_DTYPE)}, not {name}")
    return BY_DTYPE[name]


def _check_group_size(size: object, k: int) -> None:
    if type(size) is not int or size not in GROUP_SIZES:
        raise ValueError(f"group_size must be 32, 64 or 128, not {size!r}")
    if k % size:
        raise ValueError(f"group_size={size} does not divide k={k}")


@functools.partial(jax.jit, static_argnums=0)
def _round(format: Packed, w: jax.Array) -> QuantizedWeights:
    """Chooses the scales and any zero points for float weights, and rounds the weights to them."""
    *batch, k, n = w.shape
    groups = (k // format.group_size, format.group_size) if format.group_size else (k,)
    x = w.astype(jnp.float32).reshape(*batch, *groups, n)
    low, high = x.min(axis=-2, initial=0), x.max(axis=-2, initial=0)
    least, most = format.limits
    if format.zeros:
        step = (high - low) / (most - least)
    else:
        step = jnp.maximum(high, -low) / format.largest
    if format.scale_dtype != "float32":  # A scale that was rounded down would not span its group.
        info = jnp.finfo(format.scale_dtype)
        half_ulp = jnp.maximum(step * float(info.eps), float(info.smallest_subnormal)) / 2
        step = jnp.where(step > 0, step + half_ulp, step)
    scales = jnp.where(jnp.isfinite(x).all(axis=-2), step, jnp.nan).astype(format.scale_dtype)
    # Without the barrier, XLA may cancel this conversion against the rounding above.
    step = jax.lax.optimization_barrier(scales).astype(jnp.float32)
    step = jnp.where(step > 0, step, 1)
    x, zeros = x / step[..., None, :], None
    if format.zeros:
        zeros = format.rounded(least - low / step)
        x += zeros[..., None, :].astype(jnp.float32)
    return format.pack(format.rounded(x).reshape(w.shape), scales, zeros)


def _from_values(
    format: Packed,
    values: jax.Array,
    scales: ArrayLike | None,
    group_size: int | None,
    zeros: ArrayLike | None,
) -> QuantizedWeights:
    """Checks and packs values that are quantised already, as a checkpoint has them."""
    *batch, k, n = values.shape
    if zeros is True:
        raise TypeError("zeros=True is for floats; quantised values need their own zero points")
    if group_size is not None and (
        type(group_size) is not int or group_size <= 0 or group_size % LEAST_GROUP
    ):
        raise ValueError(f"group_size must be a multiple of {LEAST_GROUP}, not {group_size!r}")
    if scales is None:
        groups = (math.ceil(k / group_size),) if group_size else ()
        scales = jnp.ones((*batch, *groups, n), jnp.float32)
    scales = jnp.asarray(scales)
    zero_points = None if zeros is None else _checked_zeros(zeros, scales.shape)
    group_size = infer_group_size(scales.shape, values.shape, group_size)
    valid = format.check_values(values, zero_points)
    if zeros is None and not group_size:
        return _pack(format, k, values, scales, None, valid)
    if k % LEAST_GROUP:
        what = "groups" if group_size else "zero points"
        raise ValueError(f"{what} need k to be a multiple of {LEAST_GROUP}, not {k}")
    # A group size that the kernels lack is cut into smaller groups, which repeat their scale.
    group_size = group_size or k
    own_size = max(size for size in GROUP_SIZES if math.gcd(group_size, k) % size == 0)
    scale_dtype = scales.dtype.name if scales.dtype.name in FLOATS else "float32"
    format = format.with_groups(own_size, scale_dtype, zeros is not None)
    return _pack(format, group_size, values, scales, zero_points, valid)


def _checked_zeros(given: ArrayLike, shape: tuple[int, ...]) -> jax.Array:
    """Returns zero points as float32. Traced floats are refused, since they cannot be checked."""
    traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(given))
    zeros = jnp.asarray(given) if traced else np.asarray(given)
    if zeros.shape not in ((), (1,), shape):
        raise ValueError(f"zeros must have the scales' shape, {shape}, not {zeros.shape}")
    wide = zeros.astype(jnp.float32)
    if traced and not jnp.issubdtype(zeros.dtype, jnp.integer):
        raise TypeError(f"zeros must be whole numbers, so traced ones cannot be {zeros.dtype}")
    if (
        not traced
        and not ((wide == wide.round()) & (wide >= -MOST_ZERO) & (wide <= MOST_ZERO)).all()
    ):
        raise ValueError(f"zeros must be whole numbers from -{MOST_ZERO} to {MOST_ZERO}")
    return jnp.asarray(given).astype(jnp.float32)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _pack(
    format: Packed,
    given_size: int,
    values: jax.Array,
    scales: jax.Array,
    zeros: jax.Array | None,
    valid: jax.Array | bool,
) -> QuantizedWeights:
    """Packs values of which each `given_size` along k share a row of `scales` and of `zeros`.

    If `valid` is false, every scale becomes NaN. So does the scale of any value that is NaN.
    """
    *batch, k, n = values.shape
    groups = k // format.group_size if format.group_size else 1

    def spread(x: jax.Array) -> jax.Array:
        """Broadcasts scales or zero points of any accepted shape to (..., groups, n)."""
        if x.ndim <= len(batch):
            x = jnp.broadcast_to(x, batch)[..., None]
        x = x[..., None, :] if x.ndim == len(batch) + 1 else x
        if x.shape[-1] not in (1, n):
            x = jnp.repeat(x, BLOCK, axis=-1)[..., :n]
        if format.group_size and x.shape[-2] > 1:
            x = jnp.repeat(x, given_size // format.group_size, axis=-2)[..., :groups, :]
        return jnp.broadcast_to(x, (*batch, groups, n))

    scales = jnp.where(valid, spread(scales).astype(format.scale_dtype), jnp.nan)
    if jnp.issubdtype(values.dtype, jnp.floating):
        parts = jnp.isnan(values).reshape(*batch, groups, format.group_size or k, n)
        scales = jnp.where(parts.any(axis=-2), jnp.nan, scales)
    values, zeros = format.normalized(values, None if zeros is None else spread(zeros))
    return format.pack(values, scales if format.group_size else scales[..., 0, :], zeros)


def infer_group_size(
    scales: tuple[int, ...], weights: tuple[int, ...], given: int | None
) -> int | None:
    """Returns how many values along k share a scale, or None if a whole column does.

    `scales` and `weights` are the shapes of a checkpoint's arrays, and `given` is the user's
    `group_size`. A shape that could mean two things is refused.
    """
    *batch, k, n = weights
    for_the_tensor = (), (1,), tuple(batch), (*batch, 1), (*batch, 1, 1)
    if not given and scales in (*for_the_tensor, (*batch, n), (*batch, 1, n)):
        if batch and n > 1 and scales == tuple(batch) and batch[-1] == n:
            raise ValueError(
                f"scales of shape {scales} could be one for each matrix or one for each column; "
                f"broadcast them to {(*batch, n)}"
            )
        return None
    sizes: list[int] = []
    if len(scales) == len(weights) and list(scales[:-2]) == batch:
        groups, width = scales[-2:]
        sizes = [given] if given else _likely_sizes(k, groups)
        sizes = [size for size in sizes if math.ceil(k / size) == groups]
        if width != n:  # Only blocks have fewer scales than columns.
            sizes = [size for size in sizes if (size, width) == (BLOCK, math.ceil(n / BLOCK))]
    if len(sizes) == 1 and (given or k % sizes[0] == 0):
        return sizes[0] if given or scales[-2] > 1 else None
    if sizes:
        readings = (
            f"{size} with a partial last group" if k % size else str(size) for size in sizes
        )
        raise ValueError(
            f"scales of shape {scales} over k={k} could be groups of {', or of '.join(readings)}; "
            "pass group_size to say what they are"
        )
    if given:
        wanted = f"{(*batch, math.ceil(k / given), n)}, one per column for each group of {given}"
    else:
        wanted = f"{(*batch, n)}, one per column, or a row of those for each 32, 64 or 128 along k"
    raise ValueError(f"scales must have shape {wanted}, not {scales}")


def _likely_sizes(k: int, groups: int) -> list[int]:
    """A checkpoint's groups divide k equally, or else are a power of two with a partial last."""
    sizes = {LEAST_GROUP << shift for shift in range(k.bit_length())}
    if k and groups and k % (groups * LEAST_GROUP) == 0:
        sizes.add(k // groups)
    return sorted(sizes)
