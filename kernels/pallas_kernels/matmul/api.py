"""The public `matmul`, which checks its arguments and gives them `jnp.matmul`'s meaning.

A call goes on to `autodiff.py` for the rules of `grad` and `vmap`, to `search.py` for its config,
and then to the kernel of the card's generation.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from pallas_kernels import hardware
from pallas_kernels.dtypes import FLOATS, check_precision
from pallas_kernels.launch import varying_alike
from pallas_kernels.matmul import epilogue, formats, reference
from pallas_kernels.matmul.autodiff import Operands, batched_matmul
from pallas_kernels.matmul.formats import BLOCK, QuantizedWeights, Scales
from pallas_kernels.matmul.problem import MatmulConfig, Problem
from pallas_kernels.matmul.scale_shapes import checked_scales, in_operand_order
from pallas_kernels.matmul.search import MATMUL
from pallas_kernels.op import Call, on_one_device, public
from pallas_kernels.sharding import Axes, Rule, numbered

_ARRAYS = ("a", "b", "bias", "residual")


@public(arrays=_ARRAYS, sequences=["scales"], on_a_mesh=lambda **given: _on_a_mesh(**given))
def matmul(
    a: ArrayLike,
    b: ArrayLike | QuantizedWeights,
    transpose_b: bool = False,
    out_dtype: DTypeLike | None = None,
    config: MatmulConfig | None = None,
    *,
    bias: ArrayLike | None = None,
    activation: str | epilogue.Activation | None = None,
    residual: ArrayLike | None = None,
    scales: tuple[ArrayLike, ArrayLike] | None = None,
) -> jax.Array:
    """Computes `activation(a @ b + bias) + residual` on tensor cores.

    Shapes broadcast as in `jnp.matmul`. Everything after the sum is computed in float32.

    Args:
      a: (..., m, k) in bfloat16, float16, float32, FP8 or int8. float32 is rounded to tf32.
      b: (..., k, n) in the type of `a`. The two FP8 types may be mixed. If `a` has 16 bits, `b` may
        also be int8 or `QuantizedWeights`.
      transpose_b: Whether `b` is (..., n, k). `QuantizedWeights` cannot be transposed.
      out_dtype: bfloat16, float16 or float32. The default is the type of `a`, or bfloat16 if `a`
        has 8 bits.
      config: The config fields to fix. The library chooses the others.
      bias: (n,) floats.
      activation: "gelu" (the tanh form), "silu", "relu" or None. The `jax.nn` function of the same
        name also works, but no other function does.
      residual: Floats in the result's shape.
      scales: For two 8-bit operands, a pair: the scales of `a` and those of `b`. docs/quantized.md
        gives their shapes for an (n, k) `b`. If `b` is (k, n), its block scales have k as their
        first axis too.

    Returns:
      An array of shape (..., m, n).
    """
    prepared = prepare(
        a,
        b,
        transpose_b=transpose_b,
        out_dtype=out_dtype,
        config=config,
        bias=bias,
        activation=activation,
        residual=residual,
        given_scales=scales,
    )
    return multiply(prepared)


class Prepared(NamedTuple):
    """A matmul whose arguments have been checked, and which is ready to run."""

    call: Call[Problem]
    operands: Operands
    out_shape: tuple[int, ...]  # As the caller expects it. The kernels return (batch, m, n).
    row_order: jax.Array | None  # Of act-order weights, as (batch, k). `operands.a` is in it.

    @property
    def is_empty(self) -> bool:
        return 0 in (*self.out_shape, self.call.problem.k)

    def with_a(self, a: jax.Array) -> "Prepared":
        """Replaces a with another array of the shape and the type that it was given in."""
        a = _in_row_order(a.reshape(self.operands.a.shape), self.row_order)
        return self._replace(operands=varying_alike(self.operands._replace(a=a)))


def _in_row_order(a: jax.Array, order: jax.Array | None) -> jax.Array:
    """Gathers the columns of a (batch, m, k) operand, to meet weights whose rows were sorted."""
    return a if order is None else jnp.take_along_axis(a, order[:, None], axis=-1)


def multiply(prepared: Prepared) -> jax.Array:
    call, operands, shape, _ = prepared
    problem = call.problem
    if prepared.is_empty:  # There is nothing to sum, but the epilogue still applies.
        zeros = jnp.zeros((problem.batch, problem.m, problem.n), jnp.float32)
        steps = problem.epilogue(bias=operands.bias, epilogue_input=operands.epilogue_input)
        (out,) = steps.apply(zeros)
        return out.astype(problem.out_dtype).reshape(shape)
    if hardware.on_xla():
        return _by_xla(problem, operands).reshape(shape)
    return batched_matmul(call, operands).reshape(shape)


def _by_xla(problem: Problem, operands: Operands) -> jax.Array:
    sums = problem.format.reference(problem, operands.a, operands.b, operands.scales)
    steps = problem.epilogue(bias=operands.bias, epilogue_input=operands.epilogue_input)
    return steps.with_row_axis().reference(sums).astype(problem.out_dtype)


# Checking the arguments.


def prepare(
    a: ArrayLike,
    b: ArrayLike | QuantizedWeights,
    *,
    transpose_b: bool = False,
    out_dtype: DTypeLike | None = None,
    config: MatmulConfig | None = None,
    bias: ArrayLike | None = None,
    activation: str | epilogue.Activation | None = None,
    residual: ArrayLike | None = None,
    given_scales: tuple[ArrayLike, ArrayLike] | None = None,
    gated: bool = False,
) -> Prepared:
    """Checks `matmul`'s arguments, and gives each array exactly one batch axis."""
    left, format = jnp.asarray(a), formats.of(b)
    scales: Scales
    right, scales = format.arrays(b)
    b_shape = format.shape(b)
    transpose_b = bool(transpose_b) and len(b_shape) > 1
    if transpose_b and not format.transposable:
        raise ValueError("transpose_b does not apply to packed weights; use quantize(w.T)")
    both_eight_bit = {left.dtype.name, right.dtype.name} <= set(formats.TYPES)
    if both_eight_bit:
        format = formats.EightBit(right.dtype.name, blocks=False)
    out_name = checked_types(left, right, format, out_dtype)
    check_precision("matmul", left.dtype)
    batch, m, n, k = _dimensions(left.shape, b_shape, transpose_b)
    if both_eight_bit:  # The shapes of the scales decide which variant of the format this is.
        scales, blocks = checked_scales(given_scales, left.shape, b_shape, transpose_b)
        *_, b_scales_along_n, b_scales_along_k = scales[1].shape
        by_column = b_scales_along_n == n > 1 and b_scales_along_k > 1
        format = formats.EightBit(right.dtype.name, blocks, by_column)
    elif given_scales is not None:
        raise TypeError("scales are for two 8-bit operands; give those of weights to quantize")

    bias = None if bias is None else jnp.asarray(bias)
    residual = None if residual is None else jnp.asarray(residual)
    arrays = left, right, scales, bias, residual, formats.row_order(b)
    left, right, scales, bias, residual, order = varying_alike(arrays)
    config = MATMUL.checked(config)
    # As in `jnp.matmul`, an operand that is a vector adds no axis to the result.
    columns = [n // 2 if gated else n] if len(b_shape) > 1 else []
    out_shape = (*batch, *([m] if left.ndim > 1 else []), *columns)
    bias_row = None if bias is None else bias_as_row(bias, n)
    problem = Problem(
        m=m,
        n=n,
        k=k,
        dtype=left.dtype.name,
        out_dtype=out_name,
        weights=format.name,
        transpose_b=transpose_b,
        bias=bias is not None,
        activation=epilogue.name_of(activation),
        batch=math.prod(batch),
        residual=None if residual is None else residual_type(residual, out_shape),
        gated=bool(gated),
    )

    epilogue_input = None if residual is None else residual.reshape(problem.batch, m, n)
    order = None if order is None else _one_batch_axis(order, 1, batch)
    left = _in_row_order(_one_batch_axis(jnp.atleast_2d(left), 2, batch), order)
    right = _one_batch_axis(right[:, None] if right.ndim == 1 else right, format.rank, batch)
    scales = jax.tree.map(lambda x: _one_batch_axis(x, format.scales_rank, batch), scales)
    operands = Operands(left, right, scales, bias_row, epilogue_input)
    return Prepared(Call(problem, hardware.current_card(), config), operands, out_shape, order)


def checked_types(
    a: jax.Array,
    b: jax.Array,
    format: formats.Format,
    out_dtype: DTypeLike | None,
    op: str = "matmul",
) -> str:
    """Raises unless the operands' types can be multiplied, and returns the result's type."""
    left, right = a.dtype.name, format.dtype or b.dtype.name
    if left not in format.activations or not (format.dtype or left == right):
        raise TypeError(
            f"{op} cannot multiply {left} by {right}: the operands must share one of "
            f"{', '.join(FLOATS)}, or be a 16-bit float and int8 or the result of quantize"
            + (", or both be FP8, or both int8" if op == "matmul" else "")
        )
    default = left if left in FLOATS else "bfloat16"
    if (out := jnp.dtype(default if out_dtype is None else out_dtype).name) not in FLOATS:
        name = "out_dtype" if op == "matmul" else "preferred_element_type"
        raise TypeError(f"{name} must be one of {', '.join(FLOATS)}, not {out}")
    return out


def _dimensions(
    a: tuple[int, ...], b: tuple[int, ...], transpose_b: bool
) -> tuple[tuple[int, ...], int, int, int]:
    """Returns the shape of the batch, and m, n and k."""
    if transpose_b:
        b = (*b[:-2], b[-1], b[-2])
    specs: Any = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in (a, b)]
    jax.eval_shape(jnp.matmul, *specs)  # Shapes that do not fit raise JAX's own error.
    batch = jnp.broadcast_shapes(a[:-2], b[:-2])
    return batch, a[-2] if len(a) > 1 else 1, b[-1] if len(b) > 1 else 1, a[-1]


