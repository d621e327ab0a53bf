"""`matmul`: checks its arguments and gives them `jnp.matmul`'s meaning."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels import hardware
from pallas_kernels.dtypes import FLOATS, check_precision
from pallas_kernels.launch import varying_alike
from pallas_kernels.matmul import epilogue, formats, reference
from pallas_kernels.matmul.autodiff import Operands, batched_matmul, two_layers
from pallas_kernels.matmul.formats import BLOCK, QuantizedWeights, in_operand_order
from pallas_kernels.matmul.problem import MatmulConfig, Problem
from pallas_kernels.matmul.prologue import Deferred
from pallas_kernels.matmul.search import MATMUL
from pallas_kernels.op import Call, on_one_device, public
from pallas_kernels.sharding import Axes, Rule, numbered

type Layer = tuple[jax.Array | QuantizedWeights, jax.Array | None]  # Weights and a bias.


_ARRAYS = ("a", "b", "bias", "residual")


def _sharding(a: Any, b: Any, transpose_b: bool, scales: Any, **_: Any) -> Rule:
    """Any axis may be split over devices, but quantised weights stay whole."""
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


def _matmul_on_a_mesh(scales: Any, **given: Any) -> jax.Array:
    """Reads the whole shape of b's scales, since a device's part could be ambiguous."""
    is_pair = isinstance(scales, tuple | list) and len(scales) == 2
    if is_pair and scales[1] is not None and given["transpose_b"]:
        shape = formats.of(given["b"]).shape(given["b"])
        scales = scales[0], in_operand_order(scales[1], shape) if len(shape) > 1 else scales[1]
    return _matmul_in_parts(scales=scales, **given)


@public(_sharding, _ARRAYS, sequences=["scales"], on_a_mesh=_matmul_on_a_mesh)
def matmul(
    a: jax.typing.ArrayLike,
    b: jax.typing.ArrayLike | QuantizedWeights,
    transpose_b: bool = False,
    out_dtype: jax.typing.DTypeLike | None = None,
    config: MatmulConfig | None = None,
    *,
    bias: jax.typing.ArrayLike | None = None,
    activation: str | epilogue.Activation | None = None,
    residual: jax.typing.ArrayLike | None = None,
    scales: tuple[jax.typing.ArrayLike, jax.typing.ArrayLike] | None = None,
) -> jax.Array:
    """`activation(a @ b + bias) + residual` on tensor cores, summed in float32.

    Shapes broadcast as in `jnp.matmul`. It works under `jit`, `vmap` and `grad`.

    Args:
      a: (..., m, k) in bfloat16, float16, float32, FP8 or int8. float32 is rounded to tf32.
      b: (..., k, n) in a's type. With 16-bit `a`, also int8 or the result of `quantize`.
        The two FP8 types may be mixed.
      transpose_b: `b` is (..., n, k). With 8-bit `a`, that saves a copy.
      out_dtype: One of the three float types; by default a's, or for 8-bit `a` bfloat16.
      config: Fields to fix. By default a tuned config if there is one, else the cost model's.
      bias: (n,), added in float32.
      activation: "gelu" (the tanh form, as `jax.nn.gelu`), "silu" or "relu".
      residual: Floats in the result's shape, added last, in float32.
      scales: With 8-bit `a`, those of `a` and of `b`. Each is a scalar, or (..., m) or (..., n), or
        its operand's shape with k divided by 128, for 1x128 blocks, or both axes, for 128x128.
        With `transpose_b`, (1, n) is refused, since it could be for columns or for blocks.

    Raises:
      ConfigError: No config with the given fields can work for these operands.
      ValueError: The operands are float32, and `jax.default_matmul_precision` asks more than tf32.
    """
    call, operands, shape = _prepared(
        a, b, transpose_b, out_dtype, config, bias, activation, residual, scales
    )
    problem = call.problem
    if 0 in (*shape, problem.k):
        zeros = jnp.zeros((problem.batch, problem.m, problem.n), jnp.float32)
        steps = problem.epilogue(bias=operands.bias, epilogue_input=operands.epilogue_input)
        (out,) = steps.apply(zeros)
        return out.astype(problem.out_dtype).reshape(shape)
    if hardware.on_xla():
        return _by_xla(problem, operands).reshape(shape)
    return batched_matmul(call, operands).reshape(shape)


def mlp(
    x: jax.Array, up: Layer, down: Layer, activation: str, residual: jax.Array | None = None
) -> jax.Array:
    """Two `matmul`s by (k, n) matrices, whose gradient needs no pass for the activation."""
    if hardware.on_xla():
        inner = on_one_device(matmul)(x, up[0], bias=up[1], activation=activation)
        return on_one_device(matmul)(inner, down[0], bias=down[1], residual=residual)
    x, up, down, residual = varying_alike((x, up, down, residual))
    rows, added = jax.tree.map(lambda y: y.reshape(-1, y.shape[-1]), (x, residual))
    first, below, hidden = _prepared(rows, up[0], False, None, None, up[1], activation, None)
    stand_in = jnp.zeros(hidden, x.dtype)  # Only its type is used.
    second, above, _ = _prepared(stand_in, down[0], False, None, None, down[1], None, added)
    return two_layers(first, second, below, above._replace(a=None)).reshape(*x.shape[:-1], -1)


def matmul_after(
    a: Deferred,
    b: jax.Array | QuantizedWeights,
    transpose_b: bool = False,
    *,
    bias: jax.Array | None = None,
    activation: str | None = None,
    residual: jax.Array | None = None,
) -> jax.Array:
    """`matmul` by one matrix, of a row that the same launch computes first."""
    stand_in = a.x[..., : a.width]  # Only its type is used.
    call, operands, shape = _prepared(
        stand_in, b, transpose_b, None, None, bias, activation, residual
    )
    plan = MATMUL.plan(dataclasses.replace(call.problem, prologue=a.op), call.card)
    return MATMUL.run(plan, *operands._replace(a=a.x.reshape(1, 1, -1)), *a.vectors).reshape(shape)


def _by_xla(problem: Problem, operands: Operands) -> jax.Array:
    a, b, scales, bias, residual = operands
    total = problem.format.reference(problem, a, b, scales)
    steps = problem.epilogue(bias=bias, epilogue_input=residual).with_row_axis()
    return steps.reference(total).astype(problem.out_dtype)


def _prepared(
    a: Any,
    b: Any,
    transpose_b: bool,
    out_dtype: Any,
    config: MatmulConfig | None,
    bias: Any,
    activation: Any,
    residual: Any,
    given_scales: Any = None,
) -> tuple[Call[Problem], Operands, tuple[int, ...]]:
    """Checks `matmul`'s arguments. Also gives the shape of its result."""
    a, weights = jnp.asarray(a), formats.of(b)
    scales: Any
    (right, scales), b_shape = weights.arrays(b), weights.shape(b)
    transpose_b = bool(transpose_b) and len(b_shape) > 1
    if transpose_b and not weights.transposable:
        raise ValueError("transpose_b does not apply to packed weights; use quantize(w.T)")
    eight_bits = {a.dtype.name, right.dtype.name} <= set(formats.TYPES)
    if eight_bits:
        weights = formats.EightBit(right.dtype.name, blocks=False)
    out_name = checked_types(a, right, weights, out_dtype)
    check_precision("matmul", a.dtype)
    batch, m, n, k = _dimensions(a.shape, b_shape, transpose_b)
    if eight_bits:
        scales, blocks = formats.checked_scales(given_scales, a.shape, b_shape, transpose_b)
        by_column = scales[1].shape[-2] == n > 1 and scales[1].shape[-1] > 1
        weights = formats.EightBit(right.dtype.name, blocks, by_column)
    elif given_scales is not None:
        raise TypeError("scales are for two 8-bit operands; give those of weights to quantize")
    bias, residual = (None if x is None else jnp.asarray(x) for x in (bias, residual))
    a, right, scales, bias, residual = varying_alike((a, right, scales, bias, residual))
    config = MATMUL.checked(config)
    out_shape = (*batch, *([m] if a.ndim > 1 else []), *([n] if len(b_shape) > 1 else []))
    bias_row = None if bias is None else bias_as_row(bias, n)
    problem = Problem(
        *(m, n, k, a.dtype.name, out_name, weights.name),
        transpose_b=transpose_b,
        bias=bias is not None,
        activation=epilogue.name_of(activation),
        batch=math.prod(batch),
        residual=None if residual is None else residual_type(residual, out_shape),
    )
    epilogue_input = None if residual is None else residual.reshape(problem.batch, m, n)
    left = _one_batch_axis(jnp.atleast_2d(a), 2, batch)
    right = _one_batch_axis(right[:, None] if right.ndim == 1 else right, weights.rank, batch)
    scales = jax.tree.map(lambda x: _one_batch_axis(x, weights.scales_rank, batch), scales)
    operands = Operands(left, right, scales, bias_row, epilogue_input)
    return Call(problem, hardware.current_card(), config), operands, out_shape


