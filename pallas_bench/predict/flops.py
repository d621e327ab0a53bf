"""Counts the FLOPs of a function's matmuls and convolutions, for a case that gives none."""

import collections
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxprs_in_params

from pallas_bench.codegen.requirements import KERNEL_PRIMITIVES
from pallas_models import flop_count

type Precision = Literal["bf16", "f16", "tf32", "fp8", "int8"] | None

_TENSOR_CORE_TYPES: dict[str, Precision] = {
    "bfloat16": "bf16",
    "float16": "f16",
    "float8_e4m3fn": "fp8",
    "float8_e5m2": "fp8",
    "int8": "int8",
}
# By the first word of a `DotAlgorithmPreset`'s name. Those for FP8 start with ANY_F8.
_PRESETS: dict[str, Precision] = {"BF16": "bf16", "F16": "f16", "TF32": "tf32", "ANY": "fp8"}


class Flops(NamedTuple):
    """The FLOPs of one call.

    Attributes:
      precision: The type that the tensor cores multiply most of them in. It is None if they do not.
    """

    flops: int
    precision: Precision


class _Uncountable(Exception):
    """A part of the function may hold products that its trace does not show."""


def count(jaxpr: Jaxpr | ClosedJaxpr) -> Flops | None:
    """Counts the FLOPs of a traced function. A conditional counts as its costliest branch.

    Returns None if the count could be too low. That is so for a product in a `while_loop`, and for
    a Pallas kernel that has no `cost_estimate`. So count a case's baseline, which is plain JAX.
    """
    try:
        by_precision = _count(getattr(jaxpr, "jaxpr", jaxpr))
    except _Uncountable:
        return None
    commonest = max(by_precision, key=by_precision.__getitem__, default=None)
    return Flops(by_precision.total(), commonest)


def _count(jaxpr: Jaxpr) -> collections.Counter[Precision]:
    counts: collections.Counter[Precision] = collections.Counter()
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        if name in KERNEL_PRIMITIVES:
            if not (estimate := equation.params.get("cost_estimate")):
                raise _Uncountable
            counts[None] += estimate.flops
        elif flops := flop_count.flops_of(equation):
            counts[_precision(equation)] += flops
        elif inner := [_count(x) for x in jaxprs_in_params(equation.params)]:
            if name == "while" and any(part.total() for part in inner):
                raise _Uncountable
            trips = equation.params["length"] if name == "scan" else 1
            for part in [max(inner, key=collections.Counter.total)] if name == "cond" else inner:
                counts.update({precision: trips * flops for precision, flops in part.items()})
    return counts


def _precision(equation: JaxprEqn) -> Precision:
    asked: Any = equation.params.get("precision")
    if isinstance(asked, lax.DotAlgorithmPreset) and asked != lax.DotAlgorithmPreset.DEFAULT:
        return _PRESETS.get(asked.name.partition("_")[0])
    operands: list[Any] = [operand.aval for operand in equation.invars[:2]]
    widest = max((operand.dtype for operand in operands), key=lambda dtype: dtype.itemsize)
    if widest == jnp.float32:
        highest = lax.Precision.HIGHEST in (asked if isinstance(asked, tuple) else (asked,))
        return None if highest else "tf32"
    return _TENSOR_CORE_TYPES.get(widest.name)
