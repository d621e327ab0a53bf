"""What each memory-bound op computes, as a `RowOp` that the one kernel can run.

Nothing here knows about threads, loads or shared memory. Each function is plain JAX on float32
values, and the kernel traces it wherever those values lie. It may use only the
primitives in `primitives.NATIVE`.

A `RowOp` is a key of `jit`'s cache, so make each one once, as a constant or in a cached function.
Give it a name of its own, because the name is a key of the tuning cache.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.reduction import primitives

type Stats = tuple[jax.Array, ...]  # Statistics, each of which has one float32 value for each row.
type Kind = Literal["sum", "max"]  # A kind of reduction.

IDENTITY: dict[Kind, float] = {"sum": 0.0, "max": -jnp.inf}
COMBINE: dict[Kind, Callable[..., jax.Array]] = {"sum": jnp.add, "max": jnp.maximum}
REDUCE: dict[Kind, Callable[..., jax.Array]] = {"sum": jnp.sum, "max": jnp.max}


@dataclasses.dataclass(frozen=True, kw_only=True)
class RowOp:
    """An op that reduces each row to statistics, and then maps the row's elements.

    Either half may be missing. A segment is the part of a row that a block holds, which is usually
    all of it. Below, `per_row` are the inputs that have one value for each row, such as labels.

    Attributes:
      name: Names the kernel, and the op in tuning caches.
      summarize: `summarize(segment, *per_row)` returns one `Segment`'s statistics.
      statistics: The number of statistics that `summarize` returns.
      merge: `merge(lengths, *stats)` combines segments' statistics into their row's. XLA runs it,
        on statistics of shape (segments, rows) and lengths of shape (segments, 1).
      merges_itself: The op has one statistic, which it can merge by running on its own results.
      finalize: `finalize(width, *stats, *per_row)` turns a row's statistics into those that `emit`
        and the caller need.
      emit: `emit(values, *stats, *per_row)` maps some `Values`. It returns the output elements if
        the op writes a matrix, and then one term for each of `column_reductions`.
      writes_matrix: The op has an output of the input's shape and type.
      column_reductions: How each of `emit`'s terms is reduced down its column. If the op also has
        `summarize`, these must be sums, its statistics must be means along the row, and it can have
        no `finalize`.
      values_per_thread: The most elements of a row that a thread can hold without spilling.
      approximate: Use the hardware's `exp`, `log` and `rsqrt`, which err in the last few places.
    """

    name: str
    summarize: Callable[..., Stats] | None = None
    statistics: int = 1
    merge: Callable[..., Stats] | None = None
    merges_itself: bool = False
    finalize: Callable[..., Stats] | None = None
    emit: Callable[..., tuple[jax.Array, ...]] | None = None
    writes_matrix: bool = False
    column_reductions: tuple[Kind, ...] = ()
    values_per_thread: int = 128
    approximate: bool = True

    @property
    def reduces_both_ways(self) -> bool:
        """Whether a block needs whole rows and also sums columns, as in a norm's gradient."""
        return bool(self.summarize and self.column_reductions)


class Inputs[T](NamedTuple):
    """An op's inputs. They are arrays outside the kernel, and refs inside it."""

    matrices: Sequence[T]  # Each has shape (rows, width).
    vectors: Sequence[T] = ()  # Each has shape (width,).
    per_row: Sequence[T] = ()  # Each has shape (rows,).


class Outputs[T](NamedTuple):
    matrices: Sequence[T] = ()  # One of shape (rows, width), if the op writes a matrix.
    stats: Sequence[T] = ()  # The finalized statistics that the caller asked for, as (rows,).
    columns: Sequence[T] = ()  # One of shape (width,) for each of the op's column reductions.


class Values(NamedTuple):
    """Some elements of each input matrix, in float32. All the arrays here have one shape."""

    matrices: Sequence[jax.Array]
    vectors: Sequence[jax.Array]  # Each vector's value at each element's column.
    column: jax.Array  # Each element's column index.


class Segment(Protocol):
    """The part of a row that a block holds."""

    @property
    def length(self) -> int: ...

    def at(self, column: jax.Array) -> jax.Array:
        """Returns the first matrix's value at each row's `column`, or 0 if that lies elsewhere."""

    def reduce(self, kind: Kind, fn: Callable[..., jax.Array], *stats: jax.Array) -> jax.Array:
        """Reduces `fn(values, *stats)` over the segment.

        `fn` must not close over a statistic, since this broadcasts them to the shape of `values`.
        """


def _x(values: Values) -> jax.Array:
    return values.matrices[0]


