"""The public `ragged_dot`, its gradient rule, and how it is split over a mesh."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero
from jax.typing import ArrayLike, DTypeLike

from pallas_kernels import hardware
from pallas_kernels.dtypes import check_precision, using_precision
from pallas_kernels.launch import varying_alike
from pallas_kernels.matmul import formats
from pallas_kernels.matmul.api import checked_types, whole_if_quantized
from pallas_kernels.matmul.autodiff import Wanted, as_floats, wanted_gradients
from pallas_kernels.matmul.formats import QuantizedWeights, Scales
from pallas_kernels.matmul.grouped.problem import GroupedProblem
from pallas_kernels.matmul.grouped.search import RAGGED_DOT
from pallas_kernels.matmul.problem import MatmulConfig, Problem
from pallas_kernels.matmul.quantize import quantize
from pallas_kernels.op import Call, may_be_negative, on_one_device, public
from pallas_kernels.sharding import Rule

type GroupSizes = ArrayLike | Sequence[ArrayLike]


@public(
    arrays=["lhs", "rhs", "group_sizes", "group_offset"],
    on_a_mesh=lambda **given: _on_a_mesh(**given),
    needs_values=lambda group_sizes, group_offset, **_: (
        group_offset is not None or may_be_negative(group_sizes)
    ),
)
def ragged_dot(
    lhs: ArrayLike,
    rhs: ArrayLike | QuantizedWeights,
    group_sizes: GroupSizes,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    group_offset: ArrayLike | None = None,
    out_sharding: jax.NamedSharding | jax.P | None = None,
    *,
    config: MatmulConfig | None = None,
) -> jax.Array:
    """Multiplies each group of consecutive rows by its own matrix, as `jax.lax.ragged_dot` does.

    A negative size or an offset out of range raises `ValueError`. If that value is traced, the
    result and its gradients are NaN instead.

    Args:
      lhs: (m, k) in bfloat16, float16 or float32. float32 is rounded to tf32.
      rhs: (groups, k, n) in the type of `lhs`. If `lhs` has 16 bits, `rhs` may also be int8 or
        `QuantizedWeights`.
      group_sizes: (groups,) integers, which may be traced. Rows after the last group give zeros,
        and a group that runs past the last row stops there.
      precision: Overrides `jax.default_matmul_precision`.
      preferred_element_type: The result's float type. The default is the type of `lhs`.
      group_offset: For an `rhs` that holds only some of the groups, the index in `group_sizes` of
        its first group. The rows of the other groups give zeros. The offset may be traced, and must
        be from 0 to `len(group_sizes) - len(rhs)`.
      out_sharding: The result's sharding, under a mesh with Explicit axes.
      config: The config fields to fix for the forward pass.

    Returns:
      An array of shape (m, n).
    """
    x, shape = jnp.asarray(lhs), formats.of(rhs).shape(rhs)
    if x.ndim != 2 or len(shape) != 3 or x.shape[1] != shape[1]:
        raise ValueError(
            f"ragged_dot needs lhs as (m, k) and rhs as (groups, k, n), not {x.shape} and {shape}"
        )
    if formats.of(rhs).paired:  # The grouped kernels take int8 weights only in their packed form.
        rhs = quantize(jnp.asarray(rhs))
    format, (groups, k, n), m = formats.of(rhs), shape, len(x)
    sizes, all_groups = _checked_sizes(group_sizes, groups, m, group_offset is not None), None
    if group_offset is not None:
        sizes, all_groups = _from_offset(sizes, group_offset, groups, m), len(sizes)
    x, (w, scales), sizes = varying_alike((x, format.arrays(rhs), sizes))
    out_dtype = checked_types(x, w, format, preferred_element_type, "ragged_dot")
    config = RAGGED_DOT.checked(config)
    with using_precision(precision):
        check_precision("ragged_dot", x.dtype)
        if 0 in (m, *shape):
            return _resharded(varying_alike(jnp.zeros((m, n), out_dtype), like=x), out_sharding)
        if (order := formats.row_order(rhs)) is not None:
            x = _in_row_order(x, order, sizes)
        matmul = Problem(m, n, k, x.dtype.name, out_dtype, format.name)
        if hardware.on_xla():
            out = _by_xla(*format.dequantized(matmul, x, w, scales), sizes).astype(out_dtype)
        else:
            problem = GroupedProblem(matmul, groups, all_groups=all_groups)
            out = grouped_matmul(
                Call(problem, hardware.current_card(), config), x, w, scales, sizes
            )
    return _resharded(out, out_sharding)


def _in_row_order(x: jax.Array, order: jax.Array, sizes: jax.Array) -> jax.Array:
    """Gathers the columns of each row in the order that its group's act-order weights have."""
    sizes, groups = sizes.clip(0, len(x)), len(order)
    first_row = sizes[groups:].sum(dtype=jnp.int32)  # Only a call with an offset has this entry.
    starts = first_row + sizes[: groups - 1].cumsum(dtype=jnp.int32)
    group = (jnp.arange(len(x), dtype=jnp.int32)[:, None] >= starts).sum(axis=1, dtype=jnp.int32)
    return jnp.take_along_axis(x, order[group], axis=1)


