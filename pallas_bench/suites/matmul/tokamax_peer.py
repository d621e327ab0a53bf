"""The row for tokamax's grouped matmul. tokamax itself is imported only when the row runs."""

import dataclasses
import functools

import jax

from pallas_bench.case import Impl
from pallas_bench.errors import Unsupported
from pallas_bench.suites.matmul.weights import Weights
from pallas_bench.suites.peers import tokamax


def impl(numbers: jax.lax.RaggedDotDimensionNumbers | None = None) -> Impl:
    """Returns a row whose inputs are the activations, the `Weights` and the groups' sizes."""
    row = tokamax.impl(functools.partial(_multiply, numbers))
    return dataclasses.replace(row, prepare=functools.partial(_prepare, numbers))


def _takes_weights(numbers: jax.lax.RaggedDotDimensionNumbers | None) -> bool:
    """Returns False for the weights' gradient, whose operands are two arrays of rows."""
    return numbers is None or bool(numbers.rhs_group_dimensions)


def _prepare(
    numbers: jax.lax.RaggedDotDimensionNumbers | None, x: jax.Array, w: Weights, sizes: jax.Array
) -> tuple[jax.Array, Weights, jax.Array]:
    """Lays the weights out as tokamax reads them, so that no timed call transposes them.

    Its kernels read plain weights as (groups, k, n), and quantised ones as (groups, n, k).
    """
    if w.zeros is not None:
        raise Unsupported("tokamax's kernel takes no zero points")
    if w.values.dtype.name.startswith("float8"):
        raise Unsupported("tokamax's kernel cannot convert FP8 weights to bf16")
    k_last = numbers is not None and list(numbers.dot_dimension_numbers[0][1]) == [2]
    transposes = k_last != (w.scales is not None)
    return x, w._replace(values=w.values.mT) if transposes else w, sizes


def _multiply(
    numbers: jax.lax.RaggedDotDimensionNumbers | None, x: jax.Array, w: Weights, sizes: jax.Array
) -> jax.Array:
    import qwix
    import tokamax

    if not _takes_weights(numbers):
        return tokamax.ragged_dot_general(x, w.values, sizes, numbers, implementation="mosaic")
    right = w.values
    if w.scales is not None:
        scales = w.scales if w.scales.ndim == 3 else w.scales[:, None]
        right = qwix.QArray(right.mT, scales.astype(x.dtype))
    return tokamax.ragged_dot(x, right, sizes, implementation="mosaic")