def checked_types(
    a: jax.Array, b: jax.Array, weights: formats.Format, out_dtype: Any, op: str = "matmul"
) -> str:
    """Returns the result's type."""
    left, right = a.dtype.name, weights.dtype or b.dtype.name
    if left not in weights.activations or not (weights.dtype or left == right):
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
    """(batch, m, n, k). `jnp.matmul` judges the shapes, so its errors are ours."""
    if transpose_b:
        b = (*b[:-2], b[-1], b[-2])
    specs: Any = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in (a, b)]
    jax.eval_shape(jnp.matmul, *specs)
    batch = jnp.broadcast_shapes(a[:-2], b[:-2])
    return batch, a[-2] if len(a) > 1 else 1, b[-1] if len(b) > 1 else 1, a[-1]


def bias_as_row(bias: jax.Array, n: int) -> jax.Array:
    if bias.shape != (n,):
        raise ValueError(f"bias must have shape ({n},), one value per column, not {bias.shape}")
    if bias.dtype.name not in FLOATS:
        raise TypeError(f"bias must be one of {', '.join(FLOATS)}, not {bias.dtype}")
    return bias[None]


def residual_type(residual: jax.Array, shape: tuple[int, ...]) -> str:
    if residual.shape != shape:
        raise ValueError(f"residual must have the result's shape, {shape}, not {residual.shape}")
    if residual.dtype.name not in FLOATS:
        raise TypeError(f"residual must be one of {', '.join(FLOATS)}, not {residual.dtype}")
    return residual.dtype.name


def _one_batch_axis(x: jax.Array, rank: int, batch: tuple[int, ...]) -> jax.Array:
    """Flattens the batch axes. An operand that they all share is not copied."""
    core = x.shape[-rank:]
    if math.prod(x.shape[:-rank]) > 1:
        x = jnp.broadcast_to(x, (*batch, *core))
    return x.reshape(math.prod(x.shape[:-rank]), *core)


# Under a mesh.

_matmul_in_parts = public(_sharding, _ARRAYS, sequences=["scales"])(on_one_device(matmul))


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
    part = on_one_device(matmul)(**given)
    if bias is not None and given["b"].ndim == 1:  # The result has no columns.
        bias = bias[0]
    return sum_over_devices(over, part, bias, activation, residual)


def sum_over_devices(
    over: tuple[str, ...], part: jax.Array, bias: Any, activation: Any, residual: Any
) -> jax.Array:
    """Adds up the devices' parts in float32, and only then applies the epilogue."""
    total = lax.psum(part.astype(jnp.float32), over)
    return reference.epilogue(total, bias, epilogue.name_of(activation), residual)
