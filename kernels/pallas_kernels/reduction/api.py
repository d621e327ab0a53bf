"""The public memory-bound ops: their argument checks, their sharding and their gradient rules.

Each op checks its arguments, flattens them to matrices, and hands a `RowOp` from `ops.py` to a
`Runner`, which is at the end of this file.
"""

from __future__ import annotations

import builtins
import contextlib
import dataclasses
import functools
import math
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from pallas_kernels import hardware, sharding
from pallas_kernels._jax import lenient_promotion
from pallas_kernels.dtypes import FLOATS
from pallas_kernels.hardware import Card
from pallas_kernels.launch import varying_alike
from pallas_kernels.op import as_array, public
from pallas_kernels.reduction import ops, primitives, reference
from pallas_kernels.reduction.geometry import MAX_ELEMENTS, THREADS, Problem, RowConfig
from pallas_kernels.reduction.ops import Inputs, Kind, Outputs, RowOp
from pallas_kernels.reduction.reference import EPSILON
from pallas_kernels.reduction.search import REDUCTION
from pallas_kernels.sharding import Rule, numbered
from pallas_kernels.tuning import ConfigError

type Axes = int | Sequence[int] | None

LARGEST_LABEL = 2**31 - 1


# Softmax.


def _softmax_sharding(x: jax.Array, axis: Axes, **_: object) -> Rule:
    axes = _splittable_but(_checked_axes("softmax", axis, x.ndim), x.ndim)
    return Rule({"x": axes}, axes)


@public(_softmax_sharding, ["x"])
def softmax(x: ArrayLike, axis: Axes = -1, *, config: RowConfig | None = None) -> jax.Array:
    """Computes `jax.nn.softmax` in float32. As in JAX, a row of nothing but `-inf` gives NaN.

    Args:
      x: An array of floats.
      axis: The axis or axes to normalise, or None for all of them.
      config: The config fields to fix for the forward pass.

    Returns:
      An array with the shape and the type of `x`.
    """
    x = as_rows("softmax", "x", x) if axis == -1 else _as_floats("softmax", "x", x)
    axes, run = _checked_axes("softmax", axis, x.ndim), Runner.current(config)
    if not x.size:
        return x
    if run.on_xla:
        return reference.softmax(x, axes)
    last_axes = range(x.ndim - len(axes), x.ndim)
    moved = jnp.moveaxis(x, axes, last_axes)
    rows = _softmax(run, moved.reshape(-1, math.prod(x.shape[one] for one in axes)))
    return jnp.moveaxis(rows.reshape(moved.shape), last_axes, axes)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _softmax(run: Runner, x: jax.Array) -> jax.Array:
    return run(ops.SOFTMAX, Inputs([x])).matrices[0]


def _softmax_forward(run: Runner, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    out = _softmax(run, x)
    return out, out


def softmax_backward(run: Runner, out: jax.Array, grad: jax.Array) -> tuple[jax.Array]:
    return (run(ops.SOFTMAX_BACKWARD, Inputs([out, grad])).matrices[0],)


_softmax.defvjp(_softmax_forward, lambda run, *rest: softmax_backward(run.without_config(), *rest))


# Cross entropy.

# The logits, and for each row the shift, the inverse of the sum of exponentials, and the label.
type CrossEntropyResiduals = tuple[jax.Array, Sequence[jax.Array]]


def _cross_entropy_sharding(labels: jax.Array, **_: object) -> Rule:
    rows = numbered(labels.ndim)
    return Rule({"logits": rows, "labels": rows}, rows)


@public(_cross_entropy_sharding, ["logits", "labels"])
def cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    ignore_index: int | None = None,
    config: RowConfig | None = None,
) -> jax.Array:
    """Computes each row's loss, `-log(softmax(logits)[label])`, in one pass over the logits.

    Args:
      logits: (..., classes) floats.
      labels: Integers of shape (...). A label out of range makes its row's loss NaN. It makes the
        row's gradient NaN too, unless the loss's own gradient is 0 there.
      ignore_index: Rows with this label have a loss and a gradient of 0.
      config: The config fields to fix for the forward pass.

    Returns:
      The float32 losses, in the shape of `labels`.
    """
    logits = as_rows("cross_entropy", "logits", logits)
    labels = _as_labels(labels, logits.shape)
    if not isinstance(ignore_index, numbers.Integral | None) or isinstance(ignore_index, bool):
        raise TypeError(f"cross_entropy: ignore_index must be an int or None, not {ignore_index!r}")
    if abs(int(ignore_index or 0)) >= LARGEST_LABEL:
        raise ValueError(f"cross_entropy: ignore_index={ignore_index} is too large for int32")
    run = Runner.current(config)
    if not logits.size:
        loss = jnp.full(labels.shape, jnp.nan, jnp.float32)
    elif run.on_xla:
        loss = _cross_entropy_on_xla(*varying_alike((logits, labels)))
    else:
        flat = logits.reshape(-1, logits.shape[-1]), labels.reshape(-1)
        loss = _cross_entropy(run, *varying_alike(flat)).reshape(labels.shape)
    return loss if ignore_index is None else jnp.where(labels == int(ignore_index), 0.0, loss)