def _resharded(out: jax.Array, sharding: jax.NamedSharding | jax.P | None) -> jax.Array:
    return out if sharding is None else jax.reshard(out, sharding)


def _by_xla(x: jax.Array, w: jax.Array, sizes: jax.Array) -> jax.Array:
    one_or_nan = jnp.where((sizes < 0).any(), jnp.float32(jnp.nan), jnp.float32(1))
    # `lax.ragged_dot` works under `vmap` only if every operand is mapped. So each operand gets a
    # zero added to it that depends on all three.
    operands = x, w, jnp.clip(sizes, 0, len(x))
    zero = sum(operand.ravel()[:0].sum().astype(jnp.int32) for operand in operands)
    x, w, sizes = (operand + jnp.asarray(zero, operand.dtype) for operand in operands)
    # Multiplying the operands too brings any NaN to their gradients.
    x, w = x * one_or_nan.astype(x.dtype), w * one_or_nan.astype(w.dtype)
    if len(sizes) == len(w):
        return lax.ragged_dot(x, w, sizes, preferred_element_type=jnp.float32) * one_or_nan
    # JAX does not implement `group_offset`. So the earlier rows join the first group, as zeros.
    first_row = sizes[-1]
    counted = jnp.arange(len(x), dtype=jnp.int32)[:, None] >= first_row
    x, sizes = jnp.where(counted, x, 0), sizes[:-1].at[0].add(first_row)
    out = lax.ragged_dot(x, w, sizes, preferred_element_type=jnp.float32)
    return jnp.where(counted, out, 0) * one_or_nan


def _checked_sizes(given: GroupSizes, groups: int, rows: int, has_offset: bool) -> jax.Array:
    """Checks the sizes of the groups as far as they are known, and returns them as int32."""
    traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(given))
    sizes: Any = jnp.asarray(given) if traced else np.asarray(given)
    if has_offset and (sizes.ndim != 1 or len(sizes) < groups):
        raise ValueError(
            f"with a group_offset, group_sizes must be a vector with a size for each of the "
            f"{groups} matrices of rhs or more, not of shape {sizes.shape}"
        )
    if not has_offset and sizes.shape != (groups,):
        raise ValueError(
            f"group_sizes must have shape ({groups},), one for each matrix of rhs, "
            f"not {sizes.shape}"
        )
    if sizes.size and not jnp.issubdtype(sizes.dtype, jnp.integer):
        raise TypeError(f"group_sizes must be integers, not {sizes.dtype}")
    if not traced and (sizes < 0).any():
        group = sizes.argmin()
        raise ValueError(f"group_sizes must not be negative, but group {group} has {sizes[group]}")
    if sizes.dtype != jnp.int32 and sizes.dtype.itemsize >= 4:  # The cast could wrap around.
        sizes = sizes.clip(0 if sizes.dtype.kind == "u" else -1, rows)
    return jnp.asarray(sizes.astype(jnp.int32))


