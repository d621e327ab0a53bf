"""Judges each row and each column of an output on its own scale.

An array counts as a matrix whose columns are its last axis. A line is a row or a column.
"""

import types
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

type Array = jax.Array | np.ndarray

ALLOWANCE = 4  # One line's error scatters more than the whole output's.
# A line with fewer values says little about its own scale, so it gets the typical one at least.
MIN_VALUES = 4
MEDIAN_SAMPLE = 2**16
HOST_VALUES = 2**20


class BadLine(NamedTuple):
    axis: int  # 0 for a row, and 1 for a column.
    number: int
    error: float  # Relative to the line's own root mean square.


def worst(
    got: Array,
    want: Array,
    tolerance: float,
    least_scale: float = 0.0,
    mask: np.ndarray | None = None,
    rounding_error: Callable[[], np.ndarray] | None = None,
) -> BadLine | None:
    """Returns the line that is furthest over its limit, if any line is.

    Args:
      least_scale: No line is held to a smaller scale than this.
      mask: The values to judge.
      rounding_error: Returns how far rounding could move each value of `want`. No line is held to
        a smaller error. It is called only if a line fails without it.
    """
    # An output's smallest step is no fault. Cards may also flush float32's subnormals to zero.
    step = max(float(jnp.finfo(got.dtype).smallest_subnormal), float(np.finfo(np.float32).tiny))
    least_error = max(step, tolerance * least_scale)

    def search(short_floor: float, rounding: np.ndarray | None) -> BadLine | None:
        floors = least_error, max(least_error, short_floor)
        found = _worst_lines(got, want, mask, rounding, tolerance, *floors)
        axis = int(found[1][0] > found[0][0])
        excess, number, error = found[axis]
        return BadLine(axis, int(number), float(error)) if excess > ALLOWANCE else None

    if not search(0.0, None):
        return None
    typical_error = tolerance * typical(want)
    if not rounding_error:
        # Any line may then be the small difference of large terms, so none is held below the
        # typical scale. A line that is too short to average its errors is left to the tiles.
        least_error = max(least_error, typical_error)
        return search(np.inf, None)
    return search(typical_error, None) and search(typical_error, rounding_error())


def typical(values: Array) -> float:
    """Returns the median magnitude of the values that are finite and not zero."""
    flat = np.asarray(values).ravel()
    stride = flat.size // MEDIAN_SAMPLE | 1  # Odd, so that it does not keep to a few columns.
    sizes = np.abs(flat[::stride]).astype(np.float64)
    sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
    return float(np.quantile(sizes, 0.5, method="lower")) if sizes.size else 0.0


def _worst_lines(got: Array, want: Array, *others: Any) -> list[tuple[Any, ...]]:
    """Calls `_measure` on the device, or for a small output with NumPy, to save compiling."""
    if want.size <= HOST_VALUES:
        with np.errstate(all="ignore"):
            return _measure(np, True, np.asarray(got), np.asarray(want), *others)
    with jax.enable_x64(wide := want.dtype.name in ("float64", "complex128")):
        return jax.device_get(_measure_on_device(jnp, wide, got, want, *others))


def _measure(
    xp: types.ModuleType,
    wide: bool,
    got: Array,
    want: Array,
    mask: np.ndarray | None,
    rounding: np.ndarray | None,
    tolerance: float,
    floor: float,
    short_floor: float,
) -> list[tuple[Any, ...]]:
    """Returns the worst row and the worst column, computed with `xp`: NumPy or `jax.numpy`.

    Each is given as its error over the allowed error, its index, and its relative error.
    """
    shape = (-1, want.shape[-1] if want.ndim else 1)
    kind = "float64" if wide else "float32"
    if xp.iscomplexobj(got) or xp.iscomplexobj(want):
        kind = "complex128" if wide else "complex64"
    got, want = (x.reshape(shape).astype(kind) for x in (got, want))
    judged = xp.isfinite(got) & xp.isfinite(want)
    if mask is not None:
        judged &= mask.reshape(shape)

    def root_mean_square(x: Array, axis: int) -> Array:
        size = xp.where(judged, abs(x), 0)
        unit = size.max(axis, keepdims=True).clip(1e-30, 1e30)  # Keeps the squares in range.
        count = judged.sum(axis).clip(min=1)
        return xp.sqrt(((size / unit) ** 2).sum(axis) / count) * unit.squeeze(axis)

    def worst_along(axis: int) -> tuple[Any, ...]:
        error, scale = root_mean_square(got - want, axis), root_mean_square(want, axis)
        short = judged.sum(axis) < MIN_VALUES
        allowed = xp.maximum(tolerance * scale, xp.where(short, short_floor, floor))
        if rounding is not None:
            allowed = xp.maximum(allowed, root_mean_square(rounding.reshape(shape), axis))
        excess = xp.where(error > 0, error / allowed, 0)
        number = excess.argmax()
        return excess[number], number, error[number] / scale[number]

    return [worst_along(1), worst_along(0)]


_measure_on_device = jax.jit(_measure, static_argnums=(0, 1))