def _as_labels(labels: ArrayLike, logits_shape: tuple[int, ...]) -> jax.Array:
    """Checks the labels, and converts them to int32."""
    labels = as_array(labels)
    if not jnp.issubdtype(labels.dtype, jnp.integer):
        raise TypeError(f"cross_entropy: labels must be integers, not {labels.dtype}")
    if labels.shape != logits_shape[:-1]:
        raise ValueError(
            f"cross_entropy: logits of shape {logits_shape} need labels of shape "
            f"{logits_shape[:-1]}, not {labels.shape}"
        )
    limits = jnp.iinfo(labels.dtype)
    if limits.max > LARGEST_LABEL:  # Narrowing must not wrap a bad label into range.
        labels = jnp.clip(labels, builtins.max(limits.min, -LARGEST_LABEL), LARGEST_LABEL)
    return labels.astype(jnp.int32)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _cross_entropy(run: Runner, logits: jax.Array, labels: jax.Array) -> jax.Array:
    return run(ops.CROSS_ENTROPY, Inputs([logits], per_row=[labels]), ["float32"]).stats[0]


def _cross_entropy_forward(
    run: Runner, logits: jax.Array, labels: jax.Array
) -> tuple[jax.Array, CrossEntropyResiduals]:
    outputs = run(ops.CROSS_ENTROPY, Inputs([logits], per_row=[labels]), ["float32"] * 3)
    loss, shift, inverse_sum = outputs.stats
    return loss, (logits, [shift, inverse_sum, labels])


def cross_entropy_backward(
    run: Runner, residuals: CrossEntropyResiduals, grad: jax.Array
) -> tuple[jax.Array, None]:
    logits, per_row = residuals
    outputs = run(ops.CROSS_ENTROPY_BACKWARD, Inputs([logits], per_row=[*per_row, grad]))
    return outputs.matrices[0], None


_cross_entropy.defvjp(
    _cross_entropy_forward, lambda run, *rest: cross_entropy_backward(run.without_config(), *rest)
)


