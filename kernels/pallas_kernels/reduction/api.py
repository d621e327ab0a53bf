"""The `vmap` rule of ops that treat each row on its own: a mapped axis is just more rows."""

import builtins
import contextlib
import dataclasses
import functools
import math
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels import hardware, sharding
from pallas_kernels._jax import lenient_promotion
from pallas_kernels.dtypes import FLOATS
from pallas_kernels.hardware import Card
from pallas_kernels.launch import varying_alike
from pallas_kernels.op import as_array, public
from pallas_kernels.reduction import kernel, primitives, reference
from pallas_kernels.reduction.geometry import MAX_ELEMENTS, THREADS, Problem, RowConfig
from pallas_kernels.reduction.operation import Inputs, Outputs, RowOp, Segment, Stats, Values
from pallas_kernels.reduction.reference import EPSILON
from pallas_kernels.reduction.search import REDUCTION
from pallas_kernels.sharding import Rule, numbered
from pallas_kernels.tuning import ConfigError

# The `vmap` rule of ops that treat each row on its own: a mapped axis is just more rows.


def as_rows(run: Callable[[Inputs], Outputs], inputs: Inputs) -> Outputs:
    """`run(inputs)`. Where the items' rows cannot be joined, the launch maps over the items."""
    rows, width = inputs.matrices[0].shape
    mappable = jax.custom_batching.custom_vmap(run)

    @mappable.def_vmap
    def _(size: int, mapped: list[Inputs], inputs: Inputs) -> tuple[Outputs, Any]:
        def joined(x: jax.Array, is_mapped: bool) -> jax.Array:
            x = x if is_mapped else jnp.broadcast_to(x, (size, *x.shape))
            return x.reshape(size * rows, *x.shape[2:])

        (which,), outputs = mapped, None
        joinable = all(which.matrices) and not any(which.vectors)
        if joinable and 0 < size * rows * width <= MAX_ELEMENTS:
            matrices, given = jax.tree.map(
                joined, (inputs.matrices, inputs.given), (which.matrices, which.given)
            )
            # A caller's config may suit only as many rows as one item has.
            with contextlib.suppress(ConfigError):
                outputs = as_rows(run, Inputs(matrices, inputs.vectors, given))
                outputs = jax.tree.map(lambda x: x.reshape(size, rows, *x.shape[1:]), outputs)
        if outputs is None:
            in_axes = jax.tree.map(lambda is_mapped: 0 if is_mapped else None, which)
            outputs = jax.vmap(run, (in_axes,), axis_size=size)(inputs)
        return outputs, jax.tree.map(lambda _: True, outputs)

    return mappable(inputs)


# What every memory-bound op does with its arguments: check them, and make the call.


type Axes = int | Sequence[int] | None


@dataclasses.dataclass(frozen=True)
class Call:
    """The static part of a call. The card is in it because a VJP may be traced later."""

    card: Card
    config: RowConfig | None = None

    @property
    def on_xla(self) -> bool:
        return self.card == hardware.XLA

    def __call__(
        self, op: RowOp, inputs: Inputs, stat_dtypes: Sequence[str] = (), in_place: bool = False
    ) -> Outputs:
        """Gives the first settled statistics, one for each of `stat_dtypes`, as (rows,)."""
        first = inputs.matrices[0]
        if first.size > MAX_ELEMENTS:
            raise ValueError(f"{op.name} takes at most {MAX_ELEMENTS:,} values, not {first.size:,}")

        def run(inputs: Inputs) -> Outputs:
            (rows, width), matrices = inputs.matrices[0].shape, len(inputs.matrices)
            problem = Problem(
                op=op, rows=rows, width=width, dtype=first.dtype.name, matrices=matrices
            )
            plan = REDUCTION.plan(problem, self.card, self.config)
            return REDUCTION.run(plan, Call(self.card), tuple(stat_dtypes), in_place, inputs)

        # Column totals are kept apart for each item of a `vmap`, so its rows cannot be joined.
        return run(inputs) if op.column_reductions or in_place else as_rows(run, inputs)