def _from_offset(sizes: jax.Array, given: ArrayLike, groups: int, rows: int) -> jax.Array:
    """Returns the sizes of `groups` groups from an offset on, and then their first row.

    That row is -1 if the offset is out of range or any size is negative.
    """
    traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(given))
    offset: Any = jnp.asarray(given) if traced else np.asarray(given)
    if offset.shape not in ((), (1,)) or not jnp.issubdtype(offset.dtype, jnp.integer):
        raise TypeError(f"group_offset must be one integer, not {offset.dtype}{list(offset.shape)}")
    offset, most = offset.reshape(()), len(sizes) - groups
    if not traced and not 0 <= offset <= most:
        raise ValueError(
            f"group_offset must be from 0 to {most}, for {groups} matrices and {len(sizes)} sizes, "
            f"not {offset}"
        )
    in_range = (offset >= 0) & (offset <= min(most, jnp.iinfo(offset.dtype).max))
    start = jnp.asarray(offset).astype(jnp.int32)
    earlier = jnp.where(jnp.arange(len(sizes), dtype=jnp.int32) < start, sizes.clip(0, rows), 0)
    first_row = jnp.where(in_range & (sizes >= 0).all(), earlier.sum(dtype=jnp.int32), -1)
    return jnp.append(lax.dynamic_slice_in_dim(sizes, start, groups), first_row)


# The gradient rule. The gradients of the grouped matmul, and those of its weights' gradient, are
# again these two ops. So derivatives of any order run on the kernels.


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def grouped_matmul(
    call: Call[GroupedProblem], x: jax.Array, y: jax.Array, scales: Scales, sizes: jax.Array
) -> jax.Array:
    """Runs a problem. `y` is the weights, or, for the weights' gradient, the result's gradient."""
    plan = RAGGED_DOT.plan(call.problem, call.card, call.config)
    run = jax.custom_batching.sequential_vmap(functools.partial(RAGGED_DOT.run, plan))
    return run(x, y, scales, sizes)


class _Saved(NamedTuple):
    x: jax.Array
    y: jax.Array
    scales: Scales
    sizes: jax.Array
    wanted: Wanted


def _forward(
    call: Call[GroupedProblem],
    x: CustomVJPPrimal,
    y: CustomVJPPrimal,
    scales: CustomVJPPrimal | None,
    sizes: CustomVJPPrimal,
) -> tuple[jax.Array, _Saved]:
    operands = x.value, y.value, None if scales is None else scales.value, sizes.value
    wanted = wanted_gradients({"x": x, "y": y, "scales": scales})
    return grouped_matmul(call, *operands), _Saved(*operands, wanted)


def _backward(
    call: Call[GroupedProblem], saved: _Saved, grad: jax.Array | SymbolicZero
) -> tuple[jax.Array | None, jax.Array | None, jax.Array | None, None]:
    """Returns the gradients of x, y and the scales, and None for the sizes."""
    if isinstance(grad, SymbolicZero):
        return None, None, None, None
    x, y, scales, sizes, wanted = saved
    matmul = call.problem.matmul
    dx = dy = dscales = None
    if call.problem.weight_gradient:  # Then `grad` has the shape of the weights.
        grad = grad.astype(x.dtype)
        if "x" in wanted:
            dx = _times_weights(call, y, grad, sizes, transposed=True)
        if "y" in wanted:
            dy = _times_weights(call, x, grad, sizes, transposed=False)
        return dx, dy, None, None

    w, pull_back = jax.vjp(lambda y, scales: as_floats(matmul, x, y, scales)[1], y, scales)
    x, grad = x.astype(w.dtype), grad.astype(w.dtype)
    if "x" in wanted:
        dx = _times_weights(call, grad, w, sizes, not matmul.transpose_b).astype(matmul.dtype)
    if "y" in wanted or "scales" in wanted:
        left, right = (grad, x) if matmul.transpose_b else (x, grad)
        dy, dscales = pull_back(_weight_gradient(call, left, right, sizes))
    return dx, dy if "y" in wanted else None, dscales if "scales" in wanted else None, None


grouped_matmul.defvjp(_forward, _backward, symbolic_zeros=True)


def _times_weights(
    forward: Call[GroupedProblem], x: jax.Array, w: jax.Array, sizes: jax.Array, transposed: bool
) -> jax.Array:
    """Multiplies each group's rows by its matrix of `w`, or by that matrix's transpose."""
    (m, k), n, dtype = x.shape, w.shape[1 if transposed else 2], x.dtype.name
    matmul = Problem(m, n, k, dtype, dtype, transpose_b=transposed)
    problem = dataclasses.replace(forward.problem, matmul=matmul, weight_gradient=False)
    return grouped_matmul(Call(problem, forward.card), x, w, None, sizes)


