"""The row for tokamax's grouped matmul. It is imported only to run."""

import dataclasses
import functools
from typing import Any

import jax

from pallas_bench.case import Impl
from pallas_bench.errors import Unsupported
from pallas_bench.suites.common import tokamax_rows
from pallas_bench.suites.common.weights import Weights


def impl(numbers: jax.lax.RaggedDotDimensionNumbers | None = None) -> Impl:
    """It takes rows, `Weights` and the groups' sizes."""
    row = tokamax_rows.impl(functools.partial(_multiply, numbers))
    return dataclasses.replace(row, prepare=functools.partial(_prepare, numbers))


def _k_major(numbers: Any) -> bool:
    """Its kernels read weights as (groups, n, k), so they get them so, untimed."""
    return numbers is None or list(numbers.dot_dimension_numbers[0][1]) == [1]


def _prepare(numbers: Any, x: jax.Array, w: Weights, sizes: jax.Array) -> tuple[Any, ...]:
    if w.zeros is not None:
        raise Unsupported("tokamax's kernel takes no zero points")
    return x, w._replace(values=w.values.mT) if _k_major(numbers) else w, sizes


def _multiply(numbers: Any, x: jax.Array, w: Weights, sizes: jax.Array) -> jax.Array:
    import qwix
    import tokamax

    if not _k_major(numbers):
        return tokamax.ragged_dot_general(x, w.values, sizes, numbers, implementation="mosaic")
    right = w.values.mT
    if w.scales is not None:
        scales = w.scales if w.scales.ndim == 3 else w.scales[:, None]
        right = qwix.QArray(right, scales.astype(x.dtype))
    return tokamax.ragged_dot(x, right, sizes, implementation="mosaic")