def floats(function: str, name: str, x: jax.typing.ArrayLike) -> jax.Array:
    x = jnp.asarray(x)
    if x.dtype.name not in FLOATS:
        raise TypeError(f"{function}: {name} must be one of {', '.join(FLOATS)}, not {x.dtype}")
    return x


def with_rows(function: str, name: str, x: jax.typing.ArrayLike) -> jax.Array:
    x = floats(function, name, x)
    if not x.ndim:
        raise ValueError(f"{function} works along the last axis, and {name} has none")
    return x


def checked_axes(function: str, axis: Any, ndim: int) -> tuple[int, ...]:
    """In order, and none of them negative."""
    try:
        listed = range(ndim) if axis is None else axis if isinstance(axis, Sequence) else [axis]
        given = [operator.index(one) for one in listed]
    except TypeError:
        raise TypeError(f"{function}: axis must be None, an int or ints, not {axis!r}") from None
    if not all(-ndim <= one < ndim for one in given):
        raise ValueError(f"{function}: axis {axis} is out of range for an array with {ndim} axes")
    if len(found := sorted({one % ndim for one in given})) < len(given):
        raise ValueError(f"{function}: the axes {axis} must be distinct")
    return tuple(found)


def make_call(config: RowConfig | None) -> Call:
    return Call(hardware.current_card(), REDUCTION.checked(config))


# `softmax` and `cross_entropy`, with their gradients.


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


def _all_but(whole: Sequence[int], ndim: int) -> sharding.Axes:
    """Lets every axis but these be split over devices."""
    return tuple(None if axis in whole else name for axis, name in enumerate(numbered(ndim)))


def _softmax_sharding(x: jax.Array, axis: Any, **_: Any) -> Rule:
    axes = _all_but(checked_axes("softmax", axis, x.ndim), x.ndim)
    return Rule({"x": axes}, axes)


@public(_softmax_sharding, ["x"])
def softmax(
    x: jax.typing.ArrayLike, axis: Axes = -1, *, config: RowConfig | None = None
) -> jax.Array:
    """As `jax.nn.softmax`, computed in float32. XLA moves any other axes than the last there."""
    x = (with_rows if axis == -1 else floats)("softmax", "x", x)
    axes, call = checked_axes("softmax", axis, x.ndim), make_call(config)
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


def _cross_entropy_sharding(labels: jax.Array, **_: Any) -> Rule:
    rows = numbered(labels.ndim)
    return Rule({"logits": rows, "labels": rows}, rows)


@public(_cross_entropy_sharding, ["logits", "labels"])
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
    logits, labels = with_rows("cross_entropy", "logits", logits), as_array(labels)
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
        labels = jnp.clip(
            labels, builtins.max(jnp.iinfo(labels.dtype).min, -LARGEST_LABEL), LARGEST_LABEL
        )
    labels, call = labels.astype(jnp.int32), make_call(config)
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


# `layer_norm` and `rms_norm`, with their gradients.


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


def _norm_sharding(x: jax.Array, **_: Any) -> Rule:
    rows = numbered(x.ndim - 1)
    return Rule({"x": rows}, rows)


@public(_norm_sharding, ["x", "scale", "bias"])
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


@public(_norm_sharding, ["x", "scale"])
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
    x = with_rows(function, "x", x)
    neutral = {"scale": jnp.ones, "bias": jnp.zeros}
    vectors = [
        neutral[name](x.shape[-1], x.dtype) if v is None else floats(function, name, v)
        for name, v in parameters.items()
    ]
    for name, vector in zip(parameters, vectors, strict=True):
        if vector.shape != x.shape[-1:]:
            raise ValueError(
                f"{function}: {name} must have shape {x.shape[-1:]}, not {vector.shape}"
            )
    if not x.size:
        return x
    op, call = forward_op("bias" in parameters, float(epsilon)), make_call(config)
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
    op, call = forward_op(len(vectors) == 2, float(epsilon)), make_call(None)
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


# `sum` and `max`.


