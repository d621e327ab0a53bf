"""Each memory-bound operation as our kernel, as XLA's ops, and as a reference.

A backward case times the backward pass alone. Both sides get the same small residuals,
computed untimed; autodiff would make XLA read larger ones, which would flatter us.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import pallas_kernels as pk
from pallas_bench.case import Impl
from pallas_kernels.dtypes import at_least_float32
from pallas_kernels.reduction import api, reference
from pallas_kernels.reduction.geometry import Problem
from pallas_kernels.reduction.operation import RowOp
from pallas_kernels.reduction.search import REDUCTION

Array = jax.Array


@dataclasses.dataclass(frozen=True)
class Operation:
    """`inputs` has a letter for each: m a matrix, v a vector, l labels, r a float32 a row."""

    op: RowOp
    inputs: str
    ours: Callable[..., Any]
    xla: Callable[..., Any]
    reference: Callable[..., Any] | None = None
    prepare: Callable[..., Any] | None = None


def _reduction(kind: str, axis: int | None) -> Operation:
    xla = functools.partial(reference.reduce, kind, axis=axis)
    op = (api.DOWN_COLUMNS if axis == 0 else api.ALONG_ROWS)[kind]
    return Operation(op, "m", functools.partial(getattr(pk, kind), axis=axis), xla)


def _gradient_of(forward: Callable[..., Array]) -> Callable[..., Any]:
    """Takes the forward pass's inputs and then the output's gradient."""

    def gradient(*inputs: Array) -> Any:
        grads = jax.vjp(forward, *inputs[:-1])[1](inputs[-1])
        return [grad for grad in grads if grad.dtype != jax.dtypes.float0]

    return gradient


def _softmax_backward(out: Array, grad: Array) -> Array:
    y, g = at_least_float32(out), at_least_float32(grad)
    return (y * (g - (y * g).sum(axis=1, keepdims=True))).astype(out.dtype)


def _cross_entropy_residuals(logits: Array, labels: Array, grad: Array) -> Any:
    peak = at_least_float32(logits.max(axis=1))
    return (logits, [peak, 1 / jnp.exp(logits - peak[:, None]).sum(axis=1), labels]), grad


def _cross_entropy_backward(residuals: Any, grad: Array) -> Array:
    logits, (peak, inverse, labels) = residuals
    probabilities = jnp.exp(logits - peak[:, None]) * inverse[:, None]
    one_hot = jax.nn.one_hot(labels, logits.shape[1])
    return ((probabilities - one_hot) * grad[:, None]).astype(logits.dtype)


def _norm_statistics(x: Array, centred: bool) -> list[Array]:
    """Flax's one-pass variance, which lets XLA read the row once for both moments."""
    x = at_least_float32(x)
    mean = x.mean(axis=1) if centred else 0
    inverse = lax.rsqrt((x * x).mean(axis=1) - mean * mean + reference.EPSILON)
    return [mean, jnp.zeros_like(inverse), inverse] if centred else [inverse]  # type: ignore[list-item]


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


def _backward(op: RowOp, inputs: str, ours: Any, xla: Any, forward: Any, saved: Any) -> Operation:
    def call(*args: Any, config: pk.RowConfig) -> Any:
        return ours(api.make_call(config), *args)

    return Operation(op, inputs, call, xla, _gradient_of(forward), jax.jit(saved))


OPERATIONS = {
    "sum": _reduction("sum", None),
    "max": _reduction("max", None),
    "row_sum": _reduction("sum", -1),
    "row_max": _reduction("max", -1),
    "column_sum": _reduction("sum", 0),
    "softmax": Operation(api.SOFTMAX, "m", pk.softmax, reference.softmax),
    "softmax_backward": _backward(
        api.SOFTMAX_BACKWARD,
        "mm",
        api.softmax_backward,
        _softmax_backward,
        reference.softmax,
        lambda x, grad: (reference.softmax(x), grad),
    ),
    "layer_norm": Operation(api.forward_op(True, reference.EPSILON), "mvv", pk.layer_norm, _norm),
    "layer_norm_backward": _backward(
        api.backward_op(True), "mvvm", api.backward, _norm_backward, _norm, _norm_residuals
    ),
    "rms_norm": Operation(api.forward_op(False, reference.EPSILON), "mv", pk.rms_norm, _norm),
    "rms_norm_backward": _backward(
        api.backward_op(False), "mvm", api.backward, _norm_backward, _norm, _norm_residuals
    ),
    "cross_entropy": Operation(api.CROSS_ENTROPY, "ml", pk.cross_entropy, reference.cross_entropy),
    "cross_entropy_backward": _backward(
        api.CROSS_ENTROPY_BACKWARD,
        "mlr",
        api.cross_entropy_backward,
        _cross_entropy_backward,
        reference.cross_entropy,
        _cross_entropy_residuals,
    ),
}


def _with_skip(plain: Operation) -> Operation:
    """A norm's gradient that takes a second one of x, from a skip connection, and adds it."""
    prepare = plain.prepare
    assert prepare and plain.reference

    def adding(gradients: Callable[..., Any]) -> Callable[..., Any]:
        def added(*args: Any) -> Any:
            first, *others = gradients(*args[:-1])
            return [first + args[-1], *others]

        return added

    return Operation(
        plain.op,
        plain.inputs + "m",
        plain.ours,
        adding(plain.xla),
        adding(plain.reference),
        lambda *inputs: (*prepare(*inputs[:-1]), inputs[-1]),
    )


# Only models run these.
WITH_SKIP = {
    f"{name}_with_skip": _with_skip(OPERATIONS[name])
    for name in ("layer_norm_backward", "rms_norm_backward")
}


def pallas_impl(fn: Callable[..., Any], problem: Problem, **fields: Any) -> Impl:
    return Impl("pallas", fn, tunable=REDUCTION.tunable(problem), **fields)


def sum_tolerance(dtype: str) -> float:
    """A rounded output, or a float32 sum of very many terms in any order."""
    return max(float(jnp.finfo(dtype).eps), 2**-13)
