"""The public `matmul`. Any axis may be split over devices, but quantised weights stay whole."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.core.transforms import Axes, Rule, numbered, public
from pallas_kernels.ops.matmul import activations, api
from pallas_kernels.ops.matmul.formats.eight_bit import BLOCK


def _rule(a: Any, b: Any, transpose_b: bool, scales: Any, **_: Any) -> Rule:
    rows, columns = ("m",) if a.ndim > 1 else (), ("n",) if len(b.shape) > 1 else ()
    left, right = numbered(a.ndim - 2), numbered(len(b.shape) - 2)
    result = (*max(left, right, key=len), *rows, *columns)
    of_a, of_b = (*left, *rows, "k"), (*right, *columns, "k")
    of_b = of_b if transpose_b else (*right, "k", *columns)
    whole, of_scales = whole_if_quantized(b), []
    for given, x, axes in zip(scales or (), (a, b), (of_a, of_b), strict=False):
        if given is not None:
            own, kept = _scale_axes(given.shape, x.shape, axes)
            whole |= kept
            of_scales.append(own)
    operands = {"a": of_a, "b": of_b, "bias": columns, "residual": result, "scales": of_scales}
    return Rule(operands, result, _summed, whole)


def whole_if_quantized(weights: Any) -> frozenset[str]:
    """Quantised weights are padded and interleaved, so a slice of their leaves is no matrix."""
    return frozenset(() if jax.tree.leaves(weights)[0] is weights else "kn")


def _scale_axes(
    scales: tuple[int, ...], operand: tuple[int, ...], axes: tuple[str | None, ...]
) -> tuple[Axes, frozenset[str]]:
    """Those of an 8-bit operand's scales, and the factors that they keep whole."""
    sizes = dict(zip(axes, operand, strict=True))
    if len(scales) < len(operand):
        if len(scales) < 2 or len(scales) == len(operand) - 1:  # One for each row or column.
            axes = tuple(name for name in axes if name != "k")
    elif len(scales) > len(operand) or (axes[-2:] == ("n", "k") and scales[-2:] == (1, sizes["n"])):
        return (), frozenset(filter(None, axes))  # A part of these could be misread as blocks.
    axes = axes[len(axes) - len(scales) :]
    # A device must get whole blocks.
    pairs = zip(axes, scales, strict=True)
    ragged = (x for x, count in pairs if x and sizes[x] not in (count, count * BLOCK) and count > 1)
    return axes, frozenset(ragged)


def _summed(over: tuple[str, ...], bias: Any, activation: Any, residual: Any, **given: Any) -> Any:
    part = api.matmul(**given | {"out_dtype": jnp.float32})
    if bias is not None and given["b"].ndim == 1:  # The result has no columns.
        bias = bias[0]
    return finished(over, part, bias, activation, residual)


def finished(
    over: tuple[str, ...], part: jax.Array, bias: Any, activation: Any, residual: Any
) -> jax.Array:
    """Adds up the devices' parts in float32, and only then applies the epilogue."""
    out = lax.psum(part.astype(jnp.float32), over)
    out = out if bias is None else out + bias
    out = getattr(jax.nn, name)(out) if (name := activations.name_of(activation)) else out
    return out if residual is None else out + residual


matmul = public(api.matmul, _rule, ["a", "b", "bias", "residual"], sequences=["scales"])
