"""`quantize`: rounds weights, or takes them rounded already, and packs them for the kernels."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.core import FLOATS
from pallas_kernels.ops.matmul.formats import PACKED
from pallas_kernels.ops.matmul.formats.eight_bit import BLOCK
from pallas_kernels.ops.matmul.formats.packed import GROUP_SIZES, Packed, QuantizedWeights

KINDS = {kind.dtype: kind for kind in PACKED}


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
        0 to 15, as GPTQ and AWQ have them.
      scales: For quantised values: () for the tensor, (..., n) for columns, (..., groups, n) for
        groups along k, or (..., k / 128, n / 128) for blocks. By default, ones.
      dtype: "int8" (the default), "int4" or "float8_e4m3fn".
      group_size: 32, 64 or 128 values along k share a scale. By default it follows from `scales`,
        or else is 128 for int4 and the whole column for the others.
      zeros: For int4. With quantised values, whole numbers in the scales' shape. With floats,
        True chooses zero points, which suits groups that are not centred on 0.
    """
    w, zeros = jnp.asarray(w), None if zeros is False else zeros
    if w.ndim < 2:
        raise ValueError(f"quantize needs a (k, n) matrix, not shape {w.shape}")
    kind = _kind(w, dtype, scales)
    if zeros is not None and not kind.takes_zeros:
        raise ValueError(f'zeros go with dtype="int4", not {kind.dtype}')
    if group_size is not None:
        _check_group_size(group_size, w.shape[-2])
    integers = jnp.issubdtype(w.dtype, jnp.integer) and kind.dtype == "int4"
    if w.dtype.name == kind.dtype or integers:
        return _from_values(kind, w, scales, group_size, zeros)
    if not jnp.issubdtype(w.dtype, jnp.floating):
        raise TypeError(f"quantize needs floats or {kind.dtype}, not {w.dtype}")
    if scales is not None or not (zeros is None or zeros is True):
        given = "zeros" if scales is None else "scales"
        raise TypeError(f"{given} go with weights that are {kind.dtype} already, not {w.dtype}")
    if not (group_size := group_size or kind.default_group_size):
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
        step *= 1 + float(jnp.finfo(format.scale_dtype).eps) / 2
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
    if scales is None:
        scales = jnp.ones((*batch, k // group_size, n) if group_size else (*batch, n), jnp.float32)
    scales = jnp.asarray(scales)
    if zeros is not None and (zeros := jnp.asarray(zeros)).shape not in ((), scales.shape):
        raise ValueError(f"zeros must have the scales' shape, {scales.shape}, not {zeros.shape}")
    groups = _groups(scales.shape, values.shape, group_size)
    if kind.dtype == "int4":
        _check_range(values, zeros)
    if groups == 1 and zeros is None and not group_size:
        return _pack(kind(), values, scales, None)
    # Groups that are larger than the kernel's repeat their scales.
    sizes = [size for size in GROUP_SIZES if k % (groups * size) == 0]
    if not sizes:
        raise ValueError(f"zero points need k to be a multiple of {GROUP_SIZES[0]}, not {k}")
    scale_dtype = scales.dtype.name if scales.dtype.name in FLOATS else "float32"
    format = kind(group_size or sizes[-1], scale_dtype, zeros is not None)
    return _pack(format, values, scales, zeros)


def _groups(found: tuple[int, ...], shape: tuple[int, ...], group_size: int | None) -> int:
    """How many scales a column has."""
    *batch, k, n = shape
    if not group_size and found in ((), tuple(batch), (*batch, n), (*batch, 1, n)):
        return 1
    if len(found) == len(shape) and list(found[:-2]) == batch and found[-2] and k % found[-2] == 0:
        size = k // found[-2]
        wide = found[-1] == n or (found[-1] == math.ceil(n / BLOCK) and size == BLOCK)
        if wide and (size == group_size if group_size else size % GROUP_SIZES[0] == 0):
            return found[-2]
    if group_size:
        wanted = f"{(*batch, k // group_size, n)}, one per column for each group of {group_size}"
    else:
        wanted = f"{(*batch, n)}, one per column, or a row of those for each 32, 64 or 128 along k"
    raise ValueError(f"scales must have shape {wanted}, not {found}")


def _check_range(values: jax.Array, zeros: Any) -> None:
    """Traced values cannot be seen, and are clipped."""
    if zeros is None and jnp.issubdtype(values.dtype, jnp.unsignedinteger):
        raise ValueError("unsigned int4 values need zeros; pass zeros=8 if they are symmetric")
    if values.size and not isinstance(wide := values.astype(jnp.int32), jax.core.Tracer):
        low, high = int(wide.min()), int(wide.max())
        if low < -8 or high > (7 if low < 0 or zeros is None else 15):
            raise ValueError(
                "int4 values must be unpacked, and lie from -8 to 7, or with zeros from 0 to 15; "
                f"these span {low} to {high}"
            )
    points = jnp.asarray(0 if zeros is None else zeros).astype(jnp.float32)
    whole = ((points == points.round()) & (abs(points) <= 16)).all()
    if not (isinstance(whole, jax.core.Tracer) or whole):
        raise ValueError("zeros must be whole numbers from -16 to 16")


@functools.partial(jax.jit, static_argnums=0)
def _pack(format: Packed, values: jax.Array, scales: jax.Array, zeros: Any) -> QuantizedWeights:
    *batch, k, n = values.shape
    groups = k // format.group_size if format.group_size else 1

    def spread(x: jax.Array) -> jax.Array:
        """To (..., groups, n)."""
        if x.ndim <= len(batch):
            x = jnp.broadcast_to(x, batch)[..., None]
        x = x[..., None, :] if x.ndim == len(batch) + 1 else x
        if x.shape[-1] not in (1, n):
            x = jnp.repeat(x, BLOCK, axis=-1)[..., :n]
        x = jnp.repeat(x, groups // x.shape[-2], axis=-2)
        return jnp.broadcast_to(x, (*batch, groups, n))

    scales = spread(scales).astype(format.scale_dtype)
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