@jax.custom_vjp
def _cross_entropy_on_xla(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """Runs the reference, but gives the kernel's answers for a bad label and for a masked row."""
    valid = (labels >= 0) & (labels < logits.shape[-1])
    return jnp.where(valid, reference.cross_entropy(logits, labels), jnp.nan)


@lenient_promotion()
def _cross_entropy_backward_on_xla(
    operands: tuple[jax.Array, jax.Array], grad: jax.Array
) -> tuple[jax.Array, None]:
    logits, labels = operands
    _, pull_back = jax.vjp(lambda x: reference.cross_entropy(x, labels), logits.astype("float32"))
    valid = (labels >= 0) & (labels < logits.shape[-1])
    (logits_grad,) = pull_back(jnp.where(valid, grad, jnp.nan))
    return jnp.where(grad[..., None] == 0, 0.0, logits_grad).astype(logits.dtype), None


_cross_entropy_on_xla.defvjp(
    lambda *operands: (_cross_entropy_on_xla(*operands), operands), _cross_entropy_backward_on_xla
)


# The norms. Their `vectors` are the scale and, for a layer norm only, the bias.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RMSNorm:
    """A pytree of the arguments of `rms_norm`, to pass as the `norm` of a fusion."""

    scale: ArrayLike | None = None
    epsilon: float = dataclasses.field(default=EPSILON, kw_only=True, metadata={"static": True})

    def __post_init__(self) -> None:
        object.__setattr__(self, "epsilon", float(self.epsilon))  # JAX hashes a static field.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LayerNorm:
    """A pytree of the arguments of `layer_norm`, to pass as the `norm` of a fusion."""

    scale: ArrayLike | None = None
    bias: ArrayLike | None = None
    epsilon: float = dataclasses.field(default=EPSILON, kw_only=True, metadata={"static": True})

    def __post_init__(self) -> None:
        object.__setattr__(self, "epsilon", float(self.epsilon))  # JAX hashes a static field.


type Norm = RMSNorm | LayerNorm


class NormResiduals(NamedTuple):
    x: jax.Array
    vectors: Sequence[jax.Array]
    stats: Sequence[jax.Array]


def _norm_sharding(x: jax.Array, **_: object) -> Rule:
    rows = numbered(x.ndim - 1)
    return Rule({"x": rows}, rows)


@public(_norm_sharding, ["x", "scale", "bias"])
def layer_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    epsilon: float = EPSILON,
    config: RowConfig | None = None,
) -> jax.Array:
    """Computes `(x - mean) / sqrt(variance + epsilon) * scale + bias` over the last axis.

    Args:
      x: (..., width) floats.
      scale: (width,) floats. The default is 1.
      bias: (width,) floats. The default is 0.
      epsilon: A number, which cannot be traced.
      config: The config fields to fix for the forward pass.

    Returns:
      An array with the shape and the type of `x`.
    """
    return apply_norm("layer_norm", x, LayerNorm(scale, bias, epsilon=epsilon), config)


@public(_norm_sharding, ["x", "scale"])
def rms_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    *,
    epsilon: float = EPSILON,
    config: RowConfig | None = None,
) -> jax.Array:
    """Computes `x / sqrt(mean(x ** 2) + epsilon) * scale` over the last axis.

    The arguments and the result are as in `layer_norm`.
    """
    return apply_norm("rms_norm", x, RMSNorm(scale, epsilon=epsilon), config)


def check_is_norm(function: str, norm: object) -> None:
    if not isinstance(norm, RMSNorm | LayerNorm):
        found = "an array" if hasattr(norm, "ndim") else repr(norm)
        raise TypeError(
            f"{function}: norm must be pallas_kernels.RMSNorm(scale) or "
            f"pallas_kernels.LayerNorm(scale, bias), not {found}"
        )


def checked_norm(function: str, x: jax.Array, norm: Norm) -> tuple[RowOp, list[jax.Array]]:
    """Checks a norm against the rows of x. Returns its op and its vectors, with none left out."""
    check_is_norm(function, norm)
    parameters = {"scale": norm.scale}
    if isinstance(norm, LayerNorm):
        parameters["bias"] = norm.bias
    neutral = {"scale": jnp.ones, "bias": jnp.zeros}
    vectors = [
        neutral[name](x.shape[-1], x.dtype) if value is None else _as_floats(function, name, value)
        for name, value in parameters.items()
    ]
    for name, vector in zip(parameters, vectors, strict=True):
        if vector.shape != x.shape[-1:]:
            raise ValueError(
                f"{function}: the norm's {name} must have shape {x.shape[-1:]}, not {vector.shape}"
            )
    return ops.norm("bias" in parameters, norm.epsilon), vectors


def apply_norm(
    function: str, x: ArrayLike, norm: Norm, config: RowConfig | None = None
) -> jax.Array:
    x = as_rows(function, "x", x)
    op, vectors = checked_norm(function, x, norm)
    if not x.size:
        return x
    if (run := Runner.current(config)).on_xla:
        return _norm_on_xla(x, vectors, norm.epsilon)
    return normalize(op, run, x, vectors)


def normalize(op: RowOp, run: Runner, x: jax.Array, vectors: list[jax.Array]) -> jax.Array:
    """Runs the kernel of a norm that has been checked."""
    operands = varying_alike((x.reshape(-1, x.shape[-1]), vectors))
    return _norm(op, run, *operands).reshape(x.shape)


