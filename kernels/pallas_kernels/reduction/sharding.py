"""The public memory-bound ops. Rows may be split over devices, and so may the axes of a sum."""

import functools
from collections.abc import Sequence
from typing import Any

from pallas_kernels.op import public
from pallas_kernels.reduction import api
from pallas_kernels.sharding import Axes, Rule, numbered


def _all_but(whole: Sequence[int], ndim: int) -> Axes:
    return tuple(None if axis in whole else name for axis, name in enumerate(numbered(ndim)))


def _softmax(x: Any, axis: Any, **_: Any) -> Rule:
    axes = _all_but(api.checked_axes("softmax", axis, x.ndim), x.ndim)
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
    kept = _all_but(api.checked_axes(kind, axis, x.ndim), x.ndim)
    return Rule(
        {"x": numbered(x.ndim)},
        kept if keepdims else tuple(filter(None, kept)),
        lambda over, **given: api.reduction(kind, **given, over=over),
    )


softmax = public(api.softmax, _softmax, ["x"])
cross_entropy = public(api.cross_entropy, _cross_entropy, ["logits", "labels"])
layer_norm = public(api.layer_norm, _norm, ["x", "scale", "bias"])
rms_norm = public(api.rms_norm, _norm, ["x", "scale"])
elementwise = public(api.elementwise, _elementwise, sequences=["arrays"], forward_mode=True)
sum = public(api.reduce_sum, functools.partial(_reduction, "sum"), ["x"], forward_mode=True)
max = public(api.reduce_max, functools.partial(_reduction, "max"), ["x"], forward_mode=True)
