"""Each memory-bound operation as our kernel, as XLA's ops, and as a reference.

A backward case times the backward pass alone. Both sides get the same small residuals, which are
computed untimed. Autodiff would make XLA read larger ones, and that would flatter us.
"""

import dataclasses
import enum
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import pallas_kernels as pk
from pallas_bench.case import Impl
from pallas_bench.suites.peers import tokamax
from pallas_kernels.dtypes import at_least_float32
from pallas_kernels.reduction import api, ops, reference
from pallas_kernels.reduction.geometry import Problem
from pallas_kernels.reduction.ops import RowOp
from pallas_kernels.reduction.search import REDUCTION

Array = jax.Array


class Input(enum.Enum):
    """The kinds of input that an operation on a (rows, width) matrix takes."""

    MATRIX = enum.auto()  # (rows, width)
    VECTOR = enum.auto()  # (width,)
    LABELS = enum.auto()  # (rows,) of int32, each below the width
    ROW_VALUES = enum.auto()  # (rows,) of float32


MATRIX, VECTOR, LABELS, ROW_VALUES = Input


@dataclasses.dataclass(frozen=True)
class Operation:
    """One operation of the suite.

    Attributes:
      op: Describes it to our kernel.
      reference: The right answer, if that is not `xla`.
      prepare: For a backward pass, computes the residuals that `ours` and `xla` take.
      flattens: It treats the whole matrix as one row.
      sums_rows: Its result may be near zero by chance, so its check needs a scale.
      has_probabilities: It computes values near 1 / width, which are subnormal in float16.
      in_tokamax: The same operation in tokamax, if it has one.
    """

    op: RowOp
    inputs: tuple[Input, ...]
    ours: Callable[..., Any]
    xla: Callable[..., Any]
    reference: Callable[..., Any] | None = None
    prepare: Callable[..., Any] | None = None
    flattens: bool = False
    sums_rows: bool = False
    has_probabilities: bool = False
    in_tokamax: Callable[..., Array] | None = None

    @property
    def matrices(self) -> int:
        return self.inputs.count(MATRIX)


def _reduction(kind: str, axis: int | None) -> Operation:
    xla = functools.partial(reference.reduce, kind, axis=axis)
    op = (ops.DOWN_COLUMNS if axis == 0 else ops.ALONG_ROWS)[kind]
    ours = functools.partial(getattr(pk, kind), axis=axis)
    sums_rows = kind == "sum" and axis != 0
    return Operation(op, (MATRIX,), ours, xla, flattens=axis is None, sums_rows=sums_rows)


def _gradient_of(forward: Callable[..., Array]) -> Callable[..., Any]:
    """Returns the backward pass of `forward`, which takes its inputs and the output's gradient.

    Integer inputs, such as labels, have no gradient and are left out.
    """

    def gradient(*inputs: Array) -> Any:
        grads = jax.vjp(forward, *inputs[:-1])[1](inputs[-1])
        return [grad for grad in grads if grad.dtype != jax.dtypes.float0]

    return gradient


def _softmax_backward(out: Array, grad: Array) -> Array:
    y, g = at_least_float32(out), at_least_float32(grad)
    return (y * (g - (y * g).sum(axis=1, keepdims=True))).astype(out.dtype)


def _cross_entropy_residuals(logits: Array, labels: Array, grad: Array) -> Any:
    row_max = at_least_float32(logits.max(axis=1))
    return (logits, [row_max, 1 / jnp.exp(logits - row_max[:, None]).sum(axis=1), labels]), grad


def _cross_entropy_backward(residuals: Any, grad: Array) -> Array:
    logits, (row_max, inverse, labels) = residuals
    probabilities = jnp.exp(logits - row_max[:, None]) * inverse[:, None]
    one_hot = jax.nn.one_hot(labels, logits.shape[1])
    return ((probabilities - one_hot) * grad[:, None]).astype(logits.dtype)


def _norm_statistics(x: Array, centred: bool) -> list[Array]:
    """Returns the per-row statistics that our kernel saves.

    It uses Flax's one-pass variance, which lets XLA read the row once for both moments.
    """
    x = at_least_float32(x)
    mean: Array | int = x.mean(axis=1) if centred else 0
    inverse = lax.rsqrt((x * x).mean(axis=1) - mean * mean + reference.EPSILON)
    return [jnp.asarray(mean), jnp.zeros_like(inverse), inverse] if centred else [inverse]


def _normalized(x: Array, stats: list[Array]) -> Array:
    return (x - stats[0][:, None] if len(stats) > 1 else x) * stats[-1][:, None]


def _norm(x: Array, scale: Array, *bias: Array) -> Array:
    out = _normalized(x, _norm_statistics(x, centred=bool(bias))) * scale
    return (out + bias[0] if bias else out).astype(x.dtype)