def bias_as_row(bias: jax.Array, n: int) -> jax.Array:
    """Checks a bias, and returns it as (1, n)."""
    if bias.shape != (n,):
        raise ValueError(f"bias must have shape ({n},), one value per column, not {bias.shape}")
    if bias.dtype.name not in FLOATS:
        raise TypeError(f"bias must be one of {', '.join(FLOATS)}, not {bias.dtype}")
    return bias[None]


def residual_type(residual: jax.Array, shape: tuple[int, ...]) -> str:
    """Checks a residual against the result's shape, and returns the name of its type."""
    if residual.shape != shape:
        raise ValueError(f"residual must have the result's shape, {shape}, not {residual.shape}")
    if residual.dtype.name not in FLOATS:
        raise TypeError(f"residual must be one of {', '.join(FLOATS)}, not {residual.dtype}")
    return residual.dtype.name


def _one_batch_axis(x: jax.Array, rank: int, batch: tuple[int, ...]) -> jax.Array:
    """Flattens all but the last `rank` axes into one. That has size 1 if the batch shares `x`."""
    core = x.shape[-rank:]
    if math.prod(x.shape[:-rank]) > 1:
        x = jnp.broadcast_to(x, (*batch, *core))
    return x.reshape(math.prod(x.shape[:-rank]), *core)