# Softmax. Its statistics are each row's maximum, and its sum of `exp(x - maximum)`.


def _shift(row_max: jax.Array) -> jax.Array:
    """Returns what to subtract before `exp`. A segment that is all -inf must sum to 0, not NaN."""
    return jnp.where(row_max == -jnp.inf, 0.0, row_max)


def _exponentials(values: Values, shift: jax.Array) -> jax.Array:
    return jnp.exp(_x(values) - shift)


def _max_and_sum(segment: Segment) -> Stats:
    row_max = segment.reduce("max", _x)
    return row_max, segment.reduce("sum", _exponentials, _shift(row_max))


def _merge_max_and_sum(
    lengths: np.ndarray, maxima: jax.Array, sums: jax.Array, *plain_sums: jax.Array
) -> Stats:
    row_max = maxima.max(axis=0)
    row_sum = (sums * jnp.exp(maxima - _shift(row_max))).sum(axis=0)
    return row_max, row_sum, *(partials.sum(axis=0) for partials in plain_sums)


SOFTMAX = RowOp(
    name="softmax",
    summarize=_max_and_sum,
    statistics=2,
    merge=_merge_max_and_sum,
    finalize=lambda width, row_max, row_sum: (_shift(row_max), 1 / row_sum),
    emit=lambda values, shift, inverse_sum: (_exponentials(values, shift) * inverse_sum,),
    writes_matrix=True,
)


def _output_times_grad(values: Values) -> jax.Array:
    out, grad = values.matrices
    return out * grad


def _softmax_gradient(values: Values, dot: jax.Array) -> tuple[jax.Array]:
    out, grad = values.matrices
    return (out * (grad - dot),)


SOFTMAX_BACKWARD = RowOp(
    name="softmax_backward",
    summarize=lambda segment: (segment.reduce("sum", _output_times_grad),),
    merge=lambda lengths, dots: (dots.sum(axis=0),),
    emit=_softmax_gradient,
    writes_matrix=True,
    values_per_thread=64,
)


# Cross entropy. It has softmax's statistics, and a third for the logit at the row's label.


def _cross_entropy_statistics(segment: Segment, label: jax.Array) -> Stats:
    return *_max_and_sum(segment), segment.at(label)


def _loss(
    width: int, row_max: jax.Array, row_sum: jax.Array, logit: jax.Array, label: jax.Array
) -> Stats:
    """Returns the loss, and then the shift and the inverse sum, which the gradient needs."""
    valid = (label >= 0) & (label < width)
    loss = (_shift(row_max) - logit) + jnp.log(row_sum)
    return jnp.where(valid, loss, jnp.nan), _shift(row_max), jnp.where(valid, 1 / row_sum, jnp.nan)


CROSS_ENTROPY = RowOp(
    name="cross_entropy",
    summarize=_cross_entropy_statistics,
    statistics=3,
    merge=_merge_max_and_sum,
    finalize=_loss,
    values_per_thread=64,
)


def _logit_gradient(
    values: Values, shift: jax.Array, inverse_sum: jax.Array, label: jax.Array, grad: jax.Array
) -> tuple[jax.Array]:
    probability = _exponentials(values, shift) * inverse_sum
    slope = jnp.where(values.column == label, probability - 1, probability)
    # A row that is masked out of the loss may have any label, and any logits.
    return (jnp.where(grad == 0, 0.0, slope * grad),)


CROSS_ENTROPY_BACKWARD = RowOp(
    name="cross_entropy_backward", emit=_logit_gradient, writes_matrix=True, values_per_thread=64
)


# The norms. A layer norm is `centred`, and an RMS norm is not. Their finalized statistics are the
# two parts of the mean, for a layer norm only, and then the inverse of the standard deviation.


@functools.cache
def norm(centred: bool, epsilon: float) -> RowOp:
    """Describes a norm. Its vectors are the scale and, if it is centred, the bias."""

    def finalize(width: int, *stats: jax.Array) -> Stats:
        *mean_parts, variance = stats
        return *mean_parts, lax.rsqrt(variance + epsilon)

    def emit(values: Values, *stats: jax.Array) -> tuple[jax.Array]:
        scaled = _normalized(values, *stats) * values.vectors[0]
        return (jnp.add(scaled, values.vectors[1]) if centred else scaled,)

    return RowOp(
        name="layer_norm" if centred else "rms_norm",
        summarize=_moments if centred else _mean_square,
        statistics=3 if centred else 1,
        merge=_merge_moments if centred else _merge_means,
        finalize=finalize,
        emit=emit,
        writes_matrix=True,
        values_per_thread=64,
    )


