"""`layer_norm` and `rms_norm`, with their gradients."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.core import varying_alike
from pallas_kernels.ops.reduction import arguments, reference
from pallas_kernels.ops.reduction.arguments import Call
from pallas_kernels.ops.reduction.config import RowConfig
from pallas_kernels.ops.reduction.operation import Inputs, RowOp, Segment, Stats, Values
from pallas_kernels.ops.reduction.reference import EPSILON


def _moments(segment: Segment) -> Stats:
    """The mean in two parts, and the variance.

    One float32 cannot hold a mean that is far above the spread exactly enough to subtract it.
    """
    share = 1 / segment.length
    # Without the barrier, the multiplication is fused into `x - coarse` and goes unrounded there,
    # while the gradient reads the rounded value.
    coarse = lax.optimization_barrier(segment.reduce("sum", lambda v: v.matrices[0]) * share)
    fine = segment.reduce("sum", lambda v, mean: v.matrices[0] - mean, coarse) * share
    squares = segment.reduce("sum", lambda v, mean: jnp.square(v.matrices[0] - mean), coarse)
    return coarse, fine, jnp.maximum(squares * share - fine * fine, 0.0)


def _merge_moments(lengths: Any, coarse: jax.Array, fine: jax.Array, variance: jax.Array) -> Stats:
    weights = lengths / lengths.sum()
    mean = (weights * coarse).sum(axis=0)
    offsets = (coarse - mean) + fine
    offset = (weights * offsets).sum(axis=0)
    return mean, offset, (weights * (variance + jnp.square(offsets - offset))).sum(axis=0)


def _mean_square(segment: Segment) -> Stats:
    return (segment.reduce("sum", lambda v: jnp.square(v.matrices[0])) * (1 / segment.length),)


def _merge_means(lengths: Any, *means: jax.Array) -> Stats:
    return tuple((lengths / lengths.sum() * partials).sum(axis=0) for partials in means)


def _normalized(values: Values, *stats: jax.Array) -> jax.Array:
    """`stats` are the parts of the mean, if there is one, and then the inverse deviation."""
    return functools.reduce(jnp.subtract, stats[:-1], values.matrices[0]) * stats[-1]


def _affine(values: Values, *stats: jax.Array) -> Stats:
    scale, *bias = values.vectors
    return (functools.reduce(jnp.add, bias, _normalized(values, *stats) * scale),)


@functools.cache
def forward_op(centred: bool, epsilon: float) -> RowOp:
    return RowOp(
        name="layer_norm" if centred else "rms_norm",
        summarize=_moments if centred else _mean_square,
        statistics=3 if centred else 1,
        merge=_merge_moments if centred else _merge_means,
        settle=lambda _, *stats: (*stats[:-1], lax.rsqrt(stats[-1] + epsilon)),
        emit=_affine,
        writes_matrix=True,
        values_per_thread=64,
    )


@functools.cache
def backward_op(centred: bool) -> RowOp:
    def scaled_grad(values: Values) -> jax.Array:
        return values.matrices[1] * values.vectors[0]

    def summarize(segment: Segment, *stats: jax.Array) -> Stats:
        sums = [segment.reduce("sum", lambda v, *s: scaled_grad(v) * _normalized(v, *s), *stats)]
        sums += [segment.reduce("sum", scaled_grad)] if centred else []
        return tuple(total * (1 / segment.length) for total in sums)

    def emit(values: Values, projection: jax.Array, *rest: jax.Array) -> Stats:
        stats = rest[centred:]
        normalized, grad = _normalized(values, *stats), values.matrices[1]
        inner = scaled_grad(values) - normalized * projection
        inner = inner - rest[0] if centred else inner
        # A third matrix is the gradient that reaches x by a skip connection.
        x_grad = functools.reduce(jnp.add, values.matrices[2:], inner * stats[-1])
        return (x_grad, grad * normalized, grad) if centred else (x_grad, grad * normalized)

    return RowOp(
        name=f"{forward_op(centred, EPSILON).name}_backward",
        summarize=summarize,
        statistics=1 + centred,
        merge=_merge_means,
        emit=emit,
        writes_matrix=True,
        column_reductions=("sum",) * (1 + centred),
        values_per_thread=32,
    )


def layer_norm(
    x: jax.typing.ArrayLike,
    scale: jax.typing.ArrayLike | None = None,
    bias: jax.typing.ArrayLike | None = None,
    *,
    epsilon: float = EPSILON,
    config: RowConfig | None = None,
) -> jax.Array:
    """`(x - mean) / sqrt(variance + epsilon) * scale + bias` over the last axis, in float32."""
    return _checked("layer_norm", x, {"scale": scale, "bias": bias}, epsilon, config)


def rms_norm(
    x: jax.typing.ArrayLike,
    scale: jax.typing.ArrayLike | None = None,
    *,
    epsilon: float = EPSILON,
    config: RowConfig | None = None,
) -> jax.Array:
    """`x / sqrt(mean(x ** 2) + epsilon) * scale` over the last axis, in float32."""
    return _checked("rms_norm", x, {"scale": scale}, epsilon, config)


def _checked(
    function: str, x: Any, parameters: dict[str, Any], epsilon: float, config: RowConfig | None
) -> jax.Array:
    x = arguments.with_rows(function, "x", x)
    neutral = {"scale": jnp.ones, "bias": jnp.zeros}
    vectors = [
        neutral[name](x.shape[-1], x.dtype) if v is None else arguments.floats(function, name, v)
        for name, v in parameters.items()
    ]
    for name, vector in zip(parameters, vectors, strict=True):
        if vector.shape != x.shape[-1:]:
            raise ValueError(
                f"{function}: {name} must have shape {x.shape[-1:]}, not {vector.shape}"
            )
    if not x.size:
        return x
    op, call = forward_op("bias" in parameters, float(epsilon)), arguments.call(config)
    if call.on_xla:
        return getattr(reference, function)(x, *vectors, epsilon=epsilon)
    operands = varying_alike((x.reshape(-1, x.shape[-1]), vectors))
    return _norm(op, call, *operands).reshape(x.shape)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _norm(op: RowOp, call: Call, x: jax.Array, vectors: list[jax.Array]) -> jax.Array:
    return call(op, Inputs([x], vectors)).matrices[0]


def _forward(op: RowOp, call: Call, x: jax.Array, vectors: list[jax.Array]) -> Any:
    outputs = call(op, Inputs([x], vectors), ["float32"] * op.statistics)
    return outputs.matrices[0], (x, vectors, outputs.stats)


def backward(call: Call, residuals: Any, *grads: jax.Array) -> tuple[jax.Array, list[jax.Array]]:
    x, vectors, stats = residuals
    outputs = call(backward_op(len(vectors) == 2), Inputs([x, *grads], vectors[:1], stats))
    totals = zip(outputs.columns, vectors, strict=True)
    return outputs.matrices[0], [total.astype(vector.dtype) for total, vector in totals]


_norm.defvjp(_forward, lambda _, call, *rest: backward(Call(call.card), *rest))


def with_skip(x: jax.Array, *vectors: jax.Array, epsilon: float) -> tuple[jax.Array, jax.Array]:
    """The layer norm of x, or with only a scale its RMS norm, and x again for a skip connection.

    As one op, the two gradients of x are added in the norm's own backward kernel.
    """
    op, call = forward_op(len(vectors) == 2, float(epsilon)), arguments.call(None)
    if call.on_xla:
        return getattr(reference, op.name)(x, *vectors, epsilon=epsilon), x
    operands = varying_alike((x.reshape(-1, x.shape[-1]), list(vectors)))
    normed, skip = _with_skip(op, call, *operands)
    return normed.reshape(x.shape), skip.reshape(x.shape)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _with_skip(op: RowOp, call: Call, x: jax.Array, vectors: list[jax.Array]) -> Any:
    return _norm(op, call, x, vectors), x


def _forward_with_skip(op: RowOp, call: Call, x: jax.Array, vectors: list[jax.Array]) -> Any:
    normed, residuals = _forward(op, call, x, vectors)
    return (normed, x), residuals


_with_skip.defvjp(_forward_with_skip, lambda _, call, saved, grads: backward(call, saved, *grads))