def _weight_gradient(
    forward: Call[GroupedProblem], x: jax.Array, grad: jax.Array, sizes: jax.Array
) -> jax.Array:
    """Returns `x[rows].T @ grad[rows]` for the rows of each group."""
    (m, k), n, dtype = x.shape, grad.shape[1], x.dtype.name
    matmul = Problem(m, n, k, dtype, dtype)
    problem = dataclasses.replace(forward.problem, matmul=matmul, weight_gradient=True)
    return grouped_matmul(Call(problem, forward.card), x, grad, None, sizes)


# Under a mesh. A device's part of the sizes would not tell it where its groups start. So the sizes
# become `bounds`, which has each group's first row and end, and `rows` numbers the rows of `lhs`.
# Each device works out its own sizes from its parts of those two.


def _on_a_mesh(
    lhs: ArrayLike,
    rhs: ArrayLike | QuantizedWeights,
    group_sizes: GroupSizes,
    group_offset: ArrayLike | None,
    out_sharding: jax.NamedSharding | jax.P | None,
    **options: Any,
) -> jax.Array:
    lhs = jnp.asarray(lhs)
    rhs = rhs if isinstance(rhs, QuantizedWeights) else jnp.asarray(rhs)
    if lhs.ndim != 2 or len(rhs.shape) != 3:
        return on_one_device(ragged_dot)(lhs, rhs, group_sizes, **options)  # This raises the error.
    groups, has_offset = rhs.shape[0], group_offset is not None
    sizes = _checked_sizes(group_sizes, groups, len(lhs), has_offset).clip(-1, len(lhs))
    mesh = jax.typeof(sizes).sharding.mesh
    if mesh.explicit_axes:
        sizes = jax.reshard(sizes, jax.NamedSharding(mesh, jax.P()))
    if group_offset is not None:
        sizes = _from_offset(sizes, group_offset, groups, len(lhs))
    ends = sizes[:groups].cumsum(dtype=jnp.int32) + (sizes[groups] if has_offset else 0)
    # If any size is negative then all the bounds are, so that every device's result is NaN.
    bounds = jnp.where((sizes < 0).any(), -1, jnp.stack([ends - sizes[:groups], ends], axis=1))
    if mesh.auto_axes:  # Otherwise XLA would split the sizes too, and gather them to add them up.
        bounds = lax.with_sharding_constraint(bounds, jax.NamedSharding(mesh, jax.P()))
    rows = jnp.arange(len(lhs), dtype=jnp.int32)
    return _resharded(
        _ragged_dot_in_parts(lhs, rhs, bounds, rows, has_offset, **options), out_sharding
    )


def _sharding_rule(rhs: jax.Array | QuantizedWeights, **_: object) -> Rule:
    return Rule(
        operands={
            "lhs": ("m", "k"),
            "rhs": ("groups", "k", "n"),
            "bounds": ("groups",),
            "rows": ("m",),
        },
        result=("m", "n"),
        combined=_with_k_or_groups_split,
        whole=whole_if_quantized(rhs),
    )


@public(_sharding_rule, ["lhs", "rhs", "bounds", "rows"])
def _ragged_dot_in_parts(
    lhs: jax.Array,
    rhs: jax.Array | QuantizedWeights,
    bounds: jax.Array,
    rows: jax.Array,
    has_offset: bool,
    precision: lax.PrecisionLike,
    preferred_element_type: DTypeLike | None,
    config: MatmulConfig | None,
) -> jax.Array:
    first_row = rows[:1].sum(dtype=jnp.int32)  # Unlike `rows[0]`, this works with no rows.
    starts, ends = (bounds - first_row).clip(0, len(rows)).T
    sizes, offset = jnp.where(bounds[:, 0] < 0, -1, ends - starts), None
    if has_offset:  # The rows before this device's groups count as a group of someone else's.
        sizes, offset = jnp.append(starts[:1], sizes), len(starts[:1])
    return on_one_device(ragged_dot)(
        lhs, rhs, sizes, precision, preferred_element_type, offset, config=config
    )


def _with_k_or_groups_split(mesh_axes: tuple[str, ...], **given: Any) -> jax.Array:
    """Computes this device's part in float32, and adds up the parts over these axes of the mesh."""
    given |= {"has_offset": True, "preferred_element_type": jnp.float32}
    return lax.psum(on_one_device(_ragged_dot_in_parts)(**given), mesh_axes)
