"""The public `matmul` and `ragged_dot`. Any axis may be split, but quantised weights stay whole."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.matmul import api as matmul_api
from pallas_kernels.matmul import epilogue, formats
from pallas_kernels.matmul.formats import BLOCK, in_operand_order
from pallas_kernels.matmul.grouped import api
from pallas_kernels.op import public
from pallas_kernels.sharding import Axes, Rule, numbered


def _rule(a: Any, b: Any, transpose_b: bool, scales: Any, **_: Any) -> Rule:
    rows, columns = ("m",) if a.ndim > 1 else (), ("n",) if len(b.shape) > 1 else ()
    left, right = numbered(a.ndim - 2), numbered(len(b.shape) - 2)
    result = (*max(left, right, key=len), *rows, *columns)
    of_a, of_b = (*left, *rows, "k"), (*right, *columns, "k")
    of_b = of_b if transpose_b else (*right, "k", *columns)
    whole, of_scales = whole_if_quantized(b), []
    for given, x, axes in zip(scales or (), (a, b), (of_a, of_b), strict=False):
        if given is not None:
            own, kept = _scale_axes(given.shape, x.shape, axes)
            whole |= kept
            of_scales.append(own)
    operands = {"a": of_a, "b": of_b, "bias": columns, "residual": result}
    return Rule({**operands, "scales": of_scales}, result, _summed, whole)


def whole_if_quantized(weights: Any) -> frozenset[str]:
    """Quantised weights are padded and interleaved, so a slice of their leaves is no matrix."""
    return frozenset(() if jax.tree.leaves(weights)[0] is weights else "kn")


def _scale_axes(
    scales: tuple[int, ...], operand: tuple[int, ...], axes: tuple[str | None, ...]
) -> tuple[Axes, frozenset[str]]:
    """Those of an 8-bit operand's scales, and the factors that they keep whole."""
    sizes = dict(zip(axes, operand, strict=True))
    if len(scales) > len(operand):  # Those of a vector, given as a matrix.
        return (), frozenset(filter(None, axes))
    if len(scales) < len(operand):  # One for each row or column.
        axes = tuple(name for name in axes if name != "k")
    axes = axes[len(axes) - len(scales) :]
    # A device must get whole blocks.
    pairs = zip(axes, scales, strict=True)
    ragged = (x for x, count in pairs if x and sizes[x] not in (count, count * BLOCK) and count > 1)
    return axes, frozenset(ragged)


def _summed(over: tuple[str, ...], bias: Any, activation: Any, residual: Any, **given: Any) -> Any:
    given["out_dtype"] = jnp.float32
    part = matmul_api.matmul(**given)
    if bias is not None and given["b"].ndim == 1:  # The result has no columns.
        bias = bias[0]
    return finished(over, part, bias, activation, residual)


def finished(
    over: tuple[str, ...], part: jax.Array, bias: Any, activation: Any, residual: Any
) -> jax.Array:
    """Adds up the devices' parts in float32, and only then applies the epilogue."""
    out = lax.psum(part.astype(jnp.float32), over)
    out = out if bias is None else out + bias
    out = getattr(jax.nn, name)(out) if (name := epilogue.name_of(activation)) else out
    return out if residual is None else out + residual


def _matmul_on_a_mesh(scales: Any, **given: Any) -> jax.Array:
    """Reads the whole shape of b's scales, since a device's part could be ambiguous."""
    is_pair = isinstance(scales, tuple | list) and len(scales) == 2
    if is_pair and scales[1] is not None and given["transpose_b"]:
        shape = formats.of(given["b"]).shape(given["b"])
        scales = scales[0], in_operand_order(scales[1], shape) if len(shape) > 1 else scales[1]
    return _matmul_in_parts(scales=scales, **given)


_ARRAYS = ["a", "b", "bias", "residual"]
_matmul_in_parts = public(matmul_api.matmul, _rule, _ARRAYS, sequences=["scales"])
matmul = public(
    matmul_api.matmul, _rule, _ARRAYS, sequences=["scales"], on_a_mesh=_matmul_on_a_mesh
)


def _ragged_on_a_mesh(lhs: Any, rhs: Any, group_sizes: Any, **options: Any) -> jax.Array:
    """A device learns which rows and groups it has from its part of their numbers."""
    lhs, rhs = jnp.asarray(lhs), rhs if whole_if_quantized(rhs) else jnp.asarray(rhs)
    if lhs.ndim != 2 or len(rhs.shape) != 3:
        return api.ragged_dot(lhs, rhs, group_sizes, **options)  # It says what is wrong.
    sizes = api.checked_sizes(group_sizes, rhs.shape[0], len(lhs)).clip(-1, len(lhs))
    if (mesh := jax.typeof(sizes).sharding.mesh).explicit_axes:
        sizes = jax.reshard(sizes, jax.NamedSharding(mesh, jax.P()))
    ends = sizes.cumsum(dtype=jnp.int32)
    bounds = jnp.where((sizes < 0).any(), -1, jnp.stack([ends - sizes, ends], axis=1))
    if mesh.auto_axes:  # Else XLA would split the sizes by groups too, and gather them to add up.
        bounds = lax.with_sharding_constraint(bounds, jax.NamedSharding(mesh, jax.P()))
    rows = jnp.arange(len(lhs), dtype=jnp.int32)
    return _ragged_in_parts(lhs, rhs, bounds, rows, **options)


def _ragged_part(
    lhs: jax.Array,
    rhs: Any,
    bounds: jax.Array,
    rows: jax.Array,
    preferred_element_type: Any,
    config: Any,
) -> jax.Array:
    """`bounds` has each group's first row and end, and `rows` the number of each row of `lhs`."""
    sizes = _own_sizes(bounds, rows)
    return api.ragged_dot(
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
    part = api.ragged_dot(
        rotated, given["rhs"], sizes, preferred_element_type=jnp.float32, config=config
    )
    return lax.psum(jnp.roll(part, first, axis=0), over)


def _ragged_rule(rhs: Any, **_: Any) -> Rule:
    operands = {"lhs": ("m", "k"), "rhs": ("groups", "k", "n"), "bounds": ("groups",)}
    return Rule(operands | {"rows": ("m",)}, ("m", "n"), _ragged_summed, whole_if_quantized(rhs))


_ragged_in_parts = public(_ragged_part, _ragged_rule, ["lhs", "rhs", "bounds", "rows"])
ragged_dot = public(
    api.ragged_dot, arrays=["lhs", "rhs", "group_sizes"], on_a_mesh=_ragged_on_a_mesh
)