def _along_rows(kind: str) -> RowOp:
    return RowOp(
        name=kind,
        summarize=lambda segment: (segment.reduce(kind, lambda v: v.matrices[0]),),
        merge=lambda _, partials: (kernel.REDUCE[kind](partials, axis=0),),
    )


def _down_columns(kind: str) -> RowOp:
    return RowOp(
        name=f"column_{kind}",
        emit=lambda v: (v.matrices[0],),
        column_reductions=(kind,),
        values_per_thread=32,
    )


ALONG_ROWS = {kind: _along_rows(kind) for kind in kernel.REDUCE}
DOWN_COLUMNS = {kind: _down_columns(kind) for kind in kernel.REDUCE}


def _reduction_sharding(kind: str, x: jax.Array, axis: Any, keepdims: bool, **_: Any) -> Rule:
    """The reduced axes may be split over devices too."""
    kept = _all_but(checked_axes(kind, axis, x.ndim), x.ndim)
    return Rule(
        {"x": numbered(x.ndim)},
        kept if keepdims else tuple(filter(None, kept)),
        lambda over, **given: reduction(kind, **given, over=over),
    )


@public(functools.partial(_reduction_sharding, "sum"), ["x"], forward_mode=True)
def sum(
    x: jax.typing.ArrayLike,
    axis: Axes = None,
    *,
    keepdims: bool = False,
    config: RowConfig | None = None,
) -> jax.Array:
    """As `jnp.sum`, added up in float32 and in the same order every time.

    `axis` is None for everything, one axis, or several that are next to each other.
    """
    return reduction("sum", x, axis, keepdims, config)


@public(functools.partial(_reduction_sharding, "max"), ["x"], forward_mode=True)
def max(
    x: jax.typing.ArrayLike,
    axis: Axes = None,
    *,
    keepdims: bool = False,
    config: RowConfig | None = None,
) -> jax.Array:
    """As `jnp.max`; a NaN wins. `axis` is as for `sum`."""
    return reduction("max", x, axis, keepdims, config)


def reduction(
    kind: str,
    x: jax.typing.ArrayLike,
    axis: Axes,
    keepdims: bool,
    config: RowConfig | None,
    over: tuple[str, ...] = (),
) -> jax.Array:
    """Inside `shard_map`, it also reduces `over` those mesh axes."""
    x, call = floats(kind, "x", x), make_call(config)
    axes = checked_axes(kind, axis, x.ndim)
    if axes and axes[-1] - axes[0] >= len(axes):
        raise ValueError(f"{kind}: the axes {axis} must be next to each other")
    if not x.size or not axes:  # Nothing to read; an empty maximum raises as in NumPy.
        return lax.psum(reference.reduce(kind, x, axes, keepdims), over)
    if call.on_xla and not over:
        return reference.reduce(kind, x, axes, keepdims)
    before, after = x.shape[: axes[0]], x.shape[axes[-1] + 1 :]
    folded = x.reshape(math.prod(before), -1, math.prod(after))
    out = _reduce_middle(kind, call, over, folded)
    return out.reshape((*before, *(1 for _ in axes if keepdims), *after))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def _reduce_middle(kind: str, call: Call, over: tuple[str, ...], x: jax.Array) -> jax.Array:
    """(outer, reduced, inner) to (outer, inner)."""
    if not over:
        return _on_one_device(kind, call, x, x.dtype.name)
    own = _on_one_device(kind, call, x, "float32")
    if kind == "sum":
        return lax.psum(own, over).astype(x.dtype)
    # An all-reduce may drop a NaN.
    peak, spoilt = lax.pmax((own, jnp.isnan(own).astype(own.dtype)), over)
    return jnp.where(spoilt > 0, jnp.nan, peak).astype(x.dtype)


def _on_one_device(kind: str, call: Call, x: jax.Array, dtype: str) -> jax.Array:
    if call.on_xla:
        return reference.reduce(kind, x.astype(dtype), 1)
    if x.shape[2] == 1:
        return call(ALONG_ROWS[kind], Inputs([x[..., 0]]), [dtype]).stats[0][:, None]

    def down(matrix: jax.Array) -> jax.Array:
        return call(DOWN_COLUMNS[kind], Inputs([matrix])).columns[0].astype(dtype)

    return down(x[0])[None] if len(x) == 1 else jax.vmap(down)(x)


