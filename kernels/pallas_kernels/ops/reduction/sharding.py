"""The public memory-bound ops. Rows may be split over devices, and so may the axes of a sum."""

import functools
from collections.abc import Sequence
from typing import Any

from pallas_kernels.core.transforms import Axes, Rule, numbered, public
from pallas_kernels.ops.reduction import arguments, norms, reductions
from pallas_kernels.ops.reduction import elementwise as elementwise_module
from pallas_kernels.ops.reduction import softmax as softmax_module


def _all_but(whole: Sequence[int], ndim: int) -> Axes:
    return tuple(None if axis in whole else name for axis, name in enumerate(numbered(ndim)))


def _softmax(x: Any, axis: Any, **_: Any) -> Rule:
    axes = _all_but(arguments.axes("softmax", axis, x.ndim), x.ndim)
    return Rule({"x": axes}, axes)


def _cross_entropy(labels: Any, **_: Any) -> Rule:
    rows = numbered(labels.ndim)
    return Rule({"logits": rows, "labels": rows}, rows)


def _norm(x: Any, **_: Any) -> Rule:
    rows = numbered(x.ndim - 1)
    return Rule({"x": rows}, rows)


def _elementwise(arrays: Sequence[Any], **_: Any) -> Rule:
    axes = numbered(arrays[0].ndim)
    return Rule({"arrays": axes}, axes)


def _reduction(kind: str, x: Any, axis: Any, keepdims: bool, **_: Any) -> Rule:
    kept = _all_but(arguments.axes(kind, axis, x.ndim), x.ndim)
    return Rule(
        {"x": numbered(x.ndim)},
        kept if keepdims else tuple(filter(None, kept)),
        lambda over, **given: reductions.reduction(kind, **given, over=over),
    )


softmax = public(softmax_module.softmax, _softmax, ["x"])
cross_entropy = public(softmax_module.cross_entropy, _cross_entropy, ["logits", "labels"])
layer_norm = public(norms.layer_norm, _norm, ["x", "scale", "bias"])
rms_norm = public(norms.rms_norm, _norm, ["x", "scale"])
elementwise = public(
    elementwise_module.elementwise, _elementwise, sequences=["arrays"], forward_mode=True
)
sum = public(reductions.sum, functools.partial(_reduction, "sum"), ["x"], forward_mode=True)
max = public(reductions.max, functools.partial(_reduction, "max"), ["x"], forward_mode=True)