def _norm_on_xla(x: jax.Array, vectors: Sequence[jax.Array], epsilon: float) -> jax.Array:
    if len(vectors) == 2:
        return reference.layer_norm(x, *vectors, epsilon=epsilon)
    return reference.rms_norm(x, *vectors, epsilon=epsilon)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _norm(op: RowOp, run: Runner, x: jax.Array, vectors: list[jax.Array]) -> jax.Array:
    return run(op, Inputs([x], vectors)).matrices[0]


def _norm_forward(
    op: RowOp, run: Runner, x: jax.Array, vectors: list[jax.Array]
) -> tuple[jax.Array, NormResiduals]:
    outputs = run(op, Inputs([x], vectors), ["float32"] * op.statistics)
    return outputs.matrices[0], NormResiduals(x, vectors, outputs.stats)


def norm_backward(
    run: Runner, residuals: NormResiduals, *grads: jax.Array
) -> tuple[jax.Array, list[jax.Array]]:
    """Returns the gradients of x and of the vectors.

    `grads` are the gradient of the output and, optionally, that of a skip connection from x.
    """
    x, vectors, stats = residuals
    op = ops.norm_backward(len(vectors) == 2)
    outputs = run(op, Inputs([x, *grads], vectors=vectors[:1], per_row=stats))
    totals = zip(outputs.columns, vectors, strict=True)
    return outputs.matrices[0], [total.astype(vector.dtype) for total, vector in totals]


_norm.defvjp(_norm_forward, lambda op, run, *rest: norm_backward(run.without_config(), *rest))


@public(_norm_sharding, ["x", "norm"])
def norm_with_skip(x: ArrayLike, norm: Norm) -> tuple[jax.Array, jax.Array]:
    """Computes `norm(x)`, and returns `x` again for the skip connection around a block.

    Use the second result in place of `x`. The norm's backward kernel then adds the two gradients of
    `x`, which saves a pass over them.

    Args:
      x: (..., width) floats.
      norm: An `RMSNorm` or a `LayerNorm`.

    Returns:
      The pair `(norm(x), x)`.
    """
    return apply_norm_with_skip("norm_with_skip", x, norm)