@_reduce_middle.defjvp
@lenient_promotion()
def _(kind: str, call: Call, over: tuple[str, ...], primals: Any, tangents: Any) -> Any:
    (x,), (tangent,) = primals, tangents
    out = _reduce_middle(kind, call, over, x)
    if kind == "max":  # Ties share the gradient, as in `jnp.max`.
        winners = x == out[:, None]
        count = lax.psum(winners.sum(axis=1, keepdims=True, dtype=jnp.float32), over)
        tangent = tangent * winners / count
    return out, lax.psum(tangent.sum(axis=1, dtype=jnp.float32), over).astype(x.dtype)


# One kernel for any elementwise function.


@functools.lru_cache(maxsize=256)
def operation(fn: Callable[..., jax.Array]) -> RowOp:
    return RowOp(
        name="elementwise",
        emit=lambda values: (primitives.lowerable(fn, *values.matrices),),
        writes_matrix=True,
        values_per_thread=16,
        approximate=False,
    )


def _elementwise_sharding(arrays: Sequence[jax.Array], **_: Any) -> Rule:
    axes = numbered(arrays[0].ndim)
    return Rule({"arrays": axes}, axes)


@public(_elementwise_sharding, sequences=["arrays"], forward_mode=True)
def elementwise(
    fn: Callable[..., jax.Array],
    *arrays: jax.typing.ArrayLike,
    in_place: bool = False,
    config: RowConfig | None = None,
) -> jax.Array:
    """`fn(*arrays)` in one pass, computed in float32 and returned in the first array's type.

    Args:
      fn: Elementwise JAX operations, such as `jax.nn`'s activations. It may close over numbers.
      arrays: Of one shape.
      in_place: Write over the first array's buffer. To save the copy that would otherwise keep
        the original intact, donate that array to the enclosing `jit`.
    """
    xs = [floats("elementwise", "each array", x) for x in arrays]
    if not callable(fn) or not xs:
        raise TypeError("elementwise takes a function and then at least one array")
    if len(shapes := {x.shape for x in xs}) > 1:
        raise ValueError(f"elementwise does not broadcast, and got shapes {sorted(shapes)}")
    primitives.check(fn, len(xs))
    if not xs[0].size:
        return xs[0]
    if (call := make_call(config)).on_xla:
        return _in_float32(fn, *xs)
    return _elementwise(fn, call, in_place, *varying_alike(xs))


def _in_float32(fn: Callable[..., jax.Array], *xs: jax.Array) -> jax.Array:
    out = jnp.asarray(fn(*(x.astype(jnp.float32) for x in xs)), xs[0].dtype)
    return out if out.shape == xs[0].shape else jnp.full_like(xs[0], out)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def _elementwise(fn: Any, call: Call, in_place: bool, *xs: jax.Array) -> jax.Array:
    @jax.custom_batching.custom_vmap
    def run(*xs: jax.Array) -> jax.Array:
        size = xs[0].size
        rows = [
            jnp.pad(x.reshape(1, -1), [(0, 0), (0, builtins.max(0, THREADS - size))]) for x in xs
        ]
        (out,) = call(operation(fn), Inputs(rows), in_place=in_place).matrices
        return out[0, :size].reshape(xs[0].shape)

    @run.def_vmap
    def _(size: int, mapped: Any, *xs: jax.Array) -> tuple[jax.Array, bool]:
        pairs = zip(xs, mapped, strict=True)
        return run(*(x if m else jnp.broadcast_to(x, (size, *x.shape)) for x, m in pairs)), True

    return run(*xs)


@_elementwise.defjvp
@lenient_promotion()
def _(fn: Any, call: Call, in_place: bool, primals: Any, tangents: Any) -> Any:
    _, tangent = jax.jvp(functools.partial(_in_float32, fn), primals, tangents)
    return _elementwise(fn, call, in_place, *primals), tangent
