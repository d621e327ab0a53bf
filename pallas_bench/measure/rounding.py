"""Estimates how far rounding alone could move each value of a reference.

A value that is small because its terms are small has a small error. One that is small because
large terms cancel has their error. To tell the two apart, the reference runs again with a random
relative error in every term of every sum, which is known as Monte Carlo arithmetic.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_bench.measure import compat

# Each draw also runs with its signs reversed, so a value near a kink, such as a ReLU's, crosses it.
DRAWS = 2
# Primitives in which terms can cancel. The last ones may hide any arithmetic.
_SUMS = {
    *("add", "add_any", "sub", "reduce_sum", "cumsum", "reduce_window_sum", "scatter-add"),
    *("dot_general", "ragged_dot_general", "conv_general_dilated", "fft"),
    *("while", "cond", "cholesky", "lu", "qr", "triangular_solve", "custom_linear_solve"),
}


def errors(fn: Callable[..., Any], args: Sequence[Any], epsilon: float) -> list[np.ndarray]:
    """Returns the typical error of each value of `fn(*args)` if its terms are `epsilon` off."""
    traced, leaves = jax.make_jaxpr(fn)(*args), jax.tree.leaves(args)

    @jax.jit
    def run(leaves: list[Any], size: jax.Array, salt: jax.Array) -> list[Any]:
        edit = functools.partial(_perturbed, size, salt, itertools.count(1))
        return compat.evaluate(traced, leaves, edit)

    exact = run(leaves, np.float32(0), np.uint32(0))
    totals: list[Any] = [0.0] * len(exact)
    for draw, sign in itertools.product(range(DRAWS), (1, -1)):
        moved = run(leaves, np.float32(sign * epsilon), np.uint32(draw))
        totals = [*map(_add_distance, totals, moved, exact)]
    return [np.asarray(total / (2 * DRAWS)) for total in totals]


@jax.jit
def _add_distance(total: Any, moved: jax.Array, exact: jax.Array) -> jax.Array:
    if not jnp.issubdtype(exact.dtype, jnp.inexact):
        return jnp.zeros(exact.shape, jnp.float32)
    distance = jnp.where(jnp.isfinite(exact), jnp.abs(moved - exact), 0)
    return total + jnp.where(jnp.isnan(distance), jnp.inf, distance)


def _perturbed(
    size: jax.Array, salt: jax.Array, count: Iterator[int], primitive: str, operand: Any
) -> Any:
    """Gives an operand of a sum a relative error of at most `size`.

    The error is a hash of the value, as a real rounding error is. That also compiles far faster
    than random numbers do.
    """
    if primitive not in _SUMS or not jnp.issubdtype(jax.typeof(operand).dtype, jnp.inexact):
        return operand
    operand = jnp.asarray(operand, jax.typeof(operand).dtype)
    bits = lax.bitcast_convert_type(operand.real.astype(jnp.float32), jnp.uint32)
    bits += (salt + np.uint32(DRAWS * next(count))) * np.uint32(0x9E3779B9)
    for odd in (0x85EBCA6B, 0xC2B2AE35):  # MurmurHash3's multipliers.
        bits = (bits ^ (bits >> 16)) * np.uint32(odd)
    uniform = lax.bitcast_convert_type(bits, jnp.int32).astype(jnp.float32) * 2.0**-31
    error = operand * (size * uniform).astype(operand.dtype)
    return jnp.where(jnp.isfinite(operand), operand + error, operand)
