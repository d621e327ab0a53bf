"""Counts a function's FLOPs from its trace, and how many of them it hands to its `Ops`."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from pallas_models.ops import Ops

SCOPE = "handed_to_ops"


@dataclasses.dataclass(frozen=True)
class _Marking(Ops):
    """XLA's operations, under a name that shows in the trace."""

    matmul = jax.named_call(Ops.matmul, name=SCOPE)
    attention = jax.named_call(Ops.attention, name=SCOPE)
    conv2d = jax.named_call(Ops.conv2d, name=SCOPE)


def count(fn: Callable[..., Any], *args: Any) -> np.ndarray:
    """Counts the FLOPs in the matmuls and convolutions of `fn(ops, *args)`.

    Returns two numbers: all of those FLOPs, and the part that goes through `ops`.
    """
    jaxpr = jax.make_jaxpr(fn, static_argnums=0)(_Marking(), *args)
    counts = np.zeros(2, np.int64)
    for flops, handed in products(jaxpr):
        counts += flops, flops * handed
    return counts


def products(jaxpr: Any, handed: bool = False) -> Iterator[tuple[int, bool]]:
    """Yields the FLOPs of each matmul and convolution, and whether it went through `Ops`."""
    for equation in jaxpr.eqns:
        marked = handed or SCOPE in str(equation.source_info.name_stack)
        params, name = equation.params, equation.primitive.name
        if name == "jit":
            yield from products(params["jaxpr"], marked)
        elif name == "scan":
            yield from ((params["length"] * n, h) for n, h in products(params["jaxpr"], marked))
        elif flops := flops_of(equation):
            yield flops, marked


def flops_of(equation: Any) -> int:
    """Returns the FLOPs of a matmul or a convolution, and 0 for any other equation."""
    name, params = equation.primitive.name, equation.params
    if name == "dot_general":
        (_, summed), _ = params["dimension_numbers"]
    elif name == "conv_general_dilated":
        summed = params["dimension_numbers"].rhs_spec[1:]
    elif name == "ragged_dot_general":
        numbers = params["ragged_dot_dimension_numbers"]
        (_, summed), (_, batch) = numbers.dot_dimension_numbers
        left, right = (operand.aval for operand in equation.invars[:2])
        # Each value on the left meets one group's columns, whichever axis is the ragged one.
        shared = (*summed, *batch, *numbers.rhs_group_dimensions)
        return 2 * left.size * math.prod(n for i, n in enumerate(right.shape) if i not in shared)
    else:
        return 0
    right = equation.invars[1].aval
    return 2 * equation.outvars[0].aval.size * math.prod(right.shape[i] for i in summed)
