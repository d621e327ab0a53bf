"""The public fusions around a matmul: a gate after it, a norm or a gate before it, and an MLP.

Each takes any number of rows. An op before the matmul becomes its prologue if there is one row, and
is a launch of its own otherwise, or if it is differentiated or mapped.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from pallas_kernels import hardware
from pallas_kernels.launch import varying_alike
from pallas_kernels.matmul import epilogue, formats, prologue, reference
from pallas_kernels.matmul.api import (
    Prepared,
    multiply,
    prepare,
    sum_over_devices,
    whole_if_quantized,
)
from pallas_kernels.matmul.autodiff import Operands, batched_matmul, two_layers
from pallas_kernels.matmul.formats import QuantizedWeights
from pallas_kernels.matmul.problem import MatmulConfig
from pallas_kernels.matmul.search import MATMUL
from pallas_kernels.op import public
from pallas_kernels.reduction.api import (
    Norm,
    Runner,
    apply_norm,
    apply_norm_with_skip,
    as_rows,
    check_is_norm,
    checked_norm,
    normalize,
)
from pallas_kernels.reduction.ops import RowOp
from pallas_kernels.sharding import Axes, Rule, numbered

type Weights = ArrayLike | QuantizedWeights
type Activation = str | epilogue.Activation | None


# A gate after a matmul.


def _gated_sharding(
    x: jax.Array, w: jax.Array | QuantizedWeights, norm: Norm | None, transpose_b: bool, **_: object
) -> Rule:
    rows, k, columns = numbered(x.ndim - 1), "k" if norm is None else None, _gated_columns(w)
    return Rule(
        operands={"x": (*rows, k), "w": _weight_axes(k, columns, transpose_b), "bias": columns},
        result=(*rows, columns[-1]),
        combined=_gated_with_k_split,
        whole=whole_if_quantized(w),
    )


@public(_gated_sharding, ["x", "w", "bias", "norm"], xla_can_split=False)
def gated_matmul(
    x: ArrayLike,
    w: Weights,
    activation: Activation = "silu",
    *,
    bias: ArrayLike | None = None,
    norm: Norm | None = None,
    transpose_b: bool = False,
    out_dtype: DTypeLike | None = None,
    config: MatmulConfig | None = None,
) -> jax.Array:
    """Computes `activation(x @ w[:, :n]) * (x @ w[:, n:])`, with the gate fused into the matmul.

    The types, `out_dtype` and `config` are as in `matmul`.

    Args:
      x: (..., k) floats.
      w: (k, 2n), plain or quantised. A plain array may also be (k, 2, n), whose last axis can stay
        sharded over devices.
      activation: "silu" for SwiGLU, "gelu" (the tanh form) for GEGLU, "relu" or None.
      bias: (2n,) or (2, n), to match `w`. It is added before the gate.
      norm: An `RMSNorm` or a `LayerNorm` to apply to `x` first.
      transpose_b: Whether `w` is (2n, k) or (2, n, k).

    Returns:
      An array of shape (..., n).
    """
    x = as_rows("gated_matmul", "x", x)
    w, bias = _joined_halves("gated_matmul", "w", w, bias, transpose_b)
    _check_matrix("gated_matmul", "w", w, x.shape[-1], transpose_b)
    layer = prepare(
        x,
        w,
        transpose_b=transpose_b,
        out_dtype=out_dtype,
        config=config,
        bias=bias,
        activation=activation,
        gated=True,
    )
    return multiply(layer) if norm is None else _after_norm("gated_matmul", x, norm, layer)


def _gated_with_k_split(
    mesh_axes: tuple[str, ...],
    x: jax.Array,
    w: Weights,
    activation: Activation,
    bias: ArrayLike | None,
    transpose_b: bool,
    config: MatmulConfig | None,
    **_: object,
) -> jax.Array:
    """Adds up the devices' parts in float32, and only then applies the bias and the gate."""
    w, bias = _joined_halves("gated_matmul", "w", w, bias, transpose_b)
    part = multiply(prepare(x, w, transpose_b=transpose_b, out_dtype="float32", config=config))
    total = lax.psum(part, mesh_axes)
    return reference.gate(total if bias is None else total + bias, epilogue.name_of(activation))


# A norm or a gate before a matmul.


def _row_op_sharding(
    x: jax.Array,
    w: jax.Array | QuantizedWeights,
    transpose_b: bool,
    return_skip: bool = False,
    **_: object,
) -> Rule:
    """The op before the matmul needs whole rows of x, so k is never split over devices."""
    rows = numbered(x.ndim - 1)
    result = (*rows, "n")
    return Rule(
        operands={
            "x": rows,
            "w": _weight_axes(None, ("n",), transpose_b),
            "bias": ("n",),
            "residual": result,
        },
        result=[result, rows] if return_skip else result,
        whole=whole_if_quantized(w),
    )