# Under a mesh. These functions take `matmul`'s arguments by name.


def _on_a_mesh(**given: Any) -> jax.Array:
    """Settles what the axes of b's scales mean, which a device's part alone may not show."""
    scales = given["scales"]
    if isinstance(scales, tuple | list) and len(scales) == 2 and given["transpose_b"]:
        (a_scales, b_scales), b_shape = scales, formats.of(given["b"]).shape(given["b"])
        if b_scales is not None and len(b_shape) > 1:
            given["scales"] = a_scales, in_operand_order(b_scales, b_shape)
    return _matmul_in_parts(**given)


def _sharding_rule(
    a: jax.Array,
    b: jax.Array | QuantizedWeights,
    transpose_b: bool,
    scales: Sequence[jax.Array | None] | None,
    **_: object,
) -> Rule:
    """Any axis may be split over devices, except the k and the n of quantised weights."""
    rows = ("m",) if a.ndim > 1 else ()
    columns = ("n",) if len(b.shape) > 1 else ()
    a_batch, b_batch = numbered(a.ndim - 2), numbered(len(b.shape) - 2)
    a_axes = (*a_batch, *rows, "k")
    b_axes = (*b_batch, *columns, "k") if transpose_b else (*b_batch, "k", *columns)
    result = (*max(a_batch, b_batch, key=len), *rows, *columns)
    whole, scales_axes = whole_if_quantized(b), []
    for given, operand, axes in zip(scales or (), (a, b), (a_axes, b_axes), strict=False):
        if given is not None:
            own_axes, kept_whole = _scale_axes(given.shape, operand.shape, axes)
            scales_axes.append(own_axes)
            whole |= kept_whole
    return Rule(
        operands={
            "a": a_axes,
            "b": b_axes,
            "bias": columns,
            "residual": result,
            "scales": scales_axes,
        },
        result=result,
        combined=_with_k_split,
        whole=whole,
    )


