"""`softmax` and `cross_entropy`, with their gradients."""

import functools
import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.core import varying_alike
from pallas_kernels.core.transforms import as_array, lenient_promotion
from pallas_kernels.ops.reduction import arguments, reference
from pallas_kernels.ops.reduction.arguments import Axes, Call
from pallas_kernels.ops.reduction.config import RowConfig
from pallas_kernels.ops.reduction.operation import Inputs, RowOp, Segment, Stats, Values

LARGEST_LABEL = 2**31 - 1


def _shift(peak: jax.Array) -> jax.Array:
    """A segment of nothing but -inf must add 0 to its row's total, not NaN."""
    return jnp.where(peak == -jnp.inf, 0.0, peak)


def _exponentials(values: Values, shift: jax.Array) -> jax.Array:
    return jnp.exp(values.matrices[0] - shift)


def _peak_and_total(segment: Segment) -> Stats:
    peak = segment.reduce("max", lambda v: v.matrices[0])
    return peak, segment.reduce("sum", _exponentials, _shift(peak))


def _merge(_: Any, peaks: jax.Array, totals: jax.Array, *sums: jax.Array) -> Stats:
    peak = peaks.max(axis=0)
    total = (totals * jnp.exp(peaks - _shift(peak))).sum(axis=0)
    return peak, total, *(partials.sum(axis=0) for partials in sums)


SOFTMAX = RowOp(
    name="softmax",
    summarize=_peak_and_total,
    statistics=2,
    merge=_merge,
    settle=lambda _, peak, total: (_shift(peak), 1 / total),
    emit=lambda values, shift, inverse: (_exponentials(values, shift) * inverse,),
    writes_matrix=True,
)
SOFTMAX_BACKWARD = RowOp(
    name="softmax_backward",
    summarize=lambda segment: (segment.reduce("sum", lambda v: v.matrices[0] * v.matrices[1]),),
    merge=lambda _, partials: (partials.sum(axis=0),),
    emit=lambda v, dot: (v.matrices[0] * (v.matrices[1] - dot),),
    writes_matrix=True,
    values_per_thread=64,
)


def _at_label(values: Values, label: jax.Array) -> jax.Array:
    return jnp.where(values.column == label, values.matrices[0], 0.0)


def _loss(width: int, peak: jax.Array, total: jax.Array, chosen: jax.Array, label: Any) -> Stats:
    known = (label >= 0) & (label < width)
    loss = (_shift(peak) - chosen) + jnp.log(total)
    return jnp.where(known, loss, jnp.nan), _shift(peak), jnp.where(known, 1 / total, jnp.nan)


def _logit_gradient(values: Values, shift: Any, inverse: Any, label: Any, grad: Any) -> Stats:
    probability = _exponentials(values, shift) * inverse
    slope = jnp.where(values.column == label, probability - 1, probability)
    # A row that is masked out of the loss may have any label, and any logits.
    return (jnp.where(grad == 0, 0.0, slope * grad),)


CROSS_ENTROPY = RowOp(
    name="cross_entropy",
    summarize=lambda part, label: (*_peak_and_total(part), part.reduce("sum", _at_label, label)),
    statistics=3,
    merge=_merge,
    settle=_loss,
    values_per_thread=64,
)
CROSS_ENTROPY_BACKWARD = RowOp(
    name="cross_entropy_backward", emit=_logit_gradient, writes_matrix=True, values_per_thread=64
)


def softmax(
    x: jax.typing.ArrayLike, axis: Axes = -1, *, config: RowConfig | None = None
) -> jax.Array:
    """As `jax.nn.softmax`, computed in float32. XLA moves any other axes than the last there."""
    x = (arguments.with_rows if axis == -1 else arguments.floats)("softmax", "x", x)
    axes, call = arguments.axes("softmax", axis, x.ndim), arguments.call(config)
    if not x.size:
        return x
    if call.on_xla:
        return reference.softmax(x, axes)
    last = range(x.ndim - len(axes), x.ndim)
    moved = jnp.moveaxis(x, axes, last)
    rows = _softmax(call, moved.reshape(-1, math.prod(x.shape[one] for one in axes)))
    return jnp.moveaxis(rows.reshape(moved.shape), last, axes)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _softmax(call: Call, x: jax.Array) -> jax.Array:
    return call(SOFTMAX, Inputs([x])).matrices[0]


