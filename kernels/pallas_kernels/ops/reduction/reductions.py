"""`sum` and `max`."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.core.transforms import lenient_promotion
from pallas_kernels.ops.reduction import arguments, reference, views
from pallas_kernels.ops.reduction.arguments import Axes, Call
from pallas_kernels.ops.reduction.config import RowConfig
from pallas_kernels.ops.reduction.operation import Inputs, RowOp


def _along_rows(kind: str) -> RowOp:
    return RowOp(
        name=kind,
        summarize=lambda segment: (segment.reduce(kind, lambda v: v.matrices[0]),),
        merge=lambda _, partials: (views.REDUCE[kind](partials, axis=0),),
    )


def _down_columns(kind: str) -> RowOp:
    return RowOp(
        name=f"column_{kind}",
        emit=lambda v: (v.matrices[0],),
        column_reductions=(kind,),
        values_per_thread=32,
    )


ALONG_ROWS = {kind: _along_rows(kind) for kind in views.REDUCE}
DOWN_COLUMNS = {kind: _down_columns(kind) for kind in views.REDUCE}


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
    x, call = arguments.floats(kind, "x", x), arguments.call(config)
    axes = arguments.axes(kind, axis, x.ndim)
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