def apply_norm_with_skip(function: str, x: ArrayLike, norm: Norm) -> tuple[jax.Array, jax.Array]:
    x, run = as_rows(function, "x", x), Runner.current()
    if run.on_xla or not x.size:
        return apply_norm(function, x, norm), x
    op, vectors = checked_norm(function, x, norm)
    operands = varying_alike((x.reshape(-1, x.shape[-1]), vectors))
    normed, skip = _with_skip(op, run, *operands)
    return normed.reshape(x.shape), skip.reshape(x.shape)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _with_skip(
    op: RowOp, run: Runner, x: jax.Array, vectors: list[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    return _norm(op, run, x, vectors), x


def _with_skip_forward(
    op: RowOp, run: Runner, x: jax.Array, vectors: list[jax.Array]
) -> tuple[tuple[jax.Array, jax.Array], NormResiduals]:
    normed, residuals = _norm_forward(op, run, x, vectors)
    return (normed, x), residuals


_with_skip.defvjp(
    _with_skip_forward, lambda op, run, residuals, grads: norm_backward(run, residuals, *grads)
)


# Sums and maxima.


def _reduce_sharding(kind: Kind, x: jax.Array, axis: Axes, keepdims: bool, **_: object) -> Rule:
    """Unlike the other ops' rows, the reduced axes may be split over devices."""
    kept = _splittable_but(_checked_axes(kind, axis, x.ndim), x.ndim)
    return Rule(
        {"x": numbered(x.ndim)},
        kept if keepdims else tuple(filter(None, kept)),
        lambda mesh_axes, **arguments: _reduce(kind, **arguments, mesh_axes=mesh_axes),
    )


@public(functools.partial(_reduce_sharding, "sum"), ["x"], forward_mode=True)
def sum(
    x: ArrayLike, axis: Axes = None, *, keepdims: bool = False, config: RowConfig | None = None
) -> jax.Array:
    """Computes `jnp.sum`. It adds in float32, and in the same order every time.

    Args:
      x: An array of floats.
      axis: One axis, several axes that are next to each other, or None for all of them.
      keepdims: Whether the reduced axes stay, with size 1.
      config: The config fields to fix. The library chooses the others.

    Returns:
      The sums, in the type of `x`.
    """
    return _reduce("sum", x, axis, keepdims, config)


@public(functools.partial(_reduce_sharding, "max"), ["x"], forward_mode=True)
def max(
    x: ArrayLike, axis: Axes = None, *, keepdims: bool = False, config: RowConfig | None = None
) -> jax.Array:
    """Computes `jnp.max`, which is NaN if any value is. The arguments are as in `sum`."""
    return _reduce("max", x, axis, keepdims, config)


def _reduce(
    kind: Kind,
    x: ArrayLike,
    axis: Axes,
    keepdims: bool,
    config: RowConfig | None,
    mesh_axes: tuple[str, ...] = (),
) -> jax.Array:
    """Reduces over `axis` and, inside `shard_map`, over the devices along `mesh_axes` too."""
    x, run = _as_floats(kind, "x", x), Runner.current(config)
    axes = _checked_axes(kind, axis, x.ndim)
    if axes and axes[-1] - axes[0] >= len(axes):
        raise ValueError(f"{kind}: the axes {axis} must be next to each other")
    if not x.size or not axes:  # There is nothing to read. An empty maximum raises, as in NumPy.
        return lax.psum(reference.reduce(kind, x, axes, keepdims), mesh_axes)
    if run.on_xla and not mesh_axes:
        return reference.reduce(kind, x, axes, keepdims)
    before, after = x.shape[: axes[0]], x.shape[axes[-1] + 1 :]
    out = _reduce_middle(kind, run, mesh_axes, x.reshape(math.prod(before), -1, math.prod(after)))
    return out.reshape((*before, *(1 for _ in axes if keepdims), *after))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def _reduce_middle(kind: Kind, run: Runner, mesh_axes: tuple[str, ...], x: jax.Array) -> jax.Array:
    """Reduces an array of shape (outer, reduced, inner) to one of shape (outer, inner)."""
    if not mesh_axes:
        return _reduce_on_one_device(kind, run, x, x.dtype.name)
    own = _reduce_on_one_device(kind, run, x, "float32")
    if kind == "sum":
        return lax.psum(own, mesh_axes).astype(x.dtype)
    # An all-reduce may drop a NaN, so a flag carries it.
    maximum, has_nan = lax.pmax((own, jnp.isnan(own).astype(own.dtype)), mesh_axes)
    return jnp.where(has_nan > 0, jnp.nan, maximum).astype(x.dtype)


def _reduce_on_one_device(kind: Kind, run: Runner, x: jax.Array, dtype: str) -> jax.Array:
    if run.on_xla:
        return reference.reduce(kind, x.astype(dtype), 1)
    if x.shape[2] == 1:
        return run(ops.ALONG_ROWS[kind], Inputs([x[..., 0]]), [dtype]).stats[0][:, None]

    def down_columns(matrix: jax.Array) -> jax.Array:
        return run(ops.DOWN_COLUMNS[kind], Inputs([matrix])).columns[0].astype(dtype)

    return down_columns(x[0])[None] if len(x) == 1 else jax.vmap(down_columns)(x)


@_reduce_middle.defjvp
@lenient_promotion()
def _reduce_middle_jvp(
    kind: Kind,
    run: Runner,
    mesh_axes: tuple[str, ...],
    primals: Sequence[jax.Array],
    tangents: Sequence[jax.Array],
) -> tuple[jax.Array, jax.Array]:
    (x,), (tangent,) = primals, tangents
    out = _reduce_middle(kind, run, mesh_axes, x)
    if kind == "max":  # Ties share the gradient, as in `jnp.max`.
        is_max = x == out[:, None]
        ties = lax.psum(is_max.sum(axis=1, keepdims=True, dtype=jnp.float32), mesh_axes)
        tangent = tangent * is_max / ties
    return out, lax.psum(tangent.sum(axis=1, dtype=jnp.float32), mesh_axes).astype(x.dtype)


# Any elementwise function.


def _elementwise_sharding(arrays: Sequence[jax.Array], **_: object) -> Rule:
    axes = numbered(arrays[0].ndim)
    return Rule({"arrays": axes}, axes)


@public(_elementwise_sharding, sequences=["arrays"], forward_mode=True)
def elementwise(
    fn: Callable[..., jax.Array],
    *arrays: ArrayLike,
    in_place: bool = False,
    config: RowConfig | None = None,
) -> jax.Array:
    """Computes `fn(*arrays)` in one pass, in float32.

    Args:
      fn: A function of elementwise JAX operations, such as arithmetic, `jnp.where` and `jax.nn`'s
        activations. It may close over numbers but not arrays. As under `jit`, the numbers are read
        when it is first traced.
      arrays: Float arrays of one shape. They are not broadcast.
      in_place: Whether to write over the first array. Donate that array to the enclosing `jit`, or
        XLA copies it first.
      config: The config fields to fix. The library chooses the others.

    Returns:
      An array with the shape and the type of the first array.

    Raises:
      NotImplementedError: `fn` uses a primitive that the kernel lacks, such as `lgamma`.
    """
    xs = [_as_floats("elementwise", "each array", x) for x in arrays]
    if not callable(fn) or not xs:
        raise TypeError("elementwise takes a function and then at least one array")
    if len(shapes := {x.shape for x in xs}) > 1:
        raise ValueError(f"elementwise does not broadcast, and got shapes {sorted(shapes)}")
    primitives.check(fn, len(xs))
    if not xs[0].size:
        return xs[0]
    run = Runner.current(config)
    if run.on_xla:
        return _elementwise_on_xla(fn, *xs)
    return _elementwise(fn, run, in_place, *varying_alike(xs))


def _elementwise_on_xla(fn: Callable[..., jax.Array], *xs: jax.Array) -> jax.Array:
    out = jnp.asarray(fn(*(x.astype(jnp.float32) for x in xs)), xs[0].dtype)
    return out if out.shape == xs[0].shape else jnp.full_like(xs[0], out)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def _elementwise(
    fn: Callable[..., jax.Array], run: Runner, in_place: bool, *xs: jax.Array
) -> jax.Array:
    @jax.custom_batching.custom_vmap
    def as_one_row(*xs: jax.Array) -> jax.Array:
        size = xs[0].size
        padding = builtins.max(0, THREADS - size)  # A window has one value for each thread.
        rows = [jnp.pad(x.reshape(1, -1), [(0, 0), (0, padding)]) for x in xs]
        (out,) = run(ops.elementwise(fn), Inputs(rows), in_place=in_place).matrices
        return out[0, :size].reshape(xs[0].shape)

    @as_one_row.def_vmap
    def as_a_longer_row(size: int, mapped: list[bool], *xs: jax.Array) -> tuple[jax.Array, bool]:
        pairs = zip(xs, mapped, strict=True)
        return as_one_row(*(_with_mapped_axis(x, is_mapped, size) for x, is_mapped in pairs)), True

    return as_one_row(*xs)


@_elementwise.defjvp
@lenient_promotion()
def _elementwise_jvp(
    fn: Callable[..., jax.Array],
    run: Runner,
    in_place: bool,
    primals: Sequence[jax.Array],
    tangents: Sequence[jax.Array],
) -> tuple[jax.Array, jax.Array]:
    _, tangent = jax.jvp(functools.partial(_elementwise_on_xla, fn), primals, tangents)
    return _elementwise(fn, run, in_place, *primals), tangent


# Argument checks. Their messages name the public `function` and the argument.


def _as_floats(function: str, name: str, x: ArrayLike) -> jax.Array:
    x = jnp.asarray(x)
    if x.dtype.name not in FLOATS:
        raise TypeError(f"{function}: {name} must be one of {', '.join(FLOATS)}, not {x.dtype}")
    return x


def as_rows(function: str, name: str, x: ArrayLike) -> jax.Array:
    x = _as_floats(function, name, x)
    if not x.ndim:
        raise ValueError(f"{function} works along the last axis, and {name} has none")
    return x


def _checked_axes(function: str, axis: Axes, ndim: int) -> tuple[int, ...]:
    """Returns the axes in order, with none of them negative."""
    if axis is None:
        return tuple(range(ndim))
    try:
        given = [operator.index(one) for one in (axis if isinstance(axis, Sequence) else [axis])]
    except TypeError:
        raise TypeError(f"{function}: axis must be None, an int or ints, not {axis!r}") from None
    if not all(-ndim <= one < ndim for one in given):
        raise ValueError(f"{function}: axis {axis} is out of range for an array with {ndim} axes")
    axes = sorted({one % ndim for one in given})
    if len(axes) < len(given):
        raise ValueError(f"{function}: the axes {axis} must be distinct")
    return tuple(axes)


def _splittable_but(whole: Sequence[int], ndim: int) -> sharding.Axes:
    """Lets every axis be split over devices, except those in `whole`."""
    return tuple(None if axis in whole else name for axis, name in enumerate(numbered(ndim)))


# From a `RowOp` to a launch.


@dataclasses.dataclass(frozen=True)
class Runner:
    """Runs `RowOp`s on one card. It holds the card because JAX may trace a gradient rule later."""

    card: Card
    config: RowConfig | None = None

    @classmethod
    def current(cls, config: RowConfig | None = None) -> Runner:
        return cls(hardware.current_card(), REDUCTION.checked(config))

    def without_config(self) -> Runner:
        """Returns a runner for other kernels than the one that the caller's config is meant for."""
        return Runner(self.card)

    @property
    def on_xla(self) -> bool:
        return self.card == hardware.XLA

    def __call__(
        self,
        op: RowOp,
        inputs: Inputs[jax.Array],
        stat_dtypes: Sequence[str] = (),
        in_place: bool = False,
    ) -> Outputs[jax.Array]:
        """Runs the op. It returns as many finalized statistics as there are `stat_dtypes`."""
        first = inputs.matrices[0]
        if first.size > MAX_ELEMENTS:
            raise ValueError(f"{op.name} takes at most {MAX_ELEMENTS:,} values, not {first.size:,}")

        def run(inputs: Inputs[jax.Array]) -> Outputs[jax.Array]:
            rows, width = inputs.matrices[0].shape
            problem = Problem(op, rows, width, first.dtype.name, len(inputs.matrices))
            plan = REDUCTION.plan(problem, self.card, self.config)
            return REDUCTION.run(plan, self.without_config(), tuple(stat_dtypes), in_place, inputs)

        # Each item of a `vmap` has its own column totals, so the items' rows cannot be joined.
        return run(inputs) if op.column_reductions or in_place else _joining_rows(run, inputs)


def _joining_rows(
    run: Callable[[Inputs[jax.Array]], Outputs[jax.Array]], inputs: Inputs[jax.Array]
) -> Outputs[jax.Array]:
    """Returns `run(inputs)`, with a `vmap` rule that treats the mapped axis as more rows.

    Where the items' rows cannot be joined, the launch's own rule adds an axis to its grid.
    """
    rows, width = inputs.matrices[0].shape
    mappable = jax.custom_batching.custom_vmap(run)

    @mappable.def_vmap
    def rule(
        size: int, mapped_arguments: list[Inputs[bool]], inputs: Inputs[jax.Array]
    ) -> tuple[Outputs[jax.Array], Any]:
        def joined(x: jax.Array, is_mapped: bool) -> jax.Array:
            x = _with_mapped_axis(x, is_mapped, size)
            return x.reshape(size * rows, *x.shape[2:])

        (mapped,), outputs = mapped_arguments, None
        joinable = all(mapped.matrices) and not any(mapped.vectors)
        if joinable and 0 < size * rows * width <= MAX_ELEMENTS:
            matrices, per_row = jax.tree.map(
                joined, (inputs.matrices, inputs.per_row), (mapped.matrices, mapped.per_row)
            )
            # A caller's config may suit only as many rows as one item has.
            with contextlib.suppress(ConfigError):
                outputs = _joining_rows(run, Inputs(matrices, inputs.vectors, per_row))
                outputs = jax.tree.map(lambda x: x.reshape(size, rows, *x.shape[1:]), outputs)
        if outputs is None:
            in_axes = jax.tree.map(lambda is_mapped: 0 if is_mapped else None, mapped)
            outputs = jax.vmap(run, (in_axes,), axis_size=size)(inputs)
        return outputs, jax.tree.map(lambda _: True, outputs)

    return mappable(inputs)


def _with_mapped_axis(x: jax.Array, is_mapped: bool, size: int) -> jax.Array:
    return x if is_mapped else jnp.broadcast_to(x, (size, *x.shape))