@functools.cache
def norm_backward(centred: bool) -> RowOp:
    """Describes a norm's gradient. The column sums are the gradients of the scale and the bias.

    Its matrices are x, the output's gradient, and optionally a gradient that reaches x by a skip
    connection. Its vector is the scale, and its per-row inputs are the forward pass's statistics.
    """

    def scaled_grad(values: Values) -> jax.Array:
        return values.matrices[1] * values.vectors[0]

    def projected(values: Values, *saved: jax.Array) -> jax.Array:
        return scaled_grad(values) * _normalized(values, *saved)

    def summarize(segment: Segment, *saved: jax.Array) -> Stats:
        sums = [segment.reduce("sum", projected, *saved)]
        if centred:
            sums.append(segment.reduce("sum", scaled_grad))
        return tuple(total * (1 / segment.length) for total in sums)

    def emit(values: Values, projection: jax.Array, *others: jax.Array) -> tuple[jax.Array, ...]:
        mean_grad, saved = (others[0], others[1:]) if centred else (None, others)
        _, grad, *skip_grads = values.matrices
        normalized, inverse_deviation = _normalized(values, *saved), saved[-1]
        x_grad = scaled_grad(values) - normalized * projection
        if mean_grad is not None:
            x_grad -= mean_grad
        x_grad = functools.reduce(jnp.add, skip_grads, x_grad * inverse_deviation)
        return (x_grad, grad * normalized, grad) if centred else (x_grad, grad * normalized)

    return RowOp(
        name="layer_norm_backward" if centred else "rms_norm_backward",
        summarize=summarize,
        statistics=2 if centred else 1,
        merge=_merge_means,
        emit=emit,
        writes_matrix=True,
        column_reductions=("sum", "sum") if centred else ("sum",),
        values_per_thread=32,
    )


def _normalized(values: Values, *stats: jax.Array) -> jax.Array:
    *mean_parts, inverse_deviation = stats
    return functools.reduce(jnp.subtract, mean_parts, _x(values)) * inverse_deviation


def _moments(segment: Segment) -> Stats:
    """Returns the mean, as a coarse part and a fine one, and the variance.

    Where the mean is far above the spread, one float32 cannot hold it exactly enough to subtract.
    """
    weight = 1 / segment.length
    # Without the barrier, the multiplication is fused into `x - coarse` and goes unrounded there,
    # while the gradient reads the rounded value.
    coarse = lax.optimization_barrier(segment.reduce("sum", _x) * weight)
    fine = segment.reduce("sum", lambda values, mean: _x(values) - mean, coarse) * weight
    squares = segment.reduce("sum", lambda values, mean: jnp.square(_x(values) - mean), coarse)
    return coarse, fine, jnp.maximum(squares * weight - fine * fine, 0.0)


def _merge_moments(
    lengths: np.ndarray, coarse: jax.Array, fine: jax.Array, variance: jax.Array
) -> Stats:
    weights = lengths / lengths.sum()
    mean = (weights * coarse).sum(axis=0)
    offsets = (coarse - mean) + fine
    offset = (weights * offsets).sum(axis=0)
    return mean, offset, (weights * (variance + jnp.square(offsets - offset))).sum(axis=0)


def _mean_square(segment: Segment) -> Stats:
    squares = segment.reduce("sum", lambda values: jnp.square(_x(values)))
    return (squares * (1 / segment.length),)


def _merge_means(lengths: np.ndarray, *means: jax.Array) -> Stats:
    return tuple((lengths / lengths.sum() * partials).sum(axis=0) for partials in means)


# Sums and maxima.


def _along_rows(kind: Kind) -> RowOp:
    return RowOp(
        name=kind,
        summarize=lambda segment: (segment.reduce(kind, _x),),
        merge=lambda lengths, partials: (REDUCE[kind](partials, axis=0),),
        merges_itself=True,
    )


def _down_columns(kind: Kind) -> RowOp:
    return RowOp(
        name=f"column_{kind}",
        emit=lambda values: (_x(values),),
        column_reductions=(kind,),
        values_per_thread=32,
    )


ALONG_ROWS: dict[str, RowOp] = {kind: _along_rows(kind) for kind in REDUCE}
DOWN_COLUMNS: dict[str, RowOp] = {kind: _down_columns(kind) for kind in REDUCE}


# A user's elementwise function.


@functools.lru_cache(maxsize=256)
def elementwise(fn: Callable[..., jax.Array]) -> RowOp:
    return RowOp(
        name="elementwise",
        emit=lambda values: (primitives.lowerable(fn, *values.matrices),),
        writes_matrix=True,
        values_per_thread=16,
        approximate=False,
    )