_matmul_in_parts = public(_sharding_rule, _ARRAYS, sequences=["scales"])(on_one_device(matmul))


def whole_if_quantized(weights: ArrayLike | QuantizedWeights) -> frozenset[str]:
    """Returns the axes of the weights that cannot be split over devices.

    Quantised weights are padded and interleaved, so a slice of their arrays is not a matrix.
    """
    return frozenset({"k", "n"}) if isinstance(weights, QuantizedWeights) else frozenset()


def _scale_axes(
    scales_shape: tuple[int, ...], operand_shape: tuple[int, ...], axes: Axes
) -> tuple[Axes, frozenset[str]]:
    """Returns the axes of an 8-bit operand's scales, and the axes that they stop from splitting."""
    sizes = dict(zip(axes, operand_shape, strict=True))
    if len(scales_shape) > len(operand_shape):  # The operand is a vector, and its scales a matrix.
        return (), frozenset(filter(None, axes))
    if len(scales_shape) < len(operand_shape):  # There is one scale for each row or column.
        axes = tuple(name for name in axes if name != "k")
    axes = axes[len(axes) - len(scales_shape) :]
    # A device must get whole blocks, so an axis whose last block is cut short stays whole.
    return axes, frozenset(
        name
        for name, count in zip(axes, scales_shape, strict=True)
        if name and count > 1 and sizes[name] not in (count, count * BLOCK)
    )


def _with_k_split(
    mesh_axes: tuple[str, ...],
    bias: jax.Array | None,
    activation: str | epilogue.Activation | None,
    residual: jax.Array | None,
    **given: Any,
) -> jax.Array:
    """Runs on each device in `matmul`'s place, if k is split over these axes of the mesh."""
    given["out_dtype"] = jnp.float32
    part = on_one_device(matmul)(**given)
    if bias is not None and given["b"].ndim == 1:  # The result has no axis of columns.
        bias = bias[0]
    return sum_over_devices(mesh_axes, part, bias, activation, residual)


def sum_over_devices(
    mesh_axes: tuple[str, ...],
    part: jax.Array,
    bias: jax.Array | None,
    activation: str | epilogue.Activation | None,
    residual: jax.Array | None,
) -> jax.Array:
    """Adds up the devices' parts in float32, and only then applies the epilogue."""
    total = lax.psum(part.astype(jnp.float32), mesh_axes)
    return reference.epilogue(total, bias, epilogue.name_of(activation), residual)