@public(_row_op_sharding, ["x", "norm", "w", "bias", "residual"])
def norm_matmul(
    x: ArrayLike,
    norm: Norm,
    w: Weights,
    *,
    bias: ArrayLike | None = None,
    activation: Activation = None,
    residual: ArrayLike | None = None,
    transpose_b: bool = False,
    out_dtype: DTypeLike | None = None,
    config: MatmulConfig | None = None,
    return_skip: bool = False,
) -> Any:
    """Computes `matmul(norm(x), w)`. For a single row, the norm is fused into the matmul.

    The types and the other arguments are as in `matmul`.

    Args:
      x: (..., k) floats. The norm's result is rounded to this type.
      norm: An `RMSNorm` or a `LayerNorm`.
      w: (k, n), plain or quantised.
      return_skip: Whether to return `x` too, as `norm_with_skip` does.

    Returns:
      An array of shape (..., n). With `return_skip`, a pair of that array and `x`.
    """
    x = as_rows("norm_matmul", "x", x)
    check_is_norm("norm_matmul", norm)
    _check_matrix("norm_matmul", "w", w, x.shape[-1], transpose_b)
    layer = prepare(
        x,
        w,
        transpose_b=transpose_b,
        out_dtype=out_dtype,
        config=config,
        bias=bias,
        activation=activation,
        residual=residual,
    )
    if return_skip:
        return _after_norm_with_skip("norm_matmul", x, norm, layer)
    return _after_norm("norm_matmul", x, norm, layer)


