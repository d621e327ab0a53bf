"""`ragged_dot`: checks its arguments and gives them `jax.lax.ragged_dot`'s meaning."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero

from pallas_kernels import hardware
from pallas_kernels.dtypes import check_precision
from pallas_kernels.hardware import Card
from pallas_kernels.launch import varying_alike
from pallas_kernels.matmul import formats
from pallas_kernels.matmul.api import checked_types, whole_if_quantized
from pallas_kernels.matmul.autodiff import as_floats, wanted_gradients
from pallas_kernels.matmul.formats import QuantizedWeights
from pallas_kernels.matmul.grouped.problem import GroupedProblem
from pallas_kernels.matmul.grouped.search import RAGGED_DOT
from pallas_kernels.matmul.problem import MatmulConfig, Problem
from pallas_kernels.matmul.quantize import quantize
from pallas_kernels.op import Call, on_one_device, public
from pallas_kernels.sharding import Rule

# `ragged_dot`: checks its arguments and gives them `jax.lax.ragged_dot`'s meaning.


def _ragged_on_a_mesh(lhs: Any, rhs: Any, group_sizes: Any, **options: Any) -> jax.Array:
    """A device learns which rows and groups it has from its part of their numbers."""
    lhs, rhs = jnp.asarray(lhs), rhs if whole_if_quantized(rhs) else jnp.asarray(rhs)
    if lhs.ndim != 2 or len(rhs.shape) != 3:
        return on_one_device(ragged_dot)(lhs, rhs, group_sizes, **options)  # It says what is wrong.
    sizes = checked_sizes(group_sizes, rhs.shape[0], len(lhs)).clip(-1, len(lhs))
    if (mesh := jax.typeof(sizes).sharding.mesh).explicit_axes:
        sizes = jax.reshard(sizes, jax.NamedSharding(mesh, jax.P()))
    ends = sizes.cumsum(dtype=jnp.int32)
    bounds = jnp.where((sizes < 0).any(), -1, jnp.stack([ends - sizes, ends], axis=1))
    if mesh.auto_axes:  # Else XLA would split the sizes by groups too, and gather them to add up.
        bounds = lax.with_sharding_constraint(bounds, jax.NamedSharding(mesh, jax.P()))
    rows = jnp.arange(len(lhs), dtype=jnp.int32)
    return _ragged_in_parts(lhs, rhs, bounds, rows, **options)


@public(arrays=["lhs", "rhs", "group_sizes"], on_a_mesh=_ragged_on_a_mesh)
def ragged_dot(
    lhs: jax.typing.ArrayLike,
    rhs: jax.typing.ArrayLike | QuantizedWeights,
    group_sizes: Any,
    *,
    preferred_element_type: jax.typing.DTypeLike | None = None,
    config: MatmulConfig | None = None,
) -> jax.Array:
    """Multiplies each group of consecutive rows by its own matrix, as `jax.lax.ragged_dot` does.

    It sums in float32, and works under `jit`, `vmap` and `grad`.

    Args:
      lhs: (m, k) in bfloat16, float16 or float32. float32 is rounded to tf32.
      rhs: (groups, k, n) in lhs's type. With 16-bit `lhs`, also the result of `quantize`.
      group_sizes: (groups,) integers, which may be traced. Rows after the last group give zeros,
        and groups stop at the last row. A negative size is refused. If it is traced, the whole
        result and its gradients are NaN.
      preferred_element_type: The result's, one of the three float types; lhs's by default.
      config: Fields to fix. By default a tuned config if there is one, else the cost model's.

    Raises:
      ConfigError: No config with the given fields can work, or the card has no such kernel.
      ValueError: The operands are float32, and `jax.default_matmul_precision` asks more than tf32.
    """
    x, shape = jnp.asarray(lhs), formats.of(rhs).shape(rhs)
    if x.ndim != 2 or len(shape) != 3 or x.shape[1] != shape[1]:
        raise ValueError(
            f"ragged_dot needs lhs as (m, k) and rhs as (groups, k, n), not {x.shape} and {shape}"
        )
    if formats.of(rhs).paired:  # Plain int8.
        rhs = quantize(jnp.asarray(rhs))
    weights, (groups, k, n), m = formats.of(rhs), shape, len(x)
    sizes = checked_sizes(group_sizes, groups, m)
    x, (w, scales), sizes = varying_alike((x, weights.arrays(rhs), sizes))
    out_dtype = checked_types(x, w, weights, preferred_element_type, "ragged_dot")
    check_precision("ragged_dot", x.dtype)
    config = RAGGED_DOT.checked(config)
    if 0 in (m, *shape):
        return varying_alike(jnp.zeros((m, n), out_dtype), like=x)
    matmul = Problem(m, n, k, x.dtype.name, out_dtype, weights.name)
    if hardware.on_xla():
        return _by_xla(*weights.dequantized(matmul, x, w, scales), sizes).astype(out_dtype)
    call = Call(GroupedProblem(matmul, groups), hardware.current_card(), config)
    return grouped_matmul(call, x, w, scales, sizes)


def _by_xla(x: jax.Array, w: jax.Array, sizes: jax.Array) -> jax.Array:
    validity = jnp.where((sizes < 0).any(), jnp.float32(jnp.nan), jnp.float32(1))
    # `vmap` takes it only if every operand is mapped, so each is made to depend on the others.
    operands = x, w, jnp.clip(sizes, 0, len(x))
    zero = sum(one.ravel()[:0].sum().astype(jnp.int32) for one in operands)
    x, w, sizes = (one + jnp.asarray(zero, one.dtype) for one in operands)
    x, w = (one * validity.astype(one.dtype) for one in (x, w))  # This reaches their gradients.
    return lax.ragged_dot(x, w, sizes, preferred_element_type=jnp.float32) * validity


def checked_sizes(given: Any, groups: int, rows: int) -> jax.Array:
    traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(given))
    sizes: Any = jnp.asarray(given) if traced else np.asarray(given)
    if sizes.shape != (groups,):
        raise ValueError(
            f"group_sizes must have shape ({groups},), one for each matrix of rhs, "
            f"not {sizes.shape}"
        )
    if groups and not jnp.issubdtype(sizes.dtype, jnp.integer):
        raise TypeError(f"group_sizes must be integers, not {sizes.dtype}")
    if not traced and (sizes < 0).any():
        group = sizes.argmin()
        raise ValueError(f"group_sizes must not be negative, but group {group} has {sizes[group]}")
    if sizes.dtype != jnp.int32 and sizes.dtype.itemsize >= 4:  # It could wrap around.
        sizes = sizes.clip(0 if sizes.dtype.kind == "u" else -1, rows)
    return jnp.asarray(sizes.astype(jnp.int32))


# The grouped matmul and its weights' gradient. Each one's gradients are these two again.


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def grouped_matmul(
    call: Call[GroupedProblem], x: jax.Array, y: jax.Array, scales: Any, sizes: jax.Array
) -> jax.Array:
    """y is the weights, or for their gradient, that of the result."""
    plan = RAGGED_DOT.plan(call.problem, call.card, call.config)
    run = jax.custom_batching.sequential_vmap(functools.partial(RAGGED_DOT.run, plan))
    return run(x, y, scales, sizes)


def _forward(call: Call, *primals: Any) -> tuple[jax.Array, Any]:
    operands = jax.tree.map(lambda x: x.value, primals)
    wanted = wanted_gradients(dict(zip(("x", "y", "scales"), primals, strict=False)))
    return grouped_matmul(call, *operands), (operands, wanted)


def _backward(call: Call[GroupedProblem], saved: Any, grad: Any) -> tuple[Any, ...]:
    if isinstance(grad, SymbolicZero):
        return None, None, None, None
    (x, y, scales, sizes), wanted = saved
    matmul = call.problem.matmul
    by_weights = functools.partial(_by_weights, call.card, sizes)
    of_x, of_y = "x" in wanted, "y" in wanted or "scales" in wanted
    if call.problem.weight_gradient:
        grad = grad.astype(x.dtype)
        dx = by_weights(y, grad, transposed=True) if of_x else None
        return dx, by_weights(x, grad, transposed=False) if of_y else None, None, None

    w, pull_back = jax.vjp(lambda *w: as_floats(matmul, x, *w)[1], y, scales)
    x, grad = x.astype(w.dtype), grad.astype(w.dtype)
    dx = by_weights(grad, w, not matmul.transpose_b).astype(matmul.dtype) if of_x else None
    if not of_y:
        return dx, None, None, None
    sides = (grad, x) if matmul.transpose_b else (x, grad)
    dy, dscales = pull_back(_of_weights(call.card, sizes, *sides))
    return dx, dy if "y" in wanted else None, dscales if "scales" in wanted else None, None


grouped_matmul.defvjp(_forward, _backward, symbolic_zeros=True)


def _dense(x: jax.Array, n: int) -> Problem:
    return Problem(len(x), n, x.shape[1], x.dtype.name, x.dtype.name)


def _by_weights(card: Card, sizes: jax.Array, x: jax.Array, w: jax.Array, transposed: bool) -> Any:
    matmul = dataclasses.replace(_dense(x, w.shape[1 if transposed else 2]), transpose_b=transposed)
    return grouped_matmul(Call(GroupedProblem(matmul, len(sizes)), card), x, w, None, sizes)


def _of_weights(card: Card, sizes: jax.Array, x: jax.Array, grad: jax.Array) -> jax.Array:
    problem = GroupedProblem(_dense(x, grad.shape[1]), len(sizes), weight_gradient=True)
    return grouped_matmul(Call(problem, card), x, grad, None, sizes)


# Under a mesh.


def _ragged_rule(rhs: Any, **_: Any) -> Rule:
    operands = {"lhs": ("m", "k"), "rhs": ("groups", "k", "n"), "bounds": ("groups",)}
    return Rule(operands | {"rows": ("m",)}, ("m", "n"), _ragged_summed, whole_if_quantized(rhs))


@public(_ragged_rule, ["lhs", "rhs", "bounds", "rows"])
def _ragged_in_parts(
    lhs: jax.Array,
    rhs: Any,
    bounds: jax.Array,
    rows: jax.Array,
    preferred_element_type: Any,
    config: Any,
) -> jax.Array:
    """`bounds` has each group's first row and end, and `rows` the number of each row of `lhs`."""
    sizes = _own_sizes(bounds, rows)
    return on_one_device(ragged_dot)(
        lhs, rhs, sizes, preferred_element_type=preferred_element_type, config=config
    )


def _own_sizes(bounds: jax.Array, rows: jax.Array) -> jax.Array:
    """If any size was negative, all bounds are, so that every device's result is NaN."""
    starts, ends = (bounds - rows[:1].sum(dtype=jnp.int32)).clip(0, len(rows)).T
    return jnp.where(bounds[:, 0] < 0, -1, ends - starts)


def _ragged_summed(over: tuple[str, ...], lhs: Any, rows: Any, config: Any, **given: Any) -> Any:
    """The kernel's first group starts at row 0, so a device's own is rotated there, and back."""
    first = (given["bounds"][0, 0] - rows[0]).clip(0, len(lhs))
    rotated, sizes = jnp.roll(lhs, -first, axis=0), _own_sizes(given["bounds"], rows)
    part = on_one_device(ragged_dot)(
        rotated, given["rhs"], sizes, preferred_element_type=jnp.float32, config=config
    )
    return lax.psum(jnp.roll(part, first, axis=0), over)