def _norm_residuals(x: Array, *rest: Array) -> Any:
    *vectors, grad = rest
    return (x, vectors, _norm_statistics(x, centred=len(vectors) == 2)), grad


def _norm_backward(residuals: Any, grad: Array) -> Any:
    x, (scale, *bias), stats = residuals
    normalized, grad = _normalized(x, stats), at_least_float32(grad)
    inner = grad * scale
    projected = inner - normalized * (inner * normalized).mean(axis=1, keepdims=True)
    projected -= inner.mean(axis=1, keepdims=True) if bias else 0
    grads = [projected * stats[-1][:, None], (grad * normalized).sum(axis=0)]
    return [g.astype(x.dtype) for g in (*grads, *(grad.sum(axis=0) for _ in bias))]


def _backward(
    op: RowOp,
    inputs: tuple[Input, ...],
    ours: Callable[..., Any],
    xla: Callable[..., Any],
    forward: Callable[..., Array],
    residuals: Callable[..., Any],
    has_probabilities: bool = False,
) -> Operation:
    """Describes a backward pass. `residuals` turns the inputs into what `ours` and `xla` take."""

    def call(*args: Any, config: pk.RowConfig) -> Any:
        return ours(api.Runner.current(config), *args)

    return Operation(
        op,
        inputs,
        call,
        xla,
        _gradient_of(forward),
        jax.jit(residuals),
        has_probabilities=has_probabilities,
    )


OPERATIONS = {
    "sum": _reduction("sum", None),
    "max": _reduction("max", None),
    "row_sum": _reduction("sum", -1),
    "row_max": _reduction("max", -1),
    "column_sum": _reduction("sum", 0),
    "softmax": Operation(
        ops.SOFTMAX, (MATRIX,), pk.softmax, reference.softmax, has_probabilities=True
    ),
    "softmax_backward": _backward(
        ops.SOFTMAX_BACKWARD,
        (MATRIX, MATRIX),
        api.softmax_backward,
        _softmax_backward,
        reference.softmax,
        lambda x, grad: (reference.softmax(x), grad),
        has_probabilities=True,
    ),
    "layer_norm": Operation(
        ops.norm(True, reference.EPSILON),
        (MATRIX, VECTOR, VECTOR),
        pk.layer_norm,
        _norm,
        in_tokamax=tokamax.norm,
    ),
    "layer_norm_backward": _backward(
        ops.norm_backward(True),
        (MATRIX, VECTOR, VECTOR, MATRIX),
        api.norm_backward,
        _norm_backward,
        _norm,
        _norm_residuals,
    ),
    "rms_norm": Operation(
        ops.norm(False, reference.EPSILON),
        (MATRIX, VECTOR),
        pk.rms_norm,
        _norm,
        in_tokamax=tokamax.norm,
    ),
    "rms_norm_backward": _backward(
        ops.norm_backward(False),
        (MATRIX, VECTOR, MATRIX),
        api.norm_backward,
        _norm_backward,
        _norm,
        _norm_residuals,
    ),
    "cross_entropy": Operation(
        ops.CROSS_ENTROPY,
        (MATRIX, LABELS),
        pk.cross_entropy,
        reference.cross_entropy,
        has_probabilities=True,
    ),
    "cross_entropy_backward": _backward(
        ops.CROSS_ENTROPY_BACKWARD,
        (MATRIX, LABELS, ROW_VALUES),
        api.cross_entropy_backward,
        _cross_entropy_backward,
        reference.cross_entropy,
        _cross_entropy_residuals,
        has_probabilities=True,
    ),
}


def _with_skip(plain: Operation) -> Operation:
    """Makes a norm's backward pass also add the gradient of x that comes from a skip connection."""
    prepare = plain.prepare
    assert prepare and plain.reference

    def adding(gradients: Callable[..., Any]) -> Callable[..., Any]:
        def added(*args: Any) -> Any:
            first, *others = gradients(*args[:-1])
            return [first + args[-1], *others]

        return added

    return Operation(
        plain.op,
        (*plain.inputs, MATRIX),
        plain.ours,
        adding(plain.xla),
        adding(plain.reference),
        lambda *inputs: (*prepare(*inputs[:-1]), inputs[-1]),
    )


# The suite does not list these. They check and tune the kernels that models call.
WITH_SKIP = {
    f"{name}_with_skip": _with_skip(OPERATIONS[name])
    for name in ("layer_norm_backward", "rms_norm_backward")
}


def pallas_impl(fn: Callable[..., Any], problem: Problem, **fields: Any) -> Impl:
    return Impl("pallas", fn, tunable=REDUCTION.tunable(problem), **fields)


def sum_tolerance(dtype: str) -> float:
    """Allows for rounding the output, or for a very long float32 sum in any order."""
    return max(float(jnp.finfo(dtype).eps), 2**-13)