@public(_row_op_sharding, ["x", "w", "bias", "residual"])
def swiglu_matmul(
    x: ArrayLike,
    w: Weights,
    *,
    bias: ArrayLike | None = None,
    residual: ArrayLike | None = None,
    transpose_b: bool = False,
    out_dtype: DTypeLike | None = None,
    config: MatmulConfig | None = None,
) -> jax.Array:
    """Computes `matmul(silu(x[..., :k]) * x[..., k:], w)`. For a single row, the gate is fused.

    If a matmul makes `x`, prefer `gated_matmul`, which fuses the gate for any number of rows. The
    types and the other arguments are as in `matmul`.

    Args:
      x: (..., 2k) floats. The gate's result is rounded to this type.
      w: (k, n), plain or quantised.

    Returns:
      An array of shape (..., n).
    """
    x = as_rows("swiglu_matmul", "x", x)
    if x.shape[-1] % 2:
        raise ValueError(f"swiglu_matmul: x must be (..., 2k), with two halves, not {x.shape}")
    _check_matrix("swiglu_matmul", "w", w, x.shape[-1] // 2, transpose_b)

    def swiglu(x: jax.Array, vectors: Sequence[jax.Array] = ()) -> jax.Array:
        return reference.gate(x.astype(jnp.float32), "silu").astype(x.dtype)

    layer = prepare(
        swiglu(x),  # Under `jit`, this is dropped if the prologue takes its place.
        w,
        transpose_b=transpose_b,
        out_dtype=out_dtype,
        config=config,
        bias=bias,
        residual=residual,
    )
    if _takes_prologue(layer, prologue.SWIGLU):
        return _with_prologue(prologue.SWIGLU, swiglu, x, [], layer)
    return multiply(layer)


def _after_norm(function: str, x: jax.Array, norm: Norm, layer: Prepared) -> jax.Array:
    """Runs `layer`, which was prepared for x, on the norm of x."""
    op, vectors = checked_norm(function, x, norm)
    if _takes_prologue(layer, op):
        unfused = functools.partial(normalize, op, Runner(layer.call.card))
        return _with_prologue(op, unfused, x, vectors, layer)
    return multiply(layer.with_a(apply_norm(function, x, norm)))


def _after_norm_with_skip(
    function: str, x: jax.Array, norm: Norm, layer: Prepared
) -> tuple[jax.Array, jax.Array]:
    op, _ = checked_norm(function, x, norm)
    if _takes_prologue(layer, op):
        return _after_norm(function, x, norm, layer), x
    normed, skip = apply_norm_with_skip(function, x, norm)
    return multiply(layer.with_a(normed)), skip


def _takes_prologue(layer: Prepared, op: RowOp) -> bool:
    """Act-order weights need a gather between the op and the matmul, so they take no prologue."""
    if hardware.on_xla() or layer.row_order is not None:
        return False
    return prologue.fits(op, layer.call.problem)


def _with_prologue(
    op: RowOp,
    compute_row: Callable[[jax.Array, list[jax.Array]], jax.Array],
    x: jax.Array,
    vectors: list[jax.Array],
    layer: Prepared,
) -> jax.Array:
    """Runs `layer` with `op(x, *vectors)` as its a, in one launch.

    `compute_row` is the same op by itself. A gradient needs its result in memory. Under `vmap`, it
    lets the items become the rows of one matmul, which reads the weights only once.
    """
    call = layer.call

    def unfused(x: jax.Array, vectors: list[jax.Array], operands: Operands) -> jax.Array:
        return batched_matmul(call, operands._replace(a=compute_row(x, vectors)))

    @jax.custom_batching.custom_vmap
    def fused(x: jax.Array, vectors: list[jax.Array], operands: Operands) -> jax.Array:
        plan = MATMUL.plan(dataclasses.replace(call.problem, prologue=op), call.card, call.config)
        return MATMUL.run(plan, *operands._replace(a=x), *vectors)

    @fused.def_vmap
    def _(size: int, mapped: list[Any], *arrays: Any) -> tuple[jax.Array, bool]:
        in_axes = jax.tree.map(lambda is_mapped: 0 if is_mapped else None, tuple(mapped))
        return jax.vmap(unfused, in_axes, axis_size=size)(*arrays), True

    run = jax.custom_vjp(lambda *arrays: fused(*arrays))
    run.defvjp(lambda *arrays: jax.vjp(unfused, *arrays), lambda pull_back, grad: pull_back(grad))
    arrays = x.reshape(1, 1, -1), vectors, layer.operands._replace(a=None)
    return run(*varying_alike(arrays)).reshape(layer.out_shape)


# Two layers.


def mlp(
    x: ArrayLike,
    up: Weights,
    down: Weights,
    up_bias: ArrayLike | None = None,
    down_bias: ArrayLike | None = None,
    activation: Activation = "gelu",
    residual: ArrayLike | None = None,
    *,
    norm: Norm | None = None,
    gated: bool = False,
    transpose_b: bool = False,
) -> jax.Array:
    """Computes `activation(x @ up + up_bias) @ down + down_bias + residual` in two matmuls.

    Args:
      x: (..., k) floats.
      up: (k, hidden), plain or quantised.
      down: (hidden, n), plain or quantised.
      up_bias: (hidden,) floats.
      down_bias: (n,) floats.
      activation: As in `matmul`. The default is "gelu" even with `gated`, so pass "silu" for
        SwiGLU.
      residual: (..., n) floats. With a `norm`, passing `x` itself saves a pass in the gradient, as
        `norm_with_skip` does.
      norm: An `RMSNorm` or a `LayerNorm` to apply to `x` first.
      gated: Whether the first layer is a `gated_matmul`. `up` and `up_bias` then have twice the
        columns.
      transpose_b: Whether `up` is (hidden, k) and `down` is (n, hidden).

    Returns:
      An array of shape (..., n), in the type of `x`.
    """
    if not isinstance(gated, bool):
        raise TypeError(f"mlp: gated must be True or False, not {gated!r}")
    if isinstance(up_bias, str) or callable(up_bias):
        raise TypeError(f"mlp: the fourth argument is up_bias; pass activation={up_bias!r}")
    # Under a mesh or an inner `jit`, two arguments can no longer be seen to be one array.
    adds_x = residual is x
    arrays = x, up, down, up_bias, down_bias, None if adds_x else residual, norm
    return _mlp(*arrays, activation, adds_x, gated, transpose_b)


def _mlp_sharding(
    x: jax.Array,
    up: jax.Array | QuantizedWeights,
    down: jax.Array | QuantizedWeights,
    gated: bool,
    transpose_b: bool,
    **_: object,
) -> Rule:
    """The rows and the hidden axis, which is named "n" here, may be split over devices."""
    rows, hidden = numbered(x.ndim - 1), _gated_columns(up) if gated else ("n",)
    return Rule(
        operands={
            "x": rows,
            "up": _weight_axes(None, hidden, transpose_b),
            "down": _weight_axes(hidden[-1], (None,), transpose_b),
            "up_bias": hidden,
            "residual": rows,
        },
        result=rows,
        combined=lambda over, **given: _run_mlp(**given | {"mesh_axes": over}),
        whole=whole_if_quantized(up) | whole_if_quantized(down),
    )


def _run_mlp(
    x: ArrayLike,
    up: Weights,
    down: Weights,
    up_bias: ArrayLike | None,
    down_bias: ArrayLike | None,
    residual: ArrayLike | None,
    norm: Norm | None,
    activation: Activation,
    adds_x: bool,
    gated: bool,
    transpose_b: bool,
    mesh_axes: tuple[str, ...] = (),
) -> jax.Array:
    """Runs `mlp` on one device. `mesh_axes` are those that the hidden axis is split over."""
    x = skip = as_rows("mlp", "x", x)
    if gated:
        up, up_bias = _joined_halves("mlp", "up", up, up_bias, transpose_b)
    _check_matrix("mlp", "up", up, x.shape[-1], transpose_b)
    with _naming("up"):
        first = prepare(
            x, up, transpose_b=transpose_b, bias=up_bias, activation=activation, gated=gated
        )
    _check_matrix("mlp", "down", down, first.out_shape[-1], transpose_b)
    hidden = None
    if norm is not None:
        if _takes_prologue(first, checked_norm("mlp", x, norm)[0]):
            hidden = _after_norm("mlp", x, norm, first)
        elif adds_x:
            normed, skip = apply_norm_with_skip("mlp", x, norm)
            first = first.with_a(normed)
        else:
            first = first.with_a(apply_norm("mlp", x, norm))
    residual = skip if adds_x else residual

    def second_layer(**options: Any) -> jax.Array:
        # Where the first layer has not run yet, only its result's shape and type are used.
        a = jnp.zeros(first.out_shape, x.dtype) if hidden is None else hidden
        with _naming("down"):
            second = prepare(a, down, transpose_b=transpose_b, **options)
        return _chain_layers(first, second) if hidden is None else multiply(second)

    if not mesh_axes:
        return second_layer(bias=down_bias, residual=residual)
    bias, residual = (None if y is None else jnp.asarray(y) for y in (down_bias, residual))
    return sum_over_devices(mesh_axes, second_layer(out_dtype="float32"), bias, None, residual)


_mlp = public(
    _mlp_sharding,
    ["x", "up", "down", "up_bias", "down_bias", "residual", "norm"],
    xla_can_split=False,
)(_run_mlp)


@contextlib.contextmanager
def _naming(layer: str) -> Iterator[None]:
    """Says which of an MLP's layers a matmul's complaint about its arguments is for."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise type(error)(f"mlp, in the layer {layer}: {error}") from None


def _chain_layers(first: Prepared, second: Prepared) -> jax.Array:
    """Runs `first`, and then `second` with that result as its a."""
    needs_hidden = first.call.problem.gated or second.row_order is not None
    if hardware.on_xla() or needs_hidden or first.is_empty or second.is_empty:
        return multiply(second.with_a(multiply(first)))

    def as_one_matrix(x: jax.Array | None) -> jax.Array | None:
        return None if x is None else x.reshape(1, -1, x.shape[-1])

    up = first.operands._replace(a=as_one_matrix(first.operands.a))
    residual = as_one_matrix(second.operands.epilogue_input)
    down = second.operands._replace(a=None, epilogue_input=residual)
    out = two_layers(first.call, second.call, *varying_alike((up, down)))
    return out.reshape(second.out_shape)


# The shapes of weights. Messages name the public `function` and the argument.


def _check_matrix(function: str, name: str, w: Weights, k: int, transposed: bool) -> None:
    """Raises unless `w` is a matrix that takes rows of length k."""
    if len(shape := formats.of(w).shape(w)) != 2:
        raise ValueError(f"{function}: {name} must be one matrix, not {shape}; use vmap for many")
    if (features := shape[1 if transposed else 0]) != k:
        raise ValueError(
            f"{function}: {name} takes {features} features, but is given {k} "
            f"(its shape is {shape}, and transpose_b is {transposed})"
        )


def _joined_halves(
    function: str, name: str, w: Weights, bias: ArrayLike | None, transposed: bool
) -> tuple[Weights, jax.Array | None]:
    """Checks the weights and the bias of a gated matmul, and gives both one axis of 2n columns."""
    shape = formats.of(w).shape(w)
    columns = shape[:-1] if transposed else shape[1:]
    is_joined = len(columns) == 1 and columns[0] % 2 == 0
    in_halves = len(columns) == 2 and columns[0] == 2 and not isinstance(w, QuantizedWeights)
    if not (is_joined or in_halves):
        joined, halves = ("(2n, k)", "(2, n, k)") if transposed else ("(k, 2n)", "(k, 2, n)")
        raise ValueError(
            f"{function}: {name} must be {joined}, or a plain array of {halves}, not {shape}"
        )
    if bias is not None:
        if (bias := jnp.asarray(bias)).shape != columns:
            raise ValueError(
                f"{function}: the bias of {name} must have shape {columns}, not {bias.shape}"
            )
        bias = bias.reshape(-1)
    if in_halves:
        width = 2 * columns[1]
        w = jnp.asarray(w).reshape((width, shape[-1]) if transposed else (shape[0], width))
    return w, bias


def _gated_columns(w: jax.Array | QuantizedWeights) -> Axes:
    """Names the columns of gated weights. A device must get each gate column with its up column."""
    return (None, "n") if len(w.shape) == 3 else (None,)


def _weight_axes(k: str | None, columns: Axes, transposed: bool) -> Axes:
    return (*columns, k) if transposed else (k, *columns)