def softmax_backward(call: Call, out: jax.Array, grad: jax.Array) -> tuple[jax.Array]:
    return (call(SOFTMAX_BACKWARD, Inputs([out, grad])).matrices[0],)


_softmax.defvjp(
    lambda call, x: (_softmax(call, x),) * 2,
    lambda call, out, grad: softmax_backward(Call(call.card), out, grad),
)


def cross_entropy(
    logits: jax.typing.ArrayLike,
    labels: jax.typing.ArrayLike,
    *,
    ignore_index: int | None = None,
    config: RowConfig | None = None,
) -> jax.Array:
    """Each row's loss, `-log(softmax(logits)[label])`, in float32. The logits are read once.

    Args:
      logits: (..., classes).
      labels: (...) integers. One outside 0 to classes - 1 makes its row's loss NaN, and its
        gradient too, unless the loss's own gradient is 0 there.
      ignore_index: Rows with this label have a loss and a gradient of 0.
    """
    logits, labels = arguments.with_rows("cross_entropy", "logits", logits), as_array(labels)
    if not jnp.issubdtype(labels.dtype, jnp.integer):
        raise TypeError(f"cross_entropy: labels must be integers, not {labels.dtype}")
    if labels.shape != logits.shape[:-1]:
        raise ValueError(
            f"cross_entropy: logits of shape {logits.shape} need labels of shape "
            f"{logits.shape[:-1]}, not {labels.shape}"
        )
    if not isinstance(ignore_index, numbers.Integral | None) or isinstance(ignore_index, bool):
        raise TypeError(f"cross_entropy: ignore_index must be an int or None, not {ignore_index!r}")
    if abs(int(ignore_index or 0)) >= LARGEST_LABEL:
        raise ValueError(f"cross_entropy: ignore_index={ignore_index} is too large for int32")
    if jnp.iinfo(labels.dtype).max > LARGEST_LABEL:  # Narrowing must not wrap one into range.
        labels = jnp.clip(labels, max(jnp.iinfo(labels.dtype).min, -LARGEST_LABEL), LARGEST_LABEL)
    labels, call = labels.astype(jnp.int32), arguments.call(config)
    if not logits.size:
        loss = jnp.full(labels.shape, jnp.nan, jnp.float32)
    elif call.on_xla:
        loss = _by_xla(*varying_alike((logits, labels)))
    else:
        flat = logits.reshape(-1, logits.shape[-1]), labels.reshape(-1)
        loss = _cross_entropy(call, *varying_alike(flat)).reshape(labels.shape)
    return loss if ignore_index is None else jnp.where(labels == int(ignore_index), 0.0, loss)


@jax.custom_vjp
def _by_xla(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """The reference, with the kernel's answers for a bad label and for a masked row."""
    known = (labels >= 0) & (labels < logits.shape[-1])
    return jnp.where(known, reference.cross_entropy(logits, labels), jnp.nan)


@lenient_promotion()
def _by_xla_backward(residuals: Any, grad: jax.Array) -> tuple[jax.Array, None]:
    logits, labels = residuals
    _, pull_back = jax.vjp(lambda x: reference.cross_entropy(x, labels), logits.astype("float32"))
    (slope,) = pull_back(jnp.where((labels >= 0) & (labels < logits.shape[-1]), grad, jnp.nan))
    return jnp.where(grad[..., None] == 0, 0.0, slope).astype(logits.dtype), None


_by_xla.defvjp(lambda *operands: (_by_xla(*operands), operands), _by_xla_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _cross_entropy(call: Call, logits: jax.Array, labels: jax.Array) -> jax.Array:
    return call(CROSS_ENTROPY, Inputs([logits], given=[labels]), ["float32"]).stats[0]


def _cross_entropy_forward(call: Call, logits: jax.Array, labels: jax.Array) -> Any:
    loss, *stats = call(CROSS_ENTROPY, Inputs([logits], given=[labels]), ["float32"] * 3).stats
    return loss, (logits, [*stats, labels])


def cross_entropy_backward(call: Call, residuals: Any, grad: jax.Array) -> tuple[jax.Array, None]:
    logits, given = residuals
    outputs = call(CROSS_ENTROPY_BACKWARD, Inputs([logits], given=[*given, grad]))
    return outputs.matrices[0], None


_cross_entropy.defvjp(
    _cross_entropy_forward, lambda call, *rest: cross_entropy_backward(Call(call.card), *rest)
)
