"""Rewrites a user's elementwise function in the primitives that Mosaic GPU can lower."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from pallas_kernels import _jax

# The primitives that Mosaic GPU lowers itself, and those that only call another jaxpr.
NATIVE = frozenset(
    """abs add and atan2 bitcast_convert_type broadcast_in_dim clamp clz convert_element_type
    copysign cos div eq erf exp exp2 ge gt integer_pow le log log2 lt max min mul ne neg not
    one_minus_square optimization_barrier or rem round rsqrt select_n shift_left
    shift_right_arithmetic shift_right_logical sign sin sqrt square sub tanh xor""".split()  # noqa: SIM905
)
CALLS = ("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2")


def check(fn: Callable[..., jax.Array], count: int) -> None:
    """Raises if a card could not run `fn` on `count` arrays, so that every target refuses it."""
    types = [jax.ShapeDtypeStruct((2,), jnp.float32)] * count
    with _jax.default_types(), jax.sharding.use_abstract_mesh(_jax.NO_MESH):
        jax.eval_shape(functools.partial(lowerable, fn), *types)


def lowerable(fn: Callable[..., jax.Array], *xs: jax.Array) -> jax.Array:
    """Returns `fn(*xs)`, computed only with primitives that Mosaic GPU can lower."""
    traced, result = jax.make_jaxpr(fn, return_shape=True)(*xs)
    if getattr(result, "shape", None) not in ((), xs[0].shape):
        raise ValueError("elementwise: fn must return one array, of its arguments' shape")
    return _evaluate(traced, xs)[0]


def _evaluate(jaxpr: Any, operands: Sequence[Any]) -> list[Any]:
    """Interprets a jaxpr, open or closed, and replaces the primitives in `REWRITTEN`."""
    constants = getattr(jaxpr, "consts", ())
    if any(jnp.ndim(x) or isinstance(x, jax.core.Tracer) for x in constants):
        raise ValueError("elementwise: fn may close over numbers, but arrays must be its arguments")
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*constants, *operands), strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, core.Literal) else values[atom]

    for equation in jaxpr.eqns:
        name, params, inputs = equation.primitive.name, equation.params, map(read, equation.invars)
        if name in CALLS:
            results = _evaluate(params.get("call_jaxpr") or params["jaxpr"], [*inputs])
        elif name in REWRITTEN:
            results = [REWRITTEN[name](*inputs)]
        elif name in NATIVE:
            results = jax.tree.leaves(equation.primitive.bind(*inputs, **params))
        else:
            raise NotImplementedError(f"elementwise: fn uses `{name}`, which its kernel cannot run")
        values.update(zip(equation.outvars, results, strict=True))
    return [*map(read, jaxpr.outvars)]


# What Mosaic GPU lacks, in terms of what it has.


def _polynomial(x: jax.Array, coefficients: Sequence[float]) -> jax.Array:
    """Evaluates a polynomial by Horner's rule. The constant coefficient comes first."""
    *lower, second_highest, highest = coefficients
    total = highest * x + second_highest
    for coefficient in reversed(lower):
        total = total * x + coefficient
    return total


def _log1p(x: jax.Array) -> jax.Array:
    """Near 0, where 1 + x would round, this uses the series of 2 atanh(x / (2 + x))."""
    z = x / (2 + x)
    series = z * _polynomial(z * z, [2 / power for power in (1, 3, 5, 7, 9)])
    return jnp.where(abs(x) < 0.25, series, jnp.log(1 + x))


def _expm1(x: jax.Array) -> jax.Array:
    series = x * _polynomial(x, [1 / math.factorial(power) for power in range(1, 8)])
    return jnp.where(abs(x) < 0.25, series, jnp.exp(x) - 1)


def _erfc(x: jax.Array) -> jax.Array:
    """In the tail, where 1 - erf(x) would cancel, this uses Laplace's continued fraction."""
    far = jnp.minimum(x, 12.0)  # The result is 0 from there on.
    numerator, denominator = far, jnp.ones_like(far)
    for step in range(16, 0, -1):
        numerator, denominator = far * numerator + step / 2 * denominator, numerator
    tail = jnp.exp(-far * far) * (denominator / numerator) * math.pi**-0.5
    return jnp.where(x > 1.5, tail, 1 - lax.erf(x))


def _floor(x: jax.Array) -> jax.Array:
    nearest = lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)
    return jnp.where(nearest > x, nearest - 1, nearest)


REWRITTEN: dict[str, Callable[..., jax.Array]] = {
    "logistic": lambda x: 1 / (1 + jnp.exp(-x)),
    "log1p": _log1p,
    "expm1": _expm1,
    "erfc": _erfc,
    "floor": _floor,
    "ceil": lambda x: -_floor(-x),
    "tan": lambda x: jnp.sin(x) / jnp.cos(x),
    "is_finite": lambda x: abs(x) < math.inf,
    "stop_gradient": lambda x: x,
    "copy": lambda x: x,
}
