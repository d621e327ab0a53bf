"""`quantize`: rounds weights, or takes them rounded already, and packs them for the kernels."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.dtypes import FLOATS
from pallas_kernels.matmul.formats import BLOCK, GROUP_SIZES, PACKED, Packed, QuantizedWeights

# `quantize`: rounds weights, or takes them rounded already, and packs them for the kernels.


KINDS = {kind.dtype: kind for kind in PACKED}
LEAST_GROUP = min(GROUP_SIZES)
MOST_ZERO = 16  # The largest magnitude of a zero point.


def quantize(
    w: jax.typing.ArrayLike,
    scales: jax.typing.ArrayLike | None = None,
    *,
    dtype: jax.typing.DTypeLike | None = None,
    group_size: int | None = None,
    zeros: jax.typing.ArrayLike | bool | None = None,
) -> QuantizedWeights:
    """Packs (..., k, n) weights for `matmul` and `ragged_dot`, as `(values - zeros) * scales`.

    Floats are rounded to the nearest value, with scales that span each column or group. One that
    holds a NaN or an infinity gives NaN products. Values that are quantised already are kept.

    Args:
      w: Floats, or values of `dtype`. For int4, any integers from -8 to 7, or with `zeros` from
        0 to 15, as GPTQ and AWQ have them. Others are refused, or if traced, give NaN products.
      scales: For quantised values: () for the tensor, (..., n) for columns, (..., groups, n) for
        groups along k, or (..., k / 128, n / 128) for blocks. By default, ones.
      dtype: "int8" (the default), "int4" or "float8_e4m3fn".
      group_size: How many values along k share a scale. For floats it is 32, 64 or 128, and by
        default 128 for int4 and the whole column for the others. For quantised values it is any
        multiple of 32, and the last group may be partial. It must be given if the shape of `scales`
        fits several sizes, or only a partial last group.
      zeros: For int4. With quantised values, whole numbers in the scales' shape, which must have
        an integer type if they are traced. With floats, True chooses zero points, which suits
        groups that are not centred on 0.
    """
    w, zeros = jnp.asarray(w), None if zeros is False else zeros
    if w.ndim < 2:
        raise ValueError(f"quantize needs a (k, n) matrix, not shape {w.shape}")
    kind = _kind(w, dtype, scales)
    if zeros is not None and not kind.takes_zeros:
        raise ValueError(f'zeros go with dtype="int4", not {kind.dtype}')
    integers = jnp.issubdtype(w.dtype, jnp.integer) and kind.dtype == "int4"
    if w.dtype.name == kind.dtype or integers:
        return _from_values(kind, w, scales, group_size, zeros)
    if not jnp.issubdtype(w.dtype, jnp.floating):
        raise TypeError(f"quantize needs floats or {kind.dtype}, not {w.dtype}")
    if scales is not None or not (zeros is None or zeros is True):
        given = "zeros" if scales is None else "scales"
        raise TypeError(f"{given} go with weights that are {kind.dtype} already, not {w.dtype}")
    if (group_size := kind.default_group_size if group_size is None else group_size) is None:
        return _round(kind(), w)
    _check_group_size(group_size, w.shape[-2])
    scale_dtype = "float16" if w.dtype == jnp.float16 else "bfloat16"
    return _round(kind(group_size, scale_dtype, zeros is True), w)


def _kind(w: jax.Array, dtype: Any, scales: Any) -> type[Packed]:
    if dtype is None:
        own = w.dtype.name.replace("uint4", "int4")
        quantised = scales is not None or jnp.issubdtype(w.dtype, jnp.integer)
        return KINDS.get(own, Packed) if quantised else Packed
    name = dtype if isinstance(dtype, str) else jnp.dtype(dtype).name
    if name not in KINDS:
        raise ValueError(f"dtype must be one of {', '.join(KINDS)}, not {name}")
    return KINDS[name]


def _check_group_size(size: Any, k: int) -> None:
    if type(size) is not int or size not in GROUP_SIZES:
        raise ValueError(f"group_size must be 32, 64 or 128, not {size!r}")
    if k % size:
        raise ValueError(f"group_size={size} does not divide k={k}")


@functools.partial(jax.jit, static_argnums=0)
def _round(format: Packed, w: jax.Array) -> QuantizedWeights:
    *batch, k, n = w.shape
    groups = (k // format.group_size, format.group_size) if format.group_size else (k,)
    x = w.astype(jnp.float32).reshape(*batch, *groups, n)
    low, high = x.min(axis=-2, initial=0), x.max(axis=-2, initial=0)
    least, most = format.limits
    step = (
        (high - low) / (most - least) if format.zeros else jnp.maximum(high, -low) / format.largest
    )
    if format.scale_dtype != "float32":  # Rounded down, it would not span the group.
        info = jnp.finfo(format.scale_dtype)
        half_ulp = jnp.maximum(step * float(info.eps), float(info.smallest_subnormal)) / 2
        step = jnp.where(step > 0, step + half_ulp, step)
    scales = jnp.where(jnp.isfinite(x).all(axis=-2), step, jnp.nan).astype(format.scale_dtype)
    # Without the barrier, XLA may skip the rounding of what is converted back.
    step = jax.lax.optimization_barrier(scales).astype(jnp.float32)
    step = jnp.where(step > 0, step, 1)
    x, zeros = x / step[..., None, :], None
    if format.zeros:
        zeros = format.rounded(least - low / step)
        x += zeros[..., None, :].astype(jnp.float32)
    return format.pack(format.rounded(x).reshape(w.shape), scales, zeros)


def _from_values(
    kind: type[Packed], values: jax.Array, scales: Any, group_size: int | None, zeros: Any
) -> QuantizedWeights:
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
    zeros = None if zeros is None else _whole_zeros(zeros, scales.shape)
    group_size = infer_group_size(scales.shape, values.shape, group_size)
    valid = _int4_in_range(values, zeros) if kind.dtype == "int4" else True
    if zeros is None and not group_size:
        return _pack(kind(), k, values, scales, None, valid)
    if k % LEAST_GROUP:
        what = "groups" if group_size else "zero points"
        raise ValueError(f"{what} need k to be a multiple of {LEAST_GROUP}, not {k}")
    # Groups that the kernel does not have are made of smaller ones, which repeat their scales.
    group_size = group_size or k
    own_size = max(size for size in GROUP_SIZES if math.gcd(group_size, k) % size == 0)
    scale_dtype = scales.dtype.name if scales.dtype.name in FLOATS else "float32"
    format = kind(own_size, scale_dtype, zeros is not None)
    return _pack(format, group_size, values, scales, zeros, valid)


def _whole_zeros(given: Any, shape: tuple[int, ...]) -> jax.Array:
    """Traced floats are refused by their type, since their values cannot be seen."""
    traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(given))
    zeros: Any = jnp.asarray(given) if traced else np.asarray(given)
    if zeros.shape not in ((), shape):
        raise ValueError(f"zeros must have the scales' shape, {shape}, not {zeros.shape}")
    wide = zeros.astype(jnp.float32)
    if traced and not jnp.issubdtype(zeros.dtype, jnp.integer):
        raise TypeError(f"zeros must be whole numbers, so traced ones cannot be {zeros.dtype}")
    if not traced and not ((wide == wide.round()) & (abs(wide) <= MOST_ZERO)).all():
        raise ValueError(f"zeros must be whole numbers from -{MOST_ZERO} to {MOST_ZERO}")
    return jnp.asarray(given).astype(jnp.float32)


def _int4_in_range(values: jax.Array, zeros: jax.Array | None) -> jax.Array:
    """Raises for concrete values that are out of range. For traced ones, it returns a flag."""
    if zeros is None and jnp.issubdtype(values.dtype, jnp.unsignedinteger):
        raise ValueError("unsigned int4 values need zeros; pass zeros=8 if they are symmetric")
    wide = values.astype(jnp.float32)
    low, high = wide.min(initial=jnp.inf), wide.max(initial=-jnp.inf)
    valid = (low >= -8) & (high <= (7 if zeros is None else jnp.where(low < 0, 7, 15)))
    if not (isinstance(valid, jax.core.Tracer) or valid):
        raise ValueError(
            "int4 values must be unpacked, and lie from -8 to 7, or with zeros from 0 to 15; "
            f"these span {int(low)} to {int(high)}"
        )
    return valid if zeros is None else valid & (abs(zeros) <= MOST_ZERO).all()


@functools.partial(jax.jit, static_argnums=(0, 1))
def _pack(
    format: Packed, given_size: int, values: jax.Array, scales: jax.Array, zeros: Any, valid: Any
) -> QuantizedWeights:
    """`given_size` values along k share a row of `scales`. Unless `valid`, every scale is NaN."""
    *batch, k, n = values.shape
    groups = k // format.group_size if format.group_size else 1

    def spread(x: jax.Array) -> jax.Array:
        """To (..., groups, n)."""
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
    elif format.dtype == "int4":
        values = values.astype(jnp.int32)
        if zeros is not None:  # Moving both down by 8 changes no weight.
            unsigned = 8 * (values.max(initial=0) > 7).astype(jnp.int32)
            zeros = spread(zeros).astype(jnp.int32)
            values, zeros = values - unsigned, zeros - unsigned
        values = format.rounded(values)
    return format.pack(values, scales if format.group_size else scales[..., 0, :], zeros)


# What the shape of a checkpoint's scales means. A shape with two readings is refused.


def infer_group_size(
    scales: tuple[int, ...], weights: tuple[int, ...], given: int | None
) -> int | None:
    """How many values along k share a scale, or None if a whole column does."""
    *batch, k, n = weights
    if not given and scales in ((), tuple(batch), (*batch, n), (*batch, 1, n)):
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
        readings = (f"{size}" + " with a partial last group" * (k % size > 0) for size in sizes)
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
    least = min(GROUP_SIZES)
    sizes = {least << shift for shift in range(k.bit_length())}
    if k and groups and k % (groups * least) == 0:
        sizes.add(k // groups)
    return sorted(sizes)
